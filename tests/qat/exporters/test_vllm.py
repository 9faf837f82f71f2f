"""What vLLM is given. `scripts/benchmarks/vllm_schemes.py` runs the same in vLLM itself."""

import json
import logging
import re
import runpy
import sys
from itertools import product
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import scipy.linalg
import torch
import transformers
from safetensors.torch import load_file

import qat
import tiny
from qat import LayerSpec, Plan
from qat.conversion.modes import quantized_layers
from qat.exporters import exporting, vllm
from qat.exporters.compressed_schemes import scheme_of
from qat.storage.compressed import decode, in_words
from qat.storage.pretrained import Pretrained
from qat.verification import vllm_worker
from tiny import close, same

INT4 = LayerSpec("int4g32")
WIDE = {"hidden_size": 128, "head_dim": 64}


def exported(path, plan, kind="llama", target="vllm", **config):
    net = tiny.model(kind, **config)
    qat.prepare(net, plan)
    exporting.adapt(net, target, share_scales=True)
    qat.calibrate_inputs(net, tiny.batches(1))
    qat.export(net, path, target)
    settings = json.loads((path / "config.json").read_text())["quantization_config"]
    return net, load_file(path / "model.safetensors"), settings


def listed(name, targets):
    return any(re.match(t[3:], name) if t.startswith("re:") else t == name for t in targets)


def within(tensors, place):
    own = (key for key in tensors if key.rpartition(".")[0] == place)
    return {key.rpartition(".")[2]: tensors[key] for key in own}


@pytest.mark.parametrize(
    "asked, target, inputs",
    [
        ("int8/int8", "vllm", "int8sym"),
        ("mxfp4/mxfp4", "vllm", "mxfp4:rceil"),
        ("fp8:128x128/fp8g128", "vllm", "fp8e4m3g128:fp32"),
        ("int8/int8", "compressed-tensors", "int8"),
        ("mxfp4/mxfp4", "compressed-tensors", "mxfp4:even"),
    ],
)
def test_inputs_are_rounded_as_the_runtime_rounds_them(asked, target, inputs, tmp_path):
    net = exported(tmp_path, LayerSpec(*asked.split("/")), target=target, **WIDE)[0]
    assert {layer.spec.input.desc for layer in quantized_layers(net).values()} == {inputs}


@pytest.mark.parametrize(
    "plan, kind, message",
    [
        ("w4a8", "llama", "would work is weight=int4g128:pos$"),
        (LayerSpec("int4g32", "int4g32"), "llama", "would work is weight=int4g32:pos$"),
        (LayerSpec("int4g128", "int8:tensor"), "llama", "would work is weight=int4g128:pos$"),
        (LayerSpec("fp8", "fp8g128"), "llama", "would work is .*input=fp8e4m3$"),
        (LayerSpec("int8:tensor"), "llama", "would work is weight=int8(:bf16)?$"),
        (LayerSpec("uint4:tensor"), "llama", "would work is weight=uint4(:bf16)?$"),
        (LayerSpec("fp8g32"), "llama", "would work is weight=fp8e4m3(:bf16)?$"),
        (LayerSpec("int8g32", "int8"), "llama", "would work is weight=int8(:bf16)?, input=int8sym"),
        (Plan([("q_proj", "w8a8"), ("self_attn", INT4)]), "llama", "joins .*k_proj.*one format"),
        (Plan([("up_proj", INT4)]), "llama", "joins .*gate_proj.*one format"),
        (LayerSpec("int4g32", kv="int8"), "llama", "use kv=fp8e4m3:tensor"),
        (Plan([("layers.0", LayerSpec("int8", kv="fp8:tensor"))]), "llama", "layers.1.* no `kv`"),
        (LayerSpec("int3"), "mixtral", "experts.*no kernel for; int4g32 would work"),
        (LayerSpec("int4g128", "fp8"), "mixtral", "must be multiples of 256"),
        (Plan([("embed_tokens", LayerSpec("uint4g32"))]), "qwen3", "int2, int4 or int8 weights"),
        (Plan([("embed_tokens", LayerSpec("int3g32"))]), "qwen3", "int2, int4 or int8 weights"),
        (Plan([("embed_tokens", INT4)]), "mixtral", "embedding, which it reads only for llama"),
        (LayerSpec("int4g32", rotation=32), "qwen2", "q_proj.*a rotation in a layer with a bias"),
        (Plan([("*", LayerSpec("int8", rotation=32))]), "llama", "rotate the input of lm_head"),
        (LayerSpec("fp8"), "mixtral", "experts.*no kernel for; give them fp8e4m3 inputs"),
    ],
)
def test_what_it_would_not_compute_is_refused(plan, kind, message):
    net = tiny.model(kind, **WIDE)
    qat.prepare(net, plan)
    exporting.adapt(net, "vllm", share_scales=True)
    with pytest.raises(ValueError, match=message):
        exporting.check(net, "vllm", None)


def test_problems_name_their_layers_and_the_nearest_spec():
    net = tiny.model(**WIDE)
    qat.prepare(net, Plan([("down_proj", LayerSpec("int4g32", "int8"))]))
    (problem,) = exporting.exporter_for("vllm").problems(net, None)
    assert problem.layers == tuple(quantized_layers(net)) and problem.nearest == INT4
    assert exporting.exporter_for("packed").problems(net, None) == []


def test_a_run_is_refused_before_it_begins(run_settings):
    with pytest.raises(ValueError, match="vllm cannot hold"):
        qat.train(**run_settings, weights="int4g32", inputs="int8", export="vllm")
    assert not Path(run_settings["output"]).exists()


def test_each_accepted_scheme_is_in_the_benchmark_and_each_way_out_is_accepted():
    def kind(spec):
        """Without what the stored codes and scales make irrelevant."""
        return re.sub(":(bf16|fp16|fp32|rceil|4over6|pos)|sym", "", str(spec.weight)), spec.input

    exporter = exporting.exporter_for("vllm")
    script = Path(__file__).parents[3] / "scripts/benchmarks/vllm_schemes.py"
    specs = (LayerSpec(*text.split("/")) for text in runpy.run_path(str(script))["LINEAR"])
    tried = {kind(exporter.as_served(spec)) for spec in specs}
    bases = [f"{u}int{n}" for u in ("", "u") for n in range(2, 9)] + ["int8sym", "fp8", "fp8e5m2"]
    spans = ("", "g16", "g32", "g64", "g128", "g256", ":tensor", ":128x128")
    formats = [base + span for base, span in product(bases, spans)]
    formats += ["mxfp4", "mxfp8", "mxfp4:rceil", "nvfp4", "nvfp4:4over6", "hif4", "q4_k", None]
    inputs = [f for f in formats if f is None or not re.match("u|int[23567]", f)]
    accepted = set()
    for weight, own in product(formats, inputs):
        nearest = vllm.nearest(exporter.as_served(LayerSpec(weight, own)))
        assert vllm.nearest(nearest) == nearest, (weight, own)
        accepted |= {kind(nearest)} if nearest.weight else set()
    assert accepted == tried


def test_the_other_target_still_takes_what_only_transformers_runs(tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        exported(tmp_path / "w4a8", LayerSpec("int4g32", "int8"), target="compressed-tensors")
    assert "for transformers alone" in caplog.text
    assert "vllm serve" not in (tmp_path / "w4a8/README.md").read_text()


def test_the_card_names_the_runtimes_that_compute_what_was_trained(tmp_path):
    for name, plan in (("it's both", INT4), ("one", LayerSpec("int4g32", rotation=32))):
        exported(tmp_path / name, plan)
    both, one = ((tmp_path / name / "README.md").read_text() for name in ("it's both", "one"))
    assert """vllm serve './it'"'"'s both'""" in both and "from_pretrained" in both
    assert "vllm serve ./one" in one and "from_pretrained" not in one


def test_a_quantized_head_is_a_target(tmp_path):
    _, tensors, settings = exported(tmp_path, Plan([("*", INT4)]))
    (group,) = settings["config_groups"].values()
    assert listed("lm_head", group["targets"]) and "lm_head.weight_packed" in tensors
    assert not json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"]


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "gpt_neox"])
def test_float_tensors_have_the_hubs_names_and_are_ignored(kind, tmp_path):
    tiny.model(kind).bfloat16().save_pretrained(tmp_path / "float")
    source = load_file(tmp_path / "float/model.safetensors")
    plan = Plan([("attention" if kind == "gpt_neox" else "self_attn", INT4)])
    _, tensors, settings = exported(tmp_path / "out", plan, kind)
    for name, tensor in source.items():
        if f"{name}_packed" not in tensors:
            same(tensors[name], tensor)
            is_linear = tensor.ndim == 2 and not re.search("embed_(in|tokens)", name)
            assert listed(name.removesuffix(".weight"), settings["ignore"]) or not is_linear, name
    assert {key.rpartition(".")[0] for key in tensors} == {k.rpartition(".")[0] for k in source}


@pytest.mark.parametrize("desc", ["uint4g32", "nvfp4/nvfp4", "fp8:tensor/fp8:tensor", "int8/int8"])
def test_experts_are_three_linears_each(desc, tmp_path):
    net, tensors, _ = exported(tmp_path, LayerSpec(*desc.split("/")), "mixtral")
    experts = net.model.layers[1].mlp.experts
    gate, up = experts.rounded("gate_up_proj", torch.bfloat16)[2].chunk(2)
    down = experts.rounded("down_proj", torch.bfloat16)[2]
    scheme = scheme_of(experts.spec.weight, experts.spec.input)
    for part, expected in (("w1", gate), ("w3", up), ("w2", down)):
        own = within(tensors, f"model.layers.1.block_sparse_moe.experts.2.{part}")
        same(decode(own, scheme, scheme.format).bfloat16(), expected)
        assert any(key.startswith("input") for key in own) == desc.startswith(("nvfp4", "fp8"))


@pytest.mark.parametrize(
    "kind, desc",
    [("mixtral", "int4g32"), ("mixtral", "fp8:tensor")]
    + [("qwen3_moe", desc) for desc in ("int3g32", "int8", "fp8", "mxfp4")],
)
def test_transformers_holds_the_trained_experts(kind, desc, tmp_path):
    plan = Plan([("self_attn", LayerSpec("int8g32")), ("experts", LayerSpec(desc))])
    net = exported(tmp_path, plan, kind, "compressed-tensors")[0]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for name in ("gate_up_proj", "down_proj"):
        expected = net.model.layers[1].mlp.experts.rounded(name, torch.bfloat16)
        same(getattr(theirs.model.layers[1].mlp.experts, name).data, expected)


def test_the_cache_gets_the_frozen_scales(tmp_path):
    net, tensors, settings = exported(tmp_path / "out", LayerSpec("int8", kv="fp8:tensor"))
    scheme = settings["kv_cache_scheme"]
    assert [scheme[k] for k in ("type", "num_bits", "strategy")] == ["float", 8, "tensor"]
    quantizer, x = net.model.layers[1].self_attn.kv_quantizer, 3 * torch.randn(2, 2, 9, 16)
    for name, ours in zip(("k_scale", "v_scale"), quantizer(x, x), strict=True):
        scale = tensors[f"model.layers.1.self_attn.{name}"]
        same((x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale, ours)

    qat.prepare(fresh := tiny.model(), LayerSpec("int8", kv="fp8:tensor"))
    with pytest.raises(ValueError, match="calibrate_inputs"):
        qat.export(fresh, tmp_path / "dynamic", "vllm")


def test_a_rotation_is_stored_as_its_matrix(tmp_path):
    net, tensors, settings = exported(tmp_path / "out", LayerSpec("int4g32", rotation=32))
    ((name, transform),) = settings["transform_config"]["config_groups"].items()
    assert (transform["type"], transform["head_dim"]) == ("random-hadamard", 32)
    place, x = "model.layers.0.mlp.down_proj", torch.randn(5, 128)
    matrix = tensors[f"{place}.{name}_input.weight"].float()
    same(matrix, torch.tensor(scipy.linalg.hadamard(32)).float())
    scheme = scheme_of(qat.QType("int4g32"), None)
    weight = decode(within(tensors, place), scheme, scheme.format).float()
    rotated = (x.view(-1, 32) @ matrix / 32**0.5).view_as(x)
    close(rotated @ weight.T, net.get_submodule(place)(x).detach(), 0.01)
    with pytest.raises(ValueError, match="transformers would skip"):
        qat.export(net, tmp_path / "other", "compressed-tensors")


@pytest.mark.parametrize("bits", [3, 5, 6, 7])
def test_words_are_read_with_or_without_padding(bits):
    def by_hand(values, each):
        """`each` codes to a word; None lets them run on."""
        count = -(-values.shape[1] // each) if each else -(-values.shape[1] * bits // 32)
        rows = []
        for row in (values.int() + 2 ** (bits - 1)).tolist():
            at = [i // each * 32 + i % each * bits if each else i * bits for i in range(len(row))]
            number = sum(code << place for code, place in zip(row, at, strict=True))
            rows.append([number >> 32 * word & 2**32 - 1 for word in range(count)])
        return torch.tensor(rows).int()

    values = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (40, 66), dtype=torch.int8)
    codes, zeros = values.split(64, 1)
    same(in_words(values, bits), by_hand(values, None))
    scheme = scheme_of(qat.QType(f"uint{bits}g32"), None)
    for each in (None, 32 // bits):
        tensors = {"weight_packed": by_hand(codes, each), "weight_scale": torch.ones(40, 2)}
        tensors["weight_zero_point"] = by_hand(zeros.T, each).T
        found = decode(tensors | {"weight_shape": torch.tensor([40, 64])}, scheme, scheme.format)
        same(found, codes.float() - zeros.float().repeat_interleave(32, 1))


@pytest.mark.parametrize(
    "spec, sentence",
    [
        (LayerSpec("mxfp4"), "On Blackwell, vLLM also rounds the inputs"),
        (LayerSpec("int8", "int8"), "On Blackwell, vLLM has no int8 product"),
        (LayerSpec("int4g128", "fp8"), "on Hopper only, and rounds their scales"),
        (LayerSpec("nvfp4", "nvfp4", rotation=32), "rotated nvfp4 with vLLM 0.36"),
    ],
)
def test_the_card_says_where_the_hardware_decides(spec, sentence, tmp_path):
    exported(tmp_path / "out", spec, **WIDE)
    assert sentence in (tmp_path / "out/README.md").read_text()


def test_groups_that_tensor_parallelism_would_cut_are_named_before_training():
    def limits(desc):
        net = tiny.model("qwen3_moe", moe_intermediate_size=768, **WIDE)
        qat.prepare(net, Plan([("experts", LayerSpec(desc))]))
        return exporting.exporter_for("vllm").limits(net.to("meta"), None)

    (sentence,) = limits("int4g128")
    assert re.search("size 4 or more.* 768 .*--enable-expert-parallel.*groups of 64", sentence)
    assert limits("int4g64") == []


def test_a_quantized_embedding_is_a_target_and_unties_the_head(tmp_path):
    net, tensors, settings = exported(tmp_path, Plan([("embed_tokens", INT4), ("mlp", INT4)]))
    (group,) = settings["config_groups"].values()
    assert {"Embedding", "model.embed_tokens"} < set(group["targets"])
    assert not json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"]
    scheme = scheme_of(qat.QType("int4g32"), None)
    table = decode(within(tensors, "model.embed_tokens"), scheme, scheme.format)
    same(table.bfloat16(), net.model.embed_tokens.rounded(dtype=torch.bfloat16))
    same(tensors["lm_head.weight"], net.lm_head.weight.detach().bfloat16())


@pytest.mark.parametrize(
    "plan, kind, skipped",
    [
        (LayerSpec("int4g32", rotation=32), "llama", "the rotations"),
        (Plan([("embed_tokens", INT4)]), "llama", "the quantized embedding"),
        (LayerSpec("mxfp4"), "qwen3_moe", "the MXFP4 experts"),
        (Plan([("*", INT4)]), "mixtral", "the quantized head"),
        (Plan([("*", INT4)]), "qwen3_moe", None),
    ],
)
def test_sglang_is_stopped_where_it_would_skip_a_part(plan, kind, skipped, tmp_path):
    settings = exported(tmp_path, plan, kind)[2]
    if skipped is None:
        assert "linear_fp8_config" not in settings
    else:  # It raises for any scheme but "static" and "dynamic", and quotes that.
        assert skipped in settings["linear_fp8_config"]["activation_scheme"]
        assert f"SGLang would skip {skipped}" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize(
    "spec, kind",
    [
        (LayerSpec("int4g32", rotation=32), "llama"),
        (LayerSpec("uint4g32"), "qwen3_moe"),
        (LayerSpec("nvfp4"), "qwen3_moe"),
        (LayerSpec("int8", "int8"), "qwen3_moe"),
    ],
)
def test_transformers_refuses_what_it_would_misread(spec, kind, tmp_path):
    exported(tmp_path, spec, kind)
    with pytest.raises(ValueError, match="for vLLM only"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_an_export_for_vllm_alone_is_still_a_source(tmp_path):
    net = exported(tmp_path, LayerSpec("uint4g32"), "qwen3_moe")[0]
    opened = Pretrained(str(tmp_path), False).open()
    expected = net.model.layers[1].mlp.experts.rounded("down_proj", torch.bfloat16)
    same(opened.model.layers[1].mlp.experts.down_proj.data.bfloat16(), expected)


def test_the_worker_asks_a_gpu_for_no_more_than_is_free(monkeypatch):
    runtime = MagicMock()
    runtime.current_platform.is_cpu.return_value = False
    runtime.current_platform.device_type = "cuda"
    runtime.LLM.return_value.generate.return_value = [MagicMock(prompt_logprobs=[None])]
    monkeypatch.setitem(sys.modules, "vllm", runtime)
    monkeypatch.setitem(sys.modules, "vllm.platforms", runtime)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (40, 80))
    request = {"path": "", "ids": [1], "top": 1, "text": None, "trust_remote_code": False}
    vllm_worker.answer(request)
    assert runtime.LLM.call_args.kwargs["gpu_memory_utilization"] == pytest.approx(0.45)
