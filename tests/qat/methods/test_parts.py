"""Each part of a method against plain linear algebra, so that none can silently do nothing."""

import copy

import pytest
import torch

import qat
import tiny
from qat import LayerSpec
from qat.methods import layer_fit, rounding
from qat.methods.adapters import projections
from qat.methods.distillation_rates import distillation_rates, grid_rate, row_factors
from qat.methods.fisher import input_balance, output_fisher
from qat.methods.rates import learning_rates
from qat.pipeline.managed import placement_for_reading
from qat.pipeline.placement import InPlace
from qat.qtypes.fitting import search_ranges
from qat.qtypes.ops import quantize
from qat.training.optimizers import AdamW
from tiny import close

TRAIN, HELD_OUT = tiny.batches(12), tiny.batches(3, seed=9)


def correlated(tokens=512, width=64):
    torch.manual_seed(0)
    return torch.randn(tokens, width) @ (torch.eye(width) + 0.4 * torch.randn(width, width))


def textbook_gptq(weight, hessian, step, lowest, highest):
    """Frantar et al.'s update through the inverse Hessian, in order of importance."""
    weight, inverse = weight.double().clone(), hessian.double().inverse()
    for j in hessian.diagonal().argsort(descending=True):
        rounded = (weight[:, j] / step[:, j]).round().clamp(lowest, highest) * step[:, j]
        weight -= ((weight[:, j] - rounded) / inverse[j, j])[:, None] * inverse[j]
        inverse = inverse - inverse[:, j, None] * inverse[j] / inverse[j, j]
    return weight.float()


@pytest.mark.parametrize("at_once", [2**26, 5 * 64])
def test_compensation_is_as_good_as_textbook_gptq(at_once, monkeypatch):
    monkeypatch.setattr(rounding, "_WEIGHTS_AT_ONCE", at_once)
    x, weight, qtype = correlated(), torch.randn(48, 64), qat.QType("int3g32")
    hessian, fmt = x.T @ x, qtype.format
    ranges = search_ranges(weight, qtype, None, hessian.diagonal())
    grid, latent = rounding.grid_of(weight, fmt, None, ranges), weight.clone()
    rounding.GptqSolver(hessian.clone()).round(latent, grid, fmt)
    ours, plain = (quantize(w, qtype, block_ranges=ranges) for w in (latent, weight))
    theirs = textbook_gptq(weight, hessian, grid.step, fmt.element.lowest, fmt.element.highest)
    ours, plain, theirs = (((w - weight) @ x.T).square().sum() for w in (ours, plain, theirs))
    assert ours < theirs < 0.7 * plain


@pytest.mark.parametrize(
    "desc", ["int3g32", "uint3g32", "nvfp4", "mxfp4", "hif4", "q4_k", "q3_k", "iq4_nl", "q4_1"]
)
def test_searched_scales_round_the_important_columns_better(desc):
    torch.manual_seed(0)
    weight, importance, qtype = torch.randn(64, 128), torch.rand(128) ** 6, qat.QType(desc)
    ranges = search_ranges(weight, qtype, None, importance)
    searched, plain = (
        ((quantize(weight, qtype, block_ranges=r) - weight).square() * importance).sum()
        for r in (ranges, None)
    )
    assert searched < 0.97 * plain


def test_initialising_compensates_what_its_scales_leave():
    net, teacher, inputs = tiny.model(), tiny.model(), []
    for model in (net, teacher):  # channels that go together let one column stand in for another
        model.model.embed_tokens.weight.data = correlated(tiny.VOCABULARY)
    qat.prepare(net, qat.LayerSpec("int3g32"))
    qat.initialise(net, TRAIN)
    layer, original = (m.model.layers[0].self_attn.q_proj for m in (net, teacher))
    original.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    tiny.logits(teacher, HELD_OUT[0])
    nearest = layer.quantizer.round(original.weight.detach())
    ours, plain = ((inputs[0] @ (w - original.weight).T).norm() for w in (layer.rounded(), nearest))
    assert ours < 0.9 * plain


def test_a_later_layer_repairs_the_error_of_an_earlier_one(monkeypatch):
    monkeypatch.setattr(layer_fit, "_REPAIR_DAMPING", layer_fit.Damping(0.25, 0))
    net, teacher, outputs = tiny.model(), tiny.model(), []
    rules = [
        ("layers.0.mlp.up_proj", qat.LayerSpec("int2")),
        ("layers.0.mlp.down_proj", qat.LayerSpec("fp16")),
    ]
    qat.prepare(net, qat.Plan(rules))
    qat.initialise(net, TRAIN)
    unrepaired = copy.deepcopy(net)
    unrepaired.model.layers[0].mlp.down_proj.weight = teacher.model.layers[0].mlp.down_proj.weight
    for model in (teacher, net, unrepaired):
        model.model.layers[0].register_forward_hook(lambda _, args, output: outputs.append(output))
        tiny.logits(model, TRAIN[0])
    assert (outputs[1] - outputs[0]).norm() < 0.97 * (outputs[2] - outputs[0]).norm()


def test_the_rotation_spreads_an_outlier_among_the_values():
    def unevenness(model):
        seen = []
        with model.model.layers[0].self_attn.o_proj.register_forward_pre_hook(
            lambda _, a: seen.append(a[0])
        ):
            tiny.logits(model)
        energy = seen[0].flatten(0, 1).square().mean(0)[:16]
        return energy.max() / energy.mean()

    net = tiny.model()
    net.model.layers[0].self_attn.v_proj.weight.data[3] *= 50
    assert unevenness(net) > 15
    qat.reshape(net, TRAIN[:2], smoothing=0.0)
    assert unevenness(net) < 1.5


@pytest.mark.parametrize(
    "dead",
    ["self_attn.o_proj", "self_attn.v_proj", "mlp.down_proj", "mlp.up_proj", "input_layernorm"],
)
def test_a_weight_of_zeros_stays_finite(dead):
    net = tiny.model()
    net.model.layers[1].get_submodule(dead).weight.data.zero_()
    before = tiny.logits(net)
    qat.reshape(net, TRAIN[:2])
    close(tiny.logits(net), before, 1e-4)
    qat.prepare(net, "w4a4")
    qat.initialise(net, TRAIN[:2])
    assert tiny.logits(net).isfinite().all()


def test_the_fisher_information_streams_only_where_it_must_and_is_the_same():
    qat.prepare(net := tiny.model().bfloat16(), "w4a4")
    size, found, calls = 4 * sum(p.numel() for p in net.parameters()), [], []
    layer = net.model.layers[0].mlp.down_proj
    layer.register_forward_pre_hook(lambda *_: calls.append(len(found)))
    for room in (2, 1):
        store = placement_for_reading(torch.device("cpu"), int(4 * room * size))
        found.append(output_fisher(net, store, {0: TRAIN[0]}, [layer])[layer])
    assert calls == [0, 1, 1]
    close(*found)


def test_the_fisher_information_is_that_of_the_softmax():
    """For the last layer of a classifier it is known: diag(p) - p pᵀ, summed over the tokens."""
    torch.manual_seed(0)
    net, x = torch.nn.Sequential(torch.nn.Embedding(3, 4), torch.nn.Linear(4, 5)), torch.arange(3)
    batches = {seed: x.repeat(1, 2000) for seed in range(2)}
    found = output_fisher(net, InPlace(), batches, [net[1]])[net[1]] / 4000
    p = net(x).detach().softmax(-1)
    close(found, p.sum(0).diag() - p.T @ p, 0.05)
    assert all(parameter.requires_grad and parameter.grad is None for parameter in net.parameters())


def test_the_balance_of_an_input_undoes_a_scaling_of_its_channels():
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Embedding(50, 8), torch.nn.Linear(8, 20))
    batches, scale = {0: torch.arange(50).repeat(1, 20)}, 2 ** torch.linspace(-2, 2, 8)

    def factors():
        energy, fisher = input_balance(net, InPlace(), batches, [net[1]])[net[1]]
        return (energy / fisher).log() / 4

    before = factors()
    net[0].weight.data *= scale
    net[1].weight.data /= scale
    change = factors() - before
    close(change - change.mean(), scale.log(), 0.02)


def test_each_turn_of_rows_is_the_best_answer_to_those_before():
    g, weight = correlated(width=12).double(), torch.randn(12, 7).double()
    rows = rounding.OutputFeedback(weight, g.T @ g, 3)
    fisher, wanted = (g.T @ g)[rows.order][:, rows.order], weight[rows.order]
    errors = wanted[:0]
    for done in (0, 4, 8):
        shift = torch.linalg.solve(fisher[done:, done:], fisher[done:, :done] @ errors)
        close(target := rows.next_target(), (wanted[done:] + shift)[:4], 1e-9)
        rows.record_rounded(target.round())
        errors = torch.cat((errors, wanted[done : done + 4] - target.round()))


@pytest.mark.parametrize("desc", ["int3g32", "nvfp4", "q2_k", "int3:tensor"])
def test_rounding_for_the_loss_spares_the_outputs_that_count(desc):
    teacher, found = tiny.model(), []
    head = teacher.lm_head.weight.data
    teacher.lm_head.weight = torch.nn.Parameter(head[:, :4] @ torch.randn(4, head.shape[1]) / 2)
    for tokens in (0, 10**6):  # the answers depend on four directions alone
        qat.prepare(net := copy.deepcopy(teacher), qat.Plan([("1.mlp.down_proj", LayerSpec(desc))]))
        qat.initialise(net, TRAIN, fisher_tokens=tokens)
        found.append(qat.evaluate(net, HELD_OUT, teacher).kl)
    assert found[1] < 0.7 * found[0]


def test_a_searched_scale_takes_the_sign_that_suits_its_block():
    weight, qtype = torch.tensor([[2.0, 1, 0, -1] * 8, [-2.0, -1, 0, 1] * 8]), qat.QType("int2g32")
    ranges = search_ranges(weight, qtype, None, torch.ones(32))
    assert ranges.flatten().sign().tolist() == [-1, 1]
    close(qat.pack(weight, qtype, block_ranges=ranges).unpack(), weight, 0.02)


def test_a_column_that_another_can_make_up_for_counts_less():
    x = torch.randn(4096, 3, generator=torch.Generator().manual_seed(0))
    x[:, 0] = 2 * x[:, 1] + 0.1 * x[:, 0]
    importance = rounding.GptqSolver(x.T @ x).importance / len(x)
    close(importance, torch.tensor([0.01, 1, 1]), 0.05)


def test_weights_learn_faster_in_wider_cells():
    rates = []
    for weights in ("int4g32", "int3g32", "int2g32"):
        qat.prepare(net := tiny.model(), LayerSpec(weights))
        rates.append(learning_rates(net)["model.layers.0.mlp.up_proj.weight"])
    assert rates[0] < rates[1] < rates[2]


def test_distillation_rates_are_in_grid_steps_and_follow_the_length():
    name = "model.layers.0.mlp.up_proj.weight"
    for weights in ("int4g32", "int3g32"):
        qat.prepare(net := tiny.model(), LayerSpec(weights))
        layer = net.model.layers[0].mlp.up_proj
        groups = layer.rounded().reshape(-1, 32).sort().values.diff()
        step = groups.where(groups > 0, torch.inf).amin(-1).mean().item()
        count = sum(each.weight.numel() for each in projections(net))
        rate = distillation_rates(net, steps=1024, tokens=count)[name]
        assert rate / step == pytest.approx(grid_rate(1024, 1), rel=0.3)
    assert grid_rate(4096, 1) == pytest.approx(grid_rate(1024, 1) / 2)
    assert grid_rate(1024, 0.1 / 256) == pytest.approx(grid_rate(1024, 0.1) / 4)
    assert grid_rate(1024, 8) == grid_rate(1024, 0.125)
    assert grid_rate(4, 0.001) == grid_rate(64, 0.001)


@pytest.mark.parametrize("inputs, growth", [(None, 1), ("int8", 1), ("nvfp4", 8**0.25)])
def test_only_coarse_inputs_raise_the_rate_of_a_long_run(inputs, growth):
    qat.prepare(net := tiny.model(), LayerSpec("nvfp4", inputs))
    name = "model.layers.0.mlp.up_proj.weight"
    count = sum(each.weight.numel() for each in projections(net))
    short, long = (
        distillation_rates(net, 1024, tokens)[name] for tokens in (count // 8, 8 * count)
    )
    assert long / short == pytest.approx(growth)


@pytest.mark.parametrize("family, name", [("llama", "up_proj"), ("gpt2", "c_fc")])
def test_a_larger_row_takes_larger_steps(family, name):
    qat.prepare(net := tiny.model(family), LayerSpec("int4g32"))
    layer = next(module for path, module in net.named_modules() if path.endswith(name))
    with torch.no_grad():
        layer.matrix().copy_(layer.matrix().sign() / 64)
        layer.matrix()[0] *= 8
    before = layer.matrix().detach().clone()
    optimizer = AdamW([{"params": [layer.weight], "lr": 1e-3, "weight_decay": 0}])
    optimizer.rate_factors = row_factors(net)
    layer.weight.grad = torch.ones_like(layer.weight)
    optimizer.step(torch.amp.GradScaler("cpu", enabled=False))
    moved = before - layer.matrix()
    close(moved[0], torch.full_like(moved[0], 8e-3), 1e-3)
    close(moved[1:], torch.full_like(moved[1:], 1e-3), 1e-3)
