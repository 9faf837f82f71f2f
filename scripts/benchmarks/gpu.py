"""Every figure that needs a GPU, from one command that downloads nothing and ends in eight minutes.

    python scripts/benchmarks/gpu.py [PART ...] [--rivals FOLDER]

The models are random, and have a few blocks of real widths. Each part runs in a process of its
own, with a share of the time that is left, so one that fails or hangs loses no other. Figures are
printed as they come, beside their targets. `--tiny` tries it all at small sizes, also on a CPU.

llm-compressor and AutoRound are left out unless they are installed. They pin other libraries, so
give them a folder of their own, and pass that as `--rivals`:

    pip install --no-deps --target FOLDER llmcompressor==0.15.0 auto-round==0.16.1 \\
        compressed-tensors==0.20.1 transformers==5.21.0 py-cpuinfo nvidia-ml-py
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

MODELS = ("dense", "experts")
RIVALS = ("llm-compressor", "autoround")
RUN_TARGET = 0.5

PARTS = {
    "kernels": 7,
    "steps": 8,
    "sampling": 3,
    "dense/qat": 6,
    "experts/qat": 6,
    "dense/llm-compressor": 5,
    "dense/autoround": 5,
    "experts/llm-compressor": 5,
    "experts/autoround": 5,
}
"""The parts in their order, each with its share of the time."""

_SECONDS_TO_FINISH = 10  # to end the last process, and to delete the models
_LOG_LINES = 6


class Job(NamedTuple):
    """A command, and its share of the time."""

    name: str
    share: float
    command: list[str]
    environment: Mapping[str, str] = {}


class Timing(NamedTuple):
    """How long a whole run took. One that was stopped would have taken longer."""

    seconds: float
    is_finished: bool


def row(label: str, figure: str, note: str = "") -> str:
    """Return one line of the output."""
    return f"  {label:46} {figure:>10}  {note}".rstrip()


def verdict(ratio: float, target: float) -> str:
    if ratio <= target:
        return f"target {target}: met"
    return f"target {target}: MISSED"


def run_jobs(jobs: Sequence[Job], deadline: float, logs: Path) -> Iterator[tuple[Job, str]]:
    """Run the jobs in turn, and yield each with its outcome: done, failed or stopped.

    Time that a job does not use goes to the later ones. `deadline` is in `time.monotonic`.
    """
    for index, job in enumerate(jobs):
        shares_left = sum(later.share for later in jobs[index:])
        seconds = max(deadline - time.monotonic(), 0) * job.share / shares_left
        print(f"\n{job.name}, within {seconds:.0f} s", flush=True)
        log = logs / f"{job.name.replace('/', '-')}.log"
        outcome = _run_job(job, seconds, log)
        if outcome == "stopped":
            print("  Stopped: its time was up.", flush=True)
        elif outcome == "failed":
            print("  Failed. Its log ends with:")
            for line in log.read_text(errors="replace").splitlines()[-_LOG_LINES:]:
                print(f"    {line[:300]}")
            sys.stdout.flush()
        yield job, outcome


def _run_job(job: Job, seconds: float, log: Path) -> str:
    with log.open("w") as errors:
        process = subprocess.Popen(
            job.command,
            stdin=subprocess.DEVNULL,
            stderr=errors,
            env={**os.environ, **job.environment},
            start_new_session=True,
        )
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        return "stopped"
    finally:
        with suppress(ProcessLookupError):  # Its group holds its compilers and workers too.
            os.killpg(process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # A hung driver can keep a process from ending.
            process.wait(5)
    if status:
        return "failed"
    return "done"


def record_path(work: Path, part: str) -> Path:
    """Return where a whole run notes its `start` and, once it has finished, its `seconds`."""
    return work / f"{part.replace('/', '-')}.json"


def read_timing(path: Path, outcome: str) -> Timing | None:
    """Return the time of a run that has just ended, unless it failed or never began."""
    if outcome == "failed" or not path.exists():
        return None
    record = json.loads(path.read_text())
    if "seconds" in record:
        return Timing(record["seconds"], is_finished=True)
    return Timing(time.time() - record["start"], is_finished=False)


def comparison(model: str, timings: Mapping[str, Timing]) -> str:
    """Return the line that sets our run beside the faster rival's, as far as the times tell."""
    label = f"{model}, over the faster rival"
    ours = timings.get(f"{model}/qat")
    rivals = {name: timings[f"{model}/{name}"] for name in RIVALS if f"{model}/{name}" in timings}
    if ours is None or not ours.is_finished:
        return row(label, "-", f"target {RUN_TARGET}: our run did not finish")
    if not rivals:
        return row(label, "-", f"target {RUN_TARGET}: no rival ran")
    name = min(rivals, key=lambda name: rivals[name].seconds)
    ratio = ours.seconds / rivals[name].seconds
    figure = f"{ratio:.2f}"
    note = verdict(ratio, RUN_TARGET)
    if not rivals[name].is_finished:
        figure = f"< {figure}"
        name += " was stopped"
        if ratio > RUN_TARGET:
            note = f"target {RUN_TARGET}: not known"
    if len(rivals) < len(RIVALS):
        name += "; the other did not run"
    return row(label, figure, f"{note} ({name})")


def jobs_for(args: argparse.Namespace, work: Path) -> list[Job]:
    """Return a job for each part that was asked for. A model's name stands for all of its runs."""
    jobs = []
    for part, share in PARTS.items():
        model, _, tool = part.partition("/")
        if args.parts and part not in args.parts and model not in args.parts:
            continue
        command = [sys.executable, str(Path(__file__).with_name("gpu_parts.py")), part, str(work)]
        command.append(f"--blocks={args.blocks}")
        if args.tiny:
            command.append("--tiny")
        environment = {"HF_HUB_OFFLINE": "1", "QAT_CACHE": str(work / "cache")}
        if tool in RIVALS and args.rivals is not None:
            folders = [str(args.rivals.resolve()), os.environ.get("PYTHONPATH")]
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        jobs.append(Job(part, share, command, environment))
    return jobs


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"by default all: {', '.join(PARTS)}")
    parser.add_argument("--minutes", type=float, default=8, help="for all parts together")
    parser.add_argument("--blocks", type=int, default=2, help="in each model")
    parser.add_argument("--tiny", action="store_true", help="small sizes, to try the script")
    parser.add_argument("--rivals", type=Path, help="a folder with llm-compressor and AutoRound")
    parser.add_argument("--logs", type=Path, help="a folder for each part's log")
    args = parser.parse_args()
    for part in args.parts:
        if part not in PARTS and part not in MODELS:
            parser.error(f"there is no part {part!r}; choose from {', '.join([*PARTS, *MODELS])}")
    if args.blocks < 1 or 60 * args.minutes <= _SECONDS_TO_FINISH:
        parser.error(f"it takes at least one block, and more than {_SECONDS_TO_FINISH} seconds")
    if args.rivals is not None and not args.rivals.is_dir():
        parser.error(f"{args.rivals} is not a folder")
    return args


def main() -> int:
    """Return 1 if a part failed. A missed target or a part that ran out of time is no failure."""
    start = time.monotonic()
    args = parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # That ends the running part too.
    logs = args.logs or Path(tempfile.mkdtemp(prefix="qat-gpu-logs-"))
    logs.mkdir(parents=True, exist_ok=True)
    print(f"The logs are in {logs}.", flush=True)
    if args.tiny:
        print("At these sizes the figures and their verdicts mean nothing.", flush=True)

    deadline = start + 60 * args.minutes - _SECONDS_TO_FINISH
    timings = {}
    outcomes = {}
    with tempfile.TemporaryDirectory(prefix="qat-gpu-") as folder:
        work = Path(folder)
        for job, outcome in run_jobs(jobs_for(args, work), deadline, logs):
            outcomes[job.name] = outcome
            timing = read_timing(record_path(work, job.name), outcome)
            if timing is not None:
                timings[job.name] = timing
    for model in MODELS:
        if f"{model}/qat" in outcomes:
            print(f"\nCalibration and export\n{comparison(model, timings)}")
    print(f"\nThat took {time.monotonic() - start:.0f} s.")
    for name, outcome in outcomes.items():
        if outcome != "done":
            print(f"  {name}: {outcome}")
    return int("failed" in outcomes.values())


if __name__ == "__main__":
    sys.exit(main())
