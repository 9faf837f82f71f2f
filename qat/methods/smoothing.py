"""Evening out input channels, with the factors folded into a norm or an earlier matrix."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

from torch import Tensor, nn

from qat.layers import LayerSpec
from qat.sequential.runner import BlockStep
from qat.structure.accessors import Block
from qat.structure.matrices import Matrix
from qat.structure.trace import watching


def smooth(
    block: Block, step: BlockStep, specs: Mapping[nn.Module, LayerSpec], strength: float
) -> None:
    """Divide channel j by (its RMS / the RMS of its weights) ** `strength`.

    At 0.5 that minimises the product of both magnitudes, to which the rounding noise of either is
    proportional.
    """
    family, matrices = block.family, block.matrices()
    energy = _input_energy(step, [matrix.module for matrix in matrices.values()])
    out, down = matrices.pop("attention_out"), matrices.pop("mlp_down", None)
    qkv = [matrix for role, matrix in matrices.items() if role.startswith("attention")]
    mlp_in = [matrix for role, matrix in matrices.items() if role.startswith("mlp")]

    def factors(readers: list[Matrix], share: Callable[[Tensor], Tensor] = lambda v: v) -> Tensor:
        squares = (reader.weight().float().square() for reader in readers)
        weights = cast(Tensor, sum(s.sum(0) / s.sum().clamp(min=1e-30) for s in squares))
        ratio = _relative(share(energy[readers[0].module])) / _relative(share(weights))
        even = all(wants_even(specs.get(reader.module, LayerSpec())) for reader in readers)
        scale: Tensor = ratio ** (even * strength / 2)
        return scale / scale.log().mean().exp()

    # With grouped queries, one value channel feeds several heads, which must agree on its factor.
    _, heads, kv_heads, head_dim = block.hidden_heads()
    scale = factors([out], lambda v: v.view(kv_heads, -1, head_dim).mean(1))
    _divide_rows(*block.values(), scale.flatten())
    out.weight().mul_(scale.repeat_interleave(heads // kv_heads, 0).flatten())

    folds = [(family.norms[0], qkv, factors(qkv))]
    if down is not None:
        folds.append((family.norms[1], mlp_in, factors(mlp_in)))
        if family.gated:  # the product is linear in the up projection
            scale = factors([down])
            _divide_rows(mlp_in[-1], slice(-len(scale), None), scale)
            down.weight().mul_(scale)

    post_norm_residual = getattr(block.module, "apply_residual_connection_post_layernorm", False)
    if family.placement in ("pre", "sandwich") and not post_norm_residual:
        for path, readers, scale in folds:
            _divide_norm(block.module.get_submodule(path), scale, family.norm_style == "gemma")
            for reader in readers:
                reader.weight().mul_(scale)


def wants_even(spec: LayerSpec) -> bool:
    """Sparsity needs uneven channels, and a threshold needs them as they are."""
    return not spec.threshold and not (spec.sparsity and spec.input is None)


def _input_energy(step: BlockStep, layers: Sequence[nn.Module]) -> dict[nn.Module, Tensor]:
    energy: dict[nn.Module, Tensor] = {}

    def measure(layer: nn.Module, x: Tensor) -> None:
        energy[layer] = energy.get(layer, 0) + x.flatten(0, -2).float().square().sum(0)

    with watching(layers, measure):
        step.run_float()
    return {layer: step.sum(sums) for layer, sums in energy.items()}


def _relative(energy: Tensor) -> Tensor:
    """Against the typical channel, and bounded so that a dead channel gets no extreme factor."""
    return (energy / energy.median().clamp(min=1e-30)).clamp(1e-3, 1e8)


def _divide_rows(matrix: Matrix, rows: Tensor | slice, scale: Tensor) -> None:
    matrix.edit_rows(rows, lambda part: part / (scale[:, None] if part.ndim == 2 else scale))


def _divide_norm(norm: nn.Module, scale: Tensor, offset: bool) -> None:
    weight = cast(Tensor, norm.weight)
    weight.copy_((weight + offset) / scale - float(offset))
    if (bias := getattr(norm, "bias", None)) is not None:
        bias.div_(scale)
