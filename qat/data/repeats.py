"""This module finds held-out samples that also occur in the training data.

Samples are packed into rows and cut at their ends, so equal samples seldom make equal rows. A text
therefore counts as repeated if each of its runs of 32 tokens occurs in the training rows. A shared
system prompt is not enough for that. A shorter text must equal a whole training document.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from qat.data.corpus import Corpus
from qat.data.rows import Batches, Collated, Example
from qat.data.splits import Splits
from qat.data.tokens import FIRST, ID
from qat.utils.batches import Inputs

Tokens = NDArray[np.int32]

_RUN = 32  # tokens; a power of two
_MULTIPLIER = 0x9E3779B97F4A7C15
_CHUNK_TOKENS = 2**16
_FILTER_BITS = 22


class Repeats(TypedDict):
    """How much of the data behind the reported figures is also training data."""

    samples: int
    """The held-out examples, chats and documents. Each window of a long document counts as one."""
    repeated: int
    share: float
    """The share of the held-out tokens, or of the examples, that lies in the repeated ones."""


def find_repeats(splits: Splits) -> Repeats | None:
    """Compare `splits.evaluation` with the user's training data, unless they differ in kind."""
    splits = splits.unmixed or splits
    training = splits.examples
    held_out = splits.evaluation
    if isinstance(training, Collated) and isinstance(held_out, Batches):
        return _repeated_examples(held_out.examples.examples, training.examples)
    if isinstance(training, Corpus) and not isinstance(held_out, Batches):
        rows = sorted(splits.order.take(0, splits.order.size))
        return _repeated_texts(list(_texts_in(held_out)), training, rows)
    return None


def _repeated_examples(held_out: Sequence[Example], training: Sequence[Example]) -> Repeats:
    seen = set(map(_hash_of_inputs, training))
    repeated = sum(_hash_of_inputs(example) in seen for example in held_out)
    return Repeats(samples=len(held_out), repeated=repeated, share=repeated / len(held_out))


def _hash_of_inputs(example: Example) -> bytes:
    digest = hashlib.sha256(repr(example.texts).encode())
    for medium in example.media:
        if isinstance(medium, Path):
            digest.update(medium.read_bytes())
        elif isinstance(medium, bytes):
            digest.update(medium)
        else:  # One that is decoded already equals only itself.
            digest.update(str(id(medium)).encode())
    return digest.digest()


def _repeated_texts(texts: Sequence[Tokens], corpus: Corpus, rows: Sequence[int]) -> Repeats:
    hashes = [_run_hashes(text) for text in texts]
    wanted = np.unique(np.concatenate(hashes))
    is_found = _are_in(wanted, _chunks(corpus, rows))
    short_texts = {text.tobytes() for text in texts if len(text) < _RUN}
    if short_texts:
        short_texts.intersection_update(_short_documents(corpus, rows))

    lengths = []
    for text, runs in zip(texts, hashes, strict=True):
        has_only_known_runs = len(runs) > 0 and is_found[np.searchsorted(wanted, runs)].all()
        if has_only_known_runs or text.tobytes() in short_texts:
            lengths.append(len(text))
    share = sum(lengths) / sum(map(len, texts))
    return Repeats(samples=len(texts), repeated=len(lengths), share=share)


def _texts_in(batches: Iterable[Inputs]) -> Iterator[Tokens]:
    """Yield the documents, and parts of documents, of batches that each hold one unpadded row."""
    for batch in batches:
        ids = batch["input_ids"][0].numpy().astype(np.int32)
        if "position_ids" in batch:
            yield from np.split(ids, np.flatnonzero(batch["position_ids"][0].numpy() == 0)[1:])
        else:
            yield ids


def _run_hashes(ids: Tokens) -> NDArray[np.uint64]:
    """Return a polynomial hash of each run of `_RUN` tokens. Each pass doubles the runs' length."""
    hashes = ids.astype(np.uint64) * np.uint64(_MULTIPLIER)
    length = 1
    while length < _RUN:
        hashes = hashes[:-length] * np.uint64(pow(_MULTIPLIER, length, 2**64)) + hashes[length:]
        length *= 2
    return hashes


def _chunks(corpus: Corpus, rows: Sequence[int]) -> Iterator[Tokens]:
    """Yield the ids of the rows, joined in chunks that overlap so that no run is lost."""
    rows_in_chunk = max(_CHUNK_TOKENS // corpus.length, 1)
    ids = np.empty(0, np.int32)
    for start in range(0, len(rows), rows_in_chunk):
        stored = [corpus.stored(row) for row in rows[start : start + rows_in_chunk]]
        ids = np.concatenate([ids[1 - _RUN :], *stored]) & ID
        yield ids


def _are_in(wanted: NDArray[np.uint64], chunks: Iterable[Tokens]) -> NDArray[np.bool_]:
    """Return whether each of these sorted hashes is that of a run in the chunks."""
    # A table of their first bits spares nearly all other runs the search.
    shift = np.uint64(64 - _FILTER_BITS)
    may_be_wanted = np.zeros(2**_FILTER_BITS, bool)
    may_be_wanted[wanted >> shift] = True
    is_found = np.zeros(len(wanted), bool)
    for ids in chunks:
        hashes = _run_hashes(ids)
        candidates = hashes[may_be_wanted[hashes >> shift]]
        places = np.searchsorted(wanted, candidates).clip(max=len(wanted) - 1)
        is_found[places[wanted[places] == candidates]] = True
    return is_found


def _short_documents(corpus: Corpus, rows: Sequence[int]) -> Iterator[bytes]:
    """Yield the ids of each document with fewer than `_RUN` tokens that lies whole in a row."""
    for row in rows:
        stored = corpus.stored(row)
        bounds = np.flatnonzero(stored & FIRST).tolist()
        is_continued = len(stored) == corpus.length and _continues_a_document(corpus, row + 1)
        if not is_continued:
            bounds.append(len(stored))
        for start, end in pairwise(bounds):
            if end - start < _RUN:
                yield (stored[start:end] & ID).tobytes()


def _continues_a_document(corpus: Corpus, row: int) -> bool:
    return row < len(corpus) and not corpus.stored(row)[0] & FIRST
