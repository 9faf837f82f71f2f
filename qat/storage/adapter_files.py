"""Reads a PEFT adapter's folder: which model it was trained on and how it changes its shape."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from qat.storage.adapter_base import own_base
from qat.storage.checkpoint_files import read_weight_file
from qat.storage.json_files import read_json
from qat.storage.known_files import CONFIG
from qat.storage.places import Place

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")

_VOCABULARY_SIZED = re.compile(
    r".*\.(embed_tokens|lm_head|wte|word_embeddings|embed_in|embed_out|tok_embeddings|shared)"
    r"(\.token_adapter)?(\.base_layer)?\.weight"
)
_CLASSIFIER = re.compile(r".*\.(score|classifier|classifier\.out_proj)\.weight")
# For each of PEFT's task types, the name of transformers' table of the classes with such a head.
_HEADS = {
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES",
    "FEATURE_EXTRACTION": "MODEL_MAPPING_NAMES",
}


class Adapter:
    """A PEFT adapter whose kind can be merged. Making one reads its config and maps its weights."""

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
        file = place.fetch_first(_WEIGHT_FILES)
        if file is None:
            raise ValueError(f"the adapter has no {_WEIGHT_FILES[0]}")
        self.file = file
        self.tensors = read_weight_file(file)

    def base(self) -> str:
        """Return the base model's folder, or its name on the hub.

        PEFT records a relative path as it was typed. It led from the working directory of the
        training, which is most often a folder that holds the adapter.
        """
        name = self.settings.get("base_model_name_or_path")
        if not name:
            raise ValueError(f"its {ADAPTER_CONFIG} names no base_model_name_or_path")
        own = own_base(self.place.folder, name)
        if own is not None:
            return str(own)
        starts = [Path()]
        if self.place.commit is None:
            folder = self.place.folder.resolve()
            starts += [folder, *folder.parents]
        folders: dict[Path, Path] = {}  # each real folder, and the first path that leads to it
        for start in starts:
            path = start / Path(name).expanduser()
            if (path / CONFIG).is_file():
                folders.setdefault(path.resolve(), path)
        if len(folders) > 1:
            raise ValueError(
                f"the adapter's base {name} may be {' or '.join(map(str, sorted(folders)))}; give "
                f"its whole path as base_model_name_or_path in {ADAPTER_CONFIG}"
            )
        return str(next(iter(folders.values()), name))

    def vocabulary_size(self, base_size: int) -> int:
        """Return how many tokens the model had when the adapter was trained."""
        saved_sizes = [
            len(tensor)
            for name, tensor in self.tensors.items()
            if _VOCABULARY_SIZED.fullmatch(name)
        ]
        if base_size in saved_sizes:
            return base_size
        if saved_sizes:
            return min(saved_sizes)
        tokens = self.settings.get("trainable_token_indices") or self.settings.get("token_indices")
        if isinstance(tokens, dict):  # each layer has a list of its own
            tokens = [token for layer_tokens in tokens.values() for token in layer_tokens]
        last_token = max(tokens or [0])
        return int(max(base_size, last_token + 1))

    def give_vocabulary(self, config: "PreTrainedConfig") -> None:
        """Change the base's config to the vocabulary size that the adapter was trained on."""
        text_config = config.get_text_config()
        if hasattr(text_config, "vocab_size"):
            text_config.vocab_size = self.vocabulary_size(text_config.vocab_size)

    def give_head(self, config: "PreTrainedConfig") -> None:
        """Change the base's config to that of the class which the adapter was trained on."""
        class_name = self._class_name(config.model_type)
        if isinstance(class_name, str):
            config.architectures = [class_name]
        for name, tensor in self.tensors.items():
            if _CLASSIFIER.fullmatch(name) and len(tensor) != config.num_labels:
                config.num_labels = len(tensor)
        if (self.place.folder / CONFIG).is_file():  # PEFT itself does not save the labels' names
            labels = read_json(self.place.folder / CONFIG).get("id2label") or {}
            if len(labels) == config.num_labels:
                config.id2label = {int(index): label for index, label in labels.items()}
                config.label2id = {label: int(index) for index, label in labels.items()}

    def _class_name(self, model_type: str) -> object:
        """Return the name of the class that the adapter was trained on, if its config tells."""
        from transformers.models.auto import modeling_auto

        task_type = self.settings.get("task_type")
        if task_type in _HEADS:
            return getattr(modeling_auto, _HEADS[task_type]).get(model_type)
        return (self.settings.get("auto_mapping") or {}).get("base_model_class")
