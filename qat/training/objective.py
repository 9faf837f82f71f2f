"""The loss of one batch, as a module that holds the student and its teacher."""

from typing import cast

import torch
from torch import Tensor, nn

from qat.layers.loss import Logits
from qat.tasks.base import Task
from qat.training.teacher import CACHED, TeacherCache
from qat.training.token_rows import ROWS
from qat.utils.batches import Inputs
from qat.utils.devices import autocast, product_dtype


class Objective(nn.Module):
    """Sums the loss over the predictions of a batch.

    The chunked loss reads the head's weight without calling the head. DDP and FSDP still see that
    use, because they wrap this module, of which both models are children.

    A cached teacher is only its final hidden states, so its head is kept here as two buffers. They
    are None where the student's head is the same.
    """

    head_weight: Tensor | None
    head_bias: Tensor | None

    def __init__(
        self,
        task: Task,
        student: nn.Module,
        teacher: nn.Module | TeacherCache | None,
        chunked: bool,
        precision: str,
    ) -> None:
        super().__init__()
        self.task = task
        self.student = student
        self.chunked = chunked
        self.precision = precision
        self.teacher: nn.Module | None = None
        self.softcap: float | None = None
        self.shares_head = False
        self.register_buffer("head_weight", None, persistent=False)
        self.register_buffer("head_bias", None, persistent=False)
        if isinstance(teacher, TeacherCache):
            self._keep_head_of(teacher)
        else:
            self.teacher = teacher

    @property
    def models(self) -> list[nn.Module]:
        """The student, followed by the teacher if that runs live."""
        if self.teacher is None:
            return [self.student]
        return [self.student, self.teacher]

    def forward(self, batch: Inputs, distils: bool) -> Tensor:
        """Return the KL divergence from the teacher if `distils`, or else the labels' loss."""
        batch = dict(batch)
        cached_hidden = batch.pop(CACHED, None)
        target = None
        with autocast(batch["labels"].device, self.precision):
            if cached_hidden is not None:
                weight, bias = self._teacher_head()
                hidden = cached_hidden.flatten(0, -2).to(product_dtype(self.precision))
                target = Logits(hidden, weight, bias, self.softcap)
            elif distils and self.teacher is not None:
                with torch.no_grad():
                    target = self.task.predict(self.teacher, batch, self.chunked)
            return self.task.loss(self.student, batch, target, self.chunked)

    def _keep_head_of(self, cache: TeacherCache) -> None:
        self.softcap = cache.head.softcap
        # A head that came from the teacher, and neither trains nor is quantized, is still its own.
        student_head = self.task.head(self.student)
        if cache.is_source and student_head is not None and not _trains_weight(student_head):
            self.shares_head = True
            return
        if cache.head.weight is not None:
            self.head_weight = cache.head.weight.detach()
        if cache.head.bias is not None:
            self.head_bias = cache.head.bias.detach()

    def _teacher_head(self) -> tuple[Tensor | None, Tensor | None]:
        """Return the weight and bias that turn the cached hidden states into logits."""
        if not self.shares_head:
            return self.head_weight, self.head_bias
        head = cast(nn.Linear, self.task.head(self.student))
        return head.weight, head.bias


def _trains_weight(head: nn.Module) -> bool:
    """Return whether the head's own weight or bias trains. Token rows leave both as they are."""
    return any(p.requires_grad for name, p in head.named_parameters() if name != ROWS)
