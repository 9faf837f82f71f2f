"""Files that a release wrote keep opening. Add to `released/` for each new version; change none."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from safetensors.torch import load_file

import qat
import tiny
from qat.conversion.modes import quantized_layers
from tiny import close, same

FILES = Path(__file__).with_name("released")


@pytest.mark.parametrize(
    "name, load",
    [
        ("model-1", qat.load),
        ("packed-1", qat.load),
        ("packed-1", transformers.AutoModelForCausalLM.from_pretrained),
    ],
)
def test_models(name, load):
    expected = load_file(FILES / "outputs.safetensors")
    close(load(FILES / name)(expected["input_ids"]).logits, expected["logits"])


def test_plans_and_calibrations():
    config = transformers.AutoConfig.from_pretrained(FILES / "model-1")
    net, name = transformers.AutoModelForCausalLM.from_config(config), "model.layers.0.mlp.up_proj"
    assert qat.prepare(net, FILES / "plan-1.json").changed[name] == qat.LayerSpec("hif4")
    qat.replace_linear_mixfp(net, "mxfp4", "mxfp8", 0.5, errors=FILES / "ranking-1.json")
    qat.replace_sparse_quant_linear(net, "mxfp8", calibration_dict=FILES / "sparsity-1.json")
    assert net.get_submodule(name).sparse_ratio == 0.25


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """The runs name their model and text by relative paths."""
    monkeypatch.chdir(shutil.copytree(FILES / "runs-1", tmp_path / "runs"))
    return json.loads(Path("finished/metrics.json").read_text())


def test_a_finished_run_is_scored_and_exported(runs, capsys):
    assert qat.main(["eval", "finished", "--as-json"]) == 0
    found = json.loads(capsys.readouterr().out)["quantized"]
    assert found["kl"] == pytest.approx(runs["trained"]["kl"], rel=1e-3)
    assert qat.train(output="finished", resume=True) == runs
    assert qat.main(["export", "finished", "--output", "packed"]) == 0
    same(tiny.logits(qat.load("packed")), tiny.logits(qat.load("finished")))


@pytest.mark.parametrize("name", ["stopped-in-training", "stopped-between-stages"])
def test_a_stopped_run_ends_as_the_unbroken_one_did(name, runs):
    """Where the release had not come to `initialise`, it is today's that runs, and no worse."""
    expected, unbroken = runs, "finished"
    if name == "stopped-between-stages":
        settings = json.loads(Path(name, "run.json").read_text())["settings"]
        unbroken = "today"
        expected = qat.train(**settings | {"output": unbroken, "mix": 0, "lr_rule": "magnitude"})
        assert expected["trained"]["kl"] <= runs["trained"]["kl"]
    metrics = qat.train(output=name, resume=True)
    assert metrics["losses"] == pytest.approx(expected["losses"], rel=1e-2)
    assert metrics["trained"]["kl"] == pytest.approx(expected["trained"]["kl"], rel=1e-2)
    assert metrics["stages"]["reshape"]["kl"] == runs["stages"]["reshape"]["kl"]
    close(*(as_computed(qat.load(folder)) for folder in (name, unbroken)), 1e-3)


@pytest.fixture
def runs_3(tmp_path, monkeypatch):
    """These runs read the same model and text as the earlier ones."""
    monkeypatch.chdir(shutil.copytree(FILES / "runs-3", tmp_path / "runs"))
    shutil.copytree(FILES / "runs-1/float", "float")
    shutil.copy(FILES / "runs-1/text.txt", "text.txt")


def as_computed(model):
    """The state with each weight rounded. Under `--trainable scales` a run keeps nothing more."""
    rounded = {f"{name}.weight": layer.rounded() for name, layer in quantized_layers(model).items()}
    return dict(model.state_dict()) | rounded


@pytest.mark.parametrize("name", ["finished", "finished-tuned"])
def test_a_finished_run_of_version_3_is_scored_and_exported(name, runs_3, capsys):
    expected = json.loads(Path(name, "metrics.json").read_text())
    assert qat.main(["eval", name, "--as-json"]) == 0
    scores = json.loads(capsys.readouterr().out)["quantized"]
    assert scores["kl"] == pytest.approx(expected["trained"]["kl"], rel=1e-3)
    assert qat.main(["train", "--resume", name]) == 0
    assert qat.main(["export", name, "--output", "packed"]) == 0
    same(tiny.logits(qat.load("packed")), tiny.logits(qat.load(name)))


@pytest.mark.parametrize(
    "name, unbroken",
    [
        ("stopped-in-a-stage", "finished"),
        ("stopped-in-training", "finished"),
        ("stopped-in-tuning", "finished-tuned"),
        ("stopped-after-tuning", "finished-tuned"),
    ],
)
def test_a_stopped_run_of_version_3_goes_on_from_its_work(name, unbroken, runs_3, caplog):
    expected = json.loads(Path(unbroken, "metrics.json").read_text())
    with caplog.at_level("INFO", "qat"):
        metrics = qat.train(output=name, resume=True)
    assert "Going on after" in caplog.text and "damaged" not in caplog.text
    assert metrics["losses"] == pytest.approx(expected["losses"], rel=1e-2)
    assert metrics["trained"]["kl"] == pytest.approx(expected["trained"]["kl"], rel=1e-2)
    close(*(as_computed(qat.load(folder)) for folder in (name, unbroken)), 1e-3)
