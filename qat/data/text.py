"""Reading or sampling text, and splitting it."""

import inspect
import logging
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from qat.data.corpus import CUT_IN_PARTS, DOCUMENTS, Corpus
from qat.data.lengths import context_of, fitting_length, packed_to_suit, within
from qat.data.options import SMALL_CALIBRATION_TOKENS, DataOptions
from qat.data.samples import FURTHER_SAMPLES
from qat.data.sampling import sampled_text
from qat.data.sources import Source
from qat.data.splits import Order, Splits, digest_of, in_evaluation, strided
from qat.data.templates import JOINED_SYSTEM
from qat.data.tokens import ID, Piece, flagged, pieces_of
from qat.utils.batches import Inputs, call
from qat.utils.devices import device_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase


__all__ = ["fitting_length", "read_evaluation", "read_text", "sample_text"]

logger = logging.getLogger(__name__)

_EVAL_LEN = 512
_HUB_EVAL_ROWS = 4096
_LONGEST_SAMPLED = 512  # tokens of a model's own text, beside data whose chats set the length
_NOT_LEFT_OUT = (DOCUMENTS, CUT_IN_PARTS, FURTHER_SAMPLES, JOINED_SYSTEM)


def sample_text(
    options: DataOptions,
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    batch_size: int = 1,
) -> Tensor:
    """What the model writes for a run that has no data."""
    check_length(options.seq_len, model.config, "--seq-len")
    length = options.seq_len
    if options.learns:
        length = min(length, _LONGEST_SAMPLED)
    rows = max(options.sample_tokens // length, batch_size) + _held_out_rows(options, length)
    return sampled_text(model, tokenizer, rows, length, options.seed, options.sampling_memory)


def sampled_corpus(sampled: Tensor, options: DataOptions) -> Corpus:
    """A row for each text that `sample_text` gave."""
    pieces = (Piece(flagged(row)) for row in sampled.tolist())
    return Corpus(pieces, sampled.shape[1], width=options.seq_len)


def read_text(
    options: DataOptions,
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    batch_size: int = 1,
    steps: int = 0,
    sampled: Tensor | None = None,
) -> Splits:
    """`sampled` is what `sample_text` gave, if there is no data."""
    check_length(options.seq_len, model.config, "--seq-len")
    evaluation, left_out = None, {}
    if options.eval_data:
        evaluation, left_out = read_evaluation(options, model, tokenizer)
    if options.data is None:
        assert sampled is not None
        corpus = sampled_corpus(sampled, options)
        held_out = _held_out_rows(options, corpus.length)
    else:
        corpus = _read_training(options, model, tokenizer, batch_size, steps)
        held_out = min(_held_out_rows(options, corpus.length), max(len(corpus) // 8, 1))
        if len(corpus) < batch_size + held_out:
            dropped = _described(left_out_of(corpus.counts))
            advice = "add text, or lower --seq-len or --batch-size"
            if options.learns and any(
                name.startswith("answers that begin") for name in +corpus.counts
            ):
                advice = "add text, raise --seq-len if the model allows, or lower --batch-size"
            raise ValueError(
                f"{options.data} gives {len(corpus)} sequences of up to {options.seq_len} tokens"
                f"{dropped}, but one batch and the held-out text need {batch_size + held_out}; "
                f"{advice}"
            )

    validation = len(corpus) - 1 - strided(len(corpus), held_out)
    order = Order(np.delete(np.arange(len(corpus)), validation), options.seed)
    wanted = -(-options.calibration_tokens // corpus.length)
    count = min(wanted, order.size)
    if count < wanted or held_out < _held_out_rows(options, corpus.length):
        message = "The data is small: calibrating on %d sequences, and holding out %d."
        logger.warning(message, count, held_out)
    # From the end of the first epoch, so that a short training run meets other text.
    calibration = corpus.unpadded(order.take(order.size - count, count))
    held = corpus.unpadded(validation)
    checksum = 0
    for row in strided(len(corpus), 256):
        checksum = zlib.crc32(corpus.batch([row])["labels"].numpy().tobytes(), checksum)
    splits = Splits(
        examples=corpus,
        order=order,
        calibration=calibration,
        small_calibration=calibration[: max(SMALL_CALIBRATION_TOKENS // corpus.length, 1)],
        validation=held,
        evaluation=evaluation or held,
        fingerprint=[len(corpus), corpus.tokens, checksum],
        digest=digest_of(evaluation or held, corpus.hash.hexdigest()),
        left_out=left_out_of(corpus.counts) | in_evaluation(left_out),
    )
    if options.data is None:
        return splits
    added = {number for text, number in tokenizer.get_added_vocab().items() if text.strip()}
    stop_tokens = corpus.last_tokens & {*added, tokenizer.eos_token_id}
    return replace(
        splits, stop_tokens=tuple(sorted(stop_tokens)), learned_tokens=tuple(sorted(corpus.ids))
    )


def read_evaluation(
    options: DataOptions, model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase"
) -> tuple[list[Inputs], dict[str, int]]:
    """Evenly spread windows of `eval_data`, and what is left out of it."""
    context = context_of(model.config)
    length = options.eval_len or min(_EVAL_LEN, context)
    check_length(length, model.config, "--eval-len")
    source = options.eval_source()
    longest = (options.eval_len or context) if options.learns else None
    most = max(_HUB_EVAL_ROWS, options.eval_windows)
    corpus = _read(source, options, model, tokenizer, length, longest, most)
    left_out = left_out_of(corpus.counts)
    if not len(corpus):
        raise ValueError(f"{options.eval_data} holds no text to evaluate on{_described(left_out)}")
    if len(corpus) < options.eval_windows:
        logger.warning("%s is small: evaluating on %d sequences.", source.name, len(corpus))
    return corpus.unpadded(strided(len(corpus), options.eval_windows)), left_out


def left_out_of(counts: Counter[str]) -> dict[str, int]:
    """Those counts of a reading that stand for something dropped from the data."""
    return {name: int(n) for name, n in counts.items() if n and name not in _NOT_LEFT_OUT}


def checked_pieces(
    source: Source,
    options: DataOptions,
    tokenizer: "PreTrainedTokenizerBase",
    vocabulary: int,
    counts: Counter[str],
) -> Iterator[Piece]:
    """The tokens of a source, each of which must have one of the embedding's `vocabulary` rows."""
    for piece in pieces_of(source, options.interpreter(tokenizer), counts):
        highest = int((piece.tokens & ID).max(initial=0))
        if highest >= vocabulary:
            name = tokenizer.convert_ids_to_tokens(highest) or "unknown to the tokenizer"
            raise ValueError(
                f"{source.name} uses the token {highest} ({name}), but the model's embedding has "
                f"only {vocabulary} rows; remove it from the data, or resize the embedding"
            )
        yield piece


def check_length(length: int, config: "PreTrainedConfig", flag: str) -> None:
    if length > context_of(config):
        raise ValueError(f"{flag} is {length}, but this model allows {context_of(config)}")


def _read_training(
    options: DataOptions,
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    batch_size: int,
    steps: int,
) -> Corpus:
    length = options.seq_len
    others = -(-options.calibration_tokens // length) + _held_out_rows(options, length)
    needed = 2 * (batch_size * steps + others)
    longest = length if options.learns else None
    corpus = _read(options.source(), options, model, tokenizer, length, longest, needed)
    if not options.learns:
        return corpus
    return packed_to_suit(corpus, least_rows=batch_size + max(len(corpus) // 8, 1))


def _read(
    source: Source,
    options: DataOptions,
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    length: int,
    longest: int | None,
    needed: int,
) -> Corpus:
    """Rows of `length` tokens. Given `longest`, a chat ends there, and is never cut in parts."""
    counts: Counter[str] = Counter()
    vocabulary = len(model.get_input_embeddings().weight)
    pieces = checked_pieces(source, options, tokenizer, vocabulary, counts)
    if longest is not None:
        pieces = within(pieces, longest, counts)
    limit = None if source.files() else needed  # a hub data set is streamed
    corpus = Corpus(pieces, length, counts, keeps_documents_apart(model), limit, width=longest)
    notes = [f"{name}: {count:,}" for name, count in counts.items() if count]
    if not corpus.complete:
        notes.append("the rest is not needed, and was not read")
    logger.info("Read %s: %s tokens (%s).", source.name, f"{corpus.tokens:,}", "; ".join(notes))
    return corpus


def _described(left_out: dict[str, int]) -> str:
    if not left_out:
        return ""
    return f" (left out: {'; '.join(f'{name}: {count:,}' for name, count in left_out.items())})"


@torch.no_grad()
def keeps_documents_apart(model: "PreTrainedModel") -> bool:
    """Whether restarting `position_ids` stop attention. If not, each document gets its own row."""
    if "position_ids" not in inspect.signature(model.forward).parameters:
        return False
    device, positions = device_of(model), [[0, 1, 0, 1]]
    rows = ([[1, 2, 3, 4]], [[5, 6, 3, 4]])
    batches = ({"input_ids": ids, "position_ids": positions} for ids in rows)
    tensors = ({k: torch.tensor(v, device=device) for k, v in batch.items()} for batch in batches)
    first, second = (call(model, batch).logits[0, 2:] for batch in tensors)
    return torch.allclose(first, second, rtol=1e-4, atol=1e-5)


def _held_out_rows(options: DataOptions, length: int) -> int:
    """Beside `eval_data`, the held-out text only has to judge the stages."""
    few = max(SMALL_CALIBRATION_TOKENS // length, 4)
    return min(options.eval_windows, few) if options.eval_data else options.eval_windows
