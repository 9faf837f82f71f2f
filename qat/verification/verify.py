"""`qat verify`: an export in its runtimes, and in its files, against the model that was trained."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from qat.config.command_settings import VerifySettings
from qat.exporters.base import Tokenizer
from qat.pipeline.managed import placement_for_reading
from qat.pipeline.packing import packed_copy
from qat.storage.saved import open_saved
from qat.utils.devices import choose_device, release_memory
from qat.verification import finding
from qat.verification.inspection import Findings, inspect
from qat.verification.runtimes import LEAST_LIMIT, Answer, Runtime, choose_runtimes
from qat.verification.sample import Sample, make_sample
from qat.verification.scores import log_probs

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

_OTHER_VOCABULARY = "its vocabulary is not that of the trained model"


@dataclass(frozen=True)
class Verdict:
    """How an export did in one runtime. There are no figures if it did not run."""

    export: str
    runtime: str
    mismatch: str | None
    """All that is wrong with it, or None if it matches."""
    kl: float | None = None
    limit: float | None = None
    top1: float | None = None
    """The share of positions at which the likeliest token is the same."""
    same_tokens: bool | None = None
    same_weights: bool | None = None
    """Whether the files hold the trained tensors, bit for bit."""
    same_settings: bool | None = None
    """Whether they hold the trained model's configs, tokenizer, templates and processors."""
    absent: tuple[str, ...] = ()
    """What was not there to compare, and that an export can do without."""


@dataclass(frozen=True)
class _Case:
    """An export, with all that is needed to verify it."""

    export: Path
    target: str
    trained: "PreTrainedModel"
    tokenizer: Tokenizer
    sample: Sample
    runtimes: list[Runtime]


def verify(settings: VerifySettings) -> list[Verdict]:
    """Verify each export at `settings.path` in each of its runtimes that is installed."""
    # All that can be refused is refused here, before the first runtime starts.
    device = choose_device(settings.device)
    cases = _cases(settings, device)
    verdicts = []
    for case in cases:
        logger.info("Comparing the files of %s with the trained model.", case.export)
        packed = packed_copy(case.trained, placement_for_reading(device))
        findings = inspect(
            case.export, case.target, packed, case.tokenizer, settings.trust_remote_code
        )
        for runtime in case.runtimes:
            verdict = _run_and_compare(case, runtime, settings.max_kl)
            verdicts.append(_with_findings(verdict, findings))
    return verdicts


def _cases(settings: VerifySettings, device: torch.device) -> list[_Case]:
    models: dict[Path, PreTrainedModel] = {}
    cases = []
    for export, targets in finding.find_exports(Path(settings.path)).items():
        folder = finding.find_trained_model(export, settings.model)
        if folder not in models:
            models[folder] = open_saved(folder, None, True, settings.trust_remote_code)
        trained = models[folder]
        target = finding.likeliest_target(export, targets, trained)
        tokenizer = None
        if trained.main_input_name == "input_ids":
            tokenizer = finding.open_tokenizer(folder, export, settings)
        sample = make_sample(trained, tokenizer, settings.text, settings.tokens)
        runtimes = choose_runtimes(export, target, trained, settings, device)
        cases.append(_Case(export, target, trained, tokenizer, sample, runtimes))
    return cases


def _run_and_compare(case: _Case, runtime: Runtime, max_kl: float | None) -> Verdict:
    """Give the sample to the export in one runtime, and compare its logits and its tokens."""
    logger.info("Running %s in %s.", case.export, runtime.name)
    verdict = Verdict(str(case.export), runtime.name, mismatch=None)
    release_memory()
    try:
        answer = runtime.run(case.export, case.trained, case.sample)
    except ValueError as error:
        return replace(verdict, mismatch=f"it does not run: {error}")
    if not answer.media and max(answer.ids) >= case.trained.get_input_embeddings().num_embeddings:
        return replace(verdict, mismatch=_OTHER_VOCABULARY)

    expected, limit = _expectation(case.trained, runtime, answer, max_kl)
    if not answer.scores.has_vocabulary_of(expected):
        return replace(verdict, mismatch=_OTHER_VOCABULARY)
    kl = answer.scores.kl(expected)
    if not math.isfinite(kl):
        return replace(verdict, mismatch="its logits are not finite")

    faults = []
    if kl > limit:
        faults.append("the KL is over the limit")
    same_tokens = None
    if case.tokenizer is not None and answer.probe_ids is not None:
        expected_ids = case.tokenizer(case.sample.probe).input_ids
        same_tokens = answer.probe_ids == expected_ids
        if not same_tokens:
            faults.append(_token_difference(case.tokenizer, answer.probe_ids, expected_ids))
    return replace(
        verdict,
        mismatch="; ".join(faults) or None,
        kl=kl,
        limit=limit,
        top1=answer.scores.agreement(expected),
        same_tokens=same_tokens,
    )


@torch.no_grad()
def _expectation(
    trained: "PreTrainedModel", runtime: Runtime, answer: Answer, max_kl: float | None
) -> tuple[torch.Tensor, float]:
    """Return the trained model's log-probabilities for what the runtime read, and the limit."""
    device = runtime.device
    with placement_for_reading(device).whole(trained):
        expected = log_probs(trained, answer.ids, device, answer.media)
        if max_kl is not None:
            return expected, max_kl
        if answer.in_fp32:
            return expected, LEAST_LIMIT
        return expected, runtime.limit(trained, answer.ids, expected, answer.media)


def _token_difference(
    tokenizer: "PreTrainedTokenizerBase", actual: list[int], expected: list[int]
) -> str:
    """Describe the first few tokens from where a runtime's differ from the expected ones."""
    start = 0
    while start < min(len(actual), len(expected)) and actual[start] == expected[start]:
        start += 1
    shown = slice(start, start + 3)
    text = tokenizer.decode(expected[shown])
    return f"it reads {text!r} as {actual[shown]}, not as {expected[shown]}"


def _with_findings(verdict: Verdict, findings: Findings) -> Verdict:
    """Add what the comparison of the files has found to a runtime's verdict."""
    faults = filter(None, [verdict.mismatch, *findings.weights, *findings.settings])
    return replace(
        verdict,
        mismatch="; ".join(faults) or None,
        same_weights=not findings.weights,
        same_settings=not findings.settings,
        absent=tuple(findings.absent),
    )
