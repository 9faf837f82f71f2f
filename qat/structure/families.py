"""The table of model families: the one place that knows where a block keeps what.

A new family is a new row. `accessors.py` reads tensors through it.
"""

from dataclasses import dataclass, replace
from typing import Literal

from torch import nn


@dataclass(frozen=True)
class Family:
    """Where one family's block keeps its projections and norms. Paths are relative to it."""

    name: str
    """transformers' `model_type`."""
    block: str
    """The name of the block's class."""
    attention: str
    """The module that holds the query, key and value projections."""
    qkv: tuple[str, ...]
    """Three projections inside `attention`, or one that is fused."""
    out: str
    mlp_in: tuple[str, ...]
    """(gate, up), or one projection; none for a mixture of experts."""
    down: str | None
    norms: tuple[str, str]
    """The norms of the attention and of the MLP."""
    gated: bool = False
    """With one `mlp_in`: whether it holds the gate's rows, then the up projection's."""
    interleaved: bool = False
    """A fused QKV holds each key-value head's queries, key and value together."""
    transposed: bool = False
    """Weights are [in, out]."""
    scaled: bool = True
    placement: Literal["pre", "post", "branch", "sandwich"] = "pre"
    """x + f(norm(x)); norm(x + f(x)); x + norm(f(x)); or x + post_norm(f(norm(x)))."""
    post_norms: tuple[str, ...] = ()
    norm_style: Literal["layer", "llama", "olmo", "gemma", "t5"] = "layer"
    """LayerNorm, or RMSNorm with that family's order of casts."""
    heads: str = "config.num_attention_heads"
    """An attribute path from `attention`. The other sizes follow from the weights."""
    rotary: bool = False
    alibi: bool = False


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
_POST = ("post_attention_layernorm", "post_feedforward_layernorm")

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
        post_norms=_POST,
        placement="sandwich",
        norm_style="gemma",
    ),
    replace(
        _LLAMA,
        name="olmo2",
        block="Olmo2DecoderLayer",
        norms=_POST,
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
    # Its earliest layers call the module `attention`, and stack whole Q, K and V.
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
    """The row that describes `module`, if it is a known block."""
    names = {cls.__name__ for cls in type(module).__mro__}
    for family in FAMILIES:
        if (
            family.block in names
            and find(module, f"{family.attention}.{family.qkv[0]}") is not None
        ):
            return family
    return None


def find(module: nn.Module, path: str) -> nn.Module | None:
    try:
        return module.get_submodule(path)
    except AttributeError:
        return None


def roles(model: nn.Module) -> dict[str, str]:
    """The role of each projection in the known blocks of `model`, by its name."""
    found = {}
    for name, module in model.named_modules():
        if family := family_of(module):
            prefix = f"{name}." if name else ""
            found.update({prefix + path: role for role, path in role_paths(family).items()})
    return found


def role_paths(family: Family) -> dict[str, str]:
    """A block's projections, in the order in which they run."""
    qkv = ("q", "k", "v") if len(family.qkv) == 3 else ("qkv",)
    mlp = {2: ("gate", "up"), 1: ("gate_up" if family.gated else "up",), 0: ()}[len(family.mlp_in)]
    return {
        **{
            f"attention_{r}": f"{family.attention}.{p}"
            for r, p in zip(qkv, family.qkv, strict=True)
        },
        "attention_out": family.out,
        **{f"mlp_{r}": path for r, path in zip(mlp, family.mlp_in, strict=True)},
        **({"mlp_down": family.down} if family.down else {}),
    }


def fused_sets(model: nn.Module) -> list[tuple[str, ...]]:
    """The names of layers that read one input, and that servers join into one matrix.

    Siblings are recognised by the table's names wherever they stand, so this also serves the many
    families that have no row but name their layers as Llama does.
    """
    known = {f.qkv for f in FAMILIES} | {
        tuple(p.split(".")[-1] for p in f.mlp_in) for f in FAMILIES
    }
    return [
        tuple(f"{name}.{child}" if name else child for child in siblings)
        for name, module in model.named_modules()
        for siblings in sorted(known)
        if len(siblings) > 1 and all(find(module, child) is not None for child in siblings)
    ]
