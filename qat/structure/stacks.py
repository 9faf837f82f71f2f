"""Finding the run of repeated blocks in a model, and standing in for them."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from qat.layers.base import QuantizedLayer

Forward = Callable[..., object]


class NotAStack(ValueError):
    """The model is not a plain sequence of blocks."""


def stacks(model: nn.Module) -> list[nn.ModuleList]:
    """The outermost lists of blocks: a decoder's, an encoder's, a vision tower's."""
    if isinstance(model, nn.ModuleList):
        return [model] if len(model) else []
    return [stack for child in model.children() for stack in stacks(child)]


def stack_of(model: nn.Module) -> nn.ModuleList:
    """The main stack: that with the most converted layers, or else the most parameters."""

    def weight(stack: nn.Module) -> tuple[int, int]:
        converted = sum(isinstance(module, QuantizedLayer) for module in stack.modules())
        return converted, sum(parameter.numel() for parameter in stack.parameters())

    if not (found := stacks(model)):
        raise NotAStack("this model keeps no list of blocks")
    return max(found, key=weight)


def shared_parameters(model: nn.Module) -> set[Tensor]:
    """Those with several names. A change to one of them shows in other places."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    return {parameter for parameter, count in uses.items() if count > 1}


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
def patched_forwards(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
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


def outermost_pretrained(model: nn.Module) -> nn.Module | None:
    """Return `model` if it is one of transformers', or else the first such model inside it."""
    return next((m for m in model.modules() if hasattr(type(m), "base_model_prefix")), None)


def head_of(model: nn.Module) -> nn.Module | None:
    """The layer that gives a Hugging Face model's logits over its vocabulary."""
    return model.get_output_embeddings() if hasattr(type(model), "base_model_prefix") else None  # type: ignore[operator]
