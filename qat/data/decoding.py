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
_BINARY_HEAD = 4096  # a NUL this early means another kind of file; a later one, a damaged text


class NotText(ValueError):
    """The file holds something else, such as an image or a spreadsheet."""


def encoding_of(path: Path) -> str:
    """Decodes the whole file, so that what is wrong with it is found before any work."""
    try:
        with _open_bytes(path) as file:
            raw = file.read()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is a damaged gzip file: {error}") from None
    found = UnicodeDammit(raw, user_encodings=[json.detect_encoding(raw), _WESTERN])
    text, encoding = found.unicode_markup or "", found.original_encoding or "utf-8"
    if "\0" in text[:_BINARY_HEAD] or text.startswith(("PK\3\4", "%PDF")):
        raise NotText(f"{path} is not a text file; save it as text, JSON Lines, CSV or Parquet")
    if (at := text.find("\0")) >= 0:
        line = text.count("\n", 0, at) + 1
        raise ValueError(f"{path}, line {line}: a NUL character, which no text holds")
    if not encoding.startswith("utf"):
        _check_western(path, raw, encoding)
    return encoding


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    """Past any byte-order mark. Every kind of line end reads as a newline."""
    with io.TextIOWrapper(_open_bytes(path), encoding) as file:
        if file.read(1) != "\ufeff":
            file.seek(0)
        yield file


def _check_western(path: Path, raw: bytes, encoding: str) -> None:
    """Refuse what Windows-1252 would garble: another code page, or UTF-8 with a few bad bytes."""
    lenient = raw.decode(errors="replace")
    bad = lenient.count("\ufffd")
    good = len(lenient) - len(lenient.encode("ascii", "ignore")) - bad
    if encoding != _WESTERN or good * 10 > bad:
        line = lenient.count("\n", 0, lenient.find("\ufffd")) + 1
        raise ValueError(f"{path}, line {line}: not valid utf-8; save the whole file as UTF-8")
    logger.warning("%s is not UTF-8, so it is read as Windows-1252.", path)


def _open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path) if zipped else path.open("rb"))
