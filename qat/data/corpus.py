"""Documents packed into rows of one length, in a file that is read as needed."""

import hashlib
import tempfile
from collections import Counter
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qat.data.splits import Rows
from qat.data.tokens import FIRST, ID, LEARNED, PADDING, Piece
from qat.layers.loss import IGNORED


class Corpus:
    """With `pack`, several documents share a row, and restarting positions keep them apart."""

    def __init__(
        self,
        pieces: Iterable[Piece],
        length: int,
        counts: Counter[str] | None = None,
        pack: bool = True,
        max_rows: int | None = None,
    ) -> None:
        self.length, self.counts = length, Counter() if counts is None else counts
        self.tokens = self._rows = 0
        self.complete = True
        self.hash = hashlib.sha256()
        self.ids: set[int] = set()
        self.stop_tokens: set[int] = set()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._row, self._used = np.empty(length, np.int32), 0
        for tokens, keep_whole in pieces:
            if len(tokens) and tokens[0] & FIRST:
                if not pack or (keep_whole and self._used + len(tokens) > length):
                    self._flush()
                self.counts["documents"] += 1
                self.counts["chats or prompts cut in parts"] += keep_whole and len(tokens) > length
            if keep_whole:
                learned = np.append(tokens & LEARNED != 0, False)
                self.stop_tokens.update((tokens[learned[:-1] & ~learned[1:]] & ID).tolist())
            self.ids.update((tokens & ID).tolist())
            self._append(tokens)
            if max_rows is not None and self._rows >= max_rows:
                self.complete = False
                break
        self._flush()

    def __len__(self) -> int:
        return self._rows

    def __del__(self) -> None:
        self._file.close()

    def batch(self, rows: Rows) -> dict[str, Tensor]:
        """Model inputs. Padding is on the right, where a causal model needs no mask for it. The
        index -1 gives a row of padding."""
        return as_inputs(self.stored(rows))

    def stored(self, rows: Rows) -> NDArray[np.int32]:
        """The rows as flagged tokens."""
        return np.stack([self._read(row) for row in rows])

    def unpadded(self, rows: Rows) -> list[dict[str, Tensor]]:
        """One batch for each row, without its padding."""
        found = (self._read(row) for row in rows)
        return [as_inputs(tokens[tokens & PADDING == 0][None]) for tokens in found]

    def _read(self, row: int) -> NDArray[np.int32]:
        if row < 0:
            return np.full(self.length, PADDING, np.int32)
        self._file.seek(int(row) * self._row.nbytes)
        return np.frombuffer(self._file.read(self._row.nbytes), np.int32)

    def _append(self, tokens: NDArray[np.int32]) -> None:
        while len(tokens):
            part, tokens = np.split(tokens, [self.length - self._used])
            self._row[self._used : self._used + len(part)] = part
            self._used += len(part)
            if self._used == self.length:
                self._flush()

    def _flush(self) -> None:
        self._row[self._used :] = PADDING
        if (self._row[1:] & (LEARNED | FIRST) == LEARNED).any():
            self._file.write(self._row.tobytes())
            self.hash.update(self._row.tobytes())
            self._rows, self.tokens = self._rows + 1, self.tokens + self._used
        else:
            self.counts["tokens in rows with nothing to learn"] += self._used
        self._used = 0


def as_inputs(stored: NDArray[np.int32]) -> dict[str, Tensor]:
    tokens = torch.from_numpy(stored.astype(np.int64))
    ids, first = tokens & ID, tokens & FIRST != 0
    inputs = {"input_ids": ids, "labels": ids.masked_fill(first | (tokens & LEARNED == 0), IGNORED)}
    inputs["labels"][:, 0] = IGNORED
    if first[:, 1:].any():
        steps = torch.arange(ids.shape[1])
        inputs["position_ids"] = steps - (steps * first).cummax(1).values
    return inputs
