"""The `mmproj` file, which holds a vision tower and its projection into the language model."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gguf
import torch
from torch import Tensor

from qat.exporters import seal
from qat.exporters.base import Tokenizer
from qat.exporters.destination import numbered, spare_name
from qat.exporters.gguf import metadata, settings
from qat.exporters.gguf.architectures import PROJECTORS
from qat.exporters.gguf.families.base import GELU, Settings
from qat.exporters.gguf.reading import check_values
from qat.exporters.gguf.tensor_set import TensorSet, has_tensor_scale, needs_fp32
from qat.exporters.gguf.vocabulary import text_tokenizer
from qat.exporters.weights import weight_format
from qat.storage.json_files import read_json
from qat.storage.provenance import source_files, source_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# llama.cpp's GELU is the one with tanh, which is within 0.0005 of the other.
_ACTIVATION_KEYS = dict.fromkeys((*GELU, "gelu"), "vision_use_gelu") | {"silu": "vision_use_silu"}


class ProjectorTensors(TensorSet):
    """A multimodal model's vision tower. One that llama.cpp cannot compute is refused."""

    def __init__(self, model: "PreTrainedModel", tokenizer: Tokenizer) -> None:
        tower = getattr(model.config, "vision_config", None)
        if tower is None or model.config.model_type not in PROJECTORS:
            raise ValueError(f"it knows only the vision towers of {', '.join(PROJECTORS)}")
        self.projector = PROJECTORS[model.config.model_type]
        self._processor = tokenizer
        pattern = re.compile(self.projector.parameters)
        super().__init__(model, tower, self.projector.layout, lambda key: bool(pattern.search(key)))
        objection = next(self._objections(), None)
        if objection is not None:
            raise ValueError(objection)

    def names(self, key: str) -> list[str]:
        names = self._layout.names_of(key)
        if not names:
            raise ValueError(f"llama.cpp has no place for {key}")
        return [re.sub(r"^blk\.", "v.blk.", name) for name in names]

    def limits(self) -> Iterator[str]:
        """Say what the file lacks, and where llama.cpp sees otherwise than transformers."""
        yield "llama.cpp resizes images in its own way, so its answers about them differ slightly."
        yield from self.projector.limits
        if getattr(self.model.config, "audio_config", None) is not None:
            yield "The mmproj file holds the vision tower only, so the model does not hear."

    def write_file(self, path: Path) -> None:
        """Write the file, and raise unless it reads back as the model's tower."""
        self.write(self._writer(path), path.parent)
        check_values(self, path)

    def differences(self, path: Path) -> Iterator[str]:
        """Say where the mmproj file at `path` is not this tower."""
        try:
            check_values(self, path)
        except KeyError as error:
            yield f"{path.name} lacks {error}"
        except ValueError as error:
            yield f"{path.name}: {error}"
        for difference in metadata.differences_from(self._writer, path):
            yield f"{path.name}: {difference}"

    def _writer(self, path: Path) -> gguf.GGUFWriter:
        """Make a writer that has all the metadata, and no tensors yet."""
        writer = gguf.GGUFWriter(path, "clip")
        writer.add_string("qat.export", seal.UNSEALED)
        writer.add_type(gguf.GGUFType.MMPROJ)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        settings.add_settings(writer, self._settings())
        return writer

    def _objections(self) -> Iterator[str]:
        config = self.model.config
        yield from settings.unmet_assumptions(config, self.projector.assumed_config(config))
        activation = settings.activation_of(self.config)
        if activation not in _ACTIVATION_KEYS:
            yield f"llama.cpp has no {activation} for a vision tower"
        token = self.projector.row_break
        if token is not None and token not in text_tokenizer(self._processor).get_vocab():
            yield f"the tokenizer lacks {token}"
        for key in self._floats:
            self.names(key)
        for key, layer in self._quantized.items():
            if has_tensor_scale(layer) or needs_fp32(self.names(key)[0]):
                yield f"llama.cpp cannot run {key} in {layer.spec.weight}"

    def _settings(self) -> Settings:
        tower = self.config
        mean, deviation = self._normalization()
        keys = {
            "clip_has_vision_encoder": True,
            "clip_projector_type": self.projector.name,
            "vision_projection_dim": self.model.config.get_text_config().hidden_size,
            "vision_image_size": getattr(tower, "image_size", None),
            "vision_patch_size": tower.patch_size,
            "vision_embedding_length": tower.hidden_size,
            "vision_feed_forward_length": tower.intermediate_size,
            "vision_block_count": getattr(tower, "depth", None) or tower.num_hidden_layers,
            "vision_head_count": getattr(tower, "num_heads", None) or tower.num_attention_heads,
            "vision_image_mean": mean,
            "vision_image_std": deviation,
            _ACTIVATION_KEYS[settings.activation_of(tower)]: True,
        }
        return keys | self.projector.extra_settings(self.model.config)

    def _normalization(self) -> tuple[list[float], list[float]]:
        """Return the mean and the standard deviation of each colour, as the processor has them."""
        stated = self._image_processor_config()
        if stated.get("do_normalize") is False:
            return [0.0] * 3, [1.0] * 3
        mean = stated.get("image_mean") or self.projector.image_mean
        deviation = stated.get("image_std") or self.projector.image_std
        return _for_each_colour(mean), _for_each_colour(deviation)

    def _image_processor_config(self) -> dict[str, Any]:
        """Return the settings of the processor that was given, or else of the source's."""
        given = getattr(self._processor, "image_processor", None)
        if given is not None:
            return dict(given.to_dict())
        files = source_files(source_of(self.model), follow_links=True)
        if "processor_config.json" in files:
            nested = read_json(files["processor_config.json"]).get("image_processor")
            if nested:
                return dict(nested)
        if "preprocessor_config.json" in files:
            return dict(read_json(files["preprocessor_config.json"]))
        return {}

    def _other_values(self) -> Iterator[tuple[str, Tensor]]:
        if self.projector.row_break is None:
            return
        index = text_tokenizer(self._processor).get_vocab()[self.projector.row_break]
        embedding = self.model.get_input_embeddings()
        table = embedding.weight
        if weight_format(embedding) is not None:
            table = embedding.rounded(dtype=torch.float32)
        yield "v.token_embd.img_break", table[index].detach().cpu().float()


def tower_of(model: "PreTrainedModel", tokenizer: Tokenizer) -> ProjectorTensors | None:
    """Return the model's vision tower, or None if it has none that llama.cpp can compute."""
    try:
        return ProjectorTensors(model, tokenizer)
    except ValueError:
        return None


def projector_name(path: Path) -> str:
    """Choose a name beside the GGUF file `path`, other than that of a file that a user made."""
    return spare_name(path.parent, _names(path), seal.is_intact)


def projector_of(path: Path) -> Path | None:
    """Find the mmproj file beside a GGUF file. The export's own goes before any other."""
    files = [path.with_name(name) for name in _names(path) if path.with_name(name).is_file()]
    return max(files, key=_how_surely_exported, default=None)


def _how_surely_exported(file: Path) -> tuple[bool, bool]:
    """Rank an export's file first, then one that was changed since, and a user's own last."""
    return seal.is_intact(file), seal.stated_checksum(file) is not None


def _names(path: Path) -> list[str]:
    # llama.cpp finds the file in a repository or a folder by the word in its name.
    return numbered("mmproj", f"-{path.name}")


def _for_each_colour(value: Any) -> list[float]:
    """Turn one number, or three, into three."""
    return torch.tensor(value, dtype=torch.float64).expand(3).tolist()
