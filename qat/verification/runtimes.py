"""Running an export in the programs that it is for."""

import importlib.util
import json
import logging
import shutil
import signal
import subprocess
import tempfile
from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, cast

import torch
from torch import Tensor, nn

from qat.config.command_settings import VerifySettings
from qat.data import vllm_engine
from qat.exporters.exporting import exporter_for
from qat.exporters.loading import loading_class
from qat.exporters.weights import rounded_layers
from qat.qtypes import QType, fake_quantize
from qat.storage.errors import explaining
from qat.storage.processors import load_processor
from qat.utils.batches import Inputs
from qat.utils.devices import autocast
from qat.verification.sample import Sample
from qat.verification.scores import Scores, log_probs
from qat.verification.served import MlxModel, OnnxModel, Served

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from qat.exporters.compressed import CompressedTensors

logger = logging.getLogger(__name__)

VLLM_WORKER = Path(__file__).with_name("vllm_worker.py")
LEAST_LIMIT = 1e-5
"""The KL that any runtime may have."""
_MARGIN_OVER_NOISE = 4
_VLLM_TOP_TOKENS = 128  # vLLM makes an object of each probability, so it is not asked for them all.


@dataclass(frozen=True)
class Answer:
    """What a runtime made of a `Sample`."""

    ids: list[int]
    """The tokens that it has read."""
    scores: Scores
    """Its predictions after each of those but the last."""
    probe_ids: list[int] | None
    """Its tokens for the sample's probe."""
    in_fp32: bool = False
    media: Inputs = field(default_factory=dict)
    """The image or the sound that it was given."""


@dataclass(frozen=True)
class Runtime(ABC):
    """A program that runs exports."""

    device: torch.device
    trust_remote_code: bool
    vllm_python: str | None

    name: ClassVar[str]

    @abstractmethod
    def run(self, path: Path, trained: "PreTrainedModel", sample: Sample) -> Answer:
        """Run the export at `path`. A failure is a ValueError in the runtime's own words."""

    def absence(self) -> str | None:
        """Say how to get the runtime, if it is not installed."""
        return None

    def probe_ids(self, path: Path, sample: Sample) -> list[int] | None:
        """Return the tokens that a folder's tokenizer gives for the sample's probe."""
        if sample.probe is None:
            return None
        tokenizer = load_processor(str(path), "AutoTokenizer", self.trust_remote_code)
        ids: list[int] = tokenizer(sample.probe).input_ids
        return ids

    def input_format(self, weight: QType) -> str | None:
        """Name the format that its kernels round a layer's inputs to, unasked."""
        return None

    @torch.no_grad()
    def limit(
        self,
        trained: "PreTrainedModel",
        ids: list[int],
        expected: Tensor,
        media: Inputs | None = None,
    ) -> float:
        """Return the KL that it may have: a multiple of what its precision alone would cause.

        To find that, the trained model runs with products and hidden states in bf16, and with its
        inputs rounded as by the runtime's kernels. `expected` is its result without those.
        """
        with ExitStack() as hooks, autocast(self.device, "bf16"):
            if not media:
                embedding = trained.get_input_embeddings()
                hooks.enter_context(embedding.register_forward_hook(_output_in_bf16))
            for layer in rounded_layers(trained).values():
                assert layer.spec.weight is not None
                qtype = self.input_format(layer.spec.weight)
                if qtype is not None and not isinstance(layer, nn.Embedding):
                    hook = partial(_round_input, qtype)
                    hooks.enter_context(layer.register_forward_pre_hook(hook))
            noise = Scores(log_probs(trained, ids, self.device, media)).kl(expected)
        return max(_MARGIN_OVER_NOISE * noise, LEAST_LIMIT)


class Transformers(Runtime):
    """`from_pretrained`, in this process."""

    name = "transformers"

    @torch.no_grad()
    def run(self, path: Path, trained: "PreTrainedModel", sample: Sample) -> Answer:
        import transformers

        with explaining(str(path), "export"):
            model, report = getattr(transformers, loading_class(trained)).from_pretrained(
                path, trust_remote_code=self.trust_remote_code, output_loading_info=True
            )
            if report["missing_keys"]:
                raise OSError(f"it lacks {min(report['missing_keys'])}")
            scores = Scores(log_probs(model.to(self.device), sample.ids, self.device, sample.media))
        in_fp32 = model.dtype == torch.float32
        return Answer(sample.ids, scores, self.probe_ids(path, sample), in_fp32, sample.media)


class _ServingRuntime(Runtime):
    """A runtime that opens an export as a `Served` module, in this process."""

    served_class: ClassVar[type[Served]]
    library: ClassVar[str]

    @torch.no_grad()
    def run(self, path: Path, trained: "PreTrainedModel", sample: Sample) -> Answer:
        with explaining(str(path), "export"):
            served = self.served_class(path, trained.config)
            if served.writes_text:  # The later tokens try the cache too.
                feed = served.start()
                pieces = torch.tensor(sample.ids[:-1]).tensor_split([-2, -1])
                logits = torch.cat([feed(piece.tolist()) for piece in pieces if len(piece)])
                scores = Scores(logits.log_softmax(-1))
            else:
                scores = Scores(log_probs(served, sample.ids, torch.device("cpu"), sample.media))
        probe_ids = self.probe_ids(path, sample)
        return Answer(sample.ids, scores, probe_ids, self.is_exact(trained), sample.media)

    def is_exact(self, trained: "PreTrainedModel") -> bool:
        """Tell whether only the order of fp32 sums parts the runtime from the trained model."""
        return False

    def absence(self) -> str | None:
        if importlib.util.find_spec(self.library) is None:
            return f"pip install {self.library.replace('_', '-')}"
        return None


class OnnxRuntime(_ServingRuntime):
    """ONNX Runtime's CPU provider, with its default optimizations."""

    name = library = "onnxruntime"
    served_class = OnnxModel

    def is_exact(self, trained: "PreTrainedModel") -> bool:
        # The least difference in an activation can flip its code.
        return all(layer.spec.input is None for layer in rounded_layers(trained).values())


class MlxLm(_ServingRuntime):
    """mlx-lm, on MLX's default device."""

    name = "mlx-lm"
    library = "mlx_lm"
    served_class = MlxModel


class Vllm(Runtime):
    """vLLM, in a process of its own.

    It pins its own torch and transformers, so it often has an environment to itself.
    """

    name = "vllm"

    def run(self, path: Path, trained: "PreTrainedModel", sample: Sample) -> Answer:
        config = trained.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 1)
        width = max(config.hidden_size, heads * (getattr(config, "head_dim", None) or 0))
        # Keys and values in bf16, with room for the blocks that it rounds up to or reserves.
        cache_bytes = 2**27 + 4 * width * config.num_hidden_layers * (len(sample.ids) + 512)
        reply = self._ask_worker(
            {
                "path": str(path.resolve()),
                "ids": sample.ids,
                "text": sample.probe,
                "top": min(_VLLM_TOP_TOKENS, config.vocab_size),
                "cache_bytes": cache_bytes,
                "trust_remote_code": self.trust_remote_code,
            }
        )
        if "error" in reply:
            raise ValueError(reply["error"])
        scores = Scores(torch.tensor(reply["log_probs"]), torch.tensor(reply["ids"]))
        return Answer(sample.ids, scores, reply["tokens"])

    def absence(self) -> str | None:
        if self._python() is None:
            return "pip install vllm, or name the Python that has it with --vllm-python"
        return None

    def _python(self) -> str | None:
        """Find the interpreter that has vLLM: the named one, ours, or that beside its command."""
        if self.vllm_python is not None:
            named = shutil.which(self.vllm_python)
            if named is None:
                raise ValueError(f"--vllm-python: there is no program {self.vllm_python}")
            return str(Path(named).absolute())
        return vllm_engine.vllm_python()

    def _ask_worker(self, request: dict[str, Any]) -> dict[str, Any]:
        """Run `vllm_worker.py` on one request, and return its reply."""
        with tempfile.TemporaryDirectory() as folder:
            request_file = Path(folder, "request.json")
            reply_file = Path(folder, "answer.json")
            request_file.write_text(json.dumps(request))
            process = subprocess.run(
                [str(self._python()), "-c", VLLM_WORKER.read_text(), request_file, reply_file],
                env=vllm_environment(),
                cwd=folder,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            )
            if reply_file.is_file():
                reply: dict[str, Any] = json.loads(reply_file.read_text())
                return reply
        if process.returncode < 0:
            raise ValueError(signal.strsignal(-process.returncode))
        last_line = process.stdout.strip().rpartition("\n")[2]
        raise ValueError(last_line)


class LlamaCpp(Runtime):
    """llama.cpp's programs. Their wrapper needs the optional `gguf`, so it is imported late."""

    name = "llama.cpp"

    def run(self, path: Path, trained: "PreTrainedModel", sample: Sample) -> Answer:
        from qat.exporters.gguf import llama_cpp

        if sample.text is None or sample.probe is None:
            raise ValueError("it reads only text, and the trained model has no tokenizer")
        ids, logits = llama_cpp.logits(path, sample.text)
        scores = Scores(logits[:-1].log_softmax(-1))
        return Answer(ids.tolist(), scores, llama_cpp.tokens(path, sample.probe))

    def absence(self) -> str | None:
        from qat.exporters.gguf import llama_cpp

        if not llama_cpp.is_installed():
            return "put llama.cpp's programs on the PATH"
        return None

    def input_format(self, weight: QType) -> str | None:
        if weight.format.inner:  # Super-blocks are multiplied with inputs in Q8_K.
            return "int8symg256:fp32"
        return "q8_0"


RUNTIMES: dict[str, type[Runtime]] = {
    cls.name: cls for cls in (LlamaCpp, Vllm, Transformers, OnnxRuntime, MlxLm)
}

_ONLY_RUNTIME: dict[str, type[Runtime]] = {"gguf": LlamaCpp, "onnx": OnnxRuntime, "mlx": MlxLm}


def choose_runtimes(
    export: Path,
    target: str,
    trained: "PreTrainedModel",
    settings: VerifySettings,
    device: torch.device,
) -> list[Runtime]:
    """Return the installed runtimes that should compute what was trained. Raise if none is."""
    objections = _objections_by_runtime(target, trained)
    if settings.runtime is not None:
        if settings.runtime not in objections:
            raise ValueError(f"{settings.runtime} does not open {export}; {min(objections)} does")
        objections = {settings.runtime: None}  # The user's choice runs in any case.
    chosen = []
    passed_over: list[str] = []
    for name, objection in objections.items():
        if objection is not None:
            passed_over.append(f"it is not for {name}, where {objection}")
            continue
        runtime = RUNTIMES[name](device, settings.trust_remote_code, settings.vllm_python)
        way_out = runtime.absence()
        if way_out is None:
            chosen.append(runtime)
        else:
            passed_over.insert(0, f"{name} is not installed; {way_out}")
    if not chosen:
        raise ValueError(f"nothing here runs {export}: {'. And '.join(passed_over)}")
    for reason in passed_over:
        logger.info("Passed over for %s: %s.", export, reason)
    return chosen


def vllm_environment() -> dict[str, str]:
    """Ask for one process that reports to nobody, fetches nothing, and listens on the loopback."""
    defaults = {
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        # On a CPU with AMX, it would round the inputs of 4-bit weights, whatever the file says.
        "VLLM_CPU_INT4_W4A8": "0",
        # For one call, compiling costs more than it saves.
        "TORCH_COMPILE_DISABLE": "1",
    }
    return defaults | vllm_engine.vllm_environment()


def _objections_by_runtime(target: str, trained: "PreTrainedModel") -> dict[str, str | None]:
    """Name the runtimes that open a target, each with any reason why it would compute otherwise."""
    exporter = exporter_for(target)  # This refuses a target whose library is missing.
    if target in _ONLY_RUNTIME:
        return {_ONLY_RUNTIME[target].name: None}
    if target in ("compressed-tensors", "vllm"):
        return cast("CompressedTensors", exporter).runtime_objections(trained)
    return {"transformers": None}


def _round_input(qtype: str, layer: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return fake_quantize(arguments[0], qtype), *arguments[1:]


def _output_in_bf16(module: nn.Module, arguments: object, output: Tensor) -> Tensor:
    return output.bfloat16()
