"""All the data of a run, and the second step of its config, which needs that data."""

from collections.abc import Sequence
from dataclasses import dataclass

from qat.config.machine import Machine
from qat.config.resolve import RunConfig, resolve_epochs, resolve_plan
from qat.config.sizing import Sizing
from qat.config.source import SourceModel
from qat.conversion.plan import Plan, resolve
from qat.data.splits import Splits
from qat.layers import LayerSpec
from qat.pipeline.managed import Managed
from qat.reports.reporting import affordable_tokens, optional
from qat.runs import inputs
from qat.runs.checks import check_first_batch
from qat.runs.folder import RunFolder
from qat.runs.reading import ANSWERS, STEPS_FOR_ALL_DATA, DataReader, limit_heap
from qat.runs.sharing import shared
from qat.runs.tuning import learned_splits
from qat.runs.writers import Writers
from qat.training.world import World
from qat.utils.batches import Inputs
from qat.utils.checksums import seal, unseal
from qat.utils.tensors import read_tensors, write_tensors

_GENERAL_LENGTH = 128
_GENERAL_TOKENS = 1024


@dataclass(frozen=True)
class RunData:
    """The batches of a run, by their use."""

    splits: Splits
    """What the stages read."""
    learned: Splits
    """What tuning reads, with `--finetune`."""
    retained: Splits | None
    """The model's own text, with `--retain`."""
    general: Sequence[Inputs]
    """Held-out text of many kinds that the model wrote."""


def load_data(
    config: RunConfig,
    source: SourceModel,
    machine: Machine,
    placement: Managed,
    folder: RunFolder,
    world: World,
) -> tuple[RunConfig, RunData]:
    """Read the data on rank 0, and give every process the data and the final config.

    All processes share the text that the model writes. The run is recorded in its folder only once
    all that can be refused has been checked.
    """
    data = None
    writers = Writers(source, placement, config.data, world)

    def read() -> RunConfig:
        nonlocal data
        final, data = _read(config, source, machine, placement, folder, writers)
        return final

    final = writers.on_rank_zero(read)
    limit_heap(placement, source.model)  # Rank 0's reader has done so for that process alone.
    steps = max((each.options.steps for each in final.training_configs), default=0)
    max_rows = steps * final.settings.batch_size
    local_objects = {"model": source.model, "processor": source.processor, "task": source.task}
    return final, shared(data, world, folder.work / "shared", local_objects, max_rows)


def _read(
    config: RunConfig,
    source: SourceModel,
    machine: Machine,
    placement: Managed,
    folder: RunFolder,
    writers: Writers,
) -> tuple[RunConfig, RunData]:
    """Read and check the data, resolve the settings that need it, and record the run."""
    settings = config.settings
    # Sampled text is stored with the run, since another machine would sample other text.
    stored = {}
    if folder.samples.is_file():
        stored = read_tensors(folder.samples)
    reader = DataReader(source, placement, config.data, stored, writers)
    steps = settings.steps
    if settings.epochs:
        steps = STEPS_FOR_ALL_DATA
    elif settings.finetune:
        steps = max(settings.steps, settings.qat_steps)
    # A run that an earlier release began has read its prompts as text.
    may_answer = ANSWERS in stored or not stored
    splits = reader.split(settings.batch_size, steps, may_answer)
    learned = learned_splits(settings, splits)

    config = resolve_epochs(config, source, machine, learned.order.size)
    digests = inputs.check_contents(config.settings, source, splits, folder)
    check_first_batch(config, source, placement, splits.small_calibration[0])
    plan = None
    if settings.target_size is not None:
        plan = _search_plan(config, source, placement, splits, folder)
        config = resolve_plan(config, source, machine, plan)

    retained = None
    if settings.retain:
        longest = max(config.training_configs, key=lambda each: each.options.steps)
        retained = reader.own_text(longest.retained_rows, longest.options.steps)
        general = retained.validation
    elif settings.data is None:
        general = splits.validation
    else:
        general = splits.synthetic_validation or _general_text(config, reader)

    assert config.data.today is not None
    folder.update(
        settings=config.settings.record(),
        started=config.data.today.isoformat(),
        inputs=inputs.describe_inputs(config.settings, source, folder),
        **digests,
    )
    if reader.written.keys() != stored.keys():
        unseal(folder.samples)  # After a kill, the old checksum would condemn the new file.
        write_tensors(folder.samples, reader.written)
        seal(folder.samples)
    if isinstance(plan, Plan):
        plan.save(folder.plan)
        seal(folder.plan)
    return config, RunData(splits, learned, retained, general)


def _search_plan(
    config: RunConfig, source: SourceModel, placement: Managed, splits: Splits, folder: RunFolder
) -> Plan | LayerSpec:
    """Return the formats that fit `--target-size` best. A resumed run keeps those that it had."""
    if folder.plan.is_file():
        return resolve(folder.plan)
    return Sizing(config.settings, source).search(placement, splits.small_calibration)


def _general_text(config: RunConfig, reader: DataReader) -> list[Inputs]:
    """Return a few short rows for the KL on general text, and add them to `reader.written`.

    A model that the device does not hold samples none, since each token would upload it again.
    """
    settings = config.settings
    model = reader.source.model
    samples = reader.written
    if reader.source.task.needs_data or settings.from_scratch:
        return []
    if "general" not in samples and reader.placement.holds(model):
        length = min(_GENERAL_LENGTH, settings.seq_len, affordable_tokens(model, reader.placement))
        tokens = min(_GENERAL_TOKENS, settings.eval_windows * settings.seq_len)
        rows = max(tokens // length, 2)
        sampled = optional("the KL on general text", lambda: reader.sample(rows, length))
        if sampled is not None:
            samples["general"] = sampled
    return [{"input_ids": row[None].clone()} for row in samples.get("general", ())]
