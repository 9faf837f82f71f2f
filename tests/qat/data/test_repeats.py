"""Held-out samples that the training data also holds."""

import json
import random

import numpy as np
import pytest

import tiny
from qat.data.repeats import find_repeats
from qat.data.rows import Batches, Collated, Example
from qat.data.splits import Order, Splits


def words(count, seed):
    rng = random.Random(seed)
    return " ".join(str(rng.randrange(10**4)) for _ in range(count))


def chat(number, length):
    turns = {"system": words(12, "shared"), "user": words(length, number), "assistant": "yes"}
    if length == 1:
        del turns["system"]
    return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}


def written(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def repeats(settings):
    return find_repeats(tiny.reader(settings | {"seq_len": 128, "eval_windows": 64}).split())


@pytest.mark.parametrize("length", [1, 4])
def test_chats_are_found_however_they_are_packed(length, run_settings, tmp_path):
    data = written(tmp_path / "train.jsonl", [chat(number, length) for number in range(80)])
    alone = repeats(run_settings | {"data": data})
    assert alone["samples"] >= 4 and alone["repeated"] == 0  # Most share their system prompt.

    rows = [chat(number, length) for number in (101, 9, 102, 3, 103, 104, 11)]
    given = {"data": data, "eval_data": written(tmp_path / "test.jsonl", rows), "eval_len": 128}
    found = repeats(run_settings | given)
    assert (found["samples"], found["repeated"]) == (7, 3)
    assert found["share"] == pytest.approx(3 / 7, abs=0.03)


def test_data_that_holds_each_chat_twice_repeats_what_is_held_out(run_settings, tmp_path):
    rows = [chat(number, 4) for number in range(41)] * 2
    found = repeats(run_settings | {"data": written(tmp_path / "train.jsonl", rows)})
    assert found["repeated"] == found["samples"] >= 4


def test_a_passage_of_a_long_text_is_found_across_rows(run_settings, tmp_path, monkeypatch):
    monkeypatch.setattr("qat.data.repeats._CHUNK_TOKENS", 128)
    text = words(3000, 0)
    (tmp_path / "train.txt").write_text(text)
    given = {"data": str(tmp_path / "train.txt"), "eval_data": str(tmp_path / "test.txt")}
    for passage, least, most in ((text[1001:2900], 0.8, 1), (words(400, 1), 0, 0)):
        (tmp_path / "test.txt").write_text(passage)
        assert least <= repeats(run_settings | given | {"eval_len": 100})["share"] <= most


def test_examples_are_compared_by_their_texts_and_the_bytes_of_their_files(tmp_path):
    (tmp_path / "copy.png").write_bytes(b"one")
    training = Collated([Example("", {}, (b"one",)), Example("", {}, texts=("a", "b"))], dict)
    held_out = [
        Example("", {}, (tmp_path / "copy.png",)),
        Example("", {}, (b"two",)),
        Example("", {}, texts=("a", "b"), label=1),
        Example("", {}, texts=("a", "c")),
    ]
    batches = Batches(Collated(held_out, dict), range(4), 1)
    splits = Splits(training, Order(np.arange(2), 0), [], [], batches, batches, [])
    assert find_repeats(splits) == {"samples": 4, "repeated": 2, "share": 0.5}
