"""What an export may say and pass on about its source: its name, its licence and its card."""

import re
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from qat.storage.known_files import CARD, LICENCE

README = "README.md"
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\r?\n---[ \t]*(?:\r?\n|\Z)", re.DOTALL)
_LICENCE_KEYS = ("license", "license_name", "license_link")
_LOCAL_PATH = re.compile(r"(?<![\w/.<])(/(?!/)[\w.-]+/|~/|\.\./|[A-Za-z]:\\|file:/)")


def public_name(source: str | None) -> tuple[str, bool]:
    """Return the source's name, and whether it is on the hub. Of a path, only the end is given."""
    if not source:
        return "", False
    if Path(source).exists():
        return Path(source).resolve().name, False
    if _cached_on_hub(source):
        return source, True
    return Path(source).name, False


def publishable(files: Mapping[str, Path], source: str | None) -> dict[str, Path]:
    """Return a source's side files, without the READMEs that were not written for the public.

    A README is public if it is in the hub's cache. Any other may be somebody's notes, so it must
    be a model card that states a licence and names no local path. The cards of trainers list the
    user's data and settings, and those of our own exports describe other files.
    """
    kept = {}
    for name, path in files.items():
        if not is_readme(name) or _is_public_card(path, source):
            kept[name] = path
    return kept


def kept_names(files: Mapping[str, Path]) -> dict[str, str]:
    """Map each side file's name in an export to its name in the source. The card is README.md."""
    names: dict[str, str] = {}
    for name in files:
        if name.lower() != README.lower():
            names[name] = name
            continue
        taken = {other.lower() for other in (*files, *names)}
        place = "SOURCE_README.md"
        for number in count(2):
            if place.lower() not in taken:
                break
            place = f"SOURCE_README.{number}.md"
        names[place] = name
    return names


def is_readme(name: str) -> bool:
    return CARD.fullmatch(name) is not None


def is_licence(name: str) -> bool:
    return LICENCE.fullmatch(name) is not None


def stated_licence(files: Mapping[str, Path]) -> dict[str, str]:
    """Return the licence keys of the front matter of the source's card."""
    readmes = [name for name in files if is_readme(name)]
    for name in sorted(readmes, key=lambda name: name.lower() != README.lower()):
        front = front_matter(files[name])
        licence = {}
        for key in _LICENCE_KEYS:
            values = front.get(key)
            if not isinstance(values, list):
                values = [values]
            if values and all(isinstance(v, str) and not _LOCAL_PATH.search(v) for v in values):
                licence[key] = ", ".join(values)
        if licence:
            return licence
    return {}


def front_matter(path: Path) -> dict[str, Any]:
    """Return the YAML at the top of a card. A file without valid YAML there gives no keys."""
    if not path.is_file():
        return {}
    block = _FRONT_MATTER.match(read_text(path))
    if block is None:
        return {}
    try:
        front = yaml.safe_load(block[1])
    except (yaml.YAMLError, ValueError, RecursionError):
        return {}
    if not isinstance(front, dict):
        return {}
    return front


def tags_of(path: Path) -> list[Any]:
    tags = front_matter(path).get("tags")
    if not isinstance(tags, list):
        return []
    return tags


def read_text(path: Path) -> str:
    raw = path.read_bytes()
    encoding = "utf-8-sig"
    if raw[:2] in (b"\xff\xfe", b"\xfe\xff"):
        encoding = "utf-16"
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError:
        return raw.decode("cp1252", "replace")


def _is_public_card(path: Path, source: str | None) -> bool:
    from huggingface_hub import constants

    if path.resolve().is_relative_to(Path(constants.HF_HUB_CACHE).resolve()):
        return True
    for snapshot in _cached_on_hub(source):  # A run's model/ has a copy of the hub's card.
        if (snapshot / README).is_file() and (snapshot / README).read_bytes() == path.read_bytes():
            return True
    tags = tags_of(path)
    if tags[:1] == ["qat"] or "generated_from_trainer" in tags:
        return False
    return "license" in front_matter(path) and not _LOCAL_PATH.search(read_text(path))


def _cached_on_hub(source: str | None) -> list[Path]:
    """Return this machine's copies of a model on the hub, one for each revision."""
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    if not source or Path(source).is_absolute():
        return []
    repository = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=source, repo_type="model"))
    return list(repository.glob("snapshots/*"))
