"""This module reads the labelled images of `qat classify`.

They come from a folder with a subfolder for each class, from a hub data set, or from scikit-learn.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from qat.data.discovery import local_path
from qat.data.media import located
from qat.data.rows import Example

if TYPE_CHECKING:
    from datasets import Dataset

_HELD_OUT_SHARE = 0.2


@dataclass(frozen=True)
class Images(Sequence[Example]):
    """This sequence reads each image when it is asked for."""

    rows: "Dataset"

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:  # type: ignore[override]
        row = self.rows[index]
        image = located(row["image"], Path())
        return Example(f"image {index + 1}", cells={}, media=(image,), label=row["label"])


def read_images(source: str | None, seed: int) -> tuple[Images, Images, list[str]]:
    """Return the training images, the held-out images and the names of the classes.

    Without a `source`, they are small handwritten digits.
    """
    import datasets

    try:
        import PIL  # noqa: F401

        splits = _load_splits(source)
    except ImportError as error:
        raise ValueError(f"{error}; run: pip install pillow scikit-learn") from None
    train = splits.get("train") or next(iter(splits.values()))
    new_names = {
        _column_of_type(train, datasets.Image, "image", source): "image",
        _column_of_type(train, datasets.ClassLabel, "label", source): "label",
    }
    held_out = splits.get("validation") or splits.get("test")
    if held_out is None or held_out is train:
        train, held_out = train.train_test_split(_HELD_OUT_SHARE, seed=seed).values()

    train_images = _as_images(train, new_names)
    class_names = train_images.rows.features["label"].names
    return train_images, _as_images(held_out, new_names), class_names


def _column_of_type(rows: "Dataset", feature_type: type, name: str, source: str | None) -> str:
    """Return a column of this type: the one called `name`, or else the first."""
    columns = [key for key, feature in rows.features.items() if isinstance(feature, feature_type)]
    if not columns:
        raise ValueError(f"{source} has no {name}s; a folder needs a subfolder for each class")
    if name in columns:
        return name
    return str(columns[0])


def _as_images(rows: "Dataset", new_names: dict[str, str]) -> Images:
    import datasets

    rows = rows.select_columns(list(new_names)).rename_columns(new_names)
    return Images(rows.cast_column("image", datasets.Image(decode=False)))


def _load_splits(source: str | None) -> dict[str, "Dataset"]:
    import datasets

    if source is None:
        return {"train": _digits()}
    path = local_path(source)
    try:
        if path.is_dir():
            return _load_folder(path)
        if path.exists() or source.startswith((".", "/", "~")):
            raise OSError("there is no such folder")
        return dict(datasets.load_dataset(source))
    except Exception as error:  # datasets and the hub have many classes for "not found"
        raise ValueError(f"{source} is not an image folder or data set: {error}") from error


def _load_folder(folder: Path) -> dict[str, "Dataset"]:
    """Do what `load_dataset("imagefolder")` does, without its request to count a download."""
    from datasets.data_files import DataFilesDict, get_data_patterns
    from datasets.packaged_modules.imagefolder.imagefolder import ImageFolder

    base_path = folder.resolve().as_posix()
    files = DataFilesDict.from_patterns(get_data_patterns(base_path), base_path=base_path)
    builder = ImageFolder(dataset_name="imagefolder", data_files=files, drop_labels=False)
    builder.download_and_prepare()
    return dict(builder.as_dataset())


def _digits() -> "Dataset":
    """Return the 8 x 8 handwritten digits of Alpaydin and Kaynak, which scikit-learn ships."""
    import datasets
    from PIL import Image
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = [Image.fromarray((pixels * 255 / 16).astype(np.uint8)) for pixels in digits.images]
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=list("0123456789"))}
    columns = {"image": images, "label": digits.target.tolist()}
    return datasets.Dataset.from_dict(columns, datasets.Features(features))
