"""PEFT's layers in a model in memory: which can be merged, and what their merged weights are.

Those are LoRA and DoRA on linear layers and embeddings, and the trained copies of
`modules_to_save`. Their tensors may be sharded. Importing this module needs PEFT.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from torch import Tensor, nn

from qat.conversion.fused_head import running_version
from qat.layers.base import QuantizedLayer
from qat.utils.fsdp import gathered

MERGEABLE = "LoRA or DoRA on linear layers and embeddings, without lora_bias, and modules_to_save"


def unmergeable_part(model: nn.Module) -> str | None:
    """Return the name of a part of the model's adapters that no weight can hold, if any."""
    for name, config in getattr(model, "peft_config", {}).items():
        if config.is_prompt_learning:
            return f"the prompt of the adapter {name}"
    for name, module in model.named_modules():
        if isinstance(module, ModulesToSaveWrapper):
            if any(isinstance(inner, BaseTunerLayer) for inner in module.modules()):
                return name
        elif isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):  # noqa: SIM102
            if not is_mergeable_lora(module):
                return name
    return None


def is_mergeable_lora(layer: Any) -> bool:
    """Return whether `merged_weight` is all that this layer computes with."""
    if not isinstance(layer, lora.Linear | lora.Embedding) or any(layer.lora_bias.values()):
        return False
    if not all(layer.use_dora.get(adapter) for adapter in layer.lora_variant):
        return False
    return not layer.lora_variant or len(layer.active_adapters) <= 1


def merges_exactly(model: nn.Module) -> bool:
    """Return whether the model computes what its quantized layers would with merged weights."""
    if unmergeable_part(model) is not None:
        return False
    for layer in lora_layers(model).values():
        if isinstance(layer.base_layer, QuantizedLayer) and not hasattr(layer, "rounds_with_base"):
            return False
    return True


def lora_layers(model: nn.Module) -> dict[str, Any]:
    """Return the LoRA layers around linear layers and embeddings, under all their names."""
    modules = model.named_modules(remove_duplicate=False)
    return {name: m for name, m in modules if isinstance(m, lora.Linear | lora.Embedding)}


def saved_modules(model: nn.Module) -> dict[str, Any]:
    """Return the wrappers of `modules_to_save`, under all their names."""
    modules = model.named_modules(remove_duplicate=False)
    return {name: m for name, m in modules if isinstance(m, ModulesToSaveWrapper)}


def versions(wrapper: Any) -> dict[str, nn.Module]:
    """Return the original and each adapter's copy in such a wrapper, by their names in it."""
    copies = {f"modules_to_save.{name}": copy for name, copy in wrapper.modules_to_save.items()}
    return {"original_module": wrapper.original_module, **copies}


@contextmanager
def without_adapters(model: nn.Module, originals: bool) -> Iterator[dict[str, Any]]:
    """Take PEFT's layers out of the model until leaving, and yield them by name.

    Meanwhile the modules that they hold are under their own names, and may be swapped. Of a module
    in `modules_to_save` that is the copy that runs, or with `originals` the frozen one.
    """
    layers = lora_layers(model)
    inner_names = dict.fromkeys(layers, "base_layer")
    for name, wrapper in saved_modules(model).items():
        layers[name] = wrapper
        inner_names[name] = running_version(wrapper)
        if originals:
            inner_names[name] = "original_module"
    for name, layer in layers.items():
        model.set_submodule(name, layer.get_submodule(inner_names[name]))
    try:
        yield layers
    finally:
        for name, layer in layers.items():
            layer.set_submodule(inner_names[name], model.get_submodule(name))
        for name, layer in layers.items():
            model.set_submodule(name, layer)


def merged_weight(layer: Any) -> Tensor:
    """Return W + BA, scaled as DoRA says, in W's dtype. The bits are those of PEFT's fp32 merge."""
    base = gathered(layer.base_layer.weight)
    weight = base
    with torch.autocast(base.device.type, enabled=False):
        for adapter in unmerged_adapters(layer):
            weight = weight + weight_update(layer, adapter)
            if adapter in layer.lora_variant:
                weight = dora_factors(layer, adapter, weight) * weight
    return weight.to(base.dtype)


def unmerged_adapters(layer: Any) -> list[str]:
    """Return the adapters that a LoRA layer adds to its base weight as it runs."""
    if layer.disable_adapters or layer.merged:
        return []
    return [adapter for adapter in layer.active_adapters if adapter in layer.r]


def low_rank_factors(layer: Any, adapter: str) -> tuple[Tensor, Tensor]:
    """Return an adapter's matrices B and A, in fp32."""
    if isinstance(layer, lora.Embedding):
        b, a = layer.lora_embedding_B[adapter], layer.lora_embedding_A[adapter]
    else:
        b, a = layer.lora_B[adapter].weight, layer.lora_A[adapter].weight
    return gathered(b).float(), gathered(a).float()


def weight_update(layer: Any, adapter: str) -> Tensor:
    """Return an adapter's scaled BA, laid out as the base weight is."""
    b, a = low_rank_factors(layer, adapter)
    update = (b @ a).mul_(layer.scaling[adapter])
    if _input_axis(layer) == 0:
        return update.T
    return update


def dora_factors(layer: Any, adapter: str, adapted: Tensor) -> Tensor:
    """Return what DoRA multiplies `adapted`, which is W + BA, by. Its norm has no gradient."""
    magnitudes = gathered(layer.lora_magnitude_vector[adapter].weight).float()
    return (magnitudes / output_norms(layer, adapted.detach())).unsqueeze(_input_axis(layer))


def output_norms(layer: Any, weight: Tensor) -> Tensor:
    """Return the norm of the weights behind each output of a LoRA layer."""
    norms: Tensor = torch.linalg.norm(weight.movedim(_input_axis(layer), 1), dim=1)
    return norms


def _input_axis(layer: Any) -> int:
    if isinstance(layer, lora.Embedding) or layer.fan_in_fan_out:
        return 0
    return 1
