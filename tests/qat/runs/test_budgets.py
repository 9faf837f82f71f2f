"""`--train-tokens`, `--time` and `--continue-from` in whole runs."""

import json
import shlex
from pathlib import Path

import pytest
import torch

import qat
from qat.config.settings import TrainSettings
from qat.training.loop import Loop


def without(settings, *names):
    return {name: value for name, value in settings.items() if name not in names}


@pytest.mark.parametrize("text, seconds", [("1h", 3600), ("1h30m", 5400), ("2.5 min", 150)])
def test_a_time_is_read_with_its_unit_and_recorded_with_one(text, seconds):
    settings = TrainSettings.checked({"time": text})
    assert settings.time == TrainSettings.checked(settings.record()).time == seconds


@pytest.mark.parametrize(
    "given, message",
    [
        ({"time": 60}, "with its unit"),
        ({"time": "1 hour or so"}, "with its unit"),
        ({"train_tokens": "1M", "steps": 3}, "not in both"),
        ({"train_tokens": "1M", "epochs": 3}, "not in both"),
        ({"train_tokens": "1M", "stages": "gptq"}, "needs the stage `train`"),
        ({"train_tokens": "0k"}, "--train-tokens"),
    ],
)
def test_an_unclear_budget_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        TrainSettings.checked(given)


def test_train_tokens_give_the_steps_and_the_run_resumes(run_settings):
    given = without(run_settings, "steps") | {"train_tokens": 640}
    with pytest.raises(qat.Stopped):
        qat.train(**given, stop_after=1)
    metrics = qat.train(**given, resume=True)
    assert len(metrics["losses"]) * metrics["step_tokens"] == 640


def test_more_time_buys_more_steps_and_too_little_is_refused(run_settings, monkeypatch):
    monkeypatch.setattr("qat.config.machine.Machine.operations_a_second", lambda *_: 1e8)
    given = without(run_settings, "steps") | {"dry_run": True}
    for time, seconds in (("1h", 3600), ("10h", 36_000)):
        assert seconds < qat.train(**given, time=time)["seconds"] <= 1.25 * seconds
    with pytest.raises(ValueError, match="the shortest run would take"):
        qat.train(**given, time="1s")


def test_slow_steps_shorten_a_timed_run_and_it_resumes_exactly(run_settings, tmp_path, monkeypatch):
    given = run_settings | {"steps": 20, "time": "100h"}
    timed = Loop.time_passes
    monkeypatch.setattr(Loop, "time_passes", lambda loop: timed(loop) + 20 * 3600)
    with pytest.raises(qat.Stopped, match="2 of 4"):
        qat.train(**given, stop_after=2)
    whole = qat.train(**given | {"output": str(tmp_path / "whole")})
    monkeypatch.undo()  # The machine is fast now, and the run keeps its length.
    metrics = qat.train(**given, resume=True)
    assert metrics["losses"] == whole["losses"]
    assert metrics["about"]["steps"] == {"train": 4}
    assert "--time" not in metrics["about"]["command"]


@pytest.mark.parametrize(
    "first", [{}, {"stages": "reshape,initialise", "inputs": "nvfp4"}], ids=str
)
def test_a_finished_run_is_trained_further(first, run_settings, tmp_path):
    earlier = qat.train(**run_settings | {"weights": "int3g32"} | first)
    before = qat.load(earlier["output"]).state_dict()
    sizes = {"calibration_tokens": run_settings["calibration_tokens"]}
    further = qat.train(
        continue_from=earlier["output"], steps=40, mix=0, output=str(tmp_path / "further"), **sizes
    )
    assert further["stages"]["earlier"]["kl"] == pytest.approx(earlier["trained"]["kl"], rel=1e-4)
    assert further["trained"]["kl"] < earlier["trained"]["kl"]
    assert further["about"]["formats"] == earlier["about"]["formats"]
    after = qat.load(earlier["output"]).state_dict()
    assert all(torch.equal(before[name], after[name]) for name in before)

    words = shlex.split(further["about"]["command"])[1:]
    assert qat.main([*words, f"--output={tmp_path / 'again'}"]) == 0
    assert json.loads((tmp_path / "again/metrics.json").read_text())["losses"] == further["losses"]


def test_only_a_finished_run_with_its_own_formats_is_continued(run_settings, tmp_path):
    new = {"continue_from": run_settings["output"], "output": str(tmp_path / "further")}
    with pytest.raises(ValueError, match="takes the folder of a run"):
        qat.train(**new)
    with pytest.raises(qat.Stopped):
        qat.train(**run_settings, stop_after=1)
    with pytest.raises(ValueError, match="has not finished"):
        qat.train(**new)
    qat.train(**run_settings, resume=True)
    with pytest.raises(ValueError, match="leave out --weights"):
        qat.train(**new, weights="int2g64")
    assert not Path(new["output"]).exists()
