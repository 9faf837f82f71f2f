"""Tokenizing samples, and text files of any size, into flagged tokens."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from qat.data.columns import known_names
from qat.data.decoding import open_text
from qat.data.layouts import Tokenized
from qat.data.samples import Interpreter
from qat.data.sources import Row, Source, TextFile
from qat.data.templates import Sample

if TYPE_CHECKING:
    from transformers import BatchEncoding, PreTrainedTokenizerBase


# A stored token is its id with these flags.
WHOLE = 1 << 26  # it begins a chat or a pair
STOP = 1 << 27  # it ends an answer
LEARNED, FIRST, PADDING = 1 << 28, 1 << 29, 1 << 30
ID = WHOLE - 1
NOTHING_TO_LEARN = "samples with nothing to learn"

_PIECE, _CONTEXT = 2**16, 2**10  # characters


class Piece(NamedTuple):
    """Flagged tokens of one document, or the next part of one."""

    tokens: NDArray[np.int32]
    keep_whole: bool = False
    """Whether it is a whole chat or pair, whose answers need all that precedes them."""


class _Span(NamedTuple):
    """Tokens, and the first and last character of each in the text."""

    ids: NDArray[np.int64]
    offsets: NDArray[np.int64]


def pieces_of(
    source: Source, interpreter: Interpreter, counts: Counter[str], only_answers: bool = False
) -> Iterator[Piece]:
    """The tokens of a source. `counts` learns of all that is left out.

    With `only_answers`, plain documents are passed over without being tokenized.
    """
    tokenizer = interpreter.tokenizer
    items = source.read(known_names(interpreter.text_column, interpreter.prompt_column), counts)
    in_order = not source.shuffle or bool(source.files())
    for origin, rows in groupby(items, lambda x: x if isinstance(x, TextFile) else x.origin):
        if isinstance(origin, TextFile):
            if not only_answers:
                yield from _encode_file(origin, tokenizer, counts)
            continue
        pending: list[Sample] = []
        size = 0
        for sample in interpreter.samples(cast(Iterator[Row], rows), counts, in_order):
            if isinstance(sample, Tokenized):
                yield from _from_ids(sample, interpreter, counts)
                continue
            if only_answers and sample.learned is None:
                yield Piece(flagged([]))  # it still counts towards a limit on the samples
                continue
            pending.append(sample)
            size += len(sample.text) + 64
            if size > _PIECE:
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


def _from_ids(sample: Tokenized, interpreter: Interpreter, counts: Counter[str]) -> Iterator[Piece]:
    if not sample.learned[1:].any():
        counts[NOTHING_TO_LEARN] += 1
        return
    if sample.ids.max() > ID:
        raise ValueError(f"'input_ids' holds {sample.ids.max()}, which is no token")
    tokens = flagged(sample.ids.tolist())
    has_prompt = not sample.learned[1:].all()
    if has_prompt:
        is_last = sample.learned & ~np.append(sample.learned[1:], False)
        tokens[is_last & np.isin(sample.ids, interpreter.special_ids)] |= STOP
    if not interpreter.learn_prompts:
        tokens[~sample.learned] &= ~LEARNED
    yield Piece(tokens, keep_whole=has_prompt)


def _encode(
    samples: list[Sample], tokenizer: "PreTrainedTokenizerBase", counts: Counter[str]
) -> Iterator[Piece]:
    kept = [sample for sample in samples if _has_something_to_learn(sample)]
    counts[NOTHING_TO_LEARN] += len(samples) - len(kept)
    # A tokenizer needs over a hundred bytes for each character that it is given at once.
    is_long = [tokenizer.is_fast and len(sample.text) > _PIECE for sample in kept]
    texts = ["" if long else sample.text for sample, long in zip(kept, is_long, strict=True)]
    if not texts:
        return
    has_answers = any(sample.learned is not None for sample in kept)
    encoded = _tokenize(tokenizer, texts, offsets=has_answers)
    start = opening(tokenizer)
    for index, sample in enumerate(kept):
        spans: Iterable[_Span]
        if is_long[index]:
            text = sample.text
            spans = _in_context(
                (text[n : n + _PIECE] for n in range(0, len(text), _PIECE)), tokenizer
            )
        else:
            spans = [_span(encoded, index)]
        if sample.learned is None:
            yield from _document(spans, start, _closing(tokenizer))
        else:
            yield _with_answers(sample, spans, start, tokenizer)


def _has_something_to_learn(sample: Sample) -> bool:
    is_blank = not sample.text or sample.text.isspace()
    return not is_blank and (sample.learned != [] or sample.learns_prompts)


def _document(spans: Iterable[_Span], start: list[int], end: list[int]) -> Iterator[Piece]:
    """A text that is all learned, between the tokens `start` and `end` unless it has them."""
    pending, is_first = None, True
    for span in spans:
        ids = span.ids.tolist()
        if pending is None:
            pending = ids if ids[:1] == start else start + ids
        elif ids:
            yield Piece(flagged(pending, is_first))
            pending, is_first = ids, False
    assert pending is not None
    yield Piece(flagged(pending if pending[-1:] == end else pending + end, is_first))


def _with_answers(
    sample: Sample, spans: Iterable[_Span], start: list[int], tokenizer: "PreTrainedTokenizerBase"
) -> Piece:
    """A chat or a pair, with the loss on its answers."""
    answers = np.array(sample.learned, np.int64).reshape(-1, 2)
    ids, numbers = [], []
    for span in spans:
        if sample.templated:
            span = _split_at(answers[:, 0], span, tokenizer)
        # The number of the answer that each token overlaps, from 1, or else 0.
        begun = np.searchsorted(answers[:, 0], span.offsets[:, 1])
        ends = np.append(0, answers[:, 1])[begun]
        numbers.append(np.where(span.offsets[:, 0] < ends, begun, 0).astype(np.int32))
        ids.append(span.ids.astype(np.int32))
    tokens, number = np.concatenate(ids), np.concatenate(numbers)
    if not sample.templated and start and tokens[:1].tolist() != start:
        tokens, number = np.insert(tokens, 0, start), np.insert(number, 0, 0)
    end = _closing(tokenizer)
    if not sample.templated and end and tokens[-1:].tolist() != end:
        tokens = np.insert(tokens, len(tokens), end)
        number = np.insert(number, len(number), len(answers))
    tokens[(number != 0) & (number != np.append(number[1:], 0))] |= STOP
    tokens[(number != 0) | sample.learns_prompts] |= LEARNED
    tokens[:1] |= FIRST
    return Piece(tokens, keep_whole=True)


def _split_at(
    places: NDArray[np.int64], span: _Span, tokenizer: "PreTrainedTokenizerBase"
) -> _Span:
    """Split the tokens that join the end of a prompt to its answer, as two line ends may be.

    In generation the prompt is tokenized alone, so its last token holds nothing of the answer.
    """
    starts, ends = span.offsets.T
    passed = np.searchsorted(places, starts, side="right")
    ids, offsets = span
    for index in np.flatnonzero(np.searchsorted(places, ends) > passed)[::-1]:
        token = tokenizer.convert_ids_to_tokens(int(ids[index]))
        start, place, end = starts[index], places[passed[index]], ends[index]
        if len(token) < end - start or int(ids[index]) in tokenizer.added_tokens_decoder:
            continue
        # A prompt ends in ASCII or in an added token, so its characters are the token's too.
        model, cut = tokenizer.backend_tokenizer.model, place - start
        left, right = ([part.id for part in model.tokenize(s)] for s in (token[:cut], token[cut:]))
        halves = [(start, place)] * len(left) + [(place, end)] * len(right)
        ids = np.concatenate([ids[:index], left, right, ids[index + 1 :]]).astype(np.int64)
        offsets = np.concatenate([offsets[:index], halves, offsets[index + 1 :]])
    return _Span(ids, offsets)


def _encode_file(
    file: TextFile, tokenizer: "PreTrainedTokenizerBase", counts: Counter[str]
) -> Iterator[Piece]:
    with open_text(*file) as stream:
        text = stream.read(_PIECE)
        if len(text) < _PIECE:
            yield from _encode([Sample(text)], tokenizer, counts)
            return
        texts = chain([text], iter(lambda: stream.read(_PIECE), ""))
        yield from _document(_in_context(texts, tokenizer), opening(tokenizer), _closing(tokenizer))


def _in_context(texts: Iterable[str], tokenizer: "PreTrainedTokenizerBase") -> Iterator[_Span]:
    """The tokens of the joined texts. Each cut is tokenized with text on both of its sides."""
    buffer, done, passed = "", 0, 0
    for text in chain(texts, [None]):
        buffer += text or ""
        ids, offsets = _span(_tokenize(tokenizer, [buffer], offsets=True), 0)
        starts = offsets[:, 0]
        cut = len(buffer) + 1 if text is None else max(len(buffer) - _CONTEXT, done)
        new = (starts >= done) & (starts < cut)
        yield _Span(ids[new], offsets[new] + passed)
        # Restarting at a token keeps a long run of one character in step.
        restart = int(starts[starts <= max(cut - _CONTEXT, 0)].max(initial=0))
        buffer, done, passed = buffer[restart:], cut - restart, passed + restart


def _span(encoded: "BatchEncoding", index: int) -> _Span:
    offsets = encoded["offset_mapping"][index] if "offset_mapping" in encoded else []
    ids = np.array(encoded["input_ids"][index], np.int64)
    return _Span(ids, np.array(offsets, np.int64).reshape(-1, 2))


def _tokenize(
    tokenizer: "PreTrainedTokenizerBase", texts: list[str], offsets: bool
) -> "BatchEncoding":
    if offsets and not tokenizer.is_fast:
        raise ValueError("chats, prompts and long files need a fast tokenizer; see --tokenizer")
    return tokenizer(texts, add_special_tokens=False, return_offsets_mapping=offsets, verbose=False)


def _closing(tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    return [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
