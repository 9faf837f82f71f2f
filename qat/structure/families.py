"""The table of model families, which says where each family's block keeps its parts.

It serves what cannot be observed: fused modules, tensor-parallel splits, and the names that
runtimes and plans use. No stage needs a row. `accessors.py` reads a block's tensors through it.
"""

from dataclasses import dataclass, replace
from typing import Literal

from torch import nn


@dataclass(frozen=True)
class Family:
    """Where one family's block keeps its projections and norms. Paths are relative to it."""

    name: str
    """The `model_type` in transformers' config."""
    block: str
    """The name of the block's class."""
    attention: str
    """The module that holds the query, key and value projections."""
    qkv: tuple[str, ...]
    """Three projections inside `attention`, or one that is fused."""
    out: str
    """The attention's output projection."""
    mlp_in: tuple[str, ...]
    """The gate and up projections, or a single one. A mixture of experts has none."""
    down: str | None
    """The MLP's output projection. A mixture of experts has none."""
    norms: tuple[str, str]
    """The norms of the attention and of the MLP."""
    gated: bool = False
    """Whether the MLP has a gate. A single `mlp_in` then holds the gate's rows first."""
    interleaved: bool = False
    """Whether a fused QKV holds each key-value head's queries, key and value together."""
    transposed: bool = False
    """Whether weights are stored as [in, out]."""
    scaled: bool = True
    """Whether attention scores are divided by the root of the head's size."""
    placement: Literal["pre", "post", "branch", "sandwich"] = "pre"
    """In this order: x + f(norm(x)), norm(x + f(x)), x + norm(f(x)), x + post_norm(f(norm(x)))."""
    post_norms: tuple[str, ...] = ()
    """The norms after the attention and after the MLP, in a "sandwich"."""
    norm_style: Literal["layer", "llama", "olmo", "gemma", "t5"] = "layer"
    """LayerNorm, or RMSNorm with that family's order of casts."""
    heads: str = "config.num_attention_heads"
    """The attribute path from `attention` to the number of heads."""
    rotary: bool = False
    """Whether positions enter as rotary embeddings."""
    alibi: bool = False
    """Whether positions enter as ALiBi's biases of the scores."""


_LLAMA = Family(
    "llama",
    "LlamaDecoderLayer",
    attention="self_attn",
    qkv=("q_proj", "k_proj", "v_proj"),
    out="self_attn.o_proj",
    mlp_in=("mlp.gate_proj", "mlp.up_proj"),
    down="mlp.down_proj",
    norms=("input_layernorm", "post_attention_layernorm"),
    gated=True,
    norm_style="llama",
    rotary=True,
)
_BERT = Family(
    "bert",
    "BertLayer",
    attention="attention.self",
    qkv=("query", "key", "value"),
    out="attention.output.dense",
    mlp_in=("intermediate.dense",),
    down="output.dense",
    norms=("attention.output.LayerNorm", "output.LayerNorm"),
    placement="post",
    heads="num_attention_heads",
)
_MEGATRON_LM = Family(
    "megatron-lm",
    "ParallelTransformerLayer",
    attention="self_attention",
    qkv=("query_key_value",),
    out="self_attention.dense",
    mlp_in=("mlp.dense_h_to_4h",),
    down="mlp.dense_4h_to_h",
    norms=("input_layernorm", "post_attention_layernorm"),
    interleaved=True,
    heads="num_attention_heads_per_partition",
)
_BAICHUAN = replace(
    _LLAMA,
    name="baichuan",
    block="DecoderLayer",
    qkv=("W_pack",),
    norm_style="t5",
    heads="num_heads",
)
_POST_NORMS = ("post_attention_layernorm", "post_feedforward_layernorm")

FAMILIES: list[Family] = [
    _LLAMA,
    replace(_LLAMA, name="mistral", block="MistralDecoderLayer"),
    replace(_LLAMA, name="qwen2", block="Qwen2DecoderLayer"),
    replace(_LLAMA, name="qwen3", block="Qwen3DecoderLayer"),
    replace(_LLAMA, name="glm", block="GlmDecoderLayer", mlp_in=("mlp.gate_up_proj",)),
    replace(_LLAMA, name="mixtral", block="MixtralDecoderLayer", mlp_in=(), down=None),
    replace(_LLAMA, name="qwen3_moe", block="Qwen3MoeDecoderLayer", mlp_in=(), down=None),
    replace(
        _LLAMA,
        name="gemma2",
        block="Gemma2DecoderLayer",
        norms=("input_layernorm", "pre_feedforward_layernorm"),
        post_norms=_POST_NORMS,
        placement="sandwich",
        norm_style="gemma",
    ),
    replace(
        _LLAMA,
        name="olmo2",
        block="Olmo2DecoderLayer",
        norms=_POST_NORMS,
        placement="branch",
        norm_style="olmo",
    ),
    Family(
        "gpt2",
        "GPT2Block",
        attention="attn",
        qkv=("c_attn",),
        out="attn.c_proj",
        mlp_in=("mlp.c_fc",),
        down="mlp.c_proj",
        norms=("ln_1", "ln_2"),
        transposed=True,
        heads="num_heads",
    ),
    Family(
        "gpt_neo",
        "GPTNeoBlock",
        attention="attn.attention",
        qkv=("q_proj", "k_proj", "v_proj"),
        out="attn.attention.out_proj",
        mlp_in=("mlp.c_fc",),
        down="mlp.c_proj",
        norms=("ln_1", "ln_2"),
        scaled=False,
        heads="num_heads",
    ),
    _BERT,
    replace(
        _BERT,
        name="megatron-bert",
        block="MegatronBertLayer",
        norms=("attention.ln", "ln"),
        placement="pre",
    ),
    replace(_MEGATRON_LM, name="bloom", block="BloomBlock", heads="num_heads", alibi=True),
    _BAICHUAN,
    replace(_BAICHUAN, block="BaichuanLayer", rotary=False, alibi=True),
    _MEGATRON_LM,
    # Early versions of Megatron-LM call the module `attention`, and do not interleave the heads.
    replace(_MEGATRON_LM, attention="attention", out="attention.dense", interleaved=False),
    replace(
        _MEGATRON_LM,
        name="megatron-core",
        block="TransformerLayer",
        qkv=("linear_qkv",),
        out="self_attention.linear_proj",
        mlp_in=("mlp.linear_fc1",),
        down="mlp.linear_fc2",
        norms=("input_layernorm", "pre_mlp_layernorm"),
    ),
]


def register_family(family: Family) -> None:
    """Add a row to the table of model families.

    Args:
        family: It takes precedence over earlier rows for the same class.

    Raises:
        ValueError: `family` is not a `Family`.
    """
    if not isinstance(family, Family):
        raise ValueError(f"expected a Family, not {family!r}")
    FAMILIES.insert(0, family)


def family_of(module: nn.Module) -> Family | None:
    """Return the row that describes `module`, if it is a known block."""
    class_names = {cls.__name__ for cls in type(module).__mro__}
    for family in FAMILIES:
        # Unrelated models have classes of the same name, so the layout must fit as well.
        first_projection = f"{family.attention}.{family.qkv[0]}"
        if family.block in class_names and find(module, first_projection) is not None:
            return family
    return None


def find(module: nn.Module, path: str) -> nn.Module | None:
    """Return the submodule at `path`, or None if there is none."""
    try:
        return module.get_submodule(path)
    except AttributeError:
        return None


def child_name(parent: str, child: str) -> str:
    """Return the full name of a submodule. The root's name is empty."""
    if not parent:
        return child
    return f"{parent}.{child}"


def roles(model: nn.Module) -> dict[str, str]:
    """Return the role of each projection in the known blocks of `model`, by its full name."""
    role_by_name = {}
    for name, module in model.named_modules():
        family = family_of(module)
        if family is None:
            continue
        for role, path in role_paths(family).items():
            role_by_name[child_name(name, path)] = role
    return role_by_name


def role_paths(family: Family) -> dict[str, str]:
    """Return the path of each of a block's projections by its role, in running order."""
    qkv_roles = ["attention_qkv"]
    if len(family.qkv) == 3:
        qkv_roles = ["attention_q", "attention_k", "attention_v"]
    paths = {}
    for role, name in zip(qkv_roles, family.qkv, strict=True):
        paths[role] = f"{family.attention}.{name}"
    paths["attention_out"] = family.out
    paths.update(zip(_mlp_in_roles(family), family.mlp_in, strict=True))
    if family.down:
        paths["mlp_down"] = family.down
    return paths


def fused_sets(model: nn.Module) -> list[tuple[str, ...]]:
    """Return the names of layers that read one input, and that servers join into one matrix.

    Siblings are recognised by the table's names wherever they stand, so this also serves the many
    families that have no row but name their layers as Llama does.
    """
    known_siblings = set()
    for family in FAMILIES:
        known_siblings.add(family.qkv)
        known_siblings.add(tuple(path.split(".")[-1] for path in family.mlp_in))
    candidates = sorted(siblings for siblings in known_siblings if len(siblings) > 1)

    sets = []
    for name, module in model.named_modules():
        for siblings in candidates:
            if all(find(module, child) is not None for child in siblings):
                sets.append(tuple(child_name(name, child) for child in siblings))
    return sets


def _mlp_in_roles(family: Family) -> list[str]:
    if not family.mlp_in:
        return []
    if len(family.mlp_in) == 2:
        return ["mlp_gate", "mlp_up"]
    if family.gated:
        return ["mlp_gate_up"]
    return ["mlp_up"]
