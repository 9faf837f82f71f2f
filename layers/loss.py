"""The output head and its loss, a few tokens at a time, so that all the logits never exist."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORED = -100
UNLABELLED = -1  # a prediction that is compared with a reference's, and has no right answer
_RULED_OUT = -1e30  # stands for a log-probability of -inf, which would make 0 * inf
# Logits in one chunk. The head's weight is read once for each, so few rows make a slow product.
_CPU_CHUNK, _DEVICE_CHUNK = 2**25, 2**26
_CPU_SLIVER = 2**19
# MKL writes long rows faster in parts, and when they lie no multiple of a page apart.
_CPU_TILE, _CPU_PADDING = 1024, 16


class Logits(NamedTuple):
    """Logits that are not computed yet: `softcap * tanh((hidden @ weight.T + bias) / softcap)`."""

    hidden: Tensor  # [tokens, width]; the logits themselves if there is no weight
    weight: Tensor | None = None
    bias: Tensor | None = None
    softcap: float | None = None

    def rows(self, index: Tensor | slice) -> "Logits":
        return self._replace(hidden=self.hidden[index])

    @property
    def vocabulary(self) -> int:
        return self.hidden.shape[-1] if self.weight is None else len(self.weight)

    def chunks(self) -> list[slice]:
        """The tokens, in parts of about one size."""
        tokens, limit = len(self.hidden), _CPU_CHUNK if self.hidden.is_cpu else _DEVICE_CHUNK
        count = max(math.ceil(tokens / max(limit // self.vocabulary, 16)), 1)
        size = max(math.ceil(tokens / count / 16), 1) * 16
        return [slice(start, start + size) for start in range(0, tokens, size)]

    def project(self, chunks: Sequence[slice]) -> Iterator["Logits"]:
        """Each chunk with the head applied, without a gradient. Each overwrites the last, since
        memory that is fresh from the system costs a good part of the product's time."""
        hidden, weight, bias, softcap = self.cast()
        if weight is None or not chunks:
            yield from map(self.rows, chunks)
            return
        tiled = hidden.is_cpu and hidden.dtype == torch.float32
        width, padding = (_CPU_TILE, _CPU_PADDING) if tiled else (len(weight), 0)
        room = hidden.new_empty(len(hidden[chunks[0]]), len(weight) + padding)[:, : len(weight)]
        for rows in chunks:
            x = hidden[rows]
            for start in range(0, len(weight), width):
                tile = slice(start, start + width)
                multiply = torch.mm if bias is None else partial(torch.addmm, bias[tile])
                multiply(x, weight[tile].T, out=room[: len(x), tile])
            yield Logits(room[: len(x)], softcap=softcap)

    def slivers(self) -> Iterator[slice]:
        """Few enough rows for many passes over their logits to stay in a CPU's cache."""
        size = max(_CPU_SLIVER // self.hidden.shape[-1], 2) if self.hidden.is_cpu else 2**31
        return (slice(start, start + size) for start in range(0, len(self.hidden), size))

    def compute(self) -> Tensor:
        """The logits, in at least fp32."""
        logits = (
            self.hidden if self.weight is None else F.linear(self.hidden, self.weight, self.bias)
        )
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return logits if self.softcap is None else (logits / self.softcap).tanh() * self.softcap

    def cast(self) -> "Logits":
        """The operands in autocast's dtype, so that they are converted once for all chunks."""
        device = self.hidden.device.type
        if self.weight is None or not torch.is_autocast_enabled(device):
            return self
        dtype = torch.get_autocast_dtype(device)
        bias = None if self.bias is None else self.bias.to(dtype)
        return Logits(self.hidden.to(dtype), self.weight.to(dtype), bias, self.softcap)


def summed_loss(logits: Logits, target: Tensor | Logits, counted: Tensor | None = None) -> Tensor:
    """Cross-entropy against token ids, or KL(target ‖ logits), summed over the `counted` tokens."""
    if counted is not None:  # the others may hold anything
        logits = logits._replace(hidden=logits.hidden.where(counted[:, None], 0))
        target = target if isinstance(target, Logits) else target.where(counted, 0)
    needs = [t is not None and t.requires_grad and torch.is_grad_enabled() for t in logits[:3]]
    result: Tensor = _ChunkedLoss.apply(*logits, target, counted, needs)
    return result


class _ChunkedLoss(torch.autograd.Function):
    """Finds the gradients in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        softcap: float | None,
        target: Tensor | Logits,
        counted: Tensor | None,
        needs: list[bool],
    ) -> Tensor:
        whole = Logits(hidden, weight, bias, softcap).cast()
        wide = torch.promote_types(hidden.dtype, torch.float32)
        total = hidden.new_zeros((), dtype=wide)
        d_hidden, d_weight, d_bias = (
            torch.zeros_like(t, dtype=wide) if need and t is not None else None
            for t, need in zip((hidden, weight, bias), needs, strict=True)
        )
        chunks = whole.chunks()
        targets: Iterator[Tensor | Logits] = (
            target.project(chunks) if isinstance(target, Logits) else (target[c] for c in chunks)
        )
        for rows, logits, wanted in zip(chunks, whole.project(chunks), targets, strict=True):
            chunk = whole.rows(rows)
            grad = logits.hidden if weight is not None else torch.empty_like(logits.hidden)
            for part in logits.slivers():
                values = logits.rows(part).compute()
                loss, slope = _loss_and_gradient(values, wanted, part)
                if counted is not None:
                    ignored = ~counted[rows][part]
                    loss, slope = (
                        loss.masked_fill_(ignored, 0),
                        slope.masked_fill_(ignored[:, None], 0),
                    )
                total += loss.sum()
                if any(needs):
                    grad[part] = slope if softcap is None else slope * (1 - (values / softcap) ** 2)
            if d_bias is not None:
                d_bias += grad.sum(0, dtype=wide)
            if d_hidden is not None:
                d_hidden[rows] = grad if chunk.weight is None else grad @ chunk.weight
            if d_weight is not None and grad.dtype == wide:
                d_weight.addmm_(grad.T, chunk.hidden)
            elif d_weight is not None:
                d_weight += grad.T @ chunk.hidden
        ctx.save_for_backward(d_hidden, d_weight, d_bias)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # The head's gradient is often the model's largest tensor: no copy, unless it is used again.
        again = torch.compiler.is_compiling() or _graph_is_kept()
        times = Tensor.mul if again or torch.is_grad_enabled() else Tensor.mul_
        return *(None if g is None else times(g, scale) for g in ctx.saved_tensors), *[None] * 4


def divergence(log_p: Tensor, log_q: Tensor, p: Tensor) -> Tensor:
    """KL(p ‖ q) of each row. Overwrites `log_p`."""
    return log_p.clamp_(min=_RULED_OUT).sub_(log_q.clamp_(min=_RULED_OUT)).mul_(p).sum(-1)


def _graph_is_kept() -> bool:
    """Whether backward was given `retain_graph`. Torch has no public question for this."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def _loss_and_gradient(
    logits: Tensor, target: Tensor | Logits, rows: slice
) -> tuple[Tensor, Tensor]:
    log_q = logits.log_softmax(-1)
    if isinstance(target, Logits):
        log_p = target.rows(rows).compute().log_softmax(-1)
        p = log_p.exp()
        loss = divergence(log_p, log_q, p)
        return loss, log_q.exp_().sub_(p)
    ids = target[rows, None]
    loss = -log_q.gather(-1, ids)[:, 0]
    return loss, log_q.exp_().scatter_add_(-1, ids, log_q.new_full(ids.shape, -1))
