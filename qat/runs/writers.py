"""Has the float model write text through its placement, with each process taking its share."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar, cast

import numpy as np
import torch

from qat.config.source import SourceModel
from qat.data import sample_cache
from qat.data.generation import Capacity, Job, Tokens, generate
from qat.data.options import DataOptions
from qat.data.vllm_engine import Vllm, VllmFailed, vllm_python
from qat.pipeline.generating import sampling_capacity
from qat.pipeline.managed import Managed
from qat.storage.json_files import read_json
from qat.storage.known_files import CONFIG
from qat.structure.sizes import Sizes
from qat.utils.devices import release_memory, sampling_dtype
from qat.utils.processes import ALONE, Processes

if TYPE_CHECKING:
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)

T = TypeVar("T")

# A process with fewer tokens to write is done before vLLM would have started.
_TOKENS_FOR_VLLM = 2**20


class Writers:
    """The `Engine` of a command. Rank 0 gives it jobs within `on_rank_zero`, and all ranks work."""

    def __init__(
        self,
        source: SourceModel,
        placement: Managed,
        options: DataOptions,
        processes: Processes = ALONE,
    ) -> None:
        self._source = source
        self._placement = placement
        self._options = options
        self._processes = processes
        self._dtype = sampling_dtype(placement.device)
        self._vllm_has_failed = False

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Return the result of `work` to every process. The others help with its jobs meanwhile."""
        while True:
            # On the other ranks, this call also receives what `generate` sends from within `work`.
            message: object = self._processes.on_rank_zero(work)
            if not isinstance(message, Job):
                return cast(T, message)
            self._generate_together(self._source.model, message)

    def generate(self, model: "PreTrainedModel", job: Job) -> list[Tokens]:
        self._processes.on_rank_zero(lambda: job)
        return self._generate_together(model, job)

    def describe(self, model: "PreTrainedModel", job: Job) -> list[object]:
        share = self._share_of(job)
        rows = min(self._capacity.rows_of(model, self._dtype, job.longest), len(share.requests))
        platform = sample_cache.platform(self._placement.device)
        return [platform, self._dtype, self._processes.size, rows, self._suits_vllm(share)]

    def _share_of(self, job: Job) -> Job:
        return replace(job, requests=job.requests[self._processes.rank :: self._processes.size])

    def _generate_together(self, model: "PreTrainedModel", job: Job) -> list[Tokens]:
        processes = self._processes
        own_rows = self._generate_share(model, self._share_of(job))
        if processes.size == 1:
            return own_rows
        processes.on_rank_zero(lambda: None)  # This wait has no time limit, unlike the sums.

        # Each process puts its rows in their places, and leaves zeros in those of the others.
        own = slice(processes.rank, None, processes.size)
        lengths = np.zeros(len(job.requests), np.int32)
        lengths[own] = [len(row) for row in own_rows]
        ends = self._summed(lengths).cumsum(dtype=np.int64)
        tokens = np.zeros(ends[-1], np.int32)
        for end, row in zip(ends[own], own_rows, strict=True):
            tokens[end - len(row) : end] = row
        return np.split(self._summed(tokens), ends[:-1])

    def _summed(self, values: Tokens) -> Tokens:
        on_device = torch.from_numpy(values).to(self._placement.device)
        return self._processes.sum(on_device).cpu().numpy()

    def _generate_share(self, model: "PreTrainedModel", job: Job) -> list[Tokens]:
        placement = self._placement
        if not job.requests:
            return []
        if self._suits_vllm(job) and not self._vllm_has_failed:
            logger.info("Sampling %s rows in vLLM.", f"{len(job.requests):,}")
            placement.make_room(placement.layout.memory + 1)
            release_memory()
            try:
                return cast(Vllm, self._vllm).generate(job)
            except VllmFailed as error:
                if self._options.sampler == "vllm":
                    raise ValueError(f"vLLM could not sample: {error}") from None
                logger.warning("vLLM could not sample, so transformers does: %s", error)
                self._vllm_has_failed = True
        with placement.whole(model, self._dtype):
            rows = generate(model, job, self._capacity)
        release_memory()
        return rows

    def _suits_vllm(self, job: Job) -> bool:
        """Return whether this process's share of a job goes to vLLM."""
        placement = self._placement
        if self._options.sampler == "vllm":
            if self._vllm is None:
                raise ValueError(
                    "--sampler vllm needs vLLM, and a checkpoint in float that is no adapter"
                )
            return True
        if self._options.sampler != "auto" or placement.device.type != "cuda":
            return False
        tokens = sum(request.length - len(request.prompt) for request in job.requests)
        if tokens < _TOKENS_FOR_VLLM or not placement.holds(self._source.model):
            return False
        return self._vllm is not None

    @cached_property
    def _capacity(self) -> Capacity:
        placement = self._placement
        sizes = Sizes.of(self._source.model)
        stored = self._source.pretrained.dtype
        return sampling_capacity(placement.device, placement.layout.memory, sizes, stored)

    @cached_property
    def _vllm(self) -> Vllm | None:
        """Return vLLM, if it is installed and would read the same model from the files as we do."""
        pretrained = self._source.pretrained
        folder = pretrained.places[0].folder
        python = vllm_python()
        is_quantized = "quantization_config" in read_json(folder / CONFIG)
        if python is None or pretrained.adapter is not None or is_quantized:
            return None
        return Vllm(
            python=python,
            folder=folder,
            logits=pretrained.config.get_text_config().vocab_size,
            device=self._placement.device,
            dtype=self._dtype,
            memory=self._placement.layout.memory,
            trust_remote_code=self._options.trust_remote_code,
        )
