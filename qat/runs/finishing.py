"""The end of a run: saving and exporting its model, and writing its metrics and its report."""

import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qat.config.settings import TrainSettings
from qat.config.subject import Subject
from qat.exporters import exporting
from qat.reports import reporting
from qat.reports.pages import write_run_page
from qat.runs.checks import export_name
from qat.runs.folder import METRICS
from qat.runs.phases import History
from qat.runs.reading import RunData
from qat.runs.stages import Stages
from qat.storage.saved import RUN_SUBFOLDER, save
from qat.storage.stores import widen
from qat.utils.devices import release_memory
from qat.utils.files import write_json

if TYPE_CHECKING:
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Finishing:
    settings: TrainSettings
    source: Subject
    """The model that the run began with. After tuning, the stages have another."""
    data: RunData
    stages: Stages
    histories: dict[str, History]

    def finish(self, model: "PreTrainedModel") -> dict[str, Any]:
        """Write all that a finished run holds, and return its metrics."""
        settings, stages, folder = self.settings, self.stages, self.stages.folder
        if settings.from_scratch:
            stages.freeze_inputs(model)
        history = self.histories["train"]
        if history.losses and not stages.judge("train", model, history.seconds):
            model = stages.open()
            widen(model)

        saved = folder.path / RUN_SUBFOLDER
        save(model, saved, tokenizer=stages.subject.processor)
        folder.write_held_out(self.data.splits.evaluation)
        release_memory()
        files = [saved]
        if settings.finetune:
            files.append(folder.tuned)
        if settings.export is not None:
            files.append(self._export(model, settings.export, saved))
            release_memory()

        metrics = self._metrics(model, files)
        sensitivity = None
        if not settings.from_scratch:
            sensitivity = reporting.optional(
                "each layer's sensitivity",
                lambda: reporting.sensitivity(model, stages.subject, self.data.splits),
            )
        write_run_page(folder.path / "report.html", settings.model, metrics, sensitivity)
        write_json(folder.path / METRICS, metrics)
        folder.tidy()
        return metrics

    def _export(self, model: "PreTrainedModel", target: str, saved: Path) -> Path:
        settings, stages = self.settings, self.stages
        result = stages.results[str(stages.current)]
        kl, general_kl = result.get("kl"), result.get("kl_own_text")
        if settings.data is None and settings.eval_data is None:
            kl = None  # It is the figure on general text.
        source = ""
        if not settings.from_scratch:
            source = settings.model
        path = stages.folder.path / export_name(target)
        exported = exporting.export(
            model,
            path,
            target,
            tokenizer=stages.subject.processor,
            overwrite=True,
            source=source,
            kl=kl,
            general_kl=general_kl,
            saved=saved,
            finetuned=settings.finetune,
            learned_labels=settings.learns,
        )
        logger.info("%s", exported)
        return path

    def _metrics(self, model: "PreTrainedModel", files: list[Path]) -> dict[str, Any]:
        settings, stages, learned = self.settings, self.stages, self.data.learned
        results = dict(stages.results)
        metrics: dict[str, Any] = {"format": "qat-metrics", "version": 1}
        metrics["trained"] = results[str(stages.current)]
        for name in ("source", "float", "rounded"):
            if name in results:
                metrics[name] = results.pop(name)
        tuning = None
        if settings.finetune:
            tuning = asdict(self.histories["tune"])
        generations = reporting.optional("generations", lambda: self._generations(model)) or []
        sample = None
        if generations:
            first = generations[0]
            sample = {"prompt": first["prompt"], "continuation": first["quantized"]}
        return metrics | {
            "stages": results,
            "losses": self.histories["train"].losses,
            "held_out": self.histories["train"].held_out,
            "tuning": tuning,
            "sample": sample,
            "generations": generations,
            "left_out": reporting.left_out(settings, stages.subject, learned),
            "about": reporting.about(settings, model, learned, files),
            "output": str(stages.folder.path),
        }

    def _generations(self, model: "PreTrainedModel") -> list[dict[str, str]]:
        models = {}
        if self.settings.finetune:
            models["source"] = self.source.model
        if not self.settings.from_scratch:
            models["float"] = self.stages.subject.model
        models["quantized"] = model
        return reporting.generations(models, self.stages.subject, self.data.splits)
