"""The command, and dumps: what needs no GPU and no weights."""
