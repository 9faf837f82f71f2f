"""Exports as other programs read them."""

import subprocess
import sys

import gguf
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import qat
import tiny
from qat import LayerSpec, Plan
from qat.conversion.modes import quantized_layers
from qat.exporters import exporting
from tiny import close, same

PLANS = {
    **{
        d: LayerSpec(d)
        for d in ("int4g32", "uint4g32", "int3g32", "int8", "mxfp4", "mxfp8", "nvfp4", "fp8")
    },
    **{
        f"{d}-inputs": LayerSpec(d, d)
        for d in ("mxfp4", "nvfp4", "mxfp8", "fp8", "int8", "fp8:tensor")
    },
    "mixed": Plan(
        [
            ("mlp", LayerSpec("nvfp4")),
            ("o_proj", LayerSpec("fp8")),
            ("layers.1", LayerSpec("int4g32")),
        ]
    ),
    "head": Plan([("*", LayerSpec("int8"))]),
}
STOCK = """
import pathlib, sys, torch, transformers
from safetensors.torch import load_file, save_file
root = pathlib.Path(sys.argv[1])
ids = load_file(root / "ids.safetensors")["ids"]
for folder in filter(pathlib.Path.is_dir, root.iterdir()):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    except RuntimeError:
        assert folder.name == "packed"
        continue
    found = {"logits": model(ids).logits.detach()}
    found |= {k: v.clone() for k, v in model.state_dict().items() if k.endswith("weight")}
    save_file(found, folder / "found.safetensors")
assert "qat" not in sys.modules
"""
IDS = tiny.ids(32, 32)


def trained(plan, target, kind="llama", **config):
    """With searched scales and a merged LoRA."""
    net = tiny.model(kind, **config)
    qat.prepare(net, plan)
    exporting.adapt(net, target, share_scales=True)
    qat.initialise(net, tiny.batches(1))
    qat.calibrate_inputs(net, tiny.batches(1))
    qat.add_adapters(net, "lora", rank=2)
    qat.lm_loss(net, tiny.ids()).backward()
    torch.optim.Adam([p for p in net.parameters() if p.requires_grad], 3e-3).step()
    qat.merge_adapters(net)
    return net


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    root, nets = tmp_path_factory.mktemp("exports"), {}
    for name, plan in PLANS.items():
        nets[name] = trained(plan, "compressed-tensors")
        qat.export(nets[name], root / name, "compressed-tensors")
    qat.export(nets["nvfp4"], root / "packed")
    save_file({"ids": IDS}, root / "ids.safetensors")
    done = subprocess.run(
        [sys.executable, "-c", STOCK, root], capture_output=True, text=True, cwd=root
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return root, nets


def kl_to_float(logits):
    expected = tiny.logits(tiny.model(), IDS).log_softmax(-1)
    return float(
        (expected.exp() * (expected - logits.float().log_softmax(-1))).sum(-1).mean().detach()
    )


@pytest.mark.xdist_group("stock")
@pytest.mark.parametrize("name", PLANS)
def test_stock_transformers_holds_our_weights(stock, name):
    net, found = stock[1][name], load_file(stock[0] / name / "found.safetensors")
    plain = transformers.AutoModelForCausalLM.from_config(net.config, dtype=torch.bfloat16).eval()
    plain.lm_head.weight = torch.nn.Parameter(plain.lm_head.weight.detach().clone())
    plain.load_state_dict(net.state_dict(), strict=False)
    for path, layer in quantized_layers(net).items():
        same(found[f"{path}.weight"], layer.rounded().bfloat16())
        plain.get_submodule(path).weight.data = layer.rounded().bfloat16()
    if name.endswith("inputs"):
        assert kl_to_float(found["logits"]) == pytest.approx(
            kl_to_float(tiny.logits(net, IDS)), rel=0.05
        )
    else:
        same(found["logits"], tiny.logits(plain, IDS))


@pytest.mark.xdist_group("stock")
def test_without_qat_a_packed_checkpoint_fails_to_load(stock):
    assert not (stock[0] / "packed/found.safetensors").exists()


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("desc", ["q4_0", "q8_0", "mxfp4"])
def test_gguf_reads_back_through_transformers(kind, desc, tokenizer, tmp_path):
    # That reader takes a head of Qwen 3 to be 128 wide.
    changes = {"qwen2": {"use_sliding_window": False}, "qwen3": {"head_dim": 128}}
    net = trained(LayerSpec(desc), "gguf", kind, **changes.get(kind, {}))
    done = qat.export(net, tmp_path / "m.gguf", "gguf", tokenizer=tokenizer)
    assert done.bits == qat.QType(desc).bits
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file="m.gguf", dtype=torch.float32
    )
    close(tiny.logits(theirs), tiny.logits(net))


def test_mistral_is_written_as_a_llama_that_stops_at_its_window(tokenizer, tmp_path):
    net = trained(LayerSpec("q4_0"), "gguf", "mistral", sliding_window=24)
    net.config.name_or_path = "mine"  # transformers' reader refuses a file named after Mistral
    qat.export(net, tmp_path / "m.gguf", "gguf", tokenizer=tokenizer)
    fields = gguf.GGUFReader(tmp_path / "m.gguf").fields
    assert fields["llama.context_length"].contents() == 24
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file="m.gguf", dtype=torch.float32
    )
    close(tiny.logits(theirs), tiny.logits(net))


def test_gguf_holds_nvfp4s_scale_and_the_tokenizer(tokenizer, tmp_path):
    net = trained(LayerSpec("nvfp4"), "gguf")
    qat.export(net, tmp_path / "m.gguf", "gguf", tokenizer=tokenizer)
    reader = gguf.GGUFReader(tmp_path / "m.gguf")
    tensors = {t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in reader.tensors}
    found = tensors["blk.1.ffn_up.weight"] * tensors["blk.1.ffn_up.scale"]
    close(found, net.model.layers[1].mlp.up_proj.rounded(), 1e-6)
    assert "output.weight" not in tensors
    assert reader.fields["tokenizer.chat_template"].contents() == tiny.CHAT_TEMPLATE
    assert reader.fields["tokenizer.ggml.pre"].contents() == "gpt-2"
    assert len(reader.fields["tokenizer.ggml.tokens"].contents()) == tiny.VOCABULARY


@pytest.mark.parametrize(
    "target, spec, message",
    [
        (
            "compressed-tensors",
            LayerSpec("hif4"),
            r"q_proj and 13 more.*would work is weight=nvfp4",
        ),
        ("compressed-tensors", LayerSpec("mxfp4", "mxfp4"), "input=mxfp4:even"),
        ("compressed-tensors", LayerSpec("int4g128"), "q_proj and 11 more: a width of 64"),
        ("compressed-tensors", LayerSpec("int8", sparsity=0.5), "sparsity=0.5; the nearest"),
        ("compressed-tensors", LayerSpec("nvfp4", "nvfp4"), "dynamic input scale"),
        ("compressed-tensors", LayerSpec("int8", kv="fp8"), "keys and values"),
        ("gguf", LayerSpec("int4g32", rotation=16), "rotation=16.*would work is weight=q4_0"),
        ("packed", LayerSpec("nvfp4:sr"), "would work is weight=nvfp4"),
        ("tflite", LayerSpec("int8"), "choose from packed"),
    ],
)
def test_refusals_name_the_layer_and_the_way_out(target, spec, message, tmp_path):
    net = tiny.model()
    qat.prepare(net, spec)
    with pytest.raises(ValueError, match=message):
        qat.export(net, tmp_path / "out", target)
    assert not list(tmp_path.iterdir())


def test_a_missing_library_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    for module in ("exporter", "blocks"):
        monkeypatch.delitem(sys.modules, f"qat.exporters.gguf.{module}", raising=False)
    with pytest.raises(ValueError, match="pip install gguf"):
        exporting.exporter_for("gguf")
