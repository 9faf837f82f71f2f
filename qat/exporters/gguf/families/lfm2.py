"""LFM2, most of whose blocks have a short convolution in place of attention."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from gguf import ExpertGatingFuncType
from torch import Tensor

from qat.exporters.gguf.families.base import (
    Architecture,
    Settings,
    expert_settings,
    hybrid_settings,
)
from qat.exporters.gguf.layout import Layout

if TYPE_CHECKING:
    from transformers import PreTrainedConfig as Config


def _shared_settings(config: "Config") -> Settings:
    return hybrid_settings(config) | {
        "shortconv_l_cache": config.conv_L_cache,
        "layer_norm_rms_eps": config.norm_eps,
    }


def _dense_settings(config: "Config") -> Settings:
    from transformers.models.lfm2.modeling_lfm2 import Lfm2MLP

    with torch.device("meta"):  # The module derives its width from several fields.
        width = Lfm2MLP(config).w1.out_features
    return _shared_settings(config) | {"feed_forward_length": width}


def _moe_settings(config: "Config") -> Settings:
    routing = {
        "leading_dense_block_count": config.num_dense_layers,
        "expert_gating_func": ExpertGatingFuncType.SIGMOID,
    }
    return _shared_settings(config) | expert_settings(config) | routing


def _converted(config: "Config", role: str, values: Tensor) -> Tensor:
    if role == "shortconv.conv":
        return values.squeeze(1)
    return values


LFM2 = Architecture(
    "lfm2",
    Layout({"expert_bias": "exp_probs_b.bias", "lm_head": "output"}, converted=_converted),
    extra_settings=_dense_settings,
    assumed_config=lambda config: {"conv_bias": False},
    square_attention=True,
)
LFM2_MOE = replace(
    LFM2,
    name="lfm2moe",
    extra_settings=_moe_settings,
    assumed_config=lambda config: {
        "conv_bias": False,
        "use_expert_bias": True,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    },
)
