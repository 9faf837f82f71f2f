"""compressed-tensors, for stock transformers and vLLM."""

import copy
import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import compressed_tensors
import torch
from compressed_tensors.compressors import BaseCompressor, pack_to_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from torch import Tensor, nn

from qat.conversion.manifest import describe
from qat.exporters.as_source import changed_dtype, float_tensors, layer_names
from qat.exporters.base import HELD_BYTES, Exporter, Tokenizer, loading_lines
from qat.exporters.weights import (
    base_name,
    codes_of,
    confirm,
    head_is_tied,
    rounded_layers,
)
from qat.layers import LayerSpec
from qat.layers.base import QuantizedLayer
from qat.qtypes import PackedTensor, QType
from qat.qtypes.blocks import layout_of
from qat.qtypes.codes import unpack_bits
from qat.qtypes.rules import MinMax, Nvfp4, PowerOfTwo
from qat.storage.saved import origin_of, save_config
from qat.structure.families import fused_sets
from qat.utils.scratch import Scratch
from qat.utils.shards import read_shards, write_shards

if TYPE_CHECKING:
    from transformers import PreTrainedModel


logger = logging.getLogger(__name__)

# A weight's codes and scales are stored, so the rule that chose them does not matter.
_WEIGHTS = re.compile(
    r"(u?int[2-8]|int8sym|fp8e4m3)(g\d+|:tensor)?(:(bf16|fp16|fp32))?|fp8e4m3:128x128(:bf16)?"
    r"|(mxfp4|mxfp8e4m3)(:(rceil|ceil|even))?|nvfp4(:4over6)?"
)
# The runtime computes the scales of inputs, by these rules.
_SERVED_INPUTS = {"mxfp4": "mxfp4:even", "mxfp8e4m3": "mxfp8e4m3:rceil"}
_INPUTS = re.compile(r"(int[48]|fp8e4m3)(g\d+|:tensor)?(:bf16)?|mxfp4:even|mxfp8e4m3:rceil|nvfp4")


class CompressedTensors(Exporter):
    def float_bytes(self, parameter: Tensor, source: torch.dtype, unchanged: bool) -> int:
        return parameter.numel() * (source if unchanged else changed_dtype(source)).itemsize

    def as_served(self, spec: LayerSpec) -> LayerSpec:
        """Stock transformers holds free scales in bf16."""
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
        return LayerSpec(weight, inputs)

    def obstacle(self, layer: QuantizedLayer) -> str | None:
        if not isinstance(layer, nn.Linear):
            return f"a {type(layer).__name__}; leave it in float, or export to 'packed'"
        for qtype in (layer.spec.weight, layer.spec.input):
            if qtype is not None and layer.in_features % (size := qtype.format.block[1]):
                way_out = "exclude it, or use a smaller group"
                return f"a width of {layer.in_features} in blocks of {size}; {way_out}"
        return None

    def check(self, model: "PreTrainedModel", tokenizer: Tokenizer) -> None:
        if not hasattr(type(model), "base_model_prefix"):
            raise ValueError("compressed-tensors is for transformers models; export to 'packed'")
        layers = rounded_layers(model)
        for names in fused_sets(model):
            siblings = [layers.get(name) for name in names]
            if len({s and (s.spec.weight, s.spec.input) for s in siblings}) > 1:
                logger.warning("vLLM joins %s, so it needs one format for them.", ", ".join(names))
                break
        for names in fused_sets(model):
            joined = [
                layers[n] for n in names if n in layers and "nvfp4" in str(layers[n].spec.weight)
            ]
            if len(joined) > 1 and not all(m.quantizer.peers or m.quantizer.stored for m in joined):
                raise ValueError(
                    f"servers join {', '.join(names)} under one tensor scale, but these have their "
                    "own; convert the model with qat.prepare and share_scales=True"
                )

    def usage(self, model: nn.Module, name: str) -> dict[str, str]:
        return {"transformers": loading_lines(model, name)}

    def write(
        self, model: "PreTrainedModel", folder: Path, tokenizer: Tokenizer
    ) -> tuple[int, int]:
        origin, scratch = origin_of(model), Scratch(HELD_BYTES)
        state, places = float_tensors(model, origin, scratch), layer_names(model, origin)
        schemes: dict[tuple[QType | None, QType | None], QuantizationScheme] = {}
        size = count = 0
        for name, layer in (rounded := rounded_layers(model)).items():
            (packed,), spec = layer.pack("weight"), layer.spec
            key = spec.weight, spec.input
            schemes.setdefault(key, _scheme(packed.qtype, spec.input)).targets.append(name)
            tensors = _weight_tensors(packed, schemes[key].format)
            size += sum(tensor.nbytes for tensor in tensors.values())
            count += torch.Size(packed.shape).numel()
            tensors |= _input_tensors(spec.input, layer.quantizer.input_range)
            state |= {
                f"{places[name]}.{k}": scratch.keep(t.cpu().contiguous())
                for k, t in tensors.items()
            }
        if loose := [
            w for w, _ in schemes if w and w.format.rule.is_free and w.format.scale_type != "bf16"
        ]:
            logger.warning(
                "Transformers rounds the scales of %s when it loads in bf16; %s is exact there.",
                *(loose[0], self.as_served(LayerSpec(loose[0])).weight),
            )

        linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
        ignored = [name for name in linear if name not in rounded]
        if len(schemes) == 1:
            next(iter(schemes.values())).targets = ["Linear"]
        formats = {scheme.format for scheme in schemes.values()}
        settings = QuantizationConfig(
            config_groups={f"group_{i}": scheme for i, scheme in enumerate(schemes.values())},
            format=formats.pop() if len(formats) == 1 else "mixed-precision",
            quantization_status="compressed",
            ignore=ignored,
        )
        config = copy.deepcopy(model.config)
        config.architectures, config.dtype = [describe(model)["class"]], torch.bfloat16
        config.quantization_config = settings.model_dump() | {
            "version": compressed_tensors.__version__
        }
        if model.can_generate():
            config.tie_word_embeddings = head_is_tied(model)
        folder.mkdir()
        write_shards(folder, state)
        save_config(model, folder)
        config.save_pretrained(folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        return size, count

    def verify(self, model: nn.Module, folder: Path) -> None:
        """Decodes each layer with the library's own code."""
        tensors, origin = read_shards(folder), origin_of(model)
        for name, place in layer_names(model, origin).items():
            layer = cast(QuantizedLayer, model.get_submodule(name))
            assert layer.spec.weight is not None
            scheme = _scheme(layer.spec.weight, layer.spec.input)
            own = {
                k.removeprefix(f"{place}."): t
                for k, t in tensors.items()
                if k.startswith(f"{place}.")
            }
            found = BaseCompressor.get_value_from_registry(scheme.format).decompress(own, scheme)
            confirm(name, found["weight"].bfloat16(), layer.rounded("weight", torch.bfloat16))
        for name, tensor in float_tensors(model, origin, Scratch(HELD_BYTES)).items():
            if name not in origin.unused:
                confirm(name, tensors[name], tensor)


def _nearest(qtype: QType | None, known: re.Pattern[str]) -> QType | None:
    if qtype is None:
        return None
    fallback = "nvfp4" if qtype.bits < 5 else "mxfp8e4m3"
    names = (qtype.desc, qtype.desc.removesuffix(":sr"), base_name(qtype), fallback)
    served = (_SERVED_INPUTS.get(name, name) if known is _INPUTS else name for name in names)
    return QType(next(name for name in served if known.fullmatch(name)))


def _pair(weight: QType, inputs: QType) -> bool:
    """Whether servers multiply these two together."""
    kinds = [re.sub(r"^u|(?<=int)\d.*|g\d+$", "", base_name(qtype)) for qtype in (weight, inputs)]
    return kinds[0] == kinds[1]


def _arguments(qtype: QType, is_input: bool) -> QuantizationArgs:
    fmt = qtype.format
    assert fmt.element is not None
    across, along = fmt.block
    options: dict[str, Any] = {"strategy": "group", "group_size": along}
    if fmt.span != "block":
        options = {"strategy": "tensor" if fmt.span == "tensor" else ("channel", "token")[is_input]}
    elif across > 1:
        options = {"strategy": "block", "block_structure": [across, along]}
    options["dynamic"] = is_input and fmt.span != "tensor"
    if isinstance(fmt.rule, Nvfp4):
        options |= {"strategy": "tensor_group", "dynamic": is_input and "local"}
        options |= dict.fromkeys(("scale_dtype", "zp_dtype"), torch.float8_e4m3fn)
    elif isinstance(fmt.rule, PowerOfTwo):
        options |= dict.fromkeys(("scale_dtype", "zp_dtype"), torch.uint8)
    kind = "float" if fmt.element.sign_bit else "int"
    return QuantizationArgs(
        num_bits=fmt.element.bits, type=kind, symmetric=not isinstance(fmt.rule, MinMax), **options
    )


def _scheme(weight: QType, inputs: QType | None) -> QuantizationScheme:
    layouts = {
        "nvfp4": "nvfp4-pack-quantized",
        "mxfp4": "mxfp4-pack-quantized",
        "mxfp8": "mxfp8-quantized",
        "fp8e4": "naive-quantized" if inputs is None else "float-quantized",
    }
    plain = weight.desc.startswith("int8") and inputs is not None and inputs.desc.startswith("int8")
    return QuantizationScheme(
        targets=[],
        weights=_arguments(weight, False),
        input_activations=inputs and _arguments(inputs, True),
        format=layouts.get(weight.desc[:5], "int-quantized" if plain else "pack-quantized"),
    )


def _weight_tensors(packed: PackedTensor, layout: str | None) -> dict[str, Tensor]:
    fmt, parts, rows = packed.qtype.format, packed.parts, packed.shape[0]
    assert fmt.element is not None
    counts = (1,) if fmt.span == "tensor" else layout_of(packed.shape, fmt, -1).counts[1:]
    scale = parts["scales"].view(counts)
    if isinstance(fmt.rule, Nvfp4):
        extra = {
            "weight_scale": scale.view(torch.float8_e4m3fn),
            "weight_global_scale": parts["gain"],
        }
        return {"weight_packed": parts["codes"].view(rows, -1), **extra}
    if fmt.element.sign_bit and fmt.element.bits == 4:
        return {"weight_packed": parts["codes"].view(rows, -1), "weight_scale": scale}
    if fmt.element.sign_bit:
        return {
            "weight": parts["codes"].view(torch.float8_e4m3fn).view(rows, -1),
            "weight_scale": scale,
        }

    bits, lowest = fmt.element.bits, int(fmt.element.lowest)
    values = (codes_of(packed).int() + lowest).to(torch.int8)
    if layout == "int-quantized":
        return {"weight": values, "weight_scale": scale}
    tensors = {"weight_packed": pack_to_int32(values, bits), "weight_scale": scale}
    if "zeros" in parts:
        zeros = (
            (unpack_bits(parts["zeros"], bits, scale.numel()) + lowest).to(torch.int8).view(counts)
        )
        tensors["weight_zero_point"] = zeros if zeros.ndim == 1 else pack_to_int32(zeros, bits, 0)
    return tensors | {"weight_shape": torch.tensor(packed.shape)}


def _input_tensors(qtype: QType | None, whole: Tensor | None) -> dict[str, Tensor]:
    if qtype is None or whole is None:
        return {}
    if isinstance(qtype.format.rule, Nvfp4):
        return {"input_global_scale": Nvfp4.gain(whole, qtype.format)}
    return {"input_scale": qtype.format.rule.scales(whole, qtype.format).step}
