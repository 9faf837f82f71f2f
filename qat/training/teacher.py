"""The float model's final hidden states, which with its head give its exact logits."""

from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from qat.data.splits import Examples
from qat.layers.loss import Logits
from qat.pipeline.forward import each_output
from qat.storage.stores import WeightStore
from qat.tasks.base import Task
from qat.tasks.heads import softcap_of
from qat.utils.checksums import seal
from qat.utils.devices import autocast, device_of
from qat.utils.files import check_version
from qat.utils.processes import Processes
from qat.utils.progress import progress
from qat.utils.scratch import Scratch
from qat.utils.tensors import read_metadata, read_tensors, write_tensors

CACHED = "teacher_hidden"
"""The key under which they travel with a batch."""
FORMAT, VERSION = "qat-teacher", 1
_TOKENS_IN_A_FILE = 2**16


class TeacherCache:
    """Takes the teacher's place in training. Each row is computed alone and once, so its values
    depend neither on the batches nor on the number of processes."""

    is_source = True
    """Whether the student was made from the teacher, and so began with its head."""

    def __init__(
        self,
        task: Task,
        teacher: nn.Module,
        store: WeightStore,
        examples: Examples,
        rows: Collection[int],
        folder: Path,
        precision: str,
        processes: Processes,
    ) -> None:
        self.folder, head = folder, cast(nn.Linear, task.head(teacher))
        self.head = Logits(torch.empty(0), head.weight, head.bias, softcap_of(teacher))
        missing = sorted(set(rows) - self._read().keys())
        processes.wait()  # all have seen the same files
        ours = missing[processes.rank :: processes.size]
        count = max(_TOKENS_IN_A_FILE // task.labels(examples.batch([0])).numel(), 1)
        for start in progress(range(0, len(ours), count), "Caching the teacher"):
            part, scratch = ours[start : start + count], Scratch(store.activation_bytes)
            batches = [examples.batch([row]) for row in part]
            with torch.no_grad(), autocast(store.device or device_of(teacher), precision):
                outputs = each_output(teacher, store, batches, partial(task.predict, teacher))
                hidden = [scratch.keep(logits.hidden) for _, logits in outputs]
            path = folder / f"rows-{part[0]}.safetensors"
            write_tensors(
                path,
                dict(zip(map(str, part), hidden, strict=True)),
                {"format": FORMAT, "version": str(VERSION)},
            )
            seal(path)
        processes.wait()
        self._hidden = self._read()

    def hidden(self, rows: Sequence[int]) -> Tensor:
        """[rows, positions, width]. Nothing of the row -1 counts, so any other's serve."""
        any_row = next(iter(self._hidden))
        return torch.stack([self._hidden[any_row if row < 0 else row] for row in rows])

    def _read(self) -> dict[int, Tensor]:
        found: dict[int, Tensor] = {}
        for path in self.folder.glob("rows-*.safetensors"):
            about = read_metadata(path)
            check_version({**about, "version": int(about.get("version", 0))}, FORMAT, VERSION, path)
            found |= {int(row): hidden for row, hidden in read_tensors(path).items()}
        return found
