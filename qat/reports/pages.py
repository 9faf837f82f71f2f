"""Writes the self-contained HTML pages of a comparison and of a run."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jinja2

from qat.methods.sensitivity import Sensitivity
from qat.reports import charts
from qat.reports.comparison import Outcome
from qat.reports.metrics import About, RunMetrics
from qat.reports.tables import comparison_table, run_table
from qat.reports.verdict import verdict
from qat.tasks.evaluation import distance
from qat.utils.files import PathLike
from qat.utils.staging import staged
from qat.utils.tables import generic_name

# A number between the dots of a module's name.
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


def write_comparison_page(
    path: PathLike, model: str, outcomes: Sequence[Outcome], sensitivity: Sensitivity
) -> None:
    """Write the page of `qat compare`. The first outcome is the float model's."""
    points = []
    for outcome in outcomes:
        _, value = distance(vars(outcome.metrics))
        points.append((outcome.megabytes, value or 0, outcome.label))
    figure, _ = distance(vars(outcomes[0].metrics))
    _write(
        path,
        "comparison.html",
        title=f"Formats for {model}",
        table=comparison_table(outcomes),
        chart=charts.scatter(points, "size (MB)", f"{figure} to float"),
        **_heat_maps(sensitivity, [outcome.label for outcome in outcomes[1:]]),
    )


def write_run_page(
    path: PathLike, model: str, metrics: RunMetrics, sensitivity: Sensitivity | None
) -> None:
    """Write a run's `report.html`."""
    curves = {}
    column_names = {}
    tuning = metrics["tuning"]
    if tuning:
        curves["Tuning"] = charts.curve(tuning["losses"], "step", "loss", tuning["held_out"])
        column_names["float"] = "tuned float"
    curves["Training"] = charts.curve(metrics["losses"], "step", "loss", metrics["held_out"])
    heat_maps = {}
    if sensitivity:
        heat_maps = _heat_maps(sensitivity, ["Plain rounding, before any stage"])
    _write(
        path,
        "run.html",
        title=f"Training {model}",
        table=run_table(metrics),
        charts=curves,
        generations=metrics["generations"],
        names=column_names,
        notes=verdict(metrics),
        about=_about_rows(metrics["about"]),
        **heat_maps,
    )


def _about_rows(about: About) -> dict[str, str]:
    """Return the text under each title of the table "What was run". Empty rows are left out."""
    formats = [f"{count} layers: {spec}" for spec, count in about["formats"].items()]
    operands = [
        f"{row['layers']} layers: weights {row['weights']}, inputs {row['inputs']}, "
        f"gradients {row['gradients']}"
        for row in about["operands"]
    ]
    steps = [
        f"{name}: {count:,} of {about['batch_size']} sequences"
        for name, count in about["steps"].items()
    ]
    files = [f"{name}: {size / 1e6:,.1f} MB" for name, size in about["files"].items()]
    versions = [f"{package} {version}" for package, version in about["versions"].items()]
    data = about["data"] or "text that the model sampled"
    rows = {
        "Model": about["model"],
        "Teacher": about["teacher"],
        "Formats": "\n".join(formats),
        "Operands": "\n".join(operands),
        "Data": f"{data}; {about['sequences']:,} sequences to train on",
        "Scored on": about["eval_data"] or "a part of that, which is held out of all training",
        "Steps": "\n".join(steps) or "none",
        "Files": "\n".join(files),
        "Versions": "\n".join(versions),
        "Command": about["command"],
    }
    return {title: text for title, text in rows.items() if text}


@dataclass(frozen=True)
class _HeatMap:
    """A value for each layer, in a row for each kind of layer and a column for each block."""

    values: Mapping[str, float]
    lowest: float
    """The value of the lightest colour."""
    highest: float
    """The value of the darkest colour."""

    def rows(self) -> dict[str, dict[int, str]]:
        """Return the name of the layer in each column, for each kind of layer."""
        rows: dict[str, dict[int, str]] = {}
        for name in self.values:
            _, _, name_in_block = generic_name(name).partition("*.")
            cells = rows.setdefault(name_in_block or name, {})
            # Layers of a second stack, or several in one block, go on to the right.
            first_free = max(cells, default=-1) + 1
            cells[max(_block_index(name), first_free)] = name
        return rows

    def share(self, name: str) -> float:
        """Return how far a layer's value lies from `lowest` to `highest`, on a log scale."""
        rise = max(self.values[name] / self.lowest, 1)
        return math.log(rise) / math.log(max(self.highest / self.lowest, 1.01))


def _block_index(name: str) -> int:
    match = _INDEX.search(name)
    if match is None:
        return 0
    return int(match[0])


def _heat_maps(sensitivity: Sensitivity, labels: Sequence[str]) -> dict[str, object]:
    """Return the template's heat maps: of the KL under each label's format, and of the outliers."""
    # All formats share one scale of colours, which spans at most four orders of magnitude.
    all_costs = [float(cost) for costs in sensitivity.costs.values() for cost in costs]
    highest = max(all_costs)
    lowest = max(min(all_costs), highest * 1e-4, 1e-30)
    by_format = {}
    for index, label in enumerate(labels):
        values = {name: float(costs[index]) for name, costs in sensitivity.costs.items()}
        by_format[label] = _HeatMap(values, lowest, highest)
    outliers = _HeatMap(sensitivity.outliers, 1, max(sensitivity.outliers.values()))
    return {"sensitivities": by_format, "outliers": outliers}


def _write(path: PathLike, template: str, **values: object) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("qat.reports"), autoescape=True, trim_blocks=True
    )
    with staged(path) as draft:
        draft.write_text(environment.get_template(template).render(values), "utf-8")
