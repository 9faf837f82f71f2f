"""Rotary position embeddings and their scaling, in llama.cpp's terms."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from gguf import RopeScalingType
from torch import Tensor

from qat.exporters.gguf.families.base import Architecture, Settings
from qat.exporters.gguf.layout import head_width

if TYPE_CHECKING:
    from transformers import PreTrainedConfig as Config

# A file cannot set these.
_FIXED_IN_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_STANDSTILL = 1e30  # A frequency that is divided by this rotates nothing.


def objections(architecture: Architecture, config: "Config") -> Iterator[str]:
    """Say where llama.cpp would rotate queries and keys otherwise than the config says."""
    if not architecture.rotary:
        return
    rope = _parameters(config)
    if rope["rope_type"] not in architecture.rotary:
        yield f"llama.cpp has no rotary scaling of type {rope['rope_type']!r} for it"
    windowed = _windowed_parameters(config)
    if windowed is not None and windowed["rope_type"] != "default":
        yield "llama.cpp does not scale the rotations of blocks with a sliding window"
    if rope["rope_type"] != "yarn":
        return
    if windowed is not None:
        yield "llama.cpp would apply YaRN to the blocks with a sliding window too"
    for name, fixed in _FIXED_IN_YARN.items():
        is_approximated = name == "truncate" and architecture.rounds_yarn_ramp
        if rope.get(name) not in (None, fixed) and not is_approximated:
            yield f"YaRN's {name} is {rope[name]}, and llama.cpp needs {fixed}"


def limits(architecture: Architecture, config: "Config") -> Iterator[str]:
    """Say where llama.cpp's rotations only come near to those of the config."""
    if architecture.rounds_yarn_ramp and _parameters(config).get("truncate") is False:
        yield (
            "llama.cpp rounds the ends of YaRN's ramp to whole frequencies, and this model does "
            "not. As in any GGUF file of its family, attention to distant tokens differs."
        )


def settings_of(architecture: Architecture, config: "Config") -> Settings:
    """Return the rotations' width, base frequency and scaling."""
    if not architecture.rotary:
        return {}
    rope = _parameters(config)
    kind = rope["rope_type"]
    width = head_width(full_attention_config(config))
    if kind != "proportional":  # That kind spans the head, and `factors` stops some frequencies.
        width = int(width * rope.get("partial_rotary_factor", 1))
    settings = {"rope_dimension_count": width, "rope_freq_base": rope["rope_theta"]}
    windowed = _windowed_parameters(config)
    if windowed is not None:
        settings["rope_freq_base_swa"] = windowed["rope_theta"]

    implied_attention_factor = 1.0
    if kind in ("linear", "yarn"):
        factor = rope["factor"]
        if not factor:
            factor = config.max_position_embeddings / rope["original_max_position_embeddings"]
        settings["rope_scaling_type"] = RopeScalingType(kind)
        settings["rope_scaling_factor"] = factor
        # For YaRN, llama.cpp applies this unasked.
        implied_attention_factor += 0.1 * math.log(max(factor, 1))
    if kind in ("yarn", "longrope"):
        settings["rope_scaling_orig_ctx_len"] = rope["original_max_position_embeddings"]
        _, attention_factor = _as_transformers_computes(config, kind)
        if not math.isclose(attention_factor, implied_attention_factor):
            settings["rope_scaling_attn_factors"] = attention_factor / implied_attention_factor
    return settings


def factors(architecture: Architecture, config: "Config") -> dict[str, Tensor]:
    """Return the tensors by which llama.cpp divides each frequency, by their names in the file."""
    if not architecture.rotary:
        return {}
    rope = _parameters(config)
    if rope.get("rope_type") == "longrope":
        return {
            "rope_factors_long.weight": torch.tensor(rope["long_factor"]).float(),
            "rope_factors_short.weight": torch.tensor(rope["short_factor"]).float(),
        }
    if rope.get("rope_type") == "llama3":
        scaled, _ = _as_transformers_computes(config, "llama3")
        unscaled = rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
        return {"rope_freqs.weight": unscaled / scaled}
    if rope.get("rope_type") == "proportional":
        width = head_width(full_attention_config(config))
        divisors = torch.full([width // 2], _STANDSTILL)
        divisors[: int(rope.get("partial_rotary_factor", 1) * width // 2)] = rope.get("factor", 1)
        return {"rope_freqs.weight": divisors}
    return {}


def full_attention_config(config: "Config") -> "Config":
    """Return the config of the blocks that attend to everything. In Gemma 4, theirs differs."""
    if getattr(config, "is_heterogeneous", False):
        return config.per_layer_config["full_attention"]
    return config


def _parameters(config: "Config") -> dict[str, Any]:
    """Return the rotary settings of the blocks that attend to everything."""
    rope: dict[str, Any] = config.rope_parameters.get("full_attention", config.rope_parameters)
    return rope


def _windowed_parameters(config: "Config") -> dict[str, Any] | None:
    """Return the rotary settings of the blocks with a sliding window, if they have their own."""
    rope: dict[str, Any] | None = config.rope_parameters.get("sliding_attention")
    return rope


def _as_transformers_computes(config: "Config", kind: str) -> tuple[Tensor, float]:
    """Return the frequencies, and the factor on queries and keys."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    frequencies, attention_factor = ROPE_INIT_FUNCTIONS[kind](config)
    return frequencies, attention_factor
