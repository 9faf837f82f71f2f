"""The two placements of a model that is opened from a checkpoint: resident, and streamed."""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from qat.conversion.modes import quantizers
from qat.layers.packed import PackedWeight
from qat.layers.quantizer import Quantizer
from qat.pipeline.layout import Layout, can_hold, layout_for_reading, upcasts_whole
from qat.pipeline.placement import Placement
from qat.pipeline.uploads import Uploads
from qat.storage.weights import (
    Coded,
    Edited,
    Weight,
    assign_weights,
    decode,
    map_weight,
    owned_parameters,
    set_weight,
    tensors_of,
    weight_of,
)
from qat.structure.edits import Edit, Edits
from qat.structure.stacks import Forward, blocks_or_none, head_of, hidden_and_rest, patched_forwards
from qat.utils.devices import free_memory
from qat.utils.processes import ALONE, Processes
from qat.utils.scratch import ALIGNMENT, Scratch
from qat.utils.tensors import map_tensors


def placement_for(device: torch.device, layout: Layout, processes: Processes = ALONE) -> "Managed":
    """Return the placement that a layout asks for."""
    if layout.is_resident:
        return Resident(device, layout, processes)
    return Streamed(device, layout, processes)


def placement_for_reading(device: torch.device, memory: int | None = None) -> "Managed":
    """Return a placement that runs models in this much memory, by default all that is free."""
    return Streamed(device, layout_for_reading(device, memory or free_memory(device)))


class Managed(Placement):
    """The weights rest in the checkpoint's dtype or in a smaller form, and are never written to.

    What runs is a copy that is decoded on the device. The two subclasses differ only in where a
    changed weight rests, so they give the same results.
    """

    loads_blocks = True
    stores_codes = True

    def __init__(self, device: torch.device, layout: Layout, processes: Processes = ALONE) -> None:
        self.layout = layout
        self.device = device
        self.processes = processes
        self.activations = Scratch(layout.activations, layout.host_activations)
        self._uploads = Uploads(device, layout.uploads)
        self._host = Scratch(host_limit=layout.host_changes)
        # For each parameter and buffer that is loaded: what it goes back to.
        self._resting: dict[Tensor, Weight] = {}
        self._loaded_blocks: set[nn.Module] = set()

    @abstractmethod
    def _rest(self, tensor: Tensor) -> Tensor:
        """Return a tensor that has changed, at the place where it is to rest."""

    def device_for(self, model: nn.Module) -> torch.device:
        return self.device

    def _memory(self, device: torch.device) -> int:
        return self.layout.memory

    @contextmanager
    def loaded(
        self,
        block: nn.Module,
        *,
        then: nn.Module | None = None,
        writable: bool = False,
        dtype: torch.dtype | None = torch.float32,
    ) -> Iterator[None]:
        if block in self._loaded_blocks:
            yield
            return
        self._expect(block, then)
        self._loaded_blocks.add(block)
        try:
            with self._loading(block.modules(), dtype, writable):
                yield
        finally:
            self._loaded_blocks.remove(block)

    def outside_blocks(
        self, model: nn.Module, with_head: bool = True
    ) -> AbstractContextManager[None]:
        modules = _outside(model)
        head = head_of(model)
        # The first parameter tells callers the model's device.
        if not with_head and head is not None and head is not _first_owner(modules):
            left_out = set(head.modules())
            modules = [module for module in modules if module not in left_out]
        return self._loading(modules, torch.float32)

    @contextmanager
    def whole(self, model: nn.Module, dtype: torch.dtype = torch.float32) -> Iterator[None]:
        """A model with room to spare is upcast once. Otherwise each block is, for each call."""
        with ExitStack() as stack:
            if self.holds(model):
                stack.enter_context(self._uploads.holding(self._tensors(model)))
            if self.upcasts_whole(model, dtype):
                stack.enter_context(self._loading(model.modules(), dtype))
            else:
                stack.enter_context(self.visiting(model, dtype))
            yield

    @contextmanager
    def probing(self, model: nn.Module) -> Iterator[Collection[nn.Module]]:
        with self.whole(model):
            yield ()

    def holds(self, model: nn.Module) -> bool:
        return can_hold(self.device, self.layout.memory, self._resting_bytes(model))

    @torch.no_grad()
    def commit(
        self, block: nn.Module, edits: Edits | None = None, codes: Mapping[Tensor, Coded] = {}
    ) -> None:
        edits_of: dict[Tensor, list[Edit]] = defaultdict(list)
        for parameter, edit in edits or ():
            edits_of[parameter].append(edit)
        for owner, parameter in owned_parameters(block):
            if parameter in codes:
                self._replace(parameter, codes[parameter])
                continue
            edited = self._edited(self._resting[parameter], edits_of[parameter])
            if torch.equal(self._values(edited, owner, parameter.dtype), parameter):
                self._resting[parameter] = edited
            else:
                self._replace(parameter, parameter.data)
        for buffer in block.buffers():
            self._resting.pop(buffer, None)  # It is then kept as a new one is.

    def preserved(self, weight: Weight) -> Weight:
        return map_weight(self._to_host, weight)

    def release(self, model: nn.Module, *, to_host: bool = False) -> None:
        to_host = to_host or not self.layout.is_resident
        move = self._uploads.get
        if to_host:
            move = self._to_host
        for owner, parameter in owned_parameters(model):
            weight = weight_of(parameter)
            if not isinstance(weight, Tensor):
                self._uploads.expect(tensors_of(weight))
                weight = self._values(weight, owner, torch.float32)
                if to_host:
                    weight = self._host.keep(weight)
            set_weight(parameter, move(weight))
        for module in model.modules():
            for name, buffer in _own_buffers(module):
                setattr(module, name, move(buffer))
        self._uploads.expect(())

    def make_room(self, nbytes: int) -> None:
        if nbytes + self._uploads.nbytes > self.layout.memory:
            self._uploads.clear()

    def _replace(self, parameter: Tensor, weight: Weight) -> None:
        """Let a loaded parameter go back to a new weight, which owes nothing to its last one."""
        superseded = self._resting[parameter]
        # After a resume or an undo, an earlier stage's fp32 result is uploaded from its snapshot.
        # The layout has room for that or for the new weight, but not for both.
        if isinstance(superseded, Tensor) and superseded.dtype == torch.float32:
            self._uploads.forget(superseded)
        self._resting[parameter] = map_weight(self._rest, weight)

    def _to_host(self, tensor: Tensor) -> Tensor:
        if tensor.is_cpu:
            return tensor
        return self._host.keep(tensor)

    def _edited(self, weight: Weight, edits: list[Edit]) -> Weight:
        """Return the form that `edits` would give a resting weight."""
        if not edits or isinstance(weight, Coded):
            return weight
        if isinstance(weight, Tensor):
            weight = Edited(weight)
        return Edited(weight.base, (*weight.edits, *(edit.map(self._rest) for edit in edits)))

    def _values(
        self, weight: Weight, owner: nn.Module, dtype: torch.dtype | None, writable: bool = False
    ) -> Tensor:
        """Return the values of a resting weight on the device."""
        weight = map_weight(self._uploads.get, weight)
        if not isinstance(weight, Tensor):
            return decode(weight, owner).to(dtype)
        if not weight.is_floating_point():
            dtype = None
        # Where a file has put fp32 values could otherwise change the last bit of a product.
        is_misaligned = weight.dtype == torch.float32 and weight.data_ptr() % ALIGNMENT != 0
        return weight.to(dtype=dtype, copy=writable or is_misaligned)

    def _tensors(self, block: nn.Module) -> list[Tensor]:
        """Return all on which a block rests, whether it is loaded or not."""
        tensors = []
        for tensor in (*block.parameters(), *block.buffers()):
            tensors += tensors_of(self._resting.get(tensor, weight_of(tensor)))
        return tensors

    def _resting_bytes(self, model: nn.Module) -> int:
        return sum(tensor.nbytes for tensor in self._tensors(model))

    def _expect(self, block: nn.Module, then: nn.Module | None) -> None:
        """Start to upload a block, and the one that follows it."""
        if self.device.type == "cpu":
            return
        tensors = self._tensors(block)
        if then is not None:
            tensors += self._tensors(then)
        self._uploads.expect(tensors)

    def upcasts_whole(self, model: nn.Module, dtype: torch.dtype = torch.float32) -> bool:
        """Return whether `whole` upcasts the model once, and not each block for each call."""
        # A packed layer has no parameter to count, but keeps its unpacked weight while loaded.
        packed = [module for module in model.modules() if isinstance(module, PackedWeight)]
        unpacked_bytes = dtype.itemsize * sum(math.prod(weight.shape) for weight in packed)
        held = self._resting_bytes(model) + self._uploads.nbytes
        if packed and not can_hold(self.device, self.layout.memory, held + unpacked_bytes):
            return False
        nbytes = 0
        for parameter in model.parameters():
            weight = weight_of(parameter)
            if not isinstance(weight, Tensor) or weight.dtype != dtype:
                nbytes += parameter.numel() * dtype.itemsize
        if quantizers(model):  # Each keeps its rounded weight, or autocast's copy of a float one.
            in_blocks = (p for block in blocks_or_none(model) for p in block.parameters())
            nbytes += sum(parameter.numel() for parameter in in_blocks) * dtype.itemsize
        return upcasts_whole(self.device, self.layout.memory, nbytes, held)

    @contextmanager
    def _loading(
        self, modules: Iterable[nn.Module], dtype: torch.dtype | None, writable: bool = False
    ) -> Iterator[None]:
        """Load the modules' own tensors, except those that are loaded already."""
        modules = list(modules)
        parameters: list[nn.Parameter] = []
        buffers: set[Tensor] = set()
        try:
            for module in modules:
                for parameter in module.parameters(recurse=False):
                    if parameter not in self._resting:
                        weight = self._resting[parameter] = weight_of(parameter)
                        parameters.append(parameter)
                        set_weight(parameter, self._values(weight, module, dtype, writable))
                for name, buffer in _own_buffers(module):
                    if buffer not in self._resting:
                        copy = self._values(buffer, module, None, writable).detach()
                        self._resting[copy] = buffer
                        buffers.add(copy)
                        setattr(module, name, copy)
            yield
        finally:
            for parameter in parameters:
                parameter.grad = None
                set_weight(parameter, self._resting.pop(parameter))
            for module in modules:
                self._unload_buffers(module, buffers)
            for copy in buffers:
                self._resting.pop(copy, None)

    def _unload_buffers(self, module: nn.Module, copies: Collection[Tensor]) -> None:
        """Put back the buffers behind `copies`, and bring new ones to rest."""
        for name, buffer in _own_buffers(module):
            if buffer not in self._resting:
                setattr(module, name, self._rest(buffer))
            elif buffer in copies:
                setattr(module, name, self._resting[buffer])
        if isinstance(module, Quantizer):
            module.cache.clear()

    @contextmanager
    def visiting(self, model: nn.Module, dtype: torch.dtype = torch.float32) -> Iterator[None]:
        blocks = blocks_or_none(model)
        visits: dict[nn.Module, Forward] = {}
        for index, block in enumerate(blocks):
            visits[block] = partial(self._visit, blocks, index, block.forward, dtype)
        with self._loading(_outside(model), dtype), patched_forwards(visits):
            yield

    def _visit(
        self,
        blocks: list[nn.Module],
        index: int,
        forward: Forward,
        dtype: torch.dtype,
        *args: Any,
        **kwargs: Any,
    ) -> object:
        """Run one of `blocks`, which is loaded only for the length of its call."""
        block = blocks[index]
        following = blocks[(index + 1) % len(blocks)]
        if not torch.is_grad_enabled():
            with self.loaded(block, then=following, dtype=dtype):
                return forward(*args, **kwargs)

        hidden, args = hidden_and_rest(args, kwargs)
        # Any other argument that needs a gradient must be an input of the checkpoint too. Each
        # block's backward pass would otherwise run on into the graph that all of them share.
        side_inputs = _needing_gradients([*args, *kwargs.values()])

        def run(hidden: Tensor, *stand_ins: Tensor) -> object:
            """Backward runs this again, and needs copies that outlive the call."""
            if torch.is_grad_enabled():
                self._expect(block, blocks[index - 1])
            else:
                self._expect(block, following)
            copies = {}
            for path, module in block.named_modules():
                prefix = f"{path}.".lstrip(".")
                for name, parameter in module.named_parameters(recurse=False):
                    copies[prefix + name] = self._values(weight_of(parameter), module, dtype)
                for name, buffer in _own_buffers(module):
                    copies[prefix + name] = self._values(buffer, module, None)
            stand_in_for = dict(zip(side_inputs, stand_ins, strict=True))

            def substituted(value: object) -> object:
                return _map_argument(lambda tensor: stand_in_for.get(tensor, tensor), value)

            new_args = (hidden, *map(substituted, args))
            new_kwargs = {name: substituted(value) for name, value in kwargs.items()}
            with patched_forwards({block: forward}):
                return torch.func.functional_call(
                    block, copies, new_args, new_kwargs, tie_weights=False
                )

        return checkpoint(run, hidden.requires_grad_(), *side_inputs, use_reentrant=True)


class Resident(Managed):
    """The checkpoint is uploaded once, and all that the stages make of it stays on the device."""

    def _rest(self, tensor: Tensor) -> Tensor:
        return tensor


class Streamed(Managed):
    """Each pass uploads the blocks again. Changed ones rest in host memory, and then in files."""

    _spilled_bytes = 0

    def _rest(self, tensor: Tensor) -> Tensor:
        return self._host.keep(tensor)

    @contextmanager
    def probing(self, model: nn.Module) -> Iterator[Collection[nn.Module]]:
        first_of_kind: dict[Hashable, nn.Module] = {}
        stand_ins: dict[nn.Module, Forward] = {}
        with self.visiting(model):
            for block in blocks_or_none(model):
                first = first_of_kind.setdefault(_kind_of(block), block)
                if first is not block:
                    stand_ins[block] = first.forward
            with patched_forwards(stand_ins):
                yield stand_ins.keys()

    def needs_files(self) -> bool:
        before = self._spilled_bytes
        self._spilled_bytes = self._host.spilled_bytes
        return self._spilled_bytes > before

    def use_files(self, model: nn.Module, weights: Mapping[str, Weight]) -> None:
        assign_weights(model, weights)

    def reclaim(self, model: nn.Module) -> None:
        self.release(model, to_host=True)


def _map_argument(function: Callable[[Tensor], Tensor], value: object) -> object:
    """Map a tensor or a tuple of them. A list or dict is not copied, since a block may fill it."""
    if isinstance(value, tuple) and all(isinstance(part, Tensor) for part in value):
        return map_tensors(function, value)
    if isinstance(value, Tensor):
        return function(value)
    return value


def _needing_gradients(arguments: Iterable[object]) -> list[Tensor]:
    """Return each tensor among the arguments that requires a gradient, once."""
    tensors: dict[Tensor, Tensor] = {}
    for value in arguments:
        _map_argument(lambda tensor: tensors.setdefault(tensor, tensor), value)
    return [tensor for tensor in tensors if tensor.requires_grad]


def _outside(model: nn.Module) -> list[nn.Module]:
    """Return the modules that lie in none of the model's blocks."""
    inside = {module for block in blocks_or_none(model) for module in block.modules()}
    return [module for module in model.modules() if module not in inside]


def _first_owner(modules: Iterable[nn.Module]) -> nn.Module | None:
    """Return the first module that has parameters of its own."""
    return next((module for module in modules if list(module.parameters(recurse=False))), None)


def _own_buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    return list(module.named_buffers(recurse=False, remove_duplicate=False))


def _kind_of(block: nn.Module) -> Hashable:
    """Return a key that blocks share if they differ only in their weights and their place."""
    switches: list[Hashable] = []
    for module in block.modules():
        for name, value in vars(module).items():
            if isinstance(value, bool | str | None):
                switches.append((name, value))
    return repr(block), tuple(switches)
