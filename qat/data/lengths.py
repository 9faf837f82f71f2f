"""How long the sequences of a run must be, so that no answer is learned without its context."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from qat.data.columns import known_names
from qat.data.corpus import Corpus
from qat.data.options import USUAL_LENGTH, DataOptions
from qat.data.rows import has_media
from qat.data.tokens import LEARNED, Piece, pieces_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

_STEP = 64  # tokens, to which a length is rounded up
_HUB_SAMPLES = 4096


def context_of(config: "PreTrainedConfig") -> int:
    """The most tokens that a model takes."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31


def fitting_length(
    options: DataOptions, config: "PreTrainedConfig", tokenizer: "PreTrainedTokenizerBase"
) -> int:
    """The sequence length that keeps every chat and pair whole, within the model's context.

    Plain documents are not tokenized. Of a hub data set, only the first samples are read.
    """
    longest = USUAL_LENGTH
    if options.data is not None and not _has_images(options, config):
        source = options.source()
        pieces = pieces_of(source, options.interpreter(tokenizer), Counter(), only_answers=True)
        with quietly():
            for piece in islice(pieces, None if source.files() else _HUB_SAMPLES):
                if piece.keep_whole:
                    longest = max(longest, len(piece.tokens))
    return min(rounded_up(longest), context_of(config))


def within(pieces: Iterable[Piece], longest: int, counts: Counter[str]) -> Iterator[Piece]:
    """Of a chat or a pair that is too long, only the beginning. `counts` learns of the rest."""
    for piece in pieces:
        if not piece.keep_whole or len(piece.tokens) <= longest:
            yield piece
            continue
        learned = piece.tokens & LEARNED != 0
        starts = _starts_of_runs(learned)
        counts[f"answers that begin after the first {longest:,} tokens"] += int(
            (starts >= longest).sum()
        )
        counts[f"answers that are cut short at {longest:,} tokens"] += int(
            learned[longest - 1 : longest + 1].all()
        )
        kept = np.flatnonzero(learned[1:longest])
        if len(kept):
            yield piece._replace(tokens=piece.tokens[: kept[-1] + 2])


def packed_to_suit(corpus: Corpus, least_rows: int) -> Corpus:
    """The corpus in shorter rows, if a few long chats set its length or it has too few rows.

    The long chats then have rows of their own.
    """
    sizes = corpus.whole_sizes
    if not sizes or corpus.length <= USUAL_LENGTH:
        return corpus
    usual = max(rounded_up(2 * int(np.median(sizes))), USUAL_LENGTH)
    if 2 * usual <= corpus.length <= rounded_up(max(sizes)):
        corpus = corpus.repacked(usual)
    if len(corpus) < least_rows and corpus.length > USUAL_LENGTH:
        corpus = corpus.repacked(USUAL_LENGTH)
    return corpus


def rounded_up(length: int) -> int:
    return -(-length // _STEP) * _STEP


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the reading of data that the run will read, and report on, again."""
    logger = logging.getLogger("qat")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _has_images(options: DataOptions, config: "PreTrainedConfig") -> bool:
    """Chats with images are never packed or cut, so they need no length."""
    known = known_names(options.text_column, options.prompt_column)
    return config.get_text_config() is not config and has_media(options.source(), "image", known)


def _starts_of_runs(flags: NDArray[np.bool_]) -> NDArray[np.intp]:
    return np.flatnonzero(flags & ~np.append(False, flags[:-1]))
