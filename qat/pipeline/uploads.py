"""Copies of host tensors on a device, so that none is sent more often than it must be."""

import weakref
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor


class _Upload(NamedTuple):
    """A copy that is on its way, or has arrived."""

    host: Tensor
    """It is held, so that no other tensor gets its address."""
    copy: Future[Tensor]


class Uploads:
    """Tensors are sent in the dtype in which they rest, and must not be written to on either side.

    The first `budget` bytes stay on the device. Passes over a model go through its blocks in one
    order, so keeping the first ones saves as much as any choice would. Any other copy stays only
    while its block is at work.
    """

    def __init__(self, device: torch.device, budget: int) -> None:
        self.device = device
        self._budget = budget
        self._lasting: dict[Hashable, Tensor] = {}
        self._passing: dict[Hashable, _Upload] = {}
        self._held: set[Hashable] = set()
        self._sender = ThreadPoolExecutor(1, "qat-upload")
        self._stream = None
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device)

    @property
    def nbytes(self) -> int:
        """The size of the lasting copies."""
        return sum(copy.nbytes for copy in list(self._lasting.values()))

    def get(self, tensor: Tensor) -> Tensor:
        """Return `tensor` on the device."""
        if not self._must_send(tensor):
            return tensor
        key = _key(tensor)
        if key in self._lasting:
            return self._lasting[key]
        if key not in self._passing:
            self._start(tensor)
        copy = self._passing[key].copy.result()
        if self._stream is not None:  # Its memory must outlast the kernels that are queued on it.
            copy.record_stream(torch.cuda.current_stream(self.device))
        if self.nbytes + copy.nbytes <= self._budget:
            self._lasting[key] = copy
            del self._passing[key]
            weakref.finalize(tensor.untyped_storage(), self._lasting.pop, key, None)
        return copy

    def expect(self, tensors: Iterable[Tensor]) -> None:
        """Start to send these in the background, in their order, and drop other passing copies."""
        wanted = {_key(tensor): tensor for tensor in tensors if self._must_send(tensor)}
        for key in self._passing.keys() - wanted.keys() - self._held:
            del self._passing[key]
        for key, tensor in wanted.items():
            if key not in self._lasting and key not in self._passing:
                self._start(tensor)

    @contextmanager
    def holding(self, tensors: Iterable[Tensor]) -> Iterator[None]:
        """Keep the copies of these, whatever the budget, until the context ends.

        Other lasting copies give way, as far as the budget cannot take both.
        """
        sizes = {_key(tensor): tensor.nbytes for tensor in tensors if self._must_send(tensor)}
        keys = sizes.keys() - self._held
        self._held |= keys
        self._evict(sum(sizes[key] for key in keys if key not in self._lasting))
        try:
            yield
        finally:
            self._held -= keys
            self.expect(())

    def forget(self, tensor: Tensor) -> None:
        """Drop the lasting copy of a tensor that will not be asked for again."""
        self._lasting.pop(_key(tensor), None)

    def clear(self) -> None:
        """Drop every copy."""
        self._lasting.clear()
        self._passing.clear()

    def _evict(self, nbytes: int) -> None:
        """Drop the newest lasting copies that are not held, until the budget has so much room."""
        excess = self.nbytes + nbytes - self._budget
        for key, copy in reversed(list(self._lasting.items())):
            if excess <= 0:
                return
            if key not in self._held:
                self._lasting.pop(key, None)
                excess -= copy.nbytes

    def _must_send(self, tensor: Tensor) -> bool:
        return tensor.device.type != self.device.type

    def _start(self, tensor: Tensor) -> None:
        tensor = tensor.detach()
        copy: Future[Tensor]
        if self.device.type == "mps":  # Its queue takes work from one thread only.
            copy = Future()
            copy.set_result(self._send(tensor))
        else:
            copy = self._sender.submit(self._send, tensor)
        self._passing[_key(tensor)] = _Upload(tensor, copy)

    def _send(self, tensor: Tensor) -> Tensor:
        """Copy a tensor to the device. Reading a mapped file blocks, so this has its own thread."""
        if self._stream is None:
            return tensor.to(self.device)
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            copy = tensor.pin_memory().to(self.device, non_blocking=True)
        self._stream.synchronize()
        return copy


def _key(tensor: Tensor) -> Hashable:
    """Return a key that two models' parameters share if they rest on the same tensor."""
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
