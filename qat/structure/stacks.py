"""Finding the run of repeated blocks in a model, and standing in for them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

Forward = Callable[..., object]


class NotAStack(ValueError):
    """The model is not a plain sequence of blocks."""


def stack_of(model: nn.Module) -> nn.ModuleList:
    """The list of blocks: the outermost `ModuleList` with the most parameters."""
    lists = [m for m in model.modules() if isinstance(m, nn.ModuleList) and len(m)]
    if not lists:
        raise NotAStack("this model keeps no list of blocks")
    return max(lists, key=lambda blocks: sum(p.numel() for p in blocks.parameters()))


def blocks_or_none(model: nn.Module) -> list[nn.Module]:
    """The blocks, or none if the model keeps no list of them."""
    try:
        return list(stack_of(model))
    except NotAStack:
        return []


def hidden_and_rest(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Tensor, tuple[Any, ...]]:
    """Takes the hidden states out of a block's arguments."""
    return (args[0], args[1:]) if args else (kwargs.pop("hidden_states"), args)


@contextmanager
def standing_in(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
    """Each module runs the given function in place of its `forward`."""
    before = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, own in before.items():
            vars(module).pop("forward", None)
            vars(module).update({} if own is None else {"forward": own})
