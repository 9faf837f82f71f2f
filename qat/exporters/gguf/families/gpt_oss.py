"""gpt-oss."""

from typing import TYPE_CHECKING

from torch import Tensor

from qat.exporters.gguf.families.base import Architecture, Settings, expert_settings
from qat.exporters.gguf.layout import Layout

if TYPE_CHECKING:
    from transformers import PreTrainedConfig as Config


def _settings(config: "Config") -> Settings:
    return expert_settings(config) | {"expert_feed_forward_length": config.intermediate_size}


def _gates_and_ups(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Part the experts' matrices or biases, in which the two kinds of rows alternate."""
    return tensor[:, 0::2], tensor[:, 1::2]


GPT_OSS = Architecture(
    "gpt-oss",
    Layout(
        {
            "sinks": "attn_sinks.weight",
            "gate_up_proj_bias": "ffn_gate_exps.bias ffn_up_exps.bias",
            "down_proj_bias": "ffn_down_exps.bias",
        },
        halves=_gates_and_ups,
    ),
    extra_settings=_settings,
    assumed_config=lambda config: {
        "attention_bias": True,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
        "tie_word_embeddings": False,
    },
    rounds_yarn_ramp=True,
    window_period=2,
    needs_new_ollama=True,
)
