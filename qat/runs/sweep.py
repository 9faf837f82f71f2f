"""Trains several plans on the same data and seeds, and finds each one's gap to a float baseline."""

import logging
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from qat.config.settings import TrainSettings
from qat.numerics.findings import Diverged
from qat.reports.metrics import Figures, RunMetrics
from qat.reports.side_by_side import Trace, write_side_by_side_page
from qat.reports.tables import Table
from qat.runs.run import run
from qat.runs.traces import read_trace
from qat.tasks.evaluation import distance
from qat.utils.files import write_json

logger = logging.getLogger(__name__)

FORMAT, VERSION = "qat-sweep", 1
BASELINE = "float"
PAGE = "sweep.html"
RECORD = "sweep.json"

Results = dict[str, dict[int, RunMetrics | str]]
"""By label and seed, a run's metrics, or the message with which it diverged."""


@dataclass(frozen=True)
class Gap:
    """One plan's result. The means and the standard error are over the seeds that finished."""

    label: str
    figure: str
    """The name of what is compared."""
    values: dict[int, float]
    """The figure, by seed."""
    gaps: dict[int, float]
    """The figure minus the float baseline's with the same seed."""
    mean: float | None
    gap: float | None
    gap_error: float | None
    diverged: dict[int, str]


class Sweep:
    """The runs of a sweep, each in the folder `output/LABEL/seed-N`.

    Args:
        shared: The settings of `qat train` that the user gave for all runs.
        plans: Each is a preset, a format or a plan file.
        seeds: Each plan runs with each.
        output: The sweep's folder.
    """

    def __init__(
        self, shared: Mapping[str, Any], plans: Sequence[str], seeds: Sequence[int], output: Path
    ) -> None:
        self.output = output
        common = TrainSettings.checked({**shared, "output": output})
        follows_epochs = common.epochs is not None and not common.finetune
        if common.train_tokens is None and not follows_epochs:
            # `--effort` would choose the length, and with it the batches, by each plan's formats.
            name = common.training_steps_name
            shared = {**shared, name: getattr(common, name)}

        own_settings: dict[str, dict[str, Any]] = {}
        if not common.training_steps:
            raise ValueError("a sweep needs the stage `train`, with steps; or see qat compare")
        # Distillation has nothing to teach the float model, which is then its own baseline.
        if not common.distils:
            own_settings[BASELINE] = {"plan": "none", "stages": "train", "low_bit_products": False}
        for plan in plans:
            label = _label(plan)
            if label in own_settings or label == BASELINE:
                raise ValueError(f"two of the runs would be called {label!r}")
            own_settings[label] = {"plan": plan}

        self.settings: dict[str, dict[int, TrainSettings]] = {}
        for label, own in own_settings.items():
            self.settings[label] = {
                seed: TrainSettings.checked(
                    {**shared, **own, "seed": seed, "output": self._folder(label, seed)}
                )
                for seed in seeds
            }
        self._seeds = seeds

    def check_output(self, resume: bool) -> None:
        """Refuse a folder that holds anything, unless that is a sweep to `resume`."""
        if self.output.exists() and not self.output.is_dir():
            raise ValueError(f"{self.output} is a file; choose another --output")
        if not any(self.output.glob("*")):
            return
        if not (resume and any(self.output.glob("*/seed-*"))):
            raise ValueError(f"{self.output} is in use; --resume a sweep, or choose a new --output")

    def forecasts(self) -> dict[str, Any]:
        """Make every check that needs no weights for each plan, and return its forecast."""
        forecasts = {}
        for label, by_seed in self.settings.items():
            forecasts[label] = run(by_seed[self._seeds[0]].model_copy(update={"dry_run": True}))
        return forecasts

    def train(self) -> Results:
        """Run each plan with each seed. A run that diverges is a result, and the others go on."""
        results: Results = {label: {} for label in self.settings}
        for seed in self._seeds:
            for label, by_seed in self.settings.items():
                logger.info("Training %s with seed %d.", label, seed)
                try:
                    results[label][seed] = cast(RunMetrics, run(by_seed[seed]))
                except Diverged as error:
                    logger.warning("%s", error)
                    results[label][seed] = str(error)
        return results

    def report(self, results: Results) -> Table:
        """Write the page and the JSON, and return the table of the gaps."""
        gaps = [_gap(label, results) for label in results]
        notes = [
            "The gap is to the float model with the same seed and data, and its error is the "
            "standard error over the seeds. Curves are means over the seeds. Numerics are those of "
            "the first seed, or of the first that diverged."
        ]
        for gap in gaps:
            notes += [f"{gap.label}, seed {seed}: {text}" for seed, text in gap.diverged.items()]
        traces = {gap.label: self._mean_trace(gap) for gap in gaps}
        baseline = None
        if BASELINE in traces:
            baseline = BASELINE
        table = _gaps_table(gaps)
        write_side_by_side_page(self.output / PAGE, traces, table, notes, baseline)
        record = {"format": FORMAT, "version": VERSION, "plans": [asdict(gap) for gap in gaps]}
        write_json(self.output / RECORD, record)
        return table

    def _folder(self, label: str, seed: int) -> Path:
        return self.output / re.sub(r"[^\w.-]", "_", label) / f"seed-{seed}"

    def _mean_trace(self, gap: Gap) -> Trace:
        traces = [read_trace(self._folder(gap.label, seed)) for seed in gap.values]
        trace = Trace()
        if traces:
            steps = min(len(each.losses) for each in traces)  # An epoch may differ between seeds.
            losses = np.mean([each.losses[:steps] for each in traces], axis=0)
            trace = replace(traces[0], losses=losses.tolist())
            if len({len(each.held_out) for each in traces}) == 1:
                held_out = np.mean([each.held_out for each in traces], axis=0)
                trace = replace(trace, held_out=held_out.tolist())
        if gap.diverged:
            broken = read_trace(self._folder(gap.label, next(iter(gap.diverged))))
            trace = replace(trace, numerics=broken.numerics)
        return trace


def _label(plan: str) -> str:
    """Return the name of a preset or a format, or that of a file without its suffix."""
    if Path(plan).is_file():
        return Path(plan).stem
    return plan


def _gap(label: str, results: Results) -> Gap:
    figure = ""
    values = {}
    gaps = {}
    diverged = {}
    for seed, metrics in results[label].items():
        if isinstance(metrics, str):
            diverged[seed] = metrics
            continue
        figure, values[seed] = _main_figure(metrics["trained"])
        if BASELINE not in results:
            gaps[seed] = values[seed] - _main_figure(metrics["float"])[1]
            continue
        baseline = results[BASELINE][seed]
        if not isinstance(baseline, str):
            gaps[seed] = values[seed] - _main_figure(baseline["trained"])[1]
    error = None
    if len(gaps) > 1:
        error = statistics.stdev(gaps.values()) / math.sqrt(len(gaps))
    return Gap(label, figure, values, gaps, _mean(values), _mean(gaps), error, diverged)


def _main_figure(figures: Figures) -> tuple[str, float]:
    """Return the held-out cross-entropy, or for a task without labels its distance to float."""
    perplexity = figures.get("perplexity")
    if perplexity is not None:
        return "held-out loss", math.log(perplexity)
    name, value = distance(figures)
    return name, value or 0.0


def _mean(by_seed: Mapping[int, float]) -> float | None:
    if not by_seed:
        return None
    return statistics.fmean(by_seed.values())


def _gaps_table(gaps: Sequence[Gap]) -> Table:
    rows = []
    for gap in gaps:
        mean = difference = "-"
        if gap.mean is not None:
            mean = f"{gap.mean:.4f}"
        if gap.gap is not None and gap.label != BASELINE:
            difference = f"{gap.gap:+.3g}"
            if gap.gap_error is not None:
                difference += f" ± {gap.gap_error:.2g}"
        seeds = str(len(gap.values))
        if gap.diverged:
            seeds += f", and {len(gap.diverged)} diverged"
        rows.append([gap.label, mean, difference, seeds])
    figure = next((gap.figure for gap in gaps if gap.figure), "result")
    return ["plan", figure, "gap to float", "seeds"], rows
