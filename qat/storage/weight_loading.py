"""Loads a pretrained model through transformers, with its weights left in their files."""

import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from qat.storage import checkpoint_files
from qat.storage.adapter_files import Adapter
from qat.storage.chatglm import load_chatglm
from qat.storage.checkpoint_files import Checkpoint
from qat.storage.peft_adapter import merge
from qat.storage.places import Place

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


@dataclass
class WeightLoader:
    """Loads one checkpoint, and merges an adapter into it if there is one."""

    model_class: type["PreTrainedModel"]
    config: "PreTrainedConfig"
    """The base's config, with the adapter's head but still with its own vocabulary."""
    base: Place
    adapter: Adapter | None
    is_chatglm: bool
    checkpoint: Checkpoint | None = None
    """The tensors, if their format can be mapped. While they are held, no export of this model has
    to dequantize them again."""

    def load(self) -> "PreTrainedModel":
        """Return the model. Each of its parameters is mapped from a file, and is finite."""
        files = checkpoint_files.fetch_weights(self.base)
        if self.is_chatglm:
            model = load_chatglm(self.base.folder)
            missing: list[str] = []
        elif files and files[0].suffix == ".safetensors":
            model, missing = self._load_mapped()
        else:
            model, missing = self._from_pretrained(torch.float32)
        checkpoint_files.map_the_rest(model, self.checkpoint or {})

        if self.adapter is not None:
            merge(model, self.adapter)
            state = model.state_dict()
            for name in missing:
                if state[name].isnan().any():
                    raise OSError(f"neither the adapter nor its base holds {name}")
        if not self.checkpoint:
            checkpoint_files.check_finite(model.state_dict(), "the checkpoint")
        return model

    def _load_mapped(self) -> tuple["PreTrainedModel", list[str]]:
        """Load safetensors files so that each tensor keeps its dtype, and so needs no copy."""
        self.checkpoint = checkpoint_files.read_checkpoint(self.base.folder)
        checkpoint_files.check_finite(self.checkpoint, "the checkpoint")
        model, missing = self._from_pretrained(checkpoint_files.usual_dtype(self.checkpoint))
        if checkpoint_files.restore_dtypes(model, self.checkpoint):
            return model, missing
        return self._from_pretrained(torch.float32)  # in which no tensor loses a bit

    def _from_pretrained(self, dtype: torch.dtype) -> tuple["PreTrainedModel", list[str]]:
        """Return the model, and the names of the tensors that the checkpoint lacks.

        Only an adapter can bring those, as it does a new head. They are filled with NaN until then.
        """
        options: dict[str, Any] = {
            "config": copy.deepcopy(self.config),
            "dtype": dtype,
            "output_loading_info": True,
            "ignore_mismatched_sizes": self.adapter is not None,
        }
        if self.checkpoint:
            options["state_dict"] = dict(self.checkpoint)
            model, outcome = self.model_class.from_pretrained(None, **options)
            model.config.name_or_path = self.base.name
        else:
            options |= self.base.hub_options()
            model, outcome = self.model_class.from_pretrained(self.base.address, **options)

        mismatched = [name for name, *_ in outcome["mismatched_keys"]]
        missing = sorted({*outcome["missing_keys"], *mismatched})
        state = model.state_dict()
        for name in missing:
            if self.adapter is None or not state[name].is_floating_point():
                raise OSError(f"its checkpoint lacks {name}")
            state[name].fill_(torch.nan)
        return model, missing
