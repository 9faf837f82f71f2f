"""The Triton kernels: on a GPU where there is one, in the interpreter, and through the compiler.

The interpreter is chosen when Triton is imported, so this file runs itself in a new process.
"""

import itertools
import logging
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_structure

import qat
from qat.qtypes import reference
from qat.qtypes.blocks import layout_of
from qat.qtypes.elements import E4M3, E5M2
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


def agree_lean(name, arguments, device, case):
    """Assert that the lean kernel `name` gives the reference's bits, the signs of zeros too."""
    from qat.qtypes.kernels import triton_lean_launch

    actual = getattr(triton_lean_launch, name)(*trials.moved(arguments, device))
    expected = getattr(reference, name)(*arguments)
    assert tree_structure(actual) == tree_structure(expected)
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        try:
            if theirs is not None:
                assert_same_bits(ours.cpu(), theirs)
        except AssertionError as error:
            raise AssertionError(f"{name}: {case}") from error


def of_every_kind(dtype, fmt, cols):
    """Yield matrices that together hold each kind of value. A tensor scale needs them apart."""
    parts = [awkward(kind, (32, cols), dtype) for kind in KINDS]
    yield torch.cat(parts)
    if fmt.has_tensor_scale:
        yield torch.cat(parts[:2])
        yield parts[KINDS.index("tiny")]


def encode_arguments(x, fmt, dim, has_ranges, rotate=False):
    amax = ranges = seed = None
    if fmt.has_tensor_scale:
        amax = reference.tensor_range(x, fmt, dim, rotate)
    if has_ranges and not fmt.elementwise:
        ranges = as_searched(x, fmt, dim)
    if fmt.stochastic:
        seed = torch.tensor([2**31 - 9, 6])
    return x, fmt, dim, amax, ranges, seed


def check_the_lean_quantizer(device):
    """Each covered format meets every kind of value on both axes, and is packed."""
    from qat.qtypes.kernels import triton_lean_launch as lean

    covered = [desc for desc in DESCRIPTORS if lean.covers(qat.QType(desc).format)]
    assert {"int4g32", "nvfp4", "mxfp4", "fp8", "int8", "nvfp4:sr"} <= set(covered)
    for number, desc in enumerate(covered):
        fmt = qat.QType(desc).format
        for dim in (-1, 0):
            dtype = DTYPES[(number + dim) % 3]
            for x in of_every_kind(dtype, fmt, 60 + number % 2):
                if lean.plan_for(x.shape, fmt, dim) is None:
                    assert desc == "int5g20:fp16"
                    continue
                arguments = encode_arguments(x, fmt, dim, has_ranges=(number // 2 + dim) % 2)
                case = (desc, dim, dtype)
                agree_lean("quantize", (*arguments, False, DTYPES[number % 3]), device, case)
                if lean.has_byte_codes(fmt) and not fmt.elementwise and (dim or number % 4 == 0):
                    agree_lean("pack", arguments, device, case)

    stack = awkward("normal", (3, 32, 300)) * torch.tensor([1, 30, 0.01])[:, None, None]
    fmt = qat.QType("nvfp4:sr").format
    for dim, rotate in ((-1, False), (-2, True)):
        amax = reference.matrix_ranges(stack, fmt)
        arguments = (stack, fmt, dim, amax, None, torch.tensor([3, 4]), rotate, torch.bfloat16)
        agree_lean("quantize", arguments, device, ("stack", dim))


def check_the_lean_amax(device):
    for number, kind in enumerate(KINDS):
        x = awkward(kind, (2, 48, 272), DTYPES[number % 3])
        for dim, rotate in ((-1, False), (-1, True), (1, True)):
            arguments = (x, qat.QType("nvfp4").format, dim, rotate)
            agree_lean("tensor_range", arguments, device, (kind, dim, rotate))


def check_quotients_beside_ties(device):
    """The lean kernel divides by a reciprocal, which must not move a value across a tie."""
    ranges = torch.rand(256, 1, generator=torch.Generator().manual_seed(0)) + 1
    ties = (torch.arange(-8, 8) + 0.5) * (ranges / 7.5)
    x = torch.cat([(ties.view(torch.int32) + ulps).view(torch.float32) for ulps in range(-2, 3)], 1)
    arguments = (x, qat.QType("int4").format, -1, None, ranges, None, False, x.dtype)
    agree_lean("quantize", arguments, device, "ties")


def check_operands(device):
    for dtype in DTYPES:
        agree_lean("scale_sums", trials.for_scale_sums((40, 300), dtype), device, dtype)
    descs = ("fp8", "fp8e5m2:tensor", "int8", "int8sym:sr", "mxfp8", "mxfp4", "mxfp4:rceil:sr")
    for number, desc in enumerate((*descs, "nvfp4", "nvfp4:sr", "nvfp4:16x16")):
        fmt = qat.QType(desc).format
        carriers = [None]
        if desc.startswith("mxfp4"):
            carriers += [E4M3, E5M2]
        for dim, carrier in itertools.product((0, 1), carriers):
            rotate = desc == "nvfp4:sr"
            samples = [awkward("normal", (64, 160), DTYPES[number % 3])]
            if not rotate:
                samples += of_every_kind(DTYPES[(number + dim) % 3], fmt, 96)
            for x in samples:
                arguments = encode_arguments(x, fmt, dim, dim == 1 and not fmt.stochastic, rotate)
                if arguments[4] is not None:
                    arguments[4].abs_()
                case = (desc, dim, carrier, x.shape, x.dtype)
                agree_lean("encode_operand", (*arguments, rotate, carrier), device, case)


def check_adapting(device):
    for desc in ("uint4g32", "q4_0", "nf4", "hif4"):
        x = awkward("normal", (9, 70))
        agree(
            "quantize_adapted",
            trials.for_quantize_adapted(x, qat.QType(desc).format, x.dtype),
            device,
        )
    for number, desc in enumerate(("int4g32", "nvfp4", "mxfp4:32x32", "int8")):
        fmt = qat.QType(desc).format
        weight = trials.whole_numbers((40, 200), DTYPES[number % 3])
        grad = trials.whole_numbers((40, 200), DTYPES[number % 2], seed=1)
        layout = layout_of(weight.shape, fmt, -1)
        for has_update in (False, True):
            case = (desc, has_update)
            arguments = trials.for_quantize_adapted(weight, fmt, grad.dtype, True, True, has_update)
            agree_lean("quantize_adapted", arguments, device, case)
            adaptation = arguments[4]
            agree_lean("adapt", (weight, layout, adaptation, torch.float32), device, case)
            dtype = (grad.dtype, None)[number == 3]
            agree_lean("adapted_gradients", (grad, weight, layout, adaptation, dtype), device, case)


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
    check_a_batch_of_panels(device)


def check_a_batch_of_panels(device):
    """The solver's panels are slices of wider matrices."""
    from qat.qtypes.kernels import triton_launch

    batch = trials.values(20).view(2, 10, 20)
    arguments = trials.for_round_panel(batch, qat.QType("uint4").format, 6, True)
    agree("round_panel", arguments, device)
    expected, found = (list(trials.moved(arguments, where)) for where in ("cpu", device))
    for index in (0, 1, 3, 4):
        found[index] = found[index].repeat(1, 3, 1)[:, 6:12]
    triton_launch.round_panel(*found)
    for matrix in range(2):
        reference.round_panel(*(tensor[matrix] for tensor in expected[:5]), expected[5])
    same([tensor.cpu() for tensor in found[:2]], expected[:2])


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

    # A lean kernel that fails hands over to the general one.
    original_quantize = kernels.lean.quantize
    kernels.lean.quantize = lambda x, *_: x
    actual = kernels.quantize(x, qat.QType("int4g16").format, -1, None, None, None, False, x.dtype)
    assert_same_bits(actual, qat.fake_quantize(x, "int4g16"))
    assert len(records) == 2
    kernels.lean.quantize = original_quantize


def check_layers_on_the_backend():
    """Adapters, packing and real products pass their first-use checks, and match the CPU's."""
    from qat.qtypes.kernels import triton as kernels

    def step(spec, mode):
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(96, 64))
        qat.prepare(net, spec)
        if mode == "real":
            qat.set_low_bit_products(net)
        else:
            qat.add_adapters(net, mode, rank=20)
            for parameter in net[0].quantizer.adapter.parameters():
                torch.nn.init.normal_(parameter, std=0.03)
        x = torch.randn(40, 96, requires_grad=True)
        y = net(x)
        trained = [parameter for parameter in net.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad(y, [x, *trained], torch.randn(y.shape))
        qat.merge_adapters(net)
        same(net(x), y)
        same(net[0].pack("weight")[0].unpack(), net[0].rounded())
        return y, *gradients

    kernels._passed_check.clear()
    for spec, mode in (
        (qat.LayerSpec("nvfp4"), "lora"),
        (qat.LayerSpec("uint4g32"), "lora"),
        (qat.LayerSpec("q4_0"), "scales"),
        (qat.LayerSpec("fp8:tensor", "fp8:tensor", "fp8e5m2:tensor"), "real"),
        (qat.LayerSpec("int8", "int8", "int8", dx_weight="int8", dw_input="int8"), "real"),
        (qat.LayerSpec("mxfp4", "mxfp4", "mxfp4:sr", dw_input="mxfp4", hadamard=True), "real"),
    ):
        expected = step(spec, mode)
        with (
            mock.patch("qat.qtypes.ops.backend_for", lambda *_: kernels),
            mock.patch("qat.layers.adapter._LEAST_FUSED_ON_CPU", 0),
        ):
            torch.testing.assert_close(step(spec, mode), expected, rtol=1e-4, atol=1e-4)
    assert all(kernels._passed_check.values())
    lean_jobs = {name for module, name, *_ in kernels._passed_check if module is kernels.lean}
    assert len(lean_jobs) == 8, lean_jobs


def check_offsets_past_two_to_the_31():
    """Only the last program runs, so only the last pages of these tensors ever exist."""
    from triton.runtime.interpreter import interpreter_builder as interpreter

    from qat.qtypes.kernels import triton_launch
    from qat.qtypes.kernels import triton_lean_launch as lean

    original_run = triton_launch.run
    original_set_grid_idx = interpreter.set_grid_idx

    def last_only(kernel, grid, *arguments, **constants):
        last = tuple(size - 1 for size in (*grid, 1, 1)[:3])
        interpreter.set_grid_idx = lambda *_: setattr(interpreter, "grid_idx", last)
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
    lean.run = last_only
    same(
        lean.quantize(x, fmt, -1, None, None, None, False, x.dtype)[-1, -256:],
        qat.fake_quantize(row, "mxfp4")[-256:],
    )
    lean.run = original_run
    small = qat.pack(row, "mxfp4")
    parts = {}
    for name, part in small.parts.items():
        parts[name] = torch.empty(len(x) * len(part), dtype=part.dtype)
        parts[name][-len(part) :] = part
    large = qat.PackedTensor(small.qtype, x.shape, x.dtype, -1, parts)
    same(triton_launch.unpack(*large.streams(), x.dtype)[0, -1, -64:], small.unpack()[-64:])
    triton_launch.run = original_run
    interpreter.set_grid_idx = original_set_grid_idx


CHECKS = [
    check_quantizing,
    check_the_lean_quantizer,
    check_the_lean_amax,
    check_quotients_beside_ties,
    check_operands,
    check_adapting,
    check_stacks,
    check_unpacking,
    check_fitting,
    check_selection,
]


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


def lean_launches(number):
    """Yield the names and arguments of third `number` of the lean kernels' jobs."""
    x = trials.values(128, torch.bfloat16)
    fmt = qat.QType(("int4g32", "mxfp4", "nvfp4")[number]).format
    yield "quantize", trials.for_quantize(x, fmt, -(number % 2), False, x.dtype)
    adapted = trials.for_quantize_adapted(x, fmt, x.dtype, has_update=True)
    if number == 0:
        yield "pack", trials.for_pack(x, fmt)
        yield "adapted_gradients", (x, x, layout_of(x.shape, fmt, -1), adapted[4], x.dtype)
    elif number == 1:
        yield "encode_operand", trials.for_encode_operand(x, fmt, 0, carrier=E4M3)
        yield "quantize_adapted", adapted
    else:
        yield "encode_operand", trials.for_encode_operand(x, fmt, 0, rotate=True)
        yield "scale_sums", trials.for_scale_sums(x.shape, x.dtype)


@pytest.mark.parametrize("number, architecture", list(enumerate([80, 90, 100])))
def test_compiles_to_exact_instructions(number, architecture, monkeypatch):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    from qat.qtypes.kernels import triton_launch, triton_lean_launch

    target = GPUTarget("cuda", architecture, 32)
    backend = make_backend(target)
    compiled = []

    def compile_only(kernel, grid, *arguments, **constants):
        """Specialize the kernel on its arguments as a launch does, and compile it."""
        constants |= triton_launch.OPTIONS
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *source = kernel._pack_args(backend, constants, *bind(*arguments, **constants))
        compiled.append(triton.compile(ASTSource(kernel, *source), target, vars(options)))

    for module, jobs in ((triton_launch, launches), (triton_lean_launch, lean_launches)):
        monkeypatch.setattr(module, "run", compile_only)
        for name, arguments in jobs(number):
            getattr(module, name)(*arguments)
            code = compiled[-1].asm
            assert code["cubin"]
            for inexact in (".ftz", "div.full", "div.approx", "e4m3", "e2m1x2", ".f64", "tf32"):
                assert inexact not in code["ptx"], (name, inexact)
            if "math.fma" not in code["ttir"] and "tt.dot" not in code["ttir"]:
                assert "fma.rn.f32" not in code["ptx"], name
    assert len(compiled) == 12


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
    check_layers_on_the_backend()
    check_offsets_past_two_to_the_31()
    sys.stdout.write("checked")
