"""What a run does not change reaches its exports as the source had it."""

import json
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import census
import qat
import tiny

SIDE = {"LICENSE": "Ours.", "preprocessor_config.json": "{}"}
CODE = """
from transformers import LlamaForCausalLM

class Doubled(LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = 2 * output.logits
        return output
"""


@pytest.fixture
def source(tmp_path, tokenizer):
    folder = tmp_path / "source"
    census.build("deepseek_v3").bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    tensors |= {name: torch.rand(4) for name in tensors if name.endswith("correction_bias")}
    tensors["mtp.layers.0.fc.weight"] = torch.rand(8, 8).half()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for name, text in SIDE.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder, tensors


@pytest.mark.parametrize("target", ["packed", "compressed-tensors"])
def test_tensors_and_side_files(target, source, run_settings, tmp_path):
    folder, tensors = source
    given = {"model": str(folder), "weights": "int4g32", "steps": 2}
    qat.train(**run_settings | given, exclude="experts" if target != "packed" else None)
    folder.rename(tmp_path / "gone")
    assert (
        qat.main(
            [
                "export",
                run_settings["output"],
                "--format",
                target,
                "--output",
                str(tmp_path / "out"),
            ]
        )
        == 0
    )
    found = load_file(tmp_path / "out/model.safetensors")
    resting = ("mtp.", "correction_bias", "embed_tokens", "lm_head")
    for name in (name for name in tensors if any(part in name for part in resting)):
        tiny.same(found[name], tensors[name])
    routers = [name for name in tensors if name.endswith("mlp.gate.weight")]
    assert routers and all(found[name].dtype == torch.bfloat16 for name in routers)
    assert all((tmp_path / "out" / name).read_text() == text for name, text in SIDE.items())
    reopened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    expected = census.logits(qat.load(run_settings["output"]))
    assert (census.logits(reopened).float() - expected).norm() < 0.1 * expected.norm()


def test_remote_code_reopens_as_itself(
    run_settings, model_folder, tokenizer, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.setattr(sys, "path", sys.path.copy())
    net, folder = tiny.model(), tmp_path / "source"
    net.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "doubled.py").write_text(CODE)
    config = json.loads((folder / "config.json").read_text())
    config |= {
        "auto_map": {"AutoModelForCausalLM": "doubled.Doubled"},
        "architectures": ["Doubled"],
    }
    (folder / "config.json").write_text(json.dumps(config))
    given = {"model": str(folder), "weights": "int8", "stages": "rtn", "export": "packed"}
    qat.train(**run_settings | given, trust_remote_code=True)
    with pytest.raises(ValueError, match="trust"):
        qat.load(run_settings["output"])
    packed = tmp_path / "run/packed"
    for reopened in (
        qat.load(run_settings["output"], trust_remote_code=True),
        qat.load(packed, trust_remote_code=True),
        transformers.AutoModelForCausalLM.from_pretrained(packed, trust_remote_code=True),
    ):
        tiny.close(tiny.logits(reopened), 2 * tiny.logits(net), 0.05)
