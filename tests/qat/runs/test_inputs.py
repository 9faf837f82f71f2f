"""A run goes on, and is scored, only with the inputs that it began with."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import qat
import tiny

LAYER = "model.layers.0.mlp.up_proj"
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
GIVEN = {
    "model": "model",
    "teacher": "teacher",
    "tokenizer": "tokenizer",
    "data": "data.jsonl",
    "eval_data": "eval.txt",
    "plan": "plan.json",
    "sparsity": "sparsity.json",
    "ranking": "ranking.json",
    "chat_template": "template.jinja",
    "output": "run",
}
QUICK = {"seq_len": 32, "eval_len": 32, "steps": 2, "calibration_tokens": 64, "eval_windows": 2}
QUICK |= {"stages": "train", "mix": 0, "mixed_precision": "no"}


@pytest.fixture(scope="module")
def stopped(model_folder, tmp_path_factory):
    """A folder with a stopped run and all its inputs, which the run names by relative paths."""
    folder = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name in ("model", "teacher", "tokenizer"):
            shutil.copytree(model_folder, name)
        rows = ({"prompt": f"x {n}", "completion": "seven"} for n in range(60))
        Path("data.jsonl").write_text("\n".join(map(json.dumps, rows)))
        Path("eval.txt").write_text("\n".join(tiny.sentences(30)))
        Path("plan.json").write_text('{"weight": "int4g32"}')
        Path("sparsity.json").write_text(json.dumps({LAYER: 0.25}))
        Path("ranking.json").write_text(json.dumps({LAYER: 0.25}))
        Path("template.jinja").write_text(TEMPLATE)
        with pytest.raises(qat.Stopped):
            qat.train(**GIVEN, **QUICK, stop_after=1)
    return folder


@pytest.fixture
def project(stopped, tmp_path, monkeypatch):
    folder = shutil.copytree(stopped, tmp_path / "project")
    monkeypatch.chdir(folder)
    return folder


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new, 1))


def nudge_one_weight(folder):
    """The value lies between those that a sample of the tensor would read."""
    path = Path(folder, "model.safetensors")
    weights = {name: value.clone() for name, value in load_file(path).items()}
    weights["model.embed_tokens.weight"].view(-1)[1] += 1
    save_file(weights, path, {"format": "pt"})


@pytest.mark.parametrize(
    "flag, change",
    [
        ("--data", lambda: edit("data.jsonl", "x 7", "y 7")),
        ("--eval-data", lambda: edit("eval.txt", " ", "  ")),
        ("--plan", lambda: edit("plan.json", "int4", "int3")),
        ("--sparsity", lambda: edit("sparsity.json", "0.25", "0.5")),
        ("--ranking", lambda: edit("ranking.json", "0.25", "0.5")),
        ("--chat-template", lambda: edit("template.jinja", "[", "(")),
        ("--tokenizer", lambda: edit("tokenizer/chat_template.jinja", "[", "(")),
        ("--model", lambda: edit("model/config.json", "1e-06", "1e-05")),
        ("--model", lambda: nudge_one_weight("model")),
        ("--teacher", lambda: nudge_one_weight("teacher")),
        ("--plan", lambda: Path("plan.json").unlink()),
    ],
)
def test_a_changed_input_is_refused_by_name(flag, change, project):
    change()
    before = {path: path.stat().st_mtime_ns for path in Path("run/work").rglob("*")}
    with pytest.raises(ValueError, match=f"(has changed|needs its).*{flag}"):
        qat.train(output="run", resume=True)
    assert before == {path: path.stat().st_mtime_ns for path in Path("run/work").rglob("*")}


def test_a_run_resumes_and_is_scored_from_another_directory(project, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("data.jsonl").write_text("another file of the same name")
    moved = shutil.move(project / "eval.txt", "moved.txt")
    with pytest.raises(ValueError, match="give its new place as --eval-data"):
        qat.train(output="project/run", resume=True)
    metrics = qat.train(output="project/run", resume=True, eval_data=moved)
    assert Path("project/run/model/chat_template.jinja").read_text() == TEMPLATE

    monkeypatch.chdir(project / "run")
    assert qat.main(["eval", ".", "--as-json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["quantized"]["kl"] == pytest.approx(metrics["trained"]["kl"])

    nudge_one_weight(project / "model")
    for command in (["eval", "."], ["chat", ".", "--which", "both"], ["train", "--resume", "."]):
        assert qat.main(command) == 1
        assert "has changed since the run" in capsys.readouterr().err
    assert qat.main(["eval", ".", "--reference", "../model"]) == 0


def test_a_tilde_means_the_home_folder(project, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(project))
    monkeypatch.chdir(tmp_path)
    settings = {name: f"~/{path}" for name, path in GIVEN.items()} | {"output": "~/runs/a"}
    (project / "config.yaml").write_text(json.dumps(settings | QUICK))
    assert qat.main(["train", "--config=~/config.yaml"]) == 0
    assert (project / "runs/a/metrics.json").is_file() and not Path("~").exists()
    assert qat.train(output=Path("~/runs/a"), resume=True)["output"] == str(project / "runs/a")
