"""Gemma 2, 3 and 4, with the vision towers of 3 and 4."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor

from qat.exporters.gguf.families.base import (
    ATTENTION,
    GELU,
    MLP,
    Architecture,
    Projector,
    Settings,
    expert_settings,
)
from qat.exporters.gguf.layout import Layout, add_one_to_norms, head_width

if TYPE_CHECKING:
    from transformers import PreTrainedConfig as Config

_TOWER_ATTENTION = {"q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v"}
_GEMMA4_TOWER_MATRICES = _TOWER_ATTENTION | {
    "o_proj": "attn_out",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "down_proj": "ffn_down",
}


def _soft_caps(config: "Config") -> Settings:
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


def _gemma4_settings(config: "Config") -> Settings:
    blocks = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
    is_windowed = [kind == "sliding_attention" for kind in config.layer_types]
    windowed_width = blocks[0].head_dim
    if any(is_windowed):
        windowed_width = blocks[is_windowed.index(True)].head_dim
    mlp_widths = [config.intermediate_size] * len(blocks)
    if config.use_double_wide_mlp:
        for index in range(len(blocks) - config.num_kv_shared_layers, len(blocks)):
            mlp_widths[index] *= 2
    settings = {
        "context_length": config.max_position_embeddings,
        "sliding_window": config.sliding_window,
        "sliding_window_pattern": is_windowed,
        "head_count_kv": [block.num_key_value_heads for block in blocks],
        "key_length_swa": windowed_width,
        "value_length_swa": windowed_width,
        "rope_dimension_count_swa": windowed_width,
        "feed_forward_length": mlp_widths,
        "shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input or 0,
        "final_logit_softcapping": config.final_logit_softcapping or 0.0,  # Its default is 30.
    }
    if config.enable_moe_block:
        settings |= expert_settings(config)
    return settings


def _assumed_of_gemma4(config: "Config") -> dict[str, Any]:
    assumed = {"attention_bias": False}
    if config.hidden_size_per_layer_input:
        assumed["vocab_size_per_layer_input"] = config.vocab_size
    return assumed


def _gemma4_objections(config: "Config") -> Iterator[str]:
    if config.use_bidirectional_attention == "all":
        yield "its attention is not causal"
    shared = config.num_kv_shared_layers
    last_with_keys = config.layer_types[:-shared][-2:]
    if shared and last_with_keys != ["sliding_attention", "full_attention"]:
        yield (
            "llama.cpp shares the keys and values of the last two blocks that have any, of which "
            "only the first may have a sliding window"
        )


def _siglip_settings(config: "Config") -> Settings:
    tower = config.vision_config
    patches_per_side = tower.image_size // tower.patch_size
    return {
        "vision_attention_layernorm_eps": tower.layer_norm_eps,
        "vision_projector_scale_factor": patches_per_side // math.isqrt(config.mm_tokens_per_image),
    }


def _assumed_of_siglip(config: "Config") -> dict[str, Any]:
    tower = config.vision_config
    # llama.cpp takes square matrices in the MLP for those of an old file, and swaps them.
    if tower.intermediate_size == tower.hidden_size:
        return {"vision_config.intermediate_size": "another than hidden_size"}
    return {}


def _gemma4_tower_settings(config: "Config") -> Settings:
    tower = config.vision_config
    return {
        "vision_image_size": tower.patch_size * tower.pooling_kernel_size,  # Any size will do.
        "vision_attention_layernorm_eps": tower.rms_norm_eps,
        "vision_projector_scale_factor": tower.pooling_kernel_size,
    }


def _assumed_of_gemma4_tower(config: "Config") -> dict[str, Any]:
    tower = config.vision_config
    return {
        "vision_config.num_key_value_heads": tower.num_attention_heads,
        "vision_config.head_dim": tower.hidden_size // tower.num_attention_heads,
        "vision_config.rope_parameters.rope_theta": 100,
    }


def _gemma4_tower_converted(tower: "Config", role: str, values: Tensor) -> Tensor:
    if role == "v.patch_embd":  # The linear layer over a patch's pixels becomes a convolution.
        return values.unflatten(1, (tower.patch_size, tower.patch_size, -1)).permute(0, 3, 1, 2)
    if values.ndim == 0:  # It bounds a layer's input or output.
        return values[None]
    return values


GEMMA2 = Architecture(
    "gemma2",
    Layout(converted=add_one_to_norms),
    extra_settings=_soft_caps,
    assumed_config=_assumed_of_gemma2,
    activations=GELU,
    window_period=2,
    has_separate_head=False,
)
GEMMA3 = Architecture(
    "gemma3",
    GEMMA2.layout,
    extra_settings=_soft_caps,
    assumed_config=_assumed_of_gemma3,
    activations=GELU,
    window_period=6,
)
GEMMA4 = Architecture(
    "gemma4",
    Layout(
        {
            "layer_scalar": "layer_output_scale.weight",
            "router.scale": "ffn_gate_inp.scale",
            "router.per_expert_scale": "ffn_down_exps.scale",
        }
    ),
    extra_settings=_gemma4_settings,
    assumed_config=_assumed_of_gemma4,
    extra_objections=_gemma4_objections,
    activations=GELU,
    rotary=("proportional",),
    scaled_roles=ATTENTION + MLP,  # The router's scales take the place of the experts'.
    needs_new_ollama=True,
)
GEMMA3_TOWER = Projector(
    "gemma3",
    parameters=r"vision_tower\.(?!(vision_model\.)?head\.)|multi_modal_projector\.",
    layout=Layout(
        {
            "patch_embedding": "v.patch_embd",
            "position_embedding": "v.position_embd",
            "layer_norm1": "ln1",
            **_TOWER_ATTENTION,
            "out_proj": "attn_out",
            "layer_norm2": "ln2",
            "fc1": "ffn_up",
            "fc2": "ffn_down",
            "post_layernorm": "v.post_ln",
            "mm_soft_emb_norm": "mm.soft_emb_norm",
            "mm_input_projection_weight": "mm.input_projection.weight",
        },
        converted=add_one_to_norms,
    ),
    extra_settings=_siglip_settings,
    assumed_config=_assumed_of_siglip,
)
GEMMA4_TOWER = Projector(
    "gemma4v",
    parameters=r"vision_tower\.|embed_vision\.",
    layout=Layout(
        {
            "input_proj": "v.patch_embd",
            "position_embedding_table": "v.position_embd.weight",
            # Each of these modules holds the bounds of a clamp, and its `linear` the matrix.
            **_GEMMA4_TOWER_MATRICES,
            **{f"{path}.linear": name for path, name in _GEMMA4_TOWER_MATRICES.items()},
            "input_layernorm": "ln1",
            "q_norm": "attn_q_norm",
            "k_norm": "attn_k_norm",
            "post_attention_layernorm": "attn_post_norm",
            "pre_feedforward_layernorm": "ln2",
            "post_feedforward_layernorm": "ffn_post_norm",
            "std_bias": "v.std_bias",
            "std_scale": "v.std_scale",
            "embedding_projection": "mm.input_projection",
        },
        converted=_gemma4_tower_converted,
    ),
    extra_settings=_gemma4_tower_settings,
    assumed_config=_assumed_of_gemma4_tower,
    image_mean=(0.0, 0.0, 0.0),
    image_std=(1.0, 1.0, 1.0),
    limits=(
        "In llama.cpp the tokens of an image attend to each other in all blocks, and in "
        "transformers at most in those with a sliding window.",
        "Older builds of llama.cpp, 9222 among them, normalize the tower's output after its "
        "projection and not before it. Use a later one for images.",
    ),
)
