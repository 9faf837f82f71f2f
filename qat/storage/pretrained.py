"""Opening the models and processors that users name, with the weights left in their files."""

import copy
import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from qat.storage import checkpoint_files
from qat.storage.chatglm import load_chatglm, native_settings
from qat.storage.dequantize import check_decodable
from qat.storage.peft_adapter import base_of_adapter, merge_adapter
from qat.storage.saved import MANIFEST
from qat.storage.skeleton import fill
from qat.utils.tensors import untied

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


class Pretrained:
    """A float model on the hub or in a folder. Making one reads only its config.

    A quantized checkpoint is dequantized, and a PEFT adapter is merged onto its base.
    """

    def __init__(
        self, name: str, trust_remote_code: bool = False, revision: str | None = None
    ) -> None:
        import transformers

        self.revision = revision
        self.commit: str | None = None
        """The commit on the hub that was opened; None for a folder."""
        self.auto, self.remote = (
            transformers.AutoModelForCausalLM,
            {"trust_remote_code": trust_remote_code},
        )
        with explaining(name):
            base = base_of_adapter(name)
        self.name, self.adapter = base or name, base and name
        with explaining(self.name):
            described = transformers.PreTrainedConfig.get_config_dict(self.name)[0]
            if not described:
                raise OSError("it has no config.json")
            if (Path(self.name) / MANIFEST).exists():
                raise OSError("it is quantized already; give the float model")
            self._is_chatglm = described.get("model_type") == "chatglm"
            if self._is_chatglm:
                self.config = transformers.GlmConfig(**native_settings(described))
            else:
                self.config = transformers.AutoConfig.from_pretrained(self.name, **self.remote)
            check_decodable(vars(self.config).pop("quantization_config", None) or {})
            self.dtype: torch.dtype = self.config.dtype or torch.float32
            """What the config says that the weights are stored in."""
            self._generation: object = None
            self._state: dict[str, Tensor] | None = None

    def opened_by(self, auto_class: str) -> Self:
        """Choose the model's head, by one of transformers' `AutoModel` classes."""
        import transformers

        self.auto = getattr(transformers, auto_class)
        return self

    def digest(self) -> str:
        """A hash of the files that decide what the model does, wherever its folder lies."""
        digest = hashlib.sha256()
        for name in filter(None, (self.name, self.adapter)):
            if not Path(name).is_dir():
                digest.update(name.encode())
                continue
            for path in sorted(Path(name).iterdir()):
                if path.suffix in (".safetensors", ".bin", ".json", ".jinja"):
                    with path.open("rb") as file:
                        digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def outline(self) -> "PreTrainedModel":
        """The model's modules, in fp32, with parameters that have shapes but no values."""
        from accelerate import init_empty_weights

        with init_empty_weights():
            model = self._random()
        model.tie_weights()
        return model

    def randomise(self, seed: int) -> None:
        """From now on, `open` gives these new weights in place of the checkpoint's."""
        torch.manual_seed(seed)
        self._state, self.dtype = self._random().state_dict(keep_vars=True), torch.float32

    def processor(self, auto_class: str, name: str | None = None) -> "PreTrainedTokenizerBase":
        """The one called `name`, or else the adapter's own, or else the model's."""
        if name is None and self.adapter is not None:
            with suppress(ValueError):
                return load_processor(self.adapter, auto_class, **self.remote)
        return load_processor(name or self.name, auto_class, **self.remote)

    def _random(self) -> "PreTrainedModel":
        with explaining(self.name):
            config = copy.deepcopy(self.config)
            return self.auto.from_config(config, dtype=torch.float32, **self.remote).eval()

    def open(self) -> "PreTrainedModel":
        """A new model on the same mapped tensors, which are in the checkpoint's own dtypes and
        must not be written to. A `FileStore` runs it."""
        if self._state is None:
            with explaining(self.adapter or self.name):
                loaded = self._load()
            self._state, self.config = loaded.state_dict(keep_vars=True), loaded.config
            self._generation = getattr(loaded, "generation_config", None)
        # Built in fp32, so that what is no state, such as Gemma's embedding scale, is not rounded.
        model, (tensors, ties) = self.outline(), untied(self._state)
        fill(model, tensors, ties, mapped=True)
        if self._generation is not None:
            model.generation_config = copy.deepcopy(self._generation)
        return model

    def _load(self) -> "PreTrainedModel":
        folder = None if self._is_chatglm else checkpoint_files.folder_of(self.name)
        if folder is None:  # these formats cannot be mapped
            model = load_chatglm(self.name) if self._is_chatglm else self._from({}, torch.float32)
            stored: dict[str, Tensor] = {}
        else:
            stored = self._stored = checkpoint_files.read_checkpoint(folder)
            model = self._from(stored, checkpoint_files.usual_dtype(stored))
            if not checkpoint_files.restore_dtypes(model, stored):
                model = self._from(stored, torch.float32)
        if self.adapter is not None:
            model = merge_adapter(model, self.adapter)
        else:
            checkpoint_files.map_the_rest(model, stored)
        return model

    def _from(self, stored: dict[str, Tensor], dtype: torch.dtype) -> "PreTrainedModel":
        from transformers import GenerationConfig

        options = {
            "config": copy.deepcopy(self.config),
            "dtype": dtype,
            "output_loading_info": True,
        }
        if stored:
            cls = type(self.outline())
            model, found = cls.from_pretrained(None, state_dict=dict(stored), **options)
            model.config.name_or_path = self.name
            with suppress(OSError):
                model.generation_config = GenerationConfig.from_pretrained(self.name)
        else:
            model, found = self.auto.from_pretrained(self.name, **options, **self.remote)
        if found["missing_keys"]:
            raise OSError(f"its checkpoint lacks {min(found['missing_keys'])}")
        return model


def load_processor(
    name: str, auto_class: str = "AutoTokenizer", trust_remote_code: bool = False
) -> "PreTrainedTokenizerBase":
    import transformers

    is_tokenizer = auto_class == "AutoTokenizer"
    with explaining(name, "tokenizer" if is_tokenizer else "processor"):
        auto = getattr(transformers, auto_class)
        processor = auto.from_pretrained(name, trust_remote_code=trust_remote_code)
        if is_tokenizer and not processor("a", add_special_tokens=False)["input_ids"]:
            raise OSError("it has no vocabulary; name one with --tokenizer")
    return processor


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
