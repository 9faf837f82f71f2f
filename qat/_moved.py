"""The names under which released pickles know our classes and functions.

A pickle records the module of each, so moving one that a model or a result holds needs a row here.
"""

import importlib
import sys
from types import ModuleType

_MOVED: dict[str, dict[str, str]] = {
    "qat.convert": {"_stay_on_slow_path": "qat.conversion.prepare"},
    "qat.evaluation": {"Metrics": "qat.tasks.evaluation"},
    "qat.export": {},
    "qat.export.pretrained_hook": dict.fromkeys(
        ("PackedConfig", "PackedLoader"), "qat.integrations.packed_loader"
    ),
    "qat.export.targets": {"Exported": "qat.exporters.exporting"},
    "qat.families": {"Family": "qat.structure.families"},
    "qat.plan": {"Plan": "qat.conversion.plan"},
    "qat.policies": {},
    "qat.policies.replacer": dict.fromkeys(
        ("PolicyReport", "Replacer", "SubModuleReplacementDescription", "_Change"),
        "qat.fusion.replacer",
    ),
    "qat.report": dict.fromkeys(("Entry", "Report"), "qat.conversion.report"),
}


class _Forwarder(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name not in _MOVED[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MOVED[self.__name__][name]), name)


def install() -> None:
    sys.modules.update({name: _Forwarder(name) for name in _MOVED})
