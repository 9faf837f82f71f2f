"""Checking `--parallel` and `--tp-size` against the number of processes."""


def resolve_mode(requested: str | None, config_asks_for_fsdp: bool, world_size: int) -> str | None:
    """Return the kind of parallelism to train with, which is None for a single process."""
    if config_asks_for_fsdp and requested not in (None, "fsdp", "fsdp+tp"):
        raise ValueError(f"Accelerate's config asks for FSDP, but --parallel for {requested}")
    if requested is not None:
        mode = requested
    elif config_asks_for_fsdp:
        mode = "fsdp"
    elif world_size > 1:
        mode = "ddp"
    else:
        return None
    if world_size == 1:
        raise ValueError(
            f"{mode} needs several processes, but one was started; use torchrun --nproc-per-node N "
            "(accelerate launch --cpu starts only one)"
        )
    return mode


def resolve_tp_size(mode: str | None, requested: int | None, world_size: int) -> int:
    """Return the number of processes over which tensor parallelism splits each layer."""
    if mode == "tp":
        if requested not in (None, world_size):
            raise ValueError(
                f"tp splits layers over all {world_size} processes; for fewer, use fsdp+tp"
            )
        return world_size
    if mode == "fsdp+tp":
        divisors = [size for size in range(2, world_size) if world_size % size == 0]
        if requested not in divisors:
            choices = ", ".join(map(str, divisors)) or "none; start 4 or more"
            raise ValueError(f"fsdp+tp needs a --tp-size that divides {world_size}: {choices}")
    return requested or 1
