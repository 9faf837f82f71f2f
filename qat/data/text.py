"""Reading or sampling text, and splitting it."""

import inspect
import logging
import zlib
from collections import Counter
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from qat.data.corpus import Corpus
from qat.data.options import FEW_TOKENS, DataOptions
from qat.data.samples import Interpreter
from qat.data.sampling import sampled_text
from qat.data.sources import Source
from qat.data.splits import Order, Splits, digest_of, strided
from qat.data.tokens import Piece, flagged, pieces_of
from qat.utils.batches import Inputs, call, longest_sequence
from qat.utils.devices import device_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase


logger = logging.getLogger(__name__)

_EVAL_LEN = 512
_HUB_EVAL_ROWS = 4096


def sample_text(
    options: DataOptions,
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    batch_size: int = 1,
) -> Tensor:
    """What the model writes for a run that has no data."""
    _check_length(options.seq_len, model, "--seq-len")
    rows = max(options.sample_tokens // options.seq_len, batch_size) + _held_out_rows(options)
    return sampled_text(model, tokenizer, rows, options.seq_len, options.seed)


def read_text(
    options: DataOptions,
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    batch_size: int = 1,
    steps: int = 0,
    sampled: Tensor | None = None,
) -> Splits:
    """`sampled` is what `sample_text` gave, if there is no data."""
    length, windows = options.seq_len, _held_out_rows(options)
    _check_length(length, model, "--seq-len")
    evaluation = read_evaluation(options, model, tokenizer) if options.eval_data else None
    wanted = -(-options.calibration_tokens // length)
    if options.data is None:
        assert sampled is not None
        corpus = Corpus((Piece(flagged(row)) for row in sampled.tolist()), length)
        held_out = windows
    else:
        source = options.source()
        needed = 2 * (batch_size * steps + wanted + windows)
        corpus = _read(source, options, model, tokenizer, length, needed)
        held_out = min(windows, max(len(corpus) // 8, 1))
        if len(corpus) < batch_size + held_out:
            raise ValueError(
                f"{options.data} gives {len(corpus)} sequences of up to {length} tokens, but one "
                f"batch and the held-out text need {batch_size + held_out}; add text, or lower "
                "--seq-len or --batch-size"
            )

    validation = len(corpus) - 1 - strided(len(corpus), held_out)
    order = Order(np.delete(np.arange(len(corpus)), validation), options.seed)
    count = min(wanted, order.size)
    if count < wanted or held_out < windows:
        message = "The data is small: calibrating on %d sequences, and holding out %d."
        logger.warning(message, count, held_out)
    # From the end of the first epoch, so that a short training run meets other text.
    calibration = corpus.unpadded(order.take(order.size - count, count))
    held = corpus.unpadded(validation)
    labels = corpus.batch(strided(len(corpus), 256))["labels"]
    fingerprint = [len(corpus), corpus.tokens, zlib.crc32(labels.numpy().tobytes())]
    few = calibration[: max(FEW_TOKENS // length, 1)]
    return Splits(
        corpus,
        order,
        calibration,
        few,
        held,
        evaluation or held,
        fingerprint,
        digest=digest_of(evaluation or held, corpus.hash.hexdigest()),
        stop_tokens=tuple(sorted(corpus.stop_tokens & set(tokenizer.get_added_vocab().values()))),
        learned_tokens=tuple(sorted(corpus.ids)),
    )


def fitting_length(
    options: DataOptions, config: "PreTrainedConfig", tokenizer: "PreTrainedTokenizerBase"
) -> int:
    """The sequence length that keeps every chat and pair whole, within the model's context."""
    context = getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31
    longest = 256
    if options.data is not None:
        columns = options.text_column, options.prompt_column, options.learn_prompts
        source = options.source()
        pieces = pieces_of(source, Interpreter(tokenizer, *columns), Counter())
        for piece in islice(pieces, None if source.files() else _HUB_EVAL_ROWS):
            if piece.keep_whole:
                longest = max(longest, len(piece.tokens))
    return min(-(-longest // 64) * 64, context)


def read_evaluation(
    options: DataOptions, model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase"
) -> list[Inputs]:
    """Evenly spread windows of `eval_data`."""
    length = options.eval_len or min(_EVAL_LEN, longest_sequence(model))
    _check_length(length, model, "--eval-len")
    source = options.eval_source()
    most = max(_HUB_EVAL_ROWS, options.eval_windows)
    corpus = _read(source, options, model, tokenizer, length, most)
    if not len(corpus):
        raise ValueError(f"{options.eval_data} holds no text to evaluate on")
    if len(corpus) < options.eval_windows:
        logger.warning("%s is small: evaluating on %d sequences.", source.name, len(corpus))
    return corpus.unpadded(strided(len(corpus), options.eval_windows))


def _read(
    source: Source,
    options: DataOptions,
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    length: int,
    needed: int,
) -> Corpus:
    if max(tokenizer.get_vocab().values()) >= len(model.get_input_embeddings().weight):
        raise ValueError("the tokenizer has more tokens than the model's embedding has rows")
    counts: Counter[str] = Counter()
    columns = options.text_column, options.prompt_column, options.learn_prompts
    pieces = pieces_of(source, Interpreter(tokenizer, *columns), counts)
    limit = None if source.files() else needed  # a hub data set is streamed
    corpus = Corpus(pieces, length, counts, keeps_documents_apart(model), limit)
    notes = [f"{name}: {count:,}" for name, count in counts.items() if count]
    notes += [] if corpus.complete else ["the rest is not needed, and was not read"]
    logger.info("Read %s: %s tokens (%s).", source.name, f"{corpus.tokens:,}", "; ".join(notes))
    return corpus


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


def _held_out_rows(options: DataOptions) -> int:
    """Beside `eval_data`, the held-out text only has to judge the stages."""
    few = max(FEW_TOKENS // options.seq_len, 4)
    return min(options.eval_windows, few) if options.eval_data else options.eval_windows


def _check_length(length: int, model: "PreTrainedModel", flag: str) -> None:
    if length > longest_sequence(model):
        raise ValueError(f"{flag} is {length}, but this model allows {longest_sequence(model)}")
