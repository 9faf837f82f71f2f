"""`Schedule`: gives a prepared model, at each step, the formats that its plan has for that step."""

import logging
from bisect import bisect_right

from torch import nn

from qat.conversion.changes import Change
from qat.conversion.modes import check_prepared, quantized_layers
from qat.conversion.plan import Plan, resolve
from qat.conversion.prepare import site_matches
from qat.conversion.swapping import share_scale_among
from qat.layers import LayerSpec
from qat.layers.base import QuantizedLayer
from qat.layers.embedding import QEmbedding
from qat.structure import families
from qat.structure.sites import survey
from qat.utils.files import PathLike

logger = logging.getLogger(__name__)


class Schedule:
    """Follows the schedule of a plan. Call `apply` before each step.

    A new format of the weights or the inputs forgets the scales that were fitted to the old one.

    Args:
        model: A model that was prepared with the plan, and still has its first formats.
        plan: A `Plan`, or its file.
        steps: The optimizer steps of the whole run.
        share_scales: As for `prepare`.

    Raises:
        ValueError: The plan has no schedule, or a change matches no layer or would never come.
    """

    def __init__(
        self, model: nn.Module, plan: Plan | PathLike, steps: int, *, share_scales: bool = True
    ) -> None:
        resolved = resolve(plan)
        if not isinstance(resolved, Plan) or not resolved.schedule:
            raise ValueError("this plan has no schedule")
        check_prepared(model)
        self._layers = quantized_layers(model)
        self._fused_sets = []
        if share_scales:
            self._fused_sets = families.fused_sets(model)
        # The phase with the index i has the specs `_phases[i]`, and begins at `_starts[i]`.
        self._starts = [0]
        self._phases = [{name: layer.spec for name, layer in self._layers.items()}]
        self._phase = 0
        for change in sorted(resolved.schedule, key=lambda change: change.steps_before(steps)):
            if change.steps_before(steps) >= steps:
                raise ValueError(f"the change at {change.at} would not come in {steps} steps")
            self._starts.append(change.steps_before(steps))
            self._phases.append(self._specs_after(change, model))

    def apply(self, done: int) -> None:
        """Set the formats of the step that follows `done` finished ones, also after a resume."""
        phase = bisect_right(self._starts, max(done, 0)) - 1
        if phase == self._phase:
            return
        self._phase = phase
        specs = self._phases[phase]
        changed = [name for name, spec in specs.items() if self._layers[name].spec != spec]
        for name in changed:
            self._layers[name].configure(specs[name])
        for names in self._fused_sets:
            share_scale_among([self._layers[name] for name in names if name in self._layers])
        logger.info("From step %d on, %d layers have other formats.", done + 1, len(changed))

    def _specs_after(self, change: Change, model: nn.Module) -> dict[str, LayerSpec]:
        specs = dict(self._phases[-1])
        sites = [site for site in survey(model) if site.name in specs]
        matched = [site.name for site in sites if site_matches(change.pattern, site)]
        if not matched:
            raise ValueError(f"the change for {change.pattern!r} matches no quantized layer")
        for name in matched:
            layer = self._layers[name]
            spec = change.applied_to(specs[name])
            if isinstance(layer, QEmbedding):
                spec = LayerSpec(spec.weight)  # a lookup has no other operand
            if spec.weight != specs[name].weight and _has_fixed_format(layer):
                raise ValueError(f"{name} is packed or has an adapter, so its format is fixed")
            specs[name] = spec
        return specs


def _has_fixed_format(layer: QuantizedLayer) -> bool:
    quantizers = layer.quantizers().values()
    return any(each.stored is not None or each.adapter is not None for each in quantizers)
