"""The one walker that applies a plan to a model."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from glob import escape
from typing import Any

from torch import nn

from qat.conversion.fused_head import serve_fused_head
from qat.conversion.mixes import mix_formats, mix_name
from qat.conversion.modes import quantizers
from qat.conversion.plan import Plan, matches, resolve
from qat.conversion.report import Entry, Report
from qat.conversion.save_pretrained import keep_formats_in_saves
from qat.layers import LayerSpec, QConv2d, QLinear, QSLinear, SLinear
from qat.layers.base import QuantizedLayer
from qat.layers.embedding import QEmbedding
from qat.layers.keyvalue import quantize_keys_and_values
from qat.layers.linear import Projection
from qat.layers.multihead import QMultiheadAttention
from qat.layers.packed import is_packed
from qat.structure import families
from qat.structure.sites import TOWER, Site, attention_modules, survey
from qat.utils.files import PathLike


def prepare(
    model: nn.Module,
    plan: Plan | LayerSpec | PathLike,
    *,
    exclude: Iterable[str] = (),
    share_scales: bool = True,
) -> Report:
    """Swap the layers of a model for quantized ones that hold the same parameters.

    Args:
        model: It is changed in place, unless this raises.
        plan: A `Plan`, a `LayerSpec`, a preset's name, or a YAML or JSON file. A bare spec leaves
            embeddings, a Hugging Face model's head, MoE routers and towers alone. One of
            llama.cpp's mixes, such as "q4_k_m", takes the embedding and the head too.
        exclude: Patterns of layers to leave in float.
        share_scales: Whether q/k/v share one weight tensor scale, as do gate and up.

    Returns:
        What was `changed`, why the rest was `left`, and the `coverage` of the weights.

    Raises:
        ValueError: A pattern matches nothing, no layer is converted, or one cannot take its spec.
    """
    sites, mix = survey(model), mix_name(plan)
    plan = plan_of(mix_formats(mix, model)) if mix else resolve(plan)
    bare = isinstance(plan, LayerSpec)
    own_rules = (("*", plan),) if isinstance(plan, LayerSpec) else plan.rules
    rules = (*((pattern, None) for pattern in as_patterns(exclude)), *own_rules)
    attentions = attention_modules(model)
    check_patterns([pattern for pattern, _ in rules], sites)

    # A pattern reaches a tower if it was written for one, and so matches no other layer.
    others = [site for site in sites if site.special not in (TOWER, "embedding")]
    general = [p for p, spec in rules if spec and any(site_matches(p, site) for site in others)]
    decisions = {site.name: _decide(site, rules, bare, general) for site in sites}
    kv = _key_value_formats(model, attentions, rules)
    specs = {name: spec for name, spec in decisions.items() if isinstance(spec, LayerSpec)}
    if not specs and any(spec is not None for _, spec in rules):
        raise ValueError(f"the plan converts no layer of this model:\n{report(model, decisions)}")

    reconfigure(model, specs, share_scales)
    for name, spec in kv.items():
        quantize_keys_and_values(attentions[name], spec.kv)
    return report(model, decisions)


def plan_of(formats: Mapping[str, str]) -> Plan:
    """The plan that gives each named layer's weights their format."""
    return Plan((f"^{escape(name)}", LayerSpec(desc)) for name, desc in formats.items())


def swap(
    model: nn.Module,
    sites: Sequence[Site],
    specs: Mapping[str, LayerSpec],
    linear_class: type[QuantizedLayer] | None = None,
) -> dict[str, QuantizedLayer]:
    """Convert the sites named in `specs`, after checking them all. Returns the new layers."""
    specs = dict(specs)
    for site in sites:  # torch's attention would bypass a converted `out_proj`
        if site.becomes(QMultiheadAttention) and _join(site.name, "out_proj") in specs:
            specs.setdefault(site.name, getattr(site.module, "spec", LayerSpec()))
    chosen = [site for site in sites if site.name in specs]
    for site in chosen:
        _check(site, specs[site.name])

    layers = {}
    for site in chosen:
        spec, target = specs[site.name], site.target
        assert target is not None
        if site.becomes(nn.Linear):
            target = linear_class or _linear_class(spec, target)
        layer: Any = site.module
        if type(layer) is not target:
            if not site.name:
                raise ValueError("a bare layer cannot be replaced; wrap it in nn.Sequential")
            layer = target.adopt(site.module)
            for name in site.names:
                model.set_submodule(name, layer)
        if site.becomes(QEmbedding):
            spec = LayerSpec(spec.weight)
        layer.configure(spec)
        if isinstance(layer, Projection):
            _leave_peers(layer)
        layers[site.name] = layer
    _close_fast_paths(model)
    keep_formats_in_saves(model)
    serve_fused_head(model)
    return layers


def reconfigure(model: nn.Module, specs: Mapping[str, LayerSpec], share_scales: bool) -> None:
    """Give converted layers new specs."""
    swap(model, survey(model), specs)
    for names in families.fused_sets(model) if share_scales else ():
        share_weight_scale(model, names)


def share_weight_scale(model: nn.Module, names: Sequence[str]) -> None:
    """Give one tensor scale to those of these layers that have one."""
    layers = [model.get_submodule(name) for name in names]
    peers = tuple(
        layer
        for layer in (getattr(layer, "base_layer", layer) for layer in layers)
        if isinstance(layer, Projection)
        and layer.spec.weight is not None
        and layer.spec.weight.format.has_tensor_scale
    )
    for layer in peers if len(peers) > 1 else ():
        layer.quantizer.peers = peers
        layer.quantizer.cache.clear()


def report(model: nn.Module, decisions: Mapping[str, LayerSpec | str]) -> Report:
    """The state of every site. `decisions` gives the reasons for those in float."""
    entries, sizes, covered = [], dict[int, int](), set[int]()
    for site in survey(model):
        own = {id(p): p.numel() for p in site.matrices}
        sizes.update(own)
        kind, spec, reason = type(site.module).__name__, None, ""
        if isinstance(site.module, QuantizedLayer) and site.module.spec != LayerSpec():
            spec = site.module.spec
            covered.update(own)
        elif site.target is None:
            reason = site.special or f"there is no quantized layer for {kind}"
        else:
            decision = decisions.get(site.name, "not a layer of the kind asked for")
            reason = decision if isinstance(decision, str) else "its spec has no format for it"
        entries.append(Entry(site.name, kind, sum(own.values()), spec, reason))
    for name, module in attention_modules(model).items():
        if (kv := getattr(module, "kv_quantizer", None)) is not None:
            entries.append(Entry(name, "keys and values", 0, LayerSpec(kv=kv.qtype)))
    return Report(tuple(entries), sum(sizes.values()), sum(sizes[key] for key in covered))


def as_patterns(patterns: Iterable[str] | None) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns or ())


def check_patterns(patterns: Iterable[str], sites: Sequence[Site]) -> None:
    for pattern in patterns:
        if not any(site_matches(pattern, site) for site in sites):
            names = {part for site in sites for part in (site.name, *site.name.split("."))}
            names |= {f"@{site.role}" for site in sites if site.role}
            closest = ", ".join(difflib.get_close_matches(pattern, sorted(names), cutoff=0))
            raise ValueError(f"the pattern {pattern!r} matches no layer. Closest: {closest}")


def site_matches(pattern: str, site: Site, to_end: bool = False) -> bool:
    return any(matches(pattern, name, site.role, to_end=to_end) for name in site.names)


def _decide(
    site: Site, rules: Sequence[tuple[str, LayerSpec | None]], bare: bool, general: Sequence[str]
) -> LayerSpec | str:
    """A spec, or the reason to leave the site alone."""
    for pattern, spec in rules:
        if not site_matches(pattern, site) or (
            site.special == TOWER and spec and pattern in general
        ):
            continue
        if spec is None:
            return f"excluded by {pattern!r}"
        named = site_matches(pattern, site, to_end=True)
        if site.target is None:
            if named:
                kind = type(site.module).__name__
                raise ValueError(f"{site.name}: there is no quantized layer for {kind}")
            return "unsupported"
        # A wildcard in a plan reaches every linear layer, but an embedding must be named.
        if site.special and (bare or (site.special == "embedding" and not named)):
            return site.special
        return spec
    return TOWER if site.special == TOWER else "no rule matches it"


def _key_value_formats(
    model: nn.Module,
    attentions: Mapping[str, nn.Module],
    rules: Sequence[tuple[str, LayerSpec | None]],
) -> dict[str, LayerSpec]:
    chosen = {}
    for name in attentions:
        spec = next((spec for pattern, spec in rules if matches(pattern, name)), None)
        if spec is not None:
            chosen[name] = spec
    config = getattr(model, "config", None)
    for pattern, spec in rules:
        if spec is None or spec.kv is None:
            continue
        if not any(matches(pattern, name) for name in attentions):
            raise ValueError(f"{pattern!r} sets `kv`, but matches no attention module with a cache")
        if any(getattr(config, a, False) for a in ("is_encoder_decoder", "add_cross_attention")):
            raise ValueError("keys and values cannot be quantized in models with cross-attention")
    return chosen


def _check(site: Site, spec: LayerSpec) -> None:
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
        module: Any = site.module
        width = getattr(module, "in_features", None) or getattr(module, "nx", None)
        if width is None or width % spec.rotation:
            raise ValueError(
                f"{site.name}: a rotation needs a linear layer whose width is a multiple of "
                f"{spec.rotation}"
            )


def _linear_class(spec: LayerSpec, current: type[QuantizedLayer]) -> type[QuantizedLayer]:
    if spec.sparsity or spec.threshold:
        dense = replace(spec, sparsity=0.0, threshold=0.0, kv=None)
        return SLinear if dense == LayerSpec() else QSLinear
    return current if issubclass(current, QLinear) else QLinear


def _leave_peers(layer: Projection) -> None:
    rest = tuple(p for p in layer.quantizer.peers if p.quantizer is not layer.quantizer)
    for peer in rest:
        peer.quantizer.peers = rest
    layer.quantizer.peers = ()


def _close_fast_paths(model: nn.Module) -> None:
    """In eval mode torch's encoder reads its layers' weights directly, unless one has a hook."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and quantizers(module):
            module.use_nested_tensor = False
        # Torch has no public list of a module's hooks.
        hooked = _stay_on_slow_path in module._forward_pre_hooks.values()
        if isinstance(module, nn.TransformerEncoderLayer) and quantizers(module) and not hooked:
            module.register_forward_pre_hook(_stay_on_slow_path)


def _stay_on_slow_path(module: nn.Module, args: object) -> None:
    return None


def _join(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent else child
