"""What holds for every format, and that the C++ kernel gives the reference's bits."""

import dataclasses
import itertools
import pickle

import pytest
import scipy.linalg
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qat
from qat.qtypes import backends, hadamard, reference
from qat.qtypes.kernels import cpu, trials
from qat.qtypes.ops import keep_mask
from qat.qtypes.sums import mean_magnitude
from samples import DESCRIPTORS, DTYPES, KINDS, SEARCHED, as_searched, assert_same_bits, awkward
from tiny import close, same

SHAPES = st.lists(st.sampled_from([0, 1, 2, 7, 16, 33, 64, 130]), max_size=3).filter(
    lambda shape: torch.Size(shape).numel() < 20000
)
CASES = st.tuples(st.sampled_from(KINDS), SHAPES, st.sampled_from(DTYPES), st.integers(0, 99))


def seeded(function, *args, **kwargs):
    torch.manual_seed(0)
    return function(*args, **kwargs)


def axis(x, desc, pick):
    """Turn any number into an axis of `x` along which the format's blocks can run."""
    choices = min(max(x.ndim, 1), 3)
    if qat.QType(desc).format.block[0] > 1:  # tiles lie in the last two axes
        choices = min(choices, 2)
    return -1 - pick % choices


def assert_cpu_quantizes_as_the_reference(x, fmt, dim, ranges, rotate, dtype):
    amax = seed = None
    if fmt.has_tensor_scale:
        amax = reference.tensor_range(x, fmt, dim, rotate)
        same(cpu.tensor_range(x, fmt, dim, rotate), amax)
    if fmt.stochastic:
        seed = torch.tensor([5, 6])
    arguments = (x, fmt, dim, amax, ranges, seed, rotate, dtype)
    assert_same_bits(cpu.quantize(*arguments), reference.quantize(*arguments))


@pytest.mark.parametrize("desc", DESCRIPTORS)
@settings(max_examples=25)
@given(case=CASES, pick=st.integers(0, 2))
def test_backends_and_packing_agree(desc, case, pick):
    x = awkward(*case)
    before = x.clone()
    dim = axis(x, desc, pick)
    expected = seeded(qat.fake_quantize, x, desc, dim, backend="reference")
    assert_same_bits(seeded(qat.fake_quantize, x, desc, dim, backend="cpu"), expected)
    same(x, before)
    assert not (expected.isfinite() & ~x.isfinite()).any()
    if x.isfinite().all():
        assert expected.isfinite().all()
    elif "int" in desc and "tensor" in desc:
        with pytest.raises(ValueError, match="no code"):
            qat.pack(x, desc, dim)
        return
    same(seeded(qat.pack, x, desc, dim).unpack(), expected)


@pytest.mark.parametrize("build", cpu.builds())
@pytest.mark.parametrize("rotate", [False, True])
def test_every_build_with_threads_rotation_and_given_ranges(build, rotate, monkeypatch):
    monkeypatch.setattr(cpu, "extension", lambda: cpu.builds()[build])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    x = awkward("wide", (208, 320))
    for desc in DESCRIPTORS:
        fmt = qat.QType(desc).format
        for dim in (0, -1):
            ranges = None
            if not rotate and not fmt.elementwise:
                ranges = as_searched(x, fmt, dim)
            assert_cpu_quantizes_as_the_reference(x, fmt, dim, ranges, rotate, torch.bfloat16)


@pytest.mark.parametrize("build", cpu.builds())
@pytest.mark.parametrize("kind", KINDS)
def test_whole_blocks_with_and_without_a_few_awkward_ones(build, kind, monkeypatch):
    """Long runs of whole blocks take the kernel's direct way, and must leave it where needed."""
    monkeypatch.setattr(cpu, "extension", lambda: cpu.builds()[build])
    x = awkward("ties", (128, 1088))
    x[:64] = awkward("normal", (64, 1088))
    x[70:73] = awkward(kind, (3, 1088))
    x[:, 1050:] = awkward(kind, (128, 38))
    pairs = [(DTYPES[0], DTYPES[0]), (DTYPES[0], DTYPES[1]), (DTYPES[1], DTYPES[1])]
    formats = ("mxfp4", "mxfp8:rceil:sr", "mxint8", "nvfp4", "nvfp4:sr", "hif4", "hifx2", "int4g32")
    for desc, dim, (source, target) in itertools.product((*formats, "fp8"), (0, -1), pairs):
        fmt = qat.QType(desc).format
        assert_cpu_quantizes_as_the_reference(x.to(source), fmt, dim, None, False, target)


@pytest.mark.parametrize("build", cpu.builds())
def test_every_build_unpacks_multiplies_searches_and_compensates(build, monkeypatch):
    monkeypatch.setattr(cpu, "extension", lambda: cpu.builds()[build])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)

    def agree(name, arguments):
        assert trials.problem(getattr(cpu, name), name, arguments, torch.device("cpu")) is None

    for desc, width in itertools.product(DESCRIPTORS, (512, 200, 333)):
        weight = awkward("normal", (130, width))
        x = awkward("normal", (3, width), seed=1)
        packed = qat.pack(weight, desc)
        agree("unpack", (*packed.streams(), torch.bfloat16))
        for tokens in (x, x[:1]):
            close(cpu.multiplier(*packed.streams())(tokens), tokens @ packed.unpack().T)
    for desc in SEARCHED:
        x = trials.values(150)
        fmt = qat.QType(desc).format
        agree("best_factors", trials.for_best_factors(x, fmt))
        agree("round_panel", trials.for_round_panel(x, fmt, 128, "u" in desc))


def test_parts_that_are_too_short_are_refused():
    packed = qat.pack(awkward("normal", (8, 256)), "q4_k")
    for name, part in packed.parts.items():
        with pytest.raises(ValueError, match="do not fit"):
            dataclasses.replace(packed, parts=packed.parts | {name: part[:-1]}).unpack()


@pytest.mark.parametrize("kind", KINDS[:-1])
@pytest.mark.parametrize("width", [1, 32, 77, 4096])
def test_the_mean_magnitude_is_that_of_float64(kind, width):
    x = awkward(kind, (64, width))
    expected = x.abs().double().mean(-1, keepdim=True).float()
    torch.testing.assert_close(mean_magnitude(x), expected, rtol=0, atol=2e-45)


@pytest.mark.parametrize("desc", DESCRIPTORS)
def test_packed_size_is_the_stated_bits(desc):
    qtype = qat.QType(desc)
    x = awkward("normal", (32, 1280))
    row_scale_bytes = 0
    if qtype.format.span == "row":  # `bits` leaves out an fp32 scale and a zero point
        row_scale_bytes = 5 * len(x)
    assert 0 <= qat.pack(x, qtype).nbytes - qtype.bits * x.numel() / 8 <= row_scale_bytes + 8


@pytest.mark.parametrize(
    "desc", ["nvfp4:sr", "mxfp4:rceil:sr", "int4g32:sr", "hif4:sr", "hif8:sr", "nf4:sr"]
)
def test_stochastic_rounding_is_unbiased_fresh_and_repeatable(desc):
    row = awkward("normal", (64,)).clamp(-2, 2)
    row[::4] = 3  # sets every range, so that the rest lies within it
    x = row.expand(20000, -1)
    draws = seeded(qat.fake_quantize, x, desc)
    inside = row < 3
    error = (draws.double().mean(0) - row).abs()
    assert (error <= 5 * draws.std(0) / len(x) ** 0.5 + 1e-4)[inside].all()
    assert not torch.equal(draws, qat.fake_quantize(x, desc))
    same(draws, seeded(qat.fake_quantize, x, desc))


def test_square_blocks_round_a_transpose_alike():
    x = awkward("normal", (48, 80))
    same(qat.fake_quantize(x.T, "nvfp4:16x16"), qat.fake_quantize(x, "nvfp4:16x16").T)


def test_a_short_block_is_padded_with_zeros():
    x = awkward("normal", (3, 70))
    for desc in ("mxfp4", "nvfp4", "hif4", "uint4g32", "q4_0"):
        same(
            qat.fake_quantize(x, desc),
            qat.fake_quantize(torch.nn.functional.pad(x, (0, 58)), desc)[:, :70],
        )


def test_gradients_pass_straight_through(device):
    x = awkward("normal", (4, 40)).to(device).requires_grad_()
    qat.fake_quantize(x, "nvfp4").mul_(2).sum().backward()
    same(x.grad, torch.full_like(x, 2))


def test_the_rotation_is_orthogonal():
    matrix = hadamard.rotate(torch.eye(16), -1)
    same(matrix @ matrix.T, torch.eye(16))
    assert (matrix.abs() == 0.25).all()


@pytest.mark.parametrize("size", [2, 4, 16, 32, 64, 128, 256])
def test_channels_in_bf16_turn_as_in_fp64_and_are_rounded_once(size):
    x = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    matrix = torch.from_numpy(scipy.linalg.hadamard(size) / size**0.5)
    expected = (x.double().view(-1, size) @ matrix).view_as(x)
    actual = hadamard.rotate_channels(x, size)
    assert actual.dtype == x.dtype
    assert ((actual - expected).abs() <= expected.abs() * 2**-8 + 1e-6).all()


@settings(max_examples=150)
@given(st.sampled_from(KINDS), st.integers(1, 200), st.sampled_from(DTYPES), st.floats(0, 1))
def test_selection_drops_an_exact_count_like_a_stable_sort(kind, width, dtype, share):
    x = awkward(kind, (5, width), dtype)
    drop = int(share * width)
    keep = keep_mask(x, drop)
    assert ((~keep).sum(-1) == drop).all()
    same(keep, reference.keep_mask(x, drop))


def test_spellings():
    assert qat.QType(" HIFX4 ") == qat.QType("hif4")
    assert qat.QType("nvfp4:sr:16x16") == qat.QType("nvfp4:16x16:SR")
    assert qat.QType("e2m1k8b32C") != qat.QType("e2m1k8b32c") == qat.QType("E2M1K8B32")
    for desc in DESCRIPTORS:
        qtype = qat.QType(desc)
        assert qat.QType(qtype.desc).format == qtype.format
        assert pickle.loads(pickle.dumps(qtype)).format == qtype.format


@pytest.mark.parametrize(
    "desc, message",
    [
        ("nvpf4", "Closest: .*nvfp4"),
        ("mxfp4:rs", "Closest: sr"),
        ("mxfp4:4over6", "does not apply"),
        ("mxfp4:ceil:even", "keep one"),
        ("nvfp4g32", "no group size"),
        ("int4g0", "from 1 to"),
        ("int4g99999999999", "from 1 to"),
        ("e9m9k8b32", "E <= 7"),
        ("x" * 1000, "at most 100"),
        (4, "descriptor"),
    ],
)
def test_bad_descriptors(desc, message):
    with pytest.raises(ValueError, match=message):
        qat.QType(desc)


def test_without_the_kernel_auto_falls_back_once_and_a_request_raises(monkeypatch, caplog):
    monkeypatch.setattr(cpu, "extension", lambda: None)
    backends.backend_for.cache_clear()
    try:
        x = awkward("normal", (2, 32))
        for _ in range(2):
            same(qat.fake_quantize(x, "mxfp4"), qat.fake_quantize(x, "mxfp4", backend="reference"))
        assert caplog.text.count("slower reference") == 1
        with pytest.raises(ValueError, match="not built"):
            qat.fake_quantize(x, "mxfp4", backend="cpu")
        with pytest.raises(ValueError, match="needs a CUDA tensor"):
            qat.fake_quantize(x, "mxfp4", backend="triton")
    finally:
        backends.backend_for.cache_clear()


def test_dim_changes_a_format_in_place_and_a_copy_stays_apart():
    x = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    qtype = qat.QType("hif4")
    assert qtype.dim_(0) is qtype
    copy = qtype.copy()
    qtype.dim_(-1)
    assert torch.equal(qat.fake_quantize(x, copy), qat.fake_quantize(x.T, qtype).T)
    assert not torch.equal(qat.fake_quantize(x, copy), qat.fake_quantize(x, qtype))
