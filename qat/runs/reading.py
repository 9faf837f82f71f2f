"""All the data of a run: the user's, and what the model samples beside it."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from qat.config.costs import generated_tokens
from qat.config.settings import TrainSettings
from qat.config.subject import Subject
from qat.data.splits import Splits
from qat.reports.reporting import optional
from qat.runs.folder import RunFolder
from qat.runs.tuning import learned_splits
from qat.utils.batches import Inputs
from qat.utils.checksums import seal
from qat.utils.tensors import read_tensors, write_tensors

_WHOLE = 2**40  # So many steps need all of the data.
_GENERAL_LENGTH = 128
_GENERAL_TOKENS = 1024


@dataclass(frozen=True)
class RunData:
    splits: Splits
    """What the stages read."""
    learned: Splits
    """What tuning reads, with `--finetune`."""
    retained: Splits | None
    """The model's own text, with `--retain`."""
    general: Sequence[Inputs]
    """Held-out text of many kinds that the model wrote, beside the user's data."""


class DataReader:
    """Reads a run's data, in the first process. Sampled text is stored in the run's folder, since
    another machine would sample other text."""

    splits: Splits

    def __init__(self, subject: Subject, folder: RunFolder) -> None:
        self._subject, self._folder = subject, folder
        self._samples: dict[str, Tensor] = {}
        self.data: RunData | None = None

    def split(self, settings: TrainSettings) -> int:
        """Read the user's data into `splits`, and return the number of rows in an epoch."""
        if self._folder.samples.is_file():
            self._samples = read_tensors(self._folder.samples)
            self._subject.synthetic = self._samples.get("input_ids")
        steps = max(settings.steps, settings.quantizing.steps)
        if settings.epochs:
            steps = _WHOLE
        self.splits = self._subject.split(settings.batch_size, steps)
        self._learned = learned_splits(settings, self.splits)
        return self._learned.order.size

    def add_own_text(self, settings: TrainSettings) -> None:
        """Complete `data`. By now, `settings` must give the run's length in steps."""
        retained = None
        if settings.retain:
            steps = max(phase.steps for phase in settings.phases)
            retained = self._subject.own_text(settings.retained_rows, steps)
            general = retained.validation
        else:
            general = self.splits.synthetic_validation or self._general_text(settings)
        self.data = RunData(self.splits, self._learned, retained, general)

    def store_samples(self) -> None:
        if self._subject.synthetic is not None:
            self._samples["input_ids"] = self._subject.synthetic
        if self._samples:
            write_tensors(self._folder.samples, self._samples)
            seal(self._folder.samples)

    def _general_text(self, settings: TrainSettings) -> list[Inputs]:
        """A few short rows, which take no more passes over the weights than one of the report's
        answers. A run without data holds out such text already."""
        subject = self._subject
        if subject.task.needs_data or settings.from_scratch or settings.data is None:
            return []
        if "general" not in self._samples:
            weights = sum(parameter.numel() for parameter in subject.model.parameters())
            affordable = generated_tokens(weights, subject.store)
            length = min(_GENERAL_LENGTH, settings.seq_len, affordable)
            tokens = min(_GENERAL_TOKENS, settings.eval_windows * settings.seq_len)
            rows = max(tokens // length, 2)
            sampled = optional("the KL on general text", lambda: subject.sample(rows, length))
            if sampled is None:
                return []
            self._samples["general"] = sampled
        return [{"input_ids": row[None].clone()} for row in self._samples["general"]]
