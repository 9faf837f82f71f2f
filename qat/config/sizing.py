"""`--target-size`: the formats that give the best export within a size."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial

from torch import nn

from qat.config.costs import unchanged_parameters
from qat.config.settings import TrainSettings
from qat.config.source import SourceModel
from qat.conversion.mixes import row_lengths
from qat.conversion.plan import Plan
from qat.conversion.prepare import check_patterns, plan_of, prepare, site_matches
from qat.exporters import exporting
from qat.layers import LayerSpec
from qat.layers.multihead import QMultiheadAttention
from qat.methods.search import Choice, estimate_costs, plan_within
from qat.pipeline.placement import Placement
from qat.qtypes import QType
from qat.storage.saved import origin_of
from qat.structure.sites import Site, survey
from qat.structure.stacks import head_of
from qat.utils.batches import Inputs

logger = logging.getLogger(__name__)

# A target gets those that it holds. None has a tensor scale, which would tie layers together.
_FORMATS = (
    *("q2_k", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k", "iq4_nl", "q4_1", "q5_0", "q5_1", "q8_0"),
    *(f"int{bits}g{group}" for bits in (2, 3, 4, 5, 6) for group in (32, 64, 128)),
    *("uint4g32", "uint4g128", "int8"),
)


class Sizing:
    """Only `search` reads any weights. It and `guess` raise if no plan is small enough."""

    def __init__(self, settings: TrainSettings, source: SourceModel) -> None:
        assert settings.export is not None and settings.target_size is not None
        self.settings, self.source = settings, source
        self.exporter = exporting.exporter_for(settings.export)
        outline = source.pretrained.meta_model()
        self.choices = [c for c in map(self._choice, self._groups(outline)) if c.nbytes]
        if not self.choices:
            raise ValueError(f"{settings.export} has no format for any layer of this model")
        smallest = [(names, min(nbytes, key=nbytes.__getitem__)) for names, nbytes in self.choices]
        prepare(outline, plan_of({n: qtype.desc for names, qtype in smallest for n in names}))
        exporting.check(outline, settings.export, source.processor)
        unchanged = unchanged_parameters(settings, outline)
        self.least = exporting.weight_bytes(
            outline, settings.export, source.pretrained.dtype, unchanged
        )
        self.least += self.exporter.other_bytes(outline, source.processor)

    def guess(self) -> Plan:
        """For the checks and the forecast: all weights count alike, and each bit gains as much."""
        costs = [[n / q.bits * 4**-q.bits for q, n in c.nbytes.items()] for c in self.choices]
        return plan_within(self.choices, costs, self._room())

    def search(self, placement: Placement, batches: Iterable[Inputs]) -> Plan:
        model, fitted = self.source.model, "initialise" in self.settings.methods
        carried = {} if self.exporter.file_name else origin_of(model).unused
        room = self._room(sum(tensor.nbytes for tensor in carried.values()))
        with placement.whole(model):
            costs = estimate_costs(model, batches, self.choices, fitted)
        plan = plan_within(self.choices, costs, room)
        counts = Counter(str(spec and spec.weight) for _, spec in plan.rules).most_common()
        logger.info("Chose %s.", ", ".join(f"{desc} for {n} layers" for desc, n in counts))
        return plan

    def _room(self, more: int = 0) -> int:
        """The bytes that the choices may take together."""
        least, allowed = self.least + more, self.settings.target_size or 0
        if least > allowed:
            raise ValueError(
                f"the smallest {self.settings.export} export of this model needs --target-size "
                f"{math.ceil(least / 1e5) / 10}MB"
            )
        return allowed - least + sum(min(choice.nbytes.values()) for choice in self.choices)

    def _groups(self, model: nn.Module) -> Iterator[list[Site]]:
        """Layers that share a weight go together, and so do those that the runtime joins."""
        sites, head = survey(model), head_of(model)
        check_patterns(self.settings.exclude, sites)
        ends = [] if head is None else [head, model.get_input_embeddings()]  # type: ignore[operator]
        joined = {name: names for names in self.exporter.joined(model) for name in names}
        groups: dict[object, list[Site]] = {}
        for site in sites:
            groups.setdefault(joined.get(site.name, site.matrices[0]), []).append(site)

        def is_free(site: Site) -> bool:
            plain = site.target is not None and not site.becomes(QMultiheadAttention)
            excluded = any(map(partial(site_matches, site=site), self.settings.exclude))
            return plain and not excluded and (site.special is None or site.module in ends)

        return (group for group in groups.values() if all(map(is_free, group)))

    def _choice(self, group: list[Site]) -> Choice:
        layers = [site.target.adopt(site.module) for site in group if site.target]
        widths = {w for layer in layers for w in row_lengths(layer) or [layer.weight.shape[1]]}
        weights, nbytes = {p for site in group for p in site.matrices}, dict[QType, int]()
        for spec in (self.exporter.as_served(LayerSpec(desc)) for desc in _FORMATS):
            assert spec.weight is not None
            block = spec.weight.format.block[1]
            if any(width % block for width in widths):
                continue
            for layer in layers:
                layer.configure(spec)
            problems = self.exporter.problems(nn.ModuleList(layers), None)
            if not any(problem.layers for problem in problems):
                nbytes[spec.weight] = sum(exporting.packed_bytes(p, spec.weight) for p in weights)
        return Choice(tuple(site.name for site in group), nbytes)
