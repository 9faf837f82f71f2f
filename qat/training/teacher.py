"""The float model's final hidden states, which with its head give its exact logits."""

from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import cast

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor, nn

from qat.data.splits import Examples
from qat.layers.loss import Logits
from qat.pipeline.batching import (
    BatchedPass,
    Group,
    fitting_tokens,
    grouped,
    padding_share,
    rows_are_independent,
)
from qat.pipeline.placement import Placement
from qat.tasks.base import Task
from qat.tasks.heads import softcap_of
from qat.utils.checksums import seal
from qat.utils.devices import autocast, fast_fp32, product_dtype
from qat.utils.files import check_version
from qat.utils.progress import progress
from qat.utils.tensors import read_metadata, write_tensors

CACHED = "teacher_hidden"
"""The key under which they travel with a batch."""
FORMAT, VERSION = "qat-teacher", 2
_TOKENS_IN_A_FILE = 2**16
_MAPPED_FILES = 2**12  # A mapped file holds no descriptor, but a process may have only 65,530 maps.
_MISSING = -1


class TeacherCache:
    """Takes the teacher's place in training. Each row is computed once, beside neighbours that
    follow from the order of training, so its values do not depend on the number of processes.

    The states are stored in the dtype in which the head reads them.

    Args:
        teacher: A model whose logits are its head applied to its last hidden states.
        task: What it predicts.
        folder: Where the hidden states are stored. Those that are there already are used.
        is_source: Whether the student was made from the teacher, and so began with its head.
    """

    def __init__(self, teacher: nn.Module, task: Task, folder: Path, is_source: bool) -> None:
        self._teacher = teacher
        self._task = task
        self.folder = folder
        self.is_source = is_source
        head = cast(nn.Linear, task.head(teacher))
        self.head = Logits(torch.empty(0), head.weight, head.bias, softcap_of(teacher))
        self._open = lru_cache(_MAPPED_FILES)(partial(safe_open, framework="pt"))
        self._files: list[Path] = []
        self._file_of_row = np.empty(0, np.int32)
        self._rows_in_a_batch = 0
        self._read()

    def fill(
        self, examples: Examples, rows: Iterable[int], placement: Placement, precision: str
    ) -> None:
        """Compute those of `rows` that are missing. The processes divide the batches."""
        processes = placement.processes
        positions = self._task.labels(examples.batch([0])).numel()
        # A resumed run keeps the batches with which it began, whatever memory it has now.
        size = self._rows_in_a_batch or self._fitting_rows(placement, positions)
        wanted = list(dict.fromkeys(rows))
        batches = [wanted[start : start + size] for start in range(0, len(wanted), size)]
        missing = [batch for batch in batches if not all(map(self._has, batch))]
        processes.wait()  # All have seen the same files.
        share = missing[processes.rank :: processes.size]
        self._rows_in_a_batch = size
        batches_in_a_file = max(_TOKENS_IN_A_FILE // (size * positions), 1)
        for start in progress(range(0, len(share), batches_in_a_file), "Caching the teacher"):
            in_file = share[start : start + batches_in_a_file]
            groups = self._groups(examples, in_file, size * positions, placement)
            self._write([row for batch in in_file for row in batch], groups, placement, precision)
        processes.wait()
        self._read()

    def hidden(self, rows: Sequence[int], positions: int) -> Tensor:
        """Return [rows, positions, width]. The row -1 is zeros, as is all past a row's end."""
        states = {index: self._stored(row) for index, row in enumerate(rows) if row >= 0}
        assert self.head.weight is not None
        dtypes = {stored.dtype for stored in states.values()}
        dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        batch = torch.zeros(len(rows), positions, self.head.weight.shape[1], dtype=dtype)
        for index, stored in states.items():
            batch[index, : len(stored)] = stored[:positions]
        return batch

    def _fitting_rows(self, placement: Placement, positions: int) -> int:
        if not rows_are_independent(self._task, self._teacher):
            return 1
        tokens = fitting_tokens(self._task, self._teacher, placement, positions)
        return max(tokens // positions, 1)

    def _groups(
        self, examples: Examples, batches: list[list[int]], tokens: int, placement: Placement
    ) -> list[Group]:
        """Return the inputs of each row, grouped within each batch and without needless padding."""
        padding = padding_share(self._teacher, placement.device_for(self._teacher))
        groups = []
        for rows in batches:
            inputs = [self._task.trimmed(examples.batch([row])) for row in rows]
            groups += grouped(inputs, tokens, padding)
        return groups

    @torch.no_grad()
    def _write(
        self, rows: Sequence[int], groups: Sequence[Group], placement: Placement, precision: str
    ) -> None:
        device = placement.device_for(self._teacher)
        dtype = product_dtype(precision)
        hidden = {}
        with autocast(device, precision), fast_fp32(device):
            batches = [batch for group in groups for batch in group]
            batched = BatchedPass(self._task, self._teacher, placement, batches, groups)
            for row, (_, logits) in zip(rows, batched.predictions(), strict=True):
                if not self._has(row):
                    hidden[str(row)] = placement.activations.keep(logits.hidden.to(dtype))
        path = self.folder / f"rows-{next(iter(hidden))}.safetensors"
        metadata = {"format": FORMAT, "version": str(VERSION), "batch": str(self._rows_in_a_batch)}
        write_tensors(path, hidden, metadata)
        seal(path)

    def _has(self, row: int) -> bool:
        return row < len(self._file_of_row) and self._file_of_row[row] != _MISSING

    def _stored(self, row: int) -> Tensor:
        file = self._open(self._files[self._file_of_row[row]])
        return cast(Tensor, file.get_tensor(str(row)))

    def _read(self) -> None:
        """Note which file holds each row. That takes four bytes for a row, and reads no states."""
        self._files = sorted(self.folder.glob("rows-*.safetensors"))
        rows_of_files = []
        for path in self._files:
            metadata = read_metadata(path)
            version = int(metadata.get("version", 0))
            check_version({**metadata, "version": version}, FORMAT, VERSION, path)
            self._rows_in_a_batch = int(metadata.get("batch", 1))  # Version 1 ran each row alone.
            rows_of_files.append(np.array(self._open(path).keys(), np.int64))
        count = max((rows.max() + 1 for rows in rows_of_files), default=0)
        self._file_of_row = np.full(count, _MISSING, np.int32)
        for index, rows in enumerate(rows_of_files):
            self._file_of_row[rows] = index
