"""Inputs that backward can rebuild from tensors that are saved anyway.

A fused module notes the source on its output. A linear layer that then reads that very tensor
saves the source's parts in its place, whatever model code lies between the two.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Source(NamedTuple):
    rebuild: Callable[..., Tensor]
    parts: tuple[Tensor, ...]


def with_source(output: Tensor, rebuild: Callable[..., Tensor], *parts: Tensor) -> Tensor:
    """Note that `output` equals `rebuild(*parts)`, bit for bit."""
    if output.requires_grad and not torch.compiler.is_compiling():
        source = Source(rebuild, tuple(part.detach() for part in parts))
        vars(output)["_qat_source"] = source, output._version
    return output


def source_of(x: Tensor) -> Source | None:
    if torch.compiler.is_compiling():  # the compiler chooses what to recompute
        return None
    source, version = vars(x).get("_qat_source", (None, None))
    return source if source is not None and version == x._version else None
