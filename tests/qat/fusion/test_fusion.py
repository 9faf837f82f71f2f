import copy
import sys
import types

import pytest
import torch
from torch import nn
from transformers import AttentionInterface
from transformers.modeling_flash_attention_utils import _is_packed_sequence

import qat
import tiny
from qat.layers import apex, core
from qat.layers.norm import FusedLayerNorm, FusedRMSNorm
from tiny import close, same

MASKS = {
    "left": torch.arange(16) >= torch.tensor([[0], [6]]),
    "right": torch.arange(16) < torch.tensor([[16], [9]]),
}


def twins(kind, spec=None, **options):
    original = tiny.model(kind, attn_implementation="eager")
    if spec is not None:
        qat.prepare(original, spec)
    fused = copy.deepcopy(original)
    assert qat.fuse(fused, **options).changed
    return fused, original


def assert_alike(fused, original, mask=None):
    mask = torch.ones(2, 16, dtype=torch.bool) if mask is None else mask
    found, expected = (
        tiny.logits(net, attention_mask=mask.long())[mask] for net in (fused, original)
    )
    close(found, expected, 1e-4)
    close(tiny.gradients(fused, found), tiny.gradients(original, expected), 1e-4)


@pytest.mark.parametrize("kind", tiny.FAMILIES)
@pytest.mark.parametrize("spec", [None, qat.LayerSpec("nvfp4")], ids=str)
def test_fused_models_agree_with_the_originals(kind, spec):
    fused, original = twins(kind, spec)
    assert list(fused.state_dict()) == list(original.state_dict())
    for mask in (None, *MASKS.values()):
        assert_alike(fused, original, mask)
    if kind in tiny.CAUSAL:
        options = {"attention_mask": MASKS["left"].long(), "max_new_tokens": 4, "pad_token_id": 0}
        options |= {"output_logits": True, "return_dict_in_generate": True}
        close(
            *(torch.stack(net.generate(tiny.ids(), **options).logits) for net in (fused, original)),
            1e-4,
        )
    qat.unfuse(fused)
    assert repr(fused) == repr(original) and fused.config._attn_implementation == "eager"
    same(tiny.logits(fused), tiny.logits(original))


@pytest.mark.parametrize("kind", tiny.CAUSAL)
def test_with_quantized_inputs_the_kl_to_float_agrees(kind):
    reference = tiny.model(kind, attn_implementation="eager")
    found, expected = (
        qat.evaluate(net, tiny.batches(), reference).kl for net in twins(kind, "w4a4")
    )
    assert found == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("kind", ["llama", "olmo2", "gemma2", "glm"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_norms_and_mlps_keep_their_familys_bits(kind, dtype):
    fused, original = (
        net.to(dtype).model for net in twins(kind, qat.LayerSpec("nvfp4", "nvfp4", "mxfp8"))
    )
    x = torch.randn(3, 5, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    found, expected = (net.layers[0].mlp(net.norm(x)) for net in (fused, original))
    same(found, expected)
    close(
        tiny.gradients(fused, found),
        tiny.gradients(original, expected),
        1e-5 if dtype == torch.float32 else 0.03,
    )


def test_siblings_quantize_their_input_once(monkeypatch):
    calls, original = [], core.cast_activation
    monkeypatch.setattr(core, "cast_activation", lambda *a: calls.append(1) or original(*a))
    fused, _ = twins("llama", "w4a4")
    qat.calibrate_inputs(fused, tiny.batches(1))
    calls.clear()
    total = tiny.logits(fused).sum()
    assert len(calls) == 2 * 4
    for _ in range(2):
        calls.clear()
        total.backward(retain_graph=True)
        assert len(calls) == 2 * (4 + 7)  # the inputs again, and each layer's gradient


@pytest.mark.parametrize("frozen", [(), ("q_proj",), ("k_proj", "v_proj")])
@pytest.mark.parametrize("unused", [None, 0, 2])
def test_siblings_that_differ_in_backward_keep_their_own_gradients(frozen, unused):
    found, x = [], torch.randn(40, 64, generator=torch.Generator().manual_seed(0))
    for net in twins("llama", qat.LayerSpec("nvfp4", "nvfp4")):
        attention = net.model.layers[0].self_attn
        attention.k_proj.configure(qat.LayerSpec("nvfp4", "nvfp4", dw_input="int8"))
        for name in frozen:
            getattr(attention, name).requires_grad_(False)
        shared = net.model.norm(x).detach().requires_grad_()
        outputs = [getattr(attention, f"{name}_proj")(shared) for name in "qkv"]
        used = torch.cat([y for i, y in enumerate(outputs) if i != unused], -1)
        used.sum().backward(retain_graph=True)
        found.append(tiny.gradients(net, used))
    same(*found)


def test_policies_save_fewer_activations():
    def saved(net):
        storages, weights = {}, {p.data_ptr() for p in net.parameters()}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            output = tiny.logits(net, tiny.ids(2, 64))
        assert output.requires_grad
        return sum(size for address, size in storages.items() if address not in weights)

    assert saved(twins("llama", "w4a4")[0]) < 0.6 * saved(tiny.model())


def test_layer_norm_as_group_norm():
    assert_alike(*twins("gpt2", norms="group_norm"))


def test_unfuse_keeps_later_conversions():
    net, expected = tiny.model(), tiny.model()
    qat.fuse(net)
    with pytest.raises(ValueError, match="already"):
        qat.fuse(net)
    for model in (net, expected):
        qat.prepare(model, "w4a4")
    qat.unfuse(net)
    assert repr(net) == repr(expected)


def test_an_unknown_family_gets_a_notice(caplog):
    assert set(qat.fuse(tiny.model("opt")).changed.values()) == {"FusedLayerNorm"}
    assert "only norms are fused" in caplog.text


class Doubling(nn.Module):
    def __init__(self, original, factor):
        super().__init__()
        self.weight, self.factor = original.weight, factor

    def forward(self, x):
        return x * self.weight * self.factor


def shout(module, x):
    return x + 1


def test_a_users_policy_changes_instances_and_can_be_undone(monkeypatch):
    class Policy(qat.Replacer):
        def module_policy(self):
            description = qat.SubModuleReplacementDescription(
                "input_layernorm", Doubling, {"factor": 2}
            )
            self.append_or_create_submodule_replacement(description, "LlamaDecoderLayer")
            self.append_or_create_method_replacement(
                {"forward": shout}, type(self.model.model.layers[0].mlp)
            )
            self.append_or_create_attribute_replacement(
                {"self_attn.scaling": 9.0}, "LlamaDecoderLayer"
            )

    monkeypatch.setattr("qat.fusion.policies._POLICIES", {})
    qat.register_policy("llama", Policy)
    net, before = tiny.model(), tiny.logits(tiny.model())
    assert len(qat.fuse(net).changed) == 6
    block = net.model.layers[1]
    assert block.input_layernorm.factor == 2 and block.self_attn.scaling == 9 and block.mlp(1) == 2
    same(tiny.logits(tiny.model()), before)
    qat.unfuse(net)
    same(tiny.logits(net), before)


@pytest.mark.parametrize(
    "suffix, target, message",
    [
        ("mlp", "NoSuchLayer", "lacks"),
        ("nope", "LlamaDecoderLayer", "does not exist"),
        ("mlp", "LlamaDecoderLayer", "state-dict"),
    ],
)
def test_a_bad_policy_leaves_the_model_alone(suffix, target, message):
    class Policy(qat.Replacer):
        def module_policy(self):
            self.append_or_create_attribute_replacement({"scaling": 9.0}, "LlamaAttention")
            self.append_or_create_submodule_replacement(
                qat.SubModuleReplacementDescription(suffix, nn.Identity), target
            )

    net = tiny.model()
    with pytest.raises(ValueError, match=message):
        Policy().apply(net)
    same(tiny.logits(net), tiny.logits(tiny.model()))


@pytest.fixture
def fake_apex(monkeypatch):
    """A stand-in with NVIDIA's signatures. It lists the kernels that ran."""
    ran = []

    def norm(base):
        class Norm(base):
            def __init__(
                self, normalized_shape, eps=1e-5, elementwise_affine=True, memory_efficient=False
            ):
                super().__init__(normalized_shape, eps, elementwise_affine)
                self.register_forward_hook(lambda *_: ran.append("norm"))

            def forward(self, x):  # as apex does
                return super().forward(
                    x.bfloat16().float() if torch.is_autocast_enabled("cpu") else x
                )

        return Norm

    class FusedAdam(torch.optim.AdamW):
        def __init__(self, params, lr=1e-3, bias_correction=True, betas=(0.9, 0.999), eps=1e-8):
            super().__init__(params, lr, betas, eps)

        def zero_grad(self):
            ran.append("adam")
            super().zero_grad()

    parts = {
        "apex": {},
        "apex.normalization": {
            "FusedRMSNorm": norm(nn.RMSNorm),
            "FusedLayerNorm": norm(nn.LayerNorm),
        },
        "apex.optimizers": {"FusedAdam": FusedAdam},
    }
    for name, contents in parts.items():
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
        vars(sys.modules[name]).update(contents)
    apex.problem.cache_clear()
    yield ran
    apex.problem.cache_clear()


@pytest.mark.parametrize("kind", ["llama", "gemma2", "bert"])
def test_apex_when_present(kind, fake_apex):
    assert apex.chosen(None, torch.device("cuda")) and not apex.chosen(None, torch.device("cpu"))
    assert_alike(*twins(kind, norms="apex"))
    assert "norm" in fake_apex


def test_apex_in_a_run(fake_apex, run_settings):
    assert len(qat.train(**run_settings, backend="apex", stages="train")["losses"]) == 6
    assert fake_apex.count("adam") == 6


@pytest.mark.parametrize("state", ["absent", "unrelated", "no extension"])
def test_apex_when_absent_or_broken(state, fake_apex, monkeypatch, caplog):
    if state == "no extension":
        sys.modules["apex.normalization"].FusedRMSNorm = lambda *a, **k: __import__(
            "fused_layer_norm_cuda"
        )
    else:
        monkeypatch.setitem(
            sys.modules, "apex" if state == "absent" else "apex.normalization", None
        )
    for _ in range(2):
        assert not apex.chosen(None, torch.device("cuda"))
    assert caplog.text.count("Using torch's kernels") == (state != "absent")
    assert_alike(*twins("llama"))
    with pytest.raises(ValueError, match="apex backend cannot run"):
        qat.fuse(tiny.model(), norms="apex")


@pytest.mark.skipif(
    not torch.cuda.is_available() or bool(apex.problem()), reason="needs CUDA and apex"
)
def test_real_apex():
    x = torch.randn(4, 64, device="cuda")
    for cls, norm in (
        (FusedRMSNorm, tiny.model().model.norm),
        (FusedLayerNorm, tiny.model("gpt2").transformer.ln_f),
    ):
        close(cls.from_native_module(norm.cuda(), backend="apex")(x), norm(x))


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_apex_norms_keep_their_input_under_autocast(kind, fake_apex):
    (ours, _), (theirs, _) = (twins(kind, norms=norms) for norms in ("torch", "apex"))
    x = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
    norms = [
        next(m for m in n.modules() if isinstance(m, FusedRMSNorm | FusedLayerNorm))
        for n in (theirs, ours)
    ]
    with torch.autocast("cpu"):
        close(*(norm(x) for norm in norms))


def test_packed_documents_stay_apart_under_flash_attention(monkeypatch):
    """The stand-in looks for documents when transformers' FlashAttention does."""

    def flash(module, query, key, value, mask, position_ids=None, **_):
        seen = torch.ones(query.shape[2], query.shape[2], dtype=torch.bool).tril()
        if _is_packed_sequence(position_ids, len(query)):
            document = (position_ids[0] == 0).cumsum(0)
            seen &= document[:, None] == document
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, seen, enable_gqa=True)
        return mixed.transpose(1, 2), None

    net = tiny.model()
    batch = {"input_ids": tiny.ids(), "position_ids": torch.arange(16) % torch.tensor([[5], [9]])}
    expected = qat.lm_loss(net, batch)
    monkeypatch.setitem(AttentionInterface._global_mapping, "flash_attention_2", flash)
    net.config._attn_implementation = "flash_attention_2"
    close(qat.lm_loss(net, batch), expected)
