"""`Problem`: why a runtime cannot hold a model. The usual ones are found here."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import nn

from qat.conversion.modes import quantized_layers
from qat.exporters.weights import forward_spec, key_value_quantizers
from qat.layers import LayerSpec
from qat.layers.base import QuantizedLayer

Nearest = Callable[[LayerSpec], LayerSpec]
"""Gives the closest spec that a runtime computes exactly. For one that it does, that is itself."""
Obstacle = Callable[[QuantizedLayer], str | None]
"""Says why a runtime cannot hold a layer even though it has its formats, as with an odd width."""


@dataclass(frozen=True)
class Problem:
    """Something that a runtime cannot hold, or would compute otherwise than it was trained."""

    reason: str
    """What the layers have, and the way out. If there are no layers, it is a whole message."""
    layers: tuple[str, ...] = ()
    """The names of the modules at fault. There are none if the model as a whole is."""
    nearest: LayerSpec | None = None
    """The closest spec that would work for those layers, if their formats are the problem."""


def refusal(target: str, problems: Sequence[Problem]) -> str:
    """Word the error for a target's problems. Those of layers go before one of the whole model."""
    clauses = []
    for problem in problems:
        if len(problem.layers) == 1:
            clauses.append(f"{problem.layers[0]}: {problem.reason}")
        elif problem.layers:
            others = len(problem.layers) - 1
            clauses.append(f"{problem.layers[0]} and {others} more: {problem.reason}")
    if not clauses:
        return problems[0].reason
    return f"{target} cannot hold {'. Nor '.join(clauses)}"


def layer_problems(
    model: nn.Module,
    nearest: Nearest,
    obstacle: Obstacle | None = None,
    kv_formats: Sequence[str] = (),
) -> list[Problem]:
    """Find what another library's runtime cannot hold: formats, a quantized cache, PEFT adapters.

    `kv_formats` are the formats of keys and values that it does hold.
    """
    problems = format_problems(model, nearest, obstacle) + _cache_problems(model, kv_formats)
    adapted = peft_layers(model)
    if adapted:
        problems.append(Problem("a PEFT adapter; qat's own LoRA mode merges exactly", adapted))
    return problems


def format_problems(
    model: nn.Module, nearest: Nearest, obstacle: Obstacle | None = None
) -> list[Problem]:
    """Find the quantized layers that a runtime cannot hold, grouped by the reason."""
    names: dict[tuple[str, LayerSpec | None], list[str]] = defaultdict(list)
    for name, layer in quantized_layers(model).items():
        spec = forward_spec(layer.spec)
        closest = nearest(spec)
        if closest != spec:
            names[f"{spec}; the nearest that would work is {closest}", closest].append(name)
        elif obstacle is not None:
            reason = obstacle(layer)
            if reason is not None:
                names[reason, None].append(name)
    return [Problem(reason, tuple(layers), spec) for (reason, spec), layers in names.items()]


def model_problems(reason: str | None) -> list[Problem]:
    """Return the problem of a model as a whole, if there is a reason for one."""
    if reason is None:
        return []
    return [Problem(reason)]


def peft_layers(model: nn.Module) -> tuple[str, ...]:
    """Name the layers that PEFT has wrapped."""
    return tuple(name for name, module in model.named_modules() if hasattr(module, "base_layer"))


def _cache_problems(model: nn.Module, kv_formats: Sequence[str]) -> list[Problem]:
    way_out = "leave out `kv`"
    if kv_formats:
        way_out = f"use kv={kv_formats[0]}"
    names = defaultdict(list)
    for name, quantizer in key_value_quantizers(model).items():
        if quantizer.qtype.desc not in kv_formats:
            names[f"quantized keys and values in {quantizer.qtype}; {way_out}"].append(name)
        elif quantizer.window:
            names["a window of keys and values in float; leave out `kv_window`"].append(name)
    return [Problem(reason, tuple(layers)) for reason, layers in names.items()]
