"""`qat info --check`: a device's kernels against the reference, and against the speed of a copy."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

from qat.layers import low_bit
from qat.qtypes import QType
from qat.qtypes.backends import backend_for
from qat.qtypes.fitting import PANEL
from qat.qtypes.kernels import trials
from qat.qtypes.table import FORMATS

HEADER = "kernel", "format", "against the reference", "time over a copy's"
EQUAL = "equal"

_VARIANTS = "int4g32", "uint4g32", "fp8:tensor", "nvfp4:sr", "nvfp4:4over6", "nvfp4:16x16"
_FITTED = "int4g32", "uint4g32", "nvfp4", "mxfp4", "hif4", "q4_k"
_CHECKED = 160  # the side of the square that is compared; the reference is slow


def check_kernels(device: torch.device, side: int) -> Iterator[tuple[str, str, str, str]]:
    """Rows under `HEADER`. Each time is for a square of `side`, beside `clone()` of its input."""
    backend = backend_for(device.type, None)
    kernels = getattr(backend, "triton_launch", backend)  # no fallback may hide a mismatch
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    small, large = trials.values(_CHECKED, dtype), trials.values(side, dtype).to(device)
    for name, desc, build in _cases(dtype):
        kernel = getattr(kernels, name)
        if (problem := trials.problem(kernel, name, build(small), device)) is not None:
            yield name, desc, problem, "-"
            continue
        arguments = trials.moved(build(large), device)
        copied = large if name == "unpack" else arguments[0]
        yield name, desc, EQUAL, f"{_ratio(partial(kernel, *arguments), copied.clone, device):.2f}"


def check_products(device: torch.device) -> Iterator[tuple[str, str]]:
    for qtype in map(QType, ("fp8:tensor", "fp8", "mxfp8", "nvfp4")):
        yield qtype.desc, low_bit.problem(qtype, qtype, device, torch.bfloat16) or "as simulated"


def _cases(
    dtype: torch.dtype,
) -> Iterator[tuple[str, str, Callable[[torch.Tensor], trials.Arguments]]]:
    for desc in (*(name for name in FORMATS if name != "none"), *_VARIANTS):
        fmt = QType(desc).format
        yield (
            "quantize",
            desc,
            partial(trials.for_quantize, fmt=fmt, dim=-1, rotate=False, dtype=dtype),
        )
        if not fmt.stochastic:
            yield "unpack", desc, partial(trials.for_unpack, fmt=fmt, dtype=dtype)
    for desc in _FITTED:
        fmt, has_zero = QType(desc).format, desc in ("uint4g32", "q4_k")
        down = partial(trials.for_quantize, fmt=fmt, dim=0, rotate=True, dtype=dtype)
        yield "quantize", f"{desc}, rotated along tokens", down
        yield "best_factors", desc, partial(trials.for_best_factors, fmt=fmt)
        yield (
            "round_panel",
            desc,
            partial(trials.for_round_panel, fmt=fmt, columns=PANEL, has_zero=has_zero),
        )
    yield "tensor_range", "nvfp4", lambda x: (x, FORMATS["nvfp4"])
    yield "matrix_ranges", "nvfp4", lambda x: (x.view(4, -1, len(x)), FORMATS["nvfp4"])
    yield "keep_mask", "50%", lambda x: (x, len(x) // 2)
    yield "keep_mask", "2:4", lambda x: (x.view(-1, 4), 2)


def _ratio(work: Callable[[], object], copy: Callable[[], object], device: torch.device) -> float:
    def seconds(function: Callable[[], object]) -> float:
        wait = torch.get_device_module(device).synchronize
        function()
        wait()
        start = time.perf_counter()
        for _ in range(1 if device.type == "cpu" else 10):
            function()
        wait()
        return time.perf_counter() - start

    return statistics.median(seconds(work) / seconds(copy) for _ in range(3))
