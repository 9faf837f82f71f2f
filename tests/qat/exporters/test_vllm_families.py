"""Families with experts of their own kind, towers or prediction heads, as vLLM is given them.

The models are those that `scripts/benchmarks/vllm_schemes.py` runs in vLLM itself.
"""

import json
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from compressed_tensors.utils import match_name
from safetensors.torch import load_file

import qat
import tiny
from qat import LayerSpec, Plan
from qat.conversion.modes import quantized_layers
from qat.exporters import exporting
from qat.exporters.compressed_schemes import scheme_of
from qat.layers.experts import QExperts
from qat.storage.compressed import decode
from tiny import same

BENCHMARK = runpy.run_path(str(Path(__file__).parents[3] / "scripts/benchmarks/vllm_schemes.py"))
INT4 = LayerSpec("int4g32")
MXFP4_EXPERTS = Plan([("experts", LayerSpec("mxfp4"))])


def prepared(folder, kind, plan, opener=None):
    net = BENCHMARK["float_model"](BENCHMARK["Case"](kind, plan, opener=opener), folder / "float")
    qat.prepare(net, plan)
    exporting.adapt(net, "vllm", share_scales=True)
    return net


def exported(net, folder, target="vllm"):
    qat.export(net, folder / "out", target)
    settings = json.loads((folder / "out/config.json").read_text())["quantization_config"]
    return load_file(folder / "out/model.safetensors"), settings


def first_experts(net):
    layers = quantized_layers(net).items()
    return next((name, layer) for name, layer in layers if isinstance(layer, QExperts))


def listed(name, targets):
    return any(match_name(name, target) for target in targets)


@pytest.mark.parametrize(
    "kind, prefix, stack, projections",
    [
        ("gemma4", "model.language_model.layers.0", "gate_up_proj", ["gate_proj", "up_proj"]),
        ("nemotron_h", "backbone.layers.1.mixer", "up_proj", ["up_proj"]),
        ("qwen3_5_moe", "model.language_model.layers.0.mlp", "down_proj", ["down_proj"]),
    ],
    ids=["gemma4", "nemotron_h", "qwen3_5_moe"],
)
def test_experts_are_stored_one_by_one(kind, prefix, stack, projections, tmp_path):
    net = prepared(tmp_path, kind, INT4)
    tensors, _ = exported(net, tmp_path)
    scheme = scheme_of(INT4.weight, None)
    pieces = []
    for projection in projections:
        place = f"{prefix}.experts.2.{projection}"
        own = {key: tensors[f"{place}.{key}"] for key in ("weight_packed", "weight_scale")}
        own["weight_shape"] = tensors[f"{place}.weight_shape"]
        pieces.append(decode(own, scheme, scheme.format).bfloat16())
    same(torch.cat(pieces), first_experts(net)[1].rounded(stack, torch.bfloat16)[2])
    assert f"{prefix}.experts.{stack}" not in tensors


@pytest.mark.parametrize("target", ["vllm", "compressed-tensors"])
def test_gpt_oss_gets_the_layout_of_its_own_checkpoints(target, tmp_path):
    net = prepared(tmp_path, "gpt_oss", MXFP4_EXPERTS)
    tensors, settings = exported(net, tmp_path, target)
    assert settings["quant_method"] == exporting.exporter_for(target).default_weights(net)
    assert tensors["model.layers.1.mlp.experts.gate_up_proj_blocks"].shape == (4, 512, 4, 16)
    decoding = transformers.Mxfp4Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", quantization_config=decoding
    )
    name, experts = first_experts(net)
    for stack in ("gate_up_proj", "down_proj"):
        same(theirs.get_parameter(f"{name}.{stack}").data, experts.rounded(stack, torch.bfloat16))
        bias = f"{name}.{stack}_bias"
        same(theirs.get_parameter(bias).data.float(), net.get_parameter(bias).data)


@pytest.mark.parametrize(
    "plan, message",
    [
        (LayerSpec("mxfp4"), "q_proj.*--exclude self_attn"),
        (Plan([("experts", INT4)]), "other than mxfp4"),
        (Plan([("layers.0.mlp.experts", LayerSpec("mxfp4"))]), "layers.1.mlp.experts is in float"),
    ],
    ids=["attention", "integers", "one block"],
)
def test_gpt_oss_is_refused_what_its_layout_lacks(plan, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        exporting.check(prepared(tmp_path, "gpt_oss", plan), "vllm", None)


@pytest.mark.parametrize("kind", ["gpt_oss", "gemma4", "nemotron_h", "qwen3_5_moe"])
def test_a_run_exports_the_family(kind, run_settings, tokenizer, tmp_path):
    BENCHMARK["float_model"](BENCHMARK["Case"](kind, None), tmp_path / "float")
    tokenizer.save_pretrained(tmp_path / "float")
    given = {"model": str(tmp_path / "float"), "export": "vllm"}
    given |= {"stages": "none", "eval_windows": 1}
    qat.train(**run_settings | given)
    source = load_file(tmp_path / "float/model.safetensors")
    tensors = load_file(tmp_path / "run/vllm/model.safetensors")
    assert any("experts" in name and name.endswith(("_packed", "_blocks")) for name in tensors)
    beside = {name: t for name, t in source.items() if "vis" in name or name.startswith("mtp.")}
    same({name: tensors[name] for name in beside}, beside)


def test_transformers_holds_the_experts_of_nemotron_h(tmp_path):
    net = prepared(tmp_path, "nemotron_h", Plan([("experts", INT4)]))
    exported(net, tmp_path, "compressed-tensors")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    name, experts = first_experts(net)
    for stack in ("up_proj", "down_proj"):
        same(theirs.get_parameter(f"{name}.{stack}").data, experts.rounded(stack, torch.bfloat16))


def test_float_experts_of_nemotron_h_are_ignored_under_each_name_that_vllm_asks_for(tmp_path):
    _, settings = exported(prepared(tmp_path, "nemotron_h", Plan([("in_proj", INT4)])), tmp_path)
    for projection in ("up_proj", "down_proj", None):
        assert listed(f"model.layers.1.mixer.experts.0.{projection}", settings["ignore"])


def test_the_experts_of_gemma4_are_not_for_transformers(tmp_path):
    net = prepared(tmp_path, "gemma4", INT4)
    with pytest.raises(ValueError, match="export to 'vllm'"):
        exported(net, tmp_path, "compressed-tensors")
    exported(net, tmp_path)
    with pytest.raises(ValueError, match="for vLLM only"):
        transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "out")


def test_gemma4_names_the_values_that_it_takes_from_its_keys(tmp_path):
    plan = Plan([("experts", INT4), ("self_attn", LayerSpec("int8"))])
    net = prepared(tmp_path, "gemma4", plan)
    tensors, settings = exported(net, tmp_path)
    attention = "model.language_model.layers.1.self_attn"
    assert not any(name.startswith(f"{attention}.v_proj") for name in tensors)
    groups = {g["weights"]["num_bits"]: g["targets"] for g in settings["config_groups"].values()}
    assert f"{attention}.v_proj" in groups[8]

    qat.prepare(net, Plan([("language_model.layers.1.self_attn.k_proj", INT4)]))
    with pytest.raises(ValueError, match=r"joins .*k_proj.*one format"):
        exporting.check(net, "vllm", None)


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
def test_the_tower_and_the_prediction_head_stay_in_float(kind, tmp_path):
    tensors, settings = exported(prepared(tmp_path, kind, INT4), tmp_path)
    linears = ["model.visual.blocks.0.attn.qkv", "mtp.fc", "mtp.layers.0.self_attn.q_proj"]
    assert all(tensors[f"{name}.weight"].dtype == torch.bfloat16 for name in linears)
    if kind == "qwen3_5_moe":  # They are stored as stacks, but vLLM asks for the first one.
        linears += [f"mtp.layers.0.mlp.experts.0.{part}_proj" for part in ("gate", "up", "down")]
    assert all(listed(name, settings["ignore"]) for name in linears)
    assert not listed("model.language_model.layers.1.self_attn.q_proj", settings["ignore"])


def test_qwen3_5_without_its_tower_exports_none(tmp_path, caplog):
    net = prepared(tmp_path, "qwen3_5", INT4, opener="AutoModelForCausalLM")
    tensors, _ = exported(net, tmp_path)
    assert "mtp.fc.weight" in tensors and not any("visual" in name for name in tensors)
    assert "without its towers" in caplog.text
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype="float32")
    tiny.close(tiny.logits(theirs), tiny.logits(net), 0.05)
