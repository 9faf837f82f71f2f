"""How much a change to one layer harms the model's output, for every layer in one backward pass.

Near the float model, KL is half the Fisher-weighted square of the change. With g the gradient of
the log-likelihood of tokens drawn from the model itself, a change d to a layer's output over
one sequence costs about (g · d)² / 2. That has one sample for each sequence, so it is noisy.
Squaring token by token is steady, but misses errors that add up over tokens, as those of
attention's values do. So the steady figure is scaled by how the two compare over a kind of layer,
and gives way to the noisy one as the sequences grow in number. What sparsity drops differs from
token to token and hardly adds up, so there the steady figure alone chooses better.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qat.layers import LayerSpec, core
from qat.layers.base import QuantizedLayer
from qat.layers.linear import QConv1D
from qat.layers.products import MATMUL
from qat.layers.sparsity import sparsify
from qat.methods.fisher import output_gradients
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
_SEQUENCES_TO_TRUST = 24  # with this many, a layer's own noisy figure counts for half


@dataclass(frozen=True)
class Sensitivity:
    """By layer name."""

    costs: dict[str, Tensor]
    """The estimated KL a token, for each candidate."""
    sizes: dict[str, int]
    """Weights, which are also the multiply-adds of one token."""
    outliers: dict[str, float]
    """The largest input channel's RMS over the median channel's."""


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The linear layers of the blocks: not the head, routers or adapters."""
    sites = [s for s in survey(model) if s.becomes(nn.Linear, QConv1D) and not s.special]
    return {site.name: site.module for site in sites}


def measure_sensitivity(
    model: nn.Module,
    batches: Iterable[Batch],
    candidates: Sequence[LayerSpec] | Mapping[str, Sequence[LayerSpec]],
    steady: bool = False,
    any_kind: bool = False,
) -> Sensitivity:
    """Reads one sequence at a time, without its padding, and leaves the model as it was.

    `candidates` are for every layer, or by name for the layers to measure. With `steady`, errors
    are squared token by token only. With `any_kind`, the names may also be those of a float model's
    head, embeddings, experts and convolutions.
    """
    layers, device = linear_layers(model), device_of(model)
    others = dict[nn.Module, type[QuantizedLayer]]()
    for site in survey(model) if any_kind else ():
        layers[site.name] = site.module
        if site.target is not None and not site.becomes(nn.Linear, QConv1D):
            others[site.module] = site.target
    if not layers:
        raise ValueError("this model has no linear layer to calibrate")
    if not isinstance(candidates, Mapping):
        candidates = dict.fromkeys(layers, candidates)
    layers = {name: layer for name, layer in layers.items() if name in candidates}
    tally, task = _Tally(layers, candidates, device), task_of(model)
    generator, tokens, sequences = torch.Generator().manual_seed(_SEED), 0, 0
    listeners = {layer: partial(tally.watch, name, layer) for name, layer in layers.items()}
    compared = {layer: name for name, layer in layers.items() if layer in others}
    listeners |= {m: partial(tally.compare, name, m, others[m]) for m, name in compared.items()}
    with output_gradients(model, listeners), ExitStack() as hooks:
        for layer in compared:
            hooks.enter_context(layer.register_forward_pre_hook(tally.note, with_kwargs=True))
        for batch in each_batch(progress(batches, "Measuring sensitivity"), device):
            for row in unpadded_rows(batch):
                tokens += _backward(task, model, row, generator)
                sequences += 1
    if idle := [name for name in layers if name not in tally.energy]:
        if not tokens:
            raise ValueError("the batches hold only padding")
        tally.energy |= {name: torch.ones(1) for name in idle}
    sums = tally.steady() if steady else tally.combined(sequences)
    costs = {name: cost / (2 * tokens) for name, cost in sums.items()}
    if broken := [name for name, cost in costs.items() if not cost.isfinite().all()]:
        raise ValueError(f"{broken[0]} has non-finite activations or gradients")
    sizes = {name: sum(p.numel() for p in own_matrices(layer)) for name, layer in layers.items()}
    outliers = {
        n: float((e.max() / e.median().clamp(min=1e-30)).sqrt()) for n, e in tally.energy.items()
    }
    return Sensitivity(costs, sizes, {name: outliers[name] for name in layers})


def _backward(task: Task, model: nn.Module, row: Inputs, generator: torch.Generator) -> int:
    found = task.predict(model, row)
    task.drawn_loss(found, generator).backward()
    return len(found.hidden)


class _Tally:
    def __init__(
        self,
        layers: Mapping[str, nn.Module],
        candidates: Mapping[str, Sequence[LayerSpec]],
        device: torch.device,
    ) -> None:
        self.candidates = candidates
        self.costs = {
            name: torch.zeros(2, len(candidates[name]), dtype=torch.float32, device=device)
            for name in layers
        }
        self.energy: dict[str, Tensor] = {}
        self._call: tuple[tuple[object, ...], dict[str, object]] = (), {}

    def steady(self) -> dict[str, Tensor]:
        return {name: sums[0].cpu().double() for name, sums in self.costs.items()}

    def combined(self, sequences: int) -> dict[str, Tensor]:
        pooled: dict[str, Any] = defaultdict(int)
        for name, sums in self.costs.items():
            pooled[generic_name(name)] += sums.cpu().double()
        trust, found = sequences / (sequences + _SEQUENCES_TO_TRUST), {}
        for name, sums in self.costs.items():
            (steady, noisy), kind = sums.cpu().double(), pooled[generic_name(name)]
            found[name] = (steady * kind[1] / kind[0].clamp(min=1e-300)).lerp(noisy, trust)
        return found

    def watch(self, name: str, layer: nn.Module, x: Tensor) -> Callable[[Tensor], None]:
        x = x.reshape(-1, x.shape[-1])
        self.energy[name] = self.energy.get(name, 0) + x.float().square().sum(0)
        return partial(self._count, name, _matrix(layer).detach(), x)

    def note(self, layer: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self._call = args, kwargs

    @torch.no_grad()
    def compare(
        self, name: str, layer: nn.Module, kind: type[QuantizedLayer], x: Tensor
    ) -> Callable[[Tensor], None]:
        """For a layer that is no single product: the noted call runs again with each candidate."""
        (args, kwargs), twin, changes = self._call, kind.adopt(layer), []
        exact = twin.forward(*args, **kwargs)
        for spec in self.candidates[name]:
            twin.configure(spec)
            changes.append(twin.forward(*args, **kwargs) - exact)

        def count(grad: Tensor) -> None:
            for index, change in enumerate(changes):
                self._add(name, index, grad * change)

        return count

    def _add(self, name: str, index: int, products: Tensor) -> None:
        change = products.sum(-1, dtype=torch.float32)
        self.costs[name][:, index] += torch.stack((change.square().sum(), change.sum() ** 2))

    def _count(self, name: str, weight: Tensor, x: Tensor, grad: Tensor) -> None:
        grad, x = grad.reshape(len(x), -1).to(weight.dtype), x.to(weight.dtype)
        # g W for each weight format, since g · (W x) = (g W) · x
        pulls: dict[QType | None, Tensor] = {None: grad @ weight}
        exact = pulls[None] * x
        for index, spec in enumerate(self.candidates[name]):
            if spec.weight not in pulls:
                pulls[spec.weight] = grad @ core.cast_weight(
                    weight, spec.weight, MATMUL, weight.dtype
                )
            changed = core.cast_activation(sparsify(x, spec), spec.input, MATMUL, x.dtype)
            self._add(name, index, pulls[spec.weight] * changed - exact)


def _matrix(layer: nn.Module) -> Tensor:
    return Matrix(layer, transposed=not isinstance(layer, nn.Linear)).weight()
