"""Reads the blocks of a known family, and gives their tensors in one layout for all families."""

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
    """The tensors of a linear layer."""

    weight: Tensor  # [out, in]
    bias: Tensor | None


class Norm(NamedTuple):
    """The tensors and settings of a LayerNorm or an RMSNorm."""

    weight: Tensor  # the factor that is applied, so Gemma's has its 1 added
    bias: Tensor | None
    eps: float
    centered: bool  # True for LayerNorm


class Attention(NamedTuple):
    """A block's attention. The rows of its projections are in the order of the heads."""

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
    """A block's MLP, which may have no gate."""

    gate: Affine | None
    up: Affine
    down: Affine


class Norms(NamedTuple):
    """The norms of a block's two branches."""

    attention: Norm
    mlp: Norm
    placement: str  # as in `Family`
    after_attention: Norm | None = None  # for "sandwich"
    after_mlp: Norm | None = None


class Heads(NamedTuple):
    """The sizes of a block's attention."""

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
        """Return the sizes. All but the number of heads follow from the weights' shapes."""
        heads = attrgetter(self.family.heads)(self._attention)
        hidden, query_rows = self._affine(self.family.out).weight.shape
        qkv_rows = sum(len(projection.weight) for projection in self._qkv())
        kv_heads = (qkv_rows - query_rows) * heads // (2 * query_rows)
        return Heads(hidden, heads, kv_heads, head_dim=query_rows // heads)

    def attention(self) -> Attention:
        """Return the attention, with a fused QKV projection taken apart."""
        projections = self._qkv()
        if len(projections) == 1:
            fused = projections[0]
            projections = [_take_rows(fused, rows) for rows in self.qkv_rows()]
        query, key, value = projections
        return Attention(
            query=query,
            key=key,
            value=value,
            output=self._affine(self.family.out),
            scale=self._score_scale(),
            window=self._window(),
            softcap=getattr(self._attention, "attn_logit_softcapping", None),
            query_norm=self._attention_norm("q_norm"),
            key_norm=self._attention_norm("k_norm"),
        )

    def mlp(self) -> Mlp:
        """Return the MLP, with a fused gate and up projection taken apart."""
        if self.family.down is None:
            raise ValueError(f"{self.name} is a mixture of experts, which has no single MLP")
        projections = [self._affine(path) for path in self.family.mlp_in]
        down = self._affine(self.family.down)
        width = down.weight.shape[1]
        first = projections[0]
        if len(first.weight) == 2 * width:
            return Mlp(_take_rows(first, slice(width)), _take_rows(first, slice(width, None)), down)
        if len(projections) == 2:
            return Mlp(gate=first, up=projections[1], down=down)
        return Mlp(gate=None, up=first, down=down)

    def layer_norm(self) -> Norms:
        """Return the norms of both branches, and where they stand."""
        attention, mlp = (self._norm(path) for path in self.family.norms)
        post_norms = [self._norm(path) for path in self.family.post_norms]
        return Norms(attention, mlp, self.family.placement, *post_norms)

    def matrices(self) -> dict[str, Matrix]:
        """Return the projections by their roles, in the order in which they run."""
        return {
            role: Matrix(self.module.get_submodule(path), self.family.transposed)
            for role, path in role_paths(self.family).items()
        }

    def qkv_rows(self) -> list[Tensor]:
        """Return the rows of a fused QKV projection that give the queries, keys and values."""
        _, heads, kv_heads, head_dim = self.hidden_heads()
        groups = kv_heads if self.family.interleaved else 1
        rows = torch.arange((heads + 2 * kv_heads) * head_dim).view(groups, -1)
        sizes = [count * head_dim // groups for count in (heads, kv_heads, kv_heads)]
        return [part.flatten() for part in rows.split(sizes, 1)]

    @property
    def _attention(self) -> Any:
        return self.module.get_submodule(self.family.attention)

    def _score_scale(self) -> float:
        if hasattr(self._attention, "scaling"):
            scale: float = self._attention.scaling
        elif self.family.scaled:
            scale = self.hidden_heads().head_dim ** -0.5
        else:
            scale = 1.0
        return scale

    def _window(self) -> int | None:
        attention = self._attention
        config: Any = getattr(attention, "config", None)
        if getattr(attention, "attention_type", None) == "local":  # as GPT-Neo calls it
            window: int | None = config.window_size
        elif hasattr(attention, "sliding_window"):
            window = attention.sliding_window
        else:
            window = getattr(config, "sliding_window", None)
        return window

    def _attention_norm(self, name: str) -> Norm | None:
        if not hasattr(self._attention, name):
            return None
        return self._norm(f"{self.family.attention}.{name}")

    def _qkv(self) -> list[Affine]:
        return [self._affine(f"{self.family.attention}.{name}") for name in self.family.qkv]

    def _affine(self, path: str) -> Affine:
        layer: Any = self.module.get_submodule(path)
        weight = layer.rounded() if is_packed(layer) else layer.weight
        if self.family.transposed:
            weight = weight.T
        return Affine(weight, layer.bias)

    def _norm(self, path: str) -> Norm:
        norm: Any = find(self.module, path)
        style = self.family.norm_style
        centered = style == "layer" and "RMS" not in type(norm).__name__
        weight = norm.weight
        if style == "gemma":
            weight = 1 + weight
        return Norm(weight, getattr(norm, "bias", None), epsilon_of(norm), centered)


def blocks(model: nn.Module) -> list[Block]:
    """Read the blocks of a model through the family table.

    Args:
        model: Any module.

    Returns:
        The blocks that the table describes, in order; none for an unknown family. Each has
        `attention()`, `mlp()`, `layer_norm()` and `hidden_heads()`.
    """
    known_blocks = []
    for name, module in model.named_modules():
        family = family_of(module)
        if family is not None:
            known_blocks.append(Block(name, module, family))
    return known_blocks


def _take_rows(affine: Affine, rows: Tensor | slice) -> Affine:
    if affine.bias is None:
        return Affine(affine.weight[rows], None)
    return Affine(affine.weight[rows], affine.bias[rows])
