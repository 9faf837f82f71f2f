"""Models of the hub at a revision, from a cache that is laid out here."""

import hashlib
import shutil
import subprocess
import sys

import huggingface_hub
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import qat
import tiny
from qat.storage.pretrained import Pretrained
from qat.storage.processors import own_tokenizer
from qat.storage.side_files import write_side_files

Auto = transformers.AutoModelForCausalLM
NAME, COMMITS = "someone/tiny", {"v1": "1" * 40, "main": "2" * 40}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Two revisions that differ in weights, in an unused tensor and in each side file."""
    repository = tmp_path / "hub/models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    (repository / "blobs").mkdir()
    for number, (revision, commit) in enumerate(COMMITS.items()):
        folder, model, tokenizer = tmp_path / revision, tiny.model(), tiny.tokenizer()
        model.model.norm.weight.data.fill_(number)
        model.generation_config.eos_token_id = number
        tokenizer.chat_template = revision
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        (folder / "LICENSE").write_text(revision)
        tensors = load_file(folder / "model.safetensors") | {f"mtp.{revision}": torch.ones(2)}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})

        (repository / "refs" / revision).write_text(commit)
        (repository / "snapshots" / commit).mkdir(parents=True)
        for path in folder.iterdir():
            blob = hashlib.sha256(path.read_bytes()).hexdigest()
            shutil.copy(path, repository / "blobs" / blob)
            (repository / "snapshots" / commit / path.name).symlink_to(f"../../blobs/{blob}")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return repository


def check_export(model, revision, tmp_path):
    qat.prepare(model, qat.LayerSpec("int8"))
    qat.export(model, tmp_path / "out", tokenizer=own_tokenizer(model))
    for name in ("LICENSE", "chat_template.jinja", "generation_config.json", "tokenizer.json"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / revision / name).read_bytes()
    tensors = load_file(tmp_path / "out/model.safetensors")
    assert f"mtp.{revision}" in tensors
    assert tensors["model.norm.weight"][0] == list(COMMITS).index(revision)


@pytest.mark.parametrize("revision", ["v1", COMMITS["v1"]])
def test_everything_comes_from_the_revision(revision, cache, tmp_path):
    source = Pretrained(NAME, revision=revision)
    assert source.commit == COMMITS["v1"] and source.digest() != Pretrained(NAME).digest()
    assert source.processor("AutoTokenizer").chat_template == "v1"
    check_export(source.open(), "v1", tmp_path)


def test_the_commit_is_pinned_also_for_a_tuned_model(cache, tmp_path):
    source = Pretrained(NAME)
    (cache / "refs/main").write_text(COMMITS["v1"])
    assert source.processor("AutoTokenizer").chat_template == "main"
    source.open().save_pretrained(tmp_path / "tuned")
    check_export(source.tuned(tmp_path / "tuned").open(), "main", tmp_path)


@pytest.mark.parametrize("revision", ["v1", "main"])
@pytest.mark.parametrize("cls", [Auto, transformers.LlamaForCausalLM])
def test_from_pretrained_at_a_revision(cls, revision, cache, tmp_path):
    check_export(cls.from_pretrained(NAME, revision=revision), revision, tmp_path)


def test_from_pretrained_in_another_cache(cache, tmp_path):
    shutil.copytree(tmp_path / "hub", tmp_path / "other", symlinks=True)
    shutil.rmtree(cache / "snapshots" / COMMITS["v1"])
    model = Auto.from_pretrained(NAME, revision="v1", cache_dir=tmp_path / "other")
    check_export(model, "v1", tmp_path)


def test_importing_qat_before_transformers_records_the_revision(cache, tmp_path):
    code = (
        "import sys, qat\n"
        "assert 'transformers' not in sys.modules\n"
        "from transformers import LlamaForCausalLM as Llama\n"
        "model = Llama.from_pretrained(sys.argv[1], revision='v1', cache_dir=sys.argv[2])\n"
        "qat.save(model, sys.argv[3])"
    )
    arguments = [NAME, tmp_path / "hub", tmp_path / "saved"]
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)
    assert (tmp_path / "saved/LICENSE").read_text() == "v1"


def test_a_trainers_checkpoint_remembers_the_revision(cache, tmp_path):
    model = Auto.from_pretrained(NAME, revision="v1")
    qat.prepare(model, qat.LayerSpec("int8"))
    model.save_pretrained(tmp_path / "first")
    Auto.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    check_export(qat.load(tmp_path / "second"), "v1", tmp_path)


def test_an_adapter_gets_the_revision_of_its_base(cache, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"])
    tuned = peft.get_peft_model(Auto.from_pretrained(NAME, revision="v1"), config, revision="v1")
    tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    check_export(Pretrained(str(tmp_path / "adapter")).open(), "v1", tmp_path)


def test_a_revision_that_cannot_be_told_is_not_guessed(cache, tmp_path):
    model = tiny.model()
    model.config.name_or_path = NAME
    with pytest.raises(ValueError, match="2 revisions"):
        write_side_files(model, None, tmp_path / "out")
    with pytest.raises(ValueError, match="cannot open the model someone/tiny"):
        Pretrained(NAME, revision="v9")
    with pytest.raises(ValueError, match="no revisions"):
        Pretrained(str(tmp_path / "v1"), revision="v1")


def test_known_side_files_are_downloaded_or_the_failure_is_named(cache, tmp_path, monkeypatch):
    model, asked = Pretrained(NAME, revision="v1").open(), []
    snapshot = cache / "snapshots" / COMMITS["v1"]

    def download(name, file, revision, cache_dir):
        asked.append((file, revision))
        if len(asked) == 1:
            raise ConnectionError
        (snapshot / file).write_text("Credit.")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: ["NOTICE", "big.zip"])
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(ValueError, match="cannot download NOTICE"):
        write_side_files(model, None, tmp_path / "out")
    write_side_files(model, None, tmp_path / "out")
    assert (tmp_path / "out/NOTICE").is_file() and set(asked) == {("NOTICE", COMMITS["v1"])}
