"""No export for a server has a negative scale in a group of 4-bit weights."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file

import qat
import tiny
from qat import LayerSpec
from qat.exporters import exporting


def searched(kind="llama", target=None):
    net = tiny.model(kind)
    qat.prepare(net, LayerSpec("int4g32"))
    if target is not None:
        exporting.adapt(net, target, share_scales=True)
    qat.initialise(net, tiny.batches(1))
    return net


def stored(folder):
    """Whether the file has zero points, after checking that no scale is negative."""
    tensors = load_file(folder / "model.safetensors")
    scales = torch.cat([t.flatten() for name, t in tensors.items() if name.endswith("_scale")])
    assert scales.min() >= 0
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    (group,) = settings["config_groups"].values()
    has_zero_points = any(name.endswith("zero_point") for name in tensors)
    assert group["weights"]["symmetric"] != has_zero_points
    return has_zero_points


@pytest.mark.parametrize("target", ["vllm", "compressed-tensors"])
def test_training_for_a_server_keeps_scales_positive(target, tmp_path):
    net = searched("qwen3_moe", target)
    assert qat.export(net, tmp_path, target).bits < 4.6
    assert not stored(tmp_path)


@pytest.mark.parametrize("packed", [False, True])
def test_negative_scales_become_zero_points(packed, tmp_path):
    net = searched()
    layer = net.model.layers[0].mlp.up_proj
    assert layer.pack("weight")[0].parts["scales"].min() < 0
    if packed:
        net = qat.load(qat.export(net, tmp_path / "packed").path)
    qat.export(net, tmp_path / "out", "vllm")
    assert stored(tmp_path / "out") and "zero points" in (tmp_path / "out/README.md").read_text()
    assert net.model.layers[0].mlp.up_proj.spec.weight.desc == "int4g32"
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    tiny.logits(theirs)  # The first call decodes the weights.
    tiny.same(theirs.model.layers[0].mlp.up_proj.weight.data, layer.rounded(dtype=torch.bfloat16))


def test_experts_with_negative_scales_are_for_vllm_alone(tmp_path):
    net = searched("qwen3_moe")
    with pytest.raises(ValueError, match=r"negative scales.*export to 'vllm'"):
        qat.export(net, tmp_path, "compressed-tensors")
    qat.export(net, tmp_path, "vllm")
    assert stored(tmp_path) and "from_pretrained" not in (tmp_path / "README.md").read_text()
    with pytest.raises(ValueError, match="for vLLM only"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_pos_changes_only_the_search():
    plain, positive = qat.QType("int4g32").format, qat.QType("int4g32:pos").format
    assert replace(positive, positive_scales=False) == plain
    assert min(plain.rule.search_factors(plain)) < 0 < min(positive.rule.search_factors(positive))
    with pytest.raises(ValueError, match="does not apply"):
        qat.QType("nvfp4:pos")
