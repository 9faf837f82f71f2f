"""Spreading the latent weights that GPTQ has fitted."""

import pytest
import torch

import qat
import tiny
from qat import LayerSpec, Plan
from qat.conversion.modes import quantized_layers
from qat.qtypes.hadamard import rotate_channels


def fitted(kind, plan, dtype=torch.float32):
    model = tiny.model(kind).to(dtype)
    qat.prepare(model, plan)
    qat.initialise(model, tiny.batches(2))
    return model


@torch.no_grad()
def share_followed(model):
    """How much of a small random update shows in the rounded weights. A float model has 1."""
    generator, moved, wanted = torch.Generator().manual_seed(7), 0.0, 0.0
    for layer in quantized_layers(model).values():
        for name in layer.weight_names():
            weight, before = getattr(layer, name), layer.rounded(name)
            update = 5e-4 * torch.randn(weight.shape, generator=generator).sign()
            kept = weight.clone()
            weight += update
            change = layer.rounded(name) - before
            weight.copy_(kept)
            if layer.spec.rotation:
                update = rotate_channels(update, layer.spec.rotation)
            moved += float((change * update).sum())
            wanted += float(update.square().sum())
    return moved / wanted


@pytest.mark.parametrize(
    "kind, spec",
    [
        ("llama", LayerSpec("int4g32")),
        ("llama", LayerSpec("nvfp4", "nvfp4")),
        ("llama", LayerSpec("nvfp4:4over6")),
        ("llama", LayerSpec("nvfp4:16x16")),
        ("llama", LayerSpec("mxfp4", rotation=16)),
        ("llama", LayerSpec("hif4")),
        ("llama", LayerSpec("q4_1")),
        ("llama", LayerSpec("nf4")),
        ("gpt2", LayerSpec("uint4g32")),
        ("mixtral", LayerSpec("q4_0")),
    ],
    ids=str,
)
def test_rounded_weights_follow_small_updates_and_no_logit_changes(kind, spec):
    model = fitted(kind, spec)
    logits, stalled = tiny.logits(model), share_followed(model)
    qat.spread_latents(model)
    tiny.same(tiny.logits(model), logits)
    # With 4over6, a block keeps the choice of its scale only if many of its weights stay.
    least = 0.5 if spec.weight.format.four_over_six else 0.8
    assert stalled < 0.1 and least < share_followed(model) < 1.2


@pytest.mark.parametrize("spec", [LayerSpec("mxfp4"), LayerSpec("int4g32", rotation=16)], ids=str)
def test_no_logit_changes_in_bf16(spec):
    model = fitted("llama", spec, torch.bfloat16)
    logits, before = tiny.logits(model), model.model.layers[0].mlp.up_proj.weight.clone()
    qat.spread_latents(model)
    tiny.same(tiny.logits(model), logits)
    assert (model.model.layers[0].mlp.up_proj.weight != before).float().mean() > 0.5


@pytest.mark.parametrize("plan", ["q4_0", Plan({"*": LayerSpec("int4g32")})], ids=["both", "head"])
def test_a_tied_embedding_stays_what_it_was(plan):
    model = fitted("llama", plan)
    logits = tiny.logits(model)
    qat.spread_latents(model)
    tiny.same(tiny.logits(model), logits)


def test_weights_that_were_not_fitted_stay():
    model = tiny.model()
    qat.prepare(model, LayerSpec("int4g32"))
    qat.spread_latents(model)
    tiny.same(model.state_dict(), tiny.model().state_dict())
