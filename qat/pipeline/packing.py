"""Turning a model's weights into codes, on the device and one block at a time."""

from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn

from qat.conversion.modes import quantized_layers
from qat.layers.base import QuantizedLayer
from qat.layers.packed import hold_packed
from qat.pipeline.placement import Placement
from qat.storage.codes import move_onto_grid
from qat.storage.weights import (
    Coded,
    Edited,
    decode,
    map_weight,
    owned_parameters,
    resting_copy,
    set_weight,
    weight_of,
)
from qat.structure.stacks import blocks_or_none, shared_parameters
from qat.utils.progress import progress
from qat.utils.scratch import Scratch, spare_host_memory

M = TypeVar("M", bound=nn.Module)

_HELD_ON_CPU = 2**27


def keep_codes_only(model: nn.Module, placement: Placement) -> None:
    """Replace the master weights in the blocks by their codes, where that changes no output."""
    if not placement.stores_codes:
        return
    shared = shared_parameters(model)
    blocks = [block for block in blocks_or_none(model) if not _has_codes(block)]
    for block, following in _with_next(blocks):
        with placement.loaded(block, then=following, writable=True):
            placement.commit(block, codes=move_onto_grid(block, shared))


def apply_rotations(model: nn.Module, placement: Placement) -> None:
    """Let each weight that rests as a rotation of the checkpoint's rest as its values instead.

    The last bit of a matrix product depends on the device, so another machine would decode other
    weights than those that were scored and exported. Smoothing decodes alike everywhere.
    """
    scratch = _host_scratch(model, placement)
    for owner, parameter in owned_parameters(model):
        weight = weight_of(parameter)
        if isinstance(weight, Edited) and any(edit.is_rotation for edit in weight.edits):
            with placement.loaded(owner):
                values = scratch.keep(parameter.data)
            set_weight(parameter, values)


@torch.no_grad()
def packed_copy(model: M, placement: Placement) -> M:
    """Return the model as exporters read it: on the host, with packed layers and plain tensors.

    Raises:
        ValueError: The codes of a layer are not what it computes with.
    """
    twin = resting_copy(model)
    scratch = _host_scratch(model, placement)
    names = {layer: name for name, layer in quantized_layers(model).items()}
    parts = [part for part in _parts(model) if _rounded_weights(part)]
    for part, following in _with_next(parts):
        codes = {key: _resting_codes(*key) for key in _rounded_weights(part)}
        if None in codes.values():
            with placement.loaded(part, then=following, dtype=None):
                codes = {key: _checked_codes(*key, names[key[0]]) for key in codes}
        for (layer, name), coded in codes.items():
            assert coded is not None
            on_host = map_weight(lambda tensor: _on_host(tensor, scratch), coded)
            assert isinstance(on_host, Coded)
            hold_packed(twin.get_submodule(names[layer]), name, on_host.as_module())  # type: ignore[arg-type]

    for owner, parameter in owned_parameters(twin):
        weight = map_weight(lambda tensor: _on_host(tensor, scratch), weight_of(parameter))
        if not isinstance(weight, Tensor):
            weight = scratch.keep(decode(weight, owner))
        set_weight(parameter, weight)
    return twin.cpu()


def _host_scratch(model: nn.Module, placement: Placement) -> Scratch:
    """Return room for weights on the host. A CPU needs its memory for the work, and takes disk."""
    if placement.device_for(model).type == "cpu":
        return Scratch(host_limit=_HELD_ON_CPU)
    return Scratch(host_limit=spare_host_memory())


def _parts(model: nn.Module) -> list[nn.Module]:
    """Return the blocks, and then one module with the converted layers outside them."""
    blocks = list(dict.fromkeys(blocks_or_none(model)))
    inside = {module for block in blocks for module in block.modules()}
    others = [layer for layer in quantized_layers(model).values() if layer not in inside]
    return [*blocks, nn.ModuleList(others)]


def _with_next(parts: list[nn.Module]) -> Iterator[tuple[nn.Module, nn.Module | None]]:
    following: list[nn.Module | None] = [*parts[1:], None]
    return zip(progress(parts, "Packing", leave=False), following, strict=False)


def _rounded_weights(part: nn.Module) -> list[tuple[QuantizedLayer, str]]:
    """Return each layer with the name of each of its weights that is quantized but not packed."""
    weights = []
    for layer in quantized_layers(part).values():
        for name, quantizer in layer.quantizers().items():
            qtype = quantizer.spec.weight
            if qtype is not None and not qtype.format.stochastic and quantizer.stored is None:
                weights.append((layer, name))
    return weights


def _has_codes(block: nn.Module) -> bool:
    return any(isinstance(weight_of(parameter), Coded) for parameter in block.parameters())


def _resting_codes(layer: QuantizedLayer, name: str) -> Coded | None:
    weight = weight_of(getattr(layer, name))
    if isinstance(weight, Coded):
        return weight
    return None


def _checked_codes(layer: QuantizedLayer, name: str, layer_name: str) -> Coded:
    """Return the codes of a loaded weight, if they unpack to what its layer computes with."""
    matrices = layer.pack(name)
    shape = getattr(layer, name).shape
    rounded = layer.rounded(name)
    if not rounded.isfinite().all():
        raise ValueError(f"{layer_name}.{name} holds a NaN or an infinity")
    unpacked = layer.from_matrices([matrix.unpack() for matrix in matrices], shape)
    if not torch.equal(unpacked, rounded):
        raise ValueError(f"the codes of {layer_name}.{name} are not what it computes with")
    return Coded.of(matrices, shape)


def _on_host(tensor: Tensor, scratch: Scratch) -> Tensor:
    if tensor.is_cpu:
        return tensor
    return scratch.keep(tensor)
