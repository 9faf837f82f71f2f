"""A checksum inside a file, which shows that an export wrote it and that nobody has changed it.

A GGUF file, its card and its Modelfile each carry one. A mere mark would not do, since editors and
tools such as llama-quantize keep it.
"""

import hashlib
import re
from pathlib import Path

from qat.utils.files import check_version

FORMAT = "qat-export"
VERSION = 1
_BLANK = "0" * 64
UNSEALED = f"{FORMAT} {VERSION} sha256:{_BLANK}"
"""What a writer puts near the start of its file, for `seal` to fill in."""
_SEAL = re.compile(rb"qat-export (\d+) sha256:([0-9a-f]{64})")
_HEAD_BYTES = 2**12


def seal(path: Path) -> None:
    """Fill in the checksum of a finished file. A file with no place for one stays as it is."""
    match = _find(path)
    if match is None:
        return
    checksum = _checksum(path, match)
    with path.open("r+b") as file:
        file.seek(match.start(2))
        file.write(checksum.encode())


def stated_checksum(path: Path) -> str | None:
    """Return the checksum that the file carries, be it right or not."""
    match = _find(path)
    if match is None:
        return None
    return match[2].decode()


def is_intact(path: Path) -> bool:
    """Tell whether an export wrote the file, and nobody has changed it since."""
    match = _find(path)
    return match is not None and _checksum(path, match) == match[2].decode()


def _find(path: Path) -> re.Match[bytes] | None:
    """Find the seal near the start of a file. One from a later release is refused."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        match = _SEAL.search(file.read(_HEAD_BYTES))
    if match is not None:
        check_version({"format": FORMAT, "version": int(match[1])}, FORMAT, VERSION, path)
    return match


def _checksum(path: Path, match: re.Match[bytes]) -> str:
    """Hash the file as it was before the checksum was filled in."""
    digest = hashlib.sha256(match.string[: match.start(2)] + _BLANK.encode())
    with path.open("rb") as file:
        file.seek(match.end(2))
        return hashlib.file_digest(file, lambda: digest).hexdigest()
