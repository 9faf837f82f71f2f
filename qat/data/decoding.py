"""Opening a text file whatever its encoding, line ends and compression."""

import codecs
import gzip
import io
import logging
import zlib
from pathlib import Path
from typing import IO, Any

logger = logging.getLogger(__name__)

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_PIECE = 2**20


class NotText(ValueError):
    """The file holds something else, such as an image or a spreadsheet."""


def encoding_of(path: Path) -> str:
    """Reads the whole file, so that a bad byte is found before any work."""
    try:
        with _open_bytes(path) as file:
            head = file.read(4096)
        encoding = _declared(head)
        if encoding == "utf-8" and (b"\0" in head or head.startswith((b"PK\3\4", b"%PDF"))):
            raise NotText(f"{path} is not a text file; save it as text, JSON Lines, CSV or Parquet")
        line = _first_bad_line(path, encoding)
        if line is None:
            return encoding
        if encoding == "utf-8" and not _has_utf8(path) and not _first_bad_line(path, "cp1252"):
            logger.warning("%s is not UTF-8, so it is read as Windows-1252.", path)
            return "cp1252"
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is a damaged gzip file: {error}") from None
    raise ValueError(f"{path}, line {line}: not valid {encoding}; save the whole file as UTF-8")


def open_text(path: Path, encoding: str) -> IO[str]:
    """Every kind of line end reads as a newline."""
    return io.TextIOWrapper(_open_bytes(path), encoding)


def _open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")


def _declared(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as a zero in every other byte.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) < len(head) / 50:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _first_bad_line(path: Path, encoding: str) -> int | None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with _open_bytes(path) as file:
        try:
            while piece := file.read(_PIECE):
                line += decoder.decode(piece).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            return line + error.object[: error.start].count(b"\n")
    return None


def _has_utf8(path: Path) -> bool:
    """Whether the file is mostly UTF-8, which Windows-1252 would garble."""
    good = bad = 0
    with io.TextIOWrapper(_open_bytes(path), "utf-8", errors="replace") as file:
        while text := file.read(_PIECE):
            bad += text.count("\ufffd")
            good += len(text) - len(text.encode("ascii", "ignore")) - text.count("\ufffd")
    return good * 10 > bad
