"""What each part of a run takes in memory, disk and time, worked out from shapes alone."""

import math
import time
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import nn

from qat.config.settings import TrainSettings
from qat.config.subject import Subject
from qat.data.mixing import for_sampling
from qat.data.options import SMALL_CALIBRATION_TOKENS
from qat.data.sampling import cache_bytes
from qat.data.sources import Source
from qat.exporters import exporting
from qat.layers.linear import Projection
from qat.methods import METHODS
from qat.methods.fisher import BATCH_TOKENS
from qat.methods.head_fit import ends_of
from qat.qtypes import QType
from qat.qtypes.blocks import layout_of
from qat.storage.stores import FileStore
from qat.structure.sizes import Sizes
from qat.structure.stacks import blocks_or_none
from qat.training.loop import TrainingOptions, usual_micro_batch
from qat.training.world import World
from qat.utils.devices import autocast, has_bf16, own_memory

if TYPE_CHECKING:
    from transformers import PreTrainedModel


_SCRATCH_RATE = 1e-3
_GPU_CONTEXT = 0.6e9  # CUDA's own, which no allocator of torch's sees
_WORKING = 0.25e9  # the tokenizer, the data and the libraries that are yet to be imported
_LOGITS = 2**25  # in one chunk of the head
_FOR_A_WEIGHT = 400  # loading and rounding it take about as long as so many operations
_BYTES_A_TOKEN, _UNKNOWN_ROWS = 3, 10_000
_GENERATED, _WEIGHTS_STREAMED = (24, 256), 2**34


class Estimate(NamedTuple):
    name: str
    memory: int
    seconds: float


def training_options(settings: TrainSettings, dtype: torch.dtype) -> TrainingOptions:
    """`dtype` is the checkpoint's."""
    return settings.build(
        TrainingOptions,
        lr=settings.lr or (_SCRATCH_RATE if settings.from_scratch else None),
        train_embeddings=settings.train_embeddings or settings.from_scratch,
        dropout=not settings.distils,
        frozen_dtype=dtype,
    )


def generated_tokens(weights: int, store: FileStore) -> int:
    """The most in an answer for the report. Where each token loads every block, they are few."""
    least, most = _GENERATED
    return most if store.holds(8 * weights) else min(max(_WEIGHTS_STREAMED // weights, least), most)


def guessed_rows(settings: TrainSettings) -> int:
    """The sequences of one epoch, before the data is read."""
    if settings.data is None:
        return max(settings.sample_tokens // settings.seq_len, 1)
    size = sum(file.stat().st_size for file in Source(settings.data).files())
    return max(size // (_BYTES_A_TOKEN * settings.seq_len), 1) if size else _UNKNOWN_ROWS


def unchanged_parameters(settings: TrainSettings, outline: nn.Module) -> set[nn.Parameter]:
    """Those that the run leaves as the source has them."""
    if settings.from_scratch or (settings.phases and settings.train_embeddings):
        return set()
    treated = [*blocks_or_none(outline), *map(outline.get_submodule, ends_of(outline))]
    changed = {p for module in treated for p in module.parameters()}
    return set(outline.parameters()) - (changed if settings.methods or settings.phases else set())


class Costs:
    """For one process. The settings of training are arguments, since they are yet to be chosen."""

    def __init__(
        self, settings: TrainSettings, subject: Subject, outline: "PreTrainedModel", world: World
    ) -> None:
        self.settings, self.outline, self.world = settings, outline, world
        self.options = subject.options
        self.store, self.dtype, self.sizes = subject.store, subject.source.dtype, Sizes.of(outline)
        self.base = own_memory() + _WORKING if world.device.type == "cpu" else _GPU_CONTEXT
        self.rate = _operations_a_second(world.device, "no")
        self.mixed_rate = _operations_a_second(world.device, settings.mixed_precision)
        self.total = self.sizes.inside + self.sizes.outside
        self.head = self.sizes.vocabulary * self.sizes.width
        other = subject.teacher_source
        self.other = self.sizes if other is None else Sizes.of(other.meta_model())
        self.has_own_head = subject.task.head(outline) is not None
        layers = [m for m in outline.modules() if isinstance(m, Projection)]
        self.matrices = [(m.matrix().shape, m.spec.weight) for m in layers]
        self.rounded = sum(shape.numel() for shape, _ in self.matrices)
        self.scales = sum(_scales(shape, qtype) for shape, qtype in self.matrices)

    def before_training(self) -> list[Estimate]:
        settings, sizes, found = self.settings, self.sizes, []
        if settings.data is None or settings.retain or settings.mix:
            found.append(self._sampling())
        found.append(self._evaluation())
        for name in settings.methods:
            method = settings.build(METHODS[name])
            tokens = min(
                settings.calibration_tokens,
                SMALL_CALIBRATION_TOKENS if method.keeps_function else 2**62,
            )
            tokens //= self.world.size
            cost = method.cost(sizes, tokens)
            kept = 4 * tokens * (2 * sizes.width if method.keeps_function else sizes.features)
            memory = 4 * sizes.block + max(cost.memory, 4 * sizes.outside)
            if getattr(method, "fisher_tokens", 0) and self.store.holds(whole := 6 * self.total):
                memory = max(memory, whole + 6 * BATCH_TOKENS * sizes.features * sizes.blocks)
            memory += min(kept, self.store.activation_bytes)
            seconds = sizes.blocks * (cost.operations + _FOR_A_WEIGHT * sizes.block) / self.rate
            found.append(self._estimate(name, memory, seconds))
        return found

    def training(self, settings: TrainSettings) -> Estimate:
        """For one of a run's `phases`."""
        sizes, world, mixed = self.sizes, self.world, settings.mixed_precision != "no"
        share = -(-settings.batch_size // self.replicas)
        at_once = min(
            settings.micro_batch_size or usual_micro_batch(settings.seq_len, world.mode), share
        )
        tokens, itemsize = at_once * settings.seq_len, 2 if mixed else 4
        compact = settings.trainable != "all" and not world.splits_model
        recompute = settings.activation_checkpointing or compact
        live = settings.is_taught and not settings.cache_teacher
        teacher = self.other if settings.teacher else sizes

        weights: float = 4 * (self.total + self._adapters(settings))
        weights += 4 * (teacher.inside + teacher.outside) * live
        if compact:
            weights -= 4 * self.rounded - sum(
                self._compact_bytes(settings, *m) for m in self.matrices
            )
        state = (6.1 if settings.optimizer == "adamw-8bit" else 12) * self._trained(settings)
        memory = weights + state
        if world.splits_model:  # the embeddings, the head and about three blocks are gathered
            gathered = (4 * (s.outside + 3 * s.block) for s in (sizes, teacher)[: 1 + live])
            memory = memory / world.size + sum(gathered)
        memory += 4 * self.scales * (compact or "initialise" in settings.methods)
        if at_once < share and not (recompute or world.splits_model):
            memory += itemsize * self.rounded  # fast-forward mode

        saved = itemsize * tokens * sizes.features * (1 if settings.policies else 2)
        memory += (
            4 * tokens * sizes.width * sizes.blocks + saved if recompute else saved * sizes.blocks
        )
        head = 2 * itemsize * min(tokens * sizes.vocabulary, _LOGITS) + 4 * self.head * mixed
        if not (settings.policies and self.has_own_head):
            head += 12 * tokens * sizes.vocabulary
        memory += max(head, 12 * sizes.block if compact else 12 * sizes.matrix)
        own_head = settings.train_embeddings or settings.teacher or not self.has_own_head
        if settings.is_taught and not live and own_head:
            memory += 4 * teacher.vocabulary * teacher.width

        taught = _taught_rows(settings)
        rows = taught + settings.batch_size * (not settings.distils)
        operations = (6 + 2 * recompute) * (sizes.inside + self.head) * rows
        operations += 2 * (teacher.inside + teacher.vocabulary * teacher.width) * taught
        rounding = (
            settings.steps * share / at_once * self.rounded * _FOR_A_WEIGHT * (1 + 3 * compact)
        )
        seconds = operations * settings.steps * settings.seq_len / world.size / self.mixed_rate
        seconds += 0 if settings.finetune else rounding / self.rate
        if settings.eval_every:
            scored = settings.eval_windows * settings.seq_len * settings.steps / settings.eval_every
            seconds += 2 * (sizes.inside + self.head) * scored / self.mixed_rate
        return self._estimate(settings.phase_name, memory, seconds)

    def saving(self) -> Estimate:
        """With the export, and the report's sample and sensitivities."""
        sizes = self.sizes
        whole = 8 * self.total if self.store.holds(8 * self.total) else 0
        memory = max(whole, 4 * sizes.outside + 4 * sizes.block + 24 * sizes.matrix)
        # Each token of the generations loads every block, of each model.
        passes = 8 + (0 if whole else (2 + self.settings.finetune) * _GENERATED[0])
        operations = self.total * (passes * _FOR_A_WEIGHT + 16 * self.settings.seq_len)
        return self._estimate("save and report", memory, operations / self.rate)

    def teacher_bytes(self, settings: TrainSettings) -> int:
        """For one of a run's `phases`."""
        retained = settings.steps * settings.retained_rows * settings.seq_len
        tokens = settings.steps * _taught_rows(settings) * settings.seq_len - retained
        if settings.data is None:
            tokens = min(tokens, settings.sample_tokens)
        elif files := Source(settings.data).files() if self.sizes.vocabulary else None:
            tokens = min(tokens, 4 * sum(file.stat().st_size for file in files))  # even if zipped
        tokens += min(retained, settings.sample_tokens)
        return 4 * (self.other if settings.teacher else self.sizes).width * tokens

    def export_bytes(self) -> int | None:
        settings, outline = self.settings, self.outline
        if settings.export is None:
            return None
        unchanged = unchanged_parameters(settings, outline)
        return exporting.expected_bytes(outline, settings.export, self.dtype, unchanged)

    def disk(self, settings: TrainSettings) -> int:
        """At its fullest: two stages and what waits between blocks, or one stage and the result."""
        sizes, stages = self.sizes, len(settings.methods)
        ends = (
            p for n in ends_of(self.outline) for p in self.outline.get_submodule(n).parameters()
        )
        stage = 4 * (sizes.inside + self.scales + sum(p.numel() for p in ends))
        activations = 4 * settings.calibration_tokens * (sizes.features + 4 * sizes.width)
        early = min(stages, 2) * stage + activations * bool(stages)
        late = min(stages, 1) * stage + stage + 8 * sizes.outside + 2 * (self.export_bytes() or 0)
        if settings.quantizing.training_steps:
            late += self._training_disk(settings.quantizing)
        elif not stages:
            late += 4 * sizes.inside
        if not settings.finetune:
            return int(max(early, late))
        tuned = self.dtype.itemsize * self.total
        return int(tuned + max(early, late, tuned + self._training_disk(settings.tuning)))

    def _training_disk(self, settings: TrainSettings) -> int:
        saves = (settings.steps - 1) // settings.checkpoint_every + self.world.splits_model
        spills = settings.trainable != "all" or self.world.device.type != "cpu"
        return (
            12 * self._trained(settings) * min(saves, 2)
            + self.teacher_bytes(settings) * settings.cache_teacher
            + 4 * self.sizes.inside * spills
        )

    @property
    def replicas(self) -> int:
        return 1 if self.world.mode == "shard" else self.world.size // self.world.tp_size

    def _sampling(self) -> Estimate:
        settings, sizes = self.settings, self.sizes
        dtype = torch.bfloat16 if has_bf16(self.world.device) else torch.float32
        whole = self.store.holds(dtype.itemsize * self.total)
        weights = dtype.itemsize * (self.total if whole else sizes.outside + sizes.block)
        if dtype == self.dtype != torch.float32 and self.world.device.type == "cpu":
            weights = 0
        options = for_sampling(self.options) if settings.mix else self.options
        tokens = options.sample_tokens + options.eval_windows * settings.seq_len
        seconds = 4 * self.total * tokens / self.rate
        return self._estimate(
            "sample text", weights + 1.5 * cache_bytes(self.outline, dtype, tokens), seconds
        )

    def _evaluation(self) -> Estimate:
        """All of it: of the float model, the rounded one and each stage."""
        settings, sizes = self.settings, self.sizes
        length = (settings.eval_len or 512) if settings.eval_data else settings.seq_len
        tokens = settings.eval_windows * length + SMALL_CALIBRATION_TOKENS * bool(
            settings.eval_data
        )
        logits = 8 * min(length * sizes.vocabulary, _LOGITS)
        memory = max(
            4 * s.outside + max(4 * s.vocabulary * s.width + logits, 8 * s.block)
            for s in (sizes, self.other)
        )
        memory += min(12 * tokens * sizes.width, self.store.activation_bytes)
        count = 2 + len(settings.methods) + len(settings.phases)
        operations = tokens * (2 * sizes.inside + 4 * self.head) + _FOR_A_WEIGHT * self.total
        return self._estimate("evaluate", memory, count * operations / self.rate)

    def _adapters(self, settings: TrainSettings) -> int:
        ranks = settings.lora_rank * sum(sum(shape) for shape, _ in self.matrices)
        gains = self.scales * (settings.trainable != "all" or "initialise" in settings.methods)
        gains *= not settings.finetune
        return gains + ranks * (settings.trainable == "lora")

    def _trained(self, settings: TrainSettings) -> int:
        if settings.trainable != "all":
            return self._adapters(settings)
        tables = self.sizes.outside * (settings.train_embeddings or settings.from_scratch)
        return self.sizes.inside + tables + self._adapters(settings)

    def _compact_bytes(
        self, settings: TrainSettings, shape: torch.Size, qtype: QType | None
    ) -> float:
        coded = settings.trainable == "scales" and qtype is not None
        return shape.numel() * (qtype.bits / 8 if qtype and coded else self.dtype.itemsize)

    def _estimate(self, name: str, memory: float, seconds: float) -> Estimate:
        return Estimate(name, int(self.base + memory), seconds)


def _taught_rows(settings: TrainSettings) -> int:
    """Those of a step that the teacher answers."""
    return settings.batch_size * bool(settings.distils or settings.teacher) + settings.retained_rows


def _scales(shape: torch.Size, qtype: QType | None) -> int:
    if qtype is None or qtype.format.elementwise:
        return 0
    return math.prod(layout_of(shape, qtype.format, -1).counts)


@cache
def _operations_a_second(device: torch.device, precision: str) -> float:
    """Of a small product. Whole layers reach about two thirds of that.

    It grows only while it is quick, since an emulated type can be a hundred times slower.
    """
    for size in (256, 512) if device.type == "cpu" else (256, 1024, 4096):
        x, times = torch.ones(size, size, device=device), []
        with autocast(device, precision):
            for _ in range(4):
                start = time.perf_counter()
                float((x @ x)[0, 0])
                times.append(time.perf_counter() - start)
        if min(times) > 0.005:
            break
    rate: float = 2 * size**3 / min(times) * 2 / 3
    return rate
