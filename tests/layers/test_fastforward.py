"""Cached weights are reused, and never stale."""

import pytest
import torch
from torch import nn

import qat
import tiny
from qat.layers import core
from tiny import same


@pytest.fixture
def net():
    torch.manual_seed(0)
    built = nn.Sequential(nn.Linear(32, 16))
    qat.replace_linear(built, "nvfp4", "none")
    qat.set_fastforward(built)
    return built


def step(net):
    net(torch.randn(4, 32)).sum().backward()
    torch.optim.AdamW(net.parameters(), lr=0.1, fused=True).step()


def through_data(net):
    net[0].weight.data.mul_(3)
    qat.set_fastforward(net)


CHANGES = {
    "fused step": step,
    "in place": lambda net: net[0].weight.detach().mul_(3),
    "loading": lambda net: net.load_state_dict({k: 2 * v for k, v in net.state_dict().items()}),
    "cast": lambda net: net.bfloat16().float(),
    "format": lambda net: qat.assign_qparams(net, "int3"),
    "new parameter": lambda net: setattr(net[0], "weight", nn.Parameter(torch.randn(16, 32))),
    "data": through_data,
}


@pytest.mark.parametrize("change", CHANGES)
def test_every_change_drops_the_cache(net, change):
    x = torch.randn(3, 32)
    with torch.no_grad():
        net(x)
    CHANGES[change](net)
    with torch.no_grad():
        rounded = qat.fake_quantize(net[0].weight, net[0].spec.weight)
        same(net(x), nn.functional.linear(x, rounded, net[0].bias))


@pytest.mark.parametrize("change", ["in place", "a slice of itself", "inference tensor"])
def test_a_change_to_a_layer_that_shares_the_scale_drops_it_too(change):
    net = tiny.model()
    qat.prepare(net, qat.LayerSpec("nvfp4"))
    qat.set_fastforward(net)
    query, key = (getattr(net.model.layers[0].self_attn, f"{name}_proj") for name in "qk")
    key.weight.detach()[-1, 0] = 7
    before = query.rounded()
    if change == "in place":
        key.weight.detach().mul_(3)
    elif change == "a slice of itself":
        key.weight = nn.Parameter(key.weight.detach()[:-1])
    else:
        with torch.inference_mode():
            key.weight = nn.Parameter(key.weight * 3)
    found = query.rounded()
    qat.set_fastforward(net, False)
    same(found, query.rounded())
    assert not torch.equal(found, before)


@pytest.mark.parametrize("desc, expected", [("nvfp4", 1), ("nvfp4:sr", 3)])
def test_a_weight_is_rounded_once_unless_at_random(net, desc, expected, monkeypatch):
    calls, original = [], core.cast_weight
    monkeypatch.setattr(core, "cast_weight", lambda *a, **k: calls.append(1) or original(*a, **k))
    qat.assign_qparams(net, desc)
    with torch.inference_mode():
        net(torch.randn(3, 32))
    for _ in range(2):
        net(torch.randn(3, 32, requires_grad=True)).sum().backward()
    assert len(calls) == expected


@pytest.mark.parametrize(
    "spec",
    [
        *(qat.LayerSpec("nvfp4", desc) for desc in (None, "nvfp4", "nvfp4:16x16", "mxfp4:sr")),
        *(qat.LayerSpec(None, desc) for desc in ("int8:row", "int8:tensor", "hif4", "int4g32")),
        *(qat.LayerSpec("int4", sparsity=share, rotation=8) for share in (0.5, "2:4")),
        qat.LayerSpec("int8", output="nvfp4:16x16"),
    ],
    ids=str,
)
@pytest.mark.parametrize("shape", [(1, 1, 40), (3, 7, 40), (2, 0, 40)])
@pytest.mark.parametrize("autocast", [False, True])
def test_inference_gives_the_bits_of_training(spec, shape, autocast):
    torch.manual_seed(0)
    net, x = nn.Sequential(nn.Linear(40, 24)), torch.randn(shape)
    qat.prepare(net, spec)
    for given in (x, x.transpose(0, 1)):
        found = []
        for mode in (torch.no_grad, torch.enable_grad):
            torch.manual_seed(1)
            with mode(), torch.autocast("cpu", enabled=autocast):
                found.append(net(given))
        same(*found)
