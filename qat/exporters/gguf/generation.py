"""When a model stops and how it samples, as its generation config says."""

import logging
from typing import TYPE_CHECKING

from gguf import GGUFWriter

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

# llama.cpp has no list of end tokens, but stops at the token of each of these keys.
_END_KEYS = "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"
# What transformers samples with where the config is silent. The runtimes have other defaults.
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_KEYS = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}


def end_tokens(model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """The tokenizer's comes first, since chat templates take their `eos_token` from it."""
    listed = model.generation_config.eos_token_id
    found = [tokenizer.eos_token_id, *(listed if isinstance(listed, list | tuple) else [listed])]
    size = model.config.get_text_config().vocab_size
    return [index for index in dict.fromkeys(found) if index is not None and 0 <= index < size]


def sampling(model: "PreTrainedModel") -> dict[str, float]:
    """By transformers' names. What the config leaves open is left to the runtime."""
    config = model.generation_config
    stated = {name: v for name in _SAMPLING if (v := getattr(config, name, None)) is not None}
    if config.do_sample is None:
        return stated
    return _SAMPLING | stated | ({} if config.do_sample else {"temperature": 0.0})


def check_ends(model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase") -> None:
    if beyond := end_tokens(model, tokenizer)[len(_END_KEYS) :]:
        message = "llama.cpp takes %d end tokens, so it may not stop at %s. Ollama will."
        logger.warning(message, len(_END_KEYS), tokenizer.convert_ids_to_tokens(beyond))


def add_generation(
    writer: GGUFWriter, model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase"
) -> None:
    ends = end_tokens(model, tokenizer)
    for key, index in zip(_END_KEYS, ends, strict=False):
        writer.add_uint32(f"tokenizer.ggml.{key}_token_id", index)
    if len(ends) > 1:  # for Ollama's own engine
        writer.add_array("tokenizer.ggml.eos_token_ids", ends)
    for name, value in sampling(model).items():
        getattr(writer, f"add_sampling_{_KEYS.get(name, name)}")(type(_SAMPLING[name])(value))
