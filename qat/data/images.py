"""Images of new classes: a folder with a subfolder for each, a hub data set, or small digits."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from unittest.mock import patch

import numpy as np

from qat.data.discovery import local_path
from qat.data.media import located
from qat.data.rows import Example

if TYPE_CHECKING:
    from datasets import Dataset


@dataclass(frozen=True)
class Images(Sequence[Example]):
    """Read when they are asked for."""

    rows: "Dataset"

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:  # type: ignore[override]
        row = self.rows[index]
        image = located(row["image"], Path())
        return Example(f"image {index + 1}", {}, (image,), label=row["label"])


def read_images(source: str | None, seed: int) -> tuple[Images, Images, list[str]]:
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
        r.select_columns(list(columns))
        .rename_columns(columns)
        .cast_column("image", datasets.Image(decode=False))
        for r in (train, held_out)
    )
    return Images(train), Images(held_out), train.features["label"].names


def _splits(source: str) -> dict[str, "Dataset"]:
    import datasets

    path = local_path(source)
    try:
        if path.is_dir():
            # `load_dataset` would report the use of this builder to the hub.
            with patch.object(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False):
                return dict(
                    datasets.load_dataset("imagefolder", data_dir=str(path), drop_labels=False)
                )
        if path.exists() or source.startswith((".", "/", "~")):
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
