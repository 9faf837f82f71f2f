"""`Architecture` and `Projector`, which declare a family, and the parts that families share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from qat.exporters.gguf.layout import Layout

if TYPE_CHECKING:
    from transformers import PreTrainedConfig as Config

Settings = dict[str, Any]
"""Keys of a file, by the writer's methods without their `add_`. A None is not written."""

GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")
ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_qkv", "attn_output")
MLP = ("ffn_gate", "ffn_up", "ffn_down")
WHOLE_BLOCK = (*ATTENTION, *MLP, "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
LLAMA_ROTARY = ("default", "linear", "yarn", "llama3")


@dataclass(frozen=True)
class Architecture:
    """A family of language models, as llama.cpp implements it."""

    name: str
    layout: Layout = field(default_factory=Layout)
    """It needs only those names that the gguf library's table lacks, or has for another tensor."""
    is_for: Callable[["Config"], bool] = lambda config: True
    """Tells it from the others, where one `model_type` stands for several kinds of model."""
    extra_settings: Callable[["Config"], Settings] = lambda config: {}
    """Gives the keys that only this one reads, and those that it reads otherwise."""
    assumed_config: Callable[["Config"], dict[str, Any]] = lambda config: {}
    """Gives the fields of the config that llama.cpp does not read, with the values it assumes."""
    extra_objections: Callable[["Config"], Iterable[str]] = lambda config: ()
    """Says where else llama.cpp would compute something other than the config says."""
    activations: tuple[str, ...] = ("silu", "swish")
    """The names that transformers has for the activation of its MLP."""
    rotary: tuple[str, ...] = ("default", "linear", "yarn")
    """The kinds of rotary scaling that it has. There are none if positions are learned."""
    rounds_yarn_ramp: bool = False
    """Whether to accept YaRN without `truncate`, which llama.cpp can only approximate."""
    scaled_roles: tuple[str, ...] = ATTENTION
    """The tensors whose products it multiplies by NVFP4's tensor scale."""
    square_attention: bool = False
    """Whether the heads together must be as wide as the model."""
    window_period: int = 0
    """If its sliding windows follow a period: by default, one block in so many has none."""
    has_separate_head: bool = True
    """Whether the head may differ from the embedding."""
    drafts: bool = False
    """Whether it can draft tokens with the checkpoint's prediction head."""
    needs_new_ollama: bool = False
    """Whether Ollama runs it rightly only from 0.30 on, where it took up llama.cpp's server."""


@dataclass(frozen=True)
class Projector:
    """A vision tower and its projection into the language model, as llama.cpp implements them.

    The layout is given the tower's config, and the other functions that of the whole model.
    """

    name: str
    parameters: str
    """A regular expression that is found in the keys of its parameters, and in no others."""
    layout: Layout
    extra_settings: Callable[["Config"], Settings]
    assumed_config: Callable[["Config"], dict[str, Any]]
    """As an architecture's, but the names are dotted paths."""
    image_mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    """This and `image_std` serve where the source has no image processor."""
    image_std: tuple[float, ...] = (0.5, 0.5, 0.5)
    row_break: str | None = None
    """The token that ends each row of an image, whose embedding the file must hold."""
    limits: tuple[str, ...] = ()
    """A sentence on each way in which llama.cpp computes otherwise for this family."""


def expert_settings(config: "Config") -> Settings:
    count = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None)
    if not count:
        return {}
    return {
        "expert_count": count,
        "expert_used_count": getattr(config, "top_k_experts", None) or config.num_experts_per_tok,
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None),
    }


def hybrid_settings(config: "Config") -> Settings:
    """Mark the recurrent blocks, which llama.cpp knows by their lack of key-value heads."""
    attends = [kind == "full_attention" for kind in config.layer_types]
    return {"head_count_kv": [config.num_key_value_heads * int(flag) for flag in attends]}


def period_of_full_attention(config: "Config", likeliest: int) -> int | None:
    """Find the n for which every nth block attends to everything, and no other does."""
    is_full = [kind == "full_attention" for kind in config.layer_types]
    depth = len(is_full)
    for period in (likeliest, *range(1, depth + 2)):
        if is_full == [index % period == period - 1 for index in range(depth)]:
            return period
    return None
