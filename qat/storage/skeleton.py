"""Models whose parameters hold no memory yet, and filling them."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


def skeleton(
    cls: type["PreTrainedModel"], config: "PreTrainedConfig", generation: object, **options: object
) -> "PreTrainedModel":
    """A transformers model whose parameters hold no memory yet."""
    from accelerate import init_empty_weights

    with init_empty_weights():
        # What every auto class calls; a model's own class has no public twin.
        model = cls._from_config(copy.deepcopy(config), **options)
    if generation is not None:
        model.generation_config = generation
    return model


def outline(layer: nn.Module, name: str, shape: Sequence[int]) -> None:
    """Make a parameter one of this shape that holds no memory."""
    dtype = getattr(layer, name).dtype
    setattr(layer, name, nn.Parameter(torch.empty(*shape, dtype=dtype, device="meta")))


def fill(
    model: nn.Module, tensors: dict[str, Tensor], ties: dict[str, str], mapped: bool = False
) -> None:
    def owner(name: str) -> tuple[nn.Module, str]:
        path, _, attribute = name.rpartition(".")
        return model.get_submodule(path), attribute

    # Copies: the file's tensors are mapped from disk, and their alignment can change a result.
    tensors = {name: tensor if mapped else tensor.clone() for name, tensor in tensors.items()}
    for name in {name for name, _ in model.named_buffers()} - model.state_dict().keys():
        if name in tensors:
            setattr(*owner(name), tensors.pop(name))
    with torch.no_grad():
        aliases = {alias: tensors[source] for alias, source in ties.items()}
        model.load_state_dict(tensors | aliases, assign=True)
    for alias, source in ties.items():
        setattr(*owner(alias), getattr(*owner(source)))
