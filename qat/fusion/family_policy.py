"""The built-in policy of `fuse`. It fuses the norms of any model, and more in a known family."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from qat.fusion.replacer import Replacer, SubModuleReplacementDescription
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
from qat.structure.stacks import outermost_pretrained
from qat.utils.devices import device_of

NORM_BACKENDS = ("torch", "apex", "group_norm")

# These families ignore transformers' attention interface, so they get methods that call SDPA.
_ATTENTION_METHODS: dict[str, Mapping[str, Callable[..., object]]] = {
    "gpt_neo": {"_attn": gpt_neo_attention},
    "bloom": {"forward": bloom_attention},
    "baichuan": {"forward": baichuan_attention},
    "megatron-bert": {"forward": megatron_bert_attention},
}


class FamilyPolicy(Replacer):
    """Fuses norms, gated MLPs and attention, and quantizes once an input that layers share."""

    def __init__(self, norms: str | None = None, attention: str = "sdpa") -> None:
        if norms is not None and norms not in NORM_BACKENDS:
            raise ValueError(f"norms must be one of {', '.join(NORM_BACKENDS)}, not {norms!r}")
        if attention != "sdpa" and not attention.startswith("flash_attention_"):
            raise ValueError(f"attention is 'sdpa' or 'flash_attention_N', not {attention!r}")
        self.norms = norms
        self.attention = attention

    def module_policy(self) -> None:
        known_blocks = blocks(self.model)
        self._fuse_norms(known_blocks)
        if not known_blocks:
            return
        self._share_inputs()
        self._choose_attention(known_blocks[0].family.name)
        for block in known_blocks:
            self._fuse_mlp(block)
            self._replace_attention_methods(block)

    def _fuse_norms(self, known_blocks: list[Block]) -> None:
        backend = self.norms or "torch"
        if apex.chosen(self.norms, device_of(self.model)):
            backend = "apex"
        expected_norms = {
            block.module.get_submodule(path)
            for block in known_blocks
            for path in block.family.norms
        }
        for name, module in self.model.named_modules():
            if not name:  # the model itself cannot be replaced
                continue
            form = form_of(module)
            if form == "layer":
                self._replace(name, FusedLayerNorm, backend=backend)
            elif form is not None:
                self._replace(name, FusedRMSNorm, style=form, backend=backend)
            elif module in expected_norms:
                self.leave(name, f"{type(module).__name__} is not a plain LayerNorm or RMSNorm")

    def _share_inputs(self) -> None:
        """Let q/k/v, and gate/up, quantize their input once, where they would do it alike."""
        for names in fused_sets(self.model):
            by_treatment = defaultdict(list)
            for name in names:
                layer = self.model.get_submodule(name)
                if isinstance(layer, Projection):
                    by_treatment[layer.quantizer.input_treatment].append(layer)
            for layers in by_treatment.values():
                if len(layers) < 2:
                    continue
                shared = {"quantizer.shared_input": SharedInput(len(layers))}
                for layer in layers:
                    self.append_or_create_attribute_replacement(shared, layer)

    def _fuse_mlp(self, block: Block) -> None:
        family = block.family
        if not family.gated or family.down is None:
            return
        path = family.down.rpartition(".")[0]
        name = f"{block.name}.{path}".strip(".")
        activation = _activation_of(find(block.module, path))
        if activation not in ACTIVATIONS:
            self.leave(name, f"there is no fused form of the activation {activation!r}")
            return
        projections = tuple(layer.rpartition(".")[2] for layer in (*family.mlp_in, family.down))
        self._replace(name, FusedGatedMlp, projections=projections, activation=activation)

    def _choose_attention(self, family_name: str) -> None:
        """Choose the attention through transformers' config, if the model heeds that."""
        pretrained: Any = outermost_pretrained(self.model)
        if pretrained is None or family_name in _ATTENTION_METHODS:
            if self.attention != "sdpa":
                raise ValueError(f"{family_name} can only be fused with attention='sdpa'")
        elif self.attention != "sdpa":
            try:
                pretrained.get_correct_attn_implementation(self.attention)
            except ImportError as error:
                raise ValueError(f"{self.attention} cannot run: {error}") from None
            self._set_attention(pretrained)
        elif getattr(pretrained.config, "attn_logit_softcapping", None) is not None:
            self.leave("attention", "SDPA cannot cap the scores; FlashAttention can")
        elif pretrained.config._attn_implementation == "eager" and pretrained._supports_sdpa:
            self._set_attention(pretrained)

    def _set_attention(self, pretrained: nn.Module) -> None:
        change = {"config._attn_implementation": self.attention}
        self.append_or_create_attribute_replacement(change, pretrained)

    def _replace_attention_methods(self, block: Block) -> None:
        methods = _ATTENTION_METHODS.get(block.family.name)
        if methods is not None:
            attention = block.module.get_submodule(block.family.attention)
            self.append_or_create_method_replacement(methods, attention)

    def _replace(self, name: str, cls: type[nn.Module], **options: object) -> None:
        description = SubModuleReplacementDescription(name, cls, options)
        self.append_or_create_submodule_replacement(description, self.model)


def _activation_of(mlp: nn.Module | None) -> Any:
    """Return the name of an MLP's activation, or the function itself if it has none that we know.

    An MLP without a config is told by what its `act_fn` computes.
    """
    config = getattr(mlp, "config", None)
    function = getattr(mlp, "act_fn", None)
    if config is not None or function is None:
        return getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", "")
    x = torch.linspace(-8, 8, 33)
    for name, (candidate, _) in ACTIVATIONS.items():
        if candidate(x).equal(function(x)):
            return name
    return function
