"""What a run says about its data."""

from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING

from qat.data.samples import Interpreter
from qat.data.sources import Source

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

SMALL_CALIBRATION_TOKENS = 4096
USUAL_LENGTH = 256


@dataclass(frozen=True)
class DataOptions:
    """As the flags of the same names."""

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
    mix: float = 0.0
    seed: int = 0
    trust_remote_code: bool = False
    revision: str | None = None
    chat_template: str | None = None
    finetune: bool = False
    loss: str | None = None
    from_scratch: bool = False
    sampling_memory: int | None = None
    """The bytes for keys and values, where each batch of samples uploads the model anew."""
    today: datetime | None = None
    """The date for chat templates that write one. A resumed run needs that of its start."""

    def __post_init__(self) -> None:
        for name in (self.data, self.eval_data):  # a missing file fails before a model is loaded
            if name is not None:
                Source(name).files()

    @property
    def learns(self) -> bool:
        """Whether the data's labels are learned. A run that only distils may cut a chat anywhere,
        since its targets are the teacher's predictions for whatever context there is."""
        return self.finetune or self.from_scratch or self.loss not in (None, "distill")

    def interpreter(self, tokenizer: "PreTrainedTokenizerBase") -> Interpreter:
        return Interpreter(
            tokenizer, self.text_column, self.prompt_column, self.learn_prompts, self.today
        )

    def source(self) -> Source:
        assert self.data is not None
        return Source(
            self.data,
            self.data_config,
            self.data_split,
            self.seed,
            self.shuffle,
            encoding=self.encoding,
        )

    def eval_source(self) -> Source:
        assert self.eval_data is not None
        return Source(
            self.eval_data, self.eval_config, self.eval_split, held_out=True, encoding=self.encoding
        )
