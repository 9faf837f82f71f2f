"""What a language model will get from some data, without the model."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qat.data.corpus import DOCUMENTS, Corpus
from qat.data.lengths import within
from qat.data.options import DataOptions
from qat.data.text import check_length, checked_pieces
from qat.data.tokens import FIRST, ID, LEARNED, Piece

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

_HUB_ROWS = 2048  # sequences


class Stretch(NamedTuple):
    text: str
    learned: bool


class Shown(NamedTuple):
    sequences: list[list[Stretch]]
    """The first few that the sample is cut into."""
    tokens: int


@dataclass
class Preview:
    samples: list[Shown] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    longest_whole: int = 0
    """The tokens of the longest chat or pair, before it is cut."""
    complete: bool = True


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
    result, length, source = Preview(), options.seq_len, options.source()
    check_length(length, config, "--seq-len")
    counts = result.counts
    counts.update(dict.fromkeys((DOCUMENTS, "tokens", "learned tokens"), 0))
    sizes, starts = list[int](), list[NDArray[np.int32]]()

    def measured(pieces: Iterator[Piece]) -> Iterator[Piece]:
        for piece in pieces:
            if piece.keep_whole:
                result.longest_whole = max(result.longest_whole, len(piece.tokens))
            yield piece

    def watched(pieces: Iterator[Piece]) -> Iterator[Piece]:
        for piece in pieces:
            tokens = piece.tokens
            is_first = bool((tokens[:1] & FIRST).any())
            if is_first and len(starts) < count:
                starts.append(tokens[: sequences * length])
                sizes.append(0)
            if 0 < counts[DOCUMENTS] + is_first <= count:
                sizes[-1] += len(tokens)
            yield piece

    vocabulary = config.get_text_config().vocab_size
    pieces = measured(checked_pieces(source, options, tokenizer, vocabulary, counts))
    limit = None if source.files() else _HUB_ROWS
    corpus = Corpus(watched(within(pieces, length, counts)), length, counts, max_rows=limit)
    result.complete = corpus.complete
    counts["tokens"] = corpus.tokens
    for row in range(len(corpus)):
        flags = corpus.stored(row)[1:] & (LEARNED | FIRST)
        counts["learned tokens"] += int((flags == LEARNED).sum())
    for tokens, size in zip(starts, sizes, strict=True):
        parts = (tokens[at : at + length] for at in range(0, len(tokens), length))
        result.samples.append(Shown([_stretches(part, tokenizer) for part in parts], size))
    return result


def _stretches(tokens: NDArray[np.int32], tokenizer: "PreTrainedTokenizerBase") -> list[Stretch]:
    """Nothing predicts the first token of a sequence."""
    ids, learned = (tokens & ID).tolist(), [False, *(tokens[1:] & LEARNED != 0).tolist()]
    stretches, start = [], 0
    for is_learned, run in groupby(learned):
        end = start + len([*run])
        # With some tokens before it: alone, a token may lose its space or be half a character.
        earlier = max(start - 8, 0)
        before, text = (
            tokenizer.decode(ids[earlier:stop], clean_up_tokenization_spaces=False)
            for stop in (start, end)
        )
        if end < len(ids):
            text = text.rstrip("\ufffd")
        stretches.append(Stretch(text[len(before.rstrip("\ufffd")) :], is_learned))
        start = end
    return stretches
