"""The types of results as plain data: `metrics.json` of each kind of run, and lm-eval's scores."""

from typing import NotRequired, TypedDict

from qat.data.repeats import Repeats
from qat.reports.generation import Generation
from qat.tasks import TASKS
from qat.tasks.causal_lm import CausalLM
from qat.tasks.evaluation import distance

EARLIER = "earlier"
"""The stage in which a run with `--continue-from` takes the earlier run's weights."""
OWN_FOLDERS = {"model": "to export or to train further", "tuned": "the tuned float model"}
"""What each of a run's `files` that is not an export holds."""

Figures = TypedDict(
    "Figures",
    {
        # The task's metrics, with their standard errors.
        "tokens": int,
        "perplexity": float | None,
        "perplexity_error": float | None,
        "kl": float | None,
        "kl_error": float | None,
        "top1": float | None,
        "top1_error": float | None,
        "accuracy": float | None,
        "cosine_distance": float,
        "cosine_distance_error": float | None,
        # The KL to the float model on text that this one sampled, and the KL to `--teacher`.
        "kl_own_text": float | None,
        "teacher_kl": float,
        # The figure that decides whether a stage stays.
        "validation": float,
        # Only a stage has these. One that did not run has only `skipped`, which says why.
        "seconds": float,
        "kept": bool,
        "skipped": str,
        "experts": int,
        "experts with few tokens": int,
    },
    total=False,
)
"""One model's figures on held-out data. Which of them it has depends on the task and the run."""


class TuningCurves(TypedDict):
    """How `--finetune` went. The lists are like those of `Measurements`."""

    losses: list[float]
    held_out: list[list[float]]
    seconds: float | None


class Sample(TypedDict):
    """The quantized model's first generation."""

    prompt: str
    continuation: str


class Operands(TypedDict):
    """The format of each operand in a number of layers that are alike."""

    layers: int
    weights: str
    inputs: str
    gradients: str


class About(TypedDict, total=False):
    """What was run. Today's runs write every key, and those of earlier releases may not."""

    model: str
    teacher: str | None
    continue_from: str | None
    task: str
    trust_remote_code: bool
    parameters: int
    quantized_weights: int
    bits: float
    """What the formats take for each quantized weight, scales included."""
    formats: dict[str, int]
    """The number of layers that have each spec."""
    operands: list[Operands]
    schedule: list[str]
    """The first formats and each change to them, if the plan has a schedule. The two entries above
    are then those of the saved model."""
    data: str | None
    eval_data: str | None
    sequences: int
    held_out: int
    repeats: Repeats | None
    batch_size: int
    steps: dict[str, int]
    learns: bool
    """Whether the run learned the data's labels, and did not only distil."""
    distils: bool
    """Whether the stages minimised the distance to a model, and not the loss on the labels."""
    files: dict[str, int]
    """The bytes of each file or folder that the run wrote."""
    possible_exports: list[str]
    """In a run without an export, the common targets that can hold its model."""
    versions: dict[str, str]
    command: str


class Measurements(TypedDict):
    """The part of a run's `metrics.json` that its stages have measured."""

    format: str
    version: int
    source: NotRequired[Figures]
    """The model before `--finetune`. Only such a run has it, and its `float` is the tuned one."""
    rounded: Figures
    trained: Figures
    stages: dict[str, Figures]
    losses: list[float]
    """The loss of each optimizer step."""
    held_out: list[list[float]]
    """Pairs of a step and the held-out loss there."""
    step_tokens: NotRequired[int]
    """The tokens of one optimizer step. Runs of earlier releases lack it."""
    tuning: TuningCurves | None
    float: Figures  # It comes last, since it hides the type of that name from the lines below it.


class RunMetrics(Measurements):
    """The `metrics.json` of `qat train`."""

    sample: Sample | None
    generations: list[dict[str, str]]
    """For each `prompt`, the answer in the `data` and what each model wrote."""
    generation: NotRequired[Generation | None]
    """How the answers of a causal language model end. Earlier releases did not write it."""
    left_out: dict[str, int]
    """How much of the user's data was dropped or not learned, by a description."""
    about: About
    output: str


class ClassifierFigures(TypedDict):
    """One classifier's figures on the held-out images."""

    accuracy: float
    kl: float


class ClassifierMetrics(TypedDict):
    """The `metrics.json` of `qat classify`."""

    format: str
    version: int
    rounded: ClassifierFigures
    trained: ClassifierFigures
    undone: bool
    """Whether training made the model worse, so that `trained` is the rounded model."""
    losses: list[float]
    output: str
    float: ClassifierFigures


class TaskScore(TypedDict, total=False):
    """One metric of one of lm-eval's tasks or groups. An error is None where it is not known.

    Without a float model there is no `float` and no `change`.
    """

    task: str
    metric: str
    questions: int | None
    quantized: float
    quantized_error: float | None
    change: float
    change_error: float | None
    float_error: float | None
    float: float


def is_scored_on_own_text(metrics: RunMetrics) -> bool:
    """Return whether the run had no data, so that its main figures are on the model's own text."""
    about = metrics.get("about", {})
    return not (about.get("data") or about.get("eval_data"))


def is_language_model(metrics: RunMetrics) -> bool:
    """Return whether the model is a causal language model. In an old run, a sample says so."""
    task = metrics.get("about", {}).get("task")
    if task is None:
        return bool(metrics.get("sample"))
    return issubclass(TASKS[task], CausalLM)


def only_follows_float(metrics: RunMetrics) -> bool:
    """Return whether the stages aimed at the float model, so that any distance to it is a loss."""
    about = metrics.get("about", {})
    distils = about.get("distils", "source" in metrics or not about.get("learns"))
    trained = metrics["trained"]
    return distils and "teacher_kl" not in trained and distance(trained)[1] is not None


def loss_name(metrics: RunMetrics) -> str:
    """Return what the run's `losses` are: a KL if `train` distilled."""
    about = metrics.get("about", {})
    if about.get("distils", not about.get("learns", True)):
        return "KL"
    return "loss"
