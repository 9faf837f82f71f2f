"""Turns the format flags of a command into a prepared model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from qat.config.base import flag_of
from qat.config.settings import FormatSettings, TrainSettings
from qat.conversion.calibration_files import check_model, check_names, read_ranking, read_sparsity
from qat.conversion.mixes import MIXES, mix_name
from qat.conversion.modes import quantized_layers
from qat.conversion.plan import Plan, mix_of, named_spec, resolve, split_schedule
from qat.conversion.prepare import prepare, reconfigure, report
from qat.conversion.presets import PRESETS
from qat.conversion.report import Report
from qat.layers import LayerSpec
from qat.qtypes import QType
from qat.utils.files import PathLike

_FILE_SUFFIXES = (".json", ".yaml", ".yml", ".pt")


class Planning:
    """The formats that the flags ask for. Making one checks the flags and reads their files.

    Args:
        settings: The flags.
        plan: A plan that takes the place of the one that the flags give.
    """

    def __init__(self, settings: FormatSettings, plan: Plan | LayerSpec | None = None) -> None:
        self._settings = settings
        self._high_format = QType(settings.high_format)
        self._plan = plan or _plan_of(settings)
        self._ranking: list[tuple[str, float]] = []
        if settings.ranking is not None:
            self._ranking = read_ranking(settings.ranking)
        self._sparsity = _sparsity_of(settings.sparsity)

    def apply(self, model: nn.Module) -> Report:
        """Prepare `model` with the plan, and then apply `--ranking` and `--sparsity` to it."""
        settings = self._settings
        check_model(settings.ranking, model)
        if not isinstance(self._sparsity, LayerSpec):
            check_model(settings.sparsity, model)
        prepared = prepare(
            model, self._plan, exclude=settings.exclude, share_scales=settings.share_scales
        )
        specs = {name: layer.spec for name, layer in quantized_layers(model).items()}
        # The files may name layers that the plan leaves in float. Any other unknown name is wrong.
        in_float = {name for name in prepared.left if name not in specs}
        self._widen_sensitive_layers(specs, in_float)
        self._add_sparsity(specs, in_float)
        reconfigure(model, specs, settings.share_scales)
        return report(model, prepared.left)

    def _widen_sensitive_layers(self, specs: dict[str, LayerSpec], in_float: set[str]) -> None:
        """Give `--high-format` to the layers at the end of the ranking, the most sensitive ones."""
        ranked = [name for name, _ in self._ranking if name not in in_float]
        check_names(ranked, specs)
        count = int(self._settings.high_ratio * len(ranked))
        for name in ranked[len(ranked) - count :]:
            input_format = None
            if specs[name].input:
                input_format = self._high_format
            specs[name] = replace(specs[name], weight=self._high_format, input=input_format)

    def _add_sparsity(self, specs: dict[str, LayerSpec], in_float: set[str]) -> None:
        if isinstance(self._sparsity, LayerSpec):
            by_layer = dict.fromkeys(specs, self._sparsity)
        else:
            by_layer = {name: spec for name, spec in self._sparsity.items() if name not in in_float}
        check_names(by_layer, specs)
        for name, spec in by_layer.items():
            specs[name] = replace(specs[name], sparsity=spec.sparsity, threshold=spec.threshold)


def spec_of(text: str) -> LayerSpec:
    """Return the spec that `text` names, as WEIGHTS, as WEIGHTS/INPUTS or as a preset."""
    weights, _, inputs = text.partition("/")
    mix = mix_of(weights)
    if mix is not None:
        raise ValueError(
            f"{weights} is a mix of formats, which `qat train` and `qat eval` take as --weights; "
            f"here, name its usual format, {MIXES[mix].usual}"
        )
    return with_operands(weights, input=inputs or "none")


def with_operands(weights: str, **operands: Any) -> LayerSpec:
    """Return the spec of a format or a preset, with those of the `operands` that are set."""
    changes = {name: value for name, value in operands.items() if value not in ("none", 0)}
    for value in changes.values():
        if str(value).lower() in PRESETS:
            raise ValueError(f"{value} sets the weights' format too, so give it as --weights")
    return replace(named_spec(weights), **changes)


def _plan_of(settings: FormatSettings) -> Plan | LayerSpec | PathLike:
    """Return the plan of the flags. A mix stays a name, since its formats depend on the model."""
    if settings.plan is not None and isinstance(settings, TrainSettings):
        first_formats, _ = split_schedule(settings.plan)  # The loop makes the changes.
        return first_formats
    if settings.plan is not None:
        return mix_name(settings.plan) or resolve(settings.plan)
    if Path(settings.weights).suffix.lower() in _FILE_SUFFIXES:
        raise ValueError(f"--weights takes a format's name; give {settings.weights} as --plan")
    mix = mix_of(settings.weights)
    if mix is not None:
        others = settings.changed("inputs", "grads", "kv", "kv_window", "rotation")
        if others:
            raise ValueError(f"{mix} is a mix for weights alone, so leave out {flag_of(others[0])}")
        return mix
    return with_operands(
        settings.weights,
        input=settings.inputs,
        grad=settings.grads,
        kv=settings.kv,
        kv_window=settings.kv_window,
        rotation=settings.rotation,
    )


def _sparsity_of(text: str | None) -> LayerSpec | dict[str, LayerSpec]:
    """Read `--sparsity`: one ratio or pattern for all layers, or a file with a spec for each."""
    if text is None:
        return {}
    if Path(text).suffix.lower() in _FILE_SUFFIXES:
        return read_sparsity(text)
    try:
        ratio = float(text)
    except ValueError:
        return LayerSpec(sparsity=text)  # It is a pattern, such as 2:4.
    return LayerSpec(sparsity=ratio)
