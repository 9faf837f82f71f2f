"""Builds models whose parameters are on the meta device, and fills them with stored tensors."""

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
    """Return a transformers model whose parameters are on the meta device. Its buffers are real."""
    from accelerate import init_empty_weights

    with init_empty_weights():
        # Every auto class calls this. A model's own class has no public equivalent.
        model = cls._from_config(copy.deepcopy(config), **options)
    if generation is not None:
        model.generation_config = generation
    return model


def outline(layer: nn.Module, name: str, shape: Sequence[int]) -> None:
    """Replace the parameter `name` of `layer` by one of this shape on the meta device."""
    dtype = getattr(layer, name).dtype
    empty = torch.empty(*shape, dtype=dtype, device="meta")
    setattr(layer, name, nn.Parameter(empty))


def fill(
    model: nn.Module, tensors: dict[str, Tensor], ties: dict[str, str], mapped: bool = False
) -> None:
    """Make `tensors` the parameters and buffers of `model`.

    Args:
        model: Usually a skeleton.
        tensors: The stored tensors, by their names in the model.
        ties: For each tied parameter that is not stored, the name of the one that is.
        mapped: Whether to leave the tensors mapped from their files. They are otherwise copied,
            since their alignment in a file can change a result.
    """
    state = dict(tensors)
    if not mapped:
        state = {name: tensor.clone() for name, tensor in tensors.items()}

    # `load_state_dict` would refuse a buffer that is not persistent.
    buffers = {name for name, _ in model.named_buffers()}
    for name in buffers - model.state_dict().keys():
        if name in state:
            _set_tensor(model, name, state.pop(name))

    aliases = {alias: state[original] for alias, original in ties.items()}
    with torch.no_grad():
        model.load_state_dict(state | aliases, assign=True)
    # Assigning has given each name a parameter of its own, so tie them again.
    for alias, original in ties.items():
        path, _, attribute = original.rpartition(".")
        _set_tensor(model, alias, getattr(model.get_submodule(path), attribute))


def _set_tensor(model: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(path), attribute, tensor)
