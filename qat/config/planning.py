"""From the format flags of a command to a prepared model."""

from dataclasses import replace
from pathlib import Path

from torch import nn

from qat.config.settings import FormatSettings
from qat.conversion.calibration_files import check_model, check_names, read_ranking, read_sparsity
from qat.conversion.mixes import MIXES, mix_name
from qat.conversion.modes import quantized_layers
from qat.conversion.plan import Plan, resolve
from qat.conversion.prepare import prepare, reconfigure, report
from qat.conversion.presets import PRESETS
from qat.conversion.report import Report
from qat.layers import LayerSpec
from qat.qtypes import QType


class Planning:
    """Reads and checks the flags at once, and applies them later."""

    def __init__(self, settings: FormatSettings, plan: Plan | LayerSpec | None = None) -> None:
        """A `plan` takes the place of the one that the flags give."""
        self.settings = settings
        self.high = QType(settings.high_format)
        self.plan = plan or _plan_of(settings)
        self.ranking = [] if settings.ranking is None else read_ranking(settings.ranking)
        self.sparsity = _sparsity(settings.sparsity)

    def apply(self, model: nn.Module) -> Report:
        settings = self.settings
        check_model(settings.ranking, model)
        if not isinstance(self.sparsity, LayerSpec):
            check_model(settings.sparsity, model)
        done = prepare(
            model, self.plan, exclude=settings.exclude, share_scales=settings.share_scales
        )
        specs = {name: layer.spec for name, layer in quantized_layers(model).items()}
        ranked = [name for name, _ in self.ranking if name not in done.left or name in specs]
        check_names(ranked, specs)
        for name in ranked[len(ranked) - int(settings.high_ratio * len(ranked)) :]:
            specs[name] = replace(
                specs[name], weight=self.high, input=specs[name].input and self.high
            )

        sparsity = self.sparsity
        if isinstance(sparsity, LayerSpec):
            sparsity = dict.fromkeys(specs, sparsity)
        sparsity = {n: spec for n, spec in sparsity.items() if n in specs or n not in done.left}
        check_names(sparsity, specs)
        for name, spec in sparsity.items():
            specs[name] = replace(specs[name], sparsity=spec.sparsity, threshold=spec.threshold)
        reconfigure(model, specs, settings.share_scales)
        return report(model, done.left)


def _plan_of(settings: FormatSettings) -> Plan | LayerSpec | str:
    if settings.plan is not None:
        return mix_name(settings.plan) or resolve(settings.plan)
    formats = settings.weights, settings.inputs, settings.grads
    return LayerSpec(*formats, kv=settings.kv, rotation=settings.rotation)


def spec_of(text: str) -> LayerSpec:
    """WEIGHTS, WEIGHTS/INPUTS or a preset's name."""
    weights, _, inputs = text.partition("/")
    if (mix := mix_name(text)) and text.strip().lower() != MIXES[mix].usual:
        raise ValueError(f"{text} is a mix, for --plan; its usual format is {MIXES[mix].usual}")
    return PRESETS.get(text.strip().lower()) or LayerSpec(weights, inputs or None)


def _sparsity(given: str | None) -> LayerSpec | dict[str, LayerSpec]:
    if given is None:
        return {}
    if Path(given).suffix.lower() in (".json", ".yaml", ".yml", ".pt"):
        return read_sparsity(given)
    try:
        ratio: float | str = float(given)
    except ValueError:
        ratio = given
    return LayerSpec(sparsity=ratio)
