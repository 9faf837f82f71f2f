"""An adapter's start, its fused rounding and gradients, and what it holds for backward."""

import copy

import pytest
import torch
from torch import nn

import qat
from qat.layers.adapter import Adapter
from qat.methods.compaction import compact_frozen
from qat.qtypes.blocks import layout_of
from qat.qtypes.kernels import slabs
from qat.qtypes.ops import quantize, straight_through
from tiny import close, same


def adapted_layer(desc, mode, **options):
    """Return a layer of several slabs, whose adapter has moved from its start."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(96, 48, bias=False)).bfloat16().float()
    qat.prepare(net, qat.LayerSpec(desc, **options))
    layer = net[0]
    if desc is not None and not layer.spec.weight.format.elementwise:
        fmt = layer.spec.weight.format
        blocks = layout_of(layer.weight.shape, fmt, -1).split(layer.weight.detach())
        layer.quantizer.block_ranges = 0.9 * fmt.rule.ranges(blocks, fmt)
    qat.add_adapters(net, mode, rank=3)
    for parameter in layer.quantizer.adapter.parameters():
        nn.init.normal_(parameter, std=0.05)
    return layer


def by_autograd(layer, x):
    """Compute the layer in plain torch, as the adapter's docstring defines it."""
    quantizer, adapter = layer.quantizer, layer.quantizer.adapter
    latent, ranges = layer.weight, quantizer.block_ranges
    if adapter.up is not None:
        latent = latent + adapter.up @ adapter.down
    if adapter.log_gain is not None:
        blocks = adapter.layout.split(latent) * adapter.log_gain.exp()
        latent = adapter.layout.join(blocks, latent.shape)
        ranges = ranges * adapter.log_gain.detach().exp()
    qtype = layer.spec.weight or qat.QType("none")
    rounded = quantize(latent, qtype, whole_range=quantizer.weight_range, block_ranges=ranges)
    return x @ straight_through(latent, rounded).T


def with_gradients(layer, x, y):
    trained = [parameter for parameter in layer.parameters() if parameter.requires_grad]
    return y, *torch.autograd.grad(y.square().sum(), [x, *trained])


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    monkeypatch.setattr(slabs, "_VALUES", 1000)
    monkeypatch.setattr("qat.layers.adapter._LEAST_FUSED_ON_CPU", 0)


@pytest.mark.parametrize("fastforward", [False, True])
@pytest.mark.parametrize(
    "desc, mode",
    [
        *((desc, "all") for desc in ("int4g32", "uint4g32", "int8")),
        *((desc, "scales") for desc in ("nvfp4:16x16", "q4_k")),
        *((desc, "lora") for desc in ("int4g32", "nvfp4", "fp8:tensor", None)),
    ],
)
def test_values_and_gradients_are_those_of_autograd(desc, mode, fastforward):
    layer = adapted_layer(desc, mode)
    qat.set_fastforward(layer, fastforward)
    x = torch.randn(5, 96, requires_grad=True)
    expected = with_gradients(layer, x, by_autograd(layer, x))
    for ours, theirs in zip(with_gradients(layer, x, layer(x)), expected, strict=True):
        close(ours, theirs)


@pytest.mark.parametrize("desc", ["int4g32", "nvfp4", "fp8:tensor", None])
def test_merging_changes_no_bit(desc):
    layer = adapted_layer(desc, "lora")
    x = torch.randn(5, 96)
    before = layer(x)
    qat.merge_adapters(layer)
    same(layer(x), before)


@pytest.mark.parametrize("mode", ["all", "lora"])
def test_backward_holds_no_copy_of_the_weight(mode):
    layer = adapted_layer("int4g32", mode)
    compact_frozen(layer, torch.bfloat16, torch.device("cpu"))
    own = {tensor.data_ptr() for tensor in (*layer.parameters(), *layer.buffers())}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        layer(torch.randn(5, 96, requires_grad=True))
    large = [tensor for tensor in saved if tensor.numel() >= layer.weight.numel()]
    assert large and all(tensor.data_ptr() in own for tensor in large)


@pytest.mark.parametrize(
    "desc, mode",
    [
        *((desc, "all") for desc in ("int4g32", "int8", "uint4g32", "q4_0")),
        ("int4g32", "scales"),
        ("nvfp4", "lora"),
    ],
)
def test_a_step_on_a_gpu_makes_three_passes_over_the_weight(desc, mode):
    pytest.importorskip("triton")
    from weight_passes import passes

    layer = adapted_layer(desc, mode)
    compact_frozen(layer, torch.bfloat16, torch.device("cpu"))
    x = torch.randn(5, 96, requires_grad=True)
    names = passes(lambda: with_gradients(layer, x, layer(x)), layer.weight)
    assert len(names) == 3 and all(name.endswith("_kernel") for name in names)


def test_lora_under_bf16_gives_gradients_near_those_in_fp32():
    layer = adapted_layer("int4g32", "lora")
    compact = copy.deepcopy(layer)
    assert compact_frozen(compact, torch.bfloat16, torch.device("cpu"))
    x = torch.randn(5, 96, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        y = compact(x)
    pairs = zip(with_gradients(compact, x, y), with_gradients(layer, x, layer(x)), strict=True)
    assert all((ours - theirs).norm() < 0.02 * theirs.norm() for ours, theirs in pairs)


def test_the_start_is_what_the_cpu_draws(device):
    torch.manual_seed(0)
    expected = torch.randn(4, 32) * 4**-0.5
    weight = torch.zeros(8, 32, device=device)
    torch.manual_seed(0)
    adapter = Adapter(weight, None, rank=4)
    assert adapter.down.device == weight.device
    same(adapter.down.cpu(), expected)


def test_the_start_is_drawn_on_the_cpu_whatever_the_default_device():
    weight = torch.zeros(8, 32)
    torch.manual_seed(0)
    expected = Adapter(weight, None, rank=4).down
    torch.manual_seed(0)
    with torch.device("meta"):
        same(Adapter(weight, None, rank=4).down, expected)


def test_a_meta_model_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    assert Adapter(torch.empty(8, 32, device="meta"), None, rank=4).down.is_meta
    same(torch.get_rng_state(), before)
