"""What the engines do to save time changes no result."""

import step_workers
import torch

import launching
import loop_workers
import qat
import tiny
from qat.layers.products import Matmul
from qat.training import subnormals
from qat.training.world import World


def test_fsdp_gathers_frozen_weights_in_bf16_with_the_same_result():
    launching.run(2, step_workers.compare_gathers)


def test_fsdp_trains_compiled_blocks():
    launching.run(2, step_workers.compare_compiled_shards)


def test_no_subnormal_gradient_reaches_a_product(monkeypatch):
    counts, input_grad = [], Matmul.input_grad

    def counting(product, dy, *args):
        counts.append(int(((dy != 0) & (dy.abs() < torch.finfo(dy.dtype).tiny)).sum()))
        return input_grad(product, dy, *args)

    def train():
        counts.clear()
        model = tiny.model()
        for block in model.model.layers:  # Sharp attention has probabilities that underflow.
            block.self_attn.q_proj.weight.data *= 200
        qat.prepare(model, qat.LayerSpec("int4g32"))
        world = World(None, device="cpu")
        with world.running():
            loop_workers.small_loop(model, world, steps=2).run()
        return sum(counts), model.state_dict()

    monkeypatch.setattr(Matmul, "input_grad", counting)
    count, weights = train()
    monkeypatch.setattr(subnormals, "_flushed", lambda gradient: gradient)
    count_without, weights_without = train()
    assert count == 0 < count_without
    tiny.close(weights, weights_without, 1e-6)
