"""What a language model will get from some data, without the model."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qat.data.corpus import Corpus
from qat.data.options import DataOptions
from qat.data.samples import Interpreter
from qat.data.tokens import FIRST, ID, LEARNED, Piece, pieces_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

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
    """The tokens of the longest sample that is better not cut."""
    complete: bool = True


def preview(
    options: DataOptions, tokenizer: "PreTrainedTokenizerBase", count: int, sequences: int = 4
) -> Preview:
    """Reads the data as a run does. Shows `count` samples, and of each up to `sequences`."""
    found, length, source = Preview(), options.seq_len, options.source()
    found.counts.update(dict.fromkeys(("documents", "tokens", "learned tokens"), 0))
    columns = options.text_column, options.prompt_column, options.learn_prompts
    sizes, starts = list[int](), list[NDArray[np.int32]]()

    def watched(pieces: Iterator[Piece]) -> Iterator[Piece]:
        for piece in pieces:
            tokens = piece.tokens
            found.counts["tokens"] += len(tokens)
            found.counts["learned tokens"] += int((tokens & (LEARNED | FIRST) == LEARNED).sum())
            found.longest_whole = max(found.longest_whole, len(tokens) * piece.keep_whole)
            if (is_first := bool((tokens[:1] & FIRST).any())) and len(starts) < count:
                starts.append(tokens[: sequences * length])
                sizes.append(0)
            if 0 < found.counts["documents"] + is_first <= count:
                sizes[-1] += len(tokens)
            yield piece

    pieces = watched(pieces_of(source, Interpreter(tokenizer, *columns), found.counts))
    limit = None if source.files() else _HUB_ROWS
    found.complete = Corpus(pieces, length, found.counts, max_rows=limit).complete
    for tokens, size in zip(starts, sizes, strict=True):
        parts = (tokens[at : at + length] for at in range(0, len(tokens), length))
        found.samples.append(Shown([_stretches(part, tokenizer) for part in parts], size))
    return found


def _stretches(tokens: NDArray[np.int32], tokenizer: "PreTrainedTokenizerBase") -> list[Stretch]:
    """Nothing predicts the first token of a sequence."""
    ids, learned = (tokens & ID).tolist(), [False, *(tokens[1:] & LEARNED != 0).tolist()]
    stretches, end, done = [], 0, ""
    for is_learned, run in groupby(learned):
        end += len([*run])
        # From the start each time: alone, a token may lose its space or be half a character.
        text = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
        text = text.rstrip("\ufffd") if end < len(ids) else text
        stretches.append(Stretch(text[len(done) :], is_learned))
        done = text
    return stretches
