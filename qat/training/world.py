"""The processes of a run: their devices, their kind of parallelism, and how they wait."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
import torch.distributed as dist

from qat.training import launcher
from qat.training.links import Links
from qat.training.parallel_modes import resolve_mode, resolve_tp_size
from qat.training.randomness import forked_generators
from qat.utils.devices import choose_device, free_memory, has_bf16
from qat.utils.processes import Processes

if TYPE_CHECKING:
    from accelerate import Accelerator

T = TypeVar("T")

# Whether FSDP frees a block's gathered weights after its forward pass, by Accelerate's names.
_RESHARDS_AFTER_FORWARD = {
    "true": True,
    "none": True,
    "full_shard": True,
    "false": False,
    "shard_grad_op": False,
}


class World(Processes):
    """This process's place among those that the launcher has started.

    Every process must construct it, since that connects them. The work belongs inside `running`.

    Attributes:
        device: The device of this process.
        mode: A value of `--parallel`, or None for a single process.
        tp_size: The number of processes over which each layer is split.
        accelerator: Accelerate's object, which only connects the processes and feeds the trackers.
    """

    def __init__(
        self,
        parallel: str | None,
        tp_size: int | None = None,
        trackers: Sequence[str] = (),
        device: str | None = None,
    ) -> None:
        launcher.check_launch()
        self.device = choose_device(device)
        _check_trackers(trackers)
        self.accelerator = _connect(trackers, self.device)
        self.rank = self.accelerator.process_index
        self.size = self.accelerator.num_processes
        started = launcher.started_processes()
        if started > self.size:
            raise ValueError(
                f"{started} processes were asked for, but they are not connected; launch them with "
                "torchrun (accelerate launch --cpu starts only one)"
            )
        self.mode = resolve_mode(parallel, launcher.asks_for_fsdp(), self.size)
        self.tp_size = resolve_tp_size(self.mode, tp_size, self.size)
        self._links: Links | None = None
        if self.size > 1:
            with self.running():  # NCCL sends objects through the current device.
                self._links = Links()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Set the process up for a run, and afterwards put back all that a run changes in it.

        That is the current device, the random state, the thread count and one variable of the
        environment.
        """
        with ExitStack() as stack:
            # Accelerate's FSDP configs set this. Transformers up to 5.22 then loads zeros on all
            # but local rank 0, and counts on a broadcast. Here each process maps the weights from
            # their files, which takes no more memory.
            stack.enter_context(launcher.hidden_variable("FSDP_CPU_RAM_EFFICIENT_LOADING"))
            if self.device.type != "cpu" and torch.accelerator.device_count() > 1:
                stack.enter_context(torch.accelerator.device_index(self.device.index))
            stack.enter_context(forked_generators(self.device))
            shares_cpu = self.device.type == "cpu" and self.size > 1
            if shares_cpu and not os.environ.get("OMP_NUM_THREADS"):
                # Each process would otherwise start a thread on every core.
                stack.enter_context(_restoring_thread_count())
                cores_of_each = launcher.physical_cores() // launcher.local_processes()
                torch.set_num_threads(max(cores_of_each, 1))
            yield

    @property
    def splits_model(self) -> bool:
        """Whether each process holds only a part of the model while it trains."""
        return self.mode not in (None, "ddp")

    def memory_of_each(self) -> int:
        """Return the free bytes of the device. The processes of one machine share its CPU's."""
        if self.device.type == "cpu":
            return free_memory(self.device) // launcher.local_processes()
        return free_memory(self.device)

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone. Every process gets its result, or raises its `ValueError`."""
        if self._links is None:
            return work()
        outcome: T | ValueError | None = None
        if self.is_rank_zero:
            try:
                outcome = work()
            except ValueError as error:
                outcome = ValueError(str(error))  # A subclass might not survive pickling.
        outcome = self._links.broadcast(outcome)
        if isinstance(outcome, ValueError):
            raise outcome
        return cast(T, outcome)

    def gather(self, value: T) -> list[T]:
        """Return the `value` of every process, by rank."""
        if self.size == 1:
            return [value]
        self.wait()  # The group's own wait has a time limit.
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def wait(self) -> None:
        """Wait, with no time limit, until every process has come this far."""
        if self._links is not None:
            self._links.broadcast(None)


def disconnect() -> None:
    """End the process group, if there is one. A program calls this before it exits."""
    if dist.is_initialized():
        dist.destroy_process_group()


def precision_of(requested: str, device: torch.device) -> str:
    """Resolve `--mixed-precision`. "auto" follows the launcher, or else the hardware."""
    if requested != "auto":
        return requested
    from_launcher = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if from_launcher in ("bf16", "fp16"):
        return from_launcher
    if has_bf16(device):
        return "bf16"
    return "no"


def fsdp_options() -> dict[str, Any]:
    """Return the arguments of `fully_shard` that the user's Accelerate config asks for."""
    from torch.distributed.fsdp import CPUOffloadPolicy

    strategy = os.environ.get("FSDP_RESHARD_AFTER_FORWARD") or "true"
    if strategy.lower() in ("none", "true"):  # These are defaults, so FSDP1's setting may decide.
        strategy = os.environ.get("FSDP_SHARDING_STRATEGY") or "true"
    if strategy.lower() not in _RESHARDS_AFTER_FORWARD:
        raise ValueError(f"FSDP's {strategy} is not supported; use FULL_SHARD or SHARD_GRAD_OP")
    options: dict[str, Any] = {"reshard_after_forward": _RESHARDS_AFTER_FORWARD[strategy.lower()]}
    if launcher.is_enabled("FSDP_OFFLOAD_PARAMS"):
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=torch.cuda.is_available())
    return options


def _check_trackers(trackers: Sequence[str]) -> None:
    """Refuse a tracker that Accelerate would skip."""
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

    installed = {str(tracker) for tracker in get_available_trackers()}
    known = ", ".join(LOGGER_TYPE_TO_CLASS)
    for tracker in trackers:
        if tracker in installed:
            continue
        if tracker in LOGGER_TYPE_TO_CLASS:
            raise ValueError(f"the tracker {tracker!r} is not installed; see {known}")
        raise ValueError(f"the tracker {tracker!r} is unknown; see {known}")


def _connect(trackers: Sequence[str], device: torch.device) -> "Accelerator":
    """Let Accelerate form the process group, if the launcher has started several processes."""
    from accelerate import Accelerator

    # Accelerate remembers its choice of CPU or accelerator for the life of the process. A single
    # process needs no group, and so tells it the machine's default, whichever device this run has.
    if launcher.started_processes() == 1:
        device = choose_device()
    # The run shards the model itself: on a CPU, Accelerate would turn FSDP into DDP. Without this
    # variable it adds no gloo backend to NCCL, so every collective must get tensors on the device.
    with launcher.hidden_variable("ACCELERATE_USE_FSDP"), _restoring_thread_count():
        return Accelerator(
            cpu=device.type == "cpu",
            mixed_precision="no",
            log_with=list(trackers) or None,
            project_dir=".",
        )


@contextmanager
def _restoring_thread_count() -> Iterator[None]:
    threads = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(threads)
