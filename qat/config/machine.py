"""What a run has to work with: its device, its memory and its processes."""

import logging
import time
from dataclasses import dataclass
from functools import cache

import torch

from qat.config.settings import ModelSettings
from qat.pipeline.layout import GPU_CONTEXT_BYTES
from qat.pipeline.managed import Managed, placement_for_reading
from qat.training.world import World
from qat.utils.devices import autocast, choose_device, device_name, own_memory

logger = logging.getLogger(__name__)

# The tokenizer, the data and the libraries that are yet to be imported.
_LATER_BYTES_ON_CPU = 250_000_000


@dataclass(frozen=True)
class Machine:
    """The resources of a run. Apart from the device's index, every process has the same."""

    device: torch.device
    memory: int
    """What each process may use of its device."""
    processes: int = 1
    mode: str | None = None
    tp_size: int = 1

    @staticmethod
    def of(world: World, max_memory: int | None) -> "Machine":
        memory = world.on_rank_zero(lambda: max_memory or world.memory_of_each())
        return Machine(world.device, memory, world.size, world.mode, world.tp_size)

    @property
    def has_gpu(self) -> bool:
        """Whether the device is fast enough for millions of training tokens."""
        return self.device.type in ("cuda", "xpu")

    @property
    def splits_model(self) -> bool:
        return self.mode not in (None, "ddp")

    @property
    def replicas(self) -> int:
        """The number of parts into which a batch is cut."""
        if self.mode == "shard":
            return 1
        return self.processes // self.tp_size

    def idle_bytes(self) -> int:
        """Return what a process takes of the device before it holds any tensor."""
        if self.device.type == "cpu":
            return int(own_memory()) + _LATER_BYTES_ON_CPU
        return GPU_CONTEXT_BYTES

    def operations_a_second(self, precision: str) -> float:
        """Return about how fast whole layers multiply in this precision."""
        return _measure_rate(self.device, precision)


def reading_placement(settings: ModelSettings) -> Managed:
    """Return the placement of a command that runs models, and changes no weight."""
    device = choose_device(settings.device)
    logger.info("Working on %s.", device_name(device))
    return placement_for_reading(device, settings.max_memory)


@cache
def _measure_rate(device: torch.device, precision: str) -> float:
    """Time a small product, and return two thirds of its rate, which whole layers reach.

    The product grows only while it is quick, since an emulated type can be a hundred times slower.
    """
    sizes = [256, 1024, 4096]
    if device.type == "cpu":
        sizes = [256, 512]
    for size in sizes:
        x = torch.ones(size, size, device=device)
        times = []
        with autocast(device, precision):
            for _ in range(4):
                start = time.perf_counter()
                float((x @ x)[0, 0])
                times.append(time.perf_counter() - start)
        if min(times) > 0.005:
            break
    rate: float = 2 * size**3 / min(times) * 2 / 3
    return rate
