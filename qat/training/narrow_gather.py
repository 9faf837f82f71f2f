"""Lets FSDP2 shard and gather in bf16 the frozen weights that lose nothing by it.

Each is upcast for the length of its unit's call, so the model computes with the same fp32 values.
FSDP2's own mixed precision would round the weights that train too, and so change their codes.
"""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qat.training.recompute import recomputed_forward, set_recomputed_forward

Slot = tuple[nn.Module, str]
"""A module, and the name of one of its own parameters."""


def narrow_block(block: nn.Module, is_teacher: bool) -> None:
    """Narrow a block that is about to be sharded, unless backward would keep its fp32 copies."""
    recomputed = recomputed_forward(block)
    if recomputed is not None:
        set_recomputed_forward(block, _narrowed(block.modules(), recomputed))
    elif is_teacher:
        block.forward = _narrowed(block.modules(), block.forward)


def narrow_root(root: nn.Module, inside_blocks: Collection[nn.Module]) -> None:
    """Narrow what lies outside the blocks. It stays gathered until backward in any case."""
    modules = [module for module in root.modules() if module not in inside_blocks]
    root.forward = _narrowed(modules, root.forward)


def _narrowed(modules: Iterable[nn.Module], forward: Callable[..., Any]) -> Callable[..., Any]:
    """Cast the frozen matrices that bf16 holds exactly, and return a `forward` to upcast them."""
    slots = []
    for module in modules:
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.requires_grad or parameter.ndim < 2 or not parameter.is_floating_point():
                continue
            narrow = parameter.data.bfloat16()
            if torch.equal(narrow.to(parameter.dtype), parameter):
                parameter.data = narrow
                slots.append((module, name))
    if not slots:
        return forward
    return partial(_call_upcast, slots, forward)


def _call_upcast(
    slots: list[Slot], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    gathered = [getattr(module, name) for module, name in slots]
    copies: dict[Tensor, nn.Parameter] = {}
    try:
        for (module, name), parameter in zip(slots, gathered, strict=True):
            if parameter not in copies:  # A tied weight stays one tensor.
                copies[parameter] = nn.Parameter(parameter.float(), requires_grad=False)
            setattr(module, name, copies[parameter])
        return forward(*args, **kwargs)
    finally:
        for (module, name), parameter in zip(slots, gathered, strict=True):
            setattr(module, name, parameter)
