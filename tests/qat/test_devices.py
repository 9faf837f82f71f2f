"""Work on a second device, the choice of one, and numerics that do not depend on its settings."""

from functools import partial

import pytest
import torch

import launching
import on_device
import qat
import stand_in
import tiny
from qat.methods.layer_fit import HessianAccumulator
from qat.qtypes.kernels import cpu
from qat.structure.matrices import Group, Matrix
from qat.utils.devices import choose_device
from qat.verification import kernel_check
from tiny import close


@pytest.mark.parametrize("name", on_device.SCENARIOS)
@pytest.mark.parametrize("kind", [stand_in.NAME, *["cuda"] * torch.cuda.is_available()])
def test_on_a_second_device(kind, name, run_settings):
    processes = launching.start(1, on_device.run, kind, name, run_settings)
    assert launching.finish(processes, 600) == [0]


def test_a_device_that_is_not_there_is_named():
    assert choose_device(" CPU ") == torch.device("cpu")
    for name, message in (
        ("gpu", "no device 'gpu'; this machine has cpu"),
        ("xpu", "no xpu"),
        ("cuda:99", "no cuda"),
    ):
        with pytest.raises(ValueError, match=message):
            choose_device(name)


def test_statistics_are_fp32_whatever_autocast_and_tf32_say(device, request):
    """These integers' sums stay under 2^24, so fp32 holds them exactly in any order."""
    layer, x = qat.QLinear(300, 8).to(device), torch.randint(-63, 64, (4096, 300), device=device)
    layer.configure(qat.LayerSpec("int4"))
    for library, lower in (
        (torch.backends.cuda.matmul, "tf32"),
        (torch.backends.mkldnn.matmul, "bf16"),
    ):
        request.addfinalizer(partial(setattr, library, "fp32_precision", library.fp32_precision))
        library.fp32_precision = lower
    with torch.autocast(device, torch.bfloat16), torch.no_grad():
        (statistics := HessianAccumulator(Group((Matrix(layer),)))).add(x.bfloat16())
    exact = x.bfloat16().cpu().double()
    close(statistics.hessian.tril().cpu(), (exact.T @ exact).tril().float(), 0)
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


def test_overflow_in_fp16_is_named_before_any_work(run_settings, tokenizer, tmp_path):
    net = tiny.model()
    net.model.layers[0].mlp.down_proj.weight.data *= 1e5
    net.bfloat16().save_pretrained(tmp_path / "large")
    tokenizer.save_pretrained(tmp_path / "large")
    with pytest.raises(ValueError, match=r"overflow fp16.*--mixed-precision bf16"):
        qat.train(**run_settings | {"model": str(tmp_path / "large"), "mixed_precision": "fp16"})
    assert not (tmp_path / "run").exists()


def test_the_check_prints_every_kernel_and_finds_a_wrong_one(capsys, monkeypatch):
    monkeypatch.setattr(kernel_check, "FORMATS", {"nvfp4": qat.QType("nvfp4").format})
    words = ["info", "--check", "--device=cpu", "--check-size=128"]
    assert qat.main(words) == 0
    printed = capsys.readouterr().out
    for kernel in ("quantize", "unpack", "best_factors", "round_panel", "keep_mask", "low-bit"):
        assert f"\n{kernel} " in printed
    monkeypatch.setattr(cpu, "round_panel", lambda *_: None)
    assert qat.main(words) == 1
