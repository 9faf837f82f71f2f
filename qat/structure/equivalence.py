"""Checks whether a change to a block's weights has left its function alone, and undoes changes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from qat.structure.sites import own_matrices
from qat.utils.devices import device_of, full_precision
from qat.utils.processes import Processes
from qat.utils.tensors import map_tensors

# About this many values of each output are compared.
_SAMPLED_VALUES = 2**16
_TOLERANCE = 1e-4
_TOLERANCE_IN_16_BITS = 5e-2

_Outputs = dict[nn.Module | None, list[Tensor]]
"""Samples of the outputs of each layer's calls. Those of the block itself are under None."""


class EquivalenceCheck:
    """Records what a block computes in `run`, to compare with what it computes after a change.

    Every layer's output is compared, so that a faint branch cannot hide behind the residual stream.
    """

    def __init__(self, block: nn.Module, run: Callable[[], object], processes: Processes) -> None:
        self._block = block
        self._run = run
        self._processes = processes
        self._layers = [module for module in block.modules() if own_matrices(module)]
        self._expected = self._sample_outputs()
        self._tolerance = _TOLERANCE
        if next(block.parameters()).element_size() <= 2:
            self._tolerance = _TOLERANCE_IN_16_BITS

    def passes(self, changed: Collection[nn.Module]) -> bool:
        """Return whether all outputs but those of `changed` are as before, in every process."""
        differs = not self._matches(self._sample_outputs(), changed)
        flag = torch.tensor(int(differs), device=device_of(self._block))
        return not self._processes.max(flag)

    def _matches(self, outputs: _Outputs, changed: Collection[nn.Module]) -> bool:
        if outputs.keys() != self._expected.keys():
            return False
        for module in outputs.keys() - set(changed):
            for actual, expected in zip(outputs[module], self._expected[module], strict=False):
                if actual.shape != expected.shape:
                    return False
                if not (actual - expected).norm() <= self._tolerance * expected.norm():
                    return False
        return True

    def _sample_outputs(self) -> _Outputs:
        samples: _Outputs = defaultdict(list)

        def sample(module: nn.Module | None, x: Tensor) -> Tensor:
            if x.is_floating_point():
                stride = (x.numel() // _SAMPLED_VALUES) | 1  # An odd stride meets every channel.
                samples[module].append(x.flatten()[::stride].float().nan_to_num(0, 0, 0))
            return x

        def record(module: nn.Module | None, args: object, output: object) -> None:
            map_tensors(partial(sample, module), output)

        with ExitStack() as hooks, full_precision(device_of(self._block)):
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_hook(record))
            record(None, (), self._run())
        return samples


@dataclass
class Trial:
    """The verdict on the changes that are made within `on_trial`."""

    is_kept: bool = False


@contextmanager
def on_trial(modules: Iterable[nn.Module]) -> Iterator[Trial]:
    """Put the parameters of `modules` back on leaving, unless the trial's `is_kept` was set."""
    before = {p: p.clone() for module in modules for p in module.parameters()}
    trial = Trial()
    try:
        yield trial
    finally:
        if not trial.is_kept:
            for parameter, values in before.items():
                parameter.copy_(values)
