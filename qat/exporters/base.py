"""`Exporter`: what a runtime can hold, and how its files are written."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from qat.conversion.modes import quantized_layers, sharing_copy
from qat.conversion.prepare import prepare
from qat.exporters.problems import Problem
from qat.layers import LayerSpec
from qat.storage.side_files import side_files

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Tokenizer: TypeAlias = "PreTrainedTokenizerBase | None"
HELD_BYTES = 2**27
"""How much of an export may wait in memory. The rest waits on disk."""
_CONFIGS_AND_CARD_BYTES = 2**14
_TENSOR_HEADER_BYTES = 2**10


class Companion(NamedTuple):
    """A file that goes beside an export that is one file, as Ollama's Modelfile does."""

    name: str
    content: str | Callable[[Path], None]
    """Its text, or a function that writes it and checks it."""
    usage: dict[str, str]
    """For the card: by runtime, the lines that use it."""


class Exporter(ABC):
    """Writes models for one runtime.

    A subclass needs `problems`, `write` and `verify`. The other methods have defaults, and come in
    three groups: for training with the runtime's numerics, for the card, and for forecasts of size.
    """

    file_name: ClassVar[str | None] = None
    """If the export is one file and not a folder: its name in a run's folder."""
    holds_dynamic_scales: ClassVar[bool] = False
    """Whether the runtime measures the tensor scales of activations, or needs them frozen."""
    vocabulary_bytes: ClassVar[int] = 72
    """What the tokenizer takes for each token, roughly."""
    weight_formats: ClassVar[tuple[str, ...]] = ("int4g32", "int8")
    """What `default_weights` chooses from, the best first. It need not hold them all."""

    @abstractmethod
    def problems(self, model: nn.Module, tokenizer: Tokenizer) -> list[Problem]:
        """List what the runtime cannot hold of `model`. An empty list says that it holds it all.

        This must read no weights, since it is asked before training, about a meta model.
        `--target-size` also asks about a bare `ModuleList`, and heeds only problems of layers.
        """

    @abstractmethod
    def write(self, model: nn.Module, path: Path, tokenizer: Tokenizer) -> tuple[int, int]:
        """Write the export, and return the bytes that the quantized weights take and their number.

        The model may be larger than memory, so work on one layer at a time. Any layer may be
        packed, so take its codes from `layer.pack` and its values from `layer.rounded`.
        """

    @abstractmethod
    def verify(self, model: nn.Module, path: Path) -> None:
        """Read `path` back, and raise a ValueError unless it holds what the model computes with."""

    # For training with the runtime's numerics.

    def problems_of_layers(self, model: nn.Module) -> list[Problem]:
        """List only those `problems` that name layers. Override this if the others are slow."""
        return [problem for problem in self.problems(model, None) if problem.layers]

    def as_served(self, spec: LayerSpec) -> LayerSpec:
        """Return the same formats with the runtime's scale rules and scale types."""
        return spec

    def default_weights(self, model: nn.Module) -> str:
        """Return the best weight format that the runtime holds at all of a float model's widths.

        The model may be a meta model, and stays as it is. If no format fits every layer, the one
        that fits the most is returned, so that `problems` can name the layers to exclude.
        """
        refused = {}
        for descriptor in self.weight_formats:
            spec = self.as_served(LayerSpec(descriptor))
            trial = sharing_copy(model)
            prepare(trial, spec)
            problems = self.problems(nn.ModuleList(quantized_layers(trial).values()), None)
            refused[str(spec.weight)] = sum(len(problem.layers) for problem in problems)
            if not refused[str(spec.weight)]:
                break
        return min(refused, key=refused.__getitem__)

    def default_exclusions(self, model: nn.Module) -> list[str]:
        """Return patterns of the layers that must stay in float beside `default_weights`."""
        return []

    def joined(self, model: nn.Module) -> list[tuple[str, ...]]:
        """Name the sets of layers that the runtime runs as one matrix, with one tensor scale."""
        return []

    # For the card.

    def usage(self, model: nn.Module, name: str) -> dict[str, str]:
        """Return, by runtime, the lines that run the export `name` from beside it."""
        return {}

    def limits(self, model: nn.Module, tokenizer: Tokenizer) -> list[str]:
        """Return a sentence on each way in which the runtime is not exact. They are logged too."""
        return []

    def companions(self, model: nn.Module, path: Path, tokenizer: Tokenizer) -> list[Companion]:
        """Return the files that go beside the file `path`, under names that no user's file has."""
        return []

    # For forecasts of size.

    def float_bytes(self, parameter: Tensor, source: torch.dtype, unchanged: bool) -> int:
        """Return what a float parameter takes, which the source held in the dtype `source`."""
        if unchanged:
            return parameter.numel() * source.itemsize
        return parameter.numel() * torch.float32.itemsize

    def left_out(self, model: nn.Module) -> set[nn.Module]:
        """Return the modules that the export does not hold."""
        return set()

    def other_bytes(self, model: nn.Module, tokenizer: Tokenizer) -> int:
        """Bound what the export takes beside the parameters and the source's unused tensors."""
        sizes = {name: path.stat().st_size for name, path in side_files(model, tokenizer).items()}
        if tokenizer is not None:
            with tempfile.TemporaryDirectory() as folder:
                tokenizer.save_pretrained(folder)
                for path in Path(folder).iterdir():
                    sizes[path.name] = max(sizes.get(path.name, 0), path.stat().st_size)
        buffers = sum(buffer.nbytes for buffer in model.buffers())
        headers = _TENSOR_HEADER_BYTES * len(model.state_dict())
        return sum(sizes.values()) + buffers + headers + _CONFIGS_AND_CARD_BYTES
