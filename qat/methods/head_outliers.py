"""Shrinks the outlier channels of the input of GPT-2's tied head.

A few of those channels are hundreds of times the others. llama.cpp rounds that input to 8 bits, and
loses all the rest beside them. Their columns of the head are nearly constant, so they mostly shift
all logits alike. The constants move to the position embeddings, which changes no probability. The
channels are then divided in the last norm, and their columns multiplied. What is left of those
columns is so small that the token embeddings hardly notice its growth.
"""

from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from qat.layers.base import QuantizedLayer
from qat.layers.linear import Projection
from qat.pipeline.block_step import BlockStep
from qat.structure.stacks import head_of

_MODEL_TYPES = ("gpt2", "gpt_neo", "gpt_bigcode")
# A channel is an outlier above this multiple of the median channel's RMS.
_OUTLIER = 8
# The embeddings may change by this share of their variance, about as rounding to 5 bits does.
_DISTURBANCE = 2e-3


class Absorbers(NamedTuple):
    """The modules that change together with the head."""

    positions: nn.Module
    last_norm: nn.Module


def outlier_absorbers(model: nn.Module) -> Absorbers | None:
    """Return None unless `model` is a GPT-2, or of its kind, with a tied and quantized head."""
    config = getattr(model, "config", None)
    if getattr(config, "model_type", None) not in _MODEL_TYPES:
        return None
    head = head_of(model)
    if not isinstance(head, Projection) or not head.spec.weight:
        return None
    if head.quantizer.input_range is not None or head.spec.threshold:
        return None  # These were chosen for the input as it is.
    if model.get_submodule("transformer.wte").weight is not head.weight:
        return None
    positions = model.get_submodule("transformer.wpe")
    return Absorbers(positions, model.get_submodule("transformer.ln_f"))


def shrink_outliers(model: nn.Module, head: QuantizedLayer, step: BlockStep) -> Tensor | None:
    """Return what each channel of the head's input is now divided by, or None if nothing changed.

    `step` has the head's inputs.
    """
    absorbers = outlier_absorbers(model)
    if absorbers is None:
        return None
    sizes = _relative_channel_sizes(step, head.weight.device)
    divisors = _largest_harmless_divisors(sizes, head.weight.var(0).float())
    if not divisors.max() > 1:
        return None
    constants = head.weight.mean(0) * (sizes > _OUTLIER)
    cast(Tensor, absorbers.positions.weight).add_(constants)
    head.weight.sub_(constants).mul_(divisors)
    for parameter in absorbers.last_norm.parameters():
        parameter.div_(divisors)
    return divisors


def _relative_channel_sizes(step: BlockStep, device: torch.device) -> Tensor:
    """Return the RMS of each input channel, over that of the median channel."""
    energies = []
    for call in step.quantized_inputs:
        energies.append(call.args[0].to(device).flatten(0, -2).float().square().sum(0))
    sizes = step.sum(torch.stack(energies).sum(0)).sqrt()
    return sizes / sizes.median().clamp(min=1e-30)


def _largest_harmless_divisors(sizes: Tensor, column_variances: Tensor) -> Tensor:
    """Return divisors that cap `sizes` at the lowest limit that the embeddings tolerate."""
    for quarter_doublings in range(64):
        limit = _OUTLIER * 2 ** (quarter_doublings / 4)
        divisors: Tensor = (sizes / limit).clamp(min=1)
        if (divisors - 1).square() @ column_variances <= _DISTURBANCE * column_variances.sum():
            break
    return divisors
