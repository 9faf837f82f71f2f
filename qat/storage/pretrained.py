"""`Pretrained`: the model that a user names, which opens with its weights left in their files."""

import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from qat.storage.adapter_files import ADAPTER_CONFIG, Adapter
from qat.storage.chatglm import native_settings
from qat.storage.checkpoint_files import Checkpoint
from qat.storage.configs import read_generation_config
from qat.storage.dequantize import check_decodable
from qat.storage.digest import source_digest
from qat.storage.errors import explaining
from qat.storage.json_files import read_json
from qat.storage.known_files import CONFIG, GENERATION, TOKENIZER, known_files
from qat.storage.places import Place, find_place, record_source
from qat.storage.processors import load_processor, source_processor
from qat.storage.provenance import source_files
from qat.storage.saved import MANIFEST
from qat.storage.side_files import check_readable
from qat.storage.skeleton import fill
from qat.storage.weight_loading import WeightLoader
from qat.utils.tensors import untied

if TYPE_CHECKING:
    from transformers import (
        GenerationConfig,
        PreTrainedConfig,
        PreTrainedModel,
        PreTrainedTokenizerBase,
    )


class Pretrained:
    """A float model on the hub or in a folder. Making one reads none of the model's weights.

    A quantized checkpoint is dequantized, and a PEFT adapter is merged onto its base. A name on
    the hub is resolved to a commit once, and every file then comes from that commit. No method
    changes torch's random state.

    Args:
        name: A folder or a name on the hub, of a model or of an adapter.
        trust_remote_code: Whether to run the code that came with the model, if it needs that.
        revision: The revision of `name`; or that of its base, if `name` is an adapter's folder.
        base: The model to merge the adapter `name` into, in place of the one that it names.
    """

    name: str
    """The name of the model, or of an adapter's base."""
    adapter: Adapter | None
    places: list[Place]
    """Where exports find the source's side files and unused tensors: the base, then any adapter."""
    commit: str | None
    """The commit on the hub that was opened, which serves as `revision` to open it again."""
    config: "PreTrainedConfig"
    """The config of the model that `open` gives, with an adapter's head and vocabulary."""
    dtype: torch.dtype
    """The dtype that the config says the weights are stored in."""

    def __init__(
        self,
        name: str,
        trust_remote_code: bool = False,
        revision: str | None = None,
        base: str | None = None,
    ) -> None:
        import transformers

        self.auto = transformers.AutoModelForCausalLM
        self.trust_remote_code = trust_remote_code
        self.adapter, self._base = _locate(name, revision, base)
        self.name = self._base.name
        self.places = [self._base]
        if self.adapter is not None:
            self.places.append(self.adapter.place)
        self.commit = self.places[-1].commit or self._base.commit
        if revision is not None and self.commit is None:
            raise ValueError(f"{name} is a folder, which has no revisions; leave out --revision")
        self._is_at_revision = revision is not None

        with explaining(self.name):
            if (self._base.folder / MANIFEST).exists():
                raise OSError("it is quantized already; give the float model")
            self._config_json = read_json(self._base.folder / CONFIG)
            self._is_chatglm = self._config_json.get("model_type") == "chatglm"
            self._base_config = self._read_config()
            for place in self.places:
                _check_side_files(known_files(place.folder))
        if self.adapter is not None:
            self.adapter.give_head(self._base_config)
        self.config = copy.deepcopy(self._base_config)
        if self.adapter is not None:
            self.adapter.give_vocabulary(self.config)
        self.dtype = self.config.dtype or torch.float32

        # Each of these is worked out once, when it is first needed.
        self._digest: str | None = None
        self._generation_config: GenerationConfig | None = None
        self._state: dict[str, Tensor] | None = None
        self._checkpoint: Checkpoint | None = None

    def opened_by(self, auto_class: str) -> Self:
        """Choose the model's head, by the name of one of transformers' `AutoModel` classes."""
        import transformers

        self.auto = getattr(transformers, auto_class)
        return self

    def meta_model(self) -> "PreTrainedModel":
        """Return the model's modules, in fp32, with parameters that have shapes but no values."""
        return self._build_on_meta(self.config)

    def open(self) -> "PreTrainedModel":
        """Return a new model with the checkpoint's weights. Only the first call reads them.

        All such models share the same mapped tensors. Those are in the checkpoint's own dtypes,
        and must not be written to.
        """
        if self._state is None:
            self._state = self._load_state()
        # It is built in fp32, so that what is no state, such as Gemma's embedding scale, is exact.
        model = self.meta_model()
        tensors, ties = untied(self._state)
        fill(model, tensors, ties, mapped=True)
        return model

    def randomise(self, seed: int) -> None:
        """Make `open` give newly initialised weights from now on, in place of the checkpoint's."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self._state = self._build(self.config).state_dict(keep_vars=True)
        self.dtype = torch.float32

    def processor(self, auto_class: str, name: str | None = None) -> "PreTrainedTokenizerBase":
        """Open the tokenizer or processor called `name`, or else the adapter's or the model's."""
        if name is None:
            return source_processor(self.places, auto_class, self.trust_remote_code)
        for place in self.places:
            if place.name == name and place.commit is not None:  # it must be of the same commit
                return source_processor([place], auto_class, self.trust_remote_code)
        return load_processor(name, auto_class, self.trust_remote_code)

    def tuned(self, folder: Path) -> "Pretrained":
        """Return the model in `folder`, which was tuned from this one and stands in its place.

        Its exports still carry over what this source has beside its weights.
        """
        tuned = Pretrained(str(folder), self.trust_remote_code)
        tuned.auto = self.auto
        tuned._is_at_revision = self._is_at_revision
        tuned.open()  # from its own folder, before it takes over our places
        tuned.places = self.places
        tuned.config.name_or_path = self.config.name_or_path
        return tuned

    def digest(self) -> str:
        """Return a hash of all that decides what the model does, wherever its folder lies."""
        if self._digest is None:
            with explaining(self.name):
                self._digest = source_digest(self._base, self.adapter)
        return self._digest

    def _read_config(self) -> "PreTrainedConfig":
        import transformers

        if self._is_chatglm:
            config = transformers.GlmConfig(**native_settings(self._config_json))
        else:
            config = transformers.AutoConfig.from_pretrained(
                self.name, trust_remote_code=self.trust_remote_code, **self._base.hub_options()
            )
        config.name_or_path = self.name
        check_decodable(vars(config).pop("quantization_config", None) or {})
        return config

    def _read_generation_config(self) -> "GenerationConfig":
        """Read the adapter's, or the model's, or else what older models keep in `config.json`."""
        from transformers import GenerationConfig

        path = None
        if self.adapter is not None:
            path = self.adapter.place.fetch(GENERATION)
        path = path or self._base.fetch(GENERATION)
        if path is not None:
            return read_generation_config(path)
        return GenerationConfig.from_model_config(self._config_json | self._base_config.to_dict())

    def _load_state(self) -> dict[str, Tensor]:
        """Load the weights, and take over the config, which merging an adapter may have changed."""
        # Transformers and PEFT initialise new layers at random before they fill them.
        with explaining(self.places[-1].address), torch.random.fork_rng(devices=[]):
            _check_side_files(source_files(self.places, follow_links=True))
            loader = WeightLoader(
                model_class=type(self._build_on_meta(self._base_config)),
                config=self._base_config,
                base=self._base,
                adapter=self.adapter,
                is_chatglm=self._is_chatglm,
            )
            model = loader.load()
        self._checkpoint = loader.checkpoint
        model.config.name_or_path = self.config.name_or_path
        self.config = model.config
        return model.state_dict(keep_vars=True)

    def _build_on_meta(self, config: "PreTrainedConfig") -> "PreTrainedModel":
        from accelerate import init_empty_weights

        # Some modules draw their first values before those go to the meta device.
        with init_empty_weights(), torch.random.fork_rng(devices=[]):
            model = self._build(config)
        model.tie_weights()
        return model

    def _build(self, config: "PreTrainedConfig") -> "PreTrainedModel":
        """Build a newly initialised model in fp32, which knows where its source's files are."""
        source = self.places[0]
        options: dict[str, Any] = {
            "dtype": torch.float32,
            "trust_remote_code": self.trust_remote_code,
        }
        if self._runs_code_from_the_hub():
            options["code_revision"] = source.commit
        with explaining(self._base.address):
            model = self.auto.from_config(copy.deepcopy(config), **options).eval()
            if model.can_generate():
                if self._generation_config is None:
                    self._generation_config = self._read_generation_config()
                model.generation_config = copy.deepcopy(self._generation_config)
        if config.name_or_path == source.name:
            record_source(model, self.places)
        if self._is_at_revision:  # tasks open further files by this name
            model.name_or_path = str(source.folder)
        return model

    def _runs_code_from_the_hub(self) -> bool:
        """Return whether the model's class is defined in the model's own repository on the hub."""
        if not self.trust_remote_code or self.places[0].commit is None or self._is_chatglm:
            return False
        reference = self._config_json.get("auto_map", {}).get(self.auto.__name__)
        # "owner/repository--module.Class" names code that lies in another repository.
        return reference is not None and "--" not in reference


def _locate(name: str, revision: str | None, base: str | None) -> tuple[Adapter | None, Place]:
    """Return the adapter, if `name` is one, and the place of the model or of the adapter's base."""
    with explaining(name):
        adapter_place = find_place(name, revision, ADAPTER_CONFIG)
        if adapter_place is None:
            if base is not None:
                raise OSError("it is no PEFT adapter, so leave out --base-model")
            return None, _model_place(name, revision)
        adapter = Adapter(adapter_place)
        base_name = base or adapter.base()
    # A local adapter has no revisions, so the user's is that of its base.
    if adapter_place.commit is not None or revision is None:
        revision = None
        if base is None:
            revision = adapter.settings.get("revision")
    with explaining(base_name, "adapter's base"):
        place = _model_place(base_name, revision)
        quantization = read_json(place.folder / CONFIG).get("quantization_config") or {}
        if quantization.get("quant_method") == "bitsandbytes":
            raise OSError("it is quantized, as for QLoRA; name its float model as --base-model")
    return adapter, place


def _model_place(name: str, revision: str | None) -> Place:
    place = find_place(name, revision, CONFIG, required=True)
    if place is None:
        raise OSError("it has no config.json")
    return place


def _check_side_files(files: dict[str, Path]) -> None:
    """Refuse broken side files. The tokenizer's wait until it is opened: another may replace it."""
    check_readable({name: path for name, path in files.items() if not TOKENIZER.fullmatch(name)})
