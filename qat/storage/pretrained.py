"""Opening the models and processors that users name, with the weights left in their files."""

import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from qat.storage import checkpoint_files
from qat.storage.adapter_files import ADAPTER_CONFIG, Adapter
from qat.storage.chatglm import load_chatglm, native_settings
from qat.storage.configs import read_generation_config
from qat.storage.dequantize import check_decodable
from qat.storage.digest import source_digest
from qat.storage.errors import explaining
from qat.storage.json_files import read_json
from qat.storage.known_files import CONFIG, GENERATION, TOKENIZER, known_files
from qat.storage.peft_adapter import merge
from qat.storage.places import Place, find_place, record_source
from qat.storage.processors import load_processor, source_processor
from qat.storage.provenance import source_files
from qat.storage.saved import MANIFEST
from qat.storage.side_files import check_readable
from qat.storage.skeleton import fill
from qat.utils.tensors import untied

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

__all__ = ["Pretrained", "explaining", "load_processor"]


class Pretrained:
    """A float model on the hub or in a folder. Making one reads none of the model's weights.

    A quantized checkpoint is dequantized, and a PEFT adapter is merged onto its base. A name on
    the hub is resolved to a commit once, and every file then comes from that commit.
    """

    def __init__(
        self, name: str, trust_remote_code: bool = False, revision: str | None = None
    ) -> None:
        """`revision` is that of `name`; or that of its base, if `name` is an adapter's folder."""
        import transformers

        self.auto = transformers.AutoModelForCausalLM
        self.remote = {"trust_remote_code": trust_remote_code}
        self.adapter, self._base = _locate(name, revision)
        self.name = self._base.name
        """The name of the model, or of an adapter's base."""
        self.places = [self._base]
        """Where exports find the source's side files and unused tensors."""
        if self.adapter is not None:
            self.places.append(self.adapter.place)
        self.commit = self.places[-1].commit or self._base.commit
        """The commit on the hub that was opened, which serves as `revision` to open it again."""
        if revision is not None and self.commit is None:
            raise ValueError(f"{name} is a folder, which has no revisions; leave out --revision")

        with explaining(self.name):
            if (self._base.folder / MANIFEST).exists():
                raise OSError("it is quantized already; give the float model")
            self._settings = read_json(self._base.folder / CONFIG)
            self._is_chatglm = self._settings.get("model_type") == "chatglm"
            self.config = self._read_config()
            for place in self.places:
                _check_side_files(known_files(place.folder))
        self._base_config = copy.deepcopy(self.config)
        if self.adapter is not None:
            self.adapter.give_head(self._base_config)
            self.config = copy.deepcopy(self._base_config)
            text = self.config.get_text_config()
            if hasattr(text, "vocab_size"):
                text.vocab_size = self.adapter.vocabulary_size(text.vocab_size)
        self.dtype: torch.dtype = self.config.dtype or torch.float32
        """What the config says that the weights are stored in."""
        self._is_at_revision = revision is not None
        self._missing: set[str] = set()
        self._digest: str | None = None
        self._generation: object = None
        self._state: dict[str, Tensor] | None = None

    def opened_by(self, auto_class: str) -> Self:
        """Choose the model's head, by one of transformers' `AutoModel` classes."""
        import transformers

        self.auto = getattr(transformers, auto_class)
        return self

    def tuned(self, folder: Path) -> "Pretrained":
        """The model in `folder`, which was tuned from this one and stands in its place.

        Its exports still carry over what this source has beside its weights.
        """
        twin = Pretrained(str(folder), self.remote["trust_remote_code"])
        twin.auto = self.auto
        twin._is_at_revision = self._is_at_revision
        twin.open()
        twin.places, twin.config.name_or_path = self.places, self.config.name_or_path
        return twin

    def digest(self) -> str:
        """A hash of all that decides what the model does, wherever its folder lies."""
        if self._digest is None:
            with explaining(self.name):
                self._digest = source_digest(self._base, self.adapter)
        return self._digest

    def meta_model(self) -> "PreTrainedModel":
        """The model's modules, in fp32, with parameters that have shapes but no values."""
        return self._outline(self.config)

    def randomise(self, seed: int) -> None:
        """From now on, `open` gives these new weights in place of the checkpoint's."""
        torch.manual_seed(seed)
        self._state = self._random(self.config).state_dict(keep_vars=True)
        self.dtype = torch.float32

    def processor(self, auto_class: str, name: str | None = None) -> "PreTrainedTokenizerBase":
        """The one called `name`, or else the adapter's own, or else the model's."""
        if name is None:
            return source_processor(self.places, auto_class, **self.remote)
        for place in self.places:
            if place.name == name and place.commit is not None:
                return source_processor([place], auto_class, **self.remote)
        return load_processor(name, auto_class, **self.remote)

    def open(self) -> "PreTrainedModel":
        """A new model on the same mapped tensors, which are in the checkpoint's own dtypes and
        must not be written to. A `FileStore` runs it."""
        if self._state is None:
            with explaining(self.places[-1].address):
                loaded = self._load()
            loaded.config.name_or_path = self.config.name_or_path
            self._state, self.config = loaded.state_dict(keep_vars=True), loaded.config
        # Built in fp32, so that what is no state, such as Gemma's embedding scale, is not rounded.
        model, (tensors, ties) = self.meta_model(), untied(self._state)
        fill(model, tensors, ties, mapped=True)
        return model

    def _read_config(self) -> "PreTrainedConfig":
        import transformers

        if self._is_chatglm:
            config = transformers.GlmConfig(**native_settings(self._settings))
        else:
            options = self.remote | self._base.hub_options()
            config = transformers.AutoConfig.from_pretrained(self.name, **options)
        config.name_or_path = self.name
        check_decodable(vars(config).pop("quantization_config", None) or {})
        return config

    def _generation_config(self) -> object:
        """The adapter's, or the model's, or else what older models keep in `config.json`."""
        from transformers import GenerationConfig

        if self._generation is None:
            own = [self._base] if self.adapter is None else [self.adapter.place, self._base]
            path = next(filter(None, (place.fetch(GENERATION) for place in own)), None)
            if path is None:
                settings = self._settings | self._base_config.to_dict()
                self._generation = GenerationConfig.from_model_config(settings)
            else:
                self._generation = read_generation_config(path)
        return copy.deepcopy(self._generation)

    def _outline(self, config: "PreTrainedConfig") -> "PreTrainedModel":
        from accelerate import init_empty_weights

        with init_empty_weights():
            model = self._random(config)
        model.tie_weights()
        return model

    def _random(self, config: "PreTrainedConfig") -> "PreTrainedModel":
        options: dict[str, Any] = {"dtype": torch.float32, **self.remote}
        with explaining(self._base.address):
            if self._runs_code_from_the_hub():
                options["code_revision"] = self.places[0].commit
            model = self.auto.from_config(copy.deepcopy(config), **options).eval()
            if model.can_generate():
                model.generation_config = self._generation_config()
        if config.name_or_path == self.places[0].name:
            record_source(model, self.places)
        if self._is_at_revision:  # tasks open further files by this name
            model.name_or_path = str(self.places[0].folder)
        return model

    def _runs_code_from_the_hub(self) -> bool:
        """Whether the model's class is defined in its own repository."""
        reference = self._settings.get("auto_map", {}).get(self.auto.__name__, "--")
        is_own = "--" not in reference and not self._is_chatglm
        return is_own and self.remote["trust_remote_code"] and self.places[0].commit is not None

    def _load(self) -> "PreTrainedModel":
        _check_side_files(source_files(self.places, follow_links=True))
        files = checkpoint_files.fetch_weights(self._base)
        if self._is_chatglm or not files or files[0].suffix != ".safetensors":
            # These formats cannot be mapped.
            stored: dict[str, Tensor] = {}
            if self._is_chatglm:
                model = load_chatglm(self._base.folder)
            else:
                model = self._from(stored, torch.float32)
        else:
            stored = self._stored = checkpoint_files.read_checkpoint(self._base.folder)
            checkpoint_files.check_finite(stored, "the checkpoint")
            model = self._from(stored, checkpoint_files.usual_dtype(stored))
            if not checkpoint_files.restore_dtypes(model, stored):
                model = self._from(stored, torch.float32)
        checkpoint_files.map_the_rest(model, stored)
        if self.adapter is not None:
            merge(model, self.adapter)
            for name in sorted(self._missing):
                if model.state_dict()[name].isnan().any():
                    raise OSError(f"neither the adapter nor its base holds {name}")
        if not stored:
            checkpoint_files.check_finite(model.state_dict(), "the checkpoint")
        return model

    def _from(self, stored: dict[str, Tensor], dtype: torch.dtype) -> "PreTrainedModel":
        options = {
            "config": copy.deepcopy(self._base_config),
            "dtype": dtype,
            "output_loading_info": True,
            "ignore_mismatched_sizes": self.adapter is not None,
        }
        cls = type(self._outline(self._base_config))
        if stored:
            model, outcome = cls.from_pretrained(None, state_dict=dict(stored), **options)
            model.config.name_or_path = self.name
        else:
            options |= self._base.hub_options()
            model, outcome = cls.from_pretrained(self._base.address, **options)
        self._missing = {*outcome["missing_keys"], *(key for key, *_ in outcome["mismatched_keys"])}
        state = model.state_dict()
        for name in sorted(self._missing):
            if self.adapter is None or not state[name].is_floating_point():
                raise OSError(f"its checkpoint lacks {name}")
            state[name].fill_(torch.nan)  # the adapter must bring it, as it does a new head
        return model


def _locate(name: str, revision: str | None) -> tuple[Adapter | None, Place]:
    """The adapter, if `name` is one, and the place of the model or of the adapter's base."""
    adapter = None
    with explaining(name):
        place = find_place(name, revision, ADAPTER_CONFIG)
        if place is not None:
            adapter = Adapter(place)
            name = adapter.base()
            if place.commit is not None or revision is None:
                revision = adapter.settings.get("revision")
    with explaining(name, "model" if adapter is None else "adapter's base"):
        base = find_place(name, revision, CONFIG, required=True)
        if base is None:
            raise OSError("it has no config.json")
    return adapter, base


def _check_side_files(files: dict[str, Path]) -> None:
    """The tokenizer's are checked when it is opened, since another may be given in its place."""
    check_readable({name: path for name, path in files.items() if not TOKENIZER.fullmatch(name)})
