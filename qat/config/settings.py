"""The settings of a run. Flags, their help and the keys of a YAML file all derive from them.

This module must not import torch, so that `--help` answers at once.
"""

import difflib
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from qat.exporters import EXPORTERS
from qat.methods import METHODS
from qat.tasks import TASKS
from qat.utils.registry import Registry

_YES = ("yes", "true", "on")
_NO = ("no", "false", "off")
_FORMAT_FLAGS = "weights", "inputs", "grads", "kv", "rotation"


def _listed(value: object) -> object:
    if value is None or value in ("none", ["none"]):
        return []
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def _as_text(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value


def _stages(given: list[str]) -> list[str]:
    """By their own names, and in their order. Rounding to nearest needs no stage."""
    known = Registry[object](
        "stage", *METHODS.rows, ("train", "", "distillation", "distill", "qat"), ("rtn", "")
    )
    named = {known.name_of(name) for name in given}
    return [name for name in known.names if name in named - {"rtn"}]


def as_flags(settings: Mapping[str, object]) -> list[str]:
    """The words of a command line that gives these."""
    words = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        text = ",".join(value) or "none" if isinstance(value, list) else str(value)
        if isinstance(value, bool):
            words.append(f"--{'no-' * (not value)}{flag}")
        else:
            words += [f"--{flag}={text}"] if text.startswith("-") else [f"--{flag}", text]
    return words


Names = Annotated[list[str], BeforeValidator(_listed)]
Location = Annotated[str, BeforeValidator(_as_text), AfterValidator(os.path.expanduser)]
"""A setting that may name a file or folder. A leading `~` means the home folder, as in a shell."""
Rate = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1)]
Length = Annotated[int, Field(ge=2)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Target = Annotated[str, AfterValidator(EXPORTERS.name_of)]
Bytes = Annotated[ByteSize, Field(gt=0)]


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        coerce_numbers_to_str=True,
    )

    @field_validator("*", mode="wrap")
    @classmethod
    def _with_exponent(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        """A count may be typed as 1e4."""
        try:
            return validate(value)
        except ValidationError:
            if isinstance(value, str) and re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d+", value):
                return validate(float(value))
            raise

    @classmethod
    def checked(cls, values: Mapping[str, object]) -> Self:
        """The settings, or a `ValueError` of one line."""
        values = {str(key).replace("-", "_"): value for key, value in values.items()}
        for key in values.keys() - cls.model_fields.keys():
            closest = difflib.get_close_matches(key.lower(), cls.model_fields, 1, 0)[0]
            raise ValueError(f"there is no setting {key!r}. Did you mean {closest!r}?")
        try:
            return cls(**values)
        except ValidationError as error:
            first = error.errors()[0]
            message = first["msg"].removeprefix("Value error, ")
            if first["loc"]:
                given = (
                    ""
                    if first["type"] in ("missing", "value_error")
                    else f", not {first['input']!r}"
                )
                message = f"--{str(first['loc'][0]).replace('_', '-')}: {message}{given}"
            raise ValueError(message) from None


class DeviceSettings(Settings):
    device: str = "auto"
    """Such as cuda, cuda:1, mps or cpu; auto takes the machine's accelerator, if it has one."""


class VerifySettings(DeviceSettings):
    """Run an export in the runtimes that are installed, and compare it with the trained model."""

    path: Location
    """An export, or a run's folder for all the exports in it."""
    model: Location | None = None
    """The trained model: a run's folder, or a saved or packed model. By default the card tells."""
    runtime: Literal["llama.cpp", "vllm", "transformers"] | None = None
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


class ModelSettings(DeviceSettings):
    model: Location = "HuggingFaceTB/SmolLM2-135M"
    """The hub name or folder of a model, or of a PEFT adapter."""
    revision: str | None = None
    """The branch, tag or commit of a hub model; by default main."""
    task: Annotated[str, AfterValidator(TASKS.name_of)] | None = None
    """What the model is for, such as causal-lm or embeddings; by default its config tells."""
    tokenizer: Location | None = None
    """The tokenizer's name or folder, if it is not the model's."""
    chat_template: Location | None = None
    """A Jinja file with a chat template, in place of the tokenizer's own."""
    trust_remote_code: bool = False
    """Run code that comes with the model."""
    max_memory: Bytes | None = None
    """What each process may use of its device, such as 20GB; by default what is free."""


class DataSettings(ModelSettings):
    data: Location | None = None
    """A file, folder, glob or hub data set. Without it a language model samples its own text."""
    data_config: str | None = None
    """The config of a hub data set."""
    data_split: str | None = None
    """The split of a hub data set; by default train."""
    encoding: str | None = None
    """The text encoding of the data's files, such as cp1251; by default it is detected."""
    shuffle: bool = True
    """Read a hub data set in a seeded random order, and not from its beginning."""
    eval_data: Location | None = None
    """Text for the reported figures only; by default a held-out part of the data."""
    eval_config: str | None = None
    """The config of a hub data set for evaluation."""
    eval_split: str | None = None
    """The split of a hub data set for evaluation."""
    text_column: str | None = None
    """The column with the text, the chat or the completion."""
    prompt_column: str | None = None
    """The column with the prompt."""
    learn_prompts: bool = False
    """Put the loss on prompts and users' turns too."""
    seq_len: Length = 256
    """Tokens in a sequence."""
    eval_len: Length | None = None
    """Tokens in a window of --eval-data; by default 512, or as many as the model allows."""
    eval_windows: PositiveInt = 16
    """How many evenly spread sequences are evaluated."""
    calibration_tokens: PositiveInt = 16384
    """Tokens that calibration reads."""
    sample_tokens: PositiveInt = 32768
    """Tokens that the model samples when there is no data."""
    seed: Seed = 0
    """Decides the order of the data and all randomness."""


class FormatSettings(Settings):
    weights: str = "nvfp4"
    """The weights' format; `qat formats` lists them."""
    inputs: str = "none"
    """The format of each layer's inputs."""
    grads: str = "none"
    """The format of each layer's output gradient."""
    kv: str = "none"
    """The format of attention's keys and values."""
    rotation: NonNegativeInt = 0
    """The size of a Hadamard rotation of weights and inputs, which stays at run time."""
    plan: Location | None = None
    """A preset or a plan file, in place of the formats above."""
    exclude: Names = []
    """Patterns of layers to leave in float."""
    share_scales: bool = True
    """One weight tensor scale for q/k/v and one for gate/up, as servers need."""
    sparsity: Location | None = None
    """A ratio, a pattern such as 2:4, or a file from `qat calibrate sparsity`."""
    ranking: Location | None = None
    """A file from `qat calibrate mixfp`. Its most sensitive layers get --high-format."""
    high_format: str = "mxfp8"
    """The format of those layers' weights, and of their inputs if those are quantized."""
    high_ratio: Share = 0.25
    """The share of the ranked layers that get --high-format."""

    @model_validator(mode="after")
    def _one_plan(self) -> Self:
        if self.plan is not None and (changed := self._changed(*_FORMAT_FLAGS)):
            raise ValueError(f"--plan sets the formats, so leave out --{changed[0]}")
        return self

    def _changed(self, *names: str) -> list[str]:
        fields = FormatSettings.model_fields
        return [name for name in names if getattr(self, name) != fields[name].default]


class TrainSettings(FormatSettings, DataSettings):
    """Quantize a model, and win back what rounding loses. It learns nothing new from --data
    unless --finetune is given."""

    finetune: bool = False
    """First teach the float model --data, and then quantize the tuned one."""
    retain: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    """Limits forgetting: the weight, such as 1, of a KL to the teacher on text that the model
    samples itself."""
    teacher: Location | None = None
    """A model with the same vocabulary, such as a larger one, to distil from in place of the float
    model. With --finetune, tuning learns from it beside the labels."""
    stages: Annotated[Names, AfterValidator(_stages)] = ["reshape", "initialise", "train"]
    """Any of reshape (smoothquant, awq, quarot), initialise (gptq), reconstruct and train
    (distillation); they run in this order. rtn only rounds."""
    effort: Literal["fast", "balanced", "best"] = "fast"
    """Chooses a language model's --calibration-tokens, --fisher-tokens, --sample-tokens, --mix and
    the steps of `train` from its widths and formats. Those that you give stay."""
    mix: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of what calibrates and trains that the model samples itself, beside --data, so
    that it stays good on other text. Tuning reads --data alone."""
    fisher_tokens: NonNegativeInt = 0
    """Tokens on which `initialise`, and `reshape` if inputs are quantized, first measure which
    errors change the model's answers."""
    smoothing: Share | None = None
    """How far `reshape` evens out input channels; by default it depends on the formats."""
    reconstruct_steps: PositiveInt = 32
    """Steps for each block in `reconstruct`."""
    steps: NonNegativeInt = 48
    """Optimizer steps of `train`; with --finetune, of tuning."""
    epochs: Rate | None = None
    """Passes over the data, in place of --steps; with --finetune by default 3."""
    qat_steps: NonNegativeInt = 48
    """With --finetune, the optimizer steps of `train`."""
    eval_every: PositiveInt | None = None
    """Steps between scores on held-out data."""
    batch_size: PositiveInt = 2
    """Sequences in one optimizer step, over all processes."""
    micro_batch_size: PositiveInt | None = None
    """Sequences that a process runs at once; gradients accumulate over the rest."""
    loss: Literal["distill", "next-token", "labels"] | None = None
    """KL to the float model (the default); or cross-entropy with the next token or the labels."""
    from_scratch: bool = False
    """Train from random weights, with next-token loss. --model gives the config."""
    trainable: Literal["all", "scales", "lora"] = "all"
    """Everything; scales, norms and biases; or those and LoRA adapters. By default the most that
    fits."""
    optimizer: Literal["adamw", "adamw-8bit"] = "adamw"
    """adamw-8bit keeps its state in a quarter of the memory, and needs torchao."""
    cache_teacher: bool = True
    """Distil from the float model's stored hidden states, if the disk has room for them."""
    lora_rank: PositiveInt = 16
    """The rank of the adapters."""
    train_embeddings: bool = False
    """Also train the embeddings, the head, MoE routers and towers where they are not quantized."""
    lr: Rate | None = None
    """The peak learning rate, with --finetune of tuning alone; by default each tensor's follows the
    size of its values."""
    lr_scale: Rate = 1.0
    """Multiplies every learning rate."""
    warmup: Share = 0.1
    """The share of the steps in which the rate rises; it then falls linearly to zero."""
    weight_decay: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    """AdamW's decay of matrices."""
    max_grad_norm: Rate = 1.0
    """Gradients are clipped to this norm."""
    mixed_precision: Annotated[
        Literal["auto", "no", "bf16", "fp16"],
        BeforeValidator(lambda value: value if value and str(value).lower() not in _NO else "no"),
    ] = "auto"
    """auto takes Accelerate's setting, or else bf16 where the hardware has it."""
    activation_checkpointing: bool = False
    """Recompute each block in backward, to save memory."""
    policies: bool = True
    """Train with fused norms, attention, MLPs and loss."""
    low_bit_products: bool = False
    """Train with real FP8, MXFP8 or NVFP4 forward products, where the device has them."""
    backend: Literal["auto", "torch", "apex"] = "auto"
    """Who provides the norms and the optimizer."""
    parallel: Literal["ddp", "fsdp", "tp", "fsdp+tp", "shard"] | None = None
    """How several processes divide the work; by default ddp."""
    tp_size: PositiveInt | None = None
    """The processes that share a layer under fsdp+tp."""
    output: Location | None = None
    """The run's folder, new or empty; by default one under runs/."""
    dry_run: bool = False
    """Print the memory, disk and time that the run would take, from the config alone."""
    resume: bool = False
    """Go on from the last checkpoint in --output."""
    checkpoint_minutes: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 10.0
    """Minutes between two saves of finished work, in any stage."""
    checkpoint_every: PositiveInt | None = None
    """Steps between the checkpoints of training, in place of --checkpoint-minutes."""
    stop_after: PositiveInt | None = None
    """Checkpoint and stop once this step is done, to resume later."""
    log_with: Names = []
    """Accelerate's trackers, such as tensorboard or wandb."""
    export: Target | None = None
    """packed, compressed-tensors, vllm or gguf: train with its numerics, and export when done."""
    target_size: Bytes | None = None
    """The most that the export may take, such as 100MB. Each layer's format is then searched."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.from_scratch and (self.data is None or self.loss == "distill"):
            raise ValueError("--from-scratch needs --data, and has no model to distil from")
        if self.from_scratch and self.trainable != "all":
            raise ValueError("--from-scratch trains everything, so leave out --trainable")
        if self.finetune and (self.data is None or self.from_scratch):
            raise ValueError("--finetune needs --data to learn, and cannot go with --from-scratch")
        if self.epochs is not None and "steps" in self.model_fields_set:
            raise ValueError("give the length in --epochs or in --steps, not in both")
        if self.finetune and not self.steps:
            raise ValueError("--finetune needs at least one of --steps")
        if not self.finetune and self.qat_steps != TrainSettings.model_fields["qat_steps"].default:
            raise ValueError("--qat-steps goes with --finetune; give --steps")
        if self.retain and (self.data is None or self.from_scratch):
            raise ValueError("--retain needs --data, and a model that has something to forget")
        if self.mix and (self.data is None or self.retain or not self.distils):
            raise ValueError(
                "--mix adds to --data where the stages distil; it cannot go with --retain, or with "
                "a --loss on the labels"
            )
        for name in ("teacher", "retain", "epochs", "eval_every"):
            if getattr(self, name) and not self.trains:
                raise ValueError(f"--{name.replace('_', '-')} needs the stage `train`, with steps")
        if self.target_size is not None:
            if self.export is None or self.from_scratch:
                raise ValueError("--target-size needs --export, and a trained model to measure")
            if changed := self._changed("plan", "ranking", *_FORMAT_FLAGS):
                raise ValueError(f"--target-size chooses the formats, so leave out --{changed[0]}")
        if self.resume and self.output is None:
            raise ValueError("--resume needs the run's folder as --output")
        if self.tp_size is not None and self.parallel not in ("tp", "fsdp+tp"):
            raise ValueError("--tp-size needs --parallel fsdp+tp")
        return self

    @property
    def distils(self) -> bool:
        return self.loss in (None, "distill") and not self.from_scratch

    @property
    def methods(self) -> list[str]:
        """The stages before training. Random weights have nothing for them to keep."""
        return [] if self.from_scratch else [name for name in self.stages if name != "train"]

    @property
    def training_steps(self) -> int:
        """The optimizer steps of the stage `train`."""
        if "train" not in self.stages:
            return 0
        if self.finetune:
            return self.qat_steps
        return self.steps

    @property
    def trains(self) -> bool:
        """Whether the run takes any optimizer steps, in tuning or in `train`."""
        return self.finetune or self.training_steps > 0

    @property
    def learns(self) -> bool:
        """Whether the run learns the data's labels, or only follows a model."""
        return self.finetune or (self.trains and not self.distils)

    def record(self) -> dict[str, Any]:
        """As plain data that gives the same run. Steps that follow from epochs are left out."""
        return self.model_dump(exclude={"steps"} if self.epochs else None)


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
    tasks: Annotated[list[Location], BeforeValidator(_listed)] = []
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
        switch = str(values.get("chat_template")).lower()
        if switch in (*_YES, *_NO):
            return values | {"chat_template": None, "apply_chat_template": switch in _YES}
        return values

    @property
    def asks_as_chat(self) -> bool:
        """Whether the questions of `tasks` go through a chat template."""
        return self.apply_chat_template or self.chat_template is not None

    @model_validator(mode="after")
    def _one_kind_of_score(self) -> Self:
        of_tasks = {"include_path", "limit", "num_fewshot", "batch_size"}
        if self.apply_chat_template and not self.tasks:
            raise ValueError("--chat-template goes with --tasks, unless it names a file")
        if not self.tasks and (given := of_tasks & self.model_fields_set):
            raise ValueError(f"--{min(given).replace('_', '-')} goes with --tasks")
        if self.tasks and self.eval_data:
            raise ValueError("--tasks bring their own data, so leave out --eval-data")
        return self


class ClassifySettings(DeviceSettings):
    """Quantize an image classifier, and train it to follow the float model."""

    model: Location | None = None
    """The hub name or folder of an image classifier; by default a small new ResNet."""
    revision: str | None = None
    """The branch, tag or commit of a hub model; by default main."""
    data: Location | None = None
    """A folder with a subfolder for each class, or a hub data set; by default small digits."""
    image_size: PositiveInt | None = None
    """Images are cropped and resized to this; by default the model's processor decides."""
    weights: str = "mxfp4"
    """The weights' format."""
    inputs: str = "mxfp4"
    """The format of each layer's inputs."""
    grads: str = "none"
    """The format of each layer's output gradient."""
    plan: Location | None = None
    """A preset or a plan file, in place of the formats above."""
    exclude: Names = []
    """Patterns of layers to leave in float."""
    float_epochs: NonNegativeInt = 5
    """Epochs that first fit the float model to the data; 0 if it knows the classes."""
    epochs: NonNegativeInt = 5
    """Epochs of quantized training."""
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
