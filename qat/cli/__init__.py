"""The `qat` command, with a module for each subcommand.

Each of those has a function `run`, which takes the words after the subcommand and may return an
exit status. It imports torch only once it has parsed them, so that `--help` answers at once.
"""

from qat.cli.command_line import main, program

__all__ = ["main", "program"]
