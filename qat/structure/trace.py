"""Observing what the layers of a block are called with."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from torch import Tensor, nn

from qat.layers import LayerSpec
from qat.layers.base import QuantizedLayer
from qat.structure.families import family_of
from qat.structure.matrices import Group, Kernel, Matrix, matrix_of


class Stop(Exception):
    """Ends a forward pass that has yielded what was wanted."""


@contextmanager
def capturing_inputs(
    modules: Iterable[nn.Module], see: Callable[[nn.Module, Tensor], bool | None]
) -> Iterator[None]:
    """Shows `see` the input of each of `modules`. If it returns True, the pass ends there."""

    def hook(module: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        if see(module, (*args, *kwargs.values())[0]):
            raise Stop

    with ExitStack() as hooks, suppress(Stop):
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield


def inputs_of(modules: Iterable[nn.Module], run: Callable[[], object]) -> dict[nn.Module, Tensor]:
    """For those of `modules` that `run` calls exactly once, in running order."""
    calls: list[tuple[nn.Module, Tensor]] = []
    with capturing_inputs(modules, lambda module, x: calls.append((module, x))):
        run()
    counts = Counter(module for module, _ in calls)
    return {module: x for module, x in calls if counts[module] == 1}


def trace(block: nn.Module, run: Callable[[], object]) -> list[Group]:
    """The groups of `block` in the order in which `run` reaches them.

    Left out are layers in float, those that run more than once, and routed experts.
    """
    layers = [m for m in unrouted(block) if isinstance(m, QuantizedLayer) and m.spec != LayerSpec()]
    matrices: dict[nn.Module, Matrix] = {m: found for m in layers if (found := matrix_of(m))}
    alike: dict[object, list[Matrix]] = defaultdict(list)
    for layer, x in inputs_of(matrices, run).items():
        matrix, quantizer = matrices[layer], matrices[layer].quantizer
        read = layer if isinstance(matrix, Kernel) else id(x)  # patches may differ
        alike[read, quantizer.spec.weight, quantizer.input_treatment].append(matrix)
    residuals = _residuals(block)
    return [Group(tuple(found), residuals.get(found[0].module)) for found in alike.values()]


def unrouted(block: nn.Module) -> list[nn.Module]:
    """The modules that see every token."""
    return [module for name, module in block.named_modules() if "experts" not in name.split(".")]


def _residuals(block: nn.Module) -> dict[nn.Module, nn.Module]:
    family = family_of(block)
    if family is None or family.placement != "pre":
        return {}
    pairs = zip((family.out, family.down), family.norms, strict=True)
    return {block.get_submodule(out): block.get_submodule(norm) for out, norm in pairs if out}
