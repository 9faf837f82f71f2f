"""Which of a source's files reach an export, and in what form."""

import json
import logging
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

import qat
import tiny
from qat.storage.pretrained import Pretrained
from qat.storage.side_files import write_side_files

Auto = transformers.AutoModelForCausalLM
SCALING = {"rope_type": "linear", "factor": 2.0}
TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.json")


def read(path):
    return json.loads(path.read_text())


def write(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        text = contents if isinstance(contents, str) else json.dumps(contents, indent=3)
        (folder / name).write_text(text)


@pytest.fixture
def source(tmp_path, tokenizer):
    """In the form in which transformers 4 wrote it."""
    folder = tmp_path / "source"
    tiny.model().bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").unlink()
    config = read(folder / "config.json")
    del config["rope_parameters"], config["dtype"]
    config |= {"rope_theta": 5e5, "rope_scaling": SCALING, "torch_dtype": "bfloat16"}
    config |= {"transformers_version": "4.44.0", "of_another_tool": {"a": [1]}}
    special = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<eos>"}
    added = {n: token.__getstate__() for n, token in tokenizer.added_tokens_decoder.items()}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": added}
    files = {
        "config.json": config,
        "generation_config.json": {"eos_token_id": 0, "_from_model_config": True, "other": 1},
        "tokenizer_config.json": settings | special | {"chat_template": tiny.CHAT_TEMPLATE},
        "special_tokens_map.json": special,
        "tokenizer.json": read(folder / "tokenizer.json"),
        "vocab.json": tokenizer.get_vocab(),
    }
    write(folder, files)
    return folder


def exported(model, folder, format="packed", **options):
    qat.prepare(model, qat.LayerSpec("int8"))
    qat.export(model, folder, format, **options)
    return folder


def test_configs_and_tokenizer_survive_a_run_and_two_exports(source, run_settings, tmp_path):
    given = {"model": str(source), "weights": "int8", "stages": "rtn", "export": "packed"}
    qat.train(**run_settings | given | {"steps": 1}, finetune=True)
    run, served = tmp_path / "run", tmp_path / "served"
    assert (
        qat.main(["export", str(run / "packed"), "--format", "vllm", "--output", str(served)]) == 0
    )

    original = read(source / "config.json")
    for folder in (run / "tuned", run / "model", run / "packed", served):
        config = read(folder / "config.json")
        config.pop("quantization_config", None)
        dtype = "float32" if folder.name == "packed" else "bfloat16"
        assert config == original | {"torch_dtype": dtype}, folder
        for name in (*TOKENIZER, "generation_config.json"):
            assert (folder / name).read_bytes() == (source / name).read_bytes(), folder / name
        assert not (folder / "chat_template.jinja").exists()


def test_changes_in_memory_are_written_under_the_sources_names(source, tmp_path):
    model = Auto.from_pretrained(source)
    model.resize_token_embeddings(400)
    model.config.rope_parameters["rope_theta"] = 1e6
    model.generation_config.eos_token_id = [0, 380]
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.add_special_tokens({"eos_token": "<end>", "extra_special_tokens": ["<tool>"]})
    tokenizer.chat_template = "New."
    tokenizer("a call leaves its truncation behind", truncation=True, max_length=3)
    out = exported(model, tmp_path / "out", tokenizer=tokenizer)

    config = read(out / "config.json")
    assert (config["rope_theta"], config["rope_scaling"]) == (1e6, SCALING)
    assert config["vocab_size"] == 400 and "rope_parameters" not in config
    assert read(out / "generation_config.json") == {"eos_token_id": [0, 380], "other": 1}
    settings, end = read(out / "tokenizer_config.json"), tokenizer.eos_token_id
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert (settings["chat_template"], settings["eos_token"]) == ("New.", "<end>")
    assert settings["added_tokens_decoder"][str(end)]["content"] == "<end>"
    assert settings["additional_special_tokens"] == ["<tool>"]
    assert read(out / "special_tokens_map.json")["eos_token"] == "<end>"
    text = "The miller sold the nets<tool><end>"
    assert Tokenizer.from_file(str(out / "tokenizer.json")).encode(text).ids == tokenizer.encode(
        text
    )
    reopened = transformers.AutoTokenizer.from_pretrained(out)
    assert (reopened.eos_token_id, reopened.chat_template) == (end, "New.")


def test_a_nested_config_keeps_its_keys(tmp_path):
    text = tiny.CONFIGS["qwen3"] | {"model_type": "llama", "rope_theta": 5e5, "unknown": 1}
    vision = {"model_type": "clip_vision_model", "hidden_size": 16, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 1, "intermediate_size": 16, "image_size": 32}
    stored = {"model_type": "llava", "text_config": text, "vision_config": vision}
    write(tmp_path / "source", {"config.json": stored})
    config = transformers.AutoConfig.from_pretrained(tmp_path / "source")
    model = transformers.LlavaForConditionalGeneration(config)
    model.resize_token_embeddings(400)
    write_side_files(model, None, tmp_path / "out")
    written = read(tmp_path / "out/config.json")
    assert written["text_config"] == text | {"vocab_size": 400}
    assert written["vision_config"] == vision


def test_another_tokenizer_replaces_all_of_the_sources(source, tmp_path):
    words = {"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "[PAD]": 3, "[MASK]": 4, "a": 5}
    other = transformers.BertTokenizer(vocab=words)
    out = exported(Auto.from_pretrained(source), tmp_path / "out", tokenizer=other)
    assert not (out / "vocab.json").exists() and not (out / "special_tokens_map.json").exists()
    assert transformers.AutoTokenizer.from_pretrained(out).encode("a") == [1, 5, 2]


def test_only_known_files_are_carried_over_and_listed(source, tmp_path, caplog):
    modules = [{"path": "", "type": "sentence_transformers.Transformer"}, {"path": "2_Dense"}]
    ours = {
        "LICENSE-MODEL": "Terms.",
        "NOTICE.txt": "Credit.",
        "preprocessor_config.json": "{}",
        "modules.json": json.dumps([*modules, {"path": "../elsewhere"}]),
        "2_Dense/config.json": "{}",
        "2_Dense/model.safetensors": "Weights.",
        "net.py": "from .parts import Block\nVOCAB_FILES_NAMES = {'file': 'own.tiktoken'}",
        "parts.py": "from . import kernels\nBlock = open('chats.json')",
        "kernels.py": "",
        "own.tiktoken": "Words.",
    }
    private = ["vocab.csv", "tokenizer_notes.txt", "train.py", "chats.json", ".env", "mine.model"]
    private += ["1_private/config.json", "2_Dense/notes.txt", "license_keys.txt", "README_mine.md"]
    private += ["additional_chat_templates/chats.json", "../elsewhere/config.json", "../secret"]
    write(source, ours | dict.fromkeys(private, "PRIVATE"))
    (source / "LICENSE").symlink_to(tmp_path / "secret")
    (source / "merges.txt").symlink_to(source / "chats.json")
    save_file({"PRIVATE": torch.ones(2)}, source / "stray.safetensors")
    write(source, {"README.md": f"PRIVATE: tuned from {source}."})
    config = read(source / "config.json") | {"auto_map": {"AutoModel": "net.Net"}}
    write(source, {"config.json": config})

    with caplog.at_level(logging.INFO, "qat"):
        out = exported(Auto.from_pretrained(source), tmp_path / "new/out")
    files = [path for path in out.parent.rglob("*") if path.is_file()]
    assert [path for path in files if b"PRIVATE" in path.read_bytes()] == []
    for name, text in ours.items():
        assert (out / name).read_text() == text and name in caplog.text


@pytest.mark.parametrize("format", ["packed", "vllm"])
def test_no_local_path_is_published(format, source, tmp_path):
    paths = {"_name_or_path": "runs/ann", "trained_on": "/home/ann/chats.jsonl"}
    write(source, {"config.json": read(source / "config.json") | paths})
    paths = {"name_or_path": "/home/ann/base", "tokenizer_file": "/home/ann/tokenizer.json"}
    settings = read(source / "tokenizer_config.json")
    write(source, {"tokenizer_config.json": settings | paths})
    out = exported(Auto.from_pretrained(source), tmp_path / "out", format)
    for path in out.iterdir():
        assert b"/ann" not in path.read_bytes() and bytes(tmp_path) not in path.read_bytes(), path
    assert read(out / "tokenizer_config.json") == settings


def test_only_the_checkpoints_own_weight_files_are_read(tmp_path):
    net = tiny.model("qwen3")
    net.config.save_pretrained(tmp_path / "source")
    torch.save(net.state_dict(), tmp_path / "source/pytorch_model.bin")
    torch.save({"private": torch.ones(2)}, tmp_path / "source/pytorch_model_notes.bin")
    out = exported(Auto.from_pretrained(tmp_path / "source"), tmp_path / "out")
    assert "private" not in load_file(out / "model.safetensors")


@pytest.mark.parametrize(
    "name, contents",
    [
        ("generation_config.json", '{"eos_token_id": 0,}'),
        ("generation_config.json", "[]"),
        ("generation_config.json", '{"eos_token_id": "<eos>"}'),
        ("generation_config.json", '{"max_new_tokens": -1}'),
        ("preprocessor_config.json", ""),
        ("modules.json", "{}"),
    ],
)
def test_a_broken_side_file_is_named(name, contents, source, tmp_path):
    model = Auto.from_pretrained(source)
    write(source, {name: contents})
    with pytest.raises(ValueError, match=name):
        Pretrained(str(source))
    with pytest.raises(ValueError, match=name):
        exported(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_a_value_that_is_not_finite_is_named(value, file, tmp_path):
    net = tiny.model("qwen3").bfloat16()
    net.model.embed_tokens.weight.data[3, 7] = value
    net.config.save_pretrained(tmp_path / "source")
    (torch.save if file.endswith(".bin") else save_file)(
        net.state_dict(), tmp_path / "source" / file
    )
    with pytest.raises(ValueError, match=r"embed_tokens\.weight .* NaN or an infinity"):
        Pretrained(str(tmp_path / "source")).open()
    with pytest.raises(ValueError, match=r"embed_tokens\.weight .*NaN"):
        exported(net, tmp_path / "out")


def test_a_source_that_has_gone_loses_nothing_in_silence(source, tmp_path):
    write(source, {"LICENSE": "Terms."})
    model = Auto.from_pretrained(source)
    source.rename(tmp_path / "moved")
    with pytest.raises(ValueError, match=r"is gone; set model\.config\.name_or_path"):
        exported(model, tmp_path / "out")
    with pytest.raises(ValueError, match=r"holds the model, but .* is gone"):
        qat.save(model, tmp_path / "saved")
    tiny.same(tiny.logits(qat.load(tmp_path / "saved")), tiny.logits(model))
    model.config.name_or_path = str(tmp_path / "moved")
    qat.export(model, tmp_path / "out")
    assert (tmp_path / "out/LICENSE").read_text() == "Terms."


def test_the_digest_follows_what_decides_the_model(source, tmp_path):
    digests = [Pretrained(str(source)).digest()]
    copy = shutil.copytree(source, tmp_path / "copy")
    write(copy, {"README.md": "A card.", "chats.json": "[]"})
    assert Pretrained(str(copy)).digest() == digests[0]
    for name in ("config.json", "generation_config.json", "tokenizer.json", "model.safetensors"):
        with (copy / name).open("ab") as file:
            file.write(b" ")
        digests.append(Pretrained(str(copy)).digest())
    assert len(set(digests)) == 5
