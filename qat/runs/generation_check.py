"""Judges a quantized language model by what it writes.

A model can match the float one on given text, and still loop or never stop. Given text hides that,
since each of its tokens puts the model back on track.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import torch

from qat.config.source import SourceModel
from qat.data.batch_sizes import rows_at_once
from qat.data.openings import requests
from qat.data.splits import Splits, strided
from qat.layers.loss import IGNORED
from qat.pipeline.evaluator import Evaluator
from qat.pipeline.managed import Managed
from qat.reports.generation import Endings, Generation
from qat.reports.reporting import affordable_tokens, generations
from qat.tasks.base import Task
from qat.tasks.causal_lm import CausalLM
from qat.tasks.writing import (
    CONTINUATION_TOKENS,
    PROMPTS,
    Answer,
    Prompt,
    end_tokens,
    greedy_answers,
    held_out_prompts,
)
from qat.utils.batches import Inputs, longest_sequence
from qat.utils.progress import progress

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_PROMPTS_ON_CPU = 8
_PROMPTS_ON_ACCELERATOR = 64
# An accelerator allows so many times the tokens that a CPU would, and more for long answers.
_LENGTH_FACTOR = 4
_MOST_TOKENS = 4096
# The models may fill most of the device, so a batch gets only this share of it.
_MEMORY_SHARE = 1 / 8
# No run's seed is as high, so no run has sampled these requests to train on.
_REQUESTS_SEED = 2**64
# An answer loops if this share of the n-grams in its last quarter have come before.
_NGRAM = 8
_REPEATED_SHARE = 0.8


class Exam(NamedTuple):
    """The prompts that every model answers, and the most tokens that it may take for each."""

    prompts: list[Prompt]
    tokens: int
    are_questions: bool


class Judgement(NamedTuple):
    """The figures of an exam, and the answers of each model behind them."""

    figures: Generation
    answers: dict[str, list[Answer]]


class Writing(NamedTuple):
    """What a run reports of the text that its models write."""

    examples: list[dict[str, str]]
    """For a few prompts, the answer in the `data` and what each model wrote."""
    figures: Generation | None


def check_generation(
    models: Mapping[str, "PreTrainedModel"], source: SourceModel, placement: Managed, splits: Splits
) -> Writing:
    """Return examples of what the models write, and for a causal language model the figures.

    There are none unless the device holds each model, since every token would upload it again.
    """
    if not isinstance(source.task, CausalLM):
        return Writing(generations(models, source, placement, splits), None)
    tokenizer = source.processor
    exam = choose_exam(source.model, tokenizer, placement, splits)
    if not exam.prompts or not all(map(placement.holds, models.values())):
        return Writing([], None)
    figures, answers = judge_generation(models, tokenizer, source.task, placement, exam)

    # The data's own questions come first, and are the ones to show.
    candidates = sum(bool(prompt.answer) for prompt in exam.prompts) or len(exam.prompts)
    examples = []
    for index in strided(candidates, PROMPTS):
        prompt = exam.prompts[index]
        example = {"prompt": prompt.text}
        if prompt.answer:
            example["data"] = prompt.answer
        for name, written in answers.items():
            example[name] = written[index].text(tokenizer)
        examples.append(example)
    return Writing(examples, figures)


def choose_exam(
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    placement: Managed,
    splits: Splits,
) -> Exam:
    """Return as many held-out prompts as suit the device.

    On an accelerator, a chat model whose data has too few questions also gets made-up ones.
    """
    held_out = splits.whole_chats or splits.evaluation
    tokens = affordable_tokens(model, placement)
    if placement.device.type == "cpu":
        prompts = held_out_prompts(held_out, tokenizer, _PROMPTS_ON_CPU)
        are_questions = any(prompt.answer for prompt in prompts)
        if not are_questions:
            tokens = min(tokens, CONTINUATION_TOKENS)
        return Exam(prompts, tokens, are_questions)

    prompts = held_out_prompts(held_out, tokenizer, _PROMPTS_ON_ACCELERATOR)
    questions = [prompt for prompt in prompts if prompt.answer]
    if not (questions or tokenizer.chat_template):
        return Exam(prompts, tokens, are_questions=False)
    tokens *= _LENGTH_FACTOR
    if questions:
        usual = statistics.median(len(tokenizer.tokenize(each.answer)) for each in questions)
        tokens = max(tokens, min(2 * math.ceil(usual), _MOST_TOKENS))
    if tokenizer.chat_template:
        for text in islice(
            requests(tokenizer, _REQUESTS_SEED), _PROMPTS_ON_ACCELERATOR - len(questions)
        ):
            ids = tokenizer.encode(text, add_special_tokens=False)
            questions.append(Prompt({"input_ids": torch.tensor([ids])}, text))
    return Exam(questions, tokens, are_questions=True)


def judge_generation(
    models: Mapping[str, "PreTrainedModel"],
    tokenizer: "PreTrainedTokenizerBase",
    task: Task,
    placement: Managed,
    exam: Exam,
) -> Judgement:
    """Have each model answer greedily. One is named `quantized`, and its reference `float`."""
    quantized = models["quantized"]
    exam = exam._replace(tokens=min(exam.tokens, longest_sequence(quantized) // 2))
    answers = {name: _answers(model, tokenizer, placement, exam) for name, model in models.items()}
    figures = Generation(
        prompts=len(exam.prompts),
        are_questions=exam.are_questions,
        max_tokens=exam.tokens,
        models={name: _endings(written) for name, written in answers.items()},
        stops_less=False,
        kl=None,
        kl_error=None,
    )
    if "float" in models:
        batches = [_as_batch(answer) for answer in answers["quantized"]]
        metrics = Evaluator(models["float"], batches, task, placement).score(quantized)
        figures["kl"] = metrics.kl
        figures["kl_error"] = metrics.kl_error
        figures["stops_less"] = _stops_less(answers["quantized"], answers["float"])
    return Judgement(figures, answers)


def is_looping(tokens: Sequence[int]) -> bool:
    """Return whether the end of a text does little but repeat what came before."""
    seen = set()
    is_repeated = []
    for end in range(_NGRAM, len(tokens) + 1):
        ngram = tuple(tokens[end - _NGRAM : end])
        is_repeated.append(ngram in seen)
        seen.add(ngram)
    if not is_repeated:
        return False
    last_quarter = is_repeated[-math.ceil(len(is_repeated) / 4) :]
    return statistics.fmean(last_quarter) >= _REPEATED_SHARE


def _answers(
    model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase", placement: Managed, exam: Exam
) -> list[Answer]:
    longest = max(prompt.inputs["input_ids"].shape[1] for prompt in exam.prompts)
    memory = int(_MEMORY_SHARE * placement.layout.memory)
    rows = rows_at_once(model, torch.float32, longest + exam.tokens, memory, prefill=longest)
    ends = end_tokens(model, tokenizer)
    answers = []
    with placement.whole(model):
        for start in progress(range(0, len(exam.prompts), rows), "Checking generation"):
            answers += greedy_answers(model, exam.prompts[start : start + rows], exam.tokens, ends)
    return answers


def _endings(answers: Sequence[Answer]) -> Endings:
    unfinished = [answer for answer in answers if not answer.has_ended]
    looped = sum(is_looping(answer.tokens) for answer in unfinished)
    return Endings(
        ended=(len(answers) - len(unfinished)) / len(answers),
        looped=looped / len(answers),
        ran_long=(len(unfinished) - looped) / len(answers),
        mean_tokens=statistics.fmean(len(answer.tokens) for answer in answers),
    )


def _stops_less(answers: Sequence[Answer], expected: Sequence[Answer]) -> bool:
    """Return whether fewer answers end than expected, by two standard errors of a sign test."""
    pairs = zip(answers, expected, strict=True)
    changes = [answer.has_ended - other.has_ended for answer, other in pairs]
    changed = sum(map(abs, changes))
    return -sum(changes) > 2 * math.sqrt(changed)


def _as_batch(answer: Answer) -> Inputs:
    """Return a prompt and its answer as a batch in which only the answer counts."""
    ids = torch.tensor([answer.prompt + answer.tokens])
    labels = ids.clone()
    labels[:, : len(answer.prompt)] = IGNORED
    return {"input_ids": ids, "labels": labels}
