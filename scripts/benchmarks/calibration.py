"""What calibrated sparsity, ranked mixed precision and the budget search gain, without training.

python scripts/benchmarks/calibration.py wiki.valid.raw wiki.test.raw
"""

import argparse
import random
import time
from collections.abc import Callable
from typing import Any

from common import float_model, windows

import qat
from qat import LayerSpec, Plan
from qat.cli.calibrate import CalibrateSettings
from qat.conversion.calibration_files import write_sparsity
from qat.conversion.modes import sharing_copy
from qat.pipeline.evaluator import Evaluator


class Bench:
    """The float model, with text to calibrate on and text to score on."""

    def __init__(self, train: str, test: str) -> None:
        self.reference = float_model()
        self.batches = windows(train, 256, 24)
        self.evaluator = Evaluator(self.reference, windows(test, 512, 16))

    def calibrate(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Run a calibration method, print its time, and return its result."""
        start = time.perf_counter()
        result = method(self.reference, self.batches, *arguments)
        print(f"{method.__name__} took {time.perf_counter() - start:.0f} s")
        return result

    def score(self, label: str, plan: Plan | LayerSpec) -> None:
        """Print the KL of the model under `plan`, rounded to nearest."""
        model = sharing_copy(self.reference)
        qat.prepare(model, plan)
        print(f"{label:36} KL {self.evaluator.score(model).kl:.4f}", flush=True)


def measure_sparsity(bench: Bench, ratios_path: str | None) -> None:
    ratios = bench.calibrate(qat.calibrate_sparsity, 0.5)
    plan = Plan((name, LayerSpec(sparsity=ratio)) for name, ratio in ratios.items())
    bench.score("50% sparsity, calibrated", plan)
    if ratios_path:
        write_sparsity(ratios_path, ratios, None)


def measure_ranking(bench: Bench) -> None:
    """Widen the most sensitive quarter of the layers, and for comparison random quarters."""
    names = [name for name, _ in bench.calibrate(qat.calibrate_mixfp, "mxfp4")]
    count = len(names) // 4
    quarters = {"ranked": names[-count:]}
    for seed in range(3):
        quarters[f"random {seed}"] = random.Random(seed).sample(names, count)
    for label, quarter in quarters.items():
        specs = dict.fromkeys(names, LayerSpec("mxfp4", "mxfp4"))
        specs.update(dict.fromkeys(quarter, LayerSpec("mxfp8", "mxfp8")))
        bench.score(f"a quarter in mxfp8, {label}", Plan(specs.items()))


def measure_search(bench: Bench) -> None:
    bench.score("4.5 bits, int4g32", LayerSpec("int4g32"))
    candidates = CalibrateSettings(kind="budget").formats
    plan = bench.calibrate(qat.search_plan, candidates, 4.5)
    bench.score("4.5 bits, searched", plan)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--only", nargs="+", default=["sparsity", "mixfp", "budget"])
    parser.add_argument("--ratios", help="where to save the sparsity ratios")
    args = parser.parse_args()
    bench = Bench(args.train, args.test)
    if "sparsity" in args.only:
        measure_sparsity(bench, args.ratios)
    if "mixfp" in args.only:
        measure_ranking(bench)
    if "budget" in args.only:
        measure_search(bench)


if __name__ == "__main__":
    main()
