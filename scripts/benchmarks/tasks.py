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
    seen: set[str] = set()  # some topics repeat others
    for text in topics.values():
        found = dict.fromkeys(" ".join(part.split()) for part in text.split("\n\n"))
        prose = [p for p in found if 60 < len(p) < 400 and p[0].isupper() and p[-1] == "."]
        yield [{"text": prefix + p} for p in prose if p not in seen]
        seen.update(prose)


def crops(folder: Path) -> Iterator[Rows]:
    draw = random.Random(0)
    for package, names in PHOTOGRAPHS.items():
        for name in names.split():
            image, rows = Image.open(str(importlib.resources.files(package) / name)), []
            for index in range(16):
                side = int(min(image.size) * draw.uniform(0.3, 1))
                left, top = (draw.randint(0, length - side) for length in image.size)
                path = folder / f"{index}-{Path(name).stem}.png"
                image.crop((left, top, left + side, top + side)).save(path)
                rows.append({"image": path.name})
            yield rows


def pictures(source: Path, folder: Path) -> Iterator[Rows]:
    """Cut-outs are laid on white."""
    for index, file in enumerate(sorted(source.rglob("*.png"))):
        image = Image.open(file).convert("RGBA")
        if min(image.size) >= 150 and "mirror" not in file.stem:
            white = Image.new("RGBA", image.size, "white")
            Image.alpha_composite(white, image).convert("RGB").save(folder / f"{index}.png")
            yield [{"image": f"{index}.png"}]


def recordings(folder: Path) -> Iterator[Rows]:
    files = sorted(folder.resolve().glob("*.wav"))
    return ([{"audio": str(file)}] for file in files if 3e4 < file.stat().st_size < 2e5)


def divide(groups: Iterator[Rows], folder: Path) -> dict[str, str]:
    """Every fourth group is held out."""
    parts: dict[str, list[dict[str, str]]] = {"data": [], "eval_data": []}
    for index, rows in enumerate(groups):
        parts["eval_data" if index % 4 == 3 else "data"] += rows
    for name, found in parts.items():
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, found)))
    return {name: str(folder / f"{name}.jsonl") for name in parts}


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
        (model, kind), folder = MODELS[name], args.folder / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        groups = {
            "text": paragraphs(""),
            "translation": paragraphs("translate English to German: "),
            "images": pictures(args.images, folder) if args.images else crops(folder),
            "speech": recordings(args.speech),
        }
        settings = SETTINGS | ({"calibration_tokens": 8192} if name == "vit" else {}) | args.set
        start, data = time.perf_counter(), divide(groups[kind], folder)
        metrics = qat.train(model=model, output=str(folder / "run"), **settings, **data)
        (figure, before), (_, after) = distance(metrics["rounded"]), distance(metrics["trained"])
        assert before and after is not None
        stages = [
            f"{stage} {distance(found)[1]:.3g}{'' if found['kept'] else ' (undone)'}"
            for stage, found in metrics["stages"].items()
            if "kept" in found
        ]
        print(
            f"{name}: {figure} {before:.3g}; {', '.join(stages)}; won back {1 - after / before:.0%}"
            f" in {(time.perf_counter() - start) / 60:.1f} minutes",
            flush=True,
        )


if __name__ == "__main__":
    main()
