"""`initialise` on output heads and embeddings."""

import copy

import pytest
import torch

import qat
import tiny
from qat import LayerSpec, Plan
from qat.methods import head_fit
from qat.methods.gptq import Gptq
from qat.pipeline.blockwise import StageOptions
from qat.pipeline.checkpoints import StageCheckpoints
from qat.pipeline.managed import placement_for_reading
from qat.pipeline.stage import Calibration
from tiny import close, same

CPU = torch.device("cpu")


def prepared(original, head, table, blocks="int8"):
    net = copy.deepcopy(original)
    names = {module: name for name, module in net.named_modules()}
    sides = names[net.get_output_embeddings()], names[net.get_input_embeddings()]
    rules = zip((*sides, "mlp"), (head, table, blocks), strict=True)
    qat.prepare(net, Plan((name, LayerSpec(desc)) for name, desc in rules if desc))
    return net


def kl(net, original):
    return qat.evaluate(net, tiny.batches(2, seed=9), original).kl


def with_outliers():
    """As GPT-2 is: two channels of the head's input are huge, and their columns nearly constant."""
    net = tiny.model("gpt2")
    with torch.no_grad():
        table, norm = net.transformer.wte.weight, net.transformer.ln_f
        table[:, [3, 40]] = -0.2 + 0.002 * table[:, [3, 40]]
        norm.weight[[3, 40]], norm.bias[[3, 40]] = 50.0, 200.0
    return net


@pytest.mark.parametrize(
    "tied, head, table",
    [
        (False, "int3g32", None),
        (False, None, "int3g32"),
        (False, "nvfp4", "q4_0"),
        (True, "int3g32", "int3g32"),
        (True, "int3g32", None),
    ],
)
def test_heads_and_embeddings_beat_plain_rounding(tied, head, table):
    original = tiny.model(tie_word_embeddings=tied)
    net = prepared(original, head, table)
    before = kl(net, original)
    qat.initialise(net, tiny.batches(8))
    assert kl(net, original) < 0.9 * before
    if tied and table:
        same(net.lm_head.rounded(), net.model.embed_tokens.rounded())
    else:  # what is looked up is not moved for the head's sake
        same(net.model.embed_tokens.weight, original.model.embed_tokens.weight)


def test_a_vocabulary_is_fitted_in_parts(monkeypatch):
    nets = [prepared(tiny.model(tie_word_embeddings=False), "q4_0", "q4_1") for _ in range(2)]
    qat.initialise(nets[0], tiny.batches(2))
    monkeypatch.setattr(head_fit, "_WEIGHTS_AT_ONCE", 64 * 128)
    qat.initialise(nets[1], tiny.batches(2))
    close(*map(tiny.logits, nets))


def test_gpt_2s_head_no_longer_loses_its_input_to_8_bits():
    def kl_with_rounded_input(net):
        qat.prepare(net := copy.deepcopy(net), Plan([("lm_head", LayerSpec("q8_0", "int8sym"))]))
        return kl(net, original)

    original = with_outliers()
    net = prepared(original, "q8_0", "q8_0")
    rounded, served = kl(net, original), kl_with_rounded_input(net)
    qat.initialise(net, tiny.batches(4))
    assert kl(net, original) < rounded
    assert kl_with_rounded_input(net) < served / 20

    plain = prepared(tiny.model("gpt2"), "q8_0", "q8_0")
    qat.initialise(plain, tiny.batches(1))
    same(plain.transformer.wpe.weight, tiny.model("gpt2").transformer.wpe.weight)


def test_the_embedding_and_head_are_committed_once_and_as_they_are_in_memory(tmp_path):
    in_memory, streamed, resumed = (prepared(with_outliers(), "q5_0", "q5_0") for _ in range(3))
    qat.initialise(in_memory, tiny.batches(2))
    for net in (streamed, resumed):
        placement = placement_for_reading(CPU)
        checkpoints = StageCheckpoints(tmp_path, net, placement, 0, tmp_path / "model")
        checkpoints.stage_started("initialise")
        assert checkpoints.stored_blocks() == 3 * (net is resumed)
        data = Calibration(tiny.batches(2), ())
        Gptq(StageOptions(then_trains=True)).run(net, data, placement, checkpoints)
        same(net.state_dict(), in_memory.state_dict())
    qat.save(in_memory, tmp_path / "saved")
    qat.export(in_memory, tmp_path / "packed")
    for name in ("saved", "packed"):
        same(tiny.logits(qat.load(tmp_path / name)), tiny.logits(in_memory))


def test_a_head_is_reached_where_blocks_are_replayed():
    original = tiny.model("t5")
    qat.prepare(net := copy.deepcopy(original), Plan([("*", LayerSpec("int8"))]))
    tables = [
        name for name, m in net.named_modules() if getattr(m, "weight", 0) is net.shared.weight
    ]
    qat.prepare(net, Plan((f"^{name}", LayerSpec("int3g32")) for name in tables))
    qat.initialise(net, [{"input_ids": ids, "decoder_input_ids": ids} for ids in tiny.batches(2)])
    assert not torch.equal(net.shared.weight, original.shared.weight)
    for name in tables:
        same(net.get_submodule(name).rounded(), net.shared.rounded())
