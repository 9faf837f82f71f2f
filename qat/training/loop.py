"""Stage 4: end-to-end training."""

import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from qat.conversion.modes import set_fastforward
from qat.data.text import Text
from qat.fusion.policies import fuse
from qat.fusion.replacer import Replacer
from qat.layers import apex
from qat.layers.base import QuantizedLayer
from qat.layers.loss import IGNORED
from qat.methods.adapters import add_adapters, learning_rates
from qat.runs.settings import TrainSettings
from qat.structure.stacks import stack_of
from qat.training.checkpoints import Checkpoints
from qat.training.engines import Engine, MicroBatch, Objective, Replicated, Sharded, by_layout
from qat.training.pipeline import Pipeline
from qat.training.world import World, asks_for_checkpointing
from qat.utils.batches import next_tokens
from qat.utils.progress import progress

logger = logging.getLogger(__name__)

_ENGINES = {None: Engine, "ddp": Replicated, "shard": Pipeline}
_TOKENS_AT_ONCE = 2048
_SCRATCH_RATE = 1e-3


class Stopped(Exception):
    """The run has saved a checkpoint and ended early. `status` is the exit status to give."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def make_trainable(model: Any, settings: TrainSettings) -> None:
    tables = [m for m in model.modules() if isinstance(m, nn.Embedding)]
    tables.append(model.get_output_embeddings())
    rounded = {table.weight for table in tables if isinstance(table, QuantizedLayer)}
    for table in () if settings.train_embeddings or settings.from_scratch else tables:
        table.weight.requires_grad_(table.weight in rounded)
    torch.manual_seed(settings.seed)  # every process starts the adapters alike
    add_adapters(model, settings.trainable, settings.lora_rank)


class Loop:
    """Applies the transforms in their order, then steps."""

    def __init__(
        self,
        student: nn.Module,
        teacher: nn.Module,
        text: Text,
        settings: TrainSettings,
        world: World,
        checkpoints: Checkpoints,
    ) -> None:
        self.text, self.settings, self.world, self.checkpoints = text, settings, world, checkpoints
        make_trainable(student, settings)
        rates = learning_rates(
            student, settings.lr or (_SCRATCH_RATE if settings.from_scratch else None)
        )
        # By name, since sharding replaces the parameters and a pipeline drops some.
        names = {parameter: name for name, parameter in student.named_parameters()}
        aliases = {n: names[p] for n, p in student.named_parameters(remove_duplicate=False)}
        objective = Objective(student, teacher if settings.distils else None, settings)
        teacher.requires_grad_(False)
        student.train(not settings.distils)  # the teacher has no dropout either

        backend = None if settings.backend == "auto" else settings.backend
        for model in objective.models if settings.policies else ():
            fuse(model, norms=backend)
        if settings.activation_checkpointing or asks_for_checkpointing():
            _Recompute().apply(student)
        self.engine = _ENGINES.get(world.mode, Sharded)(objective, world)
        self.parameters = {aliases[n]: p for n, p in student.named_parameters() if p.requires_grad}

        self.share = -(-settings.batch_size // self.engine.replicas)
        fitting = 1 if world.mode == "shard" else max(_TOKENS_AT_ONCE // settings.seq_len, 1)
        self.at_once = min(settings.micro_batch_size or fitting, self.share)
        lean = (
            world.splits_model or settings.activation_checkpointing or settings.trainable != "all"
        )
        if self.at_once < self.share and not lean:
            set_fastforward(student)  # each weight is rounded once for all the micro-batches

        self.with_apex = not world.splits_model and apex.chosen(backend, world.device)
        self.optimizer = self._optimizer(rates)
        self.scaler = torch.amp.GradScaler(
            world.device.type, enabled=settings.mixed_precision == "fp16"
        )
        self.losses: list[float] = []
        self.seconds = 0.0

    def run(self) -> None:
        settings = self.settings
        self._restore()
        with _caught_signals() as caught:
            steps = range(len(self.losses), settings.steps)
            bar = progress(steps, "Training", initial=steps.start, total=settings.steps)
            for step in bar:
                start = time.perf_counter()
                signalled = self._step(step, caught)
                self.seconds += time.perf_counter() - start
                bar.set_postfix(loss=f"{self.losses[-1]:.4f}", refresh=False)
                done = step + 1
                stopping = signalled or done == settings.stop_after
                due = done % settings.checkpoint_every == 0 and done < settings.steps
                # A model in parts is joined through its checkpoint.
                if stopping or due or (done == settings.steps and self.world.splits_model):
                    self._save()
                if stopping:
                    bar.close()
                    raise Stopped(
                        f"Stopped after step {done} of {settings.steps}. To go on, add: "
                        f"--resume --output {settings.output}",
                        128 + signalled if signalled else 0,
                    )

    def _step(self, step: int, caught: list[int]) -> int:
        """Returns the signal that any process has caught, or 0."""
        settings, engine = self.settings, self.engine
        batches, tokens = self._micro_batches(step)
        scale = self.scaler.scale(torch.ones((), device=self.world.device)) / tokens
        ours = engine.backward(batches, scale) / (tokens * engine.copies)
        if self.scaler.is_enabled():
            self.scaler.unscale_(self.optimizer)
        parameters = list(self.parameters.values())
        norm = engine.gradient_norm(parameters)
        signals = [float(number in caught) for number in (signal.SIGINT, signal.SIGTERM)]
        loss, interrupted, terminated = self.world.sum(
            torch.cat((ours[None], ours.new_tensor(signals)))
        ).tolist()
        if not math.isfinite(loss) or not (norm.isfinite() or self.scaler.is_enabled()):
            last = self.checkpoints.latest()
            kept = f"{last} is the last good checkpoint" if last else "finished stages are kept"
            raise ValueError(
                f"the loss or its gradient is not finite at step {step + 1}; "
                f"{kept}. Try a lower --lr or --lr-scale"
            )
        if norm > settings.max_grad_norm:
            for grads in by_layout(p.grad for p in parameters if p.grad is not None):
                torch._foreach_mul_(grads, settings.max_grad_norm / float(norm))

        warmup = int(settings.warmup * settings.steps)
        factor = min(
            (step + 1) / (warmup + 1), (settings.steps - step) / max(settings.steps - warmup, 1)
        )
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * factor
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.losses.append(loss)
        self.world.accelerator.log(
            {"loss": loss, "grad_norm": float(norm), "lr_factor": factor}, step
        )
        return signal.SIGTERM if terminated else signal.SIGINT if interrupted else 0

    def _micro_batches(self, step: int) -> tuple[list[MicroBatch], int]:
        """Ours, and the number of tokens that count in the whole batch."""
        size, corpus = self.settings.batch_size, self.text.corpus
        rows = self.text.order.take(step * size, size)
        tokens = int((next_tokens(corpus.batch(rows)) != IGNORED).sum())
        first = self.engine.replica * self.share
        batches = []
        for start in range(first, first + self.share, self.at_once):
            count = min(self.at_once, first + self.share - start)
            part = rows[start : start + count]
            # Rows of padding keep the processes in step, and a pipeline's shapes fixed.
            part += [-1] * ((self.at_once if self.world.mode == "shard" else count) - len(part))
            seed = np.random.SeedSequence([self.settings.seed, step, start]).generate_state(1)[0]
            batches.append(MicroBatch(corpus.batch(part), int(seed)))
        return batches, tokens

    def _optimizer(self, rates: dict[str, float]) -> torch.optim.Optimizer:
        settings, kinds = self.settings, dict[tuple[float, float], list[nn.Parameter]]()
        for name, parameter in self.parameters.items():
            decay = settings.weight_decay if parameter.ndim == 2 else 0.0
            kinds.setdefault((rates[name] * settings.lr_scale, decay), []).append(parameter)
        groups = [
            {"params": alike, "lr": rate, "peak": rate, "weight_decay": decay}
            for (rate, decay), parameters in kinds.items()
            for alike in by_layout(parameters)
        ]
        if not groups:
            raise ValueError("nothing is left to train; see --trainable")
        if self.with_apex:
            return apex.part("optimizers.FusedAdam")(groups, betas=(0.9, 0.95))
        return torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)

    def _tensors(self) -> dict[str, Tensor]:
        tensors = {}
        for name, parameter in self.parameters.items():
            state = self.optimizer.state[parameter]
            for moment in ("exp_avg", "exp_avg_sq"):
                if moment not in state:
                    state[moment] = torch.zeros_like(parameter)
                tensors[f"{moment}/{name}"] = state[moment]
            if not self.with_apex:
                state.setdefault("step", torch.zeros((), device=parameter.device))
            tensors[f"value/{name}"] = parameter.detach()
        return tensors

    def _save(self) -> None:
        group = self.optimizer.param_groups[0]
        # With fp16, steps that overflowed did not update.
        updates = int(
            (group if self.with_apex else self.optimizer.state[group["params"][0]]).get("step", 0)
        )
        record = {"losses": self.losses, "seconds": self.seconds, "updates": updates}
        self.checkpoints.save(
            len(self.losses), self._tensors(), record | {"scaler": self.scaler.state_dict()}
        )

    def _restore(self) -> None:
        if (path := self.checkpoints.latest()) is None:
            return
        record = self.checkpoints.load(path, self._tensors())
        self.losses, self.seconds = record["losses"], record["seconds"]
        self.scaler.load_state_dict(record["scaler"])
        for group in self.optimizer.param_groups:
            if self.with_apex:
                group["step"] = record["updates"]
            for parameter in () if self.with_apex else group["params"]:
                self.optimizer.state[parameter]["step"].fill_(record["updates"])
        logger.info("Going on after step %d.", len(self.losses))


class _Recompute(Replacer):
    """Activation checkpointing. Transformers' own acts only in train mode, with dropout."""

    def module_policy(self) -> None:
        for block in stack_of(self.model):
            self.append_or_create_method_replacement({"forward": _checkpointed}, block)


def _checkpointed(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(type(block).forward, block, *args, use_reentrant=False, **kwargs)


@contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM wait for the end of the step. Launchers may pass one on twice."""
    caught: list[int] = []
    main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if main else ()
    before = {n: signal.signal(n, lambda number, _: caught.append(number)) for n in numbers}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
