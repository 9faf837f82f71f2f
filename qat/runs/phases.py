"""The phases of a run that take optimizer steps: tuning the float model, and `train`."""

import logging
import shlex
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from qat.config.costs import training_options
from qat.config.settings import TrainSettings
from qat.config.subject import Subject
from qat.conversion.modes import set_fastforward, set_low_bit_products
from qat.data.splits import Order, Splits
from qat.fusion.policies import unfuse
from qat.methods.adapters import merge_adapters
from qat.methods.spreading import spread_latents
from qat.runs.folder import RunFolder
from qat.storage.stores import widen
from qat.training.checkpoints import Checkpoints
from qat.training.loop import Loop, Stopped, make_trainable
from qat.training.stopping import add_stop_tokens
from qat.training.teacher import TeacherCache
from qat.training.terms import Listed, Term
from qat.training.token_rows import ROWS, merge_token_rows
from qat.training.untrained import UntrainedRows, find_untrained_rows
from qat.training.world import World
from qat.utils.devices import release_memory

if TYPE_CHECKING:
    from collections.abc import Callable

    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class History:
    losses: list[float] = field(default_factory=list)
    held_out: list[list[float]] = field(default_factory=list)
    """Pairs of a step and the loss there, with `--eval-every`."""
    seconds: float = 0.0


@dataclass
class Phase:
    settings: TrainSettings
    """One of a run's `phases`."""
    subject: Subject
    splits: Splits
    retained: Splits | None
    """The source's own text, with `--retain`."""
    folder: RunFolder
    world: World
    earlier_steps: int = 0

    def __post_init__(self) -> None:
        self.work = self.folder.tuning if self.settings.finetune else self.folder.work
        self.options = replace(
            training_options(self.settings, self.subject.source.dtype),
            earlier_steps=self.earlier_steps,
        )

    def run(
        self, open_student: "Callable[[], PreTrainedModel]"
    ) -> tuple["PreTrainedModel", History]:
        """The first process gets the whole trained model, merged and on the CPU."""
        settings, subject, start = self.settings, self.subject, time.perf_counter()
        terms, held_out = self._terms(), self._held_out()
        live = subject.open_teacher() if settings.is_taught and not settings.cache_teacher else None
        caching, checkpoints = time.perf_counter() - start, Checkpoints(self.work, self.world)
        untrained = self.world.on_rank_zero(lambda: self._untrained_rows(checkpoints))
        self.options = replace(self.options, untrained_rows=untrained)
        release_memory()
        student = open_student()
        if not settings.distils:
            widen(student, writable=True)
            spread_latents(student)
        set_low_bit_products(student, settings.low_bit_products)
        loop = Loop(
            subject.task, student, live, terms, self.options, self.world, checkpoints, held_out
        )
        try:
            loop.run()
        except Stopped as stopped:
            advice = f"To go on, add: --resume --output {shlex.quote(str(self.folder.path))}"
            raise Stopped(f"{stopped} {advice}", stopped.status) from None
        history = History(loop.losses, loop.scores, caching + loop.seconds)
        del loop, live, terms, held_out
        if self.world.splits_model:
            student = open_student()
            if self.world.is_rank_zero:
                self._join(student, checkpoints)
        release_memory()  # the optimizer's state
        if self.world.is_rank_zero:
            unfuse(student)
            set_fastforward(student, False)
            set_low_bit_products(student, False)
            merge_adapters(student)
            widen(student.eval())
            merge_token_rows(student, subject.source.dtype)
            if not settings.distils and student.can_generate():
                add_stop_tokens(student.generation_config, self.splits.stop_tokens)
            release_memory()
        return student, history

    def _untrained_rows(self, checkpoints: Checkpoints) -> UntrainedRows:
        """Return the rows that must train for the model to learn the tokens of the data."""
        if self.settings.distils or self.settings.from_scratch:
            return UntrainedRows()
        trained = checkpoints.trained()
        if trained and not any(name.endswith(ROWS) for name in trained):
            return UntrainedRows()  # a stopped run goes on with the parameters that it began with
        tokenizer = getattr(self.subject.processor, "tokenizer", self.subject.processor)
        added = getattr(tokenizer, "added_tokens_decoder", ())
        untrained = find_untrained_rows(self.subject.model, self.splits.learned_tokens, added)
        tokens = sorted({*untrained.embedding, *untrained.head})
        if tokens:
            logger.info(
                "Also training the untrained rows of %d of the data's tokens, such as %s.",
                len(tokens),
                ", ".join(map(repr, tokenizer.convert_ids_to_tokens(tokens[:5]))),
            )
        return untrained

    def _terms(self) -> list[Term]:
        settings, splits, terms = self.settings, self.splits, []
        data = Term(splits.examples, splits.order, settings.batch_size)
        if not settings.distils:
            terms.append(data)
        if settings.distils or settings.teacher:
            terms.append(self._distilled(data, "teacher"))
        if (own := self.retained) is not None:
            term = Term(own.examples, own.order, settings.retained_rows, weight=settings.retain)
            terms.append(self._distilled(term, "teacher-retained"))
        return terms

    def _held_out(self) -> Term | None:
        if self.settings.eval_every is None:
            return None
        batches = Listed(self.splits.evaluation)
        term = Term(batches, Order(np.arange(len(batches)), 0), len(batches))
        return self._distilled(term, "teacher-held-out") if self.settings.distils else term

    def _distilled(self, term: Term, name: str) -> Term:
        settings, subject = self.settings, self.subject
        if not settings.cache_teacher:
            return replace(term, distils=True)
        rows = term.order.take(0, min(settings.steps * term.size, term.order.size))
        cache = TeacherCache(
            *(subject.task, subject.teacher, subject.store, term.examples, rows),
            *(self.work / name, settings.mixed_precision, self.world),
        )
        cache.is_source = settings.teacher is None
        return replace(term, distils=True, cache=cache)

    def _join(self, model: "PreTrainedModel", checkpoints: Checkpoints) -> None:
        """Fill the whole model from the last checkpoint."""
        widen(model, writable=True)
        make_trainable(model, self.options, checkpoints.trained())
        named = model.named_parameters()
        trained = {f"value/{name}": p.detach() for name, p in named if p.requires_grad}
        checkpoints.load(Path(str(checkpoints.latest())), trained)
