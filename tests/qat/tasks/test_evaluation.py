import math

import pytest
import torch
import torch.nn.functional as F

import qat
import tiny
from qat.layers import loss
from tiny import close, same


@pytest.fixture(autouse=True)
def _many_chunks(monkeypatch):
    monkeypatch.setattr(loss, "_CPU_CHUNK", 1)
    monkeypatch.setattr(loss, "_CPU_SLIVER", 5 * tiny.VOCABULARY)


def pair(kind="llama"):
    net = tiny.model(kind)
    qat.prepare(net, qat.LayerSpec("int3"))
    return net, tiny.model(kind)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_metrics_equal_a_token_by_token_computation(size):
    (net, reference), ids = pair(), tiny.ids(3, 7)
    mask = torch.arange(7) < torch.tensor([[7], [4], [5]])
    rows = []
    for row, length in zip(ids, mask.sum(1), strict=True):
        for end in range(1, length):
            q, p = (
                tiny.logits(m, row[None, :end])[0, -1].detach().log_softmax(0)
                for m in (net, reference)
            )
            rows.append([-q[row[end]], (p.exp() * (p - q)).sum(), p.argmax() == q.argmax()])
    nll, kl, top1 = torch.tensor(rows).mean(0).tolist()
    parts = zip(ids.split(size), mask.long().split(size), strict=True)
    found = qat.evaluate(net, [{"input_ids": i, "attention_mask": m} for i, m in parts], reference)
    assert (found.perplexity, found.kl, found.top1) == pytest.approx(
        (math.exp(nll), kl, top1), 1e-4
    )
    assert found.tokens == len(rows) and found.kl_error > 0


def test_evaluation_changes_no_state():
    net = tiny.model().train()
    qat.prepare(net, "w4a4")
    state = {key: value.clone() for key, value in net.state_dict().items()}
    assert qat.evaluate(net, tiny.batches()).kl is None
    same(net.state_dict(), state)
    assert net.training and not net.model.layers[0].mlp.up_proj.quantizer.fastforward


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "opt"])
@pytest.mark.parametrize("distil", [False, True])
def test_the_chunked_loss_matches_plain_autograd(kind, distil):
    (net, teacher), ids = pair(kind), tiny.ids(3, 20)
    labels = ids.masked_fill(ids % 5 == 0, -100)
    counted = labels[:, 1:] != -100
    q, p = (tiny.logits(m, ids)[:, :-1][counted].log_softmax(-1) for m in (net, teacher))
    expected = F.nll_loss(q, labels[:, 1:][counted])
    if distil:
        expected = F.kl_div(q, p.detach(), reduction="batchmean", log_target=True)
    found = qat.lm_loss(net, {"input_ids": ids, "labels": labels}, teacher if distil else None)
    close(found, expected)
    close(tiny.gradients(net, found), tiny.gradients(net, expected), 1e-4)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_head_with_a_bias_matches_plain_autograd(autocast):
    net, ids = tiny.model(tie_word_embeddings=False), tiny.ids(3, 20)
    net.lm_head.bias = torch.nn.Parameter(torch.randn(tiny.VOCABULARY))
    with torch.autocast("cpu", enabled=autocast):
        found, expected = qat.lm_loss(net, ids), net(ids, labels=ids).loss
        close(torch.tensor(qat.evaluate(net, [ids]).perplexity).log(), expected.detach())
    close(found, expected)
    close(tiny.gradients(net, found), tiny.gradients(net, expected), 5e-2 if autocast else 1e-4)


def tied_case(kind="llama"):
    """Ids with repeats and the padding's id, and the gradients that transformers finds."""
    net, ids = tiny.model(kind, tie_word_embeddings=True), tiny.ids(3, 20) % 7
    assert net.get_input_embeddings().weight is net.lm_head.weight
    return net, ids, tiny.gradients(net, net(ids, labels=ids).loss)


@pytest.mark.parametrize("kind", [*tiny.CAUSAL, "mixtral", "qwen3_moe"])
def test_a_tied_embedding_gets_one_dense_gradient_however_often_backward_runs(kind):
    net, ids, expected = tied_case(kind)
    found = qat.lm_loss(net, ids)
    for scale in (3, 5):
        (found * scale).backward(retain_graph=True)
    close(tiny.gradients(net, found), expected, 1e-4)
    assert net.lm_head.weight.grad.layout == torch.strided


def test_a_loss_on_hidden_states_alone_reaches_a_tied_embedding():
    net, ids, _ = tied_case()
    seen = []
    net.model.norm.register_forward_hook(lambda module, args, output: seen.append(output))
    qat.lm_loss(net, ids), net(ids)
    found, expected = (torch.autograd.grad(h.sum(), net.lm_head.weight)[0] for h in seen)
    close(found, expected)


def test_the_loss_of_a_compiled_model_compiles_it_once():
    net, ids, expected = tied_case()
    net.model.compile(backend="aot_eager", fullgraph=True)
    for stance in ("default", "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            close(tiny.gradients(net, qat.lm_loss(net, ids)), expected, 1e-4)


def test_the_loss_itself_compiles():
    net, ids, expected = tied_case()
    found = torch.compile(qat.lm_loss, backend="aot_eager")(net, ids)
    close(tiny.gradients(net, found), expected, 1e-4)


def test_the_loss_runs_a_tied_embeddings_hooks():
    net, ids, _ = tied_case()
    net.model.embed_tokens.register_forward_hook(lambda module, args, output: output.flip(-1))
    close(qat.lm_loss(net, ids), net(ids, labels=ids).loss)


def test_the_loss_runs_a_hook_before_the_head():
    net, ids, _ = tied_case()
    net.lm_head.register_forward_pre_hook(lambda module, args: args[0].flip(-1))
    close(qat.lm_loss(net, ids), net(ids, labels=ids).loss)


def test_no_batches_is_an_error():
    with pytest.raises(ValueError, match="no batches"):
        qat.evaluate(tiny.model(), [])
