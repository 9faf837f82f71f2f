"""A PEFT adapter's folder: which model it was trained on, and what it changes about its shape."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from qat.storage.json_files import read_json
from qat.storage.known_files import CONFIG
from qat.storage.places import Place
from qat.utils.tensors import read_tensors

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_VOCABULARY_SIZED = re.compile(
    r".*\.(embed_tokens|lm_head|wte|word_embeddings|embed_in|embed_out|tok_embeddings|shared)"
    r"(\.token_adapter)?(\.base_layer)?\.weight"
)
_CLASSIFIER = re.compile(r".*\.(score|classifier|classifier\.out_proj)\.weight")
# By PEFT's `task_type`: transformers' table of the classes with such a head.
_HEADS = {
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES",
    "FEATURE_EXTRACTION": "MODEL_MAPPING_NAMES",
}


class Adapter:
    """Making one reads its config, and maps its weights."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.settings = read_json(place.folder / ADAPTER_CONFIG)
        if self.settings.get("num_virtual_tokens"):
            raise ValueError(
                f"the adapter is of the kind {self.settings.get('peft_type')}, which adds to the "
                "model's input and cannot be merged into its weights; quantize its base instead"
            )
        if self.settings.get("layer_replication"):
            raise ValueError(
                "the adapter repeats layers of its base; merge it with PEFT's merge_and_unload, "
                "and give the result"
            )
        file = next(filter(None, map(place.fetch, _WEIGHTS)), None)
        if file is None:
            raise ValueError(f"the adapter has no {_WEIGHTS[0]}")
        self.file = file
        self.tensors: dict[str, Tensor]
        if file.suffix == ".bin":
            self.tensors = torch.load(file, "cpu", weights_only=True)
        else:
            self.tensors = read_tensors(file)

    def base(self) -> str:
        """The base model's folder, or its name on the hub.

        PEFT records a relative path as it was typed. It led from the working directory of the
        training, which is most often a folder that holds the adapter.
        """
        name = self.settings.get("base_model_name_or_path")
        if not name:
            raise ValueError(f"its {ADAPTER_CONFIG} names no base_model_name_or_path")
        starts = [Path()]
        if self.place.commit is None:
            folder = self.place.folder.resolve()
            starts += [folder, *folder.parents]
        paths = [start / Path(name).expanduser() for start in starts]
        folders = {path.resolve(): path for path in reversed(paths) if (path / CONFIG).is_file()}
        if len(folders) > 1:
            raise ValueError(
                f"the adapter's base {name} may be {' or '.join(map(str, sorted(folders)))}; give "
                f"its whole path as base_model_name_or_path in {ADAPTER_CONFIG}"
            )
        return str(next(iter(folders.values()), name))

    def vocabulary_size(self, base_size: int) -> int:
        """How many tokens the model had when the adapter was trained."""
        sizes = [len(t) for name, t in self.tensors.items() if _VOCABULARY_SIZED.fullmatch(name)]
        if sizes:
            return base_size if base_size in sizes else min(sizes)
        tokens = self.settings.get("trainable_token_indices") or self.settings.get("token_indices")
        if isinstance(tokens, dict):
            tokens = [token for listed in tokens.values() for token in listed]
        return int(max(base_size, max(tokens or [0]) + 1))

    def give_head(self, config: "PreTrainedConfig") -> None:
        """Change the base's config to that of the class which the adapter was trained on."""
        from transformers.models.auto import modeling_auto

        name = (self.settings.get("auto_mapping") or {}).get("base_model_class")
        if self.settings.get("task_type") in _HEADS:
            classes = getattr(modeling_auto, _HEADS[self.settings["task_type"]])
            name = classes.get(config.model_type)
        if isinstance(name, str):
            config.architectures = [name]
        for key, tensor in self.tensors.items():
            if _CLASSIFIER.fullmatch(key) and len(tensor) != config.num_labels:
                config.num_labels = len(tensor)
        if (self.place.folder / CONFIG).is_file():  # PEFT itself does not save the labels' names
            labels = read_json(self.place.folder / CONFIG).get("id2label") or {}
            if len(labels) == config.num_labels:
                config.id2label = {int(index): label for index, label in labels.items()}
                config.label2id = {label: int(index) for index, label in labels.items()}
