"""The shipped configs on the reference measurement, and other libraries beside them.

    python scripts/benchmarks/recovery.py wiki.valid.raw wiki.test.raw [--only int4g32 gptq]

Each result is also scored on Python source code, as text from another field.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

from common import DEVICE, code_windows, float_model
from rivals import CONFIGS, RIVALS, add_flags, run_rival

import qat
from qat.conversion.modes import quantized_layers, sharing_copy
from qat.pipeline.evaluator import Evaluator
from qat.utils.files import read_settings

NAMES = ["int4g32", "int3g64", "nvfp4-w4a4", "hif4-w4a4", "mxfp4-w4a4", "int2g64", "ternary"]
COLOUR = "#c8401a"
CURVE, EVERY = "int2g64", 20  # the config that is scored on the way, and the steps between scores
FLAGS = {CURVE: ["--eval-every", str(EVERY)], "nvfp4-w4a4": ["--mix", "0.5"]}


def run(name: str, args: argparse.Namespace) -> None:
    folder, start = Path(args.output, name), time.perf_counter()
    texts = ["--data", args.train, "--eval-data", args.test]
    texts += FLAGS.get(name, [])
    if qat.main(
        ["train", "--config", str(CONFIGS / f"{name}.yaml"), *texts, "--resume", str(folder)]
    ):
        raise SystemExit(1)
    minutes = (time.perf_counter() - start) / 60
    metrics = metrics_of(name, args)
    results = {"rounded": metrics["rounded"], **metrics["stages"], "final": metrics["trained"]}
    stages = "  ".join(f"{stage} {result['kl']:.4f}" for stage, result in results.items())

    reference, trained = float_model(), qat.load(folder).to(DEVICE)
    rounded, spec = sharing_copy(reference), next(iter(quantized_layers(trained).values())).spec
    qat.prepare(rounded, qat.LayerSpec(spec.weight, spec.input))
    code = Evaluator(reference, code_windows())
    before, after = (code.score(model).kl for model in (rounded, trained))
    print(
        f"RESULT {name}: {stages}  {minutes:.1f} min  on code {before:.4f} -> {after:.4f}",
        flush=True,
    )


def metrics_of(name: str, args: argparse.Namespace) -> Any:
    return json.loads(Path(args.output, name, "metrics.json").read_text())


def draw_shares(axes: Any, args: argparse.Namespace) -> None:
    """The share of rounding's KL that each run leaves."""
    for row, name in enumerate(NAMES):
        rounded, trained = (metrics_of(name, args)[part]["kl"] for part in ("rounded", "trained"))
        axes.barh(row, 100, color="#d9d9d9", label=None if row else "plain rounding")
        axes.barh(row, 100 * trained / rounded, color=COLOUR, label=None if row else "after qat")
        axes.text(99, row, f"KL {rounded:.3f} to {trained:.3f}", ha="right", va="center")
    axes.set_yticks(range(len(NAMES)), NAMES)
    axes.set(xlabel="KL to the float model (% of plain rounding's)", xlim=(0, 100))
    axes.invert_yaxis()


def draw_curve(axes: Any, args: argparse.Namespace) -> None:
    """KL against the tokens that have trained."""
    metrics, config = metrics_of(CURVE, args), read_settings(CONFIGS / f"{CURVE}.yaml")
    steps, kls = zip(*metrics["held_out"], strict=True)
    thousands = [step * config["batch_size"] * config["seq_len"] / 1000 for step in steps]
    axes.axhline(metrics["stages"]["initialise"]["kl"], color="#999999", label="after initialise")
    axes.semilogx(thousands, kls, "o-", color=COLOUR, label=f"{CURVE} in training")
    axes.set(xlabel="Thousands of training tokens", ylabel="KL to the float model")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("{x:g}")


def plot(args: argparse.Namespace) -> None:
    import matplotlib.pyplot as plt

    for path, draw in ((args.plot, draw_shares), (args.curve, draw_curve)):
        if path is None:
            continue
        figure, axes = plt.subplots(figsize=(7, 3.2), layout="constrained")
        draw(axes, args)
        figure.legend(loc="outside upper center", ncols=2, frameon=False)
        with plt.rc_context({"svg.fonttype": "none"}):
            figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--only", nargs="*", default=NAMES, help=f"or {', '.join(RIVALS)}")
    parser.add_argument("--output", default="runs/recovery", help="finished runs here are reused")
    parser.add_argument("--plot", help="where to save a picture of all the configs")
    parser.add_argument("--curve", help="where to save one of KL against training tokens")
    add_flags(parser)
    arguments = parser.parse_args()
    for chosen in arguments.only:
        (run_rival if chosen in RIVALS else run)(chosen, arguments)
    plot(arguments)
