"""Ministral 3, and the Pixtral tower of Mistral's multimodal models."""

from typing import TYPE_CHECKING

from qat.exporters.gguf.families.base import Architecture, Projector, Settings
from qat.exporters.gguf.layout import Layout, pair_neighbours

if TYPE_CHECKING:
    from transformers import PreTrainedConfig as Config

_PIXTRAL_EPSILON = 1e-5


def _query_scaling(config: "Config") -> Settings:
    """Give the factor on queries, which grows by a step after each original context."""
    rope = config.rope_parameters
    return {
        "attn_temperature_scale": rope["llama_4_scaling_beta"],
        "rope_scaling_orig_ctx_len": rope["original_max_position_embeddings"],
    }


def _pixtral_settings(config: "Config") -> Settings:
    return {
        "vision_attention_layernorm_eps": _PIXTRAL_EPSILON,
        "vision_spatial_merge_size": config.spatial_merge_size,
    }


MINISTRAL3 = Architecture(
    "mistral3",
    Layout(arranged=pair_neighbours),
    extra_settings=_query_scaling,
    needs_new_ollama=True,
)
PIXTRAL = Projector(
    "pixtral",
    parameters=r"vision_tower\.|multi_modal_projector\.",
    layout=Layout(
        {
            "patch_conv": "v.patch_embd",
            "ln_pre": "v.pre_ln",
            "attention_norm": "ln1",
            "q_proj": "attn_q",
            "k_proj": "attn_k",
            "v_proj": "attn_v",
            "o_proj": "attn_out",
            "ffn_norm": "ln2",
            "gate_proj": "ffn_gate",
            "up_proj": "ffn_up",
            "down_proj": "ffn_down",
            "multi_modal_projector.norm": "mm.input_norm",
            "merging_layer": "mm.patch_merger",
            "linear_1": "mm.1",
            "linear_2": "mm.2",
        },
        arranged=pair_neighbours,
    ),
    extra_settings=_pixtral_settings,
    assumed_config=lambda config: {
        "vision_config.model_type": "pixtral",
        "vision_config.rope_parameters.rope_theta": 10000,
        "vision_feature_layer": -1,
        "projector_hidden_act": "gelu",
        "text_config.rms_norm_eps": _PIXTRAL_EPSILON,  # The projection's norm has this one.
    },
    image_mean=(0.48145466, 0.4578275, 0.40821073),
    image_std=(0.26862954, 0.26130258, 0.27577711),
    row_break="[IMG_BREAK]",
)
