"""Activation checkpointing: each block runs again in the backward pass, to save memory."""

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
            self.append_or_create_method_replacement({"forward": _checkpointed_forward}, block)


def _checkpointed_forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(type(block).forward, block, *args, use_reentrant=False, **kwargs)
