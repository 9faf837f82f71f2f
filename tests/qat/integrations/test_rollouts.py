"""GRPO rewards the answers of the model that ships."""

import pytest
import torch
from transformers import TrainerCallback

import qat
import tiny
from qat import LayerSpec
from qat.layers import core
from trainers import callback, grpo

GREEDY = {"generation_kwargs": {"do_sample": False}}


def by_tokens(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


@pytest.mark.parametrize("lora", [None, {"use_dora": True}], ids=["whole", "dora"])
def test_the_export_has_the_likelihoods_that_grpo_trains(lora, model_folder, tmp_path):
    ours = callback("q4_0", export="packed", calibration_tokens=64)
    trainer = grpo(str(model_folder), tmp_path, [ours], by_tokens, lora, as_chats=True, beta=0.1)
    trainer.train()
    assert trainer.state.log_history[-1]["train_loss"] != 0
    ids = tiny.ids()
    with torch.no_grad():
        seen = trainer.model.eval()(input_ids=ids, labels=ids, fused_lm_head=True).log_probs
        shipped = qat.load(tmp_path / "packed")(ids).logits.log_softmax(-1)
    tiny.close(seen, shipped[:, :-1].gather(-1, ids[:, 1:, None])[..., 0])


@pytest.mark.parametrize("lora", [None, {}], ids=["whole", "lora"])
def test_rollouts_are_those_of_an_export_at_that_step(lora, model_folder, tokenizer, tmp_path):
    class Shipping(TrainerCallback):
        def on_step_begin(self, *_, model, **__):
            qat.export(model, tmp_path / "now", overwrite=True)

    def reward(prompts, completion_ids, **_):
        shipped = qat.load(tmp_path / "now")
        for prompt, answer in zip(prompts, completion_ids, strict=True):
            ids = torch.tensor([tokenizer(prompt)["input_ids"] + answer])
            steps = slice(-len(answer) - 1, -1)
            assert shipped(ids).logits[0, steps].argmax(-1).tolist() == answer
            float_agrees.append(in_float(ids).logits[0, steps].argmax(-1).tolist() == answer)
        return [float(index % 2) for index in range(len(prompts))]

    in_float, float_agrees = tiny.model(), []
    callbacks = [callback(LayerSpec("int3g32"), calibration_tokens=64), Shipping()]
    grpo(str(model_folder), tmp_path, callbacks, reward, lora, **GREEDY).train()
    assert len(float_agrees) == 8 and not all(float_agrees)


@pytest.mark.parametrize("lora", [None, {}], ids=["whole", "lora"])
def test_a_rollout_rounds_each_weight_once(lora, model_folder, tmp_path, monkeypatch):
    class Sampling(TrainerCallback):
        def on_step_end(self, *_, model, **__):
            before = {name: value.clone() for name, value in model.state_dict().items()}
            expected = tiny.logits(model.eval())[:, -1]
            cast = core.cast_weight
            monkeypatch.setattr(core, "cast_weight", lambda *a: casts.append(1) or cast(*a))
            options = {"output_logits": True, "return_dict_in_generate": True, "use_cache": True}
            output = model.generate(tiny.ids(), min_new_tokens=5, max_new_tokens=5, **options)
            tiny.close(output.logits[0], expected)
            tiny.same(model.state_dict(), before)

    casts = []
    callbacks = [callback(LayerSpec("int4g32"), stages=()), Sampling()]
    trainer = grpo(str(model_folder), tmp_path, callbacks, by_tokens, lora, max_steps=1)
    trainer.train()
    assert len(casts) == 14


@pytest.mark.parametrize(
    "options",
    [
        {"use_vllm": True},
        {"use_transformers_continuous_batching": True},
        {"sync_ref_model": True, "beta": 0.1},
        {"cast_lm_head_to_fp32": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_would_reward_another_model_is_refused(options, model_folder, tmp_path):
    with pytest.raises(ValueError, match=next(iter(options))):
        grpo(str(model_folder), tmp_path, [callback("q4_0")], by_tokens, **options)
