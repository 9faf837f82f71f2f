"""`qat classify`: fit a float image classifier to new classes, round it, and distil it."""

import copy
import logging
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from qat.config.settings import ClassifySettings
from qat.conversion.plan import resolve
from qat.conversion.prepare import prepare
from qat.data.images import read_images
from qat.data.options import DataOptions
from qat.layers import LayerSpec
from qat.methods.observers import calibrate_inputs
from qat.pipeline.evaluator import Evaluator
from qat.runs.claiming import claimed_folder
from qat.runs.folder import METRICS, RunFolder
from qat.storage.pretrained import explaining, load_processor
from qat.storage.saved import RUN_SUBFOLDER, save
from qat.tasks.by_example import Reading
from qat.tasks.classification import ImageClassification
from qat.training.loop import Loop, TrainingOptions
from qat.training.terms import Term
from qat.training.world import World
from qat.utils.devices import device_name
from qat.utils.files import write_json

if TYPE_CHECKING:
    from transformers import BaseImageProcessor, PreTrainedModel

logger = logging.getLogger(__name__)

_DIGIT_SIZE, _USUAL_SIZE = 32, 224
_CALIBRATION_TOKENS = 100_000  # about 500 images of the usual size


def train_classifier(settings: ClassifySettings) -> dict[str, Any]:
    """Returns what `metrics.json` holds."""
    world = World(settings.parallel, device=settings.device)
    name = settings.model or "resnet"
    with world.running(), claimed_folder(settings.output, name, world) as folder:
        return _train(settings, world, folder)


def _train(settings: ClassifySettings, world: World, folder: RunFolder) -> dict[str, Any]:
    formats = settings.weights, settings.inputs, settings.grads
    plan = LayerSpec(*formats) if settings.plan is None else resolve(settings.plan)
    task = ImageClassification()
    train, held_out, classes = read_images(settings.data, settings.seed)
    if not 2 * world.size <= settings.batch_size <= len(train):
        raise ValueError(f"--batch-size must lie between {2 * world.size} and {len(train)}")
    logger.info("Working on %s.", device_name(world.device))
    torch.manual_seed(settings.seed)
    teacher = _classifier(settings.model, settings.revision, classes).to(world.device)
    processor = _processor(settings, teacher)
    options = DataOptions(calibration_tokens=_CALIBRATION_TOKENS, seed=settings.seed)
    splits = task.divide(train, held_out, Reading(options, teacher, processor))
    prepare(copy.deepcopy(teacher), plan, exclude=settings.exclude)  # a bad plan fails now

    def fit(
        student: "PreTrainedModel", target: nn.Module | None, epochs: int, lr: float
    ) -> list[float]:
        steps = epochs * (len(train) // settings.batch_size)
        options = settings.build(TrainingOptions, steps=steps, lr=lr, train_embeddings=True)
        term = Term(splits.examples, splits.order, settings.batch_size, target is not None)
        loop = Loop(task, student, target, [term], options, world)
        loop.run()
        for statistic in loop.statistics.values():  # each process has seen its own images
            world.sum(statistic).div_(world.size)
        student.eval()
        return loop.losses

    def score(model: nn.Module) -> dict[str, float]:
        found = world.on_rank_zero(
            lambda: vars(Evaluator(teacher, splits.evaluation, task).score(model))
        )
        return {name: found[name] for name in ("accuracy", "kl")}

    fit(teacher, None, settings.float_epochs, settings.lr)
    model = copy.deepcopy(teacher)
    logger.info("%s", prepare(model, plan, exclude=settings.exclude))
    calibrate_inputs(model, splits.calibration)
    metrics: dict[str, Any] = {"format": "qat-classifier-metrics", "version": 1}
    metrics |= {"float": score(teacher), "rounded": score(model)}
    rounded = copy.deepcopy(model)
    losses = fit(model, teacher, settings.epochs, settings.lr / 2)
    trained = score(model)
    metrics["undone"] = not trained["kl"] <= metrics["rounded"]["kl"]
    if metrics["undone"]:
        model, trained = rounded, metrics["rounded"]
    metrics |= {"trained": trained, "losses": losses, "output": str(folder.path)}
    if world.is_rank_zero:
        save(model, folder.path / RUN_SUBFOLDER, tokenizer=processor)
        write_json(folder.path / METRICS, metrics)
    return metrics


def _classifier(name: str | None, revision: str | None, classes: list[str]) -> "PreTrainedModel":
    """With a new head if its classes differ."""
    from transformers import AutoModelForImageClassification as Auto
    from transformers import ResNetConfig

    labels = {
        "id2label": dict(enumerate(classes)),
        "label2id": {c: i for i, c in enumerate(classes)},
    }
    if name is None:
        sizes = {"embedding_size": 32, "hidden_sizes": [32, 64], "depths": [1, 1]}
        return Auto.from_config(ResNetConfig(layer_type="basic", **sizes, **labels))
    with explaining(name):
        return Auto.from_pretrained(
            name, revision=revision, dtype=torch.float32, ignore_mismatched_sizes=True, **labels
        )


def _processor(settings: ClassifySettings, model: "PreTrainedModel") -> "BaseImageProcessor":
    """The model's own; or one that crops a square, and normalises it as for ImageNet."""
    from transformers import CLIPImageProcessorPil
    from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

    size, processor = settings.image_size, None
    try:
        processor = settings.model and load_processor(settings.model, "AutoImageProcessor")
    except ValueError as error:
        logger.warning("Preparing images as for ImageNet, since we %s", error)
    if not processor:
        processor = CLIPImageProcessorPil(
            image_mean=IMAGENET_DEFAULT_MEAN, image_std=IMAGENET_DEFAULT_STD
        )
        size = size or getattr(model.config, "image_size", None)
        size = size or (_DIGIT_SIZE if settings.data is None else _USUAL_SIZE)
    if size is None:
        return processor
    stated = processor.to_dict()
    sizes = {
        key: dict.fromkeys(stated[key], size) for key in ("size", "crop_size") if stated.get(key)
    }
    return type(processor).from_dict(stated | sizes)
