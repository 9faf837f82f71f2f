"""`fuse`: the built-in policy, which reads the family table, and the registry of users' own."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import torch
from torch import nn

from qat.fusion.replacer import (
    PolicyReport,
    Replacer,
    SubModuleReplacementDescription,
    is_changed,
    undo,
)
from qat.layers import apex
from qat.layers.attention import (
    baichuan_attention,
    bloom_attention,
    gpt_neo_attention,
    megatron_bert_attention,
)
from qat.layers.cache import SharedInput
from qat.layers.linear import Projection
from qat.layers.mlp import ACTIVATIONS, FusedGatedMlp
from qat.layers.norm import FusedLayerNorm, FusedRMSNorm
from qat.structure.accessors import Block, blocks
from qat.structure.families import find, fused_sets
from qat.structure.norms import form_of
from qat.utils.devices import device_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel


logger = logging.getLogger(__name__)

NORM_BACKENDS = ("torch", "apex", "group_norm")
_POLICIES: dict[str, type[Replacer]] = {}
_ATTENTION_METHODS: dict[str, Mapping[str, Callable[..., object]]] = {
    "gpt_neo": {"_attn": gpt_neo_attention},
    "bloom": {"forward": bloom_attention},
    "baichuan": {"forward": baichuan_attention},
    "megatron-bert": {"forward": megatron_bert_attention},
}


def fuse(model: nn.Module, *, norms: str | None = None, attention: str = "sdpa") -> PolicyReport:
    """Swap in fused norms, attention and MLPs. Parameters, their names and outputs stay the same.

    Args:
        model: It is changed in place, and after `prepare`. An unknown family gets only the norms.
        norms: "torch", "apex" or "group_norm"; by default apex where it works, else torch.
        attention: "sdpa", or one of transformers' FlashAttention names.

    Returns:
        What was `changed`, and why the rest was `left`.

    Raises:
        ValueError: The model is fused already, or a backend is unknown or cannot run.
    """
    if is_changed(model):
        raise ValueError("this model is fused already; call qat.unfuse first")
    kind = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
    if kind in _POLICIES:
        return _POLICIES[kind]().apply(model)
    report = FamilyPolicy(norms, attention).apply(model)
    if not blocks(model):
        logger.warning(
            "No policy knows %s, so only norms are fused; see qat.register_family.", kind
        )
        report.left[kind] = "its family is unknown"
    return report


def unfuse(model: nn.Module) -> PolicyReport:
    """Undo `fuse` and any other `Replacer`. The model keeps its current weights and formats.

    Args:
        model: It is changed in place, if it was fused.

    Returns:
        What was changed back.
    """
    return undo(model)


def register_policy(model_type: str, policy: type[Replacer]) -> None:
    """Have `fuse` use a policy of your own for one kind of model.

    Args:
        model_type: A `config.model_type`, or the name of a model's class.
        policy: A subclass of `Replacer`.

    Raises:
        ValueError: `policy` is something else.
    """
    if not (isinstance(policy, type) and issubclass(policy, Replacer)):
        raise ValueError(f"a policy is a subclass of qat.Replacer, not {policy!r}")
    _POLICIES[model_type] = policy


class FamilyPolicy(Replacer):
    def __init__(self, norms: str | None = None, attention: str = "sdpa") -> None:
        if norms is not None and norms not in NORM_BACKENDS:
            raise ValueError(f"norms must be one of {', '.join(NORM_BACKENDS)}, not {norms!r}")
        if attention != "sdpa" and not attention.startswith("flash_attention_"):
            raise ValueError(f"attention is 'sdpa' or 'flash_attention_N', not {attention!r}")
        self.norms, self.attention = norms, attention

    def module_policy(self) -> None:
        known = blocks(self.model)
        self._fuse_norms(known)
        if not known:
            return
        self._share_inputs()
        self._choose_attention(known[0])
        for block in known:
            self._fuse_mlp(block)
            if block.family.name in _ATTENTION_METHODS:
                attention = block.module.get_submodule(block.family.attention)
                methods = _ATTENTION_METHODS[block.family.name]
                self.append_or_create_method_replacement(methods, attention)

    def _share_inputs(self) -> None:
        for names in fused_sets(self.model):
            readers = defaultdict(list)
            for layer in map(self.model.get_submodule, names):
                if isinstance(layer, Projection):
                    readers[layer.quantizer.input_treatment].append(layer)
            for layers in readers.values():
                shared = {"quantizer.shared_input": SharedInput(len(layers))}
                for layer in layers if len(layers) > 1 else ():
                    self.append_or_create_attribute_replacement(shared, layer)

    def _fuse_norms(self, known: list[Block]) -> None:
        with_apex = apex.chosen(self.norms, device_of(self.model))
        backend = "apex" if with_apex else self.norms or "torch"
        listed = {b.module.get_submodule(path) for b in known for path in b.family.norms}
        for name, norm in self.model.named_modules():
            if (form := form_of(norm) if name else None) == "layer":
                self._replace(name, FusedLayerNorm, {"backend": backend})
            elif form is not None:
                self._replace(name, FusedRMSNorm, {"style": form, "backend": backend})
            elif norm in listed:
                self.leave(name, f"{type(norm).__name__} is not a plain LayerNorm or RMSNorm")

    def _fuse_mlp(self, block: Block) -> None:
        family = block.family
        if not family.gated or family.down is None:
            return
        path = family.down.rpartition(".")[0]
        mlp, name = find(block.module, path), f"{block.name}.{path}".strip(".")
        config = getattr(mlp, "config", None)
        activation = getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", "")
        if config is None and (own := getattr(mlp, "act_fn", None)) is not None:
            x = torch.linspace(-8, 8, 33)
            activation = next((n for n, (f, _) in ACTIVATIONS.items() if f(x).equal(own(x))), own)
        if activation not in ACTIVATIONS:
            self.leave(name, f"there is no fused form of the activation {activation!r}")
            return
        projections = tuple(p.rpartition(".")[2] for p in (*family.mlp_in, family.down))
        self._replace(name, FusedGatedMlp, {"projections": projections, "activation": activation})

    def _choose_attention(self, block: Block) -> None:
        owners = (m for m in self.model.modules() if hasattr(type(m), "base_model_prefix"))
        owner: PreTrainedModel | None = next(owners, None)
        if owner is None or block.family.name in _ATTENTION_METHODS:
            if self.attention != "sdpa":
                raise ValueError(f"{block.family.name} can only be fused with attention='sdpa'")
        elif self.attention != "sdpa":
            try:
                owner.get_correct_attn_implementation(self.attention)
            except ImportError as error:
                raise ValueError(f"{self.attention} cannot run: {error}") from None
            self._set_attention(owner)
        elif getattr(owner.config, "attn_logit_softcapping", None) is not None:
            self.leave("attention", "SDPA cannot cap the scores; FlashAttention can")
        elif owner.config._attn_implementation == "eager" and owner._supports_sdpa:
            self._set_attention(owner)

    def _set_attention(self, owner: nn.Module) -> None:
        change = {"config._attn_implementation": self.attention}
        self.append_or_create_attribute_replacement(change, owner)

    def _replace(self, name: str, cls: type[nn.Module], options: Mapping[str, object]) -> None:
        description = SubModuleReplacementDescription(name, cls, options)
        self.append_or_create_submodule_replacement(description, self.model)
