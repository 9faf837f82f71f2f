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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--only", nargs="+", default=["sparsity", "mixfp", "budget"])
    parser.add_argument("--ratios", help="where to save the sparsity ratios")
    args = parser.parse_args()
    reference, batches = float_model(), windows(args.train, 256, 24)
    evaluator = Evaluator(reference, windows(args.test, 512, 16))

    def score(label: str, plan: Plan | LayerSpec) -> None:
        model = sharing_copy(reference)
        qat.prepare(model, plan)
        print(f"{label:36} KL {evaluator.score(model).kl:.4f}", flush=True)

    def timed(calibrate: Callable[..., Any], *arguments: Any) -> Any:
        start = time.perf_counter()
        result = calibrate(reference, batches, *arguments)
        print(f"{calibrate.__name__} took {time.perf_counter() - start:.0f} s")
        return result

    if "sparsity" in args.only:
        ratios = timed(qat.calibrate_sparsity, 0.5)
        score(
            "50% sparsity, calibrated", Plan((n, LayerSpec(sparsity=r)) for n, r in ratios.items())
        )
        if args.ratios:
            write_sparsity(args.ratios, ratios, None)
    if "mixfp" in args.only:
        names = [name for name, _ in timed(qat.calibrate_mixfp, "mxfp4")]
        choices = {"ranked": names[-(len(names) // 4) :]}
        choices |= {
            f"random {n}": random.Random(n).sample(names, len(names) // 4) for n in range(3)
        }
        for label, wide in choices.items():
            formats = {name: "mxfp8" if name in wide else "mxfp4" for name in names}
            score(
                f"a quarter in mxfp8, {label}",
                Plan((n, LayerSpec(f, f)) for n, f in formats.items()),
            )
    if "budget" in args.only:
        score("4.5 bits, int4g32", LayerSpec("int4g32"))
        score(
            "4.5 bits, searched",
            timed(qat.search_plan, CalibrateSettings(kind="budget").formats, 4.5),
        )


if __name__ == "__main__":
    main()
