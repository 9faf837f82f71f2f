"""`--finetune`: the float model learns the data, and then takes the source's place in the run."""

import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from qat.conversion.prepare import prepare
from qat.data.splits import Order, Splits
from qat.layers import LayerSpec
from qat.runs.phases import History, Phase
from qat.runs.settings import TrainSettings
from qat.runs.subject import Subject
from qat.storage.side_files import copy_files, side_files
from qat.utils.files import check_version, read_settings, staged, write_json
from qat.utils.scratch import Scratch

if TYPE_CHECKING:
    from transformers import PreTrainedModel

FORMAT, VERSION = "qat-tuning", 1


def learned_splits(settings: TrainSettings, splits: Splits) -> Splits:
    """Tuning learns the data alone. What is held out of it only has to judge how well the tuned
    model is followed, so if other text gives the reported figures, tuning learns that too."""
    if settings.finetune:
        splits = splits.unmixed or splits
    if not (settings.finetune and settings.eval_data and settings.distils):
        return splits
    return replace(splits, order=Order(np.arange(len(splits.examples)), settings.seed))


def tune(phase: Phase) -> History:
    """Write the run's tuned model, unless that is done."""
    subject, folder = phase.subject, phase.folder

    def open_student() -> "PreTrainedModel":
        # Our layers round nothing here. They bring the adapters, and the ways to split a layer.
        prepare(model := subject.source.open(), LayerSpec())
        return model

    def keep(model: "PreTrainedModel", history: History) -> None:
        _save(model, subject, folder.tuned)
        write_json(folder.tuning_record, {"format": FORMAT, "version": VERSION, **asdict(history)})

    if not phase.world.first(folder.tuning_record.is_file):
        model, history = phase.run(open_student)
        phase.world.first(lambda: keep(model, history))
    phase.world.first(lambda: shutil.rmtree(folder.tuning, ignore_errors=True))
    record = read_settings(folder.tuning_record, max_bytes=2**28)
    check_version(record, FORMAT, VERSION, folder.tuning_record)
    return History(record["losses"], record["held_out"], record["seconds"])


def _save(trained: "PreTrainedModel", subject: Subject, path: Path) -> None:
    """As an ordinary checkpoint, in the source's dtypes."""
    from transformers import GenerationConfig

    model, values, scratch = subject.source.open(), trained.state_dict(), Scratch()
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensor.data = scratch.keep(values[name].to(tensor.dtype))
    generation = getattr(model, "generation_config", None)
    with staged(path) as draft:
        if generation is not None:  # transformers refuses to save some that it loads
            model.generation_config = GenerationConfig()
        model.save_pretrained(draft, max_shard_size="2GB")
        if generation is not None:
            generation.to_json_file(draft / "generation_config.json")
        copy_files(side_files(model, subject.processor), draft)
        subject.processor.save_pretrained(draft)
        for file in draft.glob("*.safetensors"):  # safetensors makes them private
            shutil.copymode(draft / "config.json", file)
