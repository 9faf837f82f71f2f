"""`--target-size`: finds the formats that give the best export within a size."""

import logging
import math
from collections import Counter
from collections.abc import Iterable

from torch import nn

from qat.config.costs import unchanged_parameters
from qat.config.settings import TrainSettings
from qat.config.source import SourceModel
from qat.conversion.mixes import column_runs, row_lengths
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

# The candidates, of which each export target gets those that it can hold. None has a per-tensor
# scale, which would tie layers together.
_GGUF_FORMATS = "q2_k q3_k iq4_xs q4_k q5_k q6_k iq4_nl q4_1 q5_0 q5_1 q8_0"
_GROUPED_FORMATS = [f"int{bits}g{group}" for bits in (2, 3, 4, 5, 6) for group in (32, 64, 128)]
_FORMATS = [*_GGUF_FORMATS.split(), *_GROUPED_FORMATS, "uint4g32", "uint4g128", "int8"]


class Sizing:
    """Chooses each layer's format so that the export fits `--target-size`.

    Only `search` reads any weights. Both it and `guess` raise if no plan is small enough.
    """

    def __init__(self, settings: TrainSettings, source: SourceModel) -> None:
        assert settings.target_size is not None
        self._settings = settings
        self._source = source
        (self._target,) = settings.export
        self._target_size = settings.target_size
        self._exporter = exporting.exporter_for(self._target)

        meta_model = source.pretrained.meta_model()
        self._column_runs: dict[str, int] = {}
        if self._target == "gguf":
            self._column_runs = column_runs(meta_model)
        choices = [self._choice(group) for group in self._groups(meta_model)]
        self._choices = [choice for choice in choices if choice.nbytes]
        if not self._choices:
            raise ValueError(f"{self._target} has no format for any layer of this model")
        self._smallest_export = self._smallest_export_bytes(meta_model)

    def guess(self) -> Plan:
        """Return a plan for the checks and the forecast, without reading a weight.

        It assumes that all weights matter alike, and that each bit divides their error by four.
        """
        costs = []
        for choice in self._choices:
            sizes = choice.nbytes.items()
            costs.append([nbytes / qtype.bits * 4**-qtype.bits for qtype, nbytes in sizes])
        return plan_within(self._choices, costs, self._budget())

    def search(self, placement: Placement, batches: Iterable[Inputs]) -> Plan:
        """Return the plan that fits with the lowest estimated KL on `batches`."""
        model = self._source.model
        carried_bytes = 0
        if not self._exporter.file_name:  # A folder also gets the source's unused tensors.
            carried_bytes = sum(tensor.nbytes for tensor in origin_of(model).unused.values())
        budget = self._budget(carried_bytes)

        runs_gptq = "initialise" in self._settings.methods
        with placement.whole(model):
            costs = estimate_costs(model, batches, self._choices, runs_gptq)
        plan = plan_within(self._choices, costs, budget)
        counts = Counter(str(spec and spec.weight) for _, spec in plan.rules).most_common()
        logger.info("Chose %s.", ", ".join(f"{desc} for {count} layers" for desc, count in counts))
        return plan

    def _smallest_export_bytes(self, meta_model: nn.Module) -> int:
        """Give each layer of `meta_model` its smallest format, and return the export's size."""
        formats = {}
        for choice in self._choices:
            smallest = min(choice.nbytes, key=choice.nbytes.__getitem__)
            formats.update(dict.fromkeys(choice.names, smallest.desc))
        prepare(meta_model, plan_of(formats))

        source = self._source
        exporting.check(meta_model, self._target, source.processor)
        unchanged = unchanged_parameters(self._settings, meta_model)
        weights = exporting.weight_bytes(
            meta_model, self._target, source.pretrained.dtype, unchanged
        )
        return weights + self._exporter.other_bytes(meta_model, source.processor)

    def _budget(self, carried_bytes: int = 0) -> int:
        """Return the bytes that the weights of all choices may take together."""
        smallest_export = self._smallest_export + carried_bytes
        if smallest_export > self._target_size:
            raise ValueError(
                f"the smallest {self._target} export of this model needs --target-size "
                f"{math.ceil(smallest_export / 1e5) / 10}MB"
            )
        smallest_weights = sum(min(choice.nbytes.values()) for choice in self._choices)
        return smallest_weights + self._target_size - smallest_export

    def _groups(self, model: nn.Module) -> list[list[Site]]:
        """Return the layers whose format is to be chosen, in groups that must share one.

        Layers that share a weight go together, and so do those that the runtime fuses.
        """
        sites = survey(model)
        check_patterns(self._settings.exclude, sites)
        fused_with = {name: names for names in self._exporter.joined(model) for name in names}
        groups: dict[object, list[Site]] = {}
        for site in sites:
            key = fused_with.get(site.name, site.matrices[0])
            groups.setdefault(key, []).append(site)

        head = head_of(model)
        embedding_and_head = []
        if head is not None:
            embedding_and_head = [head, model.get_input_embeddings()]  # type: ignore[operator]

        def is_searchable(site: Site) -> bool:
            if site.target is None or site.becomes(QMultiheadAttention):
                return False
            if any(site_matches(pattern, site) for pattern in self._settings.exclude):
                return False
            return site.special is None or site.module in embedding_and_head

        return [group for group in groups.values() if all(map(is_searchable, group))]

    def _choice(self, group: list[Site]) -> Choice:
        """Return the formats in which the target can hold this group, with its size in each."""
        layers = [site.target.adopt(site.module) for site in group if site.target]
        widths = {self._column_runs[site.name] for site in group if site.name in self._column_runs}
        for layer in layers:
            widths.update(row_lengths(layer) or [layer.weight.shape[1]])
        weights = {weight for site in group for weight in site.matrices}

        nbytes: dict[QType, int] = {}
        for desc in _FORMATS:
            spec = self._exporter.as_served(LayerSpec(desc))
            qtype = spec.weight
            assert qtype is not None
            if any(width % qtype.format.block[1] for width in widths):
                continue
            for layer in layers:
                layer.configure(spec)
            problems = self._exporter.problems(nn.ModuleList(layers), None)
            if not any(problem.layers for problem in problems):
                nbytes[qtype] = sum(exporting.packed_bytes(weight, qtype) for weight in weights)
        return Choice(tuple(site.name for site in group), nbytes)
