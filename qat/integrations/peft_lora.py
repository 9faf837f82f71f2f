"""Rounds PEFT's LoRA together with its base weight, so that merging the two changes no bit."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from torch.func import functional_call

from qat.layers.linear import Projection
from qat.storage import adapter_base
from qat.utils.files import PathLike

if TYPE_CHECKING:
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)

_MARK = "_rounds_with_adapter"  # an attribute of the quantized layers of an adapter's base
_PLAIN_LORA = (
    "plain LoRA in fp32, on linear layers: no DoRA, lora_bias, modules_to_save or trainable tokens"
)


class RoundedLora(lora.Linear):
    """Computes Q(W + BA) x, as LR-QAT does, where PEFT's own gives Q(W) x + BA x."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.disable_adapters or self.merged:
            return super().forward(x, *args, **kwargs)
        if not _is_plain_lora(self) or kwargs.get("adapter_names") is not None:
            raise ValueError(f"a layer that is rounded with its adapter takes {_PLAIN_LORA}")
        weight = self.base_layer.weight
        adapted = {"weight": (weight + _weight_update(self)).to(weight.dtype)}
        result: Tensor = functional_call(self.base_layer, adapted, (x,), tie_weights=False)
        return result

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """Merge as `forward` adds. PEFT's safe merge would round BA to the base's dtype first."""
        if safe_merge:
            for adapter in self.lora_A:
                if not self.get_delta_weight(adapter).isfinite().all():
                    raise ValueError("the adapter holds values that are not finite")
        super().merge(safe_merge=False, adapter_names=adapter_names)


def round_with_future_adapters(model: nn.Module) -> None:
    """Have each LoRA layer that PEFT will put around a quantized layer of `model` be rounded."""
    _watch_new_layers()
    for module in model.modules():
        if isinstance(module, Projection):
            vars(module)[_MARK] = True


@cache
def _watch_new_layers() -> None:
    """Make each LoRA layer that PEFT builds around a marked layer a `RoundedLora`, from now on.

    PEFT has no hook for the layers that it makes, but torch reports each new submodule.
    """

    def choose_class(module: nn.Module, name: str, child: nn.Module | None) -> None:
        if type(module) is lora.Linear and name == "base_layer" and hasattr(child, _MARK):
            module.__class__ = RoundedLora

    nn.modules.module.register_module_module_registration_hook(choose_class)


def keep_base_in_saves(model: Any, base: Path, identity: str) -> None:
    """Have a PEFT model's `save_pretrained` put its base, now in `base`, beside the adapter."""
    vars(model)["save_pretrained"] = partial(_save_with_base, model, base, identity)


def _save_with_base(
    model: Any, base: Path, identity: str, save_directory: PathLike, *args: Any, **kwargs: Any
) -> None:
    """Save the adapter, with its base in a subfolder. `identity` is the base's `base_id`."""
    folder = Path(save_directory, adapter_base.FOLDER).resolve()
    if kwargs.get("is_main_process", True) and adapter_base.base_id(folder) != identity:
        if adapter_base.base_id(base) == identity:
            adapter_base.link_base(base, folder)
        else:  # it has been removed or replaced since
            with without_adapters(model.get_base_model()):
                adapter_base.write_base(model.get_base_model(), folder, identity)
    for config in model.peft_config.values():
        config.base_model_name_or_path = str(folder)
    type(model).save_pretrained(model, save_directory, *args, **kwargs)


def check_adapters(model: nn.Module) -> None:
    """Refuse a PEFT model whose adapters cannot be merged exactly."""
    for name, module in model.named_modules():
        is_from_peft = isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)
        if is_from_peft and not _is_plain_lora(module):
            raise ValueError(f"{name} cannot be merged exactly. That takes {_PLAIN_LORA}")
    layers = _lora_layers(model).values()
    dropouts = [dropout for layer in layers for dropout in layer.lora_dropout.values()]
    if any(isinstance(dropout, nn.Dropout) for dropout in dropouts):
        logger.warning("lora_dropout ends when quantization starts: the sum has a single input.")


def has_learned(model: nn.Module) -> bool:
    """Return whether any LoRA changes its layer. The matrices B start as zeros."""
    layers = _lora_layers(model).values()
    return any(b.weight.any() for layer in layers for b in layer.lora_B.values())


@contextmanager
def without_adapters(model: "PreTrainedModel") -> Iterator[dict[str, lora.Linear]]:
    """Take the LoRA layers out of the model until leaving, and yield them by name.

    Meanwhile the base layers are under their own names, and may be swapped. A LoRA whose base
    layer is quantized afterwards becomes a `RoundedLora`.
    """
    layers = _lora_layers(model)
    for name, layer in layers.items():
        model.set_submodule(name, layer.base_layer)
    try:
        yield layers
    finally:
        for name, layer in layers.items():
            layer.base_layer = model.get_submodule(name)
            if isinstance(layer.base_layer, Projection):
                layer.__class__ = RoundedLora
            model.set_submodule(name, layer)


@torch.no_grad()
def add_updates(layers: dict[str, lora.Linear], sign: int) -> None:
    """Add each layer's BA to its base weight, or subtract it if `sign` is -1."""
    for layer in layers.values():
        layer.base_layer.weight.add_(_weight_update(layer), alpha=sign)


def _lora_layers(model: nn.Module) -> dict[str, lora.Linear]:
    return {
        name: module for name, module in model.named_modules() if isinstance(module, lora.Linear)
    }


def _is_plain_lora(layer: object) -> bool:
    if not isinstance(layer, lora.Linear) or layer.lora_variant or any(layer.lora_bias.values()):
        return False
    return all(parameter.dtype == torch.float32 for parameter in layer.lora_A.parameters())


def _weight_update(layer: lora.Linear) -> Any:
    """Return BA, summed over the active adapters, exactly as PEFT's merge computes it."""
    adapters = [adapter for adapter in layer.active_adapters if adapter in layer.lora_A]
    with torch.autocast(layer.base_layer.weight.device.type, enabled=False):
        return sum(layer.get_delta_weight(adapter) for adapter in adapters)
