"""The record in an exported folder: the files that the export wrote, with their hashes."""

import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from qat.exporters.seal import FORMAT, VERSION
from qat.storage.known_files import PROCESSOR, TOKENIZER, TOKENIZER_CONFIG, VOCABULARY
from qat.utils.files import check_version, read_settings, write_json

RECORD = "qat_export.json"

WEIGHT_FILES = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(encoder_|decoder_)?model\.onnx(\.data)?"
)
"""The weights: in one file, in shards with their index, or in ONNX graphs with their data."""
RUNTIME_FILES = re.compile(
    rf"{WEIGHT_FILES.pattern}|{TOKENIZER.pattern}|{PROCESSOR.pattern}"
    r"|(qat|config|generation_config|adapter_config)\.json"
)
"""The files that a runtime reads if they are in a model's folder, whoever has put them there."""


@dataclass(frozen=True)
class Record:
    """The list of its own files that an exported folder holds."""

    target: str
    """The export format that the folder was written for."""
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
    """Return a file's SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
