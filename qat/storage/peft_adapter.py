"""Merges a PEFT adapter into a model's weights, a layer at a time and in fp32."""

import logging
import warnings
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from qat.storage.adapter_files import ADAPTER_CONFIG, Adapter
from qat.storage.checkpoint_files import check_finite
from qat.storage.configs import set_tied
from qat.storage.errors import one_line
from qat.utils.scratch import Scratch

if TYPE_CHECKING:
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)

_WRAPPER_PARTS = ("modules_to_save", "token_adapter", "original_module")
_TOLERANCE = 1e-3  # of a layer's output, relative; fp32 rounding stays far below it


@torch.no_grad()
def merge(model: "PreTrainedModel", adapter: Adapter) -> None:
    """Change `model` so that it computes what PEFT does with the adapter on it.

    The model's own tensors are never written to, since they may be mapped from its files. What
    the base lacks, such as a new head, must be filled with NaN, and the adapter must supply it.
    """
    try:
        import peft  # noqa: F401
    except ImportError:
        raise ValueError("it is a PEFT adapter; run: pip install peft") from None

    check_finite(adapter.tensors, f"the adapter {adapter.place.name}")
    with torch.random.fork_rng(devices=[]):
        _resize_vocabulary(model, adapter)
        originals = dict(model.named_parameters(remove_duplicate=False))
        original_values = {parameter: parameter.data for parameter in originals.values()}
        scratch = Scratch()
        _copy_adapted_parameters(originals, adapter, scratch)

        # Some initialisations are random, and every process must agree.
        torch.default_generator.manual_seed(0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # what PEFT warns of is checked here
            _attach(model, adapter)
            count = _merge_layers(model, scratch)
    vars(model).pop("peft_config", None)
    if count == 0 or has_peft_modules(model):
        raise ValueError(
            f"the adapter is of the kind {adapter.settings.get('peft_type')}, which cannot be "
            "merged into weights; quantize its base instead"
        )
    _restore_unchanged(model, originals, original_values)
    record_untied_head(model)
    message = "Merged the adapter %s into %d layers of %s."
    logger.info(message, adapter.place.name, count, model.config.name_or_path)


def has_peft_modules(model: nn.Module) -> bool:
    """Return whether `model` holds any of PEFT's modules, without importing that library."""
    classes = {cls for module in model.modules() for cls in type(module).__mro__}
    return any(cls.__module__.startswith("peft.") for cls in classes)


def _resize_vocabulary(model: "PreTrainedModel", adapter: Adapter) -> None:
    """Give the model the adapter's vocabulary. New rows are NaN until the adapter fills them."""
    base_size = getattr(model.config.get_text_config(), "vocab_size", None)
    if base_size is None:
        return
    size = adapter.vocabulary_size(base_size)
    if size == base_size:
        return
    model.resize_token_embeddings(size, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        if layer is not None:
            layer.weight[base_size:] = torch.nan


def _copy_adapted_parameters(
    parameters: dict[str, nn.Parameter], adapter: Adapter, scratch: Scratch
) -> None:
    """Move each parameter of a kind of layer that the adapter names to an fp32 copy.

    PEFT loads embeddings and biases in place, and PiSSA changes the base as it is opened.
    """
    named_parts = {part for key in adapter.tensors for part in key.split(".")}
    copied = set()
    for name, parameter in parameters.items():
        layer_kind = name.rpartition(".")[0].rpartition(".")[2]
        if layer_kind in named_parts and parameter not in copied:
            parameter.data = scratch.keep(parameter.data.float())
            copied.add(parameter)


def _attach(model: "PreTrainedModel", adapter: Adapter) -> None:
    """Put PEFT's layers into `model`, and refuse any mismatch, where PEFT itself would go on."""
    from peft import PeftModel
    from peft.utils.other import AuxiliaryTrainingWrapper

    folder = str(adapter.place.folder)
    advice = f"check that the base in its {ADAPTER_CONFIG}, and --task, are those it was made for"
    try:
        wrapped = PeftModel.from_pretrained(model, folder, torch_device="cpu")
        # Only a second load tells which keys did not match.
        outcome = wrapped.load_adapter(folder, "default", torch_device="cpu")
    except KeyError as error:
        raise ValueError(f"the adapter lacks {error}; {advice}") from error
    except (RuntimeError, ValueError, IndexError) as error:
        reason = one_line(error)[:300]
        raise ValueError(f"the adapter does not fit its base ({reason}); {advice}") from error
    # Where PEFT saves the embeddings, it saves the parts of their wrappers a second time.
    modules = wrapped.named_modules(remove_duplicate=False)
    wrappers = [name for name, module in modules if isinstance(module, AuxiliaryTrainingWrapper)]
    repeats = tuple(f"{name}.{part}." for name in wrappers for part in _WRAPPER_PARTS)
    unexpected = [key for key in outcome.unexpected_keys if not key.startswith(repeats)]
    # A saved module that was quantized brings its frozen scales, which its base has too.
    unexpected = [key for key in unexpected if "quantizer." not in key]
    if unexpected:
        name = min(unexpected)
        raise ValueError(f"the adapter's {name} matches nothing in the model; {advice}")
    if outcome.missing_keys:
        raise ValueError(f"the adapter lacks {min(outcome.missing_keys)}; {advice}")
    wrapped.eval()


def _merge_layers(model: nn.Module, scratch: Scratch) -> int:
    """Replace each of PEFT's layers by a plain one, and return their number."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    merged: dict[nn.Module, nn.Module] = {}  # a layer may have several names

    def visit(parent: nn.Module, prefix: str) -> None:
        for name, child in list(parent._modules.items()):
            if isinstance(child, BaseTunerLayer | AuxiliaryTrainingWrapper):
                if child not in merged:
                    merged[child] = _merged_layer(child, prefix + name, scratch)
                child = merged[child]
                setattr(parent, name, child)
            if child is not None:
                visit(child, f"{prefix}{name}.")

    visit(model, "")
    return len(merged)


def _merged_layer(layer: Any, name: str, scratch: Scratch) -> nn.Module:
    """Return the plain layer that computes what PEFT's `layer` does, as a random input confirms."""
    probe = None
    tuner = getattr(layer, "token_adapter", layer)
    if hasattr(tuner, "get_base_layer"):
        base = tuner.get_base_layer()
        # They become new parameters, since a tied one must not change on its other side.
        for key, parameter in list(base.named_parameters(recurse=False)):
            setattr(base, key, nn.Parameter(parameter.to(torch.float32, copy=True)))
        probe = _random_input(base)

    expected = None
    try:
        if probe is not None:
            expected = layer(probe)
        plain = _unloaded(layer)
    except (NotImplementedError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"the adapter cannot be merged into {name} ({one_line(error)})") from error

    for key, parameter in plain.named_parameters():
        if parameter.isnan().any():
            raise ValueError(
                f"neither the adapter nor its base holds all of {name}.{key}; save the adapter "
                "with that layer in modules_to_save, or with save_embedding_layers=True"
            )
        parameter.data = scratch.keep(parameter.data)
    if expected is not None and (plain(probe) - expected).norm() > _TOLERANCE * expected.norm():
        raise ValueError(f"the adapter cannot be merged into {name}, whose outputs would change")
    return plain


def _unloaded(layer: Any) -> nn.Module:
    """Have PEFT merge its layer, and return the plain layer that results."""
    plain: nn.Module
    if hasattr(layer, "unload_and_optionally_merge_module"):
        plain = layer.unload_and_optionally_merge_module(
            merge=True, safe_merge=False, adapter_names=None
        )
    else:
        layer.merge()
        plain = layer.get_base_layer()
    return plain


def _random_input(layer: nn.Module) -> Tensor | None:
    """Return an input for a linear or an embedding layer, and None for any other."""
    from transformers.pytorch_utils import Conv1D

    if isinstance(layer, nn.Embedding):
        return torch.randint(layer.num_embeddings, (1, 64))
    if isinstance(layer, nn.Linear):
        return torch.randn(1, 4, layer.in_features)
    if isinstance(layer, Conv1D):
        return torch.randn(1, 4, layer.nx)
    return None


def _restore_unchanged(
    model: "PreTrainedModel",
    originals: dict[str, nn.Parameter],
    original_values: dict[nn.Parameter, Tensor],
) -> None:
    """Give back their tensors to unchanged parameters, and their ties to those that stayed equal.

    Args:
        model: The merged model.
        originals: Its parameters before the merge, under each of their names.
        original_values: The tensor that each of those held then.
    """
    first_successors: dict[nn.Parameter, nn.Parameter] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        parameter.requires_grad_(parameter.is_floating_point())
        original = originals.get(name)
        if original is None:
            raise ValueError(
                f"the adapter adds {name}, which this architecture has no place for; quantize its "
                "base instead"
            )
        value = original_values[original]
        if parameter.data_ptr() != value.data_ptr() and torch.equal(parameter, value):
            parameter.data = value
        tied = first_successors.setdefault(original, parameter)
        if tied is not parameter and torch.equal(tied, parameter):
            layer_name, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(layer_name), attribute, tied)


def record_untied_head(model: "PreTrainedModel") -> None:
    """Tell the config if the adapter has made a tied head differ from the embedding."""
    head = model.get_output_embeddings()
    is_untied = head is not None and head.weight is not model.get_input_embeddings().weight
    if is_untied and getattr(model.config, "tie_word_embeddings", False):
        set_tied(model.config, False)
