import copy
import pickle

import pytest
import torch
from torch import nn

import qat
import tiny
from qat import LayerSpec, Plan
from qat.conversion.modes import quantizers
from qat.conversion.probing import check_quantizers_run
from tiny import close, same

W4A4 = LayerSpec("nvfp4", "nvfp4")
KINDS = ["llama", "gpt2", "bert", "mixtral", "qwen3_moe", "t5"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fused", [False, True])
def test_every_block_matrix_is_covered_and_really_quantized(kind, fused):
    net = tiny.model(kind)
    report = qat.prepare(net, W4A4)
    assert set(report.left.values()) <= {"embedding", "output head", "MoE router"}
    assert 0.5 < report.coverage < 1 and "output head" in str(report)
    if fused:
        qat.fuse(net)
    before = tiny.logits(net)
    for quantizer in quantizers(net):
        for coarser in (LayerSpec("int2", "nvfp4"), LayerSpec("nvfp4", "int2")):
            quantizer.configure(coarser)
            assert not torch.equal(tiny.logits(net), before)
        quantizer.configure(W4A4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_swap_keeps_everything_else(kind):
    net = tiny.model(kind).bfloat16()
    next(p for p in net.parameters() if p.ndim == 2).requires_grad_(False)
    state, before = net.state_dict(keep_vars=True), tiny.logits(net)
    flags = [p.requires_grad for p in net.parameters()]
    qat.prepare(net, LayerSpec())
    after = net.state_dict(keep_vars=True)
    assert list(after) == list(state) and all(after[key] is state[key] for key in state)
    assert flags == [p.requires_grad for p in net.parameters()]
    assert not any(module.training for module in net.modules())
    close(tiny.logits(net), before, 0.02 if kind in ("mixtral", "qwen3_moe") else 0)


def test_conversion_reads_no_values():
    with torch.device("meta"):
        net = tiny.model()
    assert len(qat.prepare(net, W4A4).changed) == 14
    assert net.model.layers[0].mlp(torch.empty(3, 64, device="meta")).shape == (3, 64)


def test_first_match_wins_on_whole_parts_and_roles():
    net = tiny.model(num_hidden_layers=11)
    rules = [("layers.1", None), ("@mlp_down", "w8a8"), ("layers.*.mlp", W4A4)]
    report = qat.prepare(net, Plan(rules))
    assert report.left["model.layers.1.mlp.up_proj"] == "excluded by 'layers.1'"
    assert report.changed["model.layers.10.mlp.up_proj"] == W4A4
    assert report.changed["model.layers.10.mlp.down_proj"] == LayerSpec("int8", "int8")
    assert len(report.changed) == 30


@pytest.mark.parametrize("pattern", ["proj", "q_prj", "layers.7", "@mlp_dwn"])
def test_a_pattern_that_matches_nothing_raises_before_any_change(pattern):
    net = tiny.model()
    with pytest.raises(ValueError, match="matches no layer"):
        qat.prepare(net, Plan([("mlp", W4A4), (pattern, None)]))
    assert not quantizers(net)


def test_a_format_stands_for_weights_in_that_format():
    expected = qat.prepare(tiny.model(), LayerSpec("int4g32")).changed
    for plan in ("int4g32", qat.QType("int4g32"), Plan([("layers", "INT4g32")])):
        assert qat.prepare(tiny.model(), plan).changed == expected
    assert Plan([("mlp", "e2m1k8b32C")]).rules[0][1] == LayerSpec("e2m1k8b32C")
    assert Plan([("mlp", "q4_0")]).rules[0][1] == LayerSpec("q4_0")
    assert "model.embed_tokens" in qat.prepare(tiny.model(), "q4_0").changed
    with pytest.raises(ValueError, match="Closest: int4g32"):
        qat.prepare(tiny.model(), "itn4g32")


def test_plans_survive_files(tmp_path):
    plan = Plan([("lm_head", None), ("*", LayerSpec("nvfp4", sparsity="2:4", dw_input="none"))])
    plan.save(tmp_path / "plan.json")
    assert plan.to_dict()["version"] == 3
    (tmp_path / "plan.yaml").write_text(
        "rules:\n- {match: lm_head, spec: null}\n"
        "- {match: '*', spec: {weight: nvfp4, sparsity: 2:4, dw_input: none}}"
    )
    reports = [qat.prepare(tiny.model(), p).changed for p in (plan, *tmp_path.iterdir())]
    assert reports[0] == reports[1] == reports[2] and hash(plan) == hash(copy.deepcopy(plan))


@pytest.mark.parametrize(
    "text, message",
    [
        ("wieght: nvfp4", "Did you mean 'weight'"),
        ("rules: []\nversion: 9", "format version 9"),
        ("a: &a [1]\nb: *a", "aliases"),
        ("[" * 100 + "]" * 100, "nest at most"),
        ("weight: !!python/name:os.getcwd", "could not determine a constructor"),
        ("#" * 2**23, "at most 4 MiB"),
    ],
    ids=lambda value: value[:12],
)
def test_bad_plan_files(tmp_path, text, message):
    (tmp_path / "plan.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        qat.prepare(tiny.model(), tmp_path / "plan.yaml")


@pytest.mark.parametrize("share", [True, False])
def test_layers_that_servers_fuse_share_a_tensor_scale(share):
    net = tiny.model()
    attention = net.model.layers[0].self_attn
    attention.k_proj.weight.data *= 7
    qat.prepare(net, W4A4, share_scales=share)
    layers = attention.q_proj, attention.k_proj, attention.v_proj
    joined = qat.fake_quantize(torch.cat([layer.weight for layer in layers]), "nvfp4")
    assert torch.equal(torch.cat([layer.rounded() for layer in layers]), joined) == share


@pytest.mark.parametrize("side", ["lm_head", "embed_tokens"])
def test_one_side_of_a_tie_leaves_the_other(side):
    net, table = tiny.model(), tiny.model().lm_head.weight
    qat.prepare(net, Plan([(side, LayerSpec("int3"))]))
    assert net.lm_head.weight is net.model.embed_tokens.weight
    head, rows = net.lm_head(torch.eye(64)).T, net.model.embed_tokens(torch.arange(len(table)))
    same(head if side == "lm_head" else rows, qat.fake_quantize(table, "int3"))
    same(rows if side == "lm_head" else head, table)


def test_frozen_scales_part_a_token_from_later_ones_and_neighbours():
    net = tiny.model()
    qat.prepare(net, LayerSpec("nvfp4", "nvfp4", kv="fp8:tensor"))
    qat.calibrate_inputs(net, tiny.batches())
    ids, other = tiny.ids(), tiny.ids(seed=5)
    other[0, :8] = ids[0, :8]
    same(tiny.logits(net, ids)[0, :8], tiny.logits(net, other)[0, :8])


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neo"])
def test_keys_and_values_round_alike_in_training_and_generation(kind):
    net, ids = tiny.model(kind).double(), tiny.ids(1, 6)
    plain = tiny.logits(net, ids)
    qat.prepare(net, LayerSpec(kv="int4"))
    assert (tiny.logits(net, ids) - plain).abs().max() > 1e-2
    options = {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    made = net.generate(ids, max_new_tokens=4, min_new_tokens=4, **options)
    whole = tiny.logits(net.train(kind == "llama"), made.sequences, use_cache=False)
    close(torch.stack(made.logits, 1).float(), whole[:, 5:-1].float(), 1e-4)
    assert any("k_proj" in name or "c_attn" in name for name in tiny.gradients(net, whole))


def test_copies_keep_every_setting():
    net = tiny.model()
    qat.prepare(net, LayerSpec("nvfp4", "nvfp4", "mxfp8", kv="int8", sparsity=0.2))
    qat.calibrate_inputs(net, tiny.batches())
    qat.set_fastforward(net)
    qat.fuse(net)
    expected = tiny.logits(net)
    for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        same(tiny.logits(twin), expected)
        close(tiny.gradients(twin, tiny.logits(twin)), tiny.gradients(net, tiny.logits(net)), 0)
        qat.unfuse(twin)
        same(tiny.logits(twin), expected)


@pytest.mark.parametrize("preset", ["w4a4", "nvfp4-training"])
def test_activation_checkpointing_changes_no_gradient(preset):
    net, found = tiny.model(use_cache=False).train(), []
    qat.prepare(net, preset)
    qat.fuse(net)
    for _ in range(2):
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16):
            logits = tiny.logits(net)
        found.append(tiny.gradients(net, logits))
        (
            getattr(net, "activation_checkpointing_enable", None)
            or net.gradient_checkpointing_enable
        )()
    close(*found, 0)


@pytest.mark.parametrize("kind, fused", [("llama", True), ("mixtral", False)])
def test_whole_models_compile_in_one_graph(kind, fused):
    net = tiny.model(kind, num_hidden_layers=1, use_cache=False)
    qat.prepare(net, LayerSpec("nvfp4", "mxfp8" if fused else None, sparsity=0.25 * fused))
    if fused:
        qat.fuse(net)
    found, expected = (
        torch.compile(net, fullgraph=True, backend="aot_eager")(tiny.ids()).logits,
        tiny.logits(net),
    )
    close(found, expected, 1e-4)
    close(tiny.gradients(net, found), tiny.gradients(net, expected), 1e-4)


def test_a_layer_compiles_with_inductor():
    torch.manual_seed(0)
    net, x = nn.Sequential(nn.Linear(32, 32, bias=False)), torch.randn(20, 32)
    qat.prepare(net, "hif4-training")
    found, expected = torch.compile(net, fullgraph=True)(x), net(x)
    close(found, expected)
    close(tiny.gradients(net, found), tiny.gradients(net, expected))


def test_an_offloaded_model_is_refused():
    from accelerate import cpu_offload

    with pytest.raises(ValueError, match="offloaded"):
        qat.prepare(cpu_offload(tiny.model(), torch.device("cpu")), W4A4)


def test_a_layer_that_the_model_never_calls_is_found():
    net = tiny.model()
    qat.prepare(net, W4A4)
    mlp = net.model.layers[0].mlp
    mlp.forward = lambda x: mlp.down_proj(x @ mlp.up_proj.weight.T * mlp.gate_proj(x))
    with pytest.raises(ValueError, match=r"mlp\.up_proj and never calls it"):
        check_quantizers_run(net, tiny.ids())


def test_skipped_blocks_are_not_expected_to_run(caplog):
    net = tiny.model()
    qat.prepare(net, W4A4)
    first, second = net.model.layers
    second.forward = lambda hidden, *args, **kwargs: hidden
    check_quantizers_run(net, tiny.ids(), skip=[second])
    assert not caplog.records
    check_quantizers_run(net, tiny.ids())
    assert "never reaches 7 layers" in caplog.text
    first.mlp.forward = lambda x: x @ first.mlp.up_proj.weight[:64].T
    with pytest.raises(ValueError, match=r"mlp\.up_proj and never calls it"):
        check_quantizers_run(net, tiny.ids(), skip=[second])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("sparsity", [0.0, 0.25])
def test_tracers_and_transforms_see_the_operators(sparsity):
    from torch.fx.experimental.proxy_tensor import make_fx

    torch.manual_seed(0)
    net, x, other = nn.Sequential(nn.Linear(32, 8)), torch.randn(4, 32), torch.randn(4, 32)
    qat.prepare(net, LayerSpec("nvfp4", "mxfp4", sparsity=sparsity))
    with torch.no_grad():
        traced = [make_fx(net)(x), torch.export.export(net, (x,)).module()]
        traced += [] if sparsity else [torch.jit.trace(net, x)]  # it cannot view a mask as bytes
        for twin in (*traced, torch.vmap(net)):
            close(twin(other), net(other))
