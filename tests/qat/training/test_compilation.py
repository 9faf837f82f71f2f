"""Compiled blocks share their graphs, and compute with the weights of eager ones."""

import pytest
import torch

import qat
import tiny
from qat.config.machine import Machine
from qat.fusion.policies import fuse, unfuse
from qat.layers import adapter
from qat.methods.adapters import add_adapters
from qat.methods.compaction import compact_frozen
from qat.training import compilation
from qat.training.compilation import BlockCompilation
from qat.training.recompute import ActivationCheckpointing
from qat.utils.devices import autocast


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that were compiled. The backend traces both passes, and makes no kernels."""
    traced = []

    def backend(graph, inputs):
        traced.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(compilation, "_BACKEND", backend)
    yield traced
    torch.compiler.reset()


def student(spec, trainable="all"):
    model = tiny.model(num_hidden_layers=3)
    qat.prepare(model, spec)
    add_adapters(model, trainable, 4)
    compact_frozen(model, torch.bfloat16, torch.device("cpu"))
    fuse(model)
    return model


def two_steps(model, precision="no"):
    """Return the logits and gradients of the second step."""
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    for seed in range(2):
        with autocast(torch.device("cpu"), precision):
            logits = tiny.logits(model, tiny.ids(seed=seed), use_cache=False)
        gradients = tiny.gradients(model, logits)
        optimizer.step()
    return logits, gradients


@pytest.mark.parametrize(
    "spec, trainable, recomputes, precision, tolerance",
    [
        (qat.LayerSpec("nvfp4", "nvfp4"), "all", False, "no", 1e-4),
        (qat.LayerSpec("int4g32"), "lora", True, "bf16", 5e-2),
    ],
)
def test_all_blocks_and_steps_share_one_graph(
    spec, trainable, recomputes, precision, tolerance, graphs, monkeypatch
):
    monkeypatch.setattr(adapter, "_LEAST_FUSED_ON_CPU", 0)
    expected_logits, expected_gradients = two_steps(student(spec, trainable), precision)
    model = student(spec, trainable)
    if trainable == "lora":  # The first block would have a graph for inputs without a gradient.
        model.enable_input_require_grads()
    BlockCompilation().apply(model)
    if recomputes:
        ActivationCheckpointing().apply(model)
    logits, gradients = two_steps(model, precision)
    tiny.close(logits, expected_logits, tolerance)
    tiny.close(gradients, expected_gradients, tolerance)
    with torch.no_grad():
        tiny.logits(model)
    (graph,) = graphs
    # Only the seven inputs are rounded in the graph, and by the operator.
    assert graph.code.count("qat.quantize") == 7 * (spec.input is not None)
    unfuse(model)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_failure_after_the_first_graph_is_named_once_and_training_goes_on(
    graphs, monkeypatch, caplog
):
    working = compilation._BACKEND

    def failing_later(graph, inputs):
        if graphs:
            raise RuntimeError("no kernel")
        return working(graph, inputs)

    monkeypatch.setattr(compilation, "_BACKEND", failing_later)
    spec = qat.LayerSpec("int4g32")
    _, expected = two_steps(student(spec, "scales"))
    model = student(spec, "scales")
    BlockCompilation().apply(model)
    ActivationCheckpointing().apply(model)
    tiny.close(two_steps(model)[1], expected, 1e-4)
    assert len(graphs) == 1 and caplog.text.count("cannot be compiled") == 1


def test_a_compiled_run_scores_in_batches_and_has_the_eager_losses(graphs, run_settings, tmp_path):
    given = run_settings | {"stages": "train", "weights": "int4g32", "steps": 2, "eval_every": 2}
    eager = qat.train(**given)
    assert not graphs
    assert eager["held_out"] == [[2, pytest.approx(eager["stages"]["train"]["kl"], rel=1e-3)]]
    compiled = qat.train(**given | {"output": str(tmp_path / "compiled")}, compile=True)
    assert graphs and compiled["losses"] == pytest.approx(eager["losses"], rel=1e-3)


@pytest.mark.parametrize(
    "given, compiles",
    [({"steps": 10**7}, True), ({"steps": 2}, False), ({"steps": 10**7, "compile": False}, False)],
)
def test_a_gpu_compiles_only_a_long_run(given, compiles, run_settings, monkeypatch):
    monkeypatch.setattr(Machine, "has_gpu", True)
    forecast = qat.train(**run_settings | given, dry_run=True)
    assert forecast["choices"].get("compile", False) is compiles
