"""What `overwrite` replaces, and what it leaves. `released/` holds exports without a record."""

import json
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import qat
import tiny
from for_gguf import needs_llama_cpp
from qat.cli.replacing import check_replaceable
from qat.exporters.packed import Packed

RELEASED = Path(__file__).with_name("released")


def prepared(desc="q8_0", **config):
    net = tiny.model(num_hidden_layers=1, **config)
    qat.prepare(net, qat.LayerSpec(desc))
    return net


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def append(path, text):
    path.write_text(path.read_text() + text)


def refused(net, path, target, tokenizer, match):
    before = contents(path.parent)
    with pytest.raises(ValueError, match=match):
        qat.export(net, path, target, tokenizer=tokenizer, overwrite=True)
    assert contents(path.parent) == before


def test_the_users_files_stay_and_the_earlier_exports_go(tokenizer, tmp_path, monkeypatch):
    out = tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr("qat.utils.shards.SHARD_BYTES", 20_000)
        qat.export(prepared(), out, tokenizer=tokenizer)
    append(out / "README.md", "My own figures.")
    (out / ".git").mkdir()
    for name in ("evals.md", ".git/HEAD", "extra.safetensors"):
        (out / name).write_text("mine")
    (out / "link").symlink_to(tmp_path)
    mine = {name: (out / name).read_bytes() for name in ("README.md", "evals.md", ".git/HEAD")}
    for kl in (0.25, 0.5):
        qat.export(prepared("int8:bf16"), out, "compressed-tensors", overwrite=True, kl=kl)
    assert {name: (out / name).read_bytes() for name in mine} == mine
    assert "0.5 on held-out" in (out / "QAT_README.md").read_text()
    assert {path.name for path in out.iterdir()} == {
        *("README.md", "evals.md", ".git", "extra.safetensors", "link"),
        *("QAT_README.md", "qat_export.json", "model.safetensors"),
        *("config.json", "generation_config.json"),
    }


@pytest.mark.parametrize(
    "name", ["generation_config.json", "model.safetensors", "special_tokens_map.json"]
)
def test_a_file_that_a_runtime_reads_and_the_user_wrote_is_refused(name, tokenizer, tmp_path):
    qat.export(prepared(), tmp_path / "out", tokenizer=tokenizer)
    (tmp_path / "out" / name).write_text("{}")
    refused(prepared(), tmp_path / "out", "packed", tokenizer, name)
    (tmp_path / "out" / name).unlink()
    qat.export(prepared(), tmp_path / "out", tokenizer=tokenizer, overwrite=True)


def test_other_tools_models_are_refused(tokenizer, tmp_path):
    net = prepared()
    net.save_pretrained(tmp_path / "checkpoint")
    qat.save(net, tmp_path / "saved")
    shutil.copytree(RELEASED / "vllm", tmp_path / "theirs")
    (tmp_path / "theirs/README.md").write_text("# Made with another quantizer")
    for name in ("checkpoint", "saved", "theirs"):
        for target in ("packed", "gguf"):
            refused(net, tmp_path / name, target, tokenizer, "no export made")

    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_tensor("weight", np.ones((2, 32), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    shutil.copy(RELEASED / "m.gguf.md", tmp_path)
    (tmp_path / "chats.jsonl").write_text("mine")
    for name in ("m.gguf", "chats.jsonl"):
        for target in ("packed", "gguf"):
            refused(net, tmp_path / name, target, tokenizer, "no export made")


def test_a_gguf_file_that_was_edited_is_refused(tokenizer, tmp_path):
    path = qat.export(prepared(), tmp_path / "m.gguf", "gguf", tokenizer=tokenizer).path
    field = gguf.GGUFReader(path, "r+").fields["llama.context_length"]
    field.parts[field.data[0]][0] = 9
    refused(prepared(), path, "gguf", tokenizer, "changed since")


@needs_llama_cpp
def test_what_llama_quantize_made_of_ours_is_refused(tokenizer, tmp_path):
    path = qat.export(prepared(), tmp_path / "m.gguf", "gguf", tokenizer=tokenizer).path
    for source in (path, RELEASED / "m.gguf"):
        command = ["llama-quantize", "--allow-requantize", source, tmp_path / "q.gguf", "q4_0", "1"]
        subprocess.run(command, check=True, capture_output=True)
        shutil.copy(f"{source}.md", tmp_path / "q.gguf.md")
        refused(prepared(), tmp_path / "q.gguf", "gguf", tokenizer, "no export made")


def test_an_edited_card_and_modelfile_stay(tokenizer, tmp_path):
    net, path = prepared(), tmp_path / "m.gguf"
    qat.export(net, path, "gguf", tokenizer=tokenizer)
    append(tmp_path / "Modelfile", "SYSTEM mine\n")
    append(tmp_path / "m.gguf.md", "My own figures.")
    mine = {name: (tmp_path / name).read_bytes() for name in ("Modelfile", "m.gguf.md")}
    for temperature in (0.25, 0.5):
        net.generation_config.update(do_sample=True, temperature=temperature)
        qat.export(net, path, "gguf", tokenizer=tokenizer, overwrite=True)
    assert {name: (tmp_path / name).read_bytes() for name in mine} == mine
    assert "temperature 0.5" in (tmp_path / "m.Modelfile").read_text()
    assert "-f m.Modelfile" in (tmp_path / "m.gguf.qat.md").read_text()
    assert len(list(tmp_path.iterdir())) == 5


@pytest.mark.parametrize("is_edited", [False, True])
def test_exports_without_a_record_are_replaced(is_edited, tmp_path):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    cards = [tmp_path / name for name in ("packed/README.md", "vllm/README.md", "m.gguf.md")]
    (tmp_path / "packed/evals.md").write_text("mine")
    if is_edited:
        for file in (*cards, tmp_path / "Modelfile"):
            append(file, "\n# Mine\n")
    for name, target, saved in (
        ("packed", "packed", "int8"),
        ("vllm", "vllm", "int8"),
        ("m.gguf", "gguf", "q8_0"),
    ):
        qat.export(qat.load(tmp_path / saved), tmp_path / name, target, overwrite=True, kl=0.5)
    assert (tmp_path / "packed/evals.md").read_text() == "mine"
    for card in cards:
        assert ("# Mine" in card.read_text()) == is_edited
        assert ("0.5 on held-out" in card.read_text()) != is_edited
    assert (tmp_path / "m.Modelfile").exists() == is_edited


def test_a_file_that_is_edited_during_the_export_stays(tmp_path, monkeypatch):
    qat.export(prepared(), tmp_path / "out")
    config = tmp_path / "out/config.json"
    monkeypatch.setattr(Packed, "verify", lambda *_: config.write_text("mine"))
    with pytest.raises(ValueError, match=r"config\.json"):
        qat.export(prepared(), tmp_path / "out", overwrite=True)
    assert config.read_text() == "mine"


def test_an_interrupted_replacement_is_undone(tmp_path, monkeypatch):
    qat.export(prepared(), tmp_path / "out")
    before, rename = contents(tmp_path), Path.rename

    def interrupted(source, place):
        rename(source, place)
        if place == tmp_path / "out/model.safetensors":
            monkeypatch.undo()
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        qat.export(prepared("int4"), tmp_path / "out", overwrite=True)
    assert contents(tmp_path) == before


def test_a_record_from_a_later_release_is_refused(tmp_path):
    record = qat.export(prepared(), tmp_path / "out").path / "qat_export.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": 99}))
    refused(prepared(), tmp_path / "out", "packed", None, "upgrade")


def test_calibrate_and_compare_overwrite_only_their_results(tmp_path):
    qat.Plan([("*", qat.LayerSpec("int8"))]).save(tmp_path / "plan.json")
    check_replaceable(tmp_path / "plan.json", True, "qat-plan")
    for text in ('{"messages": []}', "<!doctype html>\n<p>Mine</p>", "notes"):
        (tmp_path / "mine").write_text(text)
        with pytest.raises(ValueError, match="not a qat-plan"):
            check_replaceable(tmp_path / "mine", True, "qat-plan")


@pytest.mark.parametrize("target", ["packed", "compressed-tensors", "gguf"])
@pytest.mark.parametrize(
    "name, value",
    [
        ("model.embed_tokens.weight", torch.nan),
        ("model.norm.weight", torch.inf),
        ("model.layers.0.mlp.up_proj.weight", -torch.inf),
        ("model.rotary_emb.inv_freq", torch.nan),
    ],
)
def test_a_value_that_is_not_finite_is_refused_by_name(target, name, value, tokenizer, tmp_path):
    net = prepared({"gguf": "q8_0"}.get(target, "int8:bf16"))
    dict([*net.named_parameters(), *net.named_buffers()])[name].data.view(-1)[3] = value
    refused(net, tmp_path / "out", target, tokenizer, f"^{name} holds a NaN")


def test_a_nan_in_a_tensor_that_is_only_carried_over_is_refused(tmp_path):
    net = tiny.model()
    net.save_pretrained(tmp_path / "source")
    file = tmp_path / "source/model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(tensors | {"mtp.weight": torch.full((2, 2), torch.nan)}, file, {"format": "pt"})
    net = type(net).from_pretrained(tmp_path / "source")
    qat.prepare(net, qat.LayerSpec("int8"))
    refused(net, tmp_path / "out", "packed", None, r"mtp\.weight holds a NaN")


def test_a_masks_infinities_are_exported(tmp_path):
    net = torch.nn.Sequential(torch.nn.Linear(8, 8))
    net.register_buffer("mask", torch.nn.Transformer.generate_square_subsequent_mask(4))
    qat.prepare(net, qat.LayerSpec("int8"))
    qat.export(net, tmp_path / "out")


def test_a_damaged_tokenizer_is_not_left_out(tokenizer, tmp_path):
    net = tiny.model()
    net.save_pretrained(tmp_path / "source")
    tokenizer.save_pretrained(tmp_path / "source")
    (tmp_path / "source/tokenizer.json").write_text("{")
    net = type(net).from_pretrained(tmp_path / "source")
    qat.prepare(net, qat.LayerSpec("int8"))
    refused(net, tmp_path / "out", "packed", None, "cannot open the tokenizer")
