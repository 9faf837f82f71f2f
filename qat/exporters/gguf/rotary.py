"""Rotary position embeddings and their scaling, in llama.cpp's terms."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from gguf import GGUFWriter, RopeScalingType
from torch import Tensor

from qat.exporters.gguf.architectures import Architecture, head_width

if TYPE_CHECKING:
    from transformers import PreTrainedConfig as Config

_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}  # a file cannot set these


def objections(architecture: Architecture, config: "Config") -> Iterator[str]:
    if not architecture.rotary:
        return
    rope, in_windows = _parameters(config)
    if rope["rope_type"] not in architecture.rotary:
        yield f"llama.cpp has no rotary scaling of type {rope['rope_type']!r} for it"
    if in_windows is not None and in_windows["rope_type"] != "default":
        yield "llama.cpp does not scale the rotations of blocks with a sliding window"
    if in_windows is not None and rope["rope_type"] == "yarn":
        yield "llama.cpp would apply YaRN to the blocks with a sliding window too"
    for name, wanted in _YARN.items() if rope["rope_type"] == "yarn" else ():
        if rope.get(name) not in (None, wanted):
            yield f"YaRN's {name} is {rope[name]}, and llama.cpp needs {wanted}"


def add_settings(writer: GGUFWriter, architecture: Architecture, config: "Config") -> None:
    if not architecture.rotary:
        return
    rope, in_windows = _parameters(config)
    kind, share = rope["rope_type"], rope.get("partial_rotary_factor", 1)
    writer.add_rope_dimension_count(int(head_width(config) * share))
    writer.add_rope_freq_base(rope["rope_theta"])
    if in_windows is not None:
        writer.add_rope_freq_base_swa(in_windows["rope_theta"])
    own_gain = 1.0
    if kind in ("linear", "yarn"):
        factor = rope["factor"] or (
            config.max_position_embeddings / rope["original_max_position_embeddings"]
        )
        writer.add_rope_scaling_type(RopeScalingType(kind))
        writer.add_rope_scaling_factor(factor)
        own_gain += 0.1 * math.log(max(factor, 1))  # which llama.cpp applies for YaRN unasked
    if kind in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        if not math.isclose(gain := _computed(config, kind)[1], own_gain):
            writer.add_rope_scaling_attn_factors(gain / own_gain)


def factors(architecture: Architecture, config: "Config") -> dict[str, Tensor]:
    """The tensors that divide each frequency."""
    rope = _parameters(config)[0] if architecture.rotary else {}
    if rope.get("rope_type") == "longrope":
        return {
            f"rope_factors_{reach}.weight": torch.tensor(rope[f"{reach}_factor"]).float()
            for reach in ("long", "short")
        }
    if rope.get("rope_type") == "llama3":
        actual = _computed(config, "llama3")[0]
        plain = rope["rope_theta"] ** -(torch.arange(len(actual)) / len(actual))
        return {"rope_freqs.weight": plain / actual}
    return {}


def _parameters(config: "Config") -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Those of the model, and those of blocks with a sliding window if they have their own."""
    rope = config.rope_parameters
    return rope.get("full_attention", rope), rope.get("sliding_attention")


def _computed(config: "Config", kind: str) -> tuple[Tensor, float]:
    """The frequencies, and the gain on queries and keys."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    found: tuple[Tensor, float] = ROPE_INIT_FUNCTIONS[kind](config)
    return found
