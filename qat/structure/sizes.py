"""The few counts from which the memory and the time of any work on a model follow."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

from torch import nn

from qat.structure.matrices import matrix_of
from qat.structure.stacks import blocks_or_none

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Cost(NamedTuple):
    """What a piece of work needs."""

    memory: float
    """Bytes on the device at the peak."""
    operations: float
    """Floating-point operations in products, or as many as would take as long."""


@dataclass(frozen=True)
class Sizes:
    """The sizes of a model. A model that keeps no list of blocks counts as one block."""

    blocks: int
    """The number of blocks."""
    block: int
    """The number of parameters in the largest block."""
    inside: int
    """The number of parameters in all blocks."""
    outside: int
    """The number of all other parameters."""
    width: int
    """The hidden size, or 0 if the config has none."""
    vocabulary: int
    """The number of tokens, or 0 if the config has none."""
    matrices: tuple[tuple[int, int], ...]
    """The shapes of the largest block's matrices, as (outputs, inputs)."""

    @classmethod
    def of(cls, model: "PreTrainedModel") -> Self:
        """Measure a model by its shapes alone, so that a meta model will do."""
        blocks = blocks_or_none(model) or [model]
        counts = [_count_parameters(block) for block in blocks]
        largest = blocks[counts.index(max(counts))]
        config = model.config.get_text_config()
        return cls(
            blocks=len(blocks),
            block=max(counts),
            inside=sum(counts),
            outside=_count_parameters(model) - sum(counts),
            width=getattr(config, "hidden_size", 0),
            vocabulary=getattr(config, "vocab_size", 0),
            matrices=_matrix_shapes(largest) or ((1, 1),),
        )

    @property
    def total(self) -> int:
        """The number of all parameters."""
        return self.inside + self.outside

    @property
    def head(self) -> int:
        """The size of a head over the vocabulary."""
        return self.vocabulary * self.width

    @property
    def matrix(self) -> int:
        """The number of weights in the largest matrix."""
        return max(outputs * inputs for outputs, inputs in self.matrices)

    @property
    def features(self) -> int:
        """The number of values that all of a block's matrices give for one token."""
        return sum(outputs for outputs, _ in self.matrices)


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _matrix_shapes(block: nn.Module) -> tuple[tuple[int, int], ...]:
    shapes = []
    for module in block.modules():
        matrix = matrix_of(module)
        if matrix is not None:
            outputs, inputs = matrix.weight().shape
            shapes.append((outputs, inputs))
    return tuple(shapes)
