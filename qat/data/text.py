"""This module reads or samples a language model's text, and divides it into splits."""

import inspect
import logging
import math
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qat.data.corpus import CUT_IN_PARTS, DOCUMENTS, Corpus
from qat.data.lengths import (
    check_length,
    context_of,
    truncated,
    with_shorter_rows,
)
from qat.data.options import SMALL_CALIBRATION_TOKENS, DataOptions
from qat.data.samples import FURTHER_SAMPLES
from qat.data.sampling import Engine, PlainEngine, text_from_openings
from qat.data.sources import Source
from qat.data.splits import Order, Splits, digest_of, in_evaluation, strided
from qat.data.templates import JOINED_SYSTEM
from qat.data.tokens import ID, Piece, flagged, pieces_of
from qat.utils.batches import Inputs, call
from qat.utils.devices import device_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


logger = logging.getLogger(__name__)

_EVAL_LEN = 512
_HUB_EVAL_ROWS = 4096
_LONGEST_SAMPLED = 512  # tokens of a model's own text, beside data whose chats set the length
_FINGERPRINT_ROWS = 256
# Of the text that a model writes, one row is held out for so many that the run trains on. Every
# stage is scored on all of them, so there is a limit.
_ROWS_FOR_ONE_HELD_OUT = 16
_MOST_HELD_OUT_ROWS = 256
_MOST_HELD_OUT_TOKENS = 2**17
LEAST_HELD_OUT_ROWS = 8
_NOT_LEFT_OUT = (DOCUMENTS, CUT_IN_PARTS, FURTHER_SAMPLES, JOINED_SYSTEM)


class Evaluation(NamedTuple):
    """These are the windows of `--eval-data`, and the counts of what is left out of it."""

    batches: list[Inputs]
    left_out: dict[str, int]


def read_text(
    options: DataOptions,
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    batch_size: int = 1,
    steps: int = 0,
    sampled: Tensor | None = None,
) -> Splits:
    """Return the splits of a run that trains for `steps` batches.

    A run without data passes what `sample_text` gave as `sampled`.
    """
    check_length(options.seq_len, model.config, "--seq-len")
    given = read_given_evaluation(options, model, tokenizer)
    if options.data is None:
        assert sampled is not None
        held_out = len(sampled) - usable_samples(options, sampled.shape[1], batch_size)
        return _split(sampled_corpus(sampled, options), held_out, options, given)

    corpus = _read_training(options, model, tokenizer, batch_size, steps)
    held_out = min(_held_out_rows(options, corpus.length), _most_held_out(corpus))
    _check_enough_rows(corpus, batch_size + held_out, options)
    return replace(
        _split(corpus, held_out, options, given),
        stop_tokens=_stop_tokens(corpus, tokenizer),
        learned_tokens=tuple(sorted(corpus.token_ids)),
    )


def read_given_evaluation(
    options: DataOptions, model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase"
) -> Evaluation:
    """Return the windows of `eval_data`, which are none if the run has no such data."""
    if not options.eval_data:
        return Evaluation([], {})
    return read_evaluation(options, model, tokenizer)


def read_evaluation(
    options: DataOptions, model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase"
) -> Evaluation:
    """Return evenly spread windows of `eval_data`, and what is left out of it."""
    context = context_of(model.config)
    length = options.eval_len or min(_EVAL_LEN, context)
    check_length(length, model.config, "--eval-len")
    source = options.eval_source()
    corpus = _read_corpus(
        source,
        options,
        model,
        tokenizer,
        length=length,
        chat_limit=options.eval_len or context,
        hub_rows=max(_HUB_EVAL_ROWS, options.eval_windows),
    )
    left_out = _left_out_of(corpus)
    if not len(corpus):
        raise ValueError(
            f"{options.eval_data} holds no text to evaluate on{_left_out_remark(left_out)}"
        )
    if len(corpus) < options.eval_windows:
        logger.warning("%s is small: evaluating on %d sequences.", source.name, len(corpus))
    return Evaluation(corpus.unpadded(strided(len(corpus), options.eval_windows)), left_out)


def sample_text(
    options: DataOptions,
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    batch_size: int = 1,
    engine: Engine | None = None,
) -> Tensor:
    """Return the rows of token ids that the model writes for a run without data."""
    check_length(options.seq_len, model.config, "--seq-len")
    length = options.seq_len
    if options.learns:
        length = min(length, _LONGEST_SAMPLED)
    rows = usable_samples(options, length, batch_size)
    rows += held_out_samples(options, length, options.sample_tokens)
    engine = engine or PlainEngine()
    return text_from_openings(model, tokenizer, rows, length, options.seed, engine)


def usable_samples(options: DataOptions, length: int, batch_size: int) -> int:
    """Return how many of the rows that `sample_text` gives are not held out."""
    return max(options.sample_tokens // length, batch_size)


def held_out_samples(options: DataOptions, length: int, tokens: int) -> int:
    """Return how many rows the model writes to hold out, beside `tokens` to train on."""
    least = max(_held_out_rows(options, length), min(options.eval_windows, LEAST_HELD_OUT_ROWS))
    most = min(_MOST_HELD_OUT_ROWS, _MOST_HELD_OUT_TOKENS // length)
    return max(min(tokens // length // _ROWS_FOR_ONE_HELD_OUT, most), least)


def sampled_corpus(sampled: Tensor, options: DataOptions) -> Corpus:
    """Return a corpus with a row for each text that `sample_text` gave."""
    pieces = (Piece(flagged(row.tolist())) for row in sampled)
    return Corpus(pieces, length=sampled.shape[1], width=options.seq_len)


def checked_pieces(
    source: Source,
    options: DataOptions,
    tokenizer: "PreTrainedTokenizerBase",
    embedding_rows: int,
    counts: Counter[str],
) -> Iterator[Piece]:
    """Yield the pieces of a source, and refuse a token that has no row in the embedding."""
    for piece in pieces_of(source, options.interpreter(tokenizer), counts):
        check_ids(int((piece.tokens & ID).max(initial=0)), embedding_rows, tokenizer, source.name)
        yield piece


def check_ids(
    highest_id: int, embedding_rows: int, tokenizer: "PreTrainedTokenizerBase", data: str
) -> None:
    """Refuse data whose highest token has no row in the model's embedding."""
    if highest_id >= embedding_rows:
        token = tokenizer.convert_ids_to_tokens(highest_id) or "unknown to the tokenizer"
        raise ValueError(
            f"{data} uses the token {highest_id} ({token}), but the model's embedding "
            f"has only {embedding_rows} rows; remove it from the data, or resize the embedding"
        )


@torch.no_grad()
def keeps_documents_apart(model: "PreTrainedModel") -> bool:
    """Return whether restarting `position_ids` stop attention, so that documents can be packed."""
    if "position_ids" not in inspect.signature(model.forward).parameters:
        return False
    device = device_of(model)

    def second_document_logits(first_document: list[int]) -> Tensor:
        batch = {
            "input_ids": torch.tensor([[*first_document, 3, 4]], device=device),
            "position_ids": torch.tensor([[0, 1, 0, 1]], device=device),
        }
        logits: Tensor = call(model, batch).logits
        return logits[0, 2:]

    after_one = second_document_logits([1, 2])
    after_another = second_document_logits([5, 6])
    return torch.allclose(after_one, after_another, rtol=1e-4, atol=1e-5)


def _read_training(
    options: DataOptions,
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    batch_size: int,
    steps: int,
) -> Corpus:
    length = options.seq_len
    calibration_rows = math.ceil(options.calibration_tokens / length)
    needed_rows = batch_size * steps + calibration_rows + _held_out_rows(options, length)
    corpus = _read_corpus(
        options.source(),
        options,
        model,
        tokenizer,
        length=length,
        chat_limit=length,
        hub_rows=2 * needed_rows,
    )
    if options.learns:
        return with_shorter_rows(corpus, least_rows=batch_size + _most_held_out(corpus))
    return corpus


def _read_corpus(
    source: Source,
    options: DataOptions,
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    *,
    length: int,
    chat_limit: int,
    hub_rows: int,
) -> Corpus:
    """Pack a source into rows of `length` tokens.

    In a run that learns labels, a chat ends after `chat_limit` tokens, and is never cut in parts.
    A hub data set is streamed only until there are `hub_rows` rows.
    """
    counts: Counter[str] = Counter()
    embedding_rows = len(model.get_input_embeddings().weight)
    pieces = checked_pieces(source, options, tokenizer, embedding_rows, counts)
    width = length
    if options.learns:
        pieces = truncated(pieces, chat_limit, counts)
        width = chat_limit
    max_rows = None
    if source.is_on_hub():
        max_rows = hub_rows
    pack = keeps_documents_apart(model)
    corpus = Corpus(pieces, length, counts, pack=pack, max_rows=max_rows, width=width)

    notes = _described(counts)
    if not corpus.complete:
        notes.append("the rest is not needed, and was not read")
    logger.info("Read %s: %s tokens (%s).", source.name, f"{corpus.tokens:,}", "; ".join(notes))
    return corpus


def _check_enough_rows(corpus: Corpus, needed_rows: int, options: DataOptions) -> None:
    if len(corpus) >= needed_rows:
        return
    left_out = _left_out_of(corpus)
    advice = "add text, or lower --seq-len or --batch-size"
    if any(name.startswith("answers that begin") for name in left_out):
        advice = "add text, raise --seq-len if the model allows, or lower --batch-size"
    raise ValueError(
        f"{options.data} gives {len(corpus)} sequences of up to {options.seq_len} tokens"
        f"{_left_out_remark(left_out)}, but one batch and the held-out text need {needed_rows}; "
        f"{advice}"
    )


def _split(corpus: Corpus, held_out: int, options: DataOptions, given: Evaluation) -> Splits:
    """Hold out `held_out` evenly spread rows."""
    if held_out < _held_out_rows(options, corpus.length):
        logger.warning("The data is small: holding out %d sequences.", held_out)
    validation_rows = len(corpus) - 1 - strided(len(corpus), held_out)
    training_rows = np.delete(np.arange(len(corpus)), validation_rows)
    validation = corpus.unpadded(validation_rows)
    return assembled_splits(corpus, training_rows, validation, options, given)


def assembled_splits(
    corpus: Corpus,
    training_rows: NDArray[np.int64],
    validation: list[Inputs],
    options: DataOptions,
    given: Evaluation,
) -> Splits:
    """Return the splits of these rows. `validation` also serves where no evaluation is given."""
    evaluation = given.batches or validation
    order = Order(training_rows, options.seed)
    wanted_rows = math.ceil(options.calibration_tokens / corpus.length)
    calibration_rows = min(wanted_rows, order.size)
    if calibration_rows < wanted_rows:
        logger.warning("The data is small: calibrating on %d sequences.", calibration_rows)
    # These rows end the first epoch, so that a short training run meets other text.
    calibration = corpus.unpadded(order.take(order.size - calibration_rows, calibration_rows))

    return Splits(
        examples=corpus,
        order=order,
        calibration=calibration,
        small_calibration=calibration[: max(SMALL_CALIBRATION_TOKENS // corpus.length, 1)],
        validation=validation,
        evaluation=evaluation,
        fingerprint=_fingerprint(corpus),
        digest=digest_of(evaluation, corpus.hash.hexdigest()),
        left_out=_left_out_of(corpus) | in_evaluation(given.left_out),
    )


def _fingerprint(corpus: Corpus) -> list[int]:
    """Return the corpus's sizes and a checksum. Stopped runs store these, so they cannot change."""
    checksum = 0
    for row in strided(len(corpus), _FINGERPRINT_ROWS):
        labels = corpus.batch([row])["labels"]
        checksum = zlib.crc32(labels.numpy().tobytes(), checksum)
    return [len(corpus), corpus.tokens, checksum]


def _stop_tokens(corpus: Corpus, tokenizer: "PreTrainedTokenizerBase") -> tuple[int, ...]:
    """Return the ids that end answers, of those that are EOS or added tokens."""
    added_vocabulary = tokenizer.get_added_vocab()
    candidates = {token_id for token, token_id in added_vocabulary.items() if token.strip()}
    candidates.add(tokenizer.eos_token_id)
    return tuple(sorted(corpus.answer_end_ids & candidates))


def _held_out_rows(options: DataOptions, length: int) -> int:
    """Return how many rows to hold out. Beside `eval_data`, they only validate the stages."""
    if not options.eval_data:
        return options.eval_windows
    return min(options.eval_windows, max(SMALL_CALIBRATION_TOKENS // length, 4))


def _most_held_out(corpus: Corpus) -> int:
    """Return the most rows that may be held out of a user's data."""
    return max(len(corpus) // 8, 1)


def _left_out_of(corpus: Corpus) -> dict[str, int]:
    """Return those counts of a corpus that stand for something dropped from the data."""
    return {
        name: int(count)
        for name, count in corpus.counts.items()
        if count and name not in _NOT_LEFT_OUT
    }


def _described(counts: Mapping[str, int]) -> list[str]:
    return [f"{name}: {count:,}" for name, count in counts.items() if count]


def _left_out_remark(left_out: dict[str, int]) -> str:
    if not left_out:
        return ""
    return f" (left out: {'; '.join(_described(left_out))})"
