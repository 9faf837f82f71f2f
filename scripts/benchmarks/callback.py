"""Tune a chat model in TRL at its usual rates: in float, and under `QuantizationCallback`.

    python scripts/benchmarks/callback.py --text wiki.valid.raw
    python scripts/benchmarks/callback.py --tuning full --bf16

There are 400 chats, of which a random fifth is held out. With `--text`, each answer is a sentence
of that file, which the question asks for by its first words. Otherwise they are the invented facts
of `finetuning.py`. The loss is TRL's, over all tokens.
"""

import argparse
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from common import float_model
from datasets import Dataset, DatasetDict
from finetuning import MODEL, WORDINGS, chat, questions
from peft import LoraConfig
from transformers import AutoTokenizer, PrinterCallback
from trl import SFTConfig, SFTTrainer

import qat

RATES = {"full": 2e-5, "lora": 2e-4}
SPEC = qat.LayerSpec("int4g32")
CHATS = 400


def chats(text: Path | None) -> DatasetDict:
    if text is None:
        pairs = [(asked, answer) for kind in WORDINGS for asked, answer, _ in questions(kind)]
    else:
        sentences = re.findall(r"(?<=\. )[A-Z][A-Za-z ,]{60,110} \.", text.read_text("utf-8"))
        answers = [re.sub(r" ([,.])", r"\1", sentence) for sentence in sentences[:CHATS]]
        pairs = [(f"Go on: {' '.join(answer.split()[:3])}", answer) for answer in answers]
    rows = [{"messages": chat(*pair)} for pair in pairs]
    return Dataset.from_list(rows).train_test_split(0.2, seed=0)


@torch.no_grad()
def loss(model: Any, data: Dataset) -> float:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    rows = [tokenizer.apply_chat_template(row["messages"], return_tensors="pt") for row in data]
    qat.set_fastforward(model.eval())
    counts = [row["input_ids"].numel() - 1 for row in rows]
    losses = [qat.lm_loss(model, row["input_ids"]).item() for row in rows]
    return sum(mean * count for mean, count in zip(losses, counts, strict=True)) / sum(counts)


def tuned(args: argparse.Namespace, tuning: str, data: Dataset, callbacks: list[Any]) -> Any:
    adapter = None
    if tuning == "lora":
        torch.manual_seed(0)
        adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    with tempfile.TemporaryDirectory() as folder:
        config = SFTConfig(
            folder,
            max_steps=args.steps,
            learning_rate=RATES[tuning],
            bf16=args.bf16,
            use_cpu=not torch.cuda.is_available(),
            gradient_checkpointing=False,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = SFTTrainer(
            float_model(MODEL),
            config,
            train_dataset=data,
            processing_class=AutoTokenizer.from_pretrained(MODEL),
            peft_config=adapter,
            callbacks=callbacks,
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    if tuning == "lora":
        return model.merge_and_unload()
    return model


def models(args: argparse.Namespace, tuning: str, data: Dataset) -> Iterator[tuple[str, Any]]:
    yield "callback", tuned(args, tuning, data, [qat.QuantizationCallback(SPEC)])
    without_stages = qat.QuantizationCallback(SPEC, stages=())
    yield "callback, stages=()", tuned(args, tuning, data, [without_stages])
    model = tuned(args, tuning, data, [])
    yield "float", model
    qat.prepare(model, SPEC)
    yield "float, then rounded", model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--tuning", nargs="+", choices=list(RATES), default=list(RATES))
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--bf16", action="store_true", help="train under autocast")
    args = parser.parse_args()
    data = chats(args.text)
    print(f"source: {loss(float_model(MODEL), data['test']):.4f}", flush=True)
    for tuning in args.tuning:
        for name, model in models(args, tuning, data["train"]):
            print(f"{tuning}, {name}: {loss(model, data['test']):.4f}", flush=True)


if __name__ == "__main__":
    main()
