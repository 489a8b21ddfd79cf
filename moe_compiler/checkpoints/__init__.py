"""Reading and writing other libraries' quantised weights: their configs, and their layouts in files and in memory."""
