"""TRL's trainers on a tiny model, for the tests and for the processes that they start."""

import os
import signal

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

import qat
import tiny

SPEC = qat.LayerSpec("nvfp4", "nvfp4")
QUIET = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "report_to": "none"}


def callback(spec=SPEC, **options):
    return qat.QuantizationCallback(spec, **{"calibration_tokens": 512} | options)


def sft(model, folder, callbacks, lora=None, **options):
    pairs = zip(tiny.sentences(32), tiny.sentences(32, 1), strict=True)
    turns = (
        [{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs
    )
    chats = Dataset.from_list([{"messages": chat} for chat in turns])
    usual = {"max_steps": 6, "save_steps": 2, "learning_rate": 1e-3}
    adapter = None
    if lora is not None:
        adapter = LoraConfig(**{"target_modules": "all-linear"} | lora)
    return SFTTrainer(
        model,
        SFTConfig(str(folder), per_device_train_batch_size=4, **QUIET | usual | options),
        train_dataset=chats,
        eval_dataset=chats.select(range(4)),
        callbacks=callbacks,
        peft_config=adapter,
    )


def all_rows(trainer):
    return dict(trainer.data_collator(list(trainer.train_dataset)))


@torch.no_grad()
def loss(model, batch):
    """By transformers' own forward pass, which calls the head."""
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask", "labels")}
    return model.eval()(**inputs).loss.item()


@torch.no_grad()
def reported_loss(trainer):
    """As the trainer computes it, which TRL does without calling the head."""
    return trainer.compute_loss(trainer.model.eval(), all_rows(trainer)).item()


def grpo(model, folder, callbacks, reward, lora=None, as_chats=False, **options):
    prompts = [sentence[:20] for sentence in tiny.sentences(8)]
    if as_chats:
        prompts = [[{"role": "user", "content": prompt}] for prompt in prompts]
    usual = {"max_steps": 2, "learning_rate": 1e-3, "max_completion_length": 6}
    usual |= {"per_device_train_batch_size": 4, "num_generations": 2}
    return GRPOTrainer(
        model,
        reward,
        GRPOConfig(str(folder), **QUIET | usual | options),
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        callbacks=callbacks,
        peft_config=None if lora is None else LoraConfig(target_modules="all-linear", **lora),
    )


class _Killer(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 5:
            os.kill(os.getpid(), signal.SIGKILL)


def killed(model, folder, lora):
    sft(model, folder, [callback(start_step=3), _Killer()], lora).train()


def in_each_process(model, folder):
    trainer = sft(model, folder, [callback(start_step=1)], max_steps=2)
    trainer.train()
    torch.save(trainer.model.state_dict(), f"{folder}/{trainer.args.process_index}.pt")
