"""This module chooses the sequence length, so that no answer is learned without its context."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from qat.data.columns import known_names
from qat.data.corpus import Corpus
from qat.data.options import USUAL_LENGTH, DataOptions
from qat.data.rows import has_media
from qat.data.tokens import LEARNED, FirstPart, Piece, pieces_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

_LENGTH_STEP = 64
_HUB_SAMPLES = 4096


def context_of(config: "PreTrainedConfig") -> int:
    """Return the most tokens that a model takes."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31


def check_length(length: int, config: "PreTrainedConfig", flag: str) -> None:
    """Refuse a length that exceeds the model's context, and name the `flag` that set it."""
    if length > context_of(config):
        raise ValueError(f"{flag} is {length}, but this model allows {context_of(config)}")


def fitting_length(
    options: DataOptions, config: "PreTrainedConfig", tokenizer: "PreTrainedTokenizerBase"
) -> int:
    """Return the sequence length that keeps every chat and pair whole, within the model's context.

    Plain documents are not tokenized. Of a hub data set, only the first samples are read.
    """
    longest = USUAL_LENGTH
    # Chats with images are never packed or cut, so they need no length.
    if options.data is not None and not _has_images(options, config):
        source = options.source()
        pieces = pieces_of(source, options.interpreter(tokenizer), Counter(), only_answers=True)
        if options.first_part_only:
            pieces = iter(FirstPart(pieces))
        if source.is_on_hub():
            pieces = islice(pieces, _HUB_SAMPLES)
        with quietly():
            for piece in pieces:
                if piece.keep_whole:
                    longest = max(longest, len(piece.tokens))
    return min(rounded_up(longest), context_of(config))


def truncated(pieces: Iterable[Piece], limit: int, counts: Counter[str]) -> Iterator[Piece]:
    """End each chat or pair within `limit` tokens, and count the answers that are lost."""
    for piece in pieces:
        if not piece.keep_whole or len(piece.tokens) <= limit:
            yield piece
            continue
        learned = piece.tokens & LEARNED != 0
        answer_starts = np.flatnonzero(learned & ~np.append(False, learned[:-1]))
        late_answers = int((answer_starts >= limit).sum())
        counts[f"answers that begin after the first {limit:,} tokens"] += late_answers
        if learned[limit - 1] and learned[limit]:
            counts[f"answers that are cut short at {limit:,} tokens"] += 1

        # The first token has no loss, and those after the last label would teach nothing.
        label_positions = np.flatnonzero(learned[1:limit]) + 1
        if len(label_positions):
            yield piece._replace(tokens=piece.tokens[: label_positions[-1] + 1])


def with_shorter_rows(corpus: Corpus, least_rows: int) -> Corpus:
    """Repack a corpus if a few long chats set its length, or if it has too few rows.

    The long chats then have rows of their own.
    """
    lengths = corpus.chat_lengths
    if not lengths or corpus.length <= USUAL_LENGTH:
        return corpus
    typical_length = max(rounded_up(2 * int(np.median(lengths))), USUAL_LENGTH)
    if 2 * typical_length <= corpus.length <= rounded_up(max(lengths)):
        corpus = corpus.repacked(typical_length)
    if len(corpus) < least_rows and corpus.length > USUAL_LENGTH:
        corpus = corpus.repacked(USUAL_LENGTH)
    return corpus


def rounded_up(length: int) -> int:
    """Return a length rounded up to a multiple of 64."""
    return length + -length % _LENGTH_STEP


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
    is_multimodal = config.get_text_config() is not config
    known = known_names(options.text_column, options.prompt_column)
    return is_multimodal and has_media(options.source(), "image", known)
