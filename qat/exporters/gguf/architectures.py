"""llama.cpp's architectures: what each one can compute, and the settings that it reads."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gguf import GGUFWriter

if TYPE_CHECKING:
    from transformers import PreTrainedConfig as Config

_GELU = "gelu_pytorch_tanh", "gelu_new", "gelu_fast"
_ATTENTION = "attn_q", "attn_k", "attn_v", "attn_qkv", "attn_output"
_MLP = "ffn_gate", "ffn_up", "ffn_down"
_EXPERTS = "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"


@dataclass(frozen=True)
class Architecture:
    name: str
    own_settings: Callable[["Config"], dict[str, Any]] = lambda config: {}
    """By the names of the writer's methods, without `add_`."""
    fixed: Callable[["Config"], dict[str, Any]] = lambda config: {}
    """Fields of the config that llama.cpp does not read, with the values that it takes."""
    activations: tuple[str, ...] = ("silu", "swish")
    rotary: tuple[str, ...] = ("default", "linear", "yarn")
    """The kinds of scaling that it has."""
    pairs_neighbours: bool = False
    """It rotates neighbouring channels of a head, where transformers pairs two halves."""
    scaled: tuple[str, ...] = _ATTENTION
    """The tensors whose products it multiplies by NVFP4's tensor scale."""
    square_attention: bool = False
    """Whether the heads together must be as wide as the model."""
    window_period: int = 0
    """If it has sliding windows: every so many blocks usually attend to everything."""
    norm_offset: float = 0.0
    """What the family adds to the weight of a norm, and llama.cpp does not."""
    own_head: bool = True
    """Whether the head may differ from the embedding."""


def head_width(config: "Config") -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _experts(config: "Config") -> dict[str, Any]:
    count = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None)
    return {
        "expert_count": count,
        "expert_used_count": count and config.num_experts_per_tok,
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None),
    }


def _granite(config: "Config") -> dict[str, Any]:
    return {
        "attention_scale": config.attention_multiplier,
        "embedding_scale": config.embedding_multiplier,
        "residual_scale": config.residual_multiplier,
        "logit_scale": config.logits_scaling,
    }


def _caps(config: "Config") -> dict[str, Any]:
    return {
        "attn_logit_softcapping": config.attn_logit_softcapping,
        "final_logit_softcapping": config.final_logit_softcapping,
    }


def _gemma(config: "Config", largest: int) -> dict[str, Any]:
    """llama.cpp knows the largest model, which scales its queries otherwise, by its depth."""
    is_largest = config.num_hidden_layers == largest
    scalar = config.hidden_size // config.num_attention_heads if is_largest else head_width(config)
    fixed = {"query_pre_attn_scalar": scalar, "use_bidirectional_attention": False}
    return fixed | {"attention_bias": False}


def _smollm3(config: "Config") -> dict[str, Any]:
    rotated = [int(index % 4 != 3) for index in range(config.num_hidden_layers)]
    return {"no_rope_layers": rotated, "attention_bias": False, "mlp_bias": False}


_LLAMA = Architecture(
    "llama",
    _experts,
    rotary=("default", "linear", "yarn", "llama3"),
    pairs_neighbours=True,
    scaled=(*_ATTENTION, *_MLP, *_EXPERTS),
)
_GEMMA2 = Architecture(
    "gemma2",
    _caps,
    lambda c: _gemma(c, 46) | {name: cap or "a number" for name, cap in _caps(c).items()},
    _GELU,
    window_period=2,
    norm_offset=1.0,
    own_head=False,
)
_GEMMA3 = Architecture(
    "gemma3",
    _caps,
    lambda c: _gemma(c, 62) | {"attn_logit_softcapping": None},
    _GELU,
    window_period=6,
    norm_offset=1.0,
)
_ALL_SPARSE = {"decoder_sparse_step": 1, "mlp_only_layers": []}

# By transformers' `model_type`. A model is written as the first that can compute it.
ARCHITECTURES: dict[str, tuple[Architecture, ...]] = {
    "llama": (_LLAMA,),
    "mistral": (_LLAMA,),
    "mixtral": (_LLAMA,),
    "qwen2": (Architecture("qwen2", square_attention=True), _LLAMA),
    "qwen3": (
        Architecture("qwen3", fixed=lambda c: {"attention_bias": False}, scaled=_LLAMA.scaled),
    ),
    "qwen3_moe": (
        Architecture(
            "qwen3moe",
            _experts,
            lambda c: {"attention_bias": False, "norm_topk_prob": True, **_ALL_SPARSE},
            scaled=_LLAMA.scaled,
        ),
    ),
    "gemma2": (_GEMMA2,),
    "gemma3_text": (_GEMMA3,),
    "phi3": (Architecture("phi3", rotary=("default", "longrope"), square_attention=True),),
    "granite": (Architecture("granite", _granite, rotary=_LLAMA.rotary, pairs_neighbours=True),),
    "smollm3": (Architecture("smollm3", fixed=_smollm3, pairs_neighbours=True),),
    "gpt2": (
        Architecture(
            "gpt2",
            fixed=lambda c: {
                "scale_attn_weights": True,
                "scale_attn_by_inverse_layer_idx": False,
                "add_cross_attention": False,
            },
            activations=_GELU,
            rotary=(),
        ),
    ),
}


def objections(architecture: Architecture, config: "Config") -> Iterator[str]:
    """Where llama.cpp would compute something else than the config says."""
    for name, wanted in architecture.fixed(config).items():
        if ((found := getattr(config, name, None)) or None) != (wanted or None):
            yield f"{name} is {found}, and llama.cpp needs {wanted}"
    names = "hidden_activation", "activation_function", "hidden_act"
    activation = next(getattr(config, name) for name in names if hasattr(config, name))
    if activation not in architecture.activations:
        yield f"its activation is {activation}, and llama.cpp's is {architecture.activations[0]}"
    width = head_width(config) * config.num_attention_heads
    if architecture.square_attention and width != config.hidden_size:
        yield f"its heads are {width} wide together, and llama.cpp needs {config.hidden_size}"
    if architecture.window_period and _window_period(architecture, config) is None:
        yield "its blocks without a sliding window are not evenly spaced"


def add_settings(writer: GGUFWriter, architecture: Architecture, config: "Config") -> None:
    heads, context = config.num_attention_heads, config.max_position_embeddings
    inner = getattr(config, "intermediate_size", None) or config.n_inner or 4 * config.hidden_size
    settings = {
        "vocab_size": config.vocab_size,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": inner,
        "head_count": heads,
        "head_count_kv": getattr(config, "num_key_value_heads", heads),
        "key_length": head_width(config),
        "value_length": head_width(config),
        "layer_norm_rms_eps": getattr(config, "rms_norm_eps", None),
        "layer_norm_eps": getattr(config, "layer_norm_epsilon", None),
    }
    window = getattr(config, "sliding_window", None)
    if architecture.window_period:
        settings["sliding_window"] = window
        if (period := _window_period(architecture, config)) != architecture.window_period:
            settings["sliding_window_pattern"] = period
    elif window and "sliding_attention" in getattr(config, "layer_types", ["sliding_attention"]):
        context = min(window, context)  # up to there, no window is the same
    settings |= {"context_length": context, **architecture.own_settings(config)}
    for name, value in settings.items():
        if value is not None:
            getattr(writer, f"add_{name}")(value)


def _window_period(architecture: Architecture, config: "Config") -> int | None:
    full = [kind != "sliding_attention" for kind in config.layer_types]
    periods = architecture.window_period, *range(1, len(full) + 2)
    return next((p for p in periods if full == [i % p == p - 1 for i in range(len(full))]), None)
