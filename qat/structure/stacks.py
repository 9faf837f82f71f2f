"""Finding the run of repeated blocks in a model."""

from torch import nn


class NotAStack(ValueError):
    """The model is not a plain sequence of blocks."""


def stack_of(model: nn.Module) -> nn.ModuleList:
    """The list of blocks: the outermost `ModuleList` with the most parameters."""
    lists = [m for m in model.modules() if isinstance(m, nn.ModuleList) and len(m)]
    if not lists:
        raise NotAStack("this model keeps no list of blocks")
    return max(lists, key=lambda blocks: sum(p.numel() for p in blocks.parameters()))
