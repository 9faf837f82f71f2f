"""What every command does first: it reads its flags and YAML file, and sets the process up."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeVar, get_origin

from pydantic_settings import BaseSettings, CliSettingsSource

from qat.cli.help import help_text
from qat.config.base import Settings, flag_of
from qat.config.suggestions import suggestion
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
    if "--help" in arguments or "-h" in arguments:
        print(help_text(cls, command, positional))
        raise SystemExit(0)
    if positional and arguments and not arguments[0].startswith("-"):
        arguments = [f"--{positional}", *arguments]
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", type=os.path.expanduser)
    parser.add_argument("--traceback", action="store_true")
    flag_source = _add_flags(parser, cls)

    words = [_with_hyphens(word) for word in arguments]
    parsed, unknown = parser.parse_known_args(words)
    if unknown:
        raise ValueError(_refusal(cls, command, unknown[0], words))

    from_file = _read_config(parsed.config)
    flag_source(parsed_args=parsed)  # This call hands it the values, and the next returns them.
    from_flags = _with_underscores(flag_source())
    from_flags.pop("config", None)
    from_flags.pop("traceback", None)
    return cls.checked(from_file | from_flags)


def _refusal(cls: type[Settings], command: str, word: str, words: Sequence[str]) -> str:
    """Word the error for `word`, which is neither a flag of the command nor a flag's value."""
    if word.startswith("-"):
        word = word.partition("=")[0]
        name = word.lstrip("-").replace("-", "_")
        known = [ours for ours in (*cls.model_fields, "config") if ours not in cls.hidden]
        advice = suggestion(name, known, flag_of)
    else:
        advice = _advice_on_value(cls, words[: words.index(word)])
    advice = advice or f"`qat {command} --help` lists its flags."
    return f"qat {command} takes no {word!r}. {advice}"


def _advice_on_value(cls: type[Settings], earlier: Sequence[str]) -> str | None:
    """Say what to do with a value that has no flag, by the words that come before it."""
    flags = [word.partition("=")[0] for word in earlier if word.startswith("--")]
    if not flags:
        if "model" in cls.model_fields:
            return "If that is the model, give it as --model."
        return None
    field = cls.model_fields.get(flags[-1].removeprefix("--").replace("-", "_"))
    if field is None:
        return None
    if field.annotation is bool:
        return f"{flags[-1]} is a switch, and takes no value."
    if get_origin(field.annotation) is list:
        return f"Join the values of {flags[-1]} with commas."
    return f"{flags[-1]} takes one value; put one with spaces or a * in quotes."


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
