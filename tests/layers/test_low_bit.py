"""Real low-bit products. A CPU multiplies FP8 and int8; the others are only laid out."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import qat
from qat.layers import low_bit, scaled_mm
from qat.qtypes import reference
from qat.qtypes.elements import E4M3, E5M2
from samples import awkward
from tiny import close, same


def encoded(x, desc):
    qtype = qat.QType(desc)
    return scaled_mm.encode(x, scaled_mm.Encoding(qtype, scaled_mm.recipe_of(qtype)), 1)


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

    x = awkward("normal", (208, 160))
    data, (tiles, amax), *_ = encoded(x, desc)
    scales = from_blocked(tiles.view(torch.uint8), 208, 10).view(tiles.dtype).float()
    values = f4_unpacked_to_f32(unpack_uint4(data.view(torch.uint8)))
    close(values * scales.repeat_interleave(16, 1) * amax, qat.fake_quantize(x, desc), 1e-6)


@pytest.mark.parametrize("desc", ["fp8", "fp8:tensor", "mxfp8", "nvfp4", "nvfp4:16x16"])
def test_torch_accepts_the_shapes_and_dtypes(desc):
    def on_meta(operand):
        return operand._replace(
            data=operand.data.to("meta"), scales=[s.to("meta") for s in operand.scales]
        )

    x, weight = awkward("normal", (200, 160), torch.bfloat16), awkward("normal", (96, 160))
    product = scaled_mm.ScaledMatmul(on_meta(encoded(x, desc)), on_meta(encoded(weight, desc)))
    assert product.output(x, weight, None).shape == (200, 96)


@pytest.fixture
def products(monkeypatch):
    """Collect the dtypes of each real product's operands."""
    calls = []

    def noting(multiply, a, b, *rest, **options):
        calls.append((a.dtype, b.dtype))
        return multiply(a, b, *rest, **options)

    for module, name in ((nn.functional, "scaled_mm"), (torch, "_int_mm")):
        monkeypatch.setattr(module, name, partial(noting, getattr(module, name)))
    return calls


def everywhere(desc, grad=None, **options):
    return qat.LayerSpec(desc, desc, grad or desc, dx_weight=desc, dw_input=desc, **options)


def twins(spec):
    """Return a simulated layer, and a copy with real products that have passed their checks."""
    torch.manual_seed(0)
    simulated = nn.Sequential(nn.Linear(64, 96))
    qat.prepare(simulated, spec)
    real = copy.deepcopy(simulated)
    qat.set_low_bit_products(real)
    real(torch.ones(1, 64))
    return simulated, real


def step(net, x):
    """Return the output, and the gradients of the input and the parameters."""
    torch.manual_seed(1)
    x = x.clone().requires_grad_()
    y = net(x)
    inputs = [x, *(parameter for parameter in net.parameters() if parameter.requires_grad)]
    return y, *torch.autograd.grad(y, inputs, awkward("normal", y.shape, seed=2))


def assert_near(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert a.shape == b.shape and (a - b).norm() <= 1e-5 * b.norm()


E4, E5, I8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8


@pytest.mark.parametrize("tokens", [5, 32])
@pytest.mark.parametrize(
    "spec, expected",
    [
        (qat.LayerSpec("fp8", "fp8"), [(E4, E4)]),
        (qat.LayerSpec("fp8", "fp8", "fp8"), [(E4, E4)]),  # row scales do not serve backward
        (qat.LayerSpec("fp8", "fp8", "fp8", dw_input="fp8"), [(E4, E4)] * 2),
        (qat.LayerSpec("fp8:tensor", "fp8:tensor", "fp8e5m2:tensor"), [(E4, E4), *[(E5, E4)] * 2]),
        (qat.LayerSpec("fp8:tensor", "fp8:tensor", "fp8:tensor", hadamard=True), [(E4, E4)] * 2),
        (everywhere("fp8", rotation=16), [(E4, E4)] * 3),
        (everywhere("int8", "int8sym:sr", hadamard=True), [(I8, I8)] * 3),
        (everywhere("mxfp4", "mxfp4:rceil:sr", hadamard=True), [(E4, E4), *[(E5, E4)] * 2]),
        (qat.LayerSpec("mxfp4:32x32", "mxfp4:32x32", "mxfp4"), [(E4, E4), *[(E5, E4)] * 2]),
    ],
    ids=str,
)
def test_real_products_give_what_the_spec_describes(spec, expected, tokens, products):
    simulated, real = twins(spec)
    x = awkward("normal", (2, tokens, 64))
    products.clear()
    assert_near(step(real, x), step(simulated, x))
    assert products == expected
    qat.set_fastforward(real)
    assert_near(step(real, x), step(simulated, x))


def test_nothing_is_simulated_beside_real_products(monkeypatch):
    _, real = twins(everywhere("fp8"))
    monkeypatch.setattr("qat.layers.core.quantize", None)
    assert all(part.any() for part in step(real, awkward("normal", (8, 64))))


def test_real_products_train_an_adapter():
    simulated, real = twins(qat.LayerSpec("fp8:tensor", "fp8:tensor", "fp8:tensor"))
    for net in (simulated, real):
        torch.manual_seed(0)
        qat.add_adapters(net, "lora", rank=2)
        nn.init.normal_(net[0].quantizer.adapter.up, std=0.01)
    x = awkward("normal", (8, 64))
    assert_near(step(real, x), step(simulated, x))


@pytest.mark.parametrize("carrier, spread", [(E4M3, 14), (E5M2, 28)])
def test_mxfp4_is_exact_in_fp8_up_to_the_spread(carrier, spread):
    encoding = scaled_mm.Encoding(qat.QType("mxfp4"), "RowWise", carrier)
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, -6]).repeat(4)
    x = torch.cat([levels * 2.0**-below for below in range(spread + 1)] + [levels * 0])[None] * 8
    operand = scaled_mm.encode(x, encoding, 1)
    assert not operand.misfit
    same(operand.data.float() * operand.scales[0], x)
    x[0, -32:] = levels * 8 * 2.0 ** -(spread + 1)
    assert scaled_mm.encode(x, encoding, 1).misfit


def test_mxfp4_that_does_not_fit_fp8_is_simulated():
    simulated, real = twins(qat.LayerSpec("mxfp4", "mxfp4"))
    x = awkward("normal", (4, 64))
    x[:, :32] *= 2.0**20
    for net in (simulated, real):  # only the small block counts
        net[0].weight.data[:, :32] = 0
    same(real(x), simulated(x))


def test_a_product_that_differs_stays_simulated(monkeypatch, caplog):
    monkeypatch.setattr(reference, "scale_sums", lambda sums, *_: sums.float())
    forget_checks()
    simulated, real = twins(qat.LayerSpec("int8", "int8"))
    x = awkward("normal", (4, 64))
    same(real(x), simulated(x))
    assert "differs from the simulation" in caplog.text
    forget_checks()


def forget_checks():
    low_bit.products_for.cache_clear()
    low_bit._first_that_works.cache_clear()


def test_what_the_device_lacks_stays_simulated_and_says_so(run_settings, caplog):
    with pytest.raises(ValueError, match="this model has none"):
        qat.train(**run_settings, low_bit_products=True)
    forget_checks()
    given = {"inputs": "nvfp4", "stages": "train", "device": "cpu", "low_bit_products": True}
    assert qat.train(**run_settings | given)["losses"]
    assert caplog.text.count("nvfp4 stays simulated on cpu") == 1
