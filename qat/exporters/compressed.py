"""compressed-tensors: one layout, with the numerics of stock transformers or with those of vLLM."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor, nn

from qat.conversion.manifest import describe
from qat.exporters import vllm
from qat.exporters.as_source import Names, changed_dtype, float_tensors
from qat.exporters.base import HELD_BYTES, Exporter, Tokenizer, loading_lines
from qat.exporters.compressed_config import quantization_config, rotation_name
from qat.exporters.compressed_schemes import encode, input_tensors, scheme_of, static_scale
from qat.exporters.weights import (
    base_name,
    confirm,
    head_is_tied,
    key_value_quantizers,
    rounded_layers,
)
from qat.layers import LayerSpec
from qat.layers.base import QuantizedLayer
from qat.layers.experts import QExperts
from qat.qtypes import QType
from qat.qtypes.hadamard import rotate_channels
from qat.storage.compressed import decode
from qat.storage.origin import Origin
from qat.storage.saved import origin_of
from qat.storage.side_files import write_side_files
from qat.structure.families import fused_sets
from qat.structure.sites import attention_modules, tower_modules
from qat.utils.scratch import Scratch
from qat.utils.shards import read_shards, write_shards

if TYPE_CHECKING:
    from transformers import PreTrainedModel


# A weight's codes and scales are stored, so the rule that chose them does not matter.
_WEIGHTS = re.compile(
    r"(u?int[2-8]|int8sym|fp8e4m3)(g\d+|:tensor)?(:(bf16|fp16|fp32))?|fp8e4m3:128x128(:bf16)?"
    r"|(mxfp4|mxfp8e4m3)(:(rceil|ceil|even))?|nvfp4(:4over6)?"
)
# Transformers computes the scales of inputs, by these rules.
_SERVED_INPUTS = {"mxfp4": "mxfp4:even", "mxfp8e4m3": "mxfp8e4m3:rceil"}
_INPUTS = re.compile(r"(int[48]|fp8e4m3)(g\d+|:tensor)?(:bf16)?|mxfp4:even|mxfp8e4m3:rceil|nvfp4")
# It decodes experts as it loads them, from no more than codes and one level of scales.
_EXPERTS = re.compile(r"(int[2-8](sym)?(g\d+|:tensor)?|fp8e4m3(:tensor)?)(:..\d\d)?|mxfp4.*")


class CompressedTensors(Exporter):
    kv_formats = ("fp8e4m3:tensor", "fp8e4m3:tensor:bf16")
    as_stored: ClassVar[bool] = False
    """Whether what transformers rebuilds as it loads is taken apart again."""

    def float_bytes(self, parameter: Tensor, source: torch.dtype, unchanged: bool) -> int:
        return parameter.numel() * (source if unchanged else changed_dtype(source)).itemsize

    def as_served(self, spec: LayerSpec) -> LayerSpec:
        """Both runtimes hold free scales in bf16."""
        weight, inputs = spec.weight, spec.input
        if weight is not None and weight.format.rule.is_free:
            weight = QType(re.sub(":(fp32|fp16|bf16)", "", weight.desc) + ":bf16")
        if inputs is not None and inputs.desc in _SERVED_INPUTS:
            inputs = QType(_SERVED_INPUTS[inputs.desc])
        return replace(spec, weight=weight, input=inputs)

    def nearest(self, spec: LayerSpec) -> LayerSpec:
        weight, inputs = _nearest(spec.weight, _WEIGHTS), _nearest(spec.input, _INPUTS)
        if inputs is not None and (weight is None or not _pair(weight, inputs)):
            weight = QType(base_name(inputs)) if weight is None else weight
            inputs = _nearest(QType(base_name(weight)), _INPUTS)
            inputs = inputs if inputs is not None and _pair(weight, inputs) else QType("int8")
        return LayerSpec(weight, inputs, rotation=spec.rotation if weight else 0)

    def obstacle(self, layer: QuantizedLayer) -> str | None:
        spec = layer.spec
        if spec.rotation:
            return "a rotation, which transformers would skip; export to 'vllm', which runs it"
        read = spec.input is None and _EXPERTS.fullmatch(str(spec.weight))
        if isinstance(layer, QExperts) and spec.weight is not None and not read:
            formats = LayerSpec(spec.weight, spec.input)
            way_out = "export to 'vllm', or give them int4g32 weights alone"
            return f"experts in {formats}, which transformers misreads; {way_out}"
        return _misfit(layer)

    def problem(self, model: "PreTrainedModel") -> str | None:
        """Why its runtime cannot run the model as a whole."""
        layers = rounded_layers(model)
        if len({layer.spec.weight for layer in layers.values() if isinstance(layer, QExperts)}) > 1:
            return (
                "transformers reads all experts in one format; give them one, or export to 'vllm'"
            )
        return None

    def check(self, model: "PreTrainedModel", tokenizer: Tokenizer) -> None:
        _check_layout(model)
        if problem := self.problem(model):
            raise ValueError(problem)
        layers = rounded_layers(model)
        for names in fused_sets(model):
            joined = [
                layers[n] for n in names if n in layers and "nvfp4" in str(layers[n].spec.weight)
            ]
            if len(joined) > 1 and not all(m.quantizer.peers for m in joined):
                raise ValueError(
                    f"servers join {', '.join(names)} under one tensor scale, but these have their "
                    "own; convert the model with qat.prepare and share_scales=True"
                )

    def limits(self, model: "PreTrainedModel", tokenizer: Tokenizer) -> list[str]:
        limits = self._limits_of_weights(model)
        reason = self.runtimes(model)["vllm"]
        if reason is not None:
            limits.append(
                f"This is for transformers alone; to serve it, export to 'vllm'. There, {reason}."
            )
        return limits

    def runtimes(self, model: "PreTrainedModel") -> dict[str, str | None]:
        """For each runtime of this layout: why it would not compute what was trained, or None."""
        found: dict[str, str | None] = {}
        for runtime, exporter in (("transformers", CompressedTensors()), ("vllm", Vllm())):
            unheld = (f"{n[0]} cannot have {why}" for why, n in exporter.unheld(model).items())
            found[runtime] = next(unheld, None) or exporter.problem(model)
        names = Names(model, origin_of(model))
        if rebuilt := next(filter(names.is_rebuilt, _float_names(model)), None):
            other = "transformers" if self.as_stored else "vllm"
            found[other] = found[other] or f"{rebuilt} is not stored as that runtime expects it"
        return found

    def usage(self, model: "PreTrainedModel", name: str) -> dict[str, str]:
        lines = {
            "vllm": ("vLLM", f"vllm serve {shlex.quote(f'./{name}')}"),
            "transformers": ("transformers", loading_lines(model, name)),
        }
        if describe(model)["remote_code"]:
            lines["vllm"] = "vLLM", f"{lines['vllm'][1]} --trust-remote-code"
        return dict(lines[runtime] for runtime, why in self.runtimes(model).items() if why is None)

    def write(
        self, model: "PreTrainedModel", folder: Path, tokenizer: Tokenizer
    ) -> tuple[int, int]:
        names, scratch = Names(model, origin_of(model)), Scratch(HELD_BYTES)
        state = float_tensors(model, names, scratch, self.as_stored) | _activations(model, names)
        size = count = 0
        for layer, parameter, places in _parameters(model, names):
            for packed, pieces in zip(layer.pack(parameter), places, strict=True):
                count += torch.Size(packed.shape).numel()
                encoded = encode(packed, layer.spec.input, len(pieces))
                for place, tensors in zip(pieces, encoded, strict=True):
                    size += sum(tensor.nbytes for tensor in tensors.values())
                    state |= {f"{place}.{k}": scratch.keep(_own(t)) for k, t in tensors.items()}

        changes = {
            "architectures": [describe(model)["class"]],
            "dtype": torch.bfloat16,
            "quantization_config": quantization_config(model, names),
        }
        if model.can_generate():
            changes["tie_word_embeddings"] = head_is_tied(model)
        folder.mkdir()
        write_shards(folder, state)
        write_side_files(model, tokenizer, folder, changes)
        return size, count

    def verify(self, model: "PreTrainedModel", folder: Path) -> None:
        """Decodes each layer with the library's own code."""
        tensors, names = read_shards(folder), Names(model, origin_of(model))
        modules: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            place, _, last = key.rpartition(".")
            modules.setdefault(place, {})[last] = tensor
        for layer, parameter, places in _parameters(model, names):
            assert layer.spec.weight is not None
            scheme = scheme_of(layer.spec.weight, layer.spec.input)
            trained = layer.rounded(parameter, torch.bfloat16)
            matrices = trained if isinstance(layer, QExperts) else [trained]
            for expected, pieces in zip(matrices, places, strict=True):
                found = [
                    decode(modules[place], scheme, scheme.format).bfloat16() for place in pieces
                ]
                confirm(pieces[0], torch.cat(found), expected)
        others = float_tensors(model, names, Scratch(HELD_BYTES), self.as_stored)
        for name, tensor in (others | _activations(model, names)).items():
            if name not in names.origin.unused:
                confirm(name, tensors[name], tensor)

    def _limits_of_weights(self, model: nn.Module) -> list[str]:
        limits = []
        for weight in dict.fromkeys(layer.spec.weight for layer in rounded_layers(model).values()):
            assert weight is not None and weight.format.element is not None
            if weight.format.rule.is_free and weight.format.scale_type != "bf16":
                exact = self.as_served(LayerSpec(weight)).weight
                limits.append(
                    f"The runtime may round the scales of {weight} to bf16; {exact} is exact there."
                )
            if 32 % weight.format.element.bits:
                limits.append(f"To read {weight}, transformers needs compressed-tensors 0.21.")
        return limits


class Vllm(CompressedTensors):
    as_stored = True

    def as_served(self, spec: LayerSpec) -> LayerSpec:
        return replace(super().as_served(spec), input=vllm.served_inputs(spec.input))

    def joined(self, model: nn.Module) -> list[tuple[str, ...]]:
        return vllm.joined_sets(model)

    def nearest(self, spec: LayerSpec) -> LayerSpec:
        stored = super().nearest(spec)
        return vllm.nearest(replace(stored, input=spec.input))

    def obstacle(self, layer: QuantizedLayer) -> str | None:
        return _misfit(layer) or vllm.obstacle(layer)

    def problem(self, model: "PreTrainedModel") -> str | None:
        names = Names(model, origin_of(model))
        for name, layer in rounded_layers(model).items():
            if not isinstance(layer, QExperts) and names.is_rebuilt(f"{name}.weight"):
                return f"vLLM expects {name} as the hub has it, which is another matrix; exclude it"
        return vllm.problem(model)

    def check(self, model: "PreTrainedModel", tokenizer: Tokenizer) -> None:
        _check_layout(model)
        if problem := self.problem(model):
            raise ValueError(problem)

    def limits(self, model: "PreTrainedModel", tokenizer: Tokenizer) -> list[str]:
        limits = self._limits_of_weights(model)
        for spec in dict.fromkeys(layer.spec for layer in rounded_layers(model).values()):
            if spec.input is None and str(spec.weight).startswith("mx"):
                limits.append(f"On Blackwell, vLLM also rounds the inputs of {spec.weight} layers.")
            if vllm.fuses_rotation(spec):
                limits.append("On Blackwell, vLLM does not run rotated nvfp4 with float inputs.")
        return list(dict.fromkeys(limits))


def _nearest(qtype: QType | None, known: re.Pattern[str]) -> QType | None:
    if qtype is None:
        return None
    fallback = "nvfp4" if qtype.bits < 5 else "mxfp8e4m3"
    names = (qtype.desc, qtype.desc.removesuffix(":sr"), base_name(qtype), fallback)
    served = (_SERVED_INPUTS.get(name, name) if known is _INPUTS else name for name in names)
    return QType(next(name for name in served if known.fullmatch(name)))


def _pair(weight: QType, inputs: QType) -> bool:
    """Whether the library multiplies these two together."""
    kinds = [re.sub(r"^u|(?<=int)\d.*|g\d+$", "", base_name(qtype)) for qtype in (weight, inputs)]
    return kinds[0] == kinds[1]


def _misfit(layer: QuantizedLayer) -> str | None:
    """Why the layout has no place for a layer."""
    way_out = "leave it in float, or export to 'packed'"
    if isinstance(layer, QExperts):
        if layer.spec.weight is None:
            return None
        interleaved = not getattr(layer, "is_concatenated", True)
        if layer.has_bias or layer.is_transposed or interleaved or not layer.has_gate:
            return f"a stack of experts that are not three plain projections each; {way_out}"
        stored = layer.quantizers()["down_proj"].stored
        widths = tuple(layer.down_proj.shape if stored is None else stored.shape)[1:]  # type: ignore[arg-type]
    elif isinstance(layer, nn.Linear):
        widths = (layer.in_features,)
    else:
        return f"a {type(layer).__name__}; {way_out}"
    for qtype in filter(None, (layer.spec.weight, layer.spec.input)):
        if odd := [width for width in widths if width % qtype.format.block[1]]:
            way_out = "exclude it, or use a smaller group"
            return f"a width of {odd[0]} in blocks of {qtype.format.block[1]}; {way_out}"
    return None


def _check_layout(model: "PreTrainedModel") -> None:
    if not hasattr(type(model), "base_model_prefix"):
        raise ValueError("compressed-tensors is for transformers models; export to 'packed'")
    names = Names(model, Origin())
    for name, layer in rounded_layers(model).items():
        if isinstance(layer, QExperts) and names.experts(name) is None:
            raise ValueError(
                f"no checkpoint of this family holds the experts of {name} one by one; exclude "
                "them, or export to 'packed'"
            )
    if cached := key_value_quantizers(model):
        towers = tower_modules(model)
        for name, attention in attention_modules(model).items():
            if name not in cached and attention not in towers:
                raise ValueError(f"the cache has one format for all layers, but {name} has no `kv`")
            if hasattr(attention, "kv_b_proj"):
                raise ValueError(f"servers cache other tensors than {name} does; leave out `kv`")


def _parameters(
    model: nn.Module, names: Names
) -> Iterator[tuple[QuantizedLayer, str, list[list[str]]]]:
    """Each quantized parameter, with the names of the Linears that each of its matrices becomes."""
    for name, layer in rounded_layers(model).items():
        if not isinstance(layer, QExperts):
            yield layer, "weight", [[names.layer(name)]]
            continue
        found = names.experts(name)
        assert found is not None
        (place, parts), stored = found, layer.quantizers()["down_proj"].stored
        experts = range(len(layer.down_proj if stored is None else stored.codes))  # type: ignore[arg-type]
        for parameter, own in (("gate_up_proj", parts[:2]), ("down_proj", parts[2:])):
            yield layer, parameter, [[f"{place}.{e}.{part}" for part in own] for e in experts]


def _activations(model: nn.Module, names: Names) -> dict[str, Tensor]:
    """The frozen scales of inputs, keys and values, and the matrices of rotations."""
    found: dict[str, Tensor] = {}
    for layer, parameter, places in _parameters(model, names):
        own = input_tensors(layer.spec.input, layer.quantizers()[parameter].input_range)
        if size := layer.spec.rotation:  # the runtime divides it by the root of its size
            signs = rotate_channels(torch.eye(size), size).sign().bfloat16()
            own[f"{rotation_name(size)}_input.weight"] = signs
        found |= {f"{p}.{k}": _own(t) for pieces in places for p in pieces for k, t in own.items()}
    for name, quantizer in key_value_quantizers(model).items():
        for key, whole in (("k_scale", quantizer.key_range), ("v_scale", quantizer.value_range)):
            found[f"{names.module(name)}.{key}"] = _own(static_scale(quantizer.qtype, whole))  # type: ignore[arg-type]
    return found


def _float_names(model: nn.Module) -> Iterator[str]:
    rounded = rounded_layers(model)
    return (name for name, _ in model.named_parameters() if name.rpartition(".")[0] not in rounded)


def _own(tensor: Tensor) -> Tensor:
    """No two tensors of a file may share memory."""
    return tensor.cpu().clone(memory_format=torch.contiguous_format)
