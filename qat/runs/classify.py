"""`qat classify`: fine-tunes a float image classifier on new classes, rounds it and distils it."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import torch
from torch import nn

from qat.config.command_settings import ClassifySettings
from qat.config.planning import with_operands
from qat.conversion.plan import Plan, resolve, split_schedule
from qat.conversion.prepare import prepare
from qat.conversion.presets import PRESETS
from qat.conversion.schedule import Schedule
from qat.data.images import read_images
from qat.data.options import DataOptions
from qat.layers import LayerSpec
from qat.methods.stages import build_stages
from qat.numerics.tables import RUN_FILE
from qat.pipeline.blockwise import StageOptions
from qat.pipeline.evaluator import Evaluator
from qat.pipeline.placement import InPlace
from qat.pipeline.running import run_stages
from qat.pipeline.stage import Calibration, Scores, StageResult, final_result
from qat.reports.metrics import ClassifierFigures, ClassifierMetrics
from qat.runs.claiming import claimed_folder
from qat.runs.folder import METRICS, RunFolder
from qat.storage.errors import explaining
from qat.storage.processors import load_processor
from qat.storage.saved import save
from qat.tasks.by_example import Reading
from qat.tasks.classification import ImageClassification
from qat.training.loop import TrainingOptions
from qat.training.randomness import seed_generators
from qat.training.stage import Training, TrainingConfig, TrainingInputs
from qat.training.world import World
from qat.utils.devices import device_name
from qat.utils.files import write_json

if TYPE_CHECKING:
    from transformers import BaseImageProcessor, PreTrainedModel

logger = logging.getLogger(__name__)

FORMAT, VERSION = "qat-classifier-metrics", 1

_DIGIT_IMAGE_SIZE = 32
_USUAL_IMAGE_SIZE = 224
_CALIBRATION_TOKENS = 100_000  # That is about 500 images of the usual size.


def train_classifier(settings: ClassifySettings) -> ClassifierMetrics:
    """Train and save a quantized classifier, and return what its `metrics.json` holds."""
    world = World(settings.parallel, device=settings.device)
    name = settings.model or "resnet"
    with world.running(), claimed_folder(settings.output, name, world) as folder:
        return _train(settings, world, folder)


def _train(settings: ClassifySettings, world: World, folder: RunFolder) -> ClassifierMetrics:
    plan, scheduled = split_schedule(_plan_of(settings))
    train_images, held_out_images, classes = read_images(settings.data, settings.seed)
    if not 2 * world.size <= settings.batch_size <= len(train_images):
        raise ValueError(f"--batch-size must lie between {2 * world.size} and {len(train_images)}")
    logger.info("Working on %s.", device_name(world.device))

    seed_generators(settings.seed, world.device)  # A new head, or a new model, is random.
    float_model = _classifier(settings.model, settings.revision, classes).to(world.device)
    processor = _processor(settings, float_model)
    task = ImageClassification()
    data_options = DataOptions(calibration_tokens=_CALIBRATION_TOKENS, seed=settings.seed)
    reading = Reading(data_options, float_model, processor)
    splits = task.divide(train_images, held_out_images, reading)
    # A bad plan fails here, on a copy, and not after the float model has trained.
    trial = copy.deepcopy(float_model)
    prepare(trial, plan, exclude=settings.exclude)
    epoch_steps = len(train_images) // settings.batch_size
    if scheduled is not None:
        if scheduled.changes_forward:
            raise ValueError("here a schedule can change only the backward pass's formats")
        Schedule(trial, scheduled, settings.epochs * epoch_steps)
    del trial

    def training_stage(name: str, epochs: int, lr: float, distils: bool) -> Training:
        steps = epochs * epoch_steps
        options = TrainingOptions(steps=steps, seed=settings.seed, lr=lr, train_embeddings=True)
        if distils:
            options = replace(
                options,
                monitor_every=settings.monitor_every,
                numerics_file=folder.path / RUN_FILE,
                scheduled_plan=scheduled,
            )
        config = TrainingConfig(name, options, settings.batch_size, distils)
        inputs = TrainingInputs(task, splits, float_model=float_model, teacher=float_model)
        return Training(config, inputs, world)

    def validate(stage: str, model: nn.Module) -> Scores:
        figures = vars(Evaluator(float_model, splits.evaluation, task).score(model))
        return Scores(figures["kl"], {"accuracy": figures["accuracy"], "kl": figures["kl"]})

    placement = InPlace(processes=world)
    tuning = training_stage("tune", settings.float_epochs, settings.lr, distils=False)
    run_stages(float_model, [tuning], splits, placement)

    model = copy.deepcopy(float_model.eval())
    report = prepare(model, plan, exclude=settings.exclude)
    logger.info("%s", report)
    distillation = training_stage("train", settings.epochs, settings.lr / 2, distils=True)
    stages = build_stages((), StageOptions(calibrates_inputs=True), distillation)
    data = Calibration(calibration=splits.calibration, small_calibration=splits.calibration)
    results = run_stages(model, stages, data, placement, validate=validate)

    def save_results() -> ClassifierMetrics:
        metrics = _metrics(validate("float", float_model), results, folder)
        save(model, folder.model, tokenizer=processor)
        write_json(folder.path / METRICS, metrics)
        return metrics

    return world.on_rank_zero(save_results)


def _plan_of(settings: ClassifySettings) -> Plan | LayerSpec:
    if settings.plan is not None:
        return resolve(settings.plan)
    inputs = settings.inputs
    if settings.weights.lower() in PRESETS and "inputs" not in settings.model_fields_set:
        inputs = "none"  # The preset says what they are.
    return with_operands(settings.weights, input=inputs, grad=settings.grads)


def _metrics(
    float_scores: Scores, results: Sequence[StageResult], folder: RunFolder
) -> ClassifierMetrics:
    rounded, trained = results
    return {
        "format": FORMAT,
        "version": VERSION,
        "float": _figures(float_scores),
        "rounded": _figures(rounded.scores),
        "undone": not trained.kept,
        "trained": _figures(final_result(results).scores),
        "losses": trained.log.losses,
        "output": str(folder.path),
    }


def _figures(scores: Scores | None) -> ClassifierFigures:
    assert scores is not None  # Every stage was validated.
    return cast(ClassifierFigures, scores.figures)


def _classifier(name: str | None, revision: str | None, classes: list[str]) -> "PreTrainedModel":
    """Open the named model, with a new head if its classes differ; or make a small ResNet."""
    from transformers import AutoModelForImageClassification, ResNetConfig

    labels = {
        "id2label": dict(enumerate(classes)),
        "label2id": {label: index for index, label in enumerate(classes)},
    }
    if name is None:
        config = ResNetConfig(
            layer_type="basic", embedding_size=32, hidden_sizes=[32, 64], depths=[1, 1], **labels
        )
        return AutoModelForImageClassification.from_config(config)
    with explaining(name):
        return AutoModelForImageClassification.from_pretrained(
            name, revision=revision, dtype=torch.float32, ignore_mismatched_sizes=True, **labels
        )


def _processor(settings: ClassifySettings, model: "PreTrainedModel") -> "BaseImageProcessor":
    """Return the model's own processor, or one that crops a square and normalises as ImageNet."""
    from transformers import CLIPImageProcessorPil
    from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

    size = settings.image_size
    processor = _own_processor(settings)
    if processor is None:
        processor = CLIPImageProcessorPil(
            image_mean=IMAGENET_DEFAULT_MEAN, image_std=IMAGENET_DEFAULT_STD
        )
        usual_size = _DIGIT_IMAGE_SIZE if settings.data is None else _USUAL_IMAGE_SIZE
        size = size or getattr(model.config, "image_size", None) or usual_size
    if size is None:
        return processor
    return _resized(processor, size)


def _own_processor(settings: ClassifySettings) -> "BaseImageProcessor | None":
    if not settings.model:
        return None
    try:
        return load_processor(settings.model, "AutoImageProcessor", revision=settings.revision)
    except ValueError as error:
        logger.warning("Preparing images as for ImageNet, since we %s", error)
        return None


def _resized(processor: "BaseImageProcessor", size: int) -> "BaseImageProcessor":
    """Return a processor like this one, with `size` for every edge that it resizes or crops to."""
    options = processor.to_dict()
    for key in ("size", "crop_size"):
        if options.get(key):
            options[key] = dict.fromkeys(options[key], size)
    return type(processor).from_dict(options)
