"""A model samples its own text here, for runs that are given no data."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from qat.data import sample_cache
from qat.data.fast_generation import HeadsAsQueries, preallocated_cache
from qat.data.openings import Opening, openings
from qat.utils.devices import device_of
from qat.utils.progress import progress

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

# These limit a batch, unless the caller says how much memory its keys and values may take.
_MAX_BATCH_TOKENS = 2**14
_MAX_CACHE_BYTES = 2**30

_FREE = -1  # marks a position after a row's opening, where the model chooses the token


def sampled_text(
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    rows: int,
    length: int,
    seed: int,
    memory: int | None = None,
) -> Tensor:
    """Return `rows` documents of `length` tokens, from the cache if they were sampled before.

    A caller cannot tell which: the tokens are the same, and the random state stays as it was.
    With `memory`, as many rows are sampled at once as have their keys and values in so many bytes.
    """
    row_openings = list(islice(openings(tokenizer, seed), rows))
    special_ids = sorted(set(tokenizer.all_special_ids))
    batches = batch_count(model, model.dtype, rows, length, memory)
    # Sampling sees nothing of the tokenizer but these arguments, so they make a complete key.
    request = [row_openings, len(tokenizer), special_ids, length, seed, batches]
    key = sample_cache.key_of(model, request)
    ids = sample_cache.read(key)
    if ids is None:
        with _repeatable(model, seed):
            ids = _sample(model, row_openings, len(tokenizer), special_ids, length, seed, batches)
        sample_cache.write(key, ids)
    return ids


@contextmanager
def plain_generation(model: "PreTrainedModel") -> Iterator[None]:
    """Hide the model's generation config.

    `generate` takes from it whatever it is not told, which could cut, narrow or break the text.
    """
    from transformers import GenerationConfig

    original = model.generation_config
    model.generation_config = GenerationConfig()
    try:
        yield
    finally:
        model.generation_config = original


def batch_count(
    model: "PreTrainedModel", dtype: torch.dtype, rows: int, length: int, memory: int | None
) -> int:
    """Return in how many batches of equal size the rows are sampled."""
    tokens = rows * length
    batch_tokens = max(cache_bytes(model, dtype, tokens, memory) // _token_bytes(model, dtype), 1)
    return min(max(round(tokens / batch_tokens), 1), rows)


def cache_bytes(
    model: "PreTrainedModel", dtype: torch.dtype, tokens: int, memory: int | None = None
) -> int:
    """Return about the most that the keys and values take while sampling."""
    if memory is not None:
        return min(tokens * _token_bytes(model, dtype), memory)
    return min(min(tokens, _MAX_BATCH_TOKENS) * _token_bytes(model, dtype), _MAX_CACHE_BYTES)


def _token_bytes(model: "PreTrainedModel", dtype: torch.dtype) -> int:
    """Return the size of one token's keys and values, in all the layers."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1
    key_value_heads = getattr(config, "num_key_value_heads", None) or heads
    total_width = getattr(config, "hidden_size", 1) * getattr(config, "num_hidden_layers", 1)
    return max(int(2 * (key_value_heads / heads) * total_width * dtype.itemsize), 1)


@contextmanager
def _repeatable(model: nn.Module, seed: int) -> Iterator[None]:
    """Run the model without dropout, and on a random state of its own."""
    device = device_of(model)
    accelerators = []
    if device.type != "cpu":
        accelerators.append(device)
    was_training = {module: module.training for module in model.modules()}
    with torch.random.fork_rng(accelerators, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        model.eval()
        try:
            yield
        finally:
            for module, training in was_training.items():
                module.training = training


@torch.no_grad()
def _sample(
    model: "PreTrainedModel",
    row_openings: list[Opening],
    vocabulary: int,
    special_ids: list[int],
    length: int,
    seed: int,
    batches: int,
) -> Tensor:
    """Return a row of `length` tokens for each opening, which fills at most half of it."""
    device = device_of(model)
    rows = len(row_openings)
    forced_ids = torch.full((rows, length), _FREE)
    for row, opening in enumerate(row_openings):
        ids = opening.ids[: max(length // 2, 1)]
        forced_ids[row, : len(ids)] = torch.tensor(ids)
    is_chat = torch.tensor([opening.is_chat for opening in row_openings])
    # The random numbers are drawn here, so that they depend on neither the device nor the batches.
    uniforms = torch.rand(rows, length, generator=torch.Generator().manual_seed(seed))
    special = torch.tensor(special_ids, dtype=torch.long, device=device)

    sampled = []
    for batch in progress(torch.arange(rows).tensor_split(batches), "Sampling text"):
        sampler = _TokenSampler(
            forced_ids=forced_ids[batch].to(device),
            uniforms=uniforms[batch].to(device),
            is_chat=is_chat[batch].to(device),
            special_ids=special,
            vocabulary=vocabulary,
        )
        first_tokens = sampler.forced_ids[:, :1]
        with plain_generation(model), HeadsAsQueries(), preallocated_cache(model, length):
            generated = model.generate(
                first_tokens,
                attention_mask=torch.ones_like(first_tokens),
                max_length=length,
                logits_processor=[sampler],
                use_cache=True,
            )
        sampled.append(generated.cpu())
    return torch.cat(sampled)


@dataclass(eq=False)
class _TokenSampler:
    """A logits processor that chooses each row's next token, for greedy decoding to take.

    It repeats the row's opening, and then samples from the model's unchanged distribution, except
    that only chats may have special tokens.
    """

    forced_ids: Tensor  # [rows, length]
    uniforms: Tensor  # [rows, length], each in [0, 1)
    is_chat: Tensor  # [rows]
    special_ids: Tensor
    vocabulary: int  # the tokenizer's; a model may have more logits

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        position = ids.shape[1]
        special_scores = scores[:, self.special_ids]
        scores[:, self.special_ids] = special_scores.where(self.is_chat[:, None], -torch.inf)

        # The token is the one at which the cumulative distribution passes the uniform number.
        cumulative = scores[:, : self.vocabulary].softmax(-1).cumsum_(-1)
        thresholds = self.uniforms[:, position, None] * cumulative[:, -1:]
        drawn = torch.searchsorted(cumulative, thresholds)

        forced = self.forced_ids[:, position, None]
        token = forced.where(forced != _FREE, drawn).clamp(max=cumulative.shape[1] - 1)
        return scores.zero_().scatter_(1, token, 1.0)
