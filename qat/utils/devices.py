"""Where a model runs, and in which precision."""

import ctypes
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import psutil
import torch
from torch import nn

logger = logging.getLogger(__name__)


def choose_device(name: str | None = None) -> torch.device:
    """Return the named device, or else the machine's accelerator. All commands choose through this.

    Each process that a launcher has started takes its own.
    """
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    choices = "cpu"
    default = "cpu"
    if accelerator is not None:
        choices = f"cpu or {accelerator.type}"
        if os.environ.get("ACCELERATE_USE_CPU", "").lower() not in ("1", "true", "yes"):
            default = accelerator.type
    wanted = default
    if name not in (None, "auto"):
        wanted = str(name).strip().lower()
    try:
        device = torch.device(wanted)
    except RuntimeError:
        raise ValueError(f"there is no device {name!r}; this machine has {choices}") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if accelerator is None or device.type != accelerator.type:
        raise ValueError(f"torch finds no {device.type} device here; this machine has {choices}")
    return _with_index(device)


def _with_index(device: torch.device) -> torch.device:
    """Return an accelerator with its index, which by default is this process's local rank."""
    index = int(os.environ.get("LOCAL_RANK") or 0)
    if device.index is not None:
        if int(os.environ.get("LOCAL_WORLD_SIZE") or 1) > 1:
            raise ValueError(
                f"each process takes a device of its own, so pass --device {device.type}"
            )
        index = device.index
    count = torch.accelerator.device_count()
    if index >= count:
        raise ValueError(f"there is no {device.type}:{index}; this machine has {count} of them")
    return torch.device(device.type, index)


def device_name(device: torch.device) -> str:
    """Return the device as a message names it, with its make if torch knows that."""
    get_name = getattr(torch.get_device_module(device), "get_device_name", None)
    if get_name is None:
        return str(device)
    return f"{device} ({get_name(device)})"


def device_of(model: nn.Module) -> torch.device:
    """Return the device of a model's first parameter."""
    return next(model.parameters()).device


def has_bf16(device: torch.device) -> bool:
    """Return whether the hardware multiplies in bf16."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # Torch has no public question for this.
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def sampling_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype in which a model writes text to calibrate on."""
    if has_bf16(device):
        return torch.bfloat16
    return torch.float32


def product_dtype(precision: str) -> torch.dtype:
    """Return the dtype of a matrix product's operands under a value of `--mixed-precision`."""
    return {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    """Return torch's autocast without its cache, which would serve weights that have changed."""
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
    """Sum the products of fp32 tensors in fp32, whatever autocast and TF32 say.

    Operands that were `narrow`, no finer than bf16, lose nothing on the faster units, and so may
    take those.
    """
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


@contextmanager
def fast_fp32(device: torch.device) -> Iterator[None]:
    """Multiply fp32 matrices with oneDNN where that is exact. On AMD it is twice as fast as MKL.

    Torch calls oneDNN for fp32 only if it may round the operands to bf16, and oneDNN makes use of
    that only on processors with AMX.
    """
    if device.type != "cpu" or not _onednn_keeps_fp32():
        yield
        return
    with _allowing_bf16_operands():
        yield


@cache
def _onednn_keeps_fp32() -> bool:
    """Return whether this CPU has bf16 but no AMX, and a trial product keeps every bit."""
    if not has_bf16(torch.device("cpu")) or torch.cpu._is_amx_tile_supported():
        return False
    identity = torch.eye(256, dtype=torch.float32, device="cpu")
    values = torch.full_like(identity, 1 + 2**-23)
    with _allowing_bf16_operands(), torch.autocast("cpu", enabled=False):
        return torch.equal(values @ identity, values)


@contextmanager
def _allowing_bf16_operands() -> Iterator[None]:
    library: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = library.fp32_precision
    try:
        library.fp32_precision = "bf16"
        yield
    finally:
        library.fp32_precision = before


def free_memory(device: torch.device) -> int:
    """Return the bytes that this process could use there, counting those that it holds already."""
    module = torch.get_device_module(device)
    if hasattr(module, "mem_get_info"):
        return int(module.mem_get_info(device)[0] + module.memory_reserved(device))
    if device.type == "mps":  # It shares the host's memory, but may not take all of it.
        return min(torch.mps.recommended_max_memory(), psutil.virtual_memory().available)
    return psutil.virtual_memory().available + own_memory()


def own_memory() -> int:
    """Return what this process holds of the host's memory, without its mapped files."""
    held = psutil.Process().memory_info()
    return int(held.rss - getattr(held, "shared", 0))


def release_memory() -> None:
    """Give the allocators' free memory back to the system, between two kinds of work.

    What one has freed would otherwise stay in their pools, in pieces that the next cannot use.
    """
    module = torch.get_device_module()
    if hasattr(module, "empty_cache"):
        module.empty_cache()
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, "malloc_trim"):
            libc.malloc_trim(0)
