"""Where a model's weights rest while one block of it is at work."""

import itertools
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from qat.conversion.modes import quantizers
from qat.layers.quantizer import Quantizer
from qat.layers.ranges import Observer
from qat.structure.stacks import Forward, blocks_or_none, hidden_and_rest, patched_forwards
from qat.utils.checksums import damaged_files, remove_sealed, seal
from qat.utils.devices import device_of
from qat.utils.processes import ALONE, Processes
from qat.utils.scratch import Scratch
from qat.utils.tensors import read_metadata, read_tensors, write_tensors

_ACTIVATION_BYTES, _WHOLE_ON_CPU = 2**28, 2**30
_BLOCK = "block-{}.safetensors"


class WeightStore:
    """The model is in memory. With a `device`, each block is moved there for its turn."""

    activation_bytes = _ACTIVATION_BYTES
    """How much of the blocks' inputs and outputs is held in memory. The rest goes to disk."""

    def __init__(self, device: torch.device | str | None = None) -> None:
        self.device = None if device is None else torch.device(device)

    @contextmanager
    def loaded(self, block: nn.Module) -> Iterator[None]:
        """The block is ready to run. What is written to it lasts only if it is committed."""
        home, places = device_of(block), {p: p.data for p in block.parameters()}
        try:
            block.to(self.device or home)
            yield
        finally:
            for parameter, place in places.items():
                if parameter.device != home:
                    parameter.data = place.copy_(parameter.data)
            block.to(home)

    def outside_blocks(self, model: nn.Module) -> AbstractContextManager[None]:
        """All else is ready to run: the embeddings, the last norm and the head."""
        return nullcontext()

    def running(self, model: nn.Module) -> AbstractContextManager[None]:
        """The whole model can be called."""
        return nullcontext()

    def commit(
        self, index: int, name: str, block: nn.Module, outputs: Mapping[str, Tensor]
    ) -> None:
        """Keep a loaded block as it is now, with what the next one needs to start from."""

    def resume(self, model: nn.Module) -> tuple[int, dict[str, Tensor]]:
        """Restore the blocks that were committed. Returns their number and the last `outputs`."""
        return 0, {}


class FileStore(WeightStore):
    """The weights are mapped from files, in any dtype, and are never written to. What runs is a
    copy in fp32 on `device`, of which about `memory` bytes may be used. Commits go to `folder`."""

    device: torch.device

    def __init__(
        self,
        device: torch.device,
        memory: int,
        folder: Path | None = None,
        processes: Processes = ALONE,
    ) -> None:
        super().__init__(device)
        self.memory, self.folder, self.processes = memory, folder, processes
        # A CPU reads what is mapped almost as fast as its own memory.
        self.activation_bytes = min(
            memory // 32, _ACTIVATION_BYTES if device.type == "cpu" else memory
        )
        self._loaded: set[Tensor] = set()
        self._committed: dict[nn.Module, Path] = {}

    @contextmanager
    def loaded(self, block: nn.Module) -> Iterator[None]:
        with self._copied(block.modules()):
            yield
        if block in self._committed:
            _adopt(block, read_tensors(self._committed.pop(block)))

    def outside_blocks(self, model: nn.Module) -> AbstractContextManager[None]:
        return self._copied(_outside(model))

    @contextmanager
    def running(self, model: nn.Module, dtype: torch.dtype = torch.float32) -> Iterator[None]:
        """A small model is loaded whole. Otherwise each block is, for the length of its call."""
        size = sum(p.numel() for p in model.parameters()) * dtype.itemsize
        # A quantizer keeps its rounded weight; or, if it is switched off, autocast's 16-bit copy.
        kept = max((1 if q.spec.weight else 0.5 for q in quantizers(model)), default=0)
        if self.holds(int(size * (1 + kept))):
            with self._copied(model.modules(), dtype):
                yield
            return
        visits = {b: partial(self._visit, b, b.forward, dtype) for b in blocks_or_none(model)}
        with self._copied(_outside(model), dtype), patched_forwards(visits):
            yield

    def holds(self, nbytes: int) -> bool:
        """Whether so large a model is loaded whole. A CPU reads a mapped block at little cost."""
        return nbytes <= (
            min(self.memory // 4, _WHOLE_ON_CPU) if self.device.type == "cpu" else self.memory * 0.7
        )

    def commit(
        self, index: int, name: str, block: nn.Module, outputs: Mapping[str, Tensor]
    ) -> None:
        write_tensors(self._outputs_file(index), outputs)
        seal(self._outputs_file(index))
        self.processes.wait()
        if self.processes.is_rank_zero:
            write_tensors(self._block_file(index), block.state_dict(), {"module": name})
            seal(self._block_file(index))
        self.processes.wait()
        self._committed[block] = self._block_file(index)
        remove_sealed(self._outputs_file(index - 1))

    def resume(self, model: nn.Module) -> tuple[int, dict[str, Tensor]]:
        count = next(n for n in itertools.count() if not self._block_file(n).is_file())
        # There are none if the processes were other in number.
        found = self._outputs_file(count - 1).is_file()
        self.processes.wait()
        if not found:
            for index in reversed(range(count * self.processes.is_rank_zero)):
                remove_sealed(self._block_file(index))
            return 0, {}
        adopt_blocks(self._block_file(0).parent, model)
        return count, read_tensors(self._outputs_file(count - 1))

    def _block_file(self, index: int) -> Path:
        assert self.folder is not None
        return self.folder / _BLOCK.format(index)

    def _outputs_file(self, index: int) -> Path:
        name = f"outputs-{index}-{self.processes.rank}-of-{self.processes.size}.safetensors"
        return self._block_file(index).with_name(name)

    def _copy(self, tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
        wanted = dtype if tensor.is_floating_point() else None
        # Only what runs in fp32 is ever written to, so 16-bit weights may run where they lie.
        return tensor.detach().to(self.device, wanted, copy=dtype in (None, torch.float32))

    @contextmanager
    def _copied(
        self, modules: Iterable[nn.Module], dtype: torch.dtype = torch.float32
    ) -> Iterator[None]:
        modules = list(modules)
        own = (p for module in modules for p in module.parameters(recurse=False))
        places = {p: p.data for p in own if p not in self._loaded}
        buffers: dict[Tensor, Tensor] = {}
        try:
            self._loaded |= places.keys()
            for parameter in places:
                parameter.data = self._copy(parameter, dtype)
            for module in modules:
                for name, buffer in list(
                    module.named_buffers(recurse=False, remove_duplicate=False)
                ):
                    setattr(module, name, copy := self._copy(buffer, None))
                    buffers[copy] = buffer
            yield
        finally:
            self._loaded -= places.keys()
            for parameter, place in places.items():
                parameter.grad, parameter.data = None, place
            for module in modules:
                for name, buffer in list(
                    module.named_buffers(recurse=False, remove_duplicate=False)
                ):
                    setattr(module, name, buffers[buffer] if buffer in buffers else buffer.cpu())
                if isinstance(module, Quantizer):
                    module.cache.clear()

    def _visit(
        self, block: nn.Module, forward: Forward, dtype: torch.dtype, *args: Any, **kwargs: Any
    ) -> object:
        if not torch.is_grad_enabled():
            with self._copied(block.modules(), dtype):
                return forward(*args, **kwargs)

        # Backward loads the block again, and needs copies that outlive the call.
        def run(hidden: Tensor) -> object:
            copies = {name: self._copy(p, dtype) for name, p in block.named_parameters()}
            copies |= {name: self._copy(b, None) for name, b in block.named_buffers()}
            with patched_forwards({block: forward}):
                return torch.func.functional_call(block, copies, (hidden, *args), kwargs)

        first, args = hidden_and_rest(args, kwargs)
        return checkpoint(run, first.requires_grad_(), use_reentrant=True)


def adopt_blocks(folder: Path, model: nn.Module) -> None:
    """Let the model's blocks rest on what was committed for them."""
    for path in sorted(folder.glob(_BLOCK.format("*")), key=lambda path: int(path.stem[6:])):
        _adopt(modules_named(model, read_metadata(path)["module"]), read_tensors(path))


def modules_named(model: nn.Module, names: str) -> nn.Module:
    """The module of this name. Several, with spaces between them, make one block together."""
    found = [model.get_submodule(name) for name in names.split(" ")]
    return nn.ModuleList(found) if found[1:] else found[0]


def drop_outputs(folder: Path) -> None:
    """Once the last block is committed, nothing goes on from them."""
    for path in folder.glob("outputs-*"):
        remove_sealed(path)


def drop_damaged_commits(folder: Path) -> list[Path]:
    """Remove an unfinished stage's commits if any is damaged, and return the damaged files.

    Only the last block's outputs are stored, so there is no earlier block to go on from.
    """
    damaged = damaged_files(folder)
    if damaged:
        shutil.rmtree(folder)
    return damaged


def _adopt(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Let the tensors of `module` rest on those of `state`, its whole state dict."""
    for path, owner in module.named_modules():
        for name in owner.RANGES if isinstance(owner, Observer) else ():
            setattr(owner, name, state.get(f"{path}.{name}"))
    for name, tensor in module.state_dict(keep_vars=True).items():
        tensor.data = state[name]


def _outside(model: nn.Module) -> list[nn.Module]:
    inside = {module for block in blocks_or_none(model) for module in block.modules()}
    return [module for module in model.modules() if module not in inside]


def widen(model: nn.Module, writable: bool = False) -> None:
    """Make every parameter fp32 and put it on the CPU; on disk, unless it was so already and need
    not be `writable`, which a mapped one is not."""
    scratch = Scratch()
    for parameter in model.parameters():
        if writable or parameter.dtype != torch.float32 or not parameter.is_cpu:
            parameter.data = scratch.keep(parameter.data.float())
    model.cpu().float()
