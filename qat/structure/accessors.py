"""A model's blocks, and each one's tensors in one layout, whatever its family."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qat.layers.norm import epsilon_of
from qat.layers.packed import is_packed
from qat.structure.families import Family, family_of, find, role_paths
from qat.structure.matrices import Matrix


class Affine(NamedTuple):
    weight: Tensor  # [out, in]
    bias: Tensor | None


class Norm(NamedTuple):
    weight: Tensor  # the factor that is applied, so Gemma's has its 1 added
    bias: Tensor | None
    eps: float
    centered: bool  # LayerNorm, not RMSNorm


class Attention(NamedTuple):
    """Rows are in the order of the heads."""

    query: Affine
    key: Affine
    value: Affine
    output: Affine
    scale: float  # multiplies the scores
    window: int | None  # how many positions a token sees, itself included
    softcap: float | None
    query_norm: Norm | None  # over one head or over all, as its size says
    key_norm: Norm | None


class Mlp(NamedTuple):
    gate: Affine | None
    up: Affine
    down: Affine


class Norms(NamedTuple):
    attention: Norm
    mlp: Norm
    placement: str  # as in `Family`
    after_attention: Norm | None = None  # for "sandwich"
    after_mlp: Norm | None = None


class Heads(NamedTuple):
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class Block:
    """One block, read through its row of the family table."""

    name: str
    module: nn.Module
    family: Family

    def hidden_heads(self) -> Heads:
        heads = attrgetter(self.family.heads)(self._attention)
        hidden, inner = self._affine(self.family.out).weight.shape
        rows = sum(len(part.weight) for part in self._qkv())
        return Heads(hidden, heads, (rows - inner) * heads // (2 * inner), inner // heads)

    def attention(self) -> Attention:
        sizes, module, parts = self.hidden_heads(), self._attention, self._qkv()
        if len(parts) == 1:
            parts = [_rows(parts[0], rows) for rows in self.qkv_rows()]
        query, key, value = parts
        scale = getattr(module, "scaling", sizes.head_dim**-0.5 if self.family.scaled else 1.0)
        config = getattr(module, "config", None)
        window = getattr(module, "sliding_window", getattr(config, "sliding_window", None))
        if getattr(module, "attention_type", None) == "local":
            window = module.config.window_size
        softcap = getattr(module, "attn_logit_softcapping", None)
        q_norm, k_norm = (
            self._norm(f"{self.family.attention}.{name}") if hasattr(module, name) else None
            for name in ("q_norm", "k_norm")
        )
        output = self._affine(self.family.out)
        return Attention(query, key, value, output, scale, window, softcap, q_norm, k_norm)

    def mlp(self) -> Mlp:
        if self.family.down is None:
            raise ValueError(f"{self.name} is a mixture of experts, which has no single MLP")
        parts = [self._affine(path) for path in self.family.mlp_in]
        down = self._affine(self.family.down)
        width = down.weight.shape[1]
        if len(parts[0].weight) == 2 * width:
            parts = [_rows(parts[0], slice(width)), _rows(parts[0], slice(width, None))]
        return Mlp(parts[0] if len(parts) == 2 else None, parts[-1], down)

    def layer_norm(self) -> Norms:
        attention, mlp = (self._norm(path) for path in self.family.norms)
        after = (self._norm(path) for path in self.family.post_norms)
        return Norms(attention, mlp, self.family.placement, *after)

    def matrices(self) -> dict[str, Matrix]:
        """The projections by their roles, in the order in which they run."""
        paths = role_paths(self.family).items()
        return {r: Matrix(self.module.get_submodule(p), self.family.transposed) for r, p in paths}

    def qkv_rows(self) -> list[Tensor]:
        """Which rows of a fused QKV projection are the query's, the key's and the value's."""
        _, heads, kv_heads, head_dim = self.hidden_heads()
        groups = kv_heads if self.family.interleaved else 1
        rows = torch.arange((heads + 2 * kv_heads) * head_dim).view(groups, -1)
        sizes = [count * head_dim // groups for count in (heads, kv_heads, kv_heads)]
        return [part.flatten() for part in rows.split(sizes, 1)]

    @property
    def _attention(self) -> Any:
        return self.module.get_submodule(self.family.attention)

    def _qkv(self) -> list[Affine]:
        return [self._affine(f"{self.family.attention}.{name}") for name in self.family.qkv]

    def _affine(self, path: str) -> Affine:
        layer: Any = self.module.get_submodule(path)
        weight = layer.rounded() if is_packed(layer) else layer.weight
        return Affine(weight.T if self.family.transposed else weight, layer.bias)

    def _norm(self, path: str) -> Norm:
        norm: Any = find(self.module, path)
        style = self.family.norm_style
        centered = style == "layer" and "RMS" not in type(norm).__name__
        weight = 1 + norm.weight if style == "gemma" else norm.weight
        return Norm(weight, getattr(norm, "bias", None), epsilon_of(norm), centered)


def blocks(model: nn.Module) -> list[Block]:
    """Read the blocks of a model through the family table.

    Args:
        model: Any module.

    Returns:
        The blocks that the table describes, in order; none for an unknown family. Each has
        `attention()`, `mlp()`, `layer_norm()` and `hidden_heads()`.
    """
    found = ((name, module, family_of(module)) for name, module in model.named_modules())
    return [Block(name, module, family) for name, module, family in found if family is not None]


def _rows(affine: Affine, rows: Tensor | slice) -> Affine:
    return Affine(affine.weight[rows], None if affine.bias is None else affine.bias[rows])
