"""Replaces a model's layers with quantized ones that hold the same parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from qat.conversion.fused_head import serve_fused_head
from qat.conversion.modes import quantizers
from qat.conversion.save_pretrained import keep_formats_in_saves
from qat.layers import LayerSpec, QConv2d, QLinear, QSLinear, SLinear
from qat.layers.base import QuantizedLayer
from qat.layers.embedding import QEmbedding
from qat.layers.linear import Projection
from qat.layers.multihead import QMultiheadAttention
from qat.layers.packed import is_packed
from qat.structure.sites import Site, survey


def swap(
    model: nn.Module,
    specs: Mapping[str, LayerSpec],
    linear_class: type[QuantizedLayer] | None = None,
) -> dict[str, QuantizedLayer]:
    """Give each named layer its spec, and return those layers. All are checked before any changes.

    Args:
        model: It is changed in place.
        specs: The spec of each layer to convert, by name. A layer may be quantized already.
        linear_class: What each `nn.Linear` becomes. By default its spec decides.
    """
    sites = survey(model)
    specs = _with_attention_parents(sites, specs)
    chosen = [site for site in sites if site.name in specs]
    for site in chosen:
        _check_site(site, specs[site.name])

    layers = {site.name: _convert(model, site, specs[site.name], linear_class) for site in chosen}
    _disable_encoder_fast_paths(model)
    keep_formats_in_saves(model)
    serve_fused_head(model)
    return layers


def share_weight_scale(model: nn.Module, names: Sequence[str]) -> None:
    """Give one weight tensor scale to those of the named layers whose format has such a scale."""
    share_scale_among([model.get_submodule(name) for name in names])


def share_scale_among(layers: Sequence[nn.Module]) -> None:
    """Give one weight tensor scale to those of the layers whose format has such a scale."""
    peers = []
    for layer in layers:
        layer = getattr(layer, "base_layer", layer)  # PEFT may have wrapped it
        if not isinstance(layer, Projection) or layer.spec.weight is None:
            continue
        if layer.spec.weight.format.has_tensor_scale:
            peers.append(layer)
    if len(peers) < 2:
        return
    for peer in peers:
        peer.quantizer.peers = tuple(peers)
        peer.quantizer.cache.clear()


def _with_attention_parents(
    sites: Sequence[Site], specs: Mapping[str, LayerSpec]
) -> dict[str, LayerSpec]:
    """Add each `nn.MultiheadAttention` whose `out_proj` is in `specs`.

    Torch's own attention reads that layer's weight, and would bypass its quantizer.
    """
    specs = dict(specs)
    for site in sites:
        out_proj = f"{site.name}.out_proj".removeprefix(".")
        if site.becomes(QMultiheadAttention) and out_proj in specs:
            specs.setdefault(site.name, getattr(site.module, "spec", LayerSpec()))
    return specs


def _check_site(site: Site, spec: LayerSpec) -> None:
    if "forward" in vars(site.module):
        raise ValueError(
            f"{site.name} is offloaded or has a patched forward, which would bypass its quantizer; "
            "load the model on one device, without device_map, and prepare it first"
        )
    if is_packed(site.module):
        raise ValueError(
            f"{site.name} is packed, so its format is fixed; start from the saved model"
        )
    if site.becomes(QConv2d) and spec.changes_input:
        raise ValueError(f"{site.name}: a convolution takes neither sparsity nor a rotation")
    if spec.rotation and not site.becomes(QEmbedding):
        # GPT-2's `Conv1D` calls its input width `nx`.
        width = getattr(site.module, "in_features", None) or getattr(site.module, "nx", None)
        if width is None or width % spec.rotation:
            raise ValueError(
                f"{site.name}: a rotation needs a linear layer whose width is a multiple of "
                f"{spec.rotation}"
            )


def _convert(
    model: nn.Module, site: Site, spec: LayerSpec, linear_class: type[QuantizedLayer] | None
) -> QuantizedLayer:
    """Put a quantized layer at the site, unless it has the right class already; configure it."""
    target = site.target
    assert target is not None
    if site.becomes(nn.Linear):
        target = linear_class or _linear_class_for(spec, target)
    layer: Any = site.module
    if type(layer) is not target:
        if not site.name:
            raise ValueError("a bare layer cannot be replaced; wrap it in nn.Sequential")
        layer = target.adopt(site.module)
        for name in site.names:
            model.set_submodule(name, layer)
    if site.becomes(QEmbedding):
        spec = LayerSpec(spec.weight)  # a lookup has no other operand
    layer.configure(spec)
    if isinstance(layer, Projection):
        _stop_sharing_scale(layer)
    return layer


def _linear_class_for(spec: LayerSpec, current: type[QuantizedLayer]) -> type[QuantizedLayer]:
    """Choose between the quantized, the sparse and the quantized sparse linear layer."""
    if spec.sparsity or spec.threshold:
        without_sparsity = replace(spec, sparsity=0.0, threshold=0.0, kv=None, kv_window=0)
        if without_sparsity == LayerSpec():
            return SLinear
        return QSLinear
    if issubclass(current, QLinear):
        return current
    return QLinear


def _stop_sharing_scale(layer: Projection) -> None:
    others = tuple(peer for peer in layer.quantizer.peers if peer.quantizer is not layer.quantizer)
    for peer in others:
        peer.quantizer.peers = others
    layer.quantizer.peers = ()


def _disable_encoder_fast_paths(model: nn.Module) -> None:
    """Keep torch's `TransformerEncoder` from reading its layers' weights directly in eval mode."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and quantizers(module):
            module.use_nested_tensor = False
        if isinstance(module, nn.TransformerEncoderLayer) and quantizers(module):
            hooks = module._forward_pre_hooks  # torch has no public list of them
            if _stay_on_slow_path not in hooks.values():
                module.register_forward_pre_hook(_stay_on_slow_path)


def _stay_on_slow_path(module: nn.Module, args: object) -> None:
    """Do nothing. An encoder layer leaves its fast path as soon as it has any hook."""
