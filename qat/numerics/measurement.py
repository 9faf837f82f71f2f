"""A `Measurement` sums the operands of one step, over its micro-batches and its processes."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist
from torch import Tensor

from qat.numerics.operands import Cast, Uses
from qat.numerics.sampling import Sample, take_sample
from qat.numerics.statistics import (
    CODE_BINS,
    LOWEST_EXPONENT,
    SCALE_BINS,
    Sums,
    code_bins,
    sum_samples,
)
from qat.numerics.tables import OPERANDS, SCHEMA
from qat.qtypes import QType

# Samples wait until those of one kind hold this many values: what suits a CPU's caches, and what
# keeps an accelerator busy.
_BATCH_ON_CPU = 2**17
_BATCH_ON_ACCELERATOR = 2**21
# An operand's totals are one vector, which holds these parts.
_MOMENTS = slice(0, 4)
_COUNTS = slice(4, 7)
_CODES = slice(7, 7 + CODE_BINS)
_SCALES = slice(_CODES.stop, _CODES.stop + SCALE_BINS)
_FLIPS = slice(_SCALES.stop, _SCALES.stop + 2)
_WEIGHTS = ("weight", "dx_weight")


class Entry(NamedTuple):
    """Says what one row of the table is about."""

    layer: str
    operand: str
    qtype: QType | None
    reused: bool


class CodeHistory:
    """Remembers the sampled codes of each weight at the last two measurements."""

    def __init__(self) -> None:
        self._earlier: dict[str, list[tuple[Hashable, Tensor]]] = {}

    def count_flips(self, entry: Entry, codes: Tensor) -> Tensor:
        """Record a weight's codes. Return how many have changed, and how many have changed back.

        A count that needs more measurements in this format than there have been is NaN.
        """
        kind = (entry.qtype, codes.shape, codes.device)
        earlier = [old for old_kind, old in self._earlier.get(entry.layer, ()) if old_kind == kind]
        counts = codes.new_full((2,), math.nan)
        if earlier:
            has_flipped = codes != earlier[-1]
            counts[0] = has_flipped.sum()
            if len(earlier) == 2:
                counts[1] = (has_flipped & (codes == earlier[0])).sum()
        self._earlier[entry.layer] = [(kind, kept) for kept in (*earlier[-1:], codes.clone())]
        return counts


class _Waiting(NamedTuple):
    entries: list[Entry]
    sample: Sample


class Measurement:
    """Takes the operands of one step. Its sums stay on the device until `finish`.

    Args:
        step: The step's number.
        sample_size: About how many values of an operand to measure in each call; None for all.
        history: The weights' earlier codes, which this adds to.
    """

    def __init__(self, step: int, sample_size: int | None, history: CodeHistory) -> None:
        self.step = step
        self._sample_size = sample_size
        self._history = history
        # Stochastic rounding gets noise of its own here, so the global generators do not advance.
        self._generator = torch.Generator().manual_seed(step * 2**16 + _rank())
        self._extremes: list[tuple[list[Entry], Tensor]] = []
        self._waiting: dict[tuple[Any, ...], list[_Waiting]] = {}
        self._sums: list[tuple[list[list[Entry]], Sums]] = []
        self._flips: list[tuple[list[Entry], Tensor]] = []

    def add(self, layer: str, uses: Uses, dtype: torch.dtype) -> None:
        """Measure the operands that are made from one tensor, for a product in `dtype`."""
        if not uses.casts or uses.values.numel() == 0:
            return
        entries_by_cast: dict[int, tuple[Cast | None, list[Entry]]] = {}
        for operand, cast in uses.casts.items():
            _, entries = entries_by_cast.setdefault(id(cast), (cast, []))
            qtype = None
            if cast is not None:
                qtype = cast.qtype
            entries.append(Entry(layer, operand, qtype, reused=bool(entries)))

        all_entries = [entry for _, entries in entries_by_cast.values() for entry in entries]
        self._extremes.append((all_entries, torch.stack(uses.values.aminmax())))
        for cast, entries in entries_by_cast.values():
            if cast is not None:
                self._enqueue(_Waiting(entries, take_sample(cast, self._sample_size)), dtype)

    def finish(self, layers: Sequence[str], alone: bool = False) -> pa.Table:
        """Return the step's rows, in the order of `layers`.

        Unless this process is to finish `alone`, all must call this, and all get the same rows.
        """
        for kind in list(self._waiting):
            self._sum_waiting(kind)
        entries = list(dict.fromkeys(entry for group, _ in self._extremes for entry in group))
        repeated: set[Entry] = set()
        is_shared = not alone and dist.is_initialized() and dist.get_world_size() > 1
        if is_shared:
            entries, repeated = _entries_of_all_processes(entries)
        layer_order = {name: index for index, name in enumerate(layers)}
        entries.sort(
            key=lambda entry: (layer_order.get(entry.layer, -1), OPERANDS.index(entry.operand))
        )

        rows = {entry: index for index, entry in enumerate(entries)}
        totals = self._totals(rows)
        largest = self._largest(rows)
        totals[[rows[entry] for entry in repeated]] = 0
        if is_shared:
            totals = _all_reduced(totals, dist.ReduceOp.SUM)
            largest = _all_reduced(largest, dist.ReduceOp.MAX)
        records = [
            {"step": self.step, **_record(entry, entry_totals, float(entry_largest))}
            for entry, entry_totals, entry_largest in zip(entries, totals, largest, strict=True)
        ]
        return pa.Table.from_pylist(records, SCHEMA)

    def _enqueue(self, waiting: _Waiting, dtype: torch.dtype) -> None:
        sample = waiting.sample
        tiles = sample.tiles
        has_ranges = sample.block_ranges is not None
        kind = (dtype, tiles.device, tiles.shape, sample.qtype, sample.rotate, has_ranges)
        queue = self._waiting.setdefault(kind, [])
        queue.append(waiting)
        batch = _BATCH_ON_ACCELERATOR
        if tiles.is_cpu:
            batch = _BATCH_ON_CPU
        if len(queue) * tiles.numel() >= batch:
            self._sum_waiting(kind)

    def _sum_waiting(self, kind: tuple[Any, ...]) -> None:
        dtype, device, *_ = kind
        queue = self._waiting.pop(kind)
        seed = torch.randint(2**31, (2,), generator=self._generator, device="cpu")
        samples = [waiting.sample for waiting in queue]
        sums, codes = sum_samples(samples, dtype, seed.to(device, non_blocking=True))
        self._sums.append(([waiting.entries for waiting in queue], sums))
        for index, (entries, _) in enumerate(queue):
            if entries[0].operand == "weight":
                self._flips.append((entries, self._history.count_flips(entries[0], codes[index])))

    def _totals(self, rows: dict[Entry, int]) -> np.ndarray:
        """Return each entry's totals in this process, in fp64 and without the samples' units."""
        totals = np.zeros((len(rows), _FLIPS.stop))
        for groups, sums in self._sums:
            peak, moments, *counts = (part.cpu().double().numpy() for part in sums)
            moments = moments * peak ** np.array([2, 2, 2, 1])
            for entries, vector in zip(groups, np.hstack((moments, *counts)), strict=True):
                for entry in entries:
                    totals[rows[entry], : len(vector)] += vector
        flips = _fetched([counts for _, counts in self._flips])
        for (entries, _), pair in zip(self._flips, flips, strict=True):
            for entry in entries:
                totals[rows[entry], _FLIPS] = pair
        return totals

    def _largest(self, rows: dict[Entry, int]) -> np.ndarray:
        """Return each entry's amax in this process. It is infinite if any value is not finite."""
        largest = np.zeros(len(rows))
        extremes = _fetched([pair for _, pair in self._extremes])
        for (entries, _), (lowest, highest) in zip(self._extremes, extremes, strict=True):
            amax = max(-lowest, highest)
            if math.isnan(amax):
                amax = math.inf
            for entry in entries:
                largest[rows[entry]] = max(largest[rows[entry]], amax)
        return largest


def _record(entry: Entry, totals: np.ndarray, largest: float) -> dict[str, object]:
    """Return an operand's row. A float operand, or one of zeros, has only its largest value."""
    record: dict[str, object] = {
        "layer": entry.layer,
        "operand": entry.operand,
        "format": str(entry.qtype or "none"),
        "reused": entry.reused,
        "largest": largest,
    }
    signal, noise, overlap, error = totals[_MOMENTS].tolist()
    count, underflows, clips = totals[_COUNTS].tolist()
    if entry.qtype is None or not signal:
        return record

    assert entry.qtype.format.element is not None
    levels = code_bins(entry.qtype.format.element)
    (used_scales,) = totals[_SCALES].nonzero()
    snr_db = math.inf
    if noise:
        snr_db = 10 * math.log10(signal / noise)
    record.update(
        snr_db=snr_db,
        underflow=underflows / count,
        clipped=clips / count,
        bias=overlap / signal,
        mean_error=error / math.sqrt(signal * count),
        count=int(count),
        code_levels=levels,
        code_counts=totals[_CODES][: len(levels)].astype(np.int64),
        scale_exponents=(used_scales + LOWEST_EXPONENT).astype(np.int16),
        scale_counts=totals[_SCALES][used_scales].astype(np.int64),
    )
    if entry.operand == "weight":
        for name, flips in zip(("flips", "flips_back"), totals[_FLIPS].tolist(), strict=True):
            if not math.isnan(flips):
                record[name] = flips / count
    return record


def _fetched(pairs: Sequence[Tensor]) -> list[list[float]]:
    """Return small tensors as lists, with one wait for the device in place of one for each."""
    if not pairs:
        return []
    device = pairs[0].device
    return torch.stack([pair.to(device) for pair in pairs]).tolist()


def _rank() -> int:
    if dist.is_initialized():
        return dist.get_rank()
    return 0


def _entries_of_all_processes(own: list[Entry]) -> tuple[list[Entry], set[Entry]]:
    """Return the entries that any process has, and those weights that a lower rank has too."""
    by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, own)
    entries = list(dict.fromkeys(entry for entries in by_rank for entry in entries))
    of_lower_ranks = {entry for entries in by_rank[: _rank()] for entry in entries}
    return entries, {entry for entry in of_lower_ranks if entry.operand in _WEIGHTS}


def _all_reduced(values: np.ndarray, operation: Any) -> np.ndarray:
    tensor = torch.from_numpy(values)
    if "gloo" not in dist.get_backend():
        tensor = tensor.to(torch.accelerator.current_accelerator())
    dist.all_reduce(tensor, operation)
    return tensor.cpu().numpy()
