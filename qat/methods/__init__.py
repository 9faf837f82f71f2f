"""Ways to win back what rounding loses, and measurements that choose formats and sparsity."""

from typing import TYPE_CHECKING

from qat.utils.registry import Registry

if TYPE_CHECKING:
    from qat.pipeline.blockwise import BlockwiseStage

# In the order in which a run applies them.
METHODS: Registry["BlockwiseStage"] = Registry(
    "stage",
    ("reshape", "qat.methods.reshape:Reshape", "smoothquant", "awq", "quarot"),
    ("initialise", "qat.methods.gptq:Gptq", "initialize", "gptq"),
    ("reconstruct", "qat.methods.reconstruction:Reconstruction", "brecq", "block-ap"),
)
