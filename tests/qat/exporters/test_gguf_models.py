"""GGUF files as `gguf`, transformers and llama.cpp read them."""

import os
import re
import subprocess
from itertools import cycle, islice

import gguf
import pytest
import torch
import transformers

import for_gguf
import qat
import tiny
from for_gguf import CONFIGS, exported, fields, needs_llama_cpp
from qat import LayerSpec, Plan
from qat.conversion.mixes import MIXES, column_runs, mix_formats
from qat.conversion.modes import quantized_layers
from qat.conversion.prepare import plan_of
from qat.exporters import exporting
from qat.exporters.gguf import llama_cpp
from qat.exporters.gguf.blocks import LAYOUTS, as_blocks, kind_of
from qat.exporters.gguf.exporter import Gguf
from qat.exporters.gguf.tensors import tensors_of
from tiny import close, same

PLAIN = [desc for desc in LAYOUTS if desc != "nvfp4"]
BIASES = {"attention_bias": True, "mlp_bias": True}
# The others always have biases, or never; or they are refused with them.
GEMMA4_SMALL = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4_SMALL |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_SMALL |= {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": tiny.VOCABULARY}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
GEMMA4_EXPERTS |= {"moe_intermediate_size": 256, "final_logit_softcapping": 3.0}
GEMMA4_EXPERTS |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
CASES = {kind: (kind, {}) for kind in CONFIGS} | {
    "llama-biases": ("llama", BIASES),
    "granite-biases": ("granite", BIASES),
    "gemma4_text-shared-keys": ("gemma4_text", GEMMA4_SMALL),
    "gemma4_text-experts": ("gemma4_text", GEMMA4_EXPERTS),
}
MODELS = list(CASES.values())
MODEL_IDS = list(CASES)
WHOLLY_NVFP4 = ["llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"]
WHOLLY_NVFP4 += ["qwen3_5_text", "qwen3_5_moe_text", "gemma4_text"]


def error_in_llama_cpp(net, path):
    """For each token, relative to the size of its logits."""
    ids, theirs = llama_cpp.logits(path, for_gguf.TEXT)
    ours = tiny.logits(net, ids[None])[0].detach()
    return (theirs - ours).norm(dim=-1) / ours.norm(dim=-1)


def assert_agrees(net, folder, tokenizer):
    """Within what 8-bit activations cost, which may also send a token to another expert."""
    error = error_in_llama_cpp(net, exported(net, folder, tokenizer))
    assert error.quantile(0.9) < 0.05


@pytest.mark.parametrize("desc", PLAIN)
def test_ggufs_dequantizer_gives_our_values(desc):
    torch.manual_seed(0)
    x = (
        torch.randn(12, 512)
        * torch.logspace(-6, 1, 12)[:, None]
        * torch.rand(32).repeat_interleave(16)
    )
    x[1], x[5], x[6, 7], x[8] = 0, x[5].abs(), 40, -x[8].abs()
    found = gguf.dequantize(as_blocks(qat.pack(x, desc)).numpy(), kind_of(qat.QType(desc)))
    same(torch.tensor(found), qat.fake_quantize(x, desc))


def test_the_file_holds_the_trained_weights_of_every_format(tokenizer, tmp_path):
    net = for_gguf.model("qwen3", num_hidden_layers=2)
    layers = qat.prepare(net, LayerSpec("q8_0")).changed
    qat.prepare(net, plan_of(dict(zip(layers, LAYOUTS, strict=True))))
    qat.initialise(net, tiny.batches(1))
    qat.add_adapters(net, "lora", rank=2)
    qat.lm_loss(net, tiny.ids()).backward()
    torch.optim.Adam([p for p in net.parameters() if p.requires_grad], 3e-3).step()
    qat.merge_adapters(net)
    written = {t.name: t for t in gguf.GGUFReader(exported(net, tmp_path, tokenizer)).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
    for name, layer in quantized_layers(net).items():
        tensor = written[f"{names.get_name(name)}.weight"]
        assert tensor.tensor_type.name.lower() == layer.spec.weight.desc
        found = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if scale := written.get(f"{names.get_name(name)}.scale"):
            close(found * float(scale.data[0]), layer.rounded(), 1e-6)
        else:
            same(found, layer.rounded())


@pytest.mark.parametrize(
    "kind, changes",
    [
        ("llama", {}),
        ("mistral", {}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 128}),  # that reader takes these sizes for granted
        ("phi3", {}),
    ],
)
def test_transformers_reads_a_mix_back(kind, changes, tokenizer, tmp_path):
    net = for_gguf.model(kind, **changes)
    qat.prepare(net, "q3_k_m")
    net.config.name_or_path = "mine"  # it refuses a file named after Mistral
    path = exported(net, tmp_path, tokenizer)
    assert fields(path)["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q3_K_M
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file=path.name, dtype=torch.float32
    )
    close(tiny.logits(theirs), tiny.logits(net))


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


YARN = rope("yarn", factor=4.0, original_max_position_embeddings=128)
LONG = {"long_factor": [3.0] * 24, "short_factor": torch.linspace(1, 2, 24).tolist()}
VARIANTS = {
    "yarn": ("qwen2", YARN),
    "yarn-neighbours": ("llama", YARN),
    "yarn-gain": ("qwen3", rope("yarn", **YARN["rope_parameters"] | {"attention_factor": 1.5})),
    "linear": ("qwen2", rope("linear", factor=3.0)),
    "llama3": (
        "llama",
        rope(
            "llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=64,
        ),
    ),
    "longrope": (
        "phi3",
        {"original_max_position_embeddings": 256, "max_position_embeddings": 2048}
        | rope("longrope", partial_rotary_factor=0.75, **LONG),
    ),
    "gemma3-linear": (
        "gemma3_text",
        {
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e3},
                "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            }
        },
    ),
    "narrow-heads": ("qwen2", {"head_dim": 32}),
    "qwen3_5_text-unshared-keys": ("qwen3_5_text", {"linear_num_key_heads": 4}),
    "qwen3_5_text-three-values": ("qwen3_5_text", {"linear_num_value_heads": 6}),
    "qwen3_5_text-yarn": ("qwen3_5_text", YARN),
    "granitemoehybrid-dense": (
        "granitemoehybrid",
        {"num_local_experts": 0, "position_embedding_type": "rope"},
    ),
    "granitemoehybrid-attention-only": (
        "granitemoehybrid",
        {"num_local_experts": 0, "position_embedding_type": "rope"}
        | {"layer_types": ["full_attention"] * 2},
    ),
}


@needs_llama_cpp
@pytest.mark.parametrize(
    "kind, changes", [*MODELS, *VARIANTS.values()], ids=[*MODEL_IDS, *VARIANTS]
)
def test_llama_cpp_computes_the_float_model(kind, changes, tokenizer, tmp_path):
    """No activation is rounded to 8 bits then, so the bound is tight."""
    net = for_gguf.model(kind, **changes)
    Gguf().write(net, tmp_path / "m.gguf", tokenizer)
    assert error_in_llama_cpp(net, tmp_path / "m.gguf").quantile(0.95) < 3e-3


@needs_llama_cpp
@pytest.mark.parametrize("index", range(len(MODELS)), ids=MODEL_IDS)
def test_llama_cpp_computes_the_quantized_model(index, tokenizer, tmp_path):
    """The formats take turns over the layers. QAT_EVERY_FORMAT=1 also gives each a whole model."""
    kind, changes = MODELS[index]
    net = for_gguf.model(kind, **changes)
    layers = mix_formats("q8_0", net)
    reordered = dict.fromkeys(column_runs(net), "q5_1")  # No super-block fits one of their heads.
    turns = dict(zip(layers, islice(cycle(PLAIN), index, None), strict=False))
    turns["lm_head"] = next(iter(turns.values()))
    whole = [dict.fromkeys(layers, desc) for desc in PLAIN if os.environ.get("QAT_EVERY_FORMAT")]
    for formats in (turns, *whole):
        qat.prepare(net := for_gguf.model(kind, **changes), plan_of(formats | reordered))
        assert_agrees(net, tmp_path, tokenizer)


@needs_llama_cpp
@pytest.mark.parametrize("kind, changes", MODELS, ids=MODEL_IDS)
def test_nvfp4_runs_wherever_it_is_not_refused(kind, changes, tokenizer, tmp_path):
    qat.prepare(net := for_gguf.model(kind, **changes), LayerSpec("nvfp4"))
    if changes or kind not in WHOLLY_NVFP4:
        with pytest.raises(ValueError, match=r"no tensor scale for (?!\S+\.(self_)?attn\.)"):
            exporting.check(net, "gguf", tokenizer)
        others = [name for name in quantized_layers(net) if "attn." not in name]
        qat.prepare(net, plan_of(dict.fromkeys(others, "iq4_nl")))
    assert_agrees(net, tmp_path, tokenizer)


@needs_llama_cpp
def test_a_tower_that_llama_cpp_cannot_run_is_left_behind(tokenizer, tmp_path, caplog):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(
        text_config=CONFIGS["gemma3_text"], vision_config=sizes, mm_tokens_per_image=4
    )
    net = for_gguf.randomised(transformers.AutoModelForCausalLM.from_config(config))
    qat.prepare(net, "q4_k_m")
    assert_agrees(net, tmp_path, tokenizer)
    assert re.search("language model only.*intermediate_size is 32", caplog.text)
    assert not list(tmp_path.glob("mmproj*"))


@needs_llama_cpp
def test_llama_cpp_s_own_error_is_passed_on(tmp_path):
    (tmp_path / "m.gguf").write_bytes(b"GGUF, but only so far")
    with pytest.raises(ValueError, match=r"llama-tokenize failed: .*gguf"):
        llama_cpp.logits(tmp_path / "m.gguf", "a")


@pytest.mark.parametrize(
    "kind, changes, plan, message",
    [
        ("qwen3", {"attention_bias": True}, "q8_0", "attention_bias is True"),
        ("qwen3_moe", {"attention_bias": True}, "q8_0", "attention_bias is True"),
        ("gemma2", {"attention_bias": True}, "q8_0", "attention_bias is True"),
        ("smollm3", {"mlp_bias": True}, "q8_0", "mlp_bias is True"),
        ("smollm3", {"no_rope_layer_interval": 2}, "q8_0", "no_rope_layers"),
        ("qwen3_moe", {"norm_topk_prob": False}, "q8_0", "norm_topk_prob is False"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "q8_0", "mlp_only_layers"),
        ("gemma2", {"query_pre_attn_scalar": 48}, "q8_0", "is 48, and llama.cpp needs 64"),
        ("gemma2", {"attn_logit_softcapping": None}, "q8_0", "needs a number"),
        ("gemma2", {"tie_word_embeddings": False}, "q8_0", "embedding for its head"),
        ("gemma3_text", {"layer_types": ["full_attention", "sliding_attention"]}, "q8_0", "evenly"),
        ("phi3", {"head_dim": 32}, "q8_0", "128 wide together"),
        ("gpt2", {"activation_function": "relu"}, "q8_0", "activation is relu"),
        ("llama", rope("dynamic", factor=2.0), "q8_0", "type 'dynamic'"),
        ("qwen2", rope("yarn", **YARN["rope_parameters"], beta_fast=16), "q8_0", "beta_fast is 16"),
        ("llama", {"mlp_bias": True}, LayerSpec("nvfp4"), "gate_proj with its bias"),
        ("llama", {}, Plan([("lm_head", LayerSpec("nvfp4"))]), "no tensor scale for lm_head"),
        ("llama", {"intermediate_size": 96}, LayerSpec("q4_k"), "down_proj: a width of 96.*q4_k_m"),
        ("mixtral", {"intermediate_size": 96}, LayerSpec("q4_k"), "experts: a width of 96"),
        ("llama", {}, LayerSpec("int4g32", rotation=16), "rotation=16.*would work is weight=q4_0"),
        ("qwen3_5_text", {}, LayerSpec("q4_k"), "out_proj: q4_k, whose blocks of 256 would be cut"),
        ("qwen3_5_text", {"linear_value_head_dim": 32}, "q8_0", "linear_value_head_dim is 32"),
        ("qwen3_5_text", {"layer_types": ["full_attention", "linear_attention"]}, "q8_0", "evenly"),
        ("qwen3_5_text", rope("default", mrope_section=[4, 2, 2]), "q8_0", "mrope_section"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "q8_0", "not causal"),
        ("gemma4_text", GEMMA4_SMALL | {"num_kv_shared_layers": 1}, "q8_0", "last two blocks"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "q8_0", "swiglu_limit is 5.0"),
        ("glm4_moe", {"n_group": 2}, "q8_0", "n_group is 2"),
        ("lfm2", {"conv_bias": True}, "q8_0", "conv_bias is True"),
        ("granitemoehybrid", {"time_step_limit": (0.0, 1.0)}, "q8_0", "time_step_limit"),
        ("llama", {"vocab_size": 100}, "q8_0", "embedding 100 rows"),
    ],
)
def test_what_llama_cpp_cannot_run_is_refused_from_shapes(kind, changes, plan, message, tokenizer):
    with torch.device("meta"):
        net = transformers.AutoModelForCausalLM.from_config(for_gguf.config(kind, **changes))
    qat.prepare(net, plan)
    with pytest.raises(ValueError, match=message):
        exporting.check(net, "gguf", tokenizer)


def test_gpt_oss_is_warned_of_where_llama_cpp_rounds_yarn(tokenizer, caplog):
    for truncate in (True, False):
        net = for_gguf.model("gpt_oss", rope_parameters=for_gguf.YARN | {"truncate": truncate})
        qat.prepare(net, "mxfp4_moe")
        exporting.check(net, "gguf", tokenizer)
        assert ("YaRN's ramp" in caplog.text) == (not truncate)
    formats = {name: str(layer.spec.weight) for name, layer in quantized_layers(net).items()}
    assert formats["model.layers.0.mlp.experts"] == "mxfp4"
    assert formats["model.layers.0.self_attn.q_proj"] == formats["lm_head"] == "q8_0"


def test_a_mix_covers_both_embeddings_of_gemma_4():
    formats = mix_formats(
        "q4_k_m", for_gguf.model("gemma4_text", **GEMMA4_SMALL | {"tie_word_embeddings": False})
    )
    assert formats["model.embed_tokens"] == "q4_k"
    assert formats["model.embed_tokens_per_layer"] == "q4_k"


def test_reordered_value_heads_keep_their_trained_codes(tokenizer, tmp_path):
    qat.prepare(net := for_gguf.model("qwen3_5_text"), "q4_k_m")
    layer = net.model.layers[0].linear_attn.out_proj
    assert layer.spec.weight.desc == "q5_0"
    written = {t.name: t for t in gguf.GGUFReader(exported(net, tmp_path, tokenizer)).tensors}
    by_head = as_blocks(layer.pack("weight")[0]).view(256, 4, -1)
    same(torch.tensor(written["blk.0.ssm_out.weight"].data), by_head[:, [0, 2, 1, 3]].flatten(1))


def test_the_default_format_fits_the_heads_that_are_reordered():
    assert Gguf().default_weights(for_gguf.model("qwen3_5_text")) == "iq4_nl"
    assert Gguf().default_weights(for_gguf.model("qwen3_5_text", linear_num_key_heads=4)) == "q4_k"


def test_without_llama_cpps_sliding_window_the_context_stops_at_it(tokenizer, tmp_path):
    qat.prepare(net := for_gguf.model("mistral", sliding_window=24), LayerSpec("q4_0"))
    assert fields(exported(net, tmp_path, tokenizer))["llama.context_length"] == 24


def test_mixes_as_llama_quantize_has_made_them():
    """Of a GPT-2, whose rows are whole super-blocks, and of a model whose rows are mostly not."""

    def made(mix, kind, part, **changes):
        with torch.device("meta"):
            formats = mix_formats(mix, for_gguf.model(kind, **changes))
        return " ".join(desc for name, desc in formats.items() if re.search(part, name))

    favoured = "q6_k q4_k q4_k q6_k q4_k q4_k q6_k q4_k q4_k q6_k q6_k q6_k"
    assert made("q4_k_m", "gpt2", "c_attn", n_layer=12) == favoured
    assert made("q4_k_m", "gpt2", "mlp.c_proj", n_layer=12) == favoured
    assert made("q2_k", "gpt2", "") == "q6_k q3_k q3_k q2_k q3_k q6_k"
    narrow = {"hidden_size": 96, "head_dim": 24, "tie_word_embeddings": False}
    assert made("q4_k_m", "llama", "", **narrow) == "q5_0 q5_0 q5_0 q8_0 q5_0 q5_0 q5_0 q6_k q8_0"
    assert made("q3_k_m", "llama", "", **narrow) == "q4_0 q4_0 q4_0 q5_1 q5_0 q4_0 q4_0 q4_k q8_0"


@needs_llama_cpp
@pytest.mark.parametrize(
    "kind, changes",
    [
        ("qwen3", {"num_hidden_layers": 17, "num_key_value_heads": 1}),
        ("llama", {"num_hidden_layers": 9, "hidden_size": 96, "head_dim": 24}),
        ("phi3", {"num_hidden_layers": 5}),
        ("qwen3_5_text", {"linear_num_key_heads": 4}),
        ("lfm2", {"num_hidden_layers": 6, "layer_types": ["conv", "full_attention"] * 3}),
    ],
)
def test_every_mix_is_llama_quantizes(kind, changes, tokenizer, text_file, tmp_path):
    net, source, matrix = for_gguf.model(kind, **changes), tmp_path / "m.gguf", tmp_path / "i.gguf"
    Gguf().write(net, source, tokenizer)
    sizes = "-c", 32, "--chunks", 1, "-t", 1
    llama_cpp.run("llama-imatrix", "-m", source, "-f", text_file, "-o", matrix, *sizes)
    tensors = tensors_of(net)
    for mix in MIXES:
        command = ["llama-quantize", "--dry-run", "--imatrix", matrix, source, mix]
        printed = subprocess.run(command, capture_output=True, check=True).stderr
        theirs = re.findall(r"\] +(\S+\.weight) .*-> .*\((\w+)\)", printed.decode(errors="replace"))
        formats = mix_formats(mix, net)
        ours = {tensors.names(f"{name}.weight")[0]: desc for name, desc in formats.items()}
        if net.config.tie_word_embeddings:
            del ours["output.weight"]
        assert ours == {name: desc.lower() for name, desc in theirs}, mix


def test_a_run_trains_a_mix_and_exports_it(run_settings, tokenizer, tmp_path):
    for_gguf.model().save_pretrained(tmp_path / "float")
    tokenizer.save_pretrained(tmp_path / "float")
    given = {"model": str(tmp_path / "float"), "plan": "Q3_K", "export": "gguf", "steps": 1}
    given |= {"stages": "initialise,train", "calibration_tokens": 256}
    metrics = qat.train(**run_settings | given)
    assert metrics["trained"]["kl"] < 0.7 * metrics["rounded"]["kl"]
    path = tmp_path / "run/model.gguf"
    kinds = {t.name: t.tensor_type.name for t in gguf.GGUFReader(path).tensors}
    assert (kinds["token_embd.weight"], kinds["blk.0.ffn_up.weight"]) == ("Q6_K", "Q3_K")
    assert "output.weight" not in kinds
    assert "FROM ./model.gguf\n" in (tmp_path / "run/Modelfile").read_text()

    qat.export(qat.load(tmp_path / "run"), tmp_path / "packed")
    again = exported(qat.load(tmp_path / "packed"), tmp_path, tokenizer)
    for ours, theirs in zip(*(gguf.GGUFReader(p).tensors for p in (path, again)), strict=True):
        assert (ours.name, ours.data.tobytes()) == (theirs.name, theirs.data.tobytes())


def test_a_target_size_heeds_the_heads_that_are_reordered(run_settings, tokenizer, tmp_path):
    for_gguf.model("qwen3_5_text").bfloat16().save_pretrained(tmp_path / "float")
    tokenizer.save_pretrained(tmp_path / "float")
    given = {"model": str(tmp_path / "float"), "target_size": 800_000, "export": "gguf"}
    qat.train(**run_settings | given | {"stages": "rtn", "calibration_tokens": 256})
    assert (tmp_path / "run/model.gguf").stat().st_size <= 800_000


def test_a_mix_is_no_format():
    with pytest.raises(ValueError, match=r"cannot stand in a rule.*weight: q4_k"):
        Plan([("mlp", "q4_k_m")])
    with pytest.raises(ValueError, match="Closest presets: q4_k_m"):
        qat.prepare(tiny.model(), "q4_km")
