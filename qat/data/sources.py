"""Reading the rows and documents of the files or the hub data set that a user names."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from qat.data.decoding import NotText, codec_name, encoding_of
from qat.data.discovery import find_files, is_saved_data_set, local_path
from qat.data.json_rows import TOO_DEEP as TOO_DEEP
from qat.data.json_rows import read_json, starts_with_json_row
from qat.data.tables import header_separator, read_table

logger = logging.getLogger(__name__)

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_JSON = (".json", ".jsonl", ".ndjson")
_SHUFFLED = 10_000  # rows of a hub data set, beside the order of its shards


class Row(NamedTuple):
    origin: str  # rows of one origin have the same columns
    place: str  # for messages
    values: object
    padded: bool = False  # Arrow has filled its objects with nulls for the keys that they lack


class TextFile(NamedTuple):
    """One document, which may be larger than memory."""

    path: Path
    encoding: str


@dataclass(frozen=True)
class Source:
    """A file, folder, glob or hub data set. `config` and `split` are for the last."""

    name: str
    config: str | None = None
    split: str | None = None
    seed: int = 0
    shuffle: bool = True
    """For a hub data set, of which only a part is read."""
    held_out: bool = False
    """Whether it is for evaluation, which decides the split if none is named."""
    encoding: str | None = field(default=None, kw_only=True)
    """The encoding of those text files that are not UTF-8. By default, it is detected for each."""
    left_out: Counter[str] = field(default_factory=Counter, init=False, compare=False)
    """The files and rows that the latest `read` passed over, by a plain description."""

    def __post_init__(self) -> None:
        if self.encoding is not None:
            codec_name(self.encoding)

    def files(self) -> list[Path]:
        """The files that are read. A hub data set has none."""
        return find_files(self.name, Counter())

    def read(
        self, known: Collection[str], counts: Counter[str] | None = None
    ) -> Iterator[Row | TextFile]:
        """The rows and documents. `known` are column names in lower case.

        What is passed over is counted in `left_out`. A caller that does not read that may give
        `counts`, to which the same numbers are added at the end.
        """
        self.left_out.clear()
        yield from self._read(known, self.left_out)
        if counts is not None:
            counts.update(self.left_out)

    def _read(self, known: Collection[str], counts: Counter[str]) -> Iterator[Row | TextFile]:
        path = local_path(self.name)
        if is_saved_data_set(path):
            yield from _numbered(self.name, self._data_set(saved=True), padded=True)
            return
        files = find_files(self.name, counts)
        if not files:
            yield from _numbered(self.name, self._data_set(saved=False), padded=True)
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

    def _data_set(self, saved: bool) -> Iterable[object]:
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
            usual = ("test", "validation") * self.held_out + ("train",)
            only = next(iter(data)) if len(data) == 1 else usual[0]
            split = self.split or next((name for name in usual if name in data), only)
            if split not in data:
                raise ValueError(f"{self.name} has no split {split!r}, only {', '.join(data)}")
            logger.info("Reading the split %r of %s.", split, self.name)
            data = data[split]
        if saved:
            data = data.to_iterable_dataset()
        elif self.shuffle:
            large = any(hasattr(kind, "decode_example") for kind in (data.features or {}).values())
            data = data.shuffle(self.seed, buffer_size=_SHUFFLED // (10 if large else 1))
        # Images and sound stay as bytes, since datasets would need a video library to decode sound.
        return data.decode(False) if data.features else data


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Says where in the data an error arose."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def _read_file(
    path: Path, encoding: str | None, known: Collection[str], counts: Counter[str]
) -> Iterator[Row | TextFile]:
    # Editors and browsers add ".txt" to a name.
    name = path.name.lower().removesuffix(".gz")
    suffix = Path(name.removesuffix(".txt")).suffix
    if suffix in (".parquet", ".arrow"):
        yield from _numbered(str(path), _columnar(path, suffix[1:]), padded=True)
        return
    encoding = encoding_of(path, encoding)
    separator = _SEPARATORS.get(suffix)
    is_json = suffix in _JSON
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


def _columnar(path: Path, kind: str) -> Iterator[object]:
    from pyarrow import ArrowException, dataset, ipc

    try:
        with path.open("rb") as file:
            is_stream = kind == "arrow" and file.read(6) != b"ARROW1"  # as datasets writes them
        batches = (
            ipc.open_stream(path)
            if is_stream
            else dataset.dataset(path, format=kind).to_batches(batch_size=1024)
        )
        for batch in batches:
            yield from batch.to_pylist()
    except (ArrowException, OSError) as error:
        raise ValueError(f"{path} is not a readable {kind} file: {error}") from error


def _numbered(origin: str, rows: Iterable[object], padded: bool = False) -> Iterator[Row]:
    return (Row(origin, f"{origin}, row {n}", row, padded) for n, row in enumerate(rows, 1))
