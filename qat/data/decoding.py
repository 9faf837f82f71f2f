"""This module opens a text file whatever its encoding, line ends and compression."""

import codecs
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

logger = logging.getLogger(__name__)

_PART = 2**20  # this many bytes are in memory at a time
_SAMPLE = 2**15  # the detector is given this many bytes
_BINARY_HEAD = 4096  # a NUL this early means another kind of file; a later one, a damaged text
_OTHER_FORMATS = (b"PK\3\4", b"%PDF")  # these may have no NUL in their head
_LFS_POINTER = re.compile(rb"version \S+/spec/v1\r?\noid sha256:")
_LONG_ASCII = re.compile(rb"([\x01-\x7f]{32})[\x01-\x7f]+([\x01-\x7f]{32})")
_WIDE_ENCODINGS = ("utf-16", "utf-32")
_SEVEN_BIT_ENCODINGS = ("iso2022", "utf-7", "hz")  # every file in these is also valid UTF-8

# This handler decodes bad bytes as a lone surrogate, which valid text never holds.
_MARK_ERRORS = "qat-mark"
codecs.register_error(_MARK_ERRORS, lambda error: ("\ud800", cast(UnicodeDecodeError, error).end))


class NotText(ValueError):
    """The file holds something else, such as an image or a spreadsheet."""


def encoding_of(path: Path, requested: str | None = None) -> str:
    """Return the encoding in which the whole of a file decodes.

    Valid UTF-8 is always read as such, so that it can lie beside files that need the `requested`
    encoding. Any other file is in that encoding, or by default in the one that chardet detects.

    Raises:
        NotText: The file is of another kind.
        ValueError: The file is damaged, or is not in that encoding. The message names the line.
    """
    if requested is not None:
        requested = codec_name(requested)
    head = _head(path)
    if head.startswith(_OTHER_FORMATS):
        raise _not_text(path)
    if _LFS_POINTER.match(head):
        raise ValueError(f"{path} is only a pointer to its contents; run: git lfs pull")

    if b"\0" in head:  # only UTF-16 and UTF-32 have NUL bytes in their text
        encoding = requested or ""
        if not encoding.startswith(_WIDE_ENCODINGS):
            encoding = _detect(head)
        if not encoding.startswith(_WIDE_ENCODINGS):
            raise _not_text(path)
    elif requested is not None and requested.startswith(_SEVEN_BIT_ENCODINGS):
        encoding = requested
    elif _undecodable_line(path, "utf-8") is None:
        return "utf-8"
    else:
        encoding = requested or _detected_encoding(path)

    line = _undecodable_line(path, encoding)
    if line is not None:
        raise ValueError(
            f"{path}, line {line}: not valid {encoding}; name the file's encoding with --encoding, "
            "or save all of it as UTF-8"
        )
    return encoding


def codec_name(encoding: str) -> str:
    """Return Python's own name for a text encoding."""
    try:
        "a".encode(encoding)  # this also refuses codecs that are not for text, such as base64
    except LookupError:
        raise ValueError(
            f"--encoding {encoding} is not known; give one such as utf-16, cp1251 or mac-roman"
        ) from None
    return codecs.lookup(encoding).name


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    """Open a file past any byte-order mark. Every kind of line end reads as a newline."""
    with _open_bytes(path) as raw, io.TextIOWrapper(raw, encoding) as file:
        if file.read(1) != "\ufeff":
            file.seek(0)
        yield file


def check_no_code_fence(path: Path, encoding: str) -> None:
    """Refuse a file of rows that was pasted with its Markdown code fence."""
    with open_text(path, encoding) as file:
        if file.read(3) == "```":
            raise ValueError(f"{path}, line 1: a Markdown code fence; remove the lines with ```")


def _detect(sample: bytes) -> str:
    """Return the encoding that chardet finds, or an empty string."""
    import chardet

    name = chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB)["encoding"]
    if name is None:
        return ""
    return codec_name(name)


def _detected_encoding(path: Path) -> str:
    """Detect the encoding of a file that is not valid UTF-8, and log it with some words."""
    # ASCII says nothing about the encoding, and would crowd the rest out of the sample.
    sample = b""
    for part in _parts(path):
        sample += _LONG_ASCII.sub(rb"\1 \2", part)
        if len(sample) >= _SAMPLE:
            break
    encoding = _detect(sample[:_SAMPLE])
    if not encoding or (not encoding.startswith(_WIDE_ENCODINGS) and _is_partly_utf8(path)):
        return "utf-8"  # in which the file is then refused, with the line
    words = sample.decode(encoding, errors="ignore").split()
    example = " ".join(word for word in words if not word.isascii())[:40]
    logger.warning(
        "%s is read as %s (%r). To overrule that, pass --encoding.", path, encoding, example
    )
    return encoding


def _is_partly_utf8(path: Path) -> bool:
    """Return whether more lines are UTF-8 than can be by chance, so that no one encoding fits."""
    valid_bytes = 0
    invalid_bytes = 0
    for part in _parts(path):
        for line in part.splitlines():
            if line.isascii():
                continue
            if "\ufffd" in line.decode(errors="replace"):
                invalid_bytes += len(line)
            else:
                valid_bytes += len(line)
    return 10 * valid_bytes > invalid_bytes


def _undecodable_line(path: Path, encoding: str) -> int | None:
    """Return the number of the first line that does not decode, if there is one."""
    line = 1
    with _open_bytes(path) as raw, io.TextIOWrapper(raw, encoding, _MARK_ERRORS) as file:
        while True:
            text = ""
            try:
                text = file.read(_PART)
                text.encode()  # this fails at the surrogate that marks a bad byte
            except UnicodeEncodeError as error:
                return line + text.count("\n", 0, error.start)
            except UnicodeError:  # a byte-order mark is missing
                return line
            if not text:
                return None
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise ValueError(f"{path}, line {line}: a NUL character, which no text holds")
            line += text.count("\n")


def _head(path: Path) -> bytes:
    with _open_bytes(path) as file:
        return file.read(_BINARY_HEAD)


def _parts(path: Path) -> Iterator[bytes]:
    """Yield the bytes of a file in parts, which are cut at line ends where there are any."""
    with _open_bytes(path) as file:
        for part in iter(lambda: file.read(_PART), b""):
            yield part + file.readline(_PART)


@contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, and decompress it if it is gzipped, whatever its name."""
    try:
        with path.open("rb") as file:
            if file.peek(2).startswith(b"\x1f\x8b"):
                with gzip.open(file) as unzipped:
                    yield cast(IO[bytes], unzipped)
            else:
                yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is a damaged gzip file: {error}") from None
    except PermissionError as error:
        raise ValueError(f"{error.filename} cannot be read: {error.strerror}") from None


def _not_text(path: Path) -> NotText:
    return NotText(f"{path} is not a text file; save it as text, JSON Lines, CSV or Parquet")
