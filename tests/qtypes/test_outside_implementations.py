"""The formats against values that other libraries compute."""

from pathlib import Path

import gfloat
import gguf
import ml_dtypes
import numpy as np
import pytest
import torch
from gfloat import formats as gformats
from safetensors.torch import load_file

import qat
from qat.qtypes import elements
from qat.qtypes.codes import to_codes
from samples import awkward
from tiny import same

VECTORS = load_file(Path(__file__).with_name("format_vectors.safetensors"))
BACKENDS = ["reference", "cpu"]
ELEMENTS = {
    "mxfp4": ml_dtypes.float4_e2m1fn,
    "mxfp6e2m3": ml_dtypes.float6_e2m3fn,
    "mxfp6e3m2": ml_dtypes.float6_e3m2fn,
    "mxfp8e4m3": ml_dtypes.float8_e4m3fn,
    "mxfp8e5m2": ml_dtypes.float8_e5m2,
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("desc", sorted(VECTORS.keys() - {"input"}))
def test_format_vectors(desc, backend):
    same(qat.fake_quantize(VECTORS["input"], desc, backend=backend), VECTORS[desc])
    same(qat.fake_quantize(VECTORS["input"].T, desc, 0, backend=backend), VECTORS[desc].T)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("desc", ELEMENTS)
def test_every_code_point_and_tie(desc, backend):
    kind = ELEMENTS[desc]
    codes = np.arange(2 ** ml_dtypes.finfo(kind).bits, dtype=np.uint8)
    decoded = codes.view(kind).astype(np.float32)
    points = np.unique(decoded[np.isfinite(decoded)])
    ties = (points[1:] + points[:-1]) / 2
    x = np.concatenate([points, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    # Beside the largest value, each has the scale 1.
    pairs = torch.tensor(np.stack([x, np.full_like(x, points[-1])], 1))
    actual = qat.fake_quantize(pairs, desc, backend=backend)[:, 0]
    same(actual, torch.tensor(x.astype(kind).astype(np.float32)))
    finite = np.isfinite(decoded)
    actual_codes = to_codes(torch.tensor(decoded[finite]), qat.QType(desc).format.element)
    assert actual_codes.tolist() == codes[finite].tolist()


@pytest.mark.parametrize("desc", ["mxint8", "mxfp4_e2m1", "mxfp6_e3m2", "mxfp8_e5m2"])
def test_blocks_match_gfloat(desc):
    x = awkward("wide", (8, 32))
    info = getattr(gformats, f"format_info_{desc}")
    expected = [
        gfloat.quantize_block(info, row, gfloat.compute_scale_amax) for row in x.double().numpy()
    ]
    actual = qat.fake_quantize(x, desc.replace("_e2m1", "").replace("_", ""))
    same(actual, torch.tensor(np.array(expected)).float())


@pytest.mark.parametrize("rule", ["floor", "ceil", "rceil", "even"])
@pytest.mark.parametrize(
    "desc, element", [("mxfp4", torch.float4_e2m1fn_x2), ("mxfp8", torch.float8_e4m3fn)]
)
def test_scale_rules_match_torchao(desc, element, rule):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor, ScaleCalculationMode

    x = awkward("normal", (64, 128))
    mx_tensor = MXTensor.to_mx(x, element, 32, ScaleCalculationMode[rule.upper()])
    same(
        qat.fake_quantize(x, f"{desc}:{rule}".removesuffix(":floor")),
        mx_tensor.dequantize(torch.float32),
    )


@pytest.mark.parametrize("bits, symmetric", [(4, True), (4, False), (8, False), (3, False)])
def test_integers_match_compressed_tensors(bits, symmetric):
    from compressed_tensors.quantization import QuantizationArgs, fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    x = awkward("normal", (32, 64)) + 0.5
    args = QuantizationArgs(num_bits=bits, symmetric=symmetric, strategy="channel")
    scale, zero = calculate_qparams(x.amin(1, keepdim=True), x.amax(1, keepdim=True), args)
    desc = f"int{bits}" if symmetric else f"uint{bits}"
    same(qat.fake_quantize(x, desc), fake_quantize(x, scale, zero, args))


@pytest.mark.parametrize("desc", ["q4_0", "q8_0"])
@pytest.mark.parametrize("kind", ["normal", "ties"])
def test_ggml_formats_match_gguf(desc, kind):
    x = awkward(kind, (64, 64))
    ggml_type = gguf.GGMLQuantizationType[desc.upper()]
    same(
        qat.fake_quantize(x, desc),
        torch.tensor(gguf.dequantize(gguf.quantize(x.numpy(), ggml_type), ggml_type)),
    )


@pytest.mark.parametrize("desc, dtype", [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_round_trips_match_torch(desc, dtype):
    x = awkward("wide", (4096,))
    same(qat.fake_quantize(x, desc), x.to(dtype).float())


def test_fp8_rows_match_torch():
    x = awkward("normal", (16, 100))
    scale = x.abs().amax(1, keepdim=True) / 448
    same(qat.fake_quantize(x, "fp8"), (x / scale).to(torch.float8_e4m3fn).float() * scale)


def test_nf4_and_ternary_follow_their_definitions():
    x = awkward("normal", (16, 64))
    table = torch.tensor(elements.NF4_LEVELS)
    scale = x.abs().amax(1, keepdim=True).bfloat16().float()
    same(
        qat.fake_quantize(x, "nf4"),
        table[((x / scale)[..., None] - table).abs().argmin(-1)] * scale,
    )
    mean = x.abs().mean(1, keepdim=True)
    torch.testing.assert_close(
        qat.fake_quantize(x, "ternary"), (x / mean).round().clamp(-1, 1) * mean
    )


def test_published_error_ratios():
    x = awkward("normal", (1024, 1024))
    hif4, nvfp4, mxfp4, four = (
        (qat.fake_quantize(x, desc) - x).square().mean()
        for desc in ("hif4", "nvfp4", "mxfp4", "nvfp4:4over6")
    )
    assert nvfp4 / hif4 == pytest.approx(1.31, abs=0.02)
    assert mxfp4 / hif4 == pytest.approx(1.92, abs=0.03)
    assert four < nvfp4
