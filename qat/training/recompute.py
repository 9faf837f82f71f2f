"""Activation checkpointing: each block runs again in the backward pass, to save memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from qat.fusion.replacer import Replacer
from qat.structure.stacks import stack_of


class ActivationCheckpointing(Replacer):
    """Wraps the forward pass of every block, until `unfuse` undoes it.

    Transformers' own checkpointing acts only in train mode, which would also turn dropout on.
    """

    def module_policy(self) -> None:
        for block in stack_of(self.model):
            forward = partial(_checkpointed_forward, block.forward)
            self.append_or_create_method_replacement({"forward": forward}, block)


def recomputed_forward(block: nn.Module) -> Callable[..., Any] | None:
    """Return what a block runs in both passes, or None if it is not checkpointed."""
    forward: Any = block.forward
    if getattr(forward, "func", None) is not _checkpointed_forward:
        return None
    inner: Callable[..., Any] = forward.args[0]
    return inner


def set_recomputed_forward(block: nn.Module, forward: Callable[..., Any]) -> None:
    """Have a checkpointed block run `forward` in both passes."""
    block.forward = partial(_checkpointed_forward, forward, block)


def _checkpointed_forward(
    forward: Callable[..., Any], block: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)
