"""The named `LayerSpec`s that a plan, `prepare` and `--plan` accept."""

from qat.layers import LayerSpec


def _training(forward: str, grad: str, hadamard: bool = False) -> LayerSpec:
    """Return a spec that quantizes all six operands of a layer's three products.

    Each is quantized from the float tensor, along the axis that its product sums over.
    """
    return LayerSpec(
        weight=forward,
        input=forward,
        grad=grad,
        dx_weight=forward,
        dw_input=forward,
        hadamard=hadamard,
    )


PRESETS: dict[str, LayerSpec] = {
    "w4a16": LayerSpec(weight="int4g128"),
    "w4a8": LayerSpec(weight="int4g128", input="int8"),
    "w8a8": LayerSpec(weight="int8", input="int8"),
    "w4a4": LayerSpec(weight="nvfp4", input="nvfp4"),
    # Square blocks round a weight and its transpose alike, so dX reuses the forward weight.
    "nvfp4-training": LayerSpec(
        weight="nvfp4:16x16", input="nvfp4", grad="nvfp4:sr", dw_input="nvfp4", hadamard=True
    ),
    # The floor rule clips each block's largest value, which biases gradients; rceil never clips.
    "mxfp8-training": _training("mxfp8:rceil", grad="mxfp8:rceil"),
    "mxfp4-training": _training("mxfp4:even", grad="mxfp4:rceil:sr", hadamard=True),
    "fp8-training": _training("fp8e4m3:tensor", grad="fp8e5m2:tensor"),
    "hif8-training": _training("hif8:tensor", grad="hif8:tensor"),
    "hif4-training": _training("hif4", grad="hif4", hadamard=True),
}
