"""The operands of torch's scaled product. A CPU multiplies FP8; the others are only laid out."""

import copy

import pytest
import torch
from torch import nn

import qat
import tiny
from qat.layers import low_bit, scaled_mm
from qat.layers.core import Operand
from qat.qtypes.ops import tensor_range
from samples import awkward
from tiny import close, same


def encoded(x, desc):
    qtype = qat.QType(desc)
    amax = tensor_range(x, qtype) if qtype.format.has_tensor_scale else None
    return scaled_mm.encode(Operand(x, x, amax), qtype)


def test_mxfp8_is_laid_out_as_torchao_does_it():
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.utils import to_blocked

    x = awkward("wide", (200, 160))
    theirs, ours = MXTensor.to_mx(x, torch.float8_e4m3fn, 32), encoded(x, "mxfp8")
    same(ours.data.view(torch.uint8), theirs.qdata.view(torch.uint8))
    same(ours.scales[0].view(torch.uint8), to_blocked(theirs.scale.view(torch.uint8).view(200, -1)))


@pytest.mark.parametrize("desc", ["nvfp4", "nvfp4:4over6", "nvfp4:16x16"])
def test_torchao_reads_our_nvfp4_operands(desc):
    from torchao.prototype.mx_formats.kernels import f4_unpacked_to_f32, unpack_uint4
    from torchao.prototype.mx_formats.utils import from_blocked

    x = awkward("normal", (200, 160))
    data, (tiles, amax), *_ = encoded(x, desc)
    scales = from_blocked(tiles.view(torch.uint8), 200, 10).view(tiles.dtype).float()
    values = f4_unpacked_to_f32(unpack_uint4(data.view(torch.uint8)))
    close(values * scales.repeat_interleave(16, 1) * amax, qat.fake_quantize(x, desc), 1e-6)


@pytest.mark.parametrize("desc", ["fp8", "fp8:tensor", "mxfp8", "nvfp4"])
def test_torch_accepts_the_shapes_and_dtypes(desc):
    def on_meta(operand):
        return operand._replace(
            data=operand.data.to("meta"), scales=[s.to("meta") for s in operand.scales]
        )

    x, weight = awkward("normal", (200, 160), torch.bfloat16), awkward("normal", (96, 160))
    product = scaled_mm.ScaledMatmul(on_meta(encoded(x, desc)), on_meta(encoded(weight, desc)))
    assert product.output(x, weight, None).shape == (200, 96)


@pytest.mark.parametrize("desc", ["fp8", "fp8:tensor"])
def test_fp8_products_really_run(desc, monkeypatch):
    calls, own = [], nn.functional.scaled_mm
    monkeypatch.setattr(nn.functional, "scaled_mm", lambda *a, **k: calls.append(a) or own(*a, **k))
    simulated, x = nn.Sequential(nn.Linear(64, 32)), torch.randn(2, 5, 64)
    qat.prepare(simulated, qat.LayerSpec(desc, desc))
    qat.set_low_bit_products(real := copy.deepcopy(simulated))
    close(real(x), simulated(x))
    assert calls[-1][0].shape == (10, 64) and calls[-1][0].dtype == torch.float8_e4m3fn
    same(tiny.gradients(real, real(x)), tiny.gradients(simulated, simulated(x)))
    qat.set_fastforward(real)
    with torch.no_grad():
        close(real(x), simulated(x))


def test_what_the_device_lacks_stays_simulated_and_says_so(run_settings, caplog):
    with pytest.raises(ValueError, match="this model has none"):
        qat.train(**run_settings, low_bit_products=True)
    low_bit._matches_simulation.cache_clear()
    given = {"inputs": "nvfp4", "stages": "train", "device": "cpu", "low_bit_products": True}
    assert qat.train(**run_settings | given)["losses"]
    assert caplog.text.count("nvfp4 stays simulated on cpu") == 1
