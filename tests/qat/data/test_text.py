import itertools
import json

import datasets
import numpy as np
import pytest

import qat
import tiny
from qat.config.options import data_options
from qat.config.settings import DataSettings
from qat.data import sampling
from qat.data.corpus import Corpus
from qat.data.splits import Order
from qat.data.text import keeps_documents_apart, read_text, sample_text
from qat.data.tokens import Piece, flagged
from qat.tasks.causal_lm import CausalLM
from tiny import close, same


def options(**given):
    return data_options(DataSettings(**given))


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2", "gpt_neo", "opt"])
def test_packed_documents_cannot_see_each_other(kind):
    net, documents = tiny.model(kind), [tiny.ids(1, n, seed=n) for n in (5, 9, 12)]
    corpus = Corpus(
        [Piece(flagged(d[0].tolist())) for d in documents], 32, pack=keeps_documents_apart(net)
    )
    assert len(corpus) == 1 or kind != "llama"
    alone = sum(CausalLM().loss(net, {"input_ids": ids}) for ids in documents)
    close(CausalLM().loss(net, corpus.batch(range(len(corpus)))), alone)


def test_an_answer_stays_with_its_question_and_nothing_is_lost():
    corpus = Corpus([Piece(flagged(range(n)), keep_whole=True) for n in (6, 6, 20)], 8)
    assert [batch["input_ids"].shape[1] for batch in corpus.unpadded(range(len(corpus)))] == [
        6,
        6,
        8,
        8,
        4,
    ]
    assert corpus.counts["chats or prompts cut in parts"] == 1


def test_repacking_adds_to_the_count_of_dropped_tokens():
    # The last token of each document is left alone in a row, where nothing predicts it.
    corpus = Corpus([Piece(flagged(range(6)))], 5)
    assert corpus.counts["tokens in rows with nothing to learn"] == 1
    repacked = corpus.repacked(4)
    assert repacked.tokens == 4
    assert repacked.counts["tokens in rows with nothing to learn"] == 2


def test_each_epoch_is_a_new_permutation():
    order = Order(np.arange(10), seed=0)
    first, second = order.take(0, 10), order.take(10, 10)
    assert sorted(first) == sorted(second) == list(range(10)) and first != second
    assert order.take(7, 6) == first[7:] + second[:3]


def test_held_out_text_never_trains_or_calibrates(text_file, tokenizer):
    text = read_text(options(data=str(text_file), seq_len=64), tiny.model(), tokenizer)
    rows = text.examples.unpadded(text.order.take(0, text.order.size))
    held, *others = (
        {str(b["input_ids"].tolist()) for b in part}
        for part in (text.validation, rows, text.calibration)
    )
    assert held and all(held.isdisjoint(other) for other in others)


def test_a_hub_data_set_is_streamed_only_as_far_as_needed(monkeypatch, tokenizer):
    def endless():
        yield from ({"text": text} for text in itertools.cycle(texts))

    def load(name, config, streaming):
        assert (name, config, streaming) == ("someone/corpus", "en", True)
        return {"train": [], "extra": datasets.IterableDataset.from_generator(endless)}

    texts = tiny.sentences(50)
    monkeypatch.setattr(datasets, "load_dataset", load)
    given = {"data": "someone/corpus", "data_config": "en", "seq_len": 32, "calibration_tokens": 64}
    assert not read_text(
        options(**given, data_split="extra"), tiny.model(), tokenizer
    ).examples.complete
    with pytest.raises(ValueError, match="no split 'dev', only train, extra"):
        read_text(options(**given, data_split="dev"), tiny.model(), tokenizer)


def test_sampled_text_is_cached_by_the_models_weights(tokenizer, monkeypatch):
    wanted, net = options(seq_len=16, sample_tokens=64, eval_windows=2), tiny.model()
    first = sample_text(wanted, net, tokenizer)
    assert first.shape == (6, 16) and len(first[:, 1].unique()) > 3
    monkeypatch.setattr(sampling, "generate", None)
    same(sample_text(wanted, net, tokenizer), first)
    net.model.norm.weight.data += 1
    with pytest.raises(TypeError):
        sample_text(wanted, net, tokenizer)


@pytest.mark.parametrize(
    "own",
    [
        {"max_new_tokens": 8},
        {"num_beams": 3, "num_return_sequences": 2},
        {"no_repeat_ngram_size": 1, "min_p": 0.5, "do_sample": True},
        {"stop_strings": ["a"], "forced_eos_token_id": 0, "max_time": 1e-9},
    ],
    ids=str,
)
def test_a_generation_config_does_not_change_what_is_sampled(own, tokenizer, tmp_path, monkeypatch):
    wanted, net, found = options(seq_len=16, sample_tokens=64, eval_windows=2), tiny.model(), []
    for name in ("plain", "own"):
        monkeypatch.setenv("QAT_CACHE", str(tmp_path / name))
        found.append(sample_text(wanted, net, tokenizer))
        net.generation_config.update(**own)
    same(*found)
    assert all(getattr(net.generation_config, key) == value for key, value in own.items())


def test_a_chat_file_trains(run_settings, tmp_path):
    pairs = zip(tiny.sentences(60), tiny.sentences(60, 1), strict=True)
    chats = [
        {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]}
        for q, a in pairs
    ]
    (tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, chats)))
    metrics = qat.train(**run_settings | {"data": str(tmp_path / "chat.jsonl"), "seq_len": 100})
    assert metrics["trained"]["kl"] < metrics["rounded"]["kl"]
