"""Says in words what a run's figures mean. The report opens with this, and the log ends with it."""

from dataclasses import dataclass

from qat.reports.closeness import (
    Judgement,
    held_out_loss,
    judge,
    on_general_text,
    on_held_out_data,
)
from qat.reports.generation import generation_sentences
from qat.reports.metrics import (
    EARLIER,
    OWN_FOLDERS,
    RunMetrics,
    is_language_model,
    is_scored_on_own_text,
)
from qat.reports.next_steps import Step, falls_short, has_stalled, next_steps
from qat.tasks.evaluation import distance

NOT_LEARNED = (
    "This run only imitates the float model, and does not learn what the data says. To teach it "
    "the data, add --finetune."
)
HELD_OUT = "sequences that were held out, and so not learned"
"""The key of their count in a run's `left_out`."""

_FEW_TOKENS = 1000
# A smaller share of the held-out data, such as a few headings, hardly moves a figure.
_HARMLESS_REPEATS = 0.01


@dataclass(frozen=True)
class Verdict:
    """All that a user should know of a run before reading any table."""

    judgement: Judgement
    warnings: list[str]
    findings: dict[str, list[str]]
    """The lines under each title."""
    steps: list[Step]

    @staticmethod
    def of(metrics: RunMetrics) -> "Verdict":
        """Return the verdict on a run of this release or an earlier one."""
        return Verdict(judge(metrics), _warnings(metrics), _findings(metrics), next_steps(metrics))


def verdict(metrics: RunMetrics) -> list[str]:
    """Return the verdict as lines for a terminal. Each command has a line to itself."""
    result = Verdict.of(metrics)
    lines = [result.judgement.headline]
    lines += [f"Warning: {warning}" for warning in result.warnings]
    lines.append("")
    width = max(map(len, result.findings), default=0) + len(": ")
    for title, (first, *others) in result.findings.items():
        lines.append(f"{title}:".ljust(width) + first)
        lines += [" " * width + line for line in others]
    lines.append("")
    for step in result.steps:
        lines += [f"{step.purpose}:", f"    {step.command}"]
    return lines


def _warnings(metrics: RunMetrics) -> list[str]:
    about = metrics.get("about", {})
    warnings = []
    # Without this, the rest would read as praise to one who came to fine-tune.
    if about.get("data") and not about["learns"] and EARLIER not in metrics["stages"]:
        warnings.append(NOT_LEARNED)
    warnings += _on_repeats(metrics)
    if "source" in metrics and held_out_loss(metrics["float"]) > held_out_loss(metrics["source"]):
        warnings.append("Tuning made the held-out loss worse; try fewer --epochs or a lower --lr.")
    tokens = metrics["trained"].get("tokens", 0)
    if is_language_model(metrics) and tokens < _FEW_TOKENS:
        warnings.append(f"The figures rest on only {tokens:,} held-out tokens, so they are rough.")
    return warnings


def _findings(metrics: RunMetrics) -> dict[str, list[str]]:
    sentences = {"Tuning": _on_tuning(metrics)}
    if "about" not in metrics:  # The first release did not record where its text came from.
        sentences["Held-out data"] = on_held_out_data(metrics)
    elif is_scored_on_own_text(metrics):
        origin = "No data was given, so this is on text of many kinds that the model wrote."
        sentences["General text"] = [*on_held_out_data(metrics), origin]
    else:
        sentences["Your data"] = on_held_out_data(metrics)
        if is_language_model(metrics) and sentences["Your data"]:
            sentences["General text"] = on_general_text(metrics)
    sentences["Stopping"] = _on_stopping(metrics)
    sentences["Stages"] = [
        *_on_earlier_run(metrics),
        *_on_undone_stages(metrics),
        *_on_skipped_stages(metrics),
        *_on_rare_experts(metrics),
        *_on_stalled_training(metrics),
    ]
    sentences["Left out"] = _on_left_out_data(metrics)
    findings = {title: [" ".join(each)] for title, each in sentences.items() if each}
    if "about" in metrics:
        findings["Files"] = _on_files(metrics)
    return findings


def _on_repeats(metrics: RunMetrics) -> list[str]:
    about = metrics.get("about", {})
    repeats = about.get("repeats")
    if repeats is None or repeats["share"] < _HARMLESS_REPEATS:
        return []
    source = "held-out samples"
    advice = "Remove the duplicates from --data, or give other data as --eval-data."
    if about["eval_data"]:
        source = "samples that were scored from --eval-data"
        advice = "Give --eval-data that --data does not hold."
    return [
        f"The training data repeats {repeats['repeated']:,} of the {repeats['samples']:,} {source} "
        f"({repeats['share']:.0%} by size), so the figures on your data may be too good. {advice}"
    ]


def _on_tuning(metrics: RunMetrics) -> list[str]:
    if "source" not in metrics:
        return []
    sentences = [
        f"Held-out loss: {held_out_loss(metrics['source']):.4g} for the source, "
        f"{held_out_loss(metrics['float']):.4g} tuned, "
        f"{held_out_loss(metrics['rounded']):.4g} tuned and only rounded, "
        f"and {held_out_loss(metrics['trained']):.4g} for this model."
    ]
    drift = metrics["source"].get("kl_own_text")
    if drift is not None:
        sentences.append(f"On general text, tuning itself moved the model by a KL of {drift:.3g}.")
    return sentences


def _on_stopping(metrics: RunMetrics) -> list[str]:
    if not is_language_model(metrics):
        return []
    return generation_sentences(metrics.get("generation")) or ["Not tested."]


def _on_earlier_run(metrics: RunMetrics) -> list[str]:
    if EARLIER not in metrics["stages"]:
        return []
    earlier = metrics.get("about", {}).get("continue_from") or "an earlier run"
    name, before = distance(metrics["stages"][EARLIER])
    _, after = distance(metrics["trained"])
    if after == before:
        return [f"This run went on from {earlier}, and ended with the same model."]
    return [f"This run went on from {earlier}, whose {name} was {before:.3g}."]


def _on_undone_stages(metrics: RunMetrics) -> list[str]:
    undone = [name for name, stage in metrics["stages"].items() if stage.get("kept") is False]
    if not undone:
        return []
    return [f"Made things worse on held-out data, and so undone: {', '.join(undone)}."]


def _on_stalled_training(metrics: RunMetrics) -> list[str]:
    if not (falls_short(metrics) and has_stalled(metrics)):
        return []
    return ["Training gained almost nothing, so try a wider format before a longer run."]


def _on_skipped_stages(metrics: RunMetrics) -> list[str]:
    return [
        f"Skipped {name}: {stage['skipped']}."
        for name, stage in metrics["stages"].items()
        if "skipped" in stage
    ]


def _on_rare_experts(metrics: RunMetrics) -> list[str]:
    return [
        f"{stage['experts with few tokens']} of {stage['experts']} experts saw few tokens, and "
        "were also fitted on those of their layer's others."
        for stage in metrics["stages"].values()
        if stage.get("experts with few tokens")
    ]


def _on_left_out_data(metrics: RunMetrics) -> list[str]:
    if "left_out" not in metrics or is_scored_on_own_text(metrics):
        return []
    about = metrics["about"]
    counts = dict(metrics["left_out"])
    sentences = []
    if "source" in metrics and not about["eval_data"]:
        counts.pop(HELD_OUT, None)
        total = about["held_out"] + about["sequences"]
        sentences.append(
            f"{about['held_out']:,} of the data's {total:,} sequences were held out, and are not "
            "learned. Given --eval-data, tuning learns them all."
        )
    if counts:
        parts = "; ".join(f"{what}: {count:,}" for what, count in counts.items())
        sentences.append(f"Dropped or not used: {parts}.")
    return sentences or ["Nothing was dropped from your data."]


def _on_files(metrics: RunMetrics) -> list[str]:
    """Return a line for each export, then for the run's own folders, and one on the formats."""
    about = metrics["about"]
    lines = []
    for name in sorted(about["files"], key=lambda name: name in OWN_FOLDERS):
        size = about["files"][name]
        line = f"{name}: {_size_in_words(size)}"
        if "parameters" in about:
            line += f", {8 * size / about['parameters']:.1f} bits a parameter"
        if name in OWN_FOLDERS:
            line += f" ({OWN_FOLDERS[name]})"
        lines.append(line)
    if about.get("quantized_weights"):
        share = about["quantized_weights"] / about["parameters"]
        lines.append(
            f"{share:.0%} of the parameters are quantized, to {about['bits']:.2f} bits with their "
            "scales. The sizes include the rest, and the tokenizer and configs."
        )
    return lines


def _size_in_words(size: int) -> str:
    if size >= 1e9:
        return f"{size / 1e9:,.2f} GB"
    if size >= 1e6:
        return f"{size / 1e6:.1f} MB"
    return f"{size / 1e3:.0f} kB"
