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
    """Return the seconds that each function takes in every round, after one round to warm up.

    Taking turns gives all the same share of any noise. The order is shuffled, since each inherits
    the heap and the caches from the one before.
    """
    times: dict[str, list[float]] = {name: [] for name in work}
    shuffler = random.Random(0)
    for _ in range(rounds + 1):
        for name in shuffler.sample(list(work), len(work)):
            _wait()
            start = time.perf_counter()
            for _ in range(repeats):
                work[name]()
            _wait()
            times[name].append((time.perf_counter() - start) / repeats)
    return {name: seconds[1:] for name, seconds in times.items()}


def in_turns(
    work: Mapping[str, Callable[[], Any]], rounds: int, repeats: int = 1
) -> dict[str, float]:
    """Return the median seconds of each function, timed as `turns` does."""
    times = turns(work, rounds, repeats)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def ratio(times: Sequence[float], baseline: Sequence[float]) -> tuple[float, float]:
    """Return the median of the rounds' ratios, and its standard error by the bootstrap."""
    ratios = [seconds / base for seconds, base in zip(times, baseline, strict=True)]
    sampler = random.Random(0)
    medians = [statistics.median(sampler.choices(ratios, k=len(ratios))) for _ in range(1000)]
    return statistics.median(ratios), statistics.stdev(medians)


def failure(run: Callable[[], Any]) -> str | None:
    """Return why another library's code does not run, or None if it does."""
    try:
        run()
    except Exception as error:  # A compiler can raise anything.
        return f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
    return None


def float_model(name: str = MODEL, **options: Any) -> Any:
    """Return a causal language model in fp32, on `DEVICE`."""
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options).to(DEVICE)


def windows(path: str, length: int, count: int, name: str = MODEL) -> list[torch.Tensor]:
    """Return evenly spread windows of a text file, tokenized whole and with no special tokens."""
    from transformers import AutoTokenizer

    text = Path(path).read_text(encoding="utf-8")
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    rows = torch.tensor(ids).unfold(0, length, length)
    return list(evenly_spread(rows, count).split(1))


def evenly_spread(rows: torch.Tensor, count: int) -> torch.Tensor:
    """Return at most `count` of the rows, at equal distances from the first one on."""
    stride = max(len(rows) // count, 1)
    return rows[::stride][:count]


def code_windows() -> list[torch.Tensor]:
    """Return Python source, as text from another field. Nothing may train on it."""
    return windows(argparse.__file__, 512, 4)


def status_megabytes(field: str, process: int | str = "self") -> float:
    """Return a figure such as VmHWM or RssAnon from Linux's status of a process, or else 0."""
    for line in Path(f"/proc/{process}/status").read_text().splitlines():
        if line.startswith(field):
            return int(line.split()[1]) / 1024
    return 0.0


def _wait() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
