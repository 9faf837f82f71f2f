"""`qat verify`, `qat eval` and `qat chat` take each export."""

import io
import json
import shutil

import pytest
import torch
import transformers

import qat
import tiny
from for_gguf import needs_llama_cpp

LIBRARIES = {"onnx": "onnxruntime", "mlx": "mlx_lm", "gguf": "gguf"}
TARGETS = ["onnx", "mlx", pytest.param("gguf", marks=needs_llama_cpp), "vllm", "compressed-tensors"]


@pytest.fixture(scope="module")
def made(tmp_path_factory, tokenizer, text_file):
    """Gives a run's folder and its export to a target. Each is made once, far from the other."""
    folder = tmp_path_factory.mktemp("exports")
    tiny.model(num_hidden_layers=1).save_pretrained(folder / "float")
    tokenizer.save_pretrained(folder / "float")
    settings = {"model": str(folder / "float"), "data": str(text_file), "seq_len": 32, "mix": 0}
    settings |= {"calibration_tokens": 256, "eval_windows": 4, "steps": 0, "stages": "initialise"}

    def made(target):
        pytest.importorskip(LIBRARIES.get(target, "compressed_tensors"))
        weights = "q4_0" if target == "gguf" else "int4g32"
        run, export = folder / "runs" / weights, folder / target
        if not run.exists():
            qat.train(**settings, weights=weights, output=str(run))
        if not export.exists():
            assert qat.main(["export", str(run), f"--format={target}", f"--output={export}"]) == 0
        return run, export

    return made


@pytest.fixture
def command(capsys, monkeypatch):
    def command(*words, typed="", status=0):
        capsys.readouterr()
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        exit_status = qat.main(list(map(str, words)))
        printed = capsys.readouterr()
        assert exit_status == status, printed
        return printed.out or printed.err

    return command


@pytest.mark.parametrize("target", TARGETS)
def test_an_export_scores_as_its_run_does(target, made, command):
    run, export = made(target)
    expected = json.loads(command("eval", run, "--as-json"))
    figures = json.loads(command("eval", export, "--as-json"))
    assert figures["float"] == expected["float"]
    tolerance = 0.1 if target == "compressed-tensors" else 1e-3  # That one runs in bf16.
    assert figures["quantized"]["kl"] == pytest.approx(expected["quantized"]["kl"], rel=tolerance)


@pytest.mark.parametrize("target", TARGETS)
def test_an_export_chats_as_its_run_does(target, made, command):
    run, export = made(target)
    flags = "--max-tokens=3", "--which=both", "--system=Be brief."
    typed = "The miller\nA heron\n"
    expected = command("chat", run, *flags, typed=typed).splitlines()
    answers = command("chat", export, *flags, typed=typed).splitlines()
    assert [line.partition(":")[0] for line in answers] == ["float", "quantized"] * 2
    if target in ("onnx", "mlx", "vllm"):  # In the others, rounding may tip a random model.
        strip = str.maketrans("", "", "\ufffd")
        assert [a.translate(strip) for a in answers] == [e.translate(strip) for e in expected]


@pytest.mark.parametrize("target", TARGETS[:3])
def test_a_chat_needs_no_trained_model(target, made, command, monkeypatch, tmp_path):
    _, export = made(target)
    monkeypatch.setenv("QAT_CACHE", str(tmp_path))
    assert command("chat", export, "--max-tokens=8", "--temperature=1", typed="Zoë\n").strip()
    assert "with --trained" in command("eval", export, status=1)


def test_another_model_cannot_stand_in_for_an_export(made, command):
    _, export = made("vllm")
    other, _ = made("gguf")
    assert "is not the model in" in command("eval", export, f"--trained={other}", status=1)


@pytest.mark.parametrize("target", ["onnx", "mlx"])
def test_verify_passes_a_sound_export_and_fails_a_damaged_one(target, made, command, tmp_path):
    _, export = made(target)
    (verdict,) = json.loads(command("verify", export, "--as-json", "--tokens=40"))
    assert verdict["kl"] < 1e-6 and verdict["same_weights"] and verdict["same_settings"]

    damaged = shutil.copytree(export, tmp_path / "damaged")
    file = max(damaged.iterdir(), key=lambda file: file.stat().st_size)
    contents = file.read_bytes()
    file.write_bytes(contents[:-2000] + bytes(2000))
    (verdict,) = json.loads(command("verify", damaged, "--as-json", "--tokens=40", status=1))
    assert "over the limit" in verdict["mismatch"] and not verdict["same_weights"]


def test_verify_takes_an_image_classifier(command, tmp_path):
    pytest.importorskip("onnxruntime")
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    net = transformers.ResNetForImageClassification(config).eval()
    qat.prepare(net, qat.LayerSpec("int8", "uint8:tensor"))
    qat.calibrate_inputs(net, [{"pixel_values": torch.randn(2, 3, 32, 32)}])
    qat.save(net, tmp_path / "model")
    qat.export(net, tmp_path / "onnx", "onnx")
    (verdict,) = json.loads(command("verify", tmp_path / "onnx", "--as-json"))
    assert verdict["runtime"] == "onnxruntime" and verdict["same_weights"]
    assert "causal language models" in command("chat", tmp_path / "onnx", status=1)


def test_eval_refuses_a_gradient_format(command, model_folder):
    assert "qat compare" in command("eval", model_folder, "--grads=nvfp4", status=1)
