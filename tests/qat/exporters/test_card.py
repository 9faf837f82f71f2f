"""The model card, as the hub and a Markdown renderer read it."""

import json

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import qat
import tiny
from qat.exporters.card import tuned_card
from qat.exporters.model_notes import remembered_model

OWN = "---\r\nlicense: other\r\nlicense_name: heron-1.0\r\n---\r\n```\r\n<b>é</b>\r\n```\r\n"
TERMS = "Use it kindly. <script>x</script>"


def opened(folder, tokenizer, readme=OWN.encode("utf-8-sig"), desc="int8:bf16"):  # noqa: B008
    tiny.model().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "README.md").write_bytes(readme)
    (folder / "LICENSE.txt").write_text(TERMS)
    net = transformers.AutoModelForCausalLM.from_pretrained(folder)
    qat.prepare(net, qat.LayerSpec(desc))
    return net


def tokens(card):
    found = MarkdownIt().enable("table").parse(ModelCard.load(card).text)
    return [part for token in found for part in (token, *(token.children or ()))]


@pytest.mark.parametrize("target", ["packed", "compressed-tensors"])
def test_the_card_states_the_facts_and_its_lines_run(target, tokenizer, tmp_path, monkeypatch):
    net, out = opened(tmp_path / "heron", tokenizer), tmp_path / "it's `out`"
    qat.export(net, out, target, kl=0.01234)
    card = ModelCard.load(out / "README.md")
    assert (card.data.license, card.data.license_name) == ("other", "heron-1.0")
    assert card.data.base_model is None and str(tmp_path) not in card.content
    weights = sum(p.numel() for p in net.model.layers.parameters() if p.ndim == 2)
    size = (out / "model.safetensors").stat().st_size / 1e6
    for fact in ("`heron`", "0.01234", f"`weight=int8:bf16` | 14 | {weights:,}", "LICENSE.txt"):
        assert fact in card.text
    assert float(card.text.split("**Size:** ")[1].split()[0]) == pytest.approx(size, abs=0.08)
    assert (out / "SOURCE_README.md").read_bytes() == OWN.encode("utf-8-sig")
    assert (out / "LICENSE.txt").read_text() == TERMS

    monkeypatch.chdir(tmp_path)
    exec(next(t.content for t in tokens(out / "README.md") if t.type == "fence"), made := {})
    tiny.close(tiny.logits(made["model"]).float(), tiny.logits(net), 0.05)


def test_a_tied_weight_counts_once(tmp_path):
    qat.prepare(net := tiny.model(tie_word_embeddings=True), qat.LayerSpec("int8"))
    qat.export(net, tmp_path / "out")
    assert f"| 2 | {net.lm_head.weight.numel():,} |" in (tmp_path / "out/README.md").read_text()


def test_names_stay_text(tokenizer, tmp_path):
    name = "a`` <img src=x> [b](c) | *d*\n# e"
    readme = f"---\nlicense: {json.dumps(name)}\n---\n".encode("utf-16")
    qat.export(opened(tmp_path / name, tokenizer, readme), tmp_path / f"out {name}")
    found = tokens(tmp_path / f"out {name}/README.md")
    assert not {t.type for t in found} & {"html_inline", "html_block", "link_open", "em_open"}
    assert sum(t.type == "code_inline" and t.content == " ".join(name.split()) for t in found) == 3


def test_an_export_of_an_export_keeps_the_sources_card_and_licence(tokenizer, tmp_path):
    qat.export(opened(tmp_path / "heron", tokenizer), tmp_path / "one")
    qat.export(qat.load(tmp_path / "one"), tmp_path / "two", "compressed-tensors")
    kept = [p.read_bytes() for p in (tmp_path / "two").glob("SOURCE_README*")]
    assert kept == [OWN.encode("utf-8-sig")]
    assert ModelCard.load(tmp_path / "two/README.md").data.license_name == "heron-1.0"


@pytest.mark.parametrize("target", ["packed", "compressed-tensors", "gguf"])
@pytest.mark.parametrize(
    "readme",
    [
        "Tuned on the PRIVATE tickets.",
        "---\n[\n---\nPRIVATE",
        "---\ntags: [notes]\n---\nPRIVATE",
        "---\nlicense: mit\ntags: [generated_from_trainer]\n---\nTrained on PRIVATE.",
        "---\nlicense: mit\nlicense_link: /srv/PRIVATE/terms\n---\n",
    ],
)
def test_nothing_private_is_published(readme, target, tokenizer, tmp_path):
    desc = {"gguf": "q8_0"}.get(target, "int8:bf16")
    net = opened(tmp_path / "PRIVATE/heron", tokenizer, readme.encode(), desc)
    qat.save(net, tmp_path / "PRIVATE/trained")
    qat.export(net, tmp_path / "public/out", target, saved=tmp_path / "PRIVATE/trained")
    files = [path for path in (tmp_path / "public").rglob("*") if path.is_file()]
    assert [path.name for path in files if b"PRIVATE" in path.read_bytes()] == []


def test_a_card_from_the_hub_is_kept(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    snapshot = tmp_path / "hub/models--birds--heron/snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (snapshot / "README.md").write_text("# Heron")
    net = opened(tmp_path / "copy", tokenizer, b"# Heron")
    qat.export(net, tmp_path / "out", source="birds/heron")
    assert (tmp_path / "out/SOURCE_README.md").read_text() == "# Heron"
    assert ModelCard.load(tmp_path / "out/README.md").data.base_model == "birds/heron"


def test_a_tuned_models_card_is_its_own(tmp_path):
    (tmp_path / "README.md").write_text(OWN)
    card = ModelCard(tuned_card(str(tmp_path / "heron"), {"README.md": tmp_path / "README.md"}))
    assert card.data.license == "other" and card.data.base_model is None
    assert "`heron`, fine-tuned" in card.text and "not quantized" in card.text
    assert str(tmp_path) not in card.content and "<b>" not in card.content


def test_a_gguf_files_card_holds_the_licence_and_replaces_no_other_file(tokenizer, tmp_path):
    net = opened(tmp_path / "heron", tokenizer, desc="q8_0")
    (tmp_path / "notes.gguf.md").write_text("Notes")
    for name in ("m.gguf", "notes.gguf"):
        qat.export(net, tmp_path / name, "gguf")
    assert (tmp_path / "notes.gguf.md").read_text() == "Notes"
    assert (tmp_path / "notes.gguf.qat.md").is_file()
    blocks = [t.content for t in tokens(tmp_path / "m.gguf.md") if t.type == "fence"]
    assert blocks[-2:] == [TERMS + "\n", OWN.replace("\r", "")]
    (tmp_path / "m.gguf").unlink()
    qat.export(net, tmp_path / "m.gguf", "gguf", kl=0.5)
    assert "0.5 on held-out" in (tmp_path / "m.gguf.md").read_text()


def test_a_later_export_has_the_runs_source_and_kl(run_settings, tmp_path):
    metrics = qat.train(**run_settings | {"stages": "rtn", "mix": 0.5})
    out = tmp_path / "far/out"
    assert qat.main(["export", run_settings["output"], "--output", str(out)]) == 0
    text = (out / "README.md").read_text()
    assert f"{metrics['trained']['kl']:.4g} on held-out" in text
    assert f"general text:** {metrics['trained']['kl_own_text']:.4g}" in text
    assert f"**Source:** `{run_settings['model'].rpartition('/')[2]}`" in text
    assert remembered_model(out).samefile(f"{run_settings['output']}/model")


def test_a_run_without_data_has_only_the_kl_on_general_text(run_settings, tmp_path):
    del run_settings["data"], run_settings["mix"]
    kl = qat.train(**run_settings | {"stages": "rtn"})["trained"]["kl"]
    assert qat.main(["export", run_settings["output"], "--output", str(tmp_path / "out")]) == 0
    text = (tmp_path / "out/README.md").read_text()
    assert f"general text:** {kl:.4g}" in text and text.count("KL") == 1


def test_a_fine_tuned_model_is_not_passed_off_as_its_source(run_settings, tmp_path):
    given = {"finetune": True, "steps": 1, "stages": "rtn", "export": "vllm", "weights": "int4g32"}
    kl = qat.train(**run_settings | given)["trained"]["kl"]
    assert qat.main(["export", run_settings["output"], "--output", str(tmp_path / "later")]) == 0
    for folder in ("run/vllm", "later"):
        text = (tmp_path / folder / "README.md").read_text()
        assert "fine-tuned and quantized" in text and f"fine-tuned float model:** {kl:.4g}" in text


def test_a_model_from_no_library_has_a_card(tmp_path):
    net = torch.nn.Sequential(torch.nn.Linear(8, 8))
    qat.prepare(net, qat.LayerSpec("int8"))
    qat.export(net, tmp_path / "out")
    assert "Not measured" in (tmp_path / "out/README.md").read_text()
