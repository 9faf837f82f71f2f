"""What a launcher (torchrun, `accelerate launch`, Slurm or MPI) has put in the environment.

The command line reads this before it starts any work, so this module does not import torch.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

_WORLD_SIZE_VARIABLES = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def is_enabled(variable: str) -> bool:
    """Return whether an environment variable is set to true."""
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")


@contextmanager
def hidden_variable(variable: str) -> Iterator[None]:
    """Take a variable out of the environment for the length of the block."""
    value = os.environ.pop(variable, None)
    try:
        yield
    finally:
        if value is not None:
            os.environ[variable] = value


def started_processes() -> int:
    """Return how many processes the launcher has started, on all machines."""
    return max(int(os.environ.get(variable) or 1) for variable in _WORLD_SIZE_VARIABLES)


def local_processes() -> int:
    """Return how many processes the launcher has started on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def physical_cores() -> int:
    """Return the machine's number of cores, or as many as this process is allowed to use."""
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        return min(cores, len(os.sched_getaffinity(0)))
    return cores


def asks_for_fsdp() -> bool:
    """Return whether the user's Accelerate config turns FSDP on."""
    return is_enabled("ACCELERATE_USE_FSDP")


def asks_for_activation_checkpointing() -> bool:
    """Return whether the user's Accelerate config turns activation checkpointing on."""
    return asks_for_fsdp() and is_enabled("FSDP_ACTIVATION_CHECKPOINTING")


def has_accelerates_default_thread() -> bool:
    """Return whether this process has a single thread because `accelerate launch` gave it one.

    That launcher sets OMP_NUM_THREADS=1 unless it is told a number, and a user's own 1 looks the
    same. It never sets MKL_NUM_THREADS, which torch also obeys, so that one is always the user's.
    """
    if not _is_alone_under_accelerate() or os.environ.get("MKL_NUM_THREADS"):
        return False
    return os.environ.get("OMP_NUM_THREADS") == "1"


def check_launch() -> None:
    """Refuse an Accelerate config or command that the run would otherwise ignore."""
    for plugin in ("DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG"):
        if is_enabled(f"ACCELERATE_USE_{plugin}"):
            raise ValueError(f"Accelerate's {plugin.lower()} is not supported; use --parallel")
    # The launcher names a meeting point only if it was asked for several processes.
    has_meeting_point = "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ
    if _is_alone_under_accelerate() and is_enabled("ACCELERATE_USE_CPU") and has_meeting_point:
        raise ValueError(
            "several processes were asked for, but accelerate launch --cpu starts only one; "
            "launch them with torchrun (or, if one is enough, unset MASTER_ADDR)"
        )


def _is_alone_under_accelerate() -> bool:
    """Return whether `accelerate launch`, which always sets this variable, started one process."""
    return "ACCELERATE_DYNAMO_BACKEND" in os.environ and started_processes() == 1
