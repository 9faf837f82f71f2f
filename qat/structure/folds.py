"""Folds: the places in a block where a scale or a rotation of an input costs nothing at run time.

The module that produces the input takes the change, and the matrices that read it take the inverse.
`listed_folds` has them from the family table, and `fold_search.py` finds them in any other block.
"""

from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor, nn

from qat.qtypes.hadamard import rotate_channels
from qat.structure.accessors import Block
from qat.structure.edits import Edit, Edits
from qat.structure.matrices import Matrix


@dataclass(frozen=True)
class Fold:
    """Matrices that share an input, whose channels come from `source` up to a mixing of tokens."""

    readers: tuple[Matrix, ...]
    source: nn.Module | Matrix
    """A norm, or an earlier matrix."""
    rows: Tensor | None = None
    """If the source is a matrix, its rows that give those channels, as [heads, channels].

    One of these heads may feed several of the readers', as in grouped-query attention.
    """
    norm_adds_one: bool = False
    """Whether the source is a norm that multiplies by 1 + its weight."""
    can_rotate: bool = False
    """Whether each head's channels may be rotated, as well as scaled."""

    @property
    def source_module(self) -> nn.Module:
        if isinstance(self.source, Matrix):
            return self.source.module
        return self.source

    @property
    def modules(self) -> list[nn.Module]:
        """The modules that `scale` and `rotate` change."""
        return [self.source_module, *(reader.module for reader in self.readers)]

    def mean_by_source(self, values: Tensor) -> Tensor:
        """Average `values`, one for each of the readers' channels, for each of the source's."""
        if self.rows is None:
            return values
        heads, width = self.rows.shape
        return values.view(heads, -1, width).mean(1)

    def scale(self, factors: Tensor) -> Edits:
        """Divide the source's channels by `factors`, and multiply the readers' columns by them."""
        edits: Edits = []
        if isinstance(self.source, Matrix):
            assert self.rows is not None
            divide = Edit("divide_rows", factors.flatten(), self.rows.flatten())
            edits += _apply(divide, self.source)
            heads_fed = self.readers[0].weight().shape[1] // factors.numel()
            factors = factors.repeat_interleave(heads_fed, 0)
        else:
            self._divide_norm(self.source, factors)
        for reader in self.readers:
            edits += _apply(Edit("multiply_columns", factors.flatten()), reader)
        return edits

    def rotate(self, axes: Tensor) -> Edits:
        """Turn each head's channels x into x `axes`, and have the readers undo that.

        `axes` holds an invertible matrix for each head, in fp64 on the CPU.
        """
        assert isinstance(self.source, Matrix) and self.rows is not None
        weight = self.source.weight()
        dtype = torch.promote_types(weight.dtype, torch.float32)
        forward = axes.to(dtype).contiguous().to(weight.device)
        inverse = axes.inverse().mT.to(dtype).contiguous().to(weight.device)
        edits = _apply(Edit("rotate_rows", forward, self.rows.flatten()), self.source)
        for reader in self.readers:
            edits += _apply(Edit("rotate_columns", inverse), reader)
        return edits

    def hadamard(self) -> Tensor:
        """Return `axes` for `rotate`: Hadamard blocks of the largest size that divides a head."""
        assert self.rows is not None
        heads, width = self.rows.shape
        largest_power_of_two = width & -width
        axes = rotate_channels(torch.eye(width, dtype=torch.float64), largest_power_of_two)
        return axes.expand(heads, -1, -1)

    def _divide_norm(self, norm: nn.Module, factors: Tensor) -> None:
        weight = cast(Tensor, norm.weight)
        offset = float(self.norm_adds_one)
        weight.copy_((weight + offset) / factors - offset)
        bias = getattr(norm, "bias", None)
        if isinstance(bias, Tensor):
            bias.div_(factors)


def listed_folds(block: Block) -> list[Fold]:
    """Return the folds of a block whose family has a row in the table."""
    family = block.family
    matrices = block.matrices()
    attention_out = matrices.pop("attention_out")
    mlp_down = matrices.pop("mlp_down", None)
    qkv = tuple(matrix for role, matrix in matrices.items() if role.startswith("attention"))
    mlp_in = tuple(matrix for role, matrix in matrices.items() if role.startswith("mlp"))

    folds = [Fold((attention_out,), qkv[-1], _value_rows(block, qkv), can_rotate=True)]

    if mlp_down is not None and family.gated:  # The gated product is linear in the up projection.
        up = mlp_in[-1]
        width = mlp_down.weight().shape[1]
        up_rows = torch.arange(len(up.weight()))[None, -width:]  # A joined gate's rows come first.
        folds.append(Fold((mlp_down,), up, up_rows))

    # A norm whose output is also the residual stream cannot be scaled.
    norm_feeds_stream = getattr(block.module, "apply_residual_connection_post_layernorm", False)
    if family.placement in ("pre", "sandwich") and not norm_feeds_stream:
        for path, readers in zip(family.norms, (qkv, mlp_in), strict=True):
            norm = block.module.get_submodule(path)
            if readers:
                folds.append(Fold(readers, norm, norm_adds_one=family.norm_style == "gemma"))
    return folds


def _value_rows(block: Block, qkv: tuple[Matrix, ...]) -> Tensor:
    """Return the rows of the last of `qkv` that give attention's values, as [heads, channels]."""
    heads = block.hidden_heads().kv_heads
    if len(qkv) == 1:  # One matrix joins all three.
        return block.qkv_rows()[2].view(heads, -1)
    return torch.arange(len(qkv[2].weight())).view(heads, -1)


def _apply(edit: Edit, matrix: Matrix) -> Edits:
    """Apply an edit to a matrix, and one of rows to its bias too. Return the record of it."""
    if edit.rows is not None and matrix.bias is not None:
        edit.apply(matrix.bias)
    parameter = cast(Tensor, matrix.module.weight)
    edit = replace(edit, transposed=matrix.weight().stride() != parameter.stride())
    edit.apply(parameter)
    return [(parameter, edit)]
