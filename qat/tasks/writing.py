"""Prompts from held-out text, and a causal model's whole answers to them."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from qat.conversion.modes import evaluating
from qat.data.sampling import plain_generation
from qat.data.splits import strided
from qat.layers.loss import IGNORED
from qat.utils.batches import Inputs, longest_sequence
from qat.utils.devices import device_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

PROMPTS = 4
CUT = " […]"
"""Follows a text that did not end by itself."""
_OPENING, _CONTINUED = 16, 32  # tokens of a plain text, which has no end to wait for
_SEARCHED = 256  # documents


class Prompt(NamedTuple):
    inputs: Inputs
    text: str
    answer: str = ""
    """The data's own. Without one, the prompt is the opening of a plain text."""


def held_out_prompts(
    batches: Sequence[Inputs], tokenizer: "PreTrainedTokenizerBase"
) -> list[Prompt]:
    """Evenly spread. Those that ask for an answer go before the openings of plain texts."""
    cue = _cue(tokenizer)
    found = [_prompt(*pair, cue, tokenizer) for pair in islice(_documents(batches), _SEARCHED)]
    found = [prompt for prompt in found if prompt.answer] or found
    distinct = list({prompt.text: prompt for prompt in found}.values())
    return [distinct[index] for index in strided(len(distinct), PROMPTS)]


def end_tokens(model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    given = model.generation_config.eos_token_id
    ends = [*(given if isinstance(given, list) else [given]), tokenizer.eos_token_id]
    return sorted({token for token in ends if token is not None})


@torch.no_grad()
def answers(
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    prompts: Sequence[Prompt],
    tokens: int,
) -> list[str]:
    """Greedily and all at once, since a large model is loaded anew for each token."""
    longest, ends = longest_sequence(model), end_tokens(model, tokenizer)
    tokens = min(tokens if prompts[0].answer else _CONTINUED, tokens, longest // 2)
    rows = [prompt.inputs["input_ids"][0, tokens - longest :] for prompt in prompts]
    ids, mask = (
        pad_sequence(part, batch_first=True, padding_side="left").to(device_of(model))
        for part in (rows, [torch.ones_like(row) for row in rows])
    )
    options = {"max_new_tokens": tokens, "eos_token_id": ends or None, "pad_token_id": 0}
    with evaluating(model), plain_generation(model):
        made = model.generate(ids, attention_mask=mask, **options)[:, ids.shape[1] :].tolist()
    stops = [next((at for at, token in enumerate(row) if token in ends), None) for row in made]
    return [
        tokenizer.decode(row[:stop]) + CUT * (stop is None)
        for row, stop in zip(made, stops, strict=True)
    ]


def _documents(batches: Sequence[Inputs]) -> Iterator[tuple[Tensor, Tensor]]:
    """The ids of each, and which of them are learned."""
    for batch in batches:
        if "pixel_values" in batch:
            continue
        ids = batch["input_ids"][0]
        starts = (batch.get("position_ids", torch.ones(1, 1))[0, 1:] == 0).nonzero()[:, 0] + 1
        learned = batch.get("labels", batch["input_ids"])[0] != IGNORED
        yield from zip(*(row.tensor_split(starts) for row in (ids, learned)), strict=True)


def _cue(tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """What the chat template puts before the assistant's answer."""
    if not tokenizer.chat_template:
        return []
    chat = [{"role": "user", "content": "Hello"}]
    before, after = (
        tokenizer.apply_chat_template(chat, add_generation_prompt=cued, tokenize=False)
        for cued in (False, True)
    )
    ids: list[int] = tokenizer.encode(after[len(before) :], add_special_tokens=False)
    return ids


def _prompt(
    ids: Tensor, learned: Tensor, cue: list[int], tokenizer: "PreTrainedTokenizerBase"
) -> Prompt:
    row, flags = ids.tolist(), [False, *learned[1:].tolist(), False]
    cued = (at for at in range(len(cue), len(row)) if cue and row[at - len(cue) : at] == cue)
    start = flags.index(True) if any(flags) else 0
    start = start if start > 1 else next(cued, 0)  # where all is learned, only the cue tells
    answer = row[start : flags.index(False, start)] if start else []
    start = start or _OPENING
    if tokenizer.eos_token_id in answer:
        answer = answer[: answer.index(tokenizer.eos_token_id)]
    return Prompt(
        {"input_ids": ids[None, :start]},
        tokenizer.decode(row[:start]),
        tokenizer.decode(answer, skip_special_tokens=True),
    )
