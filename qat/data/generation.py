"""A model continues many rows of tokens here, by sampling from its unchanged distribution.

No row is padded. All start together, and one whose prompt is longer is made to repeat the rest of
it. Rows that may end go in rounds of doubling length, so that the many short ones neither wait for
the few long ones, nor take room for their length.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from qat.data.batch_sizes import rows_at_once
from qat.data.fast_generation import HeadsAsQueries, preallocated_cache
from qat.utils.devices import device_of, release_memory
from qat.utils.progress import progress

if TYPE_CHECKING:
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)

Tokens = NDArray[np.int32]

_FIRST_ROUND = 256
_FREE = -1  # marks a position after a row's prompt, where the model chooses the token


class Request(NamedTuple):
    """A request asks for one row."""

    prompt: list[int]
    length: int
    """The row has at most so many tokens, with its prompt."""
    allows_special: bool
    """Whether the model may write special tokens."""
    number: int
    """With the job's seed, this decides the row's random numbers, wherever it is sampled."""


@dataclass(frozen=True)
class Job:
    """A job holds all that decides some rows, beside the model."""

    requests: Sequence[Request]
    seed: int
    vocabulary: int
    """This is the tokenizer's size. A model may have more logits."""
    special_ids: Sequence[int]
    end_ids: Sequence[int] = ()
    """A row ends with the first of these that the model writes."""

    @property
    def longest(self) -> int:
        """Return the most tokens that a row may have."""
        return max((request.length for request in self.requests), default=0)


class Capacity(NamedTuple):
    """A capacity limits a batch."""

    memory: int
    """The rows may take so many bytes, beside the weights."""
    rows: int | None = None

    def rows_of(
        self, model: "PreTrainedModel", dtype: torch.dtype, length: int, prefill: int = 1
    ) -> int:
        """Return how many rows of `length` tokens a batch may have."""
        fitting = rows_at_once(model, dtype, length, self.memory, prefill)
        return min(fitting, self.rows or fitting)


@torch.no_grad()
def generate(model: "PreTrainedModel", job: Job, capacity: Capacity) -> list[Tokens]:
    """Return the row of each request, with its prompt. The random state stays as it was."""
    rows = [_Row(request, np.array(request.prompt, np.int32)) for request in job.requests]
    with _repeatable(model, job.seed), progress(rows, "Sampling text") as bar:
        for length in _round_lengths(job):
            waiting = [row for row in rows if not row.is_done and len(row.tokens) < length]
            waiting.sort(key=lambda row: len(row.tokens))
            while waiting:
                most = capacity.rows_of(model, model.dtype, length, len(waiting[0].tokens))
                count = math.ceil(len(waiting) / math.ceil(len(waiting) / most))  # equal batches
                if _extend_if_it_fits(model, job, waiting[:count], length):
                    bar.update(sum(row.is_done for row in waiting[:count]))
                    del waiting[:count]
                else:
                    logger.warning("%d rows do not fit the device; sampling half as many.", count)
                    capacity = capacity._replace(rows=count // 2)
                    release_memory()
    return [row.tokens for row in rows]


@contextmanager
def plain_generation(model: "PreTrainedModel") -> Iterator[None]:
    """Hide the model's generation config.

    `generate` takes from it whatever it is not told, which could cut, narrow or break the text.
    """
    from transformers import GenerationConfig

    original = model.generation_config
    model.generation_config = GenerationConfig()
    try:
        yield
    finally:
        model.generation_config = original


def _uniforms_of(seed: int, request: Request, length: int) -> NDArray[np.float32]:
    """Return a number in [0, 1) for each position of a row, whatever the device and the batch."""
    return np.random.default_rng([seed, request.number]).random(length, np.float32)


@dataclass
class _Row:
    request: Request
    tokens: Tokens
    has_ended: bool = False

    @property
    def is_done(self) -> bool:
        return self.has_ended or len(self.tokens) >= self.request.length


def _round_lengths(job: Job) -> Iterator[int]:
    """Yield the length up to which each round takes the rows that have not ended."""
    if job.end_ids:
        length = _FIRST_ROUND
        while length < job.longest:
            yield length
            length *= 2
    yield job.longest


@contextmanager
def _repeatable(model: nn.Module, seed: int) -> Iterator[None]:
    """Run the model without dropout, and on a random state of its own."""
    device = device_of(model)
    accelerators = []
    if device.type != "cpu":
        accelerators.append(device)
    was_training = {module: module.training for module in model.modules()}
    with torch.random.fork_rng(accelerators, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        model.eval()
        try:
            yield
        finally:
            for module, training in was_training.items():
                module.training = training


def _extend_if_it_fits(model: "PreTrainedModel", job: Job, rows: list[_Row], length: int) -> bool:
    """Extend the rows, or return False if the device has no room for so many.

    A config does not show all that a row takes, such as the state of a recurrent layer.
    """
    try:
        _extend(model, job, rows, length)
    except torch.OutOfMemoryError:
        if len(rows) == 1:
            raise
        return False
    return True


def _extend(model: "PreTrainedModel", job: Job, rows: list[_Row], length: int) -> None:
    """Continue a batch of rows, of which the first is the shortest, to at most `length` tokens."""
    sampler = _TokenSampler(job, rows, length, device_of(model))
    prefill = sampler.forced_ids[:, : len(rows[0].tokens)]
    stopping = []
    if job.end_ids:
        stopping.append(sampler.is_done)
    with plain_generation(model), HeadsAsQueries(), preallocated_cache(model, length):
        generated = model.generate(
            prefill,
            attention_mask=torch.ones_like(prefill),
            max_length=length,
            logits_processor=[sampler],
            stopping_criteria=stopping,
            use_cache=True,
        )
    for row, tokens in zip(rows, generated.cpu().numpy(), strict=True):
        start = len(row.tokens)
        tokens = tokens[: row.request.length]
        ends = np.flatnonzero(np.isin(tokens[start:], job.end_ids))
        if len(ends):
            tokens = tokens[: start + ends[0] + 1]
            row.has_ended = True
        row.tokens = tokens.astype(np.int32)


class _TokenSampler:
    """A logits processor that chooses each row's next token, for greedy decoding to take.

    It repeats the tokens that the row has, and then samples.
    """

    def __init__(self, job: Job, rows: list[_Row], length: int, device: torch.device) -> None:
        forced_ids = np.full((len(rows), length), _FREE, np.int64)
        for forced, row in zip(forced_ids, rows, strict=True):
            forced[: len(row.tokens)] = row.tokens
        requests = [row.request for row in rows]
        uniforms = np.stack([_uniforms_of(job.seed, request, length) for request in requests])
        self.forced_ids = torch.from_numpy(forced_ids).to(device)
        self._uniforms = torch.from_numpy(uniforms).to(device)
        self._allows_special = torch.tensor([each.allows_special for each in requests]).to(device)
        self._lengths = torch.tensor([request.length for request in requests]).to(device)
        self._special_ids = torch.tensor(job.special_ids, dtype=torch.long).to(device)
        self._end_ids = torch.tensor(job.end_ids, dtype=torch.long).to(device)
        self._vocabulary = job.vocabulary

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        position = ids.shape[1]
        special = scores[:, self._special_ids]
        scores[:, self._special_ids] = special.where(self._allows_special[:, None], -torch.inf)

        # The token is the one at which the cumulative distribution passes the uniform number.
        cumulative = scores[:, : self._vocabulary].softmax(-1).cumsum_(-1)
        thresholds = self._uniforms[:, position, None] * cumulative[:, -1:]
        drawn = torch.searchsorted(cumulative, thresholds, right=True)

        forced = self.forced_ids[:, position, None]
        token = forced.where(forced != _FREE, drawn.clamp(max=cumulative.shape[1] - 1))
        return scores.zero_().scatter_(1, token, 1.0)

    def is_done(self, ids: Tensor, scores: object, **_: Any) -> Tensor:
        """This stopping criterion passes over the ends of the turns within a prompt."""
        length = ids.shape[1]
        is_end = (ids[:, -1:] == self._end_ids).any(1)
        is_sampled = self.forced_ids[:, length - 1] == _FREE
        return (is_end & is_sampled) | (self._lengths <= length)
