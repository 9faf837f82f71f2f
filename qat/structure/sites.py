"""Finds the modules of a model that hold weight matrices, and what each could become."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from qat.layers import QConv2d, QLinear
from qat.layers.base import QuantizedLayer
from qat.layers.embedding import QEmbedding, QScaledEmbedding
from qat.layers.experts import QDenseExperts, QExperts
from qat.layers.keyvalue import cache_argument
from qat.layers.linear import QConv1D
from qat.layers.multihead import QMultiheadAttention
from qat.layers.ranges import Observer
from qat.structure import families

if TYPE_CHECKING:
    from transformers import PreTrainedModel


_SENSES = re.compile("vision|visual|audio|image")
TOWER, ROUTER = "vision or audio tower", "MoE router"

_COUNTERPARTS: dict[type[nn.Module], type[QuantizedLayer]] = {
    nn.Linear: QLinear,
    NonDynamicallyQuantizableLinear: QLinear,
    nn.Conv2d: QConv2d,
    nn.Embedding: QEmbedding,
    nn.MultiheadAttention: QMultiheadAttention,
}
# Classes of other libraries go by name, so that none of them has to be imported.
_COUNTERPARTS_BY_NAME: dict[str, type[QuantizedLayer]] = {
    "Conv1D": QConv1D,
    "FalconLinear": QLinear,
    "Llama4TextExperts": QDenseExperts,
    "Gemma2TextScaledWordEmbedding": QScaledEmbedding,
    "Gemma3TextScaledWordEmbedding": QScaledEmbedding,
    "GemmaTextScaledWordEmbedding": QScaledEmbedding,
}


@dataclass(frozen=True)
class Site:
    """A module with weight matrices of its own."""

    names: tuple[str, ...]  # several if the module is registered more than once
    module: nn.Module
    target: type[QuantizedLayer] | None  # None: there is no quantized layer for it
    role: str | None
    special: str | None  # why a bare spec leaves it alone

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def matrices(self) -> list[nn.Parameter]:
        return own_matrices(self.module)

    def becomes(self, *kinds: type) -> bool:
        return self.target is not None and issubclass(self.target, kinds)


def survey(model: nn.Module) -> list[Site]:
    """Reads no weight values, so it works on meta and sharded models."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"expected a torch.nn.Module, not {type(model).__name__}")
    names: dict[nn.Module, list[str]] = {}
    for name, module in _modules(model, ""):
        if own_matrices(module):
            names.setdefault(module, []).append(name)
    roles, head, towers = families.roles(model), _head_modules(model), tower_modules(model)
    sites = []
    for module, (name, *aliases) in names.items():
        special = None
        if isinstance(module, nn.Embedding):
            special = "embedding"
        elif module in towers:
            special = TOWER
        elif module in head:
            special = "output head"
        elif _is_router(model, name):
            special = ROUTER
        elif any(part.startswith("lora_") for part in name.split(".")):
            special = "adapter"
        role = roles.get(name.removesuffix(".base_layer"))
        sites.append(Site((name, *aliases), module, _counterpart(module), role, special))
    return sites


def attention_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The innermost attention modules that take a cache."""
    return {
        name: module
        for name, module in model.named_modules()
        if cache_argument(module) and sum(bool(cache_argument(m)) for m in module.modules()) == 1
    }


def tower_modules(model: nn.Module) -> set[nn.Module]:
    """In a language model that also sees or hears, all that is not the language model."""
    models: list[PreTrainedModel] = [
        m for m in model.modules() if hasattr(type(m), "base_model_prefix")
    ]
    if not models or not models[0].can_generate() or models[0].config.is_encoder_decoder:
        return set()
    outer = models[0]
    if not any(_SENSES.search(name) for name in outer.config.sub_configs):
        return set()
    table = outer.get_input_embeddings()
    language = next(m for m in reversed(models) if table in m.modules())
    own = {m for name, m in language.named_modules() if not _SENSES.search(name)}
    own |= {m for m in outer.modules() if language in m.modules()}
    return set(outer.modules()) - own - {outer.get_output_embeddings()}


def own_matrices(module: nn.Module) -> list[nn.Parameter]:
    named = module.named_parameters(recurse=False)
    return [p for name, p in named if p.ndim >= 2 and "bias" not in name]


def _modules(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    yield name, module
    # `named_children` would hide the second name of a module that has two.
    for child_name, child in module._modules.items():
        if child is not None and not isinstance(child, Observer):
            yield from _modules(child, f"{name}.{child_name}" if name else child_name)


def _counterpart(module: nn.Module) -> type[QuantizedLayer] | None:
    if isinstance(module, QuantizedLayer):
        return type(module)
    if not all(p.is_floating_point() for p in own_matrices(module)):
        return None
    if getattr(module, "max_norm", None) is not None:  # such an embedding writes to its table
        return None
    if QExperts.accepts(module):
        return QExperts
    cls = type(module)
    for base, target in _COUNTERPARTS.items():
        # A subclass qualifies if it only changes how the layer is built or printed.
        harmless = ("__", "reset_parameters", "extra_repr")
        added = cls.__mro__[: cls.__mro__.index(base)] if issubclass(cls, base) else None
        if added is not None and all(k.startswith(harmless) for c in added for k in vars(c)):
            return target
    return _COUNTERPARTS_BY_NAME.get(cls.__name__)


def _head_modules(model: nn.Module) -> set[nn.Module]:
    """What a Hugging Face model adds on top of its base model."""
    outer: PreTrainedModel | None = next(
        (m for m in model.modules() if hasattr(type(m), "base_model_prefix")), None
    )
    if outer is None:
        return set()
    head = set(outer.modules()) - set(outer.base_model.modules())
    return head | {outer.get_output_embeddings()}


def _is_router(model: nn.Module, name: str) -> bool:
    parts = name.split(".")
    for depth, part in enumerate(parts):
        if part in ("gate", "router", "shared_expert_gate"):
            return hasattr(model.get_submodule(".".join(parts[:depth])), "experts")
    return False
