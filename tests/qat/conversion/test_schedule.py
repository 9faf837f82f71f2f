"""Plans that change their formats during training."""

import pytest

import qat
import tiny
from qat import LayerSpec, Plan
from samples import forget_formats

TRAINING = LayerSpec("nvfp4", "nvfp4", dx_grad="int4", dw_grad="int4")


def gradients(net):
    return tiny.gradients(net, tiny.logits(net))


def test_a_change_comes_at_its_step_and_equals_the_later_plan():
    changes = [
        {"at": 60, "match": "mlp", "set": {"input": "none"}},
        {"at": 0.29, "set": {"grad": "none"}},
    ]
    plan = Plan([("layers", TRAINING)], changes)
    phases = {
        28: Plan(plan.rules),
        29: Plan([("layers", "w4a4")]),
        60: Plan([("mlp", "nvfp4"), ("layers", "w4a4")]),
    }
    net = tiny.model()
    qat.prepare(net, plan)
    schedule = qat.Schedule(net, plan, steps=100)
    for done in (28, 29, 60, 28):
        schedule.apply(done)
        expected = tiny.model()
        qat.prepare(expected, phases[done])
        tiny.same(gradients(net), gradients(expected))


def test_a_new_weight_format_shares_tensor_scales_as_prepare_does():
    plan = Plan([("layers", "int8")], [{"at": 1, "set": {"weight": "nvfp4"}}])
    net, expected = tiny.model(), tiny.model()
    qat.prepare(net, plan)
    qat.Schedule(net, plan, steps=2).apply(1)
    qat.prepare(expected, "nvfp4")
    tiny.same(tiny.logits(net), tiny.logits(expected))


def test_a_schedule_survives_a_file_with_the_formats_that_it_needs(tmp_path, request):
    request.addfinalizer(forget_formats)
    qat.register_format("three", levels=[-1, 0, 1])
    change = {"at": 0.5, "set": {"grad": "three:sr", "dw_input": "none", "dx_weight": None}}
    plan = Plan([("layers", TRAINING)], [change])
    plan.save(tmp_path / "plan.json")
    forget_formats()
    net = tiny.model()
    qat.prepare(net, tmp_path / "plan.json")
    qat.Schedule(net, tmp_path / "plan.json", steps=2).apply(1)
    expected = LayerSpec("nvfp4", "nvfp4", "three:sr", dw_input="none")
    assert net.model.layers[0].mlp.up_proj.spec == expected


@pytest.mark.parametrize(
    "change, message",
    [
        ({"at": 1.0, "set": {"grad": "none"}}, "whole number"),
        ({"at": 0, "set": {"grad": "none"}}, "whole number"),
        ({"set": {"grad": "none"}}, "needs the keys"),
        ({"at": 1, "set": {"gard": "none"}}, "Did you mean 'grad'"),
        ({"at": 1, "set": {"sparsity": 0.5}}, "sets some of"),
        ({"at": 10, "set": {"grad": "none"}}, "would not come"),
        ({"at": 1, "match": "lm_head", "set": {"grad": "none"}}, "matches no quantized layer"),
    ],
)
def test_bad_changes_are_refused(change, message):
    net = tiny.model()
    qat.prepare(net, TRAINING)
    with pytest.raises(ValueError, match=message):
        qat.Schedule(net, Plan([("layers", TRAINING)], [change]), steps=10)
