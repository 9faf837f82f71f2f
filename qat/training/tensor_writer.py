"""Writes the tensors of a checkpoint as `torch.distributed.checkpoint.save` does, in a thread.

Torch's `async_save` exchanges messages in its thread, and so needs a second process group, over
gloo. Here the thread only writes files, and the processes talk before and after it.
"""

import shutil
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, WriteItem
from torch.distributed.checkpoint.storage import WriteResult

from qat.training.world import World
from qat.utils.checksums import seal
from qat.utils.scratch import spare_host_memory

_COPY_ON_CPU = 2**28  # There a copy takes from the memory that the run was planned for.


class TensorWriter:
    """Starts to write this process's share of `tensors`. Every process must construct it.

    With `background`, the share is copied to the host's memory, and written from there. Where that
    has no room, or without `background`, the constructor waits until it is written.
    """

    def __init__(
        self, folder: Path, tensors: Mapping[str, Tensor], world: World, background: bool
    ) -> None:
        self._folder = folder
        self._world = world
        # Copying ahead would make the thread use the first GPU, whichever is this process's.
        self._files = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
        planner = _Planner()
        plan = self._agree_on_plan(planner, tensors)
        is_copied = background and planner.copy_to_host(plan, self._room())
        executor = ThreadPoolExecutor(1, "qat-checkpoint")
        self._written = executor.submit(self._write, plan, planner)
        executor.shutdown(wait=not is_copied)

    def is_writing(self) -> bool:
        return not self._written.done()

    def wait(self) -> None:
        """Wait until this process has written its share, or has failed to."""
        wait([self._written])

    def finish(self) -> None:
        """Wait for all processes, and write the index. All raise a `ValueError` if one failed."""
        error = self._written.exception()
        failures = [cause for cause in self._world.gather(error and repr(error)) if cause]
        if failures:
            raise self._failure(failures[0]) from error
        results = self._world.gather(self._written.result())
        self._world.on_rank_zero(lambda: self._write_index(results))

    def _agree_on_plan(self, planner: "_Planner", tensors: Mapping[str, Tensor]) -> SavePlan:
        """Return what this process writes. A tensor that several hold is written by one."""
        world = self._world
        planner.set_up_planner(dict(tensors), self._files.storage_meta(), world.is_rank_zero)
        self._files.set_up_storage_writer(world.is_rank_zero)
        offers = world.gather(planner.create_local_plan())

        def divide() -> list[SavePlan]:
            shutil.rmtree(self._folder, ignore_errors=True)  # A killed run may have left it.
            try:
                self._folder.mkdir(parents=True)
            except OSError as error:
                raise self._failure(error) from error
            plans, self._index = planner.create_global_plan(offers)
            return self._files.prepare_global_plan(plans)

        return planner.finish_plan(world.on_rank_zero(divide)[world.rank])

    def _room(self) -> int:
        if self._world.device.type == "cpu":
            return min(spare_host_memory(), _COPY_ON_CPU)
        return spare_host_memory()

    def _write(self, plan: SavePlan, planner: "_Planner") -> list[WriteResult]:
        try:
            results: list[WriteResult] = self._files.write_data(plan, planner).wait()
        finally:
            planner.copies.clear()
        for path in list(self._folder.glob(f"__{self._world.rank}_*")):
            seal(path)
        return results

    def _write_index(self, results: list[list[WriteResult]]) -> None:
        try:
            self._files.finish(self._index, results)
        except OSError as error:
            raise self._failure(error) from error

    def _failure(self, cause: object) -> ValueError:
        return ValueError(f"the checkpoint {self._folder} cannot be written: {cause}")


class _Planner(dcp.DefaultSavePlanner):
    """Serves the writer from copies of the tensors, if it has made some."""

    def __init__(self) -> None:
        super().__init__()
        self.copies: dict[MetadataIndex, Tensor] = {}

    def copy_to_host(self, plan: SavePlan, room: int) -> bool:
        """Copy all that `plan` writes if it fits in `room` bytes, and return whether it does."""
        shards = {item.index: self.resolve_data(item) for item in plan.items}
        if sum(shard.nbytes for shard in shards.values()) > room:
            return False
        self.copies = {index: shard.to("cpu", copy=True) for index, shard in shards.items()}
        return True

    def resolve_data(self, write_item: WriteItem) -> Any:
        if write_item.index in self.copies:
            return self.copies[write_item.index]
        return super().resolve_data(write_item)
