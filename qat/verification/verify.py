"""`qat verify`: an export in its runtimes, against the model that was trained."""

import logging
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import nn

from qat.config.settings import VerifySettings
from qat.exporters import EXPORTERS, unrecorded
from qat.exporters.base import Tokenizer
from qat.exporters.exporting import exporter_for
from qat.exporters.record import (
    files_in,
    has_tokenizer,
    read_record,
    remembered_model,
)
from qat.storage.known_files import TOKENIZER
from qat.storage.pretrained import load_processor
from qat.storage.saved import RUN_SUBFOLDER, is_saved, model_folder, open_saved
from qat.storage.stores import FileStore
from qat.utils.devices import choose_device, free_memory, release_memory
from qat.utils.files import PathLike
from qat.verification.inspection import Findings, inspect
from qat.verification.runtimes import LEAST_LIMIT, RUNTIMES, Runtime, Sample, log_probs

if TYPE_CHECKING:
    from transformers import PreTrainedModel


logger = logging.getLogger(__name__)

_TEXT = """The ferry left at 6:45, ten minutes late, with 212 passengers and a piano on board. \
"We'll make it up past the lighthouse," said the captain, who didn't believe it herself. By noon \
the fog had lifted, and the café on the upper deck had sold its last crêpe for €3.50.

def median(values):
    ordered = sorted(values)
    middle = len(ordered) // 2
    if len(ordered) % 2 == 1:
        return ordered[middle]
    return (ordered[middle - 1] + ordered[middle]) / 2

Die Brücke wurde 1987 gebaut. 今天的天气很好。\tWater expands as it freezes, which is why ice \
floats and why pipes burst in winter. A lake therefore freezes from the top down, and the fish \
below it live until spring.
"""


@dataclass(frozen=True)
class Verdict:
    """An export in one runtime. There are no figures if it did not run."""

    export: str
    runtime: str
    mismatch: str | None
    kl: float | None = None
    limit: float | None = None
    top1: float | None = None
    same_tokens: bool | None = None
    same_weights: bool | None = None
    """Whether the files hold the trained tensors, bit for bit."""
    same_settings: bool | None = None
    """Whether they hold the trained model's configs, tokenizer, templates and processors."""
    absent: tuple[str, ...] = ()
    """What was not there to compare, and that an export can do without."""


def verify(settings: VerifySettings) -> list[Verdict]:
    """Everything that can be refused is, before the first runtime starts."""
    device = choose_device(settings.device)
    models: dict[Path, nn.Module] = {}
    work = []
    for path, targets in _exports(Path(settings.path)).items():
        folder = _trained_model(path, settings.model)
        if folder not in models:
            models[folder] = open_saved(folder, None, True, settings.trust_remote_code)
        trained = _Trained(models[folder], folder, path, settings, device)
        target = _likeliest_target(path, targets, trained.model)
        runtimes = _runtimes(path, target, trained.model, settings, device)
        work.append((path, target, trained, runtimes))
    verdicts = []
    for path, target, trained, runtimes in work:
        logger.info("Comparing the files of %s with the trained model.", path)
        findings = inspect(
            path, target, trained.model, trained.tokenizer, settings.trust_remote_code
        )
        for runtime in runtimes:
            verdicts.append(_with_findings(trained.compare(path, runtime), findings))
    return verdicts


def _with_findings(verdict: Verdict, findings: Findings) -> Verdict:
    faults = filter(None, [verdict.mismatch, *findings.weights, *findings.settings])
    return replace(
        verdict,
        mismatch="; ".join(faults) or None,
        same_weights=not findings.weights,
        same_settings=not findings.settings,
        absent=tuple(findings.absent),
    )


class _Trained:
    """The model that an export was made from, with its tokenizer and the sample that both read."""

    def __init__(
        self,
        model: nn.Module,
        folder: Path,
        export: Path,
        settings: VerifySettings,
        device: torch.device,
    ) -> None:
        self.settings, self.device = settings, device
        self.model = cast(Any, model)
        if self.model.main_input_name != "input_ids" or self.model.get_output_embeddings() is None:
            kind = type(self.model).__name__
            raise ValueError(f"qat verify is for models that read and predict tokens, not {kind}")
        self.store = FileStore(device, free_memory(device))
        self.tokenizer = self._tokenizer(folder, export)
        self.sample = self._sample()

    def compare(self, path: Path, runtime: Runtime) -> Verdict:
        logger.info("Running %s in %s.", path, runtime.name)
        verdict = partial(Verdict, str(path), runtime.name)
        release_memory()
        try:
            answer = runtime.run(path, self.model, self.sample)
        except ValueError as error:
            return verdict(f"it does not run: {error}")
        size = self.model.get_input_embeddings().num_embeddings
        if max(answer.ids) >= size:
            return verdict("its vocabulary is not that of the trained model")
        with torch.no_grad(), self.store.running(self.model):
            ours, limit = log_probs(self.model, answer.ids, self.device), self.settings.max_kl
            if limit is None:
                limit = (
                    LEAST_LIMIT if answer.in_fp32 else runtime.limit(self.model, answer.ids, ours)
                )
        if not answer.scores.fit(ours):
            return verdict("its vocabulary is not that of the trained model")
        if not math.isfinite(kl := answer.scores.kl(ours)):
            return verdict("its logits are not finite")

        same, faults = None, ["the KL is over the limit"] * (kl > limit)
        if self.tokenizer is not None and answer.tokens is not None:
            expected = self.tokenizer(self.sample.probe).input_ids
            if not (same := answer.tokens == expected):
                faults.append(self._parting(expected, answer.tokens))
        return verdict("; ".join(faults) or None, kl, limit, answer.scores.agreement(ours), same)

    def _tokenizer(self, folder: Path, export: Path) -> Tokenizer:
        """Open the tokenizer to compare the export's with. It is None only if neither has one."""
        if self.settings.tokenizer is not None:
            place = self.settings.tokenizer
        elif has_tokenizer(files_in(folder)):
            place = str(folder)
        elif _has_intact_tokenizer(export):  # It was given to the export alone.
            place = str(export)
        elif export.is_file() or has_tokenizer(files_in(export)) or self.settings.text:
            raise ValueError(
                f"{folder} has no tokenizer to compare that of {export} with; name it with "
                "--tokenizer"
            )
        else:
            return None
        return load_processor(place, "AutoTokenizer", self.settings.trust_remote_code)

    def _sample(self) -> Sample:
        config, file = self.model.config.get_text_config(), self.settings.text
        room = min(self.settings.tokens, getattr(config, "max_position_embeddings", 2**31) - 2)
        if self.tokenizer is None:
            seeded = torch.Generator().manual_seed(0)
            return Sample(torch.randint(config.vocab_size, (room,), generator=seeded).tolist())
        text = _TEXT if file is None else _beginning(Path(file), 16 * room)
        while text and len(self.tokenizer(text).input_ids) > room:
            text = text[: len(text) * 15 // 16]
        if len(ids := self.tokenizer(text).input_ids) < 2:
            raise ValueError("the text has fewer than two tokens; see --text and --tokens")
        special = self.tokenizer.all_special_tokens[:8]
        return Sample(ids, text, text + "".join(f"{token}One {token} two\n" for token in special))

    def _parting(self, ours: list[int], theirs: list[int]) -> str:
        assert self.tokenizer is not None
        pairs = enumerate(zip(ours, theirs, strict=False))
        at = next((i for i, (a, b) in pairs if a != b), min(len(ours), len(theirs)))
        text = self.tokenizer.decode(ours[at : at + 3])
        return f"it reads {text!r} as {theirs[at : at + 3]}, not as {ours[at : at + 3]}"


def _exports(path: Path) -> dict[Path, list[str]]:
    """Find the exports at `path`, each with the targets that it may have been written for."""
    if not path.exists():
        raise ValueError(f"there is no {path}")
    if _targets(path):
        return {path: _targets(path)}
    exports = {}
    if is_saved(path):
        for inner in sorted(path.iterdir()):
            targets = _targets(inner)
            if (
                not targets and inner.name in EXPORTERS.names
            ):  # The run's own, damaged beyond recognition.
                targets = [inner.name]
            if targets:
                exports[inner] = targets
    if not exports:
        raise ValueError(f"{path} is no export, nor a run's folder with one; see qat export")
    return exports


def _targets(path: Path) -> list[str]:
    if path.is_file():
        with path.open("rb") as file:
            if file.read(4) == b"GGUF" or path.suffix == ".gguf":
                return ["gguf"]
        return []
    record = read_record(path)
    if record is not None:
        return [record.target]
    if unrecorded.has_packed_manifest(path):
        return ["packed"]
    if unrecorded.quant_method(path) == "compressed-tensors":
        return ["compressed-tensors", "vllm"]
    return []


@torch.no_grad()
def _likeliest_target(path: Path, targets: list[str], model: nn.Module) -> str:
    """Without a record, tell two targets of one layout apart by which of them reads back."""
    targets = [target for target in targets if not exporter_for(target).unheld(model)] or targets
    for target in targets[:-1]:
        with suppress(Exception):  # Each library has its own, for a damaged file.
            exporter_for(target).verify(model, path)
            return target
    return targets[-1]


def _has_intact_tokenizer(export: Path) -> bool:
    """Tell whether the export has a tokenizer that its record shows to be unchanged."""
    record = read_record(export)
    if record is None or not has_tokenizer(record.files):
        return False
    names = filter(TOKENIZER.fullmatch, {*record.files, *files_in(export)})
    return all(record.is_intact(export, name) for name in names)


def _trained_model(export: Path, named: str | None) -> Path:
    """Find the model that the export was made from. A packed export cannot vouch for itself."""
    candidates: list[PathLike | None] = [named]
    if named is None:
        beside = export.resolve().with_name(RUN_SUBFOLDER)
        candidates = [remembered_model(export), unrecorded.carded_model(export), beside]
    for candidate in filter(None, candidates):
        if named is None and not is_saved(candidate):
            continue
        folder = model_folder(candidate).resolve()
        if folder != export.resolve():
            return folder
    raise ValueError(f"name the model that {export} was made from with --model")


def _runtimes(
    path: Path,
    target: str,
    model: "PreTrainedModel",
    settings: VerifySettings,
    device: torch.device,
) -> list[Runtime]:
    """Those that are installed, of the ones that should compute what was trained."""
    exporter: Any = exporter_for(target)
    reasons: dict[str, str | None] = {"transformers": None}
    if target == "gguf":
        reasons = {"llama.cpp": None}
    elif target in ("compressed-tensors", "vllm"):
        reasons = exporter.runtimes(model)
    if settings.runtime is not None:
        if settings.runtime not in reasons:
            raise ValueError(f"{settings.runtime} does not open {path}; {min(reasons)} does")
        reasons = {settings.runtime: None}
    found, left = [], []
    for name, reason in reasons.items():
        runtime = RUNTIMES[name](device, settings.trust_remote_code, settings.vllm_python)
        if reason is not None:
            left.append(f"it is not for {name}, where {reason}")
        elif (way_out := runtime.absence()) is not None:
            left.insert(0, f"{name} is not installed; {way_out}")
        else:
            found.append(runtime)
    if not found:
        raise ValueError(f"nothing here runs {path}: {'. And '.join(left)}")
    for line in left:
        logger.info("Passed over for %s: %s.", path, line)
    return found


def _beginning(path: Path, characters: int) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(characters)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None
