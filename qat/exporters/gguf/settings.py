"""A config as the keys of a file, and where llama.cpp would compute otherwise than it says."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from gguf import GGUFWriter

from qat.exporters.gguf import rotary
from qat.exporters.gguf.families.base import Architecture, Settings, period_of_full_attention
from qat.exporters.gguf.layout import head_width

if TYPE_CHECKING:
    from transformers import PreTrainedConfig as Config


def objections(architecture: Architecture, config: "Config") -> Iterator[str]:
    """Say where llama.cpp would compute something else than the config says."""
    yield from unmet_assumptions(config, architecture.assumed_config(config))
    yield from architecture.extra_objections(config)
    activation = activation_of(config)
    if activation not in architecture.activations:
        yield f"its activation is {activation}, and llama.cpp's is {architecture.activations[0]}"
    if architecture.square_attention:
        width = head_width(config) * config.num_attention_heads
        if width != config.hidden_size:
            yield f"its heads are {width} wide together, and llama.cpp needs {config.hidden_size}"
    period = architecture.window_period
    if period and period_of_full_attention(config, period) is None:
        yield "its blocks without a sliding window are not evenly spaced"
    yield from rotary.objections(architecture, config)


def unmet_assumptions(config: "Config", assumptions: Mapping[str, Any]) -> Iterator[str]:
    """Describe the fields of `config`, named by dotted paths, that have other values."""
    for path, assumed in assumptions.items():
        actual: Any = config
        for name in path.split("."):
            actual = _field(actual, name)
        are_both_off = not actual and not assumed  # None, False and [] mean the same.
        if actual != assumed and not are_both_off:
            yield f"{path} is {actual}, and llama.cpp needs {assumed}"


def activation_of(config: "Config") -> str:
    """Name the activation of the MLP. LFM2's config has no field for it."""
    fields = ("hidden_activation", "activation_function", "hidden_act")
    return next((getattr(config, name) for name in fields if hasattr(config, name)), "silu")


def settings_of(architecture: Architecture, config: "Config") -> Settings:
    """Return the model's sizes and constants."""
    block = rotary.full_attention_config(config)
    settings = {
        "vocab_size": config.vocab_size,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": _mlp_width(config),
        "head_count": config.num_attention_heads,
        "head_count_kv": getattr(block, "num_key_value_heads", config.num_attention_heads),
        "key_length": head_width(block),
        "value_length": head_width(block),
        "layer_norm_rms_eps": getattr(config, "rms_norm_eps", None),
        "layer_norm_eps": getattr(config, "layer_norm_epsilon", None),
    }
    settings |= _context_settings(architecture, config)
    settings |= rotary.settings_of(architecture, config)
    return settings | architecture.extra_settings(config)


def add_settings(writer: GGUFWriter, settings: Settings) -> None:
    for name, value in settings.items():
        if value is not None:
            getattr(writer, f"add_{name}")(value)


def _field(holder: object, name: str) -> Any:
    """Return a field of a config or an entry of a dict, or None if there is none."""
    if isinstance(holder, dict):
        return holder.get(name)
    return getattr(holder, name, None)


def _mlp_width(config: "Config") -> int:
    """Return the MLP's inner width. GPT-2 has another name for it, and a default."""
    for name in ("intermediate_size", "n_inner", "moe_intermediate_size"):
        if getattr(config, name, None):
            return int(getattr(config, name))
    return int(4 * config.hidden_size)


def _context_settings(architecture: Architecture, config: "Config") -> Settings:
    """Return the length of the context, and any sliding window."""
    settings = {}
    context = config.max_position_embeddings
    window = getattr(config, "sliding_window", None)
    if architecture.window_period:
        settings["sliding_window"] = window
        period = period_of_full_attention(config, architecture.window_period)
        if period != architecture.window_period:
            settings["sliding_window_pattern"] = period
    elif window and "sliding_attention" in getattr(config, "layer_types", ["sliding_attention"]):
        # llama.cpp has no window for this family, which makes no difference up to its length.
        context = min(window, context)
    return settings | {"context_length": context}
