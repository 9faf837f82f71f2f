import json

import pytest
import torch
import transformers
from torch import nn

import launching
import qat
import tiny
import workers
from qat.conversion.modes import quantized_layers
from tiny import same

SPEC = qat.LayerSpec("nvfp4", "nvfp4", "mxfp8")


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert", "mixtral", "t5"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_round_trip(kind, dtype, tmp_path):
    net = tiny.model(kind).to(dtype)
    qat.prepare(net, SPEC)
    qat.calibrate_inputs(net, [{"input_ids": tiny.ids(), "labels": tiny.ids()}])
    qat.save(net, tmp_path)
    loaded = qat.load(tmp_path)
    assert not loaded.training and repr(loaded) == repr(net)
    assert len(list(loaded.parameters())) == len(list(net.parameters()))
    same(tiny.logits(loaded), tiny.logits(net))


def test_any_module_loads_into_its_float_twin(tmp_path):
    def build():
        return nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(8, 4))

    net, x = build(), torch.randn(2, 3, 3, 3)
    qat.prepare(net, SPEC)
    qat.save(net, tmp_path)
    same(qat.load(tmp_path, build())(x), net(x))
    with pytest.raises(ValueError, match="pass a float one"):
        qat.load(tmp_path)


def test_strict_loading_works_before_and_after_calibration():
    fresh, calibrated = tiny.model(), tiny.model()
    for net in (fresh, calibrated):
        qat.prepare(net, qat.LayerSpec("nvfp4", "nvfp4", kv="fp8:tensor"))
    before = tiny.logits(fresh)
    qat.calibrate_inputs(calibrated, tiny.batches())
    qat.initialise(calibrated, tiny.batches())
    fresh.load_state_dict(calibrated.state_dict())
    same(tiny.logits(fresh), tiny.logits(calibrated))
    fresh.load_state_dict(tiny.model().state_dict())
    same(tiny.logits(fresh), before)


def test_strict_loading_works_in_the_middle_of_training():
    trained, fresh = tiny.model(), tiny.model()
    for net in (trained, fresh):
        qat.prepare(net, SPEC)
    qat.initialise(trained, tiny.batches(1))
    for net in (trained, fresh):
        qat.add_adapters(net, "lora", rank=2)
    qat.lm_loss(trained, tiny.ids()).backward()
    torch.optim.Adam([p for p in trained.parameters() if p.requires_grad], 1e-2).step()
    fresh.load_state_dict(trained.state_dict())
    same(tiny.logits(fresh), tiny.logits(trained))


def test_a_fresh_process_gives_the_same_logits(tmp_path):
    net = tiny.model()
    qat.prepare(net, SPEC)
    qat.initialise(net, tiny.batches(1))
    qat.save(net, tmp_path / "saved")
    qat.export(net, tmp_path / "packed")
    for name in ("saved", "packed"):
        launching.run(1, workers.save_logits, tmp_path / name)
        same(torch.load(tmp_path / name / "logits.pt"), tiny.logits(net))


def test_damaged_newer_and_misused_folders(tmp_path):
    net = tiny.model()
    qat.prepare(net, SPEC)
    qat.save(net, tmp_path)
    with pytest.raises(OSError):  # and not a float model in silence
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    weights, manifest = tmp_path / "qat.safetensors", tmp_path / "qat.json"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ValueError, match="truncated"):
        qat.load(tmp_path)
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(ValueError, match="upgrade"):
        qat.load(tmp_path)
    with pytest.raises(ValueError, match=r"no qat\.json"):
        qat.load(tmp_path / "missing")


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_each_weight_takes_the_least_room_that_gives_it_back(kind, tmp_path):
    def saved_size(net):
        qat.save(net, tmp_path)
        same(qat.load(tmp_path).state_dict(), net.state_dict())
        return (tmp_path / "qat.safetensors").stat().st_size

    net = tiny.model(kind)
    qat.prepare(net, qat.LayerSpec("mxfp4"))
    wide = saved_size(net)
    narrow = saved_size(net.bfloat16().float())
    for layer in quantized_layers(net).values():
        for name in layer.weight_names():
            getattr(layer, name).data = layer.rounded(name).contiguous()
    assert saved_size(net) < 0.7 * narrow < 0.4 * wide
