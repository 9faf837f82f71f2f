"""`Layout`: what llama.cpp calls a family's tensors, and how it wants them arranged."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from transformers import PreTrainedConfig as Config

Change = Callable[["Config", str, Tensor], Tensor]
"""Takes the config, a tensor's role and the tensor, and returns the tensor for the file."""

_IN_A_BLOCK = re.compile(r".*?\.(\d+)\.(.*)")


def _unchanged(config: "Config", role: str, tensor: Tensor) -> Tensor:
    return tensor


@dataclass(frozen=True)
class Layout:
    """How the parameters of a model become the tensors of a file."""

    names: Mapping[str, str] = field(default_factory=dict)
    """llama.cpp's name for each module or parameter, by the end of its path. Neither includes the
    block. Two names, with a space between them, share the parameter."""
    halves: Callable[[Tensor], Sequence[Tensor]] = lambda rows: rows.chunk(2, -2)
    """Divides a parameter between its two names."""
    arranged: Change = _unchanged
    """Reorders a tensor. It is also given the bytes of quantized matrices, as [rows, bytes], so it
    may move only whole rows, or runs of columns that are whole blocks."""
    converted: Change = _unchanged
    """Changes the values or the shape of a tensor that is in float."""

    def names_of(self, key: str) -> list[str]:
        """Return the names that are declared for the parameter `key`, which may be none."""
        prefix = ""
        in_block = _IN_A_BLOCK.fullmatch(key)
        if in_block is not None:
            prefix, key = f"blk.{in_block[1]}.", in_block[2]
        owner, _, leaf = key.rpartition(".")
        for path, suffix in ((key, ""), (owner, f".{leaf}")):
            for ending, names in self.names.items():
                if f".{path}".endswith(f".{ending}"):
                    return [f"{prefix}{name}{suffix}" for name in names.split()]
        return []


def role_of(name: str) -> str:
    """Return a tensor's name without its block and its kind: "attn_q" for "blk.0.attn_q.weight"."""
    return re.sub(r"^(v\.)?blk\.\d+\.|\.(weight|bias)$", "", name)


def pair_neighbours(config: "Config", role: str, rows: Tensor) -> Tensor:
    """Interleave the halves of each query and key head, for a llama.cpp that rotates neighbours."""
    if role not in ("attn_q", "attn_k"):
        return rows
    return rows.unflatten(0, (-1, 2, head_width(config) // 2)).transpose(1, 2).flatten(0, 2)


def add_one_to_norms(config: "Config", role: str, values: Tensor) -> Tensor:
    """Add the 1 that some families add to a norm's weight at each call, and llama.cpp does not."""
    if role.endswith("norm"):
        return values + 1
    return values


def decay_rates(logarithms: Tensor) -> Tensor:
    """Turn a recurrent layer's `A_log` into its `A`. In fp64, all machines give the same result."""
    return -logarithms.double().exp().float()


def head_width(config: "Config") -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
