"""Under a trainer, the model learns as a float one does, and what is saved is what was trained."""

import json
import shutil

import pytest
import torch
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    LlamaForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer

import qat
import tiny
from qat import LayerSpec, Plan
from qat.conversion.modes import quantized_layers
from tiny import same
from trainers import QUIET, all_rows, callback, loss, sft

INT4 = LayerSpec("int4g32")


class GoOnInFloat(TrainerCallback):
    """Once the stages have run, trains their rounded weights as a float model."""

    @torch.no_grad()
    def on_step_begin(self, *_, model, **__):
        for layer in quantized_layers(model).values():
            layer.weight.copy_(layer.rounded())
            layer.configure(LayerSpec())


@pytest.mark.parametrize(
    "lora, rate, dtype, start_step, seeds",
    [
        (None, 2e-5, torch.float32, 0, 1),
        (None, 2e-5, torch.float32, 0.3, 1),
        (None, 2e-5, torch.bfloat16, 0, 1),
        ({"r": 16, "lora_alpha": 32}, 2e-4, torch.float32, 0, 3),
    ],
    ids=["whole", "late", "bf16", "lora"],
)
def test_the_callback_learns_at_a_float_runs_rates(
    lora, rate, dtype, start_step, seeds, model_folder, tmp_path
):
    """Both runs start from the same rounded weights, so they differ only in how they learn.

    A LoRA's random start moves the ratio by about 0.05, so it is summed over several.
    """

    def drop(seed, in_float):
        model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=dtype)
        callbacks = [callback(INT4, start_step=start_step)]
        if in_float:
            model.float()
            callbacks.append(GoOnInFloat())
        options = {"learning_rate": rate, "max_steps": 30, "save_strategy": "no", "seed": seed}
        torch.manual_seed(seed)
        trainer = sft(model, tmp_path, callbacks, lora, **options)
        before = loss(trainer.model, all_rows(trainer))
        trainer.train()
        return before - loss(trainer.model, all_rows(trainer))

    ours = sum(drop(seed, in_float=False) for seed in range(seeds))
    floats = sum(drop(seed, in_float=True) for seed in range(seeds))
    assert ours > 0.85 * floats > 0


@pytest.mark.parametrize(
    "plan, lora",
    [
        ("q4_0", None),
        ("q4_0", {}),
        (Plan({"*": LayerSpec("nvfp4", "nvfp4", rotation=16)}), None),
    ],
    ids=["tied", "lora", "inputs"],
)
def test_sft_reports_the_loss_of_the_export(plan, lora, model_folder, tmp_path):
    trainer = sft(str(model_folder), tmp_path, [callback(plan)], lora, max_steps=2)
    trainer.train()
    assert qat.main(["export", f"{tmp_path}/checkpoint-2", f"--output={tmp_path}/out"]) == 0
    batch = all_rows(trainer)
    reported = trainer.compute_loss(trainer.model.eval(), dict(batch)).item()
    assert reported == pytest.approx(loss(qat.load(tmp_path / "out"), batch), abs=1e-5)


def test_trl_gives_a_prepared_head_the_gradients_of_its_own_forward_pass(model_folder, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    qat.prepare(model, Plan({"*": LayerSpec("int3g32", "int8")}))
    trainer, gradients = sft(model, tmp_path, []), []
    batch = all_rows(trainer)
    for value in (trainer.compute_loss(model, dict(batch)), model(**batch).loss):
        gradients.append(torch.autograd.grad(value, model.lm_head.weight)[0])
    tiny.close(*gradients, 1e-4)


@pytest.mark.parametrize("kind", ["dpo", "kto"])
def test_preference_trainers_report_the_likelihoods_of_the_export(kind, model_folder, tmp_path):
    prompts, first, second = (tiny.sentences(8, seed) for seed in range(3))
    if kind == "dpo":
        trainer_class, config_class = DPOTrainer, DPOConfig
        data = {"prompt": prompts, "chosen": first, "rejected": second}
    else:
        trainer_class, config_class = KTOTrainer, KTOConfig
        data = {"prompt": prompts, "completion": first, "label": [True, False] * 4}
    trainer = trainer_class(
        str(model_folder),
        args=config_class(str(tmp_path), max_steps=2, learning_rate=1e-3, **QUIET),
        train_dataset=Dataset.from_dict(data),
        callbacks=[callback("q4_0")],
    )
    trainer.train()
    qat.export(trainer.model, tmp_path / "out")
    ids = tiny.ids()
    with torch.no_grad():
        seen = trainer.model.eval()(input_ids=ids, labels=ids, fused_lm_head=True).log_probs
        shipped = qat.load(tmp_path / "out")(ids).logits.log_softmax(-1)
    tiny.close(seen, shipped[:, :-1].gather(-1, ids[:, 1:, None])[..., 0])


def test_trl_refuses_quantized_gradients_in_the_head(model_folder, tmp_path):
    ours = callback(Plan({"*": LayerSpec("int8", "int8", "int8")}), stages=())
    with pytest.raises(ValueError, match="exclude the head"):
        sft(str(model_folder), tmp_path, [ours]).train()


def test_a_loss_that_passes_by_the_head_is_refused(model_folder, tmp_path):
    class Fusing(Trainer):
        def compute_loss(self, model, inputs, **_):
            hidden = model.model(inputs["input_ids"]).last_hidden_state
            return (hidden @ model.lm_head.weight.T).logsumexp(-1).mean()

    def train(plan):
        Fusing(
            AutoModelForCausalLM.from_pretrained(model_folder),
            TrainingArguments(tmp_path, max_steps=1, **QUIET),
            train_dataset=[{"input_ids": row} for row in tiny.ids(8)],
            callbacks=[callback(plan, stages=())],
        ).train()

    train(INT4)
    with pytest.raises(ValueError, match="never calls the head"):
        train("q4_0")


@torch.no_grad()
def test_a_saved_adapter_holds_its_own_base(model_folder, tmp_path):
    output, saved, moved = (tmp_path / name for name in ("trainer", "saved", "moved"))
    with torch.enable_grad():
        trainer = sft(str(model_folder), output, [callback(INT4)], {}, max_steps=2)
        trainer.train()
        trainer.save_model(saved)
        sft(str(model_folder), output, [callback(LayerSpec("int3g32"))], {}, max_steps=1).train()
    trained = tiny.logits(trainer.model.eval())
    same(tiny.logits(qat.load(output / "checkpoint-2")), trained)

    shutil.rmtree(output)
    saved.rename(moved)
    for opener in (AutoPeftModelForCausalLM, AutoModelForCausalLM, LlamaForCausalLM):
        same(tiny.logits(opener.from_pretrained(moved)), trained)
    same(tiny.logits(qat.load(moved)), trained)
    assert str(tmp_path) not in (moved / "adapter_config.json").read_text()
    trainer.save_model(saved)
    same(tiny.logits(qat.load(saved)), trained)


def test_an_adapter_from_the_hub_finds_its_base(model_folder, tmp_path, monkeypatch):
    trainer = sft(str(model_folder), tmp_path, [callback(INT4, stages=())], {}, max_steps=1)
    trainer.train()
    repository, commit = tmp_path / "hub/models--me--adapter", "a" * 40
    trainer.save_model(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    opened = AutoPeftModelForCausalLM.from_pretrained("me/adapter")
    same(tiny.logits(opened), tiny.logits(trainer.model.eval()))


def test_an_output_folder_resumes_after_it_has_moved(model_folder, tmp_path):
    unbroken = sft(str(model_folder), tmp_path / "here", [callback(INT4)], {}, max_steps=4)
    unbroken.train()
    (tmp_path / "here").rename(tmp_path / "there")
    resumed = sft(str(model_folder), tmp_path / "there", [callback(INT4)], {}, max_steps=4)
    resumed.train(str(tmp_path / "there/checkpoint-2"))
    tiny.close(resumed.model.state_dict(), unbroken.model.state_dict(), 1e-4)


@torch.no_grad()
def test_an_adapter_with_its_base_beside_it_opens(model_folder, tmp_path):
    """That is how the first adapters were saved, on a base that has no id."""
    with torch.enable_grad():
        trainer = sft(str(model_folder), tmp_path / "a", [callback(INT4)], {}, max_steps=2)
        trainer.train()
    shutil.rmtree(tmp_path / "a/checkpoint-2/quantized-base")
    base = tmp_path / "a/quantized-base"
    config = json.loads((base / "config.json").read_text())
    del config["quantization_config"]["adapter_base"]
    (base / "config.json").write_text(json.dumps(config))
    named = tmp_path / "a/checkpoint-2/adapter_config.json"
    named.write_text(named.read_text().replace('"quantized-base"', json.dumps(str(base))))

    trained = tiny.logits(trainer.model.eval())
    same(tiny.logits(AutoPeftModelForCausalLM.from_pretrained(named.parent)), trained)
    (tmp_path / "a").rename(tmp_path / "b")
    same(tiny.logits(qat.load(tmp_path / "b/checkpoint-2")), trained)


def test_an_adapter_that_trained_in_float_is_not_merged(tmp_path):
    qat.prepare(model := tiny.model(), INT4)
    model.save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    adapted = get_peft_model(base, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    opened = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    same(tiny.logits(opened), tiny.logits(adapted.eval()))
    with pytest.raises(ValueError, match="trained in float"):
        qat.load(tmp_path / "adapter")
