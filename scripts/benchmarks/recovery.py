"""The shipped configs on the reference measurement, and other libraries beside them.

    python scripts/benchmarks/recovery.py wiki.valid.raw wiki.test.raw [--only int4g32 gptq]

Each result is also scored on Python source code, as text from another field. Other flags, such as
`--steps 512`, go to `qat train`.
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
from qat.reports.metrics import RunMetrics
from qat.utils.files import read_settings

NAMES = ["int4g32", "int3g64", "nvfp4-w4a4", "hif4-w4a4", "mxfp4-w4a4", "int2g64", "ternary"]
COLOUR = "#c8401a"
CURVE = "int2g64"
"""The config that is also scored while it trains."""
FLAGS = {CURVE: ["--eval-every", "20"], "nvfp4-w4a4": ["--mix", "0.5"]}


def run_config(name: str, args: argparse.Namespace, flags: list[str]) -> None:
    """Run a shipped config, or resume it, and print its KL after each stage and on code."""
    folder = Path(args.output, name)
    command = ["train", "--config", str(CONFIGS / f"{name}.yaml")]
    command += ["--data", args.train, "--eval-data", args.test]
    command += [*FLAGS.get(name, []), *flags]
    command += ["--resume", str(folder)]
    start = time.perf_counter()
    if qat.main(command) != 0:
        raise SystemExit(1)
    minutes = (time.perf_counter() - start) / 60

    metrics = metrics_of(name, args)
    results = {"rounded": metrics["rounded"], **metrics["stages"], "final": metrics["trained"]}
    stages = "  ".join(f"{stage} {figures['kl']:.4f}" for stage, figures in results.items())
    before, after = kl_on_code(folder)
    print(
        f"RESULT {name}: {stages}  {minutes:.1f} min  on code {before:.4f} -> {after:.4f}",
        flush=True,
    )


def kl_on_code(folder: Path) -> tuple[float | None, float | None]:
    """Return the KL on Python source of plain rounding to a run's formats, and of that run."""
    reference = float_model()
    trained = qat.load(folder).to(DEVICE)
    spec = next(iter(quantized_layers(trained).values())).spec
    rounded = sharing_copy(reference)
    qat.prepare(rounded, qat.LayerSpec(spec.weight, spec.input))
    evaluator = Evaluator(reference, code_windows())
    return evaluator.score(rounded).kl, evaluator.score(trained).kl


def metrics_of(name: str, args: argparse.Namespace) -> RunMetrics:
    return json.loads(Path(args.output, name, "metrics.json").read_text())


def draw_shares(axes: Any, args: argparse.Namespace) -> None:
    """Draw the share of rounding's KL that each run leaves."""
    shares = []
    for row, name in enumerate(NAMES):
        metrics = metrics_of(name, args)
        rounded = metrics["rounded"]["kl"]
        trained = metrics["trained"]["kl"]
        assert rounded and trained is not None
        shares.append(100 * trained / rounded)
        axes.text(99, row, f"KL {rounded:.3f} to {trained:.3f}", ha="right", va="center")
    axes.barh(range(len(NAMES)), 100, color="#d9d9d9", label="plain rounding")
    axes.barh(range(len(NAMES)), shares, color=COLOUR, label="after qat")
    axes.set_yticks(range(len(NAMES)), NAMES)
    axes.set(xlabel="KL to the float model (% of plain rounding's)", xlim=(0, 100))
    axes.invert_yaxis()


def draw_curve(axes: Any, args: argparse.Namespace) -> None:
    """Draw the KL of one config against its training tokens."""
    metrics = metrics_of(CURVE, args)
    config = read_settings(CONFIGS / f"{CURVE}.yaml")
    steps, kls = zip(*metrics["held_out"], strict=True)
    thousands = [step * config["batch_size"] * config["seq_len"] / 1000 for step in steps]
    axes.axhline(metrics["stages"]["initialise"]["kl"], color="#999999", label="after initialise")
    axes.semilogx(thousands, kls, "o-", color=COLOUR, label=f"{CURVE} in training")
    axes.set(xlabel="Thousands of training tokens", ylabel="KL to the float model")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("{x:g}")


def plot(args: argparse.Namespace) -> None:
    """Save the pictures that the flags ask for."""
    import matplotlib.pyplot as plt

    for path, draw in ((args.plot, draw_shares), (args.curve, draw_curve)):
        if path is None:
            continue
        figure, axes = plt.subplots(figsize=(7, 3.2), layout="constrained")
        draw(axes, args)
        figure.legend(loc="outside upper center", ncols=2, frameon=False)
        with plt.rc_context({"svg.fonttype": "none"}):
            figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--only", nargs="*", default=NAMES, help=f"or {', '.join(RIVALS)}")
    parser.add_argument("--output", default="runs/recovery", help="finished runs here are reused")
    parser.add_argument("--plot", help="where to save a picture of all the configs")
    parser.add_argument("--curve", help="where to save one of KL against training tokens")
    add_flags(parser)
    args, flags = parser.parse_known_args()
    for name in args.only:
        if name in RIVALS:
            run_rival(name, args)
        else:
            run_config(name, args, flags)
    plot(args)


if __name__ == "__main__":
    main()
