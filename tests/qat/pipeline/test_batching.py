"""Batches that run together have the figures that each has alone."""

from dataclasses import asdict

import pytest
import torch

import qat
import tiny
from qat.pipeline import placement
from qat.pipeline.batching import grouped, rows_are_independent
from qat.pipeline.evaluator import Evaluator
from qat.pipeline.placement import InPlace
from qat.tasks.causal_lm import CausalLM
from qat.training import teacher
from qat.training.teacher import TeacherCache
from qat.training.terms import Listed
from qat.utils.devices import fast_fp32
from qat.utils.processes import Processes
from qat.utils.tensors import read_tensors, write_tensors


def rows(lengths=(32, 31, 30, 32, 9)):
    """The second holds two documents."""
    ids = [tiny.ids(1, length, seed) for seed, length in enumerate(lengths)]
    batches = [{"input_ids": row, "labels": row} for row in ids]
    positions = torch.cat((torch.arange(12), torch.arange(lengths[1] - 12)))
    batches[1]["position_ids"] = positions[None]
    return batches


def prepared(kind, *formats):
    model = tiny.model(kind)
    qat.prepare(model, qat.LayerSpec(*formats))
    return model


def record_calls(model):
    shapes = []
    embedding = model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape)))
    return shapes


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "mixtral"])
def test_rows_of_unequal_length_keep_their_figures(kind, monkeypatch):
    reference, model = tiny.model(kind), prepared(kind, "int4g32")
    CausalLM().head(model)  # It probes the model, once.
    calls = record_calls(model)
    together = Evaluator(reference, rows()).score(model)
    assert calls == [(4, 32), (1, 9)]
    monkeypatch.setattr(placement, "_BATCH_BYTES_ON_CPU", 0)
    alone = Evaluator(reference, rows()).score(model)
    assert len(calls) == 2 + 5
    assert asdict(together) == pytest.approx(asdict(alone), rel=1e-4)


def test_rows_that_bear_on_each_other_run_alone():
    task = CausalLM()
    model = prepared("llama", "nvfp4", "nvfp4")
    assert not rows_are_independent(task, model)
    qat.calibrate_inputs(model, [tiny.ids()])
    assert rows_are_independent(task, model)
    assert not rows_are_independent(task, prepared("llama", None, "int8:sr"))
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    assert not rows_are_independent(task, tiny.model(rope_parameters=rope))


def test_groups_keep_to_their_limits():
    def sizes(batches, tokens, padding):
        return [len(group) for group in grouped(batches, tokens, padding)]

    assert sizes(rows(), 64, 0.5) == [2, 2, 1]
    assert sizes(rows(), 1000, 0.5) == [5]
    assert sizes(rows((16, 16, 15, 15)), 1000, 0) == [2, 2]
    masked = [row | {"attention_mask": torch.ones_like(row["labels"])} for row in rows()]
    assert sizes(masked, 1000, 0.5) == [1] * 5


def test_fast_products_are_those_of_fp32_and_the_setting_is_put_back():
    x = torch.randn(300, 500, generator=torch.Generator().manual_seed(0))
    before = torch.backends.mkldnn.matmul.fp32_precision
    with fast_fp32(x.device):
        product = x @ x.T
    assert torch.backends.mkldnn.matmul.fp32_precision == before
    tiny.close(product.double(), x.double() @ x.double().T, 3e-6)


ORDER = [5, 2, 7, 0, 1, 6, 3, 4]
EXAMPLES = Listed(rows([32] * 8))


def filled(folder, model, precision="no", processes=None):
    cache = TeacherCache(model, CausalLM(), folder, is_source=True)
    cache.fill(EXAMPLES, ORDER, InPlace(processes=processes or Processes()), precision)
    return cache


@pytest.mark.parametrize("precision, dtype", [("no", torch.float32), ("bf16", torch.bfloat16)])
def test_the_teacher_runs_in_batches_and_is_stored_as_the_head_reads_it(precision, dtype, tmp_path):
    model = tiny.model()
    expected = torch.stack([CausalLM().predict(model, row).hidden for row in EXAMPLES.batches])
    calls = record_calls(model)
    hidden = filled(tmp_path, model, precision).hidden([3, -1, 1], 32)
    assert calls == [(8, 32)]
    assert hidden.dtype == dtype and not hidden[1].any()
    tiny.close(hidden[[0, 2]].float(), expected[[3, 1]], 1e-5 if precision == "no" else 5e-2)


def test_a_resumed_cache_has_the_same_batches_with_other_processes_and_memory(
    tmp_path, monkeypatch
):
    model = tiny.model()
    monkeypatch.setattr(teacher, "fitting_tokens", lambda *_: 64)
    whole = filled(tmp_path / "whole", model)
    filled(tmp_path / "resumed", model, processes=Processes(1, 3))
    monkeypatch.setattr(teacher, "fitting_tokens", lambda *_: 4096)
    calls = record_calls(model)
    resumed = filled(tmp_path / "resumed", model)
    assert calls == [(2, 32)] * 3
    tiny.same(resumed.hidden(range(8), 32), whole.hidden(range(8), 32))


def test_a_cache_of_version_1_is_used_and_completed(tmp_path):
    old = {"2": torch.ones(32, 64)}
    write_tensors(tmp_path / "rows-2.safetensors", old, {"format": "qat-teacher", "version": "1"})
    hidden = filled(tmp_path, tiny.model()).hidden(range(8), 32)
    tiny.same(hidden[2], old["2"])
    assert sum(len(read_tensors(path)) for path in tmp_path.glob("rows-*")) == 8
