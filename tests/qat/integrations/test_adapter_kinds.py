"""Each kind of PEFT adapter ships as it has trained."""

import copy

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PromptTuningConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    Trainer,
    TrainingArguments,
)

import qat
import tiny
from qat import LayerSpec
from tiny import same
from trainers import QUIET, all_rows, callback, loss, reported_loss, sft

INT4, INT8 = LayerSpec("int4g32"), LayerSpec("int8g32")
DORA = {"use_dora": True}
ON_EMBEDDING = {"target_modules": ["embed_tokens", "q_proj", "down_proj"]}
BOTH_ENDS = {"modules_to_save": ["embed_tokens", "lm_head"]}
SAVED_PEER = {"target_modules": ["k_proj"], "modules_to_save": ["q_proj"]}  # They share a scale.
KINDS = {
    "dora": (LayerSpec("nvfp4"), DORA, torch.float32),
    "dora-bf16": (INT4, DORA, torch.bfloat16),
    "float-embedding": (INT4, ON_EMBEDDING, torch.float32),
    "embedding": ("q4_0", ON_EMBEDDING | DORA, torch.float32),
    "embedding-bf16": ("q4_0", ON_EMBEDDING, torch.bfloat16),
    "saved-float": (INT4, {"modules_to_save": ["norm", "lm_head"]}, torch.float32),
    "saved-head": ("q4_0", {"modules_to_save": ["lm_head"]}, torch.float32),
    "saved-tied": ("q4_0", BOTH_ENDS | {"ensure_weight_tying": True}, torch.float32),
    "saved-quantized": (LayerSpec("nvfp4"), SAVED_PEER, torch.float32),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_export_has_the_trained_loss(kind, model_folder, tmp_path):
    plan, lora, dtype = KINDS[kind]

    def trainer_in(folder):
        model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=dtype)
        ours = callback(plan, start_step=1, export="packed")
        return sft(model, tmp_path / folder, [ours], lora, max_steps=3, learning_rate=1e-2)

    trainer = trainer_in("run")
    batch = all_rows(trainer)
    untrained = loss(trainer.model, batch)
    trainer.train()
    trained = loss(trainer.model, batch)
    assert trained < untrained - 0.05
    if dtype == torch.float32:
        assert reported_loss(trainer) == pytest.approx(trained, abs=1e-5)

    checkpoint = tmp_path / "run/checkpoint-3"
    assert qat.main(["export", str(checkpoint), f"--output={tmp_path}/later"]) == 0
    resumed = trainer_in("run")
    resumed.train(str(tmp_path / "run/checkpoint-2"))
    opened = AutoPeftModelForCausalLM.from_pretrained(checkpoint)
    assert loss(opened, batch) == pytest.approx(trained, abs=1e-5)
    for model in (
        qat.load(tmp_path / "run/packed"),
        qat.load(tmp_path / "later"),
        opened.merge_and_unload(),
        resumed.model,
    ):
        assert loss(model, batch) == pytest.approx(trained, abs=1e-5)
    for folder in ("run/packed", "later"):
        card = (tmp_path / folder / "README.md").read_text()
        assert f"# `{model_folder.name}`, fine-tuned and quantized" in card


@pytest.mark.parametrize("start_step", [0, 2])
@pytest.mark.parametrize(
    "lora", [DORA | ON_EMBEDDING, {"modules_to_save": ["norm", "lm_head"]}], ids=["dora", "saved"]
)
@torch.no_grad()
def test_the_stages_keep_the_model_and_its_reference(lora, start_step, model_folder, tmp_path):
    """In 8 bits, little else can change either of them."""
    answers = []
    for callbacks in ([], [callback(INT8, start_step=start_step)]):
        rate = 1e-2 * start_step
        torch.manual_seed(0)
        trainer = sft(str(model_folder), tmp_path, callbacks, lora, max_steps=2, learning_rate=rate)
        with torch.enable_grad():
            trainer.train()
        with trainer.model.eval().disable_adapter():
            reference = tiny.logits(trainer.model)
        answers.append((tiny.logits(trainer.model), reference))
    for in_float, ours in zip(*answers, strict=True):
        assert 0 < (ours - in_float).norm() < 0.04 * in_float.norm()


def test_a_bf16_adapter_on_a_bf16_base_trains_and_stays_as_it_is(model_folder, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.bfloat16)
    lora = LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(base, lora, autocast_adapter_dtype=False)
    trainer = sft(model, tmp_path, [callback("int4g32")], max_steps=2, bf16=True)
    trainer.train()
    for name, parameter in model.named_parameters():
        assert (parameter.dtype == torch.float32) == ("lora_" in name)

    before = copy.deepcopy(model.state_dict())
    qat.export(model, tmp_path / "out")
    same(model.state_dict(), before)
    with torch.autocast("cpu", torch.bfloat16):
        batch = all_rows(trainer)
        assert loss(qat.load(tmp_path / "out"), batch) == loss(model, batch)


def test_a_classifier_keeps_its_new_head_and_its_biases(model_folder, tmp_path):
    def trainer():
        torch.manual_seed(0)
        base = AutoModelForSequenceClassification.from_pretrained(tmp_path / "gpt2", pad_token_id=0)
        lora = LoraConfig(task_type="SEQ_CLS", bias="all", fan_in_fan_out=True, **DORA)
        return Trainer(
            get_peft_model(base, lora),
            TrainingArguments(tmp_path, max_steps=3, save_steps=2, learning_rate=1e-2, **QUIET),
            train_dataset=[{"input_ids": row, "labels": int(row[0] % 2)} for row in tiny.ids(8)],
            callbacks=[callback(INT4, export="packed")],
        )

    tiny.model("gpt2").save_pretrained(tmp_path / "gpt2")
    unbroken = trainer()
    unbroken.train()
    trained = tiny.logits(unbroken.model.eval())
    same(tiny.logits(qat.load(tmp_path / "packed")), trained)
    same(tiny.logits(qat.load(tmp_path / "checkpoint-3")), trained)
    resumed = trainer()
    resumed.train(str(tmp_path / "checkpoint-2"))
    tiny.close(tiny.logits(resumed.model.eval()), trained, 1e-4)


def test_what_no_weight_can_hold_is_refused(tmp_path):
    prompted = get_peft_model(
        tiny.model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    with pytest.raises(ValueError, match="cannot be merged exactly"):
        Trainer(prompted, TrainingArguments(tmp_path, **QUIET), callbacks=[callback(INT4)])

    in_float = get_peft_model(tiny.model(), LoraConfig(target_modules=["q_proj"]))
    qat.prepare(in_float, INT4)
    with pytest.raises(ValueError, match="PEFT adapter"):
        qat.export(in_float, tmp_path / "out")


def test_the_export_replaces_only_an_export(model_folder, tmp_path):
    (tmp_path / "packed").mkdir()
    (tmp_path / "packed/notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="not overwritten"):
        sft(str(model_folder), tmp_path, [callback(INT4, export="packed")])


@pytest.mark.parametrize("target, file", [("gguf", "model.gguf"), ("vllm", "vllm/config.json")])
def test_an_adapter_is_exported_for_other_runtimes(target, file, model_folder, tmp_path):
    plan = {"gguf": "q4_0", "vllm": INT4}[target]
    sft(str(model_folder), tmp_path, [callback(plan, export=target)], DORA, max_steps=1).train()
    assert (tmp_path / file).is_file()
