"""`qat verify`, on sound and on damaged exports. llama.cpp and vLLM are used if they are there."""

import json
import shutil
import sys
from pathlib import Path

import gguf
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import qat
import tiny
from qat.exporters import exporting
from qat.verification.inspection import Findings, inspect
from qat.verification.runtimes import RUNTIMES
from qat.verification.scores import Scores

DOWN = "model.layers.1.mlp.down_proj"
RELEASED = Path(__file__).parents[1] / "exporters/released"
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
    file = path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    change(tensors)
    save_file(tensors, file, metadata)


def edit(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def swap(path, old, new):
    assert old.encode() in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old.encode(), new.encode(), 1))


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
    expected = f"{OVER}; {DOWN} did not read back as it was trained"
    assert verify(path)["mismatch"] == expected
    (path / "README.md").write_text("# My model")
    assert verify(path)["mismatch"] == expected
    (path / "qat_export.json").unlink()
    assert verify(path, "--model", str(path.parents[1] / "trained"))["mismatch"] == expected


def nudge(name):
    """Change one value of a tensor by its last bit."""

    def change(tensors):
        tensors[name].view(-1).view(torch.uint8)[0] ^= 1

    return lambda path: rewrite(path, change)


def in_file(name, old, new):
    return lambda path: swap(path / name, old, new)


def with_entries(name, **entries):
    return lambda path: edit(path / name, **entries)


DAMAGES = {
    "embed_tokens": nudge("model.embed_tokens.weight"),
    "stray": lambda path: rewrite(path, lambda tensors: tensors.update(stray=torch.ones(1))),
    "rms_norm_eps": with_entries("config.json", rms_norm_eps=2e-6),
    "max_position_embeddings": with_entries("config.json", max_position_embeddings=100_000),
    "dtype": with_entries("config.json", dtype="float16"),
    "eos_token_id is [7]": with_entries("generation_config.json", eos_token_id=7),
    "repetition_penalty": with_entries("generation_config.json", repetition_penalty=1.5),
    "generation_config.json is damaged": in_file("generation_config.json", "{", ""),
    "chat_template is missing": lambda path: (path / "chat_template.jinja").unlink(),
    "chat_template differs": in_file("chat_template.jinja", "[assistant]", "[model]"),
    "eos_token is '<bos>'": with_entries("tokenizer_config.json", eos_token="<bos>"),
    "normalizer": with_entries("tokenizer.json", normalizer={"type": "NFKC"}),
    "image_mean": with_entries("preprocessor_config.json", image_mean=0.25),
    "lacks preprocessor_config": lambda path: (path / "preprocessor_config.json").unlink(),
    "has adapter_config": lambda path: (path / "adapter_config.json").write_text("{}"),
}
OWN_DAMAGES = {
    "packed": {
        "inv_freq": nudge("model.rotary_emb.inv_freq"),
        "header of the weights": in_file("model.safetensors", '\\"mxfp8e4m3', '\\"mxfp8e5m2'),
    },
    "compressed-tensors": {
        DOWN: nudge(f"{DOWN}.weight_scale"),
        "quantization_config": in_file("config.json", '"num_bits": 8', '"num_bits": 4'),
    },
}


@pytest.mark.parametrize("target", OWN_DAMAGES)
def test_everything_that_decides_the_answers_is_compared(target, tokenizer, tmp_path):
    net = tiny.model()
    net.save_pretrained(tmp_path / "source")
    (tmp_path / "source/preprocessor_config.json").write_text('{"image_mean": 0.5}')
    net = type(net).from_pretrained(tmp_path / "source")
    qat.prepare(net, qat.LayerSpec("mxfp8e4m3:rceil", "mxfp8e4m3:rceil"))
    qat.save(net, tmp_path / "trained", tokenizer=tokenizer)
    sound = qat.export(net, tmp_path / "sound", target, tokenizer=tokenizer).path
    trained = qat.load(tmp_path / "trained")
    tokenizer = type(tokenizer).from_pretrained(tmp_path / "trained")

    # None of these changes an answer.
    (sound / "README.md").write_text("# My model")
    (sound / "evals.json").write_text("{}")
    for name in ("config.json", "generation_config.json", "preprocessor_config.json"):
        edit(sound / name, transformers_version="5.0.0")
    assert inspect(sound, target, trained, tokenizer, False) == Findings()

    for number, (named, damage) in enumerate((DAMAGES | OWN_DAMAGES[target]).items()):
        damaged = shutil.copytree(sound, tmp_path / str(number))
        damage(damaged)
        findings = inspect(damaged, target, trained, tokenizer, False)
        assert named in "; ".join(findings.weights + findings.settings)


def test_a_gguf_files_metadata_and_modelfile_are_compared(make, tokenizer, tmp_path):
    def set_field(key, value):
        def change(folder):
            field = gguf.GGUFReader(folder / "export", "r+").fields[key]
            field.parts[field.data[0]][0] = value

        return change

    def findings(folder):
        return inspect(folder / "export", "gguf", trained, tokenizer, False)

    sound = make("gguf", "q4_0").parent
    trained = qat.load(tmp_path / "trained")
    assert findings(sound) == Findings()
    damages = {
        "eos_token_id is 7": set_field("tokenizer.ggml.eos_token_id", 7),
        "context_length": set_field("llama.context_length", 4096),
        "chat_template": in_file("export", "[assistant]", "[ASSISTANT]"),
        "lacks the parameter stop": in_file("Modelfile", 'PARAMETER stop "<eos>"', ""),
        "lacks a TEMPLATE": in_file("Modelfile", "[user]", "[human]"),
        "adds a SYSTEM": in_file("Modelfile", "PARAMETER", "SYSTEM Be rude.\nPARAMETER"),
        "lacks a FROM": in_file("Modelfile", "./export", "./other"),
    }
    for number, (named, damage) in enumerate(damages.items()):
        damaged = shutil.copytree(sound, tmp_path / str(number))
        damage(damaged)
        assert named in "; ".join(findings(damaged).settings)
    damaged = shutil.copytree(sound, tmp_path / "codes")
    (down,) = (t for t in gguf.GGUFReader(damaged / "export", "r+").tensors if "1.ffn_d" in t.name)
    down.data[0, 2] ^= 1
    assert "blk.1.ffn_down.weight did not read back" in findings(damaged).weights[0]
    (sound / "Modelfile").unlink()
    assert findings(sound) == Findings(absent=["Modelfile"])


def test_a_gguf_files_tensor_scales_are_compared_to_the_last_bit(make, tokenizer, tmp_path):
    path = make("gguf", "nvfp4")
    trained = qat.load(tmp_path / "trained")
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path, "r+").tensors}
    scale = tensors["blk.1.ffn_down.scale"].data
    scale.view("int32")[0] ^= 1
    assert inspect(path, "gguf", trained, tokenizer, False).weights
    scale *= 1.00001
    with pytest.raises(ValueError, match=r"blk\.1\.ffn_down\.weight did not read back"):
        exporting.exporter_for("gguf").verify(trained, path)


def test_the_date_in_a_modelfile_may_be_that_of_the_export(tmp_path):
    net, tokenizer = tiny.model(), tiny.tokenizer()
    tokenizer.chat_template = "Year {{ strftime_now('%Y') }}." + tiny.CHAT_TEMPLATE
    qat.prepare(net, "q8_0")
    path = qat.export(net, tmp_path / "m.gguf", "gguf", tokenizer=tokenizer).path
    swap(tmp_path / "Modelfile", "Year 2", "Year 1")
    assert inspect(path, "gguf", net, tokenizer, False) == Findings()


def test_exports_without_a_record_match(verify, tmp_path):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    for name in ("packed", "vllm"):
        assert verify(tmp_path / name)["mismatch"] is None
        (tmp_path / name / "README.md").unlink()
        verdict = verify(tmp_path / name, "--model", str(tmp_path / "int8"))
        assert verdict["same_weights"] and verdict["same_settings"]
    tokenizer = type(tiny.tokenizer()).from_pretrained(tmp_path / "q8_0")
    trained = qat.load(tmp_path / "q8_0")
    assert inspect(tmp_path / "m.gguf", "gguf", trained, tokenizer, False) == Findings()


def test_an_export_for_vllm_alone_is_recognised_without_its_record(tokenizer, verify, tmp_path):
    net = tiny.model()
    qat.prepare(net, qat.LayerSpec("int8:bf16", rotation=32))
    qat.save(net, tmp_path / "model", tokenizer=tokenizer)
    path = qat.export(net, tmp_path / "out", "vllm", tokenizer=tokenizer).path
    (path / "qat_export.json").unlink()
    verdict = verify(path)
    assert verdict["same_weights"] and verdict["same_settings"]


def test_a_tokenizer_with_nothing_to_compare_it_with_does_not_match(
    tokenizer, verify, tmp_path, capsys
):
    net = tiny.model()
    qat.prepare(net, qat.LayerSpec("int8"))
    qat.save(net, tmp_path / "model")
    assert verify(qat.export(net, tmp_path / "bare").path)["absent"] == ["tokenizer"]
    path = qat.export(net, tmp_path / "out", tokenizer=tokenizer).path
    assert verify(path)["mismatch"] is None
    (path / "chat_template.jinja").unlink()
    assert qat.main(["verify", str(path)]) == 1
    assert "--tokenizer" in capsys.readouterr().err


def test_the_trained_model_is_found_after_both_were_moved(make, verify, tmp_path):
    make("packed")
    (tmp_path / "moved").mkdir()
    for name in ("far", "trained"):
        (tmp_path / name).rename(tmp_path / "moved" / name)
    assert verify(tmp_path / "moved/far/export")["mismatch"] is None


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
    assert "with --model" in refused(RELEASED / "packed", "--model", RELEASED / "packed")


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
