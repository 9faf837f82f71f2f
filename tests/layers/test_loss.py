"""The loss and its gradient against autograd in float64, in eager and through the compiler."""

import math

import pytest
import torch
import torch.nn.functional as F

from qat.layers import loss
from qat.layers.loss import Logits, summed_loss
from tiny import close


@pytest.fixture(params=["eager", "compiled"])
def way(request, device, monkeypatch):
    """A GPU compiles as it does for users. A CPU traces the same graph, and makes no kernel."""
    monkeypatch.setattr(loss, "_compiler_failed", False)
    monkeypatch.setattr(loss, "_COMPILED_DEVICES", ())
    if request.param == "compiled":
        monkeypatch.setattr(loss, "_COMPILED_DEVICES", (device,))
        monkeypatch.setattr(loss, "_LEAST_COMPILED", 1)
        torch.compiler.reset()
        if device == "cpu":
            traced = torch.compile(loss._losses_and_gradient, backend="aot_eager", fullgraph=True)
            monkeypatch.setattr(loss, "_compiled", lambda: traced)
    yield
    assert not loss._compiler_failed


def in_float64(logits, target, counted):
    log_q = logits.compute()[counted].log_softmax(-1)
    if isinstance(target, Logits):
        return F.kl_div(log_q, target.compute()[counted].double().softmax(-1), reduction="sum")
    return F.nll_loss(log_q, target[counted], reduction="sum")


@pytest.mark.parametrize(
    "distils, dtype, has_head, softcap",
    [
        (True, torch.bfloat16, False, None),
        (True, torch.float32, True, 3.0),
        (False, torch.bfloat16, False, 30.0),
        (False, torch.float32, True, None),
    ],
)
def test_the_loss_and_its_gradient(way, device, distils, dtype, has_head, softcap):
    torch.manual_seed(0)
    leaves = [(4 * torch.randn(9, 300)).to(device, dtype)]
    if has_head:
        leaves += [0.05 * torch.randn(300, 300, device=device), torch.randn(300, device=device)]
    counted = torch.arange(9, device=device) % 4 > 0
    target = torch.randint(300, (9,), device=device)
    if distils:
        target = Logits((4 * torch.randn(9, 300) - 50).to(device, dtype))
        target.hidden[~counted] = torch.nan
        target.hidden[:, 7] = -torch.inf
    leaves = [leaf.requires_grad_() for leaf in leaves]
    wide = [leaf.detach().double().requires_grad_() for leaf in leaves]

    found = summed_loss(Logits(*leaves, softcap=softcap), target, counted)
    expected = in_float64(Logits(*wide, softcap=softcap), target, counted)
    close(found.double(), expected)
    gradients = zip(*map(torch.autograd.grad, (found, expected), (leaves, wide)), strict=True)
    for ours, theirs in gradients:
        close(ours.double(), theirs, max(1e-5, torch.finfo(dtype).eps))


def test_logits_that_are_masked_far_apart_or_broken(way, device):
    inf, nan = torch.inf, torch.nan
    student = [[0, 0, -inf], [0, -200, 1], [0, -inf, 0], [0, nan, 0], [0, 0, 0], [0, inf, 0]]
    teacher = [[1, 1, -inf], [-200, 0, -200], [0, 0, 0], [0, 0, 0], [nan, 0, 0], [0, 0, 0]]
    student, teacher = (Logits(torch.tensor(rows, device=device)) for rows in (student, teacher))
    losses = loss.losses_and_gradient(student, teacher, None, None).tolist()
    assert losses[:2] == pytest.approx([0, 201.31326], abs=1e-4)
    assert 1e29 < losses[2] < inf and all(map(math.isnan, losses[3:]))


def test_a_small_divergence_keeps_its_digits():
    torch.manual_seed(0)
    teacher = 4 * torch.randn(16, 50_000) - 100
    student = teacher + 0.05 * torch.randn_like(teacher)
    expected = in_float64(Logits(student.double()), Logits(teacher), slice(None))
    close(summed_loss(Logits(student), Logits(teacher)).double(), expected, 1e-3)


def test_a_compiler_that_fails_is_named_once_and_changes_no_result(monkeypatch, caplog):
    def broken(graph, inputs):
        raise RuntimeError("no Triton here")

    logits, labels = torch.randn(5, 40), torch.arange(5)
    monkeypatch.setattr(loss, "_compiler_failed", False)
    monkeypatch.setattr(loss, "_COMPILED_DEVICES", ("cpu",))
    monkeypatch.setattr(loss, "_LEAST_COMPILED", 1)
    failing = torch.compile(loss._losses_and_gradient, backend=broken)
    monkeypatch.setattr(loss, "_compiled", lambda: failing)
    monkeypatch.setattr(loss.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(loss.logger, "propagate", False)
    for _ in range(2):
        close(summed_loss(Logits(logits), labels), F.cross_entropy(logits, labels, reduction="sum"))
    assert caplog.text.count("no Triton here") == 1
