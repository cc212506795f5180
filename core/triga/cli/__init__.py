"""The `triga` command, and the Python functions that it calls."""

from triga.cli.arguments import command, main, train_script

__all__ = ["command", "main", "train_script"]
