"""Where a model runs, and in which precision."""

import ctypes
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import psutil
import torch
from torch import nn

logger = logging.getLogger(__name__)


def choose_device(name: str | None = None) -> torch.device:
    """The one place that picks: the named device, or else the machine's accelerator. Each process
    that a launcher has started takes its own."""
    usual = torch.accelerator.current_accelerator(check_available=True)
    if usual is None or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes"):
        default = "cpu"
    else:
        default = usual.type
    choices = "cpu" if usual is None else f"cpu or {usual.type}"
    try:
        device = torch.device(default if name in (None, "auto") else str(name).strip().lower())
    except RuntimeError:
        raise ValueError(f"there is no device {name!r}; this machine has {choices}") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if usual is None or device.type != usual.type:
        raise ValueError(f"torch finds no {device.type} device here; this machine has {choices}")
    if device.index is not None and int(os.environ.get("LOCAL_WORLD_SIZE") or 1) > 1:
        raise ValueError(f"each process takes a device of its own, so pass --device {device.type}")
    index = int(os.environ.get("LOCAL_RANK") or 0) if device.index is None else device.index
    if index >= (count := torch.accelerator.device_count()):
        raise ValueError(f"there is no {device.type}:{index}; this machine has {count} of them")
    return torch.device(device.type, index)


def device_name(device: torch.device) -> str:
    name = getattr(torch.get_device_module(device), "get_device_name", None)
    return str(device) if name is None else f"{device} ({name(device)})"


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bf16."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # Torch has no public question for this.
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def sampling_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype in which a model writes text to calibrate on."""
    if has_bf16(device):
        return torch.bfloat16
    return torch.float32


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    """Without autocast's cache, which would serve weights that a stage has since changed."""
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    return torch.autocast(device.type, dtype, enabled=precision != "no", cache_enabled=False)


def calibration_autocast(
    device: torch.device, precision: str | None
) -> AbstractContextManager[object]:
    """Return the autocast for passes that gather statistics. None leaves the caller's as it is."""
    if precision is None:
        return nullcontext()
    if precision == "fp16":  # Sums of squares would overflow.
        precision = "no"
    return autocast(device, precision)


@contextmanager
def full_precision(device: torch.device, narrow: bool = False) -> Iterator[None]:
    """Products of fp32 tensors are summed in fp32, whatever autocast and TF32 say. Operands that
    were `narrow`, no finer than bf16, lose nothing on the faster units, and so may take those."""
    libraries: tuple[Any, ...] = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = [library.fp32_precision for library in libraries]
    try:
        for library, faster in zip(libraries, ("tf32", "bf16"), strict=True):
            library.fp32_precision = faster if narrow else "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        for library, precision in zip(libraries, before, strict=True):
            library.fp32_precision = precision


def free_memory(device: torch.device) -> int:
    """The bytes that this process could use there, counting those that it holds already."""
    module = torch.get_device_module(device)
    if hasattr(module, "mem_get_info"):
        return int(module.mem_get_info(device)[0] + module.memory_reserved(device))
    if device.type == "mps":  # it shares the host's memory, but may not take all of it
        return min(torch.mps.recommended_max_memory(), psutil.virtual_memory().available)
    return psutil.virtual_memory().available + own_memory()


def own_memory() -> int:
    """What this process holds of the host's memory, without the files that it has mapped."""
    held = psutil.Process().memory_info()
    return int(held.rss - getattr(held, "shared", 0))


def release_memory() -> None:
    """Between two kinds of work: what one has freed would otherwise stay in the allocators' pools,
    in pieces that the next cannot use."""
    getattr(torch.get_device_module(), "empty_cache", lambda: None)()
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)(0)
