"""Reading a run's data in the first process alone, and handing the result to the others."""

import io
import pickle
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from qat.data.corpus import Corpus, as_inputs
from qat.data.splits import Order, Rows
from qat.training.world import World
from qat.utils.batches import Inputs

T = TypeVar("T")

_ROWS_AT_ONCE = 4096


def shared(data: T | None, world: World, folder: Path, own: Mapping[str, object], places: int) -> T:
    """Return the first process's `data` in every process.

    Args:
        data: What the first process has read. The others give None.
        world: The processes.
        folder: Where tokenized text is written, for the others to map. All must see it.
        own: What each process has for itself, such as the model, and so is not sent.
        places: How many rows of each training order the run takes at most.
    """

    def send() -> bytes:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        message = io.BytesIO()
        _Sender(message, folder, own, places).dump(data)
        return message.getvalue()

    if world.size > 1:
        message = world.first(send)
        if not world.is_first:
            data = _Receiver(io.BytesIO(message), folder, own).load()
    assert data is not None
    return data


class _MappedRows:
    """The rows of a `Corpus`, from a file. The last is padding, which the index -1 stands for."""

    def __init__(self, path: Path) -> None:
        self._rows = np.load(path, mmap_mode="r")

    def __len__(self) -> int:
        return len(self._rows) - 1

    def stored(self, rows: Rows) -> NDArray[np.int32]:
        return np.asarray(self._rows[np.asarray(rows)])

    def batch(self, rows: Rows) -> Inputs:
        return as_inputs(self.stored(rows))


class _ListedOrder(Order):
    """The beginning of another process's order."""

    def __init__(self, size: int, rows: NDArray[np.int64]) -> None:
        self.size, self._listed = size, rows

    def take(self, start: int, count: int) -> list[int]:
        return [int(self._listed[place]) for place in range(start, start + count)]


class _Sender(pickle.Pickler):
    def __init__(
        self, file: io.BytesIO, folder: Path, own: Mapping[str, object], places: int
    ) -> None:
        super().__init__(file)
        self._folder, self._places = folder, places
        self._names = {id(value): name for name, value in own.items()}

    def persistent_id(self, value: object) -> str | None:
        if isinstance(value, Corpus) and id(value) not in self._names:
            self._names[id(value)] = f"rows-{len(self._names)}.npy"
            _write_rows(value, self._folder / self._names[id(value)])
        return self._names.get(id(value))

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Order):
            return _ListedOrder, (value.size, np.array(value.take(0, self._places)))
        return NotImplemented


class _Receiver(pickle.Unpickler):
    """It reads only what the first process of the same run has sent, and never a file."""

    def __init__(self, file: io.BytesIO, folder: Path, own: Mapping[str, object]) -> None:
        super().__init__(file)
        self._folder, self._own = folder, own

    def persistent_load(self, name: str) -> object:
        if name in self._own:
            return self._own[name]
        return _MappedRows(self._folder / name)


def _write_rows(corpus: Corpus, path: Path) -> None:
    header = {"descr": "<i4", "fortran_order": False, "shape": (len(corpus) + 1, corpus.length)}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, len(corpus), _ROWS_AT_ONCE):
            rows = range(start, min(start + _ROWS_AT_ONCE, len(corpus)))
            file.write(corpus.stored(rows).astype("<i4").tobytes())
        file.write(corpus.stored([-1]).astype("<i4").tobytes())
