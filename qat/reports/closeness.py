"""Judges how close a run's model is to the float model, and words the figures behind that."""

import math
from typing import Literal, NamedTuple

from qat.reports.metrics import Figures, RunMetrics, is_language_model, only_follows_float
from qat.tasks.evaluation import distance

Grade = Literal["good", "fair", "poor", "ungraded"]


class Judgement(NamedTuple):
    """The first sentence of a verdict, and how good that news is."""

    grade: Grade
    headline: str


# The KL of a language model below which each judgement holds. They are rules of thumb.
_BANDS: tuple[tuple[float, Grade, str], ...] = (
    (0.01, "good", "is very close to"),
    (0.05, "good", "is close to"),
    (0.15, "fair", "is somewhat worse than"),
    (0.5, "poor", "is clearly worse than"),
    (math.inf, "poor", "is far worse than"),
)


def judge(metrics: RunMetrics) -> Judgement:
    """Judge a language model by the larger of its KLs. Of other models, only state the figure."""
    trained = metrics["trained"]
    reference = reference_name(metrics)
    if not all(math.isfinite(value) for value in _distances(trained)):
        return Judgement("poor", "The quantized model is broken: its outputs are not finite.")
    generation = metrics.get("generation")
    if generation and generation["stops_less"]:
        return Judgement("poor", f"The quantized model stops less often than the {reference}.")
    if not only_follows_float(metrics):
        return Judgement("ungraded", _on_objective(metrics))
    if not is_language_model(metrics):
        return Judgement("ungraded", _on_agreement(trained, reference))
    kl = max(_distances(trained))
    grade, words = next((grade, words) for limit, grade, words in _BANDS if kl < limit)
    return Judgement(grade, f"The quantized model {words} the {reference}.")


def reference_name(metrics: RunMetrics) -> str:
    """Return the name of the model to which a run's KL is measured."""
    if "source" in metrics:
        return "tuned float model"
    return "float model"


def on_held_out_data(metrics: RunMetrics) -> list[str]:
    """Return sentences on what was lost on the held-out data, and on what the stages won back."""
    trained = metrics["trained"]
    reference = metrics["float"]
    name, after = distance(trained)
    if after is None:  # A run from scratch has no float model.
        return []
    parts = [f"{name} to the {reference_name(metrics)} is {after:.3g}"]
    for key, style in (("perplexity", ",.2f"), ("accuracy", ".1%")):
        ours = trained.get(key)
        theirs = reference.get(key)
        if ours is not None and theirs is not None:
            parts.append(f"{key} is {ours:{style}} against its {theirs:{style}}")
    top1 = trained.get("top1")
    if top1 is not None:
        parts.append(f"{1 - top1:.1%} of the top-1 predictions differ")
    sentences = [f"The {'; '.join(parts)}."]
    if only_follows_float(metrics):
        sentences += _on_recovery(metrics, distance(metrics["rounded"])[1], after)
    return sentences


def on_general_text(metrics: RunMetrics) -> list[str]:
    """Return sentences on the text that the model wrote, in a run that also has data."""
    after = metrics["trained"].get("kl_own_text")
    if after is None:
        return ["Not measured. Figures on narrow data can hide a loss on other text."]
    sentences = [f"The KL is {after:.3g} on text of many kinds that the model wrote."]
    if only_follows_float(metrics):
        sentences += _on_recovery(metrics, metrics["rounded"].get("kl_own_text"), after)
    return sentences


def held_out_loss(figures: Figures) -> float:
    """Return the mean cross-entropy, in nats, of a model that was scored on labels."""
    perplexity = figures["perplexity"]
    assert perplexity is not None
    return math.log(perplexity)


def _distances(figures: Figures) -> list[float]:
    values = distance(figures)[1], figures.get("kl_own_text")
    return [value for value in values if value is not None]


def _on_objective(metrics: RunMetrics) -> str:
    """State the figure that a run has minimised in place of the distance to the float model."""
    rounded = metrics["rounded"]
    trained = metrics["trained"]
    if "teacher_kl" in trained:
        return (
            f"KL to the teacher: {metrics['float']['teacher_kl']:.4g} in float, "
            f"{rounded['teacher_kl']:.4g} rounded, {trained['teacher_kl']:.4g} now."
        )
    before = held_out_loss(rounded)
    return f"The held-out loss went from {before:.4g} to {held_out_loss(trained):.4g}."


def _on_agreement(trained: Figures, reference: str) -> str:
    top1 = trained.get("top1")
    if top1 is not None:
        return f"The quantized model agrees with the {reference} in {top1:.1%} of its predictions."
    name, value = distance(trained)
    return f"The quantized model's {name} to the {reference} is {value:.3g}."


def _on_recovery(metrics: RunMetrics, before: float | None, after: float) -> list[str]:
    if not before or not metrics["stages"]:
        return []
    if after > before:
        return [f"That is worse than rounding alone, which gives {before:.3g}."]
    return [f"Won back {1 - after / before:.0%} of the {before:.3g} that rounding alone loses."]
