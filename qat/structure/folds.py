"""The places in a block where a scale or a rotation of some matrices' input can be folded away."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from qat.qtypes.hadamard import rotate_channels
from qat.structure.accessors import Block
from qat.structure.edits import Edit, Edits
from qat.structure.matrices import Matrix, matrix_of
from qat.structure.sites import own_matrices
from qat.structure.trace import inputs_of, unrouted
from qat.utils.devices import device_of, full_precision
from qat.utils.processes import Processes
from qat.utils.tensors import map_tensors

_HEAD_SIZES = ("v_head_dim", "head_dim", "head_size", "attention_head_size", "key_value_proj_dim")
_SOURCES = 4  # how many of the latest matrices are tried for each input
_SKETCH = 2**16  # values of each output that are compared


@dataclass(frozen=True)
class Fold:
    """`readers` share an input whose channels are, up to a mixing of tokens, those of `source`."""

    readers: tuple[Matrix, ...]
    source: nn.Module | Matrix
    """A norm, or an earlier matrix."""
    rows: Tensor | None = None
    """A matrix's rows that give them, as [heads, channels]. One head may feed several."""
    offset: bool = False
    """Whether the norm multiplies by 1 + its weight."""
    turns: bool = False
    """Whether each head's channels may be rotated too."""

    def by_source(self, values: Tensor) -> Tensor:
        """From a value for each of the readers' channels, the mean for each of the source's."""
        if self.rows is None:
            return values
        return values.view(len(self.rows), -1, self.rows.shape[1]).mean(1)

    def scale(self, factors: Tensor) -> Edits:
        """Divide the source's channels by `factors`, and multiply the readers' by them."""
        edits: Edits = []
        if isinstance(self.source, Matrix):
            assert self.rows is not None
            edits += _edit(self.source, Edit("divide_rows", factors.flatten(), self.rows.flatten()))
            sharing = self.readers[0].weight().shape[1] // factors.numel()
            factors = factors.repeat_interleave(sharing, 0)
        else:
            weight = cast(Tensor, self.source.weight)
            weight.copy_((weight + self.offset) / factors - float(self.offset))
            bias = getattr(self.source, "bias", None)
            if isinstance(bias, Tensor):
                bias.div_(factors)
        for reader in self.readers:
            edits += _edit(reader, Edit("multiply_columns", factors.flatten()))
        return edits

    def turn(self, axes: Tensor) -> Edits:
        """Each head's channels x become x `axes`, for an invertible matrix in fp64 on the CPU."""
        assert isinstance(self.source, Matrix) and self.rows is not None
        weight = self.source.weight()
        dtype = torch.promote_types(weight.dtype, torch.float32)
        forth = axes.to(dtype).contiguous().to(weight.device)
        back = axes.inverse().mT.to(dtype).contiguous().to(weight.device)
        edits = _edit(self.source, Edit("rotate_rows", forth, self.rows.flatten()))
        for reader in self.readers:
            edits += _edit(reader, Edit("rotate_columns", back))
        return edits

    @property
    def modules(self) -> list[nn.Module]:
        source = self.source.module if isinstance(self.source, Matrix) else self.source
        return [source, *(reader.module for reader in self.readers)]

    def hadamard(self) -> Tensor:
        assert self.rows is not None
        heads, width = self.rows.shape
        axes = rotate_channels(torch.eye(width, dtype=torch.float64), width & -width)
        return axes.expand(heads, -1, -1)


def _edit(matrix: Matrix, edit: Edit) -> Edits:
    """Apply an edit to a matrix, and to its bias if it is one of rows."""
    if edit.rows is not None and matrix.bias is not None:
        edit.apply(matrix.bias)
    parameter = cast(Tensor, matrix.module.weight)
    edit = replace(edit, transposed=matrix.weight().stride() != parameter.stride())
    edit.apply(parameter)
    return [(parameter, edit)]


def listed_folds(block: Block) -> list[Fold]:
    """From the family table."""
    family, matrices = block.family, block.matrices()
    out, down = matrices.pop("attention_out"), matrices.pop("mlp_down", None)
    qkv = tuple(matrix for role, matrix in matrices.items() if role.startswith("attention"))
    mlp_in = tuple(matrix for role, matrix in matrices.items() if role.startswith("mlp"))
    rows = block.qkv_rows()[2] if len(qkv) == 1 else torch.arange(len(qkv[2].weight()))
    folds = [Fold((out,), qkv[-1], rows.view(block.hidden_heads().kv_heads, -1), turns=True)]
    if down is not None and family.gated:  # the product is linear in the up projection
        rows = torch.arange(len(mlp_in[-1].weight()))[None, -down.weight().shape[1] :]
        folds.append(Fold((down,), mlp_in[-1], rows))
    post_norm_residual = getattr(block.module, "apply_residual_connection_post_layernorm", False)
    if family.placement in ("pre", "sandwich") and not post_norm_residual:
        for path, readers in zip(family.norms, (qkv, mlp_in), strict=True):
            norm, offset = block.module.get_submodule(path), family.norm_style == "gemma"
            folds += [Fold(readers, norm, offset=offset)] if readers else []
    return folds


class EquivalenceCheck:
    """What a block computes on one input, to tell whether a change has left that alone.

    Every layer's output is compared, so that a faint branch cannot hide behind the residual stream.
    """

    def __init__(self, block: nn.Module, run: Callable[[], object], processes: Processes) -> None:
        self.block, self._run, self._processes = block, run, processes
        self._layers = [module for module in block.modules() if own_matrices(module)]
        self._expected = self._outputs()
        self._tolerance = 1e-4 if next(block.parameters()).element_size() > 2 else 5e-2

    def agrees(self, changed: Collection[nn.Module]) -> bool:
        """Apart from the outputs of the `changed` modules, and in every process."""
        found = self._outputs()
        same = found.keys() == self._expected.keys() and all(
            a.shape == b.shape and (a - b).norm() <= self._tolerance * b.norm()
            for module in found.keys() - set(changed)
            for a, b in zip(found[module], self._expected[module], strict=False)
        )
        return not self._processes.max(torch.tensor(int(not same), device=device_of(self.block)))

    def _outputs(self) -> dict[nn.Module | None, list[Tensor]]:
        found: dict[nn.Module | None, list[Tensor]] = defaultdict(list)

        def note(module: nn.Module | None, args: object, output: object) -> None:
            def sketch(x: Tensor) -> Tensor:
                if x.is_floating_point():  # an odd stride meets every channel
                    found[module].append(
                        x.flatten()[:: x.numel() // _SKETCH | 1].float().nan_to_num(0, 0, 0)
                    )
                return x

            map_tensors(sketch, output)

        with ExitStack() as stack, full_precision(device_of(self.block)):
            for layer in self._layers:
                stack.enter_context(layer.register_forward_hook(note))
            note(None, (), self._run())
        return found


@contextmanager
def undoable(modules: Iterable[nn.Module]) -> Iterator[list[bool]]:
    """Their parameters are put back on leaving, unless the list holds True."""
    before = {p: p.clone() for module in modules for p in module.parameters()}
    keep: list[bool] = []
    try:
        yield keep
    finally:
        for parameter, values in () if any(keep) else before.items():
            parameter.copy_(values)


def observed_folds(
    block: nn.Module,
    run: Callable[[], object],
    witness: EquivalenceCheck,
    fixed: Collection[Tensor],
) -> list[Fold]:
    """Each guess is tried, and kept if the block computes the same. `fixed` must not change."""
    usable = [m for m in unrouted(block) if all(p not in fixed for p in m.parameters())]
    linear = {m: found for m in usable if type(found := matrix_of(m)) is Matrix}
    norms = [
        m
        for m in usable
        if isinstance(w := getattr(m, "weight", None), nn.Parameter) and w.ndim == 1
    ]
    called = inputs_of([*linear, *norms], run)
    groups: dict[object, list[Matrix]] = defaultdict(list)
    for module, x in called.items():
        if module in linear:
            groups[x.data_ptr(), x.numel(), x.shape[-1]].append(linear[module])
    sizes = {getattr(module, name, None) for module in block.modules() for name in _HEAD_SIZES}
    head_sizes = sorted(size for size in sizes if isinstance(size, int) and size > 0)

    def holds(fold: Fold, change: Callable[[], object]) -> bool:
        with undoable(fold.modules):
            change()
            return witness.agrees(fold.modules[:1])

    folds, order, generator = [], list(called), torch.Generator().manual_seed(0)
    for readers in map(tuple, groups.values()):
        weight, earlier = readers[0].weight(), order[: order.index(readers[0].module)][::-1]
        sources = [linear.get(module, module) for module in earlier]
        for fold in _guesses(readers, sources, head_sizes):
            shape = weight.shape[1:] if fold.rows is None else fold.rows.shape
            factors = 2.0 ** torch.randint(-2, 3, shape, generator=generator).to(weight)
            if holds(fold, partial(fold.scale, factors)):
                turns = fold.turns and holds(fold, partial(fold.turn, fold.hadamard()))
                folds.append(replace(fold, turns=turns))
                break
    return folds


def _guesses(
    readers: tuple[Matrix, ...], sources: Sequence[nn.Module | Matrix], head_sizes: Sequence[int]
) -> Iterator[Fold]:
    """`sources` ran before the readers, and the latest comes first."""
    width = readers[0].weight().shape[1]
    norms = [
        s for s in sources if isinstance(s, nn.Module) and len(cast(Tensor, s.weight)) == width
    ]
    yield from (
        Fold(readers, norm, offset=offset) for norm in norms[:1] for offset in (False, True)
    )
    for source in [s for s in sources if isinstance(s, Matrix)][:_SOURCES]:
        rows = torch.arange(len(source.weight()))
        for size in (size for size in head_sizes if width % size == 0):
            for values in _values_among(rows, width // size, size):
                yield Fold(readers, source, values, turns=True)
        if len(rows) % width == 0 and len(rows) <= 3 * width:  # alone, or beside a gate
            parts = (
                *rows.view(-1, width).flip(0),
                *rows.view(width, -1).T[: 2 * (len(rows) > width)],
            )
            yield from (Fold(readers, source, part[None]) for part in parts)


def _values_among(rows: Tensor, heads: int, size: int) -> Iterator[Tensor]:
    """The ways in which models keep attention's values among these rows."""
    for count in (n for n in range(1, heads + 1) if heads % n == 0):
        if len(rows) == (heads + 2 * count) * size:  # after all queries and keys
            yield rows[-count * size :].view(count, size)
        per_head = len(rows) / count / size  # alone, or after their head's keys and queries
        if per_head in (1, 2, heads // count + 2) or (
            count == heads and per_head > 1 and len(rows) % count == 0
        ):
            yield rows.view(count, -1)[:, -size:]
