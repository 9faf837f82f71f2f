"""Reading a command's data: the user's, and the text that the model samples beside it."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace

from torch import Tensor, nn

from qat.config.checks import check_has_data
from qat.config.machine import reading_placement
from qat.config.options import data_options
from qat.config.settings import DataSettings
from qat.config.source import SourceModel
from qat.data.mixing import for_sampling, mixed
from qat.data.options import DataOptions
from qat.data.own_answers import Answers, prompts_for, split_answers, write_answers
from qat.data.sampling import text_from_openings
from qat.data.splits import Splits
from qat.data.text import keeps_documents_apart, read_given_evaluation
from qat.pipeline.managed import Managed
from qat.runs.writers import Writers
from qat.structure.sizes import Sizes
from qat.tasks.base import Task
from qat.tasks.writing import end_tokens
from qat.utils.heap import Heap

STEPS_FOR_ALL_DATA = 2**40
"""A run that counts epochs asks for the data of so many steps."""
ANSWERS = "answers"
"""The name under which a run stores the model's answers to the data's prompts."""

_HELD_OUT_ANSWERS = "held_out_answers"
_SAMPLED = "input_ids"
_LARGE_BLOCK = 2**23
_RETAINED_WINDOWS = 8
# An answer that has not ended by so many tokens is cut, unless `--answer-tokens` says otherwise.
_ANSWER_TOKENS = 16384
_ANSWER_TOKENS_ON_CPU = 1024


class DataReader:
    """Splits data for one float model. Making one opens that model, and checks it for its task.

    Args:
        source: The model, which writes text and shows whether documents may share a row.
        placement: Where it runs.
        options: What to read.
        written: What it has written before, for a run that goes on.
        writers: The processes that share the writing; by default this one writes alone.
    """

    def __init__(
        self,
        source: SourceModel,
        placement: Managed,
        options: DataOptions,
        written: Mapping[str, Tensor] | None = None,
        writers: Writers | None = None,
    ) -> None:
        self.source = source
        self.placement = placement
        self.options = options
        self.written = dict(written or {})
        """All that the model has written so far, by the names under which a run stores it."""
        self._writers = writers or Writers(source, placement, options)
        limit_heap(placement, source.model)
        with placement.probing(source.model):
            source.task.check(source.model)

    @property
    def sampled(self) -> Tensor | None:
        """Return the rows that the model has sampled, in place of data or beside it."""
        return self.written.get(_SAMPLED)

    def split(self, batch_size: int = 1, steps: int = 0, may_answer: bool = True) -> Splits:
        """Read as much as `steps` batches need, and hold some out.

        Without `may_answer`, even data that holds only prompts is read as text.
        """
        options = self.options
        if may_answer and self.source.task.answers_prompts(options):
            splits = self._split_answers(batch_size, steps)
        else:
            splits = self._split(options, batch_size, steps)
        if not options.mix:
            return splits
        return mixed(splits, self._sampled(for_sampling(options), batch_size), options, batch_size)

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
        """Return a few rows of text that the model writes, whatever the data is.

        This process writes them alone, so that the caller can go on if that fails.
        """
        source = self.source
        alone = Writers(source, self.placement, replace(self.options, sampler="transformers"))
        seed = self.options.seed
        return text_from_openings(source.model, source.processor, rows, length, seed, alone)

    def _sampled(self, options: DataOptions, batch_size: int) -> Tensor:
        source = self.source
        if _SAMPLED not in self.written:
            self.written[_SAMPLED] = source.task.synthesize(
                options, source.model, source.processor, batch_size, self._writers
            )
        return self.written[_SAMPLED]

    def _split(self, options: DataOptions, batch_size: int, steps: int) -> Splits:
        source = self.source
        in_place_of_data = None
        if options.data is None:
            in_place_of_data = self._sampled(options, batch_size)
        with ready_to_read(source.task, self.placement, source.model):
            return source.task.split(
                options, source.model, source.processor, batch_size, steps, in_place_of_data
            )

    def _split_answers(self, batch_size: int, steps: int) -> Splits:
        """Return the splits of the model's own answers to the data's prompts."""
        model = self.source.model
        tokenizer = self.source.processor
        options = self.options
        if options.answer_tokens is None:
            options = replace(options, answer_tokens=_ANSWER_TOKENS)
            if self.placement.device.type == "cpu":
                options = replace(options, answer_tokens=_ANSWER_TOKENS_ON_CPU)
        rows = None
        if steps < STEPS_FOR_ALL_DATA:
            rows = batch_size * steps
        prompts = prompts_for(options, model, tokenizer, rows)
        if options.text_column is None:  # The column of prompts then says nothing of `eval_data`.
            options = replace(options, prompt_column=None)
        with self.placement.probing(model):
            evaluation = read_given_evaluation(options, model, tokenizer)
            pack = keeps_documents_apart(model)

        if ANSWERS not in self.written:
            ends = end_tokens(model, tokenizer)
            answers = write_answers(prompts, options, model, tokenizer, ends, self._writers)
            self.written[ANSWERS], self.written[_HELD_OUT_ANSWERS] = answers
        answers = Answers(self.written[ANSWERS], self.written[_HELD_OUT_ANSWERS])
        return split_answers(prompts, answers, options, evaluation, pack)


def ready_to_read(
    task: Task, placement: Managed, model: nn.Module
) -> AbstractContextManager[object]:
    """Make a model ready for its task to read data. One that writes targets needs every block."""
    if task.writes_targets:
        return placement.whole(model)
    return placement.probing(model)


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
