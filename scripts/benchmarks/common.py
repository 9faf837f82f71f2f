"""What the benchmarks share: timing in turns, and the reference measurement's model and text."""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
INT4 = torch.int4  # type: ignore[attr-defined]


def turns(
    work: Mapping[str, Callable[[], Any]], rounds: int, repeats: int = 1
) -> dict[str, list[float]]:
    """The seconds of each in every round, after one round to warm up.

    Taking turns gives all the same share of any noise. The order is shuffled, since each inherits
    the heap and the caches from the one before.
    """
    times: dict[str, list[float]] = {name: [] for name in work}
    order = random.Random(0)
    for _ in range(rounds + 1):
        for name in order.sample(list(work), len(work)):
            _wait()
            start = time.perf_counter()
            for _ in range(repeats):
                work[name]()
            _wait()
            times[name].append((time.perf_counter() - start) / repeats)
    return {name: found[1:] for name, found in times.items()}


def in_turns(
    work: Mapping[str, Callable[[], Any]], rounds: int, repeats: int = 1
) -> dict[str, float]:
    """The median seconds of each."""
    return {name: statistics.median(found) for name, found in turns(work, rounds, repeats).items()}


def ratio(times: Sequence[float], baseline: Sequence[float]) -> tuple[float, float]:
    """The median of the rounds' ratios, and its standard error by the bootstrap."""
    ratios, draw = [a / b for a, b in zip(times, baseline, strict=True)], random.Random(0)
    medians = [statistics.median(draw.choices(ratios, k=len(ratios))) for _ in range(1000)]
    return statistics.median(ratios), statistics.stdev(medians)


def failure(run: Callable[[], Any]) -> str | None:
    """Why another library's code does not run, or None if it does."""
    try:
        run()
    except Exception as error:  # a compiler can raise anything
        return f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
    return None


def float_model(name: str = MODEL, **options: Any) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options).to(DEVICE)


def windows(path: str, length: int, count: int, name: str = MODEL) -> list[torch.Tensor]:
    """`count` evenly spread windows of a text file, tokenized whole and without special tokens."""
    from transformers import AutoTokenizer

    text = Path(path).read_text(encoding="utf-8")
    ids = AutoTokenizer.from_pretrained(name)(text, add_special_tokens=False, verbose=False)
    rows = torch.tensor(ids.input_ids).unfold(0, length, length)
    return list(rows[:: max(len(rows) // count, 1)][:count].split(1))


def code_windows() -> list[torch.Tensor]:
    """Python source, as text from another field. Nothing may train on it."""
    return windows(argparse.__file__, 512, 4)


def status_megabytes(field: str, process: int | str = "self") -> float:
    """A figure from Linux's account of a process, such as VmHWM or RssAnon."""
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next((int(line.split()[1]) / 1024 for line in lines if line.startswith(field)), 0.0)


def _wait() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
