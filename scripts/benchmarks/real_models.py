"""Check that real checkpoints convert, agree with their fused form, and take training steps.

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


def logits_and_gradients(model: Any, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the logits of the tokens that are not padding, and all gradients as one vector."""
    is_token = batch["attention_mask"].bool()
    logits = model(**batch).logits[is_token]
    loss = torch.nn.functional.cross_entropy(logits, batch["input_ids"][is_token].roll(-1))
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    return logits.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual - expected).abs().max() / expected.abs().max())


def fusion_errors(model: Any, weights: str, batch: Any) -> tuple[float, float]:
    """Return how far fusing moves the logits and the gradients, with weights in this format."""
    original = sharing_copy(model)
    if weights != "none":
        qat.prepare(original, qat.LayerSpec(weights))
    fused = sharing_copy(original)
    qat.fuse(fused)
    fused_logits, fused_gradients = logits_and_gradients(fused, batch)
    logits, gradients = logits_and_gradients(original, batch)
    return relative_error(fused_logits, logits), relative_error(fused_gradients, gradients)


def train_briefly(model: Any, **batch: Any) -> str:
    """Take three W4A4 steps on one batch, and describe them."""
    report = qat.prepare(model, qat.LayerSpec("nvfp4", "nvfp4"))
    qat.fuse(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
    losses = []
    for _ in range(3):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(round(loss.item(), 2))
    return f"{len(report.changed)} layers; W4A4 losses {losses}"


def check_language_model(name: str, auto_class: Any) -> None:
    model = auto_class.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    model.to(DEVICE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    worst_logits = 0.0
    worst_gradients = 0.0
    for weights, side in (("none", "left"), ("nvfp4", "right"), ("nvfp4", "left")):
        batch = tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="pt").to(DEVICE)
        logits_error, gradients_error = fusion_errors(model, weights, batch)
        worst_logits = max(worst_logits, logits_error)
        worst_gradients = max(worst_gradients, gradients_error)
    ids = batch["input_ids"][:1]
    training = train_briefly(model, input_ids=ids, labels=ids)
    print(
        f"{name}: logits differ by {worst_logits:.0e}, gradients by {worst_gradients:.0e}; "
        f"{training}",
        flush=True,
    )


def main() -> None:
    for name, auto_class in LANGUAGE_MODELS.items():
        check_language_model(name, auto_class)
    resnet = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    images = torch.randn(2, 3, 96, 96, device=DEVICE)
    labels = torch.arange(2, device=DEVICE)
    training = train_briefly(resnet.to(DEVICE), pixel_values=images, labels=labels)
    print("microsoft/resnet-50:", training)


if __name__ == "__main__":
    main()
