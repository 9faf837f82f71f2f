"""Reading a run's data in the first process alone, and handing the result to the others."""

import io
import pickle
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from qat.data.corpus import TokenRows
from qat.data.splits import Order
from qat.training.world import World

T = TypeVar("T")


def shared(data: T | None, world: World, folder: Path, own: Mapping[str, object], places: int) -> T:
    """Return the first process's `data` in every process.

    Args:
        data: What the first process has read. The others give None.
        world: The processes.
        folder: Where tokenized text is written, for the others to read. All must see it.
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
        message = world.on_rank_zero(send)
        if not world.is_rank_zero:
            data = _Receiver(io.BytesIO(message), own).load()
    assert data is not None
    return data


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
        return self._names.get(id(value))

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, TokenRows):
            return TokenRows.open, value.copy_to(self._folder / f"rows-{id(value)}")
        if isinstance(value, Order):
            return _ListedOrder, (value.size, np.array(value.take(0, self._places)))
        return NotImplemented


class _Receiver(pickle.Unpickler):
    """It reads only what the first process of the same run has sent, and never a file."""

    def __init__(self, file: io.BytesIO, own: Mapping[str, object]) -> None:
        super().__init__(file)
        self._own = own

    def persistent_load(self, name: str) -> object:
        return self._own[name]
