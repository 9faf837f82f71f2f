"""Labelled images: a folder with one subfolder for each class, a hub data set, or small digits."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from qat.data.splits import Order, Rows, Splits
from qat.layers.loss import IGNORED
from qat.utils.batches import Inputs

if TYPE_CHECKING:
    from datasets import Dataset
    from transformers import BaseImageProcessor


_BATCH_SIZE, _CALIBRATION_IMAGES = 32, 512


@dataclass(frozen=True)
class Images:
    """Decoded as they are read, and prepared by the model's own processor."""

    rows: "Dataset"
    processor: "BaseImageProcessor"

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, rows: Rows) -> Inputs:
        images, labels = [], []
        for index in map(int, rows):
            try:
                row = self.rows[max(index, 0)]
                images.append(row["image"].convert("RGB"))
            except OSError as error:
                raise ValueError(f"image {index + 1} cannot be read: {error}") from error
            labels.append(IGNORED if index < 0 else row["label"])
        pixels = self.processor(images, return_tensors="pt")["pixel_values"]
        return {"pixel_values": pixels, "labels": torch.tensor(labels)}


@dataclass(frozen=True)
class Batches(Sequence[Inputs]):
    """Some rows in batches of `size`, read when they are asked for."""

    images: Images
    rows: Sequence[int]
    size: int

    def __len__(self) -> int:
        return -(-len(self.rows) // self.size)

    def __getitem__(self, index: int) -> Inputs:  # type: ignore[override]
        start = range(0, len(self.rows), self.size)[index]
        return self.images.batch(self.rows[start : start + self.size])


def read_images(source: str | None, seed: int) -> tuple["Dataset", "Dataset", list[str]]:
    """The training rows, the held-out rows and the names of the classes."""
    import datasets

    try:
        import PIL  # noqa: F401

        splits = {"train": _digits()} if source is None else _splits(source)
    except ImportError as error:
        raise ValueError(f"{error}; run: pip install pillow scikit-learn") from None
    train = splits.get("train") or next(iter(splits.values()))
    columns = {}
    for kind, name in ((datasets.Image, "image"), (datasets.ClassLabel, "label")):
        found = [key for key, feature in train.features.items() if isinstance(feature, kind)]
        if not found:
            raise ValueError(f"{source} has no {name}s; a folder needs a subfolder for each class")
        columns[name if name in found else found[0]] = name
    held_out = splits.get("validation") or splits.get("test")
    if held_out is None or held_out is train:
        train, held_out = train.train_test_split(0.2, seed=seed).values()
    train, held_out = (
        r.select_columns(list(columns)).rename_columns(columns) for r in (train, held_out)
    )
    return train, held_out, train.features["label"].names


def split_images(
    train: "Dataset", held_out: "Dataset", processor: "BaseImageProcessor", seed: int
) -> Splits:
    images, order = Images(train, processor), Order(np.arange(len(train)), seed)
    calibration = Batches(images, order.take(0, min(_CALIBRATION_IMAGES, len(train))), _BATCH_SIZE)
    held = Batches(Images(held_out, processor), range(len(held_out)), _BATCH_SIZE)
    return Splits(images, order, calibration, calibration, held, held, [len(train), len(held_out)])


def _splits(source: str) -> dict[str, "Dataset"]:
    import datasets

    try:
        if Path(source).is_dir():
            return dict(datasets.load_dataset("imagefolder", data_dir=source, drop_labels=False))
        if Path(source).exists() or source.startswith((".", "/")):
            raise OSError("there is no such folder")
        return dict(datasets.load_dataset(source))
    except Exception as error:  # datasets and the hub have many classes for "not found"
        raise ValueError(f"{source} is not an image folder or data set: {error}") from error


def _digits() -> "Dataset":
    """The 8 x 8 handwritten digits of Alpaydin and Kaynak, which scikit-learn ships."""
    import datasets
    from PIL import Image
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = [Image.fromarray((pixels * 255 / 16).astype(np.uint8)) for pixels in digits.images]
    kinds = {"image": datasets.Image(), "label": datasets.ClassLabel(names=list("0123456789"))}
    rows = {"image": images, "label": digits.target.tolist()}
    return datasets.Dataset.from_dict(rows, datasets.Features(kinds))
