"""Lets `from_pretrained` open packed checkpoints once `qat` is imported.

`import qat` must not load transformers, so the quantizer is registered when transformers loads
its own table of quantizers, or at once if it has.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

_TABLE = "transformers.quantizers.auto"


def install() -> None:
    if _TABLE in sys.modules:
        _register(sys.modules[_TABLE])
    elif not any(isinstance(finder, _Watcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Watcher())


class _Watcher:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != _TABLE:
            return None
        sys.meta_path.remove(self)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)
        execute = spec.loader.exec_module

        def execute_and_register(module: Any) -> None:
            execute(module)
            _register(module)

        spec.loader.exec_module = execute_and_register
        return spec


def _register(table: Any) -> None:
    if "qat" in table.AUTO_QUANTIZER_MAPPING:
        return

    @table.register_quantization_config("qat")
    class PackedConfig(table.QuantizationConfigMixin):
        def __init__(self, version: int = 1, **_: Any) -> None:
            self.quant_method, self.version = "qat", version

    # Under its own name, so that a loaded model can be pickled.
    PackedConfig.__qualname__ = "PackedConfig"
    globals()["PackedConfig"] = PackedConfig

    @table.register_quantizer("qat")
    class PackedLoader(table.HfQuantizer):
        requires_calibration = True
        is_trainable = False

        def is_serializable(self, *_: Any, **__: Any) -> bool:
            return False

        def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
            import torch

            from qat.export import packed

            self.path = Path(kwargs["checkpoint_files"][0])
            self.manifest = packed.read_manifest(self.path)
            for key in self.manifest["packed"]:
                owner, _, name = key.rpartition(".")
                empty = torch.nn.Parameter(torch.empty(0), requires_grad=False)
                setattr(model.get_submodule(owner), name, empty)
            ours = [r"quantizer\.", *(name for name, _ in model.named_buffers())]
            model._keys_to_ignore_on_load_unexpected = {
                *(model._keys_to_ignore_on_load_unexpected or ()),
                *ours,
            }

        def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
            from qat import storage
            from qat.export import packed

            devices, dtype = {p.device for p in model.parameters()}, model.dtype
            if len(devices) > 1:
                raise ValueError("a packed checkpoint loads onto one device; drop device_map")
            for key, entry in self.manifest["packed"].items():
                owner, _, name = key.rpartition(".")
                storage.outline(model.get_submodule(owner), name, entry["shape"])
            storage.restore(model, self.manifest)
            packed.fill(model, self.path, self.manifest)
            for parameter in model.parameters():
                wanted = dtype if parameter.is_floating_point() else None
                parameter.data = parameter.data.to(dtype=wanted)
            model.to(devices.pop())

    PackedLoader.__qualname__ = "PackedLoader"
    globals()["PackedLoader"] = PackedLoader
