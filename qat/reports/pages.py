"""The self-contained HTML pages of a comparison and of a run, and the tables that they share with
the terminal."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from qat.methods.sensitivity import Sensitivity
from qat.reports import charts
from qat.reports.comparison import Outcome
from qat.tasks.evaluation import distance
from qat.utils.files import PathLike, staged
from qat.utils.tables import generic_name

Table = tuple[list[str], list[list[str]]]

NOT_LEARNED = (
    "This run only imitates the float model, and does not learn what the data says. To teach it "
    "the data, add --finetune."
)
HELD_OUT = "sequences that were held out, and so not learned"
_FIGURES = {
    "loss": ("held-out loss", ".4f"),
    "perplexity": ("perplexity", ".2f"),
    "kl": ("KL to float", ".4f"),
    "kl_own_text": ("KL on its own text", ".4f"),
    "teacher_kl": ("KL to teacher", ".4f"),
    "top1": ("top-1 agreement", ".1%"),
    "accuracy": ("accuracy", ".1%"),
    "cosine_distance": ("cosine distance to float", ".5f"),
}


def metrics_table(results: Mapping[str, Mapping[str, Any]]) -> Table:
    """Each figure with its standard error."""
    keys = [key for key in _FIGURES if any(r.get(key) is not None for r in results.values())]
    if "perplexity" in keys:
        keys = [key for key in _FIGURES if key in (*keys, "kl", "top1")]
    rows = [
        [name, *(_shown(r, key, _FIGURES[key][1]) for key in keys)] for name, r in results.items()
    ]
    return ["model", *(_FIGURES[key][0] for key in keys)], rows


def tasks_table(results: Sequence[Mapping[str, Any]]) -> Table:
    """Of what `Harness.compare` gives."""
    keys = [key for key in ("float", "quantized", "change") if any(key in row for row in results)]
    rows = [
        [row["task"], row["metric"], str(row["questions"] or "-")]
        + [_shown(row, key, ".4f") for key in keys]
        for row in results
    ]
    return ["task", "metric", "questions", *keys], rows


def verdict(metrics: Mapping[str, Any]) -> list[str]:
    """What a run's figures mean, in a few sentences."""
    stages, about, lines = metrics["stages"], metrics.get("about", {}), []
    rounded, trained = metrics["rounded"], metrics["trained"]
    if "source" in metrics:
        losses = [_with_loss(metrics[k])["loss"] for k in ("source", "float", "rounded", "trained")]
        lines.append(
            "Held-out loss: {:.4g} for the source, {:.4g} tuned, {:.4g} tuned and only rounded, "
            "and {:.4g} for this model.".format(*losses)
        )
        if losses[1] > losses[0]:
            lines.append("Tuning made the held-out loss worse; try fewer --epochs or a lower --lr.")
        if not about["eval_data"]:
            lines.append(
                f"{about['held_out']:,} of the data's {about['held_out'] + about['sequences']:,} "
                "sequences were held out for that, and are not learned. Given --eval-data, tuning "
                "learns them all."
            )
    if undone := [name for name, stage in stages.items() if stage.get("kept") is False]:
        lines.append(f"Made things worse on held-out data, and so undone: {', '.join(undone)}.")
    (figure, before), (_, after) = distance(rounded), distance(trained)
    if "teacher_kl" in trained:
        figures = (metrics[name]["teacher_kl"] for name in ("float", "rounded", "trained"))
        lines.append(
            "KL to the teacher: {:.4g} in float, {:.4g} rounded, {:.4g} now.".format(*figures)
        )
    elif about.get("learns") and "source" not in metrics:
        figures = (_with_loss(result)["loss"] for result in (rounded, trained))
        lines.append("The held-out loss went from {:.4g} to {:.4g}.".format(*figures))
    elif before and after is not None and after > before:
        lines.append(
            f"Training made things worse: {figure} to the float model is higher than rounding's."
        )
    elif before and after is not None:
        lines.append(
            f"Won back {1 - after / before:.0%} of the {figure} to the "
            f"{'tuned ' * ('source' in metrics)}float model that rounding lost."
        )
        lost = rounded.get("kl_own_text")
        if lost and not _scores_own_text(metrics):
            left = trained["kl_own_text"] / lost
            lines.append(f"On text of many kinds that the model wrote, {1 - left:.0%}.")
    lines += _omissions(metrics)
    if about.get("data") and not about["learns"]:
        # First, since the rest would read as praise to one who came to fine-tune.
        lines.insert(0, NOT_LEARNED)
    return lines + [
        f"{stage['experts with few tokens']} of {stage['experts']} experts saw few tokens, and "
        "were also fitted on those of their layer's others."
        for stage in stages.values()
        if stage.get("experts with few tokens")
    ]


def _omissions(metrics: Mapping[str, Any]) -> list[str]:
    """Sentences on the stages that were skipped, and on the data that was left out."""
    lines = [
        f"Skipped {name}: {stage['skipped']}."
        for name, stage in metrics["stages"].items()
        if "skipped" in stage
    ]
    counts = dict(metrics.get("left_out", {}))
    if "source" in metrics and not metrics["about"]["eval_data"]:
        counts.pop(HELD_OUT, None)  # The verdict has a sentence on these.
    if counts:
        parts = "; ".join(f"{what}: {count:,}" for what, count in counts.items())
        lines.append(f"Left out of the data: {parts}.")
    return lines


def _scores_own_text(metrics: Mapping[str, Any]) -> bool:
    """Whether the run had no data, so that its main figures are those on the model's own text."""
    about = metrics.get("about", {})
    return not (about.get("data") or about.get("eval_data"))


def run_table(metrics: Mapping[str, Any]) -> Table:
    stages = {f"  {name}": result for name, result in metrics["stages"].items()}
    results = {"float": metrics["float"], "rounded": metrics["rounded"], **stages}
    results["trained"] = metrics["trained"]
    if "source" in metrics:
        results = {"source": metrics["source"], "tuned float": results.pop("float"), **results}
        results = {name: _with_loss(r) | {"perplexity": None} for name, r in results.items()}
    if _scores_own_text(metrics):
        results = {name: {**result, "kl_own_text": None} for name, result in results.items()}
    header, rows = metrics_table(results)
    for row, (name, result) in zip(rows, results.items(), strict=True):
        note = f"{result['seconds']:.0f} s" if name in stages and "seconds" in result else ""
        undone = ", undone" if result.get("kept") is False else ""
        row.append("skipped" if "skipped" in result else note + undone)
    return [*header, "time"], rows


def comparison_table(outcomes: Sequence[Outcome]) -> Table:
    header, rows = metrics_table({outcome.label: vars(outcome.metrics) for outcome in outcomes})
    sizes = [[f"{outcome.bits:.3g}", f"{outcome.megabytes:.1f}"] for outcome in outcomes]
    rows = [[row[0], *size, *row[1:]] for row, size in zip(rows, sizes, strict=True)]
    return ["format", "bits", "MB", *header[1:]], rows


def write_comparison_page(
    path: PathLike, model: str, outcomes: Sequence[Outcome], sensitivity: Sensitivity
) -> None:
    points = [(o.megabytes, distance(vars(o.metrics))[1] or 0, o.label) for o in outcomes]
    _write(
        path,
        "comparison.html",
        title=f"Formats for {model}",
        table=comparison_table(outcomes),
        chart=charts.scatter(
            points, "size (MB)", f"{distance(vars(outcomes[0].metrics))[0]} to float"
        ),
        **_heat_maps(sensitivity, [outcome.label for outcome in outcomes[1:]]),
    )


def write_run_page(
    path: PathLike, model: str, metrics: Mapping[str, Any], sensitivity: Sensitivity | None
) -> None:
    _write(
        path,
        "run.html",
        title=f"Training {model}",
        table=run_table(metrics),
        charts={
            title: charts.curve(history["losses"], "step", "loss", history["held_out"])
            for title, history in (("Tuning", metrics["tuning"]), ("Training", metrics))
            if history
        },
        generations=metrics["generations"],
        names={"float": "tuned float"} if metrics["tuning"] else {},
        notes=verdict(metrics),
        about=_about_rows(metrics["about"]),
        **(_heat_maps(sensitivity, ["Plain rounding, before any stage"]) if sensitivity else {}),
    )


def _shown(result: Mapping[str, Any], key: str, form: str) -> str:
    value, error = result.get(key), result.get(f"{key}_error")
    return "-" if value is None else f"{value:{form}}" + (f" ± {error:{form}}" if error else "")


def _with_loss(result: Mapping[str, Any]) -> dict[str, Any]:
    """A model's figures, with the mean cross-entropy in nats."""
    perplexity, error = result.get("perplexity"), result.get("perplexity_error")
    if perplexity is None:
        return dict(result)
    return {**result, "loss": math.log(perplexity), "loss_error": error and error / perplexity}


def _about_rows(about: Mapping[str, Any]) -> dict[str, str]:
    def each(part: str, form: str) -> str:
        return "\n".join(form.format(*pair) for pair in about[part].items())

    data = about["data"] or "text that the model sampled"
    rows = {
        "Model": about["model"],
        "Teacher": about["teacher"],
        "Formats": each("formats", "{1} layers: {0}"),
        "Operands": "\n".join(
            "{layers} layers: weights {weights}, inputs {inputs}, gradients {gradients}".format(
                **row
            )
            for row in about["operands"]
        ),
        "Data": f"{data}; {about['sequences']:,} sequences to train on",
        "Scored on": about["eval_data"] or "a part of that, which is held out of all training",
        "Steps": each("steps", f"{{}}: {{:,}} of {about['batch_size']} sequences") or "none",
        "Files": "\n".join(
            f"{name}: {size / 1e6:,.1f} MB" for name, size in about["files"].items()
        ),
        "Versions": each("versions", "{} {}"),
        "Command": about["command"],
    }
    return {name: text for name, text in rows.items() if text}


@dataclass(frozen=True)
class _HeatMap:
    """A row for each kind of layer and a column for each block; darker is larger."""

    values: Mapping[str, float]
    lowest: float
    highest: float

    def rows(self) -> dict[str, dict[int, str]]:
        rows: dict[str, dict[int, str]] = {}
        for name in self.values:
            index = re.search(r"(?<![^.])\d+(?![^.])", name)
            cells = rows.setdefault(generic_name(name).partition("*.")[2] or name, {})
            cells[max(int(index[0]) if index else 0, max(cells, default=-1) + 1)] = name
        return rows

    def share(self, name: str) -> float:
        """How far its value lies from the lowest to the highest, on a logarithmic scale."""
        rise = max(self.values[name] / self.lowest, 1)
        return math.log(rise) / math.log(max(self.highest / self.lowest, 1.01))


def _heat_maps(sensitivity: Sensitivity, labels: Sequence[str]) -> dict[str, object]:
    everything = [float(value) for costs in sensitivity.costs.values() for value in costs]
    scale = max(min(everything), max(everything) * 1e-4, 1e-30), max(everything)
    costs, outliers = sensitivity.costs.items(), sensitivity.outliers
    return {
        "sensitivities": {
            label: _HeatMap({name: float(values[index]) for name, values in costs}, *scale)
            for index, label in enumerate(labels)
        },
        "outliers": _HeatMap(outliers, 1, max(outliers.values())),
    }


def _write(path: PathLike, template: str, **values: object) -> None:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("qat.reports"), autoescape=True, trim_blocks=True
    )
    with staged(path) as draft:
        draft.write_text(pages.get_template(template).render(values), "utf-8")
