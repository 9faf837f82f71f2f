"""Finds a model's quantized layers, and switches how they run."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from qat.layers import LayerSpec, low_bit
from qat.layers.base import QuantizedLayer
from qat.layers.keyvalue import KeyValueQuantizer
from qat.layers.linear import Projection
from qat.layers.quantizer import Quantizer
from qat.layers.ranges import Observer


def quantizers(model: nn.Module) -> list[Quantizer]:
    """Return every `Quantizer` in a model. A layer has one for each of its weights."""
    return [module for module in model.modules() if isinstance(module, Quantizer)]


def quantized_layers(model: nn.Module) -> dict[str, QuantizedLayer]:
    """Return a model's quantized layers by name."""
    return {
        name: module for name, module in model.named_modules() if isinstance(module, QuantizedLayer)
    }


def set_fastforward(module: nn.Module, value: bool = True) -> None:
    """Trade memory for speed, without changing a value.

    Each weight is quantized once and reused until it changes, and backward keeps the forward
    pass's quantized operands. A write through `.data` cannot be seen: call this again after one.

    Args:
        module: A model, or a part of one.
        value: Whether the mode is on.
    """
    for quantizer in quantizers(module):
        quantizer.fastforward = value
        quantizer.cache.clear()


def set_low_bit_products(model: nn.Module, value: bool = True) -> None:
    """Run each linear layer's products on real FP8, int8, MXFP8, MXFP4 or NVFP4 operands.

    A backward product is real where the spec blocks its operands along the axis that it sums over.
    On its first use, each kind is compared with the simulation. If the device lacks it or it
    differs, a warning says so and the simulation goes on.

    Args:
        model: A prepared model, or a part of one. A layer that gets new formats forgets this.
        value: Whether the mode is on.

    Raises:
        ValueError: No layer has formats and widths that such a product takes.
    """
    layers = [
        module
        for module in model.modules()
        if isinstance(module, Projection)
        and module.quantizer.stored is None
        and low_bit.suits(module.spec, module.weight)
    ]
    if value and not layers:
        raise ValueError(
            "low-bit products need weights and inputs both in fp8, fp8:tensor, int8, mxfp8, mxfp4 "
            "or nvfp4, in unpacked layers whose widths are multiples of 32; this model has none"
        )
    for layer in layers:
        layer.quantizer.low_bit = value


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, and give each module its earlier mode back on leaving."""
    was_training = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in was_training.items():
            module.training = training


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put the model in eval and fast-forward mode, and undo both on leaving."""
    switched = [quantizer for quantizer in quantizers(model) if not quantizer.fastforward]
    for quantizer in switched:
        set_fastforward(quantizer)
    try:
        with eval_mode(model):
            yield
    finally:
        for quantizer in switched:
            set_fastforward(quantizer, False)


@contextmanager
def in_float(model: nn.Module) -> Iterator[None]:
    """Switch the model's quantizers off until leaving. They keep their scales and other state."""
    specs = {quantizer: quantizer.spec for quantizer in quantizers(model)}
    try:
        for quantizer in specs:
            quantizer.spec = LayerSpec()
        yield
    finally:
        for quantizer, spec in specs.items():
            quantizer.spec = spec


def sharing_copy(model: nn.Module) -> nn.Module:
    """Copy the modules but share the parameters, to convert while the original stays in float."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def check_prepared(model: nn.Module) -> None:
    """Refuse a model that has no quantized layer."""
    if not quantizers(model):
        raise ValueError("this model has no quantized layer; call qat.prepare first")


def check_merged(model: nn.Module) -> None:
    """Refuse a model whose adapters have not been merged into its weights."""
    if any(quantizer.adapter is not None for quantizer in quantizers(model)):
        raise ValueError("this model has adapters in training; call qat.merge_adapters first")


def tensor_scaled(model: nn.Module) -> dict[str, Observer]:
    """Return, by name, the observers that quantize an activation under a tensor scale."""
    observers: dict[str, Observer] = {}
    for name, module in model.named_modules():
        if isinstance(module, Quantizer):
            qtypes = [module.spec.input, module.spec.output]
        elif isinstance(module, KeyValueQuantizer):
            qtypes = [module.qtype]
        else:
            continue
        if any(qtype is not None and qtype.format.has_tensor_scale for qtype in qtypes):
            observers[name] = module
    return observers
