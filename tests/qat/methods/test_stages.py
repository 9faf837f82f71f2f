import copy

import pytest
import torch

import qat
import tiny
from qat.conversion.modes import in_float, quantized_layers, quantizers
from qat.methods.compaction import compact_frozen
from tiny import close, same

TRAIN, HELD_OUT = tiny.batches(12), tiny.batches(3, seed=9)


def prepared(spec, kind="llama"):
    net, teacher = tiny.model(kind), tiny.model(kind)
    qat.prepare(net, spec)
    return net, teacher


def kl(net, teacher):
    return qat.evaluate(net, HELD_OUT, teacher).kl


@pytest.mark.parametrize("kind", [*tiny.FAMILIES, "mixtral"])
def test_reshaping_keeps_the_float_function(kind):
    net, original = tiny.model(kind), tiny.model(kind)
    qat.reshape(net, TRAIN[:2], smoothing=0.5)
    close(tiny.logits(net), tiny.logits(original), 1e-4)
    weights = (qat.blocks(model)[0].attention().output.weight for model in (net, original))
    assert not torch.allclose(*weights)


def test_reshaping_works_under_fresh_adapters():
    net, teacher = prepared(qat.LayerSpec("int8"))
    qat.add_adapters(net, "lora", rank=2)
    qat.reshape(net, TRAIN[:2])
    with in_float(net):
        close(tiny.logits(net), tiny.logits(teacher), 1e-4)


def test_reshaping_tames_an_outlier_channel():
    teacher = tiny.model()
    for block in teacher.model.layers:
        block.post_attention_layernorm.weight.data[3] *= 50
        for layer in (block.mlp.gate_proj, block.mlp.up_proj):
            layer.weight.data[:, 3] /= 50
    net = copy.deepcopy(teacher)
    qat.prepare(net, qat.LayerSpec("mxfp4", "mxfp4"))
    before = kl(net, teacher)
    qat.reshape(net, TRAIN[:2])
    assert kl(net, teacher) < 0.7 * before


@pytest.mark.parametrize("rotation", [0, 16])
def test_reshaping_tames_values_that_are_large_in_no_single_channel(rotation):
    teacher, found = tiny.model(), []
    for block in teacher.model.layers:
        directions = torch.linalg.qr(torch.randn(16, 4))[0]
        stretch = torch.eye(16) + 30 * directions @ directions.T
        values, out = block.self_attn.v_proj.weight.data, block.self_attn.o_proj.weight.data
        values.copy_((stretch @ values.unflatten(0, (-1, 16))).flatten(0, 1))
        out.copy_((out.unflatten(1, (-1, 16)) @ stretch.inverse()).flatten(1))
    for smoothing in (0.0, None):
        plan = qat.Plan([("o_proj", qat.LayerSpec(None, "mxfp4", rotation=rotation))])
        qat.prepare(net := copy.deepcopy(teacher), plan)
        qat.reshape(net, TRAIN[:4], smoothing=smoothing)
        found.append(kl(net, teacher))
    assert found[1] < 0.25 * found[0]


def test_a_rotation_at_run_time_does_not_undo_that_of_the_values():
    found = []
    for rotation in (0, 16):
        plan = qat.Plan([("o_proj", qat.LayerSpec(None, "int4g16", rotation=rotation))])
        net, teacher = prepared(plan)
        for block in (*net.model.layers, *teacher.model.layers):
            block.self_attn.v_proj.weight.data[3::16] *= 50
            block.self_attn.o_proj.weight.data[:, 3::16] /= 50
        qat.reshape(net, TRAIN[:4], smoothing=0.0)
        found.append(kl(net, teacher))
    assert 0.7 < found[1] / found[0] < 1.4


def test_reshaping_by_fisher_information_spares_the_channels_that_count():
    """Some channels are large, and read with large weights, but by neurons that feed nothing."""
    teacher, found = tiny.model(), []
    for block in teacher.model.layers:
        block.post_attention_layernorm.weight.data[::8] *= 50
        block.mlp.down_proj.weight.data[:, :16] = 0
        for layer in (block.mlp.gate_proj, block.mlp.up_proj):
            layer.weight.data[16:, ::8] /= 50
            layer.weight.data[:16, ::8] *= 50
    for tokens in (0, 10**6):
        plan = qat.Plan([("gate_proj", spec := qat.LayerSpec(None, "nvfp4")), ("up_proj", spec)])
        qat.prepare(net := copy.deepcopy(teacher), plan)
        qat.reshape(net, TRAIN[:4], fisher_tokens=tokens)
        found.append(kl(net, teacher))
    assert found[1] < 0.3 * found[0]


@pytest.mark.parametrize("kind", [*tiny.FAMILIES, "mixtral"])
def test_reshaping_by_fisher_information_keeps_the_float_function(kind):
    (net, teacher), (plain, _) = prepared("w4a4", kind), prepared("w4a4", kind)
    qat.reshape(net, TRAIN[:2], fisher_tokens=10**6)
    qat.reshape(plain, TRAIN[:2])
    assert torch.equal(tiny.logits(net), tiny.logits(plain)) == (kind == "bert")  # only values fold
    with in_float(net):
        close(tiny.logits(net), tiny.logits(teacher), 1e-4)


def test_reshaping_leaves_the_inputs_that_thresholds_were_fixed_for():
    rules = [("layers.0", qat.LayerSpec("int8", "int8", threshold=0.1)), ("layers.1", "w8a8")]
    net, _ = prepared(qat.Plan(rules))
    before = copy.deepcopy(net.model.layers)
    qat.reshape(net, TRAIN[:2])
    close(net.model.layers[0].state_dict(), before[0].state_dict())
    assert not torch.allclose(net.model.layers[1].mlp.up_proj.weight, before[1].mlp.up_proj.weight)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2"])
def test_reshaping_concentrates_sparse_values_and_keeps_the_float_function(kind):
    net, teacher = prepared(qat.Plan([("@attention_out", qat.LayerSpec(sparsity=0.6))]), kind)
    before = kl(net, teacher)
    qat.reshape(net, TRAIN)
    assert kl(net, teacher) < 0.9 * before
    with in_float(net):
        close(tiny.logits(net), tiny.logits(teacher), 1e-4)


@pytest.mark.parametrize(
    "spec",
    [
        *map(
            qat.LayerSpec,
            ("int4g32", "uint3g32", "int4", "q4_0", "nf4", "ternary", "int4:tensor", "nvfp4:16x16"),
        ),
        *(qat.LayerSpec(desc, desc) for desc in ("nvfp4", "hif4", "mxfp4")),
        qat.LayerSpec("hif4", "hif4", rotation=64),
        qat.LayerSpec("int3g32", sparsity=0.25),
    ],
    ids=str,
)
def test_initialising_beats_rounding_and_stays_representable(spec):
    net, teacher = prepared(spec)
    before = kl(net, teacher)
    qat.initialise(net, TRAIN)
    assert kl(net, teacher) < 0.95 * before
    for layer in quantized_layers(net).values() if spec.weight else ():
        same(layer.pack("weight")[0].unpack(), layer.rounded())


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neo", "opt", "mixtral"])
def test_initialising_other_families(kind):
    net, teacher = prepared(qat.LayerSpec("int3g32"), kind)
    before = kl(net, teacher)
    qat.initialise(net, TRAIN)
    assert kl(net, teacher) < before


@pytest.mark.parametrize("stage", ["initialise", "reconstruct"])
@pytest.mark.parametrize("block", [0, 1])
def test_one_token_that_rounding_makes_massive_does_not_decide_the_fit(block, stage):
    def swell(layer, args):
        factors = torch.ones_like(args[0])
        factors[0, 3] = 1000 if layer.spec.weight else 1
        return args[0] * factors

    (net, teacher), (clean, _) = (prepared(qat.LayerSpec("int3g32")) for _ in range(2))
    before, others = kl(net, teacher), [teacher] * (stage == "reconstruct")
    getattr(qat, stage)(clean, TRAIN, *others)
    with net.model.layers[block].mlp.down_proj.register_forward_pre_hook(swell):
        getattr(qat, stage)(net, TRAIN, *others)
    assert before - kl(net, teacher) > 0.92 * (before - kl(clean, teacher)) > 0


def test_reconstruction_gains_with_one_block_of_gradients():
    net, teacher = prepared(qat.LayerSpec("int3g32"))
    before, holders = kl(net, teacher), []

    def count(_):
        holders.append(
            sum(any(p.grad is not None for p in b.parameters()) for b in net.model.layers)
        )

    for block in net.model.layers:
        block.mlp.up_proj.weight.register_post_accumulate_grad_hook(count)
    qat.reconstruct(net, TRAIN, teacher, steps=30)
    assert kl(net, teacher) < 0.95 * before and set(holders) == {1}


@pytest.mark.parametrize("mode", ["all", "scales", "lora"])
@pytest.mark.parametrize(
    "spec",
    [qat.LayerSpec("int3g32"), qat.LayerSpec("nvfp4", "nvfp4"), qat.LayerSpec("hif4", rotation=16)],
    ids=str,
)
def test_adapters_start_where_the_model_is_learn_and_merge_exactly(mode, spec):
    net, teacher = prepared(spec)
    qat.initialise(net, TRAIN[:2])
    start, keys = tiny.logits(net), list(net.state_dict())
    qat.add_adapters(net, mode, rank=4)
    same(tiny.logits(net), start)
    trained = [p for p in net.parameters() if p.requires_grad]
    if mode != "all":
        assert sum(p.numel() for p in trained) < sum(p.numel() for p in teacher.parameters()) / 4
    optimizer, losses = torch.optim.Adam(trained, 1e-3), []
    for _ in range(12):
        losses.append(qat.lm_loss(net, TRAIN[5], teacher))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0]
    end = tiny.logits(net)
    qat.merge_adapters(net)
    same(tiny.logits(net), end)
    assert list(net.state_dict()) == keys and all(p.requires_grad for p in net.parameters())


def test_padding_moves_no_calibration():
    ids = tiny.ids(4, 24)
    padded = {"input_ids": torch.cat((tiny.ids(4, 8, seed=3), ids), 1)}
    padded["attention_mask"] = (torch.arange(32) >= 8).long().expand(4, -1)
    states = []
    for batch in (ids, padded):
        net, _ = prepared("w4a4")
        qat.reshape(net, [batch])
        qat.initialise(net, [batch])
        qat.calibrate_inputs(net, [batch])
        assert all(q.input_range is not None for q in quantizers(net))
        states.append(net.state_dict())
    same(*states)


@pytest.mark.parametrize(
    "earlier, later",
    [("initialise", "reshape"), ("reconstruct", "reshape"), ("reconstruct", "initialise")],
)
@pytest.mark.parametrize("reloaded", [False, True])
def test_a_harmful_order_is_refused_and_changes_nothing(earlier, later, reloaded, tmp_path):
    net, teacher = prepared(qat.LayerSpec("int4g32"))
    getattr(qat, earlier)(net, TRAIN[:2], *[teacher] * (earlier == "reconstruct"))
    if reloaded:
        qat.save(net, tmp_path)
        net = qat.load(tmp_path)
    before = tiny.logits(net)
    with pytest.raises(ValueError, match=f"{later} must come before {earlier}"):
        getattr(qat, later)(net, TRAIN[:2])
    same(tiny.logits(net), before)


def test_merging_on_a_parent_unfreezes_what_a_part_froze():
    net, _ = prepared(qat.LayerSpec("int4g32"))
    net.model.embed_tokens.weight.requires_grad_(False)  # the user's own choice stays
    qat.add_adapters(net.model.layers[1], "lora")
    assert not net.model.layers[1].mlp.up_proj.weight.requires_grad
    qat.merge_adapters(net)
    assert [n for n, p in net.named_parameters() if not p.requires_grad] == [
        "model.embed_tokens.weight"
    ]


@pytest.mark.parametrize("mode", ["scales", "lora"])
@pytest.mark.parametrize("initialised", [False, True])
@pytest.mark.parametrize(
    "desc", ["int4g32", "uint3g32", "nvfp4", "mxfp4", "hif4", "q4_0", "int8", "nf4"]
)
def test_compact_weights_give_the_same_logits_in_less_room(desc, initialised, mode):
    net = tiny.model().bfloat16().float()
    qat.prepare(net, qat.LayerSpec(desc))
    if initialised:
        qat.initialise(net, TRAIN[:2])
    start = tiny.logits(net)
    qat.add_adapters(net, mode, rank=2)
    assert len(compact_frozen(net, torch.bfloat16, torch.device("cpu"))) == 14
    same(tiny.logits(net), start)
    layer = net.model.layers[0].mlp.up_proj
    held = sum(b.nbytes for b in layer.quantizer.adapter.compact.buffers())
    bits = 16 if mode == "lora" else qat.QType(desc).bits + 0.5
    assert held <= layer.weight.numel() * bits / 8 and layer.weight.untyped_storage().nbytes() == 4

    optimizer = torch.optim.Adam([p for p in net.parameters() if p.requires_grad], 1e-2)
    qat.lm_loss(net, TRAIN[0]).backward()
    optimizer.step()
    assert layer.quantizer.adapter.has_learned()
    end = tiny.logits(net)
    qat.merge_adapters(net)
    same(tiny.logits(net), end)
