"""The `moe-compiler` command and `dump`. Neither needs a model's weights, and only `tune` needs a GPU."""
