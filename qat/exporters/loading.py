"""How transformers opens an exported folder, for the card and for `qat verify`."""

from typing import TYPE_CHECKING

from qat.conversion.manifest import describe

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def loading_class(model: "PreTrainedModel") -> str:
    """Name the class of transformers that opens the model's export."""
    description = describe(model)
    if not description["remote_code"]:
        return str(description["class"])
    for auto_class, reference in getattr(model.config, "auto_map", {}).items():
        if reference == description["remote_code"]:
            return str(auto_class)
    return "AutoModel"


def loading_lines(model: "PreTrainedModel", name: str) -> str:
    """Return Python that opens the folder `name` with transformers."""
    class_name = loading_class(model)
    arguments = repr(f"./{name}")
    if needs_remote_code(model):
        arguments += ", trust_remote_code=True"
    call = f"{class_name}.from_pretrained({arguments})"
    return f"from transformers import {class_name}\n\nmodel = {call}"


def needs_remote_code(model: "PreTrainedModel") -> bool:
    """Tell whether the model's class came with its checkpoint, and not with transformers."""
    return bool(describe(model)["remote_code"])
