"""Tokenizing samples, and text files of any size, into flagged tokens."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from qat.data.columns import known_names
from qat.data.decoding import open_text
from qat.data.samples import Interpreter
from qat.data.sources import Row, Source, TextFile
from qat.data.templates import Sample

if TYPE_CHECKING:
    from transformers import BatchEncoding, PreTrainedTokenizerBase


# A stored token is its id with these flags.
LEARNED, FIRST, PADDING = 1 << 28, 1 << 29, 1 << 30
ID = LEARNED - 1

_PIECE, _CONTEXT = 2**16, 2**10  # characters


class Piece(NamedTuple):
    """Flagged tokens of one document, or the next part of one."""

    tokens: NDArray[np.int32]
    keep_whole: bool = False  # an answer is better not parted from its question


def pieces_of(source: Source, interpreter: Interpreter, counts: Counter[str]) -> Iterator[Piece]:
    tokenizer = interpreter.tokenizer
    items = source.read(known_names(interpreter.text_column, interpreter.prompt_column), counts)
    for origin, rows in groupby(items, lambda x: x if isinstance(x, TextFile) else x.origin):
        if isinstance(origin, TextFile):
            yield from _encode_file(origin, tokenizer, counts)
            continue
        pending, size = [], 0
        for sample in interpreter.samples(cast(Iterator[Row], rows), counts):
            pending.append(sample)
            if (size := size + len(sample.text) + 64) > _PIECE:
                yield from _encode(pending, tokenizer, counts)
                pending, size = [], 0
        yield from _encode(pending, tokenizer, counts)


def flagged(ids: Sequence[int], first: bool = True) -> NDArray[np.int32]:
    """Tokens that are all learned."""
    tokens = np.array(ids, dtype=np.int32) | LEARNED
    tokens[:1] |= FIRST * first
    return tokens


def opening(tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """The beginning-of-text token, if this tokenizer adds one."""
    ids = tokenizer("a")["input_ids"]
    return ids[:1] if ids[0] == tokenizer.bos_token_id else []


def _encode(
    samples: list[Sample], tokenizer: "PreTrainedTokenizerBase", counts: Counter[str]
) -> Iterator[Piece]:
    kept = [sample for sample in samples if sample.text.strip() and sample.learned != []]
    counts["samples with nothing to learn"] += len(samples) - len(kept)
    if not kept:
        return
    masked = any(sample.learned for sample in kept)
    encoded = _tokenize(tokenizer, [sample.text for sample in kept], offsets=masked)
    start, end = opening(tokenizer), _closing(tokenizer)
    for index, sample in enumerate(kept):
        ids = encoded["input_ids"][index]
        before = [] if sample.templated or ids[:1] == start else start
        after = [] if sample.templated or ids[-1:] == end else end
        tokens = flagged([*before, *ids, *after])
        if sample.learned is not None:
            spans = np.array(encoded["offset_mapping"][index]).reshape(-1, 2)
            inside = [(spans[:, 1] > a) & (spans[:, 0] < b) for a, b in sample.learned]
            context = np.concatenate([np.ones(len(before), bool), ~np.any(inside, 0)])
            tokens[: len(context)][context] &= ~LEARNED
        yield Piece(tokens, keep_whole=sample.templated or sample.learned is not None)


def _encode_file(
    file: TextFile, tokenizer: "PreTrainedTokenizerBase", counts: Counter[str]
) -> Iterator[Piece]:
    with open_text(*file) as stream:
        beginning, text = stream.tell(), stream.read(_PIECE)
        if len(text) < _PIECE:
            yield from _encode([Sample(text)], tokenizer, counts)
            return
        stream.seek(beginning)
        start, last = opening(tokenizer), list[int]()
        for index, ids in enumerate(_in_context(iter(lambda: stream.read(_PIECE), ""), tokenizer)):
            yield Piece(flagged(ids if index or ids[:1] == start else start + ids, not index))
            last = ids[-1:] or last
    if last != _closing(tokenizer):
        yield Piece(flagged(_closing(tokenizer), first=False))


def _in_context(texts: Iterable[str], tokenizer: "PreTrainedTokenizerBase") -> Iterator[list[int]]:
    """The tokens of the joined texts. Each cut is tokenized with text on both of its sides."""
    buffer, done = "", 0
    for text in chain(texts, [None]):
        buffer += text or ""
        encoded = _tokenize(tokenizer, [buffer], offsets=True)
        starts = np.array(encoded["offset_mapping"][0]).reshape(-1, 2)[:, 0]
        cut = len(buffer) + 1 if text is None else max(len(buffer) - _CONTEXT, done)
        yield np.array(encoded["input_ids"][0])[(starts >= done) & (starts < cut)].tolist()
        # Restarting at a token keeps a long run of one character in step.
        restart = int(starts[starts <= max(cut - _CONTEXT, 0)].max(initial=0))
        buffer, done = buffer[restart:], cut - restart


def _tokenize(
    tokenizer: "PreTrainedTokenizerBase", texts: list[str], offsets: bool
) -> "BatchEncoding":
    if offsets and not tokenizer.is_fast:
        raise ValueError("chats, prompts and long files need a fast tokenizer; see --tokenizer")
    return tokenizer(texts, add_special_tokens=False, return_offsets_mapping=offsets, verbose=False)


def _closing(tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    return [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
