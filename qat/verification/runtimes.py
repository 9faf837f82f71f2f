"""Running an export in the programs that it is for."""

import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from qat.exporters.base import loading_class
from qat.exporters.weights import rounded_layers
from qat.qtypes import QType, fake_quantize
from qat.storage.pretrained import explaining, load_processor
from qat.utils.devices import autocast

if TYPE_CHECKING:
    from transformers import PreTrainedModel

VLLM_WORKER = Path(__file__).with_name("vllm_worker.py")
LEAST_LIMIT = 1e-5
_MARGIN = 4
_TOP = 128  # vLLM makes an object of each probability, so it is not asked for them all


@dataclass(frozen=True)
class Scores:
    """A runtime's log-probabilities at each position: all, or those of the tokens `ids`."""

    log_probs: Tensor
    ids: Tensor | None = None

    def fit(self, ours: Tensor) -> bool:
        """Whether these are over the same vocabulary as our log-probabilities."""
        if self.ids is None:
            return self.log_probs.shape == ours.shape
        return bool(self.ids.max() < ours.shape[-1])

    def kl(self, ours: Tensor) -> float:
        """From our log-probabilities. The tokens that are not listed count as one."""
        theirs = self.log_probs.double()
        ours = (ours if self.ids is None else ours.gather(-1, self.ids)).double()
        listed = (ours.exp() * (ours - theirs)).where(ours.exp() > 0, 0).sum(-1)
        p, q = ((1 - side.exp().sum(-1)).clamp(min=1e-6) for side in (ours, theirs))
        return float((listed + p * (p / q).log()).mean().clamp(min=0))

    def agreement(self, ours: Tensor) -> float:
        """How often the likeliest token is the same."""
        best = self.log_probs.argmax(-1, keepdim=True)
        best = best if self.ids is None else self.ids.gather(-1, best)
        return float((best[:, 0] == ours.argmax(-1)).float().mean())


@dataclass(frozen=True)
class Sample:
    """What a runtime is given. There is no text if there is no tokenizer."""

    ids: list[int]
    text: str | None = None
    """That of `ids`."""
    probe: str | None = None
    """The same with special tokens in it, which is only tokenized."""


@dataclass(frozen=True)
class Answer:
    ids: list[int]
    """What the runtime has read. `scores` are for what follows each of these but the last."""
    scores: Scores
    tokens: list[int] | None
    """Those of the probe."""
    in_fp32: bool = False


@dataclass(frozen=True)
class Runtime(ABC):
    device: torch.device
    trust_remote_code: bool
    vllm_python: str | None

    name: ClassVar[str]

    def input_format(self, weight: QType) -> str | None:
        """What its kernels round a layer's inputs to, unasked."""
        return None

    @torch.no_grad()
    def limit(self, trained: "PreTrainedModel", ids: list[int], ours: Tensor) -> float:
        """The KL that it may have: a multiple of what its precision does to the trained model.
        That is products and hidden states in bf16, and inputs rounded as by its kernels."""

        def rounded(qtype: str, _: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            return fake_quantize(arguments[0], qtype), *arguments[1:]

        def narrowed(_: nn.Module, __: object, hidden: Tensor) -> Tensor:
            return hidden.bfloat16()

        with ExitStack() as hooks, autocast(self.device, "bf16"):
            hooks.enter_context(trained.get_input_embeddings().register_forward_hook(narrowed))
            for layer in rounded_layers(trained).values():
                assert layer.spec.weight is not None
                qtype = self.input_format(layer.spec.weight)
                if qtype is not None and not isinstance(layer, nn.Embedding):
                    hooks.enter_context(layer.register_forward_pre_hook(partial(rounded, qtype)))
            noise = Scores(log_probs(trained, ids, self.device)).kl(ours)
        return max(_MARGIN * noise, LEAST_LIMIT)

    def absence(self) -> str | None:
        """How to get it, if it is not installed."""
        return None

    @abstractmethod
    def run(self, path: Path, trained: "PreTrainedModel", sample: Sample) -> Answer:
        """Raises a ValueError, with the runtime's own words, if that fails."""


class Transformers(Runtime):
    name = "transformers"

    @torch.no_grad()
    def run(self, path: Path, trained: "PreTrainedModel", sample: Sample) -> Answer:
        import transformers

        trusted = self.trust_remote_code
        with explaining(str(path), "export"):
            model, report = getattr(transformers, loading_class(trained)).from_pretrained(
                path, trust_remote_code=trusted, output_loading_info=True
            )
            if missing := sorted(report["missing_keys"]):
                raise OSError(f"it lacks {missing[0]}")
            scores = Scores(log_probs(model.to(self.device), sample.ids, self.device))
        tokens = None
        if sample.probe is not None:
            tokens = load_processor(str(path), "AutoTokenizer", trusted)(sample.probe).input_ids
        return Answer(sample.ids, scores, tokens, model.dtype == torch.float32)


class Vllm(Runtime):
    name = "vllm"

    def python(self) -> str | None:
        """It pins its own torch and transformers, so it often has an environment to itself."""
        if self.vllm_python is not None:
            if (named := shutil.which(self.vllm_python)) is None:
                raise ValueError(f"--vllm-python: there is no program {self.vllm_python}")
            return str(Path(named).absolute())
        if importlib.util.find_spec("vllm") is not None:
            return sys.executable
        command = shutil.which("vllm")
        return command and shutil.which("python", path=Path(command).resolve().parent)

    def absence(self) -> str | None:
        way_out = "pip install vllm, or name the Python that has it with --vllm-python"
        return None if self.python() else way_out

    def run(self, path: Path, trained: "PreTrainedModel", sample: Sample) -> Answer:
        config = trained.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 1)
        width = max(config.hidden_size, heads * (getattr(config, "head_dim", None) or 0))
        request = {
            "path": str(path.resolve()),
            "ids": sample.ids,
            "text": sample.probe,
            "top": min(_TOP, config.vocab_size),
            # Keys and values in bf16, with room for the blocks that it rounds up to or reserves.
            "cache_bytes": 2**27 + 4 * width * config.num_hidden_layers * (len(sample.ids) + 512),
            "trust_remote_code": self.trust_remote_code,
        }
        with tempfile.TemporaryDirectory() as folder:
            asked, reply = Path(folder, "request.json"), Path(folder, "answer.json")
            asked.write_text(json.dumps(request))
            done = subprocess.run(
                [str(self.python()), "-c", VLLM_WORKER.read_text(), asked, reply],
                env=vllm_environment(),
                cwd=folder,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            )
            if not reply.is_file():
                status, last = done.returncode, done.stdout.strip().rpartition("\n")[2]
                raise ValueError(signal.strsignal(-status) if status < 0 else last)
            found = json.loads(reply.read_text())
        if "error" in found:
            raise ValueError(found["error"])
        scores = Scores(torch.tensor(found["log_probs"]), torch.tensor(found["ids"]))
        return Answer(sample.ids, scores, found["tokens"])


class LlamaCpp(Runtime):
    name = "llama.cpp"

    def input_format(self, weight: QType) -> str | None:
        return "int8symg256:fp32" if weight.format.inner else "q8_0"

    def absence(self) -> str | None:
        from qat.exporters.gguf import llama_cpp

        return None if llama_cpp.is_installed() else "put llama.cpp's programs on the PATH"

    def run(self, path: Path, trained: "PreTrainedModel", sample: Sample) -> Answer:
        from qat.exporters.gguf import llama_cpp

        if sample.text is None or sample.probe is None:
            raise ValueError("it reads only text, and the trained model has no tokenizer")
        ids, logits = llama_cpp.logits(path, sample.text)
        scores = Scores(logits[:-1].log_softmax(-1))
        return Answer(ids.tolist(), scores, llama_cpp.tokens(path, sample.probe))


RUNTIMES: dict[str, type[Runtime]] = {cls.name: cls for cls in (LlamaCpp, Vllm, Transformers)}


def log_probs(model: "PreTrainedModel", ids: list[int], device: torch.device) -> Tensor:
    """At each position but the last, on the CPU."""
    inputs: dict[str, Any] = {"input_ids": torch.tensor([ids], device=device)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    logits: Tensor = model(**inputs).logits
    return logits[0, :-1].float().log_softmax(-1).cpu()


def vllm_environment() -> dict[str, str]:
    """One process that reports to nobody, fetches nothing, and listens on the loopback alone."""
    # On a CPU with AMX, it would round the inputs of 4-bit weights, whatever the file says.
    defaults = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_CPU_INT4_W4A8": "0"}
    defaults["TORCH_COMPILE_DISABLE"] = "1"  # for one call, compiling costs more than it saves
    if sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    own = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    return defaults | dict(os.environ) | own | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
