"""`--continue-from`: a new run that starts from a finished run's model, and trains it further."""

from pathlib import Path
from typing import Any

from torch import nn

from qat.config.base import flag_of
from qat.config.settings import FormatSettings, TrainSettings
from qat.conversion.manifest import restore, restore_history
from qat.pipeline.placement import Placement
from qat.pipeline.stage import NO_CHECKPOINTS, BlockCheckpoints, CalibrationData, Stage, StageLog
from qat.runs import inputs
from qat.runs.folder import RunFolder
from qat.storage.saved import read_saved_weights
from qat.storage.weights import clear_ranges

# These settings decide what the earlier run's weights are, and so cannot change.
_FIXED = {*FormatSettings.model_fields, "model", "revision", "task", "tokenizer", "chat_template"}
_REFUSED = {"stages", "finetune", "from_scratch", "target_size"}
# These hold unless they are given anew. All others are chosen afresh for the new run's length.
_INHERITED = {
    "data",
    "data_config",
    "data_split",
    "encoding",
    "shuffle",
    "eval_data",
    "eval_config",
    "eval_split",
    "eval_len",
    "eval_windows",
    "text_column",
    "prompt_column",
    "learn_prompts",
    "own_answers",
    "answer_tokens",
    "seq_len",
    "trust_remote_code",
    "loss",
    "teacher",
    "train_embeddings",
    "export",
}


def continued_settings(given: TrainSettings) -> TrainSettings:
    """Return the settings of a new run, with those that it takes from `given.continue_from`.

    Raises:
        ValueError: That is no finished run, its model has changed, or a setting contradicts it.
    """
    folder = RunFolder(str(given.continue_from))
    if folder.read() is None:
        raise ValueError(f"--continue-from takes the folder of a run, and {folder.path} is none")
    if folder.read_metrics() is None:
        raise ValueError(f"{folder.path} has not finished; go on with --resume {folder.path}")
    earlier = folder.settings()
    if earlier.from_scratch:
        raise ValueError(f"{folder.path} was trained from scratch, so no float model can teach it")
    values = given.model_dump(exclude_unset=True)
    taken = _taken_from(earlier, folder)
    contradicting = [
        name
        for name, value in values.items()
        if name in _FIXED | _REFUSED and value != taken.get(name)
    ]
    if contradicting:
        raise ValueError(
            f"--continue-from keeps that run's model and formats, and only trains; leave out "
            f"{flag_of(contradicting[0])}"
        )
    if not earlier.finetune:
        inputs.check_inputs(earlier, folder, ["model"])
    return TrainSettings.checked(taken | values)


def _taken_from(earlier: TrainSettings, folder: RunFolder) -> dict[str, Any]:
    taken = earlier.model_dump(include=_FIXED | _INHERITED)
    taken["model"] = folder.float_model()
    taken["stages"] = ["train"]
    taken["seed"] = (earlier.seed + 1) % 2**32  # Other samples, and the data in another order.
    if earlier.finetune:  # The tuned model has the tokenizer, and has learned from the teacher.
        taken |= dict.fromkeys(("revision", "tokenizer", "chat_template", "teacher"))
    else:
        taken["revision"] = inputs.recorded_commits(folder).get("model") or earlier.revision
    if folder.plan.is_file():
        taken["plan"] = str(folder.plan)
    return taken


class EarlierRun(Stage):
    """Gives the model the weights and scales with which a finished run has ended."""

    name = "earlier"
    can_be_undone = False

    def __init__(self, run: str) -> None:
        self._saved_model: Path = RunFolder(run).model

    def run(
        self,
        model: nn.Module,
        data: CalibrationData,
        placement: Placement,
        checkpoints: BlockCheckpoints = NO_CHECKPOINTS,
    ) -> StageLog:
        formats, weights = read_saved_weights(self._saved_model)
        restore(model, formats)
        clear_ranges(model)
        placement.restore(model, weights)
        restore_history(model, formats)
        return StageLog()
