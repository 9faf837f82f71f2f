"""`Exporter`: what a runtime can hold, and how its files are written."""

import tempfile
from abc import ABC, abstractmethod
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from qat.conversion.manifest import describe
from qat.conversion.modes import quantized_layers
from qat.exporters.weights import forward_spec, key_value_quantizers
from qat.layers import LayerSpec
from qat.layers.base import QuantizedLayer
from qat.storage.side_files import side_files

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Tokenizer: TypeAlias = "PreTrainedTokenizerBase | None"
HELD_BYTES = 2**27
"""How much of an export may wait in memory. The rest waits on disk."""
_ABOUT_A_MODEL, _ABOUT_A_TENSOR = 2**14, 2**10  # bytes of configs, the card and headers


class Companion(NamedTuple):
    """A file that goes beside an export that is one file."""

    name: str
    text: str
    usage: dict[str, str]
    """For the card: by runtime, the lines that use it."""


class Exporter(ABC):
    """The model may be larger than memory, so work on one layer at a time."""

    file_name: ClassVar[str | None] = None
    """If the export is one file and not a folder: its name in a run's folder."""
    runs_our_layers: ClassVar[bool] = False
    """Whether the runtime is this package, which also holds dynamic scales and `kv`."""
    kv_formats: ClassVar[tuple[str, ...]] = ()
    """Otherwise, the formats of keys and values that it holds."""
    vocabulary_bytes: ClassVar[int] = 72
    """What the tokenizer takes for each token, roughly."""

    def as_served(self, spec: LayerSpec) -> LayerSpec:
        """The same formats with the runtime's scale rules and scale types, to train with."""
        return spec

    def joined(self, model: nn.Module) -> list[tuple[str, ...]]:
        """The layers that the runtime joins under one tensor scale, if it joins unusual ones."""
        return []

    @abstractmethod
    def nearest(self, spec: LayerSpec) -> LayerSpec:
        """The closest spec that the runtime computes exactly."""

    def obstacle(self, layer: QuantizedLayer) -> str | None:
        """Why else it cannot hold this layer, from its shape alone."""
        return None

    def unheld(self, model: nn.Module) -> dict[str, list[str]]:
        """What it cannot hold, each with the names of the modules that have it."""
        problems = defaultdict(list)
        for name, layer in quantized_layers(model).items():
            spec = forward_spec(layer.spec)
            if (nearest := self.nearest(spec)) != spec:
                problems[f"{spec}; the nearest that would work is {nearest}"].append(name)
            elif obstacle := self.obstacle(layer):
                problems[obstacle].append(name)
        if not self.runs_our_layers:
            way_out = f"use kv={self.kv_formats[0]}" if self.kv_formats else "leave out `kv`"
            for name, cached in key_value_quantizers(model).items():
                if cached.qtype.desc not in self.kv_formats:
                    problems[f"quantized keys and values in {cached.qtype}; {way_out}"].append(name)
            for name, module in model.named_modules():
                if hasattr(module, "base_layer"):
                    problems["a PEFT adapter; qat's own LoRA mode merges exactly"].append(name)
        return problems

    def check(self, model: nn.Module, tokenizer: Tokenizer) -> None:  # noqa: B027
        """Raise if it cannot hold the model as a whole."""

    def float_bytes(self, parameter: Tensor, source: torch.dtype, unchanged: bool) -> int:
        """What a parameter in float takes, which the source held in that dtype."""
        return parameter.numel() * (source.itemsize if unchanged else 4)

    def left_out(self, model: nn.Module) -> set[nn.Module]:
        """The modules that the export does not hold."""
        return set()

    def other_bytes(self, model: nn.Module, tokenizer: Tokenizer) -> int:
        """The most that it takes beside the parameters' values and the source's unused tensors."""
        sizes = {name: path.stat().st_size for name, path in side_files(model, tokenizer).items()}
        with tempfile.TemporaryDirectory() as folder:
            if tokenizer is not None:
                tokenizer.save_pretrained(folder)
            for path in Path(folder).iterdir():
                sizes[path.name] = max(sizes.get(path.name, 0), path.stat().st_size)
        described = _ABOUT_A_MODEL + _ABOUT_A_TENSOR * len(model.state_dict())
        return sum(sizes.values()) + sum(tensor.nbytes for tensor in model.buffers()) + described

    def usage(self, model: nn.Module, name: str) -> dict[str, str]:
        """For the card: by runtime, the lines that run the export `name` from beside it."""
        if not self.runs_our_layers:
            return {}
        if not hasattr(type(model), "base_model_prefix"):
            return {"qat": f"import qat\n\nmodel = qat.load({f'./{name}'!r}, model=float_model)"}
        return {"transformers, with qat": "import qat\n" + loading_lines(model, name)}

    def limits(self, model: nn.Module, tokenizer: Tokenizer) -> list[str]:
        """For the log and the card: a sentence on each way in which the runtime is not exact."""
        return []

    def companions(self, model: nn.Module, path: Path, tokenizer: Tokenizer) -> list[Companion]:
        """The files that go beside the export at `path`, under names that no user's file has."""
        return []

    @abstractmethod
    def write(self, model: nn.Module, path: Path, tokenizer: Tokenizer) -> tuple[int, int]:
        """Returns the bytes that the quantized weights take, and their number."""

    @abstractmethod
    def verify(self, model: nn.Module, path: Path) -> None:
        """Read `path` back, and raise unless it holds what the model computes with."""


def loading_class(model: nn.Module) -> str:
    """The class of transformers that opens the model's export."""
    description = describe(model)
    if not description["remote_code"]:
        return str(description["class"])
    known = getattr(model.config, "auto_map", {}).items()
    return next((k for k, v in known if v == description["remote_code"]), "AutoModel")


def loading_lines(model: nn.Module, name: str) -> str:
    """Python that opens the folder `name` with transformers."""
    cls = loading_class(model)
    options = ", trust_remote_code=True" * bool(describe(model)["remote_code"])
    call = f"{cls}.from_pretrained({f'./{name}'!r}{options})"
    return f"from transformers import {cls}\n\nmodel = {call}"
