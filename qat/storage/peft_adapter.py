"""Merging a PEFT adapter into a model's weights, a layer at a time and in fp32."""

import logging
import warnings
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from qat.storage.adapter_files import ADAPTER_CONFIG, Adapter
from qat.storage.checkpoint_files import check_finite
from qat.storage.configs import set_tied
from qat.storage.places import local_place
from qat.utils.scratch import Scratch

if TYPE_CHECKING:
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)

_WRAPPED = ("modules_to_save", "token_adapter", "original_module")
_TOLERANCE = 1e-3  # of a layer's output, relative; fp32 rounding stays far below it


def merge_adapter(model: "PreTrainedModel", adapter: str) -> "PreTrainedModel":
    """Merge the adapter in the folder `adapter` into `model`, in place."""
    return merge(model, Adapter(local_place(adapter)))


@torch.no_grad()
def merge(model: "PreTrainedModel", adapter: Adapter) -> "PreTrainedModel":
    """Change `model` so that it computes what PEFT does with the adapter on it.

    The model's own tensors are never written to, since they may be mapped from its files. What
    the base lacks, such as a new head, must be filled with NaN, and the adapter must supply it.
    """
    try:
        import peft  # noqa: F401
    except ImportError:
        raise ValueError("it is a PEFT adapter; run: pip install peft") from None

    check_finite(adapter.tensors, f"the adapter {adapter.place.name}")
    _resize_vocabulary(model, adapter)
    originals = dict(model.named_parameters(remove_duplicate=False))
    values = {parameter: parameter.data for parameter in originals.values()}
    scratch = Scratch()
    # PEFT loads embeddings and biases in place, and PiSSA changes the base as it is opened.
    mentioned = {part for key in adapter.tensors for part in key.split(".")}
    for name, parameter in originals.items():
        is_mentioned = name.rpartition(".")[0].rpartition(".")[2] in mentioned
        if is_mentioned and parameter.data_ptr() == values[parameter].data_ptr():
            parameter.data = scratch.keep(parameter.data.float())

    with torch.random.fork_rng([]), warnings.catch_warnings():
        torch.manual_seed(0)  # some initialisations are random, and every process must agree
        warnings.simplefilter("ignore")  # what PEFT warns of is checked here
        _attach(model, adapter)
        count = _merge_layers(model, scratch)
    vars(model).pop("peft_config", None)
    if not count or any(type(m).__module__.startswith("peft.") for m in model.modules()):
        raise ValueError(
            f"the adapter is of the kind {adapter.settings.get('peft_type')}, which cannot be "
            "merged into weights; quantize its base instead"
        )
    _restore_unchanged(model, originals, values)
    message = "Merged the adapter %s into %d layers of %s."
    logger.info(message, adapter.place.name, count, model.config.name_or_path)
    return model


def _resize_vocabulary(model: "PreTrainedModel", adapter: Adapter) -> None:
    old = getattr(model.config.get_text_config(), "vocab_size", None)
    if old is None or adapter.vocabulary_size(old) == old:
        return
    model.resize_token_embeddings(adapter.vocabulary_size(old), mean_resizing=False)
    for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        layer.weight[old:] = torch.nan


def _attach(model: "PreTrainedModel", adapter: Adapter) -> None:
    """Put PEFT's layers into `model`. PEFT goes on where tensors and layers do not match."""
    from peft import PeftModel
    from peft.utils.other import AuxiliaryTrainingWrapper

    folder = str(adapter.place.folder)
    way_out = f"check that the base in its {ADAPTER_CONFIG}, and --task, are those it was made for"
    try:
        wrapped = PeftModel.from_pretrained(model, folder, torch_device="cpu")
        outcome = wrapped.load_adapter(folder, "default", torch_device="cpu")
    except KeyError as error:
        raise ValueError(f"the adapter lacks {error}; {way_out}") from error
    except (RuntimeError, ValueError, IndexError) as error:
        reason = " ".join(str(error).split())[:300]
        raise ValueError(f"the adapter does not fit its base ({reason}); {way_out}") from error
    # Where PEFT saves the embeddings, it saves the parts of their wrappers a second time.
    modules = wrapped.named_modules(remove_duplicate=False)
    wrappers = [name for name, module in modules if isinstance(module, AuxiliaryTrainingWrapper)]
    repeats = tuple(f"{name}.{part}." for name in wrappers for part in _WRAPPED)
    unexpected = [key for key in outcome.unexpected_keys if not key.startswith(repeats)]
    if unexpected:
        name = min(unexpected)
        raise ValueError(f"the adapter's {name} matches nothing in the model; {way_out}")
    if outcome.missing_keys:
        raise ValueError(f"the adapter lacks {min(outcome.missing_keys)}; {way_out}")
    wrapped.eval()


def _merge_layers(model: nn.Module, scratch: Scratch) -> int:
    """Replace each of PEFT's layers by a plain one. Returns their number."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    merged: dict[nn.Module, nn.Module] = {}

    def visit(parent: nn.Module, prefix: str) -> None:
        for name, child in list(parent._modules.items()):
            if isinstance(child, BaseTunerLayer | AuxiliaryTrainingWrapper):
                if child not in merged:
                    merged[child] = _merged(child, prefix + name, scratch)
                child = merged[child]
                setattr(parent, name, child)
            if child is not None:
                visit(child, f"{prefix}{name}.")

    visit(model, "")
    return len(merged)


def _merged(layer: Any, name: str, scratch: Scratch) -> nn.Module:
    """The plain layer that computes what PEFT's `layer` does, which is tried on a random input."""
    inner = getattr(layer, "token_adapter", layer)
    base = inner.get_base_layer() if hasattr(inner, "get_base_layer") else None
    probe = expected = None
    if base is not None:
        # New parameters, since a tied one must not change on its other side.
        for key, parameter in list(base.named_parameters(recurse=False)):
            setattr(base, key, nn.Parameter(parameter.to(torch.float32, copy=True)))
        probe = _probe(base)
    try:
        if probe is not None:
            expected = layer(probe)
        if hasattr(layer, "unload_and_optionally_merge_module"):
            plain = layer.unload_and_optionally_merge_module(True, False, None)
        else:
            layer.merge()
            plain = layer.get_base_layer()
    except (NotImplementedError, RuntimeError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise ValueError(f"the adapter cannot be merged into {name} ({reason})") from error

    for key, parameter in plain.named_parameters():
        if parameter.isnan().any():
            raise ValueError(
                f"neither the adapter nor its base holds all of {name}.{key}; save the adapter "
                "with that layer in modules_to_save, or with save_embedding_layers=True"
            )
        parameter.data = scratch.keep(parameter.data)
    if expected is not None and (plain(probe) - expected).norm() > _TOLERANCE * expected.norm():
        raise ValueError(f"the adapter cannot be merged into {name}, whose outputs would change")
    result: nn.Module = plain
    return result


def _probe(layer: nn.Module) -> Tensor | None:
    from transformers.pytorch_utils import Conv1D

    if isinstance(layer, nn.Embedding):
        return torch.randint(layer.num_embeddings, (1, 64))
    if isinstance(layer, nn.Linear):
        return torch.randn(1, 4, layer.in_features)
    if isinstance(layer, Conv1D):
        return torch.randn(1, 4, layer.nx)
    return None


def _restore_unchanged(
    model: "PreTrainedModel", originals: dict[str, nn.Parameter], values: dict[nn.Parameter, Tensor]
) -> None:
    """Give back their dtypes and their ties to the parameters that the adapter left alike."""
    first: dict[nn.Parameter, nn.Parameter] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        parameter.requires_grad_(parameter.is_floating_point())
        original = originals.get(name)
        if original is None:
            raise ValueError(
                f"the adapter adds {name}, which this architecture has no place for; quantize its "
                "base instead"
            )
        value = values[original]
        if parameter.data_ptr() != value.data_ptr() and torch.equal(parameter, value):
            parameter.data = value
        twin = first.setdefault(original, parameter)
        if twin is not parameter and torch.equal(twin, parameter):
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, twin)

    head = model.get_output_embeddings()
    is_untied = head is not None and head.weight is not model.get_input_embeddings().weight
    if is_untied and getattr(model.config, "tie_word_embeddings", False):
        set_tied(model.config, False)
