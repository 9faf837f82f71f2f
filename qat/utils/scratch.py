"""Keeping tensors on disk, in files that have no name and so go when the process does."""

import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

_FILE_BYTES = 2**30  # each mapped file holds a descriptor open, so many tensors share one
_ALIGNMENT = 64  # as torch allocates; a matrix product's last bit can depend on it
_folder: ContextVar[Path | None] = ContextVar("scratch folder", default=None)


@contextmanager
def scratch_near(path: Path) -> Iterator[None]:
    """Puts the files on the disk of `path`. The system's temporary folder may be small, or RAM."""
    token = _folder.set(next(p for p in (path.resolve(), *path.resolve().parents) if p.is_dir()))
    try:
        yield
    finally:
        _folder.reset(token)


class Scratch:
    """Holds up to `limit` bytes where they are. The rest is mapped from disk, which costs only
    pages that the system takes back when it needs them."""

    def __init__(self, limit: int = 0) -> None:
        self._room = limit
        self._file: IO[bytes] | None = None
        self._mapped: np.ndarray = np.empty(0, np.uint8)

    def keep(self, tensor: Tensor) -> Tensor:
        """`tensor` itself, or a copy on the CPU that is backed by a file."""
        if tensor.nbytes > self._room:
            return self._write(tensor.detach().cpu().contiguous())
        self._room -= tensor.nbytes
        weakref.finalize(tensor.untyped_storage(), self._free, tensor.nbytes)
        return tensor

    def _close(self) -> None:
        if self._file is not None:
            self._file.close()  # its map keeps it for as long as a tensor needs it

    __del__ = _close

    def _free(self, nbytes: int) -> None:
        self._room += nbytes

    def _write(self, tensor: Tensor) -> Tensor:
        start = 0 if self._file is None else -(-self._file.tell() // _ALIGNMENT) * _ALIGNMENT
        if self._file is None or start + tensor.nbytes > len(self._mapped):
            self._close()
            self._file, start = tempfile.TemporaryFile(dir=_folder.get()), 0  # noqa: SIM115
            self._file.truncate(max(tensor.nbytes, _FILE_BYTES))
            self._mapped = np.memmap(self._file, np.uint8, "r+")
        self._file.seek(start)
        # Not through the map, where a full disk would end the process with a bus error.
        self._file.write(tensor.reshape(-1).view(torch.uint8).numpy().data)
        self._file.flush()
        mapped = torch.from_numpy(self._mapped[start : start + tensor.nbytes])
        return mapped.view(tensor.dtype).view(tensor.shape)
