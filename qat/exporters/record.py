"""What an export wrote, and which trained model it was made from."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from qat.data.sampling import cache_folder
from qat.exporters.seal import FORMAT, VERSION, stated_checksum
from qat.storage.known_files import PROCESSOR, TOKENIZER, TOKENIZER_CONFIG, VOCABULARY
from qat.storage.saved import is_saved
from qat.utils.files import check_version, read_settings, write_json

logger = logging.getLogger(__name__)

RECORD = "qat_export.json"
_NOTE_FORMAT, _NOTE_VERSION = "qat-export-note", 1

WEIGHT_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
RUNTIME_FILES = re.compile(
    rf"{WEIGHT_FILES.pattern}|{TOKENIZER.pattern}|{PROCESSOR.pattern}"
    r"|(qat|config|generation_config|adapter_config)\.json"
)
"""The files that a runtime reads if they are in a model's folder, whoever has put them there."""


@dataclass(frozen=True)
class Record:
    """The list of its own files that an exported folder holds."""

    target: str
    files: dict[str, str]
    """The SHA-256 of each file, by its name in the folder."""

    def is_intact(self, folder: Path, name: str) -> bool:
        """Tell whether the export wrote this file, and nobody has changed it since."""
        path = folder / name
        return name in self.files and path.is_file() and digest_of(path) == self.files[name]


def write_record(folder: Path, target: str) -> None:
    """Record every file that is in a newly written folder."""
    files = {name: digest_of(folder / name) for name in files_in(folder)}
    contents = {"format": FORMAT, "version": VERSION, "target": target, "files": files}
    write_json(folder / RECORD, contents)


def read_record(folder: Path) -> Record | None:
    """Return the folder's record. One that is missing or damaged proves nothing, and gives None."""
    try:
        contents = read_settings(folder / RECORD)
    except ValueError:
        return None
    if not isinstance(contents, dict) or contents.get("format") != FORMAT:
        return None
    check_version(contents, FORMAT, VERSION, folder / RECORD)
    if not isinstance(contents.get("target"), str) or not isinstance(contents.get("files"), dict):
        return None
    return Record(contents["target"], contents["files"])


def has_tokenizer(names: Iterable[str]) -> bool:
    """Tell whether the files with these names hold a tokenizer, or a part of one."""
    return any(VOCABULARY.fullmatch(name) or name == TOKENIZER_CONFIG for name in names)


def files_in(folder: Path) -> list[str]:
    """List the files in a folder and below it. Links to other folders are not followed."""
    names = []
    for parent, _, files in os.walk(folder):
        names += [Path(parent, file).relative_to(folder).as_posix() for file in files]
    return sorted(names)


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remember_model(export: Path, saved: Path) -> None:
    """Note where the trained model lies. An export may be published, so the cache holds that."""
    note = _note_of(export)
    if note is None:
        return
    saved = saved.resolve()
    # The relative path still holds after both were moved together.
    paths = [str(saved)]
    if saved.anchor == export.resolve().anchor:
        paths.insert(0, os.path.relpath(saved, export.resolve().parent))
    try:
        write_json(note, {"format": _NOTE_FORMAT, "version": _NOTE_VERSION, "paths": paths})
    except OSError as error:
        logger.info("qat verify may need --model, since the cache cannot be written: %s", error)


def remembered_model(export: Path) -> Path | None:
    """Return the saved model that this machine made the export from, if it is still there."""
    note = _note_of(export)
    if note is None or not note.is_file():
        return None
    contents = json.loads(note.read_bytes())
    check_version(contents, _NOTE_FORMAT, _NOTE_VERSION, note)
    folders = [export.resolve().parent / path for path in contents["paths"]]
    return next(filter(is_saved, folders), None)


def _note_of(export: Path) -> Path | None:
    """A note is named after the export's contents, so that it survives a move or a copy."""
    key = stated_checksum(export)
    if (export / RECORD).is_file():
        key = digest_of(export / RECORD)
    if key is None:
        return None
    return cache_folder() / "exports" / f"{key}.json"
