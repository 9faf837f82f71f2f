"""Saving a prepared model with its master weights, and loading it again."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from qat.convert import (
    check_merged,
    quantized_layers,
    quantizers,
    share_weight_scale,
    swap,
)
from qat.files import PathLike, check_version, read_settings, staged, write_json
from qat.layers import LayerSpec, QLinear, QSLinear, SLinear
from qat.layers.keyvalue import quantize_keys_and_values
from qat.layers.packed import is_packed
from qat.qtypes import QType
from qat.survey import attention_modules, survey

FORMAT, VERSION = "qat-model", 1
# Not `model.safetensors`: `from_pretrained` would open that as a float model without a word.
MANIFEST, WEIGHTS = "qat.json", "qat.safetensors"
PACKED_FORMAT = "qat-packed"
RUN_SUBFOLDER = "model"

_LINEAR_CLASSES = {cls.__name__: cls for cls in (QLinear, QSLinear, SLinear)}


def save(model: nn.Module, folder: PathLike) -> None:
    """Write the weights, frozen scales and formats of `model`, as safetensors and JSON.

    An earlier save in `folder` is replaced; other files there stay.
    """
    folder = Path(folder)
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file; a model is saved to a folder")
    check_merged(model)
    if is_packed(model):
        raise ValueError("a packed model has no master weights to save; use qat.export")
    tensors, ties = untied(full_state(model))
    manifest = {"format": FORMAT, "version": VERSION, **describe(model), "ties": ties}
    with staged(folder / WEIGHTS) as draft:
        save_file(tensors, draft)
        save_config(model, folder)
    write_json(folder / MANIFEST, manifest)


def load(folder: PathLike, model: nn.Module | None = None) -> nn.Module:
    """Open what `save` wrote, a packed export or a run's folder, in eval mode on the CPU.

    A transformers model is rebuilt from its config. For any other, pass a float `model` of the
    same architecture, which is converted and filled in place.
    """
    return open_saved(model_folder(folder), model, mapped=False)


def open_saved(folder: Path, model: nn.Module | None, mapped: bool) -> nn.Module:
    """`load`. With `mapped` the tensors stay in the file, for the caller to copy from."""
    from qat.export import packed

    manifest = read_settings(folder / MANIFEST, max_bytes=2**28)
    if is_export := isinstance(manifest, dict) and manifest.get("format") == PACKED_FORMAT:
        check_version(manifest, PACKED_FORMAT, packed.VERSION, folder / MANIFEST)
        manifest = packed.read_manifest(folder / packed.WEIGHTS)
    else:
        check_version(manifest, FORMAT, VERSION, folder / MANIFEST)
    try:
        model = _build(folder, manifest) if model is None else model
        restore(model, manifest)
        if is_export:
            packed.fill(model, folder / packed.WEIGHTS, manifest)
        else:
            fill(model, read_tensors(folder / WEIGHTS), manifest["ties"], mapped)
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"{folder} is damaged or does not fit this model: {error}") from error
    return model.eval()


def full_state(model: nn.Module) -> dict[str, Tensor]:
    """With the buffers that are not state, such as rotary frequencies: `.to(dtype)` rounds them."""
    buffers = {name: buffer for name, buffer in model.named_buffers() if buffer.is_floating_point()}
    return {name: buffer.clone() for name, buffer in buffers.items()} | model.state_dict(
        keep_vars=True
    )


def model_folder(folder: PathLike) -> Path:
    if not is_saved(folder):
        raise ValueError(f"{folder} holds no {MANIFEST}; give what qat.save or a run wrote")
    return Path(folder) if (Path(folder) / MANIFEST).is_file() else Path(folder) / RUN_SUBFOLDER


def is_saved(folder: PathLike) -> bool:
    return any((Path(folder) / sub / MANIFEST).is_file() for sub in ("", RUN_SUBFOLDER))


def describe(model: Any) -> dict[str, Any]:
    """Everything about a model's quantization that its tensors do not say."""
    layers = quantized_layers(model)
    names = {layer: name for name, layer in layers.items()}
    groups = {tuple(names[peer] for peer in q.peers) for q in quantizers(model) if q.peers}
    library = next(
        (c for c in type(model).__mro__ if c.__module__.startswith("transformers.")), None
    )
    return {
        "class": library and library.__name__,
        "attention": library and model.config._attn_implementation,
        "layers": {
            name: {
                "class": type(layer).__name__,
                "spec": layer.spec.to_dict(),
                "follows": sorted(layer.follows),
            }
            for name, layer in layers.items()
        },
        "shared_scales": sorted(groups),
        "keys_and_values": {
            name: kv.qtype.desc
            for name, module in attention_modules(model).items()
            if (kv := getattr(module, "kv_quantizer", None)) is not None
        },
    }


def restore(model: nn.Module, description: dict[str, Any]) -> None:
    """Convert a float model as `describe` recorded."""
    sites, layers = survey(model), description["layers"]
    if missing := layers.keys() - {site.name for site in sites if site.target is not None}:
        raise ValueError(f"the saved layer {min(missing)!r} is not in this model")
    for kind in {layer["class"] for layer in layers.values()}:
        specs = {n: LayerSpec.from_dict(v["spec"]) for n, v in layers.items() if v["class"] == kind}
        swap(model, survey(model), specs, _LINEAR_CLASSES.get(kind))
    for name, layer in quantized_layers(model).items():
        layer.follows = frozenset(layers[name]["follows"])
    for names in description["shared_scales"]:
        share_weight_scale(model, names)
    for name, desc in description["keys_and_values"].items():
        quantize_keys_and_values(model.get_submodule(name), QType(desc))


def untied(state: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Each tensor once, ready for safetensors, and the first name of each further one."""
    first: dict[int, str] = {}
    tensors, ties, storages = {}, {}, set()
    for name, tensor in state.items():
        if first.setdefault(id(tensor), name) != name:
            ties[name] = first[id(tensor)]
            continue
        tensor = tensor.detach().cpu().contiguous()
        address = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if address in storages else tensor
        storages.add(address)
    return tensors, ties


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (SafetensorError, FileNotFoundError) as error:
        raise ValueError(f"{path} is missing, truncated or damaged: {error}") from None


def save_config(model: Any, folder: Path) -> None:
    if hasattr(type(model), "base_model_prefix"):
        model.config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.to_json_file(folder / "generation_config.json")


def _build(folder: Path, manifest: dict[str, Any]) -> nn.Module:
    if manifest["class"] is None:
        raise ValueError(f"{folder} is not a transformers model; pass a float one as `model`")
    import transformers

    cls = getattr(transformers, manifest["class"], None)
    if not isinstance(cls, type) or not hasattr(cls, "config_class") or cls.config_class is None:
        raise ValueError(f"transformers cannot build {manifest['class']}; pass one as `model`")
    config = cls.config_class.from_pretrained(folder)
    config.name_or_path = str(folder)
    vars(config).pop("quantization_config", None)
    # Other attention backends need a GPU, or would be fetched from the hub.
    options = {"attn_implementation": "eager"} if manifest["attention"] == "eager" else {}
    generation = None
    if (folder / "generation_config.json").is_file():
        generation = transformers.GenerationConfig.from_pretrained(folder)
    return skeleton(cls, config, generation, **options)


def skeleton(cls: Any, config: Any, generation: Any, **options: Any) -> nn.Module:
    """A transformers model whose parameters hold no memory yet."""
    from accelerate import init_empty_weights

    with init_empty_weights():
        model = cls._from_config(copy.deepcopy(config), **options)
    if generation is not None:
        model.generation_config = generation
    return model


def outline(layer: nn.Module, name: str, shape: Sequence[int]) -> None:
    """Make a parameter one of this shape that holds no memory."""
    dtype = getattr(layer, name).dtype
    setattr(layer, name, nn.Parameter(torch.empty(*shape, dtype=dtype, device="meta")))


def fill(
    model: nn.Module, tensors: dict[str, Tensor], ties: dict[str, str], mapped: bool = False
) -> None:
    def owner(name: str) -> tuple[nn.Module, str]:
        path, _, attribute = name.rpartition(".")
        return model.get_submodule(path), attribute

    # Copies: the file's tensors are mapped from disk, and their alignment can change a result.
    tensors = {name: tensor if mapped else tensor.clone() for name, tensor in tensors.items()}
    for name in {name for name, _ in model.named_buffers()} - model.state_dict().keys():
        if name in tensors:
            setattr(*owner(name), tensors.pop(name))
    with torch.no_grad():
        aliases = {alias: tensors[source] for alias, source in ties.items()}
        model.load_state_dict(tensors | aliases, assign=True)
    for alias, source in ties.items():
        setattr(*owner(alias), getattr(*owner(source)))
