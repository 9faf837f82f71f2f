"""Checksums that tell whether a file still holds what was written to it.

A crash of the machine can leave a file cut short, or of the right length and full of zeros. Each
sealed file has a small hidden companion with its checksum.
"""

import json
import zlib
from pathlib import Path

from qat.utils.files import check_version, read_settings, write_json
from qat.utils.tensors import read_metadata

FORMAT = "qat-checksum"
VERSION = 1
_SUFFIX = ".checksum"
_CHUNK_BYTES = 2**22
_HEAD_BYTES = 64


def checksum(path: Path) -> str:
    """Return the size and the CRC-32 of a file."""
    crc = 0
    with path.open("rb") as file:
        for chunk in iter(lambda: file.read(_CHUNK_BYTES), b""):
            crc = zlib.crc32(chunk, crc)
        return f"{file.tell()}:{crc:08x}"


def matches(path: Path, expected: str) -> bool:
    """Return whether the file exists and has this checksum."""
    return path.is_file() and checksum(path) == expected


def seal(path: Path) -> None:
    """Record the checksum of a file that was just written, and so is still in the page cache."""
    record = {"format": FORMAT, "version": VERSION, "checksum": checksum(path)}
    write_json(_checksum_file(path), record)


def unseal(path: Path) -> None:
    """Remove a file's checksum, if it has one."""
    _checksum_file(path).unlink(missing_ok=True)


def remove_sealed(path: Path) -> None:
    """Remove a file and its checksum, where they exist."""
    unseal(path)
    path.unlink(missing_ok=True)


def is_damaged(path: Path) -> bool:
    """Return whether a file differs from what was sealed, or has gone since.

    A file has no checksum if an earlier release wrote it, or if its writer was killed just after.
    It then counts as damaged only if it cannot be read.
    """
    companion = _checksum_file(path)
    if not companion.exists():
        return path.exists() and not _is_readable(path)
    try:
        record = json.loads(companion.read_bytes())
    except ValueError:
        return True
    check_version(record, FORMAT, VERSION, companion)
    return not matches(path, record["checksum"])


def damaged_files(folder: Path) -> list[Path]:
    """Return the files directly in `folder` that are damaged or have gone."""
    paths = set()
    for path in folder.glob("*"):
        if path.name.startswith(".") and path.name.endswith(_SUFFIX):
            paths.add(path.with_name(path.name[1:].removesuffix(_SUFFIX)))
        elif path.is_file():
            paths.add(path)
    return sorted(path for path in paths if is_damaged(path))


def _checksum_file(path: Path) -> Path:
    return path.with_name(f".{path.name}{_SUFFIX}")


def _is_readable(path: Path) -> bool:
    """Return whether a file parses, if we know its kind, and does not start with zeros."""
    try:
        if path.suffix == ".safetensors":
            read_metadata(path)
        elif path.suffix == ".json":
            read_settings(path, max_bytes=path.stat().st_size)
    except ValueError:
        return False
    with path.open("rb") as file:
        return any(file.read(_HEAD_BYTES))
