"""The figures on how the models' answers end, as `metrics.json` holds them and in words."""

from collections.abc import Mapping
from typing import Literal, TypedDict


class Endings(TypedDict):
    """How one model's greedy answers end. The three shares add up to 1."""

    ended: float
    """The share that the model ends itself, within the limit."""
    looped: float
    """The share that is repeating itself at the limit."""
    ran_long: float
    """The share that reaches the limit without a loop."""
    mean_tokens: float


class Generation(TypedDict):
    """What the models write after the same held-out prompts."""

    prompts: int
    are_questions: bool
    """If this is false, the prompts are the openings of texts, which need not end soon."""
    max_tokens: int
    models: dict[str, Endings]
    """Those of `source`, `float` and `quantized` that the run has."""
    stops_less: bool
    """Whether the quantized model ends fewer answers than the float one, beyond chance."""
    kl: float | None
    """The KL to the float model on the quantized model's own answers."""
    kl_error: float | None


def generation_sentences(generation: Generation | None) -> list[str]:
    """Return the sentences of the closing summary, and of the report."""
    if generation is None:
        return []
    limit = generation["max_tokens"]
    if generation["are_questions"]:
        sentences = [
            f"The model ended {_count(generation, 'ended')} answers within {limit:,} tokens"
            f"{_in_float(generation, 'ended')}, and looped in {_count(generation, 'looped')}"
            f"{_in_float(generation, 'looped')}."
        ]
    else:
        sentences = [
            "Not tested, since the held-out data asks no questions.",
            f"Going on with texts for up to {limit:,} tokens, the model looped in "
            f"{_count(generation, 'looped')}{_in_float(generation, 'looped')}.",
        ]
    if generation["kl"] is not None:
        sentences.append(f"The KL on what it wrote is {generation['kl']:.3g}.")
    if generation["stops_less"]:
        sentences.append(
            "The quantized model often fails to stop where the float model does. Train for longer, "
            "with prompts as --data, or choose a wider format."
        )
    return sentences


def generation_table(
    generation: Generation | None, names: Mapping[str, str]
) -> tuple[list[str], list[list[str]]]:
    """Return a header, and a row for each model. `names` replace those of some models."""
    header = ["model", "ended", "looped", "ran long", "mean tokens"]
    if generation is None:
        return header, []
    rows = []
    for name, endings in generation["models"].items():
        shares = endings["ended"], endings["looped"], endings["ran_long"]
        cells = [f"{share:.0%}" for share in shares]
        rows.append([names.get(name, name), *cells, f"{endings['mean_tokens']:,.0f}"])
    return header, rows


def _count(generation: Generation, ending: Literal["ended", "looped"]) -> str:
    """Return how many of the quantized model's answers end so, as in "7 of 8"."""
    prompts = generation["prompts"]
    return f"{generation['models']['quantized'][ending] * prompts:.0f} of {prompts}"


def _in_float(generation: Generation, ending: Literal["ended", "looped"]) -> str:
    """Return a remark with that count for the float model, if the run has one."""
    if "float" not in generation["models"]:
        return ""
    return f" (float: {generation['models']['float'][ending] * generation['prompts']:.0f})"
