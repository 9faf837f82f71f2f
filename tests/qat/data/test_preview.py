import json
import re

import pytest
from transformers import LlamaConfig

import tiny
from qat.cli.data import run
from qat.config.options import data_options
from qat.config.settings import TrainSettings
from qat.data.lengths import fitting_length
from qat.data.options import DataOptions
from qat.data.text import read_text


def chat(question, answer):
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return json.dumps({"messages": turns}) + "\n"


def count(name, printed):
    return int(re.search(rf"^{name} +([\d,]+)$", printed, re.MULTILINE)[1].replace(",", ""))


def test_it_shows_and_counts_what_a_run_gets(model_folder, tokenizer, tmp_path, capsys):
    long = " ".join(tiny.sentences(4))
    path = tmp_path / "chats.jsonl"
    path.write_text(chat("Who\x1b[2J?", "日本") + chat("And?", long) + chat("Why?", "") * 2)
    run([str(path), "--model", str(model_folder), "--seq-len", "40"])
    printed = capsys.readouterr().out
    assert "<bos>[user]Who\\x1b[2J?<eos>[assistant][[日本<eos>]]\n" in printed
    assert "--- cut at" not in printed and "Sample 3" not in printed
    assert count("samples", printed) == count("samples with nothing to learn", printed) == 2
    assert count("answers that are cut short at 40 tokens", printed) == 1

    options = DataOptions(str(path), seq_len=40, finetune=True)
    corpus = read_text(options, tiny.model(), tokenizer).examples
    assert count("tokens", printed) == corpus.tokens
    assert count("learned tokens", printed) == (corpus.batch([0, 1])["labels"] >= 0).sum()

    length = re.search(r"--seq-len (\d+) keeps all", printed)[1]
    for flags in ([], ["--seq-len", length]):
        run([str(path), "--model", str(model_folder), *flags])
        assert f"[[{long}<eos>]]" in capsys.readouterr().out


def test_a_long_document_is_shortened(model_folder, text_file, tokenizer, capsys):
    run([str(text_file), "--model", str(model_folder), "--seq-len", "8"])
    more = len(tokenizer(text_file.read_text()).input_ids) + 1 - 32
    assert f"--- and {more:,} more tokens ---" in capsys.readouterr().out


def test_data_with_nothing_to_learn_is_an_error(model_folder, tmp_path):
    (tmp_path / "a.jsonl").write_text(chat("Why?", ""))
    with pytest.raises(ValueError, match=r"nothing to learn \(empty answers: 1"):
        run([str(tmp_path / "a.jsonl"), "--model", str(model_folder)])


@pytest.fixture
def many_chats(tmp_path):
    """The longest chat, and one that is dropped, come after the part that is read at first."""
    path = tmp_path / "many.jsonl"
    long = chat("And?", " ".join(tiny.sentences(4)))
    path.write_text(chat("Who?", "I") * 2000 + long + chat("Who?", "I") * 1000 + chat("Why?", ""))
    return path


def test_a_large_file_is_read_whole_only_on_request(many_chats, model_folder, capsys):
    command = [str(many_chats), "--model", str(model_folder), "--seq-len", "40"]
    run(command)
    printed = capsys.readouterr().out
    assert count("samples", printed) == 2000
    assert "In the part that was read" in printed and "Add --all" in printed

    run([*command, "--all"])
    printed = capsys.readouterr().out
    assert count("samples", printed) == 3001
    assert count("answers that are cut short at 40 tokens", printed) == 1
    assert count("empty answers", printed) == 1
    assert "In all" in printed and "--all" not in printed


def test_advice_on_the_length_covers_only_what_was_read(model_folder, tmp_path, capsys):
    long = chat("And?", " ".join(tiny.sentences(4)))
    (tmp_path / "a.jsonl").write_text(long + chat("Who?", "I") * 2000)
    run([str(tmp_path / "a.jsonl"), "--model", str(model_folder), "--seq-len", "40"])
    assert "keeps the samples that were read whole" in capsys.readouterr().out


def test_a_file_that_ends_at_the_limit_is_complete(model_folder, tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text(chat("Who?", "I") * 2000)
    run([str(tmp_path / "a.jsonl"), "--model", str(model_folder)])
    assert "In all" in capsys.readouterr().out


def test_a_document_that_is_read_in_part_says_so(model_folder, text_file, tmp_path, capsys):
    text = text_file.read_text()
    (tmp_path / "a.txt").write_text(text * (3_000_000 // len(text)))
    run([str(tmp_path / "a.txt"), "--model", str(model_folder)])
    printed = capsys.readouterr().out
    assert "tokens in the part that was read; the loss" in printed
    assert 300_000 <= count("tokens", printed) < 400_000


@pytest.mark.parametrize("dry_run, expected", [(True, 256), (False, 640)])
def test_only_a_dry_run_takes_its_length_from_the_first_part(
    dry_run, expected, tokenizer, tmp_path
):
    path = tmp_path / "a.jsonl"
    answer = "\x01" * 600  # a token for each byte
    path.write_text(chat("Who?", "I") * 2000 + chat("And?", answer))
    settings = TrainSettings.checked({"data": path, "finetune": True, "dry_run": dry_run})
    config = LlamaConfig(max_position_embeddings=1024)
    assert fitting_length(data_options(settings), config, tokenizer) == expected
