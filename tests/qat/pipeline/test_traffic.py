"""What a whole run sends to its device, and writes to its disk."""

import json
from pathlib import Path

import counting_uploads
import pytest
import torch

import launching
import qat
import tiny
from qat.utils.tensors import read_tensors


def wide_model(folder, tokenizer, blocks):
    """Its weights outweigh its activations, as a large model's do."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
    tiny.model(**sizes, num_hidden_layers=blocks).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def test_a_model_that_fits_is_sent_about_once_and_a_streamed_one_a_few_times(
    run_settings, tokenizer, tmp_path
):
    given = run_settings | {"model": wide_model(tmp_path / "float", tokenizer, 12)}
    given |= {"inputs": "nvfp4", "export": "packed", "calibration_tokens": 64, "eval_windows": 1}
    given |= {"steps": 1, "batch_size": 1}
    short = given | {"stages": "reshape,initialise"}
    runs = [
        given | {"output": str(tmp_path / "default"), "lr": 1.0},  # so that training is undone
        short | {"output": str(tmp_path / "streamed"), "max_memory": "least"},
    ]
    launching.run(1, counting_uploads.uploads, runs, str(tmp_path / "uploads.json"))
    resident, streamed = json.loads((tmp_path / "uploads.json").read_text())
    assert resident["resident"] and 1 <= resident["ratio"] <= 4
    assert not streamed["resident"] and 3 <= streamed["ratio"] <= 6


def test_a_short_run_writes_only_its_result(run_settings, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("qat.runs.folder.RunFolder.tidy", lambda _: None)
    source = wide_model(tmp_path / "float", tokenizer, 2)
    qat.train(**run_settings | {"model": source}, weights="int4g32", stages="reshape,initialise")
    run = Path(run_settings["output"])
    assert not [path for path in (run / "work").iterdir() if path.is_dir()]
    saved, checkpoint = run / "model/qat.safetensors", Path(source, "model.safetensors")
    assert saved.stat().st_size < 0.45 * checkpoint.stat().st_size


@pytest.mark.parametrize(
    "weights, more",
    [
        ("nvfp4", {}),
        ("nvfp4:4over6", {}),
        ("hif4", {"rotation": 16}),
        ("uint4g32", {}),
        ("q4_0", {"stages": "train", "trainable": "scales"}),
    ],
)
def test_a_model_of_codes_has_the_kl_that_was_reported(weights, more, run_settings, capsys):
    metrics = qat.train(**run_settings | {"weights": weights, "stages": "gptq"} | more)
    stored = read_tensors(Path(metrics["output"], "model/qat.safetensors"))
    assert sum(name.endswith("/codes") for name in stored) == 14
    model = qat.load(metrics["output"])
    assert all(p.dtype == torch.float32 and p.isfinite().all() for p in model.parameters())
    assert qat.main(["eval", metrics["output"], "--as-json"]) == 0
    assert json.loads(capsys.readouterr().out)["quantized"]["kl"] == metrics["trained"]["kl"]
