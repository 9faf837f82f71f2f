"""Mixing a model's own text into the user's, so that a narrow corpus costs no general skill."""

import zlib
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from torch import Tensor

from qat.data.corpus import Corpus, padded_inputs
from qat.data.options import SMALL_CALIBRATION_TOKENS, DataOptions
from qat.data.splits import Order, Rows, Splits, digest_of, strided
from qat.data.text import sampled_corpus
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
        stored = [self.first.stored(r) if r < size else self.second.stored(r - size) for r in rows]
        return padded_inputs(stored, self.first.width)


def for_sampling(options: DataOptions) -> DataOptions:
    """Options under which a model samples as much as is mixed in, and a little to hold out."""
    tokens = round(options.mix * max(options.sample_tokens, options.calibration_tokens))
    return replace(options, sample_tokens=tokens, eval_windows=_held_out_rows(options))


def mixed(splits: Splits, sampled: Tensor, options: DataOptions) -> Splits:
    """The share `mix` of what calibrates and trains comes from `sampled`. Evaluation stays."""
    users, share = cast(Corpus, splits.examples), options.mix
    own = sampled_corpus(sampled, options)
    held_out, pool = np.split(np.arange(len(own)), [_held_out_rows(options)])

    # Calibration counts tokens, and the model's own rows may have another length than the user's.
    ratio = users.length / own.length
    wanted = -(-options.calibration_tokens // users.length)
    added = own.unpadded(pool[: round(share * wanted * ratio)])
    calibration = [*splits.calibration[: max(wanted - round(len(added) / ratio), 1)], *added]
    few = [
        calibration[n]
        for n in strided(len(calibration), max(SMALL_CALIBRATION_TOKENS // own.length, 1))
    ]

    rows = np.array(splits.order.take(0, splits.order.size))
    repeated = np.resize(pool[::-1], round(len(rows) * share / (1 - share))) + len(users)
    return replace(
        splits,
        examples=_Joined(users, own),
        order=Order(np.concatenate((rows, repeated)), options.seed),
        calibration=calibration,
        small_calibration=few,
        synthetic_validation=own.unpadded(held_out),
        unmixed=splits,
        digest=digest_of([{"input_ids": sampled}], splits.digest),
        fingerprint=[*splits.fingerprint, zlib.crc32(sampled.numpy().tobytes())],
    )


def _held_out_rows(options: DataOptions) -> int:
    return min(options.eval_windows, max(SMALL_CALIBRATION_TOKENS // options.seq_len // 2, 2))
