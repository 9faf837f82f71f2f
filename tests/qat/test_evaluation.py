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


def test_no_batches_is_an_error():
    with pytest.raises(ValueError, match="no batches"):
        qat.evaluate(tiny.model(), [])
