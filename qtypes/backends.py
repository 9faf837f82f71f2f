"""Choosing who quantizes a tensor: the reference, the C++ kernel or the Triton kernels."""

import importlib
import logging
import os
from functools import cache
from types import ModuleType

from qat.qtypes import reference
from qat.qtypes.kernels import cpu

logger = logging.getLogger(__name__)

BACKENDS = ("reference", "cpu", "triton")


@cache
def backend_for(device: str, requested: str | None) -> ModuleType:
    """An automatic choice may fall back, and says so once. A requested backend raises."""
    name = requested or {"cpu": "cpu", "cuda": "triton"}.get(device, "reference")
    if name == "reference":
        return reference
    try:
        return _cpu(device) if name == "cpu" else _triton(device)
    except ValueError as error:
        if requested:
            raise
        logger.warning("Using the slower reference quantizer: %s.", error)
        return reference


def _cpu(device: str) -> ModuleType:
    if device != "cpu":
        raise ValueError(f"the 'cpu' backend cannot quantize a tensor on {device}")
    if cpu.extension() is None:
        raise ValueError("the CPU kernel is not built; reinstall qat-toolkit with a C++17 compiler")
    return cpu


def _triton(device: str) -> ModuleType:
    if device != "cuda" and not (device == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
        raise ValueError(f"the 'triton' backend needs a CUDA tensor, not one on {device}")
    try:
        return importlib.import_module("qat.qtypes.kernels.triton")
    except Exception as error:  # a broken install can raise anything
        raise ValueError(f"Triton cannot be imported ({error!r})") from error
