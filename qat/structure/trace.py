"""Observing what the layers of a block are called with."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from torch import Tensor, nn

from qat.layers import LayerSpec
from qat.layers.linear import Projection
from qat.structure.families import family_of
from qat.structure.matrices import Group, Matrix


class Stop(Exception):
    """Ends a forward pass that has yielded what was wanted."""


@contextmanager
def watching(
    modules: Iterable[nn.Module], see: Callable[[nn.Module, Tensor], bool | None]
) -> Iterator[None]:
    """Shows `see` the input of each of `modules`. If it returns True, the pass ends there."""

    def hook(module: nn.Module, args: tuple[Tensor, ...]) -> None:
        if see(module, args[0]):
            raise Stop

    with ExitStack() as hooks, suppress(Stop):
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(hook))
        yield


def trace(block: nn.Module, run: Callable[[], object], tokens: int) -> list[Group]:
    """The groups of `block` in the order in which `run`, a call on so many tokens, reaches them.

    Left out are layers in float, and those that run more than once or on only some of the tokens.
    """
    calls: list[tuple[nn.Module, Tensor]] = []
    layers = [module for module in block.modules() if isinstance(module, Projection)]
    with watching(layers, lambda layer, x: calls.append((layer, x))):
        run()
    counts = Counter(layer for layer, _ in calls)
    alike: dict[object, list[Matrix]] = defaultdict(list)
    for layer, x in calls:
        matrix = Matrix(layer)
        spec = matrix.quantizer.spec
        if spec != LayerSpec() and x.shape[:-1].numel() == tokens and counts[layer] == 1:
            alike[id(x), spec.weight, matrix.quantizer.input_treatment].append(matrix)
    residuals = _residuals(block)
    return [Group(tuple(found), residuals.get(found[0].module)) for found in alike.values()]


def _residuals(block: nn.Module) -> dict[nn.Module, nn.Module]:
    family = family_of(block)
    if family is None or family.placement != "pre":
        return {}
    pairs = zip((family.out, family.down), family.norms, strict=True)
    return {block.get_submodule(out): block.get_submodule(norm) for out, norm in pairs if out}
