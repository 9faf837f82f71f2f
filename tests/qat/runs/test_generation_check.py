"""Judging a quantized model by what it writes."""

import copy
import json
from types import SimpleNamespace

import pytest
import torch

import qat
import tiny
from qat.pipeline.managed import placement_for_reading
from qat.reports.generation import generation_sentences, generation_table
from qat.runs import generation_check
from qat.runs.generation_check import Exam, choose_exam, is_looping, judge_generation
from qat.tasks.causal_lm import CausalLM
from qat.tasks.writing import Prompt

END = 0
PROMPTS = [Prompt({"input_ids": torch.arange(90, 101 + extra)[None]}, "") for extra in range(8)]


def counting(after_120):
    """A model that counts upwards, and after the token 120 writes `after_120`."""
    net = tiny.model(hidden_size=tiny.VOCABULARY, num_hidden_layers=1, tie_word_embeddings=False)
    following = (torch.arange(tiny.VOCABULARY) + 1) % tiny.VOCABULARY
    following[120] = after_120
    with torch.no_grad():
        for parameter in net.model.layers.parameters():
            parameter.zero_()
        net.model.norm.weight.fill_(0.5)
        net.model.embed_tokens.weight.copy_(torch.eye(tiny.VOCABULARY))
        net.lm_head.weight.copy_(torch.eye(tiny.VOCABULARY)[following].T)
    return net


def judged(quantized, tokenizer, reference=None):
    models = {"float": reference or counting(END), "quantized": quantized}
    placement = placement_for_reading(torch.device("cpu"))
    return judge_generation(models, tokenizer, CausalLM(), placement, Exam(PROMPTS, 60, True))


@pytest.mark.parametrize(("after_120", "ending"), [(121, "ran_long"), (115, "looped")])
def test_a_model_that_never_stops_is_noticed(after_120, ending, tokenizer):
    figures = judged(counting(after_120), tokenizer).figures
    none = {"ended": 0, "looped": 0, "ran_long": 0}
    assert figures["models"]["float"] == none | {"ended": 1, "mean_tokens": 17.5}
    assert figures["models"]["quantized"] == none | {ending: 1, "mean_tokens": 60}
    assert figures["stops_less"] and figures["kl"] > 0.1
    assert "fails to stop" in generation_sentences(figures)[-1]
    assert generation_table(figures, {})[1][0] == ["float", "100%", "0%", "0%", "18"]


def test_a_faithful_model_passes(tokenizer):
    figures = judged(counting(END), tokenizer).figures
    assert figures["models"]["quantized"] == figures["models"]["float"]
    assert not figures["stops_less"] and figures["kl"] == pytest.approx(0, abs=1e-6)
    assert "fails to stop" not in " ".join(generation_sentences(figures))


def test_the_kl_is_on_the_quantized_models_answers_in_any_batches(tokenizer, monkeypatch):
    reference = tiny.model()
    quantized = copy.deepcopy(reference)
    quantized.model.layers[0].mlp.down_proj.weight.data *= 1.5
    judgement = judged(quantized, tokenizer, reference)
    divergences = []
    for answer in judgement.answers["quantized"]:
        ids = torch.tensor([answer.prompt + answer.tokens])
        p, q = (
            tiny.logits(net, ids)[0, len(answer.prompt) - 1 : -1].detach().log_softmax(-1)
            for net in (reference, quantized)
        )
        assert q.argmax(-1).tolist() == answer.tokens
        divergences.append((p.exp() * (p - q)).sum(-1))
    assert judgement.figures["kl"] == pytest.approx(float(torch.cat(divergences).mean()), rel=1e-3)
    monkeypatch.setattr(generation_check, "rows_at_once", lambda *_, **__: 3)
    assert judged(quantized, tokenizer, reference).answers == judgement.answers


def test_only_a_text_that_ends_in_repetition_loops():
    fresh = list(range(200))
    assert is_looping(fresh + [1, 2, 3] * 30) and is_looping(fresh[:50] * 2)
    assert not is_looping(fresh) and not is_looping([1, 2, 3] * 30 + fresh) and not is_looping([1])


def test_the_exam_follows_the_device(run_settings, monkeypatch):
    reader = tiny.reader(run_settings | {"eval_windows": 16})
    arguments = reader.source.model, reader.source.processor
    splits = reader.split()
    monkeypatch.setattr(generation_check, "affordable_tokens", lambda *_: 256)
    small = choose_exam(*arguments, reader.placement, splits)
    assert (len(small.prompts), small.tokens, small.are_questions) == (8, 32, False)
    large = choose_exam(*arguments, SimpleNamespace(device=torch.device("cuda")), splits)
    assert (len(large.prompts), large.tokens, large.are_questions) == (64, 1024, True)
    assert all(prompt.text.endswith("[assistant]") for prompt in large.prompts)


def test_a_run_reports_the_figures(run_settings, tmp_path, capsys):
    given = run_settings | {"stages": "rtn", "weights": "int3g32"}
    assert qat.main(["train", *(f"--{name}={value}" for name, value in given.items())]) == 0
    figures = json.loads((tmp_path / "run/metrics.json").read_text())["generation"]
    assert list(figures["models"]) == ["float", "quantized"] and figures["kl"] > 0
    page = (tmp_path / "run/report.html").read_text()
    printed = capsys.readouterr().out
    assert "<th>looped</th>" in page
    assert all(text in page and text in printed for text in generation_sentences(figures))
