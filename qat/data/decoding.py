"""Opening a text file whatever its encoding, line ends and compression."""

import gzip
import io
import json
import logging
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from bs4 import UnicodeDammit

logger = logging.getLogger(__name__)

_WESTERN = "windows-1252"
_PART = 2**22
_BINARY_HEAD = 4096  # a NUL this early means another kind of file; a later one, a damaged text


class NotText(ValueError):
    """The file holds something else, such as an image or a spreadsheet."""


def encoding_of(path: Path) -> str:
    """Decodes the whole file, so that what is wrong with it is found before any work."""
    encoding, lines, good, bad, first_bad = "", 0, 0, 0, 0
    for raw in _parts(path):
        found = UnicodeDammit(raw, user_encodings=[json.detect_encoding(raw), _WESTERN])
        text, name = found.unicode_markup or "", found.original_encoding or "utf-8"
        if not lines and ("\0" in text[:_BINARY_HEAD] or text.startswith(("PK\3\4", "%PDF"))):
            raise NotText(f"{path} is not a text file; save it as text, JSON Lines, CSV or Parquet")
        if "\0" in text:
            line = lines + text.partition("\0")[0].count("\n") + 1
            raise ValueError(f"{path}, line {line}: a NUL character, which no text holds")
        if not name.startswith("utf"):
            encoding, text = name, raw.decode(errors="replace")
            first_bad = first_bad or lines + text.partition("\ufffd")[0].count("\n") + 1
            bad += text.count("\ufffd")
            text = text.replace("\ufffd", "")
        good += len(text) - len(text.encode("ascii", "ignore"))
        encoding, lines = encoding or name, lines + text.count("\n")
    # Windows-1252 would garble another code page, and UTF-8 with a few bad bytes.
    if first_bad and (encoding != _WESTERN or good * 10 > bad):
        raise ValueError(f"{path}, line {first_bad}: not valid utf-8; save the whole file as UTF-8")
    if first_bad:
        logger.warning("%s is not UTF-8, so it is read as Windows-1252.", path)
    return encoding or "utf-8"


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    """Past any byte-order mark. Every kind of line end reads as a newline."""
    with io.TextIOWrapper(_open_bytes(path), encoding) as file:
        if file.read(1) != "\ufeff":
            file.seek(0)
        yield file


def _parts(path: Path) -> Iterator[bytes]:
    """Whole lines, so that a file may be larger than memory. UTF-16 and UTF-32 cannot be cut so."""
    try:
        with _open_bytes(path) as file:
            while part := file.read(_PART):
                yield part + (file.read() if b"\0" in part else file.readline())
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is a damaged gzip file: {error}") from None


def _open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path) if zipped else path.open("rb"))
