"""A folder or a glob means the user's data, and nothing that a run or an export wrote."""

import shutil
from pathlib import Path

import datasets
import pytest
from PIL import Image

import qat
from qat.data.images import read_images
from qat.data.rows import read_examples
from qat.data.sources import Source

RELEASED = Path(__file__).parents[1] / "released"


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text('{"text": "A heron"}\n')


def files_of(name):
    return [str(path) for path in Source(name).files()]


@pytest.fixture
def project(model_folder, tmp_path, monkeypatch):
    """A working folder after some days of use."""
    write(tmp_path, "a.json", "more/b.json", "more/run.json", "runs/c.json")
    write(tmp_path, ".git/d.json", "env/pyvenv.cfg", "env/e.json", "lora/adapter_config.json")
    write(tmp_path, "m.gguf", "m.gguf.md", "Modelfile")
    shutil.copytree(model_folder, tmp_path / "models/base")
    shutil.copytree(RELEASED / "packed-1", tmp_path / "export")
    for run in ("finished", "stopped-in-training"):
        shutil.copytree(RELEASED / "runs-1" / run, tmp_path / "runs" / run)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", [".", "**/*", "./**/*.json"])
def test_runs_models_and_exports_are_no_data(name, project):
    assert files_of(name) == ["a.json", "more/b.json", "more/run.json", "runs/c.json"]
    source = Source(name)
    assert len(list(source.read({"text"}))) == 4
    assert source.left_out["folders of runs"] == 2
    assert source.left_out["folders of models and exports"] == 3


@pytest.mark.parametrize("name", ["models/base", "models/base/*"])
def test_data_beside_a_models_files_is_read_without_them(name, project):
    with pytest.raises(ValueError, match="holds no data, only files of models"):
        files_of(name)
    write(project, "models/base/train.jsonl")
    assert files_of(name) == ["models/base/train.jsonl"]


def test_what_is_named_outright(project):
    assert files_of(".git") == files_of(".git/*") == [".git/d.json"]
    assert files_of("runs/finished/metrics.json") == ["runs/finished/metrics.json"]
    with pytest.raises(ValueError, match="folder of a run"):
        files_of("runs/finished")


def test_a_run_inside_its_data_folder_resumes(run_settings, text_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(text_file, tmp_path)
    settings = run_settings | {"data": ".", "steps": 2, "stages": "train"}
    whole = qat.train(**settings | {"output": "runs/whole", "export": "packed"})
    with pytest.raises(qat.Stopped):
        qat.train(**settings | {"output": "runs/parts"}, stop_after=1)
    assert qat.train(output="runs/parts", resume=True)["losses"] == whole["losses"]


def test_linked_folders_are_read_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, "data/a.json", "far/b.json")
    for link, target in (("far", "far"), ("twin", "far"), ("loop", "data"), ("gone", "gone")):
        (tmp_path / "data" / link).symlink_to(tmp_path / target)
    source = Source("data")
    assert [row.origin for row in source.read({"text"})] == ["data/a.json", "data/far/b.json"]
    assert source.left_out.total() == 3


def test_a_saved_data_set_among_other_files(tmp_path):
    rows = [{"text": "One"}, {"text": "Two"}]
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": row["text"] + "!"})
    write(tmp_path, "state.json")
    read_rows = [row.values for row in Source(str(tmp_path)).read({"text"})]
    assert read_rows == [*rows, {"text": "A heron"}]


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write(tmp_path, "data/a.json")
    for name in ("~/data", "~/data/a.json", "~/data/*.json"):
        assert files_of(name) == [str(tmp_path / "data/a.json")]
    with pytest.raises(ValueError, match="no such file"):
        files_of("~nobody-of-this-name/data")

    for index in range(10):
        (tmp_path / f"photos/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(tmp_path / f"photos/{index % 2}/{index}.png")
    assert read_images("~/photos", seed=0)[2] == ["0", "1"]
    write(tmp_path, "photos/0/notes.txt")
    source = Source("~/photos/0")
    assert [example.cells for example in read_examples(source, "image", (), 9)] == [{}] * 5
    assert source.left_out == {"files that hold no image": 1}
