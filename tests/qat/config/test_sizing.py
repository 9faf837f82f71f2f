"""`--target-size`."""

import copy
import re
from pathlib import Path

import pytest
import torch

import for_gguf
import qat
import tiny
from qat import LayerSpec, Plan
from qat.config.sizing import Sizing
from qat.conversion.modes import quantized_layers
from qat.methods.sensitivity import measure_sensitivity
from qat.training.loop import Stopped


@pytest.fixture
def settings(run_settings, tokenizer, tmp_path, monkeypatch):
    """For a model in which one layer matters far more than its size says."""
    monkeypatch.setattr("qat.reports.reporting.optional", lambda *_: None)

    def make(kind="llama", **given):
        net = for_gguf.model(kind)
        with torch.no_grad():
            net.model.layers[0].self_attn.o_proj.weight.mul_(8)
        net.bfloat16().save_pretrained(tmp_path / "float")
        tokenizer.save_pretrained(tmp_path / "float")
        own = {"model": str(tmp_path / "float"), "stages": "rtn", "calibration_tokens": 256}
        return run_settings | own | {"export": "gguf", "mix": 0} | given

    return make


def size_of(path):
    return sum(f.stat().st_size for f in (path.rglob("*") if path.is_dir() else [path]))


@pytest.mark.parametrize(
    "kind, export, size, slack",
    [
        ("llama", "gguf", 280_000, 0.03),
        ("mixtral", "gguf", 650_000, 0.03),
        ("llama", "packed", 330_000, 0.2),
        ("qwen3", "compressed-tensors", 650_000, 0.2),
    ],
)
def test_the_whole_export_fills_its_size(kind, export, size, slack, settings):
    given = settings(kind, export=export, target_size=size, stages="reshape,initialise")
    qat.train(**given)
    path = Path(given["output"], "model.gguf" if export == "gguf" else export)
    assert (1 - slack) * size < size_of(path) <= size


def test_the_search_beats_giving_all_layers_alike(settings, tmp_path, monkeypatch):
    given = settings(target_size="250KB", exclude="k_proj")
    searched = qat.train(**given)
    layers = quantized_layers(qat.load(given["output"]))
    bits = {name.rpartition(".")[2]: layer.spec.weight.bits for name, layer in layers.items()}
    assert bits["o_proj"] > bits["up_proj"] and bits["lm_head"] == bits["embed_tokens"]
    assert "k_proj" not in bits
    monkeypatch.setattr(Sizing, "search", lambda self, *_: self.guess())
    guessed = qat.train(**given | {"output": str(tmp_path / "guessed")})
    assert searched["trained"]["kl"] < 0.8 * guessed["trained"]["kl"]


def test_a_resumed_run_keeps_its_plan(settings, monkeypatch):
    given = settings(target_size="280KB", stages="train", steps=2)
    with pytest.raises(Stopped):
        qat.train(**given, stop_after=1)
    monkeypatch.delattr(Sizing, "search")
    qat.train(output=given["output"], resume=True)
    planned = qat.prepare(for_gguf.model(), Path(given["output"], "plan.json")).changed
    layers = quantized_layers(qat.load(given["output"]))
    assert planned == {name: layer.spec for name, layer in layers.items()}


def test_a_size_out_of_reach_names_the_least_that_works(settings):
    given = settings(dry_run=True)
    with pytest.raises(ValueError, match="needs --target-size") as refusal:
        qat.train(**given, target_size="100KB")
    least = re.findall(r"[\d.]+MB", str(refusal.value))[0]
    assert qat.train(**given, target_size=least)["export"] < 1.02 * float(least[:-2]) * 1e6
    for flags, message in (({"export": None}, "--export"), ({"plan": "q4_k_m"}, "out --plan")):
        with pytest.raises(ValueError, match=message):
            qat.train(**given | flags, target_size="1MB")


@pytest.mark.parametrize("name", ["model.embed_tokens", "model.layers.0.mlp.experts", "lm_head"])
def test_any_kind_of_layer_gets_about_its_true_kl(name):
    net, spec = tiny.model("mixtral", tie_word_embeddings=False), LayerSpec("int6g32")
    batches = tiny.batches(32, 8)
    for block in net.model.layers:  # a token that changes its experts is beyond any estimate
        block.mlp.gate.top_k = block.mlp.gate.num_experts
    found = measure_sensitivity(net, batches, {name: [spec]}, any_kind=True).costs[name]
    qat.prepare(rounded := copy.deepcopy(net), Plan([(name, spec)]))
    assert 0.6 < float(found) / qat.evaluate(rounded, batches, net).kl < 1.6
