"""Compiles the blocks of a model for training. All blocks of a kind share their graphs.

Each weight is rounded before its block's graph runs, by the same code as without a compiler. So
its codes cannot differ, an adapter keeps its fused kernels, and nothing that the rounding reads
can cause a recompilation. The price is that backward keeps the rounded weights, unless the block
is checkpointed. Activations are rounded inside the graph, by the opaque operator `qat::quantize`.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qat.fusion.replacer import Replacer
from qat.layers.base import QuantizedLayer
from qat.layers.core import Operand
from qat.layers.linear import Projection
from qat.layers.quantizer import Quantizer
from qat.layers.sources import Source
from qat.qtypes.ops import detached
from qat.structure.stacks import blocks_or_none

logger = logging.getLogger(__name__)

_BACKEND: Any = "inductor"
# Fused kernels round to bf16 where the operations did, draw the same random numbers, and are not
# chosen by timing them, which would give a resumed run other sums.
_INDUCTOR_OPTIONS = ("emulate_precision_casts", "fallback_random", "deterministic")
_AHEAD = "_rounded_ahead"  # the attribute of a quantizer that holds its operand during a call


class BlockCompilation(Replacer):
    """Compiles the passes that need gradients, until `unfuse`. Apply it before checkpointing.

    If the compiler fails, a warning says so, and whatever has no graph yet runs without one.
    """

    def __init__(self) -> None:
        self._has_failed = False
        options: Any = None
        if _BACKEND == "inductor":
            options = dict.fromkeys(_INDUCTOR_OPTIONS, True)
        self._compiled = torch.compile(_call_block, backend=_BACKEND, options=options)

    def module_policy(self) -> None:
        replace = self.append_or_create_method_replacement
        for block in blocks_or_none(self.model):
            projections = []
            for layer in block.modules():
                if isinstance(layer, Projection) and not layer.quantizer.low_bit:
                    projections.append(layer)
                    vars(layer.quantizer)[_AHEAD] = None
                    replace({"weight_operand": _weight_operand}, layer.quantizer)
                elif isinstance(layer, QuantizedLayer):  # such as experts, whose shapes vary
                    replace({"forward": torch.compiler.disable(_call_layer)}, layer)
            replace({"forward": partial(self._forward, projections)}, block)

    def _forward(
        self, projections: Sequence[Projection], block: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not torch.is_grad_enabled():  # Evaluation is too short to pay for graphs of its own.
            return _call_block(block, *args, **kwargs)
        with _rounded_ahead(projections):
            if not self._has_failed:
                try:
                    with _compiler_settings():
                        return self._compiled(block, *args, **kwargs)
                except torch._dynamo.exc.TorchDynamoException as error:
                    self._has_failed = True
                    reason = " ".join(str(error).split())[:200]
                    logger.warning("The blocks cannot be compiled, and run as they are: %s", reason)
            # A checkpointed block that has run through a graph must be recomputed through it.
            with torch.compiler.set_stance("eager_on_recompile"):
                return self._compiled(block, *args, **kwargs)


def _call_block(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)


def _call_layer(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


@contextmanager
def _compiler_settings() -> Iterator[None]:
    """Compile backward at once, while a failure can still be caught. DDP need not cut a block."""
    from torch._dynamo import config as dynamo
    from torch._functorch import config as functorch

    with functorch.patch(force_non_lazy_backward_lowering=True), dynamo.patch(optimize_ddp=False):
        yield


@contextmanager
def _rounded_ahead(projections: Sequence[Projection]) -> Iterator[None]:
    try:
        for layer in projections:
            vars(layer.quantizer)[_AHEAD] = _round(layer)
        yield
    finally:
        for layer in projections:
            vars(layer.quantizer)[_AHEAD] = None


def _round(layer: Projection) -> Operand:
    """Return the layer's weight operand, such that backward need not round it again."""
    weight = layer.matrix()
    dtype = weight.dtype
    if torch.is_autocast_enabled(weight.device.type):
        dtype = torch.get_autocast_dtype(weight.device.type)
    operand = layer.quantizer.weight_operand(weight, dtype)
    if layer.spec.dx_weight is not None:  # That format is applied to the float values.
        return operand
    return Operand(operand.value, operand.quantized, source=Source(detached, (operand.quantized,)))


def _weight_operand(
    quantizer: Quantizer, weight: Tensor, dtype: torch.dtype, *args: Any, **kwargs: Any
) -> Operand:
    """Return the operand that was rounded ahead, or else round it now, outside any graph."""
    operand: Operand | None = getattr(quantizer, _AHEAD)
    if operand is not None and operand.quantized.dtype == dtype:
        return operand
    round_now: Callable[..., Operand] = Quantizer.weight_operand
    if torch.compiler.is_compiling():
        round_now = torch.compiler.disable(round_now)
    return round_now(quantizer, weight, dtype, *args, **kwargs)
