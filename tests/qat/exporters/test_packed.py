import copy
import json
from functools import partial

import pytest
import torch
import transformers
from torch import nn

import qat
import tiny
from qat import LayerSpec, Plan
from qat.conversion.modes import quantized_layers
from qat.storage import packed
from tiny import close, same

MIXED = Plan(
    [
        ("embed_tokens", LayerSpec("int8")),
        ("lm_head", LayerSpec("int8")),
        ("mlp", LayerSpec("uint3g32", "int8", sparsity="2:4")),
        ("self_attn", LayerSpec("nvfp4", "nvfp4", kv="fp8:tensor", rotation=16)),
    ]
)


def trained(kind, plan):
    net = tiny.model(kind)
    qat.prepare(net, plan)
    qat.initialise(net, tiny.batches(1))
    qat.calibrate_inputs(net, tiny.batches(1))
    return net


@pytest.mark.parametrize(
    "kind, plan",
    [
        ("llama", MIXED),
        ("llama", Plan([("lm_head", LayerSpec("q4_0"))])),
        ("gpt2", LayerSpec("hif4", "hif4")),
        ("mixtral", LayerSpec("nvfp4")),
    ],
)
def test_both_ways_of_loading_give_identical_logits(kind, plan, tmp_path):
    net = trained(kind, plan)
    qat.export(net, tmp_path)
    for loaded in (qat.load(tmp_path), transformers.AutoModelForCausalLM.from_pretrained(tmp_path)):
        same(tiny.logits(loaded), tiny.logits(net))
        options = {"max_new_tokens": 3, "pad_token_id": 0}
        same(loaded.generate(tiny.ids(), **options), net.generate(tiny.ids(), **options))
        for name, layer in quantized_layers(loaded).items():
            held, before = (
                sum(t.nbytes for t in m.state_dict().values())
                for m in (layer, net.get_submodule(name))
            )
            assert held < before / 3


def test_hif4_takes_its_bits_and_exports_again(tmp_path):
    net = trained("llama", LayerSpec("hif4"))
    done = qat.export(net, tmp_path / "a")
    assert done.bits == 4.5 and "4.50 bits" in str(done)
    qat.export(qat.load(tmp_path / "a"), tmp_path / "b")
    same(tiny.logits(qat.load(tmp_path / "b")), tiny.logits(net))
    assert tiny.logits(qat.load(tmp_path / "b").bfloat16()).dtype == torch.bfloat16


def test_convolutions_and_torch_attention(tmp_path):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.attention = nn.Conv2d(6, 32, 3, groups=2), nn.MultiheadAttention(32, 2)

        def forward(self, x):
            x = self.conv(x).flatten(2).mT
            return self.attention(x, x, x)[0]

    net, x = Net().eval(), torch.randn(2, 6, 5, 5)
    qat.prepare(net, LayerSpec("mxfp4", "mxfp8"))
    qat.export(net, tmp_path)
    same(qat.load(tmp_path, Net())(x), net(x))


def test_nothing_is_overwritten_or_half_written(tmp_path, monkeypatch):
    net, path = trained("llama", LayerSpec("int4")), tmp_path / "out"
    qat.export(net, path)
    before = (path / "model.safetensors").read_bytes()
    with pytest.raises(ValueError, match="exists"):
        qat.export(net, path)
    with pytest.raises(ValueError, match="no export made"):
        qat.export(net, tmp_path, overwrite=True)
    net.model.layers[0].mlp.up_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"up_proj.*NaN"):
        qat.export(net, path, overwrite=True)
    assert (path / "model.safetensors").read_bytes() == before and list(tmp_path.iterdir()) == [
        path
    ]


def test_truncated_and_newer_files(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(packed, "VERSION", 99)
        later.setattr("qat.utils.shards.SHARD_BYTES", 60_000)
        qat.export(trained("llama", LayerSpec("int4")), tmp_path)
    for load in (qat.load, transformers.AutoModelForCausalLM.from_pretrained):
        with pytest.raises(ValueError, match="format version 99"):
            load(tmp_path)
    (tmp_path / "qat.json").write_text(json.dumps({"format": "qat-packed", "version": 1}))
    first = min(tmp_path.glob("*.safetensors"))
    first.write_bytes(first.read_bytes()[:-9])
    with pytest.raises(ValueError, match="truncated"):
        qat.load(tmp_path)


@pytest.mark.parametrize("target", ["packed", "compressed-tensors"])
def test_shards_open_as_one_file_does(target, tmp_path, monkeypatch):
    net = trained("llama", LayerSpec("int4g32:bf16"))
    qat.export(net, tmp_path / "one", target)
    monkeypatch.setattr("qat.utils.shards.SHARD_BYTES", 20_000)
    qat.export(net, tmp_path / "many", target)
    index = json.loads((tmp_path / "many/model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 2
    load = transformers.AutoModelForCausalLM.from_pretrained
    same(*(tiny.logits(load(tmp_path / name)) for name in ("one", "many")))
    if target == "packed":
        same(tiny.logits(qat.load(tmp_path / "many")), tiny.logits(net))


@pytest.mark.parametrize("places", ["auto", "cpu", "offloaded"])
@torch.no_grad()
def test_a_packed_model_takes_a_device_map(places, tmp_path):
    net, options = trained("llama", LayerSpec("nvfp4", "nvfp4")), {}
    qat.export(net, tmp_path / "packed")
    if places == "offloaded":
        parts = (
            "lm_head",
            "model.embed_tokens",
            "model.norm",
            "model.rotary_emb",
            "model.layers.0",
        )
        places = dict.fromkeys(parts, "cpu") | {"model.layers.1": "disk"}
        options = {"offload_folder": tmp_path / "offload"}
    load = transformers.AutoModelForCausalLM.from_pretrained
    loaded = load(tmp_path / "packed", device_map=places, **options)
    found = tiny.logits(loaded, tiny.ids().to(loaded.device)).cpu()
    close(found, tiny.logits(net), 0 if loaded.device.type == "cpu" else 0.2)


@pytest.mark.parametrize(
    "kind, spec",
    [
        ("llama", LayerSpec("q4_k", rotation=16)),
        ("gpt2", LayerSpec("uint3g32")),
        ("llama", LayerSpec("nvfp4", "fp16")),
    ],
)
def test_a_step_of_generation_multiplies_from_the_codes(kind, spec, tmp_path, monkeypatch):
    net, ids = trained(kind, spec), tiny.ids(3, 1)
    qat.export(net, tmp_path)
    loaded, step = qat.load(tmp_path), torch.no_grad()(partial(tiny.logits, tokens=ids))
    monkeypatch.delattr(qat.PackedTensor, "unpack")
    close(step(loaded), step(net), 1e-3 if spec.input else 1e-5)
    twin = copy.deepcopy(loaded)
    for buffer in loaded.buffers():  # a copy reads its own codes
        buffer.zero_()
    close(step(twin), step(net), 1e-3 if spec.input else 1e-5)
