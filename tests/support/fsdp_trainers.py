"""What each of two processes does to train under FSDP2, and to check what ships."""

from pathlib import Path

import pytest
import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

import qat
from qat.conversion.modes import quantizers
from qat.utils.fsdp import gathered, is_fsdp
from trainers import all_rows, callback, grpo, loss, reported_loss, sft

DORA_ON_EMBEDDING = {"use_dora": True, "target_modules": ["embed_tokens", "q_proj", "down_proj"]}
BEST_AT_END = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1}
CASES = {
    "whole": ("q4_0", None, {"activation_checkpointing": True}, BEST_AT_END),
    "bf16": (
        qat.LayerSpec("nvfp4", "nvfp4"),
        None,
        {"state_dict_type": "SHARDED_STATE_DICT"},
        {"bf16": True},
    ),
    "dora": ("q4_0", DORA_ON_EMBEDDING | {"modules_to_save": ["norm", "lm_head"]}, {}, {}),
}


def allow_fsdp_on_cpus():
    """Accelerate would turn FSDP into DDP here. All the rest is its own code, and the trainer's."""
    initialise = AcceleratorState.__init__

    def initialise_with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        initialise(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type = DistributedType.FSDP
            PartialState().distributed_type = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin
            if self.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self.mixed_precision)

    AcceleratorState.__init__ = initialise_with_fsdp


def everything(source, folder):
    allow_fsdp_on_cpus()
    learns_as_ddp_does(source, Path(folder, "gradients"))  # first, while DDP is still to be had
    for name in CASES:
        ships_and_resumes(source, Path(folder, name), *CASES[name])
    rolls_out(source, Path(folder, "grpo"))


def ships_and_resumes(source, folder, plan, lora, fsdp_config, options):
    def new_trainer():
        ours = callback(plan, start_step=1, export="packed")
        settings = options | {"fsdp": True, "fsdp_config": dict(fsdp_config), "max_steps": 3}
        settings |= {"gradient_checkpointing": False, "learning_rate": 3e-3}
        return sft(source, folder, [ours], lora, **settings)

    trainer = new_trainer()
    trainer.train()
    assert is_fsdp(trainer.model) and quantizers(trainer.model)[1].block_ranges is not None
    batch = all_rows(trainer)
    trained = loss(trainer.model, batch)
    assert trained < loss(AutoModelForCausalLM.from_pretrained(source), batch) - 0.02
    shipped = [qat.load(folder / "packed")]
    if "state_dict_type" not in fsdp_config:
        shipped.append(qat.load(folder / "checkpoint-3"))
        assert reported_loss(trainer) == pytest.approx(trained, abs=1e-5)
    if lora is not None:
        shipped.append(AutoPeftModelForCausalLM.from_pretrained(folder / "checkpoint-3"))
    for model in shipped:
        with torch.autocast("cpu", torch.bfloat16, enabled="bf16" in options):
            assert loss(model, batch) == pytest.approx(trained, abs=1e-5)

    trainer.accelerator.wait_for_everyone()
    resumed = new_trainer()
    resumed.train(str(folder / "checkpoint-2"))
    assert loss(resumed.model, batch) == pytest.approx(trained, abs=1e-4)


def learns_as_ddp_does(source, folder):
    """A quantized head that TRL never calls must still get the gradients of both processes."""
    heads = []
    for fsdp in (None, True):
        settings = {"max_steps": 2, "optim": "sgd", "learning_rate": 1.0, "save_strategy": "no"}
        trainer = sft(source, folder, [callback("q8_0", stages=())], fsdp=fsdp, **settings)
        trainer.train()
        heads.append(gathered(trainer.model.state_dict()["lm_head.weight"]))
    torch.testing.assert_close(*heads, atol=2e-4, rtol=0)


def rolls_out(source, folder):
    def reward(completion_ids, **_):
        return [float(sum(ids) % 7) for ids in completion_ids]

    ours = callback("q4_0", calibration_tokens=64)
    trainer = grpo(source, folder, [ours], reward, {}, fsdp=True, max_steps=1)
    trainer.train()
    qat.export(trainer.model, folder / "out")
    ids = torch.arange(2, 18)[None]
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    assert loss(qat.load(folder / "out"), batch) == pytest.approx(
        loss(trainer.model, batch), abs=1e-5
    )
