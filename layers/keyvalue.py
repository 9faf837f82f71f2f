"""Quantized keys and values for transformers' attention modules.

Every such module hands its keys (after the rotary embedding) and values to `cache.update`, whatever
attention backend follows. Wrapping the cache therefore quantizes the same tensors in training and
in generation, each token once. With a window the cache holds floats, and is rounded as it is read.
"""

import inspect
from typing import Any

from torch import Tensor, nn

from qat.layers.ranges import Observer, load_ranges
from qat.layers.window import check_call, doubled_mask, windowed
from qat.qtypes import QType
from qat.qtypes.ops import quantize, straight_through

_CACHE_ARGUMENTS = ("cache", "past_key_values", "layer_past")


class KeyValueQuantizer(Observer):
    """Rounds an attention module's keys and values, in blocks along the width of a head."""

    RANGES = ("key_range", "value_range")

    def __init__(self, qtype: QType, argument: str, window: int = 0) -> None:
        """`argument` is the keyword under which the attention module takes its cache."""
        super().__init__()
        self.qtype = qtype
        self.window = window
        self.argument = argument

    def forward(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return self._round("key_range", key), self._round("value_range", value)

    def _round(self, range_name: str, x: Tensor) -> Tensor:
        amax = self.activation_range(range_name, x, self.qtype)
        return straight_through(x, quantize(x, self.qtype, whole_range=amax))

    def extra_repr(self) -> str:
        if self.window:
            return f"{self.qtype}, window={self.window}"
        return str(self.qtype)


def cache_argument(module: nn.Module) -> str | None:
    """Return the keyword under which an attention module takes its cache, or None for others."""
    if not type(module).__name__.endswith("Attention"):
        return None
    parameters = inspect.signature(type(module).forward).parameters
    for name in _CACHE_ARGUMENTS:
        if name in parameters:
            return name
    return None


def quantize_keys_and_values(attention: nn.Module, qtype: QType | None, window: int = 0) -> None:
    """Give the keys and values of `attention` this format and window, in place of any others."""
    current = getattr(attention, "kv_quantizer", None)
    if qtype is None:
        if current is not None:
            attention.add_module("kv_quantizer", None)  # the hooks stay, and do nothing
        return
    if current is not None and current.qtype == qtype:
        current.window = window
        return
    if not hasattr(attention, "kv_quantizer"):
        attention.register_forward_pre_hook(_wrap_cache, with_kwargs=True)
        attention.register_forward_hook(_check_cache_was_used, with_kwargs=True)
        attention.register_load_state_dict_pre_hook(load_ranges)
    argument = cache_argument(attention)
    assert argument is not None
    attention.kv_quantizer = KeyValueQuantizer(qtype, argument, window).train(attention.training)


class _QuantizingCache:
    """Wraps a cache for one call, and rounds what is put into it. The cache may be None."""

    def __init__(self, quantizer: KeyValueQuantizer, cache: Any) -> None:
        self.quantizer = quantizer
        self.cache = cache
        self.was_used = False

    def update(self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.was_used = True
        window = self.quantizer.window
        if not window:
            return self._store(*self.quantizer(key, value), *args, **kwargs)
        queries = key.shape[-2]
        keys, values = self._store(key, value, *args, **kwargs)
        rounded_keys, rounded_values = self.quantizer(keys, values)
        keys = windowed(keys, rounded_keys, queries, window)
        return keys, windowed(values, rounded_values, queries, window)

    def _store(self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.cache is None:
            return key, value
        return self.cache.update(key, value, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cache, name)


def _wrap_cache(attention: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    quantizer = attention.kv_quantizer
    if quantizer is None:
        return None
    cache = kwargs.get(quantizer.argument)
    kwargs = {**kwargs, quantizer.argument: _QuantizingCache(quantizer, cache)}
    if quantizer.window:
        check_call(attention, cache, kwargs)
        hidden_states = args[0] if args else kwargs["hidden_states"]
        queries = hidden_states.shape[1]
        if queries > 1:
            kwargs["attention_mask"] = doubled_mask(
                kwargs["attention_mask"], queries, quantizer.window, hidden_states.device
            )
    return args, kwargs


def _check_cache_was_used(attention: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    quantizer = attention.kv_quantizer
    if quantizer is not None and not kwargs[quantizer.argument].was_used:
        raise ValueError(
            f"{type(attention).__name__} does not pass its keys and values through the cache, so "
            "they cannot be quantized; remove `kv` from the plan"
        )
