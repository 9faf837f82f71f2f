"""`--export` without a format, and with several runtimes."""

import json
from pathlib import Path

import pytest
import torch

import qat
import tiny
from qat.config.export_formats import shared_format
from qat.config.machine import Machine
from qat.config.resolve import resolve
from qat.config.settings import TrainSettings
from qat.config.source import SourceModel
from qat.training.loop import Stopped

pytest.importorskip("gguf")
pytest.importorskip("compressed_tensors")


@pytest.fixture
def resolved(tmp_path, caplog):
    """Resolves a run on a Llama of some width, and gives the formats of its blocks' weights."""
    caplog.set_level("INFO", "qat")

    def formats(width=256, **given):
        model = tiny.model(hidden_size=width, intermediate_size=2 * width, head_dim=width // 4)
        model.config.save_pretrained(tmp_path / "model")
        tiny.tokenizer().save_pretrained(tmp_path / "model")
        settings = TrainSettings.checked(
            {"model": tmp_path / "model", "output": tmp_path / "run", "seq_len": 32} | given
        )
        config = resolve(settings, SourceModel(settings), Machine(torch.device("cpu"), 2**34))
        TrainSettings.checked(config.settings.record())  # A resumed run reads that.
        layers = config.formats["layers"].items()
        return {
            layer["spec"]["weight"].partition(":")[0] for name, layer in layers if "mlp" in name
        }

    return formats


@pytest.mark.parametrize(
    "given, formats",
    [
        ({"export": "gguf"}, ["q4_k", "q6_k"]),
        ({"export": "ollama", "width": 192}, ["iq4_nl"]),
        ({"export": "vllm"}, ["int4g32"]),
        ({"export": "mlx"}, ["affine4"]),
        ({"export": "packed"}, ["nvfp4"]),
        ({"export": "vllm", "weights": "nvfp4"}, ["nvfp4"]),
        ({"export": "vllm", "inputs": "nvfp4"}, ["nvfp4"]),
        ({"export": "mlx,vllm"}, ["int4g32"]),
        ({"export": "gguf,mlx"}, ["q4_0"]),
        ({"export": "gguf,vllm"}, ["nvfp4"]),
        ({"export": "gguf,vllm,mlx"}, ["mxfp4"]),
    ],
    ids=str,
)
def test_the_format_follows_the_runtimes_and_the_widths(given, formats, resolved):
    assert sorted(resolved(**given)) == formats


def test_all_runtimes_but_llama_cpp_share_integers():
    pytest.importorskip("onnxscript")
    targets = ["compressed-tensors", "vllm", "onnx", "mlx"]
    assert shared_format(tiny.model(), targets, exclude=[]) == "int4g32"


def test_a_mix_that_does_not_fit_the_widths_says_what_it_costs(resolved, caplog):
    assert resolved(weights="q4_k_s", export="gguf") == {"q4_k"}
    assert "weights take 4.7" in caplog.text and "comes to" not in caplog.text
    assert resolved(width=192, weights="q4_k_m", export="gguf") == {"q5_0", "q8_0"}
    assert "q4_k_m comes to 6.2 bits" in caplog.text and "192 or 384 wide" in caplog.text


@pytest.mark.parametrize(
    "given, message",
    [
        ({"weights": "q4_0"}, "vllm cannot hold .* at once, take --weights nvfp4"),
        ({"width": 48}, "no format suits vllm and gguf .* q4_0 by vllm.* The closest is"),
        ({"target_size": "1MB"}, "name one --export"),
    ],
    ids=str,
)
def test_a_refusal_speaks_for_all_the_runtimes(given, message, resolved):
    with pytest.raises(ValueError, match=message):
        resolved(export="gguf,vllm", **given)


def test_one_run_writes_many_files_and_resumes_in_any_order(run_settings):
    given = run_settings | {"stages": "initialise,train", "steps": 2}
    with pytest.raises(Stopped):
        qat.train(**given, export="gguf,vllm,mlx", stop_after=1)
    metrics = qat.train(**given, export="mlx,gguf,vllm", resume=True)
    assert metrics["about"]["files"].keys() == {"model", "model.gguf", "vllm", "mlx"}
    assert metrics["trained"]["kl"] < metrics["rounded"]["kl"]


def test_a_run_that_recorded_one_export_resumes_with_its_format(run_settings):
    given = run_settings | {"stages": "train", "steps": 2, "export": "vllm"}
    with pytest.raises(Stopped):
        qat.train(**given, weights="nvfp4", stop_after=1)
    path = Path(given["output"], "run.json")
    record = json.loads(path.read_text())
    record["settings"]["export"] = "vllm"
    path.write_text(json.dumps(record))
    qat.train(**given, resume=True)
    assert "nvfp4" in Path(given["output"], "vllm/config.json").read_text()
