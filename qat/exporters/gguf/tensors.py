"""A language model's tensors, as one of llama.cpp's architectures."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING

import gguf
from torch import Tensor

from qat.exporters.gguf import prediction_head, rotary, settings
from qat.exporters.gguf.architectures import ARCHITECTURES
from qat.exporters.gguf.families.base import Architecture, Settings
from qat.exporters.gguf.layout import Layout, role_of
from qat.exporters.gguf.tensor_set import TensorSet, has_tensor_scale, needs_fp32
from qat.exporters.weights import head_is_embedding
from qat.storage.saved import origin_of
from qat.structure.sites import tower_modules

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TENSOR_HEADER_BYTES = 112  # Its description, and its padding.
_EXPERTS = Layout(
    {
        "experts.gate_up_proj": "ffn_gate_exps.weight ffn_up_exps.weight",
        "experts.down_proj.weight": "ffn_down_exps.weight",
        "experts.down_proj": "ffn_down_exps.weight",
    }
)
_PREDICTION_ROLES = {"nextn.eh_proj", "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"}


class Tensors(TensorSet):
    """The tensors of a model's main file: the language model, and any prediction head."""

    def __init__(self, model: "PreTrainedModel", architecture: Architecture) -> None:
        self.architecture = architecture
        self._is_tied = head_is_embedding(model)
        left_out = tower_modules(model)
        if self._is_tied:
            left_out.add(model.get_output_embeddings())
        kept = {name for name, module in model.named_modules() if module not in left_out}
        config = model.config.get_text_config()
        super().__init__(
            model, config, architecture.layout, lambda key: key.rpartition(".")[0] in kept
        )
        codes = {name: code for code, name in gguf.MODEL_ARCH_NAMES.items()}
        self._name_map = gguf.get_tensor_name_map(
            codes[architecture.name], config.num_hidden_layers + 1
        )

    def names(self, key: str) -> list[str]:
        declared = self._layout.names_of(key) or _EXPERTS.names_of(key)
        if declared:
            return declared
        owner, _, leaf = key.replace("language_model.", "").rpartition(".")
        # The library's table knows GPT-2 under both names of its checkpoints, but not all of each.
        for known in (owner, owner.removeprefix("transformer.")):
            name = self._name_map.get_name(known)
            if name:
                return [f"{name}.{leaf}"]
        raise ValueError(f"llama.cpp has no place for {key}")

    def objections(self) -> Iterator[str]:
        """Say where the architecture would compute otherwise. Raise for a tensor that it lacks."""
        for key in self._floats:
            self.names(key)
        if not (self._is_tied or self.architecture.has_separate_head):
            yield "llama.cpp takes its embedding for its head, so tie them and give them one format"
        for key, layer in self._quantized.items():
            roles = set(map(role_of, self.names(key)))
            if not has_tensor_scale(layer):
                continue
            name = key.rpartition(".")[0]
            advice = "which nvfp4 needs; iq4_nl and q4_k are as small"
            if getattr(layer, "bias", None) is not None and min(roles).startswith("ffn"):
                # It would scale an MLP's bias together with the product.
                yield f"llama.cpp has no tensor scale for {name} with its bias, {advice}"
            elif not roles <= set(self.architecture.scaled_roles):
                yield f"llama.cpp has no tensor scale for {name}, {advice}"

    def settings(self) -> Settings:
        """Return the sizes and constants that go with these tensors."""
        keys = settings.settings_of(self.architecture, self.config)
        if self._prediction_head:
            keys |= {"block_count": keys["block_count"] + 1, "nextn_predict_layers": 1}
        return keys

    def has_prediction_head(self) -> bool:
        return bool(self._prediction_head)

    def without_a_place(self) -> set[str]:
        """Name the tensors of the source that neither the model uses nor the file holds."""
        held = {name for parameter in self._prediction_head.values() for name in parameter.parts}
        return origin_of(self.model).unused.keys() - held

    def most_overhead(self) -> int:
        """Bound the bytes of tensor headers, of widening to fp32, and of what is no parameter."""
        keys = [*self._floats, *self._quantized, *self._prediction_head]
        in_fp32 = list(rotary.factors(self.architecture, self.config).values())
        count = sum(len(self.names(key)) for key in keys) + len(in_fp32) + 1
        for key, tensor in self._floats.items():
            if tensor.ndim > 1 and needs_fp32(self.names(key)[0]):
                in_fp32.append(tensor)
        nbytes = _TENSOR_HEADER_BYTES * count
        for key, parameter in self._prediction_head.items():
            for tensor in parameter.parts.values():
                if tensor.ndim == 1 or needs_fp32(self.names(key)[0]):
                    in_fp32.append(tensor)
                else:
                    nbytes += tensor.nbytes
        return nbytes + 4 * sum(tensor.numel() for tensor in in_fp32)

    def _other_values(self) -> Iterator[tuple[str, Tensor]]:
        for key, parameter in self._prediction_head.items():
            yield from self._converted(key, parameter.values())
        yield from rotary.factors(self.architecture, self.config).items()

    @cached_property
    def _prediction_head(self) -> dict[str, prediction_head.Parameter]:
        """Return the source's head if it is whole, since llama.cpp refuses a file with a part."""
        if not self.architecture.drafts or "full_attention" not in self.config.layer_types:
            return {}
        depth = self.config.num_hidden_layers
        parameters = prediction_head.parameters_of(origin_of(self.model).unused, depth)
        like_it = f"blk.{self.config.layer_types.index('full_attention')}."
        names = [name for key in (*self._floats, *self._quantized) for name in self.names(key)]
        needed = {role_of(name) for name in names if name.startswith(like_it)} | _PREDICTION_ROLES
        with suppress(ValueError):  # It has a tensor that llama.cpp has no place for.
            roles = [role_of(name) for key in parameters for name in self.names(key)]
            if sorted(roles) == sorted(needed):
                return parameters
        return {}


def tensors_of(model: "PreTrainedModel") -> Tensors:
    """Return a model's tensors in the first architecture that computes it. Raise if none does."""
    model_type = None
    if hasattr(model, "lm_head"):
        model_type = getattr(model.config.get_text_config(), "model_type", None)
    if model_type not in ARCHITECTURES:
        raise ValueError(
            f"gguf export knows the causal models {', '.join(ARCHITECTURES)}, not "
            f"{model_type or type(model).__name__}; export to 'packed' or 'compressed-tensors'"
        )
    config = model.config.get_text_config()
    for architecture in ARCHITECTURES[model_type]:
        if not architecture.is_for(config):
            continue
        tensors = Tensors(model, architecture)
        objections = chain(settings.objections(architecture, config), tensors.objections())
        objection = next(objections, None)
        if objection is None:
            return tensors
    raise ValueError(f"gguf cannot hold this {model_type}: {objection}")
