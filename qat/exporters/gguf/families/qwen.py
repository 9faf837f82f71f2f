"""Qwen 2, 3 and 3.5, with the vision tower of 3.5."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from qat.exporters.gguf.families.base import (
    WHOLE_BLOCK,
    Architecture,
    Projector,
    Settings,
    expert_settings,
    period_of_full_attention,
)
from qat.exporters.gguf.layout import Layout, add_one_to_norms, decay_rates

if TYPE_CHECKING:
    from transformers import PreTrainedConfig as Config

_FULL_ATTENTION_PERIOD = 4
_DELTA_NET = ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_out")
_SHARED_EXPERT = ("ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp")


def _sections(config: "Config") -> list[int]:
    """Return how many rotary frequencies go by a token's time, by its row and by its column."""
    return list(config.rope_parameters.get("mrope_section", [11, 11, 10]))


def _qwen35_settings(config: "Config") -> Settings:
    return {
        "full_attention_interval": period_of_full_attention(config, _FULL_ATTENTION_PERIOD),
        "rope_dimension_sections": [*_sections(config), 0],
        "ssm_conv_kernel": config.linear_conv_kernel_dim,
        "ssm_state_size": config.linear_key_head_dim,
        "ssm_group_count": config.linear_num_key_heads,
        "ssm_time_step_rank": config.linear_num_value_heads,
        "ssm_inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
    }


def _qwen35_moe_settings(config: "Config") -> Settings:
    shared = {"expert_shared_feed_forward_length": config.shared_expert_intermediate_size}
    return _qwen35_settings(config) | expert_settings(config) | shared


def _assumed_of_qwen35(config: "Config") -> dict[str, Any]:
    return {"attention_bias": False, "linear_value_head_dim": config.linear_key_head_dim}


def _qwen35_objections(config: "Config") -> Iterator[str]:
    if period_of_full_attention(config, _FULL_ATTENTION_PERIOD) is None:
        yield "its blocks with full attention are not evenly spaced"
    # The three axes take turns. Where one has run out, transformers goes by time, and llama.cpp
    # does not rotate.
    sections = _sections(config)
    frequencies = int(config.head_dim * config.rope_parameters.get("partial_rotary_factor", 1)) // 2
    if any(index // 3 >= sections[index % 3] for index in range(frequencies)):
        yield f"mrope_section is {sections}, and llama.cpp needs it to share {frequencies} evenly"


def _tile_value_heads(config: "Config", role: str, tensor: Tensor) -> Tensor:
    """Reorder the value heads of linear attention.

    In transformers, those that share a key head are neighbours. In llama.cpp, the key heads take
    turns. `qat.conversion.mixes.column_runs` names the layers whose columns move for it.
    """
    key_heads = config.linear_num_key_heads
    values_per_key = config.linear_num_value_heads // key_heads
    if 1 in (key_heads, values_per_key):
        return tensor

    def tiled(rows: Tensor) -> Tensor:
        return rows.unflatten(0, (key_heads, values_per_key, -1)).transpose(0, 1).flatten(0, 2)

    if role in ("attn_qkv", "ssm_conv1d"):
        first_value = 2 * key_heads * config.linear_key_head_dim
        return torch.cat([tensor[:first_value], tiled(tensor[first_value:])])
    if role in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
        return tiled(tensor)
    if role == "ssm_out":
        return tiled(tensor.T).T
    return tensor


def _qwen35_converted(config: "Config", role: str, values: Tensor) -> Tensor:
    if role == "ssm_a":
        return decay_rates(values)
    if role == "ssm_conv1d":
        return values.squeeze(1)
    if role == "ssm_norm":  # It is the only norm that adds nothing to its weight.
        return values
    return add_one_to_norms(config, role, values)


def _tower_settings(config: "Config") -> Settings:
    tower = config.vision_config
    return {
        "vision_image_size": math.isqrt(tower.num_position_embeddings) * tower.patch_size,
        "vision_attention_layernorm_eps": 1e-6,
        "vision_spatial_merge_size": tower.spatial_merge_size,
    }


QWEN2 = Architecture("qwen2", square_attention=True)
QWEN3 = Architecture(
    "qwen3", assumed_config=lambda config: {"attention_bias": False}, scaled_roles=WHOLE_BLOCK
)
QWEN3_MOE = Architecture(
    "qwen3moe",
    extra_settings=expert_settings,
    assumed_config=lambda config: {
        "attention_bias": False,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    },
    scaled_roles=WHOLE_BLOCK,
)
QWEN3_5 = Architecture(
    "qwen35",
    Layout(
        {
            "A_log": "ssm_a",
            "dt_bias": "ssm_dt.bias",
            "mtp.fc": "nextn.eh_proj",
            "mtp.pre_fc_norm_embedding": "nextn.enorm",
            "mtp.pre_fc_norm_hidden": "nextn.hnorm",
            "mtp.norm": "nextn.shared_head_norm",
        },
        arranged=_tile_value_heads,
        converted=_qwen35_converted,
    ),
    extra_settings=_qwen35_settings,
    assumed_config=_assumed_of_qwen35,
    extra_objections=_qwen35_objections,
    scaled_roles=WHOLE_BLOCK + _DELTA_NET + _SHARED_EXPERT,
    drafts=True,
    needs_new_ollama=True,
)
QWEN3_5_MOE = replace(QWEN3_5, name="qwen35moe", extra_settings=_qwen35_moe_settings)
QWEN3_5_TOWER = Projector(
    "qwen3vl_merger",
    parameters=r"visual\.",
    layout=Layout(
        {
            "patch_embed.proj.weight": "v.patch_embd.weight v.patch_embd.weight.1",
            "patch_embed.proj.bias": "v.patch_embd.bias",
            "pos_embed": "v.position_embd",
            "norm1": "ln1",
            "attn.qkv": "attn_qkv",
            "attn.proj": "attn_out",
            "norm2": "ln2",
            "mlp.linear_fc1": "ffn_up",
            "mlp.linear_fc2": "ffn_down",
            "merger.norm": "v.post_ln",
            "merger.linear_fc1": "mm.0",
            "merger.linear_fc2": "mm.2",
        },
        halves=lambda kernel: kernel.unbind(2),  # Each of a patch's two frames gets a 2-D kernel.
    ),
    extra_settings=_tower_settings,
    assumed_config=lambda config: {
        "vision_config.spatial_merge_size": 2,
        "vision_config.temporal_patch_size": 2,
        "vision_config.rope_parameters.rope_theta": 10000,
    },
    limits=("llama.cpp interpolates the tower's position embeddings in its own way.",),
)
