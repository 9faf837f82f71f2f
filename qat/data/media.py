"""This module opens images and sound, given as files or as the cells of a data set."""

import io
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray

from qat.data.discovery import local_path

if TYPE_CHECKING:
    from PIL.Image import Image

Medium = Literal["image", "audio"]
SUFFIXES: dict[Medium, tuple[str, ...]] = {
    "image": (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"),
    "audio": (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff"),
}
COLUMNS: dict[Medium, tuple[str, ...]] = {
    "image": ("image", "images", "img", "file_name", "file_names"),
    "audio": ("audio", "file_name", "file", "path"),
}


def located(cell: object, folder: Path) -> object:
    """Return the bytes that a cell holds, or the path that it names, which must be a file."""
    path = path_in(cell, folder)
    if path is None:
        return _unwrapped(cell)
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    return path


def path_in(cell: object, folder: Path) -> Path | None:
    """Return the path that a cell names, if any. A relative one starts at `folder`."""
    value = _unwrapped(cell)
    if isinstance(value, str | Path):
        return folder / local_path(str(value))
    return None


def open_image(source: object) -> "Image":
    """Return an image, a file or its bytes as an upright RGB image."""
    with _explaining_errors(source, "an image", library="pillow"):
        from PIL import Image, ImageOps

        image = source
        if not isinstance(image, Image.Image):
            image = Image.open(_as_file(source))
        return ImageOps.exif_transpose(image).convert("RGB")


def open_audio(source: object, rate: int) -> NDArray[np.float32]:
    """Return a file or its bytes as one channel of sound, with `rate` samples a second."""
    from scipy.signal import resample_poly

    with _explaining_errors(source, "sound", library="soundfile"):
        import soundfile

        samples, file_rate = soundfile.read(_as_file(source), dtype="float32", always_2d=True)
    if not len(samples):
        raise ValueError("this sound is empty")
    divisor = math.gcd(rate, file_rate)
    resampled = resample_poly(samples.mean(1), up=rate // divisor, down=file_rate // divisor)
    return np.asarray(resampled, np.float32)


def _unwrapped(cell: object) -> object:
    """Return the bytes or else the path in a cell of `datasets`, and any other cell as it is."""
    if isinstance(cell, Mapping):
        return cell.get("bytes") or cell.get("path")
    return cell


def _as_file(source: object) -> Path | io.BytesIO:
    if isinstance(source, Path):
        return source
    if isinstance(source, bytes):
        return io.BytesIO(source)
    raise ValueError(f"expected a file's name or its bytes, not {type(source).__name__}")


@contextmanager
def _explaining_errors(source: object, kind: str, library: str) -> Iterator[None]:
    """Turn a missing library or an unreadable file into a message for the user."""
    try:
        yield
    except ImportError:
        raise ValueError(f"reading {kind} needs a library; run: pip install {library}") from None
    except (OSError, RuntimeError) as error:
        name = "this"
        if isinstance(source, Path):
            name = str(source)
        raise ValueError(f"{name} cannot be read as {kind}: {error}") from error
