"""Sampling many rows: in batches, in rounds, in several processes and through vLLM."""

import json
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pytest
import sampling_workers
import torch

import launching
import qat
import tiny
from qat.data import generation
from qat.data.batch_sizes import row_bytes, rows_at_once, token_bytes
from qat.data.generation import Capacity, Job, Request, generate
from qat.data.openings import openings
from qat.data.options import DataOptions
from qat.data.text import held_out_samples
from qat.runs import writers
from qat.utils.tensors import read_tensors

ROOMY = Capacity(2**30)
ENDS = list(range(10, 30))


def job_of(prompts, length=100, end_ids=ENDS):
    requests = [Request(prompt, length, True, number) for number, prompt in enumerate(prompts)]
    return Job(requests, 0, tiny.VOCABULARY, (), end_ids)


def prompts(count=12):
    """Each holds a token that would end an answer, as a chat's earlier turns do."""
    return [[1, ENDS[0], *range(40, 40 + 2 * number)] for number in range(count)]


def as_lists(rows):
    return [row.tolist() for row in rows]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2"])
def test_a_row_is_the_same_in_any_batch_and_stops_at_its_first_end(kind, monkeypatch):
    net = tiny.model(kind)
    endless = as_lists(generate(net, job_of(prompts(), end_ids=()), ROOMY))
    expected = []
    for prompt, row in zip(prompts(), endless, strict=True):
        assert row[: len(prompt)] == prompt and len(row) == 100
        ends = [index for index in range(len(prompt), 100) if row[index] in ENDS]
        expected.append(row[: min(ends, default=99) + 1])
    assert len(set(map(len, expected))) > 6

    monkeypatch.setattr(generation, "_FIRST_ROUND", 8)
    assert as_lists(generate(net, job_of(prompts()), Capacity(2**30, rows=5))) == expected


def test_rows_that_have_ended_take_no_part_in_later_rounds(monkeypatch):
    monkeypatch.setattr(generation, "_FIRST_ROUND", 8)
    net, tokens = tiny.model(), []
    net.model.embed_tokens.register_forward_pre_hook(lambda _, args: tokens.append(args[0].numel()))
    rows = generate(net, job_of([[1]] * 64, length=128), ROOMY)
    assert sum(tokens) < 0.6 * 64 * max(map(len, rows))


def test_a_batch_that_does_not_fit_is_halved():
    net = tiny.model()
    expected = generate(net, job_of(prompts(), 32), ROOMY)

    def run_out(module, args):
        if len(args[0]) > 3:
            raise torch.OutOfMemoryError

    net.model.embed_tokens.register_forward_pre_hook(run_out)
    assert as_lists(generate(net, job_of(prompts(), 32), ROOMY)) == as_lists(expected)


def test_a_batch_has_room_for_its_cache_and_its_logits():
    net = tiny.model("qwen3", head_dim=64)  # wider than the hidden size over the heads
    layers = net(tiny.ids(1, 10), use_cache=True).past_key_values.layers
    held = sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)
    assert 10 * token_bytes(net, torch.float32) == held
    rows = rows_at_once(net, torch.float32, 64, 2**33)
    assert 0.8 * 2**33 < rows * row_bytes(net, torch.float32, 64) <= 2**33 or rows == 2**15
    net.config.vocab_size = 2**18
    assert rows_at_once(net, torch.float32, 64, 2**33) * 2**18 * 8 < 2**33


def test_a_million_tokens_take_few_calls_on_a_device_with_room(tokenizer, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
    net = tiny.model(**sizes, num_attention_heads=1, num_key_value_heads=1)
    net.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    settings = {"model": str(tmp_path), "max_memory": "8GB"}
    launching.run(1, sampling_workers.count_calls_for_a_million_tokens, settings, 128)


def test_processes_share_the_sampling_and_one_resumes_with_their_text(
    run_settings, tmp_path, monkeypatch
):
    given = run_settings | {"data": None, "sample_tokens": 23 * 32, "stages": "train", "seed": 5}
    (notes := tmp_path / "notes").mkdir()
    launching.run(2, sampling_workers.train_and_note_shares, given | {"stop_after": 1}, str(notes))
    assert [(notes / rank).read_text() for rank in "01"] == ["14\n", "13\n"]

    stored = read_tensors(tmp_path / "run/work/samples.safetensors")["input_ids"].clone()
    alone = tiny.reader(given)
    alone.split(4)
    assert (stored == alone.sampled).all(1).float().mean() > 0.8  # but for the logits' last bits
    monkeypatch.setattr(writers.Writers, "describe", None)
    assert len(qat.train(output=given["output"], resume=True)["losses"]) == 6


def test_an_error_while_sampling_reaches_every_process(run_settings):
    given = run_settings | {"data": None, "sample_tokens": 128, "seed": 6}
    launching.run(2, sampling_workers.fail_on_rank_zero_while_sampling, given)


def test_the_held_out_text_grows_with_the_run(run_settings):
    def held_out(**changes):
        splits = tiny.reader(run_settings | {"seq_len": 8} | changes).split()
        return len(splits.synthetic_validation or splits.validation)

    assert [held_out(data=None, sample_tokens=tokens) for tokens in (256, 4096)] == [4, 32]
    assert [held_out(mix=0.5, sample_tokens=tokens) for tokens in (256, 4096)] == [4, 16]
    assert held_out_samples(DataOptions(eval_data=__file__), 4096, 2**15) == 8
    assert held_out_samples(DataOptions(), 256, 10**9) == 256


def test_openings_seldom_repeat_and_reach_the_whole_vocabulary():
    tokenizer = tiny.tokenizer()
    letters = "abcdefghijklmnopqrstuvwxyz"
    words = [f"Ġ{a}{b}{c}" for a in letters for b in letters for c in letters]
    state = json.loads(tokenizer.backend_tokenizer.to_str())
    vocabulary = state["model"]["vocab"]
    for word in words:
        vocabulary.setdefault(word, len(vocabulary))
    state["model"]["ignore_merges"] = True
    core = type(tokenizer.backend_tokenizer).from_str(json.dumps(state))
    large = type(tokenizer)(tokenizer_object=core, bos_token="<bos>", eos_token="<eos>")

    drawn = [tuple(opening.ids) for opening in islice(openings(large, 0), 2000)]
    assert len(set(drawn)) > 0.85 * len(drawn)
    assert len({token for ids in drawn for token in ids if token > 8192}) > 300


@pytest.fixture
def vllm_note(tmp_path, monkeypatch):
    """Where the stand-in for vLLM describes its process."""
    folder = str(Path(tiny.__file__).with_name("vllm_stand_in"))
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", folder)
    monkeypatch.setenv("QAT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("VLLM_STAND_IN", str(tmp_path / "vllm.json"))
    return tmp_path / "vllm.json"


def sampled_with(sampler, settings):
    reader = tiny.reader(settings | {"data": None, "sample_tokens": 2048, "sampler": sampler})
    reader.split()
    return reader.sampled


def test_vllm_samples_in_a_process_that_ends(vllm_note, run_settings, tokenizer, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setattr(writers, "generate", None)
    sampled = sampled_with("vllm", run_settings)
    note = json.loads(vllm_note.read_text())
    assert not psutil.pid_exists(note["pid"]) and "vllm" not in sys.modules
    assert note["rank"] is None and note["generation_config"] == "vllm"

    assert sampled.shape == (68, 32) and len(sampled[:, 16:].unique(dim=0)) == 68
    assert sampled.max() < len(tokenizer) < tiny.VOCABULARY
    for row, opening in zip(sampled.tolist(), openings(tokenizer, 0), strict=False):
        assert row[: len(opening.ids)][:16] == opening.ids[:16]
        assert opening.is_chat or not np.isin(row[1:], tokenizer.all_special_ids).any()


def test_transformers_samples_what_vllm_cannot(vllm_note, run_settings, monkeypatch, caplog):
    expected = sampled_with("auto", run_settings)
    assert not vllm_note.exists()  # It is not worth starting for a CPU.
    monkeypatch.setenv("VLLM_STAND_IN_FAILS", "1")
    with pytest.raises(ValueError, match="vLLM could not sample: RuntimeError: no kernel"):
        sampled_with("vllm", run_settings)
    monkeypatch.setattr(writers.Writers, "_suits_vllm", lambda *_: True)
    tiny.same(sampled_with("auto", run_settings), expected)
    assert "no kernel for this model" in caplog.text
