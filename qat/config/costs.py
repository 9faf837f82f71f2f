"""What each part of a run takes in memory, disk and time, worked out from shapes alone."""

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import nn

from qat.config.machine import Machine
from qat.config.options import data_options, stage_options, training_configs
from qat.config.routing import Routing
from qat.config.settings import TrainSettings
from qat.config.source import SourceModel
from qat.data.batch_sizes import row_bytes
from qat.data.mixing import for_sampling
from qat.data.options import SMALL_CALIBRATION_TOKENS
from qat.data.sources import Source
from qat.data.text import held_out_samples
from qat.exporters import exporting
from qat.layers.linear import Projection
from qat.methods.fisher import BATCH_TOKENS
from qat.methods.head_fit import embedding_and_head_names
from qat.methods.stages import blockwise_stages
from qat.pipeline.blockwise import BlockwiseStage
from qat.pipeline.generating import sampling_capacity
from qat.pipeline.layout import Footprint, can_hold, least_activation_bytes, upcasts_whole
from qat.qtypes import QType
from qat.qtypes.blocks import layout_of
from qat.structure.sizes import Sizes
from qat.structure.stacks import blocks_or_none
from qat.training.loop import usual_micro_batch
from qat.training.stage import TrainingConfig
from qat.utils.devices import product_dtype, sampling_dtype

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_LOGITS_IN_A_CHUNK = 2**25
# Loading and rounding a weight take about as long as so many operations.
_OPERATIONS_A_WEIGHT = 400
_UPLOAD_BYTES_A_SECOND = 10e9
_BYTES_A_TOKEN = 3
_ROWS_OF_UNKNOWN_DATA = 10_000
_REPORT_TOKENS = 32


class Estimate(NamedTuple):
    """The peak bytes on the device, and the time, of one part of a run."""

    name: str
    memory: int
    seconds: float


def guessed_rows(settings: TrainSettings) -> int:
    """Return the sequences of one epoch, before the data is read."""
    if settings.data is None:
        return max(settings.sample_tokens // settings.seq_len, 1)
    tokens = guessed_tokens(settings)
    if tokens is None:
        return _ROWS_OF_UNKNOWN_DATA
    return max(tokens // settings.seq_len, 1)


def guessed_tokens(settings: TrainSettings) -> int | None:
    """Return about how many tokens `--data` holds, if it is in files."""
    if settings.data is None:
        return None
    size = sum(file.stat().st_size for file in Source(settings.data).files())
    return size // _BYTES_A_TOKEN or None


def unchanged_parameters(settings: TrainSettings, meta_model: nn.Module) -> set[nn.Parameter]:
    """Return the parameters that the run leaves as the source has them."""
    if settings.from_scratch or (settings.trains and settings.train_embeddings):
        return set()
    parameters = set(meta_model.parameters())
    if settings.methods or settings.trains:
        outer = [meta_model.get_submodule(name) for name in embedding_and_head_names(meta_model)]
        for module in (*blocks_or_none(meta_model), *outer):
            parameters.difference_update(module.parameters())
    return parameters


class Costs:
    """The estimates for one process, where every model is streamed unless it must be whole.

    Those of training take a config, since its settings are chosen by them.
    """

    def __init__(
        self,
        settings: TrainSettings,
        source: SourceModel,
        meta_model: "PreTrainedModel",
        machine: Machine,
    ) -> None:
        self.settings = settings
        self.machine = machine
        self.dtype = source.pretrained.dtype
        self.sizes = Sizes.of(meta_model)
        self._routing = Routing.of(meta_model)
        self._model = meta_model
        self._idle = machine.idle_bytes()
        self._rate = machine.operations_a_second("no")
        self._mixed_rate = machine.operations_a_second(settings.mixed_precision)
        self._calibration_rate = self._rate  # Calibration does not take fp16.
        if settings.mixed_precision == "bf16":
            self._calibration_rate = self._mixed_rate
        self._activation_bytes = least_activation_bytes(machine.device, machine.memory)
        self._has_plain_head = source.task.head(meta_model) is not None
        self._other_teacher = None
        self._active_other_teacher = self._routing.active
        if source.other_teacher is not None:
            teacher = source.other_teacher.meta_model()
            self._other_teacher = Sizes.of(teacher)
            self._active_other_teacher = Routing.of(teacher).active

        layers = [module for module in meta_model.modules() if isinstance(module, Projection)]
        self._matrices = [(layer.matrix().shape, layer.spec.weight) for layer in layers]
        self._quantized = sum(shape.numel() for shape, _ in self._matrices)
        self._scales = sum(_scale_count(shape, qtype) for shape, qtype in self._matrices)
        then_trains = settings.training_steps > 0
        self._stages = blockwise_stages(settings.methods, stage_options(settings), then_trains)

    def outside_training(self) -> list[Estimate]:
        """Return the estimates of all parts that take no optimizer steps, in their order."""
        settings = self.settings
        estimates = []
        if settings.data is None or settings.retain or settings.mix:
            estimates.append(self._sampling())
        estimates.append(self._evaluation())
        estimates += [self._blockwise(stage) for stage in self._stages]
        return [*estimates, self._finishing()]

    def seconds(self) -> float:
        """Return the time of the whole run."""
        training = map(self.training, training_configs(self.settings, self.dtype))
        return sum(part.seconds for part in (*self.outside_training(), *training))

    def footprint(self) -> Footprint:
        """Return what decides whether the model can stay on the device."""
        sizes = self.sizes
        source = sizes.total
        if self._other_teacher is not None:
            source += self._other_teacher.total
        widest = max(inputs for _, inputs in sizes.matrices)
        tokens = self.settings.calibration_tokens // self.machine.processes
        return Footprint(
            parameters=sizes.total,
            source=self.dtype.itemsize * source,
            changes=self._changed_bytes(),
            # Two caches, and the targets and the inputs of a block's layers.
            activations=4 * tokens * (8 * sizes.width + widest),
            working=max(self._without_whole_model()),
        )

    def training(self, config: TrainingConfig) -> Estimate:
        """Return the estimate of tuning or of training."""
        return self._estimate(
            config.name, self._training_bytes(config), self._training_time(config)
        )

    def teacher_bytes(self, config: TrainingConfig) -> int:
        """Return the size of the teacher's cache."""
        settings = self.settings
        tokens_a_row = config.options.steps * settings.seq_len
        retained = config.retained_rows * tokens_a_row
        tokens = config.taught_rows * tokens_a_row - retained
        if settings.data is None:
            tokens = min(tokens, settings.sample_tokens)
        elif self.sizes.vocabulary:
            file_bytes = sum(file.stat().st_size for file in Source(settings.data).files())
            if file_bytes:
                tokens = min(tokens, 4 * file_bytes)  # Even if they are compressed.
        tokens += min(retained, settings.sample_tokens)
        itemsize = product_dtype(config.options.mixed_precision).itemsize
        return itemsize * self._teacher_of(config).width * tokens

    def export_bytes(self) -> int | None:
        """Return the size of all the run's exports, if it makes any."""
        settings = self.settings
        if not settings.export:
            return None
        unchanged = unchanged_parameters(settings, self._model)
        return sum(
            exporting.expected_bytes(self._model, target, self.dtype, unchanged)
            for target in settings.export
        )

    def disk(self, settings: TrainSettings) -> int:
        """Return the most that the folder holds, if the timer saves every stage and the host's
        memory takes nothing. `settings` have the choices for training."""
        sizes = self.sizes
        checkpoints = {
            config.name: self._training_disk(config)
            for config in training_configs(settings, self.dtype)
        }
        fitting = [stage for stage in self._stages if stage.leaves_codes]
        stages = checkpoints.get("train", 0)
        if fitting:
            stages += self._changed_bytes()
        if len(fitting) > 1:  # The last stage but one is kept while the last may be undone.
            stages += 4 * sizes.inside
        saved = self._saved_bytes(settings)
        # Once the model is saved the stages' folders go, but the run still maps their files.
        exporting_bytes = 0
        if settings.export:
            exporting_bytes = (self.export_bytes() or 0) + 4 * sizes.outside
        activations = 0
        if self._stages:
            activations = self.footprint().activations
        nbytes = stages + max(activations, saved + exporting_bytes)
        if not settings.finetune:
            return nbytes
        tuned = self.dtype.itemsize * sizes.total
        return tuned + max(nbytes, tuned + checkpoints["tune"])

    def _changed_bytes(self) -> int:
        """Return the room that the weights take once the stages have changed them."""
        fitting = [stage for stage in self._stages if stage.leaves_codes]
        if self.settings.training_steps or len(fitting) > 1:
            return 4 * (self.sizes.inside + self._scales + self._outer_parameters())
        if fitting:
            return self._coded_bytes()
        return 0  # Smoothing is stored as its factors.

    def _coded_bytes(self) -> int:
        """Return the room of the changed weights, where the quantized ones rest as their codes."""
        codes = 0.0
        for shape, qtype in self._matrices:
            if qtype is not None:
                codes += shape.numel() * qtype.bits / 8
        others = max(self.sizes.inside - self._quantized, 0)
        # The experts of a mixture, which are no `Projection`, take at most a byte each.
        return int(codes + others + 4 * (self._scales + self._outer_parameters()))

    def _outer_parameters(self) -> int:
        """Return the number of parameters outside the blocks that the stages may change."""
        names = embedding_and_head_names(self._model)
        modules = nn.ModuleList(self._model.get_submodule(name) for name in names)
        return sum(parameter.numel() for parameter in modules.parameters())

    def _saved_bytes(self, settings: TrainSettings) -> int:
        """Return the size of the run's saved model."""
        sizes = self.sizes
        outside = self.dtype.itemsize * sizes.outside
        if settings.training_steps and settings.trainable != "scales":
            if settings.train_embeddings or settings.from_scratch:
                outside = 4 * sizes.outside
            return self._changed_bytes() + outside
        if settings.training_steps or any(stage.leaves_codes for stage in self._stages):
            return self._coded_bytes() + outside
        return self.dtype.itemsize * sizes.total

    def _training_disk(self, config: TrainingConfig) -> int:
        """Return the disk that training takes. Two checkpoints exist while the later is written."""
        options = config.options
        saves = self._training_time(config) / max(options.checkpoint_seconds or 0, 1)
        if options.checkpoint_every is not None:
            saves = (options.steps - 1) // options.checkpoint_every
        if self.machine.splits_model:  # Such a model is joined through a last checkpoint.
            saves += 1
        checkpoints = min(int(saves), 2)
        nbytes = 12 * self._trained_parameters(config) * checkpoints
        if config.cache_teacher:
            nbytes += self.teacher_bytes(config)
        if options.trainable != "all" or self.machine.device.type != "cpu":
            nbytes += 4 * self.sizes.inside  # The trained weights wait there to be saved.
        return nbytes

    def _without_whole_model(self) -> list[int]:
        """Return the memory of the parts that work block by block."""
        stages = [self._blockwise(stage, whole=False) for stage in self._stages]
        return [estimate.memory for estimate in (self._evaluation(), *stages)]

    def _uploaded_bytes(self) -> int:
        """Return the room of the block at work and the next one, in the checkpoint's dtype."""
        if self.machine.device.type == "cpu":
            return 0
        return 2 * self.dtype.itemsize * self.sizes.block

    def _visiting_bytes(self) -> int:
        """Return what the weights take while each block is loaded for its call."""
        itemsize = sampling_dtype(self.machine.device).itemsize
        return itemsize * (self.sizes.outside + self.sizes.block) + self._uploaded_bytes()

    def _sampling(self) -> Estimate:
        settings = self.settings
        machine = self.machine
        dtype = sampling_dtype(machine.device)
        options = data_options(settings)
        if settings.mix:
            options = for_sampling(options)
        length = settings.seq_len
        rows = options.sample_tokens // length
        rows += held_out_samples(options, length, options.sample_tokens)
        rows = math.ceil(rows / machine.processes)
        seconds = 4 * self._routing.active.total * rows * length / self._rate
        source_bytes = self.dtype.itemsize * self.sizes.total

        capacity = sampling_capacity(machine.device, machine.memory, self.sizes, self.dtype)
        batch_rows = min(capacity.rows_of(self._model, dtype, length), rows)
        weights = self._visiting_bytes()
        if not self._is_held():
            passes = length * math.ceil(rows / batch_rows)
            seconds += passes * source_bytes / _UPLOAD_BYTES_A_SECOND
        elif machine.device.type != "cpu":
            weights = max(weights, source_bytes)
        if machine.device.type == "cpu" and dtype == self.dtype:
            weights = 0  # They run where they are mapped.
        elif upcasts_whole(machine.device, machine.memory, dtype.itemsize * self.sizes.total, 0):
            weights = max(weights, dtype.itemsize * self.sizes.total)
        batch = batch_rows * row_bytes(self._model, dtype, length)
        return self._estimate("sample text", weights + batch, seconds)

    def _is_held(self) -> bool:
        """Return whether the device holds the whole float model, so that no token uploads it."""
        machine = self.machine
        return can_hold(machine.device, machine.memory, self.dtype.itemsize * self.sizes.total)

    def _evaluation(self) -> Estimate:
        """Return the estimate for scoring the float model, the rounded one and every stage."""
        settings = self.settings
        sizes = self.sizes
        length = settings.seq_len
        tokens = settings.eval_windows * length
        if settings.eval_data:
            length = settings.eval_len or 512
            tokens = settings.eval_windows * length + SMALL_CALIBRATION_TOKENS
        logits = 8 * min(length * sizes.vocabulary, _LOGITS_IN_A_CHUNK)
        memory = 0
        for model in (sizes, self._other_teacher or sizes):
            memory = max(memory, 4 * model.outside + max(4 * model.head + logits, 8 * model.block))
        memory += min(12 * tokens * sizes.width, self._activation_bytes) + self._uploaded_bytes()
        count = 2 + len(self._stages) + len(training_configs(settings, self.dtype))
        operations = tokens * (2 * self._routing.active.inside + 4 * sizes.head)
        operations += _OPERATIONS_A_WEIGHT * sizes.total
        return self._estimate("evaluate", memory, count * operations / self._rate)

    def _blockwise(self, stage: BlockwiseStage, whole: bool = True) -> Estimate:
        """Return the estimate of a block-wise stage.

        With `whole`, it counts the model that Fisher information upcasts if there is room.
        """
        sizes = self.sizes
        machine = self.machine
        tokens = self.settings.calibration_tokens
        kept_a_token = sizes.features
        if stage.keeps_function:
            tokens = min(tokens, SMALL_CALIBRATION_TOKENS)
            kept_a_token = 2 * sizes.width
        tokens //= machine.processes
        cost = stage.cost(sizes, tokens)
        memory = 4 * sizes.block + max(cost.memory, 4 * sizes.outside) + self._uploaded_bytes()
        upcast = 6 * sizes.total
        if (
            whole
            and stage.options.fisher_tokens
            and upcasts_whole(machine.device, machine.memory, upcast, 0)
        ):
            memory = max(memory, upcast + 6 * BATCH_TOKENS * sizes.features * sizes.blocks)
        memory += min(4 * tokens * kept_a_token, self._activation_bytes)
        return self._estimate(stage.name, memory, sizes.blocks * self._block_seconds(stage, tokens))

    def _block_seconds(self, stage: BlockwiseStage, tokens: int) -> float:
        """Return a stage's time for one block.

        The work on tokens runs in calibration's precision, and reaches only the experts that they
        are routed to. The rest, such as GPTQ's solve, runs in fp32 and for every expert.
        """
        routing = self._routing

        def on_tokens(sizes: Sizes) -> float:
            return stage.cost(sizes, tokens).operations - stage.cost(sizes, 0).operations

        routed = on_tokens(routing.active) + routing.top_k * on_tokens(routing.one_expert)
        rest = stage.cost(self.sizes, 0).operations + _OPERATIONS_A_WEIGHT * self.sizes.block
        rest += routing.experts * stage.cost(routing.one_expert, 0).operations
        return routed / self._calibration_rate + rest / self._rate

    def _finishing(self) -> Estimate:
        """Return the estimate for saving, the export and the report."""
        sizes = self.sizes
        machine = self.machine
        memory = 4 * sizes.outside + 4 * sizes.block + 24 * sizes.matrix + self._uploaded_bytes()
        passes = 8
        if upcasts_whole(machine.device, machine.memory, 8 * sizes.total, 2 * sizes.total):
            memory = max(memory, 8 * sizes.total)
        elif self._is_held():  # Each token of each model upcasts every block.
            models = 3 if self.settings.finetune else 2
            passes += models * _REPORT_TOKENS
        operations = sizes.total * (passes * _OPERATIONS_A_WEIGHT + 16 * self.settings.seq_len)
        return self._estimate("save and report", memory, operations / self._rate)

    def _training_bytes(self, config: TrainingConfig) -> float:
        options = config.options
        sizes = self.sizes
        machine = self.machine
        teacher = self._teacher_of(config)
        is_compact = self._is_compact(config)
        recomputes = options.activation_checkpointing or is_compact
        has_live_teacher = config.taught_rows > 0 and not config.cache_teacher

        weights: float = 4 * (sizes.total + self._adapter_parameters(config))
        gathered = 4 * (sizes.outside + 3 * sizes.block)  # The embeddings, the head and 3 blocks.
        if has_live_teacher:
            weights += 4 * teacher.total
            gathered += 4 * (teacher.outside + 3 * teacher.block)
        if is_compact:
            weights -= 4 * self._quantized - self._compact_bytes(config)
        state_bytes = 12.0  # The gradient and Adam's two moments.
        if options.optimizer == "adamw-8bit":
            state_bytes = 6.1
        memory = weights + state_bytes * self._trained_parameters(config)
        if machine.splits_model:
            memory = memory / machine.processes + gathered
        if is_compact or self._has_searched_scales(config):
            memory += 4 * self._scales

        rows, micro_batch = self._rows_of_a_process(config)
        tokens = micro_batch * self.settings.seq_len
        is_mixed = options.mixed_precision != "no"
        itemsize = 2 if is_mixed else 4
        fast_forwards = micro_batch < rows and not machine.splits_model
        if (fast_forwards or options.compile) and not recomputes:
            memory += itemsize * self._quantized  # Both keep the rounded weights.
        features = sizes.features + self._routing.top_k * self._routing.one_expert.features
        saved_by_a_block = itemsize * tokens * features
        if options.compile or not options.policies:
            saved_by_a_block *= 2
        if recomputes:
            memory += 4 * tokens * sizes.width * sizes.blocks + saved_by_a_block
        else:
            memory += saved_by_a_block * sizes.blocks

        loss = 2 * itemsize * min(tokens * sizes.vocabulary, _LOGITS_IN_A_CHUNK)
        if is_mixed:
            loss += 4 * sizes.head
        if not (options.policies and self._has_plain_head):
            loss += 12 * tokens * sizes.vocabulary
        memory += max(loss, 12 * (sizes.block if is_compact else sizes.matrix))
        shares_head = self._has_plain_head and not (
            options.train_embeddings or config.has_other_teacher
        )
        if config.taught_rows and config.cache_teacher and not shares_head:
            memory += 4 * teacher.head
        return memory

    def _training_time(self, config: TrainingConfig) -> float:
        options = config.options
        sizes = self._routing.active
        length = self.settings.seq_len
        teacher = sizes
        if config.has_other_teacher:
            teacher = self._active_other_teacher
        is_compact = self._is_compact(config)
        student_rows = config.taught_rows
        if not config.distils:
            student_rows += config.batch_size
        passes = 6
        if options.activation_checkpointing or is_compact:
            passes += 2
        operations = passes * (sizes.inside + sizes.head) * student_rows
        operations += 2 * (teacher.inside + teacher.head) * config.taught_rows
        seconds = operations * options.steps * length / self.machine.processes / self._mixed_rate
        if config.name != "tune":
            rows, micro_batch = self._rows_of_a_process(config)
            roundings = options.steps * rows / micro_batch
            if is_compact:  # Each pass unpacks the weights too, and the blocks run twice.
                roundings *= 4
            weights = self._quantized + self._routing.parameters
            seconds += roundings * weights * _OPERATIONS_A_WEIGHT / self._rate
        if options.eval_every:
            scored = self.settings.eval_windows * length * options.steps / options.eval_every
            seconds += 2 * (sizes.inside + sizes.head) * scored / self._mixed_rate
        return seconds

    def _rows_of_a_process(self, config: TrainingConfig) -> tuple[int, int]:
        """Return the rows that a process takes of each step, and how many it runs at once."""
        rows = -(-config.batch_size // self.machine.replicas)
        usual = usual_micro_batch(self.settings.seq_len, self.machine.mode)
        return rows, min(config.options.micro_batch_size or usual, rows)

    def _teacher_of(self, config: TrainingConfig) -> Sizes:
        if config.has_other_teacher and self._other_teacher is not None:
            return self._other_teacher
        return self.sizes

    def _is_compact(self, config: TrainingConfig) -> bool:
        """Return whether the frozen weights are held as codes, or in the checkpoint's dtype."""
        return config.options.trainable != "all" and not self.machine.splits_model

    def _has_searched_scales(self, config: TrainingConfig) -> bool:
        return config.name != "tune" and "initialise" in self.settings.methods

    def _adapter_parameters(self, config: TrainingConfig) -> int:
        options = config.options
        count = 0
        if config.name != "tune" and (
            options.trainable != "all" or self._has_searched_scales(config)
        ):
            count += self._scales
        if options.trainable == "lora":
            count += options.lora_rank * sum(sum(shape) for shape, _ in self._matrices)
        return count

    def _trained_parameters(self, config: TrainingConfig) -> int:
        count = self._adapter_parameters(config)
        if config.options.trainable == "all":
            count += self.sizes.inside
            if config.options.train_embeddings:
                count += self.sizes.outside
        return count

    def _compact_bytes(self, config: TrainingConfig) -> float:
        """Return the room of the frozen weights: their codes, or the checkpoint's dtype."""
        nbytes = 0.0
        for shape, qtype in self._matrices:
            if config.options.trainable == "scales" and qtype is not None:
                nbytes += shape.numel() * qtype.bits / 8
            else:
                nbytes += shape.numel() * self.dtype.itemsize
        return nbytes

    def _estimate(self, name: str, memory: float, seconds: float) -> Estimate:
        return Estimate(name, int(self._idle + memory), seconds)


def _scale_count(shape: torch.Size, qtype: QType | None) -> int:
    if qtype is None or qtype.format.elementwise:
        return 0
    return math.prod(layout_of(shape, qtype.format, -1).counts)
