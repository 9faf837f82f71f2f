"""The notebooks in `examples/` run from top to bottom, on a tiny model."""

import logging
import re
from pathlib import Path

import pytest

import qat
import tiny

EXAMPLES = Path(__file__).parents[1] / "examples"
SHORT = {"seq_len": 64, "calibration_tokens": 256, "sample_tokens": 512, "eval_windows": 2}


@pytest.fixture
def run_notebook(model_folder, tmp_path, monkeypatch, caplog):
    """Runs the cells, with other values after the one that is tagged as the parameters."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)
    caplog.set_level("INFO", "qat")  # This puts the logger's level back afterwards.

    def run(name, **parameters):
        scope = {"__name__": "notebook"}
        for cell in re.split(r"^(?=# %%)", (EXAMPLES / name).read_text(), flags=re.MULTILINE):
            exec(cell, scope)
            if cell.startswith('# %% tags=["parameters"]'):
                assert parameters.keys() <= scope.keys()
                scope |= {"MODEL": str(model_folder)} | parameters
        return scope

    return run


def test_from_chats_to_gguf(run_notebook, capsys):
    gguf = pytest.importorskip("gguf")
    scope = run_notebook("chats_to_gguf.py", SETTINGS={"steps": 6, "qat_steps": 2, "mix": 0})
    assert "[[Arr, that be 2, matey!<eos>]]" in capsys.readouterr().out
    assert scope["metrics"]["trained"]["perplexity"] < scope["metrics"]["source"]["perplexity"]
    tensors = gguf.GGUFReader(scope["gguf_file"]).tensors
    assert {tensor.tensor_type.name for tensor in tensors} == {"IQ4_NL", "Q8_0", "F32"}


def test_from_the_hub_to_vllm(run_notebook, capsys):
    pytest.importorskip("compressed_tensors")
    scope = run_notebook("hub_to_vllm.py", SETTINGS=SHORT | {"steps": 2})
    assert scope["metrics"]["trained"]["kl"] < scope["metrics"]["rounded"]["kl"]
    assert "matches" in capsys.readouterr().out


def test_comparing_formats(run_notebook):
    scope = run_notebook("compare_formats.py", SETTINGS=SHORT, FORMATS=["int2g32", "w8a8", "nvfp4"])
    assert scope["best"] == ["w8a8", "nvfp4"]
    assert Path(scope["OUTPUT"], "trained.html").stat().st_size
    assert tiny.logits(qat.load(scope["folders"][1])).isfinite().all()
