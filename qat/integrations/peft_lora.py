"""Rounds PEFT's LoRA and DoRA together with their base weight, so that merging changes no bit."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.func import functional_call

from qat.conversion.modes import quantized_layers
from qat.layers.base import QuantizedLayer
from qat.storage.peft_layers import (
    MERGEABLE,
    is_mergeable_lora,
    lora_layers,
    merged_weight,
    unmerged_adapters,
    versions,
)

_MARK = "_rounds_with_adapter"  # an attribute of the quantized layers of an adapter's base


class _Rounded:
    """Computes with Q(W + BA), as LR-QAT does, where PEFT's own layers give Q(W) + BA."""

    rounds_with_base = True

    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.disable_adapters or self.merged:
            return super().forward(x, *args, **kwargs)  # type: ignore[misc]
        if not is_mergeable_lora(self) or kwargs.get("adapter_names") is not None:
            raise ValueError(f"a layer that is rounded with its adapter takes {MERGEABLE}")
        adapted = {"weight": merged_weight(self)}
        result: Tensor = functional_call(self.base_layer, adapted, (x,), tie_weights=False)
        return result

    @torch.no_grad()
    def merge(self: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """Merge as `forward` does. PEFT's own would round BA to the base's dtype first."""
        weight = self.base_layer.weight
        original = weight.data
        weight.data = original.to(torch.float32, copy=True)
        try:
            super().merge(safe_merge, adapter_names)  # type: ignore[misc]
            original.copy_(weight.data)
        finally:
            weight.data = original


class RoundedLora(_Rounded, lora.Linear):
    """A LoRA or DoRA around a quantized linear layer."""


class RoundedEmbeddingLora(_Rounded, lora.Embedding):
    """A LoRA or DoRA around a quantized embedding."""


def follow_conversion(base: nn.Module, adapters: Mapping[str, Any]) -> None:
    """Make PEFT's layers, which are taken out of `base`, quantize as their modules there do."""
    for name, layer in adapters.items():
        module = base.get_submodule(name)
        if hasattr(layer, "lora_A"):
            if isinstance(module, QuantizedLayer):
                _round_with_base(layer)
            continue
        # The original of a trained copy is the reference model's, and the saved base's.
        for version in versions(layer):
            for inner_name, quantized in quantized_layers(module).items():
                _share_quantizers(quantized, layer, f"{version}.{inner_name}".removesuffix("."))


def _share_quantizers(source: QuantizedLayer, parent: nn.Module, name: str) -> None:
    """Convert the layer `name` of `parent` so that it has the very quantizers of `source`."""
    layer = type(source).adopt(parent.get_submodule(name))
    layer.follows = source.follows
    quantizers = source.quantizers().values()
    for child_name, child in source.named_children():
        if child in quantizers:
            layer.add_module(child_name, child)
    parent.set_submodule(name, layer)


def _round_with_base(layer: nn.Module) -> None:
    if isinstance(layer, lora.Embedding):
        layer.__class__ = RoundedEmbeddingLora
    else:
        layer.__class__ = RoundedLora


def round_with_future_adapters(model: nn.Module) -> None:
    """Have each LoRA layer that PEFT will put around a quantized layer of `model` be rounded."""
    _watch_new_layers()
    for layer in quantized_layers(model).values():
        vars(layer)[_MARK] = True


@cache
def _watch_new_layers() -> None:
    """Round each LoRA layer that PEFT builds around a marked layer, from now on.

    PEFT has no hook for the layers that it makes, but torch reports each new submodule.
    """

    def choose_class(module: nn.Module, name: str, child: nn.Module | None) -> None:
        if type(module) in (lora.Linear, lora.Embedding):
            if name == "base_layer" and hasattr(child, _MARK):
                _round_with_base(module)
        elif name == "original_module" and hasattr(child, _MARK):
            module.register_load_state_dict_post_hook(_quantize_tied_copy)

    nn.modules.module.register_module_module_registration_hook(choose_class)


def _quantize_tied_copy(wrapper: Any, *_: object) -> None:
    """Convert the float layer that PEFT builds for a saved head that is tied to the embedding."""
    for adapter, copy in list(getattr(wrapper, "modules_to_save", {}).items()):
        if not isinstance(copy, QuantizedLayer):
            _share_quantizers(wrapper.original_module, wrapper, f"modules_to_save.{adapter}")


@contextmanager
def merged_meanwhile(model: nn.Module) -> Iterator[None]:
    """Merge the rounded adapters until leaving. The base weights wait on the host, bit for bit."""
    originals = {}
    try:
        with torch.no_grad():
            for layer in lora_layers(model).values():
                adapters = unmerged_adapters(layer)
                if hasattr(layer, "rounds_with_base") and adapters:
                    weight = layer.base_layer.weight
                    originals[layer] = weight.to("cpu", copy=True)
                    weight.copy_(merged_weight(layer))
                    layer.merged_adapters.extend(adapters)
        yield
    finally:
        with torch.no_grad():
            for layer, original in originals.items():
                layer.base_layer.weight.copy_(original)
                layer.merged_adapters.clear()
