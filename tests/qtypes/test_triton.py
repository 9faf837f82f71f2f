"""The Triton kernel: on a GPU where there is one, in the interpreter, and through the compiler.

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
from qat.qtypes.blocks import kernel_layout, layout_of
from samples import DESCRIPTORS, DTYPES, KINDS, assert_same_bits, awkward

triton = pytest.importorskip("triton")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def compare_with_reference(device):
    from qat.qtypes.kernels import triton as kernels

    count = 0
    for number, desc in enumerate(DESCRIPTORS):
        fmt = qat.QType(desc).format
        if not kernels.covers(torch.ones(1, 1), fmt, -1, torch.float32):
            assert desc.startswith(("nf4", "q4_0", "q8_0", "ternary", "nvfp4:4over6"))
            continue
        for index, kind in enumerate(KINDS):
            dtype, dim, rotate = DTYPES[(index + number) % 3], -1 - index % 2, index in (0, 1)
            x = awkward(kind, (32, 80) if rotate else (2, 35, 70), dtype)
            whole = reference.tensor_range(x, fmt, dim, rotate) if fmt.has_tensor_scale else None
            ranges = None
            if kind == "wide" and not fmt.elementwise:
                ranges = 0.9 * fmt.rule.ranges(layout_of(x.shape, fmt, dim).split(x.float()), fmt)
            seed = torch.tensor([2**31 - 9, 6]) if fmt.stochastic else None
            arguments = (x, fmt, dim, whole, ranges, seed, rotate, dtype)
            moved = [a.to(device) if isinstance(a, torch.Tensor) else a for a in arguments]
            try:
                assert_same_bits(kernels.launch(*moved).cpu(), reference.quantize(*arguments))
                if desc == "nvfp4":
                    assert_same_bits(kernels.measure(moved[0], dim, rotate).cpu(), whole)
            except AssertionError as error:
                raise AssertionError(f"{desc} on {kind} {dtype} along {dim}") from error
            count += 1
    x = awkward("normal", (40, 40))
    assert_same_bits(
        qat.fake_quantize(x.to(device), "nvfp4", backend="triton").cpu(),
        qat.fake_quantize(x, "nvfp4"),
    )
    return count


def check_the_fallback():
    from qat.qtypes.kernels import triton as kernels

    x, cases = awkward("normal", (8, 64)), (("mxfp4", False), ("hif4", True))
    records = []
    logging.getLogger(kernels.__name__).addFilter(records.append)
    for desc, broken in cases:
        if broken:
            kernels.launch = lambda x, *_: x
        for _ in range(2):
            found = kernels.quantize(
                x, qat.QType(desc).format, -1, None, None, None, False, x.dtype
            )
            assert_same_bits(found, qat.fake_quantize(x, desc))
        assert len(records) == broken


def test_equal_bits_in_the_interpreter_and_fallback_on_a_mismatch():
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, __file__], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert int(done.stdout) > 250


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(
    "desc, dim, rotate, pointer",
    [
        ("mxfp4", -1, False, "*i16"),
        ("nvfp4:sr", 0, True, "*i16"),
        ("nvfp4:16x16", -1, False, "*fp32"),
        ("hif4", -1, False, "*fp16"),
        ("hif8:tensor", 0, False, "*fp32"),
        ("uint4g32", 0, False, "*fp32"),
        ("fp8", -1, False, "*i16"),
    ],
)
def test_compiles_to_exact_instructions(architecture, desc, dim, rotate, pointer):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from qat.qtypes.kernels import triton as kernels

    fmt = qat.QType(desc).format
    layout = kernel_layout((1024, 1024), fmt, dim, rotate)[0]
    constants = kernels.constants(fmt, layout, rotate, torch.bfloat16) | {"block_ranges": None}
    constants |= {} if fmt.has_tensor_scale else {"whole_range": None}
    constants |= {} if fmt.stochastic else {"seed": None}
    types = {"source": pointer, "target": pointer, "whole_range": "*fp32", "seed": "*i64"}
    names = kernels.quantize_kernel.arg_names
    signature = {
        name: "constexpr" if name in constants else types.get(name, "i64") for name in names
    }
    source = ASTSource(kernels.quantize_kernel, signature, constants)
    compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), kernels.OPTIONS)
    assert compiled.asm["cubin"]
    for inexact in (".ftz", "div.full", "div.approx", "fma.rn.f32", "e4m3", "e2m1"):
        assert inexact not in compiled.asm["ptx"]


@needs_gpu
def test_equal_bits_on_a_gpu():
    assert compare_with_reference("cuda") > 250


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
    sys.stdout.write(str(compare_with_reference("cpu")))
    check_the_fallback()
