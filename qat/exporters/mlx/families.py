"""The model types that mlx-lm is known to compute as transformers does, and its names for them.

mlx-lm has its own code for each type, and passes over the settings that it does not know. So a
type is listed only with a test that compares the logits of the two.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from torch import nn

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_FULL, _SLIDING = "full_attention", "sliding_attention"
_ACTIVATION_KEYS = ("hidden_act", "hidden_activation")


@dataclass(frozen=True)
class Family:
    """How mlx-lm's class for one model type differs from that of transformers."""

    renames: tuple[tuple[str, str], ...] = ()
    """Each part of a tensor's name in transformers, with what replaces it."""
    experts: str = "switch_mlp"
    """What replaces the last part of the name of a block's experts."""
    interleaves_experts: bool = False
    """Whether the rows of the experts' gate and up projections alternate in transformers."""
    has_windows: bool = False
    """Whether mlx-lm heeds the sliding window."""
    model_type: str | None = None
    """mlx-lm's name for the type, if it has another."""
    settings: Callable[["PreTrainedConfig"], dict[str, Any]] | None = None
    """Gives the settings of the language model that mlx-lm reads and transformers derives."""

    def name(self, name: str) -> str:
        """Return mlx-lm's name for a module or a tensor."""
        name = f"^{name}"
        for old, new in self.renames:
            name = name.replace(old, new)
        return name.removeprefix("^")


def _head_width(config: "PreTrainedConfig") -> dict[str, Any]:
    usual = config.hidden_size // config.num_attention_heads
    return {"head_dim": getattr(config, "head_dim", None) or usual}


def _qwen3_moe_settings(config: "PreTrainedConfig") -> dict[str, Any]:
    return _head_width(config) | {"num_experts": config.num_experts}


def _gemma3_settings(config: "PreTrainedConfig") -> dict[str, Any]:
    """mlx-lm knows no list of layer types, only how often a layer sees all tokens."""
    kinds = config.layer_types
    for period in range(1, len(kinds) + 1):
        if kinds == [_SLIDING if (i + 1) % period else _FULL for i in range(len(kinds))]:
            return {"sliding_window_pattern": period}
    raise ValueError("mlx-lm needs this model's layers with full attention at equal distances")


def _gemma4_settings(config: "PreTrainedConfig") -> dict[str, Any]:
    if hasattr(config, "global_head_dim"):  # Older versions of transformers keep mlx-lm's keys.
        return {}
    full = config.per_layer_config[config.layer_types.index(_FULL)]
    return {
        "global_head_dim": full.head_dim,
        "num_global_key_value_heads": full.num_key_value_heads,
    }


def _lfm2_settings(config: "PreTrainedConfig") -> dict[str, Any]:
    return {"block_dim": config.hidden_size}


_HEAD_INSIDE = ("^lm_head", "language_model.lm_head")
_MULTIMODAL = (("^model.language_model.", "language_model.model."), _HEAD_INSIDE)
_TEXT_OF_MULTIMODAL = (("^model.", "language_model.model."), _HEAD_INSIDE)
_GEMMA3 = Family(has_windows=True, settings=_gemma3_settings)
_GEMMA4 = Family(experts="experts.switch_glu", has_windows=True, settings=_gemma4_settings)

FAMILIES = {
    "llama": Family(),
    "mistral": Family(),
    "ministral3": Family(),
    "mistral3": Family(_MULTIMODAL),
    "mixtral": Family(((".mlp.", ".block_sparse_moe."),)),
    "qwen2": Family(),
    "qwen2_moe": Family(),
    "qwen3": Family(),
    "qwen3_moe": Family(settings=_qwen3_moe_settings),
    "qwen3_5": Family(_MULTIMODAL),
    "qwen3_5_text": Family(_TEXT_OF_MULTIMODAL, model_type="qwen3_5"),
    "qwen3_5_moe": Family(_MULTIMODAL),
    "qwen3_5_moe_text": Family(_TEXT_OF_MULTIMODAL, model_type="qwen3_5_moe"),
    "gemma": Family(),
    "gemma2": Family(),
    "gemma3": replace(_GEMMA3, renames=_MULTIMODAL),
    "gemma3_text": _GEMMA3,
    "gemma4": replace(_GEMMA4, renames=_MULTIMODAL),
    "gemma4_text": _GEMMA4,
    "gpt_oss": Family(experts="experts", interleaves_experts=True, has_windows=True),
    "glm4": Family(),
    "glm4_moe": Family(settings=_head_width),
    "granite": Family(),
    "lfm2": Family(settings=_lfm2_settings),
    "olmo2": Family(),
    "olmo3": Family(has_windows=True),
    "olmoe": Family(),
    "phi3": Family(),
    "smollm3": Family(),
}


def objection(model: nn.Module) -> str | None:
    """Say why mlx-lm would not compute the model as a whole as transformers does."""
    config = getattr(model, "config", None)
    model_type = getattr(config, "model_type", type(model).__name__)
    if config is None or model_type not in FAMILIES:
        return f"mlx has not been checked with {model_type}, only with {', '.join(FAMILIES)}"
    if model.get_output_embeddings() is None:  # type: ignore[operator]
        return f"mlx-lm runs only models that write text, not {type(model).__name__}"
    text = config.get_text_config()
    if getattr(text, "model_type", None) not in FAMILIES:
        return f"mlx has not been checked with a language model of the type {text.model_type}"
    for key in _ACTIVATION_KEYS:
        usual = getattr(type(text), key, None)
        if usual is not None and getattr(text, key) != usual:
            return f"mlx-lm computes {model_type} with {usual}, not with {getattr(text, key)}"
    try:
        derived_settings(config)
    except ValueError as error:
        return str(error)
    return None


def derived_settings(config: "PreTrainedConfig") -> dict[str, Any]:
    """Return the `Family.settings` of a model. Raise if mlx-lm has none that describe it."""
    derive = FAMILIES[config.model_type].settings
    if derive is None:
        return {}
    return derive(config.get_text_config())


def ignored_window(config: "PreTrainedConfig") -> int | None:
    """Return the length of a sliding window that has an effect, but not in mlx-lm."""
    text = config.get_text_config()
    window: int | None = getattr(text, "sliding_window", None)
    slides = _SLIDING in (getattr(text, "layer_types", None) or [_SLIDING])
    if not window or not slides or FAMILIES[config.model_type].has_windows:
        return None
    if window >= text.max_position_embeddings:
        return None
    return window
