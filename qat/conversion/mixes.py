"""llama.cpp's mixes, such as Q4_K_M, as `llama-quantize` makes them with an importance matrix."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from qat.layers import QConv2d
from qat.layers.experts import QExperts
from qat.qtypes import QType
from qat.structure.families import FAMILIES, role_paths
from qat.structure.sites import Site, survey


@dataclass(frozen=True)
class Position:
    """Where a layer stands, and what a mix needs to know about its model."""

    block: int
    depth: int
    """The number of blocks. For value projections, both count only the blocks that have one."""
    heads_per_kv_head: int


Condition = Callable[[Position], bool]


def _always(position: Position) -> bool:
    return True


def _first_blocks(count: int) -> Condition:
    return lambda position: position.block < count


def _first_eighth(position: Position) -> bool:
    return position.block < position.depth // 8


def _first_sixteenth(position: Position) -> bool:
    return position.block < position.depth // 16


def _ends_and_every_third(position: Position) -> bool:
    """Select the first and the last eighth of the blocks, and every third block between them."""
    in_last_eighth = position.block >= 7 * position.depth // 8
    is_third = (position.block - position.depth // 8) % 3 == 2
    return _first_eighth(position) or in_last_eighth or is_third


def _grouped_query(position: Position) -> bool:
    return position.heads_per_kv_head >= 4


@dataclass(frozen=True)
class Upgrade:
    """A wider format for the layers of one role, in the blocks where a condition holds."""

    format: str
    where: Condition = _always
    elsewhere: str | None = None
    """The format in the other blocks, if it is not the mix's usual one."""


@dataclass(frozen=True)
class Mix:
    """A usual format, and the upgrades for the three roles that suffer most from rounding."""

    usual: str
    values: Upgrade | None = None
    down: Upgrade | None = None
    out: Upgrade | None = None
    experts: str | None = None
    """The format of routed experts, if it is not the usual one."""

    def format_for(self, role: str, position: Position) -> str:
        upgrades = {
            "attention_v": self.values,
            "attention_qkv": self.values,
            "mlp_down": self.down,
            "attention_out": self.out,
        }
        upgrade = upgrades.get(role)
        if upgrade is None:
            return self.usual
        if upgrade.where(position):
            return upgrade.format
        return upgrade.elsewhere or self.usual


_Q6_K_IN_HALF = Upgrade("q6_k", _ends_and_every_third)

MIXES = {
    "q2_k": Mix(
        "q2_k",
        values=Upgrade("q4_k", _grouped_query, elsewhere="q3_k"),
        down=Upgrade("q3_k"),
        out=Upgrade("q3_k"),
    ),
    "q2_k_s": Mix(
        "q2_k", values=Upgrade("q4_k", _grouped_query), down=Upgrade("q4_k", _first_eighth)
    ),
    "q3_k_s": Mix("q3_k"),
    "q3_k_m": Mix(
        "q3_k",
        values=Upgrade("q5_k", _first_blocks(2), elsewhere="q4_k"),
        down=Upgrade("q5_k", _first_sixteenth, elsewhere="q4_k"),
        out=Upgrade("q4_k"),
    ),
    "q3_k_l": Mix("q3_k", values=Upgrade("q5_k"), down=Upgrade("q5_k"), out=Upgrade("q5_k")),
    "iq4_xs": Mix("iq4_xs", values=Upgrade("q5_k", _grouped_query)),
    "iq4_nl": Mix("iq4_nl", values=Upgrade("q5_k", _grouped_query)),
    "q4_0": Mix("q4_0", down=Upgrade("q4_1", _first_eighth)),
    "q4_1": Mix("q4_1"),
    "q4_k_s": Mix(
        "q4_k", values=Upgrade("q5_k", _first_blocks(4)), down=Upgrade("q5_k", _first_eighth)
    ),
    "q4_k_m": Mix("q4_k", values=_Q6_K_IN_HALF, down=_Q6_K_IN_HALF),
    "q5_0": Mix("q5_0", down=Upgrade("q5_1", _first_eighth)),
    "q5_1": Mix("q5_1"),
    "q5_k_s": Mix("q5_k"),
    "q5_k_m": Mix("q5_k", values=_Q6_K_IN_HALF, down=_Q6_K_IN_HALF),
    "q6_k": Mix("q6_k"),
    "q8_0": Mix("q8_0"),
    "mxfp4_moe": Mix("q8_0", experts="mxfp4"),
}
_ALIASES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}
# These formats stand in where a row is no multiple of 256.
_FALLBACKS = {
    "q2_k": "q4_0",
    "q3_k": "q4_0",
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
    "iq4_xs": "iq4_nl",
}
_WIDER_OUT_FOR_EIGHT_EXPERTS = ("q2_k", "q3_k_s", "q3_k_m", "iq4_xs", "iq4_nl", "q4_k_s", "q4_k_m")
_VALUE_ROLES = ("attention_v", "attention_qkv")
# The roles of layers that no row of the family table names.
_OTHER_ROLES = {
    "self_attn.qkv_proj": "attention_qkv",
    "linear_attn.in_proj_qkv": "attention_qkv",
    "self_attn.out_proj": "attention_out",
    "feed_forward.w2": "mlp_down",
    "shared_mlp.output_linear": "mlp_down",
    "shared_expert.down_proj": "mlp_down",
    "shared_experts.down_proj": "mlp_down",
}


def mix_name(plan: object) -> str | None:
    """Return the key in `MIXES` that `plan` names, or None if it names no mix."""
    if not isinstance(plan, str):
        return None
    name = plan.strip().lower()
    name = _ALIASES.get(name, name)
    if name not in MIXES:
        return None
    return name


def mix_formats(name: str, model: Any) -> dict[str, str]:
    """Return the weight format that the mix gives each layer of a causal language model.

    Routers, position embeddings, towers and layers whose rows no format divides are left out.
    """
    if not hasattr(model, "generate") or model.config.is_encoder_decoder:
        raise ValueError(f"{name} is a mix for causal language models; name a format instead")
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    config = model.config.get_text_config()
    sites = survey(model)
    value_sites = [site.name for site in sites if not site.special and _role(site) in _VALUE_ROLES]
    runs = column_runs(model)
    formats = {}
    for site in sites:
        if site.target is None or site.becomes(QConv2d):
            continue
        embeds_tokens = site.module is embedding or site.name.endswith(".embed_tokens_per_layer")
        if site.module is head or (embeds_tokens and embedding.weight is head.weight):
            preferred = _head_format(name)
        elif embeds_tokens:
            preferred = MIXES[name].usual
        elif site.special or site.name.endswith(".per_layer_model_projection"):
            continue
        else:
            preferred = _format_in_block(name, site, _position(site, config, value_sites), config)
        lengths = row_lengths(site.module)
        if site.name in runs:
            lengths = {runs[site.name]}
        fitting = _fitting_format(preferred, lengths)
        if fitting is not None:
            formats[site.name] = fitting
    return formats


def row_lengths(layer: nn.Module) -> set[int]:
    """Return the lengths of a layer's matrices along the axis that its products sum over."""
    if QExperts.accepts(layer) or isinstance(layer, QExperts):
        axis = -2 if layer.is_transposed else -1
        return {shape[axis] for shape in _expert_shapes(layer)}
    names = ("in_features", "nx", "embedding_dim")
    return {getattr(layer, name) for name in names if hasattr(layer, name)}


def column_runs(model: nn.Module) -> dict[str, int]:
    """Return the layers whose columns llama.cpp reorders, with how many of them stay together.

    Those are the output projections of Qwen 3.5's linear attention, if value heads share key heads.
    Trained codes can move only in whole blocks, so a block must not span two heads.
    """
    runs = {}
    for name, module in model.named_modules():
        layer: Any = module
        if hasattr(layer, "in_proj_z") and 1 < getattr(layer, "num_k_heads", 0) < layer.num_v_heads:
            runs[f"{name}.out_proj"] = layer.head_v_dim
    return runs


def _expert_shapes(layer: nn.Module) -> list[Any]:
    # A packed layer's parameters are empty, and it keeps their shapes with its codes.
    stored = [getattr(child, "stored", None) for child in layer.children()]
    packed_shapes = [weight.shape for weight in stored if weight]
    if packed_shapes:
        return packed_shapes
    return [parameter.shape for parameter in layer.parameters() if parameter.ndim == 3]


def _head_format(name: str) -> str:
    if MIXES[name].usual == "q8_0":
        return "q8_0"
    return "q6_k"


def _fitting_format(preferred: str, lengths: set[int]) -> str | None:
    """Return `preferred` or its fallback, whichever first has blocks that divide all `lengths`."""
    for descriptor in (preferred, _FALLBACKS.get(preferred, preferred)):
        block_length = QType(descriptor).format.block[1]
        if all(length % block_length == 0 for length in lengths):
            return descriptor
    return None


def _format_in_block(name: str, site: Site, position: Position, config: object) -> str:
    """Return the mix's format for a layer, with llama.cpp's exceptions for Mixtral and 70B."""
    mix = MIXES[name]
    role = _role(site)
    if mix.experts is not None and site.becomes(QExperts):
        return mix.experts
    expert_counts = [getattr(config, key, None) for key in ("num_local_experts", "num_experts")]
    if 8 in expert_counts:
        if role in ("attention_k", "attention_v", "attention_qkv"):
            return "q8_0"
        if role == "attention_out" and name in _WIDER_OUT_FOR_EIGHT_EXPERTS:
            return "q5_k"
        if role == "attention_out":
            return mix.usual

    descriptor = mix.format_for(role, position)
    is_70b = position.depth == 80 and position.heads_per_kv_head > 1
    if is_70b and role == "attention_v" and descriptor in ("q3_k", "q4_k"):
        return "q5_k"
    return descriptor


def _position(site: Site, config: Any, value_sites: list[str]) -> Position:
    if getattr(config, "is_heterogeneous", False):  # llama.cpp goes by the first block.
        config = config.per_layer_config[0]
    heads = getattr(config, "num_attention_heads", 1)
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    if site.name in value_sites:
        return Position(value_sites.index(site.name), len(value_sites), heads // kv_heads)
    indices = (int(part) for part in site.name.split(".") if part.isdigit())
    return Position(
        block=next(indices, 0),
        depth=getattr(config, "num_hidden_layers", 1),
        heads_per_kv_head=heads // kv_heads,
    )


def _role(site: Site) -> str:
    """Return the layer's role, or "" if it has none.

    A family without a row is taken to name its layers as one with a row does.
    """
    if site.role:
        return site.role
    roles = {path: role for family in FAMILIES for role, path in role_paths(family).items()}
    for path, role in (roles | _OTHER_ROLES).items():
        if site.name.endswith(f".{path}"):
            return role
    return ""
