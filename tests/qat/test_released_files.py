"""Files that a release wrote keep opening. Add to `released/` for each new version; change none."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import qat
import tiny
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
        expected = qat.train(**settings | {"output": (unbroken := "today"), "mix": 0})
        assert expected["trained"]["kl"] <= runs["trained"]["kl"]
    metrics = qat.train(output=name, resume=True)
    assert metrics["losses"] == pytest.approx(expected["losses"], rel=1e-2)
    assert metrics["trained"]["kl"] == pytest.approx(expected["trained"]["kl"], rel=1e-2)
    assert metrics["stages"]["reshape"]["kl"] == runs["stages"]["reshape"]["kl"]
    close(*(dict(qat.load(folder).state_dict()) for folder in (name, unbroken)), 1e-3)


@pytest.fixture
def runs_3(tmp_path, monkeypatch):
    """These runs read the same model and text as the earlier ones."""
    monkeypatch.chdir(shutil.copytree(FILES / "runs-3", tmp_path / "runs"))
    shutil.copytree(FILES / "runs-1/float", "float")
    shutil.copy(FILES / "runs-1/text.txt", "text.txt")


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
    close(*(dict(qat.load(folder).state_dict()) for folder in (name, unbroken)), 1e-3)


def unpickled(name):
    return torch.load(FILES / f"pickles-1/{name}.pt", weights_only=False)


@pytest.mark.parametrize("name", ["fused", "packed", "encoder"])
@torch.no_grad()
def test_whole_pickled_models(name):
    net, expected = unpickled(name), load_file(FILES / "pickles-1/outputs.safetensors")
    found = net(expected["x"]) if name == "encoder" else net(expected["input_ids"]).logits
    close(found, expected[name])


def test_a_pickled_model_goes_on_from_where_it_was(tmp_path):
    net, ids = unpickled("fused"), tiny.ids() % 32
    before = tiny.logits(net, ids)
    qat.unfuse(net)
    qat.merge_adapters(net)
    assert all(parameter.requires_grad for parameter in net.parameters())
    qat.save(net, tmp_path)
    close(tiny.logits(qat.load(tmp_path), ids), before)


def test_pickled_results():
    found = unpickled("results")
    assert found["plan"] == qat.Plan([("mlp", "w4a4")]) and found["family"].name == "llama"
    assert len(found["report"].changed) == 7 and found["policies"].changed
    assert found["metrics"].tokens == 30 and found["packed"].unpack().shape == (2, 5, 16)


def test_a_pickle_opens_before_qat_is_imported():
    code = "import sys, torch; torch.load(sys.argv[1], weights_only=False)"
    subprocess.run([sys.executable, "-c", code, FILES / "pickles-1/packed.pt"], check=True)
