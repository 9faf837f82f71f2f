"""The model answers the prompts of the data here, and its answers become the splits of a run."""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qat.data.corpus import Corpus
from qat.data.generation import Job, Request, Tokens
from qat.data.lengths import check_length, context_of
from qat.data.options import DataOptions
from qat.data.prompts import read_prompts
from qat.data.sampling import Engine, sampled_rows
from qat.data.splits import Splits, strided
from qat.data.text import Evaluation, assembled_splits, check_ids, held_out_samples
from qat.data.tokens import FIRST, LEARNED, STOP, Piece

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

# Further answers to the same prompt add little, so a longer run takes further epochs.
_ANSWERS_A_PROMPT = 16
# These decide how many prompts are read, and how many are answered before their length is known.
_SHORTEST_CHAT = 16
_FIRST_PROMPTS = 8

_TOO_LONG = "prompts that leave the model no room to answer"
_UNFINISHED = "own answers that did not end within --answer-tokens, and are cut there"


class Prompts(NamedTuple):
    """These are the tokens of the data's prompts. None that is held out is also trained on."""

    training: list[list[int]]
    held_out: list[list[int]]
    tokens: int | None
    """The run needs this many tokens of prompts and answers, or else one answer to each prompt."""
    left_out: Counter[str]


class Answers(NamedTuple):
    """Each tensor holds the flagged tokens of prompts with their answers, one after another."""

    training: Tensor
    held_out: Tensor


def prompts_for(
    options: DataOptions,
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    rows: int | None,
) -> Prompts:
    """Read the prompts of a run that trains on so many `rows`, or with None for whole epochs."""
    check_length(options.seq_len, model.config, "--seq-len")
    tokens = None
    most_prompts = 2**62
    held_out_count = options.eval_windows
    if rows is not None:
        tokens = max(rows * options.seq_len, options.calibration_tokens)
        held_out_count = held_out_samples(options, options.seq_len, tokens)
        tokens = math.ceil((1 - options.mix) * tokens)
        most_prompts = tokens // _SHORTEST_CHAT + 8 * held_out_count

    left_out: Counter[str] = Counter()
    embedding_rows = len(model.get_input_embeddings().weight)
    prompts = []
    for prompt in read_prompts(options, tokenizer, most_prompts, left_out):
        check_ids(max(prompt), embedding_rows, tokenizer, str(options.data))
        if len(prompt) < context_of(model.config):
            prompts.append(prompt)
        else:
            left_out[_TOO_LONG] += 1
    if len(prompts) < 2:
        raise ValueError(
            f"{options.data} gives {len(prompts)} distinct prompts that the model can answer, but "
            "at least one must be trained on, and one held out"
        )
    held_out_count = min(held_out_count, max(len(prompts) // 8, 1))
    return Prompts(prompts[held_out_count:], prompts[:held_out_count], tokens, +left_out)


def write_answers(
    prompts: Prompts,
    options: DataOptions,
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    end_ids: Sequence[int],
    engine: Engine,
) -> Answers:
    """Have the model answer as many prompts as the run needs, each up to one of `end_ids`."""
    assert options.answer_tokens is not None
    answer_tokens = options.answer_tokens
    context = context_of(model.config)
    chats: list[Tokens] = []

    def answer(asked: list[list[int]]) -> None:
        requests = []
        for number, prompt in enumerate(asked, len(chats)):
            length = min(len(prompt) + answer_tokens, context)
            requests.append(Request(prompt, length, allows_special=True, number=number))
        job = Job(requests, options.seed, len(tokenizer), special_ids=(), end_ids=end_ids)
        for prompt, row in zip(asked, sampled_rows(model, job, engine), strict=True):
            chats.append(_flagged_chat(row, len(prompt), end_ids, options.learn_prompts))

    # The first answers show how long they are, and so how many more it takes.
    held_out = len(prompts.held_out)
    queue = prompts.training
    count = len(queue)
    if prompts.tokens is not None:
        queue = queue * _ANSWERS_A_PROMPT
        count = max(prompts.tokens // min(answer_tokens, context), _FIRST_PROMPTS)
    answer(prompts.held_out + queue[:count])
    while prompts.tokens is not None and len(chats) - held_out < len(queue):
        answered = len(chats) - held_out
        written = sum(map(len, chats[held_out:]))
        if written >= prompts.tokens:
            break
        count = math.ceil(answered * (1.05 * prompts.tokens / written - 1))
        answer(queue[answered : answered + count])

    answers = Answers(_joined(chats[held_out:]), _joined(chats[:held_out]))
    logger.info(
        "The model wrote %s answers, which make %s tokens with their prompts.",
        f"{len(chats):,}",
        f"{sum(map(len, answers)):,}",
    )
    return answers


def split_answers(
    prompts: Prompts,
    answers: Answers,
    options: DataOptions,
    evaluation: Evaluation,
    pack: bool,
) -> Splits:
    """Return the splits of a run that distils on these answers. With `pack`, chats share rows."""
    counts = prompts.left_out.copy()
    for tokens in answers:
        counts[_UNFINISHED] += sum(not piece.tokens[-1] & STOP for piece in _pieces(tokens))
    corpus = Corpus(_pieces(answers.training), options.seq_len, counts, pack=pack)
    held_out = Corpus(_pieces(answers.held_out), options.seq_len, pack=False)
    if not len(corpus) or not len(held_out):
        raise ValueError(f"the answers to {options.data} hold no token to learn; raise --seq-len")
    splits = assembled_splits(
        corpus,
        training_rows=np.arange(len(corpus)),
        validation=held_out.unpadded(strided(len(held_out), 2 * len(prompts.held_out))),
        options=options,
        given=evaluation,
    )
    whole = Corpus(_pieces(answers.held_out), len(answers.held_out), pack=False)
    return replace(splits, whole_chats=whole.unpadded(range(len(whole))))


def _flagged_chat(row: Tokens, prompt_length: int, end_ids: Sequence[int], learn: bool) -> Tokens:
    """Return a prompt and its answer with the loss on the answer, or with `learn` on both."""
    tokens = row.copy()
    if row[-1] in end_ids:
        tokens[-1] |= STOP
    tokens[0] |= FIRST
    tokens[prompt_length:] |= LEARNED
    if learn:
        tokens |= LEARNED
    return tokens


def _joined(chats: list[Tokens]) -> Tensor:
    return torch.from_numpy(np.concatenate(chats))


def _pieces(joined: Tensor) -> Iterator[Piece]:
    tokens = joined.numpy()
    for chat in np.split(tokens, np.flatnonzero(tokens & FIRST)[1:]):
        yield Piece(chat, keep_whole=True)
