"""Finds the folds of a block by trial, for a family that has no row in the table.

For each input that linear layers read, it guesses which earlier norm or matrix gives its channels.
A guess holds if scaling by random factors leaves the block's function as it was.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from qat.structure.equivalence import EquivalenceCheck, on_trial
from qat.structure.folds import Fold
from qat.structure.matrices import Matrix, matrix_of
from qat.structure.trace import inputs_of, unrouted

_HEAD_SIZE_NAMES = (
    "v_head_dim",
    "head_dim",
    "head_size",
    "attention_head_size",
    "key_value_proj_dim",
)
# For each input, this many of the matrices that ran last are tried as its source.
_SOURCES = 4


def observed_folds(
    block: nn.Module,
    run: Callable[[], object],
    check: EquivalenceCheck,
    fixed: Collection[Tensor],
) -> list[Fold]:
    """Return the first guess that holds for each input. The block is left as it was.

    Args:
        block: A block in float.
        run: It calls the block once.
        check: It has recorded that call.
        fixed: Parameters that no fold may change.
    """
    matrices, norms = _linear_layers_and_norms(block, fixed)
    inputs = inputs_of([*matrices, *norms], run)
    running_order = list(inputs)
    head_sizes = _head_sizes(block)
    generator = torch.Generator().manual_seed(0)

    def holds(fold: Fold, change: Callable[[], object]) -> bool:
        with on_trial(fold.modules):
            change()
            return check.passes([fold.source_module])

    folds = []
    for readers in _readers_by_input(inputs, matrices):
        earlier = running_order[: running_order.index(readers[0].module)]
        sources = [matrices.get(module, module) for module in reversed(earlier)]
        for fold in _guesses(readers, sources, head_sizes):
            if not holds(fold, partial(fold.scale, _random_factors(fold, generator))):
                continue
            if fold.can_rotate and not holds(fold, partial(fold.rotate, fold.hadamard())):
                fold = replace(fold, can_rotate=False)
            folds.append(fold)
            break
    return folds


def _linear_layers_and_norms(
    block: nn.Module, fixed: Collection[Tensor]
) -> tuple[dict[nn.Module, Matrix], list[nn.Module]]:
    """Return those that a fold may change. Any module with a 1-D weight is taken for a norm."""
    matrices = {}
    norms = []
    for module in unrouted(block):
        if any(parameter in fixed for parameter in module.parameters()):
            continue
        matrix = matrix_of(module)
        if type(matrix) is Matrix:  # Its subclass for convolutions is left out.
            matrices[module] = matrix
        weight = getattr(module, "weight", None)
        if isinstance(weight, nn.Parameter) and weight.ndim == 1:
            norms.append(module)
    return matrices, norms


def _readers_by_input(
    inputs: Mapping[nn.Module, Tensor], matrices: Mapping[nn.Module, Matrix]
) -> list[tuple[Matrix, ...]]:
    """Group the matrices that read the same tensor, or views of it."""
    readers: dict[object, list[Matrix]] = defaultdict(list)
    for module, x in inputs.items():
        if module in matrices:
            readers[x.data_ptr(), x.numel(), x.shape[-1]].append(matrices[module])
    return [tuple(group) for group in readers.values()]


def _head_sizes(block: nn.Module) -> list[int]:
    """Return every size of an attention head that the block's modules state."""
    sizes = set()
    for module in block.modules():
        for name in _HEAD_SIZE_NAMES:
            size = getattr(module, name, None)
            if isinstance(size, int) and size > 0:
                sizes.add(size)
    return sorted(sizes)


def _random_factors(fold: Fold, generator: torch.Generator) -> Tensor:
    """Return a power of two for each of the source's channels. Such a factor rounds nothing."""
    weight = fold.readers[0].weight()
    shape = weight.shape[1:]
    if fold.rows is not None:
        shape = fold.rows.shape
    return 2.0 ** torch.randint(-2, 3, shape, generator=generator).to(weight)


def _guesses(
    readers: tuple[Matrix, ...], sources: Sequence[nn.Module | Matrix], head_sizes: Sequence[int]
) -> Iterator[Fold]:
    """Yield the folds that `readers` may have. `sources` ran before them, the latest first."""
    width = readers[0].weight().shape[1]
    for source in sources:
        if isinstance(source, nn.Module) and len(cast(Tensor, source.weight)) == width:
            yield Fold(readers, source)
            yield Fold(readers, source, norm_adds_one=True)
            break
    matrices = [source for source in sources if isinstance(source, Matrix)]
    for matrix in matrices[:_SOURCES]:
        rows = torch.arange(len(matrix.weight()))
        for head_size in head_sizes:
            if width % head_size == 0:
                for value_rows in _possible_value_rows(rows, width // head_size, head_size):
                    yield Fold(readers, matrix, value_rows, can_rotate=True)
        for up_rows in _possible_up_rows(rows, width):
            yield Fold(readers, matrix, up_rows[None])


def _possible_value_rows(rows: Tensor, heads: int, head_size: int) -> Iterator[Tensor]:
    """Yield the places among a matrix's `rows` where models keep attention's values.

    `heads` is the number of heads of queries. Each result is [heads of values, head_size].
    """
    for kv_heads in range(1, heads + 1):
        if heads % kv_heads != 0:
            continue
        # The values may follow all the queries and keys.
        if len(rows) == (heads + 2 * kv_heads) * head_size:
            yield rows[-kv_heads * head_size :].view(kv_heads, head_size)
        # Or they end each head's rows: alone, after its keys, or after its queries and keys.
        parts_a_head = len(rows) / kv_heads / head_size
        has_equal_parts = parts_a_head in (1, 2, heads // kv_heads + 2)
        has_unequal_parts = kv_heads == heads and parts_a_head > 1 and len(rows) % kv_heads == 0
        if has_equal_parts or has_unequal_parts:
            yield rows.view(kv_heads, -1)[:, -head_size:]


def _possible_up_rows(rows: Tensor, width: int) -> Iterator[Tensor]:
    """Yield the places among a matrix's `rows` of an up projection, alone or joined with a gate."""
    if len(rows) % width != 0 or len(rows) > 3 * width:
        return
    yield from rows.view(-1, width).flip(0)  # One part after another, and the last is likeliest.
    if len(rows) > width:
        yield from rows.view(width, -1).T[:2]  # The parts are interleaved.
