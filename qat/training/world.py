"""The processes of a run, as Accelerate connects them."""

import os
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
import torch.distributed as dist

from qat.training.links import Links
from qat.utils.devices import choose_device, free_memory, has_bf16
from qat.utils.processes import Processes

if TYPE_CHECKING:
    from accelerate import Accelerator

T = TypeVar("T")

_LAUNCHERS = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_TRUE = ("1", "true", "yes")


class World(Processes):
    def __init__(
        self,
        parallel: str | None,
        tp_size: int | None = None,
        trackers: Sequence[str] = (),
        device: str | None = None,
    ) -> None:
        asked_for_fsdp = _flag("ACCELERATE_USE_FSDP")
        for other in ("DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG"):
            if _flag(f"ACCELERATE_USE_{other}"):
                raise ValueError(f"Accelerate's {other.lower()} is not supported; use --parallel")
        # Accelerate's FSDP configs set this. Transformers then loads zeros on all but local rank 0,
        # and counts on a broadcast. Here each process maps the weights, which takes no more memory.
        os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)
        self.device = choose_device(device)
        self.accelerator = _accelerator(trackers, self.device)
        if self.device.index:
            torch.accelerator.set_device_index(self.device)
        self.rank, self.size = self.accelerator.process_index, self.accelerator.num_processes
        started = max(int(os.environ.get(name) or 1) for name in _LAUNCHERS)
        started = max(started, _check_accelerate_launch(self.size, self.device))
        if started > self.size:
            raise ValueError(
                f"{started} processes were asked for, but they are not connected; launch them with "
                "torchrun (accelerate launch --cpu starts only one)"
            )
        self.mode = _mode(parallel, asked_for_fsdp, self.size)
        self.tp_size = _tp_size(self.mode, tp_size, self.size)
        self._links: Links | None = None
        if self.size > 1:
            self._links = Links()

    @property
    def splits_model(self) -> bool:
        return self.mode not in (None, "ddp")

    def memory_of_each(self) -> int:
        """What is free on the device. The processes of one machine share its CPU's."""
        sharing = int(os.environ.get("LOCAL_WORLD_SIZE") or 1) if self.device.type == "cpu" else 1
        return free_memory(self.device) // sharing

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Run `work` in the first process, and give all its result or its complaint."""
        if self._links is None:
            return work()
        outcome: T | ValueError | None = None
        if self.is_rank_zero:
            try:
                outcome = work()
            except ValueError as error:
                outcome = ValueError(str(error))
        outcome = self._links.broadcast(outcome)
        if isinstance(outcome, ValueError):
            raise outcome
        return cast(T, outcome)

    def wait(self) -> None:
        if self._links is not None:
            self._links.broadcast(None)


def disconnect() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def precision_of(asked: str, device: torch.device) -> str:
    if asked != "auto":
        return asked
    if (launched := os.environ.get("ACCELERATE_MIXED_PRECISION")) in ("bf16", "fp16"):
        return launched
    return "bf16" if has_bf16(device) else "no"


def fsdp_options() -> dict[str, Any]:
    """What a user's Accelerate config asks of FSDP."""
    from torch.distributed.fsdp import CPUOffloadPolicy

    strategy = os.environ.get("FSDP_RESHARD_AFTER_FORWARD") or "true"
    if strategy.lower() in ("none", "true"):
        strategy = os.environ.get("FSDP_SHARDING_STRATEGY") or "true"
    reshard = {
        "true": True,
        "none": True,
        "full_shard": True,
        "false": False,
        "shard_grad_op": False,
    }
    if strategy.lower() not in reshard:
        raise ValueError(f"FSDP's {strategy} is not supported; use FULL_SHARD or SHARD_GRAD_OP")
    offload = {"offload_policy": CPUOffloadPolicy(torch.cuda.is_available())}
    offload = offload if _flag("FSDP_OFFLOAD_PARAMS") else {}
    return {"reshard_after_forward": reshard[strategy.lower()], **offload}


def asks_for_checkpointing() -> bool:
    return _flag("ACCELERATE_USE_FSDP") and _flag("FSDP_ACTIVATION_CHECKPOINTING")


def _accelerator(trackers: Sequence[str], device: torch.device) -> "Accelerator":
    from accelerate import Accelerator
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

    for tracker in set(trackers) - set(map(str, get_available_trackers())):
        cause = "is not installed" if tracker in LOGGER_TYPE_TO_CLASS else "is unknown"
        raise ValueError(f"the tracker {tracker!r} {cause}; see {', '.join(LOGGER_TYPE_TO_CLASS)}")
    # The run shards the model itself: on a CPU, Accelerate would turn FSDP into DDP. Without this
    # variable it adds no gloo backend to NCCL, so every collective must get tensors on the device.
    hidden = {k: os.environ.pop(k) for k in ("ACCELERATE_USE_FSDP",) if k in os.environ}
    threads = torch.get_num_threads()
    try:
        # Accelerate only connects the processes, and remembers this choice for good.
        several = any(int(os.environ.get(name) or 1) > 1 for name in _LAUNCHERS)
        cpu = (device if several else choose_device()).type == "cpu"
        return Accelerator(
            cpu=cpu, mixed_precision="no", log_with=list(trackers) or None, project_dir="."
        )
    finally:
        os.environ.update(hidden)
        if not dist.is_initialized():
            torch.set_num_threads(threads)


def _check_accelerate_launch(size: int, device: torch.device) -> int:
    """The number of processes that `accelerate launch` was asked for, if it is the parent.

    It also gives a lone process one thread unless told otherwise, which is undone on a CPU.
    """
    import psutil

    try:
        parent = psutil.Process(os.getppid())
        command, environment = " ".join(parent.cmdline()), parent.environ()
    except psutil.Error:
        return 1
    if size > 1 or not re.match(r"(\S+ ){0,2}\S*accelerate\S*[ .-]launch ", command):
        return 1
    chosen = "OMP_NUM_THREADS" in environment or re.search("--num.cpu.threads", command)
    if device.type == "cpu" and not chosen:
        allowed = len(getattr(os, "sched_getaffinity", lambda _: range(4096))(0))
        torch.set_num_threads(min(psutil.cpu_count(logical=False) or 1, allowed))
    asked = re.search(r"--num.processes[ =](\d+)", command)
    return int(asked[1]) if asked else 1


def _mode(asked: str | None, asked_for_fsdp: bool, size: int) -> str | None:
    if asked_for_fsdp and asked not in (None, "fsdp", "fsdp+tp"):
        raise ValueError(f"Accelerate's config asks for FSDP, but --parallel for {asked}")
    mode = asked or ("fsdp" if asked_for_fsdp else "ddp" if size > 1 else None)
    if mode is not None and size == 1:
        raise ValueError(
            f"{mode} needs several processes, but one was started; use torchrun --nproc-per-node N "
            "(accelerate launch --cpu starts only one)"
        )
    return mode


def _tp_size(mode: str | None, asked: int | None, size: int) -> int:
    if mode == "tp" and asked not in (None, size):
        raise ValueError(f"tp splits layers over all {size} processes; for fewer, use fsdp+tp")
    if mode == "fsdp+tp" and (asked is None or size % asked or not 1 < asked < size):
        sizes = [str(n) for n in range(2, size) if size % n == 0] or ["none; start 4 or more"]
        raise ValueError(f"fsdp+tp needs a --tp-size that divides {size}: {', '.join(sizes)}")
    return size if mode == "tp" else asked or 1


def _flag(name: str) -> bool:
    return os.environ.get(name, "").lower() in _TRUE
