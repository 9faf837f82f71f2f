"""Hands the data that rank 0 has read to the other ranks, so that it is tokenized only once."""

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


def shared(
    data: T | None, world: World, folder: Path, local_objects: Mapping[str, object], max_rows: int
) -> T:
    """Return rank 0's `data` on every rank.

    Args:
        data: What rank 0 has read. The other ranks give None.
        world: The processes.
        folder: Where tokenized text is written, for the other ranks to read. All must see it.
        local_objects: What each rank has for itself, such as the model, and so is not sent.
        max_rows: How many rows of each training order the run takes at most.
    """

    def send() -> bytes:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        message = io.BytesIO()
        _Sender(message, folder, local_objects, max_rows).dump(data)
        return message.getvalue()

    if world.size > 1:
        message = world.on_rank_zero(send)
        if not world.is_rank_zero:
            data = _Receiver(io.BytesIO(message), local_objects).load()
    assert data is not None
    return data


class _ListedOrder(Order):
    """The first rows of rank 0's training order, as a plain list."""

    def __init__(self, size: int, rows: NDArray[np.int64]) -> None:
        self.size = size
        self._listed_rows = rows

    def take(self, start: int, count: int) -> list[int]:
        return [int(self._listed_rows[index]) for index in range(start, start + count)]


class _Sender(pickle.Pickler):
    """Pickles tokenized text as a path, an order as a list, and each local object as its name."""

    def __init__(
        self, file: io.BytesIO, folder: Path, local_objects: Mapping[str, object], max_rows: int
    ) -> None:
        super().__init__(file)
        self._folder = folder
        self._max_rows = max_rows
        self._names_by_id = {id(value): name for name, value in local_objects.items()}

    def persistent_id(self, value: object) -> str | None:
        return self._names_by_id.get(id(value))

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, TokenRows):
            arguments = value.copy_to(self._folder / f"rows-{id(value)}")
            return TokenRows.open, arguments
        if isinstance(value, Order):
            rows = np.array(value.take(0, self._max_rows))
            return _ListedOrder, (value.size, rows)
        return NotImplemented


class _Receiver(pickle.Unpickler):
    """Unpickles what rank 0 of the same run has sent. It is never given a file from disk."""

    def __init__(self, file: io.BytesIO, local_objects: Mapping[str, object]) -> None:
        super().__init__(file)
        self._local_objects = local_objects

    def persistent_load(self, name: str) -> object:
        return self._local_objects[name]
