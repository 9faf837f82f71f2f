"""The parts of `gpu.py`, which runs this file once for each.

Only the figures go to the standard output. Whatever a library prints goes to the part's log.
"""

import argparse
import gc
import importlib.util
import json
import logging
import os
import shutil
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, TextIO

import rivals
import torch
from common import DEVICE, INT4, in_turns, status_megabytes
from gpu import record_path, row, verdict
from gpu_models import REAL, TINY, Scale, Workload

import qat
from qat.data.sampling import sampled_text
from qat.layers.loss import Logits, losses_and_gradient
from qat.qtypes.fitting import PANEL, round_panel, search_ranges
from qat.qtypes.ops import keep_mask
from qat.reports.verdict import NOT_LEARNED

QUANTIZE_TARGET = 1.15
W4A4_TARGET = 1.08
FP8_TARGET = 0.72
FORMATS = ("int4g32", "nvfp4", "mxfp4", "mxfp8", "fp8")
PACKAGES = {"llm-compressor": "llmcompressor", "autoround": "auto_round"}

Work = Callable[[], Any]


class Report(logging.Handler):
    """Prints figures, and the warnings that `qat` logs, such as that a kernel is not used."""

    def __init__(self, output: TextIO) -> None:
        super().__init__(logging.WARNING)
        self.output = output
        self.failures = 0
        self._warned = False

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage() != NOT_LEARNED:
            self._warned = True
            self.line(f"  Warning: {record.getMessage()}")

    def line(self, text: str) -> None:
        print(text, file=self.output, flush=True)

    def ratio(self, label: str, ratio: float, target: float | None = None, note: str = "") -> None:
        notes = [note]
        if target is not None and self._warned:  # What was timed may be a fallback.
            notes.append(f"target {target}: see the warning")
        elif target is not None:
            notes.append(verdict(ratio, target))
        self.line(row(label, f"{ratio:.2f}", "; ".join(filter(None, notes))))

    @contextmanager
    def attempt(self, label: str) -> Iterator[None]:
        """Take one measurement. If that raises, say so and go on to the next."""
        self._warned = False
        try:
            yield
        except Exception as error:  # A compiler or a driver can raise anything.
            traceback.print_exc()
            self.failures += 1
            reason = " ".join(str(error).split())[:200]
            self.line(row(label, "fails", f"{type(error).__name__}: {reason}"))


def time_kernels(report: Report, scale: Scale) -> None:
    """Time each kernel and the distillation loss, over a copy of its input."""
    x = torch.randn(scale.matrix, device=DEVICE, dtype=torch.bfloat16)
    copy = in_turns({"copy": x.clone}, scale.rounds, repeats=20)["copy"]
    rate = 2 * x.nbytes / copy / 1e9
    report.line(f"  {_machine()}")
    report.line(f"  Over a copy of {list(x.shape)} in bf16, which moves {rate:.0f} GB/s:")

    def over_copy(work: Work, operand: torch.Tensor = x) -> float:
        times = in_turns({"copy": operand.clone, "work": work}, scale.rounds, repeats=10)
        return times["work"] / times["copy"]

    for axis, dim in (("last", -1), ("first", 0)):
        for desc in FORMATS:
            label = f"quantize {desc}, {axis} axis"
            with report.attempt(label):
                quantize = partial(qat.fake_quantize, x, desc, dim)
                report.ratio(label, over_copy(quantize), QUANTIZE_TARGET)
    for desc in FORMATS[:3]:
        with report.attempt(f"pack or unpack {desc}"):
            report.ratio(f"pack {desc}", over_copy(partial(qat.pack, x, desc)))
            report.ratio(f"unpack {desc}", over_copy(qat.pack(x, desc).unpack))
    with report.attempt("select sparse inputs"):
        half = partial(keep_mask, x, x.shape[1] // 2)
        report.ratio("select the larger half of each row", over_copy(half))
    with report.attempt("GPTQ's kernels"):
        weight = x.float()
        search = partial(search_ranges, weight, qat.QType("int4g32"), None, weight.new_ones(()))
        report.ratio("search the scales of int4g32", over_copy(search, weight))
        panel = weight.T[:PANEL].contiguous()
        feedback = panel.new_zeros(PANEL, PANEL)
        levels = torch.arange(-8.0, 8, device=DEVICE)
        rounding = partial(round_panel, panel, panel.clone(), feedback, panel.abs(), None, levels)
        report.ratio(f"round a panel of {PANEL} columns", over_copy(rounding, panel))
    with report.attempt("the host's time"):
        token = x[:1].clone()
        call = partial(qat.fake_quantize, token, "int4g32")
        times = in_turns({"copy": token.clone, "call": call}, scale.rounds, repeats=200)
        note = f"{times['call'] * 1e6:.0f} us a call"
        report.ratio("quantize int4g32, one token", times["call"] / times["copy"], note=note)
    label = "distillation loss and gradient, over a copy"
    with report.attempt(label):
        logits = x.new_empty(scale.seq_len // 4, scale.full_vocabulary).normal_()
        teacher = Logits(torch.randn_like(logits))
        loss = partial(losses_and_gradient, Logits(logits), teacher, None, torch.empty_like(logits))
        report.ratio(label, over_copy(loss, logits), note="2.5 for four reads and a write")


def _simulate(model: Any, spec: qat.LayerSpec | str, trainable: str | None = None) -> None:
    qat.prepare(model, spec)
    if trainable is not None:
        qat.add_adapters(model, trainable)


def _real_products(model: Any, spec: qat.LayerSpec | str) -> None:
    qat.prepare(model, spec)
    qat.set_low_bit_products(model)


def _torchao_qat(model: Any) -> None:
    from torchao.quantization import quantize_
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    config = IntxFakeQuantizeConfig(INT4, group_size=32)
    quantize_(model.model, QATConfig(weight_config=config, step="prepare"))


_W4A4 = qat.LayerSpec("nvfp4", "nvfp4")
_FP8 = "fp8-training"
_INT4 = qat.LayerSpec("int4g32")
STEPS: dict[str, tuple[Callable[[Any], None], float | None]] = {
    "simulated W4A4 (nvfp4)": (partial(_simulate, spec=_W4A4), W4A4_TARGET),
    "real FP8": (partial(_real_products, spec=_FP8), FP8_TARGET),
    "int4g32 weights": (partial(_simulate, spec=_INT4), None),
    "int4g32 weights, torchao's QAT": (_torchao_qat, None),
    "int4g32 weights, learned scales too": (partial(_simulate, spec=_INT4, trainable="all"), None),
    "int4g32 weights, LoRA": (partial(_simulate, spec=_INT4, trainable="lora"), None),
    "simulated FP8": (partial(_simulate, spec=_FP8), None),
}
"""How each variant of the training step converts the model, and its target over bf16's time."""


def time_steps(report: Report, workload: Workload) -> None:
    """Time forward, backward and AdamW. All variants have the same fused modules and loss."""
    ids = workload.tokens(workload.scale.step_rows).to(DEVICE)

    def step_of(convert: Callable[[Any], None] | None) -> Work:
        model = workload.model(torch.float32).train()
        if convert is not None:
            convert(model)
        qat.fuse(model)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, 1e-6, fused=True)

        def step() -> None:
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = qat.lm_loss(model, ids)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        step()  # The first one compiles kernels and checks them.
        return step

    report.line(f"  Over a step of {ids.numel():,} tokens in bf16, with fp32 master weights:")
    baseline = step_of(None)
    for label, (convert, target) in STEPS.items():
        if convert is _torchao_qat and importlib.util.find_spec("torchao") is None:
            report.line(row(label, "-", "torchao is not installed"))
            continue
        with report.attempt(label):
            times = in_turns({"bf16": baseline, label: step_of(convert)}, workload.scale.rounds)
            note = f"{times[label] * 1e3:.1f} ms over {times['bf16'] * 1e3:.1f}"
            report.ratio(label, times[label] / times["bf16"], target, note)
        _release()


def time_sampling(report: Report, workload: Workload) -> None:
    """Time the sampling of calibration text, beside transformers' `generate` on one batch."""
    model = workload.model(torch.bfloat16).eval()
    tokenizer = workload.tokenizer()
    rows, length = workload.scale.sampled
    first = workload.tokens(rows)[:, :1].to(DEVICE)
    seeds = iter(range(100))  # Each call needs another, or its text would come from the cache.

    def sample() -> None:
        sampled_text(model, tokenizer, rows, length, next(seeds), memory=2**32)

    def generate() -> None:
        lengths = {"min_length": length, "max_length": length}
        mask = torch.ones_like(first)
        model.generate(first, attention_mask=mask, do_sample=True, top_k=0, **lengths)

    label = f"{rows} x {length} tokens, over generate"
    with report.attempt(label):
        times = in_turns({"qat": sample, "generate": generate}, rounds=1)
        note = f"{rows * length / times['qat']:,.0f} tokens/s through {workload.blocks} blocks"
        report.ratio(label, times["qat"] / times["generate"], note=note)


def run_ours(report: Report, workload: Workload, work: Path) -> None:
    """Time `qat train` with smoothing, GPTQ and an export. It also validates each stage."""
    scale = workload.scale
    settings = {
        "model": str(workload.checkpoint(work)),
        # A run holds some rows out, and calibrates on as many of the others as the rivals get.
        "data": str(workload.data_file(work, 2 * scale.calibration_rows)),
        "calibration_tokens": scale.calibration_rows * scale.seq_len,
        "seq_len": scale.seq_len,
        "mix": 0,
        "eval_windows": 2,
        "weights": "int4g32",
        "stages": "reshape,initialise",
        "export": "compressed-tensors",
        "device": DEVICE,
        "output": str(work / f"{workload.name}-qat"),
    }
    with report.attempt("--dry-run"):
        forecast = qat.train(**settings, dry_run=True)
        note = f"{forecast['memory'] / 1e9:.2f} GB at the peak"
        report.line(row("--dry-run's forecast", f"{forecast['seconds']:.1f} s", note))
    with _timed_run(report, workload, "qat", work):
        metrics = qat.train(**settings)
    for name, stage in metrics["stages"].items():
        if "seconds" in stage:
            report.line(row(f"  of which {name}", f"{stage['seconds']:.1f} s"))


def run_rival(report: Report, workload: Workload, tool: str, work: Path) -> None:
    """Time a rival at its recommended settings, from the checkpoint to its int4g32 export."""
    if importlib.util.find_spec(PACKAGES[tool]) is None:
        report.line(row(tool, "-", "not installed; see --help"))
        return
    importlib.import_module(PACKAGES[tool])  # Imports are not timed, for any tool.
    from transformers import AutoModelForCausalLM, AutoTokenizer

    scale = workload.scale
    checkpoint = workload.checkpoint(work)
    rows = list(workload.tokens(scale.calibration_rows).split(1))
    args = argparse.Namespace(
        bits=4, seq_len=scale.seq_len, iters=scale.autoround_iterations, batch_size=8, block=None
    )
    output = str(work / f"{workload.name}-{tool}")
    loading: Any = nullcontext
    if tool == "llm-compressor" and workload.name == "experts":
        from llmcompressor.modeling.moe.linearize import load_quantizable_moe

        loading = load_quantizable_moe
    with _timed_run(report, workload, tool, work):
        with loading():
            model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16)
        tokenizer = AutoTokenizer.from_pretrained(checkpoint)
        if tool == "autoround":
            rivals.autoround_tuner(model, tokenizer, rows, args).quantize_and_save(output)
        else:
            rivals.gptq(model, rows, args).save_pretrained(output, save_compressed=True)
            tokenizer.save_pretrained(output)


@contextmanager
def _timed_run(report: Report, workload: Workload, tool: str, work: Path) -> Iterator[None]:
    """Print a run's time and peak memory, and leave the time where `gpu.py` reads it."""
    record = record_path(work, f"{workload.name}/{tool}")
    _release()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with suppress(OSError):  # This resets the host's peak, which writing the checkpoint has raised.
        Path("/proc/self/clear_refs").write_text("5")
    start = time.time()
    record.write_text(json.dumps({"start": start}))
    yield
    seconds = time.time() - start
    record.write_text(json.dumps({"start": start, "seconds": seconds}))

    note = f"{status_megabytes('VmHWM') * 2**20 / 1e9:.2f} GB of the host at the peak"
    if DEVICE == "cuda":
        note = f"{torch.cuda.max_memory_allocated() / 1e9:.2f} GB of the GPU and {note}"
    tokens = workload.scale.calibration_rows * workload.scale.seq_len
    label = f"{tool}, {workload.blocks} blocks on {tokens:,} tokens"
    report.line(row(label, f"{seconds:.1f} s", note))
    shutil.rmtree(work / f"{workload.name}-{tool}")


def _release() -> None:
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.empty_cache()


def _machine() -> str:
    name = "A CPU, for which the targets are not meant"
    if DEVICE == "cuda":
        name = torch.cuda.get_device_name()
    return f"{name}; torch {torch.__version__}, transformers {version('transformers')}"


def run_part(part: str, scale: Scale, blocks: int, work: Path, output: TextIO) -> int:
    """Run one of the parts that `gpu.py` lists, and return how many measurements failed."""
    report = Report(output)
    model, _, tool = part.partition("/")
    logging.getLogger("qat").addHandler(report)
    try:
        if part == "kernels":
            time_kernels(report, scale)
        elif part == "steps":
            time_steps(report, Workload("dense", scale, blocks))
        elif part == "sampling":
            time_sampling(report, Workload("dense", scale, blocks))
        elif tool == "qat":
            run_ours(report, Workload(model, scale, blocks), work)
        else:
            run_rival(report, Workload(model, scale, blocks), tool, work)
    finally:
        logging.getLogger("qat").removeHandler(report)
    return report.failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part")
    parser.add_argument("work", type=Path)
    parser.add_argument("--blocks", type=int, default=2)
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    scale = REAL
    if args.tiny:
        scale = TINY
    elif DEVICE == "cpu":
        parser.exit(1, "Torch finds no GPU here. Pass --tiny to try the script on a CPU.\n")

    output = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    os.chdir(args.work)  # The rivals leave files in the current folder.
    return min(run_part(args.part, scale, args.blocks, Path.cwd(), output), 1)


if __name__ == "__main__":
    sys.exit(main())
