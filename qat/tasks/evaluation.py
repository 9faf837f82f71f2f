"""The metrics of a model's predictions: perplexity, and KL and agreement with a reference."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from qat.layers.loss import IGNORED, Logits, divergence


@dataclass(frozen=True)
class Metrics:
    """Means over the predicted tokens.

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
    """Of a model's metrics, the name and value of how far it lies from its reference."""
    if "cosine_distance" in figures:
        return "cosine distance", figures["cosine_distance"]
    return "KL", figures["kl"]


def sequence_sums(found: Logits, expected: Logits | None, targets: Tensor) -> Tensor:
    """For each sequence: its tokens, and their summed loss, KL and agreement."""
    counted = (targets.flatten() != IGNORED).nonzero()[:, 0]
    ids, same = targets.flatten()[counted].clamp(min=0), found is expected
    found = found.rows(counted)
    expected = None if expected is None else expected.rows(counted.to(expected.hidden.device))
    values = torch.zeros(len(counted), 4, device=counted.device)
    values[:, 0] = values[:, 3] = 1
    chunks = found.chunks()
    answers = repeat(None) if expected is None or same else expected.project(chunks)
    for rows, ours, theirs in zip(chunks, found.project(chunks), answers, strict=False):
        for part in ours.slivers():
            log_q, out = ours.rows(part).compute().log_softmax(-1), values[rows][part]
            out[:, 1] = -log_q.gather(-1, ids[rows][part, None])[:, 0]
            if theirs is None:
                continue
            log_p = theirs.rows(part).compute().log_softmax(-1).to(log_q.device)
            if log_p.shape != log_q.shape:
                raise ValueError("the model and its reference have vocabularies of different sizes")
            out[:, 3] = log_p.max(-1).indices == log_q.max(-1).indices
            out[:, 2] = divergence(log_p, log_q, log_p.exp())
    sequence = (counted // targets.shape[1]).cpu()
    sums = torch.zeros(len(targets), 4, dtype=torch.float64)
    return sums.index_add_(0, sequence, values.cpu().double())


def summarise(sums: Tensor, compared: bool, labelled: bool = True) -> Metrics:
    sums = sums[sums[:, 0] > 0]
    if not len(sums):
        raise ValueError("the batches hold no token to predict")
    counts, count = sums[:, :1], len(sums)
    means = sums[:, 1:].sum(0) / counts.sum()
    spread = (sums[:, 1:] - counts * means).square().sum(0) * count / max(count - 1, 1)
    loss, kl, top1 = means.tolist()
    perplexity = math.inf if loss > 700 else math.exp(loss)
    errors = spread.sqrt() / counts.sum() * torch.tensor([perplexity, 1, 1], dtype=torch.float64)
    error = errors.tolist() if count > 1 else [None] * 3
    against = (kl, error[1], top1, error[2]) if compared else (None, None, None, None)
    own = (perplexity, error[0]) if labelled else (None, None)
    return Metrics(int(counts.sum()), *own, *against)
