"""Observes what the layers of a block are called with."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from torch import Tensor, nn

from qat.layers import LayerSpec
from qat.layers.base import QuantizedLayer
from qat.structure.matrices import Group, Kernel, Matrix, matrix_of
from qat.structure.residuals import ResidualProbe


class Stop(Exception):
    """Ends a forward pass that has yielded what was wanted."""


@contextmanager
def capturing_inputs(
    modules: Iterable[nn.Module], see: Callable[[nn.Module, Tensor], bool | None]
) -> Iterator[None]:
    """Show `see` the first input of each of `modules`. If it returns True, the pass ends there."""

    def hook(module: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        inputs = [*args, *kwargs.values()]
        if see(module, inputs[0]):
            raise Stop

    with ExitStack() as hooks, suppress(Stop):
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield


def inputs_of(modules: Iterable[nn.Module], run: Callable[[], object]) -> dict[nn.Module, Tensor]:
    """Return the input of each of `modules` that `run` calls exactly once, in running order."""
    calls: list[tuple[nn.Module, Tensor]] = []
    with capturing_inputs(modules, lambda module, x: calls.append((module, x))):
        run()
    counts = Counter(module for module, _ in calls)
    return {module: x for module, x in calls if counts[module] == 1}


def trace(block: nn.Module, run: Callable[[], object]) -> list[Group]:
    """Return the groups of `block`, in the order in which `run`, one call of it, reaches them.

    Layers in float, layers that run more than once, and routed experts are left out.
    """
    matrices = _quantized_matrices(block)
    probe = ResidualProbe(block, _repairing_layers(block, matrices))
    with probe.marking():
        inputs = inputs_of(matrices, run)
    stream_readers = probe.readers()

    members: dict[object, list[Matrix]] = defaultdict(list)
    for layer, x in inputs.items():
        members[_group_key(matrices[layer], x)].append(matrices[layer])
    groups = []
    for group in members.values():
        residual = None
        if len(group) == 1:  # a group is solved as one matrix, all of whose rows must be added
            residual = stream_readers.get(group[0].module)
        groups.append(Group(tuple(group), residual))
    return groups


def unrouted(block: nn.Module) -> list[nn.Module]:
    """Return the modules of `block` that see every token, which routed experts do not."""
    return [module for name, module in block.named_modules() if "experts" not in name.split(".")]


def _quantized_matrices(block: nn.Module) -> dict[nn.Module, Matrix]:
    matrices: dict[nn.Module, Matrix] = {}
    for module in unrouted(block):
        if isinstance(module, QuantizedLayer) and module.spec != LayerSpec():
            matrix = matrix_of(module)
            if matrix is not None:
                matrices[module] = matrix
    return matrices


def _repairing_layers(block: nn.Module, matrices: dict[nn.Module, Matrix]) -> list[nn.Module]:
    """Return the layers that GPTQ may use to repair the residual stream, if they add to it."""
    # A vision transformer has none: the repair's weights of the tokens would take the place of
    # those that favour its class token.
    configs = [getattr(module, "config", None) for module in block.modules()]
    if any(hasattr(config, "patch_size") for config in configs):
        return []
    return [layer for layer, matrix in matrices.items() if not isinstance(matrix, Kernel)]


def _group_key(matrix: Matrix, x: Tensor) -> object:
    """Return a value that is equal for matrices which read one tensor and quantize alike."""
    if isinstance(matrix, Kernel):  # two convolutions may cut one image into different patches
        return matrix.module
    quantizer = matrix.quantizer
    return id(x), quantizer.spec.weight, quantizer.input_treatment
