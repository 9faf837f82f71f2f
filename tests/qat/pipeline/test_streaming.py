"""A run that reads one block at a time gives what a model in memory gives."""

import signal
from pathlib import Path

import pytest
import torch
import transformers

import launching
import qat
import tiny
import workers
from qat.methods.gptq import Gptq
from qat.pipeline import layout
from qat.pipeline.evaluator import Evaluator
from qat.pipeline.stage import Stage
from qat.utils import scratch
from tiny import same

CPU = torch.device("cpu")
STAGES = ["reshape", "initialise", "reconstruct"]


@pytest.fixture
def nothing_fits(monkeypatch):
    """No model is upcast whole, and every activation and changed weight goes to disk."""
    for name in ("_MODEL_ON_CPU", "_ACTIVATIONS_ON_CPU", "_CHANGES_ON_CPU"):
        monkeypatch.setattr(layout, name, 0)


def saved(net, folder, tokenizer):
    net.save_pretrained(folder, max_shard_size="60KB")
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    "kind, weights, inputs",
    [
        ("llama", "nvfp4", "nvfp4"),
        ("gemma2", "int3g32", "none"),
        ("gpt2", "hif4", "hif4"),
        ("mixtral", "int3g32", "none"),
    ],
)
def test_resident_streamed_and_in_memory_weights_are_the_same(
    kind, weights, inputs, run_settings, tokenizer, tmp_path, request, monkeypatch
):
    folder = saved(tiny.model(kind).bfloat16(), tmp_path / "float", tokenizer)
    given = run_settings | {
        "model": folder,
        "tokenizer": run_settings["model"],
        "weights": weights,
        "inputs": inputs,
    }
    splits = tiny.reader(given).split(4, 6)
    load = transformers.AutoModelForCausalLM.from_pretrained
    net, teacher = (load(folder, dtype=torch.float32) for _ in range(2))
    qat.prepare(net, qat.LayerSpec(weights, inputs))
    qat.calibrate_inputs(net, splits.small_calibration)
    qat.reshape(net, splits.small_calibration)
    qat.calibrate_inputs(net, splits.small_calibration)
    qat.initialise(net, splits.calibration)
    qat.reconstruct(net, splits.calibration, teacher, steps=3)

    monkeypatch.setattr(Stage, "can_be_undone", False)
    given |= {"stages": STAGES, "reconstruct_steps": 3}
    assert qat.train(**given, dry_run=True)["resident"]
    resident = qat.load(qat.train(**given | {"output": tmp_path / "resident"})["output"])
    request.getfixturevalue("nothing_fits")
    assert not qat.train(**given, dry_run=True)["resident"]
    metrics = qat.train(**given)
    same(qat.load(given["output"]).state_dict(), resident.state_dict())
    same(tiny.logits(resident), tiny.logits(net))
    kl = metrics["trained"]["kl"]
    assert kl == Evaluator(teacher, splits.evaluation).score(net).kl
    # That runs each row alone, so its sums take another order.
    assert kl == pytest.approx(qat.evaluate(net, splits.evaluation, teacher).kl, rel=1e-4)
    assert (
        metrics["sample"]
        and "Sensitivity by layer" in Path(given["output"], "report.html").read_text()
    )


def test_one_block_is_in_fp32_at_a_time(run_settings, tokenizer, tmp_path, nothing_fits):
    folder = saved(tiny.model(num_hidden_layers=4).bfloat16(), tmp_path / "float", tokenizer)
    reader, counts = tiny.reader(run_settings | {"model": folder}), []
    model, placement = reader.source.model, reader.placement
    blocks = model.model.layers

    def count(*_):
        counts.append(sum(block.mlp.up_proj.weight.dtype == torch.float32 for block in blocks))

    for block in blocks:
        block.mlp.register_forward_hook(count)
    Evaluator(model, reader.split().evaluation, placement=placement).score()
    with placement.whole(model):
        qat.calibrate_mixfp(model, tiny.batches(1), "int4")
    assert set(counts) == {1}


@pytest.mark.parametrize(
    "command",
    [
        ["calibrate", "mixfp"],
        ["calibrate", "sparsity", "--thresholds"],
        ["compare", "--formats=w4a4"],
    ],
    ids=" ".join,
)
def test_commands_give_the_same_file_when_they_stream(command, run_settings, tmp_path, request):
    given = [f"--{k}={run_settings[k]}" for k in ("model", "data", "seq_len", "calibration_tokens")]
    assert qat.main([*command, *given, f"--output={tmp_path}/whole"]) == 0
    request.getfixturevalue("nothing_fits")
    assert qat.main([*command, *given, f"--output={tmp_path}/streamed"]) == 0
    assert (tmp_path / "whole").read_text() == (tmp_path / "streamed").read_text()


def test_with_a_save_after_each_block_a_kill_costs_that_block_alone(run_settings, tmp_path):
    base = run_settings | {"inputs": "nvfp4", "stages": ",".join(STAGES), "reconstruct_steps": 2}
    launching.run(1, workers.train, base)
    killed = base | {"output": str(tmp_path / "killed"), "resume": True, "checkpoint_minutes": 0}
    moments = [(stage, block, block == 1) for stage in STAGES for block in (0, 1)]
    for moment in [*moments, ("reconstruct", 1, False)]:
        process = launching.start(1, workers.train_until_killed_in, killed, *moment)
        assert launching.finish(process) == [-signal.SIGKILL]
    launching.run(1, workers.train_until_killed_in, killed, "reconstruct", 9, False)
    same(qat.load(killed["output"]).state_dict(), qat.load(base["output"]).state_dict())
    treated = Path(f"{killed['output']}.treated").read_text().splitlines()
    first_blocks = [line.split()[0] for line in treated if line.endswith("0")]
    assert first_blocks == STAGES


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_an_interrupted_stage_keeps_its_finished_blocks(
    kind, run_settings, tokenizer, tmp_path, monkeypatch
):
    """No timer has run out, and the blocks of T5 pass more than hidden states to each other."""
    given = run_settings | {"model": saved(tiny.model(kind), tmp_path / "float", tokenizer)}
    given |= {"stages": "reshape,initialise", "weights": "int3g32", "calibration_tokens": 128}
    whole = qat.train(**given | {"output": tmp_path / "whole"})
    apply, treated = Gptq.apply, []

    def interrupted_once(self, step):
        treated.append(step.name)
        if len(treated) == 2:
            raise KeyboardInterrupt
        apply(self, step)

    monkeypatch.setattr(Gptq, "apply", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        qat.train(**given)
    qat.train(**given, resume=True)
    assert treated.count(treated[0]) == 1 and treated.count(treated[1]) == 2
    same(qat.load(given["output"]).state_dict(), qat.load(whole["output"]).state_dict())


@pytest.mark.parametrize("tokens, shares", [(1024, [512, 512]), (256, [256, 0])])
def test_processes_divide_the_batches_and_sum_the_statistics(
    tokens, shares, run_settings, tmp_path
):
    base = run_settings | {
        "weights": "int4g32",
        "stages": "reshape,initialise",
        "calibration_tokens": tokens,
    }
    launching.run(1, workers.train_counting_tokens, base)
    launching.run(2, workers.train_counting_tokens, base | {"output": str(tmp_path / "two")})
    found = [torch.load(tmp_path / f"two.{rank}.pt") for rank in range(2)]
    assert found == pytest.approx(shares, abs=32)
    one, two = (
        qat.load(f).model.layers[0].self_attn.q_proj for f in (base["output"], tmp_path / "two")
    )
    assert torch.isclose(one.rounded(), two.rounded(), rtol=1e-4).float().mean() > 0.99


def test_scratch_keeps_values_and_holds_only_its_share(monkeypatch):
    monkeypatch.setattr(scratch, "_FILE_BYTES", 1000)
    room, tensors = (
        scratch.Scratch(500),
        [torch.randn(7, 9).to(t) for t in (torch.float32, torch.bfloat16) * 6],
    )
    kept = [room.keep(tensor) for tensor in tensors]
    same(kept, tensors)
    assert [a is b for a, b in zip(kept, tensors, strict=True)] == [True, True] + [False] * 10
    del kept, tensors
    assert room.keep(large := torch.zeros(120)) is large


def test_inputs_that_are_calibrated_during_smoothing_get_the_scales_of_a_later_pass(
    run_settings, monkeypatch
):
    monkeypatch.setattr(Stage, "can_be_undone", False)
    given = run_settings | {"inputs": "nvfp4", "kv": "fp8:tensor", "stages": "reshape"}
    net = qat.load(qat.train(**given)["output"])
    during = {name: buffer.clone() for name, buffer in net.named_buffers()}
    qat.calibrate_inputs(net, tiny.reader(given).split(4, 6).small_calibration)
    same(during, dict(net.named_buffers()))
