"""`Placement`: where a model's weights are, and how they get to the device for their turn."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from qat.pipeline.layout import GPU_CONTEXT_BYTES
from qat.storage.weights import Coded, Weight, assign_weights, map_weight
from qat.structure.edits import Edits
from qat.utils.devices import device_of, free_memory
from qat.utils.processes import ALONE, Processes
from qat.utils.scratch import Scratch, spare_host_memory

_ACTIVATION_BYTES = 2**28
_BATCH_BYTES_ON_CPU = 2**26  # A larger batch is no faster there.


class Placement(ABC):
    """A model's weights may be read only inside one of the contexts that this class gives.

    One placement serves all the models of a run, such as the quantized one and its float original.
    """

    processes: Processes
    """Each of these holds the same model."""
    activations: Scratch
    """Where activations wait between blocks."""
    loads_blocks: bool
    """Whether it costs something to load a block, so that all batches should pass it together."""
    stores_codes: bool
    """Whether codes may take the place of master weights that are of no further use."""

    @abstractmethod
    def device_for(self, model: nn.Module) -> torch.device:
        """Return where `model` runs."""

    @abstractmethod
    def loaded(
        self,
        block: nn.Module,
        *,
        then: nn.Module | None = None,
        writable: bool = False,
        dtype: torch.dtype | None = torch.float32,
    ) -> AbstractContextManager[None]:
        """Make a block ready to run.

        Args:
            block: Any part of the model.
            then: The block that comes next, which is sent meanwhile.
            writable: Whether the block may be changed. Changes last only if they are committed.
            dtype: That to which a checkpoint's weights are upcast. None leaves each its own.
        """

    def batch_bytes(self, model: nn.Module) -> int:
        """Return the room for the temporaries of one call without gradients."""
        device = self.device_for(model)
        if device.type == "cpu":
            return _BATCH_BYTES_ON_CPU
        return max(self._memory(device) - GPU_CONTEXT_BYTES, 0) // 16

    def _memory(self, device: torch.device) -> int:
        """Return the bytes of the device that the work may use."""
        return free_memory(device)

    def outside_blocks(
        self, model: nn.Module, with_head: bool = True
    ) -> AbstractContextManager[None]:
        """Make all but the blocks ready to run: the embeddings, the last norm and the head."""
        return nullcontext()

    def whole(
        self, model: nn.Module, dtype: torch.dtype = torch.float32
    ) -> AbstractContextManager[None]:
        """Make the model ready to be called. Unless it `holds` it, each call uploads it again."""
        return nullcontext()

    def visiting(self, model: nn.Module) -> AbstractContextManager[None]:
        """Make the model ready for calls that run few blocks, each loaded as it is reached."""
        return nullcontext()

    def probing(self, model: nn.Module) -> AbstractContextManager[Collection[nn.Module]]:
        """Make the model ready for calls that show how it treats inputs, but not what it answers.

        Yields the blocks that do not run, since another of their kind takes their place.
        """
        return nullcontext(())

    def holds(self, model: nn.Module) -> bool:
        """Return whether `whole` keeps all of the model on the device, as generation needs."""
        return True

    def commit(
        self, block: nn.Module, edits: Edits | None = None, codes: Mapping[Tensor, Coded] = {}
    ) -> None:
        """Keep a writable block as it is now, in the least room that gives the same values.

        Args:
            block: The loaded block.
            edits: What was done to its matrices, as far as that is known.
            codes: The parameters that lie on their grid, each with its codes.
        """
        return

    @abstractmethod
    def preserved(self, weight: Weight) -> Weight:
        """Return a weight on the host, where no later stage changes it."""

    def restore(self, model: nn.Module, weights: Mapping[str, Weight]) -> None:
        """Give the model weights that were `preserved`, or read from a file."""
        assign_weights(model, weights)

    def needs_files(self) -> bool:
        """Return whether host memory has run out since the last call."""
        return False

    def use_files(self, model: nn.Module, weights: Mapping[str, Weight]) -> None:
        """Offer the same weights as the model has, mapped from the files that were just saved."""
        return

    def release(self, model: nn.Module, *, to_host: bool = False) -> None:
        """Make every weight a plain tensor, for a training loop that copies what it changes."""
        return

    def reclaim(self, model: nn.Module) -> None:
        """Take the model back from a training loop."""
        return

    def make_room(self, nbytes: int) -> None:
        """Drop what can be uploaded again, if the device would otherwise lack so many bytes."""
        return


class InPlace(Placement):
    """A model that its owner holds in memory, and that is changed where it is.

    With a `device`, each block is moved there for its turn.
    """

    loads_blocks = False
    stores_codes = False

    def __init__(
        self, device: torch.device | str | None = None, processes: Processes = ALONE
    ) -> None:
        self._device = None
        if device is not None:
            self._device = torch.device(device)
        self.processes = processes
        self.activations = Scratch(_ACTIVATION_BYTES, spare_host_memory())

    def device_for(self, model: nn.Module) -> torch.device:
        return self._device or device_of(model)

    @contextmanager
    def loaded(
        self,
        block: nn.Module,
        *,
        then: nn.Module | None = None,
        writable: bool = False,
        dtype: torch.dtype | None = torch.float32,
    ) -> Iterator[None]:
        if self._device is None:
            yield
            return
        home = device_of(block)
        places = {parameter: parameter.data for parameter in block.parameters()}
        try:
            block.to(self._device)
            yield
        finally:
            for parameter, place in places.items():
                if parameter.device != home:
                    parameter.data = place.copy_(parameter.data)
            block.to(home)

    def preserved(self, weight: Weight) -> Weight:
        return map_weight(lambda tensor: tensor.to("cpu", copy=True), weight)

    def restore(self, model: nn.Module, weights: Mapping[str, Weight]) -> None:
        home = device_of(model)
        copies = {
            name: map_weight(lambda tensor: tensor.to(home, copy=True), weight)
            for name, weight in weights.items()
        }
        assign_weights(model, copies)
