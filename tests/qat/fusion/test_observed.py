"""Policies for Bloom and Baichuan, and norms that are known by what they compute."""

import copy

import pytest
import torch
from torch import nn

import baichuan
import census
import qat
import tiny
from qat.structure.norms import form_of
from tiny import close


@pytest.mark.parametrize("layer", [baichuan.DecoderLayer, baichuan.BaichuanLayer])
def test_baichuan(layer):
    original = baichuan.Model(layer)
    (block, _), packed = qat.blocks(original), original.layers[0].self_attn.W_pack.weight
    assert torch.equal(block.attention().key.weight, packed[64:128])
    fused = copy.deepcopy(original)
    changed = set(qat.fuse(fused).changed.values())
    assert changed == {"baichuan_attention", "FusedRMSNorm", "FusedGatedMlp"}
    found, expected = fused(tiny.ids()), original(tiny.ids())
    close(found, expected, 1e-4)
    close(tiny.gradients(fused, found), tiny.gradients(original, expected), 1e-4)
    qat.unfuse(fused)
    qat.reshape(fused, tiny.batches(1))
    assert not torch.equal(fused.layers[0].self_attn.W_pack.weight, packed)
    close(fused(tiny.ids()), expected, 1e-4)


def test_bloom_generates_through_its_cache():
    net, options = tiny.model("bloom"), {"output_logits": True, "return_dict_in_generate": True}
    options |= {"attention_mask": (torch.arange(16) >= torch.tensor([[0], [6]])).long()}
    expected = net.generate(tiny.ids(), max_new_tokens=4, **options).logits
    assert "bloom_attention" in qat.fuse(net).changed.values()
    found = net.generate(tiny.ids(), max_new_tokens=4, **options).logits
    close(torch.stack(found), torch.stack(expected), 1e-4)


@pytest.mark.parametrize("kind", ["gemma3_text", "granite", "qwen3_next", "olmo3", "phi"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_norms_are_fused_in_unknown_families(kind, dtype):
    net = census.build(kind).to(dtype)
    expected, report = census.logits(net), qat.fuse(net)
    assert len(report.changed) >= 5 and report.left == {kind: "its family is unknown"}
    tiny.same(census.logits(net), expected)


class Odd(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.weight, self.eps, self.function = nn.Parameter(torch.ones(32)), 1e-5, function

    def forward(self, x):
        return self.weight * self.function(x.float()).to(x.dtype)


@pytest.mark.parametrize(
    "function, form",
    [
        (lambda x: x / (x.square().mean(-1, True) + 1e-5).sqrt(), "llama"),
        (lambda x: x / (x.square().mean(-1, True).sqrt() + 1e-5), None),
        (lambda x: x / (x.square().sum(-1, True) + 1e-5).sqrt(), None),
        (lambda x: (x - x.mean(-1, True)) / (x.var(-1, False, True) + 1e-5).sqrt(), None),
        (lambda x: x / (x.square().mean(1, True) + 1e-5).sqrt(), None),
    ],
)
def test_only_a_true_likeness_counts(function, form):
    assert form_of(Odd(function)) == form
