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

# A row counts as near within this share of a typical row's distance from the mean. Trained words
# can have close neighbours, but reserved and added tokens are likelier to be untrained.
_NEAR_FOR_WORDS = 0.2
_NEAR_FOR_ADDED = 0.6
_SKETCH_WIDTH = 64
_VALUES_AT_ONCE = 2**22


class UntrainedRows(NamedTuple):
    """The sorted ids of the tokens whose rows are untrained, in the embedding and in the head."""

    embedding: tuple[int, ...] = ()
    head: tuple[int, ...] = ()


@torch.no_grad()
def find_untrained_rows(
    model: "PreTrainedModel", tokens: Collection[int], added: Collection[int]
) -> UntrainedRows:
    """Return those of `tokens` whose rows are untrained. `added` are the tokenizer's added ones."""
    if not tokens:
        return UntrainedRows()
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if not isinstance(embedding, nn.Embedding):
        return UntrainedRows()
    in_embedding = _untrained(embedding.weight, tokens, added)
    if not isinstance(head, nn.Linear):
        return UntrainedRows(in_embedding)
    if head.weight is embedding.weight:
        return UntrainedRows(in_embedding, in_embedding)
    return UntrainedRows(in_embedding, _untrained(head.weight, tokens, added))


def _untrained(table: Tensor, tokens: Collection[int], added: Collection[int]) -> tuple[int, ...]:
    """Return those of `tokens` whose rows lie near zero, the table's mean or another row."""
    in_table = sorted(token for token in tokens if token < len(table))
    if not in_table:
        return ()
    ids = torch.tensor(in_table, device=table.device)
    # The table may be mapped from disk in 16 bits, so only a chunk is upcast at a time.
    chunk_rows = max(_VALUES_AT_ONCE // table.shape[1], 1)
    chunks = table.split(chunk_rows)
    mean = torch.stack([chunk.float().sum(0) for chunk in chunks]).sum(0) / len(table)
    from_mean = torch.cat([(chunk.float() - mean).norm(dim=1) for chunk in chunks])
    # Untrained rows may be most of the table, or most of the data's tokens, but hardly both.
    typical_distance = torch.maximum(from_mean.median(), from_mean[ids].median())

    distances = []
    neighbours = _nearest_rows(chunks, mean, ids)
    id_chunks = zip(ids.split(chunk_rows), neighbours.split(chunk_rows), strict=True)
    for row_ids, neighbour_ids in id_chunks:
        rows = table[row_ids].float()
        from_zero = rows.norm(dim=1)
        from_neighbour = (rows - table[neighbour_ids].float()).norm(dim=1)
        distances.append(torch.stack((from_zero, from_mean[row_ids], from_neighbour)).amin(0))

    is_added = torch.isin(ids, torch.tensor(list(added), dtype=torch.long, device=table.device))
    limits = typical_distance * torch.where(is_added, _NEAR_FOR_ADDED, _NEAR_FOR_WORDS)
    return tuple(ids[torch.cat(distances) <= limits].tolist())


def _nearest_rows(chunks: tuple[Tensor, ...], mean: Tensor, ids: Tensor) -> Tensor:
    """Return the nearest other row to each of `ids`, as judged by a narrow random projection."""
    generator = torch.Generator().manual_seed(0)
    projection = torch.randn(len(mean), _SKETCH_WIDTH, generator=generator).to(mean.device)
    sketch = torch.cat([(chunk.float() - mean) @ projection for chunk in chunks])
    squared_norms = sketch.square().sum(1)
    nearest = []
    for row_ids in ids.split(max(_VALUES_AT_ONCE // len(sketch), 1)):
        # These are the squared distances, less a term that is the same along each row.
        distances = torch.addmm(squared_norms, sketch[row_ids], sketch.T, alpha=-2)
        distances.scatter_(1, row_ids[:, None], torch.inf)  # No row is its own neighbour.
        nearest.append(distances.argmin(1))
    return torch.cat(nearest)
