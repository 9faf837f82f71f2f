"""Reading a command's data: the user's, and the text that the model samples beside it."""

from dataclasses import replace
from typing import cast

from torch import Tensor, nn

from qat.config.checks import check_has_data
from qat.config.machine import reading_placement
from qat.config.options import data_options
from qat.config.settings import DataSettings
from qat.config.source import SourceModel
from qat.data.mixing import for_sampling, mixed
from qat.data.options import DataOptions
from qat.data.splits import Splits
from qat.pipeline.managed import Managed
from qat.structure.sizes import Sizes
from qat.utils.devices import release_memory, sampling_dtype
from qat.utils.heap import Heap

_LARGE_BLOCK = 2**23
_RETAINED_WINDOWS = 8


class DataReader:
    """Splits data for one float model. Making one opens that model, and checks it for its task.

    Args:
        source: The model, which samples text and shows whether documents may share a row.
        placement: Where it runs.
        options: What to read.
        sampled: The text that it has sampled before, for a run that goes on.
    """

    def __init__(
        self,
        source: SourceModel,
        placement: Managed,
        options: DataOptions,
        sampled: Tensor | None = None,
    ) -> None:
        self.source = source
        self.placement = placement
        self.options = options
        self.sampled = sampled
        limit_heap(placement, source.model)
        with placement.probing(source.model):
            source.task.check(source.model)

    def split(self, batch_size: int = 1, steps: int = 0) -> Splits:
        """Read as much as `steps` batches need, and hold some out."""
        return self._split(self.options, batch_size, steps)

    def own_text(self, batch_size: int, steps: int) -> Splits:
        """Return what the model writes beside the data: no more than so many steps take."""
        options = replace(
            self.options,
            data=None,
            eval_data=None,
            calibration_tokens=1,
            sample_tokens=min(
                self.options.sample_tokens, batch_size * steps * self.options.seq_len
            ),
            eval_windows=min(self.options.eval_windows, _RETAINED_WINDOWS),
        )
        return self._split(options, batch_size, steps)

    def sample(self, rows: int, length: int) -> Tensor:
        """Return a few rows of text that the model writes, whatever the data is."""
        options = replace(
            self.options,
            data=None,
            eval_data=None,
            seq_len=length,
            sample_tokens=(rows - 1) * length,
            eval_windows=1,
        )
        return self._sample(options, 1)

    def _sample(self, options: DataOptions, batch_size: int) -> Tensor:
        source = self.source
        with self.placement.whole(source.model, sampling_dtype(self.placement.device)):
            sampled = source.task.synthesize(options, source.model, source.processor, batch_size)
        release_memory()
        return sampled

    def _split(self, options: DataOptions, batch_size: int, steps: int) -> Splits:
        source = self.source
        if self.sampled is None and options.mix:
            self.sampled = self._sample(for_sampling(options), batch_size)
        elif self.sampled is None and options.data is None:
            self.sampled = self._sample(options, batch_size)
        in_place_of_data = None
        if options.data is None:
            in_place_of_data = self.sampled
        with self.placement.probing(source.model):
            splits = source.task.split(
                options, source.model, source.processor, batch_size, steps, in_place_of_data
            )
        if options.mix:
            return mixed(splits, cast(Tensor, self.sampled), options)
        return splits


def limit_heap(placement: Managed, model: nn.Module) -> None:
    """Keep a large model's blocks from leaving holes in this process's heap, if a CPU runs them."""
    if placement.device.type == "cpu" and Sizes.of(model).block > _LARGE_BLOCK:
        Heap.keep_small()


def open_for_reading(settings: DataSettings, needs_data: bool = True) -> DataReader:
    """Return the model, its placement and its data, for a command that changes no weight."""
    placement = reading_placement(settings)
    options = data_options(settings)
    source = SourceModel(settings)
    if needs_data:
        check_has_data(settings, source)
    return DataReader(source, placement, options)
