"""The tables of results, which the terminal and the HTML pages both show."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from qat.reports.comparison import Outcome
from qat.reports.metrics import EARLIER, Figures, RunMetrics, TaskScore, is_scored_on_own_text

Table = tuple[list[str], list[list[str]]]
"""A header, and rows of cells."""
SAVED = " (saved)"
"""This ends the name of the row whose model a run has saved."""

# The title and the number format of each figure that a table can show, in the order of the columns.
_COLUMNS = {
    "loss": ("held-out loss", ".4f"),
    "perplexity": ("perplexity", ".2f"),
    "kl": ("KL to float", ".4f"),
    "kl_own_text": ("KL on general text", ".4f"),
    "teacher_kl": ("KL to teacher", ".4f"),
    "top1": ("top-1 agreement", ".1%"),
    "accuracy": ("accuracy", ".1%"),
    "cosine_distance": ("cosine distance to float", ".5f"),
}
_GRADIENT_COLUMNS = {
    "gradient_cosine": "gradient cosine",
    "gradient_bias": "bias",
    "gradient_variance": "variance",
    "gradient_backward_cosine": "cosine, backward alone",
}


def metrics_table(models: Mapping[str, Mapping[str, Any]]) -> Table:
    """Return a row for each model, and a column for each figure that any of them has."""
    present: set[str] = set()
    for figures in models.values():
        present.update(key for key, value in figures.items() if value is not None)
    if "perplexity" in present:  # These columns then show that there is no float model.
        present.update(("kl", "top1"))
    columns = {key: column for key, column in _COLUMNS.items() if key in present}

    rows = []
    for name, figures in models.items():
        cells = [_cell(figures, key, style) for key, (_, style) in columns.items()]
        rows.append([name, *cells])
    titles = [title for title, _ in columns.values()]
    return ["model", *titles], rows


def tasks_table(scores: Sequence[TaskScore]) -> Table:
    """Return a row for each metric of each of lm-eval's tasks."""
    keys = [key for key in ("float", "quantized", "change") if any(key in row for row in scores)]
    rows = []
    for score in scores:
        cells = [_cell(score, key, ".4f") for key in keys]
        rows.append([score["task"], score["metric"], str(score["questions"] or "-"), *cells])
    return ["task", "metric", "questions", *keys], rows


def run_table(metrics: RunMetrics) -> Table:
    """Return a row for the float model, for plain rounding and for each stage.

    The name of the row whose model was saved says so.
    """
    is_finetuned = "source" in metrics
    stages = {_stage_title(name): figures for name, figures in metrics["stages"].items()}
    if is_finetuned:
        models = {"source": metrics["source"], "tuned float": metrics["float"]}
    else:
        models = {"float": metrics["float"]}
    models["rounded"] = metrics["rounded"]
    models.update(stages)
    saved = ["rounded", *(name for name, figures in stages.items() if figures.get("kept"))][-1]

    shown = {}
    for name, figures in models.items():
        shown[name] = dict(figures)
        if is_finetuned:
            shown[name] = _with_loss_for_perplexity(figures)
        if is_scored_on_own_text(metrics):  # That column would repeat the KL.
            shown[name]["kl_own_text"] = None

    header, rows = metrics_table(shown)
    for row, (name, figures) in zip(rows, models.items(), strict=True):
        if name == saved:
            row[0] += SAVED
        elif figures.get("kept") is False:
            row[0] += " (undone)"
        elif "skipped" in figures:
            row[0] += " (skipped)"
        row.append(_time_cell(stages.get(name, {})))
    return [*header, "time"], rows


def comparison_table(outcomes: Sequence[Outcome]) -> Table:
    """Return a row for each format, with its size before its figures."""
    header, rows = metrics_table({outcome.label: vars(outcome.metrics) for outcome in outcomes})
    for row, outcome in zip(rows, outcomes, strict=True):
        row.insert(1, f"{outcome.bits:.3g}")
        row.insert(2, f"{outcome.megabytes:.1f}")
    return ["format", "bits", "MB", *header[1:]], rows


def gradients_table(outcomes: Sequence[Outcome]) -> Table:
    """Return a row for the median layer of each format whose gradients were compared."""
    rows = []
    for outcome in outcomes:
        if outcome.gradients:
            cells = [_cell(outcome.figures(), key, ".4f") for key in _GRADIENT_COLUMNS]
            rows.append([outcome.label, *cells])
    return ["format", *_GRADIENT_COLUMNS.values()], rows


def _cell(figures: Mapping[str, Any], key: str, style: str) -> str:
    """Return a figure as text, with its standard error if it has one."""
    value = figures.get(key)
    error = figures.get(f"{key}_error")
    if value is None:
        return "-"
    return _with_error(value, error, style)


def _with_error(value: float, error: float | None, style: str) -> str:
    """Return a value and its standard error in a style such as ".4f", but neither as 0.0000."""
    if style.endswith("f") and _shows_as_zero(value, style):
        if not value and not error:
            return "0"
        if value and _shows_as_zero(error or 0, style):
            style = ".1e"
    if not error or _shows_as_zero(error, style):
        return f"{value:{style}}"
    return f"{value:{style}} ± {error:{style}}"


def _shows_as_zero(value: float, style: str) -> bool:
    return format(abs(value), style) == format(0, style)


def _stage_title(name: str) -> str:
    if name == EARLIER:
        return "the earlier run"
    return f"after {name}"


def _time_cell(figures: Figures) -> str:
    seconds = figures.get("seconds")
    if seconds is None:
        return ""
    if seconds < 1:
        return "< 1 s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:,.0f} min"


def _with_loss_for_perplexity(figures: Figures) -> dict[str, object]:
    """Return the figures with the mean cross-entropy, in nats, in place of the perplexity."""
    shown = dict(figures)
    shown["perplexity"] = None
    perplexity = figures.get("perplexity")
    error = figures.get("perplexity_error")
    if perplexity is not None:
        shown["loss"] = math.log(perplexity)
        if error:
            shown["loss_error"] = error / perplexity
    return shown
