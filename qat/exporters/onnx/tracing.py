"""Tracing a model with torch's exporter, without reading its weights."""

import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from typing import TYPE_CHECKING

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from qat.exporters.onnx.graphs import Graph, graphs_of
from qat.exporters.onnx.operators import Codes, stand_in
from qat.exporters.weights import head_is_embedding, rounded_layers
from qat.storage.errors import one_line

if TYPE_CHECKING:
    from transformers import PreTrainedModel

OPSET = 21
"""The first with 4-bit types and with scales for blocks."""
_LONGEST_REASON = 200


def trace(model: "PreTrainedModel") -> dict[str, ir.Model]:
    """Return the model's graphs by their files' names. Each weight's values are yet to be set.

    An initializer has the name of its tensor in `hollow_twin(model)`.

    Raises:
        ValueError: torch cannot trace the model for inputs of any size, or cannot translate it.
    """
    try:
        with torch.no_grad(), _quietly():
            twin = hollow_twin(model)
            return {file: _trace_graph(twin, graph) for file, graph in graphs_of(twin).items()}
    except MemoryError:
        raise
    except Exception as error:  # It may come from the model's code, torch or onnxscript.
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = one_line(cause)[:_LONGEST_REASON] or type(cause).__name__
        raise ValueError(f"{type(model).__name__} has no ONNX graph: {reason}") from error


def hollow_twin(model: "PreTrainedModel") -> "PreTrainedModel":
    """Copy a model in fp32, with operators for its quantized layers, and with no weight's values.

    Its parameters are never written to, so the system gives them no memory. Its buffers are real.
    """
    memo: dict[int, object] = {}
    for parameter in model.parameters():
        dtype = torch.float32 if parameter.is_floating_point() else parameter.dtype
        memo[id(parameter)] = nn.Parameter(torch.empty(parameter.shape, dtype=dtype), False)
    for buffer in model.buffers():
        memo[id(buffer)] = _on_host_in_fp32(buffer)

    stored = {layer: Codes(layer) for layer in rounded_layers(model).values()}
    head = model.get_output_embeddings()
    if head in stored and head.spec.input is None and head_is_embedding(model):
        stored[head] = stored[model.get_input_embeddings()]
    for layer, codes in stored.items():
        bias = memo.get(id(getattr(layer, "bias", None)))
        memo[id(layer)] = stand_in(layer, codes, bias)  # type: ignore[arg-type]

    twin = copy.deepcopy(model, memo).eval()
    twin.set_attn_implementation("eager")  # The fused kinds choose a path by the inputs' sizes.
    return twin


class _Traced(nn.Module):
    """A graph's computation with positional inputs and outputs, as the exporter needs it."""

    def __init__(self, model: "PreTrainedModel", graph: Graph) -> None:
        super().__init__()
        self.model = model
        self.graph = graph

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        outputs = self.graph.compute(self.model, dict(zip(self.graph.example, inputs, strict=True)))
        return tuple(outputs.values())


def _trace_graph(twin: "PreTrainedModel", graph: Graph) -> ir.Model:
    # With `DYNAMIC`, torch refuses a model that would work only at the example's size.
    shapes = [dict.fromkeys(graph.axes[name], torch.export.Dim.DYNAMIC) for name in graph.example]
    program = torch.export.export(
        _Traced(twin, graph),
        (list(graph.example.values()),),
        dynamic_shapes=(shapes,),
        strict=False,
        prefer_deferred_runtime_asserts_over_guards=True,
    )
    # The optimizer would fold the hollow weights. The runtime does the same work as it loads.
    exported = torch.onnx.export(
        program,
        input_names=list(graph.example),
        output_names=list(graph.compute(twin, graph.example)),
        opset_version=OPSET,
        optimize=False,
        verbose=False,
    )
    assert exported is not None
    traced = exported.model
    passes.InlinePass()(traced)
    passes.RemoveUnusedNodesPass()(traced)
    passes.ClearMetadataAndDocStringPass()(traced)  # They hold the paths of this machine's files.
    for value in (*traced.graph.inputs, *traced.graph.initializers.values()):
        value.metadata_props.clear()
    for value in traced.graph.inputs:
        value.shape = ir.Shape(
            [graph.axes[value.name].get(axis, size) for axis, size in enumerate(value.shape)]
        )
    for name, value in list(traced.graph.initializers.items()):
        value.name = f"@{name}"  # A name without the wrapper's prefix may be taken until now.
    for name, value in list(traced.graph.initializers.items()):
        value.name = name.removeprefix("@").removeprefix("model.")
    return traced


def _on_host_in_fp32(buffer: Tensor) -> Tensor:
    if buffer.is_meta:
        buffer = torch.zeros_like(buffer, device="cpu")
    if buffer.is_floating_point():
        return buffer.to("cpu", torch.float32)
    return buffer.cpu()


@contextmanager
def _quietly() -> Iterator[None]:
    """Hold back the exporter's remarks on its own workings, and the graph that a failure prints."""
    libraries = ("torch.onnx", "onnx_ir", "onnxscript", "transformers")
    loggers = [logging.getLogger(name) for name in libraries]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
