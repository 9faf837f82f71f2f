"""The settings of `qat train`, in groups that the other commands share.

This module must not import torch, so that `--help` answers at once.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from qat.config.base import (
    NO,
    Bytes,
    Length,
    Location,
    Names,
    NonNegative,
    Rate,
    Seconds,
    Seed,
    Settings,
    Share,
    Targets,
    Tokens,
    flag_of,
)
from qat.methods import METHODS
from qat.tasks import TASKS
from qat.utils.registry import Registry

_FORMAT_FLAGS = "weights", "inputs", "grads", "kv", "kv_window", "rotation"
_CHOSEN_BY_EFFORT = (
    *("calibration_tokens", "fisher_tokens", "sample_tokens", "mix"),
    *("qat_steps", "batch_size", "eval_windows"),
)
_CHOSEN_TO_FIT = (
    *("trainable", "optimizer", "micro_batch_size", "activation_checkpointing", "cache_teacher"),
)


def _ordered_stages(aliases: list[str]) -> list[str]:
    """Return the stages under their main names, in the order in which they run."""
    training = ("train", "", "distillation", "distill", "qat")
    registry = Registry[object]("stage", *METHODS.rows, training, ("rtn", ""))
    names = {registry.name_of(alias) for alias in aliases}
    names.discard("rtn")  # Rounding to nearest needs no stage.
    return [name for name in registry.names if name in names]


def _false_as_no(value: object) -> object:
    """Accept every spelling of "no". A YAML reader may have made a boolean of that word."""
    if not value or str(value).lower() in NO:
        return "no"
    return value


class DeviceSettings(Settings):
    """Where a command runs."""

    device: str = "auto"
    """Such as cuda, cuda:1, mps or cpu; auto takes the machine's accelerator, if it has one."""


class ModelSettings(DeviceSettings):
    """Which model a command opens, and how."""

    model: Location = "HuggingFaceTB/SmolLM2-135M"
    """The hub name or folder of a model, or of a PEFT adapter."""
    base_model: Location | None = None
    """The float model to merge an adapter into, if it names another, as one from QLoRA may."""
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
    """Which data a command reads, and how it is cut into sequences."""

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
    calibration_tokens: Tokens = 16384
    """Tokens that calibration reads."""
    sample_tokens: Tokens = 32768
    """Tokens that the model samples when there is no data."""
    own_answers: bool = False
    """Have the model answer the prompts of --data itself, in place of the answers there. Data that
    holds only prompts needs no flag."""
    answer_tokens: PositiveInt | None = None
    """The most tokens in such an answer; by default 16384, or 1024 on a CPU."""
    sampler: Literal["auto", "transformers", "vllm"] = "auto"
    """What generates the model's text. auto takes vLLM, if it is installed, for much text on a
    GPU."""
    seed: Seed = 0
    """Decides the order of the data and all randomness."""


class FormatSettings(Settings):
    """The number formats and the sparsity that the layers get."""

    weights: str = "nvfp4"
    """A format such as int4g32, a preset such as w4a16, or one of llama.cpp's mixes such as q4_k_m.
    `qat formats` lists them."""
    inputs: str = "none"
    """The format of each layer's inputs, or activations, such as int8 or fp8."""
    grads: str = "none"
    """The format of each layer's output gradient."""
    kv: str = "none"
    """The format of attention's keys and values."""
    kv_window: NonNegativeInt = 0
    """With --kv, how many of the latest positions each query sees in float."""
    rotation: NonNegativeInt = 0
    """The size of a Hadamard rotation of weights and inputs, which stays at run time."""
    plan: Location | None = None
    """A file with each layer's formats, or whatever --weights takes, in place of other formats."""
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
        changed = self.changed(*_FORMAT_FLAGS)
        if self.plan is not None and changed:
            raise ValueError(f"--plan sets the formats, so leave out {flag_of(changed[0])}")
        return self

    def changed(self, *names: str) -> list[str]:
        """Return those of these format settings that the user has changed."""
        fields = FormatSettings.model_fields
        return [name for name in names if getattr(self, name) != fields[name].default]


class TrainSettings(FormatSettings, DataSettings):
    """Quantize a model, and win back what rounding loses. It learns nothing new from --data
    unless --finetune is given. The run logs each value that it chooses."""

    chosen = {
        **dict.fromkeys(_CHOSEN_BY_EFFORT, "chosen by --effort"),
        **dict.fromkeys(_CHOSEN_TO_FIT, "chosen to fit the machine"),
        "weights": "the best for --export and the model's widths, or else nvfp4",
        "seq_len": "chosen by --effort, or to keep learned samples whole",
        "steps": "chosen by --effort, or by --epochs",
    }

    # What is learned, and by which stages
    finetune: bool = False
    """First fine-tune the float model on --data, and then quantize the tuned one."""
    retain: NonNegative = 0.0
    """Limits forgetting: the weight, such as 1, of a KL to the teacher on text that the model
    samples itself."""
    teacher: Location | None = None
    """A model with the same vocabulary, such as a larger one, to distil from in place of the float
    model. With --finetune, tuning learns from it beside the labels."""
    stages: Annotated[Names, AfterValidator(_ordered_stages)] = ["reshape", "initialise", "train"]
    """Any of reshape (smoothquant, awq, quarot), initialise (gptq), reconstruct and train
    (distillation); they run in this order. rtn only rounds."""
    effort: Literal["auto", "fast", "balanced", "best"] = "auto"
    """How many tokens a language model calibrates and trains on, for its size and this device. auto
    is fast on a CPU and balanced on a GPU, or follows --train-tokens or --time."""
    train_tokens: Tokens | None = None
    """Tokens that `train` reads, such as 20M. The steps, the batch and the rates follow."""
    time: Seconds | None = None
    """The most time that the run may take, such as 45m or 2h. Training fills what is left of it."""
    continue_from: Location | None = None
    """A finished run, whose model this new run trains further."""
    mix: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of the calibration and training text that the model samples itself, beside --data,
    so that it stays good on other text. Tuning reads --data alone."""
    fisher_tokens: NonNegativeInt = 0
    """Tokens on which `initialise`, and `reshape` if inputs are quantized, first measure the Fisher
    information, by which they weight each error."""
    smoothing: Share | None = None
    """The smoothing strength of `reshape`; by default it depends on the formats."""
    reconstruct_steps: PositiveInt = 32
    """Steps for each block in `reconstruct`."""

    # Training
    steps: NonNegativeInt = 48
    """Optimizer steps of `train`; with --finetune, of tuning."""
    epochs: Rate | None = None
    """Passes over the data, in place of --steps; with --finetune by default 3."""
    qat_steps: NonNegativeInt = 48
    """With --finetune, the optimizer steps of `train`."""
    eval_every: PositiveInt | None = None
    """Steps between evaluations on held-out data."""
    monitor_every: PositiveInt | None = None
    """Steps between measurements of each layer's rounding error, underflow and clipping in
    `train`, for numerics.parquet, the report and the trackers."""
    batch_size: PositiveInt = 2
    """Sequences in one optimizer step, over all processes."""
    micro_batch_size: PositiveInt | None = None
    """Sequences that a process runs at once; gradients accumulate over the rest."""
    loss: Literal["distill", "next-token", "labels"] | None = None
    """KL to the float model (the default); or cross-entropy with the next token or the labels."""
    from_scratch: bool = False
    """Train from random weights, with next-token loss. --model gives the config."""
    trainable: Literal["all", "scales", "lora"] = "all"
    """Everything; scales, norms and biases; or those and LoRA adapters."""
    optimizer: Literal["adamw", "adamw-8bit"] = "adamw"
    """adamw-8bit keeps its state in a quarter of the memory, and needs torchao."""
    cache_teacher: bool = True
    """Distil from the float model's stored hidden states, if the disk has room for them."""
    lora_rank: PositiveInt = 16
    """The rank of the adapters."""
    train_embeddings: bool = False
    """Also train the embeddings, the head, MoE routers and towers where they are not quantized."""
    lr: Rate | None = None
    """The peak learning rate, with --finetune of tuning alone; by default each tensor has its own,
    by --lr-rule."""
    lr_rule: Literal["grid", "magnitude"] = "grid"
    """The rates of distillation: in grid steps, for the run's length; or a share of each tensor's
    mean magnitude, as they always are when labels are learned."""
    lr_scale: Rate = 1.0
    """Multiplies every learning rate."""
    warmup: Share = 0.1
    """The share of the steps in which the learning rate rises; it then falls linearly to zero."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay, for matrices only."""
    max_grad_norm: Rate = 1.0
    """Gradients are clipped to this norm."""

    # Speed, memory and processes
    mixed_precision: Annotated[
        Literal["auto", "no", "bf16", "fp16"], BeforeValidator(_false_as_no)
    ] = "auto"
    """auto takes Accelerate's setting, or else bf16 where the hardware has it."""
    activation_checkpointing: bool = False
    """Recompute each block in backward, to save memory."""
    policies: bool = True
    """Train with fused norms, attention, MLPs and loss."""
    compile: bool | None = None
    """Compile the blocks for training; by default on a GPU, if that is long and has the memory."""
    low_bit_products: bool = False
    """Train with real FP8, int8, MXFP8, MXFP4 or NVFP4 products, where the device has them."""
    backend: Literal["auto", "torch", "apex"] = "auto"
    """The library that provides the norms and the optimizer."""
    parallel: Literal["ddp", "fsdp", "tp", "fsdp+tp", "shard"] | None = None
    """How several processes divide the work; by default ddp."""
    tp_size: PositiveInt | None = None
    """The processes that share a layer under fsdp+tp."""

    # The run's folder, its checkpoints and its export
    output: Location | None = None
    """The run's folder, new or empty; by default one under runs/."""
    dry_run: bool = False
    """Print the run's choices, memory, disk and time, from the model's config alone."""
    resume: bool = False
    """Go on from the last checkpoint in --output. The folder may also follow this flag."""
    checkpoint_minutes: NonNegative = 10.0
    """Minutes between two saves of finished work, in any stage."""
    checkpoint_every: PositiveInt | None = None
    """Steps between the checkpoints of training, in place of --checkpoint-minutes."""
    stop_after: PositiveInt | None = None
    """Checkpoint and stop once this step is done, to resume later."""
    log_with: Names = []
    """Accelerate's trackers, such as tensorboard or wandb."""
    export: Targets = []
    """Any of gguf (llama.cpp, Ollama), vllm, mlx, onnx, compressed-tensors (transformers) and
    packed (qat). The run trains with the runtime's numerics, and ends by writing its file."""
    push_to_hub: str | None = None
    """Upload the export to this repository on the Hugging Face Hub, as NAME or OWNER/NAME. For
    several exports, the name must hold {export}, which stands for each one's runtime."""
    public: bool = False
    """Let that repository be public. Otherwise it must be private, or is created so."""
    target_size: Bytes | None = None
    """The most that the export may take, such as 100MB. Each layer's format is then searched."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self._check_objective()
        self._check_length()
        self._check_sampled_text()
        self._check_needs_training()
        self._check_target_size()
        if self.resume and self.output is None:
            raise ValueError("--resume needs the run's folder as --output")
        if self.public and self.push_to_hub is None:
            raise ValueError("--public goes with --push-to-hub")
        if self.tp_size is not None and self.parallel not in ("tp", "fsdp+tp"):
            raise ValueError("--tp-size needs --parallel fsdp+tp")
        return self

    def _check_objective(self) -> None:
        if self.from_scratch and (self.data is None or self.loss == "distill"):
            raise ValueError("--from-scratch needs --data, and has no model to distil from")
        if self.from_scratch and self.trainable != "all":
            raise ValueError("--from-scratch trains everything, so leave out --trainable")
        if self.finetune and (self.data is None or self.from_scratch):
            raise ValueError("--finetune needs --data to learn, and cannot go with --from-scratch")

    def _check_length(self) -> None:
        if self.epochs is not None and "steps" in self.model_fields_set:
            raise ValueError("give the length in --epochs or in --steps, not in both")
        if self.train_tokens is not None:
            if self.training_steps_name in self.model_fields_set:
                other = flag_of(self.training_steps_name)
                raise ValueError(f"give the length in --train-tokens or in {other}, not in both")
            if self.epochs is not None and not self.finetune:
                raise ValueError("give the length in --train-tokens or in --epochs, not in both")
        for name in ("train_tokens", "time", "continue_from"):
            if getattr(self, name) is not None and not self.training_steps:
                raise ValueError(f"{flag_of(name)} needs the stage `train`, with steps")
        if self.finetune and not self.steps:
            raise ValueError("--finetune needs at least one of --steps")
        if not self.finetune and self.qat_steps != TrainSettings.model_fields["qat_steps"].default:
            raise ValueError("--qat-steps goes with --finetune; give --steps")

    def _check_sampled_text(self) -> None:
        if self.own_answers and (self.data is None or self.finetune or not self.distils):
            raise ValueError(
                "--own-answers needs prompts as --data, and a run that only distils; it cannot go "
                "with --finetune, or with a --loss on the labels"
            )
        if self.retain and (self.data is None or self.from_scratch):
            raise ValueError("--retain needs --data, and a model that has something to forget")
        if self.mix and (self.data is None or self.retain or not self.distils):
            raise ValueError(
                "--mix adds to --data where the stages distil; it cannot go with --retain, or with "
                "a --loss on the labels"
            )

    def _check_needs_training(self) -> None:
        if self.monitor_every and not self.training_steps:
            raise ValueError("--monitor-every needs the stage `train`, with steps")
        for name in ("teacher", "retain", "epochs", "eval_every"):
            if getattr(self, name) and not self.trains:
                raise ValueError(f"{flag_of(name)} needs the stage `train`, with steps")

    def _check_target_size(self) -> None:
        if self.target_size is None:
            return
        if not self.export or self.from_scratch:
            raise ValueError("--target-size needs --export, and a trained model to measure")
        if len(self.export) > 1:
            raise ValueError(
                "--target-size fits the formats to one runtime's file, so name one --export; "
                "`qat export` can then write the run for others that hold those formats"
            )
        changed = self.changed("plan", "ranking", *_FORMAT_FLAGS)
        if changed:
            raise ValueError(f"--target-size chooses the formats, so leave out --{changed[0]}")

    @property
    def names_formats(self) -> bool:
        """Whether the user has said what the weights' formats are, or has implied the default."""
        if "weights" in self.model_fields_set or self.target_size is not None:
            return True
        return bool(self.changed("plan", "ranking", "inputs", "grads", "rotation"))

    @property
    def runtimes(self) -> list[str]:
        """The exports that hold only some formats, as all but `packed` do."""
        return [target for target in self.export if target != "packed"]

    @property
    def distils(self) -> bool:
        """Whether the stages minimise the KL to a model, and not the loss on the labels."""
        return self.loss in (None, "distill") and not self.from_scratch

    @property
    def methods(self) -> list[str]:
        """The stages before training. Random weights have nothing for them to preserve."""
        if self.from_scratch:
            return []
        return [name for name in self.stages if name != "train"]

    @property
    def training_steps(self) -> int:
        """The optimizer steps of the stage `train`."""
        if "train" not in self.stages:
            return 0
        steps: int = getattr(self, self.training_steps_name)
        return steps

    @property
    def training_steps_name(self) -> str:
        """The setting that holds those steps."""
        if self.finetune:
            return "qat_steps"
        return "steps"

    @property
    def trains(self) -> bool:
        """Whether the run takes any optimizer steps, in tuning or in `train`."""
        return self.finetune or self.training_steps > 0

    @property
    def learns(self) -> bool:
        """Whether the run learns the data's labels, or only follows a model."""
        return self.finetune or (self.trains and not self.distils)

    def record(self) -> dict[str, Any]:
        """Return the settings as plain data that gives the same run."""
        derived = set()  # Giving a length in two ways is an error.
        if self.epochs:
            derived.add("steps")
        if self.train_tokens:
            derived.add(self.training_steps_name)
        uploading = {"push_to_hub", "public"}  # Resuming a run must not publish it unasked.
        return self.model_dump(exclude=derived | uploading)
