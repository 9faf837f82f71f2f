"""The text that a model writes itself."""

import pytest
import torch

import tiny
from qat.data.sampling import sampled_text


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2", "gemma2"])
def test_each_token_is_the_one_that_the_whole_model_draws(kind, tokenizer):
    """By the inverse of its distribution, from a call without a cache."""
    net = tiny.model(kind)
    ids = sampled_text(net, tokenizer, 8, 24, seed=3)
    chances = torch.rand(8, 24, generator=torch.Generator().manual_seed(3))[:, 12:]
    scores = tiny.logits(net, ids)[:, 11:-1, : len(tokenizer)].detach()
    documents = torch.arange(8) % 3 < 2
    scores[..., tokenizer.all_special_ids] = -torch.inf
    drawn = (scores.softmax(-1).cumsum(-1) < chances[..., None]).sum(-1)
    assert (drawn == ids[:, 12:])[documents].float().mean() > 0.97
