"""Mixing a model's own text into the user's, so that a narrow corpus costs no general skill."""

import zlib
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from torch import Tensor

from qat.data.corpus import Corpus, as_inputs
from qat.data.options import FEW_TOKENS, DataOptions
from qat.data.splits import Order, Rows, Splits, strided
from qat.data.tokens import Piece, flagged
from qat.utils.batches import Inputs


@dataclass(frozen=True)
class _Joined:
    """The rows of `second` are numbered after those of `first`."""

    first: Corpus
    second: Corpus

    def __len__(self) -> int:
        return len(self.first) + len(self.second)

    def batch(self, rows: Rows) -> Inputs:
        size = len(self.first)
        found = [
            self.first.stored([r]) if r < size else self.second.stored([r - size]) for r in rows
        ]
        return as_inputs(np.concatenate(found))


def for_sampling(options: DataOptions) -> DataOptions:
    """Options under which a model samples as much as is mixed in, and a little to hold out."""
    tokens = round(options.mix * max(options.sample_tokens, options.calibration_tokens))
    return replace(options, sample_tokens=tokens, eval_windows=_held_out_rows(options))


def mixed(splits: Splits, sampled: Tensor, options: DataOptions) -> Splits:
    """The share `mix` of what calibrates and trains comes from `sampled`. Evaluation stays."""
    users, share = cast(Corpus, splits.examples), options.mix
    own = Corpus((Piece(flagged(row)) for row in sampled.tolist()), options.seq_len)
    held_out, pool = np.split(np.arange(len(own)), [_held_out_rows(options)])

    wanted = -(-options.calibration_tokens // options.seq_len)
    added = own.unpadded(pool[: round(share * wanted)])
    calibration = [*splits.calibration[: max(wanted - len(added), 1)], *added]
    few = [calibration[n] for n in strided(len(calibration), max(FEW_TOKENS // options.seq_len, 1))]

    rows = np.array(splits.order.take(0, splits.order.size))
    repeated = np.resize(pool[::-1], round(len(rows) * share / (1 - share))) + len(users)
    return replace(
        splits,
        examples=_Joined(users, own),
        order=Order(np.concatenate((rows, repeated)), options.seed),
        calibration=calibration,
        few=few,
        broad=own.unpadded(held_out),
        unmixed=splits,
        fingerprint=[*splits.fingerprint, zlib.crc32(sampled.numpy().tobytes())],
    )


def _held_out_rows(options: DataOptions) -> int:
    return min(options.eval_windows, max(FEW_TOKENS // options.seq_len // 2, 2))
