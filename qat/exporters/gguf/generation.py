"""When a model stops and how it samples, as its generation config says."""

from typing import TYPE_CHECKING

from gguf import GGUFWriter

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

# llama.cpp has no list of end tokens, but stops at the token of each of these keys.
_END_KEYS = "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"
# It also stops at the tokens with these texts, which therefore need no key.
_ENDS_BY_TEXT = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<end_of_turn>",
)
# What transformers samples with where the config is silent. The runtimes have other defaults.
_DEFAULT_SAMPLING = {
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}
_GGUF_SAMPLING_KEYS = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}


def end_tokens(model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """List the end tokens. The tokenizer's is first, since chat templates take that as theirs."""
    in_config = model.generation_config.eos_token_id
    if not isinstance(in_config, list | tuple):
        in_config = [in_config]
    candidates = dict.fromkeys([tokenizer.eos_token_id, *in_config])
    size = model.config.get_text_config().vocab_size
    return [index for index in candidates if index is not None and 0 <= index < size]


def sampling(model: "PreTrainedModel") -> dict[str, float]:
    """Return the sampling defaults, by transformers' names.

    If the config does not say whether to sample, what it leaves open is left to the runtime.
    """
    config = model.generation_config
    settings = {}
    if config.do_sample is not None:
        settings = dict(_DEFAULT_SAMPLING)
    for name in _DEFAULT_SAMPLING:
        if getattr(config, name, None) is not None:
            settings[name] = getattr(config, name)
    if config.do_sample is not None and not config.do_sample:
        settings["temperature"] = 0.0
    return settings


def keyed_end_tokens(model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """Return the end tokens that get a key each. Raise if llama.cpp would run past any other."""
    ends = end_tokens(model, tokenizer)
    if len(ends) <= len(_END_KEYS):
        return ends
    keyed = ends[:1]
    for index in ends[1:]:
        if tokenizer.convert_ids_to_tokens(index) not in _ENDS_BY_TEXT:
            keyed.append(index)
    if len(keyed) > len(_END_KEYS):
        beyond = tokenizer.convert_ids_to_tokens(keyed[len(_END_KEYS) :])
        raise ValueError(
            f"a gguf file holds {len(_END_KEYS)} end tokens, so llama.cpp would not stop at "
            f"{beyond}; shorten eos_token_id in generation_config.json, or export to another format"
        )
    return keyed


def add_generation(
    writer: GGUFWriter, model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase"
) -> None:
    """Write the end tokens and the sampling defaults."""
    for key, index in zip(_END_KEYS, keyed_end_tokens(model, tokenizer), strict=False):
        writer.add_uint32(f"tokenizer.ggml.{key}_token_id", index)
    ends = end_tokens(model, tokenizer)
    if len(ends) > 1:  # Ollama's own engine reads this list.
        writer.add_array("tokenizer.ggml.eos_token_ids", ends)
    for name, value in sampling(model).items():
        add = getattr(writer, f"add_sampling_{_GGUF_SAMPLING_KEYS.get(name, name)}")
        number_type = type(_DEFAULT_SAMPLING[name])  # A config may give 1 for 1.0.
        add(number_type(value))
