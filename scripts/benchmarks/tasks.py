"""What the stages win back on real models of other tasks, with `int4g32` weights.

    python scripts/benchmarks/tasks.py --folder scratch/ --speech SOUNDS/

The text is Python's own help topics. The images are crops of scikit-image's and scikit-learn's
sample photographs, which need those packages, or else the PNG files under `--images`, such as those
of Debian's tuxpaint-stamps-default. `--speech` is a folder of short recordings, such as those of
Debian's asterisk-core-sounds-en-wav. Held-out topics, photographs and recordings are other ones
than those that calibrate and train.
"""

import argparse
import importlib.resources
import json
import random
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from PIL import Image

import qat
from qat.cli.parsing import set_up_process
from qat.tasks.evaluation import distance

SETTINGS = {"weights": "int4g32", "calibration_tokens": 4096, "eval_windows": 8, "steps": 0}
MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "text"),
    "t5": ("google-t5/t5-small", "translation"),
    "bert": ("google-bert/bert-base-uncased", "text"),
    "resnet": ("microsoft/resnet-50", "images"),
    "vit": ("google/vit-base-patch16-224", "images"),
    "whisper": ("openai/whisper-tiny", "speech"),
}
PHOTOGRAPHS = {
    "skimage.data": "astronaut.png brick.png camera.png chelsea.png coffee.png coins.png grass.png "
    "gravel.png hubble_deep_field.jpg ihc.png moon.png motorcycle_left.png retina.jpg rocket.jpg",
    "sklearn.datasets.images": "china.jpg flower.jpg",
}
Rows = Sequence[dict[str, str]]


def paragraphs(prefix: str) -> Iterator[Rows]:
    """Yield the paragraphs of prose in each help topic."""
    seen = set()  # Some topics repeat others.
    for text in topics.values():
        rows = []
        for part in text.split("\n\n"):
            paragraph = " ".join(part.split())
            is_prose = 60 < len(paragraph) < 400 and paragraph[0].isupper() and paragraph[-1] == "."
            if is_prose and paragraph not in seen:
                seen.add(paragraph)
                rows.append({"text": prefix + paragraph})
        yield rows


def crops(folder: Path) -> Iterator[Rows]:
    """Yield 16 random squares of each sample photograph, which are written to `folder`."""
    sampler = random.Random(0)
    for package, names in PHOTOGRAPHS.items():
        for name in names.split():
            image = Image.open(str(importlib.resources.files(package) / name))
            rows = []
            for index in range(16):
                side = int(min(image.size) * sampler.uniform(0.3, 1))
                left = sampler.randint(0, image.width - side)
                top = sampler.randint(0, image.height - side)
                path = folder / f"{index}-{Path(name).stem}.png"
                image.crop((left, top, left + side, top + side)).save(path)
                rows.append({"image": path.name})
            yield rows


def pictures(source: Path, folder: Path) -> Iterator[Rows]:
    """Yield each large PNG file under `source`, which is laid on white and written to `folder`."""
    for index, file in enumerate(sorted(source.rglob("*.png"))):
        image = Image.open(file).convert("RGBA")
        if min(image.size) >= 150 and "mirror" not in file.stem:
            white = Image.new("RGBA", image.size, "white")
            Image.alpha_composite(white, image).convert("RGB").save(folder / f"{index}.png")
            yield [{"image": f"{index}.png"}]


def recordings(folder: Path) -> Iterator[Rows]:
    """Yield each recording of a few seconds."""
    for file in sorted(folder.resolve().glob("*.wav")):
        if 3e4 < file.stat().st_size < 2e5:
            yield [{"audio": str(file)}]


def groups_of(kind: str, folder: Path, args: argparse.Namespace) -> Iterator[Rows]:
    """Return the data of a kind, in groups of rows that are held out together or not at all."""
    if kind == "text":
        return paragraphs("")
    if kind == "translation":
        return paragraphs("translate English to German: ")
    if kind == "speech":
        return recordings(args.speech)
    if args.images:
        return pictures(args.images, folder)
    return crops(folder)


def write_data(groups: Iterator[Rows], folder: Path) -> dict[str, str]:
    """Write the groups, with every fourth held out, and return the settings that name the files."""
    parts: dict[str, list[dict[str, str]]] = {"data": [], "eval_data": []}
    for index, rows in enumerate(groups):
        if index % 4 == 3:
            parts["eval_data"] += rows
        else:
            parts["data"] += rows
    for name, part in parts.items():
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, part)))
    return {name: str(folder / f"{name}.jsonl") for name in parts}


def summary(metrics: dict[str, Any]) -> str:
    """Describe the distance to the float model after rounding and after each stage."""
    figure, before = distance(metrics["rounded"])
    _, after = distance(metrics["trained"])
    assert before and after is not None
    stages = []
    for name, figures in metrics["stages"].items():
        if "skipped" in figures:
            continue
        _, value = distance(figures)
        text = f"{name} {value:.3g}"
        if not figures["kept"]:
            text += " (undone)"
        stages.append(text)
    return f"{figure} {before:.3g}; {', '.join(stages)}; won back {1 - after / before:.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--speech", type=Path, default=Path("sounds"))
    parser.add_argument("--images", type=Path)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--set", type=json.loads, default={}, help="more settings, as JSON")
    args = parser.parse_args()
    set_up_process()
    for name in args.only:
        model, kind = MODELS[name]
        folder = args.folder / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        settings = dict(SETTINGS)
        if name == "vit":
            settings["calibration_tokens"] = 8192
        settings.update(args.set)

        start = time.perf_counter()
        data = write_data(groups_of(kind, folder, args), folder)
        metrics = qat.train(model=model, output=str(folder / "run"), **settings, **data)
        minutes = (time.perf_counter() - start) / 60
        print(f"{name}: {summary(metrics)} in {minutes:.1f} minutes", flush=True)


if __name__ == "__main__":
    main()
