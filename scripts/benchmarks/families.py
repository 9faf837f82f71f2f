"""Writes the table of families against targets in docs/export.md, from what ran.

    python scripts/benchmarks/vllm_schemes.py VLLM_PYTHON > vllm.txt
    python scripts/benchmarks/families.py --vllm vllm.txt [--junit results.xml]

It runs the tests in `TESTS`, each of which compares a runtime's logits with ours for one model
type; or it reads their results from `pytest --junitxml`. llama.cpp must be on the PATH. vLLM is in
no test, so its column comes from the output of `vllm_schemes.py`.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from transformers import CONFIG_MAPPING

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/export.md"
START = "<!-- scripts/benchmarks/families.py writes this table. -->"
END = "<!-- The table ends here. -->"
TARGETS = ("gguf", "vllm", "mlx", "onnx")
TESTS = {
    "test_llama_cpp_computes_the_quantized_model": ("gguf", "ran"),
    "test_llama_cpp_sees_as_the_model_does": ("gguf", "ran with an image"),
    "test_family_runs_in_mlx": ("mlx", "ran"),
    "test_family_runs_in_onnx": ("onnx", "ran"),
}
"""The target of each test, and what it shows by passing. A test's id begins with the model type."""
OUTCOMES = ("not run", "loaded", "ran", "ran with an image", "failed")
"""Of several outcomes for one cell, the latest here is shown."""


class Result(NamedTuple):
    model_type: str
    target: str
    outcome: str


def run_tests(report: Path) -> None:
    """Run the tests of the runtimes. Their failures go into the table."""
    selection = ["tests/qat/exporters", "-k", " or ".join(TESTS)]
    command = [sys.executable, "-m", "pytest", "-q", f"--junitxml={report}", *selection]
    subprocess.run(command, cwd=ROOT)


def results_of_tests(report: Path) -> Iterator[Result]:
    """Read a JUnit report."""
    for case in ElementTree.parse(report).iter("testcase"):
        test, _, test_id = case.attrib["name"].removesuffix("]").partition("[")
        if test not in TESTS:
            continue
        target, outcome = TESTS[test]
        if case.find("skipped") is not None:
            outcome = "not run"
        elif case.find("failure") is not None or case.find("error") is not None:
            outcome = "failed"
        types = [name for name in CONFIG_MAPPING if f"{test_id}-".startswith(f"{name}-")]
        if not types:
            raise SystemExit(f"the id of {test}[{test_id}] begins with no model type")
        yield Result(max(types, key=len), target, outcome)


def results_in_vllm(output: Path) -> Iterator[Result]:
    """Read the table that `vllm_schemes.py` has printed."""
    from vllm_schemes import all_cases

    cases = all_cases()
    for line in output.read_text(encoding="utf-8").splitlines():
        title, *cells = re.split(r"\s{2,}", line)
        if title in cases and cases[title].target == "vllm":
            outcome = cells[0] if cells[0] in OUTCOMES else "failed"
            yield Result(cases[title].family, "vllm", outcome)


def markdown(results: list[Result]) -> str:
    """Return the table. A multimodal type shares the row of its language model."""
    cells: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for model_type, target, outcome in results:
        cells[model_type.removesuffix("_text")][target].append(outcome)
    rows = [["Model type", *(f"`{target}`" for target in TARGETS)], ["---"] * (1 + len(TARGETS))]
    for family, outcomes in sorted(cells.items()):
        shown = [max(outcomes[target], key=OUTCOMES.index, default="") for target in TARGETS]
        rows.append([f"`{family}`", *shown])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--junit", type=Path, help="the results of tests that have run already")
    parser.add_argument("--vllm", type=Path, help="the output of vllm_schemes.py")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        report = args.junit or Path(folder, "results.xml")
        if args.junit is None:
            run_tests(report)
        results = list(results_of_tests(report))
    if args.vllm is not None:
        results += results_in_vllm(args.vllm)
    before, _, rest = PAGE.read_text(encoding="utf-8").partition(START)
    _, _, after = rest.partition(END)
    PAGE.write_text(f"{before}{START}\n\n{markdown(results)}\n\n{END}{after}", encoding="utf-8")


if __name__ == "__main__":
    main()
