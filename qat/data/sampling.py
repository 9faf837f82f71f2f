"""A model samples its own text here, or finds in the cache what it has sampled before."""

from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch
from torch import Tensor

from qat.data import sample_cache
from qat.data.generation import Capacity, Job, Request, Tokens, generate
from qat.data.openings import openings
from qat.utils.devices import device_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_SMALL_BATCH_BYTES = 2**30


class Engine(Protocol):
    """An engine generates the rows of a job."""

    def generate(self, model: "PreTrainedModel", job: Job) -> list[Tokens]:
        """Return the row of each request, with its prompt."""

    def describe(self, model: "PreTrainedModel", job: Job) -> list[object]:
        """Return what decides the last bits of the logits, and so now and then a token."""


@dataclass(frozen=True)
class PlainEngine:
    """This engine calls a model where its owner has put it."""

    memory: int = _SMALL_BATCH_BYTES
    """A batch may take so many bytes."""

    def generate(self, model: "PreTrainedModel", job: Job) -> list[Tokens]:
        return generate(model, job, Capacity(self.memory))

    def describe(self, model: "PreTrainedModel", job: Job) -> list[object]:
        return [sample_cache.platform(device_of(model)), self.memory]


def sampled_rows(model: "PreTrainedModel", job: Job, engine: Engine) -> list[Tokens]:
    """Return the rows of a job, from the cache if they were sampled before.

    A caller cannot tell which: the tokens are the same, and the random state stays as it was.
    """
    # Sampling sees nothing of the tokenizer but the job, so this is a complete key.
    key = sample_cache.key_of(model, [list(vars(job).values()), engine.describe(model, job)])
    rows = sample_cache.read(key)
    if rows is None:
        rows = engine.generate(model, job)
        sample_cache.write(key, rows)
    return rows


def sampled_text(
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    rows: int,
    length: int,
    seed: int,
    memory: int = _SMALL_BATCH_BYTES,
) -> Tensor:
    """Return `text_from_openings` of a model that is ready to run, in batches of `memory` bytes."""
    return text_from_openings(model, tokenizer, rows, length, seed, PlainEngine(memory))


def text_from_openings(
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    rows: int,
    length: int,
    seed: int,
    engine: Engine,
) -> Tensor:
    """Return `rows` texts of `length` tokens. Each has an opening, which fills at most half."""
    requests = []
    for number, opening in enumerate(islice(openings(tokenizer, seed), rows)):
        prompt = opening.ids[: max(length // 2, 1)]
        requests.append(Request(prompt, length, allows_special=opening.is_chat, number=number))
    job = Job(requests, seed, len(tokenizer), sorted(set(tokenizer.all_special_ids)))
    return torch.from_numpy(np.stack(sampled_rows(model, job, engine))).long()
