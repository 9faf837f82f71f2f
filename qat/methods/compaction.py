"""Holds the frozen weights under adapters in less room, without changing what they round to."""

import torch
from torch import Tensor, nn

from qat.layers.compact import CodedWeight, NarrowWeight
from qat.layers.quantizer import Quantizer
from qat.methods.adapters import projections
from qat.qtypes.blocks import layout_of


@torch.no_grad()
def compact_frozen(model: nn.Module, dtype: torch.dtype, device: torch.device) -> list[nn.Module]:
    """Replace each frozen weight that has an adapter by a smaller form on `device`.

    If only its scales train, a weight becomes its codes. Under LoRA it is cast to `dtype`, the
    checkpoint's. A weight that would then round differently stays as it is.

    Returns:
        The layers that changed.
    """
    changed: list[nn.Module] = []
    for layer in projections(model):
        adapter = layer.quantizer.adapter
        if adapter is None or layer.weight.requires_grad:
            continue
        quantizer = layer.quantizer.to(device)
        weight = layer.matrix().to(device).float()
        compact = _compact_form(quantizer, weight, dtype, has_lora=adapter.up is not None)
        if compact is None:
            continue
        adapter.add_module("compact", compact)
        layer.weight.data = torch.zeros((), device=device).expand(layer.weight.shape)
        changed.append(layer)
    return changed


def _compact_form(
    quantizer: Quantizer, weight: Tensor, dtype: torch.dtype, has_lora: bool
) -> nn.Module | None:
    """Return a module that gives values with the same codes as `weight`, if there is one."""
    spec = quantizer.spec
    has_fixed_codes = spec.weight is not None and not spec.weight.format.stochastic
    can_narrow = dtype.itemsize == 2
    compact: nn.Module
    if has_fixed_codes and not has_lora:
        _freeze_block_ranges(quantizer, weight)
        compact = CodedWeight([quantizer.pack(weight)], weight.shape)
    elif can_narrow and torch.equal(weight.to(dtype).float(), weight):
        return NarrowWeight(weight.to(dtype), spec.rotation)
    elif can_narrow and has_fixed_codes and not spec.rotation:
        _freeze_block_ranges(quantizer, weight)
        narrow = weight.to(dtype)
        rounded = quantizer.round(weight)
        keeps_its_code = quantizer.round(narrow.float()) == rounded
        compact = NarrowWeight(narrow.where(keeps_its_code, rounded.to(dtype)), 0)
    else:
        return None
    latent, _ = quantizer.latent(weight)
    if not torch.equal(quantizer.round(latent), quantizer.round(compact().float())):
        return None
    return compact


def _freeze_block_ranges(quantizer: Quantizer, weight: Tensor) -> None:
    """Freeze the ranges that `weight` has, since those of its compact form would differ."""
    assert quantizer.spec.weight is not None
    fmt = quantizer.spec.weight.format
    if quantizer.block_ranges is None and not fmt.elementwise:
        latent, _ = quantizer.latent(weight)
        blocks = layout_of(weight.shape, fmt, -1).split(latent)
        quantizer.block_ranges = fmt.rule.ranges(blocks, fmt)
