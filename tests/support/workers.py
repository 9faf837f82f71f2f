"""What the processes of the distributed tests run."""

import copy
import os
import random
import signal
import socket
import threading
import time

import pytest
import torch
import torch.distributed as dist

import qat
import tiny
from qat.methods import METHODS, gptq
from qat.qtypes.sharding import is_sharded
from qat.storage import stage as stage_files
from qat.training import checkpoints, links, loop
from qat.training.engines import Engine
from qat.training.world import World


def flags(settings):
    return ["train", *(f"--{k}" if v is True else f"--{k}={v}" for k, v in settings.items())]


def train(settings):
    return qat.main([*flags(settings), "--traceback"])


def train_recording(runs):
    """Each run leaves its first step's gradients, as each process sees them, beside its folder."""
    for settings in runs:
        step = loop.Loop._step

        def recording(self, number, caught, settings=settings, step=step):
            def record(*_):
                grads = {
                    n: p.grad.full_tensor() if is_sharded(p) else p.grad
                    for n, p in self.parameters.items()
                }
                torch.save(grads, f"{settings['output']}.{self.world.rank}.pt")

            if number:
                return step(self, number, caught)
            with self.optimizer.inner.register_step_pre_hook(record):
                return step(self, number, caught)

        loop.Loop._step = recording
        qat.train(**settings)
        loop.Loop._step = step


def train_until_signal(settings, number, at_step, rank=0):
    step = loop.Loop._step

    def signalling(self, current, caught):
        if current == at_step and self.world.rank == rank:
            os.kill(os.getpid(), number)
        return step(self, current, caught)

    loop.Loop._step = signalling
    return qat.main(flags(settings))


def train_until_killed(settings, attempt):
    """Dies at a random moment after the start of a stage, a step or a checkpoint's write. The third
    attempt dies for certain between a checkpoint's tensors and its index."""
    rng = random.Random(attempt)
    owner, name, longest = (
        (loop.Loop, "_step", 0.03) if attempt % 2 else (checkpoints.Checkpoints, "save", 0.02)
    )
    if attempt == 0:
        owner, name, longest = gptq.Gptq, "apply", 0.01
    if attempt == 2:
        owner, name, longest = checkpoints.dcp.FileSystemWriter, "finish", 0
    original, calls = (
        getattr(owner, name),
        iter(range(1 + (attempt > 0) * rng.randint(1, 2), -999, -1)),
    )

    def die(delay):
        time.sleep(delay)
        os.kill(os.getpid(), signal.SIGKILL)

    def doomed(*args, **kwargs):
        if next(calls) == 1:
            killer = threading.Thread(target=die, args=(rng.uniform(0, longest),))
            killer.start()
            if not longest:
                killer.join()
        return original(*args, **kwargs)

    setattr(owner, name, doomed)
    return train(settings)


def compare_split_blocks(cases):
    from torch.distributed.device_mesh import init_device_mesh

    from qat.training.tensor_parallel import layout_of_block, split_block

    mesh = init_device_mesh("cpu", (2,))
    for kind, spec in cases:
        whole = tiny.model(kind)
        qat.prepare(whole, spec)
        split = copy.deepcopy(whole)
        for block in qat.blocks(split):
            split_block(block.module, layout_of_block(split, block.module), mesh)
        if kind != "llama":
            tiny.close(tiny.logits(split), tiny.logits(whole))
            continue
        for name, axis in (("up_proj", None), ("down_proj", -1)):
            layers = [getattr(net.model.layers[0].mlp, name) for net in (split, whole)]
            torch.manual_seed(1)
            x, dy = (
                torch.randn(24, layers[1].in_features, requires_grad=True),
                torch.randn(24, layers[1].out_features),
            )

            def ours(tensor, is_split):
                return tensor.chunk(2, -1)[dist.get_rank()] if is_split else tensor

            torch.manual_seed(2)
            found = layers[0](ours(x, axis))
            dx, dw = torch.autograd.grad(found, (x, layers[0].weight), ours(dy, not axis))
            torch.manual_seed(2)
            expected = layers[1](x)
            wanted = torch.autograd.grad(expected, (x, layers[1].weight), dy)
            tiny.close(found, ours(expected, not axis))
            tiny.close(ours(dx, axis), ours(wanted[0], axis))
            tiny.close(dw.full_tensor(), wanted[1])


def save_logits(folder):
    torch.save(tiny.logits(qat.load(folder)).detach(), folder / "logits.pt")


def compare_sharding_first():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh, whole, sharded = init_device_mesh("cpu", (2,)), tiny.model(), tiny.model()
    for module in (*sharded.model.layers, sharded):
        fully_shard(module, mesh=mesh)
    for net in (whole, sharded):
        assert len(qat.prepare(net, qat.LayerSpec("nvfp4")).changed) == 14
        qat.fuse(net)
    found, expected = (tiny.logits(net) for net in (sharded, whole))
    tiny.close(found, expected)
    grads = {name: grad.full_tensor() for name, grad in tiny.gradients(sharded, found).items()}
    tiny.close(grads, tiny.gradients(whole, expected))


def train_until_killed_in(settings, stage, block, while_committing):
    """Dies at the start of a block, or once it is finished and not yet written."""
    owner, apply, write = METHODS[stage], METHODS[stage].apply, stage_files.write_tensors

    def doomed_apply(self, step):
        if step.name.endswith(f".{block}") and not while_committing:
            os.kill(os.getpid(), signal.SIGKILL)
        with open(f"{settings['output']}.treated", "a") as log:  # noqa: PTH123
            log.write(f"{stage} {step.name[-1]}\n")
        apply(self, step)

    def doomed_write(path, *args):
        if path.match(f"{stage}/block-{block}.*"):
            os.kill(os.getpid(), signal.SIGKILL)
        write(path, *args)

    owner.apply, stage_files.write_tensors = doomed_apply, doomed_write
    return train(settings)


def train_counting_tokens(settings):
    """Leaves the number of tokens that this process calibrated on beside the run's folder."""
    apply = gptq.Gptq.apply

    def counting(self, step):
        count = (
            sum(given.args[0].shape[:-1].numel() for given in step.float_inputs)
            * step.has_own_batches
        )
        torch.save(count, f"{settings['output']}.{step.processes.rank}.pt")
        apply(self, step)

    gptq.Gptq.apply, gptq.Gptq.batch_tokens = counting, 256
    return train(settings)


def compare_gradient_norms():
    """The meta device stands for a GPU, whose process group takes no tensor on the CPU."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.debug import CommDebugMode

    world, mesh = World("fsdp"), init_device_mesh("cpu", (2,))
    engine = Engine(torch.nn.Identity(), world)
    torch.manual_seed(0)
    whole = torch.randn(5, 3)
    parameters = []
    for placement in (Shard(0), Shard(1), Replicate()):
        parameters.append(torch.nn.Parameter(distribute_tensor(whole, mesh, [placement])))
        parameters[-1].grad = parameters[-1].detach()
    partial = torch.nn.Parameter(distribute_tensor(whole, mesh, [Replicate()]))
    partial.grad = DTensor.from_local(whole / 2, mesh, [Partial()])
    tiny.close(engine.gradient_norm([*parameters, partial]), 2 * whole.norm())

    reduced = []
    world.device = torch.device("meta")
    dist.all_reduce = lambda tensor, group: reduced.append(tensor.device.type)
    with CommDebugMode() as on_the_cpu:
        engine.gradient_norm(parameters)
    assert on_the_cpu.get_total_counts() == 0 and reduced == ["meta", "meta"]


def wait_without_gloo():
    """No further gloo group can be made on an interface that does not exist."""
    dist.init_process_group("gloo")
    os.environ["GLOO_SOCKET_IFNAME"] = "missing"
    world = World(None)
    large = torch.arange(2**21)
    assert torch.equal(world.on_rank_zero(lambda: large), large)
    world.wait()
    for link in world._links._connections:
        with socket.socket(fileno=os.dup(link.fileno())) as peer:
            assert peer.getpeername()[0] == "127.0.0.1"
            assert peer.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    world.wait()


def wait_for_slow_and_dead():
    world = World(None)
    world.wait()
    if world.rank == 1:
        time.sleep(600)
    if world.rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(ConnectionError, match="another process has ended"):
        world.wait()


def wait_for_absent():
    """Rank 1 joins the process group and takes its invitation, but never connects."""
    dist.init_process_group("gloo")
    if dist.get_rank() == 1:
        dist.broadcast_object_list([None] * 3)
    else:
        links._SECONDS_TO_JOIN = 0.1
        with pytest.raises(ConnectionError, match="cannot be reached"):
            World(None)
    dist.barrier()
