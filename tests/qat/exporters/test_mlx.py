"""MLX folders, in mlx-lm itself."""

import json

import numpy as np
import pytest
import torch
import transformers

import census
import qat
import tiny
from qat.exporters import exporting
from qat.exporters.mlx.families import FAMILIES
from qat.verification.served import MlxModel

mx = pytest.importorskip("mlx.core")
mlx_lm = pytest.importorskip("mlx_lm")

IDS = tiny.ids(1, 12) % 300
DOWN = "model.layers.1.mlp.down_proj"
MULTIMODAL = ("mistral3", "qwen3_5", "qwen3_5_moe", "gemma3", "gemma4")
_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
OWN = {"gemma4_text": _EXPERTS | {"moe_intermediate_size": 64}}
OWN["lfm2"] = {"layer_types": ["conv", "full_attention"] * 2}
OWN["gemma3_text"] = {"layer_types": ["sliding_attention", "full_attention"] * 2}


def family_model(kind):
    """Its rotary base is no default of mlx-lm, and a window that mlx-lm heeds is short."""
    changes = dict(OWN.get(kind, {}))
    if kind in MULTIMODAL:
        config = census.small_config(transformers.CONFIG_MAPPING[kind])
        if kind == "gemma3":
            config.text_config.update(OWN["gemma3_text"])
        torch.manual_seed(0)
        net = transformers.AutoModelForImageTextToText.from_config(config).eval()
        with torch.no_grad():
            for parameter in net.parameters():
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
        return net
    if FAMILIES[kind].has_windows:
        changes["sliding_window"] = 5
    usual = transformers.CONFIG_MAPPING[kind]().rope_parameters
    if "rope_theta" in usual:
        changes["rope_parameters"] = usual | {"rope_theta": 300.0}
    return census.build(kind, **changes)


def exported(net, plan, folder, adapts=True):
    qat.prepare(net, plan)
    if adapts:
        exporting.adapt(net, "mlx", share_scales=True)
    qat.export(net, folder / "mlx", "mlx")
    served = MlxModel(folder / "mlx", net.config)
    served.mlx_model.set_dtype(mx.float32)
    return served


@torch.no_grad()
def assert_same_logits(served, net):
    feed = served.start()
    ids = IDS[0].tolist()
    logits = torch.cat([feed(ids[:-2]), feed(ids[-2:-1]), feed(ids[-1:])])
    tiny.close(logits, net(IDS).logits[0], 5e-4)


@pytest.mark.parametrize("kind", FAMILIES)
def test_family_runs_in_mlx(kind, tmp_path):
    net = family_model(kind)
    assert_same_logits(exported(net, qat.LayerSpec("affine4g32"), tmp_path), net)


@pytest.mark.parametrize(
    "desc",
    [
        *("affine2", "affine3g32", "affine4", "affine5", "affine6", "affine8g32", "uint4g32"),
        *("int4g32", "int3g64", "int8g32:fp16", "q4_0", "q4_1", "q8_0"),
        *("mxfp4", "mxfp4:rceil", "mxfp8", "nvfp4"),
    ],
)
def test_mlx_decodes_exactly_the_trained_weights(desc, tmp_path):
    net = tiny.model()
    served = exported(net, qat.LayerSpec(desc), tmp_path, adapts=desc in ("uint4g32", "nvfp4"))
    layer = served.mlx_model.model.layers[1].mlp.down_proj
    weights = mx.dequantize(
        *(layer.weight, layer.scales, layer.get("biases")),
        *(layer.group_size, layer.bits, layer.mode),
        dtype=mx.float32,
    )
    tiny.same(torch.from_numpy(np.array(weights)), net.get_submodule(DOWN).rounded())
    assert_same_logits(served, net)


@pytest.mark.parametrize("head", [None, "affine6", "affine4"], ids=str)
def test_a_mix_with_a_tied_embedding(head, tmp_path):
    net = tiny.model()
    rules = {"embed_tokens": "affine6", "lm_head": head, "down_proj": "mxfp4", "*": "affine4"}
    plan = qat.Plan((name, desc and qat.LayerSpec(desc)) for name, desc in rules.items())
    served = exported(net, plan, tmp_path)
    assert ("lm_head" in served.mlx_model) == (head != "affine6")
    assert_same_logits(served, net)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_experts_may_stay_in_float(kind, tmp_path):
    net = census.build(kind)
    plan = qat.Plan([("q_proj", qat.LayerSpec("affine4"))])
    assert_same_logits(exported(net, plan, tmp_path), net)


def test_a_run_on_a_16_bit_model_stays_in_bf16_and_writes_text(run_settings, tokenizer, tmp_path):
    tiny.model().half().save_pretrained(tmp_path / "half")
    tokenizer.save_pretrained(tmp_path / "half")
    given = {"model": str(tmp_path / "half"), "weights": "uint4g64", "export": "mlx", "steps": 2}
    qat.train(**run_settings | given)
    folder = tmp_path / "run/mlx"
    assert json.loads((folder / "config.json").read_text())["quantization"]["group_size"] == 64
    model, mlx_tokenizer = mlx_lm.load(str(folder))
    assert model(mx.array([[5, 6]])).dtype == mx.bfloat16
    assert mlx_lm.generate(model, mlx_tokenizer, "The miller", max_tokens=4)


@pytest.mark.parametrize(
    "kind, changes, spec, message",
    [
        ("llama", {}, ("hif4",), "the nearest that would work is weight=affine4"),
        ("llama", {}, ("int4g32", "int8"), "the nearest that would work is weight=int4g32"),
        ("llama", {}, ("affine4g128",), "a width of 64, which 128 does not divide"),
        ("llama", {"hidden_act": "relu"}, ("affine4",), "with silu, not with relu"),
        ("bloom", {}, ("affine4",), "has not been checked with bloom"),
    ],
)
def test_refusals(kind, changes, spec, message, tmp_path):
    net = tiny.model(kind, **changes)
    qat.prepare(net, qat.LayerSpec(*spec))
    with pytest.raises(ValueError, match=message):
        qat.export(net, tmp_path / "mlx", "mlx")


def test_an_ignored_window_is_on_the_card(tmp_path):
    exported(tiny.model("mistral"), qat.LayerSpec("affine4"), tmp_path)
    assert "exact only for the first 5 tokens" in (tmp_path / "mlx/README.md").read_text()


@pytest.mark.parametrize(
    "target, width, expected",
    [
        ("mlx", 256, "affine4"),
        ("mlx", 96, "affine4g32"),
        ("gguf", 256, "q4_k"),
        ("gguf", 96, "iq4_nl"),
        ("vllm", 256, "int4g32:pos"),
    ],
)
def test_default_weights_follow_the_widths(target, width, expected):
    with torch.device("meta"):
        net = tiny.model(hidden_size=width, intermediate_size=512, head_dim=64)
    assert exporting.exporter_for(target).default_weights(net) == expected
    assert type(net.get_submodule(DOWN)) is torch.nn.Linear
