"""This module tokenizes samples, and text files of any size, into flagged tokens.

A flagged token is an int32 that holds the token's id in its low bits, and flags above them.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from qat.data.columns import known_names
from qat.data.decoding import open_text
from qat.data.pretokenized import Tokenized
from qat.data.samples import Interpreter
from qat.data.sources import Row, Source, TextFile
from qat.data.transcripts import Sample

if TYPE_CHECKING:
    from transformers import BatchEncoding, PreTrainedTokenizerBase


ID = (1 << 26) - 1  # the bits of the id
WHOLE = 1 << 26  # the token begins a chat or a pair
STOP = 1 << 27  # it ends an answer
LEARNED = 1 << 28  # the loss is on it
FIRST = 1 << 29  # it begins a document
PADDING = 1 << 30

NOTHING_TO_LEARN = "samples with nothing to learn"

# A tokenizer needs over a hundred bytes for each character that it is given at once.
_CHUNK_CHARACTERS = 2**16
_OVERLAP_CHARACTERS = 2**10
_CHARACTERS_PER_SAMPLE = 64  # an allowance, so that a batch of empty samples also has an end


class Piece(NamedTuple):
    """A piece holds the flagged tokens of one document, or of the next part of one."""

    tokens: NDArray[np.int32]
    keep_whole: bool = False
    """This is true for a chat or a pair, whose answers need all that precedes them."""

    @property
    def starts_document(self) -> bool:
        """Return whether the piece begins a document, and does not continue one."""
        return len(self.tokens) > 0 and bool(self.tokens[0] & FIRST)


class FirstPart:
    """This iterable yields pieces until they hold 2,000 samples or 300,000 tokens."""

    _SAMPLES = 2_000
    _TOKENS = 300_000

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self._pieces = pieces
        self.is_all = True
        """This is false once a piece has been left out."""

    def __iter__(self) -> Iterator[Piece]:
        tokens = 0
        for earlier_pieces, piece in enumerate(self._pieces):
            if earlier_pieces >= self._SAMPLES or tokens >= self._TOKENS:
                self.is_all = False
                return
            tokens += len(piece.tokens)
            yield piece


class _Chunk(NamedTuple):
    """A chunk holds token ids, and the start and the end of each token in the text."""

    ids: NDArray[np.int64]
    offsets: NDArray[np.int64]


def pieces_of(
    source: Source, interpreter: Interpreter, counts: Counter[str], only_answers: bool = False
) -> Iterator[Piece]:
    """Yield the tokens of a source. `counts` receives all that is left out.

    With `only_answers`, plain documents are passed over without being tokenized.
    """
    items = source.read(known_names(interpreter.text_column, interpreter.prompt_column), counts)
    is_shuffled = source.shuffle and source.is_on_hub()
    for origin, rows in groupby(items, _origin):
        if not isinstance(origin, TextFile):
            samples = interpreter.samples(cast(Iterator[Row], rows), counts, not is_shuffled)
            yield from _encode_samples(samples, interpreter, counts, only_answers)
        elif not only_answers:
            yield from _encode_file(origin, interpreter.tokenizer, counts)


def flagged(ids: Sequence[int], first: bool = True) -> NDArray[np.int32]:
    """Return tokens that are all learned. With `first`, they begin a document."""
    tokens = np.array(ids, dtype=np.int32) | LEARNED
    if first:
        tokens[:1] |= FIRST
    return tokens


def opening(tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """Return a list of the BOS id, which is empty if this tokenizer adds none."""
    first_id = tokenizer("a")["input_ids"][0]
    if first_id == tokenizer.bos_token_id:
        return [first_id]
    return []


def _closing(tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """Return a list of the EOS id, which is empty if this tokenizer has none."""
    if tokenizer.eos_token_id is None:
        return []
    return [tokenizer.eos_token_id]


def _origin(item: Row | TextFile) -> str | TextFile:
    if isinstance(item, TextFile):
        return item
    return item.origin


def _encode_samples(
    samples: Iterable[Sample | Tokenized],
    interpreter: Interpreter,
    counts: Counter[str],
    only_answers: bool,
) -> Iterator[Piece]:
    """Yield the pieces of samples, which are tokenized in batches."""
    batch: list[Sample] = []
    characters = 0
    for sample in samples:
        if isinstance(sample, Tokenized):
            yield from _encode_ids(sample, interpreter, counts)
        elif only_answers and sample.learned is None:
            yield Piece(flagged([]))  # it still counts towards a limit on the samples
        else:
            batch.append(sample)
            characters += len(sample.text) + _CHARACTERS_PER_SAMPLE
            if characters > _CHUNK_CHARACTERS:
                yield from _encode_batch(batch, interpreter.tokenizer, counts)
                batch = []
                characters = 0
    yield from _encode_batch(batch, interpreter.tokenizer, counts)


def _encode_ids(
    sample: Tokenized, interpreter: Interpreter, counts: Counter[str]
) -> Iterator[Piece]:
    """Yield the piece of a sample that came as ids, unless it has nothing to learn."""
    if not sample.learned[1:].any():
        counts[NOTHING_TO_LEARN] += 1
        return
    if sample.ids.max() > ID:
        raise ValueError(f"'input_ids' holds {sample.ids.max()}, which is no token")
    tokens = flagged(sample.ids.tolist())
    has_prompt = not sample.learned[1:].all()
    if has_prompt:
        ends_answer = sample.learned & ~np.append(sample.learned[1:], False)
        tokens[ends_answer & np.isin(sample.ids, interpreter.special_ids)] |= STOP
    if not interpreter.learn_prompts:
        tokens[~sample.learned] &= ~LEARNED
    yield Piece(tokens, keep_whole=has_prompt)


def _encode_batch(
    batch: list[Sample], tokenizer: "PreTrainedTokenizerBase", counts: Counter[str]
) -> Iterator[Piece]:
    """Yield the pieces of some samples. The short ones go to the tokenizer in one call."""

    def is_long(sample: Sample) -> bool:
        return tokenizer.is_fast and len(sample.text) > _CHUNK_CHARACTERS

    samples = [sample for sample in batch if _has_something_to_learn(sample)]
    counts[NOTHING_TO_LEARN] += len(batch) - len(samples)
    if not samples:
        return
    has_answers = any(sample.learned is not None for sample in samples)
    short_texts = [sample.text for sample in samples if not is_long(sample)]
    short_chunks = _chunks(tokenizer, short_texts, offsets=has_answers)
    bos = opening(tokenizer)
    eos = _closing(tokenizer)

    for sample in samples:
        chunks: Iterable[_Chunk]
        if is_long(sample):
            chunks = _chunks_of_stream(_slices(sample.text), tokenizer)
        else:
            chunks = [next(short_chunks)]
        if sample.learned is None:
            yield from _document_pieces(chunks, bos, eos)
        else:
            yield _piece_with_answers(sample, chunks, bos, eos, tokenizer)


def _encode_file(
    file: TextFile, tokenizer: "PreTrainedTokenizerBase", counts: Counter[str]
) -> Iterator[Piece]:
    """Yield the pieces of a text file, which is one document."""
    with open_text(file.path, file.encoding) as stream:
        head = stream.read(_CHUNK_CHARACTERS)
        if len(head) < _CHUNK_CHARACTERS:
            yield from _encode_batch([Sample(head)], tokenizer, counts)
            return
        rest = iter(lambda: stream.read(_CHUNK_CHARACTERS), "")
        chunks = _chunks_of_stream(chain([head], rest), tokenizer)
        yield from _document_pieces(chunks, opening(tokenizer), _closing(tokenizer))


def _has_something_to_learn(sample: Sample) -> bool:
    if not sample.text or sample.text.isspace():
        return False
    is_document = sample.learned is None
    return is_document or bool(sample.learned) or sample.learns_prompts


def _document_pieces(chunks: Iterable[_Chunk], bos: list[int], eos: list[int]) -> Iterator[Piece]:
    """Yield a text that is all learned. It gets `bos` and `eos` unless it has them."""
    chunks = iter(chunks)
    ids = next(chunks).ids.tolist()
    if ids[:1] != bos:
        ids = bos + ids
    is_first = True
    for chunk in chunks:
        if len(chunk.ids):
            yield Piece(flagged(ids, is_first))
            ids = chunk.ids.tolist()
            is_first = False
    if ids[-1:] != eos:
        ids += eos
    yield Piece(flagged(ids, is_first))


def _piece_with_answers(
    sample: Sample,
    chunks: Iterable[_Chunk],
    bos: list[int],
    eos: list[int],
    tokenizer: "PreTrainedTokenizerBase",
) -> Piece:
    """Return a chat or a pair, with the loss on its answers."""
    answers = np.array(sample.learned, np.int64).reshape(-1, 2)
    id_parts = []
    number_parts = []
    for chunk in chunks:
        if sample.templated:
            chunk = _split_tokens_at(answers[:, 0], chunk, tokenizer)
        id_parts.append(chunk.ids.astype(np.int32))
        number_parts.append(_answer_numbers(chunk, answers))
    tokens = np.concatenate(id_parts)
    answer_numbers = np.concatenate(number_parts)

    if not sample.templated:
        if bos and tokens[:1].tolist() != bos:
            tokens = np.insert(tokens, 0, bos)
            answer_numbers = np.insert(answer_numbers, 0, 0)
        if eos and tokens[-1:].tolist() != eos:
            tokens = np.insert(tokens, len(tokens), eos)
            answer_numbers = np.insert(answer_numbers, len(answer_numbers), len(answers))

    in_answer = answer_numbers != 0
    ends_answer = in_answer & (answer_numbers != np.append(answer_numbers[1:], 0))
    tokens[ends_answer] |= STOP
    tokens[in_answer | sample.learns_prompts] |= LEARNED
    tokens[:1] |= FIRST
    return Piece(tokens, keep_whole=True)


def _answer_numbers(chunk: _Chunk, answers: NDArray[np.int64]) -> NDArray[np.int32]:
    """Return, for each token, the number of the answer that it overlaps, from 1, or else 0."""
    token_starts, token_ends = chunk.offsets.T
    answers_begun = np.searchsorted(answers[:, 0], token_ends)
    latest_answer_end = np.append(0, answers[:, 1])[answers_begun]
    return np.where(token_starts < latest_answer_end, answers_begun, 0).astype(np.int32)


def _split_tokens_at(
    answer_starts: NDArray[np.int64], chunk: _Chunk, tokenizer: "PreTrainedTokenizerBase"
) -> _Chunk:
    """Split each token that joins the end of a prompt to its answer, such as two line ends.

    In generation the prompt is tokenized alone, so its last token holds nothing of the answer.
    """
    ids, offsets = chunk
    token_starts, token_ends = offsets.T
    next_answer = np.searchsorted(answer_starts, token_starts, side="right")
    straddles = np.searchsorted(answer_starts, token_ends) > next_answer
    # Going backwards keeps the indices of the remaining tokens valid.
    for index in np.flatnonzero(straddles)[::-1]:
        token_id = int(ids[index])
        token = tokenizer.convert_ids_to_tokens(token_id)
        start, end = token_starts[index], token_ends[index]
        if len(token) < end - start or token_id in tokenizer.added_tokens_decoder:
            continue
        # A prompt ends in ASCII or in an added token, so its characters are the token's too.
        boundary = answer_starts[next_answer[index]]
        cut = boundary - start
        model = tokenizer.backend_tokenizer.model
        left = [part.id for part in model.tokenize(token[:cut])]
        right = [part.id for part in model.tokenize(token[cut:])]
        new_offsets = [(start, boundary)] * len(left) + [(boundary, end)] * len(right)
        ids = np.concatenate([ids[:index], left, right, ids[index + 1 :]]).astype(np.int64)
        offsets = np.concatenate([offsets[:index], new_offsets, offsets[index + 1 :]])
    return _Chunk(ids, offsets)


def _slices(text: str) -> Iterator[str]:
    for start in range(0, len(text), _CHUNK_CHARACTERS):
        yield text[start : start + _CHUNK_CHARACTERS]


def _chunks_of_stream(
    texts: Iterable[str], tokenizer: "PreTrainedTokenizerBase"
) -> Iterator[_Chunk]:
    """Yield the tokens of the joined texts. Each cut is tokenized with text on both its sides."""
    buffer = ""
    buffer_offset = 0  # where the buffer starts in the joined text
    done = 0  # the tokens that start before this place in the buffer have been yielded
    for text in chain(texts, [None]):
        if text is None:
            cut = len(buffer) + 1
        else:
            buffer += text
            cut = max(len(buffer) - _OVERLAP_CHARACTERS, done)
        (chunk,) = _chunks(tokenizer, [buffer], offsets=True)
        starts = chunk.offsets[:, 0]
        is_new = (starts >= done) & (starts < cut)
        yield _Chunk(chunk.ids[is_new], chunk.offsets[is_new] + buffer_offset)

        # Restarting at a token keeps a long run of one character in step.
        latest_restart = max(cut - _OVERLAP_CHARACTERS, 0)
        restart = int(starts[starts <= latest_restart].max(initial=0))
        buffer = buffer[restart:]
        buffer_offset += restart
        done = cut - restart


def _chunks(
    tokenizer: "PreTrainedTokenizerBase", texts: list[str], offsets: bool
) -> Iterator[_Chunk]:
    """Yield a chunk for each text. Without `offsets`, the chunks hold only ids."""
    encoded = _tokenize(tokenizer, texts, offsets)
    for index, ids in enumerate(encoded["input_ids"]):
        spans = []
        if offsets:
            spans = encoded["offset_mapping"][index]
        yield _Chunk(np.array(ids, np.int64), np.array(spans, np.int64).reshape(-1, 2))


def _tokenize(
    tokenizer: "PreTrainedTokenizerBase", texts: list[str], offsets: bool
) -> "BatchEncoding":
    if offsets and not tokenizer.is_fast:
        raise ValueError("chats, prompts and long files need a fast tokenizer; see --tokenizer")
    return tokenizer(texts, add_special_tokens=False, return_offsets_mapping=offsets, verbose=False)
