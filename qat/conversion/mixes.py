"""llama.cpp's mixes, such as Q4_K_M, as `llama-quantize` makes them with an importance matrix."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from qat.layers import QConv2d
from qat.layers.experts import QExperts
from qat.qtypes import QType
from qat.structure.families import FAMILIES, role_paths
from qat.structure.sites import Site, survey


@dataclass(frozen=True)
class Place:
    """Where a layer stands, and in what model."""

    block: int
    depth: int
    grouped: bool
    """Whether four or more heads share their keys and values."""

    def early(self, share: int) -> bool:
        return self.block < self.depth // share

    @property
    def favoured(self) -> bool:
        """The first and the last eighth, and every third block between them."""
        late = self.block >= 7 * self.depth // 8
        return self.early(8) or late or (self.block - self.depth // 8) % 3 == 2


Choice = str | Callable[[Place], str | None] | None


@dataclass(frozen=True)
class Mix:
    """The usual format, and the exceptions for values, the MLP's and attention's outputs."""

    usual: str
    values: Choice = None
    down: Choice = None
    out: Choice = None


def _where(holds: Callable[[Place], bool], wider: str, otherwise: str | None = None) -> Choice:
    return lambda place: wider if holds(place) else otherwise


_FAVOURED = _where(lambda p: p.favoured, "q6_k")
_GROUPED = _where(lambda p: p.grouped, "q5_k")

MIXES = {
    "q2_k": Mix("q2_k", _where(lambda p: p.grouped, "q4_k", "q3_k"), "q3_k", "q3_k"),
    "q2_k_s": Mix(
        "q2_k", _where(lambda p: p.grouped, "q4_k"), _where(lambda p: p.early(8), "q4_k")
    ),
    "q3_k_s": Mix("q3_k"),
    "q3_k_m": Mix(
        "q3_k",
        _where(lambda p: p.block < 2, "q5_k", "q4_k"),
        _where(lambda p: p.early(16), "q5_k", "q4_k"),
        "q4_k",
    ),
    "q3_k_l": Mix("q3_k", "q5_k", "q5_k", "q5_k"),
    "iq4_xs": Mix("iq4_xs", _GROUPED),
    "iq4_nl": Mix("iq4_nl", _GROUPED),
    "q4_0": Mix("q4_0", down=_where(lambda p: p.early(8), "q4_1")),
    "q4_1": Mix("q4_1"),
    "q4_k_s": Mix(
        "q4_k", _where(lambda p: p.block < 4, "q5_k"), _where(lambda p: p.early(8), "q5_k")
    ),
    "q4_k_m": Mix("q4_k", _FAVOURED, _FAVOURED),
    "q5_0": Mix("q5_0", down=_where(lambda p: p.early(8), "q5_1")),
    "q5_1": Mix("q5_1"),
    "q5_k_s": Mix("q5_k"),
    "q5_k_m": Mix("q5_k", _FAVOURED, _FAVOURED),
    "q6_k": Mix("q6_k"),
    "q8_0": Mix("q8_0"),
}
_ALIASES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}
# For rows that are no multiple of 256.
_FALLBACKS = {"q2_k": "q4_0", "q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"} | {
    "iq4_xs": "iq4_nl"
}
_WIDER_OUT_FOR_EIGHT_EXPERTS = "q2_k", "q3_k_s", "q3_k_m", "iq4_xs", "iq4_nl", "q4_k_s", "q4_k_m"


def mix_name(plan: object) -> str | None:
    """The key in `MIXES`, if `plan` names one."""
    name = plan.strip().lower() if isinstance(plan, str) else ""
    name = _ALIASES.get(name, name)
    return name if name in MIXES else None


def mix_formats(name: str, model: nn.Module) -> dict[str, str]:
    """By layer. Routers, positions, towers and rows that no format divides stay in float."""
    if not hasattr(model, "generate") or model.config.is_encoder_decoder:  # type: ignore[union-attr]
        raise ValueError(f"{name} is a mix for causal language models; name a format instead")
    table, head = model.get_input_embeddings(), model.get_output_embeddings()  # type: ignore[operator]
    config, found = model.config.get_text_config(), {}  # type: ignore[union-attr, operator]
    for site in survey(model):
        if site.target is None or site.becomes(QConv2d):
            continue
        if site.module is head or (site.module is table and table.weight is head.weight):
            wanted = "q8_0" if name == "q8_0" else "q6_k"
        elif site.module is table:
            wanted = MIXES[name].usual
        elif site.special:
            continue
        else:
            wanted = _in_block(name, site, config)
        for desc in (wanted, _FALLBACKS.get(wanted, wanted)):
            if not any(width % QType(desc).format.block[1] for width in row_lengths(site.module)):
                found[site.name] = desc
                break
    return found


def row_lengths(layer: nn.Module) -> set[int]:
    """Of a layer's matrices, along the axis that its products sum over."""
    if QExperts.accepts(layer) or isinstance(layer, QExperts):
        # A packed layer keeps the shapes with its codes.
        stored = [getattr(child, "stored", None) for child in layer.children()]
        stacks = [s.shape for s in stored if s] or [
            p.shape for p in layer.parameters() if p.ndim == 3
        ]
        return {shape[-2 if layer.is_transposed else -1] for shape in stacks}
    names = "in_features", "nx", "embedding_dim"
    return {getattr(layer, name) for name in names if hasattr(layer, name)}


def _in_block(name: str, site: Site, config: object) -> str:
    mix, role, heads = MIXES[name], _role(site), getattr(config, "num_attention_heads", 1)
    sharing = heads // (getattr(config, "num_key_value_heads", None) or heads)
    block = next((int(part) for part in site.name.split(".") if part.isdigit()), 0)
    place = Place(block, getattr(config, "num_hidden_layers", 1), sharing >= 4)
    if 8 in (getattr(config, count, None) for count in ("num_local_experts", "num_experts")):
        if role in ("attention_k", "attention_v", "attention_qkv") and name != "q8_0":
            return "q8_0"
        if role == "attention_out":
            return "q5_k" if name in _WIDER_OUT_FOR_EIGHT_EXPERTS else mix.usual
    choices = {"attention_v": mix.values, "attention_qkv": mix.values, "mlp_down": mix.down}
    choice = (choices | {"attention_out": mix.out}).get(role)
    chosen = (choice(place) if callable(choice) else choice) or mix.usual
    is_70b = place.depth == 80 and sharing > 1
    return "q5_k" if is_70b and role == "attention_v" and chosen in ("q3_k", "q4_k") else chosen


def _role(site: Site) -> str:
    """Families without a row name their layers as one with a row does, or as Phi-3 does."""
    paths = {path: role for family in FAMILIES for role, path in role_paths(family).items()}
    paths["self_attn.qkv_proj"] = "attention_qkv"
    named = (role for path, role in paths.items() if site.name.endswith(f".{path}"))
    return site.role or next(named, "")
