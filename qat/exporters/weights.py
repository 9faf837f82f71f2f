"""A model's tensors as the targets need them."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qat.conversion.modes import quantized_layers
from qat.layers import LayerSpec
from qat.layers.base import QuantizedLayer
from qat.layers.keyvalue import KeyValueQuantizer
from qat.layers.ranges import Observer
from qat.qtypes import PackedTensor, QType
from qat.qtypes.codes import unpack_bits


def rounded_layers(model: nn.Module) -> dict[str, QuantizedLayer]:
    """The layers whose weights are quantized."""
    return {
        n: layer for n, layer in quantized_layers(model).items() if layer.spec.weight is not None
    }


def key_value_quantizers(model: nn.Module) -> dict[str, KeyValueQuantizer]:
    """By the name of their attention module."""
    found = ((name, getattr(m, "kv_quantizer", None)) for name, m in model.named_modules())
    return {name: quantizer for name, quantizer in found if quantizer is not None}


def float_state(model: nn.Module) -> dict[str, Tensor]:
    """The state dict without quantized weights and without the quantizers' own state."""
    keepers = tuple(f"{n}." for n, module in model.named_modules() if isinstance(module, Observer))
    rounded = {
        f"{n}.{w}" for n, layer in rounded_layers(model).items() for w in layer.weight_names()
    }
    state = model.state_dict(keep_vars=True).items()
    return {name: t for name, t in state if name not in rounded and not name.startswith(keepers)}


def forward_spec(spec: LayerSpec) -> LayerSpec:
    """Without what only backward uses."""
    backward: dict[str, Any] = dict.fromkeys(
        ("grad", "dx_grad", "dx_weight", "dw_grad", "dw_input")
    )
    return replace(spec, hadamard=False, **backward)


def base_name(qtype: QType | None) -> str:
    """The descriptor without its options."""
    return str(qtype).partition(":")[0]


def codes_of(packed: PackedTensor) -> Tensor:
    """One byte for each weight."""
    element, count = packed.qtype.format.element, torch.Size(packed.shape).numel()
    assert element is not None
    codes = unpack_bits(packed.parts["codes"].cpu(), element.bits, count)
    return codes.to(torch.uint8).view(packed.shape)


def head_is_tied(model: nn.Module) -> bool:
    """Whether the head and the embedding are one float matrix."""
    sides = model.get_input_embeddings(), model.get_output_embeddings()  # type: ignore[operator]
    if sides[1] is None or sides[0].weight is not sides[1].weight:
        return False
    return not any(getattr(getattr(side, "spec", None), "weight", None) for side in sides)


def confirm(name: str, found: Tensor, expected: Tensor) -> None:
    expected = expected.detach().cpu()
    if not expected.isfinite().all():
        raise ValueError(f"{name} holds a NaN or an infinity")
    if found.shape != expected.shape or not torch.equal(found.to(expected.dtype), expected):
        raise ValueError(f"{name} did not read back as it was trained")
