"""Images and sound, as files or as the cells of a data set."""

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
    """The bytes of a file, or its checked path, which may be relative to `folder`."""
    if isinstance(cell, Mapping):
        cell = cell.get("bytes") or cell.get("path")
    if not isinstance(cell, str | Path):
        return cell
    path = folder / local_path(str(cell))
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    return path


def open_image(given: object) -> "Image":
    """In RGB, and upright."""
    with _opening(given, "an image", "pillow"):
        from PIL import Image, ImageOps

        image = given if isinstance(given, Image.Image) else Image.open(_file(given))
        return ImageOps.exif_transpose(image).convert("RGB")


def open_audio(given: object, rate: int) -> NDArray[np.float32]:
    """One channel, with `rate` samples a second."""
    from scipy.signal import resample_poly

    with _opening(given, "sound", "soundfile"):
        import soundfile

        samples, own = soundfile.read(_file(given), dtype="float32", always_2d=True)
    if not len(samples):
        raise ValueError("this sound is empty")
    common = math.gcd(rate, own)
    return np.float32(resample_poly(samples.mean(1), rate // common, own // common))  # type: ignore[return-value]


def _file(given: object) -> Path | io.BytesIO:
    if not isinstance(given, Path | bytes):
        raise ValueError(f"expected a file's name or its bytes, not {type(given).__name__}")
    return io.BytesIO(given) if isinstance(given, bytes) else given


@contextmanager
def _opening(given: object, kind: str, library: str) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise ValueError(f"reading {kind} needs a library; run: pip install {library}") from None
    except (OSError, RuntimeError) as error:
        name = given if isinstance(given, Path) else "this"
        raise ValueError(f"{name} cannot be read as {kind}: {error}") from error
