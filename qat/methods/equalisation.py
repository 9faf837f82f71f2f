"""Smoothing for convolutional networks, which is also known as cross-layer equalisation.

The factors are those of `smoothing.py`. They change what a block hands to the next one, so they are
applied to the whole model at once.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from qat.conversion.modes import evaluating, in_float, quantized_layers, quantizers
from qat.layers.base import QuantizedLayer
from qat.layers.conv import QConv2d
from qat.methods.smoothing import smoothing_factors, wants_even_channels
from qat.pipeline.placement import Placement
from qat.storage.weights import clear_ranges
from qat.structure.channels import Channels, scalable_channels, weight_by_channel
from qat.structure.trace import capturing_inputs
from qat.utils.batches import Batch, as_dict, call, each_batch

EQUALISED = "equalised"
"""The entry in the `history` of a quantizer whose input channels were rescaled in this way."""


@torch.no_grad()
def equalise(
    model: nn.Module, batches: Sequence[Batch], placement: Placement, strength: float
) -> None:
    """Even out the channels that batch norms give to converted layers, if the model has any."""
    has_norms = any(isinstance(module, nn.BatchNorm2d) for module in model.modules())
    if not (has_norms and any(isinstance(m, QConv2d) for m in quantized_layers(model).values())):
        return
    device = placement.device_for(model)
    with placement.whole(model), evaluating(model), in_float(model):
        found = scalable_channels(model, lambda: call(model, as_dict(batches[0], device)))
        readers = [reader for channels in found for reader in channels.readers]
        energies = _input_energies(model, readers, batches, device)

    for channels in found:
        converted = [reader for reader in channels.readers if isinstance(reader, QuantizedLayer)]
        if not converted or not all(wants_even_channels(reader.spec) for reader in converted):
            continue
        modules = nn.ModuleList([*channels.norms, *channels.readers])
        with placement.loaded(modules, writable=True):
            factors = _factors(channels, energies, strength)
            placement.processes.broadcast(factors)
            channels.scale(factors)
            clear_ranges(modules)
            placement.commit(modules)
        for quantizer in quantizers(modules):
            quantizer.history += (EQUALISED,)


def _input_energies(
    model: nn.Module, readers: Sequence[nn.Module], batches: Sequence[Batch], device: torch.device
) -> dict[nn.Module, Tensor]:
    """Return each reader's sum of squared inputs, by channel."""
    energies: dict[nn.Module, Tensor] = {}

    def add(reader: nn.Module, x: Tensor) -> None:
        energy = x.float().square().transpose(0, 1).flatten(1).sum(1)
        energies[reader] = energies.get(reader, 0) + energy

    if readers:
        with capturing_inputs(readers, add):
            for batch in each_batch(batches, device):
                call(model, batch)
    return energies


def _factors(channels: Channels, energies: Mapping[nn.Module, Tensor], strength: float) -> Tensor:
    """Return the divisor of each channel. Every converted reader counts alike."""
    input_shares = []
    weight_shares = []
    for reader in channels.readers:
        if isinstance(reader, QuantizedLayer):
            squares = weight_by_channel(reader).float().square().sum((1, 3)).flatten()
            input_shares.append(_shares(energies[reader]))
            weight_shares.append(_shares(squares))
    input_energy = torch.stack(input_shares).sum(0)
    return smoothing_factors(input_energy, torch.stack(weight_shares).sum(0), strength)


def _shares(energy: Tensor) -> Tensor:
    return energy / energy.sum().clamp(min=1e-30)
