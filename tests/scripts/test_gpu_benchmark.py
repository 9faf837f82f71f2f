"""The benchmark for a GPU: its deadlines, its verdicts, and our own parts at tiny sizes."""

import importlib
import io
import json
import logging
import sys
import time
from pathlib import Path

import pytest

import qat

BENCHMARKS = Path(__file__).parents[2] / "scripts" / "benchmarks"


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("gpu")


@pytest.fixture
def parts(gpu):
    return importlib.import_module("gpu_parts")


def test_a_part_that_fails_or_hangs_loses_no_other(gpu, tmp_path, capfd):
    programs = {
        "hangs": (1, "import time; time.sleep(600)"),
        "fails": (300, "raise SystemExit('out of memory')"),
        "works": (300, "print('a figure')"),
    }
    jobs = [
        gpu.Job(name, share, [sys.executable, "-c", program])
        for name, (share, program) in programs.items()
    ]
    outcomes = gpu.run_jobs(jobs, time.monotonic() + 120, tmp_path)
    assert [outcome for _, outcome in outcomes] == ["stopped", "failed", "done"]
    printed = capfd.readouterr().out
    assert "out of memory" in printed and "a figure" in printed


@pytest.mark.parametrize(
    "ours, compressor, autoround, expected",
    [
        ((4, True), (10, True), (30, False), "0.40  target 0.5: met (llm-compressor)"),
        ((6, True), (30, True), (10, True), "0.60  target 0.5: MISSED (autoround)"),
        ((4, True), (30, True), (10, False), "< 0.40  target 0.5: met (autoround was stopped)"),
        ((6, True), (10, False), (30, True), "< 0.60  target 0.5: not known"),
        ((4, True), None, (10, True), "the other did not run"),
        ((4, True), None, None, "no rival ran"),
        ((4, False), (10, True), (10, True), "our run did not finish"),
    ],
)
def test_a_stopped_run_gives_only_a_bound(gpu, ours, compressor, autoround, expected):
    runs = {"dense/qat": ours, "dense/llm-compressor": compressor, "dense/autoround": autoround}
    timings = {name: gpu.Timing(*run) for name, run in runs.items() if run is not None}
    assert expected in gpu.comparison("dense", timings)


@pytest.mark.parametrize(
    "part, expected",
    [
        ("kernels", ["quantize nvfp4, first axis", "target 1.15", "distillation loss"]),
        ("steps", ["target 1.08", "target 0.72", "torchao"]),
        ("sampling", ["tokens/s"]),
        ("dense/qat", ["forecast", "at the peak", "of which initialise"]),
        ("experts/qat", ["forecast", "at the peak", "of which initialise"]),
    ],
)
def test_our_parts_run_at_tiny_sizes(gpu, parts, part, expected, tmp_path):
    assert part in gpu.PARTS
    output = io.StringIO()
    assert parts.run_part(part, parts.TINY, 1, tmp_path, output) == 0, output.getvalue()
    for words in expected:
        assert words in output.getvalue()
    if part.endswith("/qat"):
        record = gpu.record_path(tmp_path, part)
        assert gpu.read_timing(record, "done") == (json.loads(record.read_text())["seconds"], True)


def test_a_kernel_that_fails_or_falls_back_gets_no_verdict(parts, tmp_path, monkeypatch):
    def quantize(x, desc, dim=-1):
        if desc == "nvfp4":
            raise RuntimeError("no such instruction")
        if desc == "mxfp4":
            logging.getLogger("qat.qtypes").warning("the reference runs instead")

    monkeypatch.setattr(qat, "fake_quantize", quantize)
    output = io.StringIO()
    assert parts.run_part("kernels", parts.TINY, 1, tmp_path, output) == 2
    lines = {line[:48].strip(): line for line in output.getvalue().splitlines()}
    assert "no such instruction" in lines["quantize nvfp4, last axis"]
    assert "see the warning" in lines["quantize mxfp4, last axis"]
    assert "see the warning" not in lines["quantize mxfp8, last axis"]
