"""The output head and its loss, computed in chunks of tokens so that all the logits never exist."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

logger = logging.getLogger(__name__)

IGNORED = -100  # the label of a token that does not count
UNLABELLED = -1  # the label of one that is compared with a reference, and has no right answer
_LOWEST_LOG_PROBABILITY = -1e30  # stands for -inf, which would make 0 * inf

# A chunk has about this many logits. The head's weight is read once for each chunk, so one of few
# tokens makes a slow product.
_CPU_CHUNK = 2**25
_DEVICE_CHUNK = 2**26
_TOKEN_MULTIPLE = 16  # of the tokens in a chunk
# On a CPU, the softmax takes a chunk in slivers of this many logits, which stay in the cache.
_CPU_SLIVER = 2**19
# On these devices, `torch.compile` makes one kernel of a chunk's loss and gradient, if the chunk
# has enough logits to be worth the seconds that compiling takes.
_COMPILED_DEVICES = ("cuda",)
_LEAST_COMPILED = 2**22

_compiler_failed = False


class Logits(NamedTuple):
    """Logits that are not computed yet: `softcap * tanh((hidden @ weight.T + bias) / softcap)`.

    `hidden` is [tokens, width]. If there is no `weight`, it holds the head's output already.
    """

    hidden: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    softcap: float | None = None

    def rows(self, index: Tensor | slice) -> "Logits":
        """Return the logits of some of the tokens."""
        return self._replace(hidden=self.hidden[index])

    @property
    def vocabulary(self) -> int:
        """The number of logits for each token."""
        if self.weight is None:
            return self.hidden.shape[-1]
        return len(self.weight)

    def chunks(self) -> list[slice]:
        """Divide the tokens into chunks of about equal size."""
        tokens = len(self.hidden)
        max_logits = _CPU_CHUNK if self.hidden.is_cpu else _DEVICE_CHUNK
        max_tokens = max(max_logits // self.vocabulary, _TOKEN_MULTIPLE)
        count = max(math.ceil(tokens / max_tokens), 1)
        size = max(math.ceil(tokens / count / _TOKEN_MULTIPLE), 1) * _TOKEN_MULTIPLE
        return _slices(tokens, size)

    def project(self, chunks: Sequence[slice]) -> Iterator["Logits"]:
        """Yield each chunk with the head applied, without a gradient.

        Each chunk overwrites the one before it, so that only one is ever in memory.
        """
        hidden, weight, bias, softcap = self.cast()
        if weight is None or not chunks:
            for rows in chunks:
                yield self.rows(rows)
            return
        buffer = hidden.new_empty(len(hidden[chunks[0]]), len(weight))
        for rows in chunks:
            x = hidden[rows]
            output = buffer[: len(x)]
            if bias is None:
                torch.mm(x, weight.T, out=output)
            else:
                torch.addmm(bias, x, weight.T, out=output)
            yield Logits(output, softcap=softcap)

    def slivers(self) -> list[slice]:
        """Divide a projected chunk for the softmax and its temporaries. Only a CPU needs that."""
        tokens = len(self.hidden)
        if not self.hidden.is_cpu:
            return _slices(tokens, max(tokens, 1))
        return _slices(tokens, max(_CPU_SLIVER // self.hidden.shape[-1], 2))

    def compute(self) -> Tensor:
        """Return the logits, in at least fp32."""
        logits = self.hidden
        if self.weight is not None:
            logits = F.linear(self.hidden, self.weight, self.bias)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self.softcap is not None:
            logits = (logits / self.softcap).tanh() * self.softcap
        return logits

    def cast(self) -> "Logits":
        """Convert the operands to autocast's dtype, so that this happens once for all chunks."""
        device = self.hidden.device.type
        if self.weight is None or not torch.is_autocast_enabled(device):
            return self
        dtype = torch.get_autocast_dtype(device)
        bias = self.bias
        if bias is not None:
            bias = bias.to(dtype)
        return Logits(self.hidden.to(dtype), self.weight.to(dtype), bias, self.softcap)


def summed_loss(logits: Logits, target: Tensor | Logits, counted: Tensor | None = None) -> Tensor:
    """Return the cross-entropy against token ids, or KL(target ‖ logits), summed over the tokens.

    If the mask `counted` is given, the tokens outside it are left out, whatever they hold.
    """
    hidden, weight, bias, softcap = logits
    if counted is not None:
        hidden = hidden.where(counted[:, None], 0)
        if not isinstance(target, Logits):
            target = target.where(counted, 0)
    # Inside the function's forward, autograd is always off, so it cannot ask this itself.
    needs_grad = [_needs_grad(hidden), _needs_grad(weight), _needs_grad(bias)]
    total: Tensor = _ChunkedLoss.apply(hidden, weight, bias, softcap, target, counted, needs_grad)
    return total


def divergence(log_p: Tensor, log_q: Tensor, p: Tensor) -> Tensor:
    """Return KL(p ‖ q) of each row. This overwrites `log_p`, and clamps `log_q` in place."""
    log_p.clamp_(min=_LOWEST_LOG_PROBABILITY)
    log_q.clamp_(min=_LOWEST_LOG_PROBABILITY)
    return log_p.sub_(log_q).mul_(p).sum(-1)


def losses_and_gradient(
    chunk: Logits, target: Tensor | Logits, counted: Tensor | None, gradient: Tensor | None
) -> Tensor:
    """Return each token's loss, and write the gradient of their sum to `gradient` if it is given.

    The head must have been applied to `chunk` and to `target`. Unless the chunk is one to
    compile, `gradient` may be the chunk's own tensor.
    """
    global _compiler_failed
    if _should_compile(chunk.hidden):
        try:
            return _compiled()(chunk, target, counted, gradient)
        except torch._dynamo.exc.TorchDynamoException as error:  # as where Triton is missing
            _compiler_failed = True
            reason = " ".join(str(error).split())[:200]
            logger.warning("The loss cannot be compiled, and so takes more passes: %s", reason)

    losses = []
    for rows in chunk.slivers():
        parts = (_rows_of(tensor, rows) for tensor in (target, counted, gradient))
        losses.append(_losses_and_gradient(chunk.rows(rows), *parts))
    return torch.cat(losses)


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
        needs_grad: list[bool],
    ) -> Tensor:
        head = Logits(hidden, weight, bias, softcap).cast()
        sum_dtype = torch.promote_types(hidden.dtype, torch.float32)
        total = hidden.new_zeros((), dtype=sum_dtype)
        d_hidden = _zero_gradient(hidden, needs_grad[0], sum_dtype)
        d_weight = _zero_gradient(weight, needs_grad[1], sum_dtype)
        d_bias = _zero_gradient(bias, needs_grad[2], sum_dtype)

        chunks = head.chunks()
        targets = _in_chunks(target, chunks)
        for rows, chunk, chunk_target in zip(chunks, head.project(chunks), targets, strict=True):
            d_logits = None
            if weight is None:
                d_logits = _rows_of(d_hidden, rows)
            elif any(needs_grad):
                d_logits = chunk.hidden  # The gradient overwrites the logits.
                if _should_compile(
                    d_logits
                ):  # A compiler would copy what it both reads and writes.
                    d_logits = torch.empty_like(d_logits)
            losses = losses_and_gradient(chunk, chunk_target, _rows_of(counted, rows), d_logits)
            total += losses.sum()
            if d_logits is None or head.weight is None:
                continue

            if d_bias is not None:
                d_bias += d_logits.sum(0, dtype=sum_dtype)
            if d_hidden is not None:
                d_hidden[rows] = d_logits @ head.weight
            if d_weight is not None:
                _add_product(d_weight, d_logits.T, head.hidden[rows])

        ctx.save_for_backward(d_hidden, d_weight, d_bias)
        return total

    @staticmethod
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        # The head's gradient is often the model's largest tensor, so it is scaled in place, unless
        # it may be needed again.
        must_copy = torch.compiler.is_compiling() or _graph_is_retained() or torch.is_grad_enabled()
        gradients: list[Tensor | None] = []
        for gradient in ctx.saved_tensors:
            if gradient is None:
                gradients.append(None)
            elif must_copy:
                gradients.append(gradient * d_total)
            else:
                gradients.append(gradient.mul_(d_total))
        d_hidden, d_weight, d_bias = gradients
        return d_hidden, d_weight, d_bias, None, None, None, None


def _losses_and_gradient(
    chunk: Logits, target: Tensor | Logits, counted: Tensor | None, gradient: Tensor | None
) -> Tensor:
    """Compute `losses_and_gradient` for all the rows at once, in at least fp32.

    For both losses the gradient is q - p, where p is the target's distribution or a one-hot label.
    """
    logits = chunk.compute()
    q = logits.softmax(-1)
    if isinstance(target, Logits):
        target_logits = target.compute()
        p = target_logits.softmax(-1)
        losses = _divergence_of_logits(target_logits, logits, p, q)
        q.sub_(p)
    else:
        ids = target[:, None]
        # The largest logit has the largest q, which cannot underflow, and so gives the normaliser.
        losses = (logits.amax(-1) - logits.gather(-1, ids)[:, 0]) - q.amax(-1).log()
        if torch.compiler.is_compiling():  # It would store q in order to scatter into it.
            q = torch.where(torch.arange(q.shape[-1], device=q.device) == ids, q - 1, q)
        else:
            q.scatter_add_(-1, ids, q.new_full(ids.shape, -1))

    if gradient is not None:
        if chunk.softcap is not None:
            q.mul_(1 - (logits / chunk.softcap) ** 2)  # tanh's derivative
        if counted is not None:
            q.masked_fill_(~counted[:, None], 0)
        gradient.copy_(q)
    if counted is not None:
        losses = losses.where(counted, 0)
    return losses


def _divergence_of_logits(p_logits: Tensor, q_logits: Tensor, p: Tensor, q: Tensor) -> Tensor:
    """Return KL(p ‖ q) of each row, given the logits and their softmaxes."""
    if torch.compiler.is_compiling():  # This form needs no sweep beyond the softmaxes' two.
        return divergence(p_logits.log_softmax(-1), q_logits.log_softmax(-1), p)
    # log p - log q is the difference of the logits, plus a shift that each row's largest values
    # give. That spares an exponential of every value, which takes a CPU the most time.
    shift = (q_logits.amax(-1) - p_logits.amax(-1)) + (p.amax(-1) / q.amax(-1)).log()
    # Where p's logit is -inf, the product is 0 * inf. A NaN among the logits shows in the shift.
    losses = (p_logits - q_logits).mul_(p).nansum(-1) + shift
    return losses.clamp(max=-_LOWEST_LOG_PROBABILITY)


@cache
def _compiled() -> Callable[..., Tensor]:
    return torch.compile(_losses_and_gradient)


def _should_compile(logits: Tensor) -> bool:
    if torch.compiler.is_compiling() or _compiler_failed:
        return False
    return logits.device.type in _COMPILED_DEVICES and logits.numel() >= _LEAST_COMPILED


def _rows_of(values: Any, rows: slice) -> Any:
    """Return some rows of a tensor or of `Logits`, or None for None."""
    if values is None:
        return None
    if isinstance(values, Logits):
        return values.rows(rows)
    return values[rows]


def _in_chunks(target: Tensor | Logits, chunks: Sequence[slice]) -> Iterator[Tensor | Logits]:
    if isinstance(target, Logits):
        return target.project(chunks)
    return (target[rows] for rows in chunks)


def _slices(length: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, length, size)]


def _needs_grad(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def _zero_gradient(tensor: Tensor | None, is_needed: bool, dtype: torch.dtype) -> Tensor | None:
    if tensor is None or not is_needed:
        return None
    return torch.zeros_like(tensor, dtype=dtype)


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Add `a @ b` to `total`, without a temporary if their dtypes allow that."""
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    else:
        total += a @ b


def _graph_is_retained() -> bool:
    """Return whether backward was given `retain_graph`. Torch has no public way to ask."""
    return torch._C._autograd._get_current_graph_task_keep_graph()
