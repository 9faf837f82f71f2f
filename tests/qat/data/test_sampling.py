"""The text that a model writes itself."""

import copy
import random

import numpy as np
import pytest
import torch

import tiny
from qat.data import sampling
from qat.data.sampling import sampled_text


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2", "gemma2"])
def test_each_token_is_the_one_that_the_whole_model_draws(kind, tokenizer):
    """By the inverse of its distribution, from a call without a cache."""
    net = tiny.model(kind)
    ids = sampled_text(net, tokenizer, 8, 24, seed=3)
    uniforms = [np.random.default_rng([3, row]).random(24, np.float32) for row in range(8)]
    chances = torch.from_numpy(np.stack(uniforms))[:, 12:]
    scores = tiny.logits(net, ids)[:, 11:-1, : len(tokenizer)].detach()
    documents = torch.arange(8) % 3 < 2
    scores[..., tokenizer.all_special_ids] = -torch.inf
    drawn = (scores.softmax(-1).cumsum(-1) < chances[..., None]).sum(-1)
    assert (drawn == ids[:, 12:])[documents].float().mean() > 0.97


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QAT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def sample(net, tokenizer):
    return sampled_text(net, tokenizer, 4, 16, seed=0)


def change_one_weight(net, tokenizer):
    net.lm_head.weight.data.view(-1)[1] += 1


def change_a_buffer(net, tokenizer):
    net.model.rotary_emb.inv_freq.mul_(0.5)


def change_the_config(net, tokenizer):
    net.config.num_hidden_layers = 1


def change_the_attention(net, tokenizer):
    net.set_attn_implementation("eager")


def change_the_dtype(net, tokenizer):
    net.bfloat16()


def add_a_word(net, tokenizer):
    tokenizer.add_tokens(["e "])


def make_a_token_special(net, tokenizer):
    tokenizer.add_special_tokens({"mask_token": tokenizer.convert_ids_to_tokens(100)})


def change_the_template(net, tokenizer):
    tokenizer.chat_template = "Now: " + tokenizer.chat_template


@pytest.mark.parametrize(
    "change",
    [
        change_one_weight,
        change_a_buffer,
        change_the_config,
        change_the_attention,
        change_the_dtype,
        add_a_word,
        make_a_token_special,
        change_the_template,
    ],
)
def test_whatever_decides_the_sample_is_in_its_key(change, tokenizer, cache):
    net, tokenizer = tiny.model().bfloat16().float(), copy.deepcopy(tokenizer)
    sample(net, tokenizer)
    change(net, tokenizer)
    sample(net, tokenizer)
    assert len(list(cache.iterdir())) == 2


def test_a_moved_model_finds_its_sample(tokenizer, cache, monkeypatch):
    net = tiny.model()
    first = sample(net, tokenizer)
    net.config.name_or_path = "elsewhere"
    monkeypatch.setattr(sampling, "generate", None)
    tiny.same(sample(net, tokenizer), first)


def test_a_hit_and_a_miss_leave_the_same_state(tokenizer, cache):
    """Dropout would draw from torch's generator, and make the text depend on it."""
    net = tiny.model("gpt2", resid_pdrop=0.5).train()
    torch_state, python_state = torch.get_rng_state(), random.getstate()
    cold = sample(net, tokenizer)
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert random.getstate() == python_state
    assert all(module.training for module in net.modules())
    for file in cache.iterdir():
        file.unlink()
    tiny.same(sample(net.eval(), tokenizer), cold)


@pytest.mark.parametrize(
    "damaged",
    [lambda raw: b"", lambda raw: raw[:-8], lambda raw: raw[:-64] + bytes(64)],
    ids=["empty", "cut", "zeroed"],
)
def test_a_damaged_cache_file_is_made_again(damaged, tokenizer, cache, monkeypatch):
    net = tiny.model()
    cold = sample(net, tokenizer).clone()
    (file,) = cache.iterdir()
    file.write_bytes(damaged(file.read_bytes()))
    tiny.same(sample(net, tokenizer), cold)
    monkeypatch.setattr(sampling, "generate", None)
    tiny.same(sample(net, tokenizer), cold)
