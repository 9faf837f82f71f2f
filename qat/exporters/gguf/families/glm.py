"""GLM-4, and its mixture of experts, which GLM-4.5 to 4.7 are."""

from typing import TYPE_CHECKING

from qat.exporters.gguf.families.base import Architecture, Settings, expert_settings
from qat.exporters.gguf.layout import Layout

if TYPE_CHECKING:
    from transformers import PreTrainedConfig as Config


def _moe_settings(config: "Config") -> Settings:
    return expert_settings(config) | {
        "expert_shared_count": config.n_shared_experts,
        "leading_dense_block_count": config.first_k_dense_replace,
        "expert_weights_scale": config.routed_scaling_factor,
        "expert_weights_norm": config.norm_topk_prob,
    }


GLM4 = Architecture("glm4", Layout({"post_attention_layernorm": "ffn_norm"}))
GLM4_MOE = Architecture(
    "glm4moe",
    Layout({"e_score_correction_bias": "exp_probs_b.bias"}),
    extra_settings=_moe_settings,
    assumed_config=lambda config: {"n_group": 1},
    needs_new_ollama=True,
)
