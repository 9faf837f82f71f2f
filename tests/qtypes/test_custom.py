"""Formats that users define, and the two-level descriptors, against their definitions."""

import json
import pickle

import pytest
import torch
import transformers

import qat
import tiny
from samples import KINDS, assert_same_bits, awkward, forget_formats
from tiny import same

LEVELS = [-1, -0.6, -0.3, -0.1, 0, 0.15, 0.4, 1]


@pytest.fixture(autouse=True)
def _no_format_stays():
    yield
    forget_formats()


@pytest.mark.parametrize(
    "known, parts",
    [
        ("nvfp4", {"element": "e2m1", "block": 16, "scale": "e4m3", "second_level": "tensor"}),
        ("mxfp4:rceil", {"element": "e2m1", "scale": "e8m0", "rule": "rceil"}),
        ("int4g32", {"element": "int4"}),
        ("q4_k", {"element": "uint4", "rule": "minmax", "scale": "int6", "second_level": 8}),
        ("q4_1", {"element": "uint4", "rule": "minmax", "scale": "fp16"}),
    ],
)
def test_known_formats_can_be_put_together(known, parts):
    x = awkward("normal", (8, 256))
    custom = qat.register_format("mine", **parts)
    same(qat.fake_quantize(x, "Mine"), qat.fake_quantize(x, known))
    assert custom.bits == qat.QType(known).bits


def test_levels_are_taken_as_given():
    qat.register_format("mine", levels=reversed(LEVELS), block=16, scale="fp32")
    x = awkward("normal", (9, 16))
    levels = torch.tensor(LEVELS)
    scale = x.abs().amax(1, keepdim=True)
    nearest = levels[((x / scale)[..., None] - levels).abs().argmin(-1)]
    same(qat.fake_quantize(x, "mine"), nearest * scale)


@pytest.mark.parametrize(
    "parts",
    [
        {"levels": LEVELS, "block": 24, "scale": "e5m3", "second_level": "tensor"},
        {"levels": LEVELS, "scale": "e6m0", "rule": "rceil"},
        {"levels": LEVELS, "rule": "minmax", "scale": "int5", "second_level": 3},
        {"levels": [-3, -1, 1, 2, 5], "rule": "signed", "scale": "fp16"},
        {"levels": [-1.5, -0.5, 0.5, 1.5], "rule": "absmean", "block": "row"},
        {"element": "e3m1", "block": "tensor", "scale": "fp32"},
    ],
)
def test_kernels_and_packing_agree_with_the_reference(parts):
    custom = qat.register_format("mine", **parts)
    for kind in set(KINDS) - {"broken"}:
        x = awkward(kind, (5, 100)) / 2  # a scale must fit fp32
        expected = qat.fake_quantize(x, custom, backend="reference")
        assert expected.isfinite().all()
        assert_same_bits(qat.fake_quantize(x, custom, backend="cpu"), expected)
        same(qat.pack(x, custom).unpack(), expected)


@pytest.mark.parametrize("rules", [False, True])
def test_what_is_stored_carries_the_definition(rules, run_settings, tmp_path):
    spec = {"weight": "mine", "kv": "other"}
    plan = tmp_path / "plan.json"
    formats = {"mine": {"levels": LEVELS, "block": 16}, "other": {"element": "e3m3", "block": 8}}
    body = spec
    if rules:
        body = {"rules": [{"match": "layers", "spec": spec}]}
    plan.write_text(json.dumps({"formats": formats, **body}))
    metrics = qat.train(**run_settings, plan=str(plan), export="packed")
    assert metrics["trained"]["kl"] < metrics["rounded"]["kl"]
    run = tmp_path / "run"
    expected = tiny.logits(qat.load(run))
    pickled = pickle.dumps(qat.QType("mine:sr"))
    qat.Plan([("layers", qat.LayerSpec("mineg32"))]).save(plan)
    for reopen, folder in (
        (qat.load, run),
        (qat.load, run / "packed"),
        (transformers.AutoModelForCausalLM.from_pretrained, run / "packed"),
    ):
        forget_formats()
        same(tiny.logits(reopen(folder)), expected)
    forget_formats()
    assert pickle.loads(pickled).bits == 4
    forget_formats()
    assert len(qat.prepare(tiny.model(), plan).changed) == 14
    forget_formats()
    qat.register_format("mine", element="int4")
    with pytest.raises(ValueError, match="means another format"):
        qat.load(run)


@pytest.mark.parametrize(
    "name, parts, message",
    [
        ("nvfp4", {"element": "e2m1"}, "means another"),
        ("int4g32", {"element": "int4"}, "means another"),
        ("my:own", {"element": "int4"}, "letters"),
        ("mine", {}, "either levels or"),
        ("mine", {"levels": [1, 1, 2]}, "twice"),
        ("mine", {"levels": [0, float("nan")]}, "finite"),
        ("mine", {"element": "int4", "block": 0}, "a block holds"),
        ("mine", {"element": "int4", "scale": "int6"}, "second_level"),
        ("mine", {"element": "int4", "rule": "rceil"}, "the rule is"),
    ],
)
def test_bad_definitions(name, parts, message):
    with pytest.raises(ValueError, match=message):
        qat.register_format(name, **parts)


@pytest.mark.parametrize("off", [None, 3])
def test_two_levels_of_exponents_follow_their_definition(off):
    x = awkward("wide", (50, 4, 8)) * 2.0 ** torch.randint(-6, 1, (50, 4, 1))
    x[:10] *= 2**-14
    # An element is a sign and a 3-bit integer, whose top bit stands for the block's power of two.
    powers = x.abs().amax(-1, keepdim=True).log2().floor()
    powers = powers.maximum(powers.amax(1, keepdim=True) - 3)
    step = 2 ** (powers - 2).clamp(min=-(off or 127))
    desc = "e0m3K6k2B4b8"
    if off is not None:
        desc += f"off{off}"
    actual = qat.fake_quantize(x.flatten(1), desc)
    same(actual.view_as(x), (x / step).round().clamp(-7, 7) * step)
