"""Finding the operands that left their usual range, and the pages that show them."""

import re
from pathlib import Path

import pytest
import torch

import qat
import tiny
from qat import LayerSpec, Plan
from qat.numerics.findings import where_it_broke
from samples import forget_formats

PAGE = Path(__file__).parents[3] / "docs/numerics.md"


def monitored(plan, before_step):
    net = tiny.model()
    qat.prepare(net, plan)
    with qat.monitor(net, every=1) as log:
        for step in range(1, 7):
            before_step(net, step)
            qat.lm_loss(net, tiny.ids(seed=step)).backward()
            log.step()
    return log


@torch.no_grad()
def break_a_layer(net, step):
    weight = net.model.layers[1].mlp.gate_proj.weight
    if step == 4:
        weight *= 100
    if step == 6:
        weight[0, 0] = torch.nan


def test_a_divergence_is_traced_to_where_it_began(tmp_path):
    log = monitored("hif4-training", break_a_layer)
    first = log.findings()[0]
    assert (first.step, first.layer, first.operand) == (4, "model.layers.1.mlp.gate_proj", "weight")
    assert re.fullmatch(
        r"First out .*: step 4: weight of model.layers.1.mlp.gate_proj \(hif4\) reaches .*"
        r"not finite is weight of model.layers.1.mlp.gate_proj \(hif4\), at step 6.",
        where_it_broke(log.table),
    )
    qat.report_numerics(tmp_path / "page.html", {"<b>$x^$": log, "_other": log})
    page = (tmp_path / "page.html").read_text()
    assert str(first) in page and "<b>" not in page and ">&lt;b&gt;$x^$</text>" in page


def test_a_healthy_run_has_no_findings_even_if_its_formats_change():
    plan = Plan([("layers", "mxfp8-training")], [{"at": 4, "set": {"grad": "nvfp4:sr"}}])
    schedules = []

    def follow_schedule(net, step):
        if not schedules:
            schedules.append(qat.Schedule(net, plan, 6))
        schedules[0].apply(step - 1)

    log = monitored(plan, follow_schedule)
    formats = log.to_pandas().query("operand == 'dw_grad'").groupby("step").format.first()
    assert formats.tolist() == ["mxfp8e4m3:rceil"] * 4 + ["nvfp4:sr"] * 2
    assert log.findings() == [] and where_it_broke(log.table) == ""


@pytest.mark.parametrize("factor, steps, is_found", [(30, 1, False), (30, 2, True), (1e3, 1, True)])
def test_an_anomaly_must_last_or_be_large(factor, steps, is_found):
    @torch.no_grad()
    def disturb(net, step):
        weight = net.model.layers[1].mlp.down_proj.weight
        if step == 4:
            weight *= factor
        if step == 4 + steps:
            weight /= factor

    findings = monitored("int8", disturb).findings()
    assert any(finding.operand == "weight" for finding in findings) == is_found


def test_a_bad_gradient_format_needs_no_other_layer_to_stand_out():
    log = monitored(Plan([("layers.0.mlp.up_proj", LayerSpec(grad="int2:tensor"))]), lambda *_: 0)
    assert {finding.operand for finding in log.findings()} == {"dx_grad", "dw_grad"}


def test_the_manual_plots_four_formats_and_names_the_planted_layer(
    model_folder, tmp_path, monkeypatch, request
):
    request.addfinalizer(forget_formats)
    monkeypatch.chdir(tmp_path)
    scope = {}
    for code in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[:3]:
        exec(code.replace("HuggingFaceTB/SmolLM2-135M", str(model_folder)), scope)
    formats = Path("formats.html").read_text()
    assert all(f">{name}</text>" in formats for name in scope["formats"])
    named = re.findall(r"<li>step 1: \w+ of (\S+)", Path("planted.html").read_text())
    assert named and set(named) == {"model.layers.1.mlp.up_proj"}


def test_a_report_needs_logs(tmp_path):
    for logs in ({}, {"a": 3}, {"a": tmp_path / "missing.parquet"}):
        with pytest.raises(ValueError):
            qat.report_numerics(tmp_path / "page.html", logs)
    assert not any(tmp_path.iterdir())
