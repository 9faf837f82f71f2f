"""Flags and a YAML file to a settings class; and the process's set-up before the work."""

import argparse
import difflib
import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar

from pydantic_settings import BaseSettings, CliSettingsSource

from qat.config.settings import Settings
from qat.training import launcher
from qat.utils.files import read_settings, unique
from qat.utils.heap import Heap

S = TypeVar("S", bound=Settings)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def parse(cls: type[S], command: str, arguments: Sequence[str], positional: str = "") -> S:
    """Flags win over `--config`. The setting `positional` may be given without its flag."""
    if positional and arguments and not arguments[0].startswith("-"):
        arguments = [f"--{positional}", *arguments]
    parser = _Parser(f"qat {command}", "%(prog)s [flags]", cls.__doc__, allow_abbrev=False)
    parser.add_argument(
        "--config", type=os.path.expanduser, help="A YAML file of any of these settings; flags win."
    )
    parser.add_argument("--traceback", action="store_true", help="Show where an error arose.")
    flags: Any = CliSettingsSource(
        type(cls.__name__, (cls, BaseSettings), {"__module__": __name__}),
        root_parser=parser,
        cli_kebab_case=True,
        cli_implicit_flags=True,
        cli_hide_none_type=True,
        cli_parse_none_str="null",
    )
    parsed, unknown = parser.parse_known_args([_kebab(argument) for argument in arguments])
    if unknown:
        closest = difflib.get_close_matches(unknown[0], parser._option_string_actions, 1, 0)[0]
        raise ValueError(f"qat {command} takes no {unknown[0]!r}. Did you mean {closest}?")
    values = {} if parsed.config is None else read_settings(parsed.config, as_text=True)
    if not isinstance(values, dict):
        raise ValueError(f"{parsed.config} must hold settings, such as `steps: 100`")
    given = {
        k: v for k, v in flags(parsed_args=parsed)().items() if k not in ("config", "traceback")
    }
    pairs = (((str(k).replace("-", "_"), v) for k, v in part.items()) for part in (values, given))
    from_file, from_flags = map(unique, pairs)
    return cls.checked(from_file | from_flags)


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


def _kebab(argument: str) -> str:
    flag, equals, value = argument.partition("=")
    return flag.replace("_", "-") + equals + value if flag.startswith("--") else argument
