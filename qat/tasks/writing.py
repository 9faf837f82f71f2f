"""Takes prompts from held-out text, and has a causal language model answer them for the report."""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from qat.conversion.modes import evaluating
from qat.data.generation import plain_generation
from qat.data.splits import strided
from qat.layers.loss import IGNORED
from qat.utils.batches import Inputs, longest_sequence
from qat.utils.devices import device_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

PROMPTS = 4
"""The number of prompts that a report shows."""
CUT = " […]"
"""The mark after a text that did not end by itself."""
# A plain text has no end to wait for, so its prompt and its continuation have fixed lengths.
_OPENING_TOKENS = 16
CONTINUATION_TOKENS = 32
_DOCUMENTS_SEARCHED = 256


class Prompt(NamedTuple):
    """What a model is asked, as its inputs and as text."""

    inputs: Inputs
    text: str
    answer: str = ""
    """The answer that the data has. Without one, the prompt is the opening of a plain text."""


class Answer(NamedTuple):
    """What a model has written after a prompt."""

    prompt: list[int]
    tokens: list[int]
    """If the answer has ended, the last of these is the token that ends it."""
    has_ended: bool

    def text(self, tokenizer: "PreTrainedTokenizerBase") -> str:
        """Return the answer as text, with a mark if it was cut."""
        if self.has_ended:
            return str(tokenizer.decode(self.tokens[:-1]))
        return str(tokenizer.decode(self.tokens)) + CUT


def held_out_prompts(
    batches: Sequence[Inputs], tokenizer: "PreTrainedTokenizerBase", count: int = PROMPTS
) -> list[Prompt]:
    """Return evenly spread prompts: questions if there are any, or else openings of texts."""
    generation_prompt = _generation_prompt(tokenizer)
    prompts = [
        _prompt_of(ids, learned, generation_prompt, tokenizer)
        for ids, learned in islice(_documents(batches), _DOCUMENTS_SEARCHED)
    ]
    questions = [prompt for prompt in prompts if prompt.answer]
    distinct = list({prompt.text: prompt for prompt in questions or prompts}.values())
    return [distinct[index] for index in strided(len(distinct), count)]


def configured_end_tokens(model: "PreTrainedModel") -> list[int]:
    """Return the tokens at which the model's generation config stops."""
    ends = model.generation_config.eos_token_id
    if not isinstance(ends, list):
        ends = [ends]
    return [token for token in ends if token is not None]


def end_tokens(model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """Return the tokens that end an answer, by the generation config or by the tokenizer."""
    ends = set(configured_end_tokens(model))
    if tokenizer.eos_token_id is not None:
        ends.add(tokenizer.eos_token_id)
    return sorted(ends)


def first_end(tokens: Sequence[int], ends: Collection[int], start: int = 0) -> int | None:
    """Return the first position from `start` on that holds one of `ends`, if there is one."""
    for position in range(start, len(tokens)):
        if tokens[position] in ends:
            return position
    return None


@torch.no_grad()
def greedy_answers(
    model: "PreTrainedModel", prompts: Sequence[Prompt], tokens: int, ends: Sequence[int]
) -> list[Answer]:
    """Answer the prompts in one batch, each up to one of `ends` or for `tokens` tokens."""
    context = longest_sequence(model)
    tokens = min(tokens, context // 2)
    prompt_room = context - tokens
    rows = [prompt.inputs["input_ids"][0, -prompt_room:] for prompt in prompts]
    device = device_of(model)
    ids = _pad_left(rows).to(device)
    mask = _pad_left([torch.ones_like(row) for row in rows]).to(device)
    with evaluating(model), plain_generation(model):
        sequences = model.generate(
            ids,
            attention_mask=mask,
            max_new_tokens=tokens,
            eos_token_id=list(ends) or None,
            pad_token_id=0,
        )
    written = []
    for row, answer in zip(rows, sequences[:, ids.shape[1] :].tolist(), strict=True):
        end = first_end(answer, ends)
        if end is not None:
            answer = answer[: end + 1]
        written.append(Answer(row.tolist(), answer, has_ended=end is not None))
    return written


def _pad_left(rows: list[Tensor]) -> Tensor:
    return pad_sequence(rows, batch_first=True, padding_side="left")


def _documents(batches: Sequence[Inputs]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the ids of each document in the batches' first rows, and which of them are learned."""
    for batch in batches:
        if "pixel_values" in batch:
            continue
        ids = batch["input_ids"][0]
        learned = batch.get("labels", batch["input_ids"])[0] != IGNORED
        if "position_ids" not in batch:
            yield ids, learned
            continue
        # In a packed row, the positions start again with each document.
        starts = (batch["position_ids"][0, 1:] == 0).nonzero()[:, 0] + 1
        yield from zip(ids.tensor_split(starts), learned.tensor_split(starts), strict=True)


def _generation_prompt(tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """Return the tokens that the chat template puts before the assistant's answer."""
    if not tokenizer.chat_template:
        return []
    chat = [{"role": "user", "content": "Hello"}]
    without = tokenizer.apply_chat_template(chat, add_generation_prompt=False, tokenize=False)
    prompted = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    ids: list[int] = tokenizer.encode(prompted[len(without) :], add_special_tokens=False)
    return ids


def _prompt_of(
    ids: Tensor, learned: Tensor, generation_prompt: list[int], tokenizer: "PreTrainedTokenizerBase"
) -> Prompt:
    """Split a document before its first answer, or else after its opening."""
    tokens = ids.tolist()
    # Nothing predicts the first token, and the flag at the end closes the last answer.
    is_learned = [False, *learned[1:].tolist(), False]
    start = _answer_start(tokens, is_learned, generation_prompt)
    if start is None:
        start = _OPENING_TOKENS
        answer = []
    else:
        answer = tokens[start : is_learned.index(False, start)]
    if tokenizer.eos_token_id in answer:
        answer = answer[: answer.index(tokenizer.eos_token_id)]
    return Prompt(
        inputs={"input_ids": ids[None, :start]},
        text=tokenizer.decode(tokens[:start]),
        answer=tokenizer.decode(answer, skip_special_tokens=True),
    )


def _answer_start(
    tokens: list[int], is_learned: list[bool], generation_prompt: list[int]
) -> int | None:
    """Return where a document's first answer starts, or None for a plain text."""
    if any(is_learned) and not is_learned[1]:
        return is_learned.index(True)
    # Where all tokens are learned, only the template's generation prompt shows an answer.
    if not generation_prompt:
        return None
    for position in range(len(generation_prompt), len(tokens)):
        if tokens[position - len(generation_prompt) : position] == generation_prompt:
            return position
    return None
