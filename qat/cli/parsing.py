"""What every command does first: it reads its flags and YAML file, and sets the process up."""

import argparse
import difflib
import io
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from pydantic_settings import BaseSettings, CliSettingsSource

from qat.config.base import Settings
from qat.training import launcher
from qat.utils.files import read_settings, unique
from qat.utils.heap import Heap

S = TypeVar("S", bound=Settings)


class _Parser(argparse.ArgumentParser):
    """Raises a `ValueError` where argparse would print its usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def parse(cls: type[S], command: str, arguments: Sequence[str], positional: str = "") -> S:
    """Return the settings that a command line gives. Its flags win over its `--config` file.

    Args:
        cls: The command's settings class.
        command: The command's name, for the help and for errors.
        arguments: The words after that name.
        positional: The setting, if any, whose value may come first and without its flag.
    """
    if positional and arguments and not arguments[0].startswith("-"):
        arguments = [f"--{positional}", *arguments]
    parser = _Parser(
        prog=f"qat {command}", usage="%(prog)s [flags]", description=cls.__doc__, allow_abbrev=False
    )
    parser.add_argument(
        "--config", type=os.path.expanduser, help="A YAML file of any of these settings; flags win."
    )
    parser.add_argument("--traceback", action="store_true", help="Show where an error arose.")
    flag_source = _add_flags(parser, cls)

    parsed, unknown = parser.parse_known_args([_with_hyphens(word) for word in arguments])
    if unknown:
        known_flags = parser._option_string_actions
        closest = difflib.get_close_matches(unknown[0], known_flags, n=1, cutoff=0)[0]
        raise ValueError(f"qat {command} takes no {unknown[0]!r}. Did you mean {closest}?")

    from_file = _read_config(parsed.config)
    flag_source(parsed_args=parsed)  # This call hands it the values, and the next returns them.
    from_flags = _with_underscores(flag_source())
    from_flags.pop("config", None)
    from_flags.pop("traceback", None)
    return cls.checked(from_file | from_flags)


def _add_flags(parser: argparse.ArgumentParser, cls: type[Settings]) -> Any:
    """Give `parser` a flag for each setting, and return the pydantic source that reads them."""
    # Our classes are plain models, since a `BaseSettings` would also read the environment.
    as_base_settings = type(cls.__name__, (cls, BaseSettings), {"__module__": __name__})
    return CliSettingsSource(
        as_base_settings,
        root_parser=parser,
        cli_kebab_case=True,
        cli_implicit_flags=True,
        cli_hide_none_type=True,
        cli_parse_none_str="null",
    )


def _read_config(path: str | None) -> dict[str, object]:
    if path is None:
        return {}
    values = read_settings(path, as_text=True)
    if not isinstance(values, dict):
        raise ValueError(f"{path} must hold settings, such as `steps: 100`")
    return _with_underscores(values)


def _with_underscores(values: Mapping[str, object]) -> dict[str, object]:
    """Spell the keys as the fields are spelled, and refuse one that is then given twice."""
    return unique((str(key).replace("-", "_"), value) for key, value in values.items())


def _with_hyphens(word: str) -> str:
    """Spell a flag such as `--seq_len=8` with hyphens. Its value stays as it is."""
    if not word.startswith("--"):
        return word
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value


def set_up_process() -> None:
    """Make the process-wide choices that a program may make, and a library may not."""
    _tidy_output()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if sys.platform == "linux" and "GLIBC_TUNABLES" not in os.environ:
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Torch then asks for huge pages.
        Heap.tune()
    if launcher.has_accelerates_default_thread():
        import torch

        torch.set_num_threads(launcher.physical_cores())


def _tidy_output() -> None:
    """Let any text print, and silence other libraries' noise."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A sample must print in any locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Transformers imports torchao if it is installed, which then warns about its own GPU kernels.
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).addFilter(lambda record: record.levelno > logging.WARNING)
