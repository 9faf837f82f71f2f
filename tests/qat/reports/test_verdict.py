"""The verdict that opens a report and ends a log, and the table and curves below it."""

import copy
import io
import json
import math
import shlex
from pathlib import Path

import pytest
from bs4 import BeautifulSoup

import qat
import tiny
from qat.cli.parsing import parse
from qat.config.settings import TrainSettings
from qat.reports.pages import write_run_page
from qat.reports.tables import metrics_table, run_table
from qat.reports.verdict import Verdict, verdict

RELEASED = Path(__file__).parents[1] / "released"


@pytest.fixture(scope="module")
def finished(model_folder, text_file, tmp_path_factory):
    return qat.train(
        model=str(model_folder),
        data=str(text_file),
        eval_data=str(text_file),
        output=str(tmp_path_factory.mktemp("runs") / "it's <b>a $run"),
        weights="int4g32",
        seq_len=64,
        eval_len=64,
        steps=4,
        calibration_tokens=512,
        eval_windows=4,
        mix=0,
        mixed_precision="no",
    )


@pytest.fixture
def metrics(finished):
    return copy.deepcopy(finished)


def commands(metrics):
    return [shlex.split(step.command) for step in Verdict.of(metrics).steps]


def page_of(metrics, folder):
    write_run_page(folder / "report.html", "tiny", metrics, None)
    return BeautifulSoup((folder / "report.html").read_text(), "html.parser")


def test_the_page_opens_with_what_the_log_ends_with(metrics, capsys):
    assert qat.main(["train", "--resume", metrics["output"]]) == 0
    assert capsys.readouterr().out.endswith("\n".join(verdict(metrics)) + "\n")
    page = BeautifulSoup(Path(metrics["output"], "report.html").read_text(), "html.parser")
    opening, _ = page.text.split("Stage by stage")
    result = Verdict.of(metrics)
    lines = [line for lines in result.findings.values() for line in lines]
    lines += [result.judgement.headline, *result.warnings, *(s.command for s in result.steps)]
    assert all(line in opening for line in lines) and not page.select("b")
    assert list(result.findings)[:3] == ["Your data", "General text", "Stopping"]
    assert "The training data repeats" in opening and "from --eval-data" in opening
    assert "train: 4 steps, each on 2 sequences" in page.text and not page.select("svg")


def test_sizes_and_bits(metrics):
    about = metrics["about"]
    assert about["parameters"] == sum(weight.numel() for weight in tiny.model().parameters())
    about["files"]["model.gguf"] = about["parameters"] * 10
    export, _, formats = Verdict.of(metrics).findings["Files"]
    assert export == "model.gguf: 986 kB, 80.0 bits a parameter"
    assert formats.startswith("75% of the parameters are quantized, to 4.50 bits")


@pytest.mark.parametrize(
    ("kl", "general", "words", "grade"),
    [
        (0.004, 0.006, "very close", "good"),
        (0.03, 0.04, "is close", "good"),
        (0.09, None, "somewhat worse", "fair"),
        (0.3, 0.3, "clearly worse", "poor"),
        (0.004, 0.3, "clearly worse", "poor"),
        (2, 3, "far worse", "poor"),
        (0.004, math.nan, "broken", "poor"),
    ],
)
def test_the_headline_follows_the_larger_kl(kl, general, words, grade, metrics):
    metrics["trained"] |= {"kl": kl, "kl_own_text": general}
    judgement = Verdict.of(metrics).judgement
    assert words in judgement.headline and judgement.grade == grade
    trains = ["--continue-from" in words for words in commands(metrics)]
    assert any(trains) == (grade != "good") and trains[0] == (grade == "poor")


def test_a_model_that_does_not_stop_is_poor_at_any_kl(metrics):
    metrics["trained"] |= {"kl": 0.001, "kl_own_text": 0.001}
    metrics["generation"]["stops_less"] = True
    assert Verdict.of(metrics).judgement.grade == "poor"


def test_more_training_is_advised_only_while_it_gains(metrics):
    metrics["trained"]["kl"] = 0.3
    metrics |= {"losses": [0.3] * 100, "step_tokens": 5000}
    stages = {"initialise": {"validation": 0.4, "kept": True}, "train": {"validation": 0.3}}
    metrics["stages"] = stages
    settings = parse(TrainSettings, "train", commands(metrics)[0][2:])
    assert (settings.continue_from, settings.train_tokens) == (metrics["output"], 2_000_000)
    stages["initialise"]["validation"] = 0.301
    text = "\n".join(verdict(metrics))
    assert "--continue-from" not in text and "wider format" in text


def test_the_commands_of_a_run_without_an_export_work(metrics, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(""))
    advised = [words for words in commands(metrics) if words[1] != "train"]
    assert [words[1] for words in advised][-2:] == ["export", "chat"]
    for words in advised:
        assert qat.main(words[1:]) == 0


def test_each_export_gets_the_command_of_its_runtime(metrics):
    metrics["trained"] |= {"kl": 0.001, "kl_own_text": 0.001}
    metrics["about"]["files"] |= dict.fromkeys(("model.gguf", "vllm", "mlx", "packed"), 1)
    metrics["output"] = "-a run"
    assert commands(metrics) == [
        ["llama-cli", "-m", "./-a run/model.gguf"],
        ["vllm", "serve", "./-a run/vllm"],
        ["mlx_lm.chat", "--model", "./-a run/mlx"],
        ["qat", "chat", "./-a run/packed"],
        ["qat", "verify", "./-a run"],
    ]
    metrics["about"]["trust_remote_code"] = True
    assert ["--trust-remote-code" in words for words in commands(metrics)] == [False] + [True] * 4


def test_the_table_has_each_model_once(metrics):
    figures = metrics["stages"]["initialise"] | {"kept": True}
    metrics["stages"] = {"earlier": figures, "train": figures | {"kept": False}}
    names = [row[0] for row in run_table(metrics)[1]]
    assert names == ["float", "rounded", "the earlier run (saved)", "after train (undone)"]


@pytest.mark.parametrize(
    ("kl", "error", "cell"),
    [
        (0.0, 0.0, "0"),
        (3e-5, 2e-6, "3.0e-05 ± 2.0e-06"),
        (0.0013, 2e-5, "0.0013"),
        (0.3, 0.01, "0.3000 ± 0.0100"),
    ],
)
def test_no_figure_is_a_row_of_zeros(kl, error, cell):
    assert metrics_table({"model": {"kl": kl, "kl_error": error}})[1] == [["model", cell]]


def test_a_curve_needs_enough_steps(metrics, tmp_path):
    page = page_of(metrics | {"losses": [1 / step for step in range(1, 13)]}, tmp_path)
    assert page.select("#curve") and {"training tokens", "KL"} <= {t.text for t in page("text")}


@pytest.mark.parametrize("run", ["runs-1/finished", "runs-3/finished", "runs-3/finished-tuned"])
def test_a_run_of_an_earlier_release_has_a_verdict(run):
    metrics = json.loads((RELEASED / run / "metrics.json").read_text())
    text = "\n".join(verdict(metrics))
    assert "Won back" in text and f"qat export {metrics['output']} --format packed" in text
    assert "Nothing was dropped" not in text  # Those runs did not count it.
    assert sum("(saved)" in row[0] for row in run_table(metrics)[1]) == 1


def test_runs_of_earlier_releases_compare_with_a_new_one(metrics, tmp_path, capsys):
    runs = [RELEASED / "runs-1/finished", RELEASED / "runs-3/finished-tuned", metrics["output"]]
    assert qat.main(["compare", *map(str, runs), "--output", str(tmp_path / "page.html")]) == 0
    assert "finished-tuned" in capsys.readouterr().out
    assert "finished-tuned</td>" in (tmp_path / "page.html").read_text()
