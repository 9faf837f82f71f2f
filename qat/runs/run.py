"""One run, from its settings to a saved model and `metrics.json`."""

import gc
import logging
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from qat.methods.sensitivity import Harm, linear_layers, measure_harm
from qat.conversion.modes import evaluating
from qat.conversion.modes import quantized_layers
from qat.conversion.prepare import report
from qat.conversion.modes import set_fastforward
from qat.data.text import Text, check_sources, read_text
from qat.exporters import exporting
from qat.utils.files import read_settings, staged, write_json
from qat.layers import apex
from qat.runs.pages import write_run_page
from qat.runs.planning import Planning
from qat.fusion.policies import unfuse
from qat.storage.pretrained import load_float, longest_sequence, tokenizer_for
from qat.conversion.probing import check_quantizers_run
from qat.runs.settings import TrainSettings
from qat.methods.adapters import merge_adapters
from qat.storage.saved import RUN_SUBFOLDER
from qat.storage.saved import open_saved
from qat.utils.tensors import read_tensors
from qat.storage.saved import save
from qat.storage.skeleton import skeleton
from qat.training.checkpoints import Checkpoints
from qat.runs.folder import METRICS, RunFolder, settle
from qat.training.loop import Loop, make_trainable
from qat.storage.stores import spill
from qat.training.pipeline import check_pipeline
from qat.runs.stages import Recovery
from qat.training.tensor_parallel import check_split
from qat.training.world import World, fsdp_options, precision_of

logger = logging.getLogger(__name__)

_SAMPLES = "samples.safetensors"


def train(**settings: Any) -> dict[str, Any]:
    """The run of `qat train`, with its flags as keywords. Returns what `metrics.json` holds."""
    return Run(TrainSettings.checked(settings)).execute()


class Run:
    """The first process prepares and finishes the model alone; all of them train it."""

    def __init__(self, settings: TrainSettings) -> None:
        self.world = world = World(settings.parallel, settings.tp_size, settings.log_with)
        settings = world.first(lambda: settle(settings))
        precision = precision_of(settings.mixed_precision, world.device)
        self.settings = settings.model_copy(update={"mixed_precision": precision})
        self.folder = RunFolder(str(settings.output))
        self.checkpoints = Checkpoints(self.folder.work, world)
        if precision == "fp16" and world.splits_model:
            raise ValueError(f"{world.mode} needs --mixed-precision bf16 or no")
        if settings.backend == "apex":
            apex.chosen("apex", world.device)
        if settings.export is not None:
            exporting.target_of(settings.export)
        fsdp_options()
        check_sources(settings)
        self.planning = Planning(settings)

    def execute(self) -> dict[str, Any]:
        world = self.world
        if self.settings.resume and (self.folder.path / METRICS).is_file():
            logger.info("%s has finished already.", self.folder.path)
            return read_settings(self.folder.path / METRICS, 2**28)
        try:
            start = world.first(self._prepare)
            losses, seconds = self._train(start)
            return world.first(lambda: self._finish(losses, seconds))
        finally:
            self.folder.release()

    def _prepare(self) -> str:
        """Returns the name of the stage that training starts from."""
        settings, world, folder = self.settings, self.world, self.folder
        self.student = self._load()
        left = self.planning.apply(self.student).left
        if settings.export is not None:
            exporting.adapt(self.student, settings.export, settings.share_scales)
        logger.info("%s", report(self.student, left))
        if world.tp_size > 1:
            check_split(self.student, world.tp_size)
        if world.mode == "shard":
            check_pipeline(self.student, world.size)
        self.teacher = self._load()
        self.text = self._read_text()
        if settings.export is not None:
            exporting.check(self.student, settings.export, self.tokenizer)
        check_quantizers_run(self.student)

        folder.claim()
        folder.update(settings=settings.model_dump(), data=self.text.fingerprint)
        folder.work.mkdir(exist_ok=True)
        if settings.data is None:  # another machine would sample other text
            with staged(folder.work / _SAMPLES) as draft:
                save_file(self.text.corpus.batch(range(len(self.text.corpus))), draft)
        for model in (self.student, self.teacher) if world.splits_model else ():
            spill(model, folder.work)
        logger.info(
            "Working in %s with %d process%s (%s) on %s, %d threads; mixed precision: %s.",
            *(folder.path, world.size, "es" * (world.size > 1), world.mode or "not parallel"),
            *(world.device.type, torch.get_num_threads(), settings.mixed_precision),
        )
        parts = (self.teacher, self._skeleton, world.device, world.splits_model)
        self.recovery = Recovery(settings, folder, self.text, *parts)
        student, self.student = self.student, nn.Module()
        self.student = self.recovery.run(student)
        return str(self.recovery.current)

    def _train(self, start: str) -> tuple[list[float], float]:
        settings, world = self.settings, self.world
        if "train" not in settings.stages or not settings.steps:
            return [], 0.0
        if world.is_first and not world.splits_model:
            student, teacher = self.student, self.teacher
        else:
            teacher = self._load()
            if not world.is_first:
                self.teacher = teacher
                self.text = self._read_text()
            self.student = nn.Module()
            student = open_saved(self.folder.work / start, self._skeleton(), world.splits_model)
            student = student if world.splits_model else student.to(world.device)
        loop = Loop(student, teacher, self.text, settings, world, self.checkpoints)
        world.accelerator.project_configuration.logging_dir = str(self.folder.path)
        plain = {k: str(v) for k, v in settings.model_dump().items()}
        world.accelerator.init_trackers("logs", plain)
        try:
            loop.run()
        finally:
            for tracker in world.accelerator.trackers:
                tracker.finish()
        return loop.losses, loop.seconds

    def _finish(self, losses: list[float], seconds: float) -> dict[str, Any]:
        settings, folder, recovery = self.settings, self.folder, self.recovery
        gc.collect()  # the optimizer's state
        model = self.student
        if losses:
            if self.world.splits_model:
                model = self._join()
            for fused in (model, self.teacher):
                unfuse(fused)
            set_fastforward(model, False)
            merge_adapters(model)
            if settings.from_scratch:
                recovery.freeze_inputs(model)
            model = recovery.judge("train", model.eval(), seconds)
        elif settings.from_scratch:
            recovery.freeze_inputs(model)

        results = recovery.results
        metrics = {
            "format": "qat-metrics",
            "version": 1,
            "float": results["float"],
            "rounded": results["rounded"],
            "trained": results[str(recovery.current)],
            "stages": {k: v for k, v in results.items() if k not in ("float", "rounded")},
            "losses": losses,
            "sample": self._sample(model),
            "output": str(folder.path),
        }
        save(model, folder.path / RUN_SUBFOLDER)
        self.tokenizer.save_pretrained(folder.path / RUN_SUBFOLDER)
        folder.write_held_out(self.text.evaluation)
        if settings.export is not None:
            path = folder.path / ("model.gguf" if settings.export == "gguf" else settings.export)
            done = exporting.export(
                model, path, settings.export, tokenizer=self.tokenizer, overwrite=True
            )
            logger.info("%s", done)
        write_run_page(folder.path / "report.html", settings.model, metrics, self._harm(model))
        write_json(folder.path / METRICS, metrics)
        shutil.rmtree(folder.work, ignore_errors=True)
        return metrics

    def _join(self) -> nn.Module:
        """The whole trained model, from the last checkpoint."""
        model = self.recovery.reopen(str(self.recovery.current))
        make_trainable(model, self.settings)
        trained = {f"value/{n}": p.detach() for n, p in model.named_parameters() if p.requires_grad}
        self.checkpoints.load(Path(str(self.checkpoints.latest())), trained)
        return model

    def _harm(self, model: nn.Module) -> Harm | None:
        """For the page: what rounding each layer to its format does to the float model."""
        specs = {name: layer.spec for name, layer in quantized_layers(model).items()}
        if (
            self.settings.from_scratch
            or self.world.splits_model
            or specs.keys().isdisjoint(linear_layers(self.teacher))
        ):
            return None
        own = {name: [spec] for name, spec in specs.items()}
        return measure_harm(self.teacher, self.text.few[:2], own)

    def _load(self) -> Any:
        torch.manual_seed(self.settings.seed)
        if self.world.splits_model:
            return load_float(self.settings, "auto", self.settings.from_scratch)
        return load_float(self.settings, from_scratch=self.settings.from_scratch).to(
            self.world.device
        )

    def _skeleton(self) -> nn.Module:
        return skeleton(type(self.teacher), self.teacher.config, self.teacher.generation_config)

    def _read_text(self) -> Text:
        settings = self.settings
        self.tokenizer = tokenizer_for(settings)
        path = self.folder.work / _SAMPLES
        sampled = read_tensors(path)["input_ids"] if path.is_file() else None
        sizes = settings.batch_size, settings.steps
        text = read_text(settings, self.teacher, self.tokenizer, *sizes, sampled)
        if (self.folder.read() or {}).get("data", text.fingerprint) != text.fingerprint:
            raise ValueError(f"the data has changed since the run in {self.folder.path} began")
        return text

    @torch.no_grad()
    def _sample(self, model: Any) -> dict[str, str]:
        ids = self.text.evaluation[0]["input_ids"][:, : min(12, longest_sequence(model) // 2)]
        ids, count = ids.to(model.device), min(24, longest_sequence(model) // 2)
        options = {"do_sample": False, "pad_token_id": 0, "use_cache": not self.world.splits_model}
        with self.recovery.running(model), evaluating(model):
            made = model.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options
            )
        prompt, rest = (self.tokenizer.decode(part) for part in (ids[0], made[0, ids.shape[1] :]))
        return {"prompt": prompt, "continuation": rest}
