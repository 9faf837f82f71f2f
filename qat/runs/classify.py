"""`qat classify`: fit a float image classifier to new classes, round it, and distil it."""

import copy
import logging
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import nn

from qat.config.settings import ClassifySettings
from qat.conversion.plan import resolve
from qat.conversion.prepare import prepare
from qat.data.images import read_images
from qat.data.options import DataOptions
from qat.layers import LayerSpec
from qat.methods.stages import build_stages
from qat.pipeline.blockwise import StageOptions
from qat.pipeline.evaluator import Evaluator
from qat.pipeline.placement import InPlace
from qat.pipeline.running import run_stages
from qat.pipeline.stage import Calibration, Scores, final_result
from qat.runs.claiming import claimed_folder
from qat.runs.folder import METRICS, RunFolder
from qat.storage.pretrained import explaining, load_processor
from qat.storage.saved import save
from qat.tasks.by_example import Reading
from qat.tasks.classification import ImageClassification
from qat.training.loop import TrainingOptions
from qat.training.stage import Training, TrainingConfig, TrainingInputs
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

    placement = InPlace(processes=world)
    steps_an_epoch = len(train) // settings.batch_size

    def training(name: str, epochs: int, lr: float, distils: bool) -> Training:
        options = TrainingOptions(epochs * steps_an_epoch, settings.seed, lr, train_embeddings=True)
        config = TrainingConfig(name, options, settings.batch_size, distils)
        return Training(config, TrainingInputs(task, splits, teacher, teacher), world)

    def validate(stage: str, model: nn.Module) -> Scores:
        figures = vars(Evaluator(teacher, splits.evaluation, task).score(model))
        return Scores(figures["kl"], {"accuracy": figures["accuracy"], "kl": figures["kl"]})

    run_stages(
        teacher, [training("tune", settings.float_epochs, settings.lr, False)], splits, placement
    )
    model = copy.deepcopy(teacher.eval())
    logger.info("%s", prepare(model, plan, exclude=settings.exclude))
    distillation = training("train", settings.epochs, settings.lr / 2, True)
    stages = build_stages((), StageOptions(calibrates_inputs=True), distillation)
    data = Calibration(splits.calibration, splits.calibration)
    results = run_stages(model, stages, data, placement, validate=validate)

    def conclude() -> dict[str, Any]:
        rounded, trained = results
        metrics = {
            "format": "qat-classifier-metrics",
            "version": 1,
            "float": validate("float", teacher).figures,
            "rounded": cast(Scores, rounded.scores).figures,
            "undone": not trained.kept,
            "trained": cast(Scores, final_result(results).scores).figures,
            "losses": trained.log.losses,
            "output": str(folder.path),
        }
        save(model, folder.model, tokenizer=processor)
        write_json(folder.path / METRICS, metrics)
        return metrics

    return world.on_rank_zero(conclude)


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
