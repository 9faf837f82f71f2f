"""Granite 3, and Granite 4, whose blocks may have Mamba 2 in place of attention, and experts."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from torch import Tensor

from qat.exporters.gguf.families.base import (
    LLAMA_ROTARY,
    Architecture,
    Settings,
    expert_settings,
    hybrid_settings,
)
from qat.exporters.gguf.layout import Layout, decay_rates, pair_neighbours

if TYPE_CHECKING:
    from transformers import PreTrainedConfig as Config

_MAMBA = {"A_log": "ssm_a", "D": "ssm_d", "dt_bias": "ssm_dt.bias"}
_DENSE_MLP = {"shared_mlp.input_linear": "ffn_gate ffn_up", "shared_mlp.output_linear": "ffn_down"}
_SPARSE_MLP = {
    "router": "ffn_gate_inp",
    "shared_mlp.input_linear": "ffn_gate_shexp ffn_up_shexp",
    "shared_mlp.output_linear": "ffn_down_shexp",
}


def _multipliers(config: "Config") -> Settings:
    return {
        "attention_scale": config.attention_multiplier,
        "embedding_scale": config.embedding_multiplier,
        "residual_scale": config.residual_multiplier,
        "logit_scale": config.logits_scaling,
    }


def _granite4_settings(config: "Config") -> Settings:
    # llama.cpp takes this key for the switch of rotary embeddings.
    settings = {"rope_scaling_finetuned": config.position_embedding_type == "rope"}
    if config.num_local_experts:
        settings["expert_shared_feed_forward_length"] = config.shared_intermediate_size
    else:
        settings["feed_forward_length"] = config.shared_intermediate_size
    return settings | _multipliers(config) | expert_settings(config)


def _hybrid_settings(config: "Config") -> Settings:
    mamba = {
        "ssm_conv_kernel": config.mamba_d_conv,
        "ssm_state_size": config.mamba_d_state,
        "ssm_group_count": config.mamba_n_groups,
        "ssm_time_step_rank": config.mamba_n_heads,
        "ssm_inner_size": config.mamba_expand * config.hidden_size,
    }
    return _granite4_settings(config) | hybrid_settings(config) | mamba


def _hybrid_objections(config: "Config") -> Iterator[str]:
    limit = getattr(config, "time_step_limit", None)
    if limit is not None and tuple(limit) != (0, math.inf):
        yield f"time_step_limit is {limit}, and llama.cpp has none"


def _converted(config: "Config", role: str, values: Tensor) -> Tensor:
    if role == "ssm_a":
        return decay_rates(values)[:, None]
    if role == "ssm_d":
        return values[:, None]
    if role == "ssm_norm":
        return values.view(config.mamba_n_groups, -1)
    if role == "ssm_conv1d" and values.ndim == 3:
        return values.squeeze(1)
    return values


def _is_like_granite3(config: "Config") -> bool:
    return set(config.layer_types) == {"full_attention"} and not config.num_local_experts


GRANITE = Architecture(
    "granite", Layout(arranged=pair_neighbours), extra_settings=_multipliers, rotary=LLAMA_ROTARY
)
GRANITE4 = replace(
    GRANITE,
    layout=Layout(_DENSE_MLP, arranged=pair_neighbours),
    is_for=_is_like_granite3,
    extra_settings=_granite4_settings,
)
GRANITE4_HYBRID = Architecture(
    "granitehybrid",
    Layout(_MAMBA | _DENSE_MLP, arranged=pair_neighbours, converted=_converted),
    is_for=lambda config: not (config.num_local_experts or _is_like_granite3(config)),
    extra_settings=_hybrid_settings,
    assumed_config=lambda config: {"mamba_expand": 2, "mamba_proj_bias": False},
    extra_objections=_hybrid_objections,
)
GRANITE4_MOE = replace(
    GRANITE4_HYBRID,
    layout=replace(GRANITE4_HYBRID.layout, names=_MAMBA | _SPARSE_MLP),
    is_for=lambda config: bool(config.num_local_experts),
)
