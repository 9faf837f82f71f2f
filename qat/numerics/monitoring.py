"""`monitor`: measures the operands of a model's quantized layers while it trains.

The hooks exist only during a measured step, so the other steps run exactly as they would without.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.module_tracker import ModuleTracker

from qat.conversion.modes import check_prepared, quantized_layers
from qat.layers.embedding import QEmbedding
from qat.layers.products import MATMUL, Matmul
from qat.layers.quantizer import Quantizer
from qat.numerics.findings import Finding, find_anomalies
from qat.numerics.measurement import CodeHistory, Measurement
from qat.numerics.operands import Call, gradient_uses, input_uses, weight_uses
from qat.numerics.tables import SCHEMA, tracker_figures, write_table
from qat.qtypes.sharding import is_sharded
from qat.utils.files import PathLike

if TYPE_CHECKING:
    from accelerate import Accelerator
    from pandas import DataFrame

logger = logging.getLogger(__name__)

SAMPLE_SIZE = 2**14


@contextmanager
def monitor(
    model: nn.Module,
    every: int = 50,
    *,
    sample_size: int | None = SAMPLE_SIZE,
    accelerator: "Accelerator | None" = None,
    start: int = 0,
) -> Iterator["Monitor"]:
    """Measure what rounding does to each layer's operands, in the training loop inside the block.

    A step ends when the model's optimizer steps, or at `log.step()`. Calls under `no_grad` are not
    measured. No trained bit changes. With several processes, all must enter the block, and each
    gets the sums over all.

    Args:
        model: A prepared model.
        every: The first step is measured, and then one in so many.
        sample_size: About how many values of each operand are measured in each call, in whole
            blocks from all over it. None measures all.
        accelerator: Accelerate's object, whose trackers get each measurement.
        start: The steps that are done already, if the loop resumes.

    Yields:
        The log, with `.table`, `.to_pandas()`, `.save(path)` and `.findings()`.

    Raises:
        ValueError: The model has no quantized layer, or a number is out of range.
    """
    log = Monitor(model, every, sample_size, accelerator)
    if type(start) is not int or start < 0:
        raise ValueError(f"start is a number of steps, at least 0, not {start!r}")
    clock = _OptimizerClock(model, log)
    log.begin_step(start + 1)
    try:
        with register_optimizer_step_post_hook(clock.tick):
            yield log
    except BaseException:
        log.end_step(alone=True)  # The other processes may never come to a collective.
        raise
    log.end_step()
    if not len(log.table):
        logger.warning(
            "The monitor saw no operand. It sees neither calls under no_grad nor compiled code."
        )


class Monitor:
    """The log of `monitor`. A loop that knows its own steps may call `begin_step` and `end_step`.

    The arguments are those of `monitor`. With `every` None, only forced steps are measured.
    """

    def __init__(
        self,
        model: nn.Module,
        every: int | None,
        sample_size: int | None = SAMPLE_SIZE,
        accelerator: "Accelerator | None" = None,
    ) -> None:
        check_prepared(model)
        for name, value in (("every", every), ("sample_size", sample_size)):
            if value is not None and (type(value) is not int or value < 1):
                raise ValueError(f"{name} is a whole number, at least 1, not {value!r}")
        self._every = every
        self._sample_size = sample_size
        self._accelerator = accelerator
        self._modules = _watched_modules(model)
        self._tables = [SCHEMA.empty_table()]
        self._history = CodeHistory()
        self._step = 0
        self._watch: _Watch | None = None

    @property
    def table(self) -> pa.Table:
        """The measurements so far, with a row for each step, layer and operand."""
        return pa.concat_tables(self._tables)

    def to_pandas(self) -> "DataFrame":
        """Return `table` as a data frame."""
        return self.table.to_pandas()

    def save(self, path: PathLike) -> None:
        """Write `table` as Parquet, which `pandas.read_parquet` and `qat compare` read."""
        if Path(path).suffix.lower() != ".parquet":
            raise ValueError(f"{path} must end in .parquet; for other kinds, use to_pandas()")
        write_table(path, self.table)

    def findings(self) -> list[Finding]:
        """Return the operands whose numerics have left their usual range, the earliest first."""
        return find_anomalies(self.table)

    def step(self) -> None:
        """End a step and begin the next. Only a loop without a torch optimizer calls this."""
        self.end_step()
        self.begin_step(self._step + 1)

    def begin_step(self, step: int, force: bool = False) -> None:
        """Measure the step with this number, which counts from 1, if it is due or forced."""
        self.drop_step()
        self._step = step
        is_due = self._every is not None and (step - 1) % self._every == 0
        if is_due or force:
            measurement = Measurement(step, self._sample_size, self._history)
            self._watch = _Watch(self._modules, measurement)

    def end_step(self, alone: bool = False) -> pa.Table:
        """Record and return the step's rows, which unless `alone` are summed over all processes."""
        watch = self._watch
        self.drop_step()
        if watch is None:
            return SCHEMA.empty_table()
        with torch.no_grad():
            rows = watch.measurement.finish(list(self._modules), alone)
        self.extend(rows)
        if self._accelerator is not None and len(rows):
            self._accelerator.log(tracker_figures(rows), step=self._step)
        return rows

    def drop_step(self) -> None:
        """Stop measuring the step, and record nothing of it."""
        if self._watch is not None:
            self._watch.close()
            self._watch = None

    def extend(self, rows: pa.Table) -> None:
        """Add rows to `table`, such as those from before a resume."""
        self._tables.append(rows)


class _Watch:
    """The hooks of one measured step.

    Activation checkpointing calls a layer again during backward. That call's X and W count only if
    the first ran without a graph. Of the two outputs, only one receives a gradient.
    """

    def __init__(self, modules: dict[str, nn.Module], measurement: Measurement) -> None:
        self.measurement = measurement
        self._is_open = True
        self._passes = ModuleTracker()
        self._seen_in_forward: set[str] = set()
        self._measured_weights: set[str] = set()
        self._hooks = ExitStack()
        for name, module in modules.items():
            hook = self._after_product
            if isinstance(module, QEmbedding):
                hook = self._after_lookup
            handle = module.register_forward_hook(partial(hook, name), with_kwargs=True)
            self._hooks.enter_context(handle)

    def close(self) -> None:
        self._is_open = False  # A graph may outlive the step, and with it a hook on a gradient.
        self._hooks.close()

    def _after_lookup(self, name: str, layer: Any, args: Any, kwargs: Any, y: Tensor) -> None:
        if _is_training():
            self._add_weight(name, layer.quantizer, layer.weight, Call(layer.spec), y.dtype)

    def _after_product(self, name: str, layer: Any, args: Any, kwargs: Any, y: Tensor) -> None:
        if not _is_training():
            return
        x, weight, call = _read_call(layer, *args, **kwargs)
        if y.requires_grad:
            _graph_tensor(y).register_hook(partial(self._add_gradient, name, call, y.shape))
        if not self._passes.is_bw:
            self._seen_in_forward.add(name)
        elif name in self._seen_in_forward:
            return
        self._add_weight(name, layer, weight, call, y.dtype)
        with torch.no_grad():
            uses = input_uses(layer, x, weight, call)
            if _counts_here(x):
                self.measurement.add(name, uses, y.dtype)

    @torch.no_grad()
    def _add_weight(
        self, name: str, quantizer: Quantizer, weight: Tensor, call: Call, dtype: torch.dtype
    ) -> None:
        """Measure a weight once in a step. A packed one has no float values to compare with."""
        if name not in self._measured_weights and quantizer.stored is None:
            self._measured_weights.add(name)
            self.measurement.add(name, weight_uses(quantizer, weight, call), dtype)

    @torch.no_grad()
    def _add_gradient(self, name: str, call: Call, shape: torch.Size, dy: Tensor | None) -> None:
        if not self._is_open or dy is None:
            return
        uses = gradient_uses(dy.reshape(shape), call)
        if _counts_here(dy):
            self.measurement.add(name, uses, dy.dtype)


class _OptimizerClock:
    """Ends a monitor's step whenever the model's optimizer steps. Of several, the first counts."""

    def __init__(self, model: nn.Module, log: Monitor) -> None:
        self._model = model
        self._log = log
        self._optimizer: Optimizer | None = None

    def tick(self, optimizer: Optimizer, *_: object) -> None:
        if self._optimizer is None and self._trains_model(optimizer):
            self._optimizer = optimizer
        if optimizer is self._optimizer:
            self._log.step()

    def _trains_model(self, optimizer: Optimizer) -> bool:
        own = set(self._model.parameters())
        return any(not own.isdisjoint(group["params"]) for group in optimizer.param_groups)


def named_quantizers(model: nn.Module) -> dict[str, Quantizer]:
    """Return the quantizers by their layers' names. A weight not called `weight` adds its own."""
    quantizers = {}
    for layer_name, layer in quantized_layers(model).items():
        for weight_name, quantizer in layer.quantizers().items():
            name = f"{layer_name}.{weight_name}".removesuffix(".weight").removeprefix(".")
            quantizers[name] = quantizer
    return quantizers


def _watched_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the quantizers, but each embedding in place of its own, which it never calls."""
    modules: dict[str, nn.Module] = dict(named_quantizers(model))
    for name, layer in quantized_layers(model).items():
        if isinstance(layer, QEmbedding):
            modules[name] = layer
    return modules


def _is_training() -> bool:
    return not torch.compiler.is_compiling() and torch.is_grad_enabled()


def _read_call(
    quantizer: Quantizer,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    product: Matmul = MATMUL,
    slot: int | None = 0,
) -> tuple[Tensor, Tensor, Call]:
    """Take the arguments of `Quantizer.forward`, and return X, W and the rest."""
    trains = weight.requires_grad
    if quantizer.adapter is not None:
        trains = trains or any(p.requires_grad for p in quantizer.adapter.parameters())
    return x, weight, Call(quantizer.spec, product, slot, x.requires_grad, trains)


def _graph_tensor(y: Tensor) -> Tensor:
    """Return the tensor that `y` only reshapes, if any. A write to a view loses its hooks."""
    base = y._base
    if base is None or not base.requires_grad or base.numel() != y.numel():
        return y
    if base.is_contiguous() and y.is_contiguous():
        return base
    return y


def _counts_here(activation: Any) -> bool:
    """The processes that share a layer all gather the same activation, so only one counts it."""
    return not is_sharded(activation) or activation.device_mesh.get_local_rank() == 0
