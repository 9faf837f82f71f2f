"""Decides what `--overwrite` may replace, in the commands that write one file."""

import re
from pathlib import Path

from qat.utils.files import read_settings

COMPARISON = "qat-comparison"
"""The kind of the page that `qat compare` writes. Other kinds are the `format` of a JSON file."""

_COMPARISON_HEAD = re.compile(rb'\s*<!doctype html>\s*<html lang="en">.*<title>Formats for ', re.S)
_HEAD_BYTES = 512


def check_replaceable(path: Path, overwrite: bool, kind: str) -> None:
    """Refuse to write to `path` unless it is free, or holds a `kind` file to `overwrite`."""
    if not path.exists():
        return
    # An empty file has only been reserved, as scripts do.
    is_replaceable = path.is_file() and (path.stat().st_size == 0 or _kind_of(path) == kind)
    if not is_replaceable:
        raise ValueError(
            f"{path} exists and is not a {kind} file, so it is not overwritten; choose another "
            "--output"
        )
    if not overwrite:
        raise ValueError(f"{path} exists; choose another --output, or pass --overwrite")


def _kind_of(path: Path) -> object:
    """Return the kind of result that a file holds, or None if it is none of ours."""
    with path.open("rb") as file:
        if _COMPARISON_HEAD.match(file.read(_HEAD_BYTES)):
            return COMPARISON
    try:
        contents = read_settings(path)
    except ValueError:
        return None
    if not isinstance(contents, dict):
        return None
    return contents.get("format")
