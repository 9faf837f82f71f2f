"""Work files that a crash of the machine has damaged are found, and made again."""

import shutil
from pathlib import Path

import pytest

import qat
from qat.pipeline.managed import Managed
from tiny import same


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def zero_the_end(path):
    """A header that survives makes the file open as if nothing had happened."""
    contents = path.read_bytes()
    kept = len(contents) * 2 // 3
    path.write_bytes(contents[:kept] + bytes(len(contents) - kept))


@pytest.fixture(scope="module")
def runs(model_folder, text_file, tmp_path_factory):
    """One run that was never broken, and the same one stopped at three moments."""
    folder = tmp_path_factory.mktemp("runs")
    given = {"model": str(model_folder), "data": str(text_file), "weights": "int3g32"}
    given |= {"finetune": True, "steps": 2, "qat_steps": 2, "stages": "gptq,train", "mix": 0.5}
    given |= {"seq_len": 16, "calibration_tokens": 128, "sample_tokens": 128, "eval_windows": 2}
    given |= {"mixed_precision": "no"}
    qat.train(**given, output=folder / "whole")
    with pytest.raises(qat.Stopped):
        qat.train(**given, output=folder / "tuning", stop_after=1)
    commit, blocks = Managed.commit, []

    def die_in_the_second_block(*arguments):
        if blocks:
            raise SystemExit
        blocks.append(commit(*arguments))

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Managed, "commit", die_in_the_second_block)
        qat.train(output=shutil.copytree(folder / "tuning", folder / "stage"), resume=True)
    shutil.copytree(folder / "stage", folder / "training")
    with pytest.raises(qat.Stopped):
        qat.train(output=folder / "training", resume=True, stop_after=3)
    return folder


@pytest.mark.parametrize(
    "moment, pattern, damage",
    [
        ("tuning", "work/tune/step-1/*.distcp", zero_the_end),
        ("stage", "work/initialise/block-0.*", zero_the_end),
        ("stage", "work/stages.json", cut_short),
        ("training", "work/samples.safetensors", zero_the_end),
        ("training", "tuned/model.safetensors", zero_the_end),
        ("training", "work/tuning.json", cut_short),
        ("training", "work/initialise/stage.safetensors", zero_the_end),
        ("training", "work/teacher/rows-*", zero_the_end),
        ("training", "work/step-1/*.distcp", Path.unlink),
    ],
)
def test_a_damaged_file_is_made_again(moment, pattern, damage, runs, tmp_path, caplog):
    folder = shutil.copytree(runs / moment, tmp_path / "run")
    (path,) = folder.glob(pattern)
    damage(path)
    qat.train(output=folder, resume=True)
    assert f"{path} is damaged" in caplog.text
    same(qat.load(folder).state_dict(), qat.load(runs / "whole").state_dict())


def test_a_replaced_tuned_model_is_no_reference(runs, tmp_path, capsys):
    folder = shutil.copytree(runs / "whole", tmp_path / "run")
    (folder / "tuned/README.md").write_text("My own card")
    assert qat.main(["eval", str(folder)]) == 0
    zero_the_end(folder / "tuned/model.safetensors")
    assert qat.main(["eval", str(folder)]) == 1
    assert "has changed since the run" in capsys.readouterr().err
