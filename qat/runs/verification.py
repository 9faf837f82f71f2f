"""`qat verify`: an export in its runtimes, against the model that was trained."""

import logging
import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch

from qat.exporters.base import Tokenizer
from qat.exporters.card import recorded_format, recorded_model
from qat.exporters.exporting import exporter_for, is_export
from qat.runs.runtimes import LEAST_LIMIT, RUNTIMES, Runtime, Sample, log_probs
from qat.runs.settings import VerifySettings
from qat.storage.pretrained import load_processor
from qat.storage.saved import MANIFEST, RUN_SUBFOLDER, is_saved, model_folder, open_saved
from qat.storage.stores import FileStore
from qat.utils.devices import choose_device, free_memory, release_memory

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
    """Whether the file holds the trained ones, bit for bit. Without its card that is not asked."""


def verify(settings: VerifySettings) -> list[Verdict]:
    """Everything that can be refused is, before the first runtime starts."""
    device, given = choose_device(settings.device), Path(settings.path)
    exports = _exports(given)
    saved = {path: _trained_model(path, settings.model) for path in exports}
    trained = {
        folder: _Trained(folder, settings, device) for folder in dict.fromkeys(saved.values())
    }
    work = [
        (trained[saved[path]], path, runtime)
        for path in exports
        for runtime in _runtimes(path, trained[saved[path]].model, settings, device)
    ]
    carded = [path for path in exports if recorded_format(path)]
    faults = {path: trained[saved[path]].read_back(path) for path in carded}
    verdicts = []
    for model, path, runtime in work:
        found = model.compare(path, runtime)
        if path in faults:
            mismatch = "; ".join(filter(None, (found.mismatch, faults[path]))) or None
            found = replace(found, mismatch=mismatch, same_weights=faults[path] is None)
        verdicts.append(found)
    return verdicts


class _Trained:
    def __init__(self, folder: Path, settings: VerifySettings, device: torch.device) -> None:
        self.settings, self.device = settings, device
        self.model = cast(Any, open_saved(folder, None, True, settings.trust_remote_code))
        if self.model.main_input_name != "input_ids" or self.model.get_output_embeddings() is None:
            kind = type(self.model).__name__
            raise ValueError(f"qat verify is for models that read and predict tokens, not {kind}")
        self.store = FileStore(device, free_memory(device))
        self.tokenizer = self._tokenizer(folder)
        self.sample = self._sample()

    @torch.no_grad()
    def read_back(self, path: Path) -> str | None:
        """The first tensor that differs. Quantized inputs hide small faults from the KL."""
        try:
            exporter_for(str(_format(path))).verify(self.model, path)
        except KeyError as error:
            return f"the file lacks {error}"
        except Exception as error:  # each library has its own, for a damaged file
            return str(error).partition("\n")[0] or type(error).__name__
        return None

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

    def _tokenizer(self, folder: Path) -> Tokenizer:
        named, trusted = self.settings.tokenizer, self.settings.trust_remote_code
        try:
            return load_processor(named or str(folder), "AutoTokenizer", trusted)
        except ValueError as error:
            if named or self.settings.text:
                raise
            logger.warning("Reading random tokens: %s", error)
            return None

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


def _exports(path: Path) -> list[Path]:
    if not path.exists():
        raise ValueError(f"there is no {path}")
    if _format(path):
        return [path]
    inside = sorted(path.iterdir()) if is_saved(path) else []
    if found := [own for own in inside if _format(own)]:
        return found
    raise ValueError(f"{path} is no export, nor a run's folder with one; see qat export")


def _format(path: Path) -> str | None:
    if path.is_file():
        with path.open("rb") as file:
            return "gguf" if file.read(4) == b"GGUF" else None
    if not is_export(path):
        return None
    if (path / MANIFEST).is_file():
        return "packed"
    return "vllm" if recorded_format(path) == "vllm" else "compressed-tensors"


def _trained_model(export: Path, named: str | None) -> Path:
    beside = export.resolve().with_name(RUN_SUBFOLDER)
    found = named or recorded_model(export) or (is_saved(beside) and beside)
    if not found:
        raise ValueError(f"name the model that {export} was made from with --model")
    return model_folder(found).resolve()


def _runtimes(
    path: Path, model: "PreTrainedModel", settings: VerifySettings, device: torch.device
) -> list[Runtime]:
    """Those that are installed, of the ones that should compute what was trained."""
    format: Any = _format(path)
    reasons: dict[str, str | None] = {"llama.cpp" if format == "gguf" else "transformers": None}
    exporter: Any = exporter_for(format)
    if format in ("compressed-tensors", "vllm"):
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
