"""`--finetune`: the float model learns the data, and then takes the source's place in the run."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from qat.config.settings import TrainSettings
from qat.config.subject import Subject
from qat.conversion.prepare import prepare
from qat.data.splits import Order, Splits
from qat.exporters.card import tuned_card
from qat.layers import LayerSpec
from qat.runs.phases import History, Phase
from qat.storage.side_files import side_files, write_side_files
from qat.training.stopping import add_stop_tokens
from qat.utils.files import check_version, read_settings, staged, write_json
from qat.utils.scratch import Scratch

if TYPE_CHECKING:
    from transformers import PreTrainedModel

FORMAT, VERSION = "qat-tuning", 1
_GENERATION = "generation_config.json"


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
        model = subject.source.open()
        prepare(model, LayerSpec())
        return model

    def keep(model: "PreTrainedModel", history: History) -> None:
        _save(model, subject, folder.tuned)
        write_json(folder.tuning_record, {"format": FORMAT, "version": VERSION, **asdict(history)})

    if not phase.world.on_rank_zero(folder.tuning_record.is_file):
        model, history = phase.run(open_student)
        phase.world.on_rank_zero(lambda: keep(model, history))
    phase.world.on_rank_zero(lambda: _make_it_stop(folder.tuned, phase.splits.stop_tokens))
    phase.world.on_rank_zero(lambda: shutil.rmtree(folder.tuning, ignore_errors=True))
    record = read_settings(folder.tuning_record, max_bytes=2**28)
    check_version(record, FORMAT, VERSION, folder.tuning_record)
    return History(record["losses"], record["held_out"], record["seconds"])


def _save(trained: "PreTrainedModel", subject: Subject, path: Path) -> None:
    """Write an ordinary checkpoint, in the source's dtypes and with its side files."""
    from transformers import GenerationConfig

    model, values, scratch = subject.source.open(), trained.state_dict(), Scratch()
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensor.data = scratch.keep(values[name].to(tensor.dtype))
    if model.can_generate():  # transformers refuses to save some that it loads
        model.generation_config = GenerationConfig()
    with staged(path) as draft:
        model.save_pretrained(draft, max_shard_size="2GB")
        for name in ("config.json", _GENERATION):  # these are to be as the source has them
            (draft / name).unlink(missing_ok=True)
        if model.can_generate():
            model.generation_config = trained.generation_config
        write_side_files(model, subject.processor, draft)
        card = tuned_card(subject.settings.model, side_files(model, subject.processor))
        (draft / "README.md").write_text(card, encoding="utf-8")
        for file in draft.glob("*.safetensors"):  # safetensors makes them private
            shutil.copymode(draft / "config.json", file)


def _make_it_stop(path: Path, tokens: Sequence[int]) -> None:
    """A stopped run may hold a tuned model that an earlier release wrote without these tokens."""
    from transformers import GenerationConfig

    if not (path / _GENERATION).is_file():
        return
    generation = GenerationConfig.from_pretrained(path)
    if add_stop_tokens(generation, tokens):
        with staged(path / _GENERATION) as draft:
            generation.to_json_file(draft)
