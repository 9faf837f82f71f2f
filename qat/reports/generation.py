"""The figures on how the models' answers end, as `metrics.json` holds them and in words."""

from collections.abc import Mapping
from typing import TypedDict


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
    models = generation["models"]
    kind = "texts that it went on with"
    if generation["are_questions"]:
        kind = "prompts that it answered"
    sentence = (
        f"Of {generation['prompts']} {kind}, the quantized model {_shares(models['quantized'])}"
    )
    sentence += f" past {generation['max_tokens']:,} tokens"
    if "float" in models:
        sentence += f"; the float model {_shares(models['float'])}"
    sentences = [f"{sentence}."]
    if generation["kl"] is not None:
        sentences.append(f"KL on what the quantized model wrote: {generation['kl']:.4g}.")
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


def _shares(endings: Endings) -> str:
    return (
        f"ended {endings['ended']:.0%}, looped in {endings['looped']:.0%} and ran on in "
        f"{endings['ran_long']:.0%}"
    )
