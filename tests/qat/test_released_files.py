"""Files that a release wrote keep opening. Add to `released/` for each new version; change none."""

from pathlib import Path

import pytest
import transformers
from safetensors.torch import load_file

import qat
from tiny import close

FILES = Path(__file__).with_name("released")


@pytest.mark.parametrize(
    "name, load",
    [
        ("model-1", qat.load),
        ("packed-1", qat.load),
        ("packed-1", transformers.AutoModelForCausalLM.from_pretrained),
    ],
)
def test_models(name, load):
    expected = load_file(FILES / "outputs.safetensors")
    close(load(FILES / name)(expected["input_ids"]).logits, expected["logits"])


def test_plans_and_calibrations():
    config = transformers.AutoConfig.from_pretrained(FILES / "model-1")
    net, name = transformers.AutoModelForCausalLM.from_config(config), "model.layers.0.mlp.up_proj"
    assert qat.prepare(net, FILES / "plan-1.json").changed[name] == qat.LayerSpec("hif4")
    qat.replace_linear_mixfp(net, "mxfp4", "mxfp8", 0.5, errors=FILES / "ranking-1.json")
    qat.replace_sparse_quant_linear(net, "mxfp8", calibration_dict=FILES / "sparsity-1.json")
    assert net.get_submodule(name).sparse_ratio == 0.25
