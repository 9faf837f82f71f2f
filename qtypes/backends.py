"""The choice of backend for a tensor: the reference, the C++ kernel or the Triton kernels.

A backend is a module with the functions of `reference.py`, and gives the same bits as it does.
It may leave out those that are called through `ops.kernel_for`.
"""

import importlib
import logging
import os
from functools import cache
from types import ModuleType

from qat.qtypes import reference
from qat.qtypes.kernels import cpu

logger = logging.getLogger(__name__)

BACKENDS = ("reference", "cpu", "triton")
_DEFAULT_BACKENDS = {"cpu": "cpu", "cuda": "triton"}  # by device type


@cache
def backend_for(device: str, requested: str | None) -> ModuleType:
    """Return the `requested` backend, or else the fastest one for this type of device.

    A requested backend that cannot run raises ValueError. An automatic choice falls back to the
    reference instead, and logs that once.
    """
    name = requested or _DEFAULT_BACKENDS.get(device, "reference")
    if name == "reference":
        return reference
    try:
        if name == "cpu":
            return _load_cpu_backend(device)
        return _load_triton_backend(device)
    except ValueError as error:
        if requested:
            raise
        logger.warning("Using the slower reference quantizer: %s.", error)
        return reference


def _load_cpu_backend(device: str) -> ModuleType:
    if device != "cpu":
        raise ValueError(f"the 'cpu' backend cannot quantize a tensor on {device}")
    if cpu.extension() is None:
        raise ValueError("the CPU kernel is not built; reinstall qat-toolkit with a C++17 compiler")
    return cpu


def _load_triton_backend(device: str) -> ModuleType:
    interpreted = device == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if device != "cuda" and not interpreted:
        raise ValueError(f"the 'triton' backend needs a CUDA tensor, not one on {device}")
    try:
        return importlib.import_module("qat.qtypes.kernels.triton")
    except Exception as error:  # a broken install can raise anything
        raise ValueError(f"Triton cannot be imported ({error!r})") from error
