"""Finding a model's quantized layers, and switching how they run."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from qat.layers import LayerSpec
from qat.layers.base import QuantizedLayer
from qat.layers.keyvalue import KeyValueQuantizer
from qat.layers.quantizer import Quantizer
from qat.layers.ranges import RangeKeeper


def quantizers(model: nn.Module) -> list[Quantizer]:
    return [module for module in model.modules() if isinstance(module, Quantizer)]


def quantized_layers(model: nn.Module) -> dict[str, QuantizedLayer]:
    return {name: m for name, m in model.named_modules() if isinstance(m, QuantizedLayer)}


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


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval and fast-forward mode, undone on leaving."""
    modes = {module: module.training for module in model.modules()}
    slow = [quantizer for quantizer in quantizers(model) if not quantizer.fastforward]
    model.eval()
    for quantizer in slow:
        set_fastforward(quantizer)
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
        for quantizer in slow:
            set_fastforward(quantizer, False)


@contextmanager
def in_float(model: nn.Module) -> Iterator[None]:
    """Switches the quantizers off, and keeps their state."""
    specs = {quantizer: quantizer.spec for quantizer in quantizers(model)}
    try:
        for quantizer in specs:
            quantizer.spec = LayerSpec()
        yield
    finally:
        for quantizer, spec in specs.items():
            quantizer.spec = spec


def sharing_copy(model: nn.Module) -> nn.Module:
    """A copy of the modules alone, to convert while the original stays in float."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def check_prepared(model: nn.Module) -> None:
    if not quantizers(model):
        raise ValueError("this model has no quantized layer; call qat.prepare first")


def check_merged(model: nn.Module) -> None:
    if any(quantizer.adapter is not None for quantizer in quantizers(model)):
        raise ValueError("this model has adapters in training; call qat.merge_adapters first")


def tensor_scaled(model: nn.Module) -> dict[str, RangeKeeper]:
    """The modules that quantize an activation under a tensor scale."""
    found: dict[str, RangeKeeper] = {}
    for name, module in model.named_modules():
        if isinstance(module, Quantizer):
            qtypes = [module.spec.input, module.spec.output]
        elif isinstance(module, KeyValueQuantizer):
            qtypes = [module.qtype]
        else:
            continue
        if any(qtype is not None and qtype.format.has_tensor_scale for qtype in qtypes):
            found[name] = module
    return found
