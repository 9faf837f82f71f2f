"""Scoring several models against one reference."""

from collections.abc import Iterator, Sequence
from itertools import islice

import torch
from torch import nn

from qat.conversion.modes import evaluating
from qat.layers.loss import Logits
from qat.pipeline.batching import BatchedPass, fitting_groups
from qat.pipeline.forward import ForwardPass, advance_together
from qat.pipeline.placement import InPlace, Placement
from qat.tasks.base import Prediction, Task
from qat.tasks.causal_lm import CausalLM
from qat.tasks.evaluation import Metrics
from qat.utils.batches import Batch, Inputs, as_dict
from qat.utils.devices import fast_fp32

_REMEMBERED_LOGIT_BYTES = 2**27


class Evaluator:
    """Held-out batches with a float model's outputs on them, to score others at half the cost.

    Only the inputs of the reference's head are remembered, or else its logits if those are few.
    Otherwise it runs again, so it must not change. Batches run together where the device has room,
    and where no sequence's figures depend on that.
    """

    def __init__(
        self,
        reference: nn.Module | None,
        batches: Sequence[Batch],
        task: Task | None = None,
        placement: Placement | None = None,
    ) -> None:
        self.reference = reference
        self.batches = batches
        self.task = task or CausalLM()
        self.placement = placement or InPlace()
        self._remembered: list[Logits] = []
        self._sizes: Sequence[int] = ()

    def score(self, model: nn.Module | None = None) -> Metrics:
        """Return the metrics of `model`, or of the reference itself."""
        return self.score_parts(model, [len(self.batches)])[0]

    @torch.no_grad()
    def score_parts(self, model: nn.Module | None, sizes: Sequence[int]) -> list[Metrics]:
        """Return the metrics on consecutive parts of the batches, from one pass over the model."""
        scored = self.reference if model is None else model
        assert scored is not None
        self._sizes = sizes
        with fast_fp32(self.placement.device_for(scored)):
            predictions = self._predictions(model)
            metrics = [self.task.score(islice(predictions, size)) for size in sizes]
            next(predictions, None)  # This lets the models go.
        return metrics

    def _start(self, model: nn.Module) -> BatchedPass:
        groups = fitting_groups(self.task, model, self.placement, self.batches, self._sizes)
        return BatchedPass(self.task, model, self.placement, self.batches, groups)

    def _predictions(self, model: nn.Module | None) -> Iterator[Prediction]:
        if model is None:
            for batch, expected in self._expected():
                yield batch, expected, expected
            return
        with evaluating(model):
            batched = self._start(model)
            outputs = batched.predictions()
            if self.reference is None:
                for batch, logits in outputs:
                    yield batch, logits, None
                return
            self._remember_head_inputs([batched.forward_pass])
            # The model runs first, so that the reference's head is not loaded beside its blocks.
            for (batch, logits), (_, expected) in zip(outputs, self._expected(), strict=True):
                yield batch, logits, expected

    def _expected(self) -> Iterator[tuple[Inputs, Logits]]:
        assert self.reference is not None
        self._remember_head_inputs([])
        head = self.task.head(self.reference)
        if head is not None:
            with self.placement.loaded(head):
                yield from self._replay()
        elif self._remembered:
            yield from self._replay()
        else:
            yield from self._compute_logits(self.reference)

    def _remember_head_inputs(self, beside: Sequence[ForwardPass]) -> None:
        reference = self.reference
        if reference is None or self._remembered or self.task.head(reference) is None:
            return
        with evaluating(reference):
            batched = self._start(reference)
            advance_together([batched.forward_pass, *beside])
            keep = self.placement.activations.keep
            self._remembered = [
                logits._replace(hidden=keep(logits.hidden)) for _, logits in batched.predictions()
            ]

    def _compute_logits(self, reference: nn.Module) -> Iterator[tuple[Inputs, Logits]]:
        computed = []
        room = _REMEMBERED_LOGIT_BYTES
        with evaluating(reference):
            for batch, logits in self._start(reference).predictions():
                room -= logits.hidden.nbytes
                computed.append(logits)
                if room < 0:
                    computed.clear()
                yield batch, logits
        self._remembered = computed

    def _replay(self) -> Iterator[tuple[Inputs, Logits]]:
        assert self.reference is not None
        device = self.placement.device_for(self.reference)
        for batch, logits in zip(self.batches, self._remembered, strict=True):
            yield as_dict(batch, device), logits._replace(hidden=logits.hidden.to(device))
