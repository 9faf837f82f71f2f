"""Reads a source's JSON files strictly, and changes no more of them than we must."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qat.storage.errors import HUB_NAME

Json = dict[str, Any]

_LOCAL_PATH = re.compile(r"(/[\w.-]+/|~/|\.\.?/|[A-Za-z]:[\\/])[^\n<>{}]+")
_KEY_OF_A_FILE = re.compile(r".*_(file|path|dir|folder)")
# A token, a template or a label may look like a path.
_KEY_OF_TEXT = re.compile(r".*(tokens?|tokens_decoder|template|prompts|label2id|id2label)")


def read_json(path: Path, kind: type = dict) -> Any:
    """Return the contents of `path`, which must be of that `kind`. The error names the file."""
    try:
        contents = json.loads(path.read_bytes().decode("utf-8"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}); mend or remove it") from None
    if not isinstance(contents, kind):
        raise ValueError(f"{path} holds no JSON {kind.__name__}; mend or remove it")
    return contents


def encoded(contents: object) -> bytes:
    """Return `contents` as the bytes of a JSON file, indented as transformers does it."""
    return (json.dumps(contents, indent=2, ensure_ascii=False) + "\n").encode()


def patched(stored: Json, before: Mapping[str, Any], after: Mapping[str, Any]) -> Json:
    """Return `stored` with the changes that lead from `before` to `after`.

    Args:
        stored: A file's contents.
        before: What a library makes of them, with its defaults and under its own names.
        after: The same for the object that is in memory now.
    """
    result = {key: value for key, value in stored.items() if key in after or key not in before}
    for key, value in after.items():
        if key in before and before[key] == value:
            continue
        versions = (stored.get(key), before.get(key), value)
        if all(isinstance(version, dict) for version in versions):
            result[key] = patched(stored[key], before[key], value)
        else:
            result[key] = value
    return result


def without_local_paths(settings: Json, has_own_code: bool = False) -> Json:
    """Leave out the entries that name a file or folder of the machine that wrote them.

    Code that comes with a model may read any key, so it loses only those about files.
    """
    has_own_code = has_own_code or "auto_map" in settings
    kept: Json = {}
    for key, value in settings.items():
        if _KEY_OF_TEXT.fullmatch(key):
            kept[key] = value
        elif isinstance(value, dict):
            kept[key] = without_local_paths(value, has_own_code)
        elif not (isinstance(value, str) and _is_local_path(key, value, has_own_code)):
            kept[key] = value
    return kept


def _is_local_path(key: str, value: str, has_own_code: bool) -> bool:
    if key == "_name_or_path":  # "runs/a" cannot be told from a name on the hub
        return bool(value)
    if key.endswith("name_or_path"):
        return bool(value) and (Path(value).exists() or not HUB_NAME.fullmatch(value))
    if key.endswith("_file") and "/" in value and "://" not in value:
        return True
    if has_own_code and not _KEY_OF_A_FILE.fullmatch(key):
        return False
    return bool(_LOCAL_PATH.fullmatch(value))
