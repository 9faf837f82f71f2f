"""One model of each kind from the census, and what `initialise` does for experts."""

import copy

import pytest
import torch

import census
import qat
import tiny
from qat.conversion.probing import check_quantizers_run
from qat.utils.batches import call

KINDS = {
    "gemma3_text": "norms on both sides of a branch",
    "phi3": "joined projections",
    "gptj": "attention and MLP side by side",
    "deepseek_v3": "latent attention, shared experts",
    "gpt_oss": "experts with biases, and sinks",
    "llama4_text": "experts that all run",
    "gemma4_text": "shared keys and values",
    "qwen3_next": "linear attention",
    "mamba2": "no attention",
    "gemma3": "a vision tower",
    "bart": "cross-attention that never runs",
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_stage_works(kind):
    coverage, reshaped, fitted = census.examine(census.build(kind))
    assert coverage > 0.2 and fitted >= 0.95 and reshaped > 0.1


def test_a_weight_that_is_read_without_a_call_is_refused_with_advice_that_works():
    net = census.build("mamba")
    qat.prepare(twin := copy.deepcopy(net), qat.LayerSpec("int8"))
    with pytest.raises(ValueError, match="never calls") as refusal:
        check_quantizers_run(twin, tiny.ids())
    advice = str(refusal.value).partition("--exclude ")[2].strip("'").split(",")
    assert qat.prepare(net, qat.LayerSpec("int8"), exclude=advice).coverage > 0.3
    check_quantizers_run(net, tiny.ids())


@pytest.fixture(scope="module")
def text(tokenizer):
    ids = torch.tensor(tokenizer(" ".join(tiny.sentences(1000)))["input_ids"])
    return ids[: 8192 + 1024].view(-1, 32)


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "gpt_oss", "deepseek_v3", "llama4_text"])
def test_experts_win_back_a_quarter(kind, text, record_property):
    net, (train, held_out) = census.build(kind, num_hidden_layers=2), text.split(256)
    optimizer = torch.optim.AdamW(net.parameters(), 3e-3)
    for batch in train.split(8):
        logits = call(net, {"input_ids": batch}).logits[:, :-1]
        torch.nn.functional.cross_entropy(logits.mT, batch[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    original = copy.deepcopy(net)
    changed = qat.prepare(net, qat.Plan([("experts", qat.LayerSpec("int4g32"))])).changed
    assert changed and all(name.endswith(".experts") for name in changed)
    rounded = qat.evaluate(net, [held_out], original).kl
    qat.initialise(net, [train[:128]])
    record_property("won back", won := 1 - qat.evaluate(net, [held_out], original).kl / rounded)
    assert won >= 0.25


def test_a_run_counts_experts_with_few_tokens_and_leaves_routers(run_settings, tokenizer, tmp_path):
    (original := tiny.model("qwen3_moe")).save_pretrained(tmp_path / "moe")
    tokenizer.save_pretrained(tmp_path / "moe")
    given = {"model": str(tmp_path / "moe"), "calibration_tokens": 128, "stages": "gptq,train"}
    stage = qat.train(**run_settings | given, weights="int3g32")["stages"]["initialise"]
    assert stage["experts"] == stage["experts with few tokens"] == 8
    assert "8 of 8 experts" in (tmp_path / "run/report.html").read_text()
    nets = original, qat.load(tmp_path / "run")
    tiny.same(*(net.model.layers[0].mlp.gate.weight for net in nets))
