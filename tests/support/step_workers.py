"""Checks of a training step and its checkpoints that need two processes."""

import errno

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import qat
import tiny
from qat.data.splits import Order
from qat.tasks.causal_lm import CausalLM
from qat.training import compilation, engines, loop, tensor_writer
from qat.training.checkpoints import Checkpoints
from qat.training.terms import Listed, Term
from qat.training.world import World


def fill_the_disk(path):
    raise OSError(errno.ENOSPC, "No space left on device")


def save_shards(folder):
    world = World("fsdp")
    checkpoints = Checkpoints(folder, world)
    whole = {"value/split": torch.arange(10.0).view(5, 2), "value/same": torch.ones(3)}
    split = distribute_tensor(
        whole["value/split"].clone(), init_device_mesh("cpu", (2,)), [Shard(0)]
    )
    tensors = {"value/split": split, "value/same": torch.ones(3)}
    checkpoints.save(1, tensors, {}, background=True)
    split.zero_()
    while checkpoints._draft is not None:
        checkpoints.finish_if_written()

    if world.rank == 1:
        tensor_writer.seal = fill_the_disk
    checkpoints.save(2, tensors, {}, background=True)
    with pytest.raises(ValueError, match="No space"):
        checkpoints.finish()
    loaded = {name: torch.zeros_like(tensor) for name, tensor in whole.items()}
    checkpoints.load(checkpoints.latest(), loaded)
    tiny.same(loaded, whole)


def distil(world, **options):
    """Return the losses and the trained weights of a bf16 checkpoint with a live teacher."""
    student, teacher = tiny.model().bfloat16(), tiny.model().bfloat16()
    student.float().model.layers[0].mlp.up_proj.weight.data += 1e-5  # This one needs fp32.
    qat.prepare(student, qat.LayerSpec("int4g32"))
    batches = [{"input_ids": ids, "labels": ids} for ids in tiny.ids(4).split(1)]
    term = Term(Listed(batches), Order(np.arange(4), 0), 2, distils=True)
    options = loop.TrainingOptions(steps=2, seed=0, lr=1e-3, policies=True, **options)
    training = loop.Loop(CausalLM(), student, teacher, [term], options, world)
    training.run()
    return training.losses, {
        name: p.detach().full_tensor() for name, p in training.parameters.items()
    }


def compare_gathers():
    from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather

    world, gathered, gather = World("fsdp"), [], DefaultAllGather.__call__

    def counting(self, output_tensor, *args, **kwargs):
        gathered.append(output_tensor.nbytes)
        return gather(self, output_tensor, *args, **kwargs)

    DefaultAllGather.__call__ = counting
    lora = {"trainable": "lora", "lora_rank": 2, "activation_checkpointing": True}
    for options, share in ((lora, 0.56), ({"mixed_precision": "bf16"}, 0.75)):
        gathered.clear()
        narrow = distil(world, **options)
        narrow_bytes = sum(gathered)
        gathered.clear()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(engines, "narrow_block", lambda *args, **kwargs: None)
            patch.setattr(engines, "narrow_root", lambda *args: None)
            tiny.same(narrow, distil(world, **options))
        assert narrow_bytes < share * sum(gathered)
    dist.barrier()


def compare_compiled_shards():
    world, graphs = World("fsdp"), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    options = {"trainable": "lora", "activation_checkpointing": True, "train_embeddings": True}
    expected = distil(world, **options)
    compilation._BACKEND = backend
    losses, weights = distil(world, compile=True, **options)
    assert losses == pytest.approx(expected[0], rel=1e-4)
    tiny.close(weights, expected[1], 1e-2)
    assert len(graphs) == 2  # The first block's input needs no gradient.
    dist.barrier()
