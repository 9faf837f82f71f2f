"""The training loop, for any task and any kind of parallelism.

`Loop` transforms the model in a fixed order: adapters, compact weights, fused modules, activation
checkpointing, parallelism, optimizer. The learning rate, the rows of each batch and all randomness
then follow from the seed and the step's number, so a resumed run repeats an uninterrupted one.
"""

import logging
import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from qat.conversion.modes import quantized_layers, set_fastforward
from qat.conversion.plan import Plan
from qat.conversion.schedule import Schedule
from qat.fusion.policies import fuse
from qat.layers import apex
from qat.methods.adapters import add_adapters
from qat.methods.compaction import compact_frozen
from qat.methods.distillation_rates import distillation_rates, row_factors
from qat.methods.rates import learning_rates
from qat.numerics.findings import Diverged
from qat.numerics.run_log import RunLog
from qat.structure.sites import ROUTER, survey, tower_modules
from qat.tasks.base import Task
from qat.training.checkpoints import Checkpoints
from qat.training.compilation import BlockCompilation
from qat.training.engines import Engine, MicroBatch, Replicated, Sharded
from qat.training.gradients import by_layout, scale_gradients
from qat.training.held_out import held_out_batches
from qat.training.launcher import asks_for_activation_checkpointing
from qat.training.objective import Objective
from qat.training.optimizers import AdamW, AdamW8bit, ApexAdamW, rate_factor
from qat.training.pipeline import Pipeline
from qat.training.randomness import seed_generators
from qat.training.recompute import ActivationCheckpointing
from qat.training.signals import agreed_signal, deferred_signals, signal_votes
from qat.training.terms import PADDING_ROW, Term
from qat.training.token_rows import add_token_rows, apply_token_rows, token_row_rates
from qat.training.untrained import UntrainedRows
from qat.training.world import World
from qat.utils.batches import as_dict
from qat.utils.devices import release_memory
from qat.utils.progress import progress

if TYPE_CHECKING:
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)

_ENGINES: dict[str | None, type[Engine]] = {
    None: Engine,
    "ddp": Replicated,
    "fsdp": Sharded,
    "tp": Sharded,
    "fsdp+tp": Sharded,
    "shard": Pipeline,
}
_TOKENS_IN_A_MICRO_BATCH = 2048
_TIMED_PASSES = 3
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
    """The resolved settings of a loop. A field without a docstring is the flag of the same name."""

    steps: int
    seed: int
    lr: float | None
    micro_batch_size: int | None = None
    trainable: str = "all"
    lora_rank: int = 16
    train_embeddings: bool = False
    lr_scale: float = 1.0
    lr_rule: str = "grid"
    warmup: float = 0.0
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    optimizer: str = "adamw"
    mixed_precision: str = "no"
    activation_checkpointing: bool = False
    policies: bool = False
    compile: bool = False
    backend: str = "auto"
    checkpoint_every: int | None = None
    checkpoint_seconds: float | None = None
    """Without `checkpoint_every`, a checkpoint is due this long after the start or the last one."""
    stop_after: int | None = None
    eval_every: int | None = None
    monitor_every: int | None = None
    numerics_file: Path | None = None
    """Where the monitor's table is kept."""
    scheduled_plan: Plan | None = None
    """The model's plan, if that has a schedule."""
    share_scales: bool = True
    earlier_steps: int = 0
    """The steps of the run's earlier phases, which `stop_after` and the trackers count too."""
    dropout: bool = True
    """Whether the model is in train mode."""
    frozen_dtype: torch.dtype = torch.float32
    """The checkpoint's dtype, in which frozen weights under LoRA are held."""
    untrained_rows: UntrainedRows = field(default_factory=UntrainedRows)
    """These rows of the embedding and the head train, whatever else does."""


def schedule_for(model: nn.Module, options: TrainingOptions) -> Schedule | None:
    """Return what changes the model's formats during these steps, if anything does."""
    if options.scheduled_plan is None:
        return None
    return Schedule(model, options.scheduled_plan, options.steps, share_scales=options.share_scales)


def make_trainable(
    model: "PreTrainedModel", options: TrainingOptions, trained: Collection[str] = ()
) -> None:
    """Freeze what does not train, and add the adapters and token rows that do.

    `trained` names the parameters of the checkpoint that is resumed, which go on training.
    """
    if not options.train_embeddings:
        frozen = _frozen_by_default(model)
        for name, parameter in model.named_parameters():
            if parameter in frozen and name not in trained:
                parameter.requires_grad_(False)
    for device in {parameter.device for parameter in model.parameters()}:
        seed_generators(options.seed, device)  # Every process must start the adapters alike.
    add_adapters(model, options.trainable, options.lora_rank)
    add_token_rows(model, options.untrained_rows)


def _frozen_by_default(model: "PreTrainedModel") -> set[Tensor]:
    """Return the parameters of the embeddings, head, routers and towers that are not quantized."""
    parameters: set[Tensor] = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
    head = model.get_output_embeddings()
    if head is not None:
        parameters.add(head.weight)
    routers = [site.module for site in survey(model) if site.special == ROUTER]
    for module in [*routers, *tower_modules(model)]:
        parameters.update(module.parameters(recurse=False))
    for layer in quantized_layers(model).values():
        parameters.difference_update(layer.parameters())
    return parameters


def usual_micro_batch(positions: int, mode: str | None) -> int:
    """Return the default rows of a micro-batch, if each row makes `positions` predictions."""
    if mode == "shard":  # A pipeline idles least with many small micro-batches.
        return 1
    return max(_TOKENS_IN_A_MICRO_BATCH // positions, 1)


class Loop:
    """Trains `student` in place on the weighted sum of `terms`.

    The models may start on the CPU, mapped from files, or on the device. `teacher` serves the terms
    that distil without a cache. The loop seeds the global generators, so it belongs inside
    `World.running`.

    Attributes:
        parameters: The parameters that train in this process, by name.
        statistics: The running statistics of batch norms, by name. Each process updates its own.
        losses: The loss of each step so far.
        scores: Pairs of a step's number and the loss on `held_out` after it.
        seconds: The time that the steps took, including those before a resume.
    """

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
        self.task = task
        self.terms = terms
        self.options = options
        self.world = world
        self.checkpoints = checkpoints
        self.held_out = held_out
        self.losses: list[float] = []
        self.scores: list[list[float]] = []
        self.seconds = 0.0
        self._last_saved_at = time.monotonic()
        self._timer_expired = False
        self._schedule = schedule_for(student, options)
        self._numerics = RunLog(student, options.monitor_every, options.numerics_file, world)

        # 1. Choose what trains, and hold the frozen weights in less room.
        resumed_names: set[str] = set()
        if checkpoints is not None:
            resumed_names = checkpoints.trained()
        make_trainable(student, options, resumed_names)
        rates = self._rates_of(student) | token_row_rates(student)
        task_with_rows = apply_token_rows(student, task, options.policies)
        is_compact = False
        if not world.splits_model:
            is_compact = bool(compact_frozen(student, options.frozen_dtype, world.device))
        release_memory()
        first_names = _first_names(student)
        self.objective = self._build_objective(task_with_rows, student, teacher)

        # 2. Fuse modules, and checkpoint activations.
        with_apex = self._uses_apex()
        if options.policies:
            self._fuse(with_apex)
        if options.compile:
            BlockCompilation().apply(student)
        # The backward pass would otherwise hold every compact weight in fp32 after all.
        recomputes = (
            is_compact or options.activation_checkpointing or asks_for_activation_checkpointing()
        )
        if recomputes:
            ActivationCheckpointing().apply(student)

        # 3. Move the models to the device, and divide them among the processes.
        self.engine = _ENGINES[world.mode](self.objective, world)
        self.parameters = {
            first_names[name]: parameter
            for name, parameter in student.named_parameters()
            if parameter.requires_grad
        }
        self.statistics: dict[str, Tensor] = {}
        if options.dropout:
            self.statistics = _running_statistics(student)

        # 4. Size the micro-batches, and make the optimizer.
        self.micro_batch_size = self._choose_micro_batch_size()
        accumulates = self.micro_batch_size < self._rows_of_each_replica(terms[0])
        saves_memory = world.splits_model or recomputes or options.trainable != "all"
        if accumulates and not saves_memory:
            set_fastforward(student)  # Each weight is rounded once for all the micro-batches.
        self.optimizer = self._build_optimizer(rates, with_apex)
        if self._has_grid_rates():
            self.optimizer.rate_factors = row_factors(student)
        self.scaler = torch.amp.GradScaler(
            world.device.type, enabled=options.mixed_precision == "fp16"
        )

    def run(self) -> None:
        """Take the steps that remain after the latest checkpoint.

        Raises:
            Stopped: `stop_after` was reached or a signal came, and a checkpoint is written.
            Diverged: The loss or its gradient is not finite.
        """
        if self.checkpoints is None:  # Nothing could be saved, so signals act at once.
            self._take_steps(caught=[])
            return
        self._restore(self.checkpoints)
        with deferred_signals() as caught, self.checkpoints.finishing_on_failure():
            self._take_steps(caught)

    def time_passes(self) -> float:
        """Return the seconds of one step's forward and backward passes. No weight changes."""
        times = []
        for _ in range(_TIMED_PASSES):
            start = time.perf_counter()
            batches = [batch for term in self.terms for batch in self._micro_batches(term, 0)]
            float(self.engine.backward(batches, 1.0))  # Reading the loss waits for the device.
            self.optimizer.inner.zero_grad()
            times.append(time.perf_counter() - start)
        return min(times)  # The first includes compilation.

    def shorten(self, steps: int) -> None:
        """Take only so many steps, on a schedule of that length. Call this before `run`."""
        self.options = replace(self.options, steps=steps)

    def _take_steps(self, caught: list[int]) -> None:
        self._last_saved_at = time.monotonic()
        steps = range(len(self.losses), self.options.steps)
        with progress(steps, "Training", initial=steps.start, total=steps.stop) as bar:
            for step in bar:
                start = time.perf_counter()
                stop_signal = self._step(step, caught)
                self.seconds += time.perf_counter() - start
                bar.set_postfix(loss=f"{self.losses[-1]:.4f}", refresh=False)
                done = step + 1
                if self.held_out is not None and self._evaluation_is_due(done):
                    bar.clear()
                    self._evaluate(self.held_out, done)
                if self.checkpoints is not None:
                    self._save_or_stop(self.checkpoints, done, stop_signal, caught)
        self._numerics.save()

    # One step

    def _step(self, step: int, caught: list[int]) -> int:
        """Take one optimizer step. Return the stop signal that any process has caught, or 0."""
        options = self.options
        if self._schedule is not None:
            self._schedule.apply(step)
        self._numerics.begin_step(step)
        batches = [batch for term in self.terms for batch in self._micro_batches(term, step)]
        loss_scale = self.scaler.scale(torch.ones((), device=self.world.device))
        local_loss = self.engine.backward(batches, loss_scale) / self.engine.copies
        if self.scaler.is_enabled():
            self.scaler.unscale_(self.optimizer.inner)
        parameters = list(self.parameters.values())
        norm_on_device = self.engine.gradient_norm(parameters)

        # The processes agree on saving and stopping in the all-reduce that sums their losses, and
        # reading its result is the step's one wait for the device.
        votes = self._votes_on_device([self._time_is_up(), *signal_votes(caught)])
        sums = self.world.sum(torch.cat((local_loss[None], votes)))
        norm, loss, timer_count, *signal_counts = torch.cat((norm_on_device[None], sums)).tolist()
        self._timer_expired = timer_count > 0

        # Under fp16 an overflowing gradient is routine: the scaler skips the update.
        gradient_is_usable = math.isfinite(norm) or self.scaler.is_enabled()
        if not (math.isfinite(loss) and gradient_is_usable):
            if self.checkpoints is not None:
                self.checkpoints.finish()
            with torch.compiler.set_stance("force_eager"):  # A graph would not run new hooks.
                where = self._numerics.explain(lambda: self.engine.backward(batches, loss_scale))
            raise Diverged(self._explain_divergence(step, where))
        numerics = self._numerics.end_step(is_skipped=not math.isfinite(norm))
        if norm > options.max_grad_norm:
            scale_gradients(parameters, options.max_grad_norm / norm)
        factor = rate_factor(step, options.steps, options.warmup)
        self.optimizer.set_rates(factor)
        self.optimizer.step(self.scaler)
        self.losses.append(loss)
        self._log(step, loss=loss, grad_norm=norm, lr_factor=factor, **numerics)
        return agreed_signal(signal_counts)

    def _micro_batches(self, term: Term, step: int) -> list[MicroBatch]:
        """Return this replica's part of a term's batch, weighted for a mean over all replicas."""
        rows = term.rows(step)
        rows_of_each = self._rows_of_each_replica(term)
        begin = self.engine.replica * rows_of_each
        end = begin + rows_of_each
        seeded_inputs = []
        for start in range(begin, end, self.micro_batch_size):
            size = min(self.micro_batch_size, end - start)
            part = rows[start : start + size]
            # Rows of padding keep the processes in step, and a pipeline's shapes fixed.
            if self.world.mode == "shard":
                size = self.micro_batch_size
            part += [PADDING_ROW] * (size - len(part))
            seed = np.random.SeedSequence([self.options.seed, step, start]).generate_state(1)[0]
            inputs = term.inputs(part)
            if self.world.mode != "shard":  # One long chat must not make every step as long.
                inputs = self.task.trimmed(inputs)
            seeded_inputs.append((inputs, int(seed)))

        local_count = torch.stack([self.task.count(inputs) for inputs, _ in seeded_inputs]).sum()
        processes_in_a_replica = self.world.size // self.engine.replicas
        predictions = self.world.sum(local_count.to(self.world.device)) // processes_in_a_replica
        weight = term.weight / predictions
        return [MicroBatch(inputs, seed, term.distils, weight) for inputs, seed in seeded_inputs]

    def _rows_of_each_replica(self, term: Term) -> int:
        return math.ceil(term.size / self.engine.replicas)

    def _votes_on_device(self, votes: Sequence[bool]) -> Tensor:
        """Return the votes as ones and zeros. A copy from the host would wait for the device."""
        device = self.world.device
        return torch.stack([torch.full((), float(vote), device=device) for vote in votes])

    def _explain_divergence(self, step: int, where: str) -> str:
        """Advise a new run, since a resumed one keeps its rates and would fail again."""
        flag = "--lr"
        if self.options.lr is None:
            flag = "--lr-scale"
        message = f"the loss or its gradient is not finite at step {step + 1}"
        if self.checkpoints is not None and self.checkpoints.latest() is not None:
            message += f"; {self.checkpoints.latest()} is the last good checkpoint"
        message = f"{message}. {where}".rstrip()
        message += f" Start again in a new --output with a lower {flag}"
        if self.scaler.is_enabled():
            message += f"; or {FP16_OVERFLOW}"
        return message

    def _log(self, step: int, **figures: float) -> None:
        self.world.accelerator.log(figures, self.options.earlier_steps + step)

    # The held-out loss

    def _evaluation_is_due(self, done: int) -> bool:
        interval = self.options.eval_every
        if not interval:
            return False
        return done % interval == 0 or done == self.options.steps

    @torch.no_grad()
    def _evaluate(self, held_out: Term, done: int) -> None:
        """Record the held-out loss.

        Every process runs every batch, since one may hold only a part of the model.
        """
        self.objective.student.eval()
        total = torch.zeros((), device=self.world.device)
        predictions = 0
        tokens = self.micro_batch_size * self._positions_of_a_row()
        for inputs in held_out_batches(held_out, self.objective, tokens, self.world):
            total += self.objective(as_dict(inputs, self.world.device), held_out.distils)
            predictions += int(self.task.count(inputs))
        self.objective.student.train(self.options.dropout)
        loss = float(total) / max(predictions, 1)
        self.scores.append([done, loss])
        self._log(done - 1, held_out_loss=loss)
        measure = "KL" if held_out.distils else "loss"
        logger.info("After step %d: held-out %s %.4g.", done, measure, loss)

    # Checkpoints

    def _save_or_stop(
        self, checkpoints: Checkpoints, done: int, stop_signal: int, caught: list[int]
    ) -> None:
        """Write a checkpoint if one is due, and raise `Stopped` if the run must end here."""
        options = self.options
        checkpoints.finish_if_written()
        is_saved = self._checkpoint_is_due(done)
        if is_saved:
            self._save(checkpoints)
        if done == options.steps:
            checkpoints.finish()
        if not stop_signal and (is_saved or done == options.steps):
            # A launcher allows little time, so no further step starts after a late signal.
            signal_counts = self.world.sum(self._votes_on_device(signal_votes(caught)))
            stop_signal = agreed_signal(signal_counts.tolist())
        if not stop_signal and options.earlier_steps + done != options.stop_after:
            return
        if not is_saved:
            self._save(checkpoints)
        checkpoints.finish()
        status = 0
        if stop_signal:
            status = 128 + stop_signal  # A shell reports a death by signal in this way.
        raise Stopped(f"Stopped after step {done} of {options.steps}.", status)

    def _checkpoint_is_due(self, done: int) -> bool:
        if done == self.options.steps:
            return self.world.splits_model  # A split model is joined through its last checkpoint.
        if self.options.checkpoint_every:
            return done % self.options.checkpoint_every == 0
        return self._timer_expired

    def _time_is_up(self) -> bool:
        """Return whether a checkpoint is due by the clock of this process."""
        interval = self.options.checkpoint_seconds
        return interval is not None and time.monotonic() - self._last_saved_at >= interval

    def _state_tensors(self) -> dict[str, Tensor]:
        """Return the tensors of a checkpoint. They are no copies, so loading fills the model."""
        tensors = {f"value/{name}": buffer for name, buffer in self.statistics.items()}
        for name, parameter in self.parameters.items():
            for kind, tensor in self.optimizer.state_of(parameter).items():
                tensors[f"{kind}/{name}"] = tensor
            tensors[f"value/{name}"] = parameter.detach()
        return tensors

    def _save(self, checkpoints: Checkpoints) -> None:
        record = {
            "losses": self.losses,
            "seconds": self.seconds,
            "updates": self.optimizer.updates,
            "scaler": self.scaler.state_dict(),
            "scores": self.scores,
        }
        self._numerics.save()
        checkpoints.save(len(self.losses), self._state_tensors(), record, background=True)
        self._last_saved_at = time.monotonic()

    def _restore(self, checkpoints: Checkpoints) -> None:
        path = checkpoints.latest()
        if path is None:
            return
        record = checkpoints.load(path, self._state_tensors())
        self.losses = record["losses"]
        self.seconds = record["seconds"]
        self.scores = record.get("scores", [])  # Older checkpoints have none.
        self.scaler.load_state_dict(record["scaler"])
        self.optimizer.set_updates(record["updates"])
        self._numerics.restore(len(self.losses))
        logger.info("Going on after step %d.", len(self.losses))

    # Setting up

    def _build_objective(
        self, task: Task, student: nn.Module, teacher: nn.Module | None
    ) -> Objective:
        """Return the loss as a module. A term's cache takes the place of the live teacher."""
        options = self.options
        student.train(options.dropout)
        if teacher is not None:
            teacher.requires_grad_(False)
        caches = (term.cache for term in self.terms if term.cache is not None)
        cache_or_teacher = next(caches, teacher)
        return Objective(task, student, cache_or_teacher, options.policies, options.mixed_precision)

    def _requested_backend(self) -> str | None:
        if self.options.backend == "auto":
            return None
        return self.options.backend

    def _uses_apex(self) -> bool:
        """Return whether the norms and the optimizer are apex's, which needs an unsplit model."""
        if self.world.splits_model:
            return False
        return apex.chosen(self._requested_backend(), self.world.device)

    def _fuse(self, with_apex: bool) -> None:
        norms = self._requested_backend()
        if with_apex:
            norms = "apex"
        for model in self.objective.models:
            fuse(model, norms=norms)

    def _has_grid_rates(self) -> bool:
        options = self.options
        only_distils = all(term.distils for term in self.terms)
        return only_distils and options.lr is None and options.lr_rule == "grid"

    def _rates_of(self, student: nn.Module) -> dict[str, float]:
        """Return the peak rates. Those of a run that only distils follow its length."""
        options = self.options
        if not self._has_grid_rates():
            return learning_rates(student, options.lr)
        step_tokens = self._positions_of_a_row() * sum(term.size for term in self.terms)
        return distillation_rates(student, options.steps, options.steps * step_tokens)

    def _positions_of_a_row(self) -> int:
        return self.task.labels(self.terms[0].examples.batch([0])).numel()

    def _choose_micro_batch_size(self) -> int:
        usual = usual_micro_batch(self._positions_of_a_row(), self.world.mode)
        size = self.options.micro_batch_size or usual
        return min(size, self._rows_of_each_replica(self.terms[0]))

    def _build_optimizer(self, rates: dict[str, float], with_apex: bool) -> AdamW:
        groups = self._parameter_groups(rates)
        if self.options.optimizer == "adamw-8bit":
            return AdamW8bit(groups)
        if with_apex:
            return ApexAdamW(groups)
        return AdamW(groups)

    def _parameter_groups(self, rates: dict[str, float]) -> list[dict[str, Any]]:
        """Group the parameters by learning rate, weight decay and layout. Only matrices decay."""
        if not self.parameters:
            raise ValueError("nothing is left to train; see --trainable")
        by_settings: dict[tuple[float, float], list[nn.Parameter]] = {}
        for name, parameter in self.parameters.items():
            rate = rates[name] * self.options.lr_scale
            decay = 0.0
            if parameter.ndim == 2:
                decay = self.options.weight_decay
            by_settings.setdefault((rate, decay), []).append(parameter)
        groups = []
        for (rate, decay), parameters in by_settings.items():
            for same_layout in by_layout(parameters):
                groups.append({"params": same_layout, "lr": rate, "weight_decay": decay})
        return groups


def _first_names(model: nn.Module) -> dict[str, str]:
    """Map every name of each parameter to its first name, under which checkpoints store it.

    Sharding replaces the parameters, and a pipeline's stage may keep a tied weight only under its
    second name. So this must be read before either.
    """
    first_name_of = {parameter: name for name, parameter in model.named_parameters()}
    every_use = model.named_parameters(remove_duplicate=False)
    return {name: first_name_of[parameter] for name, parameter in every_use}


def _running_statistics(model: nn.Module) -> dict[str, Tensor]:
    """Return the running means and variances of the model's batch norms, by name."""
    return {
        name: buffer
        for name, buffer in model.named_buffers()
        if name.endswith(("running_mean", "running_var"))
    }
