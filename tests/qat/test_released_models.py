"""Models, plans and Trainer checkpoints of commit 19b49ed give the logits that it computed.

The files are in `released/`, and the logits in its `outputs-2.safetensors`. Their paths were made
relative, so an adapter names its base as seen from `prepared-1/`.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import qat
from qat.utils.shards import read_shards
from tiny import close, same
from trainers import QUIET

FILES = Path(__file__).with_name("released")
OUTPUTS = load_file(FILES / "outputs-2.safetensors")


@torch.no_grad()
def logits(model):
    return model.eval()(OUTPUTS["input_ids"]).logits


@pytest.fixture
def in_trainer_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FILES / "prepared-1", tmp_path / "prepared"))


@pytest.mark.parametrize(
    "name, load",
    [
        ("model-2", qat.load),
        ("packed-2", qat.load),
        ("packed-2", AutoModelForCausalLM.from_pretrained),
    ],
)
def test_experts_with_searched_scales(name, load):
    assert json.loads((FILES / name / "qat.json").read_text())["version"] == 2
    close(logits(load(FILES / name)), OUTPUTS[name])


@pytest.mark.parametrize("name", ["model-2", "packed-2"])
def test_an_export_keeps_the_codes_and_the_unused_tensors(name, tmp_path):
    qat.export(qat.load(FILES / name), tmp_path / "export")
    close(logits(qat.load(tmp_path / "export")), OUTPUTS["packed-2"])
    same(read_shards(tmp_path / "export")["mtp.weight"], torch.arange(8.0).view(2, 4))


def test_a_plan_that_defines_a_format():
    model = AutoModelForCausalLM.from_pretrained(FILES / "prepared-1/float")
    qat.prepare(model, FILES / "plan-2.json")
    close(logits(model), OUTPUTS["plan-2"])


@pytest.mark.parametrize(
    "name, load",
    [
        ("whole/checkpoint-2", qat.load),
        ("whole/checkpoint-2", AutoModelForCausalLM.from_pretrained),
        ("lora/checkpoint-2", qat.load),
        ("lora/checkpoint-2", AutoPeftModelForCausalLM.from_pretrained),
    ],
)
def test_a_trainer_checkpoint_opens(name, load, in_trainer_folder):
    close(logits(load(name)), OUTPUTS[name])


@pytest.mark.parametrize("name", ["whole/checkpoint-2", "lora/checkpoint-2"])
def test_a_trainer_checkpoint_exports_after_it_has_moved(name, tmp_path):
    qat.export(qat.load(FILES / "prepared-1" / name), tmp_path / "export")
    close(logits(qat.load(tmp_path / "export")), OUTPUTS[name])


@pytest.mark.parametrize(
    "name, spec", [("whole", qat.LayerSpec("nvfp4", "nvfp4")), ("lora", qat.LayerSpec("nvfp4"))]
)
def test_a_trainer_resumes_and_ends_as_the_unbroken_one_did(name, spec, in_trainer_folder):
    model = AutoModelForCausalLM.from_pretrained("float")
    if name == "lora":
        lora = LoraConfig(r=2, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
        model = get_peft_model(model, lora)
    arguments = TrainingArguments(
        name, max_steps=4, save_steps=2, learning_rate=1e-2, per_device_train_batch_size=4, **QUIET
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in OUTPUTS["training_ids"]],
        callbacks=[qat.QuantizationCallback(spec, calibration_tokens=256)],
    )
    trainer.train(f"{name}/checkpoint-2")
    expected = OUTPUTS[f"{name}/checkpoint-4"]
    close(logits(model), expected, 1e-4)
    close(logits(qat.load(f"{name}/checkpoint-4")), expected, 1e-4)
