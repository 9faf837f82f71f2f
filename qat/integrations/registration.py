"""Extends transformers' `from_pretrained` once `qat` is imported.

It then opens packed and prepared checkpoints, and records which files each model came from. It and
PEFT also find the base that an adapter holds in its own folder.

`import qat` must not load transformers, which takes seconds, and transformers has no entry point
for plug-ins. So an import hook loads each of our extensions right after the module that it
extends. The hook touches no other import.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# For each module of transformers or PEFT, those of ours that extend it as they are imported.
_EXTENSIONS = {
    "transformers.quantizers.auto": (
        "qat.integrations.packed_loader",
        "qat.integrations.prepared_loader",
    ),
    "transformers.modeling_utils": ("qat.integrations.source_recorder",),
    "transformers.models.auto.modeling_auto": ("qat.integrations.auto_adapter_loader",),
    "peft.config": ("qat.integrations.peft_config_loader",),
}


def install() -> None:
    """Extend the modules that are loaded already, and watch for the others."""
    is_watching = any(isinstance(finder, _ImportWatcher) for finder in sys.meta_path)
    if not is_watching and not all(name in sys.modules for name in _EXTENSIONS):
        sys.meta_path.insert(0, _ImportWatcher())
    for name in _EXTENSIONS:
        if name in sys.modules:
            _import_extensions(name)


def _import_extensions(name: str) -> None:
    for extension in _EXTENSIONS[name]:
        if extension not in sys.modules:  # else that import may be what brought us here
            importlib.import_module(extension)


class _ImportWatcher:
    """An entry of `sys.meta_path` that has our extensions follow the modules that they extend."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in _EXTENSIONS:
            return None
        sys.meta_path.remove(self)  # the other finders do the finding
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)
        execute = spec.loader.exec_module

        def execute_and_extend(module: ModuleType) -> None:
            execute(module)
            _import_extensions(name)

        spec.loader.exec_module = execute_and_extend
        return spec
