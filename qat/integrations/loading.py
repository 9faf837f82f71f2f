"""What the extensions through which `from_pretrained` opens our checkpoints share."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def expect_keys(model: "PreTrainedModel", patterns: Iterable[str]) -> None:
    """Keep transformers from warning of stored tensors whose names match these expressions."""
    expected = model._keys_to_ignore_on_load_unexpected or ()
    model._keys_to_ignore_on_load_unexpected = {*expected, *patterns}


def base_inside(name: object, options: Mapping[str, Any]) -> Path | None:
    """Return the base of the adapter in the folder `name`, if it is one that holds its own."""
    if not isinstance(name, str | Path):
        return None
    config = Path(name, options.get("subfolder") or "", "adapter_config.json")
    if not config.is_file():
        return None
    # These come late, since this module is imported while transformers is half imported.
    from qat.storage.adapter_base import own_base
    from qat.utils.files import read_settings

    return own_base(config.parent, read_settings(config).get("base_model_name_or_path"))


def with_adapter(
    cls: Any, base: Path, name: str | Path, args: Sequence[Any], options: dict[str, Any]
) -> Any:
    """Open `base` as `cls.from_pretrained` does, and load the adapter in `name` onto it."""
    adapter = Path(name, options.pop("subfolder", None) or "")
    adapter_name = options.pop("adapter_name", "default")
    result = cls.from_pretrained(base, *args, **options)
    model = result
    if isinstance(result, tuple):  # with `output_loading_info`
        model = result[0]
    model.load_adapter(str(adapter), adapter_name)
    return result
