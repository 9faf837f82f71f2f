"""Observes which linear layers of a block add their output to the residual stream.

One call of the block runs on marked values. Its input becomes a known pattern, and each layer under
test returns another pattern in positions that are its own, and zeros elsewhere. All other weights
return zeros. So at one layer's positions the stream holds either the input alone, or the input plus
that layer's pattern, however many branches are summed and in whatever order.

The patterns are small integers, whose sums are exact in bf16 too. Neither the batch nor the values
of the tested weights enter the comparison, so every process comes to the same result.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qat.layers.base import QuantizedLayer
from qat.structure.counterparts import own_matrices

# A pattern steps through the residues of a prime, so it has both signs and no short period.
_PRIME = 101
_INPUT_STEP = 37
_OUTPUT_STEP = 59
_FEWEST_POSITIONS = 4  # that a layer needs for a comparison to mean anything


class _Snapshot(NamedTuple):
    """A tensor that may be the residual stream."""

    module: nn.Module
    """The norm that read it, or the block that returned it."""
    values: Tensor


class _Addend(NamedTuple):
    """What a layer under test returned."""

    shape: torch.Size
    positions: slice
    """The layer's own positions in the flattened stream."""
    values: Tensor
    """The pattern at those positions."""
    snapshots_before: int


class ResidualProbe:
    """Finds, for each of `layers`, the norm that read the stream to which the layer adds.

    Call the block once inside `marking`, and then ask for `readers`.
    """

    def __init__(self, block: nn.Module, layers: Sequence[nn.Module]) -> None:
        self._block = block
        self._layers = list(layers)
        self._norms = [module for module in block.modules() if _is_norm(module)]
        self._input: Tensor | None = None
        self._snapshots: list[_Snapshot] = []
        self._addends: dict[nn.Module, _Addend] = {}
        self._calls = Counter[nn.Module]()

    @contextmanager
    def marking(self) -> Iterator[None]:
        """Make the block run on marked values. What it returns meanwhile means nothing."""
        with ExitStack() as hooks:
            if self._layers and self._norms:
                self._add_hooks(hooks)
            yield

    def readers(self) -> dict[nn.Module, nn.Module]:
        """Return the norm of each layer whose output is added, unscaled, to that norm's input.

        Of layers that add to one stream side by side, only the last is listed, so that an error in
        the stream is not repaired twice. This waits for the device once.
        """
        layers = [layer for layer in self._addends if self._calls[layer] == 1]
        # A caller weighs a layer's tokens by the block's output, so both must have the same ones.
        has_output = any(snapshot.module is self._block for snapshot in self._snapshots)
        if not layers or not has_output:
            return {}
        comparisons = torch.stack([self._compare(layer) for layer in layers]).tolist()
        readers = {}
        next_read = None  # the snapshot that the next listed layer adds to
        for layer, (holds_input, holds_sum) in zip(layers[::-1], comparisons[::-1], strict=True):
            read = self._latest_read(layer, holds_input)
            if read is None or not any(holds_sum):
                continue
            if next_read is None or holds_sum[next_read]:
                readers[layer] = self._snapshots[read].module
                next_read = read
        return readers

    def _compare(self, layer: nn.Module) -> Tensor:
        """Return [2, snapshots]: which hold the block's input, and which its sum with the layer."""
        assert self._input is not None
        addend = self._addends[layer]
        before = self._input.flatten()[addend.positions].float()
        after = before + addend.values
        seen = torch.stack([s.values.flatten()[addend.positions].float() for s in self._snapshots])
        return torch.stack([(seen == before).all(1), (seen == after).all(1)])

    def _latest_read(self, layer: nn.Module, holds_input: Sequence[bool]) -> int | None:
        """Return the index of the last snapshot before `layer` in which a norm read the stream."""
        addend = self._addends[layer]
        for index in reversed(range(addend.snapshots_before)):
            norm, values = self._snapshots[index]
            if not holds_input[index] or values.shape != addend.shape:
                continue
            if self._calls[norm] == 1 and self._runs_with(norm, layer):
                return index
        return None

    def _runs_with(self, norm: nn.Module, layer: nn.Module) -> bool:
        """Return whether the norm's parent holds the layer. Other parts of a block get skipped."""
        parents = (module for module in self._block.modules() if norm in module.children())
        return any(layer in parent.modules() for parent in parents)

    def _add_hooks(self, hooks: ExitStack) -> None:
        block = self._block
        hooks.enter_context(block.register_forward_pre_hook(self._mark_input, with_kwargs=True))
        hooks.enter_context(block.register_forward_hook(self._see_output))
        for norm in self._norms:
            hooks.enter_context(norm.register_forward_pre_hook(self._see_norm, with_kwargs=True))
        for module in block.modules():
            has_weights = isinstance(module, QuantizedLayer) or own_matrices(module)
            if has_weights and not _holds_any(module, self._layers):
                hooks.enter_context(module.register_forward_hook(self._mark_output))

    def _mark_input(
        self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        hidden = args[0] if args else kwargs.get("hidden_states")
        if not isinstance(hidden, Tensor) or not hidden.is_floating_point() or hidden.ndim < 2:
            return args, kwargs
        if hidden.numel() < _FEWEST_POSITIONS * len(self._layers):
            return args, kwargs
        self._input = _pattern(hidden.numel(), _INPUT_STEP, hidden).view(hidden.shape)
        marked = self._input.clone()  # the block may add to it in place
        if args:
            return (marked, *args[1:]), kwargs
        return args, kwargs | {"hidden_states": marked}

    def _mark_output(self, module: nn.Module, args: object, output: Any) -> Tensor | None:
        self._calls[module] += 1
        if not self._is_as_wide_as_stream(output):
            return None
        marked = output.new_zeros(output.shape)
        if module in self._layers and self._is_like_stream(output):
            positions = slice(self._layers.index(module), None, len(self._layers))
            own_part = marked.view(-1)[positions]
            values = _pattern(len(own_part), _OUTPUT_STEP, output)
            own_part.copy_(values)
            self._addends[module] = _Addend(output.shape, positions, values, len(self._snapshots))
        return marked

    def _see_norm(self, norm: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._calls[norm] += 1
        x = next(iter((*args, *kwargs.values())))
        if self._is_like_stream(x):
            self._snapshots.append(_Snapshot(norm, x.clone()))

    def _see_output(self, block: nn.Module, args: object, output: Any) -> None:
        if isinstance(output, tuple | list):
            output = output[0]
        if self._is_like_stream(output):
            self._snapshots.append(_Snapshot(block, output))

    def _is_as_wide_as_stream(self, value: object) -> bool:
        if self._input is None or not isinstance(value, Tensor):
            return False
        return value.is_floating_point() and value.shape[-1:] == self._input.shape[-1:]

    def _is_like_stream(self, value: Any) -> bool:
        if self._input is None or not self._is_as_wide_as_stream(value):
            return False
        return bool(value.numel() == self._input.numel())


def _pattern(count: int, step: int, like: Tensor) -> Tensor:
    """Return `count` integers from -50 to 50, with the dtype and the device of `like`."""
    residues = torch.arange(count, device=like.device) * step % _PRIME
    return (residues - _PRIME // 2).to(like.dtype)


def _is_norm(module: nn.Module) -> bool:
    """Return whether `module` has no matrix, and is called a norm or has a weight per channel."""
    if any(parameter.ndim > 1 for parameter in module.parameters()):
        return False
    has_weight = isinstance(getattr(module, "weight", None), nn.Parameter)
    return has_weight or "norm" in type(module).__name__.lower()


def _holds_any(module: nn.Module, layers: Sequence[nn.Module]) -> bool:
    """Return whether one of `layers` lies inside `module`, which then must pass its output on."""
    return any(inner is not module and inner in layers for inner in module.modules())
