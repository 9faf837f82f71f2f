"""Each layer's output and gradients against the same computation in plain torch."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

import qat
import tiny
from qat import fake_quantize as fq
from qat.conversion.presets import PRESETS
from qat.qtypes import hadamard
from tiny import close, same


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def converted(layer, spec, fastforward=False):
    net = nn.Sequential(copy.deepcopy(layer))
    qat.prepare(net, qat.Plan([("0", spec)]))
    qat.set_fastforward(net, fastforward)
    return net[0]


def grads(y, dy, *inputs):
    return torch.autograd.grad(y, inputs, dy)


@pytest.mark.parametrize("fastforward", [False, True])
@pytest.mark.parametrize("shape", [(3, 5, 70), (70,), (0, 70), (2, 0, 70)])
@pytest.mark.parametrize("formats", [("nvfp4", "nvfp4"), ("int4g32", "none"), ("none", "hif4")])
def test_plain_qat_matches_autograd(formats, shape, fastforward, device):
    layer = converted(nn.Linear(70, 33), qat.LayerSpec(*formats), fastforward).to(device)
    x = torch.randn(shape, device=device, requires_grad=True)
    expected = F.linear(fq(x, formats[1]), fq(layer.weight, formats[0]), layer.bias)
    found, dy = layer(x), torch.randn_like(expected)
    close(found, expected)
    for a, b in zip(
        *(grads(y, dy, x, *layer.parameters()) for y in (found, expected)), strict=True
    ):
        close(a, b)


@pytest.mark.parametrize("sparsity", [0.0, 0.4])
def test_quant_grad_blocks_along_each_summed_axis(sparsity):
    layer = qat.QSLinear(64, 48, sparse_ratio=sparsity)
    layer.assign_qparams("mxfp4")
    x, dy = torch.randn(40, 64, requires_grad=True), torch.randn(40, 48)
    keep = torch.ones(40, 64).scatter(1, x.abs().topk(int(sparsity * 64), largest=False)[1], 0)
    dx, dw, db = grads(layer(x), dy, x, layer.weight, layer.bias)
    close(dx, fq(dy, "mxfp4", 1) @ fq(layer.weight, "mxfp4") * keep)
    close(dw, fq(dy, "mxfp4", 0).T @ fq(x * keep, "mxfp4"))
    close(db, dy.sum(0))


@pytest.mark.parametrize("rotate", [False, True])
def test_six_operands_have_their_own_formats(rotate):
    backward = {"dx_grad": "mxfp8", "dx_weight": "int8", "dw_grad": "hif4", "dw_input": "nvfp4"}
    layer = converted(
        nn.Linear(64, 48), qat.LayerSpec("int4g32", "mxfp4", hadamard=rotate, **backward)
    )
    x, dy = torch.randn(40, 64, requires_grad=True), torch.randn(40, 48)
    dx, dw = grads(layer(x), dy, x, layer.weight)
    close(dx, fq(dy, "mxfp8", 1) @ fq(layer.weight, "int8", 0))
    a, b = (hadamard.rotate(F.pad(t, (0, 0, 0, 8)), 0) if rotate else t for t in (dy, x.detach()))
    close(dw, fq(a, "hif4", 0).T @ fq(b, "nvfp4", 0))


@pytest.mark.parametrize("preset", PRESETS)
def test_presets_follow_float_gradients_under_autocast(preset, device):
    plain = nn.Linear(128, 64)
    layer = converted(plain, preset).to(device)
    x, dy = (
        torch.randn(96, 128, device=device, requires_grad=True),
        torch.randn(96, 64, device=device),
    )
    with torch.autocast(device, torch.bfloat16):
        y = layer(x)
    assert y.dtype == torch.bfloat16
    expected = grads(plain.to(device)(x), dy, x, plain.weight)
    for a, b in zip(grads(y, dy.bfloat16(), x, layer.weight), expected, strict=True):
        assert a.dtype == torch.float32 and F.cosine_similarity(a.flatten(), b.flatten(), 0) > 0.95


def test_quantized_output_keeps_the_graph():
    layer = qat.QLinear(32, 32)
    layer.assign_qparams("mxfp4")
    x = torch.randn(4, 32, requires_grad=True)
    plain = layer(x)
    layer.set_quant_output(True)
    same(layer(x), fq(plain, "mxfp4"))
    same(*(grads(y, torch.ones(4, 32), x)[0] for y in (layer(x), plain)))


def test_a_rotation_spreads_both_operands():
    from scipy.linalg import hadamard as sylvester

    layer = converted(nn.Linear(64, 16), qat.LayerSpec("mxfp4", "mxfp4", rotation=16))
    turn = torch.block_diag(*[torch.tensor(sylvester(16)) / 4] * 4)
    x = torch.randint(-9, 9, (5, 64)).float()
    layer.weight.data = torch.randint(-9, 9, (16, 64)).float()
    close(layer(x), F.linear(fq(x @ turn, "mxfp4"), fq(layer.weight @ turn, "mxfp4"), layer.bias))


def test_conv1d_blocks_run_along_its_inputs():
    layer = converted(Conv1D(24, 64), qat.LayerSpec("mxfp4", "mxfp4"))
    x = torch.randn(2, 3, 64, requires_grad=True)
    expected = fq(x, "mxfp4") @ fq(layer.weight, "mxfp4", 0) + layer.bias
    close(layer(x), expected)
    close(tiny.gradients(layer, layer(x)), tiny.gradients(layer, expected))


@pytest.mark.parametrize(
    "options",
    [
        {"padding": 1},
        {"groups": 2, "stride": 2, "bias": False},
        {"groups": 40, "padding": "same", "dilation": 2},
        *(
            {"padding": (1, 2), "padding_mode": mode}
            for mode in ("reflect", "replicate", "circular")
        ),
    ],
)
@pytest.mark.parametrize("quant_grad", [False, True])
def test_convolution(options, quant_grad):
    plain = nn.Conv2d(40, 80, 3, **options)
    net = nn.Sequential(plain)
    qat.replace_conv2d(net, "mxfp4", quant_grad=quant_grad)

    def by_group(t):
        return torch.cat([fq(part, "mxfp4", 1) for part in t.chunk(plain.groups, 1)], 1)

    x = torch.randn(2, 40, 7, 6, requires_grad=True)
    found, expected = (
        net(x),
        plain._conv_forward(by_group(x), fq(plain.weight, "mxfp4", 1), plain.bias),
    )
    dy = torch.randn_like(found)
    close(found, expected)
    close(net(x[0]), expected[0])
    by_pixel = fq(dy.transpose(0, 1).flatten(1), "mxfp4").view(80, 2, *dy.shape[2:]).transpose(0, 1)
    wanted = [(x, by_group(dy)), (plain.weight, by_pixel), (plain.bias, dy)]
    for leaf, quantized in wanted[: 2 + (plain.bias is not None)]:
        ours = torch.autograd.grad(found, leaf, dy, retain_graph=True)[0]
        close(
            ours,
            torch.autograd.grad(expected, leaf, quantized if quant_grad else dy, retain_graph=True)[
                0
            ],
        )


@pytest.mark.parametrize(
    "options", [{}, {"kdim": 16, "vdim": 48, "add_bias_kv": True, "add_zero_attn": True}]
)
@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention(options, need_weights):
    plain = nn.MultiheadAttention(32, 4, **options)
    layer = converted(plain, qat.LayerSpec("mxfp4"))
    for name, parameter in plain.named_parameters():
        if name.endswith("weight"):
            parameter.data = fq(parameter.data, "mxfp4")
    inputs = [torch.randn(5, 2, size) for size in (32, plain.kdim, plain.vdim)]
    masks = {
        "key_padding_mask": torch.tensor([[0, 0, 0, 1, 1], [0] * 5]).bool(),
        "need_weights": need_weights,
    }
    found, expected = layer(*inputs, **masks), plain(*inputs, **masks)
    torch.testing.assert_close(found, expected)
    close(tiny.gradients(layer, found[0]), tiny.gradients(plain, expected[0]))


def test_torch_encoder_takes_no_float_shortcut():
    net = nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True)
    qat.prepare(net, qat.LayerSpec("int2"))
    x = torch.randn(2, 5, 32)
    with torch.no_grad():
        close(net.train()(x), net.eval()(x))


def test_experts():
    net = tiny.model("mixtral")
    qat.prepare(net, qat.LayerSpec("nvfp4", "mxfp4"))
    experts = net.model.layers[0].mlp.experts
    x, shares = torch.randn(6, 64), torch.rand(6, 2)
    routes = torch.tensor([[0, 1], [1, 2]] * 3)  # the last expert gets no token

    def one(token, expert):
        gate, up = F.linear(fq(token, "mxfp4"), fq(experts.gate_up_proj[expert], "nvfp4")).chunk(2)
        return F.linear(fq(F.silu(gate) * up, "mxfp4"), fq(experts.down_proj[expert], "nvfp4"))

    expected = torch.stack(
        [sum(shares[t, k] * one(x[t], routes[t, k]) for k in range(2)) for t in range(6)]
    )
    found = experts(x, routes, shares)
    close(found, expected)
    close(tiny.gradients(experts, found), tiny.gradients(experts, expected))


def test_no_block_along_the_tokens_holds_two_experts_rows():
    net = tiny.model("mixtral")
    qat.prepare(net, qat.LayerSpec("int8", grad="mxfp4", dw_input="int4g8", hadamard=True))
    experts, routes = net.model.layers[0].mlp.experts, torch.randint(3, (50, 1))
    x, dy, shares = torch.randn(50, 64), torch.randn(50, 64), torch.rand(50, 1)
    (together,) = grads(experts(x, routes, shares), dy, experts.gate_up_proj)
    for expert, own in enumerate(routes[:, 0] == n for n in range(3)):
        (alone,) = grads(experts(x[own], routes[own], shares[own]), dy[own], experts.gate_up_proj)
        close(together[expert], alone[expert])
    assert not together[3].any()


def test_embedding():
    layer, ids = (
        converted(nn.Embedding(10, 64, padding_idx=0), qat.LayerSpec("hif4")),
        torch.tensor([0, 3, 3]),
    )
    expected = F.embedding(ids, fq(layer.weight, "hif4"), 0)
    same(layer(ids), expected)
    close(tiny.gradients(layer, layer(ids)), tiny.gradients(layer, expected))


def test_sparse_layers_drop_exact_counts_and_leave_their_input():
    layer = qat.SLinear(10, 10, bias=False, sparse_ratio=0.35)
    layer.weight.data = torch.eye(10)
    x = torch.ones(4, 10)
    assert (layer(x) == 0).sum(1).tolist() == [3] * 4 and (x == 1).all()
    layer.sparse_ratio = "2:4"
    x = torch.tensor([[1.0, -4, 3, 2, 8, 7, -6, 5, 1, 2]])
    assert layer(x).tolist() == [[0, -4, 3, 0, 8, 7, 0, 0, 1, 2]]
    assert converted(layer, qat.LayerSpec(threshold=4))(x).tolist() == [
        [0, -4, 0, 0, 8, 7, -6, 5, 0, 0]
    ]
    with pytest.raises(ValueError, match=r"\[0, 1\)"):
        qat.SLinear(4, 4, sparse_ratio=1.0)


@pytest.mark.parametrize("size", [0.0, 1e-42, 1e18])
@pytest.mark.parametrize("preset", ["nvfp4-training", "fp8-training", "hif4-training", "w4a8"])
def test_extreme_inputs_stay_finite(size, preset):
    layer = converted(nn.Linear(64, 16), preset)
    x = (torch.randn(5, 64) * size).requires_grad_()
    y = layer(x)
    assert all(
        t.isfinite().all() for t in (y, *grads(y, torch.full_like(y, size), x, layer.weight))
    )


@pytest.mark.parametrize(
    "spec", [*PRESETS, qat.LayerSpec("hif4", "hif4", "hif4", sparsity=0.5)], ids=str
)
def test_any_width_and_any_number_of_tokens(spec):
    for width, outputs, tokens in itertools.product((1, 17, 130), (1, 33), (0, 1, 19)):
        layer = converted(nn.Linear(width, outputs), spec)
        x = torch.randn(tokens, width, requires_grad=True)
        y = layer(x)
        found = y, *grads(y, torch.randn_like(y), x, layer.weight, layer.bias)
        shapes = [(tokens, outputs), x.shape, layer.weight.shape, layer.bias.shape]
        assert [t.shape for t in found] == shapes and all(t.isfinite().all() for t in found)
        assert found[2].any() == bool(tokens)


def test_every_mix_of_quantizers_runs_under_autocast(device):
    plain = nn.Linear(64, 32).to(device)
    x, dy = torch.randn(24, 64, device=device, requires_grad=True), torch.randn(24, 32).to(device)
    expected = grads(plain(x), dy, x, plain.weight, plain.bias)
    operands = ("weight", "input", "output", "dx_grad", "dx_weight", "dw_grad", "dw_input")
    options = [*((name, "mxint8") for name in operands), ("hadamard", True), ("sparsity", 0.1)]
    for chosen in itertools.product((False, True), repeat=len(options)):
        layer = converted(plain, qat.LayerSpec(**dict(itertools.compress(options, chosen))))
        with torch.autocast(device, torch.bfloat16):
            y = layer(x)
        assert y.dtype == torch.bfloat16
        for a, b in zip(grads(y, dy.bfloat16(), x, *layer.parameters()), expected, strict=True):
            assert (
                a.dtype == torch.float32 and F.cosine_similarity(a.flatten(), b.flatten(), 0) > 0.9
            )
