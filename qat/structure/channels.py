"""Finds the channels of a convolutional network that can be rescaled without changing its outputs.

ReLU, pooling and sums all commute with a positive factor for each channel. So where only those lie
between some batch norms and the layers that read them, the norms can take the factors and the
layers their inverses. A residual stream is such a place, although it runs through several blocks.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, cast

from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qat.layers.conv import QConv2d
from qat.layers.linear import QLinear
from qat.structure.stacks import shared_parameters
from qat.utils.tensors import map_tensors

# A subclass may compute something else, so only these very classes count.
_READERS = (nn.Conv2d, QConv2d, nn.Linear, QLinear)
_SUMS = ("add", "add_")
_POOLS = ("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d")
_BY_CHANNEL = ("relu", "relu_", "leaky_relu", "dropout", "flatten", *_POOLS)
_QUESTIONS = ("__get__", "dim", "size")
"""These only ask for a tensor's shape, dtype or device."""
_FIXED = "fixed"
"""Stands for all channels that cannot be rescaled."""

Reader = nn.Conv2d | nn.Linear


@dataclass(frozen=True)
class Channels:
    """The channels that `norms` give, alone or summed, and that only `readers` read."""

    norms: tuple[nn.BatchNorm2d, ...]
    readers: tuple[Reader, ...]

    def scale(self, factors: Tensor) -> None:
        """Divide the norms' outputs by `factors`, and multiply the readers' weights by them."""
        for norm in self.norms:
            for parameter in norm.parameters():
                parameter.div_(factors)
        for reader in self.readers:
            weight = weight_by_channel(reader)
            scaled = weight * factors.view(len(weight), 1, -1, 1)
            reader.weight.copy_(scaled.reshape(reader.weight.shape))


def weight_by_channel(reader: Reader) -> Tensor:
    """Return a layer's weight as [groups, outputs of a group, inputs of a group, positions]."""
    outputs, inputs = reader.weight.shape[:2]
    groups = getattr(reader, "groups", 1)
    return reader.weight.reshape(groups, outputs // groups, inputs, -1)


def scalable_channels(model: nn.Module, run: Callable[[], object]) -> list[Channels]:
    """Return all such channels. `run` calls the model once in float, and returns its outputs."""
    shared = shared_parameters(model)
    owners = [module for module in model.modules() if shared.isdisjoint(module.parameters(False))]
    norms = [module for module in owners if type(module) is nn.BatchNorm2d and module.affine]
    readers = [cast(Reader, module) for module in owners if type(module) in _READERS]

    flow = _ChannelFlow([*norms, *readers])
    with ExitStack() as hooks, flow:
        for module in (*norms, *readers):
            hooks.enter_context(module.register_forward_pre_hook(flow.enter, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(flow.leave))
        flow.fix(run())

    norms_of = defaultdict(list)
    for norm in norms:
        norms_of[flow.sets[norm]].append(norm)
    norms_of.pop(flow.sets[_FIXED], None)
    found = []
    for root, sources in norms_of.items():
        own_readers = tuple(reader for reader in readers if flow.sets[reader] is root)
        if own_readers:
            found.append(Channels(tuple(sources), own_readers))
    return found


class _ChannelFlow(TorchFunctionMode):
    """Follows each norm's output through a call, and joins the modules that share channels.

    Whatever meets an operation that is not known to commute is joined with `_FIXED`.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        super().__init__()
        self.sets = DisjointSet([_FIXED, *modules])
        self._sources: dict[Tensor, object] = {}
        self._is_in_module = False

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The pre-hook of a norm or a reader."""
        self._is_in_module = True
        x = next(iter((*args, *kwargs.values())))
        reads_channels = isinstance(module, nn.Conv2d) or x.ndim == 2
        if reads_channels:
            self.sets.merge(module, self._source_of(x))
            return
        self.fix(x)
        if isinstance(module, nn.Linear):
            self.sets.merge(module, _FIXED)

    def leave(self, module: nn.Module, args: object, output: Tensor) -> None:
        """Their hook."""
        if isinstance(module, nn.BatchNorm2d):
            self._sources[output] = module
        self._is_in_module = False

    def fix(self, value: object) -> None:
        """Note that the tensors in `value` must stay as they are."""

        def fix_tensor(tensor: Tensor) -> Tensor:
            self.sets.merge(_FIXED, self._source_of(tensor))
            return tensor

        map_tensors(fix_tensor, value)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = dict(kwargs or {})
        result = func(*args, **kwargs)
        name = func.__name__
        if self._is_in_module or (name in _QUESTIONS and not isinstance(result, Tensor)):
            return result
        if name in _SUMS and len(args) == 2 and all(_is_like(x, result) for x in args):
            self.sets.merge(self._source_of(args[0]), self._source_of(args[1]))
            self._sources[result] = self._source_of(args[0])
        elif name in _BY_CHANNEL and args and _has_channels_of(args[0], result):
            self._sources[result] = self._source_of(args[0])
        else:
            self.fix((args, kwargs))
        return result

    def _source_of(self, tensor: Tensor) -> object:
        return self._sources.get(tensor, _FIXED)


def _is_like(value: object, tensor: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == tensor.shape


def _has_channels_of(x: Tensor, result: object) -> bool:
    """Return whether `result` is a batch of images or of vectors with the channels of `x`."""
    return isinstance(result, Tensor) and result.ndim in (2, 4) and result.shape[:2] == x.shape[:2]
