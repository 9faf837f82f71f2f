"""Stage 1: make a model easier to round without changing its float function."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qat.conversion.modes import evaluating, in_float, quantized_layers, quantizers
from qat.layers import LayerSpec
from qat.qtypes.hadamard import rotate_channels
from qat.sequential.inputs import Stream, on_device, watching
from qat.structure.accessors import Block, blocks
from qat.structure.families import role_paths
from qat.utils.batches import Batch
from qat.utils.progress import progress

_FLOAT = LayerSpec()


class UnknownFamily(ValueError):
    """The family table does not say where this model's blocks keep their parts."""


@torch.no_grad()
def reshape(
    model: nn.Module,
    batches: Iterable[Batch],
    *,
    smoothing: float | None = None,
    device: torch.device | str | None = None,
) -> None:
    """Even out the input channels of each projection, and fold the change into its neighbours.

    Channel j is divided by (its RMS / the RMS of its weights) ** `smoothing`. At 0.5 that
    minimises the product of both magnitudes, to which the rounding noise of either is
    proportional. Each attention head's values are also rotated by a Hadamard matrix. Nothing is
    left to do at run time. Frozen scales are dropped, since they no longer fit.

    Sparsity needs the very unevenness that this removes. So an input that is sparse but not
    quantized is not smoothed, and if it is attention's output, the values turn to their principal
    axes instead. An input with a fixed threshold stays as it is.
    """
    specs: dict[Any, LayerSpec] = {m: m.spec for m in quantized_layers(model).values()}
    if smoothing is None:
        smoothing = 0.35 if any(spec.input is not None for spec in specs.values()) else 0.2
    if not 0 <= smoothing <= 1:
        raise ValueError(f"smoothing must lie between 0 and 1, not {smoothing}")
    known = {block.module: block for block in blocks(model)}
    if not known:
        raise UnknownFamily("reshaping needs this model's family; see qat.register_family")
    with evaluating(model), in_float(model):
        stream = Stream(model, batches)
        hidden = stream.inputs
        for index, module in enumerate(progress(stream.blocks, "Reshaping")):
            with on_device(module, device):
                if module in known:
                    hidden = _reshape_block(known[module], stream, index, hidden, smoothing, specs)
                else:
                    hidden = stream.advance(module, index, hidden)
    for quantizer in quantizers(model):
        for name in quantizer.RANGES:
            setattr(quantizer, name, None)


def _reshape_block(
    block: Block,
    stream: Stream,
    index: int,
    hidden: list[Tensor],
    smoothing: float,
    specs: Mapping[nn.Module, LayerSpec],
) -> list[Tensor]:
    family = block.family
    layers = {role: _Layer(block, path) for role, path in role_paths(family).items()}
    qkv = [
        layer
        for role, layer in layers.items()
        if role.startswith("attention") and role != "attention_out"
    ]
    mlp_in = [
        layer for role, layer in layers.items() if role.startswith("mlp") and role != "mlp_down"
    ]
    out, down = layers["attention_out"], layers.get("mlp_down")

    _, heads, kv_heads, head_dim = block.hidden_heads()
    value_rows = block.qkv_rows()[2] if len(qkv) == 1 else slice(None)
    spec = specs.get(out.module, _FLOAT)
    if _wants_even(spec):
        size = head_dim & -head_dim
        axes = rotate_channels(torch.eye(head_dim, dtype=torch.float64), size)
        _turn_values(qkv[-1], value_rows, out, axes.expand(kv_heads, -1, -1))
    elif not spec.threshold:
        moments = torch.zeros(kv_heads, head_dim, head_dim, dtype=torch.float64)

        def add_moments(module: nn.Module, x: Tensor) -> bool:
            x = x.double().unflatten(-1, (kv_heads, -1, head_dim)).movedim(-3, 0).flatten(1, -2)
            moments.add_((x.mT @ x).cpu())
            return True

        for batch, x in enumerate(hidden):
            with watching([out.module], add_moments):
                stream.run(block.module, index, batch, x)
        _turn_values(qkv[-1], value_rows, out, torch.linalg.eigh(moments)[1])

    energy: dict[nn.Module, Any] = {}

    def measure(module: nn.Module, x: Tensor) -> None:
        x = x.flatten(0, -2).float().square()
        energy[module] = energy.get(module, 0) + x.sum(0)

    with watching([layer.module for layer in layers.values()], measure):
        hidden = stream.advance(block.module, index, hidden)

    def factors(readers: list[_Layer], share: Any = lambda v: v) -> Tensor:
        weights = sum(
            r.matrix.float().square().sum(0) / r.matrix.float().square().sum() for r in readers
        )
        ratio = _relative(share(energy[readers[0].module])) / _relative(share(weights))
        even = all(_wants_even(specs.get(reader.module, _FLOAT)) for reader in readers)
        scale: Tensor = ratio ** (even * smoothing / 2)
        return scale / scale.log().mean().exp()

    # With grouped queries, one value channel feeds several heads, which must agree on its factor.
    scale = factors([out], lambda v: v.view(kv_heads, -1, head_dim).mean(1))
    qkv[-1].divide_rows(value_rows, scale.flatten())
    out.matrix.mul_(scale.repeat_interleave(heads // kv_heads, 0).flatten())

    plans = [(family.norms[0], qkv, factors(qkv))]
    if down is not None:
        plans.append((family.norms[1], mlp_in, factors(mlp_in)))
        if family.gated:  # the product is linear in the up projection
            scale = factors([down])
            mlp_in[-1].divide_rows(slice(-len(scale), None), scale)
            down.matrix.mul_(scale)

    post_norm_residual = getattr(block.module, "apply_residual_connection_post_layernorm", False)
    if family.placement in ("pre", "sandwich") and not post_norm_residual:
        for path, readers, scale in plans:
            _divide_norm(block.module.get_submodule(path), scale, family.norm_style == "gemma")
            for reader in readers:
                reader.matrix.mul_(scale)
    return hidden


class _Layer:
    def __init__(self, block: Block, path: str) -> None:
        self.module: Any = block.module.get_submodule(path)
        if hasattr(self.module, "base_layer"):
            raise ValueError(f"{block.name}.{path} has a PEFT adapter; reshape before adding it")
        self.matrix: Any = self.module.weight.T if block.family.transposed else self.module.weight

    def edit_rows(self, rows: Tensor | slice, edit: Any) -> None:
        for tensor in (self.matrix, self.module.bias):
            if tensor is not None:
                tensor[rows] = edit(tensor[rows]).to(tensor.dtype)

    def divide_rows(self, rows: Tensor | slice, scale: Tensor) -> None:
        self.edit_rows(rows, lambda part: part / (scale[:, None] if part.ndim == 2 else scale))


def _wants_even(spec: LayerSpec) -> bool:
    return not spec.threshold and not (spec.sparsity and spec.input is None)


def _turn_values(values: _Layer, rows: Tensor | slice, out: _Layer, axes: Tensor) -> None:
    """The columns of `axes`, an orthogonal matrix for each key-value head, become its channels."""
    axes, (kv_heads, _, width) = axes.to(out.matrix.device), axes.shape
    values.edit_rows(
        rows, lambda v: (axes.mT @ v.double().reshape(kv_heads, width, -1)).view(v.shape)
    )
    by_head = out.matrix.double().unflatten(1, (kv_heads, -1, width))
    out.matrix.copy_(torch.einsum("ogqd,gde->ogqe", by_head, axes).flatten(1))


def _relative(energy: Tensor) -> Tensor:
    """Against the typical channel, and bounded so that a dead channel gets no extreme factor."""
    return (energy / energy.median().clamp(min=1e-30)).clamp(1e-3, 1e8)


def _divide_norm(norm: Any, scale: Tensor, offset: bool) -> None:
    norm.weight.copy_((norm.weight + offset) / scale - float(offset))
    if getattr(norm, "bias", None) is not None:
        norm.bias.div_(scale)
