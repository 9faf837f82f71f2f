"""Train a small byte-level Llama from scratch in float and under each training preset.

    python scripts/benchmarks/pretraining.py wiki.valid.raw --plot curves.svg

The last twentieth of the file is held out.
"""

import argparse
import time
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from common import evenly_spread
from transformers import LlamaConfig, LlamaForCausalLM, get_cosine_schedule_with_warmup

import qat

PRESETS = [f"{name}-training" for name in ("mxfp8", "fp8", "hif8", "nvfp4", "hif4", "mxfp4")]
PLANS = {
    "float": None,
    **{name: name for name in PRESETS},
    "2-bit control": qat.LayerSpec("int2g32", "int2g32", "int2g32"),
}
LENGTH = 128
BATCH = 16


def read_bytes(path: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(Path(path).read_bytes()), dtype=torch.uint8).long()


def bigram_loss(train: torch.Tensor, held_out: torch.Tensor) -> float:
    """Return the held-out loss of a smoothed table of byte pairs, as a baseline."""
    counts = torch.bincount(train[:-1] * 256 + train[1:], minlength=256**2).view(256, 256) + 0.01
    probabilities = counts / counts.sum(1, keepdim=True)
    return -probabilities[held_out[:, :-1], held_out[:, 1:]].log().mean().item()


def loss_curve(
    plan: qat.LayerSpec | str | None, train: torch.Tensor, held_out: torch.Tensor, steps: int
) -> dict[int, float]:
    """Train a new model under `plan`, and return its held-out loss at about ten of the steps."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=3,
        num_attention_heads=4,
        use_cache=False,
    )
    model = LlamaForCausalLM(config)
    if plan is not None:
        qat.prepare(model, plan)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.95), fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)
    # These are drawn before any stochastic rounding, so that every plan gets the same batches.
    starts = torch.randint(len(train) - LENGTH, (steps, BATCH, 1))
    losses = {}
    for step, start in enumerate(starts, 1):
        ids = train[start + torch.arange(LENGTH)]
        model(ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % max(steps // 10, 1) == 0 or step == steps:
            with torch.no_grad():
                batch_losses = [model(ids, labels=ids).loss for ids in held_out.split(BATCH)]
            losses[step] = torch.stack(batch_losses).mean().item()
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--plot", help="where to save the curves")
    args = parser.parse_args()

    text = read_bytes(args.text)
    boundary = -len(text) // 20
    train = text[:boundary]
    held_out = evenly_spread(text[boundary:].unfold(0, LENGTH, LENGTH), 256)
    bigram = bigram_loss(train, held_out)
    print(f"{'bigram model':16} {bigram:.4f} nats a byte", flush=True)
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    final = {}
    for name, plan in PLANS.items():
        start = time.perf_counter()
        losses = loss_curve(plan, train, held_out, args.steps)
        final[name] = losses[args.steps]
        seconds = time.perf_counter() - start
        gap = final[name] / final["float"] - 1
        print(f"{name:16} {final[name]:.4f} {gap:+7.2%} against float  {seconds:.0f} s", flush=True)
        axes.plot(list(losses), list(losses.values()), label=name, linewidth=1.2)
    axes.axhline(bigram, color="grey", linestyle=":", label="bigram model")
    axes.set(xlabel="step", ylabel="held-out loss (nats a byte)")
    figure.legend(loc="outside right upper")
    if args.plot:
        with plt.rc_context({"svg.fonttype": "none"}):
            figure.savefig(args.plot, metadata={"Date": None})


if __name__ == "__main__":
    main()
