"""llama.cpp's architectures: what each one can compute, and the settings that it reads."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gguf import GGUFWriter

if TYPE_CHECKING:
    from transformers import PreTrainedConfig as Config

_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")
_ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_qkv", "attn_output")
_MLP = ("ffn_gate", "ffn_up", "ffn_down")
_EXPERTS = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
_WHOLE_BLOCK = _ATTENTION + _MLP + _EXPERTS
_LLAMA_ROTARY = ("default", "linear", "yarn", "llama3")


@dataclass(frozen=True)
class Architecture:
    """A family of models, as llama.cpp implements it."""

    name: str
    extra_settings: Callable[["Config"], dict[str, Any]] = lambda config: {}
    """Gives the keys that only this one reads, by the writer's methods without their `add_`."""
    assumed_config: Callable[["Config"], dict[str, Any]] = lambda config: {}
    """Gives the fields of the config that llama.cpp does not read, with the values it assumes."""
    activations: tuple[str, ...] = ("silu", "swish")
    """The names that transformers has for the activation of its MLP."""
    rotary: tuple[str, ...] = ("default", "linear", "yarn")
    """The kinds of rotary scaling that it has. There are none if positions are learned."""
    pairs_neighbours: bool = False
    """Whether it rotates neighbouring channels of a head, where transformers pairs two halves."""
    scaled_roles: tuple[str, ...] = _ATTENTION
    """The tensors whose products it multiplies by NVFP4's tensor scale."""
    square_attention: bool = False
    """Whether the heads together must be as wide as the model."""
    window_period: int = 0
    """If it has sliding windows: by default, one block in so many attends to everything."""
    norm_offset: float = 0.0
    """What the family adds to the weight of a norm, and llama.cpp does not."""
    has_separate_head: bool = True
    """Whether the head may differ from the embedding."""


def head_width(config: "Config") -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _expert_settings(config: "Config") -> dict[str, Any]:
    count = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None)
    used = count
    if count:
        used = config.num_experts_per_tok
    return {
        "expert_count": count,
        "expert_used_count": used,
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None),
    }


def _granite_settings(config: "Config") -> dict[str, Any]:
    return {
        "attention_scale": config.attention_multiplier,
        "embedding_scale": config.embedding_multiplier,
        "residual_scale": config.residual_multiplier,
        "logit_scale": config.logits_scaling,
    }


def _soft_caps(config: "Config") -> dict[str, Any]:
    return {
        "attn_logit_softcapping": config.attn_logit_softcapping,
        "final_logit_softcapping": config.final_logit_softcapping,
    }


def _assumed_of_gemma(config: "Config", depth_of_largest: int) -> dict[str, Any]:
    query_scalar = head_width(config)
    # The largest model scales its queries otherwise, and llama.cpp knows it by its depth.
    if config.num_hidden_layers == depth_of_largest:
        query_scalar = config.hidden_size // config.num_attention_heads
    return {
        "query_pre_attn_scalar": query_scalar,
        "use_bidirectional_attention": False,
        "attention_bias": False,
    }


def _assumed_of_gemma2(config: "Config") -> dict[str, Any]:
    # It reads both caps, but cannot do without either.
    caps = {name: cap or "a number" for name, cap in _soft_caps(config).items()}
    return _assumed_of_gemma(config, depth_of_largest=46) | caps


def _assumed_of_gemma3(config: "Config") -> dict[str, Any]:
    return _assumed_of_gemma(config, depth_of_largest=62) | {"attn_logit_softcapping": None}


def _assumed_of_smollm3(config: "Config") -> dict[str, Any]:
    # Despite its name, this field has a 1 for each block that does rotate.
    rotated = [int(index % 4 != 3) for index in range(config.num_hidden_layers)]
    return {"no_rope_layers": rotated, "attention_bias": False, "mlp_bias": False}


_LLAMA = Architecture(
    "llama",
    extra_settings=_expert_settings,
    rotary=_LLAMA_ROTARY,
    pairs_neighbours=True,
    scaled_roles=_WHOLE_BLOCK,
)
_QWEN2 = Architecture("qwen2", square_attention=True)
_QWEN3 = Architecture(
    "qwen3", assumed_config=lambda config: {"attention_bias": False}, scaled_roles=_WHOLE_BLOCK
)
_QWEN3_MOE = Architecture(
    "qwen3moe",
    extra_settings=_expert_settings,
    assumed_config=lambda config: {
        "attention_bias": False,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    },
    scaled_roles=_WHOLE_BLOCK,
)
_GEMMA2 = Architecture(
    "gemma2",
    extra_settings=_soft_caps,
    assumed_config=_assumed_of_gemma2,
    activations=_GELU,
    window_period=2,
    norm_offset=1.0,
    has_separate_head=False,
)
_GEMMA3 = Architecture(
    "gemma3",
    extra_settings=_soft_caps,
    assumed_config=_assumed_of_gemma3,
    activations=_GELU,
    window_period=6,
    norm_offset=1.0,
)
_PHI3 = Architecture("phi3", rotary=("default", "longrope"), square_attention=True)
_GRANITE = Architecture(
    "granite", extra_settings=_granite_settings, rotary=_LLAMA_ROTARY, pairs_neighbours=True
)
_SMOLLM3 = Architecture("smollm3", assumed_config=_assumed_of_smollm3, pairs_neighbours=True)
_GPT2 = Architecture(
    "gpt2",
    assumed_config=lambda config: {
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
    activations=_GELU,
    rotary=(),
)

ARCHITECTURES: dict[str, tuple[Architecture, ...]] = {
    "llama": (_LLAMA,),
    "mistral": (_LLAMA,),
    "mixtral": (_LLAMA,),
    "qwen2": (_QWEN2, _LLAMA),
    "qwen3": (_QWEN3,),
    "qwen3_moe": (_QWEN3_MOE,),
    "gemma2": (_GEMMA2,),
    "gemma3_text": (_GEMMA3,),
    "phi3": (_PHI3,),
    "granite": (_GRANITE,),
    "smollm3": (_SMOLLM3,),
    "gpt2": (_GPT2,),
}
"""The candidates for each `model_type`. A model is written as the first that can compute it."""


def objections(architecture: Architecture, config: "Config") -> Iterator[str]:
    """Say where llama.cpp would compute something else than the config says."""
    for name, assumed in architecture.assumed_config(config).items():
        actual = getattr(config, name, None)
        are_both_off = not actual and not assumed  # None, False and [] mean the same.
        if actual != assumed and not are_both_off:
            yield f"{name} is {actual}, and llama.cpp needs {assumed}"
    fields = ("hidden_activation", "activation_function", "hidden_act")
    activation = next(getattr(config, name) for name in fields if hasattr(config, name))
    if activation not in architecture.activations:
        yield f"its activation is {activation}, and llama.cpp's is {architecture.activations[0]}"
    width = head_width(config) * config.num_attention_heads
    if architecture.square_attention and width != config.hidden_size:
        yield f"its heads are {width} wide together, and llama.cpp needs {config.hidden_size}"
    if architecture.window_period and _window_period(architecture, config) is None:
        yield "its blocks without a sliding window are not evenly spaced"


def add_settings(writer: GGUFWriter, architecture: Architecture, config: "Config") -> None:
    """Write the model's sizes and constants."""
    settings = {
        "vocab_size": config.vocab_size,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": _mlp_width(config),
        "head_count": config.num_attention_heads,
        "head_count_kv": getattr(config, "num_key_value_heads", config.num_attention_heads),
        "key_length": head_width(config),
        "value_length": head_width(config),
        "layer_norm_rms_eps": getattr(config, "rms_norm_eps", None),
        "layer_norm_eps": getattr(config, "layer_norm_epsilon", None),
    }
    settings |= _context_settings(architecture, config)
    settings |= architecture.extra_settings(config)
    for name, value in settings.items():
        if value is not None:
            getattr(writer, f"add_{name}")(value)


def _mlp_width(config: "Config") -> int:
    """Return the MLP's inner width. GPT-2 has another name for it, and a default."""
    return getattr(config, "intermediate_size", None) or config.n_inner or 4 * config.hidden_size


def _context_settings(architecture: Architecture, config: "Config") -> dict[str, Any]:
    """Return the length of the context, and any sliding window."""
    settings = {}
    context = config.max_position_embeddings
    window = getattr(config, "sliding_window", None)
    if architecture.window_period:
        settings["sliding_window"] = window
        period = _window_period(architecture, config)
        if period != architecture.window_period:
            settings["sliding_window_pattern"] = period
    elif window and "sliding_attention" in getattr(config, "layer_types", ["sliding_attention"]):
        # llama.cpp has no window for this family, which makes no difference up to its length.
        context = min(window, context)
    return settings | {"context_length": context}


def _window_period(architecture: Architecture, config: "Config") -> int | None:
    """Find the n for which every nth block has no sliding window, and all others have one."""
    is_full = [kind != "sliding_attention" for kind in config.layer_types]
    depth = len(is_full)
    for period in (architecture.window_period, *range(1, depth + 2)):
        if is_full == [index % period == period - 1 for index in range(depth)]:
            return period
    return None
