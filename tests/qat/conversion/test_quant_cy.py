"""The functions that keep quant_cy's signatures."""

import copy
import json

import pytest
import torch
from torch import nn

import qat
from qat import LayerSpec
from qat.conversion.calibration_files import shapes_of, write_ranking, write_sparsity


@pytest.fixture
def net():
    return nn.Sequential(*(nn.Linear(32, 32) for _ in range(4)))


def test_inputs_follow_the_weights_unless_given_their_own(net):
    qat.replace_linear(net, "hif4", exclude_layers=["3"])
    assert net[0].spec == LayerSpec("hif4", "hif4", "hif4") and type(net[3]) is nn.Linear
    qat.assign_qparams(net, "mxfp4")
    assert net[0].spec == LayerSpec("mxfp4", "mxfp4", "mxfp4")
    qat.assign_qparams(net, "mxfp4", "int8")
    qat.replace_linear(net, "nvfp4", quant_grad=False)
    assert net[0].spec == LayerSpec("nvfp4", "int8") and net[3].spec == LayerSpec("nvfp4", "nvfp4")


def test_transfer_takes_the_parameters(net):
    layer = qat.QLinear(32, 32)
    layer.transfer(net[0])
    assert layer.weight is net[0].weight and layer.bias is net[0].bias
    with pytest.raises(ValueError, match="shape"):
        qat.QLinear(8, 8).transfer(net[0])


def test_sparse_replacements(net):
    qat.replace_sparse_linear(net, {"1": 0.5})
    assert [type(layer) for layer in net] == [qat.SLinear] * 4
    assert [layer.sparse_ratio for layer in net] == [0, 0.5, 0, 0]
    qat.replace_sparse_quant_linear(net, "hif4", calibration_dict={"2": 0.25})
    assert isinstance(net[2], qat.QLinear) and net[2].spec == LayerSpec(
        *["hif4"] * 3, sparsity=0.25
    )
    for bad, message in (({"9": 0.1}, "another model"), ({"1": 1.0}, r"\[0, 1\)")):
        with pytest.raises(ValueError, match=message):
            qat.replace_sparse_linear(net, bad)


@pytest.mark.parametrize("source", ["argument", "json", "pt"])
def test_the_most_harmed_layers_get_the_wide_format(net, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ranking = [("2", 0.1), ("0", 0.2), ("3", 0.3), ("1", 0.9)]
    (tmp_path / "mix_fp").mkdir()
    if source == "json":
        write_ranking("mix_fp/mixfp_err_hifx4.json", ranking)
    elif source == "pt":
        torch.save(ranking, "mix_fp/mixfp_err_hifx4.pt")
    qat.replace_linear_mixfp(
        net, "hif4", "hif8", 0.6, errors=ranking if source == "argument" else None
    )
    assert [layer.spec.weight.desc for layer in net] == ["hif4", "hif8", "hif4", "hif8"]


def test_a_ranking_file_is_never_unpickled_freely(net, tmp_path):
    torch.save([("0", nn.ReLU())], tmp_path / "errors.pt")
    with pytest.raises(ValueError, match="plain data"):
        qat.replace_linear_mixfp(net, "hif4", "hif8", 0.5, errors=tmp_path / "errors.pt")


def test_a_format_carries_its_axis_to_the_functions():
    x, plain = torch.randn(64, 32, requires_grad=True), qat.QType("hif4")
    turned, expected = plain.dim(0), qat.fake_quantize(x.T, "hif4").T
    assert plain.axis == -1 and not torch.equal(qat.quant_func(x, plain), expected)
    for options in ({}, {"force_py": True, "force_fp32": True}):
        found = qat.quant_dequant_float(x, turned, **options)
        assert torch.equal(found, expected) and not found.requires_grad
    (found := qat.quant_func(x, turned)).backward(slope := torch.randn(64, 32))
    assert torch.equal(found, expected) and torch.equal(x.grad, slope)


def test_fast_forward_can_be_set_on_a_layer(net, monkeypatch):
    net[1]._fast_forward = True
    qat.replace_linear(net, "mxfp4")
    net[0]._fast_forward = True
    assert [layer._fast_forward for layer in net] == [True, True, False, False]
    expected = net[:2](x := torch.randn(4, 32))
    monkeypatch.setattr("qat.layers.core.cast_weight", None)  # nothing is rounded again
    with torch.no_grad():
        assert torch.equal(net[:2](x), expected)


def test_gradients_take_the_format_that_is_given(net):
    report = qat.replace_linear(net, "hif4", in_Q="none", quant_grad="hif8")
    assert "weight=hif4, input=none, grad=hif8" in str(report)
    x, dy = torch.randn(4, 32, requires_grad=True), torch.randn(4, 32)
    net[0](x).backward(dy)
    expected = qat.fake_quantize(dy, "hif8") @ qat.fake_quantize(net[0].weight, "hif4")
    torch.testing.assert_close(x.grad, expected)

    qat.assign_qparams(net, "mxfp4", "int8")
    net[0].set_quant_output("fp8")
    assert net[0].spec == LayerSpec("mxfp4", "int8", "hif8", output="fp8")
    net[1].set_quant_grad("none")
    assert net[1].spec == LayerSpec("mxfp4", "int8")


def test_a_wrong_format_of_gradients_changes_no_layer(net):
    with pytest.raises(ValueError, match="hif9x"):
        qat.replace_linear(net, "hif4", quant_grad="hif9x")
    assert type(net[0]) is nn.Linear


def test_gradients_that_follow_float_inputs_are_shown_as_float(net, caplog):
    report = qat.replace_linear(net, "hif4", in_Q="none", quant_grad=True)
    assert "weight=hif4, input=none, grad=none" in str(report)
    assert "No gradient is quantized" in caplog.text


@pytest.mark.parametrize("qdim, window", [(-2, 3), (1, 0), (-2, 40), (-1, 20)])
def test_a_sliding_window_stays_in_float_and_reaches_no_scale(qdim, window):
    x = torch.randn(2, 10, 64, generator=torch.Generator().manual_seed(0))
    old = max(x.shape[qdim] - window, 0)
    x.narrow(qdim, old, x.shape[qdim] - old).mul_(100)
    x.requires_grad_()
    rounded = qat.quant_slide_window(x, "nvfp4", qdim=qdim, win_size=window)
    expected = x.detach().clone()
    expected.narrow(qdim, 0, old).copy_(qat.quant_dequant_float(x.narrow(qdim, 0, old), "nvfp4"))
    assert torch.equal(rounded, expected)
    (rounded * x.detach()).sum().backward()
    assert torch.equal(x.grad, x)
    with pytest.raises(ValueError, match="at least 0"):
        qat.quant_slide_window(x, "nvfp4", win_size=-1)


def test_the_loaded_contents_of_our_files_serve_as_the_files_do(net, tmp_path):
    write_sparsity(tmp_path / "s.json", {"1": 0.5}, None, model="m", shapes=shapes_of(net))
    contents = json.loads((tmp_path / "s.json").read_text())
    with pytest.raises(ValueError, match="another model"):
        qat.replace_sparse_linear(net, contents | {"shapes": "0"})
    with pytest.raises(ValueError, match="not a qat-ranking"):
        qat.replace_linear_mixfp(net, "mxfp4", "mxfp8", 0.5, errors=contents)
    qat.replace_sparse_linear(net, contents)
    assert [layer.sparse_ratio for layer in net] == [0, 0.5, 0, 0]


def test_the_sparse_and_mixfp_swaps_take_exclusions(net):
    sparse, both = copy.deepcopy(net), copy.deepcopy(net)
    ratios = {"0": 0.5, "3": 0.5}
    qat.replace_sparse_linear(sparse, ratios, exclude_layers=["3"])
    qat.replace_sparse_quant_linear(both, "hif4", calibration_dict=ratios, exclude_layers=["3"])
    assert sparse[0].sparse_ratio == both[0].sparse_ratio == 0.5
    errors = [(str(index), index) for index in range(4)]
    report = qat.replace_linear_mixfp(net, "int4", "int8", 0.4, errors=errors, exclude_layers=["3"])
    assert [str(layer.spec.weight) for layer in net[:3]] == ["int4", "int4", "int8"]
    assert type(net[3]) is type(sparse[3]) is type(both[3]) is nn.Linear
    assert report.left == {"3": "excluded by '3'"}
