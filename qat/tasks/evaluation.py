"""The metrics of a model's predictions: perplexity, and KL and agreement with a reference."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from qat.layers.loss import IGNORED, Logits, divergence

# The columns of what `sequence_sums` returns.
_TOKENS, _LOSS, _KL, _AGREEMENT = range(4)
_COLUMNS = 4
_LARGEST_LOSS = 700  # above which its exponential would overflow


@dataclass(frozen=True)
class Metrics:
    """The metrics of a model, as means over the predicted tokens.

    Standard errors treat each sequence as one sample, since its tokens are not independent; they
    are `None` for a single sequence. `kl` and `top1` are `None` without a reference, and
    `perplexity` without labels.
    """

    tokens: int
    perplexity: float | None
    perplexity_error: float | None
    kl: float | None
    kl_error: float | None
    top1: float | None
    top1_error: float | None


def distance(figures: Mapping[str, Any]) -> tuple[str, float | None]:
    """Return the name and value of the metric that says how far a model is from its reference."""
    if "cosine_distance" in figures:
        return "cosine distance", figures["cosine_distance"]
    return "KL", figures["kl"]


def sequence_sums(logits: Logits, reference: Logits | None, labels: Tensor) -> Tensor:
    """Return [sequences, 4]: the number of counted tokens, and their summed loss, KL and agreement.

    `labels` is [sequences, positions], and the logits have a row for each label.
    """
    counted = (labels.flatten() != IGNORED).nonzero()[:, 0]
    ids = labels.flatten()[counted].clamp(min=0)  # the loss of UNLABELLED ones is never reported
    if reference is logits:  # its KL from itself needs no computing
        reference = None
    if reference is not None:
        reference = reference.rows(counted.to(reference.hidden.device))
    by_token = _token_metrics(logits.rows(counted), reference, ids)
    sequence_of_token = (counted // labels.shape[1]).cpu()
    sums = torch.zeros(len(labels), _COLUMNS, dtype=torch.float64)
    return sums.index_add_(0, sequence_of_token, by_token.cpu().double())


def summarise(sums: Tensor, has_reference: bool, has_labels: bool = True) -> Metrics:
    """Return the means and standard errors that follow from the rows of `sequence_sums`."""
    sums = sums[sums[:, _TOKENS] > 0]
    sequences = len(sums)
    if not sequences:
        raise ValueError("the batches hold no token to predict")
    tokens = sums[:, :_LOSS]
    totals = sums[:, _LOSS:]
    means = totals.sum(0) / tokens.sum()
    loss, kl, top1 = means.tolist()
    perplexity = math.inf if loss > _LARGEST_LOSS else math.exp(loss)

    perplexity_error = kl_error = top1_error = None
    if sequences > 1:
        # These are the errors of a ratio of sums. That of exp(loss) is exp(loss) times the loss's.
        variances = (totals - tokens * means).square().sum(0) * sequences / (sequences - 1)
        loss_error, kl_error, top1_error = (variances.sqrt() / tokens.sum()).tolist()
        perplexity_error = loss_error * perplexity

    metrics = Metrics(
        tokens=int(tokens.sum()),
        perplexity=perplexity,
        perplexity_error=perplexity_error,
        kl=kl,
        kl_error=kl_error,
        top1=top1,
        top1_error=top1_error,
    )
    if not has_labels:
        metrics = replace(metrics, perplexity=None, perplexity_error=None)
    if not has_reference:
        metrics = replace(metrics, kl=None, kl_error=None, top1=None, top1_error=None)
    return metrics


def _token_metrics(logits: Logits, reference: Logits | None, ids: Tensor) -> Tensor:
    """Return the four columns for each token. Without a reference, KL is 0 and agreement is 1."""
    values = torch.zeros(len(ids), _COLUMNS, device=ids.device)
    values[:, _TOKENS] = 1
    values[:, _AGREEMENT] = 1
    chunks = logits.chunks()
    reference_chunks: Iterable[Logits | None] = repeat(None)
    if reference is not None:
        reference_chunks = reference.project(chunks)
    projected = zip(chunks, logits.project(chunks), reference_chunks, strict=False)
    for rows, chunk, reference_chunk in projected:
        for part in chunk.slivers():
            out = values[rows][part]
            log_q = chunk.rows(part).compute().log_softmax(-1)
            out[:, _LOSS] = -log_q.gather(-1, ids[rows][part, None])[:, 0]
            if reference_chunk is None:
                continue
            log_p = reference_chunk.rows(part).compute().log_softmax(-1).to(log_q.device)
            if log_p.shape != log_q.shape:
                raise ValueError("the model and its reference have vocabularies of different sizes")
            out[:, _AGREEMENT] = log_p.max(-1).indices == log_q.max(-1).indices
            out[:, _KL] = divergence(log_p, log_q, log_p.exp())
    return values
