"""Holding the frozen weights under adapters in less room, without changing what they round to."""

import torch
from torch import Tensor, nn

from qat.layers.compact import CodedWeight, NarrowWeight
from qat.layers.linear import Projection
from qat.layers.quantizer import Quantizer
from qat.qtypes.blocks import layout_of


@torch.no_grad()
def compact_frozen(model: nn.Module, dtype: torch.dtype, device: torch.device) -> list[nn.Module]:
    """Under scales alone a weight becomes its codes; under LoRA it narrows to `dtype`, the
    checkpoint's. One that would round differently stays. Returns the layers that changed."""
    changed: list[nn.Module] = []
    for layer in list(model.modules()):
        if not isinstance(layer, Projection) or (adapter := layer.quantizer.adapter) is None:
            continue
        if layer.weight.requires_grad:
            continue
        quantizer, qtype = layer.quantizer.to(device), layer.spec.weight
        weight = layer.matrix().to(device).float()
        compact: nn.Module | None = None
        fixed = qtype is not None and not qtype.format.stochastic
        if adapter.up is None and fixed:
            _freeze_ranges(quantizer, weight)
            compact = CodedWeight([quantizer.pack(weight)], weight.shape)
        elif dtype.itemsize == 2 and torch.equal(weight.to(dtype).float(), weight):
            compact, fixed = NarrowWeight(weight.to(dtype), layer.spec.rotation), False
        elif dtype.itemsize == 2 and fixed and not layer.spec.rotation:
            _freeze_ranges(quantizer, weight)
            narrow, rounded = weight.to(dtype), quantizer.round(weight)
            kept = quantizer.round(narrow.float()) == rounded
            compact = NarrowWeight(narrow.where(kept, rounded.to(dtype)), 0)
        if compact is None or (fixed and not _rounds_alike(quantizer, weight, compact())):
            continue
        adapter.add_module("compact", compact)
        layer.weight.data = torch.zeros((), device=device).expand(layer.weight.shape)
        changed.append(layer)
    return changed


def _freeze_ranges(quantizer: Quantizer, weight: Tensor) -> None:
    """Those of the compact values would differ."""
    assert quantizer.spec.weight is not None
    fmt = quantizer.spec.weight.format
    if quantizer.block_ranges is None and not fmt.elementwise:
        blocks = layout_of(weight.shape, fmt, -1).split(quantizer.latent(weight)[0])
        quantizer.block_ranges = fmt.rule.ranges(blocks, fmt)


def _rounds_alike(quantizer: Quantizer, weight: Tensor, latent: Tensor) -> bool:
    return torch.equal(quantizer.round(quantizer.latent(weight)[0]), quantizer.round(latent))
