"""A corpus packs documents into rows of tokens, in a file that is read as needed."""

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

DOCUMENTS = "documents"
CUT_IN_PARTS = "chats or prompts cut in parts"

_UNLEARNED_TOKENS = "tokens in rows with nothing to learn"
_TOKEN_BYTES = 4


class TokenRows:
    """This class reads rows of flagged tokens from a file.

    Args:
        file: The tokens of all rows, one after another.
        bounds: The index of each row's first token, and then the number of tokens.
        width: The length to which the rows of a batch are padded.
    """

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
        """Return the number of tokens in all rows."""
        return self._bounds[-1]

    def batch(self, rows: Rows) -> dict[str, Tensor]:
        """Return these rows as model inputs. The row -1 is all padding."""
        return padded_inputs([self.stored(row) for row in rows], self.width)

    def unpadded(self, rows: Rows) -> list[dict[str, Tensor]]:
        """Return one batch for each row, without padding."""
        return [_as_inputs(self.stored(row)[None]) for row in rows]

    def stored(self, row: int) -> NDArray[np.int32]:
        """Return the flagged tokens of a row. The row -1 has none."""
        if row < 0:
            return np.empty(0, np.int32)
        start, end = self._bounds[row], self._bounds[row + 1]
        self._file.seek(start * _TOKEN_BYTES)
        return np.frombuffer(self._file.read((end - start) * _TOKEN_BYTES), np.int32)


class Corpus(TokenRows):
    """A corpus packs pieces into rows of up to `length` tokens, in a temporary file.

    Args:
        pieces: The tokens of the documents, in order.
        length: The number of tokens that fill a row.
        counts: It receives the number of documents, and of what is cut or dropped.
        pack: Whether documents share a row. Restarting position ids then keep them apart.
        max_rows: Reading stops once there are this many rows.
        width: The length to which batches are padded; by default, `length`. A chat or a pair that
            is longer than `length` gets a row of its own up to this size, and beyond it is cut in
            parts.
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
        file = tempfile.TemporaryFile()  # noqa: SIM115
        super().__init__(file, bounds=array("q", [0]), width=width or length)
        if counts is None:
            counts = Counter()
        self.length = length
        self.pack = pack
        self.counts = counts
        self.complete = True
        """This is false if `max_rows` stopped the reading."""
        self.hash = hashlib.sha256()
        """The hash covers the ids, loss masks and boundaries of all rows."""
        self.token_ids: set[int] = set()
        """These ids occur in the rows."""
        self.answer_end_ids: set[int] = set()
        """These ids end an answer."""
        self.chat_lengths = array("q")
        """Each chat or pair has this many tokens."""
        self._row = np.empty(length, np.int32)
        self._used = 0

        for piece in pieces:
            self._add(piece)
            if max_rows is not None and len(self) >= max_rows:
                self.complete = False
                break
        self._end_row()

    def repacked(self, length: int) -> "Corpus":
        """Return the same documents, packed into rows of another length."""
        repacked = Corpus(self._pieces(), length, pack=self.pack, width=self.width)
        newly_dropped = repacked.counts[_UNLEARNED_TOKENS]
        repacked.counts = self.counts + Counter({_UNLEARNED_TOKENS: newly_dropped})
        repacked.complete = self.complete
        return repacked

    def _pieces(self) -> Iterator[Piece]:
        """Yield the stored tokens, cut wherever a row or a document begins."""
        for row in range(len(self)):
            stored = self.stored(row)
            document_starts = np.flatnonzero(stored[1:] & FIRST) + 1
            for tokens in np.split(stored, document_starts):
                yield Piece(tokens, keep_whole=bool(tokens[0] & WHOLE))

    def _add(self, piece: Piece) -> None:
        tokens = piece.tokens
        if piece.starts_document:
            self.counts[DOCUMENTS] += 1
            overflows = self._used + len(tokens) > self.length
            if not self.pack or (piece.keep_whole and overflows):
                self._end_row()

        if piece.keep_whole:
            tokens = tokens.copy()
            tokens[0] |= WHOLE
            self.chat_lengths.append(len(tokens))
            if len(tokens) > self.width:
                self.counts[CUT_IN_PARTS] += 1
            elif len(tokens) > self.length:
                self._write(tokens)
                return

        while len(tokens):
            part, tokens = np.split(tokens, [self.length - self._used])
            self._row[self._used : self._used + len(part)] = part
            self._used += len(part)
            if self._used == self.length:
                self._end_row()

    def _end_row(self) -> None:
        self._write(self._row[: self._used])
        self._used = 0

    def _write(self, row: NDArray[np.int32]) -> None:
        if not count_labels(row):
            self.counts[_UNLEARNED_TOKENS] += len(row)
            return
        self._file.write(row.tobytes())
        self._bounds.append(self.tokens + len(row))
        self.hash.update(len(row).to_bytes(8, "little"))
        self.hash.update((row & (ID | LEARNED | FIRST)).tobytes())
        ids = row & ID
        self.token_ids.update(ids.tolist())
        self.answer_end_ids.update(ids[row & STOP != 0].tolist())


def count_labels(row: NDArray[np.int32]) -> int:
    """Return how many tokens have a loss. Nothing predicts the first of a row or a document."""
    flags = row[1:] & (LEARNED | FIRST)
    return int(np.count_nonzero(flags == LEARNED))


def padded_inputs(rows: Sequence[NDArray[np.int32]], width: int) -> dict[str, Tensor]:
    """Return model inputs for rows of flagged tokens, each padded to `width`.

    The padding is on the right, where a causal model needs no attention mask for it.
    """
    stored = np.full((len(rows), width), PADDING, np.int32)
    for padded, row in zip(stored, rows, strict=True):
        padded[: len(row)] = row
    return _as_inputs(stored)


def _as_inputs(stored: NDArray[np.int32]) -> dict[str, Tensor]:
    """Return the ids and labels of flagged tokens, with position ids if documents share a row."""
    tokens = torch.from_numpy(stored.astype(np.int64))
    ids = tokens & ID
    is_first = tokens & FIRST != 0
    is_context = tokens & LEARNED == 0
    labels = ids.masked_fill(is_first | is_context, IGNORED)
    labels[:, 0] = IGNORED
    inputs = {"input_ids": ids, "labels": labels}
    if is_first[:, 1:].any():
        positions = torch.arange(ids.shape[1])
        document_starts = (positions * is_first).cummax(1).values
        inputs["position_ids"] = positions - document_starts
    return inputs
