"""Writes the self-contained HTML pages of a comparison and of a run."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from qat.methods.sensitivity import Sensitivity
from qat.numerics.gradients import GradientError
from qat.numerics.tables import RUN_FILE, read_table
from qat.reports import charts
from qat.reports.comparison import Outcome
from qat.reports.generation import generation_table
from qat.reports.metrics import About, RunMetrics, loss_name
from qat.reports.numerics import numerics_section
from qat.reports.reporting import optional
from qat.reports.tables import SAVED, comparison_table, gradients_table, run_table
from qat.reports.verdict import Verdict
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
    write_page(
        path,
        "comparison.html",
        title=f"Formats for {model}",
        table=comparison_table(outcomes),
        chart=charts.scatter(points, "size (MB)", f"{figure} to float"),
        gradients=gradients_table(outcomes),
        gradient_maps=_gradient_maps(outcomes),
        **_heat_maps(sensitivity, [outcome.label for outcome in outcomes[1:]]),
    )


def write_run_page(
    path: PathLike, model: str, metrics: RunMetrics, sensitivity: Sensitivity | None
) -> None:
    """Write a run's `report.html`, with the numerics that lie beside it if it was monitored."""
    step_tokens = metrics.get("step_tokens")
    curves = {}
    column_names = {}
    tuning = metrics["tuning"]
    if tuning:
        curves["Tuning"] = charts.curve(tuning["losses"], "loss", tuning["held_out"], step_tokens)
        column_names["float"] = "tuned float"
    curves["Training"] = charts.curve(
        metrics["losses"], loss_name(metrics), metrics["held_out"], step_tokens
    )
    numerics = None
    numerics_path = Path(path).with_name(RUN_FILE)
    if numerics_path.is_file():
        numerics = optional(
            "the numerics", lambda: numerics_section({"": read_table(numerics_path)})
        )
    heat_maps = {}
    if sensitivity:
        heat_maps = _heat_maps(sensitivity, ["Plain rounding, before any stage"])
    write_page(
        path,
        "run.html",
        title=f"{model}, quantized",
        table=run_table(metrics),
        charts=curves,
        generations=metrics["generations"],
        endings=generation_table(metrics.get("generation"), column_names),
        names=column_names,
        verdict=Verdict.of(metrics),
        saved=SAVED,
        numerics=numerics,
        about=_about_rows(metrics["about"]),
        command=metrics["about"]["command"],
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
        f"{name}: {_counted(count, 'step')}, each on {_counted(about['batch_size'], 'sequence')}"
        for name, count in about["steps"].items()
    ]
    versions = [f"{package} {version}" for package, version in about["versions"].items()]
    data = about["data"] or "text that the model sampled"
    rows = {
        "Model": about["model"],
        "Teacher": about["teacher"],
        "Earlier run": about.get("continue_from"),
        "Formats": "\n".join(formats),
        "Operands": "\n".join(operands),
        "Schedule": "\n".join(about.get("schedule", [])),
        "Data": f"{data}; {about['sequences']:,} sequences to train on",
        "Scored on": about["eval_data"] or "a part of that, which is held out of all training",
        "Steps": "\n".join(steps) or "none",
        "Versions": "\n".join(versions),
    }
    return {title: text for title, text in rows.items() if text}


def _counted(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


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
    by_format = {}
    for index, label in enumerate(labels):
        by_format[label] = {name: float(costs[index]) for name, costs in sensitivity.costs.items()}
    outliers = _HeatMap(sensitivity.outliers, 1, max(sensitivity.outliers.values()))
    return {"sensitivities": _on_one_scale(by_format), "outliers": outliers}


def _gradient_maps(outcomes: Sequence[Outcome]) -> dict[str, dict[str, _HeatMap]]:
    """Return, for each figure of the gradients, a map for each format in which it is not zero."""
    figures: dict[str, Callable[[GradientError], float]] = {
        "1 - cosine": lambda error: 1 - error.cosine,
        "Bias": lambda error: error.bias,
        "Variance": lambda error: error.variance,
        "1 - cosine, backward alone": lambda error: round(1 - error.backward_cosine, 9),
    }
    maps = {}
    for title, figure in figures.items():
        by_format = {}
        for outcome in outcomes:
            values = {name: figure(error) for name, error in outcome.gradients.items()}
            if any(value > 0 for value in values.values()):
                by_format[outcome.label] = values
        if by_format:
            maps[title] = _on_one_scale(by_format)
    return maps


def _on_one_scale(by_format: Mapping[str, Mapping[str, float]]) -> dict[str, _HeatMap]:
    """Return maps that share a scale of colours, which spans at most four orders of magnitude."""
    all_values = [value for values in by_format.values() for value in values.values()]
    highest = max(all_values)
    lowest = max(min(all_values), highest * 1e-4, 1e-30)
    return {label: _HeatMap(values, lowest, highest) for label, values in by_format.items()}


def write_page(path: PathLike, template: str, **values: object) -> None:
    """Fill a template, whose every value is escaped unless it says otherwise, and write it."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("qat.reports"), autoescape=True, trim_blocks=True
    )
    with staged(path) as draft:
        draft.write_text(environment.get_template(template).render(values), "utf-8")
