import json
import re

import pytest

import tiny
from qat.cli.data import run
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
