"""Folders of images are read locally, and what is not read is counted."""

import datasets
import pytest
from PIL import Image

from qat.data.images import read_images
from qat.data.rows import read_examples
from qat.data.sources import Source


def save_images(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(folder / name)


def test_a_folder_is_read_as_datasets_reads_it_but_is_not_reported(tmp_path, monkeypatch):
    names = [f"{split}/{bird}/1.png" for split in ("train", "test") for bird in ("gull", "tern")]
    save_images(tmp_path, *names, "train/tern/2.png")
    reported = []
    monkeypatch.setattr(datasets.load, "increase_load_count", reported.append)

    train, held_out, classes = read_images(str(tmp_path), seed=0)
    assert not reported

    expected = datasets.load_dataset("imagefolder", data_dir=str(tmp_path), drop_labels=False)
    assert classes == expected["train"].features["label"].names == ["gull", "tern"]
    for images, split in ((train, "train"), (held_out, "test")):
        rows = expected[split].cast_column("image", datasets.Image(decode=False))
        assert list(images.rows) == list(rows)


def test_a_folder_without_images_is_named(tmp_path):
    with pytest.raises(ValueError, match="is not an image folder"):
        read_images(str(tmp_path), seed=0)


def test_images_that_no_table_names_are_counted(tmp_path):
    save_images(tmp_path, "a.png", "more/b.png", "more/c.png")
    (tmp_path / "metadata.csv").write_text("file_name,text\na.png,A gull\n./more/b.png,A tern\n")
    source = Source(str(tmp_path))
    assert len(read_examples(source, "image", {"text"}, count=10)) == 2
    assert source.left_out == {"image files that no table names": 1}
