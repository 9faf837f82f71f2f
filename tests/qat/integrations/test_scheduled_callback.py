"""A plan's schedule inside a trainer."""

import pytest

import qat
import trainers
from qat import Plan


@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_the_callback_follows_a_schedule(lora, model_folder, tmp_path):
    from transformers import AutoModelForCausalLM

    plan = Plan([("layers", "mxfp8-training")], [{"at": 0.5, "set": {"grad": "none"}}])
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    trainer = trainers.sft(model, tmp_path, [trainers.callback(plan, stages=())], lora, max_steps=4)
    formats = []

    def record(mlp, args):
        layer = getattr(mlp.up_proj, "base_layer", mlp.up_proj)
        if mlp.training:
            formats.append(str(layer.spec.grad))

    model.model.layers[0].mlp.register_forward_pre_hook(record)
    trainer.train()
    assert formats[0] == "mxfp8e4m3:rceil" and formats.count("None") * 2 == len(formats)


def test_the_callback_refuses_a_change_of_the_forward_pass():
    with pytest.raises(ValueError, match="only the backward"):
        qat.QuantizationCallback(Plan([("layers", "int8")], [{"at": 1, "set": {"input": "int8"}}]))
