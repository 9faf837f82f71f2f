"""The stages that win back what rounding loses, and the searches for formats and sparsity.

Start with `reshape.py`, `gptq.py` and `reconstruction.py`, which hold one block-wise stage each.
"""

from typing import TYPE_CHECKING

from qat.utils.registry import Registry

if TYPE_CHECKING:
    from qat.pipeline.blockwise import BlockwiseStage

# A run applies the stages in this order. Each row has a name, a class, and other names for it.
METHODS: Registry["BlockwiseStage"] = Registry(
    "stage",
    ("reshape", "qat.methods.reshape:Reshape", "smoothquant", "awq", "quarot"),
    ("initialise", "qat.methods.gptq:Gptq", "initialize", "gptq"),
    ("reconstruct", "qat.methods.reconstruction:Reconstruction", "brecq", "block-ap"),
)
