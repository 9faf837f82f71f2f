"""Every mode gives the numbers of one process, and a run survives being killed."""

import json
import signal
from pathlib import Path

import pytest
import torch
import transformers

import launching
import qat
import tiny
import workers
from qat import LayerSpec
from qat.conversion.presets import PRESETS
from qat.training.tensor_parallel import check_split
from tiny import close, same

# Block, row and tensor scales; in both kinds of split layer.
PLAN = qat.Plan(
    [
        ("layers.0.self_attn", LayerSpec("nvfp4")),
        ("layers.0.mlp", LayerSpec("int4")),
        ("layers.1.self_attn", LayerSpec("fp8:tensor")),
        ("layers.1.mlp", LayerSpec("int4g32")),
    ]
)
MODES = [("ddp", 2), ("fsdp", 2), ("tp", 2), ("shard", 2), ("fsdp+tp", 4)]


def losses(folder):
    return torch.tensor(json.loads(Path(folder, "metrics.json").read_text())["losses"])


@pytest.mark.parametrize("mode, count", MODES)
def test_each_mode_matches_one_process(mode, count, run_settings, tmp_path):
    PLAN.save(tmp_path / "plan.json")
    base = run_settings | {"plan": str(tmp_path / "plan.json"), "batch_size": 3, "steps": 3}
    variants = {
        "plain": {
            "stages": "train",
            "train_embeddings": True,
            "loss": "next-token",
            "micro_batch_size": 1,
        },
        "staged": {"trainable": "lora", "activation_checkpointing": True},
    }
    parallel = {"parallel": mode} | ({"tp_size": 2} if count == 4 else {})
    for label, size, extra in (("one", 1, {}), ("many", count, parallel)):
        runs = [
            base | v | extra | {"output": f"{tmp_path}/{label}-{k}"} for k, v in variants.items()
        ]
        launching.run(size, workers.train_recording, runs)
    for name in variants:
        one, many = f"{tmp_path}/one-{name}", f"{tmp_path}/many-{name}"
        found = {k: v for rank in range(count) for k, v in torch.load(f"{many}.{rank}.pt").items()}
        close(found, torch.load(f"{one}.0.pt"))
        close(losses(many)[0], losses(one)[0])
        close(losses(many), losses(one), 2e-2)
        models = qat.load(many), qat.load(one)
        assert models[0].lm_head.weight is models[0].model.embed_tokens.weight
        close(dict(models[0].state_dict()), dict(models[1].state_dict()), 1e-2)


def test_split_layers_match_whole_ones():
    specs = [
        LayerSpec("nvfp4", "nvfp4", "nvfp4"),
        LayerSpec("uint4", "int8", "fp8e5m2:tensor", sparsity=0.5, output="int8"),
        LayerSpec("hif4", "hif4", sparsity="2:4", rotation=32),
        LayerSpec("ternary:tensor", "uint8:tensor", threshold=0.3),
        PRESETS["nvfp4-training"],
    ]
    others = [
        (kind, LayerSpec("int4")) for kind in ("gpt2", "gpt_neo", "qwen2", "qwen3", "glm", "olmo2")
    ]
    launching.run(2, workers.compare_split_blocks, [("llama", spec) for spec in specs] + others)


def test_a_model_that_is_sharded_already_converts():
    launching.run(2, workers.compare_sharding_first)


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_an_expert_without_tokens_hangs_nothing(mode, run_settings, tmp_path):
    # Each process has 4 tokens a step, for 16 experts.
    tiny.model("mixtral", num_local_experts=16, num_experts_per_tok=1).save_pretrained(
        tmp_path / "m"
    )
    base = run_settings | {"model": str(tmp_path / "m"), "tokenizer": run_settings["model"]}
    base |= {"seq_len": 4, "batch_size": 2, "steps": 3, "stages": "train", "calibration_tokens": 16}
    launching.run(1, workers.train, base)
    launching.run(2, workers.train, base | {"parallel": mode, "output": str(tmp_path / "two")})
    close(losses(tmp_path / "two"), losses(base["output"]), 1e-2)


def test_a_split_that_cuts_a_head_or_a_block_is_refused():
    net = tiny.model(num_key_value_heads=4, intermediate_size=192)
    with pytest.raises(ValueError, match=r"cut a head.*Sizes that work: 2, 4$"):
        check_split(net, 3)
    qat.prepare(net, LayerSpec("mxfp4"))
    with pytest.raises(ValueError, match=r"cut a block of 32 in self_attn.o_proj.*work: 2$"):
        check_split(net, 4)


def test_ten_kills_change_no_bit(run_settings, tmp_path):
    base = run_settings | {
        "inputs": "nvfp4",
        "grads": "nvfp4:sr",
        "steps": 50,
        "checkpoint_every": 1,
    }
    launching.run(1, workers.train, base | {"checkpoint_every": 100})
    killed, half_written = base | {"output": str(tmp_path / "killed"), "resume": True}, 0
    for attempt in range(10):
        assert launching.finish(
            launching.start(1, workers.train_until_killed, killed, attempt)
        ) == [-signal.SIGKILL]
        half_written += (tmp_path / "killed/work/.checkpoint.partial").exists()
    launching.run(1, workers.train, killed | {"checkpoint_every": 100})
    assert half_written
    same(losses(killed["output"]), losses(base["output"]))
    same(qat.load(killed["output"]).state_dict(), qat.load(base["output"]).state_dict())


def test_a_checkpoint_moves_between_modes(run_settings, tmp_path):
    base = run_settings | {"weights": "int4g32", "steps": 8}
    launching.run(1, workers.train, base)
    moved = {"output": str(tmp_path / "moved")}
    stopped = launching.start(
        2, workers.train_until_signal, base | moved | {"parallel": "tp"}, signal.SIGTERM, 1, 1
    )
    assert launching.finish(stopped) == [128 + signal.SIGTERM] * 2
    assert (tmp_path / "moved/work/step-2").is_dir()
    resumed = moved | {"resume": True}
    launching.run(2, workers.train, resumed | {"stop_after": 4}, ACCELERATE_USE_FSDP="true")
    launching.run(2, workers.train, resumed | {"stop_after": 6, "parallel": "shard"})
    launching.run(1, workers.train, resumed)
    close(losses(moved["output"]), losses(base["output"]), 1e-2)


@pytest.mark.parametrize("mode", ["ddp", "fsdp", "shard"])
def test_when_one_process_dies_the_other_ends(mode, run_settings):
    settings = run_settings | {"parallel": mode, "stages": "train"}
    processes = launching.start(2, workers.train_until_signal, settings, signal.SIGKILL, 2, 1)
    assert launching.finish(processes, 60) == [1, -signal.SIGKILL]


def test_a_mode_never_silently_becomes_another(run_settings, monkeypatch):
    with pytest.raises(ValueError, match="fsdp needs several processes"):
        qat.train(**run_settings, parallel="fsdp")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    with pytest.raises(ValueError, match="not connected"):
        qat.train(**run_settings)


def test_ddp_trains_a_model_with_an_unused_pooler(run_settings, tokenizer, tmp_path):
    torch.manual_seed(0)
    transformers.BertModel(tiny.model("bert").config).save_pretrained(tmp_path / "bert")
    tokenizer.save_pretrained(tmp_path / "bert")
    base = run_settings | {"model": str(tmp_path / "bert"), "batch_size": 3, "stages": "train"}
    for size in (1, 2):
        launching.run(size, workers.train_recording, [base | {"output": f"{tmp_path}/{size}"}])
    close(losses(tmp_path / "2"), losses(tmp_path / "1"), 2e-2)
