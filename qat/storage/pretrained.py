"""Opening the models and tokenizers that users name."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from qat.runs.settings import ModelSettings
from qat.storage.chatglm import load_chatglm
from qat.storage.saved import MANIFEST


def load_float(
    settings: ModelSettings, dtype: Any = torch.float32, from_scratch: bool = False
) -> Any:
    """The causal language model, in eval mode. With `dtype="auto"` it stays mapped from disk."""
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

    name, remote = settings.model, {"trust_remote_code": settings.trust_remote_code}
    with explaining(name):
        described = PreTrainedConfig.get_config_dict(name)[0]
        if not described:
            raise OSError("it has no config.json")
        if "quantization_config" in described or (Path(name) / MANIFEST).exists():
            raise OSError("it is quantized already; give the float model")
        if described.get("model_type") == "chatglm":
            return load_chatglm(name, dtype)
        if from_scratch:
            config = AutoConfig.from_pretrained(name, **remote)
            return AutoModelForCausalLM.from_config(config, dtype=torch.float32, **remote).eval()
        model, found = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, output_loading_info=True, **remote
        )
        if found["missing_keys"]:
            raise OSError(f"its checkpoint lacks {min(found['missing_keys'])}")
    # Some decoders, such as Pythia, have this flag and ignore it.
    if not getattr(model.eval().config, "is_decoder", True) and _sees_ahead(model):
        raise ValueError(f"{name} is an encoder, not a causal language model")
    return model


def load_tokenizer(name: str, trust_remote_code: bool = False) -> Any:
    from transformers import AutoTokenizer

    with explaining(name, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
        if not tokenizer("a", add_special_tokens=False)["input_ids"]:
            raise OSError("it has no vocabulary; name one with --tokenizer")
    return tokenizer


def tokenizer_for(settings: ModelSettings) -> Any:
    return load_tokenizer(settings.tokenizer or settings.model, settings.trust_remote_code)


def longest_sequence(model: Any) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31


@contextmanager
def explaining(name: str, what: str = "model") -> Iterator[None]:
    """Turns the many ways in which opening `name` can fail into one line."""
    path = Path(name)
    on_hub = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
    if path.is_file() or not (path.is_dir() or on_hub):
        raise ValueError(f"cannot open the {what} {name}: there is no such folder")
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"cannot open the {what} {name}: {_reason(error)}") from error


@torch.no_grad()
def _sees_ahead(model: Any) -> bool:
    first, second = (model(torch.tensor([[5, later]])).logits[0, 0] for later in (6, 7))
    return not torch.allclose(first, second, rtol=1e-4, atol=1e-5)


def _reason(error: BaseException) -> str:
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    kinds = " ".join(type(cause).__name__ for cause in causes)
    if "GatedRepo" in kinds:
        return "it is gated; accept its terms on the hub, and run `hf auth login`"
    if "RepositoryNotFound" in kinds:
        return "there is no such folder, and the hub has no public model of that name"
    if re.search("Connect|Offline|Timeout|LocalEntryNotFound", kinds):
        return "it is not a folder or in the cache, and the hub cannot be reached or refuses it"
    if "trust_remote_code" in str(error):
        return "it needs its own code to run; allow that with --trust-remote-code"
    return str(error).strip().split("\n")[0]
