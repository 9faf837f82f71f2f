"""Keeping tensors where there is room: on their device, in host memory, or else on disk.

The files on disk have no name, and so go when the process does.
"""

import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import IO

import numpy as np
import psutil
import torch
from torch import Tensor

# Each mapped file holds a descriptor open, so many tensors share one.
_FILE_BYTES = 2**30
ALIGNMENT = 64
"""That of torch's own allocations on a CPU. A matrix product's last bit can depend on it."""

_folder: ContextVar[Path | None] = ContextVar("scratch folder", default=None)


@contextmanager
def scratch_near(path: Path) -> Iterator[None]:
    """Put the files on the disk of `path`. The system's temporary folder may be small, or RAM."""
    path = path.resolve()
    token = _folder.set(next(folder for folder in (path, *path.parents) if folder.is_dir()))
    try:
        yield
    finally:
        _folder.reset(token)


def spare_host_memory() -> int:
    """Return the bytes that one use may take: a quarter of this process's share of the free RAM."""
    processes = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return int(psutil.virtual_memory().available) // (4 * processes)


class Scratch:
    """Holds up to `limit` bytes where they are, and `host_limit` more in the host's memory.

    The rest is mapped from disk, which costs only pages that the system takes back when it needs
    them. A tensor's room is free again once the tensor is.
    """

    def __init__(self, limit: int = 0, host_limit: int = 0) -> None:
        self._in_place = _Budget(limit)
        self._on_host = _Budget(host_limit)
        self._file: IO[bytes] | None = None
        self._mapped: np.ndarray = np.empty(0, np.uint8)
        self.spilled_bytes = 0
        """How much has gone to disk so far."""

    def keep(self, tensor: Tensor) -> Tensor:
        """Return `tensor` itself, or a copy on the CPU that may be backed by a file."""
        if self._in_place.admits(tensor):
            return tensor
        if not tensor.is_cpu:
            tensor = tensor.detach().cpu()
        if self._on_host.admits(tensor):
            return tensor
        return self._write(tensor.detach().contiguous())

    def __del__(self) -> None:
        self._close()

    def _close(self) -> None:
        if self._file is not None:
            self._file.close()  # Its map keeps it for as long as a tensor needs it.

    def _write(self, tensor: Tensor) -> Tensor:
        start = 0
        if self._file is not None:
            start = -(-self._file.tell() // ALIGNMENT) * ALIGNMENT
        if self._file is None or start + tensor.nbytes > len(self._mapped):
            self._close()
            self._file = tempfile.TemporaryFile(dir=_folder.get())  # noqa: SIM115
            self._file.truncate(max(tensor.nbytes, _FILE_BYTES))
            self._mapped = np.memmap(self._file, np.uint8, "r+")
            start = 0
        self._file.seek(start)
        # Not through the map, where a full disk would end the process with a bus error.
        self._file.write(tensor.reshape(-1).view(torch.uint8).numpy().data)
        self._file.flush()
        self.spilled_bytes += tensor.nbytes
        mapped = torch.from_numpy(self._mapped[start : start + tensor.nbytes])
        return mapped.view(tensor.dtype).view(tensor.shape)


class _Budget:
    """A number of bytes, from which tensors take their size for as long as they live."""

    def __init__(self, nbytes: int) -> None:
        self._room = nbytes

    def admits(self, tensor: Tensor) -> bool:
        if tensor.nbytes > self._room:
            return False
        self._room -= tensor.nbytes
        weakref.finalize(tensor.untyped_storage(), self._give_back, tensor.nbytes)
        return True

    def _give_back(self, nbytes: int) -> None:
        self._room += nbytes
