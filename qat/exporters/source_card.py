"""What an export may say and pass on about its source: its name, its licence and its card."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from qat.storage.known_files import CARD, LICENCE

README = "README.md"
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\r?\n---[ \t]*(?:\r?\n|\Z)", re.DOTALL)
_LICENCE_KEYS = ("license", "license_name", "license_link")
_LOCAL_PATH = re.compile(r"(?<![\w/.<])(/(?!/)[\w.-]+/|~/|\.\./|[A-Za-z]:\\|file:/)")


class PublicName(NamedTuple):
    """What an export may call its source."""

    name: str
    on_hub: bool = False


def public_name(source: str | None) -> PublicName:
    """Return a source's name on the hub. Of a local path, only the last part is given."""
    if not source:
        return PublicName("")
    if Path(source).exists():
        return PublicName(Path(source).resolve().name)
    if _cached_on_hub(source):
        return PublicName(source, on_hub=True)
    return PublicName(Path(source).name)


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
    """Map each side file's name in an export to its name in the source."""
    names: dict[str, str] = {}
    for name in files:
        if name.lower() == README.lower():  # Our own card takes that name.
            names[_spare_readme_name([*files, *names])] = name
        else:
            names[name] = name
    return names


def is_readme(name: str) -> bool:
    return CARD.fullmatch(name) is not None


def is_licence(name: str) -> bool:
    return LICENCE.fullmatch(name) is not None


def stated_licence(files: Mapping[str, Path]) -> dict[str, str]:
    """Return the licence keys of the front matter of the source's card."""
    readmes = [name for name in files if is_readme(name)]
    for name in sorted(readmes, key=lambda name: name.lower() != README.lower()):
        licence = _licence_keys(front_matter(files[name]))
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
    """Return the tags in a card's front matter."""
    tags = front_matter(path).get("tags")
    if not isinstance(tags, list):
        return []
    return tags


def read_text(path: Path) -> str:
    """Read a text file in UTF-8 or UTF-16, or else in Windows-1252, which never fails."""
    raw = path.read_bytes()
    encoding = "utf-8-sig"
    if raw[:2] in (b"\xff\xfe", b"\xfe\xff"):
        encoding = "utf-16"
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError:
        return raw.decode("cp1252", "replace")


def _spare_readme_name(taken: list[str]) -> str:
    """Return the first of SOURCE_README.md, SOURCE_README.2.md and so on that is not taken."""
    lowered = {name.lower() for name in taken}
    name = "SOURCE_README.md"
    number = 1
    while name.lower() in lowered:
        number += 1
        name = f"SOURCE_README.{number}.md"
    return name


def _licence_keys(front: dict[str, Any]) -> dict[str, str]:
    """Return those licence keys of a front matter that are text, and name no local path."""
    licence = {}
    for key in _LICENCE_KEYS:
        values = front.get(key)
        if not isinstance(values, list):
            values = [values]
        if values and all(isinstance(v, str) and not _LOCAL_PATH.search(v) for v in values):
            licence[key] = ", ".join(values)
    return licence


def _is_public_card(path: Path, source: str | None) -> bool:
    """Apply the rule that `publishable` states to one README."""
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
