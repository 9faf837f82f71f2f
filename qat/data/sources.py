"""Finding the files or the hub data set that a user names, and reading their rows."""

import glob
import json
import logging
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from qat.data.decoding import NotText, encoding_of, open_text
from qat.data.tables import read_table

logger = logging.getLogger(__name__)

_FILE_SUFFIXES = (".txt", ".raw", ".md", ".json", ".jsonl", ".csv", ".tsv", ".parquet", ".gz")
_OF_ROWS = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
_HEAD = 2**20  # characters in which a file of another name must show that it holds rows
TOO_DEEP = f"JSON may nest less than {sys.getrecursionlimit():,} levels deep"
_SHUFFLED = 10_000  # rows of a hub data set, beside the order of its shards
_NOT_DATA = re.compile(r"(readme|licen[sc]e)(\..*)?|dataset_infos?\.json|desktop\.ini", re.I)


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
    """The encoding of the text files. By default, it is detected for each."""
    left_out: Counter[str] = field(default_factory=Counter, init=False, compare=False)
    """The files and rows that the latest `read` passed over, by a plain description."""

    def files(self) -> list[Path]:
        """Empty for a hub data set."""
        path = Path(self.name).expanduser()
        if path.is_file():
            return [path]
        if path.is_dir():
            inside = (p for p in path.rglob("*") if p.is_file())
            found = [p for p in inside if not any(n[0] == "." for n in p.relative_to(path).parts)]
        elif glob.has_magic(self.name):
            matched = glob.glob(str(path), recursive=True)  # noqa: PTH207
            found = [Path(p) for p in matched if Path(p).is_file()]
        elif self._could_be_on_hub(path):
            return []
        else:
            raise ValueError(f"{self.name}: no such file or folder")
        if not found:
            raise ValueError(f"{self.name} holds no files")
        return sorted(found)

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
        files = self.files()
        if not files or any(path.name in ("state.json", "dataset_dict.json") for path in files):
            yield from _numbered(self.name, self._data_set(saved=bool(files)), padded=True)
            return
        if self.config or self.split:
            raise ValueError(f"{self.name} is local, so it has no config or split to choose")
        in_folder = Path(self.name).expanduser().is_dir()
        for path in files:
            try:
                if in_folder and _NOT_DATA.fullmatch(path.name):
                    raise NotText(f"{path} describes the data")
                yield from _read_file(path, self.encoding, known, counts)
            except NotText as error:
                if not in_folder:
                    raise
                logger.warning("Left out: %s.", error)
                counts["files that hold no data"] += 1

    def _could_be_on_hub(self, path: Path) -> bool:
        if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", self.name):
            return False
        in_local_folder = len(path.parts) > 1 and path.parent.is_dir()
        return path.suffix.lower() not in _FILE_SUFFIXES and not in_local_folder

    def _data_set(self, saved: bool) -> Iterable[object]:
        import datasets

        try:
            if saved:
                data = datasets.load_from_disk(Path(self.name).expanduser())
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
    encoding = encoding or encoding_of(path)
    if suffix not in _OF_ROWS and (suffix := _kind_of_rows(path, encoding, known)):
        logger.info("%s holds rows, so it is read as %s.", path, suffix)
    if suffix in (".csv", ".tsv"):
        separator = "," if suffix == ".csv" else "\t"
        for line, values in read_table(path, encoding, separator, known, counts):
            yield Row(str(path), f"{path}, line {line}", values)
    elif suffix in (".json", ".jsonl", ".ndjson"):
        yield from _json(path, encoding, counts, by_line=suffix != ".json")
    else:
        yield TextFile(path, encoding)


def _kind_of_rows(path: Path, encoding: str, known: Collection[str]) -> str:
    """The suffix that fits a file which starts with a row or a header of `known` columns."""
    with open_text(path, encoding) as file:
        head = file.read(_HEAD).lstrip()
    if head.startswith(("{", "[")):
        try:
            first = json.JSONDecoder().raw_decode(re.sub(r"^[\s\[]*", "", head))[0]
        except (json.JSONDecodeError, RecursionError):
            return ""
        rows = first.values() if isinstance(first, dict) else ()
        objects = [first, *(inner[0] for inner in rows if isinstance(inner, list) and inner)]
        keys = {key.casefold() for row in objects if isinstance(row, dict) for key in row}
        return ".json" if keys & {*known, "role"} else ""
    line = head.partition("\n")[0]
    names = {name.strip('"').casefold() for name in re.split("[\t,;]", line)}
    if len(names) > 1 and all(map(str.isidentifier, names)) and not names.isdisjoint(known):
        return ".tsv" if "\t" in line else ".csv"
    return ""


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


def _json(path: Path, encoding: str, counts: Counter[str], by_line: bool) -> Iterator[Row]:
    with open_text(path, encoding) as file:
        start = file.tell()
        is_array = file.read(256).lstrip().startswith("[")
        file.seek(start)
        if is_array or not by_line:
            try:
                contents = json.load(file)
            except (json.JSONDecodeError, RecursionError) as error:
                if getattr(error, "msg", "") != "Extra data":  # else it is JSON Lines
                    raise _bad_json(path, getattr(error, "lineno", 1), error) from None
                file.seek(start)
            else:
                yield from _numbered(str(path), _rows_in(contents, path))
                return
        for line, text in enumerate(file, 1):
            if not text.strip():
                counts["blank rows"] += 1
                continue
            try:  # files that were joined keep their byte-order marks
                values = json.loads(text.removeprefix("\ufeff"))
            except (json.JSONDecodeError, RecursionError) as error:
                raise _bad_json(path, line, error) from None
            yield Row(str(path), f"{path}, line {line}", values)


def _rows_in(contents: object, path: Path) -> list[object]:
    if not isinstance(contents, dict):
        return contents if isinstance(contents, list) else [contents]
    lists = {key: value for key, value in contents.items() if isinstance(value, list) and value}
    nested = [key for key, rows in lists.items() if isinstance(rows[0], dict)]
    if any(lists[key][0].keys() & {"role", "from"} for key in nested):
        return [contents]  # one conversation
    if len(nested) > 1:
        raise ValueError(f"{path} has several lists of rows ({', '.join(nested)}); keep one")
    if nested:
        return lists[nested[0]]
    if lists and len(lists) == len(contents) and len({len(rows) for rows in lists.values()}) == 1:
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    return [contents]


def _numbered(origin: str, rows: Iterable[object], padded: bool = False) -> Iterator[Row]:
    return (Row(origin, f"{origin}, row {n}", row, padded) for n, row in enumerate(rows, 1))


def _bad_json(path: Path, line: int, error: Exception) -> ValueError:
    return ValueError(f"{path}, line {line}: broken JSON ({getattr(error, 'msg', TOO_DEEP)})")
