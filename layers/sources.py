"""A source lets backward rebuild a layer's input from tensors that are saved anyway.

A fused module notes the source on its output. A linear layer that then reads that very tensor
saves the source's parts in its place, whatever model code lies between the two.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_ATTRIBUTE = "_qat_source"


class Source(NamedTuple):
    """Describes a tensor that equals `rebuild(*parts)`, bit for bit."""

    rebuild: Callable[..., Tensor]
    parts: tuple[Tensor, ...]


def with_source(output: Tensor, rebuild: Callable[..., Tensor], *parts: Tensor) -> Tensor:
    """Note on `output` that it equals `rebuild(*parts)`, and return it."""
    if output.requires_grad and not torch.compiler.is_compiling():
        source = Source(rebuild, tuple(part.detach() for part in parts))
        vars(output)[_ATTRIBUTE] = (source, output._version)
    return output


def source_of(x: Tensor) -> Source | None:
    """Return the source that is noted on `x`, unless `x` has been written to since."""
    if torch.compiler.is_compiling():  # the compiler chooses what to recompute
        return None
    if _ATTRIBUTE not in vars(x):
        return None
    source, version = vars(x)[_ATTRIBUTE]
    if version != x._version:
        return None
    return source
