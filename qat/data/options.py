"""This module holds the settings that decide how a run reads its data."""

from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING

from qat.data.samples import Interpreter
from qat.data.sources import Source

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

SMALL_CALIBRATION_TOKENS = 4096
"""The small calibration set has about this many tokens."""
USUAL_LENGTH = 256
"""This is the sequence length, unless the user or long chats set another."""


@dataclass(frozen=True)
class DataOptions:
    """Each field without a docstring holds the value of the flag of the same name."""

    data: str | None = None
    data_config: str | None = None
    data_split: str | None = None
    shuffle: bool = True
    eval_data: str | None = None
    eval_config: str | None = None
    eval_split: str | None = None
    encoding: str | None = None
    text_column: str | None = None
    prompt_column: str | None = None
    learn_prompts: bool = False
    seq_len: int = USUAL_LENGTH
    eval_len: int | None = None
    eval_windows: int = 16
    calibration_tokens: int = 16384
    sample_tokens: int = 32768
    own_answers: bool = False
    answer_tokens: int | None = None
    sampler: str = "auto"
    mix: float = 0.0
    seed: int = 0
    trust_remote_code: bool = False
    revision: str | None = None
    chat_template: str | None = None
    finetune: bool = False
    loss: str | None = None
    from_scratch: bool = False
    today: datetime | None = None
    """Chat templates that write a date get this one. A resumed run needs that of its start."""
    first_part_only: bool = False
    """Whether a preview and the search for a length read only the `FirstPart` of the data."""

    def __post_init__(self) -> None:
        for name in (self.data, self.eval_data):  # a missing file fails before a model is loaded
            if name is not None:
                Source(name).files()

    @property
    def learns(self) -> bool:
        """Return whether the run learns the data's labels.

        A run that only distils may cut a chat anywhere, since its targets are the teacher's
        predictions for whatever context there is.
        """
        return self.finetune or self.from_scratch or self.loss not in (None, "distill")

    def interpreter(self, tokenizer: "PreTrainedTokenizerBase") -> Interpreter:
        """Return an interpreter that turns rows into samples under these options."""
        return Interpreter(
            tokenizer,
            text_column=self.text_column,
            prompt_column=self.prompt_column,
            learn_prompts=self.learn_prompts,
            today=self.today,
        )

    def source(self) -> Source:
        """Return the source that `--data` names."""
        assert self.data is not None
        return Source(
            self.data,
            config=self.data_config,
            split=self.data_split,
            seed=self.seed,
            shuffle=self.shuffle,
            encoding=self.encoding,
        )

    def eval_source(self) -> Source:
        """Return the source that `--eval-data` names."""
        assert self.eval_data is not None
        return Source(
            self.eval_data,
            config=self.eval_config,
            split=self.eval_split,
            held_out=True,
            encoding=self.encoding,
        )
