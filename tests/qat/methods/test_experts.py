"""GPTQ on batches of experts, and dealt out to processes, against one matrix at a time."""

import dealing_workers
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import launching
import qat
import tiny
from qat.methods import expert_fit, layer_fit
from qat.utils.processes import ALONE
from tiny import close, same


def mostly_close(found, expected):
    """Sums in another order differ in a last bit, which may flip a rare close call."""
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert found[name].shape == values.shape, name
        agrees = (found[name] - values).abs() <= 1e-4 * values.abs().max()
        assert agrees.float().mean() > 0.98, name


def fitted(spec, **sizes):
    net = tiny.model("qwen3_moe", num_hidden_layers=1, **sizes)
    experts = net.model.layers[0].mlp.experts
    scales = torch.logspace(-0.5, 0.5, len(experts.down_proj))[:, None, None]
    experts.gate_up_proj.data *= scales  # so that no expert can do with another's tensor scale
    qat.prepare(net, qat.Plan([("experts", spec)]))
    qat.initialise(net, tiny.batches(6))
    return net.model.layers[0].mlp.experts.state_dict()


@pytest.mark.parametrize(
    "desc", ["int3g32", "uint4g32", "int5g20", "nvfp4", "nvfp4:16x16", "uint3:tensor", "q4_k"]
)
def test_a_batch_gives_each_expert_what_it_gets_alone(desc, monkeypatch):
    """Some of these experts borrow tokens, and each has another number of them."""
    spec = qat.LayerSpec(desc, "mxfp8")
    monkeypatch.setattr(expert_fit, "_TOKENS_AT_ONCE", 50)
    together = fitted(spec, num_experts=12)
    monkeypatch.setattr(expert_fit, "_BATCH_BYTES_ON_CPU", 0)
    monkeypatch.setattr(expert_fit, "_TOKENS_AT_ONCE", 10**6)
    mostly_close(together, fitted(spec, num_experts=12))


@pytest.mark.parametrize("desc", ["uint4g32", "nvfp4"])
def test_experts_that_get_every_token_are_rounded_as_linear_layers_are(desc):
    net = tiny.model("qwen3_moe", num_hidden_layers=1, hidden_size=160, num_experts_per_tok=4)
    mlp, tokens = net.model.layers[0].mlp, []
    mlp.gate.weight.data.zero_()
    mlp.experts.gate_up_proj.data[2] *= 3
    twin = nn.Sequential(nn.Linear(160, 128, bias=False))
    twin[0].weight.data = mlp.experts.gate_up_proj.data[2].clone()
    with torch.no_grad(), mlp.register_forward_pre_hook(lambda _, args: tokens.append(args[0])):
        net(tiny.ids(16, 32))

    qat.prepare(net, qat.Plan([("experts", qat.LayerSpec(desc))]))
    qat.initialise(net, [tiny.ids(16, 32)])
    qat.prepare(twin, qat.LayerSpec(desc))
    qat.initialise(twin, [{"input": tokens[0].flatten(0, 1)}])
    mostly_close({"up": mlp.experts.rounded("gate_up_proj")[2]}, {"up": twin[0].rounded()})


def test_down_projections_are_fitted_on_what_the_rounded_layer_gives_them(monkeypatch):
    net = tiny.model("qwen3_moe", num_hidden_layers=1, num_experts_per_tok=4)
    net.model.layers[0].mlp.gate.weight.data.zero_()
    float_up = net.model.layers[0].mlp.experts.gate_up_proj.data.clone()
    qat.prepare(net, qat.Plan([("experts", qat.LayerSpec("int3g32", "mxfp4", output="mxfp8"))]))
    add, calls = layer_fit.HessianAccumulator.add, []
    monkeypatch.setattr(
        layer_fit.HessianAccumulator, "add", lambda *args: calls.append(args[1:]) or add(*args)
    )
    qat.initialise(net, [tiny.ids(8, 32)])
    (x, float_x, _), (inner, float_inner, _) = calls
    experts = net.model.layers[0].mlp.experts
    quantizer = experts.quantizers()["gate_up_proj"]
    for slot, weight in enumerate(experts.gate_up_proj.data):
        close(inner[slot], experts.activate(quantizer(x[slot], weight, None, slot=slot)))
        close(float_inner[slot], experts.activate(F.linear(float_x[slot], float_up[slot])))


def test_an_expert_borrows_as_many_tokens_as_it_lacks_with_little_padding(monkeypatch):
    add, weights = layer_fit.HessianAccumulator.add, []
    monkeypatch.setattr(
        layer_fit.HessianAccumulator, "add", lambda *args: weights.append(args[3]) or add(*args)
    )
    fitted(qat.LayerSpec("int4g32"), num_experts=16)
    counts = torch.zeros(16)
    for part in weights[: len(weights) // 2]:
        counts[: len(part)] += part.count_nonzero((1, 2))
        assert part.count_nonzero() >= part.numel() / 2
    assert abs(counts.min() - 2 * 64) <= 10 < counts.max() - 2 * 64


def test_processes_share_the_rounding_and_get_what_one_does(tmp_path):
    launching.run(3, dealing_workers.fit_and_save, tmp_path)
    alone, all_weights = dealing_workers.fit(ALONE)
    results = [torch.load(tmp_path / str(rank)) for rank in range(3)]
    assert sum(swept for _, swept in results) == all_weights
    for state, swept in results:
        assert swept < 0.4 * all_weights
        same(state, results[0][0])
    mostly_close(results[0][0], alone)
