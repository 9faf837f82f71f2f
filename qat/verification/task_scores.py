"""`qat eval --tasks`: the scores of a quantized model and its float one in lm-eval."""

from typing import Any

from qat.config.settings import EvalSettings
from qat.config.subject import Subject
from qat.runs.finished import Finished
from qat.runs.scoring import _finished, _round
from qat.storage.saved import is_saved
from qat.tasks.causal_lm import CausalLM
from qat.verification.harness import Harness


def score_tasks(settings: EvalSettings) -> list[dict[str, Any]]:
    """The same two on lm-eval's `tasks`, as `Harness.compare` gives them."""
    opened = _finished(settings) if is_saved(settings.model) else Subject(settings)
    if not isinstance(opened.task, CausalLM):
        raise ValueError("--tasks is for causal language models")
    harness = Harness(settings, opened.processor)
    if isinstance(opened, Finished):
        return harness.compare(opened.reference, opened.model, opened.store)
    return harness.compare(opened.model, _round(settings, opened)[0], opened.store)
