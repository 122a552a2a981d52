"""The subcommands of `python -m recipes` that run or read recipes."""
