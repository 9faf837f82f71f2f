"""Gradients against the float ones, and runs side by side."""

import json

import pytest
import torch
import torch.nn.functional as F

import qat
import tiny
from qat.config.base import as_flags
from qat.conversion.modes import quantized_layers
from qat.numerics.gradients import float_gradients, gradient_errors
from qat.pipeline.managed import Managed


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_gradient_errors_equal_a_plain_computation(kind):
    plain, net = tiny.model(kind), tiny.model(kind)
    qat.prepare(net, qat.LayerSpec("int8", "int8", "mxfp4:sr"))
    # The first layers then compute no dX, as in the comparison, and so draw the same noise.
    net.requires_grad_(False)
    for layer in quantized_layers(net).values():
        layer.requires_grad_()

    def losses(model=net):
        return (qat.lm_loss(model, batch) for batch in tiny.batches(2, 8))

    def gradients(model):
        model.zero_grad()
        for loss in losses(model):
            loss.backward()
        named = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
        return {name.removesuffix(".weight"): p.grad.flatten().clone() for name, p in named}

    torch.manual_seed(1)
    errors = gradient_errors(net, losses, float_gradients(net, losses), draws=3)
    assert len(errors) >= 8 and all(p.grad is None for p in net.parameters())
    torch.manual_seed(1)
    draws, expected = [gradients(net) for _ in range(3)], gradients(plain)
    for name, error in errors.items():
        f = expected[name]
        g = torch.stack([draw[name] for draw in draws])
        variance = float(g.var(0).sum() / (f @ f))
        squared_bias = float((g.mean(0) - f).square().sum() / (f @ f)) - variance / 3
        cosine = float(F.cosine_similarity(g, f[None]).mean())
        assert error.cosine == pytest.approx(cosine, abs=1e-4)
        assert error.variance == pytest.approx(variance, rel=1e-3)
        assert error.bias**2 == pytest.approx(max(squared_bias, 0), abs=1e-5)


def test_compare_tells_gradient_formats_apart(run_settings, tmp_path, capsys, monkeypatch):
    keys = ("model", "data", "seq_len", "calibration_tokens", "eval_windows")
    formats = "hif4/hif4,hif4-training,none/none/mxfp4,none/none/mxfp4:rceil:sr"
    command = ["compare", *as_flags({key: run_settings[key] for key in keys}), "--formats"]
    output = ["--output", str(tmp_path / "page.html")]
    assert qat.main([*command, formats, *output]) == 0
    assert "gradient cosine" in capsys.readouterr().out
    _, forward, training, nearest, random = json.loads((tmp_path / "page.json").read_text())[
        "formats"
    ]
    assert forward["kl"] == training["kl"]
    assert forward["gradient_cosine"] != training["gradient_cosine"]
    assert forward["gradient_backward_cosine"] == pytest.approx(1)
    assert 0.999 > training["gradient_backward_cosine"] > training["gradient_cosine"] > 0.5
    assert nearest["gradient_backward_cosine"] == pytest.approx(nearest["gradient_cosine"])
    assert random["gradient_variance"] > nearest["gradient_variance"] == 0
    assert random["gradient_bias"] < nearest["gradient_bias"] / 2
    assert {"cosine", "bias", "variance", "kl"} < set(
        random["layers"]["model.layers.0.mlp.up_proj"]
    )
    assert "<h2>Gradients</h2>" in (tmp_path / "page.html").read_text()

    # A model that is loaded a block at a time runs each block again in backward.
    monkeypatch.setattr(Managed, "upcasts_whole", lambda *_: False)
    assert qat.main([*command, "hif4-training", *output, "--overwrite"]) == 0
    _, streamed = json.loads((tmp_path / "page.json").read_text())["formats"]
    assert streamed["gradient_cosine"] == pytest.approx(training["gradient_cosine"], abs=1e-3)

    (tmp_path / "page.json").write_text("{}")
    assert qat.main([*command, "int8", *output, "--overwrite"]) == 1
    assert qat.main([*command, "a/b/c/d", "--output", str(tmp_path / "new.html")]) == 1
    assert (tmp_path / "page.json").read_text() == "{}"


def test_compare_overlays_runs_and_logs(request, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = tiny.model()
    qat.prepare(net, "fp8-training")
    with qat.monitor(net) as log:
        qat.lm_loss(net, tiny.ids()).backward()
    log.save("own.parquet")
    released = request.config.rootpath / "tests/qat/released"
    for name in ("runs-1", "runs-3"):
        (tmp_path / name).symlink_to(released / name / "finished")
    assert qat.main(["compare", "runs-1", "runs-3", "own.parquet"]) == 0
    page = (tmp_path / "compare.html").read_text()
    assert all(f">{text}</text>" in page for text in ("runs-1", "runs-3", "own", "dw_grad"))
    runs = json.loads((tmp_path / "compare.json").read_text())["runs"]
    assert runs[1]["kl"] > 0 and 20 < runs[2]["snr_db"]["dw_grad"] < 30

    assert qat.main(["compare", "runs-1", "--overwrite"]) == 0
    assert qat.main(["compare", "runs-1", "--overwrite", "--formats", "int8"]) == 1
    assert qat.main(["compare", ".", "--overwrite"]) == 1
    assert "is not the folder of a run" in capsys.readouterr().err
