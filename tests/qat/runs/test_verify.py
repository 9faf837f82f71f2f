"""`qat verify`, on sound and on damaged exports. llama.cpp and vLLM are used if they are there."""

import json
import shutil
import sys

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

import qat
import tiny
from qat.exporters import exporting
from qat.runs.runtimes import RUNTIMES, Scores

DOWN = "model.layers.1.mlp.down_proj"
OVER = "the KL is over the limit"


def needs(name):
    absence = RUNTIMES[name](torch.device("cpu"), False, None).absence()
    return pytest.mark.skipif(absence is not None, reason=f"it needs {name}")


@pytest.fixture
def make(tokenizer, tmp_path):
    def make(target, desc="int4g32", kind="llama", **config):
        net, path = tiny.model(kind, **config), tmp_path / "far/export"
        qat.prepare(net, qat.LayerSpec(*desc.split("/")))
        exporting.adapt(net, target, share_scales=True)
        qat.calibrate_inputs(net, tiny.batches(1))
        qat.save(net, tmp_path / "trained", tokenizer=tokenizer)
        qat.export(net, path, target, tokenizer=tokenizer, saved=tmp_path / "trained")
        return path

    return make


@pytest.fixture
def verify(capsys):
    def verify(path, *flags, runtime="transformers"):
        status = qat.main(["verify", str(path), "--as-json", f"--runtime={runtime}", *flags])
        (found,) = json.loads(capsys.readouterr().out)
        assert status == bool(found["mismatch"])
        return found

    return verify


def rewrite(path, change):
    tensors = load_file(path / "model.safetensors")
    change(tensors)
    save_file(tensors, path / "model.safetensors", {"format": "pt"})


def spoil_scales(tensors):
    """Those of one layer, by a quarter."""
    tensors[f"{DOWN}.weight_scale"] *= 1.25


def test_a_runs_exports_match(run_settings, capsys):
    qat.train(**run_settings, weights="nvfp4", inputs="nvfp4", stages="rtn", export="packed")
    run = run_settings["output"]
    qat.export(qat.load(run), f"{run}/second", "compressed-tensors")
    capsys.readouterr()
    assert qat.main(["verify", run, "--runtime=transformers"]) == 0
    packed, second = (line.split()[-7:] for line in capsys.readouterr().out.splitlines()[2:])
    assert packed == ["transformers", "0", "1e-05", "100.0%", "agree", "agree", "matches"]
    assert 0 < float(second[1]) < float(second[2])


def test_wrong_scales_are_a_mismatch(make, verify):
    path = make("compressed-tensors")
    sound = verify(path)
    assert sound["mismatch"] is None and sound["same_tokens"] and sound["top1"] > 0.9
    rewrite(path, spoil_scales)
    assert verify(path)["mismatch"] == f"{OVER}; {DOWN} did not read back as it was trained"
    (path / "README.md").unlink()  # as the first release wrote it
    assert verify(path, "--model", str(path.parents[1] / "trained"))["mismatch"] == OVER


def test_a_fault_that_the_kl_hides_is_found_in_the_file(make, verify):
    path = make("compressed-tensors", "nvfp4/nvfp4")
    assert verify(path, "--max-kl=0")["mismatch"] == OVER
    rewrite(path, lambda tensors: tensors[f"{DOWN}.input_global_scale"].mul_(1.01))
    found = verify(path)
    assert found["kl"] < found["limit"] and "input_global_scale did not" in found["mismatch"]


def test_another_tokenizer_is_a_mismatch(make, verify):
    path = make("packed")
    settings = json.loads((path / "tokenizer.json").read_text())
    settings["model"]["merges"] = settings["model"]["merges"][:5]
    (path / "tokenizer.json").write_text(json.dumps(settings))
    found = verify(path)
    assert found["same_tokens"] is False and found["kl"] == 0 and "it reads" in found["mismatch"]


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "lacks model.norm.weight"),
        (lambda tensors: tensors["model.norm.weight"].fill_(torch.nan), "not finite"),
    ],
)
def test_an_export_that_does_not_run_is_a_mismatch(damage, message, make, verify):
    rewrite(path := make("compressed-tensors"), damage)
    assert message in verify(path)["mismatch"]


def test_vllms_own_error_is_passed_on(make, verify, tmp_path, monkeypatch):
    (tmp_path / "vllm.py").write_text("raise RuntimeError('no kernel for this')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    found = verify(make("vllm"), f"--vllm-python={sys.executable}", runtime="vllm")
    assert found["mismatch"] == "it does not run: RuntimeError: no kernel for this"


def test_refusals(make, tmp_path, capsys, monkeypatch):
    def refused(*arguments):
        assert qat.main(["verify", *map(str, arguments)]) == 1
        return capsys.readouterr().err

    path, text = make("vllm", "int8/int8"), tmp_path / "text.txt"
    monkeypatch.setattr(RUNTIMES["vllm"], "absence", lambda self: "get it")
    assert "vllm is not installed; get it. And it is not for transformers" in refused(path)
    assert "llama.cpp does not open" in refused(path, "--runtime=llama.cpp")
    assert "there is no" in refused(tmp_path / "nothing")
    assert "is no export" in refused(tmp_path / "trained")
    text.write_bytes(b"\xff\xfe\xfa")
    assert "not UTF-8" in refused(path, "--text", text)
    text.write_text("")
    assert "fewer than two tokens" in refused(path, "--text", text)
    shutil.rmtree(tmp_path / "trained")
    assert "with --model" in refused(path)


def test_kl_from_the_likeliest_tokens_alone():
    ours, theirs = (4 * torch.randn(2, 7, 50)).log_softmax(-1)
    whole = float(torch.nn.functional.kl_div(theirs, ours, reduction="batchmean", log_target=True))
    assert Scores(theirs).kl(ours) == pytest.approx(whole, rel=1e-4)
    assert Scores(*theirs.topk(50)).kl(ours) == pytest.approx(whole, rel=1e-4)
    assert 0 < Scores(*theirs.topk(5)).kl(ours) < whole
    assert Scores(*ours.topk(5)).kl(ours) == 0 and Scores(*ours.topk(5)).agreement(ours) == 1


@needs("llama.cpp")
def test_in_llama_cpp(make, verify):
    path = make("gguf", "q4_0")
    assert verify(path, runtime="llama.cpp")["mismatch"] is None
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path, "r+").tensors}
    tensors["blk.1.ffn_down.weight"].data[:8, 2:18] ^= 0x44
    assert OVER in verify(path, runtime="llama.cpp")["mismatch"]


@needs("vllm")
def test_in_vllm(make, verify):
    path = make("vllm", "int8/int8", hidden_size=128, head_dim=64)
    assert verify(path, runtime="vllm")["mismatch"] is None
    rewrite(path, spoil_scales)
    assert OVER in verify(path, runtime="vllm")["mismatch"]
