"""This module reads data that comes as separate examples, each a row, a line or a file."""

import heapq
import logging
import math
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from qat.data.columns import DECIDING_ROWS, Cells, as_list, cells_of, first_value
from qat.data.decoding import open_text
from qat.data.discovery import find_files, local_path
from qat.data.media import COLUMNS, SUFFIXES, Medium, located, path_in
from qat.data.sources import Row, Source, TextFile, naming
from qat.data.splits import Rows
from qat.layers.loss import IGNORED, UNLABELLED
from qat.utils.batches import Inputs

logger = logging.getLogger(__name__)

_TABLE_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")


@dataclass(frozen=True)
class Example:
    """An example is one row, with what a task has made of it so far."""

    place: str
    """Error messages name the example by this file and line."""
    cells: Cells
    """These are the row's columns, but for those of its media."""
    media: tuple[object, ...] = ()
    texts: tuple[str, ...] = ()
    label: int = UNLABELLED
    target: tuple[int, ...] = ()
    """A decoder is to write these tokens, after the one that it starts from."""


@dataclass(frozen=True)
class Collated:
    """This class turns examples into model inputs as they are read."""

    examples: Sequence[Example]
    collate: Callable[[Sequence[Example]], Inputs]

    def __len__(self) -> int:
        return len(self.examples)

    def batch(self, rows: Rows) -> Inputs:
        """Return model inputs. The row -1 is padding: the first example, without its labels."""
        batch = self.collate([self.examples[max(int(row), 0)] for row in rows])
        padding = [index for index, row in enumerate(rows) if row < 0]
        batch["labels"][padding] = IGNORED
        return batch


@dataclass(frozen=True)
class Batches(Sequence[Inputs]):
    """This sequence holds some rows in batches of `size`, each made when it is asked for."""

    examples: Collated
    rows: Sequence[int]
    size: int

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / self.size)

    def __getitem__(self, index: int) -> Inputs:  # type: ignore[override]
        starts = range(0, len(self.rows), self.size)
        start = starts[index]
        return self.examples.batch(self.rows[start : start + self.size])


def read_examples(
    source: Source, medium: Medium | None, known: Collection[str], count: int
) -> list[Example]:
    """Return up to `count` examples, drawn at random. Asking for more only adds to the end.

    What is passed over is counted in `source.left_out`.
    """
    if medium is None:
        rows = rows_and_lines(source, known)
    else:
        rows = _rows_with_media(source, medium, known)
    if source.is_on_hub():
        drawn = list(islice(rows, count))  # the hub's rows come shuffled
    else:
        generator = random.Random(source.seed)
        drawn = heapq.nsmallest(count, rows, key=lambda _: generator.random())
    if not drawn:
        raise ValueError(f"{source.name} holds no {medium or 'text'}")
    notes = "".join(f"; {name}: {number:,}" for name, number in source.left_out.items() if number)
    logger.info("Drew %s examples from %s%s.", f"{len(drawn):,}", source.name, notes)
    return [_example(row, medium) for row in drawn]


def has_media(source: Source, medium: Medium, known: Collection[str]) -> bool:
    """Return whether a source has files of this medium, or its first rows have a column of it."""
    if any(path.suffix.lower() in SUFFIXES[medium] for path in source.files()):
        return True
    # The later names, such as an image's `file_name`, also occur beside plain text.
    telling_columns = COLUMNS[medium][:3]
    for item in islice(source.read(known), DECIDING_ROWS):
        if isinstance(item, Row) and first_value(cells_of(item), telling_columns):
            return True
    return False


def _rows_with_media(source: Source, medium: Medium, known: Collection[str]) -> Iterator[Row]:
    """Yield rows of media. A folder's files are described by its tables, or else by subfolders."""
    known = set(known).union(COLUMNS[medium])
    source.left_out.clear()
    files = find_files(source.name, source.left_out)
    media_files = [path for path in files if path.suffix.lower() in SUFFIXES[medium]]
    if not media_files:
        yield from rows_and_lines(source, known)
        return

    file_sources = [replace(source, name=str(path)) for path in files]
    tables = [file for file in file_sources if _is_table_of_media(file, medium, known)]
    other_files = len(files) - len(media_files) - len(tables)
    if other_files:
        source.left_out[f"files that hold no {medium}"] = other_files
    if not tables:
        for path in media_files:
            yield _row_of_file(path, medium, root=local_path(source.name))
        return

    unnamed_files = {path.resolve() for path in media_files}
    for table in tables:
        for row in rows_and_lines(table, known):
            for cell in _media_cells(cells_of(row), medium):
                path_in_row = path_in(cell, Path(row.origin).parent)
                if path_in_row is not None:
                    unnamed_files.discard(path_in_row.resolve())
            yield row
        source.left_out.update(table.left_out)
    if unnamed_files:
        source.left_out[f"{medium} files that no table names"] = len(unnamed_files)


def _row_of_file(path: Path, medium: Medium, root: Path) -> Row:
    """Return the row of an image or a sound, whose label is the name of its subfolder."""
    cells = {str(medium): path.name}
    if path.parent != root:
        cells["label"] = path.parent.name
    return Row(origin=str(path), place=str(path), values=cells)


def rows_and_lines(source: Source, known: Collection[str]) -> Iterator[Row]:
    """Yield the rows of a source. Each line of a text file is a row."""
    for item in source.read(known):
        if not isinstance(item, TextFile):
            yield item
            continue
        with open_text(item.path, item.encoding) as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    yield Row(str(item.path), f"{item.path}, line {number}", line.strip())


def _is_table_of_media(file: Source, medium: Medium, known: Collection[str]) -> bool:
    if Path(file.name).suffix.lower() not in _TABLE_SUFFIXES:
        return False
    first_row = next(file.read(known), None)
    if not isinstance(first_row, Row):
        return False
    return any(name in COLUMNS[medium] for name in cells_of(first_row))


def _media_cells(cells: Cells, medium: Medium) -> list[object]:
    """Return a cell for each image or sound of a row."""
    return as_list(first_value(cells, COLUMNS[medium]) or [])


def _example(row: Row, medium: Medium | None) -> Example:
    cells = cells_of(row)
    if medium is None:
        return Example(row.place, cells)
    folder = Path(row.origin).parent
    with naming(row.place):
        media = tuple(located(cell, folder) for cell in _media_cells(cells, medium))
    other_cells = {name: value for name, value in cells.items() if name not in COLUMNS[medium]}
    return Example(row.place, other_cells, media)
