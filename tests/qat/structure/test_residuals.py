"""Which layers add to the residual stream is observed, for families with a row and without."""

import copy

import pytest
import torch

import census
import qat
import tiny
from qat.structure.families import family_of
from qat.structure.residuals import ResidualProbe
from qat.structure.stacks import stack_of
from qat.structure.trace import trace
from qat.utils.batches import call

ATTENTION = {"self_attn.o_proj": "input_layernorm"}
BOTH = ATTENTION | {"mlp.down_proj": "post_attention_layernorm"}


def observed(net, ids=None, plan=qat.LayerSpec("int8")):  # noqa: B008
    """For the last block, the name of each adding layer's norm."""
    qat.prepare(net, plan)
    block = stack_of(net)[-1]
    batch = {"input_ids": tiny.ids() % 300 if ids is None else ids}
    with torch.no_grad():
        groups = trace(block, lambda: call(net, batch))
    names = {module: name for name, module in block.named_modules()}
    return {names[g.first.module]: names[g.residual] for g in groups if g.residual is not None}


@pytest.mark.parametrize("kind", [*tiny.FAMILIES, "mixtral", "qwen3_moe"])
@pytest.mark.parametrize("precision", ["fp32", "autocast", "bf16"])
def test_a_family_with_a_row_gives_what_the_row_says(kind, precision):
    net = tiny.model(kind)
    family = family_of(stack_of(net)[-1])
    expected = {}
    if family.placement == "pre":
        pairs = zip((family.out, family.down), family.norms, strict=True)
        expected = {layer: norm for layer, norm in pairs if layer}
    if precision == "bf16":
        net.bfloat16()
    with torch.autocast("cpu", enabled=precision == "autocast"):
        assert observed(net) == expected


@pytest.mark.parametrize(
    "kind, changes, expected",
    [
        ("phi3", {}, BOTH),
        ("smollm3", {}, BOTH),
        ("gpt_oss", {}, ATTENTION),
        ("mamba2", {}, {"mixer.out_proj": "norm"}),
        ("olmo", {}, BOTH),  # its norms have no weights
        ("cohere2", {}, {"mlp.down_proj": "input_layernorm"}),  # side by side, so only the last
        (
            "deepseek_v3",
            {},
            ATTENTION | {"mlp.shared_experts.down_proj": "post_attention_layernorm"},
        ),
        ("qwen2_moe", {}, ATTENTION),  # a gate scales its shared expert
        ("granite", {"residual_multiplier": 0.22}, {}),
        ("gemma3_text", {}, {}),
        ("olmo3", {}, {}),
        ("bloom", {"apply_residual_connection_post_layernorm": True}, {}),
    ],
)
def test_other_families(kind, changes, expected):
    assert observed(census.build(kind, **changes)) == expected


def test_of_parallel_branches_the_last_quantized_one_repairs():
    plan = qat.Plan([("self_attn", qat.LayerSpec("int8"))])
    assert observed(census.build("cohere2"), plan=plan) == ATTENTION


@pytest.mark.parametrize("kind, expected", [("llama", BOTH), ("gemma2", {}), ("olmo2", {})])
@pytest.mark.parametrize("trouble", ["zero layers", "a massive stream", "one token"])
def test_neither_the_weights_nor_the_batch_decide(kind, expected, trouble):
    net = tiny.model(kind).bfloat16()
    with torch.no_grad():
        if trouble == "zero layers":
            for weight in stack_of(net).parameters():
                weight.zero_()
        if trouble == "a massive stream":
            net.get_input_embeddings().weight.mul_(1e8)
    assert observed(net, tiny.ids(1, 1) if trouble == "one token" else None) == expected


@pytest.fixture(scope="module")
def text(tokenizer):
    ids = torch.tensor(tokenizer(" ".join(tiny.sentences(1000)))["input_ids"])
    return ids[: 8192 + 1024].view(-1, 32)


@pytest.mark.parametrize("kind", ["phi3", "smollm3", "gpt_neox", "cohere2", "opt", "deepseek_v3"])
def test_the_repair_lowers_the_kl_of_a_family_without_a_row(
    kind, text, monkeypatch, record_property
):
    original = census.build(kind)
    train, held_out = text.split(256)
    optimizer = torch.optim.AdamW(original.parameters(), 3e-3)
    for batch in train.split(8):
        qat.lm_loss(original, batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    def kl():
        net = copy.deepcopy(original)
        qat.prepare(net, qat.LayerSpec("int3g32"))
        qat.initialise(net, [train])
        return qat.evaluate(net, [held_out], original).kl

    repaired = kl()
    monkeypatch.setattr(ResidualProbe, "readers", lambda probe: {})
    unrepaired = kl()
    record_property("kl", (repaired, unrepaired))
    assert repaired < unrepaired
