"""The text of a run: what trains, what calibrates, and what is held out."""

import inspect
import logging
import zlib
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qat.data.corpus import Corpus, Order, strided
from qat.data.samples import Interpreter
from qat.data.sampling import sampled_text
from qat.data.sources import Source
from qat.data.tokens import Piece, flagged, pieces_of
from qat.runs.settings import DataSettings
from qat.storage.pretrained import longest_sequence
from qat.utils.batches import call
from qat.utils.devices import device_of

logger = logging.getLogger(__name__)

Batches = list[dict[str, Tensor]]
_EVAL_LEN = 512
_FEW_TOKENS = 4096
_HUB_EVAL_ROWS = 4096


@dataclass(frozen=True)
class Text:
    corpus: Corpus
    order: Order
    calibration: Batches
    validation: Batches
    """Held out of the training data. Every choice is made on it, never on `evaluation`."""
    evaluation: Batches

    @property
    def few(self) -> Batches:
        """Enough of the calibration text for ranges, and for the energy of channels."""
        return self.calibration[: max(_FEW_TOKENS // self.corpus.length, 1)]

    @property
    def fingerprint(self) -> list[int]:
        """Tells whether a resumed run reads the same data."""
        sample = self.corpus.batch(strided(len(self.corpus), 256))["labels"]
        return [len(self.corpus), self.corpus.tokens, zlib.crc32(sample.numpy().tobytes())]


def check_sources(settings: DataSettings) -> None:
    """Fail on a missing file before a model is loaded."""
    for name in (settings.data, settings.eval_data):
        if name is not None:
            Source(name).files()


def read_text(
    settings: DataSettings,
    model: Any,
    tokenizer: Any,
    batch_size: int = 1,
    steps: int = 0,
    sampled: Tensor | None = None,
) -> Text:
    """`sampled` is the text that the model wrote for this run earlier."""
    length, windows = settings.seq_len, settings.eval_windows
    _check_length(length, model, "--seq-len")
    evaluation = read_evaluation(settings, model, tokenizer) if settings.eval_data else None
    wanted = -(-settings.calibration_tokens // length)
    if evaluation is not None:  # the held-out text then only has to judge the stages
        windows = min(windows, max(_FEW_TOKENS // length, 4))
    if settings.data is None:
        rows = max(settings.sample_tokens // length, batch_size) + windows
        if sampled is None:
            sampled = sampled_text(model, tokenizer, rows, length, settings.seed)
        corpus = Corpus((Piece(flagged(row)) for row in sampled.tolist()), length)
        held_out = windows
    else:
        source = Source(settings.data, settings.data_config, settings.data_split)
        needed = 2 * (batch_size * steps + wanted + windows)
        corpus = _read(source, settings, model, tokenizer, length, needed)
        held_out = min(windows, max(len(corpus) // 8, 1))
        if len(corpus) < batch_size + held_out:
            raise ValueError(
                f"{settings.data} gives {len(corpus)} sequences of up to {length} tokens, but one "
                f"batch and the held-out text need {batch_size + held_out}; add text, or lower "
                "--seq-len or --batch-size"
            )

    validation = len(corpus) - 1 - strided(len(corpus), held_out)
    order = Order(np.delete(np.arange(len(corpus)), validation), settings.seed)
    count = min(wanted, order.size)
    if count < wanted or held_out < windows:
        message = "The data is small: calibrating on %d sequences, and holding out %d."
        logger.warning(message, count, held_out)
    # From the end of the first epoch, so that a short training run meets other text.
    calibration = corpus.unpadded(order.take(order.size - count, count))
    held = corpus.unpadded(validation)
    return Text(corpus, order, calibration, held, evaluation or held)


def read_evaluation(settings: DataSettings, model: Any, tokenizer: Any) -> Batches:
    """Evenly spread windows of `eval_data`."""
    assert settings.eval_data is not None
    length = settings.eval_len or min(_EVAL_LEN, longest_sequence(model))
    _check_length(length, model, "--eval-len")
    source = Source(settings.eval_data, settings.eval_config, settings.eval_split)
    most = max(_HUB_EVAL_ROWS, settings.eval_windows)
    corpus = _read(source, settings, model, tokenizer, length, most)
    if not len(corpus):
        raise ValueError(f"{settings.eval_data} holds no text to evaluate on")
    if len(corpus) < settings.eval_windows:
        logger.warning("%s is small: evaluating on %d sequences.", source.name, len(corpus))
    return corpus.unpadded(strided(len(corpus), settings.eval_windows))


def _read(
    source: Source, settings: DataSettings, model: Any, tokenizer: Any, length: int, needed: int
) -> Corpus:
    if max(tokenizer.get_vocab().values()) >= len(model.get_input_embeddings().weight):
        raise ValueError("the tokenizer has more tokens than the model's embedding has rows")
    counts: Counter[str] = Counter()
    columns = settings.text_column, settings.prompt_column, settings.learn_prompts
    pieces = pieces_of(source, Interpreter(tokenizer, *columns), counts)
    limit = None if source.files() else needed  # a hub data set is streamed
    corpus = Corpus(pieces, length, counts, keeps_documents_apart(model), limit)
    notes = [f"{name}: {count:,}" for name, count in counts.items() if count]
    notes += [] if corpus.complete else ["the rest is not needed, and was not read"]
    logger.info("Read %s: %s tokens (%s).", source.name, f"{corpus.tokens:,}", "; ".join(notes))
    return corpus


@torch.no_grad()
def keeps_documents_apart(model: Any) -> bool:
    """Whether restarting `position_ids` stop attention. If not, each document gets its own row."""
    if "position_ids" not in inspect.signature(model.forward).parameters:
        return False
    device, positions = device_of(model), [[0, 1, 0, 1]]
    rows = ([[1, 2, 3, 4]], [[5, 6, 3, 4]])
    batches = ({"input_ids": ids, "position_ids": positions} for ids in rows)
    tensors = ({k: torch.tensor(v, device=device) for k, v in batch.items()} for batch in batches)
    first, second = (call(model, batch).logits[0, 2:] for batch in tensors)
    return torch.allclose(first, second, rtol=1e-4, atol=1e-5)


def _check_length(length: int, model: Any, flag: str) -> None:
    if length > longest_sequence(model):
        raise ValueError(f"{flag} is {length}, but this model allows {longest_sequence(model)}")
