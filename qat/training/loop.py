"""End-to-end training, on any task."""

import logging
import math
import signal
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from qat.conversion.modes import quantized_layers, set_fastforward
from qat.fusion.policies import fuse
from qat.fusion.replacer import Replacer
from qat.layers import apex
from qat.methods.adapters import add_adapters, learning_rates
from qat.methods.compaction import compact_frozen
from qat.structure.sites import ROUTER, survey, tower_modules
from qat.structure.stacks import stack_of
from qat.tasks.base import Task
from qat.training.checkpoints import Checkpoints
from qat.training.engines import Engine, MicroBatch, Objective, Replicated, Sharded, by_layout
from qat.training.optimizers import AdamW, AdamW8bit, ApexAdamW
from qat.training.pipeline import Pipeline
from qat.training.terms import Term
from qat.training.token_rows import add_token_rows, apply_token_rows, token_row_rates
from qat.training.untrained import UntrainedRows
from qat.training.world import World, asks_for_checkpointing
from qat.utils.batches import as_dict
from qat.utils.devices import release_memory
from qat.utils.progress import progress

if TYPE_CHECKING:
    from transformers import PreTrainedModel


logger = logging.getLogger(__name__)

_ENGINES = {None: Engine, "ddp": Replicated, "shard": Pipeline}
_TOKENS_AT_ONCE = 2048
_SIGNALS = (signal.SIGTERM, signal.SIGINT)
FP16_OVERFLOW = (
    "this model's activations overflow fp16, as those of models trained in bf16 often do; pass "
    "--mixed-precision bf16, or no"
)


class Stopped(Exception):
    """The run has saved a checkpoint and ended early. `status` is the exit status to give."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class TrainingOptions:
    """As the flags of the same names, with nothing left to choose."""

    steps: int
    seed: int
    lr: float | None
    micro_batch_size: int | None = None
    trainable: str = "all"
    lora_rank: int = 16
    train_embeddings: bool = False
    lr_scale: float = 1.0
    warmup: float = 0.0
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    optimizer: str = "adamw"
    mixed_precision: str = "no"
    activation_checkpointing: bool = False
    policies: bool = False
    backend: str = "auto"
    checkpoint_every: int | None = None
    stop_after: int | None = None
    eval_every: int | None = None
    earlier_steps: int = 0
    """Those of the run's phases before this one, which `stop_after` and the trackers count."""
    dropout: bool = True
    """Whether the model is in train mode."""
    frozen_dtype: torch.dtype = torch.float32
    """The checkpoint's, in which frozen weights under LoRA are held."""
    untrained_rows: UntrainedRows = field(default_factory=UntrainedRows)
    """These rows of the embedding and the head train, whatever else does."""


def make_trainable(
    model: "PreTrainedModel", options: TrainingOptions, trained: Collection[str] = ()
) -> None:
    """What a checkpoint has `trained` goes on training."""
    tables = [m for m in model.modules() if isinstance(m, nn.Embedding)]
    tables += filter(None, [model.get_output_embeddings()])
    routers = [site.module for site in survey(model) if site.special == ROUTER]
    resting = {table.weight for table in tables}
    resting |= {p for m in (*routers, *tower_modules(model)) for p in m.parameters(recurse=False)}
    resting -= {p for layer in quantized_layers(model).values() for p in layer.parameters()}
    if not options.train_embeddings:
        for name, parameter in model.named_parameters():
            if parameter in resting and name not in trained:
                parameter.requires_grad_(False)
    torch.manual_seed(options.seed)  # every process starts the adapters alike
    add_adapters(model, options.trainable, options.lora_rank)
    add_token_rows(model, options.untrained_rows)


def usual_micro_batch(positions: int, mode: str | None) -> int:
    """For examples that make so many predictions each."""
    return 1 if mode == "shard" else max(_TOKENS_AT_ONCE // positions, 1)


class Loop:
    """Applies the transforms in their order, then steps."""

    def __init__(
        self,
        task: Task,
        student: "PreTrainedModel",
        teacher: nn.Module | None,
        terms: Sequence[Term],
        options: TrainingOptions,
        world: World,
        checkpoints: Checkpoints | None = None,
        held_out: Term | None = None,
    ) -> None:
        """The models may rest on files. `teacher` serves the terms that distil without a cache."""
        self.task, self.terms, self.held_out, self.options = task, terms, held_out, options
        self.world, self.checkpoints = world, checkpoints
        make_trainable(student, options, checkpoints.trained() if checkpoints else ())
        rates = learning_rates(student, options.lr) | token_row_rates(student)
        task = apply_token_rows(student, task, options.policies)
        compact = not world.splits_model and compact_frozen(
            student, options.frozen_dtype, world.device
        )
        release_memory()
        # By name, since sharding replaces the parameters and a pipeline drops some.
        names = {parameter: name for name, parameter in student.named_parameters()}
        aliases = {n: names[p] for n, p in student.named_parameters(remove_duplicate=False)}
        taught_by = next((term.cache for term in terms if term.cache), teacher)
        objective = Objective(task, student, taught_by, options.policies, options.mixed_precision)
        self.objective = objective
        if teacher is not None:
            teacher.requires_grad_(False)
        student.train(options.dropout)

        backend = None if options.backend == "auto" else options.backend
        with_apex = not world.splits_model and apex.chosen(backend, world.device)
        for model in objective.models if options.policies else ():
            fuse(model, norms="apex" if with_apex else backend)
        # Backward would otherwise hold every compact weight in fp32 after all.
        recompute = options.activation_checkpointing or asks_for_checkpointing() or bool(compact)
        if recompute:
            _Recompute().apply(student)
        self.engine = _ENGINES.get(world.mode, Sharded)(objective, world)
        self.parameters = {aliases[n]: p for n, p in student.named_parameters() if p.requires_grad}
        self.statistics = {
            name: buffer
            for name, buffer in student.named_buffers()
            if options.dropout and name.endswith(("running_mean", "running_var"))
        }

        share = self._share(terms[0])
        usual = usual_micro_batch(task.labels(terms[0].examples.batch([0])).numel(), world.mode)
        self.at_once = min(options.micro_batch_size or usual, share)
        lean = world.splits_model or recompute or options.trainable != "all"
        if self.at_once < share and not lean:
            set_fastforward(student)  # each weight is rounded once for all the micro-batches

        kind = AdamW8bit if options.optimizer == "adamw-8bit" else ApexAdamW if with_apex else AdamW
        self.optimizer = kind(self._groups(rates))
        self.scaler = torch.amp.GradScaler(
            world.device.type, enabled=options.mixed_precision == "fp16"
        )
        self.losses: list[float] = []
        self.scores: list[list[float]] = []
        self.seconds = 0.0

    def run(self) -> None:
        options, checkpoints = self.options, self.checkpoints
        if checkpoints is not None:
            self._restore(checkpoints)
        with _caught_signals(checkpoints is not None) as caught:
            steps = range(len(self.losses), options.steps)
            bar = progress(steps, "Training", initial=steps.start, total=options.steps)
            for step in bar:
                start = time.perf_counter()
                signalled = self._step(step, caught)
                self.seconds += time.perf_counter() - start
                bar.set_postfix(loss=f"{self.losses[-1]:.4f}", refresh=False)
                done, every = step + 1, options.eval_every
                if self.held_out and every and (done % every == 0 or done == options.steps):
                    bar.clear()
                    self._score(self.held_out, done)
                if checkpoints is None:
                    continue
                last_wanted = options.earlier_steps + done == options.stop_after
                saved = self._checkpoint_is_due(done)
                if saved:
                    self._save(checkpoints)
                if not signalled and (saved or done == options.steps):
                    # A launcher allows little time, so no further step starts after a late signal.
                    signalled = _agreed_signal(self.world.sum(self._signal_flags(caught)).tolist())
                if signalled or last_wanted:
                    if not saved:
                        self._save(checkpoints)
                    bar.close()
                    message = f"Stopped after step {done} of {options.steps}."
                    raise Stopped(message, 128 + signalled if signalled else 0)

    def _checkpoint_is_due(self, done: int) -> bool:
        if done == self.options.steps:
            return self.world.splits_model  # a model in parts is joined through its last checkpoint
        return done % (self.options.checkpoint_every or self.options.steps) == 0

    def _signal_flags(self, caught: list[int]) -> Tensor:
        """Return 1 for each of the stop signals that this process has caught, and 0 otherwise."""
        device = self.world.device
        return torch.stack([torch.full((), float(n in caught), device=device) for n in _SIGNALS])

    def _step(self, step: int, caught: list[int]) -> int:
        """Returns the signal that any process has caught, or 0."""
        options, engine = self.options, self.engine
        batches = [batch for term in self.terms for batch in self._micro_batches(term, step)]
        scale = self.scaler.scale(torch.ones((), device=self.world.device))
        ours = engine.backward(batches, scale) / engine.copies
        if self.scaler.is_enabled():
            self.scaler.unscale_(self.optimizer.inner)
        parameters = list(self.parameters.values())
        length = engine.gradient_norm(parameters)
        summed = self.world.sum(torch.cat((ours[None], self._signal_flags(caught))))
        # The step's one wait for the device.
        loss, *signal_counts, norm = torch.cat((summed, length[None])).tolist()
        if not math.isfinite(loss) or not (math.isfinite(norm) or self.scaler.is_enabled()):
            raise ValueError(self._explain_divergence(step))
        if norm > options.max_grad_norm:
            for grads in by_layout(p.grad for p in parameters if p.grad is not None):
                # The public `clip_grads_with_norm_` cannot take a plain norm for sharded gradients.
                torch._foreach_mul_(grads, options.max_grad_norm / norm)

        warmup = int(options.warmup * options.steps)
        factor = min(
            (step + 1) / (warmup + 1), (options.steps - step) / max(options.steps - warmup, 1)
        )
        self.optimizer.set_rates(factor)
        self.optimizer.step(self.scaler)
        self.losses.append(loss)
        self._log(step, loss=loss, grad_norm=norm, lr_factor=factor)
        return _agreed_signal(signal_counts)

    def _explain_divergence(self, step: int) -> str:
        """A resumed run keeps its rates and would fail again, so the advice is to start anew."""
        flag = "--lr"
        if self.options.lr is None:
            flag = "--lr-scale"
        message = f"the loss or its gradient is not finite at step {step + 1}"
        if self.checkpoints is not None and self.checkpoints.latest() is not None:
            message += f"; {self.checkpoints.latest()} is the last good checkpoint"
        message += f". Start again in a new --output with a lower {flag}"
        if self.scaler.is_enabled():
            message += f"; or {FP16_OVERFLOW}"
        return message

    def _share(self, term: Term) -> int:
        return -(-term.size // self.engine.replicas)

    def _micro_batches(self, term: Term, step: int) -> list[MicroBatch]:
        """Ours, weighted by the number of predictions that count in all processes."""
        rows, share, found = term.rows(step), self._share(term), []
        first = self.engine.replica * share
        for start in range(first, first + share, self.at_once):
            count = min(self.at_once, first + share - start)
            part = rows[start : start + count]
            # Rows of padding keep the processes in step, and a pipeline's shapes fixed.
            part += [-1] * ((self.at_once if self.world.mode == "shard" else count) - len(part))
            seed = np.random.SeedSequence([self.options.seed, step, start]).generate_state(1)[0]
            found.append((term.inputs(part), int(seed)))
        ours = torch.stack([self.task.count(inputs) for inputs, _ in found]).sum()
        copies = self.world.size // self.engine.replicas
        weight = term.weight / (self.world.sum(ours.to(self.world.device)) // copies)
        return [MicroBatch(inputs, seed, term.distils, weight) for inputs, seed in found]

    @torch.no_grad()
    def _score(self, term: Term, done: int) -> None:
        """Every process runs every batch, since one may hold only a part of the model."""
        self.objective.student.eval()
        total, count = torch.zeros((), device=self.world.device), 0
        for row in range(len(term.examples)):
            inputs = term.inputs([row])
            total += self.objective(as_dict(inputs, self.world.device), term.distils)
            count += int(self.task.count(inputs))
        self.objective.student.train(self.options.dropout)
        self.scores.append([done, loss := float(total) / max(count, 1)])
        self._log(done - 1, held_out_loss=loss)
        logger.info(
            "After step %d: held-out %s %.4g.", done, "KL" if term.distils else "loss", loss
        )

    def _log(self, step: int, **figures: float) -> None:
        self.world.accelerator.log(figures, self.options.earlier_steps + step)

    def _groups(self, rates: dict[str, float]) -> list[dict[str, Any]]:
        options, kinds = self.options, dict[tuple[float, float], list[nn.Parameter]]()
        for name, parameter in self.parameters.items():
            decay = options.weight_decay if parameter.ndim == 2 else 0.0
            kinds.setdefault((rates[name] * options.lr_scale, decay), []).append(parameter)
        if not kinds:
            raise ValueError("nothing is left to train; see --trainable")
        return [
            {"params": alike, "lr": rate, "weight_decay": decay}
            for (rate, decay), parameters in kinds.items()
            for alike in by_layout(parameters)
        ]

    def _tensors(self) -> dict[str, Tensor]:
        tensors = {f"value/{name}": buffer for name, buffer in self.statistics.items()}
        for name, parameter in self.parameters.items():
            state = self.optimizer.state_of(parameter) | {"value": parameter.detach()}
            tensors |= {f"{kind}/{name}": tensor for kind, tensor in state.items()}
        return tensors

    def _save(self, checkpoints: Checkpoints) -> None:
        record = {"losses": self.losses, "seconds": self.seconds, "updates": self.optimizer.updates}
        checkpoints.save(
            len(self.losses),
            self._tensors(),
            record | {"scaler": self.scaler.state_dict(), "scores": self.scores},
        )

    def _restore(self, checkpoints: Checkpoints) -> None:
        if (path := checkpoints.latest()) is None:
            return
        record = checkpoints.load(path, self._tensors())
        self.losses, self.seconds = record["losses"], record["seconds"]
        self.scores = record.get("scores", [])
        self.scaler.load_state_dict(record["scaler"])
        self.optimizer.set_updates(record["updates"])
        logger.info("Going on after step %d.", len(self.losses))


class _Recompute(Replacer):
    """Activation checkpointing. Transformers' own acts only in train mode, with dropout."""

    def module_policy(self) -> None:
        for block in stack_of(self.model):
            self.append_or_create_method_replacement({"forward": _checkpointed}, block)


def _checkpointed(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(type(block).forward, block, *args, use_reentrant=False, **kwargs)


def _agreed_signal(counts: Sequence[float]) -> int:
    """Return the first stop signal that any process has caught, or 0."""
    for number, count in zip(_SIGNALS, counts, strict=True):
        if count:
            return number
    return 0


@contextmanager
def _caught_signals(wanted: bool) -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM wait for the end of the step. Launchers may pass one on twice."""
    caught: list[int] = []
    main = threading.current_thread() is threading.main_thread()
    numbers = _SIGNALS if main and wanted else ()
    before = {n: signal.signal(n, lambda number, _: caught.append(number)) for n in numbers}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
