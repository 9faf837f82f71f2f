"""Documents packed into rows, in a file that is read as needed."""

import hashlib
import shutil
import tempfile
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qat.data.splits import Rows
from qat.data.tokens import FIRST, ID, LEARNED, PADDING, STOP, WHOLE, Piece
from qat.layers.loss import IGNORED

DOCUMENTS, CUT_IN_PARTS = "documents", "chats or prompts cut in parts"

_TOKEN_BYTES = 4


class TokenRows:
    """Rows of flagged tokens in a file. `bounds` has the index of each row's first token."""

    def __init__(self, file: IO[bytes], bounds: "array[int]", width: int) -> None:
        self._file = file
        self._bounds = bounds
        self.width = width

    @staticmethod
    def open(path: Path, bounds: "array[int]", width: int) -> "TokenRows":
        """Open what `copy_to` wrote."""
        return TokenRows(path.open("rb"), bounds, width)

    def copy_to(self, path: Path) -> tuple[Path, "array[int]", int]:
        """Write the rows to `path`, and return the arguments with which `open` reads them."""
        self._file.seek(0)
        with path.open("wb") as copy:
            shutil.copyfileobj(self._file, copy)
        return path, self._bounds, self.width

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __del__(self) -> None:
        self._file.close()

    @property
    def tokens(self) -> int:
        return self._bounds[-1]

    def batch(self, rows: Rows) -> dict[str, Tensor]:
        """Model inputs. Padding is on the right, where a causal model needs no mask for it. The
        index -1 gives a row of padding."""
        return padded_inputs([self.stored(row) for row in rows], self.width)

    def unpadded(self, rows: Rows) -> list[dict[str, Tensor]]:
        """One batch for each row, without padding."""
        return [as_inputs(self.stored(row)[None]) for row in rows]

    def stored(self, row: int) -> NDArray[np.int32]:
        """The flagged tokens of a row. The row -1 has none."""
        if row < 0:
            return np.empty(0, np.int32)
        start, end = self._bounds[row], self._bounds[row + 1]
        self._file.seek(start * _TOKEN_BYTES)
        return np.frombuffer(self._file.read((end - start) * _TOKEN_BYTES), np.int32)


class Corpus(TokenRows):
    """Rows of up to `length` tokens.

    With `pack`, several documents share a row, and restarting positions keep them apart. A chat or
    a pair that is longer than `length` gets a row of its own if it has at most `width` tokens, and
    is otherwise cut in parts. Batches are padded to `width`.
    """

    def __init__(
        self,
        pieces: Iterable[Piece],
        length: int,
        counts: Counter[str] | None = None,
        pack: bool = True,
        max_rows: int | None = None,
        width: int | None = None,
    ) -> None:
        super().__init__(tempfile.TemporaryFile(), array("q", [0]), width or length)  # noqa: SIM115
        self.length, self.pack = length, pack
        self.counts = Counter() if counts is None else counts
        self.complete = True
        self.hash = hashlib.sha256()
        self.ids: set[int] = set()
        self.last_tokens: set[int] = set()
        """The ids that end an answer."""
        self.whole_sizes = array("q")
        """The number of tokens of each chat or pair."""
        self._row, self._used = np.empty(length, np.int32), 0
        for piece in pieces:
            self._add(piece)
            if max_rows is not None and len(self) >= max_rows:
                self.complete = False
                break
        self._flush()

    def repacked(self, length: int) -> "Corpus":
        """The same documents, packed into rows of another length."""
        other = Corpus(self._pieces(), length, pack=self.pack, width=self.width)
        other.counts, other.complete = self.counts | other.counts, self.complete
        return other

    def _pieces(self) -> Iterator[Piece]:
        for row in range(len(self)):
            stored = self.stored(row)
            for tokens in np.split(stored, np.flatnonzero(stored[1:] & FIRST) + 1):
                yield Piece(tokens, keep_whole=bool(tokens[0] & WHOLE))

    def _add(self, piece: Piece) -> None:
        tokens = piece.tokens
        if len(tokens) and tokens[0] & FIRST:
            if not self.pack or (piece.keep_whole and self._used + len(tokens) > self.length):
                self._flush()
            self.counts[DOCUMENTS] += 1
        if piece.keep_whole:
            tokens = tokens.copy()
            tokens[0] |= WHOLE
            self.whole_sizes.append(len(tokens))
            self.counts[CUT_IN_PARTS] += len(tokens) > self.width
            if self.length < len(tokens) <= self.width:
                self._write(tokens)
                return
        while len(tokens):
            part, tokens = np.split(tokens, [self.length - self._used])
            self._row[self._used : self._used + len(part)] = part
            self._used += len(part)
            if self._used == self.length:
                self._flush()

    def _flush(self) -> None:
        self._write(self._row[: self._used])
        self._used = 0

    def _write(self, row: NDArray[np.int32]) -> None:
        if not (row[1:] & (LEARNED | FIRST) == LEARNED).any():
            self.counts["tokens in rows with nothing to learn"] += len(row)
            return
        self._file.write(row.tobytes())
        self._bounds.append(self.tokens + len(row))
        self.hash.update(len(row).to_bytes(8, "little"))
        self.hash.update((row & (ID | LEARNED | FIRST)).tobytes())
        self.ids.update((row & ID).tolist())
        self.last_tokens.update((row[row & STOP != 0] & ID).tolist())


def padded_inputs(rows: Sequence[NDArray[np.int32]], width: int) -> dict[str, Tensor]:
    """Model inputs from rows of flagged tokens, each padded to `width`."""
    stored = np.full((len(rows), width), PADDING, np.int32)
    for padded, row in zip(stored, rows, strict=True):
        padded[: len(row)] = row
    return as_inputs(stored)


def as_inputs(stored: NDArray[np.int32]) -> dict[str, Tensor]:
    tokens = torch.from_numpy(stored.astype(np.int64))
    ids, first = tokens & ID, tokens & FIRST != 0
    inputs = {"input_ids": ids, "labels": ids.masked_fill(first | (tokens & LEARNED == 0), IGNORED)}
    inputs["labels"][:, 0] = IGNORED
    if first[:, 1:].any():
        steps = torch.arange(ids.shape[1])
        inputs["position_ids"] = steps - (steps * first).cummax(1).values
    return inputs
