"""The `qat` command: a module for each subcommand, which imports torch once its flags are read."""

from qat.cli.command_line import main

__all__ = ["main"]
