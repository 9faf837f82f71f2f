"""The shipped configs on the reference measurement, and torchao's QAT beside them.

    python scripts/benchmarks/recovery.py wiki.valid.raw wiki.test.raw [--only int4g32 torchao]

Each result is also scored on Python source code, as text from another field.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from common import DEVICE, INT4, float_model, windows

import qat
from qat.conversion.modes import quantized_layers, sharing_copy
from qat.sequential.evaluator import Evaluator

CONFIGS = Path(__file__).parents[2] / "recipes/configs"
NAMES = ["int4g32", "int3g64", "nvfp4-w4a4", "hif4-w4a4", "mxfp4-w4a4"]


def ours(name: str, args: argparse.Namespace) -> None:
    folder, start = Path(args.output, name), time.perf_counter()
    texts = ["--data", args.train, "--eval-data", args.test]
    if qat.main(
        ["train", "--config", str(CONFIGS / f"{name}.yaml"), *texts, "--resume", str(folder)]
    ):
        raise SystemExit(1)
    minutes = (time.perf_counter() - start) / 60
    metrics = json.loads((folder / "metrics.json").read_text())
    results = {"rounded": metrics["rounded"], **metrics["stages"], "final": metrics["trained"]}
    stages = "  ".join(f"{stage} {result['kl']:.4f}" for stage, result in results.items())

    reference, trained = float_model(), qat.load(folder).to(DEVICE)
    rounded, spec = sharing_copy(reference), next(iter(quantized_layers(trained).values())).spec
    qat.prepare(rounded, qat.LayerSpec(spec.weight, spec.input))
    code = Evaluator(reference, windows(argparse.__file__, 512, 4))
    before, after = (code.score(model).kl for model in (rounded, trained))
    print(
        f"RESULT {name}: {stages}  {minutes:.1f} min  on code {before:.4f} -> {after:.4f}",
        flush=True,
    )


def torchao(args: argparse.Namespace) -> None:
    """int4 in groups of 32, for 64 steps of 2 x 256 tokens at a rate of 2e-5, with distillation."""
    from torchao.quantization import quantize_
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    model, teacher, start = float_model(), float_model(), time.perf_counter()
    config = IntxFakeQuantizeConfig(INT4, group_size=32)
    quantize_(model.model, QATConfig(weight_config=config, step="prepare"))
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, weight_decay=0, fused=True)
    for batch in torch.cat(windows(args.train, 256, 128)).split(2):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = qat.lm_loss(model, batch, teacher)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    kl = qat.evaluate(model, windows(args.test, 512, 16), teacher).kl
    print(
        f"RESULT torchao int4g32: {kl:.4f}  {(time.perf_counter() - start) / 60:.1f} min",
        flush=True,
    )


def plot(args: argparse.Namespace) -> None:
    """The share of rounding's KL that is left after each stage of the finished runs."""
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(7, 2.8), layout="constrained")
    for row, name in enumerate(NAMES):
        metrics = json.loads(Path(args.output, name, "metrics.json").read_text())
        rounded, trained = metrics["rounded"]["kl"], metrics["trained"]["kl"]
        axes.barh(row, 100, color="#d9d9d9", label=None if row else "plain rounding")
        axes.barh(row, 100 * trained / rounded, color="#c8401a", label=None if row else "after qat")
        axes.text(99, row, f"KL {rounded:.3f} to {trained:.3f}", ha="right", va="center")
    axes.set_yticks(range(len(NAMES)), NAMES)
    axes.set(xlabel="KL to the float model (% of plain rounding's)", xlim=(0, 100))
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    with plt.rc_context({"svg.fonttype": "none"}):
        figure.savefig(args.plot, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--only", nargs="*", default=[*NAMES, "torchao"])
    parser.add_argument("--output", default="runs/recovery", help="finished runs here are reused")
    parser.add_argument("--plot", help="where to save a picture of all five")
    arguments = parser.parse_args()
    for chosen in arguments.only:
        if chosen == "torchao":
            torchao(arguments)
        else:
            ours(chosen, arguments)
    if arguments.plot:
        plot(arguments)
