"""Trainer, TRL and PEFT, and the checkpoints that they write."""

import copy
import json
import signal

import pytest
import torch
from datasets import Dataset
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from trl import DPOConfig, DPOTrainer

import launching
import qat
import tiny
import trainers
from qat import LayerSpec
from qat.conversion.modes import quantized_layers, quantizers
from tiny import same
from trainers import QUIET, callback, sft


@torch.no_grad()
def answers(model):
    """As the model itself gives them, without the trainer's autocast."""
    return tiny.logits(model.eval())


@pytest.mark.parametrize(
    "kind, spec, dtype",
    [
        ("llama", LayerSpec("nvfp4", "nvfp4", kv="fp8:tensor"), torch.bfloat16),
        ("mixtral", LayerSpec("int4g32"), torch.float32),
        ("gpt2", LayerSpec("uint4g32", rotation=16), torch.float32),
    ],
)
def test_save_pretrained_keeps_formats_and_scales(kind, spec, dtype, tmp_path):
    tiny.model(kind).to(dtype).save_pretrained(tmp_path / "float")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "float")
    qat.prepare(model, spec)
    qat.calibrate_inputs(model, tiny.batches(1))
    qat.initialise(model, tiny.batches(1))
    copy.deepcopy(model).save_pretrained(tmp_path / "first", max_shard_size="100KB")
    opened = AutoModelForCausalLM.from_pretrained(tmp_path / "first")
    opened.save_pretrained(tmp_path / "second")
    for again in (opened, qat.load(tmp_path / "first"), qat.load(tmp_path / "second")):
        same(again.state_dict(), model.state_dict())
        same(answers(again), answers(model))
        assert {q.history for q in quantizers(again)} == {("initialise",)}
        assert not hasattr(again.config, "quantization_config")
    Trainer(opened, TrainingArguments(tmp_path, **QUIET))  # which refuses what it takes for frozen

    files = []
    for name, each in (("a", model), ("b", qat.load(tmp_path / "second"))):
        qat.export(each, tmp_path / name)
        files.append((tmp_path / name / "model.safetensors").stat().st_size)
    assert files[0] == files[1]
    with pytest.raises(ValueError, match="packed"):
        qat.load(tmp_path / "a").save_pretrained(tmp_path / "third")
    config = json.loads((path := tmp_path / "first/config.json").read_text())
    config["quantization_config"]["version"] += 1
    path.write_text(json.dumps(config))
    for opener in (qat.load, AutoModelForCausalLM.from_pretrained):
        with pytest.raises(ValueError, match="version"):
            opener(tmp_path / "first")


@pytest.mark.parametrize("lora", [None, {}], ids=["whole", "lora"])
def test_a_killed_trainer_resumes_and_its_checkpoint_exports(lora, model_folder, tmp_path):
    source, folder = str(model_folder), tmp_path / "killed"
    process = launching.start(1, trainers.killed, source, folder, lora)
    unbroken = sft(source, tmp_path / "unbroken", [callback(start_step=3)], lora)
    unbroken.train()
    assert launching.finish(process) == [-signal.SIGKILL]
    with pytest.raises(ValueError, match="another plan"):
        sft(source, folder, [callback(LayerSpec("nvfp4"))], lora).train(True)
    for step in (4, 2):  # one quantized, and one still in float
        resumed = sft(source, folder, [callback(start_step=3)], lora)
        resumed.train(str(folder / f"checkpoint-{step}"))
        tiny.close(resumed.model.state_dict(), unbroken.model.state_dict(), 1e-4)
    assert qat.main(["export", str(folder / "checkpoint-6"), f"--output={tmp_path / 'out'}"]) == 0
    shipped = qat.load(tmp_path / "out")
    assert len(quantized_layers(shipped)) == 14 and (tmp_path / "out/tokenizer.json").is_file()
    same(answers(shipped), answers(resumed.model))


def test_the_stages_win_back_error_and_run_at_the_end_if_need_be(model_folder, tmp_path):
    reference, found = AutoModelForCausalLM.from_pretrained(model_folder), []
    for stages in ((), ("smoothquant", "gptq")):
        ours = callback(LayerSpec("int3g32"), start_step=9, stages=stages, calibration_tokens=4096)
        trainer = sft(str(model_folder), tmp_path, [ours], max_steps=1, learning_rate=0.0)
        trainer.train()
        text = [torch.tensor(ids) for ids in trainer.train_dataset["input_ids"]]
        found.append(qat.evaluate(trainer.model, text, reference).kl)
    assert 0 < found[1] < 0.7 * found[0]


def test_the_best_model_is_a_quantized_one(model_folder, tmp_path):
    every = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "max_steps": 4}
    # The worst loss counts as the best, so the first quantized step does.
    best = {"load_best_model_at_end": True, "greater_is_better": True}
    trainer = sft(str(model_folder), tmp_path, [callback(start_step=0.5)], **every, **best)
    trainer.train()
    assert trainer.state.best_global_step == 3
    assert not quantizers(AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2"))
    same(answers(trainer.model), answers(qat.load(tmp_path / "checkpoint-3")))


@pytest.mark.parametrize("kind, dtype", [("llama", torch.bfloat16), ("gpt2", torch.float32)])
def test_a_lora_merges_exactly(kind, dtype, tokenizer, tmp_path):
    tiny.model(kind).to(dtype).save_pretrained(tmp_path / "float")
    tokenizer.save_pretrained(tmp_path / "float")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "float")
    trainer = sft(model, tmp_path, [callback(stages=())], {}, max_steps=2, learning_rate=2e-2)
    trainer.train()
    trained = answers(trainer.model)
    assert not torch.equal(answers(qat.load(tmp_path / "quantized-base")), trained)
    same(answers(qat.load(tmp_path / "checkpoint-2")), trained)
    same(answers(trainer.model.merge_and_unload()), trained)
    if kind == "llama":  # PEFT does not know our twin of GPT-2's layer
        stock = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2")
        same(answers(stock), trained)
        same(answers(stock.merge_and_unload(safe_merge=True)), trained)


def test_preferences_are_learned_against_the_float_model(model_folder, tmp_path):
    texts = {name: tiny.sentences(8, n) for n, name in enumerate(("prompt", "chosen", "rejected"))}
    options = DPOConfig(str(tmp_path), max_steps=4, learning_rate=3e-3, logging_steps=1, **QUIET)
    ours = callback(LayerSpec("q8_0"))
    trainer = DPOTrainer(
        str(model_folder), args=options, train_dataset=Dataset.from_dict(texts), callbacks=[ours]
    )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[0] == pytest.approx(0.693, abs=0.02) and losses[-1] < 0.5
    assert {q.history for q in quantizers(trainer.model)} == {("reshape", "initialise", "trainer")}
    assert not quantizers(trainer.ref_model)


def test_processes_share_the_stages_and_agree(model_folder, tmp_path):
    launching.run(2, trainers.in_each_process, str(model_folder), tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert any(name.endswith("block_ranges") for name in first)
    same(first, second)


@pytest.mark.parametrize(
    "options, lora, message",
    [
        ({"exclude": ["nothing"]}, None, "matches no layer"),
        ({"spec": LayerSpec("hif4"), "export": "compressed-tensors"}, None, "cannot hold"),
        ({"stages": ["reconstruct"]}, None, "second model"),
        ({}, {"trainable_token_indices": [3]}, "cannot be merged exactly"),
    ],
)
def test_what_cannot_work_is_refused_at_once(options, lora, message, model_folder, tmp_path):
    with pytest.raises(ValueError, match=message):
        sft(str(model_folder), tmp_path, [callback(**options)], lora)
