"""GPTQ on a mixture of experts, alone or as one of several processes."""

import torch
import torch.distributed as dist

import qat
import tiny
from qat.methods import rounding
from qat.methods.gptq import Gptq
from qat.pipeline.blockwise import StageOptions
from qat.pipeline.placement import InPlace
from qat.pipeline.stage import Calibration
from qat.utils.processes import Processes


def fit(processes):
    """Returns the state, and the number of weights that this process has swept."""
    net = tiny.model("qwen3_moe", num_hidden_layers=1, num_experts=16)
    qat.prepare(net, qat.LayerSpec("nvfp4"))
    stage = Gptq(StageOptions())
    stage.batch_tokens = 128
    batches, swept = tiny.batches(6), []
    sweep = rounding.GptqSolver._sweep

    def counting(self, target, *rest):
        swept.append(target.numel())
        return sweep(self, target, *rest)

    rounding.GptqSolver._sweep = counting
    try:
        stage.run(net, Calibration(batches, batches), InPlace(processes=processes))
    finally:
        rounding.GptqSolver._sweep = sweep
    assert 0 < stage.counts["experts with few tokens"] < 16
    return net.state_dict(), sum(swept)


def fit_and_save(folder):
    dist.init_process_group("gloo")
    torch.save(
        fit(Processes(dist.get_rank(), dist.get_world_size())), folder / f"{dist.get_rank()}"
    )
    dist.destroy_process_group()
