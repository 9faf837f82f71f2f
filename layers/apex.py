"""This module finds NVIDIA's apex, and decides whether to use it.

An import is not proof enough. The `apex` on the package index is an unrelated project, and NVIDIA's
imports without its CUDA extension but then cannot build a norm.
"""

import importlib
import logging
from functools import cache
from typing import Any

import torch

logger = logging.getLogger(__name__)


@cache
def problem() -> str | None:
    """Return why apex cannot be used, or None if it can."""
    try:
        importlib.import_module("apex")
    except Exception as error:  # a broken package can raise anything
        if isinstance(error, ModuleNotFoundError) and error.name == "apex":
            return "it is not installed"
        return _report_broken(error)
    try:
        part("normalization.FusedRMSNorm")(8, eps=1e-6)
        part("normalization.FusedLayerNorm")(8, eps=1e-6)
        part("optimizers.FusedAdam")
    except Exception as error:
        return _report_broken(error)
    return None


def chosen(backend: str | None, device: torch.device) -> bool:
    """Return whether to use apex. Without a named backend, it is used on a GPU if it works."""
    if backend is None:
        return device.type == "cuda" and problem() is None
    if backend != "apex":
        return False
    if problem() is not None:
        raise ValueError(f"the apex backend cannot run: {problem()}; see docs/policies.md")
    return True


def part(name: str) -> Any:
    """Import one of apex's classes by its dotted name, such as "optimizers.FusedAdam"."""
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(f"apex.{module}"), attribute)


def _report_broken(error: Exception) -> str:
    """Log that an `apex` is installed but does not work, and return the reason."""
    reason = f"the installed `apex` is not a working NVIDIA apex ({error!r})"
    logger.warning("Using torch's kernels: %s.", reason)
    return reason
