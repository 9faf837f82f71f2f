"""Replacing master weights by their codes, where that changes nothing that a model computes."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from qat.conversion.modes import quantized_layers
from qat.layers.base import QuantizedLayer
from qat.storage.weights import Coded, decode


@torch.no_grad()
def move_onto_grid(block: nn.Module, shared: Collection[Tensor]) -> dict[Tensor, Coded]:
    """Replace the quantized weights of a loaded block by what their codes decode to.

    A weight stays as it is if it would then round differently, or if it is one of `shared`, which
    other modules may read in float. Returns the form of each parameter that has changed.
    """
    forms: dict[Tensor, Coded] = {}
    for layer in quantized_layers(block).values():
        for name in layer.weight_names():
            parameter = getattr(layer, name)
            if parameter in shared or not _has_fixed_codes(layer, name):
                continue
            coded = Coded.of(layer.pack(name), parameter.shape)
            latent = parameter.data
            rounded = layer.rounded(name)
            parameter.data = decode(coded, layer)
            if torch.equal(layer.rounded(name), rounded):
                forms[parameter] = coded
            else:
                parameter.data = latent
            layer.quantizers()[name].cache.clear()
    return forms


@torch.no_grad()
def lossless_codes(layer: QuantizedLayer, name: str) -> Coded | None:
    """Return the codes of a parameter if they decode to its very values."""
    parameter = getattr(layer, name)
    if not _has_fixed_codes(layer, name) or layer.spec.rotation:
        return None
    assert layer.spec.weight is not None
    if any(buffer.device != parameter.device for buffer in layer.buffers()):
        return None  # It rests apart from its scales, and so was not just computed.
    fmt = layer.spec.weight.format
    rounded = layer.rounded(name)
    if not torch.equal(fmt.rule.latent(rounded, rounded, fmt), parameter):
        return None
    coded = Coded.of(layer.pack(name), parameter.shape)
    # The bits are compared, since a pruned weight may hold -0.0, for which integers have no code.
    if not torch.equal(decode(coded, layer).view(torch.int32), parameter.view(torch.int32)):
        return None
    return coded


def _has_fixed_codes(layer: QuantizedLayer, name: str) -> bool:
    """Return whether an fp32 weight has codes that depend on nothing but its own layer."""
    quantizer = layer.quantizers()[name]
    qtype = quantizer.spec.weight
    if qtype is None or qtype.format.element is None or qtype.format.stochastic:
        return False
    if quantizer.stored is not None or getattr(layer, name).dtype != torch.float32:
        return False
    # A tensor scale that follows the weights of several layers would move with each of them.
    return quantizer.weight_range is not None or not quantizer.peers
