"""Finding NVIDIA's apex. The `apex` on the package index is an unrelated project, and NVIDIA's
imports without its CUDA extension but cannot build a norm."""

import importlib
import logging
from functools import cache
from typing import Any

import torch

logger = logging.getLogger(__name__)


@cache
def problem() -> str | None:
    """Why apex cannot be used, or None if it can."""
    try:
        importlib.import_module("apex")
    except Exception as error:  # a broken package can raise anything
        if isinstance(error, ModuleNotFoundError) and error.name == "apex":
            return "it is not installed"
        return _broken(error)
    try:
        part("normalization.FusedRMSNorm")(8, eps=1e-6)
        part("normalization.FusedLayerNorm")(8, eps=1e-6)
        part("optimizers.FusedAdam")
    except Exception as error:
        return _broken(error)
    return None


def chosen(backend: str | None, device: torch.device) -> bool:
    """Whether to use apex: if asked, or else if it works and the tensors are on a GPU."""
    if backend == "apex" and problem() is not None:
        raise ValueError(f"the apex backend cannot run: {problem()}; see docs/policies.md")
    return backend == "apex" or (backend is None and device.type == "cuda" and problem() is None)


def part(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(f"apex.{module}"), attribute)


def _broken(error: Exception) -> str:
    reason = f"the installed `apex` is not a working NVIDIA apex ({error!r})"
    logger.warning("Using torch's kernels: %s.", reason)
    return reason
