"""Labelled images: a folder with one subfolder for each class, a hub data set, or small digits."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's


@dataclass(frozen=True)
class Images:
    """Decoded and resized as they are read."""

    rows: Any
    classes: list[str]
    size: int
    mean: Sequence[float] = _MEAN
    deviation: Sequence[float] = _DEVIATION

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        from PIL import ImageOps

        try:
            row = self.rows[index]
            image = ImageOps.fit(row["image"].convert("RGB"), (self.size, self.size))
        except OSError as error:
            raise ValueError(f"image {index + 1} cannot be read: {error}") from error
        pixels = (np.asarray(image) / 255 - self.mean) / self.deviation
        return torch.tensor(pixels, dtype=torch.float32).permute(2, 0, 1).contiguous(), row["label"]


def read_images(source: str | None, seed: int) -> tuple[Any, Any, list[str]]:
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


def _splits(source: str) -> dict[str, Any]:
    import datasets

    try:
        if Path(source).is_dir():
            return dict(datasets.load_dataset("imagefolder", data_dir=source, drop_labels=False))
        if Path(source).exists() or source.startswith((".", "/")):
            raise OSError("there is no such folder")
        return dict(datasets.load_dataset(source))
    except Exception as error:  # datasets and the hub have many classes for "not found"
        raise ValueError(f"{source} is not an image folder or data set: {error}") from error


def _digits() -> Any:
    """The 8 x 8 handwritten digits of Alpaydin and Kaynak, which scikit-learn ships."""
    import datasets
    from PIL import Image
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = [Image.fromarray((pixels * 255 / 16).astype(np.uint8)) for pixels in digits.images]
    kinds = {"image": datasets.Image(), "label": datasets.ClassLabel(names=list("0123456789"))}
    rows = {"image": images, "label": digits.target.tolist()}
    return datasets.Dataset.from_dict(rows, datasets.Features(kinds))
