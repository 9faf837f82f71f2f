"""Where a model runs, and in which precision."""

import ctypes
import gc
import os
import sys
from contextlib import AbstractContextManager

import psutil
import torch
from torch import nn


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bf16."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # Torch has no public question for this.
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    """Without autocast's cache, which would serve weights that a stage has since changed."""
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    return torch.autocast(device.type, dtype, enabled=precision != "no", cache_enabled=False)


def free_memory(device: torch.device) -> int:
    """The bytes that this process could use there, counting those that it holds already."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return psutil.virtual_memory().available + own_memory()


def own_memory() -> int:
    """What this process holds of the host's memory, without the files that it has mapped."""
    held = psutil.Process().memory_info()
    return int(held.rss - getattr(held, "shared", 0))


def release_memory() -> None:
    """Between two kinds of work: what one has freed would otherwise stay in the allocators' pools,
    in pieces that the next cannot use."""
    gc.collect()
    torch.cuda.empty_cache()
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)(0)


def keep_heap_small() -> None:
    """Have glibc take every tensor of some size from the system. That costs a few percent of time,
    but a large model's would leave gigabytes of holes in its heap."""
    if sys.platform == "linux" and "GLIBC_TUNABLES" not in os.environ:
        getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)(-3, 4 * 2**20)  # M_MMAP_THRESHOLD
