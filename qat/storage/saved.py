"""Saving a prepared model with its master weights, and loading it again."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from qat.conversion.manifest import describe, restore, restore_history
from qat.conversion.modes import check_merged
from qat.conversion.save_pretrained import prepared_manifest
from qat.layers.base import QuantizedLayer
from qat.layers.packed import is_packed
from qat.storage import packed
from qat.storage.checkpoint_files import read_checkpoint, read_stored
from qat.storage.codes import lossless_codes
from qat.storage.configs import read_generation_config
from qat.storage.known_files import GENERATION
from qat.storage.origin import Origin
from qat.storage.places import local_place, record_source
from qat.storage.prepared import fill_prepared, prepared_base
from qat.storage.provenance import is_transformers_model, source_of
from qat.storage.side_files import write_side_files
from qat.storage.skeleton import fill, skeleton
from qat.storage.weight_files import flatten, unflatten
from qat.storage.weights import (
    Edited,
    Weight,
    Weights,
    decode,
    map_weight,
    placeholder,
    set_weight,
    shape_of,
    weight_of,
)
from qat.utils.files import PathLike, check_version, read_settings, write_json
from qat.utils.scratch import Scratch, scratch_near, spare_host_memory
from qat.utils.shards import read_shards
from qat.utils.tensors import read_tensors, write_tensors

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase


# Before version 3, every weight is a plain tensor. In version 1, no expert has ranges of its own.
FORMAT, VERSION = "qat-model", 4  # version 3 has no "kv_windows"
# Not `model.safetensors`: `from_pretrained` would open that as a float model without a word.
WEIGHTS = "qat.safetensors"
MANIFEST = "qat.json"
UNUSED = "unused.safetensors"
RUN_SUBFOLDER = "model"
_MAX_MANIFEST_BYTES = 2**28


def save(
    model: nn.Module, folder: PathLike, *, tokenizer: "PreTrainedTokenizerBase | None" = None
) -> None:
    """Write the master weights, frozen scales and formats of a model, as safetensors and JSON.

    Each weight takes the least room that gives it back bit for bit: its codes if it lies on its
    grid, or 16 bits if those hold it. The side files of its source go with it, and any tensors
    there that its class does not load.

    Args:
        model: Any module, prepared or not.
        folder: An earlier save there is replaced; other files stay.
        tokenizer: A tokenizer or processor to write in place of the source's.

    Raises:
        ValueError: The model is packed or has adapters, or `folder` is a file. Or its source has
            gone or has a broken file; the model itself is saved then.
    """
    folder = Path(folder)
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file; a model is saved to a folder")
    check_merged(model)
    if is_packed(model):
        raise ValueError("a packed model has no master weights to save; use qat.export")
    folder.mkdir(parents=True, exist_ok=True)
    with scratch_near(folder):
        weights, ties = _smallest_weights(model)
    tensors, forms = flatten(weights, {})
    manifest = {"format": FORMAT, "version": VERSION, **describe(model)}
    manifest |= {"ties": ties, "forms": forms}
    if is_transformers_model(model):
        manifest["dtype"] = str(model.config.dtype or torch.float32).removeprefix("torch.")

    problem = None
    try:
        origin = origin_of(model)
        write_side_files(model, tokenizer, folder, replacing=(folder / MANIFEST).is_file())
    except ValueError as error:  # What was trained must not be lost over a file of the source.
        problem = error
        origin = Origin()
        write_side_files(model, tokenizer, folder, source=[])
    manifest["origin"] = origin.record()
    if origin.unused:
        write_tensors(folder / UNUSED, origin.unused)
    write_tensors(folder / WEIGHTS, tensors)
    write_json(folder / MANIFEST, manifest)
    if problem is not None:
        raise ValueError(f"{folder} holds the model, but nothing of its source: {problem}")


def load(
    folder: PathLike, model: nn.Module | None = None, *, trust_remote_code: bool = False
) -> nn.Module:
    """Open what `save` wrote, a packed export, a run's folder or a `Trainer`'s checkpoint.

    Args:
        folder: Any of those.
        model: A float model of the same architecture, to convert and fill in place. A transformers
            model needs none, since it is rebuilt from its config.
        trust_remote_code: Whether to run the code that came with the model, if it needs that.

    Returns:
        The model, in eval mode on the CPU.

    Raises:
        ValueError: The folder is damaged, is from a later release, or does not fit `model`.
    """
    return open_saved(
        model_folder(folder), model, mapped=False, trust_remote_code=trust_remote_code
    )


def open_saved(
    folder: Path, model: nn.Module | None, mapped: bool, trust_remote_code: bool = False
) -> nn.Module:
    """Open a model as `load` does.

    With `mapped` the weights rest in their file, which may be larger than memory, and the model
    runs only through a `Placement`.
    """
    base = prepared_base(folder)
    manifest: Any
    if base is not None:
        manifest = prepared_manifest(base)
    else:
        manifest = read_settings(folder / MANIFEST, _MAX_MANIFEST_BYTES)
    is_export = isinstance(manifest, dict) and manifest.get("format") == packed.FORMAT
    if is_export:
        check_version(manifest, packed.FORMAT, packed.VERSION, folder / MANIFEST)
        manifest = packed.read_manifest(folder)
    elif base is None:
        check_version(manifest, FORMAT, VERSION, folder / MANIFEST)
    try:
        if model is None:
            model = _build(base or folder, manifest, trust_remote_code)
            cast("PreTrainedModel", model).config.name_or_path = str(folder)
            record_source(model, [local_place(folder)])
        if base is not None:
            fill_prepared(model, folder, base, manifest, mapped)
            return model.eval()
        restore(model, manifest)
        if is_export:
            packed.fill(model, folder, manifest, mapped)
        else:
            _fill_weights(model, folder, manifest, mapped)
        restore_history(model, manifest)
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"{folder} is damaged or does not fit this model: {error}") from error
    return model.eval()


def read_saved_weights(folder: Path) -> tuple[Any, Weights]:
    """Return the manifest of a saved model, and its weights as they rest in their file."""
    manifest = read_settings(folder / MANIFEST, _MAX_MANIFEST_BYTES)
    check_version(manifest, FORMAT, VERSION, folder / MANIFEST)
    return manifest, unflatten(read_tensors(folder / WEIGHTS), manifest.get("forms", {}), {})


def origin_of(model: nn.Module) -> Origin:
    """Return how the model's tensors are stored in its source: a float model, or one of ours."""
    places = source_of(model)
    if not places or prepared_base(places[0].folder):
        return Origin()
    folder = places[0].folder
    if not (folder / MANIFEST).is_file():
        return _float_origin(model, folder)
    manifest = read_settings(folder / MANIFEST, _MAX_MANIFEST_BYTES)
    is_export = manifest["format"] == packed.FORMAT
    if is_export:
        manifest = packed.read_manifest(folder)
    record = manifest.get("origin")
    if not record:
        return Origin()
    if not record["unused"]:
        return Origin.from_record(record, {})
    if is_export:
        return Origin.from_record(record, read_shards(folder))
    return Origin.from_record(record, read_tensors(folder / UNUSED))


def _float_origin(model: nn.Module, folder: Path) -> Origin:
    try:
        return Origin.compare(model, read_checkpoint(folder))
    except OSError as error:  # Another library has decoded the weights, which we cannot.
        origin = Origin.compare(model, read_stored(folder))
        layers = tuple(f"{name}." for name, m in model.named_modules() if hasattr(m, "weight"))
        lost = [name for name in origin.unused if not name.startswith(layers)]
        if lost:
            raise ValueError(
                f"{min(lost)} of {folder} cannot be carried over, since {error}"
            ) from error
        return Origin()


def full_state(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict, with the float buffers that are no state, such as rotary frequencies.

    Those cannot be computed again, since a cast of the model may have rounded them.
    """
    buffers = {
        name: buffer.clone() for name, buffer in model.named_buffers() if buffer.is_floating_point()
    }
    return buffers | model.state_dict(keep_vars=True)


def model_folder(folder: PathLike) -> Path:
    """Return the folder of the model itself, given that or the folder of its run."""
    if not is_saved(folder):
        raise ValueError(
            f"{folder} holds no {MANIFEST}; give what qat.save, a run or a prepared model's "
            "save_pretrained wrote"
        )
    folder = Path(folder)
    if (folder / MANIFEST).is_file() or prepared_base(folder):
        return folder
    return folder / RUN_SUBFOLDER


def is_saved(folder: PathLike) -> bool:
    """Return whether `load` can open this folder."""
    folder = Path(folder)
    if (folder / MANIFEST).is_file() or (folder / RUN_SUBFOLDER / MANIFEST).is_file():
        return True
    return prepared_base(folder) is not None


def _smallest_weights(model: nn.Module) -> tuple[Weights, dict[str, str]]:
    """Return each tensor once, on the host, and the first name of each further one."""
    scratch = Scratch(host_limit=spare_host_memory())
    parameters = dict(model.named_parameters(remove_duplicate=False))
    first_names: dict[Tensor, str] = {}
    weights: Weights = {}
    ties = {}

    def on_host(tensor: Tensor) -> Tensor:
        if tensor.is_cpu:
            return tensor
        return scratch.keep(tensor)

    for name, tensor in full_state(model).items():
        if first_names.setdefault(tensor, name) != name:
            ties[name] = first_names[tensor]
            continue
        weight = weight_of(tensor)
        # A hook on the state dict may give a name by which the parameter cannot be found again.
        if parameters.get(name) is tensor and isinstance(weight, Tensor):
            weight = _smallest_form(model, name, weight, scratch)
        weights[name] = map_weight(on_host, weight)
    return weights, ties


def _smallest_form(model: nn.Module, name: str, values: Tensor, scratch: Scratch) -> Weight:
    """Return the form of the parameter `name` that takes least room, and loses no bit."""
    if values.dtype != torch.float32 or values.ndim < 2:
        return values
    path, _, attribute = name.rpartition(".")
    layer = model.get_submodule(path)
    if isinstance(layer, QuantizedLayer) and attribute in layer.weight_names():
        coded = lossless_codes(layer, attribute)
        if coded is not None:
            return coded
    for dtype in (torch.bfloat16, torch.float16):
        # One row tells at little cost that a trained matrix needs all its bits.
        if all(torch.equal(part.to(dtype).float(), part) for part in (values[:1], values)):
            return Edited(scratch.keep(values.to(dtype)))
    return values


def _fill_weights(model: nn.Module, folder: Path, manifest: dict[str, Any], mapped: bool) -> None:
    """Give a converted model the saved weights. With `mapped`, each rests in its stored form."""
    weights = unflatten(read_tensors(folder / WEIGHTS), manifest.get("forms", {}), {})
    tensors = {}
    forms = {}
    for name, weight in weights.items():
        if isinstance(weight, Tensor) and mapped:
            tensors[name] = weight
        elif isinstance(weight, Tensor):  # A file's alignment could change a product's last bit.
            tensors[name] = weight.clone()
        elif mapped:
            tensors[name] = placeholder(shape_of(weight))
            forms[name] = weight
        else:  # The model's own hooks may read what is loaded, so it is decoded first.
            tensors[name] = decode(weight, model.get_submodule(name.rpartition(".")[0]))
    fill(model, tensors, manifest["ties"], mapped=True)
    for name, form in forms.items():
        set_weight(model.get_parameter(name), form)


def _build(folder: Path, manifest: dict[str, Any], trust_remote_code: bool) -> nn.Module:
    """Return the saved model's modules, built from its config, with no weights yet."""
    if manifest["class"] is None:
        raise ValueError(f"{folder} is not a transformers model; pass a float one as `model`")
    cls, config = _class_and_config(folder, manifest, trust_remote_code)
    config.name_or_path = str(folder)
    vars(config).pop("quantization_config", None)
    options: dict[str, object] = {}
    if manifest["attention"] == "eager":  # Other backends need a GPU, or come from the hub.
        options["attn_implementation"] = "eager"
    if "dtype" in manifest:  # The config has the source's, not that of the master weights.
        options["dtype"] = getattr(torch, manifest["dtype"])
    generation = None
    if (folder / GENERATION).is_file():
        generation = read_generation_config(folder / GENERATION)
    return skeleton(cls, config, generation, **options)


def _class_and_config(
    folder: Path, manifest: dict[str, Any], trust_remote_code: bool
) -> tuple[Any, "PreTrainedConfig"]:
    """Return the model's class, from transformers or from the model's own code, and its config."""
    import transformers
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    reference = manifest.get("remote_code")
    if not reference:
        cls: Any = getattr(transformers, manifest["class"], None)
        if not getattr(cls, "config_class", None):
            raise ValueError(f"transformers cannot build {manifest['class']}; pass one as `model`")
        return cls, cls.config_class.from_pretrained(folder)
    if not trust_remote_code:
        raise ValueError(
            f"{folder} needs its own code to run; allow that with --trust-remote-code, or "
            "trust_remote_code=True"
        )
    cls = get_class_from_dynamic_module(reference, str(folder))
    return cls, transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
