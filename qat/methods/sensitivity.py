"""Estimates how much a change to one layer harms the output, for every layer in one backward pass.

Near the float model, KL is half the Fisher-weighted square of the change. Let g be the gradient of
the log-likelihood of tokens that are sampled from the model itself. A change d to a layer's output
over one sequence then costs about (g · d)² / 2. There are two ways to take that square:

- By sequence. That is one sample for each sequence, so it is noisy.
- By token. That is steady, but misses errors that add up over tokens, as those of attention's
  values do.

So the figure by token is scaled by how the two compare over all layers of one kind, and gives way
to the figure by sequence as the sequences grow in number. What sparsity drops differs from token to
token and hardly adds up, so there the figure by token alone chooses better.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from qat.layers import LayerSpec, core
from qat.layers.base import QuantizedLayer
from qat.layers.linear import QConv1D
from qat.layers.products import MATMUL
from qat.layers.sparsity import sparsify
from qat.methods.fisher import GradientHook, Listener, output_gradients
from qat.qtypes import QType
from qat.structure.matrices import Matrix
from qat.structure.sites import own_matrices, survey
from qat.tasks.base import Task
from qat.tasks.choosing import task_of
from qat.utils.batches import Batch, Inputs, each_batch, unpadded_rows
from qat.utils.devices import device_of
from qat.utils.progress import progress
from qat.utils.tables import generic_name

_SEED = 0
# With this many sequences, a layer's own figure by sequence counts for half.
_SEQUENCES_TO_TRUST = 24


@dataclass(frozen=True)
class Sensitivity:
    """What `measure_sensitivity` finds. Each dict goes by layer name."""

    costs: dict[str, Tensor]
    """The estimated KL a token, for each candidate."""
    sizes: dict[str, int]
    """The number of weights, which is also that of the multiply-adds for one token."""
    outliers: dict[str, float]
    """The largest input channel's RMS over the median channel's."""


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the linear layers of the blocks by name, without the head, routers or adapters."""
    layers = {}
    for site in survey(model):
        if site.becomes(nn.Linear, QConv1D) and not site.special:
            layers[site.name] = site.module
    return layers


def measure_sensitivity(
    model: nn.Module,
    batches: Iterable[Batch],
    candidates: Sequence[LayerSpec] | Mapping[str, Sequence[LayerSpec]],
    by_token: bool = False,
    any_kind: bool = False,
) -> Sensitivity:
    """Estimate the KL that each candidate would cause in each layer alone.

    Args:
        model: It is measured in float, and left as it was.
        batches: They are read one sequence at a time, without padding.
        candidates: The specs to try in every linear layer, or by name in the layers to measure.
        by_token: Whether to square the errors token by token only.
        any_kind: Whether the names may also be those of a float model's head, embeddings, experts
            and convolutions.

    Raises:
        ValueError: There is no linear layer or no text, or an activation is not finite.
    """
    layers = linear_layers(model)
    converted_types: dict[nn.Module, type[QuantizedLayer]] = {}
    if any_kind:
        for site in survey(model):
            layers[site.name] = site.module
            if site.target is not None and not site.becomes(nn.Linear, QConv1D):
                converted_types[site.module] = site.target
    if not layers:
        raise ValueError("this model has no linear layer to calibrate")
    if not isinstance(candidates, Mapping):
        candidates = dict.fromkeys(layers, candidates)
    layers = {name: layer for name, layer in layers.items() if name in candidates}

    tally = _Tally({name: candidates[name] for name in layers}, device_of(model))
    listeners: dict[nn.Module, Listener] = {}
    with ExitStack() as hooks:
        for name, layer in layers.items():
            if layer in converted_types:
                listeners[layer] = partial(tally.listen_to_other, name, converted_types[layer])
                hook = layer.register_forward_pre_hook(tally.record_call, with_kwargs=True)
                hooks.enter_context(hook)
            else:
                listeners[layer] = partial(tally.listen_to_linear, name)
        with output_gradients(model, listeners):
            tokens, sequences = _backpropagate_sequences(model, batches)
    if layers and not tokens:
        raise ValueError("the batches hold only padding")

    sums = tally.sums_by_token()
    if not by_token:
        sums = tally.blended_sums(sequences)
    costs = {name: total / (2 * tokens) for name, total in sums.items()}
    for name, cost in costs.items():
        if not cost.isfinite().all():
            raise ValueError(f"{name} has non-finite activations or gradients")
    sizes = {name: sum(p.numel() for p in own_matrices(layer)) for name, layer in layers.items()}
    outliers = {name: tally.outlier_ratio(name) for name in layers}
    return Sensitivity(costs, sizes, outliers)


def _backpropagate_sequences(model: nn.Module, batches: Iterable[Batch]) -> tuple[int, int]:
    """Run a backward pass on each sequence, and return the numbers of tokens and of sequences."""
    task = task_of(model)
    generator = torch.Generator().manual_seed(_SEED)
    tokens = 0
    sequences = 0
    for batch in each_batch(progress(batches, "Measuring sensitivity"), device_of(model)):
        for row in unpadded_rows(batch):
            tokens += _backpropagate_sequence(task, model, row, generator)
            sequences += 1
    return tokens, sequences


def _backpropagate_sequence(
    task: Task, model: nn.Module, row: Inputs, generator: torch.Generator
) -> int:
    """Return the number of predictions. Their logits are freed before the next sequence runs."""
    logits = task.predict(model, row)
    task.drawn_loss(logits, generator).backward()
    return len(logits.hidden)


class _Tally:
    """Sums (g · d)² for each layer and candidate, both by token and by sequence."""

    def __init__(self, candidates: Mapping[str, Sequence[LayerSpec]], device: torch.device) -> None:
        self._candidates = candidates
        # Each is [2, candidates], with the sums by token first.
        self._sums = {
            name: torch.zeros(2, len(specs), dtype=torch.float32, device=device)
            for name, specs in candidates.items()
        }
        self._input_energies: dict[str, Tensor] = {}
        self._last_call: tuple[tuple[object, ...], dict[str, object]] = ((), {})

    def listen_to_linear(self, name: str, layer: nn.Module, x: Tensor) -> GradientHook:
        """The `Listener` of a linear layer."""
        x = x.reshape(-1, x.shape[-1])
        energy = x.float().square().sum(0)
        self._input_energies[name] = self._input_energies.get(name, 0) + energy
        weight = Matrix(layer, transposed=not isinstance(layer, nn.Linear)).weight()
        return partial(self._add_linear, name, weight.detach(), x)

    def record_call(
        self, layer: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> None:
        """Keep the arguments of a call for `listen_to_other`."""
        self._last_call = (args, kwargs)

    @torch.no_grad()
    def listen_to_other(
        self, name: str, converted_type: type[QuantizedLayer], layer: nn.Module, x: Tensor
    ) -> GradientHook:
        """The `Listener` of any other layer, whose call is repeated with each candidate."""
        args, kwargs = self._last_call
        twin = converted_type.adopt(layer)
        float_output = twin.forward(*args, **kwargs)
        changes = []
        for spec in self._candidates[name]:
            twin.configure(spec)
            changes.append(twin.forward(*args, **kwargs) - float_output)

        def add_changes(grad: Tensor) -> None:
            for index, change in enumerate(changes):
                self._add(name, index, grad * change)

        return add_changes

    def sums_by_token(self) -> dict[str, Tensor]:
        return {name: sums[0].cpu().double() for name, sums in self._sums.items()}

    def blended_sums(self, sequences: int) -> dict[str, Tensor]:
        """Return the blend of both sums that the module's docstring describes."""
        layer_sums = {name: sums.cpu().double() for name, sums in self._sums.items()}
        kind_sums: dict[str, Tensor] = {}
        for name, sums in layer_sums.items():
            kind = generic_name(name)
            kind_sums[kind] = kind_sums.get(kind, 0) + sums
        trust = sequences / (sequences + _SEQUENCES_TO_TRUST)
        blended = {}
        for name, (by_token, by_sequence) in layer_sums.items():
            kind_by_token, kind_by_sequence = kind_sums[generic_name(name)]
            scaled = by_token * kind_by_sequence / kind_by_token.clamp(min=1e-300)
            blended[name] = scaled.lerp(by_sequence, trust)
        return blended

    def outlier_ratio(self, name: str) -> float:
        """Return the largest input channel's RMS over the median's, or 1 if none was measured."""
        energy = self._input_energies.get(name)
        if energy is None:
            return 1.0
        return float((energy.max() / energy.median().clamp(min=1e-30)).sqrt())

    def _add_linear(self, name: str, weight: Tensor, x: Tensor, grad: Tensor) -> None:
        grad = grad.reshape(len(x), -1).to(weight.dtype)
        x = x.to(weight.dtype)
        # Since g · (W x) = (g W) · x, all candidates with one weight format share one product.
        input_grads: dict[QType | None, Tensor] = {None: grad @ weight}
        float_products = input_grads[None] * x
        for index, spec in enumerate(self._candidates[name]):
            if spec.weight not in input_grads:
                rounded = core.cast_weight(weight, spec.weight, MATMUL, weight.dtype)
                input_grads[spec.weight] = grad @ rounded
            changed_x = core.cast_activation(sparsify(x, spec), spec.input, MATMUL, x.dtype)
            self._add(name, index, input_grads[spec.weight] * changed_x - float_products)

    def _add(self, name: str, index: int, products: Tensor) -> None:
        """Add one sequence to a candidate's sums. `products` sums to g · d along its last axis."""
        token_changes = products.sum(-1, dtype=torch.float32)
        by_token = token_changes.square().sum()
        by_sequence = token_changes.sum() ** 2
        self._sums[name][:, index] += torch.stack((by_token, by_sequence))
