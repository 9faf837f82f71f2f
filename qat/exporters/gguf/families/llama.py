"""Llama, and the older families that differ little from it."""

from typing import TYPE_CHECKING, Any

from qat.exporters.gguf.families.base import (
    GELU,
    LLAMA_ROTARY,
    WHOLE_BLOCK,
    Architecture,
    expert_settings,
)
from qat.exporters.gguf.layout import Layout, pair_neighbours

if TYPE_CHECKING:
    from transformers import PreTrainedConfig as Config


def _assumed_of_smollm3(config: "Config") -> dict[str, Any]:
    # Despite its name, this field has a 1 for each block that does rotate.
    rotated = [int(index % 4 != 3) for index in range(config.num_hidden_layers)]
    return {"no_rope_layers": rotated, "attention_bias": False, "mlp_bias": False}


LLAMA = Architecture(
    "llama",
    Layout(arranged=pair_neighbours),
    extra_settings=expert_settings,
    rotary=LLAMA_ROTARY,
    scaled_roles=WHOLE_BLOCK,
)
SMOLLM3 = Architecture("smollm3", LLAMA.layout, assumed_config=_assumed_of_smollm3)
PHI3 = Architecture("phi3", rotary=("default", "longrope"), square_attention=True)
GPT2 = Architecture(
    "gpt2",
    assumed_config=lambda config: {
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
    activations=GELU,
    rotary=(),
)
