"""`ActivationCache`: a model's activations on some batches, brought from block to block."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, Self, cast

from torch import Tensor, nn

from qat.utils.devices import device_of
from qat.utils.tensors import map_tensors


class BlockResult(NamedTuple):
    """What one call of a block has left."""

    output: Any
    containers: list[Any]
    """The lists and dicts among the arguments, which the block may have filled."""

    @property
    def hidden(self) -> Tensor:
        if isinstance(self.output, Tensor):
            return self.output
        return cast(Tensor, self.output[0])


class BlockCall(NamedTuple):
    """What a model hands to one of its blocks."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, block: nn.Module) -> BlockResult:
        """Call a loaded block on copies of the containers, so that the call can be repeated."""
        device = device_of(block)
        args, kwargs = map_tensors(lambda tensor: tensor.to(device), (self.args, self.kwargs))
        for name, value in kwargs.items():
            # Some models hand their blocks a cache whatever they are told.
            if hasattr(value, "get_seq_length"):
                kwargs[name] = copy.deepcopy(value)
        output = block(*args, **kwargs)
        containers = [_contents(container) for container in containers_among(args, kwargs)]
        return BlockResult(output, containers)


class ActivationCache(ABC):
    """Lets one block at a time run on all the batches."""

    names: list[str]
    """The blocks, in running order. One that runs several times is named each time."""

    @abstractmethod
    def calls(self, index: int) -> list[BlockCall]:
        """Return a block's call for each batch. All earlier blocks must have been passed."""

    @abstractmethod
    def advance(self, block: nn.Module, calls: Iterable[BlockCall]) -> list[Tensor]:
        """Pass the next block, which is loaded, and return its hidden states."""

    @abstractmethod
    def calls_after_blocks(self, name: str) -> list[BlockCall]:
        """Return the calls of a module that follows the last block, once that has been passed.

        There are none if the model cannot run on from there.
        """

    @abstractmethod
    def fork(self) -> Self:
        """Return another cache that goes on from here by itself."""


def containers_among(args: Sequence[object], kwargs: Mapping[str, object]) -> list[Any]:
    """Return the lists and dicts among the arguments of a call."""
    values = (*args, *kwargs.values())
    return [value for value in values if isinstance(value, list | MutableMapping)]


def _contents(container: Any) -> Any:
    if isinstance(container, Mapping):
        return dict(container)
    return container
