import itertools

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr

import qat
import tiny
from qat.methods.knapsack import choose
from qat.methods.sensitivity import linear_layers, measure_sensitivity
from tiny import same

BATCHES = tiny.batches(16)


def kl(plan, kind="llama"):
    net = tiny.model(kind)
    qat.prepare(net, plan)
    return qat.evaluate(net, tiny.batches(4, seed=7), tiny.model(kind)).kl


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_ranking_follows_the_measured_harm(kind):
    net = tiny.model(kind)
    state = {key: value.clone() for key, value in net.state_dict().items()}
    ranking = qat.calibrate_mixfp(net, BATCHES, "mxfp4")
    same(net.state_dict(), state)
    assert all(p.requires_grad and p.grad is None for p in net.parameters())
    estimates = [error for _, error in ranking]
    measured = [
        kl(qat.Plan([(name, qat.LayerSpec("mxfp4", "mxfp4"))]), kind) for name, _ in ranking
    ]
    assert estimates == sorted(estimates) and spearmanr(estimates, measured).statistic > 0.85
    assert 0.5 < sum(estimates) / sum(measured) < 2


def test_sparsity_meets_its_target_and_beats_uniform_ratios():
    net = tiny.model()
    ratios, layers = qat.calibrate_sparsity(net, BATCHES, 0.5), linear_layers(net)
    assert list(ratios) == list(layers) and "lm_head" not in ratios
    mean = np.average(
        list(ratios.values()), weights=[layer.weight.numel() for layer in layers.values()]
    )
    assert 0.5 - 1e-9 <= mean < 0.52
    plan = qat.Plan((name, qat.LayerSpec(sparsity=ratio)) for name, ratio in ratios.items())
    assert kl(plan) < kl(qat.LayerSpec(sparsity=0.5))
    assert set(qat.calibrate_sparsity(net, BATCHES[:1], 0).values()) == {0}


def test_thresholds_give_their_ratios():
    net, name, seen = tiny.model(), "model.layers.1.mlp.down_proj", []
    threshold = qat.calibrate_thresholds(net, BATCHES, {name: 0.3})[name]
    net.get_submodule(name).register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    tiny.logits(net, torch.cat(BATCHES))
    assert (seen[0].abs() < threshold).float().mean() == pytest.approx(0.3, abs=0.005)


@pytest.mark.parametrize("sparsity", [0, 0.3])
def test_the_searched_plan_keeps_its_budget_and_beats_a_uniform_one(sparsity):
    net = tiny.model()
    plan = qat.search_plan(
        net, BATCHES, ["int3g32", "int4g32", "int5g32", "int6g32"], 4.5, sparsity=sparsity
    )
    specs = qat.prepare(net, plan).changed
    sizes = [net.get_submodule(name).weight.numel() for name in specs]
    assert np.average([spec.weight.bits for spec in specs.values()], weights=sizes) <= 4.5
    assert np.average([spec.sparsity for spec in specs.values()], weights=sizes) >= sparsity - 1e-9
    assert len({specs[f"model.layers.0.self_attn.{x}_proj"] for x in "qkv"}) == 1
    assert kl(plan) < kl(qat.LayerSpec("int4g32", sparsity=sparsity))


def test_the_solver_matches_brute_force():
    costs, usage = np.random.default_rng(0).random((2, 6, 3))
    picks = [p for p in itertools.product(range(3), repeat=6) if usage[range(6), p].sum() <= 2.5]
    assert tuple(choose(costs, [(usage, 2.5)])) == min(
        picks, key=lambda p: costs[range(6), p].sum()
    )


def test_padding_is_ignored():
    ids, spec = tiny.ids(2, 12), [qat.LayerSpec("int4", "int8")]
    padded = {
        "input_ids": torch.cat((ids, ids), 1),
        "attention_mask": (torch.arange(24) < 12).expand(2, -1),
    }
    same(*(measure_sensitivity(tiny.model(), [batch], spec).costs for batch in (ids, padded)))


def test_impossible_requests_fail_before_any_work():
    with pytest.raises(ValueError, match=r"cannot be met.*4\.5"):
        qat.search_plan(tiny.model(), None, ["int4g32", "int8"], 4)
    for target in (1, -0.1, float("nan")):
        with pytest.raises(ValueError, match=r"\[0, 1\)"):
            qat.calibrate_sparsity(tiny.model(), None, target)
