"""Tune a chat model in TRL at its usual rates: in float, and under `QuantizationCallback`.

    python scripts/benchmarks/callback.py
    python scripts/benchmarks/callback.py --tuning lora --only float callback

The data are the invented facts of `finetuning.py`, and the loss is TRL's, on held-out wordings.
"""

import argparse
import copy
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from common import float_model
from datasets import Dataset
from finetuning import MODEL, chat, questions
from peft import LoraConfig
from transformers import AutoTokenizer, PrinterCallback
from trl import SFTConfig, SFTTrainer

import qat

RATES = {"full": 2e-5, "lora": 2e-4}
RUNS = "callback", "float", "no-stages", "gptq-after"
SPEC = qat.LayerSpec("int4g32")


def chats(wordings: str) -> Dataset:
    return Dataset.from_list([{"messages": chat(q, a)} for q, a, _ in questions(wordings)])


def trainer_for(model: Any, folder: str, tuning: str, steps: int, callback: Any = None) -> Any:
    config = SFTConfig(
        folder,
        max_steps=steps,
        learning_rate=RATES[tuning],
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    adapter = None
    if tuning == "lora":
        torch.manual_seed(0)
        adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    trainer = SFTTrainer(
        model,
        config,
        train_dataset=chats("train"),
        processing_class=AutoTokenizer.from_pretrained(MODEL),
        peft_config=adapter,
        callbacks=[] if callback is None else [callback],
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def tokens(wordings: str) -> list[torch.Tensor]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    return [
        tokenizer.apply_chat_template(row["messages"], return_tensors="pt")["input_ids"]
        for row in chats(wordings)
    ]


@torch.no_grad()
def loss(model: Any, rows: Sequence[torch.Tensor]) -> float:
    qat.set_fastforward(model.eval())
    total = sum(qat.lm_loss(model, row).item() * (row.numel() - 1) for row in rows)
    return total / sum(row.numel() - 1 for row in rows)


def tuned(tuning: str, steps: int, callback: Any = None) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_for(float_model(MODEL), folder, tuning, steps, callback)
        trainer.train()
    model = trainer.accelerator.unwrap_model(trainer.model)
    return model.merge_and_unload() if tuning == "lora" else model


def models(tuning: str, steps: int, runs: Sequence[str]) -> Iterator[tuple[str, Any]]:
    if "callback" in runs:
        yield "callback", tuned(tuning, steps, qat.QuantizationCallback(SPEC))
    if "no-stages" in runs:
        yield "callback, stages=()", tuned(tuning, steps, qat.QuantizationCallback(SPEC, stages=()))
    if "float" not in runs and "gptq-after" not in runs:
        return
    model = tuned(tuning, steps)
    yield "float", model
    qat.prepare(model, SPEC)
    yield "float, then rounded", copy.deepcopy(model)
    if "gptq-after" in runs:
        rows = tokens("train")
        qat.reshape(model, rows[:80])
        qat.initialise(model, rows)
        yield "float, then smoothing and GPTQ", model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--tuning", nargs="+", choices=list(RATES), default=list(RATES))
    parser.add_argument("--only", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()
    held_out = tokens("test")
    print(f"source: {loss(float_model(MODEL), held_out):.4f}", flush=True)
    for tuning in args.tuning:
        for name, model in models(tuning, args.steps, args.only):
            print(f"{tuning}, {name}: {loss(model, held_out):.4f}", flush=True)


if __name__ == "__main__":
    main()
