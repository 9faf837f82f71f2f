"""Finding the rows of an embedding or a head that pretraining never reached.

A token that never occurred keeps its initial noise, which weight decay shrinks, and in a head it
drifts along with every other such token. Rows that were added later are zeros or the table's mean.
So an untrained row lies near zero, near the mean or near another row, and the model can neither
tell its token from others nor single it out as a prediction.
"""

from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# How near is near, as a share of a typical row's distance from the mean. Trained words can have
# close neighbours, but reserved and added tokens are under suspicion from the start.
_NEAR_FOR_WORDS, _NEAR_FOR_ADDED = 0.2, 0.6
_SKETCH_WIDTH = 64
_VALUES_AT_ONCE = 2**22


class UntrainedRows(NamedTuple):
    """Sorted token ids, for each of the two tables."""

    embedding: tuple[int, ...] = ()
    head: tuple[int, ...] = ()


@torch.no_grad()
def find_untrained_rows(
    model: "PreTrainedModel", tokens: Collection[int], added: Collection[int]
) -> UntrainedRows:
    """Return those of `tokens` whose rows are untrained. `added` are the tokenizer's added ones."""
    if not tokens:
        return UntrainedRows()
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not isinstance(embedding, nn.Embedding):
        return UntrainedRows()
    in_embedding = _untrained(embedding.weight, tokens, added)
    if not isinstance(head, nn.Linear):
        return UntrainedRows(in_embedding)
    if head.weight is embedding.weight:
        return UntrainedRows(in_embedding, in_embedding)
    return UntrainedRows(in_embedding, _untrained(head.weight, tokens, added))


def _untrained(table: Tensor, tokens: Collection[int], added: Collection[int]) -> tuple[int, ...]:
    """The table may be mapped from disk in 16 bits, so only a part is upcast at a time."""
    ids = torch.tensor(sorted(token for token in tokens if token < len(table)), dtype=torch.long)
    if not len(ids):
        return ()
    rows_at_once = max(_VALUES_AT_ONCE // table.shape[1], 1)
    parts = table.split(rows_at_once)
    mean = torch.stack([part.float().sum(0) for part in parts]).sum(0) / len(table)
    from_mean = torch.cat([(part.float() - mean).norm(dim=1) for part in parts])
    # Untrained rows may be most of the table, or most of the data's tokens, but hardly both.
    typical = torch.maximum(from_mean.median(), from_mean[ids].median())

    distances = []
    neighbours = _nearest_rows(parts, mean, ids)
    for own, other in zip(ids.split(rows_at_once), neighbours.split(rows_at_once), strict=True):
        rows = table[own].float()
        from_zero = rows.norm(dim=1)
        from_neighbour = (rows - table[other].float()).norm(dim=1)
        distances.append(torch.stack((from_zero, from_mean[own], from_neighbour)).amin(0))
    is_added = torch.isin(ids, torch.tensor(list(added), dtype=torch.long))
    limits = typical * torch.where(is_added, _NEAR_FOR_ADDED, _NEAR_FOR_WORDS)
    return tuple(ids[torch.cat(distances) <= limits].tolist())


def _nearest_rows(parts: tuple[Tensor, ...], mean: Tensor, ids: Tensor) -> Tensor:
    """Return the nearest other row to each of `ids`, as judged by a narrow random projection."""
    projection = torch.randn(len(mean), _SKETCH_WIDTH, generator=torch.Generator().manual_seed(0))
    sketch = torch.cat([(part.float() - mean) @ projection for part in parts])
    squares = sketch.square().sum(1)
    nearest = []
    for own in ids.split(max(_VALUES_AT_ONCE // len(sketch), 1)):
        # These are the squared distances, less a term that is the same along each row.
        distances = torch.addmm(squares, sketch[own], sketch.T, alpha=-2)
        distances[torch.arange(len(own)), own] = torch.inf
        nearest.append(distances.argmin(1))
    return torch.cat(nearest)
