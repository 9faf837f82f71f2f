"""Chooses the commands to type after a run."""

import shlex
from typing import NamedTuple

from qat.reports.closeness import judge
from qat.reports.metrics import (
    OWN_FOLDERS,
    RunMetrics,
    is_language_model,
    only_follows_float,
)

_RUNTIMES = {
    "gguf": ("Run it in llama.cpp", ("llama-cli", "-m")),
    "vllm": ("Serve it with vLLM", ("vllm", "serve")),
    "mlx": ("Run it in MLX", ("mlx_lm.chat", "--model")),
}
_EXPORTS = {
    "gguf": ("Export it for llama.cpp", "model.gguf"),
    "vllm": ("Export it for vLLM", "vllm"),
    "packed": ("Export it for transformers with qat", "packed"),
}
# Training that has won less than this share in so many steps is not worth going on with.
_LEAST_GAIN = 0.02
_TELLING_STEPS = 64
_LONGER = 4
_LEAST_STEPS = 200
_LEAST_THOUSANDS = 100  # of tokens


class Step(NamedTuple):
    """A command, quoted for a shell, and what it is for."""

    purpose: str
    command: str


def next_steps(metrics: RunMetrics) -> list[Step]:
    """Return the commands that improve, run, check or export the model, the most pressing first."""
    run = metrics["output"]
    if run.startswith("-"):  # It would be read as a flag.
        run = f"./{run}"
    files = metrics.get("about", {}).get("files", {})
    exports = [name for name in files if name not in OWN_FOLDERS]
    steps = _using(metrics, run, exports) or _exporting(metrics, run)
    if falls_short(metrics) and not has_stalled(metrics):
        words = ["qat", "train", "--continue-from", run, *_longer(metrics)]
        further = Step("Train it further", shlex.join(words))
        if judge(metrics).grade == "poor":
            return [further, *steps]
        steps.append(further)
    return steps


def falls_short(metrics: RunMetrics) -> bool:
    """Return whether a distilled language model is far enough from float to need more work."""
    is_graded = only_follows_float(metrics) and is_language_model(metrics)
    return is_graded and judge(metrics).grade != "good"


def has_stalled(metrics: RunMetrics) -> bool:
    """Return whether `train` has taken many steps, and hardly gained on the stage before it."""
    *earlier, last = [metrics["rounded"], *metrics["stages"].values()]
    if len(metrics["losses"]) < _TELLING_STEPS or "validation" not in last:
        return False
    before = next(each for each in reversed(earlier) if each.get("kept", "skipped" not in each))
    return last["validation"] > (1 - _LEAST_GAIN) * before["validation"]


def _using(metrics: RunMetrics, run: str, exports: list[str]) -> list[Step]:
    if not exports:
        return []
    steps = []
    for name in exports:
        target = name.rpartition(".")[2]  # A folder has its target's name, and a file that suffix.
        place = f"{run}/{name}"
        if target == "gguf":  # The file holds no code.
            purpose, words = _RUNTIMES[target]
            steps.append(Step(purpose, shlex.join([*words, place])))
        elif target in _RUNTIMES:
            purpose, words = _RUNTIMES[target]
            steps.append(Step(purpose, _command(metrics, *words, place)))
        elif is_language_model(metrics):
            purpose = f"Talk to the {target} export"
            steps.append(Step(purpose, _command(metrics, "qat", "chat", place)))
    check = _command(metrics, "qat", "verify", run)
    return [*steps, Step("Check that what was exported runs as it was trained", check)]


def _exporting(metrics: RunMetrics, run: str) -> list[Step]:
    steps = []
    for target in metrics.get("about", {}).get("possible_exports") or ["packed"]:
        purpose, name = _EXPORTS[target]
        words = ["qat", "export", run, "--format", target, "--output", f"{run}/{name}"]
        steps.append(Step(purpose, _command(metrics, *words)))
    if is_language_model(metrics):
        steps.append(Step("Talk to it", _command(metrics, "qat", "chat", run)))
    return steps


def _command(metrics: RunMetrics, *words: str) -> str:
    """Return a command that opens the model, and trusts its code if the run did."""
    if metrics.get("about", {}).get("trust_remote_code"):
        return shlex.join([*words, "--trust-remote-code"])
    return shlex.join(words)


def _longer(metrics: RunMetrics) -> list[str]:
    """Return a flag for a few times the length that `train` had, as a round number."""
    steps = _LONGER * len(metrics["losses"])
    if metrics.get("about", {}).get("task", "causal-lm") != "causal-lm":  # It counts no tokens.
        return ["--steps", str(max(steps, _LEAST_STEPS))]
    tokens = steps * metrics.get("step_tokens", 0)
    thousands = max(int(float(f"{tokens / 1000:.1g}")), _LEAST_THOUSANDS)
    if thousands < 1000:
        return ["--train-tokens", f"{thousands}k"]
    return ["--train-tokens", f"{thousands // 1000}M"]
