"""QAT of an image classifier under Accelerate."""

import copy
import logging
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from qat.methods.observers import calibrate_inputs
from qat.conversion.modes import evaluating
from qat.conversion.prepare import prepare
from qat.data.images import Images, read_images
from qat.utils.files import write_json
from qat.layers import LayerSpec
from qat.conversion.plan import resolve
from qat.storage.pretrained import explaining
from qat.utils.progress import progress
from qat.runs.settings import ClassifySettings
from qat.storage.saved import RUN_SUBFOLDER, save
from qat.runs.folder import METRICS, RunFolder, new_name
from qat.training.world import World

logger = logging.getLogger(__name__)

_DIGIT_SIZE, _USUAL_SIZE, _CALIBRATION_BATCHES = 32, 224, 8


def train_classifier(settings: ClassifySettings) -> dict[str, Any]:
    """Fit the float model to the classes, round it, and distil the float model into it."""
    from accelerate.utils import set_seed

    formats = settings.weights, settings.inputs, settings.grads
    plan = LayerSpec(*formats) if settings.plan is None else resolve(settings.plan)
    world = World(settings.parallel)
    accelerator = world.accelerator
    folder = RunFolder(world.first(lambda: settings.output or new_name(settings.model or "resnet")))
    world.first(folder.check_unused)
    train_rows, held_out_rows, classes = read_images(settings.data, settings.seed)
    set_seed(settings.seed)
    teacher, normal = _classifier(settings.model, classes)
    size = settings.image_size or getattr(teacher.config, "image_size", None)
    size = size or (_DIGIT_SIZE if settings.data is None else _USUAL_SIZE)
    if len(train_rows) < settings.batch_size or settings.batch_size < 2 * world.size:
        raise ValueError(f"--batch-size must lie between {2 * world.size} and {len(train_rows)}")
    prepare(copy.deepcopy(teacher), plan, exclude=settings.exclude)  # a bad plan fails now

    share = settings.batch_size // world.size
    images = (Images(rows, classes, size, **normal) for rows in (train_rows, held_out_rows))
    train, held_out = accelerator.prepare(
        DataLoader(next(images), share, shuffle=True, drop_last=True),  # type: ignore[arg-type]
        DataLoader(next(images), share),  # type: ignore[arg-type]
    )
    teacher.to(world.device)
    _fit(teacher, None, train, settings.float_epochs, settings.lr, accelerator)
    model = copy.deepcopy(teacher)
    logger.info("%s", prepare(model, plan, exclude=settings.exclude))
    calibrate_inputs(model, [{"pixel_values": x} for x, _ in islice(train, _CALIBRATION_BATCHES)])
    metrics: dict[str, Any] = {"format": "qat-classifier-metrics", "version": 1}
    metrics["float"] = _score(teacher, teacher, held_out, accelerator)
    metrics["rounded"] = _score(model, teacher, held_out, accelerator)
    losses = _fit(model, teacher, train, settings.epochs, settings.lr / 2, accelerator)
    metrics |= {"trained": _score(model, teacher, held_out, accelerator), "losses": losses}
    metrics["output"] = str(folder.path)
    if world.is_first:
        save(model, folder.path / RUN_SUBFOLDER)
        write_json(folder.path / METRICS, metrics)
    return metrics


def _classifier(name: str | None, classes: list[str]) -> tuple[Any, dict[str, Any]]:
    """The model, with a new head if its classes differ, and how it normalises images."""
    import transformers
    from transformers import AutoModelForImageClassification as Auto

    labels = {
        "id2label": dict(enumerate(classes)),
        "label2id": {c: i for i, c in enumerate(classes)},
    }
    if name is None:
        sizes = {"embedding_size": 32, "hidden_sizes": [32, 64], "depths": [1, 1]}
        return Auto.from_config(
            transformers.ResNetConfig(layer_type="basic", **sizes, **labels)
        ), {}
    with explaining(name):
        model = Auto.from_pretrained(
            name, dtype=torch.float32, ignore_mismatched_sizes=True, **labels
        )
    try:
        found = transformers.ImageProcessingMixin.get_image_processor_dict(name)[0]
        return model, {"mean": found["image_mean"], "deviation": found["image_std"]}
    except (OSError, KeyError):
        logger.warning("%s does not say how it normalises images; using ImageNet's figures.", name)
        return model, {}


def _fit(
    model: Any, teacher: Any, batches: Any, epochs: int, lr: float, accelerator: Any
) -> list[float]:
    steps, losses = epochs * len(batches), []
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=0)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / max(steps, 1))
    wrapped = accelerator.prepare(model.train())
    every = (batch for _ in range(epochs) for batch in batches)
    for pixels, target in progress(every, "Training" if teacher else "Float training", total=steps):
        if teacher is not None:
            with torch.no_grad():
                target = teacher(pixels).logits.softmax(-1)
        loss = F.cross_entropy(wrapped(pixels).logits, target)
        losses.append(float(accelerator.reduce(loss.detach(), "mean")))
        if not torch.tensor(losses[-1]).isfinite():
            raise ValueError(f"the loss is not finite at step {len(losses)}; try a lower --lr")
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.eval()
    return losses


@torch.no_grad()
def _score(model: Any, teacher: Any, batches: Any, accelerator: Any) -> dict[str, float]:
    rows = []
    with evaluating(model):
        for pixels, labels in batches:
            found, expected = (m(pixels).logits.log_softmax(-1) for m in (model, teacher))
            kl = F.kl_div(found, expected, reduction="none", log_target=True).sum(-1)
            rows.append(
                accelerator.gather_for_metrics(torch.stack((found.argmax(-1) == labels, kl), 1))
            )
    return dict(zip(("accuracy", "kl"), torch.cat(rows).mean(0).tolist(), strict=True))
