"""Reading and writing files of settings and records safely."""

import json
import os
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import yaml

from qat.utils.staging import staged

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 16
_MAX_RESULT_BYTES = 2**28
_RESULT_FORMATS = ("qat-plan", "qat-sparsity", "qat-ranking")
_COMPARISON_SENTENCE = b"<p>Rounded to nearest, without training."  # Only that page has it.

T = TypeVar("T")
PathLike = str | os.PathLike[str]


def read_settings(path: PathLike, max_bytes: int = MAX_BYTES, as_text: bool = False) -> Any:
    """The contents of a YAML or JSON file of bounded size and nesting. With `as_text`, YAML's
    values stay as they were typed, as a flag's do."""
    path = Path(path)
    if not path.is_file():
        raise ValueError(f"{path}: no such file")
    if path.stat().st_size > max_bytes:
        raise ValueError(f"{path}: a settings file holds at most {max_bytes // 2**20} MiB")
    raw = path.read_bytes()
    try:
        if path.suffix.lower() == ".json":
            return json.loads(raw, object_pairs_hook=unique)
        _check_yaml(raw)
        return yaml.load(raw, _TextLoader if as_text else _Loader)
    except RecursionError:
        raise ValueError(f"{path}: settings nest at most {MAX_DEPTH} deep") from None
    except (ValueError, yaml.YAMLError) as error:
        raise ValueError(f"{path}: {' '.join(str(error).split())}") from None


def unique(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    found: dict[str, T] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{key!r} is given twice")
        found[key] = value
    return found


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


def check_free(path: PathLike, overwrite: bool) -> None:
    """Refuse a path in use. `overwrite` allows a result of `qat calibrate` or `qat compare`."""
    path = Path(path)
    if not path.exists():
        return
    if not (path.is_file() and _is_result(path)):
        raise ValueError(
            f"{path} exists, and is no result of this command; choose another --output"
        )
    if not overwrite:
        raise ValueError(f"{path} exists; choose another --output, or pass --overwrite")


def write_json(path: PathLike, contents: object, indent: int | None = 1) -> None:
    with staged(path) as draft:
        draft.write_text(json.dumps(contents, indent=indent) + "\n", encoding="utf-8")


def _is_result(path: Path) -> bool:
    if path.stat().st_size > _MAX_RESULT_BYTES:
        return False
    raw = path.read_bytes()
    if not raw:  # A script has only reserved the name.
        return True
    if raw.startswith(b"<!doctype html>"):
        return _COMPARISON_SENTENCE in raw
    try:
        contents = json.loads(raw)
    except (ValueError, RecursionError):
        return False
    return isinstance(contents, dict) and contents.get("format") in _RESULT_FORMATS


class _Loader(yaml.SafeLoader):
    """Reads numbers as people type them: `1e-4` is one, and `2:4` is not 124."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag: str = super().resolve(kind, value, implicit)
        if kind is not yaml.ScalarNode or not implicit[0]:
            return tag
        if ":" in value:
            return "tag:yaml.org,2002:str"
        if tag.endswith(":str") and value[:1] in "+-.0123456789":
            try:
                float(value)
            except ValueError:
                return tag
            return "tag:yaml.org,2002:float"
        return tag

    def construct_mapping(
        self, node: yaml.MappingNode, deep: bool = False
    ) -> dict[Hashable, object]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise ValueError(f"line {key.start_mark.line + 1} repeats {key.value!r}")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _TextLoader(_Loader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag = super().resolve(kind, value, implicit)
        is_value = kind is yaml.ScalarNode and not tag.endswith(":null")
        return "tag:yaml.org,2002:str" if is_value else tag


def _check_yaml(raw: bytes) -> None:
    depth = 0
    for event in yaml.parse(raw, yaml.SafeLoader):
        if isinstance(event, yaml.AliasEvent):  # a few lines of them can expand to gigabytes
            raise ValueError("YAML aliases (*name) are not supported; put patterns in quotes")
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise RecursionError
