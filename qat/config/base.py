"""The base class of every command's settings, the types of their fields, and their flags.

Flags, their help and the keys of a YAML file all derive from a settings class. Neither this module
nor any that defines such a class may import torch, so that `--help` answers at once.
"""

import os
import re
from collections.abc import Collection, Mapping
from typing import Annotated, ClassVar, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from qat.config.suggestions import suggestion
from qat.exporters import EXPORTERS

YES = ("yes", "true", "on")
NO = ("no", "false", "off")

_COUNT_WITH_EXPONENT = re.compile(r"\d+(\.\d*)?[eE]\+?\d+")
_COUNT_WITH_SUFFIX = re.compile(r"(\d+(?:\.\d+)?) ?([kmb])", re.IGNORECASE)
_SUFFIXES = {"k": 10**3, "m": 10**6, "b": 10**9}
_PART_OF_A_DURATION = re.compile(r"(\d+(?:\.\d+)?) ?(d|h|min|m|s) ?")
_SECONDS = {"d": 86400, "h": 3600, "min": 60, "m": 60, "s": 1}


def _count_from_text(value: object) -> object:
    """Read "20M" as twenty million. "k" and "B" are thousands and billions."""
    match = _COUNT_WITH_SUFFIX.fullmatch(str(value))
    if match is None:
        return value
    return round(float(match[1]) * _SUFFIXES[match[2].lower()])


def _seconds_from_text(value: object) -> int:
    """Read a time such as "90m" or "1h30m". A bare number is refused, since its unit is unclear."""
    text = str(value).lower()
    parts = _PART_OF_A_DURATION.findall(text)
    if not parts or _PART_OF_A_DURATION.sub("", text):
        raise ValueError(f"give a time with its unit, such as 45m, 2h or 1h30m, not {value!r}")
    return round(sum(float(number) * _SECONDS[unit] for number, unit in parts))


def _seconds_as_text(seconds: int) -> str:
    return f"{seconds}s"


def _split_at_commas(value: object) -> object:
    """Read "a,b" as a list, and "none" as an empty one."""
    if value is None or value in ("none", ["none"]):
        return []
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return value


def _one_target(alias: str) -> str:
    if "," in alias:
        raise ValueError("name one, and repeat the command for each of the others")
    return EXPORTERS.name_of(alias)


def _ordered_targets(aliases: list[str]) -> list[str]:
    """Return export targets under their main names and in one order, however they were given."""
    names = {EXPORTERS.name_of(alias) for alias in aliases}
    return [name for name in EXPORTERS.names if name in names]


def _path_as_text(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value


Location = Annotated[str, BeforeValidator(_path_as_text), AfterValidator(os.path.expanduser)]
"""A setting that may name a file or folder. A leading `~` means the home folder, as in a shell."""
Locations = Annotated[list[Location], BeforeValidator(_split_at_commas)]
Names = Annotated[list[str], BeforeValidator(_split_at_commas)]
Rate = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1)]
Length = Annotated[int, Field(ge=2)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Target = Annotated[str, AfterValidator(_one_target)]
Targets = Annotated[Names, AfterValidator(_ordered_targets)]
Tokens = Annotated[int, Field(gt=0), BeforeValidator(_count_from_text)]
Seconds = Annotated[
    int, Field(gt=0), BeforeValidator(_seconds_from_text), PlainSerializer(_seconds_as_text)
]
Bytes = Annotated[ByteSize, Field(gt=0)]


class Settings(BaseModel):
    """Frozen settings. Each field is a flag, and the field's docstring is that flag's help."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        coerce_numbers_to_str=True,
    )

    chosen: ClassVar[dict[str, str]] = {}
    """What the help states as the default of each setting that the command may choose itself."""
    hidden: ClassVar[Collection[str]] = ()
    """Inherited settings that the command refuses, and that its help leaves out."""

    @field_validator("*", mode="wrap")
    @classmethod
    def _accept_exponent(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        """Let a count be typed as 1e4."""
        try:
            return validate(value)
        except ValidationError:
            if isinstance(value, str) and _COUNT_WITH_EXPONENT.fullmatch(value):
                return validate(float(value))
            raise

    @classmethod
    def checked(cls, values: Mapping[str, object]) -> Self:
        """Return the settings with these values, or raise a `ValueError` of one line."""
        values = {str(key).replace("-", "_"): value for key, value in values.items()}
        for key in values:
            if key not in cls.model_fields:
                advice = suggestion(key, cls.model_fields, repr)
                raise ValueError(f"there is no setting {key!r}. {advice or '--help lists them.'}")
        try:
            return cls(**values)
        except ValidationError as error:
            raise ValueError(_first_problem(error)) from None


def flag_of(name: str) -> str:
    """Return the flag of a setting, such as `--seq-len` for `seq_len`."""
    return f"--{name.replace('_', '-')}"


def as_flags(settings: Mapping[str, object]) -> list[str]:
    """Return the words of a command line that gives these settings."""
    words = []
    for name, value in settings.items():
        words += _words_of(name, value)
    return words


def _words_of(name: str, value: object) -> list[str]:
    if value is True:
        return [flag_of(name)]
    if value is False:
        return [flag_of(f"no_{name}")]
    text = str(value)
    if isinstance(value, list):
        text = ",".join(value) or "none"
    if text.startswith("-"):  # As a word of its own, it would be read as another flag.
        return [f"{flag_of(name)}={text}"]
    return [flag_of(name), text]


def _first_problem(error: ValidationError) -> str:
    """Describe the first of pydantic's complaints in one line, which names the flag."""
    problem = error.errors()[0]
    message = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:  # It is about several settings, and names them itself.
        return message
    flag = flag_of(str(problem["loc"][0]))
    if problem["type"] == "missing":
        return f"{flag} is required"
    if problem["type"] != "value_error":
        message += f", not {problem['input']!r}"
    return f"{flag}: {message}"
