"""Descriptors and awkward tensors that the tests of every backend share."""

import torch

from qat.qtypes import descriptor, table
from qat.qtypes.blocks import layout_of

DESCRIPTORS = [
    *("mxfp4", "mxfp6e2m3", "mxfp6e3m2", "mxfp8", "mxfp8e5m2", "mxint8", "nvfp4", "nvf4"),
    *("hifx2", "hifx3", "hif4", "hifx5", "hif8", "hif8:row", "hif8:tensor"),
    *("int2", "int4", "int8", "int4g32", "int3g64", "int4g32:fp32", "int5g20:fp16", "int8:tensor"),
    *("uint4", "uint4g32", "uint3:tensor", "int8sym", "ternary", "ternaryg32", "nf4", "nf4g32"),
    *("fp8", "fp8e5m2", "fp8g32", "fp8:tensor", "fp8:8x8", "q4_0", "q8_0", "bf16", "fp16"),
    *("e2m1k8b32c", "e3m2k6b16C", "e0m3k4b8", "mxfp4:rceil", "mxfp4:ceil", "mxfp4:even"),
    *("mxfp4:32x32", "nvfp4:16x16", "nvfp4:4over6"),
    *("nvfp4:sr", "mxfp4:rceil:sr", "hif4:sr", "hif8:sr", "int4g32:sr", "nf4:sr", "q4_0:sr"),
    *(
        "q5_0",
        "q4_1",
        "q5_1",
        "iq4_nl",
        "iq4_xs",
        "q2_k",
        "q3_k",
        "q4_k",
        "q5_k",
        "q6_k",
        "q4_k:sr",
    ),
    *("int1", "int1g32", "nf3", "nvfp4:e5m3", "int4g16:e4m3", "int4g32:e8m0", "ternary:tensor"),
    *("e2m1K5k2B4b8c", "e0m3K8k1B8b2Coff38", "affine4", "affine3g32"),
]
SEARCHED = [
    *("int4g32", "int5g20:fp16", "uint4g32", "int8", "ternary", "nf4", "mxfp4", "nvfp4", "hif4"),
    *("nvfp4:4over6", "fp8:8x8", "q4_0", "iq4_nl", "q4_k", "q3_k", "int4g32:sr"),
]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
KINDS = ["normal", "ties", "wide", "tiny", "huge", "zeros", "broken"]


def as_searched(x, fmt, dim):
    """Ranges that clip, and every other of which is negative where a search may make it so."""
    ranges = 0.9 * fmt.rule.ranges(layout_of(x.shape, fmt, dim).split(x.float()), fmt)
    if fmt.inner is None and min(fmt.rule.search_factors(fmt)) < 0:
        ranges.view(-1)[::2] *= -1
    return ranges


def awkward(kind, shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x, chance = torch.randn(shape, generator=generator), torch.rand(shape, generator=generator)
    info = torch.finfo(dtype)
    if kind == "ties":
        x = (x * 16).round().clamp(-48, 48) / 8
    elif kind == "wide":
        x = x * 2 ** (chance * 28 - 16)
    elif kind == "tiny":
        x = x * info.smallest_normal * 2 ** (chance * 12 - 10)
    elif kind == "huge":
        x = x.clamp(-1, 1) * info.max
    elif kind == "zeros":
        x = x * (chance > 0.98)
    elif kind == "broken":
        for limit, value in ((0.012, torch.inf), (0.008, -torch.inf), (0.004, torch.nan)):
            x = x.masked_fill(chance < limit, value)
    return x.to(dtype)


def assert_same_bits(a, b):
    assert a.dtype == b.dtype and a.shape == b.shape
    torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(a.signbit() | a.isnan(), b.signbit() | b.isnan())


def forget_formats():
    """As a new process would have."""
    for name in table.DEFINITIONS:
        del table.FORMATS[name]
    table.DEFINITIONS.clear()
    descriptor.parse.cache_clear()
