"""What a model is for: its data, its loss and its score."""

from typing import TYPE_CHECKING

from qat.utils.registry import Registry

if TYPE_CHECKING:
    from qat.tasks.base import Task

TASKS: Registry["Task"] = Registry(
    "task",
    ("causal-lm", "qat.tasks.causal_lm:CausalLM", "text-generation"),
    ("image-classification", "qat.tasks.classification:ImageClassification"),
)
