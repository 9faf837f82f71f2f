"""Says in a few sentences what a run's figures mean."""

import math

from qat.reports.generation import generation_sentences
from qat.reports.metrics import Figures, RunMetrics, is_scored_on_own_text
from qat.tasks.evaluation import distance

NOT_LEARNED = (
    "This run only imitates the float model, and does not learn what the data says. To teach it "
    "the data, add --finetune."
)
HELD_OUT = "sequences that were held out, and so not learned"
"""The key of their count in a run's `left_out`."""


def verdict(metrics: RunMetrics) -> list[str]:
    """Return the sentences that the terminal and the report show under a run's table."""
    about = metrics.get("about", {})
    sentences = []
    # This comes first, since the rest would read as praise to one who came to fine-tune.
    if about.get("data") and not about["learns"]:
        sentences.append(NOT_LEARNED)
    if "source" in metrics:
        sentences += _on_tuning(metrics)
    sentences += _on_undone_stages(metrics)
    sentences += _on_result(metrics)
    sentences += generation_sentences(metrics.get("generation"))
    sentences += _on_skipped_stages(metrics)
    sentences += _on_left_out_data(metrics)
    sentences += _on_rare_experts(metrics)
    return sentences


def _on_tuning(metrics: RunMetrics) -> list[str]:
    source = _loss(metrics["source"])
    tuned = _loss(metrics["float"])
    sentences = [
        f"Held-out loss: {source:.4g} for the source, {tuned:.4g} tuned, "
        f"{_loss(metrics['rounded']):.4g} tuned and only rounded, "
        f"and {_loss(metrics['trained']):.4g} for this model."
    ]
    if tuned > source:
        sentences.append("Tuning made the held-out loss worse; try fewer --epochs or a lower --lr.")
    about = metrics["about"]
    if not about["eval_data"]:
        total = about["held_out"] + about["sequences"]
        sentences.append(
            f"{about['held_out']:,} of the data's {total:,} sequences were held out for that, and "
            "are not learned. Given --eval-data, tuning learns them all."
        )
    return sentences


def _on_undone_stages(metrics: RunMetrics) -> list[str]:
    undone = [name for name, stage in metrics["stages"].items() if stage.get("kept") is False]
    if not undone:
        return []
    return [f"Made things worse on held-out data, and so undone: {', '.join(undone)}."]


def _on_result(metrics: RunMetrics) -> list[str]:
    """Compare the result with plain rounding, by the figure that the run has minimised."""
    rounded = metrics["rounded"]
    trained = metrics["trained"]
    if "teacher_kl" in trained:
        return [
            f"KL to the teacher: {metrics['float']['teacher_kl']:.4g} in float, "
            f"{rounded['teacher_kl']:.4g} rounded, {trained['teacher_kl']:.4g} now."
        ]
    if metrics.get("about", {}).get("learns") and "source" not in metrics:
        return [f"The held-out loss went from {_loss(rounded):.4g} to {_loss(trained):.4g}."]
    return _on_distance_to_float(metrics)


def _on_distance_to_float(metrics: RunMetrics) -> list[str]:
    figure, before = distance(metrics["rounded"])
    _, after = distance(metrics["trained"])
    if not before or after is None:
        return []
    if after > before:
        return [
            f"Training made things worse: {figure} to the float model is higher than rounding's."
        ]
    reference = "tuned float model" if "source" in metrics else "float model"
    sentences = [
        f"Won back {1 - after / before:.0%} of the {figure} to the {reference} that rounding lost."
    ]
    general_before = metrics["rounded"].get("kl_own_text")
    general_after = metrics["trained"].get("kl_own_text")
    if general_before and general_after is not None and not is_scored_on_own_text(metrics):
        won_back = 1 - general_after / general_before
        sentences.append(f"On text of many kinds that the model wrote, {won_back:.0%}.")
    return sentences


def _on_skipped_stages(metrics: RunMetrics) -> list[str]:
    return [
        f"Skipped {name}: {stage['skipped']}."
        for name, stage in metrics["stages"].items()
        if "skipped" in stage
    ]


def _on_left_out_data(metrics: RunMetrics) -> list[str]:
    counts = dict(metrics.get("left_out", {}))
    if "source" in metrics and not metrics["about"]["eval_data"]:
        counts.pop(HELD_OUT, None)  # `_on_tuning` has a sentence on these.
    if not counts:
        return []
    parts = "; ".join(f"{what}: {count:,}" for what, count in counts.items())
    return [f"Left out of the data: {parts}."]


def _on_rare_experts(metrics: RunMetrics) -> list[str]:
    return [
        f"{stage['experts with few tokens']} of {stage['experts']} experts saw few tokens, and "
        "were also fitted on those of their layer's others."
        for stage in metrics["stages"].values()
        if stage.get("experts with few tokens")
    ]


def _loss(figures: Figures) -> float:
    """Return the mean cross-entropy, in nats, of a model that was scored on labels."""
    perplexity = figures["perplexity"]
    assert perplexity is not None
    return math.log(perplexity)
