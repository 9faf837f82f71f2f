"""`qat info --check`: a device's kernels against the reference, and against the speed of a copy."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from qat.layers import low_bit
from qat.layers.scaled_mm import recipe_of
from qat.qtypes import QType
from qat.qtypes.backends import backend_for
from qat.qtypes.fitting import PANEL
from qat.qtypes.kernels import trials
from qat.qtypes.table import FORMATS

HEADER = ("kernel", "format", "against the reference", "time over a copy's")
EQUAL = "equal"

_VARIANTS = ("int4g32", "uint4g32", "fp8:tensor", "nvfp4:sr", "nvfp4:4over6", "nvfp4:16x16")
_GPTQ_FORMATS = ("int4g32", "uint4g32", "nvfp4", "mxfp4", "hif4", "q4_k")
_LEAN_FORMATS = ("int4g32", "nvfp4", "mxfp4", "mxfp8", "int8", "fp8", "fp8:tensor")
_WITH_ZERO_POINTS = ("uint4g32", "q4_k")
_COMPARED_SIDE = 160  # The reference is slow, so the square that is compared with it is small.


class _Case(NamedTuple):
    """One kernel in one format."""

    kernel: str
    label: str
    arguments_for: Callable[[Tensor], trials.Arguments]
    """Makes the kernel's arguments from a square of values."""


def check_kernels(device: torch.device, side: int) -> Iterator[tuple[str, str, str, str]]:
    """Yield rows under `HEADER`. Each time is for a square of `side`, over that of cloning it."""
    backend = backend_for(device.type, None)
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    small = trials.values(_COMPARED_SIDE, dtype)
    large = trials.values(side, dtype).to(device)
    # The launchers are called directly, so that no fallback hides a mismatch.
    general = getattr(backend, "triton_launch", backend)
    cases = [(general, case) for case in _cases(dtype)]
    if hasattr(backend, "lean"):
        cases += [(backend.lean, case) for case in _lean_cases(dtype)]
    for launchers, (name, label, arguments_for) in cases:
        kernel = getattr(launchers, name)
        problem = trials.problem(kernel, name, arguments_for(small), device)
        if problem is not None:
            yield name, label, problem, "-"
            continue
        arguments = trials.moved(arguments_for(large), device)
        copied = arguments[0]
        if name == "unpack":  # Its input is codes, so it is compared with a copy of its output.
            copied = large
        ratio = _time_ratio(partial(kernel, *arguments), copied.clone, device)
        yield name, label, EQUAL, f"{ratio:.2f}"


def check_products(device: torch.device) -> Iterator[tuple[str, str]]:
    """Yield each kind of real low-bit product, and how it compares with the simulation."""
    for qtype in map(QType, ("fp8:tensor", "fp8", "int8", "mxfp8", "nvfp4", "mxfp4")):
        for pair in low_bit.pairs_for(qtype, qtype):
            yield str(pair.left), low_bit.problem(pair, device, torch.bfloat16) or "as simulated"


def _cases(dtype: torch.dtype) -> Iterator[_Case]:
    names = [name for name in FORMATS if name != "none"]
    for desc in (*names, *_VARIANTS):
        fmt = QType(desc).format
        along_rows = partial(trials.for_quantize, fmt=fmt, dim=-1, rotate=False, dtype=dtype)
        yield _Case("quantize", desc, along_rows)
        if not fmt.stochastic:
            yield _Case("unpack", desc, partial(trials.for_unpack, fmt=fmt, dtype=dtype))
    for desc in _GPTQ_FORMATS:
        fmt = QType(desc).format
        along_tokens = partial(trials.for_quantize, fmt=fmt, dim=0, rotate=True, dtype=dtype)
        yield _Case("quantize", f"{desc}, rotated along tokens", along_tokens)
        yield _Case("best_factors", desc, partial(trials.for_best_factors, fmt=fmt))
        has_zero = desc in _WITH_ZERO_POINTS
        panel = partial(trials.for_round_panel, fmt=fmt, columns=PANEL, has_zero=has_zero)
        yield _Case("round_panel", desc, panel)
    yield _Case("tensor_range", "nvfp4", lambda x: (x, FORMATS["nvfp4"]))
    yield _Case("matrix_ranges", "nvfp4", lambda x: (x.view(4, -1, len(x)), FORMATS["nvfp4"]))
    yield _Case("keep_mask", "50%", lambda x: (x, len(x) // 2))
    yield _Case("keep_mask", "2:4", lambda x: (x.view(-1, 4), 2))


def _lean_cases(dtype: torch.dtype) -> Iterator[_Case]:
    yield _Case("tensor_range", "nvfp4, lean", lambda x: (x, FORMATS["nvfp4"]))
    for desc in _LEAN_FORMATS:
        fmt = QType(desc).format
        for dim, axis in ((1, "rows"), (0, "columns")):
            rounding = partial(trials.for_quantize, fmt=fmt, dim=dim, rotate=False, dtype=dtype)
            yield _Case("quantize", f"{desc}, lean, along {axis}", rounding)
            if recipe_of(QType(desc)) is not None:
                encoding = partial(trials.for_encode_operand, fmt=fmt, dim=dim)
                yield _Case("encode_operand", f"{desc}, along {axis}", encoding)
        if not fmt.elementwise:
            yield _Case("pack", desc, partial(trials.for_pack, fmt=fmt))
            adapting = partial(trials.for_quantize_adapted, fmt=fmt, dtype=dtype)
            yield _Case("quantize_adapted", desc, adapting)


def _time_ratio(
    work: Callable[[], object], copy: Callable[[], object], device: torch.device
) -> float:
    return statistics.median(_seconds(work, device) / _seconds(copy, device) for _ in range(3))


def _seconds(function: Callable[[], object], device: torch.device) -> float:
    """Time a function after one call to warm up. On an accelerator, one call is too short."""
    calls = 1 if device.type == "cpu" else 10
    synchronize = torch.get_device_module(device).synchronize
    function()
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        function()
    synchronize()
    return time.perf_counter() - start
