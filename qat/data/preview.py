"""A preview shows what a language model will learn from some data, without loading the model."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qat.data.corpus import DOCUMENTS, Corpus, count_labels
from qat.data.lengths import check_length, truncated
from qat.data.options import DataOptions
from qat.data.text import checked_pieces
from qat.data.tokens import ID, LEARNED, FirstPart, Piece

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

_HUB_ROWS = 2048
_DECODING_CONTEXT = 8  # tokens


class Stretch(NamedTuple):
    """A stretch is the text of consecutive tokens that are all learned, or all not."""

    text: str
    learned: bool


class Shown(NamedTuple):
    """This is a sample as a preview shows it."""

    sequences: list[list[Stretch]]
    """These are the first few sequences that the sample is cut into."""
    tokens: int


@dataclass
class Preview:
    """A preview holds the first samples, and counts for the data that was read."""

    samples: list[Shown] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    longest_whole: int = 0
    """The longest chat or pair has this many tokens before it is cut."""
    complete: bool = True
    """This is false if only a part of the data was read."""


@dataclass
class _Head:
    """A head holds the first tokens of a sample, and the length of all of it."""

    tokens: NDArray[np.int32]
    full_length: int = 0


def preview(
    options: DataOptions,
    config: "PreTrainedConfig",
    tokenizer: "PreTrainedTokenizerBase",
    count: int,
    sequences: int = 4,
) -> Preview:
    """Read the data as a run that learns it does.

    The result shows `count` samples, and of each up to `sequences`.
    """
    length = options.seq_len
    source = options.source()
    check_length(length, config, "--seq-len")
    # The counts are printed in their order, so the totals go first.
    counts = Counter({DOCUMENTS: 0, "tokens": 0, "learned tokens": 0})
    result = Preview(counts=counts)
    heads: list[_Head] = []

    embedding_rows = config.get_text_config().vocab_size
    pieces = checked_pieces(source, options, tokenizer, embedding_rows, counts)
    first_part = FirstPart(pieces)
    if options.first_part_only:
        pieces = iter(first_part)
    pieces = _recording_longest(pieces, result)
    pieces = truncated(pieces, length, counts)
    pieces = _recording_heads(pieces, heads, count, head_length=sequences * length)
    max_rows = None
    if source.is_on_hub():
        max_rows = _HUB_ROWS
    corpus = Corpus(pieces, length, counts, max_rows=max_rows)

    result.complete = corpus.complete and first_part.is_all
    counts["tokens"] = corpus.tokens
    counts["learned tokens"] = sum(count_labels(corpus.stored(row)) for row in range(len(corpus)))
    for head in heads:
        starts = range(0, len(head.tokens), length)
        shown = [_stretches(head.tokens[start : start + length], tokenizer) for start in starts]
        result.samples.append(Shown(shown, head.full_length))
    return result


def _recording_longest(pieces: Iterable[Piece], result: Preview) -> Iterator[Piece]:
    """Pass the pieces on, and keep the length of the longest chat or pair in `result`."""
    for piece in pieces:
        if piece.keep_whole:
            result.longest_whole = max(result.longest_whole, len(piece.tokens))
        yield piece


def _recording_heads(
    pieces: Iterable[Piece], heads: list[_Head], count: int, head_length: int
) -> Iterator[Piece]:
    """Pass the pieces on, and append the first `count` samples to `heads`."""
    samples_begun = 0
    for piece in pieces:
        if piece.starts_document:
            samples_begun += 1
            if samples_begun <= count:
                heads.append(_Head(piece.tokens[:head_length]))
        if 0 < samples_begun <= count:
            heads[-1].full_length += len(piece.tokens)
        yield piece


def _stretches(tokens: NDArray[np.int32], tokenizer: "PreTrainedTokenizerBase") -> list[Stretch]:
    """Decode a sequence in stretches."""
    ids = (tokens & ID).tolist()
    learned = (tokens & LEARNED != 0).tolist()
    learned[0] = False  # nothing predicts the first token of a sequence

    def decode(start: int, end: int) -> str:
        text: str = tokenizer.decode(ids[start:end], clean_up_tokenization_spaces=False)
        return text

    stretches = []
    start = 0
    for is_learned, flags in groupby(learned):
        end = start + len(list(flags))
        # Decoded alone, a token may lose its space or be half a character.
        context_start = max(start - _DECODING_CONTEXT, 0)
        context = decode(context_start, start).rstrip("\ufffd")
        text = decode(context_start, end)
        if end < len(ids):
            text = text.rstrip("\ufffd")
        stretches.append(Stretch(text[len(context) :], is_learned))
        start = end
    return stretches
