"""The graphs that a model becomes, each with its inputs and outputs.

An encoder or a classifier is one graph. So is a language model, which also takes and returns its
cache. An encoder-decoder is two: the encoder's graph also computes the keys and values of
cross-attention, so that the decoder's need not do so for each token.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from qat.tasks.causal_lm import CausalLM
from qat.tasks.choosing import task_of
from qat.utils.batches import Inputs, call

if TYPE_CHECKING:
    from transformers import DynamicCache, PreTrainedModel

MODEL = "model.onnx"
ENCODER = "encoder_model.onnx"
DECODER = "decoder_model.onnx"
PAST = "past_key_values"
PRESENT = "present"
CROSS = "cross"
"""The three prefixes of the caches' tensors, which are named `PREFIX.LAYER.key` and `.value`."""

# No two sizes of an example are equal, and none is 1, since a trace would rely on either.
_BATCH, _TOKENS, _PAST_TOKENS, _SOURCE_TOKENS = 2, 3, 5, 7
_USUAL_IMAGE_SIZE = 224
_SOUND_SAMPLES = 4000
_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_OUTPUTS = ("logits", "start_logits", "end_logits", "last_hidden_state", "pooler_output")

Axes = dict[int, str]
"""The name of each axis of an input whose size may vary."""


class Graph(NamedTuple):
    """One file of an export."""

    compute: Callable[["PreTrainedModel", Inputs], Inputs]
    """Gives the named outputs for the named inputs."""
    example: Inputs
    axes: dict[str, Axes]


def graphs_of(model: "PreTrainedModel") -> dict[str, Graph]:
    """Return the model's graphs by their files' names. This calls the model, for its shapes."""
    if model.config.is_encoder_decoder:
        return _encoder_and_decoder(model)
    if is_decoder(model):
        return {MODEL: _language_model(model)}
    return {MODEL: Graph(_run_once, *_source(model))}


def file_names(model: "PreTrainedModel") -> list[str]:
    """Name the files of `graphs_of`."""
    if model.config.is_encoder_decoder:
        return [ENCODER, DECODER]
    return [MODEL]


def is_decoder(model: "PreTrainedModel") -> bool:
    """Tell whether the model is a causal language model."""
    return model.can_generate() and isinstance(task_of(model), CausalLM)


def example_source(model: "PreTrainedModel") -> Inputs:
    """Return inputs that the model, or its encoder, takes. Only their shapes mean anything."""
    return _source(model)[0]


def _source(model: "PreTrainedModel") -> tuple[Inputs, dict[str, Axes]]:
    """Return an example of a text, an image or a sound, and the axes of each of its tensors."""
    config = model.config
    name = model.main_input_name
    if name == "input_ids":
        tokens = torch.ones(_BATCH, _SOURCE_TOKENS, dtype=torch.long)
        example = {name: tokens, "attention_mask": tokens.clone()}
        takes_types = "token_type_ids" in inspect.signature(model.forward).parameters
        if takes_types and getattr(config, "type_vocab_size", 0) > 1:
            example["token_type_ids"] = torch.zeros_like(tokens)
        return example, {key: {0: "batch", 1: "sequence"} for key in example}

    if name == "pixel_values":
        config = getattr(config, "encoder", config)
        size = getattr(config, "image_size", None)
        axes = {0: "batch"}
        # Position embeddings fix the size. A model of convolutions alone takes any.
        if size is None:
            size = _USUAL_IMAGE_SIZE
            axes |= {2: "height", 3: "width"}
        height, width = (size, size) if isinstance(size, int) else size
        return {name: torch.zeros(_BATCH, config.num_channels, height, width)}, {name: axes}

    if name == "input_features" and config.model_type == "whisper":
        features = torch.zeros(_BATCH, config.num_mel_bins, 2 * config.max_source_positions)
        return {name: features}, {name: {0: "batch"}}
    if name == "input_values" and hasattr(config, "num_mel_bins"):  # A spectrogram of one length.
        spectrogram = torch.zeros(_BATCH, config.max_length, config.num_mel_bins)
        return {name: spectrogram}, {name: {0: "batch"}}
    if name == "input_values":
        example = {name: torch.zeros(_BATCH, _SOUND_SAMPLES)}
        if getattr(config, "feat_extract_norm", None) == "layer":  # The others take no mask.
            example["attention_mask"] = torch.ones(_BATCH, _SOUND_SAMPLES, dtype=torch.long)
        return example, {key: {0: "batch", 1: "samples"} for key in example}
    raise ValueError(f"the shape of its {name} is not known")


def _run_once(model: "PreTrainedModel", inputs: Inputs) -> Inputs:
    output = call(model, inputs)
    outputs = {name: output[name] for name in _OUTPUTS if name in output}
    if not outputs:
        raise ValueError(f"it returns none of {', '.join(_OUTPUTS)}")
    return outputs


def _language_model(model: "PreTrainedModel") -> Graph:
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    if kinds - _ATTENTION_LAYERS:
        raise ValueError(f"its {min(kinds - _ATTENTION_LAYERS)} layers have a state of their own")
    earlier = torch.ones(_BATCH, _PAST_TOKENS, dtype=torch.long)
    past = _named(PAST, _run_for_cache(model, _cache({}, PAST), input_ids=earlier))
    example = {
        "input_ids": torch.ones(_BATCH, _TOKENS, dtype=torch.long),
        "attention_mask": torch.ones(_BATCH, _PAST_TOKENS + _TOKENS, dtype=torch.long),
    }
    if "position_ids" in inspect.signature(model.forward).parameters:
        example["position_ids"] = torch.arange(_TOKENS).repeat(_BATCH, 1) + _PAST_TOKENS
    axes = {name: {0: "batch", 1: "sequence"} for name in example}
    axes["attention_mask"] = {0: "batch", 1: "total_sequence"}
    return Graph(_run_language_model, example | past, axes | _cache_axes(past, "past_sequence"))


def _run_language_model(model: "PreTrainedModel", inputs: Inputs) -> Inputs:
    cache = _cache(inputs, PAST)
    others = {name: tensor for name, tensor in inputs.items() if not name.startswith(PAST)}
    logits = model(**others, past_key_values=cache, use_cache=True).logits
    return {"logits": logits, **_named(PRESENT, cache)}


def _encoder_and_decoder(model: "PreTrainedModel") -> dict[str, Graph]:
    if not model.can_generate():
        raise ValueError("it has an encoder and a decoder, but writes no text")
    source, source_axes = _source(model)
    earlier = torch.ones(_BATCH, _PAST_TOKENS, dtype=torch.long)
    cache = _run_for_cache(model, _both_caches({}), **source, decoder_input_ids=earlier)
    past = _named(PAST, cache.self_attention_cache)
    encoded = _run_encoder(model, source)
    cross = {name: tensor for name, tensor in encoded.items() if name.startswith(CROSS)}

    example = {"input_ids": torch.ones(_BATCH, _TOKENS, dtype=torch.long), **encoded, **past}
    axes = _cache_axes(past, "past_sequence") | _cache_axes(cross, "encoder_sequence")
    axes["input_ids"] = {0: "batch", 1: "sequence"}
    axes["encoder_hidden_states"] = {0: "batch", 1: "encoder_sequence"}
    if "input_ids" in source:
        example["encoder_attention_mask"] = source["attention_mask"]
        axes["encoder_attention_mask"] = axes["encoder_hidden_states"]
    return {
        ENCODER: Graph(_run_encoder, source, source_axes),
        DECODER: Graph(_run_decoder, example, axes),
    }


def _run_encoder(model: "PreTrainedModel", inputs: Inputs) -> Inputs:
    """Decode one token too. Of that, only the projections of cross-attention stay in the graph."""
    first = inputs[model.main_input_name]
    start = torch.zeros(first.shape[0], 1, dtype=torch.long)
    cache = _both_caches({})
    output = model(**inputs, decoder_input_ids=start, past_key_values=cache, use_cache=True)
    cross = _named(CROSS, cache.cross_attention_cache)
    return {"encoder_hidden_states": output.encoder_last_hidden_state, **cross}


def _run_decoder(model: "PreTrainedModel", inputs: Inputs) -> Inputs:
    from transformers.modeling_outputs import BaseModelOutput

    cache = _both_caches(inputs)
    logits = model(
        encoder_outputs=BaseModelOutput(inputs["encoder_hidden_states"]),
        attention_mask=inputs.get("encoder_attention_mask"),
        decoder_input_ids=inputs["input_ids"],
        past_key_values=cache,
        use_cache=True,
    ).logits
    return {"logits": logits, **_named(PRESENT, cache.self_attention_cache)}


def _run_for_cache(model: "PreTrainedModel", cache: Any, **inputs: Tensor) -> Any:
    """Return the empty `cache` once the model has filled it."""
    output = model(**inputs, past_key_values=cache, use_cache=True)
    if output.get("past_key_values") is not cache or not cache.get_seq_length():
        raise ValueError("it keeps another state than keys and values")
    return cache


def _cache(inputs: Mapping[str, Tensor], prefix: str) -> "DynamicCache":
    """Build a cache of the named tensors. It keeps every token: masks apply a sliding window."""
    from transformers import DynamicCache

    cache = DynamicCache()
    layers = sum(name.startswith(f"{prefix}.") for name in inputs) // 2
    for layer in range(layers):
        cache.update(inputs[f"{prefix}.{layer}.key"], inputs[f"{prefix}.{layer}.value"], layer)
    return cache


def _both_caches(inputs: Mapping[str, Tensor]) -> Any:
    from transformers import EncoderDecoderCache

    return EncoderDecoderCache(_cache(inputs, PAST), _cache(inputs, CROSS))


def _named(prefix: str, cache: "DynamicCache") -> Inputs:
    tensors = {}
    for index, layer in enumerate(cache.layers):
        tensors[f"{prefix}.{index}.key"] = layer.keys.contiguous()
        tensors[f"{prefix}.{index}.value"] = layer.values.contiguous()
    return tensors


def _cache_axes(names: Iterable[str], sequence: str) -> dict[str, Axes]:
    return {name: {0: "batch", 2: sequence} for name in names}
