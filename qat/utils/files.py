"""Reads and writes files of settings and records, and checks their formats and versions."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import yaml

from qat.utils.staging import staged
from qat.utils.yaml_text import MAX_DEPTH, parse_yaml

MAX_BYTES = 4 * 2**20
"""The limit for a file of settings that a person wrote."""
MAX_RECORD_BYTES = 2**28
"""The limit for a file that a program wrote, which may list every tensor of a model."""

T = TypeVar("T")
PathLike = str | os.PathLike[str]


def read_settings(path: PathLike, max_bytes: int = MAX_BYTES, as_text: bool = False) -> Any:
    """Return the contents of a YAML or JSON file of bounded size and nesting.

    With `as_text`, YAML's values stay as they were typed, as a flag's do.
    """
    path = Path(path)
    if not path.is_file():
        raise ValueError(f"{path}: no such file")
    if path.stat().st_size > max_bytes:
        raise ValueError(f"{path}: a settings file holds at most {max_bytes // 2**20} MiB")
    raw = path.read_bytes()
    try:
        if path.suffix.lower() == ".json":
            return json.loads(raw, object_pairs_hook=unique)
        return parse_yaml(raw, as_text)
    except RecursionError:
        raise ValueError(f"{path}: settings nest at most {MAX_DEPTH} deep") from None
    except (ValueError, yaml.YAMLError) as error:
        raise ValueError(f"{path}: {' '.join(str(error).split())}") from None


def unique(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Make a dict of `pairs`, and refuse a key that is given twice."""
    mapping: dict[str, T] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{key!r} is given twice")
        mapping[key] = value
    return mapping


def check_version(contents: object, kind: str, newest: int, path: PathLike) -> None:
    """Refuse a stored file that is not of this `kind`, or that a later release wrote."""
    if not isinstance(contents, dict) or contents.get("format") != kind:
        raise ValueError(f"{path} is not a {kind} file")
    version = contents.get("version")
    if type(version) is not int or not 1 <= version <= newest:
        raise ValueError(
            f"{path} has format version {version!r}, but this release reads up to {newest}; "
            "upgrade qat-toolkit"
        )


def write_json(path: PathLike, contents: object, indent: int | None = 1) -> None:
    """Write a JSON file whole, or not at all."""
    with staged(path) as draft:
        draft.write_text(json.dumps(contents, indent=indent) + "\n", encoding="utf-8")
