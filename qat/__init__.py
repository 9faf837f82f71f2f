"""Quantization-aware training for PyTorch and Hugging Face models.

Names are imported on first use, so that the command line starts without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from qat.export import pretrained_hook

if TYPE_CHECKING:
    from qat.calibration.formats import calibrate_mixfp, search_plan
    from qat.calibration.inputs import calibrate_inputs
    from qat.calibration.sparsity import calibrate_sparsity, calibrate_thresholds
    from qat.chatglm import load_chatglm
    from qat.cli import main
    from qat.convert import prepare, set_fastforward
    from qat.evaluation import evaluate
    from qat.export.targets import export
    from qat.families import Family, register_family
    from qat.heads import lm_loss
    from qat.layers import LayerSpec, QConv2d, QLinear, QSLinear, SLinear
    from qat.plan import Plan
    from qat.policies.fusion import fuse, register_policy, unfuse
    from qat.policies.replacer import Replacer, SubModuleReplacementDescription
    from qat.qtypes import PackedTensor, QType, fake_quantize, pack
    from qat.replace import (
        assign_qparams,
        replace_conv2d,
        replace_linear,
        replace_linear_mixfp,
        replace_sparse_linear,
        replace_sparse_quant_linear,
    )
    from qat.stages.initialisation import initialise
    from qat.stages.reconstruction import reconstruct
    from qat.stages.reshaping import reshape
    from qat.stages.trainable import add_adapters, merge_adapters
    from qat.storage import load, save
    from qat.structure import blocks
    from qat.training.run import train

__all__ = [
    "Family",
    "LayerSpec",
    "PackedTensor",
    "Plan",
    "QConv2d",
    "QLinear",
    "QSLinear",
    "QType",
    "Replacer",
    "SLinear",
    "SubModuleReplacementDescription",
    "add_adapters",
    "assign_qparams",
    "blocks",
    "calibrate_inputs",
    "calibrate_mixfp",
    "calibrate_sparsity",
    "calibrate_thresholds",
    "evaluate",
    "export",
    "fake_quantize",
    "fuse",
    "initialise",
    "lm_loss",
    "load",
    "load_chatglm",
    "main",
    "merge_adapters",
    "pack",
    "prepare",
    "reconstruct",
    "register_family",
    "register_policy",
    "replace_conv2d",
    "replace_linear",
    "replace_linear_mixfp",
    "replace_sparse_linear",
    "replace_sparse_quant_linear",
    "reshape",
    "save",
    "search_plan",
    "set_fastforward",
    "train",
    "unfuse",
]
_MODULES = {
    "qtypes": "QType PackedTensor fake_quantize pack",
    "layers": "LayerSpec QLinear QSLinear SLinear QConv2d",
    "plan": "Plan",
    "convert": "prepare set_fastforward",
    "replace": "replace_linear replace_conv2d replace_linear_mixfp assign_qparams "
    "replace_sparse_linear replace_sparse_quant_linear",
    "storage": "save load",
    "export.targets": "export",
    "evaluation": "evaluate",
    "heads": "lm_loss",
    "calibration.inputs": "calibrate_inputs",
    "calibration.sparsity": "calibrate_sparsity calibrate_thresholds",
    "calibration.formats": "calibrate_mixfp search_plan",
    "stages.reshaping": "reshape",
    "stages.initialisation": "initialise",
    "stages.reconstruction": "reconstruct",
    "stages.trainable": "add_adapters merge_adapters",
    "policies.fusion": "fuse unfuse register_policy",
    "policies.replacer": "Replacer SubModuleReplacementDescription",
    "families": "Family register_family",
    "structure": "blocks",
    "chatglm": "load_chatglm",
    "training.run": "train",
    "cli": "main",
}
_HOMES = {name: f"qat.{module}" for module, names in _MODULES.items() for name in names.split()}

if not TYPE_CHECKING:
    del globals()["export"]  # that name is the function's, not the subpackage's

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'qat' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


pretrained_hook.install()
