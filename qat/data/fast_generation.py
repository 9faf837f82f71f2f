"""These contexts speed up transformers' `generate` for a large batch, a token at a time."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle


def preallocated_cache(model: nn.Module, length: int) -> RemovableHandle:
    """Give the model's new caches room for `length` tokens, until the handle is removed.

    Transformers' dynamic cache copies all keys and values for each token, and its static one
    attends to the positions that are still empty. This one does neither.
    """
    from transformers.cache_utils import Cache, DynamicLayer

    class PreallocatedLayer(DynamicLayer):
        def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
            start = self.get_seq_length()
            if start == 0:
                self.lazy_initialization(keys, values)
                self.key_buffer = keys.new_empty(*keys.shape[:-2], length, keys.shape[-1])
                self.value_buffer = values.new_empty(*values.shape[:-2], length, values.shape[-1])
            end = start + keys.shape[-2]
            self.key_buffer[..., start:end, :] = keys
            self.value_buffer[..., start:end, :] = values
            self.keys = self.key_buffer[..., :end, :]
            self.values = self.value_buffer[..., :end, :]
            return self.keys, self.values

    def replace_empty_layers(module: nn.Module, args: object, kwargs: dict[str, Any]) -> None:
        caches = [value for value in kwargs.values() if isinstance(value, Cache)]
        for cache in caches:
            for index, layer in enumerate(getattr(cache, "layers", ())):
                if type(layer) is DynamicLayer and layer.get_seq_length() == 0:
                    cache.layers[index] = PreallocatedLayer()

    return model.register_forward_pre_hook(replace_empty_layers, with_kwargs=True)


class HeadsAsQueries(TorchFunctionMode):
    """On a CPU, passes the heads that share their keys to attention as the queries of one head.

    In bf16, a CPU's attention is several times slower for one query than for a few.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and _is_one_cpu_query(args, kwargs):
            return _attention_with_heads_as_queries(*args, **kwargs)
        return func(*args, **kwargs)


def _is_one_cpu_query(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether attention has one query for each head, and one mask for all the heads."""
    if len(args) != 3 or kwargs.get("is_causal"):
        return False
    mask = kwargs.get("attn_mask")
    if mask is not None and mask.shape[1:3] != (1, 1):
        return False
    query: Tensor = args[0]
    return query.is_cpu and query.ndim == 4 and query.shape[2] == 1


def _attention_with_heads_as_queries(
    query: Tensor, key: Tensor, value: Tensor, **kwargs: Any
) -> Tensor:
    grouped = query[:, :, 0].unflatten(1, (key.shape[1], -1))  # [batch, key heads, group, width]
    group_size = grouped.shape[2]
    # A head that shares its keys with no other is passed twice.
    queries = grouped.expand(-1, -1, max(group_size, 2), -1)
    attended = F.scaled_dot_product_attention(queries, key, value, **kwargs)
    return attended[:, :, :group_size].flatten(1, 2)[:, :, None]
