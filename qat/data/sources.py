"""This module reads the rows and documents of the files or the hub data set that a user names."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, cast

from qat.data.decoding import NotText, codec_name, encoding_of
from qat.data.discovery import find_files, is_saved_data_set, local_path
from qat.data.json_rows import read_json, starts_with_json_row
from qat.data.tables import header_separator, read_table

logger = logging.getLogger(__name__)

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# A hub data set is shuffled by its shards, and within a buffer of this many rows.
_SHUFFLE_BUFFER = 10_000
_MEDIA_SHUFFLE_BUFFER = 1_000


class Row(NamedTuple):
    """A row is one record of a file or a data set."""

    origin: str
    """This names the file or the data set. Rows of one origin have the same columns."""
    place: str
    """Error messages name the row by this origin and line."""
    values: object
    padded: bool = False
    """This is true if Arrow has filled its objects with nulls for the keys that they lack."""


class TextFile(NamedTuple):
    """A text file is one document, which may be larger than memory."""

    path: Path
    encoding: str


@dataclass(frozen=True)
class Source:
    """A source is a file, a folder, a glob, or a hub data set with its `config` and `split`."""

    name: str
    config: str | None = None
    split: str | None = None
    seed: int = 0
    shuffle: bool = True
    """Only a hub data set is shuffled, since only a part of it is read."""
    held_out: bool = False
    """A source for evaluation prefers the splits `test` and `validation`."""
    encoding: str | None = field(default=None, kw_only=True)
    """Text files that are not UTF-8 have this encoding. By default, it is detected for each."""
    left_out: Counter[str] = field(default_factory=Counter, init=False, compare=False)
    """This counts the files and rows that the latest `read` passed over, by description."""

    def __post_init__(self) -> None:
        if self.encoding is not None:
            codec_name(self.encoding)  # an unknown encoding fails before any work

    def files(self) -> list[Path]:
        """Return the files that are read. A hub data set has none."""
        return find_files(self.name, Counter())

    def is_on_hub(self) -> bool:
        """Return whether this is a hub data set, which is streamed."""
        return not self.files()

    def read(
        self, known: Collection[str], counts: Counter[str] | None = None
    ) -> Iterator[Row | TextFile]:
        """Yield the rows and documents, and count what is passed over in `left_out`.

        Args:
            known: The names, in lower case, of the columns that tell rows from plain text.
            counts: The numbers of `left_out` are added to it at the end.
        """
        self.left_out.clear()
        yield from self._read(known, self.left_out)
        if counts is not None:
            counts.update(self.left_out)

    def _read(self, known: Collection[str], counts: Counter[str]) -> Iterator[Row | TextFile]:
        path = local_path(self.name)
        if is_saved_data_set(path):
            yield from _arrow_rows(self.name, self._stream_data_set(saved=True))
            return
        files = find_files(self.name, counts)
        if not files:
            yield from _arrow_rows(self.name, self._stream_data_set(saved=False))
            return
        if self.config or self.split:
            raise ValueError(f"{self.name} is local, so it has no config or split to choose")
        for file in files:
            try:
                yield from _read_file(file, self.encoding, known, counts)
            except NotText as error:
                if not path.is_dir():
                    raise
                logger.warning("Left out: %s.", error)
                counts["files that are not text"] += 1

    def _stream_data_set(self, saved: bool) -> Iterable[object]:
        """Stream a `saved` folder of `datasets`, or else a hub data set."""
        import datasets

        try:
            if saved:
                data = datasets.load_from_disk(local_path(self.name))
            else:
                data = datasets.load_dataset(self.name, self.config, streaming=True)
        except Exception as error:  # datasets and the hub have many classes for "not found"
            raise ValueError(
                f"{self.name} is neither a file nor a data set that can be read: {error}"
            ) from error
        if isinstance(data, dict):
            data = data[self._choose_split(list(data))]
        if saved:
            data = data.to_iterable_dataset()
        elif self.shuffle:
            data = data.shuffle(self.seed, buffer_size=_shuffle_buffer(data.features))
        if data.features:
            # Media stay as bytes, since datasets would need a video library to decode sound.
            data = data.decode(False)
        return cast(Iterable[object], data)

    def _choose_split(self, splits: list[str]) -> str:
        """Return the split that the user named, or else the usual one, or else the only one."""
        preferred = ["train"]
        if self.held_out:
            preferred = ["test", "validation", "train"]
        candidates = [name for name in preferred if name in splits]
        if len(splits) == 1:
            candidates = splits
        split = self.split or next(iter(candidates), preferred[0])
        if split not in splits:
            raise ValueError(f"{self.name} has no split {split!r}, only {', '.join(splits)}")
        logger.info("Reading the split %r of %s.", split, self.name)
        return split


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Prefix the message of a `ValueError` with the place in the data where it arose."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def _shuffle_buffer(features: dict[str, Any] | None) -> int:
    """Return how many rows to shuffle at a time. Rows with images or sound are large."""
    if features and any(hasattr(feature, "decode_example") for feature in features.values()):
        return _MEDIA_SHUFFLE_BUFFER
    return _SHUFFLE_BUFFER


def _read_file(
    path: Path, encoding: str | None, known: Collection[str], counts: Counter[str]
) -> Iterator[Row | TextFile]:
    """Yield the rows of a file, or the file itself if it is one document."""
    # Editors and browsers add ".txt" to a name.
    name = path.name.lower().removesuffix(".gz").removesuffix(".txt")
    suffix = Path(name).suffix
    if suffix in (".parquet", ".arrow"):
        yield from _arrow_rows(str(path), _read_columnar(path, file_format=suffix[1:]))
        return
    encoding = encoding_of(path, encoding)
    separator = _SEPARATORS.get(suffix)
    is_json = suffix in _JSON_SUFFIXES
    if separator is None and not is_json:  # the name says nothing, so the first row decides
        is_json = starts_with_json_row(path, encoding, known)
        separator = header_separator(path, encoding, known)
        if is_json or separator:
            logger.info("%s starts with a row or a header, so it is read as rows.", path)

    if is_json:
        for place, row in read_json(path, encoding, known, counts):
            yield Row(str(path), f"{path}, {place}", row)
    elif separator:
        for line, cells in read_table(path, encoding, separator, known, counts):
            yield Row(str(path), f"{path}, line {line}", cells)
    else:
        yield TextFile(path, encoding)


def _read_columnar(path: Path, file_format: str) -> Iterator[object]:
    """Yield the records of a Parquet or an Arrow file, which is read a batch at a time."""
    from pyarrow import ArrowException, dataset, ipc

    try:
        with path.open("rb") as file:
            magic = file.read(6)
        if file_format == "arrow" and magic != b"ARROW1":  # datasets writes Arrow as a stream
            batches = ipc.open_stream(path)
        else:
            batches = dataset.dataset(path, format=file_format).to_batches(batch_size=1024)
        for batch in batches:
            yield from batch.to_pylist()
    except (ArrowException, OSError) as error:
        raise ValueError(f"{path} is not a readable {file_format} file: {error}") from error


def _arrow_rows(origin: str, records: Iterable[object]) -> Iterator[Row]:
    for number, values in enumerate(records, 1):
        yield Row(origin, f"{origin}, row {number}", values, padded=True)
