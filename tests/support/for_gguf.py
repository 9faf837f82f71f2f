"""Small models of the families that GGUF holds, wide enough for super-blocks."""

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
CONFIGS = {
    "llama": _BASE | {"tie_word_embeddings": True},
    "mistral": _BASE,
    "mixtral": _BASE | {"num_local_experts": 4},
    "qwen2": _BASE,
    "qwen3": _BASE,
    "qwen3_moe": _BASE
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    | {"norm_topk_prob": True},
    "gemma2": _BASE | _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _BASE | _GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
    "phi3": _BASE,
    "granite": _BASE
    | {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2}
    | {"logits_scaling": 2.0},
    "smollm3": _BASE | {"num_hidden_layers": 4},
    "gpt2": tiny.CONFIGS["gpt2"]
    | {"n_embd": 256, "n_inner": 256, "n_layer": 1, "n_positions": 512},
}
TEXT = " ".join(tiny.sentences(6))
needs_llama_cpp = pytest.mark.skipif(not llama_cpp.is_installed(), reason="needs llama.cpp")


def config(kind, **changes):
    return transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | changes)


def model(kind="llama", **changes):
    return randomised(transformers.AutoModelForCausalLM.from_config(config(kind, **changes)))


@torch.no_grad()
def randomised(net):
    """Norm weights and biases too, so that no mistake in them can hide."""
    torch.manual_seed(0)
    for parameter in net.parameters():
        if parameter.ndim == 1:
            parameter.add_(0.2 * torch.randn_like(parameter))
        else:
            parameter.normal_(0, 0.06)
    return net.eval()


def exported(net, folder, tokenizer):
    return qat.export(net, folder / "m.gguf", "gguf", tokenizer=tokenizer, overwrite=True).path


def fields(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}
