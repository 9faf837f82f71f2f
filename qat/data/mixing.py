"""This module mixes a model's own text into the user's, so that narrow data costs no skill."""

import math
import zlib
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from torch import Tensor

from qat.data.corpus import Corpus, padded_inputs
from qat.data.options import SMALL_CALIBRATION_TOKENS, DataOptions
from qat.data.splits import Order, Rows, Splits, digest_of, strided
from qat.data.text import LEAST_HELD_OUT_ROWS, sampled_corpus, usable_samples
from qat.utils.batches import Inputs


@dataclass(frozen=True)
class _Concatenation:
    """This class joins two corpora, numbering the rows of `second` after those of `first`."""

    first: Corpus
    second: Corpus

    def __len__(self) -> int:
        return len(self.first) + len(self.second)

    def batch(self, rows: Rows) -> Inputs:
        stored = []
        for row in rows:
            if row < len(self.first):
                stored.append(self.first.stored(row))
            else:
                stored.append(self.second.stored(row - len(self.first)))
        return padded_inputs(stored, self.first.width)


def for_sampling(options: DataOptions) -> DataOptions:
    """Return options under which a model samples what is mixed in, and some to hold out."""
    tokens = round(options.mix * max(options.sample_tokens, options.calibration_tokens))
    least_held_out = max(SMALL_CALIBRATION_TOKENS // options.seq_len // 2, LEAST_HELD_OUT_ROWS)
    eval_windows = min(options.eval_windows, least_held_out)
    return replace(options, sample_tokens=tokens, eval_windows=eval_windows)


def mixed(splits: Splits, sampled: Tensor, options: DataOptions, batch_size: int) -> Splits:
    """Return splits in which the share `options.mix` of calibration and training is `sampled`.

    Validation and evaluation stay as they are.
    """
    share = options.mix
    user = cast(Corpus, splits.examples)
    synthetic = sampled_corpus(sampled, options)
    held_out = len(synthetic) - usable_samples(for_sampling(options), synthetic.length, batch_size)
    held_out_rows, usable_rows = np.split(np.arange(len(synthetic)), [held_out])

    # Calibration counts tokens, and a synthetic row may have another length than the user's.
    length_ratio = user.length / synthetic.length
    wanted_rows = math.ceil(options.calibration_tokens / user.length)
    added = synthetic.unpadded(usable_rows[: round(share * wanted_rows * length_ratio)])
    kept_count = max(wanted_rows - round(len(added) / length_ratio), 1)
    calibration = list(splits.calibration[:kept_count]) + added
    small_count = max(SMALL_CALIBRATION_TOKENS // synthetic.length, 1)
    small_calibration = [calibration[index] for index in strided(len(calibration), small_count)]

    user_rows = np.array(splits.order.take(0, splits.order.size))
    synthetic_count = round(len(user_rows) * share / (1 - share))
    # `resize` repeats the rows as needed. Reversed, they start with those that do not calibrate.
    synthetic_rows = np.resize(usable_rows[::-1], synthetic_count) + len(user)
    return replace(
        splits,
        examples=_Concatenation(user, synthetic),
        order=Order(np.concatenate((user_rows, synthetic_rows)), options.seed),
        calibration=calibration,
        small_calibration=small_calibration,
        synthetic_validation=synthetic.unpadded(held_out_rows),
        unmixed=splits,
        digest=digest_of([{"input_ids": sampled}], splits.digest),
        fingerprint=[*splits.fingerprint, zlib.crc32(sampled.numpy().tobytes())],
    )
