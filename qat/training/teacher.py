"""The float model's final hidden states, which with its head give its exact logits."""

from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from qat.data.splits import Examples
from qat.layers.loss import Logits
from qat.pipeline.forward import ForwardPass
from qat.pipeline.placement import Placement
from qat.tasks.base import Task
from qat.tasks.heads import softcap_of
from qat.utils.checksums import seal
from qat.utils.devices import autocast
from qat.utils.files import check_version
from qat.utils.progress import progress
from qat.utils.tensors import read_metadata, read_tensors, write_tensors

CACHED = "teacher_hidden"
"""The key under which they travel with a batch."""
FORMAT, VERSION = "qat-teacher", 1
_TOKENS_IN_A_FILE = 2**16


class TeacherCache:
    """Takes the teacher's place in training. Each row is computed alone and once, so its values
    depend neither on the batches nor on the number of processes.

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
        self._hidden = self._read()

    def fill(
        self, examples: Examples, rows: Collection[int], placement: Placement, precision: str
    ) -> None:
        """Compute the rows that are missing. The processes divide them."""
        processes = placement.processes
        missing = sorted(set(rows) - self._hidden.keys())
        processes.wait()  # All have seen the same files.
        share = missing[processes.rank :: processes.size]
        rows_in_a_file = max(_TOKENS_IN_A_FILE // self._task.labels(examples.batch([0])).numel(), 1)
        for start in progress(range(0, len(share), rows_in_a_file), "Caching the teacher"):
            self._write(examples, share[start : start + rows_in_a_file], placement, precision)
        processes.wait()
        self._hidden = self._read()

    @torch.no_grad()
    def _write(
        self, examples: Examples, rows: Sequence[int], placement: Placement, precision: str
    ) -> None:
        teacher = self._teacher
        batches = [examples.batch([row]) for row in rows]
        hidden = {}
        with autocast(placement.device_for(teacher), precision):
            forward_pass = ForwardPass(teacher, placement, batches)
            outputs = forward_pass.outputs(partial(self._task.predict, teacher))
            for row, (_, logits) in zip(rows, outputs, strict=True):
                hidden[str(row)] = placement.activations.keep(logits.hidden)
        path = self.folder / f"rows-{rows[0]}.safetensors"
        write_tensors(path, hidden, {"format": FORMAT, "version": str(VERSION)})
        seal(path)

    def hidden(self, rows: Sequence[int], positions: int) -> Tensor:
        """Return [rows, positions, width]. Nothing of the row -1 counts, so any other's serve."""
        padding = next(iter(self._hidden.values()))
        states = [padding if row < 0 else self._hidden[row] for row in rows]
        # Chats with images differ in length, and a batch of them is padded on the right.
        return torch.stack([nn.functional.pad(x, (0, 0, 0, positions - len(x))) for x in states])

    def _read(self) -> dict[int, Tensor]:
        hidden: dict[int, Tensor] = {}
        for path in self.folder.glob("rows-*.safetensors"):
            metadata = read_metadata(path)
            version = int(metadata.get("version", 0))
            check_version({**metadata, "version": version}, FORMAT, VERSION, path)
            hidden |= {int(row): states for row, states in read_tensors(path).items()}
        return hidden
