"""The few counts from which the memory and the time of any work on a model follow."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self, cast

from qat.structure.matrices import matrix_of
from qat.structure.stacks import blocks_or_none

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Cost(NamedTuple):
    memory: float
    """Bytes on the device at the peak."""
    operations: float
    """Floating-point operations in products, or as many as would take as long."""


@dataclass(frozen=True)
class Sizes:
    """Counts of values. A model that keeps no list of blocks counts as one block."""

    blocks: int
    block: int
    """The parameters of the largest block."""
    inside: int
    outside: int
    """The parameters of all the blocks, and the others."""
    width: int
    vocabulary: int
    matrices: tuple[tuple[int, int], ...]
    """The shapes of the largest block's matrices, as (outputs, inputs)."""

    @classmethod
    def of(cls, model: "PreTrainedModel") -> Self:
        """From shapes alone."""
        blocks = blocks_or_none(model) or [model]
        counts = [sum(p.numel() for p in block.parameters()) for block in blocks]
        largest = blocks[counts.index(max(counts))]
        matrices = tuple(
            cast(tuple[int, int], tuple(matrix.weight().shape))
            for matrix in filter(None, map(matrix_of, largest.modules()))
        )
        config, total = model.config.get_text_config(), sum(p.numel() for p in model.parameters())
        width, vocabulary = (getattr(config, name, 0) for name in ("hidden_size", "vocab_size"))
        shapes = matrices or ((1, 1),)
        return cls(
            len(blocks), max(counts), sum(counts), total - sum(counts), width, vocabulary, shapes
        )

    @property
    def matrix(self) -> int:
        """The largest."""
        return max(outputs * inputs for outputs, inputs in self.matrices)

    @property
    def features(self) -> int:
        """What a block's matrices give for one token."""
        return sum(outputs for outputs, _ in self.matrices)
