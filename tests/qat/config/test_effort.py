"""What `--effort` chooses, and the model's own text in the data."""

import json
import shlex
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import qat
import tiny
from qat.config.effort import Effort
from qat.config.machine import Machine
from qat.config.settings import TrainSettings
from qat.data.mixing import for_sampling


def chosen(can_hold=True, widths=(64, 128), **given):
    model = tiny.model(hidden_size=widths[0], intermediate_size=widths[1])
    settings = TrainSettings.checked(given)
    qat.prepare(model, qat.LayerSpec(settings.weights, settings.inputs))
    return Effort(model, Machine(torch.device("cpu"), 2**30), can_hold).choose(settings)


def on_a_gpu(layers=32, processes=1, data_tokens=None, **given):
    """What a Llama with the widths of the 8B one gets."""
    with torch.device("meta"):
        sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
        model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=layers))
    qat.prepare(model, "int4g32")
    settings = TrainSettings.checked(given)
    machine = Machine(torch.device("cuda"), 2**36, processes)
    choices = Effort(model, machine, True, data_tokens).choose(settings)
    return settings.model_copy(update=choices)


def tokens_of(settings):
    return settings.steps * settings.batch_size * settings.seq_len


def test_a_gpu_trains_on_millions_of_fresh_tokens_in_large_batches():
    settings = on_a_gpu()
    assert tokens_of(settings) == settings.sample_tokens == 2**24
    assert (settings.batch_size, settings.seq_len, settings.eval_windows) == (8, 1024, 256)
    assert settings.fisher_tokens > 0
    assert tokens_of(on_a_gpu(effort="fast")) < 2**24 < tokens_of(on_a_gpu(effort="best"))
    assert tokens_of(on_a_gpu(layers=128)) < 2**23
    several = on_a_gpu(layers=128, processes=6)
    assert tokens_of(several) == pytest.approx(2**24, rel=0.01) and several.batch_size % 6 == 0
    given = on_a_gpu(steps=10)
    assert (given.steps, given.batch_size, given.seq_len) == (10, 2, 256)


def test_small_data_is_eked_out_with_samples_and_not_repeated_without_end():
    settings = on_a_gpu(data="text", data_tokens=100_000)
    assert settings.mix == 0.75
    assert tokens_of(settings) * (1 - settings.mix) == pytest.approx(400_000, rel=0.01)
    assert on_a_gpu(data="text", data_tokens=10**9).mix == 0.25


@pytest.mark.parametrize(
    "text, tokens", [("20M", 2e7), ("1.5b", 1.5e9), ("500k", 5e5), ("1e6", 1e6)]
)
def test_train_tokens_set_the_length(text, tokens):
    assert tokens_of(on_a_gpu(train_tokens=text)) == pytest.approx(tokens, rel=0.01)


def test_effort_follows_the_model_and_the_format_and_leaves_what_is_given():
    levels = [chosen(effort=level) for level in ("fast", "balanced", "best")]
    for name in ("calibration_tokens", "steps", "fisher_tokens"):
        assert all(a.get(name, 0) < b[name] for a, b in pairwise(levels))
    assert chosen(widths=(64, 1024))["calibration_tokens"] > levels[0]["calibration_tokens"]
    assert chosen(weights="int2g64")["steps"] > chosen(inputs="nvfp4")["steps"] > levels[0]["steps"]
    assert chosen(steps=48, calibration_tokens=50_000) == {
        "effort": "fast",
        "sample_tokens": 50_000,
    }
    assert "mix" not in levels[0] and chosen(data="text")["mix"] > 0
    tuning = chosen(data="text", finetune=True)
    assert tuning["mix"] > 0 and tuning["qat_steps"] == levels[0]["steps"] and "steps" not in tuning
    for other in ({"can_hold": False}, {"retain": 1}, {"loss": "labels"}):
        assert "mix" not in chosen(data="text", **other)


def test_own_text_takes_its_share_and_what_is_held_out_stays_so(run_settings):
    given = run_settings | {"mix": 0.25, "sample_tokens": 1024}
    reader = tiny.reader(given)
    plain, splits = tiny.reader(run_settings).split(), reader.split()
    assert for_sampling(reader.options).sample_tokens == 256
    own = {tuple(row) for row in reader.sampled.tolist()}

    def rows(batches):
        return [tuple(row) for batch in batches for row in batch["input_ids"].tolist()]

    trained = rows([splits.examples.batch(splits.order.take(0, splits.order.size))])
    for used in (trained, rows(splits.calibration)):
        assert sum(row in own for row in used) / len(used) == pytest.approx(0.25, abs=0.01)
        assert not set(used) & set(rows([*splits.synthetic_validation, *splits.validation]))
    assert set(rows(splits.synthetic_validation)) <= own and rows(splits.evaluation) == rows(
        plain.evaluation
    )


def test_mixing_keeps_skill_on_other_text_and_the_command_repeats_the_run(run_settings, tmp_path):
    (narrow := tmp_path / "narrow.txt").write_text("The heron sold the nets. " * 900)
    given = run_settings | {"data": str(narrow), "weights": "int3g32", "calibration_tokens": 2048}
    mixed = qat.train(**given | {"mix": 0.5})
    qat.train(**given | {"output": str(tmp_path / "plain")})
    plain, broad = (
        qat.evaluate(qat.load(folder), tiny.batches(), tiny.model()).kl
        for folder in (tmp_path / "plain", given["output"])
    )
    assert broad < 0.9 * plain
    found = mixed["trained"]
    assert found["validation"] == pytest.approx((found["kl"] + found["kl_own_text"]) / 2)
    assert "KL on general text" in Path(given["output"], "report.html").read_text()
    words = shlex.split(mixed["about"]["command"])[1:]
    assert qat.main([*words, f"--output={tmp_path / 'again'}"]) == 0
    assert json.loads((tmp_path / "again/metrics.json").read_text())["losses"] == mixed["losses"]


@pytest.mark.parametrize("other", [{"data": None}, {"retain": 1}, {"loss": "labels"}])
def test_a_mix_that_would_mean_nothing_is_refused(other, run_settings):
    with pytest.raises(ValueError, match="--mix"):
        qat.train(**run_settings | {"mix": 0.2} | other)
