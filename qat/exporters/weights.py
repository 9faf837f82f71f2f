"""A model's tensors as the exporters need them.

A quantized layer either holds its master weight, or is packed: it then holds only codes and scales,
and its parameter is empty. The functions here give the same answers for both.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from qat.conversion.modes import quantized_layers
from qat.layers import LayerSpec
from qat.layers.base import QuantizedLayer
from qat.layers.keyvalue import KeyValueQuantizer
from qat.layers.packed import PackedWeight
from qat.layers.ranges import Observer
from qat.qtypes import PackedTensor, QType
from qat.qtypes.codes import unpack_bits

if TYPE_CHECKING:
    from transformers import PreTrainedModel

WEIGHT_RANGES = ("weight_range", "block_ranges")
"""The buffers of a quantizer that fix its weight's scales. Stored scales take their place."""


def rounded_layers(model: nn.Module) -> dict[str, QuantizedLayer]:
    """Return the layers whose weights are quantized, by name."""
    layers = quantized_layers(model)
    return {name: layer for name, layer in layers.items() if layer.spec.weight is not None}


def key_value_quantizers(model: nn.Module) -> dict[str, KeyValueQuantizer]:
    """Return the quantizers of keys and values, by the name of their attention module."""
    quantizers = {}
    for name, module in model.named_modules():
        quantizer = getattr(module, "kv_quantizer", None)
        if quantizer is not None:
            quantizers[name] = quantizer
    return quantizers


def float_state(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict without quantized weights and without the quantizers' own state."""
    observer_prefixes = tuple(
        f"{name}." for name, module in model.named_modules() if isinstance(module, Observer)
    )
    quantized = set()
    for name, layer in rounded_layers(model).items():
        quantized |= {f"{name}.{weight_name}" for weight_name in layer.weight_names()}
    return {
        name: tensor
        for name, tensor in model.state_dict(keep_vars=True).items()
        if name not in quantized and not name.startswith(observer_prefixes)
    }


def forward_spec(spec: LayerSpec) -> LayerSpec:
    """Return `spec` without the settings that only the backward pass uses."""
    return replace(
        spec, grad=None, dx_grad=None, dx_weight=None, dw_grad=None, dw_input=None, hadamard=False
    )


def base_name(qtype: QType | None) -> str:
    """Return a format's descriptor without its options: "nvfp4" for "nvfp4:4over6"."""
    return str(qtype).partition(":")[0]


def weight_format(module: nn.Module) -> QType | None:
    """Return the format of any module's weight, or None if that is in float."""
    if isinstance(module, QuantizedLayer):
        return module.spec.weight
    return None


def stored_weight(layer: QuantizedLayer, name: str = "weight") -> PackedWeight | None:
    """Return the codes and scales that a packed layer holds in place of the parameter `name`."""
    return cast(PackedWeight | None, layer.quantizers()[name].stored)


def weight_shape(layer: QuantizedLayer, name: str) -> tuple[int, ...]:
    """Return the shape that the parameter `name` has, or had before it was packed."""
    stored = stored_weight(layer, name)
    if stored is None:
        return tuple(getattr(layer, name).shape)
    return stored.shape


def codes_of(packed: PackedTensor) -> Tensor:
    """Return the codes of a matrix, one byte for each weight."""
    element = packed.qtype.format.element
    assert element is not None
    codes = unpack_bits(packed.parts["codes"].cpu(), element.bits, torch.Size(packed.shape).numel())
    return codes.to(torch.uint8).view(packed.shape)


def confirm(name: str, read_back: Tensor, trained: Tensor) -> None:
    """Raise unless a tensor that was read from an export has exactly the trained values."""
    trained = trained.detach().cpu()
    if not trained.isfinite().all():
        raise ValueError(f"{name} holds a NaN or an infinity")
    if read_back.shape != trained.shape or not torch.equal(read_back.to(trained.dtype), trained):
        raise ValueError(f"{name} did not read back as it was trained")


def head_is_tied(model: "PreTrainedModel") -> bool:
    """Tell whether the head and the embedding are one float matrix."""
    return head_is_embedding(model) and weight_format(model.get_input_embeddings()) is None


def head_is_embedding(model: "PreTrainedModel") -> bool:
    """Tell whether the head computes with the embedding's matrix, in float or quantized."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head is None or weight_format(embedding) != weight_format(head):
        return False
    if weight_format(head) is None:
        return embedding.weight is head.weight
    # Packing unties the two parameters, so only their values can tell.
    embedding_codes, head_codes = stored_weight(embedding), stored_weight(head)
    if embedding_codes is not None and head_codes is not None:
        return _have_equal_parts(embedding_codes, head_codes)
    if embedding_codes is not None or head_codes is not None:
        return torch.equal(embedding.rounded(), head.rounded())
    return embedding.weight is head.weight and _have_equal_ranges(embedding, head)


class DistinctWeights:
    """Finds the packed weights that are equal, as a tied head and embedding are."""

    def __init__(self) -> None:
        self._by_beginning: dict[tuple[object, ...], list[PackedWeight]] = {}

    def first_equal(self, weight: PackedWeight) -> PackedWeight:
        """Return the first weight given so far that equals `weight`, which may be itself."""
        first_bytes = next(weight.buffers()).flatten()[:256].tolist()
        candidates = self._by_beginning.setdefault((weight.qtype, weight.shape, *first_bytes), [])
        for candidate in candidates:
            if _have_equal_parts(candidate, weight):
                return candidate
        candidates.append(weight)
        return weight


@contextmanager
def unpacked_shapes(model: nn.Module) -> Iterator[None]:
    """Give packed layers meta parameters, with the shapes and ties that they had before packing.

    A survey of the model finds layers by their matrices, so it would miss the packed ones. The
    model cannot run within this context.
    """
    stand_ins = _stand_ins(model)
    empty = {(layer, name): getattr(layer, name) for layer, name in stand_ins}
    try:
        for (layer, name), parameter in stand_ins.items():
            setattr(layer, name, parameter)
        yield
    finally:
        for (layer, name), parameter in empty.items():
            setattr(layer, name, parameter)


def _stand_ins(model: nn.Module) -> dict[tuple[nn.Module, str], nn.Parameter]:
    """Make a parameter for each packed weight, by its layer and its name there."""
    distinct = DistinctWeights()
    by_weight: dict[PackedWeight, nn.Parameter] = {}
    stand_ins: dict[tuple[nn.Module, str], nn.Parameter] = {}
    for layer in rounded_layers(model).values():
        for name in layer.weight_names():
            stored = stored_weight(layer, name)
            if stored is not None:
                parameter = nn.Parameter(torch.empty(stored.shape, device="meta"))
                stand_ins[layer, name] = by_weight.setdefault(
                    distinct.first_equal(stored), parameter
                )
    if hasattr(model, "generate"):
        _tie_half_packed_head(model, stand_ins)
    return stand_ins


def _tie_half_packed_head(
    model: "PreTrainedModel", stand_ins: dict[tuple[nn.Module, str], nn.Parameter]
) -> None:
    """If only one of a tied head and embedding is packed, let the other's weight stand for it."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    for packed, other in ((embedding, head), (head, embedding)):
        is_half_packed = (packed, "weight") in stand_ins and (other, "weight") not in stand_ins
        if is_half_packed and head_is_embedding(model):
            stand_ins[packed, "weight"] = other.weight


def _have_equal_parts(first: PackedWeight, second: PackedWeight) -> bool:
    pairs = zip(first.buffers(), second.buffers(), strict=True)
    return all(torch.equal(left.cpu(), right.cpu()) for left, right in pairs)


def _have_equal_ranges(first: QuantizedLayer, second: QuantizedLayer) -> bool:
    """Tell whether two layers of one format would round one weight alike."""
    for name in WEIGHT_RANGES:
        left, right = getattr(first.quantizer, name), getattr(second.quantizer, name)
        if left is right:
            continue
        if left is None or right is None or not torch.equal(left, right):
            return False
    return True
