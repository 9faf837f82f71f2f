"""Real checkpoints convert, agree with their fused form, and take training steps.

python scripts/benchmarks/real_models.py
"""

from typing import Any

import torch
import transformers
from common import DEVICE, MODEL

import qat
from qat.conversion.modes import sharing_copy

LANGUAGE_MODELS = {
    "distilbert/distilgpt2": transformers.AutoModelForCausalLM,
    "EleutherAI/gpt-neo-125m": transformers.AutoModelForCausalLM,
    "google-bert/bert-base-uncased": transformers.AutoModelForMaskedLM,
    MODEL: transformers.AutoModelForCausalLM,
}
TEXTS = [
    "The ferry leaves the harbour at dawn, and returns once the tide has turned.",
    "It rained.",
]


def outputs(model: Any, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The logits of the real tokens, and all gradients."""
    real = batch["attention_mask"].bool()
    logits = model(**batch).logits[real]
    loss = torch.nn.functional.cross_entropy(logits, batch["input_ids"][real].roll(-1))
    grads = torch.autograd.grad(loss, list(model.parameters()))
    return logits.detach(), torch.cat([grad.flatten() for grad in grads])


def steps(model: Any, **batch: Any) -> str:
    report = qat.prepare(model, qat.LayerSpec("nvfp4", "nvfp4"))
    qat.fuse(model)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 2e-5, fused=True), []
    for _ in range(3):
        losses.append(model(**batch).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return f"{len(report.changed)} layers; W4A4 losses {[round(loss.item(), 2) for loss in losses]}"


def main() -> None:
    for name, auto in LANGUAGE_MODELS.items():
        model = auto.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").to(
            DEVICE
        )
        tokenizer, worst = transformers.AutoTokenizer.from_pretrained(name), [0.0, 0.0]
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        for weights, side in (("none", "left"), ("nvfp4", "right"), ("nvfp4", "left")):
            batch = tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="pt").to(
                DEVICE
            )
            original = sharing_copy(model)
            if weights != "none":
                qat.prepare(original, qat.LayerSpec(weights))
            qat.fuse(fused := sharing_copy(original))
            for index, (a, b) in enumerate(
                zip(outputs(fused, batch), outputs(original, batch), strict=True)
            ):
                worst[index] = max(worst[index], float((a - b).abs().max() / b.abs().max()))
        ids = batch["input_ids"][:1]
        trained = steps(model, input_ids=ids, labels=ids)
        print(
            f"{name}: logits differ by {worst[0]:.0e}, gradients by {worst[1]:.0e}; {trained}",
            flush=True,
        )
    resnet = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    images, labels = torch.randn(2, 3, 96, 96, device=DEVICE), torch.arange(2, device=DEVICE)
    print("microsoft/resnet-50:", steps(resnet.to(DEVICE), pixel_values=images, labels=labels))


if __name__ == "__main__":
    main()
