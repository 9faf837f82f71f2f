"""Parses the YAML that people write, and refuses what could exhaust memory or hide a mistake."""

from collections.abc import Hashable
from typing import Any

import yaml

MAX_DEPTH = 16

_STRING_TAG = "tag:yaml.org,2002:str"
_FLOAT_TAG = "tag:yaml.org,2002:float"
_NULL_TAG = "tag:yaml.org,2002:null"


def parse_yaml(raw: bytes, as_text: bool = False) -> Any:
    """Return the plain data in `raw`. With `as_text`, every value but null stays a string.

    Raises:
        ValueError: It has an alias, or repeats a key.
        RecursionError: It nests deeper than `MAX_DEPTH`.
        yaml.YAMLError: It is not YAML.
    """
    _check_structure(raw)
    if as_text:
        return yaml.load(raw, _TextLoader)
    return yaml.load(raw, _Loader)


def _check_structure(raw: bytes) -> None:
    depth = 0
    for event in yaml.parse(raw, yaml.SafeLoader):
        if isinstance(event, yaml.AliasEvent):  # a few lines of them can expand to gigabytes
            raise ValueError("YAML aliases (*name) are not supported; put patterns in quotes")
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH:
            raise RecursionError


class _Loader(yaml.SafeLoader):
    """Reads numbers as people type them: `1e-4` is one, and `2:4` is not 124."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag: str = super().resolve(kind, value, implicit)
        is_unquoted_value = kind is yaml.ScalarNode and implicit[0]
        if not is_unquoted_value:
            return tag
        if ":" in value:
            return _STRING_TAG
        if tag == _STRING_TAG and _is_number(value):
            return _FLOAT_TAG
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
    """Leaves values as they were typed, like those of flags."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag = super().resolve(kind, value, implicit)
        if kind is yaml.ScalarNode and tag != _NULL_TAG:
            return _STRING_TAG
        return tag


def _is_number(text: str) -> bool:
    if text[:1] not in "+-.0123456789":  # Python would take the words "nan" and "inf" too
        return False
    try:
        float(text)
    except ValueError:
        return False
    return True
