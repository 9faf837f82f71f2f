"""A model whose layers are packed exports as the one with master weights does."""

import copy
import json

import gguf
import pytest
import torch

import for_gguf
import qat
import tiny
from qat import LayerSpec, Plan
from qat.exporters import exporting
from qat.exporters.gguf import llama_cpp
from qat.exporters.record import RECORD, files_in
from qat.exporters.weights import rounded_layers
from qat.layers.packed import PackedWeight, hold_packed
from qat.layers.quantizer import Quantizer
from qat.verification.inspection import Findings, inspect

NVFP4 = LayerSpec("nvfp4", "nvfp4", kv="fp8:tensor")
ALL_INT8 = Plan([("embed_tokens", LayerSpec("int8")), ("*", LayerSpec("int8"))])
CASES = {
    "packed, rotated": ("packed", "llama", LayerSpec("nvfp4", "nvfp4", kv="int8", rotation=16)),
    "packed, tied": ("packed", "llama", ALL_INT8),
    "packed, conv1d": ("packed", "gpt2", LayerSpec("uint3g32")),
    "packed, experts": ("packed", "mixtral", LayerSpec("q4_k")),
    "transformers, scales": ("compressed-tensors", "llama", NVFP4),
    "transformers, experts": ("compressed-tensors", "mixtral", LayerSpec("int4g32")),
    "vllm, rotated": ("vllm", "llama", LayerSpec("uint4g32", rotation=32)),
    "vllm, head": ("vllm", "llama", Plan([("lm_head", LayerSpec("int8", "int8"))])),
    "vllm, experts": ("vllm", "mixtral", NVFP4),
    "gguf, tied mix": ("gguf", "llama", "q4_k_m"),
    "gguf, conv1d": ("gguf", "gpt2", "q3_k_l"),
    "gguf, experts": ("gguf", "mixtral", LayerSpec("nvfp4")),
}


def trained(folder, target, kind, plan):
    """A model with a bf16 source, and with searched scales where they are cheap to find."""
    source = for_gguf.model(kind)
    source.bfloat16().save_pretrained(folder)
    net = type(source).from_pretrained(folder, dtype=torch.float32)
    qat.prepare(net, plan)
    exporting.adapt(net, target, share_scales=True)
    if kind == "llama":
        qat.initialise(net, tiny.batches(1))
    qat.calibrate_inputs(net, tiny.batches(1))
    return net


def packed_copy(net, chosen=lambda name: True):
    net = copy.deepcopy(net)
    weights = {}
    for layer_name, layer in rounded_layers(net).items():
        for name in layer.weight_names() if chosen(layer_name) else ():
            weights[layer, name] = PackedWeight(layer.pack(name), getattr(layer, name).shape)
    for (layer, name), weight in weights.items():  # Layers that share a scale read each other.
        hold_packed(layer, name, weight)
    return net


def contents(folder):
    """The bytes of each file. safetensors orders its metadata at random, so headers are parsed."""
    files = {name: (folder / name).read_bytes() for name in files_in(folder)}
    if files.pop(f"out/{RECORD}", None):
        weights = files["out/model.safetensors"]
        end = 8 + int.from_bytes(weights[:8], "little")
        files["header"], files["out/model.safetensors"] = json.loads(weights[8:end]), weights[end:]
    return files


@pytest.fixture
def encodings(monkeypatch):
    calls, pack = [], Quantizer.pack

    def counted(self, weight, product, slot):
        calls.append((self, slot))
        return pack(self, weight, product, slot)

    monkeypatch.setattr(Quantizer, "pack", counted)
    return calls


@pytest.mark.parametrize("case", CASES)
def test_the_files_are_the_same(case, tokenizer, tmp_path, encodings):
    target = CASES[case][0]
    net = trained(tmp_path / "source", *CASES[case])
    partly = packed_copy(net, lambda name: "mlp" in name or name == "lm_head")
    packed = packed_copy(net)
    for name, model in {"masters": net, "partly": partly, "packed": packed}.items():
        encodings.clear()
        done = qat.export(model, tmp_path / name / "out", target, tokenizer=tokenizer)
        assert len(encodings) == len(set(encodings))
        expected = contents(tmp_path / "masters")
        assert [k for k, v in contents(tmp_path / name).items() if v != expected[k]] == []
        assert files_in(tmp_path / name) == files_in(tmp_path / "masters")
    assert inspect(done.path, target, packed, tokenizer, False) == Findings()
    assert encodings == []


@pytest.mark.parametrize("case", ["packed, tied", "transformers, scales", "gguf, tied mix"])
def test_qat_verify_takes_a_packed_model_for_the_trained_one(case, tokenizer, tmp_path):
    target = CASES[case][0]
    if target == "gguf" and not llama_cpp.is_installed():
        pytest.skip("needs llama.cpp")
    net = trained(tmp_path / "source", *CASES[case])
    model = qat.export(net, tmp_path / "model", tokenizer=tokenizer).path
    path = qat.export(net, tmp_path / "out", target, tokenizer=tokenizer).path
    runtime = "llama.cpp" if target == "gguf" else "transformers"
    assert qat.main(["verify", str(path), f"--model={model}", f"--runtime={runtime}"]) == 0


@pytest.mark.parametrize("target", ["compressed-tensors", "vllm"])
def test_packed_layers_with_tensor_scales_of_their_own_are_refused(target, tmp_path):
    net = tiny.model()
    qat.prepare(net, LayerSpec("nvfp4"), share_scales=False)
    with pytest.raises(ValueError, match="under one tensor scale"):
        qat.export(packed_copy(net), tmp_path / "out", target)


@pytest.mark.parametrize("target", ["packed", "vllm", "gguf"])
def test_a_nan_in_packed_scales_is_refused(target, tokenizer, tmp_path):
    net = tiny.model()
    qat.prepare(net, LayerSpec("q8_0" if target == "gguf" else "int8:bf16"))
    net.model.layers[0].mlp.up_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"(up_proj|ffn_up).* holds a NaN"):
        qat.export(packed_copy(net), tmp_path / "out", target, tokenizer=tokenizer)


def test_a_tied_head_with_scales_of_its_own_is_not_dropped_from_gguf(tokenizer, tmp_path):
    net = trained(tmp_path / "source", "gguf", "llama", "q8_0")
    net.lm_head.quantizer.block_ranges *= 1.25
    path = for_gguf.exported(net, tmp_path, tokenizer)
    assert "output.weight" in {tensor.name for tensor in gguf.GGUFReader(path).tensors}
