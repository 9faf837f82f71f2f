"""`qat calibrate`: measures a model, and writes sparsities, a ranking or a plan for `qat train`."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from qat.cli.parsing import parse, set_up_process
from qat.cli.replacing import check_replaceable
from qat.config.base import Location, Names, as_flags
from qat.config.settings import DataSettings
from qat.utils.tables import generic_name, table

if TYPE_CHECKING:
    from torch import nn

    from qat.utils.batches import Inputs

_FILE_FORMATS = {"sparsity": "qat-sparsity", "mixfp": "qat-ranking", "budget": "qat-plan"}
_DEFAULT_SPARSITY = 0.5
_SHOWN_LAYERS = 10


class CalibrateSettings(DataSettings):
    """Measure a model, and write a file for `qat train`: qat calibrate {sparsity,mixfp,budget}."""

    kind: Literal["sparsity", "mixfp", "budget"]
    """Per-layer sparsity; a ranking of layers by sensitivity; or the best plan within a budget."""
    target: float | None = None
    """The average sparsity; by default 0.5 for sparsity, and none for budget."""
    thresholds: bool = False
    """sparsity: write fixed thresholds in place of ratios."""
    weights: str = "mxfp4"
    """mixfp: the weights' format, or a preset."""
    inputs: str | None = None
    """mixfp: the inputs' format; by default the weights'."""
    formats: Names = ["int3g32", "int4g64", "int4g32", "int5g64", "int6g64", "int8"]
    """budget: the candidates, each WEIGHTS or WEIGHTS/INPUTS."""
    bits: float = 4.5
    """budget: the average bits of a weight."""
    output: Location | None = None
    """The JSON file; by default sparsity.json, plan.json or mix_fp/mixfp_err_{weights}.json."""
    overwrite: bool = False
    """Replace that file, if it is an earlier result of the same kind."""


def run(arguments: Sequence[str]) -> None:
    """Write the file, and print the `qat train` command that uses it."""
    settings = parse(CalibrateSettings, "calibrate", arguments, positional="kind")
    set_up_process()
    from qat.runs.reading import open_for_reading
    from qat.utils.scratch import scratch_near

    settings = _with_formats_of_preset(settings)
    _check_formats_and_target(settings)
    path = _output_path(settings)
    check_replaceable(path, settings.overwrite, _FILE_FORMATS[settings.kind])

    calibrate = {"sparsity": _sparsity, "mixfp": _mixfp, "budget": _budget}[settings.kind]
    with scratch_near(path):
        reader = open_for_reading(settings)
        batches = reader.split().calibration
        with reader.placement.whole(reader.source.model):
            file_settings = calibrate(settings, reader.source.model, batches, path)

    model_settings = {"model": settings.model}
    if settings.base_model is not None:
        model_settings["base_model"] = settings.base_model
    if settings.revision is not None:
        model_settings["revision"] = settings.revision
    command = shlex.join(["qat", "train", *as_flags(model_settings | file_settings)])
    print(f"Wrote {path}. Use it with: {command}")


def _with_formats_of_preset(settings: CalibrateSettings) -> CalibrateSettings:
    """Spell out the formats of the weights and the inputs, if `--weights` names a preset."""
    from qat.conversion.presets import PRESETS

    preset = PRESETS.get(settings.weights.lower())
    if preset is None:
        return settings
    inputs = settings.inputs or str(preset.input or "none")
    return settings.model_copy(update={"weights": str(preset.weight), "inputs": inputs})


def _check_formats_and_target(settings: CalibrateSettings) -> None:
    """Refuse bad values before the model is loaded. Each of these calls raises on one."""
    from qat.config.planning import spec_of
    from qat.methods.search import checked_candidates
    from qat.methods.sparsity import candidate_ratios
    from qat.qtypes import QType

    candidate_ratios(settings.target or 0.0)
    QType(settings.weights)
    QType(settings.inputs or "none")
    if settings.kind == "budget":
        checked_candidates([spec_of(text) for text in settings.formats], settings.bits)


def _output_path(settings: CalibrateSettings) -> Path:
    from qat.qtypes import QType

    if settings.output:
        return Path(settings.output)
    if settings.kind == "sparsity":
        return Path("sparsity.json")
    if settings.kind == "mixfp":
        return Path(f"mix_fp/mixfp_err_{QType(settings.weights)}.json")
    return Path("plan.json")


def _sparsity(
    settings: CalibrateSettings, model: "nn.Module", batches: "Sequence[Inputs]", path: Path
) -> dict[str, str]:
    """Write each layer's sparsity to `path`, and return the settings that use that file."""
    from qat.conversion.calibration_files import shapes_of, write_sparsity
    from qat.methods.sparsity import calibrate_sparsity, calibrate_thresholds

    target = settings.target
    if target is None:
        target = _DEFAULT_SPARSITY
    ratios = calibrate_sparsity(model, batches, target)
    thresholds = None
    if settings.thresholds:
        thresholds = calibrate_thresholds(model, batches, ratios)
    write_sparsity(
        path, ratios, thresholds, model=settings.model, shapes=shapes_of(model), target=target
    )

    ratios_by_kind: dict[str, list[float]] = {}
    for name, ratio in ratios.items():
        ratios_by_kind.setdefault(generic_name(name), []).append(ratio)
    rows = []
    for kind, values in ratios_by_kind.items():
        mean = sum(values) / len(values)
        rows.append([kind, f"{min(values):.2f}", f"{mean:.2f}", f"{max(values):.2f}"])
    print(table(("layer", "lowest", "mean", "highest"), rows))
    return {"sparsity": str(path)}


def _mixfp(
    settings: CalibrateSettings, model: "nn.Module", batches: "Sequence[Inputs]", path: Path
) -> dict[str, str]:
    """Write the layers' ranking to `path`, and return the settings that use that file."""
    from qat.conversion.calibration_files import shapes_of, write_ranking
    from qat.methods.search import calibrate_mixfp

    ranking = calibrate_mixfp(model, batches, settings.weights, settings.inputs)
    formats = {"weights": settings.weights, "inputs": settings.inputs or settings.weights}
    write_ranking(path, ranking, model=settings.model, shapes=shapes_of(model), **formats)
    rows = [(name, f"{kl:.2e}") for name, kl in reversed(ranking[-_SHOWN_LAYERS:])]
    print(table(("most sensitive", "estimated KL"), rows))
    return formats | {"ranking": str(path)}


def _budget(
    settings: CalibrateSettings, model: "nn.Module", batches: "Sequence[Inputs]", path: Path
) -> dict[str, str]:
    """Write the best plan within `--bits` to `path`, and return the settings that use that file."""
    from qat.config.planning import spec_of
    from qat.methods.search import search_plan

    candidates = [spec_of(text) for text in settings.formats]
    plan = search_plan(model, batches, candidates, settings.bits, sparsity=settings.target or 0.0)
    plan.save(path)
    counts = Counter(str(spec) for _, spec in plan.rules)
    rows = [(spec, str(count)) for spec, count in sorted(counts.items())]
    print(table(("spec", "layers"), rows))
    return {"plan": str(path)}
