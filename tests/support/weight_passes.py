"""Counts the passes over a weight in a step, as they would run on a GPU. No kernel is run."""

from collections.abc import Callable
from contextlib import ExitStack
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from qat.layers import adapter
from qat.qtypes import ops
from qat.qtypes.kernels import trials, triton, triton_launch, triton_lean_launch

_PRODUCTS = ("mm", "addmm")
_ALLOCATIONS = ("empty_like", "new_empty", "empty", "_unsafe_view")


class _Passes(TorchDispatchMode):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.names: list[str] = []

    def note(self, name: str, arguments: object) -> None:
        if any(isinstance(x, Tensor) and x.numel() == self.size for x in tree_leaves(arguments)):
            self.names.append(name)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        name = function.overloadpacket.__name__
        if not function.is_view and name not in (*_PRODUCTS, *_ALLOCATIONS):
            self.note(name, (args, result))
        return result


def passes(step: Callable[[], object], weight: Tensor) -> list[str]:
    """Return the kernels and operators, other than products, that touch as much as `weight`."""
    counter = _Passes(weight.numel())

    def launch(kernel, grid, *arguments, **constants):
        counter.note(kernel.__name__, arguments)

    with ExitStack() as stack:
        for module, name, stand_in in (
            (ops, "backend_for", lambda *_: triton),
            (ops, "is_watched", lambda _: False),  # the counter must not change the path
            (adapter, "is_watched", lambda _: False),
            (adapter, "_LEAST_FUSED_ON_CPU", 0),
            (triton, "_passed_check", {}),
            (trials, "problem", lambda *_: None),
            (triton_launch, "run", launch),
            (triton_lean_launch, "run", launch),
        ):
            stack.enter_context(mock.patch.object(module, name, stand_in))
        with counter, torch.autocast("cpu", torch.bfloat16):
            step()
    return counter.names
