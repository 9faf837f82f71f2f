"""An export in ONNX Runtime or in mlx-lm, as a module that is called like the trained model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from qat.storage.configs import read_generation_config
from qat.storage.known_files import GENERATION

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

Feed = Callable[[list[int]], Tensor]
"""Takes the next tokens of one sequence, and returns the logits after each."""


class Served(nn.Module, ABC):
    """A model in another runtime. Its inputs and outputs are torch's tensors, on the CPU."""

    def __init__(self, folder: Path, config: "PreTrainedConfig") -> None:
        from transformers import GenerationConfig

        super().__init__()
        self.config = config
        self.name_or_path = str(folder)
        self.generation_config = GenerationConfig.from_model_config(config)
        if (folder / GENERATION).is_file():
            self.generation_config = read_generation_config(folder / GENERATION)
        # Callers take a model's device from its first parameter.
        self.anchor = nn.Parameter(torch.empty(0), requires_grad=False)

    @property
    def writes_text(self) -> bool:
        """Whether it is a causal language model."""
        return True

    @abstractmethod
    def start(self, **source: Tensor) -> Feed:
        """Begin a sequence with an empty cache. An encoder-decoder takes its `source`."""

    def forward(self, input_ids: Tensor | None = None, **inputs: Any) -> Any:
        """Return a language model's `logits`. Each document of a row runs alone."""
        from transformers.modeling_outputs import CausalLMOutput

        unread = inputs.keys() - {"use_cache", "position_ids"}
        if input_ids is None or unread:
            raise ValueError(f"this export reads tokens alone, but the data has {min(unread)}")
        positions = inputs.get("position_ids")
        rows = []
        for index, row in enumerate(input_ids.cpu()):
            starts = []
            if positions is not None:
                starts = ((positions[index, 1:] == 0).nonzero()[:, 0] + 1).tolist()
            documents = row.tensor_split(starts)
            rows.append(torch.cat([self.start()(document.tolist()) for document in documents]))
        return CausalLMOutput(logits=torch.stack(rows))


class MlxModel(Served):
    """A folder in mlx-lm."""

    def __init__(self, folder: Path, config: "PreTrainedConfig") -> None:
        from mlx_lm.utils import load_model

        super().__init__(folder, config)
        self.mlx_model = load_model(folder)[0]

    def start(self, **source: Tensor) -> Feed:
        import mlx.core as mx
        from mlx_lm.models.cache import make_prompt_cache

        cache = make_prompt_cache(self.mlx_model)

        def feed(ids: list[int]) -> Tensor:
            logits = self.mlx_model(mx.array([ids]), cache=cache)
            return torch.from_numpy(np.array(logits[0].astype(mx.float32)))

        return feed


class OnnxModel(Served):
    """The graphs of a folder, in ONNX Runtime's CPU provider."""

    def __init__(self, folder: Path, config: "PreTrainedConfig") -> None:
        from qat.exporters.onnx import graphs

        super().__init__(folder, config)
        self._encoder = None
        if config.is_encoder_decoder:
            self._encoder = Session(folder / graphs.ENCODER)
            self._main = Session(folder / graphs.DECODER)
        else:
            self._main = Session(folder / graphs.MODEL)
        self._past = [name for name in self._main.shapes if name.startswith(graphs.PAST)]

    @property
    def writes_text(self) -> bool:
        return bool(self._past) and self._encoder is None

    def forward(self, input_ids: Tensor | None = None, **inputs: Any) -> Any:
        from transformers.utils import ModelOutput

        if self.writes_text:
            return super().forward(input_ids, **inputs)
        if input_ids is not None:
            inputs["input_ids"] = input_ids
        if self._encoder is None:
            return ModelOutput(self._main.run(inputs))
        ids = inputs["decoder_input_ids"]
        step = self._encoded(inputs) | self._empty_cache(len(ids)) | {"input_ids": ids}
        return ModelOutput({"logits": self._main.run(step)["logits"]})

    def start(self, **source: Tensor) -> Feed:
        state = self._empty_cache(1) | self._encoded(source)

        def feed(ids: list[int]) -> Tensor:
            earlier = state[self._past[0]].shape[2]
            step = {
                "input_ids": torch.tensor([ids]),
                "attention_mask": torch.ones(1, earlier + len(ids), dtype=torch.long),
                "position_ids": torch.arange(earlier, earlier + len(ids))[None],
            }
            logits, *present = self._main.run(state | step).values()
            state.update(zip(self._past, present, strict=True))
            return logits[0]

        return feed

    def _encoded(self, source: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the decoder's inputs that follow from its source."""
        if self._encoder is None:
            return {}
        encoded = self._encoder.run(source)
        if "input_ids" in source:
            whole = torch.ones_like(source["input_ids"])
            encoded["encoder_attention_mask"] = source.get("attention_mask", whole)
        return encoded

    def _empty_cache(self, batch: int) -> dict[str, Tensor]:
        cache = {}
        for name in self._past:
            _, heads, _, width = self._main.shapes[name]
            cache[name] = torch.zeros(batch, heads, 0, width)
        return cache


class Session:
    """One graph, which takes and returns torch's tensors by their names."""

    def __init__(self, path: Path) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # Errors are raised, and need not be printed too.
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self.path = path
        self.shapes = {value.name: value.shape for value in self._session.get_inputs()}

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return all of the graph's outputs, in its order."""
        names = [value.name for value in self._session.get_outputs()]
        outputs = self._session.run(None, self.arrays(inputs))
        return dict(zip(names, map(torch.from_numpy, outputs), strict=True))

    def arrays(self, inputs: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
        """Pick the inputs that the graph has. A text needs no mask and no token types."""
        given = dict(inputs)
        first = given[next(iter(self.shapes))]
        given.setdefault("attention_mask", torch.ones(first.shape, dtype=torch.long))
        given.setdefault("token_type_ids", torch.zeros(first.shape, dtype=torch.long))
        arrays = {}
        for name in self.shapes:
            dtype = torch.float32 if given[name].is_floating_point() else torch.long
            arrays[name] = given[name].to("cpu", dtype).numpy()
        return arrays
