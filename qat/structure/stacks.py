"""Finds the main parts of a model: its stacks of repeated blocks, and its head."""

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
    """Return the outermost lists of blocks, such as a decoder's and a vision tower's."""
    if not isinstance(model, nn.ModuleList):
        return [stack for child in model.children() for stack in stacks(child)]
    if len(model) == 0:
        return []
    return [model]


def stack_of(model: nn.Module) -> nn.ModuleList:
    """Return the main stack, which has the most converted layers, or else the most parameters."""

    def importance(stack: nn.Module) -> tuple[int, int]:
        converted = sum(isinstance(module, QuantizedLayer) for module in stack.modules())
        return converted, sum(parameter.numel() for parameter in stack.parameters())

    candidates = stacks(model)
    if not candidates:
        raise NotAStack("this model keeps no list of blocks")
    return max(candidates, key=importance)


def shared_parameters(model: nn.Module) -> set[Tensor]:
    """Return the parameters with several names, a change to which shows in several places."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    return {parameter for parameter, count in uses.items() if count > 1}


def blocks_or_none(model: nn.Module) -> list[nn.Module]:
    """Return the blocks of the main stack, or an empty list if the model has no stack."""
    try:
        return list(stack_of(model))
    except NotAStack:
        return []


def hidden_and_rest(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Tensor, tuple[Any, ...]]:
    """Return a block's hidden states and its other `args`. They are removed from `kwargs` too."""
    if args:
        return args[0], args[1:]
    return kwargs.pop("hidden_states"), args


@contextmanager
def patched_forwards(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
    """Make each module run the given function in place of its `forward`."""
    earlier_patches = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, earlier in earlier_patches.items():
            vars(module).pop("forward", None)
            if earlier is not None:
                vars(module)["forward"] = earlier


def is_pretrained(module: nn.Module) -> bool:
    """Return whether `module` is a `PreTrainedModel`, without importing transformers."""
    return hasattr(type(module), "base_model_prefix")


def outermost_pretrained(model: nn.Module) -> nn.Module | None:
    """Return `model` if it is one of transformers', or else the first such model inside it."""
    return next(filter(is_pretrained, model.modules()), None)


def head_of(model: nn.Module) -> nn.Module | None:
    """Return the layer that gives a transformers model's logits over its vocabulary, if any."""
    if not is_pretrained(model):
        return None
    pretrained: Any = model
    head: nn.Module | None = pretrained.get_output_embeddings()
    return head
