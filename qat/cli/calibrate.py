"""`qat calibrate`."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from qat.cli.parsing import parse, set_up_process
from qat.cli.replacing import check_replaceable
from qat.config.settings import DataSettings, Location, Names, as_flags
from qat.utils.tables import table

if TYPE_CHECKING:
    from torch import nn

    from qat.utils.batches import Inputs

_FORMATS = {"sparsity": "qat-sparsity", "mixfp": "qat-ranking", "budget": "qat-plan"}


class CalibrateSettings(DataSettings):
    """Measure a model, and write a file for `qat train`: qat calibrate {sparsity,mixfp,budget}."""

    kind: Literal["sparsity", "mixfp", "budget"]
    """Per-layer sparsity; a ranking of layers by sensitivity; or the best plan within a budget."""
    target: float | None = None
    """The average sparsity; by default 0.5 for sparsity, and none for budget."""
    thresholds: bool = False
    """sparsity: write fixed thresholds in place of ratios."""
    weights: str = "mxfp4"
    """mixfp: the weights' format."""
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
    settings = parse(CalibrateSettings, "calibrate", arguments, positional="kind")
    set_up_process()
    from qat.config.planning import spec_of
    from qat.methods.search import checked_candidates
    from qat.methods.sparsity import candidate_ratios
    from qat.qtypes import QType
    from qat.runs.reading import open_for_reading
    from qat.utils.scratch import scratch_near

    candidate_ratios(settings.target or 0.0)
    weights, _ = QType(settings.weights), QType(settings.inputs or "none")
    if settings.kind == "budget":
        checked_candidates([spec_of(text) for text in settings.formats], settings.bits)
    usual = {"sparsity": "sparsity.json", "mixfp": f"mix_fp/mixfp_err_{weights}.json"}
    path = Path(settings.output or usual.get(settings.kind, "plan.json"))
    check_replaceable(path, settings.overwrite, _FORMATS[settings.kind])

    work = {"sparsity": _sparsity, "mixfp": _mixfp, "budget": _budget}[settings.kind]
    with scratch_near(path):
        reader = open_for_reading(settings)
        batches = reader.split().calibration
        with reader.placement.whole(reader.source.model):
            flag = work(settings, reader.source.model, batches, path)
    model = {"model": settings.model}
    if settings.revision is not None:
        model["revision"] = settings.revision
    command = shlex.join(["qat", "train", *as_flags(model), *flag.split(), str(path)])
    print(f"Wrote {path}. Use it with: {command}")


def _sparsity(
    settings: CalibrateSettings, model: "nn.Module", batches: "Sequence[Inputs]", path: Path
) -> str:
    from qat.conversion.calibration_files import shapes_of, write_sparsity
    from qat.methods.sparsity import calibrate_sparsity, calibrate_thresholds
    from qat.utils.tables import generic_name

    target = 0.5 if settings.target is None else settings.target
    ratios = calibrate_sparsity(model, batches, target)
    thresholds = calibrate_thresholds(model, batches, ratios) if settings.thresholds else None
    write_sparsity(
        path, ratios, thresholds, model=settings.model, shapes=shapes_of(model), target=target
    )
    kinds: dict[str, list[float]] = {}
    for name, ratio in ratios.items():
        kinds.setdefault(generic_name(name), []).append(ratio)
    rows = [[n, *(f"{v:.2f}" for v in (min(r), sum(r) / len(r), max(r)))] for n, r in kinds.items()]
    print(table(("layer", "lowest", "mean", "highest"), rows))
    return "--sparsity"


def _mixfp(
    settings: CalibrateSettings, model: "nn.Module", batches: "Sequence[Inputs]", path: Path
) -> str:
    from qat.conversion.calibration_files import shapes_of, write_ranking
    from qat.methods.search import calibrate_mixfp

    ranking = calibrate_mixfp(model, batches, settings.weights, settings.inputs)
    formats = {"weights": settings.weights, "inputs": settings.inputs or settings.weights}
    write_ranking(path, ranking, model=settings.model, shapes=shapes_of(model), **formats)
    print(table(("most sensitive", "estimated KL"), [(n, f"{e:.2e}") for n, e in ranking[:-11:-1]]))
    return f"--weights {formats['weights']} --inputs {formats['inputs']} --ranking"


def _budget(
    settings: CalibrateSettings, model: "nn.Module", batches: "Sequence[Inputs]", path: Path
) -> str:
    from qat.config.planning import spec_of
    from qat.methods.search import search_plan

    candidates = [spec_of(text) for text in settings.formats]
    plan = search_plan(model, batches, candidates, settings.bits, sparsity=settings.target or 0.0)
    plan.save(path)
    counts = Counter(str(spec) for _, spec in plan.rules)
    print(table(("spec", "layers"), [(spec, str(n)) for spec, n in sorted(counts.items())]))
    return "--plan"
