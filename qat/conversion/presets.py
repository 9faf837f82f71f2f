"""Named `LayerSpec`s."""

from qat.layers import LayerSpec


def _training(forward: str, grad: str, hadamard: bool = False) -> LayerSpec:
    """Every operand quantized from the float tensor, along the axis that its product sums over."""
    return LayerSpec(forward, forward, grad, dx_weight=forward, dw_input=forward, hadamard=hadamard)


PRESETS: dict[str, LayerSpec] = {
    "w4a16": LayerSpec("int4g128"),
    "w4a8": LayerSpec("int4g128", "int8"),
    "w8a8": LayerSpec("int8", "int8"),
    "w4a4": LayerSpec("nvfp4", "nvfp4"),
    # Square blocks round a weight and its transpose alike, so dX reuses the forward weight.
    "nvfp4-training": LayerSpec(
        "nvfp4:16x16", "nvfp4", "nvfp4:sr", dw_input="nvfp4", hadamard=True
    ),
    # The floor rule clips each block's largest value, which biases gradients; rceil never clips.
    "mxfp8-training": _training("mxfp8:rceil", "mxfp8:rceil"),
    "mxfp4-training": _training("mxfp4:even", "mxfp4:rceil:sr", hadamard=True),
    "fp8-training": _training("fp8e4m3:tensor", "fp8e5m2:tensor"),
    "hif8-training": _training("hif8:tensor", "hif8:tensor"),
    "hif4-training": _training("hif4", "hif4", hadamard=True),
}
