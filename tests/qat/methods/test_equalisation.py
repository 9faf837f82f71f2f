"""Smoothing the channels of convolutional networks."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import qat
from qat.methods.equalisation import equalise
from qat.pipeline.placement import InPlace
from qat.structure.channels import scalable_channels
from tiny import close

SIZES = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [2, 2], "num_labels": 10}
NETWORKS = {
    "bottleneck": ("ResNet", {}),
    "basic": ("ResNet", {"layer_type": "basic"}),
    "grouped": ("RegNet", {"groups_width": 8, "layer_type": "x"}),
    "gated": ("RegNet", {"groups_width": 8, "layer_type": "y"}),
    "partly silu": ("ResNet", {"hidden_act": "silu"}),
}


def network(name, head="ForImageClassification"):
    torch.manual_seed(0)
    family, options = NETWORKS[name]
    config = getattr(transformers, f"{family}Config")(**SIZES, **options)
    return getattr(transformers, family + head)(config).eval()


def images(seed):
    pixels = torch.randn(8, 3, 32, 32, generator=torch.Generator().manual_seed(seed))
    return {"pixel_values": pixels}


@torch.no_grad()
def make_uneven(net):
    """Spread the norms' gains, as training does."""
    for norm in net.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.weight.mul_(torch.randn_like(norm.weight).exp())
            norm.bias.normal_(std=0.1)
    return net


@pytest.mark.parametrize("head", ["ForImageClassification", "Model"])
@pytest.mark.parametrize("name", NETWORKS)
def test_the_float_outputs_stay(name, head):
    original = make_uneven(network(name, head))
    net = copy.deepcopy(original)
    qat.prepare(net, qat.LayerSpec(input="int8:tensor"))
    equalise(net, [images(0)], InPlace(), 0.5)
    plain = copy.deepcopy(original)
    plain.load_state_dict(net.state_dict())
    for ours, expected in zip(*(m(**images(1)).values() for m in (plain, original)), strict=True):
        close(ours, expected, 1e-5)
    assert not all(map(torch.equal, plain.parameters(), original.parameters()))


@torch.no_grad()
def test_a_residual_stream_is_followed_into_the_next_block():
    net = network("bottleneck")
    names = {module: name.removeprefix("resnet.encoder.") for name, module in net.named_modules()}
    found = scalable_channels(net, lambda: net(**images(0)))
    stream = next(channels for channels in found if len(channels.norms) > 1)
    assert [names[norm].removesuffix(".normalization") for norm in stream.norms] == [
        "stages.0.layers.0.shortcut",
        "stages.0.layers.0.layer.2",
        "stages.0.layers.1.layer.2",
    ]
    assert [names[reader].removesuffix(".convolution") for reader in stream.readers] == [
        "stages.0.layers.1.layer.0",
        "stages.1.layers.0.shortcut",
        "stages.1.layers.0.layer.0",
    ]


def written_elsewhere(x):
    copied = torch.zeros(x.shape)
    copied[:] = x
    return copied


@pytest.mark.parametrize(
    "between, is_scalable",
    [
        (lambda x: F.max_pool2d(x + F.leaky_relu(x), 2), True),
        (F.relu6, False),
        (lambda x: x + 1, False),
        (lambda x: x + torch.ones(x.shape), False),
        (lambda x: x + x.flip(1), False),
        (lambda x: x + x.data, False),
        (lambda x: x.transpose(1, 2), False),
        (lambda x: x + written_elsewhere(x), False),
    ],
)
def test_only_what_commutes_is_passed(between, is_scalable):
    norm, reader = nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1)
    x = torch.ones(2, 4, 4, 4)
    found = scalable_channels(nn.ModuleList([norm, reader]), lambda: reader(between(norm(x))))
    assert bool(found) == is_scalable


@torch.no_grad()
def test_uneven_channels_lose_less_to_one_scale():
    original = network("bottleneck")
    for channels in scalable_channels(original, lambda: original(**images(0))):
        channels.scale(torch.randn_like(channels.norms[0].weight).exp())
    errors = []
    for strength in (0, 0.35):
        net = copy.deepcopy(original)
        qat.prepare(net, qat.LayerSpec("int8", "int8:tensor"))
        equalise(net, [images(0)], InPlace(), strength)
        errors.append((net(**images(1)).logits - original(**images(1)).logits).square().mean())
    assert errors[1] < 0.2 * errors[0]
    with pytest.raises(ValueError, match="rescaled the channels"):
        qat.reconstruct(net, [images(0)], original)
