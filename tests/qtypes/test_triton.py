"""The Triton kernels: on a GPU where there is one, in the interpreter, and through the compiler.

The interpreter is chosen when Triton is imported, so this file runs itself in a new process.
"""

import logging
import os
import subprocess
import sys

import pytest
import torch

import qat
from qat.qtypes import reference
from qat.qtypes.kernels import trials
from samples import DESCRIPTORS, DTYPES, KINDS, SEARCHED, as_searched, assert_same_bits, awkward
from tiny import same

triton = pytest.importorskip("triton")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def agree(name, arguments, device):
    """Assert that the Triton kernel `name` gives the reference's bits on these arguments."""
    from qat.qtypes.kernels import triton_launch

    problem = trials.problem(getattr(triton_launch, name), name, arguments, torch.device(device))
    assert problem is None, (name, problem, arguments)


def check_quantizing(device):
    """Every descriptor meets every kind of value, while dtypes and axes take turns."""
    from qat.qtypes.kernels import triton_launch

    for number, desc in enumerate(DESCRIPTORS):
        fmt = qat.QType(desc).format
        for index, kind in enumerate(KINDS):
            dtype = DTYPES[(index + number) % 3]
            dim = -1 - index % 2
            rotate = index < 2
            shape = {-1: (2, 9, 70), -2: (2, 35, 9)}[dim]
            if rotate:
                shape = (16, 80)
            x = awkward(kind, shape, dtype)
            amax = ranges = seed = None
            if fmt.has_tensor_scale:
                amax = reference.tensor_range(x, fmt, dim, rotate)
            if kind == "wide" and not fmt.elementwise:
                ranges = as_searched(x, fmt, dim)
            if fmt.stochastic:
                seed = torch.tensor([2**31 - 9, 6])
            arguments = (x, fmt, dim, amax, ranges, seed, rotate, dtype)
            actual = triton_launch.quantize(*trials.moved(arguments, device)).cpu()
            try:
                assert_same_bits(actual, reference.quantize(*arguments))
            except AssertionError as error:
                raise AssertionError(f"{desc} on {kind} {dtype} along {dim}") from error
            if desc == "nvfp4":
                agree("tensor_range", (x, fmt, dim, rotate), device)
    x = awkward("normal", (40, 40))
    same(
        qat.fake_quantize(x.to(device), "nvfp4", backend="triton").cpu(),
        qat.fake_quantize(x, "nvfp4"),
    )


def check_stacks(device):
    stack = awkward("normal", (3, 20, 40)) * torch.tensor([1, 30, 0.01])[:, None, None]
    agree("matrix_ranges", (stack, qat.QType("nvfp4").format), device)
    for desc, dim in (("nvfp4:sr", -1), ("nvfp4", -2), ("uint3:tensor", -1)):
        fmt = qat.QType(desc).format
        amax = reference.matrix_ranges(stack, fmt)
        ranges = seed = None
        if fmt.stochastic:
            ranges = torch.rand(3, 20, 3) * amax[:, None]
            seed = torch.tensor([3, 4])
        agree("quantize", (stack, fmt, dim, amax, ranges, seed, False, torch.float32), device)


def check_unpacking(device):
    for number, desc in enumerate(DESCRIPTORS):
        kind = "wide"
        if number % 2 and "tensor" not in desc:  # an integer under a tensor scale has no NaN
            kind = "broken"
        dim = 0 if number % 5 == 0 else 1
        packed = qat.pack(awkward(kind, (3, 300))[:, : 300 - number], desc, dim)
        agree("unpack", (*packed.streams(), DTYPES[number % 3]), device)


def check_fitting(device):
    for desc in SEARCHED:
        agree(
            "best_factors",
            trials.for_best_factors(trials.values(40), qat.QType(desc).format),
            device,
        )
    for desc, columns, has_zero in (
        ("int4", 33, False),
        ("nvfp4", 8, False),
        ("q4_k", 20, True),
        ("fp8", 5, False),
    ):
        fmt = qat.QType(desc).format
        arguments = trials.for_round_panel(trials.values(40), fmt, columns, has_zero)
        agree("round_panel", arguments, device)


def check_selection(device):
    for number, kind in enumerate(KINDS):
        for width, drop in ((4, 2), (70, 33)):
            agree("keep_mask", (awkward(kind, (5, width), DTYPES[number % 3]), drop), device)


def check_the_fallback():
    """A kernel that fails its check is logged once, and the reference runs in its place."""
    from qat.qtypes.kernels import triton as kernels
    from qat.qtypes.kernels import triton_launch

    x = awkward("normal", (8, 64))
    original_quantize = triton_launch.quantize
    records = []
    logging.getLogger(kernels.__name__).addFilter(records.append)
    packed = qat.pack(x, "q4_k")
    same(kernels.unpack(*packed.streams(), x.dtype)[0], packed.unpack())
    same(kernels.keep_mask(x, 9), reference.keep_mask(x, 9))
    same(kernels.tensor_range(x, qat.QType("nvfp4").format), x.abs().max()[None])
    for desc, broken in (("mxfp4", False), ("hif4", True)):
        if broken:
            triton_launch.quantize = lambda x, *_: x
        for _ in range(2):
            actual = kernels.quantize(
                x, qat.QType(desc).format, -1, None, None, None, False, x.dtype
            )
            assert_same_bits(actual, qat.fake_quantize(x, desc))
        assert len(records) == broken
    triton_launch.quantize = original_quantize


def check_offsets_past_two_to_the_31():
    """Only the last program runs, so only the last pages of these tensors ever exist."""
    from triton.runtime.interpreter import interpreter_builder as interpreter

    from qat.qtypes.kernels import triton_launch

    original_run = triton_launch.run
    original_set_grid_idx = interpreter.set_grid_idx

    def last_only(kernel, grid, *arguments, **constants):
        interpreter.set_grid_idx = lambda *_: setattr(interpreter, "grid_idx", (grid[0] - 1, 0, 0))
        original_run(kernel, (1,), *arguments, **constants)

    triton_launch.run = last_only
    fmt = qat.QType("mxfp4").format
    row = awkward("normal", (2048,), torch.bfloat16)
    x = torch.empty(2**20 + 1, 2048, dtype=torch.bfloat16)
    x[-1] = row
    same(
        triton_launch.quantize(x, fmt, -1, None, None, None, False, x.dtype)[-1],
        qat.fake_quantize(row, "mxfp4"),
    )
    same(triton_launch.tensor_range(x, fmt), row.abs().max().float()[None])
    same(triton_launch.keep_mask(x, 9)[-1], reference.keep_mask(row, 9))
    small = qat.pack(row, "mxfp4")
    parts = {}
    for name, part in small.parts.items():
        parts[name] = torch.empty(len(x) * len(part), dtype=part.dtype)
        parts[name][-len(part) :] = part
    large = qat.PackedTensor(small.qtype, x.shape, x.dtype, -1, parts)
    same(triton_launch.unpack(*large.streams(), x.dtype)[0, -1, -64:], small.unpack()[-64:])
    triton_launch.run = original_run
    interpreter.set_grid_idx = original_set_grid_idx


CHECKS = [check_quantizing, check_stacks, check_unpacking, check_fitting, check_selection]


def test_equal_bits_in_the_interpreter_and_fallback_on_a_mismatch():
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, __file__], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout == "checked"


def launches(number):
    """Yield every kernel's name and arguments, for third `number` of the formats."""
    x = trials.values(128)

    def formats(*descs):
        return [qat.QType(desc).format for desc in descs[number::3]]

    quantized = (
        "mxfp4",
        "nvfp4:sr",
        "nvfp4:16x16",
        "hif4",
        "hif8:tensor",
        "uint4g32",
        "fp8",
        "q4_0",
        "q4_k",
        "nf4:sr",
        "ternary",
        "nvfp4:4over6",
    )
    for index, fmt in enumerate(formats(*quantized)):
        dtype = DTYPES[index % 3]
        yield "quantize", trials.for_quantize(x.to(dtype), fmt, -(index % 2), fmt.stochastic, dtype)
    for fmt in formats("q4_k", "hif4", "uint3g32"):
        yield "unpack", trials.for_unpack(x, fmt, torch.bfloat16)
        yield "best_factors", trials.for_best_factors(x, fmt)
        yield "round_panel", trials.for_round_panel(x, fmt, 128, bool(number))
        yield "tensor_range", (x, fmt)
    yield "keep_mask", (x, 9)


@pytest.mark.parametrize("number, architecture", list(enumerate([80, 90, 100])))
def test_compiles_to_exact_instructions(number, architecture, monkeypatch):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from qat.qtypes.kernels import triton_launch

    pointer_types = {
        torch.float32: "*fp32",
        torch.float16: "*fp16",
        torch.bfloat16: "*i16",
        torch.uint8: "*u8",
        torch.int32: "*i32",
        torch.int64: "*i64",
    }
    compiled = []

    def compile_only(kernel, grid, *arguments, **constants):
        signature = dict.fromkeys(kernel.arg_names, "constexpr")
        for name, value in zip(kernel.arg_names, arguments, strict=False):
            if value is None:
                constants[name] = None
            elif isinstance(value, torch.Tensor):
                signature[name] = pointer_types[value.dtype]
            else:
                signature[name] = "i32"
        target = GPUTarget("cuda", architecture, 32)
        compiled.append(
            triton.compile(ASTSource(kernel, signature, constants), target, triton_launch.OPTIONS)
        )

    monkeypatch.setattr(triton_launch, "run", compile_only)
    for name, arguments in launches(number):
        getattr(triton_launch, name)(*arguments)
        assert compiled[-1].asm["cubin"]
        for inexact in (".ftz", "div.full", "div.approx", "fma.rn.f32", "e4m3", "e2m1x2", ".f64"):
            assert inexact not in compiled[-1].asm["ptx"], (name, inexact)
    assert len(compiled) == 9


@needs_gpu
@pytest.mark.parametrize("check", CHECKS)
def test_equal_bits_on_a_gpu(check):
    check("cuda")


@needs_gpu
def test_nothing_waits_for_the_gpu():
    x = torch.randn(256, 256, device="cuda")
    qat.fake_quantize(x, "nvfp4:sr")
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = qat.fake_quantize(x, "nvfp4:sr")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert y.isfinite().all()


if __name__ == "__main__":
    for check in CHECKS:
        check("cpu")
    check_the_fallback()
    check_offsets_past_two_to_the_31()
    sys.stdout.write("checked")
