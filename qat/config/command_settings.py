"""The settings of `qat eval`, `qat classify` and `qat verify`.

A command whose settings no other package reads defines them in its own module, under `qat.cli`.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from qat.config.base import NO, YES, Length, Location, Locations, Names, Rate, Seed, flag_of
from qat.config.settings import DataSettings, DeviceSettings, FormatSettings

_ONLY_WITH_TASKS = {"include_path", "limit", "num_fewshot", "batch_size"}


class EvalSettings(FormatSettings, DataSettings):
    """Score a run, a saved or packed model, or a float model rounded to the given formats.

    A run is scored on its own held-out text unless other text is given. For a float model,
    --data also calibrates input scales.
    """

    reference: Location | None = None
    """The float model for a saved one; a run knows its own."""
    freeze_inputs: bool = True
    """Calibrate per-tensor input scales; otherwise they follow each window."""
    as_json: bool = False
    """Print JSON in place of a table."""
    tasks: Locations = []
    """lm-eval's tasks or groups by name, or YAML files of tasks, in place of held-out text."""
    include_path: Location | None = None
    """A folder of your own tasks and groups, for --tasks to name."""
    limit: PositiveInt | None = None
    """The most questions of each task."""
    num_fewshot: NonNegativeInt | None = None
    """Solved examples before each question; by default the task decides."""
    chat_template: Location | None = None
    """A Jinja file with a chat template, in place of the tokenizer's own. With --tasks, the
    questions are asked through it; and without a file, through the model's own."""
    apply_chat_template: bool = False
    """The same as --chat-template without a file."""
    batch_size: PositiveInt = 4
    """Requests that lm-eval runs at once."""

    @model_validator(mode="before")
    @classmethod
    def _template_as_switch(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Read a yes or a no in place of the template's file as `apply_chat_template`."""
        switch = str(values.get("chat_template")).lower()
        if switch in YES or switch in NO:
            return values | {"chat_template": None, "apply_chat_template": switch in YES}
        return values

    @property
    def asks_as_chat(self) -> bool:
        """Whether the questions of `tasks` go through a chat template."""
        return self.apply_chat_template or self.chat_template is not None

    @model_validator(mode="after")
    def _one_kind_of_score(self) -> Self:
        """Refuse a mixture of the settings for lm-eval's tasks and those for held-out text."""
        if self.apply_chat_template and not self.tasks:
            raise ValueError("--chat-template goes with --tasks, unless it names a file")
        task_settings = _ONLY_WITH_TASKS & self.model_fields_set
        if task_settings and not self.tasks:
            raise ValueError(f"{flag_of(min(task_settings))} goes with --tasks")
        if self.tasks and self.eval_data:
            raise ValueError("--tasks bring their own data, so leave out --eval-data")
        return self


class ClassifySettings(DeviceSettings):
    """Quantize an image classifier, and distil it from the float model."""

    model: Location | None = None
    """The hub name or folder of an image classifier; by default a small new ResNet."""
    revision: str | None = None
    """The branch, tag or commit of a hub model; by default main."""
    data: Location | None = None
    """A folder with a subfolder for each class, or a hub data set; by default small digits."""
    image_size: PositiveInt | None = None
    """Images are cropped and resized to this; by default the model's processor decides."""
    weights: str = "mxfp4"
    """The weights' format, or a preset such as w8a8, which sets --inputs too."""
    inputs: str = "mxfp4"
    """The format of each layer's inputs."""
    grads: str = "none"
    """The format of each layer's output gradient."""
    plan: Location | None = None
    """A preset or a plan file, in place of the formats above."""
    exclude: Names = []
    """Patterns of layers to leave in float."""
    float_epochs: NonNegativeInt = 5
    """Epochs that first fine-tune the float model on the data; 0 if it knows the classes."""
    epochs: NonNegativeInt = 5
    """Epochs of quantized training."""
    monitor_every: PositiveInt | None = None
    """Steps between measurements of each layer's numerics, for numerics.parquet."""
    batch_size: PositiveInt = 64
    """Images in one optimizer step, over all processes."""
    lr: Rate = 1e-3
    """The float model's peak learning rate. Quantized training takes half."""
    seed: Seed = 0
    """Decides the held-out images, their order and all randomness."""
    parallel: Literal["ddp"] | None = None
    """How several processes divide the work."""
    output: Location | None = None
    """The run's folder, new or empty; by default one under runs/."""


class VerifySettings(DeviceSettings):
    """Run an export in the runtimes that are installed, and compare it with the trained model."""

    path: Location
    """An export, or a run's folder for all the exports in it."""
    model: Location | None = None
    """The trained model: a run's folder, or a saved or packed model. By default that which the
    export was made from, or the run's beside it."""
    runtime: Literal["llama.cpp", "vllm", "transformers", "onnxruntime", "mlx-lm"] | None = None
    """Use this one alone, even if the export is not meant for it."""
    vllm_python: Location | None = None
    """The Python of an environment that has vLLM; by default this one, or that of `vllm`."""
    text: Location | None = None
    """A UTF-8 file to read, in place of the built-in prose and code."""
    tokens: Length = 256
    """The most tokens to read."""
    max_kl: Annotated[float, Field(ge=0)] | None = None
    """The KL above which it is a mismatch; by default it follows from the runtime's precision."""
    tokenizer: Location | None = None
    """The tokenizer's name or folder, if there is none beside the trained model."""
    trust_remote_code: bool = False
    """Run code that comes with the model."""
    as_json: bool = False
    """Print JSON in place of a table."""
