"""Lets `from_pretrained` open packed and prepared checkpoints once `qat` is imported.

`import qat` must not load transformers, which takes seconds, and transformers has no entry point
for plug-ins. So an import hook registers the loaders when transformers loads its own table of
quantizers. It touches no other import.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_TABLE = "transformers.quantizers.auto"
_LOADERS = ("qat.integrations.packed_loader", "qat.integrations.prepared_loader")


def install() -> None:
    if _TABLE in sys.modules:
        _register()
    elif not any(isinstance(finder, _Watcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Watcher())


def _register() -> None:
    for loader in _LOADERS:
        if loader not in sys.modules:  # else that import may be what brought us here
            importlib.import_module(loader)


class _Watcher:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != _TABLE:
            return None
        sys.meta_path.remove(self)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _register()

        spec.loader.exec_module = execute_and_register
        return spec
