"""Text that a model writes itself, for runs without data."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from qat.data.tokens import opening
from qat.utils.devices import device_of
from qat.utils.progress import progress
from qat.utils.tensors import fingerprint, read_tensors, write_tensors

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


VERSION = 1
_TOKENS_AT_ONCE, _CACHE_BYTES = 2**14, 2**30


def sampled_text(
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    rows: int,
    length: int,
    seed: int,
) -> Tensor:
    """`rows` documents of `length` tokens, from the cache if they were sampled before."""
    path = cache_folder() / f"samples-{_fingerprint(model, rows, length, seed)}.safetensors"
    try:
        ids = read_tensors(path)["input_ids"]
    except ValueError:
        ids = _sample(model, tokenizer, rows, length, seed)
        with suppress(OSError):  # a run does not depend on its cache
            write_tensors(
                path, {"input_ids": ids}, {"format": "qat-samples", "version": str(VERSION)}
            )
    return ids


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("QAT_CACHE") or home / "qat")


@torch.no_grad()
def _sample(
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    rows: int,
    length: int,
    seed: int,
) -> Tensor:
    from transformers import GenerationConfig

    device, special = device_of(model), sorted(set(tokenizer.all_special_ids))
    # Varied first tokens give varied topics. Low ids are the common tokens of most vocabularies.
    common = sorted(set(range(min(len(tokenizer), 8192))) - set(special))
    words = [i for i in common if tokenizer.decode([i]).strip().isalpha()] or common
    start = opening(tokenizer)
    # Plain sampling: a model's own settings, such as top-k, would narrow the text.
    config = GenerationConfig(
        do_sample=True,
        top_k=0,
        top_p=1.0,
        temperature=1.0,
        repetition_penalty=1.0,
        max_length=length,
        suppress_tokens=special or None,
        pad_token_id=(special or [0])[0],
        use_cache=True,
    )
    with torch.random.fork_rng([device] if device.type == "cuda" else []), plain_generation(model):
        torch.manual_seed(seed)
        picks = torch.randint(len(words), (rows,)).tolist()
        prompts = torch.tensor([[*start, words[pick]] for pick in picks], device=device)
        if prompts.shape[1] >= length:
            return prompts.cpu()
        at_once = cache_bytes(model, model.dtype) // _token_bytes(model, model.dtype)
        count = min(max(round(rows * length / at_once), 1), rows)  # equal parts
        parts = [
            model.generate(part, attention_mask=torch.ones_like(part), generation_config=config)
            for part in progress(prompts.tensor_split(count), "Sampling text")
        ]
    return torch.cat(parts).cpu()


@contextmanager
def plain_generation(model: "PreTrainedModel") -> Iterator[None]:
    """`generate` takes whatever it is not told from the model's generation config, which could cut,
    narrow or break the text."""
    from transformers import GenerationConfig

    own, model.generation_config = model.generation_config, GenerationConfig()
    try:
        yield
    finally:
        model.generation_config = own


def cache_bytes(model: "PreTrainedModel", dtype: torch.dtype) -> int:
    """About the most that the keys and values take while sampling."""
    return min(_TOKENS_AT_ONCE * _token_bytes(model, dtype), _CACHE_BYTES)


def _token_bytes(model: "PreTrainedModel", dtype: torch.dtype) -> int:
    """The keys and values of one token."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1
    share = (getattr(config, "num_key_value_heads", None) or heads) / heads
    width = getattr(config, "hidden_size", 1) * getattr(config, "num_hidden_layers", 1)
    return max(int(2 * share * width * dtype.itemsize), 1)


def _fingerprint(model: nn.Module, *settings: int) -> str:
    digest = hashlib.sha256(repr((VERSION, type(model).__name__, settings)).encode())
    digest.update(fingerprint(model))
    return digest.hexdigest()[:24]
