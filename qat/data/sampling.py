"""Text that a model writes itself, for runs without data."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from qat.data import sample_cache
from qat.data.openings import Opening, openings
from qat.data.sample_cache import cache_folder as cache_folder
from qat.utils.devices import device_of
from qat.utils.progress import progress

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


_TOKENS_AT_ONCE, _CACHE_BYTES = 2**14, 2**30


def sampled_text(
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    rows: int,
    length: int,
    seed: int,
    memory: int | None = None,
) -> Tensor:
    """`rows` documents of `length` tokens, from the cache if they were sampled before.

    A caller cannot tell which: the tokens are the same, and the random state stays as it was.
    With `memory`, as many rows are sampled at once as have their keys and values in so many bytes.
    """
    starts = list(islice(openings(tokenizer, seed), rows))
    # The openings and these two facts are all that sampling takes from the tokenizer.
    request = [starts, len(tokenizer), sorted(set(tokenizer.all_special_ids)), length, seed]
    batches = batch_count(model, model.dtype, rows, length, memory)
    request.append(batches)
    key = sample_cache.key_of(model, request)
    ids = sample_cache.read(key)
    if ids is None:
        with _repeatable(model, seed):
            ids = _sample(model, tokenizer, starts, length, seed, batches)
        sample_cache.write(key, ids)
    return ids


@contextmanager
def _repeatable(model: nn.Module, seed: int) -> Iterator[None]:
    """Runs the model without dropout, and on a random state of its own."""
    device = device_of(model)
    accelerators = []
    if device.type != "cpu":
        accelerators.append(device)
    modes = {module: module.training for module in model.modules()}
    with torch.random.fork_rng(accelerators, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        model.eval()
        try:
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode


@torch.no_grad()
def _sample(
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    starts: list[Opening],
    length: int,
    seed: int,
    count: int,
) -> Tensor:
    device, rows = device_of(model), len(starts)
    given = torch.tensor(
        [[*start.ids[: max(length // 2, 1)], *[-1] * length][:length] for start in starts]
    )
    is_chat = torch.tensor([start.is_chat for start in starts])
    chances = torch.rand(rows, length, generator=torch.Generator().manual_seed(seed))
    special = torch.tensor(sorted(set(tokenizer.all_special_ids)), dtype=torch.long, device=device)

    def write(part: Tensor) -> Tensor:
        fixed, draws, may_end = (x[part].to(device) for x in (given, chances, is_chat))

        def choose(ids: Tensor, scores: Tensor) -> Tensor:
            """Plain sampling, by a search in the running sum, which `multinomial` is slower at."""
            place = ids.shape[1]
            scores[:, special] = scores[:, special].where(may_end[:, None], -torch.inf)
            sums = scores[:, : len(tokenizer)].softmax(-1).cumsum_(-1)
            drawn = torch.searchsorted(sums, draws[:, place, None] * sums[:, -1:])
            token = fixed[:, place, None].where(fixed[:, place, None] >= 0, drawn)
            return scores.zero_().scatter_(1, token.clamp(max=sums.shape[1] - 1), 1.0)

        options = {"max_length": length, "logits_processor": [choose], "use_cache": True}
        first = fixed[:, :1]
        with plain_generation(model), _OneTokenAtATime(), _cache_in_place(model, length):
            made: Tensor = model.generate(first, attention_mask=torch.ones_like(first), **options)
        return made.cpu()

    return torch.cat(
        [write(p) for p in progress(torch.arange(rows).tensor_split(count), "Sampling text")]
    )


def _cache_in_place(model: nn.Module, length: int) -> RemovableHandle:
    """Transformers' dynamic cache copies all keys and values for each token, and its static one
    attends to the places that are still empty. This does neither."""
    from transformers.cache_utils import Cache, DynamicLayer

    class InPlace(DynamicLayer):
        def update(self, *states: Any, **_: Any) -> tuple[Tensor, Tensor]:
            start, new = self.get_seq_length(), states[:2]
            if not start:
                self.lazy_initialization(*new)
                self.rooms = [x.new_empty(*x.shape[:-2], length, x.shape[-1]) for x in new]
            end = start + new[0].shape[-2]
            for room, x in zip(self.rooms, new, strict=True):
                room[..., start:end, :] = x
            self.keys, self.values = (room[..., :end, :] for room in self.rooms)
            return self.keys, self.values

    def swap(module: nn.Module, args: object, kwargs: dict[str, Any]) -> None:
        for cache in (value for value in kwargs.values() if isinstance(value, Cache)):
            for index, layer in enumerate(getattr(cache, "layers", ())):
                if type(layer) is DynamicLayer and not layer.get_seq_length():
                    cache.layers[index] = InPlace()

    return model.register_forward_pre_hook(swap, with_kwargs=True)


class _OneTokenAtATime(TorchFunctionMode):
    """Gives the CPU's libraries the shapes that they are fast at.

    Their bf16 attention is several times slower for one query than for a few, so the heads that
    share their keys go as the queries of one head. Their fp32 product of a few dozen rows is faster
    with the weight on the left.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and not kwargs and args[0].is_cpu and args[0].dtype == torch.float32:
            x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
            y = (weight @ x.reshape(-1, x.shape[-1]).T).T.contiguous().view(*x.shape[:-1], -1)
            return y if bias is None else y + bias
        if func is F.scaled_dot_product_attention and len(args) == 3:
            (query, key, value), mask = args, kwargs.get("attn_mask")
            alike = not kwargs.get("is_causal") and (mask is None or mask.shape[1:3] == (1, 1))
            if query.is_cpu and query.ndim == 4 and query.shape[2] == 1 and alike:
                grouped = query[:, :, 0].unflatten(1, (key.shape[1], -1))
                size = grouped.shape[2]
                mixed = func(grouped.expand(-1, -1, max(size, 2), -1), key, value, **kwargs)
                return mixed[:, :, :size].flatten(1, 2)[:, :, None]
        return func(*args, **kwargs)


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


def batch_count(
    model: "PreTrainedModel", dtype: torch.dtype, rows: int, length: int, memory: int | None
) -> int:
    """Return in how many batches of equal size the rows are sampled."""
    tokens = rows * length
    at_once = max(cache_bytes(model, dtype, tokens, memory) // _token_bytes(model, dtype), 1)
    return min(max(round(tokens / at_once), 1), rows)


def cache_bytes(
    model: "PreTrainedModel", dtype: torch.dtype, tokens: int, memory: int | None = None
) -> int:
    """Return about the most that the keys and values take while sampling."""
    if memory is not None:
        return min(tokens * _token_bytes(model, dtype), memory)
    return min(min(tokens, _TOKENS_AT_ONCE) * _token_bytes(model, dtype), _CACHE_BYTES)


def _token_bytes(model: "PreTrainedModel", dtype: torch.dtype) -> int:
    """The keys and values of one token."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1
    share = (getattr(config, "num_key_value_heads", None) or heads) / heads
    width = getattr(config, "hidden_size", 1) * getattr(config, "num_hidden_layers", 1)
    return max(int(2 * share * width * dtype.itemsize), 1)
