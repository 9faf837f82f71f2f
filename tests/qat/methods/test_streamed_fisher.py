"""The Fisher information of a model that its device cannot hold, which runs a block at a time."""

from collections import Counter

import pytest
import torch

import qat
import tiny
from qat import LayerSpec, Plan
from qat.layers.linear import Projection
from qat.methods import fisher
from qat.pipeline import backward
from qat.pipeline.managed import placement_for_reading
from qat.pipeline.placement import InPlace

BATCHES = {3: tiny.ids(2, 16, seed=1), 5: tiny.ids(1, 9, seed=2), 8: tiny.ids(2, 16, seed=3)}
# With these, OPT has linear layers before and after its blocks. OLMo 2's read the stream itself.
MODELS = {"llama": {}, "olmo2": {}, "opt": {"word_embed_proj_dim": 32}}


def quantized(kind):
    """Return a model in which every linear layer is converted, and those layers."""
    net = tiny.model(kind, **MODELS[kind])
    names = [name for name, m in net.named_modules() if isinstance(m, torch.nn.Linear)]
    qat.prepare(net, Plan((f"^{name}", LayerSpec("int8", "int8")) for name in names))
    layers = [module for module in net.modules() if isinstance(module, Projection)]
    assert net.lm_head in layers
    return net, layers


def too_small_for(net):
    placement = placement_for_reading(torch.device("cpu"), 2**17)
    assert not placement.holds(net)
    return placement


def assert_same_sums(actual, expected, layers):
    assert actual.keys() == expected.keys() == set(layers)
    for layer in layers:
        tiny.same(actual[layer], expected[layer])


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("measure", [fisher.output_fisher, fisher.input_balance])
def test_the_sums_are_those_of_one_batch_at_a_time(kind, measure, monkeypatch):
    net, layers = quantized(kind)
    blockwise = measure(net, too_small_for(net), BATCHES, layers)
    assert_same_sums(blockwise, measure(net, InPlace(), BATCHES, layers), layers)
    monkeypatch.setattr(backward, "_cache_if_separable", lambda *_: None)
    assert_same_sums(blockwise, measure(net, too_small_for(net), BATCHES, layers), layers)


@pytest.mark.parametrize("batches_at_once, rounds", [(3, 1), (2, 2), (0, 3)])
def test_a_round_of_batches_loads_each_block_twice(batches_at_once, rounds, monkeypatch):
    net, layers = quantized("llama")
    batch_bytes = 3 * (2 * 16 * 64 * 4)  # Two blocks have three hidden states around them.
    monkeypatch.setattr(backward, "_ROUND_BYTES", batches_at_once * batch_bytes)
    placement = too_small_for(net)
    loaded = placement.loaded
    loads = Counter()

    def counting(block, **options):
        loads[block] += 1
        return loaded(block, **options)

    monkeypatch.setattr(placement, "loaded", counting)
    monkeypatch.setattr(placement, "whole", None)
    sums = fisher.output_fisher(net, placement, BATCHES, layers)
    first, second = net.model.layers
    # One more call of the first block shows what a block returns.
    assert loads == {first: 2 * rounds + 1, second: 2 * rounds}
    assert_same_sums(sums, fisher.output_fisher(net, InPlace(), BATCHES, layers), layers)


@pytest.mark.parametrize("block_at_a_time", [True, False])
def test_a_layer_that_feeds_every_block_gets_its_whole_gradient(block_at_a_time, monkeypatch):
    net, _ = quantized("llama")
    gain = net.model.gain = torch.nn.Linear(16, 16)
    rotary = net.model.rotary_emb
    rotary.register_forward_hook(lambda _, __, angles: (gain(angles[0]).tanh(), angles[1]))
    layers = [gain, net.model.layers[0].mlp.up_proj]
    expected = fisher.output_fisher(net, InPlace(), BATCHES, layers)
    placement = too_small_for(net)
    if block_at_a_time:
        monkeypatch.setattr(placement, "whole", None)
    else:
        monkeypatch.setattr(backward, "_cache_if_separable", lambda *_: None)
    sums = fisher.output_fisher(net, placement, BATCHES, layers)
    for layer in layers:
        tiny.close(sums[layer], expected[layer])


def test_each_listener_gets_each_batch_once():
    net, layers = quantized("opt")
    layers.append(net.get_input_embeddings())
    calls = Counter()
    gradients = Counter()

    def listen(layer, x):
        calls[layer] += 1
        return lambda grad: gradients.update([layer])

    fisher._backpropagate(net, too_small_for(net), BATCHES, dict.fromkeys(layers, listen))
    assert calls == gradients == dict.fromkeys(layers, len(BATCHES))
