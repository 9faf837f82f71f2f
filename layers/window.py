"""A sliding window of recent positions that stay in float, while older ones are rounded.

In a decoding step the window is the end of the cache. In a pass over a whole sequence each query
has a window of its own. Attention then gets the rounded keys followed by the float ones, under a
mask that shows a query each position once. So training and evaluation compute what generation does.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qat.qtypes.ops import check_operand


def round_before_window(
    x: Tensor, round_values: Callable[[Tensor], Tensor], dim: int, window: int
) -> Tensor:
    """Apply `round_values` to all but the last `window` positions along `dim`."""
    check_operand(x, dim)
    if type(window) is not int or window < 0:
        raise ValueError(f"a window is a number of positions, at least 0, not {window!r}")
    old, recent = x.tensor_split([max(x.shape[dim] - window, 0)], dim)
    return torch.cat((round_values(old), recent), dim)


def check_attention(attention: nn.Module) -> None:
    """Refuse an attention module that would not heed a mask over twice its keys."""
    forward = inspect.unwrap(type(attention).forward)
    uses_interface = "ALL_ATTENTION_FUNCTIONS" in forward.__code__.co_names
    if not (uses_interface and getattr(attention, "is_causal", False)):
        raise ValueError(
            "kv_window needs causal attention through transformers' attention interface, which "
            f"{type(attention).__name__} lacks"
        )


def check_call(attention: Any, cache: Any, arguments: dict[str, Any]) -> None:
    """Refuse a call in which the window would not be the end of what each query sees."""
    if attention.config._attn_implementation not in ("eager", "sdpa"):
        raise ValueError("kv_window needs a mask, so only eager and sdpa attention can run it")
    if getattr(cache, "is_compileable", False):
        raise ValueError("kv_window needs a dynamic cache, not a static one")
    if "attention_mask" not in arguments:
        raise ValueError(f"kv_window cannot find the mask in {type(attention).__name__}'s call")


def doubled_mask(mask: Tensor | None, queries: int, window: int, device: torch.device) -> Tensor:
    """Return the mask for the rounded keys followed by the float ones.

    `mask` is [batch, 1, queries, keys], boolean or additive. None means plainly causal.
    """
    if mask is None:
        mask = torch.ones(1, 1, queries, queries, dtype=torch.bool, device=device).tril()
    positions = torch.arange(mask.shape[-1], device=device)
    is_old = positions[-queries:, None] - positions >= window
    hidden: float = False
    if mask.is_floating_point():
        hidden = torch.finfo(mask.dtype).min
    return torch.cat((mask.masked_fill(~is_old, hidden), mask.masked_fill(is_old, hidden)), -1)


def windowed(values: Tensor, rounded: Tensor, queries: int, window: int) -> Tensor:
    """Return the keys or values, [batch, heads, positions, width], that attention is to read."""
    if queries == 1:
        return torch.cat((rounded[..., :-window, :], values[..., -window:, :]), -2)
    return torch.cat((rounded, values), -2)
