"""The monitor's figures against plain computations, and that training cannot notice it."""

import math
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import monitor_workers
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import launching
import qat
import tiny
from qat import LayerSpec, QType
from qat.conversion.modes import quantizers
from qat.conversion.presets import PRESETS
from qat.numerics.tables import OPERANDS, read_table
from qat.qtypes import hadamard
from qat.qtypes.ops import quantize
from samples import DESCRIPTORS


def randn(*shape, seed=0):
    """Heavy tails, so that some values underflow and some clip."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator) * torch.randn(shape, generator=generator)


def rows_of(log, layer="0"):
    return {row["operand"]: row for row in log.table.to_pylist() if row["layer"] == layer}


def one_step(layer, spec, x, dy, **options):
    net = nn.Sequential(layer)
    qat.prepare(net, spec)
    with qat.monitor(net, **{"sample_size": None} | options) as log:
        net(x.clone().requires_grad_()).backward(dy)
    return rows_of(log)


def rounded(x, qtype, dim=-1):
    return qat.fake_quantize(x, qtype, dim, backend="reference")


def check(row, x, q):
    x, q = x[x != 0].double(), q[x != 0].double()
    error = q - x
    expected = {
        "count": len(x),
        "snr_db": 10 * math.log10(x.square().sum() / error.square().sum()),
        "underflow": float((q == 0).double().mean()),
        "bias": float(error @ x / (x @ x)),
        "mean_error": float(error.mean() / x.square().mean().sqrt()),
    }
    assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-7)
    assert sum(row["code_counts"]) == sum(row["scale_counts"]) == len(x)


@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.filterwarnings("ignore:nvf4 has no tensor scale")
def test_all_six_operands_in_every_format_equal_a_plain_computation(rotate):
    x, dy = randn(37, 72), randn(37, 40, seed=1)
    for qtype in [each for each in DESCRIPTORS if ":sr" not in each]:
        layer = nn.Linear(72, 40)
        w = layer.weight.data = randn(40, 72, seed=2)
        spec = LayerSpec(qtype, qtype, qtype, dx_weight=qtype, dw_input=qtype, hadamard=rotate)
        rows = one_step(layer, spec, x, dy)
        dw_x, dw_dy = x, dy
        if rotate:
            dw_x, dw_dy = (hadamard.rotate(F.pad(each, (0, 0, 0, 11)), 0) for each in (x, dy))
        operands = {"weight": (w, 1), "input": (x, 1), "dx_grad": (dy, 1), "dx_weight": (w, 0)}
        operands |= {"dw_grad": (dw_dy, 0), "dw_input": (dw_x, 0)}
        assert list(rows) == list(OPERANDS)
        for name, (values, dim) in operands.items():
            check(rows[name], values, rounded(values, qtype, dim))
        assert rows["dw_grad"]["largest"] == dy.abs().max()
        # These are indeed the operands that the layer multiplies.
        tiny.close(layer.weight.grad, rounded(dw_dy, qtype, 0).T @ rounded(dw_x, qtype, 0))


@pytest.mark.parametrize("size", [1, 1e-25])
def test_clipping_and_histograms_follow_the_definition_of_mxfp4(size):
    x = randn(8, 64) * size
    row = one_step(nn.Linear(64, 4), LayerSpec(input="mxfp4"), x, randn(8, 4))["input"]
    blocks = x.view(-1, 32)
    exponents = blocks.abs().amax(1, keepdim=True).log2().floor() - 2
    assert 0 < row["clipped"] == float((blocks.abs() / 2**exponents > 6).double().mean())
    codes = rounded(blocks, "mxfp4") / 2**exponents
    assert len(row["code_levels"]) == 15
    assert row["code_counts"] == [int((codes == level).sum()) for level in row["code_levels"]]
    used, counts = exponents.unique(return_counts=True)
    assert (row["scale_exponents"], row["scale_counts"]) == (used.tolist(), (32 * counts).tolist())
    check(row, x, rounded(x, "mxfp4"))
    for never_clips in ("mxfp4:rceil", "fp8", "int8sym"):
        rows = one_step(nn.Linear(64, 4), LayerSpec(input=never_clips), x, randn(8, 4))
        assert rows["input"]["clipped"] == 0


def test_stochastic_rounding_shows_as_more_noise_and_no_bias():
    x, dy = randn(512, 8), randn(512, 256, seed=1)
    nearest = one_step(nn.Linear(8, 256), LayerSpec(grad="mxfp4:rceil"), x, dy)["dx_grad"]
    random = one_step(nn.Linear(8, 256), LayerSpec(grad="mxfp4:rceil:sr"), x, dy)["dx_grad"]
    torch.manual_seed(0)
    noise = (rounded(dy, "mxfp4:rceil:sr") - dy).square().sum()
    assert random["snr_db"] == pytest.approx(10 * math.log10(dy.square().sum() / noise), abs=0.2)
    assert abs(random["bias"]) < 2e-3 < abs(nearest["bias"])


@pytest.mark.parametrize("preset", ["nvfp4-training", "hif4-training", "fp8-training"])
def test_a_sample_is_close_to_the_whole(preset):
    layer, x, dy = nn.Linear(512, 384), randn(256, 512), randn(256, 384, seed=1)
    x[3, 5] = 1e3
    layer.weight.data = randn(384, 512, seed=2)
    whole = one_step(layer, preset, x, dy)
    for name, row in one_step(layer, preset, x, dy, sample_size=2**14).items():
        assert row["count"] == 2**14 and row["largest"] == whole[name]["largest"]
        assert row["underflow"] == pytest.approx(whole[name]["underflow"], abs=0.02)
        if "input" not in name:  # The outlier is most of that one's signal.
            assert row["snr_db"] == pytest.approx(whole[name]["snr_db"], abs=0.6)


def test_convolutions_block_each_operand_as_their_products_do():
    x, dy = randn(3, 40, 5, 5), randn(3, 36, 5, 5, seed=1)
    layer = nn.Conv2d(40, 36, 3, padding=1, groups=2)
    rows = one_step(layer, PRESETS["mxfp8-training"], x, dy)
    patches = F.unfold(x, 3, padding=1).transpose(1, 2).flatten(0, 1)
    operands = {
        "input": (x.unflatten(1, (2, 20)), 2),
        "weight": (layer.weight.data, 1),
        "dx_weight": (layer.weight.data.unflatten(0, (2, 18)), 1),
        "dx_grad": (dy.unflatten(1, (2, 18)), 2),
        "dw_grad": (dy.permute(0, 2, 3, 1).flatten(0, 2), 0),
        "dw_input": (patches, 0),
    }
    for name, (values, dim) in operands.items():
        check(rows[name], values, rounded(values, "mxfp8:rceil", dim))


def test_a_write_to_the_output_hides_no_gradient():
    net = nn.Sequential(nn.Linear(32, 32), nn.ReLU(inplace=True))
    qat.prepare(net, LayerSpec(grad="mxfp4"))
    dy = randn(2, 8, 32, seed=1)
    with qat.monitor(net) as log:
        y = net(randn(2, 8, 32))
        y.backward(dy)
    rows = rows_of(log)
    dy = (dy * (y > 0)).flatten(0, 1)
    check(rows["dw_grad"], dy, rounded(dy, "mxfp4", 0))
    assert "dx_grad" not in rows  # Nothing needs the first layer's dX.
    assert rows["weight"]["format"] == "none" and rows["weight"]["snr_db"] is None


def test_experts_embeddings_and_fitted_scales_are_those_of_the_model():
    net = tiny.model("mixtral")
    net.model.layers[0].mlp.experts.down_proj.data[1] *= 9
    spec = replace(PRESETS["nvfp4-training"], weight="nvfp4")
    qat.prepare(net, qat.Plan([("embed_tokens", "int8"), ("self_attn", spec), ("experts", spec)]))
    qat.initialise(net, tiny.batches(1))
    qat.calibrate_inputs(net, tiny.batches(1))
    q_proj = net.model.layers[0].self_attn.q_proj
    assert q_proj.quantizer.block_ranges is not None
    for parameter in net.parameters():
        parameter.data += 1e-3 * randn(*parameter.shape)
    inputs = []
    q_proj.register_forward_pre_hook(lambda _, args: inputs.append(args[0].detach()))
    with qat.monitor(net, sample_size=None) as log:
        qat.lm_loss(net, tiny.ids()).backward()

    experts = net.model.layers[0].mlp.experts
    rows = rows_of(log, "model.layers.0.mlp.experts.down_proj")
    check(rows["weight"], experts.down_proj.data, experts.rounded("down_proj"))
    assert list(rows) == list(OPERANDS) and rows["dx_weight"]["reused"]
    assert rows["dx_grad"]["count"] == 2 * 2 * 15 * 64  # The rows of padding do not count.
    embedding = net.model.embed_tokens
    check(rows_of(log, "model.embed_tokens")["weight"], embedding.weight.data, embedding.rounded())
    rows = rows_of(log, "model.layers.0.self_attn.q_proj")
    check(rows["weight"], q_proj.weight.data, q_proj.rounded())
    frozen = q_proj.quantizer.input_range
    check(rows["input"], inputs[0], quantize(inputs[0], QType("nvfp4"), whole_range=frozen))


def test_flips_are_counted_between_measurements():
    net = nn.Sequential(nn.Linear(64, 8))
    qat.prepare(net, "int4")
    weights = [randn(8, 64) + 0.1 * randn(8, 64, seed=seed) for seed in (1, 2, 3)]
    with qat.monitor(net, every=1) as log:
        for weight in weights:
            net[0].weight.data = weight
            net(randn(2, 64)).sum().backward()
            log.step()
    a, b, c = ((w / (w.abs().amax(1, keepdim=True) / 7.5)).round().clamp(-8, 7) for w in weights)
    rows = log.to_pandas().query("operand == 'weight'")
    shares = [float(mask.double().mean()) for mask in (a != b, b != c, (b != c) & (a == c))]
    assert rows.flips.tolist()[1:] + rows.flips_back.tolist()[2:] == shares and shares[2] > 0
    assert rows.flips.isna().tolist() == [True, False, False]


def train(checkpointing=None, monitored=True, kind="llama", trainable=None, **options):
    net = tiny.model(kind).train()
    qat.prepare(net, LayerSpec("nvfp4", "nvfp4:sr", "nvfp4:sr", dw_input="hif4", hadamard=True))
    if trainable:
        qat.add_adapters(net, trainable, 2)
    qat.fuse(net)
    if checkpointing is not None:
        net.gradient_checkpointing_enable({"use_reentrant": checkpointing})
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-2)
    other = torch.optim.SGD([nn.Parameter(torch.zeros(1))])
    hooked_steps = []
    with qat.monitor(net, every=2, **options) if monitored else nullcontext() as log:
        for step in range(3):
            other.step()
            for batch in tiny.ids(4, seed=step).split(2):
                qat.lm_loss(net, batch).backward()
            with torch.no_grad():
                tiny.logits(net)
            hooked_steps += [step] * any(each._forward_hooks for each in quantizers(net))
            optimizer.step()
            optimizer.zero_grad()
    assert hooked_steps == [0, 2] * monitored
    return net.state_dict(), log


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"checkpointing": False},
        {"checkpointing": True},
        {"kind": "qwen3_moe"},
        {"trainable": "lora"},
    ],
    ids=str,
)
def test_monitoring_changes_no_bit_and_counts_each_call_once(options):
    weights, log = train(**options)
    tiny.same(weights, train(monitored=False, **options)[0])
    frame = log.to_pandas().query("layer == 'model.layers.1.self_attn.k_proj'")
    assert frame.step.tolist() == [1] * 6 + [3] * 6
    counts = dict(zip(frame.operand, frame["count"], strict=True))
    assert counts["input"] == counts["dw_input"] == 4 * 16 * 64
    assert counts["weight"] == 32 * 64 and 0.8 < counts["dw_grad"] / (4 * 16 * 32) <= 1


def test_results_reach_trackers_and_files(tmp_path):
    logged = {}
    accelerator = SimpleNamespace(log=lambda figures, step: logged.update({step: figures}))
    _, log = train(accelerator=accelerator, start=10)
    log.save(tmp_path / "log.parquet")
    frame = pd.read_parquet(tmp_path / "log.parquet").set_index(["step", "operand", "layer"])
    name = "model.layers.0.mlp.up_proj"
    assert list(logged) == [11, 13]
    assert logged[13][f"numerics/dw_grad/snr_db/{name}"] == frame.snr_db[13, "dw_grad", name]
    assert read_table(tmp_path / "log.parquet").equals(log.table)
    pd.DataFrame({"step": [1]}).to_parquet(tmp_path / "other.parquet")
    (tmp_path / "text.parquet").write_text("text")
    for other in ("other.parquet", "text.parquet"):
        with pytest.raises(ValueError, match="not a qat-numerics file"):
            read_table(tmp_path / other)


def test_bad_arguments_are_refused():
    net = tiny.model()
    with pytest.raises(ValueError, match=r"call qat\.prepare"), qat.monitor(net):
        pass
    qat.prepare(net, "int8")
    for options in ({"every": 0}, {"sample_size": 0.5}, {"start": -1}):
        with pytest.raises(ValueError, match="at least"), qat.monitor(net, **options):
            pass


def test_processes_that_divide_the_rows_or_the_layers_sum_to_the_whole(tmp_path):
    launching.run(2, monitor_workers.divided, tmp_path)
    monitor_workers.monitored_rows(tiny.ids(4), tmp_path / "whole.parquet")
    whole = pd.read_parquet(tmp_path / "whole.parquet")
    for rank in (0, 1):
        pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / f"rows-{rank}.parquet"), whole)
        split = pd.read_parquet(tmp_path / f"layers-{rank}.parquet")
        columns = ["layer", "operand", "count", "snr_db", "largest"]
        pd.testing.assert_frame_equal(split[columns], whole[columns], rtol=0.05)


def test_only_the_end_of_a_measured_step_waits_for_the_device():
    launching.run(1, monitor_workers.on_a_second_device)
