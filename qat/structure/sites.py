"""Finds the modules of a model that hold weight matrices, and the part that each one plays."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import nn

from qat.layers.base import QuantizedLayer
from qat.layers.keyvalue import cache_argument
from qat.layers.ranges import Observer
from qat.structure import families
from qat.structure.counterparts import counterpart_of
from qat.structure.counterparts import own_matrices as own_matrices
from qat.structure.stacks import is_pretrained, outermost_pretrained

if TYPE_CHECKING:
    from transformers import PreTrainedModel

TOWER = "vision or audio tower"
ROUTER = "MoE router"
_OTHER_MODALITY = re.compile("vision|visual|audio|image")
_ROUTER_NAMES = ("gate", "router", "shared_expert_gate")


@dataclass(frozen=True)
class Site:
    """A module with weight matrices of its own."""

    names: tuple[str, ...]
    """All of its names. It has several if it is registered more than once."""
    module: nn.Module
    target: type[QuantizedLayer] | None
    """The quantized layer that can take its place, if there is one."""
    role: str | None
    """Its role in a block of a known family, such as "mlp_down"."""
    special: str | None
    """What it is, if a spec without a plan leaves it in float, such as "embedding"."""

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def matrices(self) -> list[nn.Parameter]:
        return own_matrices(self.module)

    def becomes(self, *kinds: type) -> bool:
        """Return whether the module would be converted to a layer of one of these classes."""
        return self.target is not None and issubclass(self.target, kinds)


def survey(model: nn.Module) -> list[Site]:
    """Return the sites of `model`. No values are read, so meta and sharded models will do."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"expected a torch.nn.Module, not {type(model).__name__}")
    names_by_module: dict[nn.Module, list[str]] = {}
    for name, module in _modules_under_all_names(model, ""):
        if own_matrices(module):
            names_by_module.setdefault(module, []).append(name)
    roles = families.roles(model)
    head = _head_modules(model)
    towers = tower_modules(model)
    return [
        Site(
            names=tuple(names),
            module=module,
            target=counterpart_of(module),
            role=roles.get(names[0].removesuffix(".base_layer")),
            special=_special_part(model, names[0], module, head, towers),
        )
        for module, names in names_by_module.items()
    ]


def attention_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the innermost modules that take a key-value cache, by their names."""
    innermost = {}
    for name, module in model.named_modules():
        inner_modules = (inner for inner in module.modules() if inner is not module)
        if cache_argument(module) and not any(map(cache_argument, inner_modules)):
            innermost[name] = module
    return innermost


def tower_modules(model: nn.Module) -> set[nn.Module]:
    """Return the modules of a multimodal language model that do not belong to its text part."""
    models: list[PreTrainedModel] = list(filter(is_pretrained, model.modules()))
    if not models:
        return set()
    outer = models[0]
    if not outer.can_generate() or outer.config.is_encoder_decoder:
        return set()
    if not any(_OTHER_MODALITY.search(name) for name in outer.config.sub_configs):
        return set()
    # The language model is the innermost one that holds the token embedding.
    embedding = outer.get_input_embeddings()
    language = next(inner for inner in reversed(models) if embedding in inner.modules())
    text_part = {
        module for name, module in language.named_modules() if not _OTHER_MODALITY.search(name)
    }
    ancestors = {module for module in outer.modules() if language in module.modules()}
    return set(outer.modules()) - text_part - ancestors - {outer.get_output_embeddings()}


def _modules_under_all_names(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    yield name, module
    # `named_children` would hide the second name of a module that has two.
    for key, child in module._modules.items():
        if child is not None and not isinstance(child, Observer):
            yield from _modules_under_all_names(child, families.child_name(name, key))


def _special_part(
    model: nn.Module,
    name: str,
    module: nn.Module,
    head: Collection[nn.Module],
    towers: Collection[nn.Module],
) -> str | None:
    """Return the value of `Site.special`."""
    if isinstance(module, nn.Embedding):
        return "embedding"
    if module in towers:
        return TOWER
    if module in head:
        return "output head"
    if _is_router(model, name):
        return ROUTER
    if any(part.startswith("lora_") for part in name.split(".")):
        return "adapter"
    return None


def _head_modules(model: nn.Module) -> set[nn.Module]:
    """Return the modules that a transformers model adds on top of its base model."""
    outer: PreTrainedModel | None = outermost_pretrained(model)
    if outer is None:
        return set()
    head = set(outer.modules()) - set(outer.base_model.modules())
    return head | {outer.get_output_embeddings()}


def _is_router(model: nn.Module, name: str) -> bool:
    """Return whether `name` lies in a module that is named as a router, and has experts beside."""
    parts = name.split(".")
    for depth, part in enumerate(parts):
        if part in _ROUTER_NAMES:
            parent = model.get_submodule(".".join(parts[:depth]))
            return hasattr(parent, "experts")
    return False
