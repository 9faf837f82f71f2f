"""Data that comes as separate examples, each a row, a line or a file."""

import heapq
import logging
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from qat.data.columns import Cells, cells_of
from qat.data.decoding import open_text
from qat.data.discovery import find_files, local_path
from qat.data.media import COLUMNS, SUFFIXES, Medium, located
from qat.data.sources import Row, Source, TextFile, naming
from qat.data.splits import Rows
from qat.layers.loss import IGNORED, UNLABELLED
from qat.utils.batches import Inputs

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Example:
    place: str
    """For messages."""
    cells: Cells
    """The row's other columns."""
    media: tuple[object, ...] = ()
    texts: tuple[str, ...] = ()
    label: int = UNLABELLED
    target: tuple[int, ...] = ()
    """The tokens that a decoder is to write, after the one that it starts from."""


@dataclass(frozen=True)
class Collated:
    """Examples that become model inputs as they are read."""

    examples: Sequence[Example]
    collate: Callable[[Sequence[Example]], Inputs]

    def __len__(self) -> int:
        return len(self.examples)

    def batch(self, rows: Rows) -> Inputs:
        batch = self.collate([self.examples[max(int(row), 0)] for row in rows])
        batch["labels"][[index for index, row in enumerate(rows) if row < 0]] = IGNORED
        return batch


@dataclass(frozen=True)
class Batches(Sequence[Inputs]):
    """Some rows in batches of `size`, made when they are asked for."""

    examples: Collated
    rows: Sequence[int]
    size: int

    def __len__(self) -> int:
        return -(-len(self.rows) // self.size)

    def __getitem__(self, index: int) -> Inputs:  # type: ignore[override]
        start = range(0, len(self.rows), self.size)[index]
        return self.examples.batch(self.rows[start : start + self.size])


def read_examples(
    source: Source, medium: Medium | None, known: Collection[str], count: int
) -> list[Example]:
    """Up to `count`, drawn at random. Asking for more only adds to the end.

    What is passed over is counted in `source.left_out`.
    """
    rows, draw = _rows(source, medium, known), random.Random(source.seed).random
    is_local = bool(source.files())  # the hub's rows come shuffled
    chosen = heapq.nsmallest(count, rows, lambda _: draw()) if is_local else [*islice(rows, count)]
    if not chosen:
        raise ValueError(f"{source.name} holds no {medium or 'text'}")
    notes = "".join(f"; {name}: {number:,}" for name, number in source.left_out.items() if number)
    logger.info("Drew %s examples from %s%s.", f"{len(chosen):,}", source.name, notes)
    return [_example(row, medium) for row in chosen]


def has_media(source: Source, medium: Medium, known: Collection[str]) -> bool:
    if any(path.suffix.lower() in SUFFIXES[medium] for path in source.files()):
        return True
    rows = (row for row in islice(source.read(known), 1000) if isinstance(row, Row))
    return any(cells_of(row).get(name) for row in rows for name in COLUMNS[medium][:3])


def _rows(source: Source, medium: Medium | None, known: Collection[str]) -> Iterator[Row]:
    """A folder of media is described by its tables of files, or else by its subfolders."""
    if medium is None:
        yield from _rows_and_lines(source, known)
        return
    known = {*known, *COLUMNS[medium]}
    source.left_out.clear()
    files = find_files(source.name, source.left_out)
    media = [path for path in files if path.suffix.lower() in SUFFIXES[medium]]
    if not media:
        yield from _rows_and_lines(source, known)
        return

    parts = [replace(source, name=str(path)) for path in files]
    tables = [part for part in parts if _names_files(part, medium, known)]
    others = len(files) - len(media) - len(tables)
    if others:
        source.left_out[f"files that hold no {medium}"] = others
    for table in tables:
        yield from _rows_and_lines(table, known)
        source.left_out.update(table.left_out)
    if tables:
        return
    for path in media:
        cells = {str(medium): path.name}
        if path.parent != local_path(source.name):
            cells["label"] = path.parent.name
        yield Row(str(path), str(path), cells)


def _rows_and_lines(source: Source, known: Collection[str]) -> Iterator[Row]:
    """Each line of a text file is a row."""
    for item in source.read(known):
        if not isinstance(item, TextFile):
            yield item
            continue
        with open_text(*item) as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    yield Row(str(item.path), f"{item.path}, line {number}", line.strip())


def _names_files(file: Source, medium: Medium, known: Collection[str]) -> bool:
    if Path(file.name).suffix.lower() not in (".jsonl", ".json", ".csv", ".tsv", ".parquet"):
        return False
    first = next(file.read(known), None)
    return isinstance(first, Row) and not cells_of(first).keys().isdisjoint(COLUMNS[medium])


def _example(row: Row, medium: Medium | None) -> Example:
    cells = cells_of(row)
    found = [cells.pop(name, None) for name in (COLUMNS[medium] if medium else ())]
    cell: object = next(filter(None, found), [])
    with naming(row.place):
        parts = cell if isinstance(cell, list) else [cell]
        return Example(row.place, cells, tuple(located(p, Path(row.origin).parent) for p in parts))
