"""Scoring several models against one reference."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import cast

import torch
from torch import nn

from qat.conversion.modes import evaluating
from qat.layers.loss import Logits
from qat.pipeline.forward import each_output
from qat.storage.stores import WeightStore
from qat.tasks.base import Task
from qat.tasks.causal_lm import CausalLM
from qat.tasks.evaluation import Metrics
from qat.utils.batches import Batch, Inputs, as_dict
from qat.utils.devices import device_of
from qat.utils.scratch import Scratch


class Evaluator:
    """Held-out batches with a float model's answers on them, to score others at half the cost.

    Only the head's inputs are remembered, or else logits that are few. Others are recomputed,
    so `reference` must not change.
    """

    def __init__(
        self,
        reference: nn.Module | None,
        batches: Sequence[Batch],
        task: Task | None = None,
        store: WeightStore | None = None,
    ) -> None:
        self.reference, self.batches = reference, batches
        self.task, self.store = task or CausalLM(), store or WeightStore()
        self._answers: list[Logits] = []

    @torch.no_grad()
    def score(self, model: nn.Module | None = None) -> Metrics:
        """The metrics of `model`, or of the reference itself."""
        if model is None:
            return self.task.score((b, logits, logits) for b, logits in self._expected())
        if self.reference is None:
            return self.task.score((b, logits, None) for b, logits in self._predicted(model))
        expected = self._expected()
        # The model runs first, so that the reference's head is not loaded beside its blocks.
        pairs = zip(self._predicted(model), expected, strict=True)
        return self.task.score((batch, found, wanted) for (batch, found), (_, wanted) in pairs)

    def _predicted(self, model: nn.Module) -> Iterator[tuple[Inputs, Logits]]:
        with evaluating(model):
            yield from each_output(
                model, self.store, self.batches, partial(self.task.predict, model)
            )

    def _expected(self) -> Iterator[tuple[Inputs, Logits]]:
        assert self.reference is not None
        if self.task.head(self.reference) is None:
            return self._whole(self.reference)
        if not self._answers:
            scratch = Scratch(self.store.activation_bytes // 4)
            answers = (logits for _, logits in self._predicted(self.reference))
            self._answers = [a._replace(hidden=scratch.keep(a.hidden)) for a in answers]
        return self._remembered(cast(nn.Module, self.task.head(self.reference)))

    def _whole(self, reference: nn.Module) -> Iterator[tuple[Inputs, Logits]]:
        if self._answers:
            device = self.store.device or device_of(reference)
            yield from zip((as_dict(b, device) for b in self.batches), self._answers, strict=True)
            return
        answers, room = list[Logits](), self.store.activation_bytes // 2
        for batch, logits in self._predicted(reference):
            room -= logits.hidden.nbytes
            answers = [*answers, logits] if room >= 0 else []
            yield batch, logits
        self._answers = answers

    def _remembered(self, head: nn.Module) -> Iterator[tuple[Inputs, Logits]]:
        with self.store.loaded(head):
            device = device_of(head)
            for batch, answer in zip(self.batches, self._answers, strict=True):
                yield as_dict(batch, device), answer._replace(hidden=answer.hidden.to(device))
