"""Small models of the families that GGUF holds, wide enough for super-blocks."""

import copy

import gguf
import pytest
import torch
import transformers

import qat
import tiny
from qat.exporters.gguf import llama_cpp

_BASE = tiny.CONFIGS["qwen3"] | {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
_BASE |= {"num_hidden_layers": 1, "max_position_embeddings": 512}
_GEMMA = {"num_hidden_layers": 2, "sliding_window": 9, "query_pre_attn_scalar": 64}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_QWEN3_5 = _BASE | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_QWEN3_5 |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
_LFM2 = _BASE | {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
_MULTIPLIERS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
_MULTIPLIERS |= {"attention_multiplier": 0.2}
# Its original context is so short that the test's text is longer.
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 32.0}
YARN |= {"original_max_position_embeddings": 16}
CONFIGS = {
    "llama": _BASE | {"tie_word_embeddings": True},
    "mistral": _BASE,
    "mixtral": _BASE | {"num_local_experts": 4},
    "qwen2": _BASE,
    "qwen3": _BASE,
    "qwen3_moe": _BASE | _EXPERTS | {"norm_topk_prob": True},
    "gemma2": _BASE | _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _BASE | _GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
    "phi3": _BASE,
    "granite": _BASE | _MULTIPLIERS,
    "smollm3": _BASE | {"num_hidden_layers": 4},
    "gpt2": tiny.CONFIGS["gpt2"]
    | {"n_embd": 256, "n_inner": 256, "n_layer": 1, "n_positions": 512},
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 256},
    "gemma4_text": _BASE
    | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    | {"sliding_window": 9, "global_head_dim": 128, "hidden_size_per_layer_input": 0},
    "gpt_oss": _BASE
    | {"num_hidden_layers": 2, "num_local_experts": 4, "num_experts_per_tok": 2}
    | {"sliding_window": 9, "rope_parameters": YARN},
    "ministral3": _BASE
    | {
        "rope_parameters": YARN
        | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
    },
    "glm4": _BASE,
    "glm4_moe": _BASE
    | {"num_hidden_layers": 2, "n_routed_experts": 4, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 256, "routed_scaling_factor": 1.5, "use_qk_norm": True},
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2 | _EXPERTS | {"num_dense_layers": 1, "tie_word_embeddings": False},
    "granitemoehybrid": _BASE
    | _MULTIPLIERS
    | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    | {"num_local_experts": 4, "shared_intermediate_size": 512, "mamba_chunk_size": 16}
    | {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 16},
}
TEXT = " ".join(tiny.sentences(6))
needs_llama_cpp = pytest.mark.skipif(not llama_cpp.is_installed(), reason="needs llama.cpp")


def config(kind, **changes):
    return transformers.AutoConfig.for_model(kind, **copy.deepcopy(CONFIGS[kind] | changes))


def model(kind="llama", **changes):
    torch.manual_seed(0)  # Some vectors start at random.
    return randomised(transformers.AutoModelForCausalLM.from_config(config(kind, **changes)))


@torch.no_grad()
def randomised(net):
    """Norm weights, biases and stored buffers too, so that no mistake in them can hide."""
    torch.manual_seed(0)
    for name, buffer in net.named_buffers():
        if name.endswith(
            ("layer_scalar", "expert_bias", "correction_bias", "std_bias", "std_scale")
        ):
            buffer.uniform_(0.5, 1)
    for parameter in net.parameters():
        if parameter.ndim == 1:
            parameter.add_(0.2 * torch.randn_like(parameter))
        else:
            parameter.normal_(0, 0.06)
    for name, module in net.named_modules():
        # Gemma 4 leaves the scale of attention to its norms. Without one, llama.cpp's fp16 keys
        # would cost more than the tests allow.
        if name.endswith("q_norm") and type(module).__name__.startswith("Gemma4"):
            module.weight.mul_(len(module.weight) ** -0.5)
        # A state that is forgotten at once would hide mistakes in the recurrence.
        if hasattr(module, "A_log"):
            module.A_log.sub_(5)
    return net.eval()


def exported(net, folder, tokenizer):
    return qat.export(net, folder / "m.gguf", "gguf", tokenizer=tokenizer, overwrite=True).path


def fields(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}
