"""This module reads rows that hold token ids in place of text."""

import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qat.data.columns import Cells, column_names
from qat.layers.loss import IGNORED

TOKEN_IDS = "input_ids"
_LOSS_MASKS = ("labels", "completion_mask", "assistant_masks", "assistant_mask", "loss_mask")
BESIDE_TOKEN_IDS = ("attention_mask", "position_ids", "seq_lengths", *_LOSS_MASKS)


class Tokenized(NamedTuple):
    """This is a sample that came as token ids, with its loss mask."""

    ids: NDArray[np.int64]
    learned: NDArray[np.bool_]


def holds_token_ids(first_rows: Sequence[Cells], text_names: Iterable[str]) -> bool:
    """Return whether to read these rows from their ids. Beside a text, that needs a loss mask."""
    names = set(column_names(first_rows))
    if TOKEN_IDS not in names:
        return False
    return names.isdisjoint(text_names) or any(_mask_columns(cells) for cells in first_rows)


def tokenized_samples(cells: Cells) -> list[Tokenized]:
    """Return the samples of a row, without padding. A packed row holds several."""
    ids = _integers(cells, TOKEN_IDS)
    if (ids < 0).any():
        raise ValueError(f"{TOKEN_IDS!r} holds {ids.min()}, which is no token")
    learned = _loss_mask(cells, ids)
    is_token = np.ones(len(ids), bool)
    if cells.get("attention_mask") is not None:
        is_token = _integers(cells, "attention_mask", len(ids)) != 0

    samples = []
    for positions in np.split(np.arange(len(ids)), _sample_starts(cells, len(ids))):
        kept = positions[is_token[positions]]
        if len(kept):
            samples.append(Tokenized(ids[kept], learned[kept]))
    if not samples:
        samples.append(Tokenized(ids[:0], learned[:0]))  # so that the empty row is counted
    return samples


def _loss_mask(cells: Cells, ids: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return which tokens all the masks of a row select."""
    learned = np.ones(len(ids), bool)
    for name in _mask_columns(cells):
        mask = _integers(cells, name, len(ids))
        if name != "labels":
            learned &= mask != 0
            continue
        has_label = mask != IGNORED
        if (has_label & (mask != ids)).any():
            raise ValueError(
                f"each of 'labels' must be {IGNORED} or the token at the same place of "
                f"{TOKEN_IDS!r}, without a shift"
            )
        learned &= has_label
    return learned


def _sample_starts(cells: Cells, length: int) -> NDArray[np.int64]:
    """Return the positions at which a packed row is to be cut."""
    if cells.get("seq_lengths") is not None:
        return _integers(cells, "seq_lengths").cumsum()[:-1]
    if cells.get("position_ids") is not None:
        return np.flatnonzero(_integers(cells, "position_ids", length) == 0)
    return np.empty(0, np.int64)


def _mask_columns(cells: Cells) -> list[str]:
    """Return the columns that say which tokens are learned. A lone label is a class, not a mask."""
    names = []
    for name in _LOSS_MASKS:
        value = cells.get(name)
        if isinstance(value, list) or (isinstance(value, str) and value.startswith("[")):
            names.append(name)
    return names


def _integers(cells: Cells, name: str, length: int | None = None) -> NDArray[np.int64]:
    """Return the list of integers in a cell, which a table holds as JSON text."""
    problem = f"{name!r} must hold a list of whole numbers"
    value = cells.get(name) or []
    try:
        if isinstance(value, str):
            value = json.loads(value)
        numbers = np.array(value)
    except (ValueError, RecursionError):
        raise ValueError(problem) from None
    if numbers.ndim != 1 or numbers.dtype.kind not in "bif" or (numbers % 1 != 0).any():
        raise ValueError(problem)
    if length is not None and len(numbers) != length:
        raise ValueError(f"{name!r} has {len(numbers)} entries for {length} tokens")
    return numbers.astype(np.int64)
