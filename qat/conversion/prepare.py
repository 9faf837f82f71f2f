"""`prepare`: decides by a plan which spec each layer of a model gets, and converts the layers."""

import difflib
import logging
from collections.abc import Iterable, Mapping, Sequence
from glob import escape

from torch import nn

from qat.conversion.mixes import mix_formats, mix_name
from qat.conversion.patterns import matches
from qat.conversion.plan import Plan, Rule, resolve
from qat.conversion.report import Report, report
from qat.conversion.swapping import share_weight_scale, swap
from qat.layers import LayerSpec
from qat.layers.keyvalue import quantize_keys_and_values
from qat.layers.window import check_attention
from qat.qtypes import QType
from qat.structure import families
from qat.structure.sites import TOWER, Site, attention_modules, survey
from qat.utils.files import PathLike

logger = logging.getLogger(__name__)


def prepare(
    model: nn.Module,
    plan: Plan | LayerSpec | QType | PathLike,
    *,
    exclude: Iterable[str] = (),
    share_scales: bool = True,
) -> Report:
    """Swap the layers of a model for quantized ones that hold the same parameters.

    Args:
        model: It is changed in place, unless this raises.
        plan: A `Plan`, a `LayerSpec`, a preset's name, a format for the weights, or a YAML or JSON
            file. A bare spec, preset or format leaves embeddings, a Hugging Face model's head, MoE
            routers and towers alone. One of llama.cpp's mixes, such as "q4_k_m", takes the
            embedding and the head too.
        exclude: Patterns of layers to leave in float.
        share_scales: Whether q/k/v share one weight tensor scale, as do gate and up.

    Returns:
        What was `changed`, why the rest was `left`, and the `coverage` of the weights.

    Raises:
        ValueError: A pattern matches nothing, no layer is converted, or one cannot take its spec.
    """
    sites = survey(model)
    plan = _resolve_for(model, plan)
    rules: list[Rule] = [(pattern, None) for pattern in as_patterns(exclude)]
    if isinstance(plan, LayerSpec):
        rules.append(("*", plan))
    else:
        rules.extend(plan.rules)
    check_patterns([pattern for pattern, _ in rules], sites)

    decisions = _decide_all(sites, rules, is_bare_spec=isinstance(plan, LayerSpec))
    attention_specs = _attention_specs(model, rules)
    specs = {name: spec for name, spec in decisions.items() if isinstance(spec, LayerSpec)}
    if not specs and any(spec is not None for _, spec in rules):
        raise ValueError(f"the plan converts no layer of this model:\n{report(model, decisions)}")

    reconfigure(model, specs, share_scales)
    for attention, spec in attention_specs.items():
        quantize_keys_and_values(attention, spec.kv, spec.kv_window)
    if isinstance(plan, Plan) and plan.schedule:
        logger.warning("The model has the plan's first formats. A qat.Schedule makes its changes.")
    return report(model, decisions)


def reconfigure(model: nn.Module, specs: Mapping[str, LayerSpec], share_scales: bool) -> None:
    """Give the named layers these specs, whether they are quantized already or not."""
    swap(model, specs)
    if share_scales:
        for names in families.fused_sets(model):
            share_weight_scale(model, names)


def plan_of(formats: Mapping[str, str]) -> Plan:
    """Return the plan that gives each named layer's weights their format."""
    return Plan((f"^{escape(name)}", LayerSpec(descriptor)) for name, descriptor in formats.items())


def as_patterns(patterns: Iterable[str] | None) -> list[str]:
    """Return `patterns` as a list. A lone string is one pattern, and None is no pattern."""
    if isinstance(patterns, str):
        return [patterns]
    return list(patterns or ())


def check_patterns(patterns: Iterable[str], sites: Sequence[Site]) -> None:
    """Refuse a pattern that matches no site, and suggest the names that are closest to it."""
    for pattern in patterns:
        if any(site_matches(pattern, site) for site in sites):
            continue
        names = set()
        for site in sites:
            names.add(site.name)
            names.update(site.name.split("."))
            if site.role:
                names.add(f"@{site.role}")
        closest = ", ".join(difflib.get_close_matches(pattern, sorted(names), cutoff=0))
        raise ValueError(f"the pattern {pattern!r} matches no layer. Closest: {closest}")


def site_matches(pattern: str, site: Site, to_end: bool = False) -> bool:
    """Return whether `pattern` matches any of the site's names, as `matches` defines it."""
    return any(matches(pattern, name, site.role, to_end=to_end) for name in site.names)


def _resolve_for(model: nn.Module, plan: Plan | LayerSpec | QType | PathLike) -> Plan | LayerSpec:
    """Resolve `plan`, which may also name one of llama.cpp's mixes. Those depend on the model."""
    mix = mix_name(plan)
    if mix is not None:
        return plan_of(mix_formats(mix, model))
    return resolve(plan)


def _decide_all(
    sites: Sequence[Site], rules: Sequence[Rule], is_bare_spec: bool
) -> dict[str, LayerSpec | str]:
    """Return, by name, each site's spec or the reason to leave it in float."""
    tower_rules = _rules_for_towers(sites, rules)
    decisions = {}
    for site in sites:
        if site.special == TOWER:
            decisions[site.name] = _decide(site, tower_rules, is_bare_spec) or TOWER
        else:
            decisions[site.name] = _decide(site, rules, is_bare_spec) or "no rule matches it"
    return decisions


def _rules_for_towers(sites: Sequence[Site], rules: Sequence[Rule]) -> list[Rule]:
    """Return the rules that reach vision and audio towers.

    Exclusions do. Another rule does if it was written for a tower, and so matches no other layer.
    """
    others = [site for site in sites if site.special not in (TOWER, "embedding")]
    return [
        (pattern, spec)
        for pattern, spec in rules
        if spec is None or not any(site_matches(pattern, site) for site in others)
    ]


def _decide(site: Site, rules: Sequence[Rule], is_bare_spec: bool) -> LayerSpec | str | None:
    """Return the first matching rule's spec, or the reason to leave the site alone.

    The result is None if no rule matches.
    """
    for pattern, spec in rules:
        if not site_matches(pattern, site):
            continue
        if spec is None:
            return f"excluded by {pattern!r}"
        is_named = site_matches(pattern, site, to_end=True)
        if site.target is None:
            if is_named:
                kind = type(site.module).__name__
                raise ValueError(f"{site.name}: there is no quantized layer for {kind}")
            return "unsupported"
        if site.special and is_bare_spec:
            return site.special
        # A wildcard in a plan reaches every linear layer, but an embedding must be named.
        if site.special == "embedding" and not is_named:
            return site.special
        return spec
    return None


def _attention_specs(model: nn.Module, rules: Sequence[Rule]) -> dict[nn.Module, LayerSpec]:
    """Return the spec whose `kv` applies to each attention module that a rule converts."""
    attentions = attention_modules(model)
    for pattern, spec in rules:
        if spec is None or spec.kv is None:
            continue
        if not any(matches(pattern, name) for name in attentions):
            raise ValueError(f"{pattern!r} sets `kv`, but matches no attention module with a cache")
        if _has_cross_attention(model):
            raise ValueError("keys and values cannot be quantized in models with cross-attention")

    specs = {}
    for name, attention in attentions.items():
        first_match = next((spec for pattern, spec in rules if matches(pattern, name)), None)
        if first_match is not None:
            specs[attention] = first_match
            if first_match.kv_window:
                check_attention(attention)
    return specs


def _has_cross_attention(model: nn.Module) -> bool:
    config = getattr(model, "config", None)
    return any(getattr(config, key, False) for key in ("is_encoder_decoder", "add_cross_attention"))
