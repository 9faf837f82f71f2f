"""`--finetune`: the float model learns the data, and then takes the source's place in the run."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from qat.config.settings import TrainSettings
from qat.config.source import SourceModel
from qat.conversion.prepare import prepare
from qat.data.splits import Order, Splits
from qat.exporters.card import tuned_card
from qat.layers import LayerSpec
from qat.pipeline.placement import Placement
from qat.pipeline.running import run_stages
from qat.pipeline.stage import StageLog
from qat.runs.folder import RunFolder
from qat.runs.recovery import seal_tuned_model
from qat.storage.side_files import side_files, write_side_files
from qat.training.stage import Training
from qat.training.stopping import add_stop_tokens
from qat.utils.files import check_version, read_settings, write_json
from qat.utils.scratch import Scratch, spare_host_memory
from qat.utils.staging import staged

if TYPE_CHECKING:
    from transformers import PreTrainedModel

FORMAT, VERSION = "qat-tuning", 1
_GENERATION = "generation_config.json"


def learned_splits(settings: TrainSettings, splits: Splits) -> Splits:
    """Return the splits whose labels the run learns. Tuning learns the user's data, unmixed.

    What is held out of that only has to judge how well the tuned model is followed. So if other
    text gives the reported figures, tuning learns the held-out part too.
    """
    if settings.finetune:
        splits = splits.unmixed or splits
    if not (settings.finetune and settings.eval_data and settings.distils):
        return splits
    return replace(splits, order=Order(np.arange(len(splits.examples)), settings.seed))


def tune(
    stage: Training, source: SourceModel, splits: Splits, placement: Placement, folder: RunFolder
) -> StageLog:
    """Write the run's tuned model, unless that is done, and return how its loss went."""
    processes = placement.processes
    if not processes.on_rank_zero(folder.tuning_record.is_file):
        model = source.pretrained.open()
        # Our layers round nothing here. They bring the adapters, and the ways to split a layer.
        prepare(model, LayerSpec())
        results = run_stages(model, [stage], splits, placement)
        processes.on_rank_zero(lambda: _save(model, source, folder, results[0].log))
    return processes.on_rank_zero(lambda: _conclude(folder, splits.stop_tokens))


def _conclude(folder: RunFolder, stop_tokens: Sequence[int]) -> StageLog:
    """Complete the saved tuned model, remove tuning's checkpoints, and return its log."""
    _make_it_stop(folder.tuned, stop_tokens)
    shutil.rmtree(folder.tuning, ignore_errors=True)
    seal_tuned_model(folder)
    record = read_settings(folder.tuning_record, max_bytes=2**28)
    check_version(record, FORMAT, VERSION, folder.tuning_record)
    return StageLog({}, record["losses"], record["held_out"], record["seconds"])


def _save(
    trained: "PreTrainedModel", source: SourceModel, folder: RunFolder, log: StageLog
) -> None:
    """Write an ordinary checkpoint, in the source's dtypes and with its side files."""
    from transformers import GenerationConfig

    path = folder.tuned
    model = source.pretrained.open()
    values = trained.state_dict()
    scratch = Scratch(host_limit=spare_host_memory())
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensor.data = scratch.keep(values[name].to(tensor.dtype))
    if model.can_generate():  # Transformers refuses to save some configs that it loads.
        model.generation_config = GenerationConfig()
    with staged(path) as draft:
        model.save_pretrained(draft, max_shard_size="2GB")
        for name in ("config.json", _GENERATION):  # These are to be as the source has them.
            (draft / name).unlink(missing_ok=True)
        if model.can_generate():
            model.generation_config = trained.generation_config
        write_side_files(model, source.processor, draft)
        card = tuned_card(source.name, side_files(model, source.processor))
        (draft / "README.md").write_text(card, encoding="utf-8")
        for file in draft.glob("*.safetensors"):  # safetensors makes them private
            shutil.copymode(draft / "config.json", file)
    record = {"losses": log.losses, "held_out": log.held_out, "seconds": log.seconds}
    write_json(folder.tuning_record, {"format": FORMAT, "version": VERSION, **record})


def _make_it_stop(path: Path, tokens: Sequence[int]) -> None:
    """Add the tokens that end the data's answers to the tuned model's generation config."""
    from transformers import GenerationConfig

    if not (path / _GENERATION).is_file():
        return
    generation = GenerationConfig.from_pretrained(path)
    if add_stop_tokens(generation, tokens):
        with staged(path / _GENERATION) as draft:
            generation.to_json_file(draft)
