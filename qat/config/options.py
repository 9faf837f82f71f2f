"""From a command's settings to the typed options that each part of a run takes."""

from dataclasses import replace
from datetime import datetime
from pathlib import Path

import torch

from qat.config.scheduling import scheduled_plan
from qat.config.settings import DataSettings, TrainSettings
from qat.data.options import DataOptions
from qat.numerics.tables import RUN_FILE
from qat.pipeline.blockwise import StageOptions
from qat.training.loop import TrainingOptions
from qat.training.stage import TrainingConfig

_RATE_FROM_SCRATCH = 1e-3


def data_options(settings: DataSettings, today: datetime | None = None) -> DataOptions:
    """Return what reading the data needs. `today` is the date for chat templates that write one."""
    options = DataOptions(
        data=settings.data,
        data_config=settings.data_config,
        data_split=settings.data_split,
        shuffle=settings.shuffle,
        eval_data=settings.eval_data,
        eval_config=settings.eval_config,
        eval_split=settings.eval_split,
        encoding=settings.encoding,
        text_column=settings.text_column,
        prompt_column=settings.prompt_column,
        learn_prompts=settings.learn_prompts,
        seq_len=settings.seq_len,
        eval_len=settings.eval_len,
        eval_windows=settings.eval_windows,
        calibration_tokens=settings.calibration_tokens,
        sample_tokens=settings.sample_tokens,
        own_answers=settings.own_answers,
        answer_tokens=settings.answer_tokens,
        sampler=settings.sampler,
        seed=settings.seed,
        trust_remote_code=settings.trust_remote_code,
        revision=settings.revision,
        chat_template=settings.chat_template,
        today=today,
    )
    if not isinstance(settings, TrainSettings):
        return options
    return replace(
        options,
        mix=settings.mix,
        finetune=settings.finetune,
        loss=settings.loss,
        from_scratch=settings.from_scratch,
        first_part_only=settings.dry_run,
    )


def stage_options(settings: TrainSettings) -> StageOptions:
    """Return what the block-wise stages need, but for the teacher."""
    return StageOptions(
        fisher_tokens=settings.fisher_tokens,
        smoothing=settings.smoothing,
        rotation=settings.rotation,
        share_scales=settings.share_scales,
        reconstruct_steps=settings.reconstruct_steps,
        trainable=settings.trainable,
        mixed_precision=settings.mixed_precision,
        keeps_block_outputs="reconstruct" in settings.methods,
        # From scratch the ranges grow, and are frozen after training.
        calibrates_inputs=not settings.from_scratch,
    )


def tuning_config(settings: TrainSettings, dtype: torch.dtype) -> TrainingConfig | None:
    """Return how the float model learns the data, if it does. `dtype` is the checkpoint's."""
    if not settings.finetune:
        return None
    options = replace(_training_options(settings, dtype), dropout=True)
    if options.trainable == "scales":  # A float model has none.
        options = replace(options, trainable="lora")
    return TrainingConfig(
        name="tune",
        options=options,
        batch_size=settings.batch_size,
        distils=False,
        has_other_teacher=settings.teacher is not None,
        retain=settings.retain,
        cache_teacher=settings.cache_teacher,
    )


def training_config(settings: TrainSettings, dtype: torch.dtype) -> TrainingConfig | None:
    """Return how the quantized model trains, if it does. `dtype` is the checkpoint's."""
    if not settings.training_steps:
        return None
    options = replace(
        _training_options(settings, dtype),
        monitor_every=settings.monitor_every,
        scheduled_plan=scheduled_plan(settings),
        share_scales=settings.share_scales,
    )
    if settings.output is not None:
        options = replace(options, numerics_file=Path(settings.output, RUN_FILE))
    if settings.finetune:  # --steps, --lr and --teacher were those of tuning.
        options = replace(options, steps=settings.qat_steps, lr=None, earlier_steps=settings.steps)
    return TrainingConfig(
        name="train",
        options=options,
        batch_size=settings.batch_size,
        distils=settings.distils,
        has_other_teacher=settings.teacher is not None and not settings.finetune,
        retain=settings.retain,
        cache_teacher=settings.cache_teacher,
        low_bit_products=settings.low_bit_products,
        from_scratch=settings.from_scratch,
    )


def training_configs(settings: TrainSettings, dtype: torch.dtype) -> list[TrainingConfig]:
    """Return those of tuning and of training that the run has."""
    configs = tuning_config(settings, dtype), training_config(settings, dtype)
    return [config for config in configs if config is not None]


def _training_options(settings: TrainSettings, dtype: torch.dtype) -> TrainingOptions:
    lr = settings.lr
    if lr is None and settings.from_scratch:
        lr = _RATE_FROM_SCRATCH
    return TrainingOptions(
        steps=settings.steps,
        seed=settings.seed,
        lr=lr,
        micro_batch_size=settings.micro_batch_size,
        trainable=settings.trainable,
        lora_rank=settings.lora_rank,
        train_embeddings=settings.train_embeddings or settings.from_scratch,
        lr_scale=settings.lr_scale,
        lr_rule=settings.lr_rule,
        warmup=settings.warmup,
        weight_decay=settings.weight_decay,
        max_grad_norm=settings.max_grad_norm,
        optimizer=settings.optimizer,
        mixed_precision=settings.mixed_precision,
        activation_checkpointing=settings.activation_checkpointing,
        policies=settings.policies,
        compile=bool(settings.compile),
        backend=settings.backend,
        checkpoint_every=settings.checkpoint_every,
        checkpoint_seconds=60 * settings.checkpoint_minutes,
        stop_after=settings.stop_after,
        eval_every=settings.eval_every,
        dropout=not settings.distils,
        frozen_dtype=dtype,
    )
