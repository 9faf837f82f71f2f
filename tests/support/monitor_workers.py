"""A monitored step whose rows several processes divide."""

import torch
import torch.distributed as dist

import on_device
import qat
import stand_in
import tiny
from qat.training.tensor_parallel import layout_of_block, split_block

SPEC = qat.LayerSpec("int4g32", "mxfp8", dx_grad="mxfp4")


def monitored_rows(rows, path, split=None):
    """Backpropagate each row as a micro-batch, and save the log."""
    net = tiny.model()
    qat.prepare(net, SPEC)
    if split is not None:
        split(net)
    with qat.monitor(net, sample_size=None) as log:
        for row in rows:
            qat.lm_loss(net, row[None]).backward()
    log.save(path)


def divided(folder):
    from torch.distributed.device_mesh import init_device_mesh

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    monitored_rows(tiny.ids(4)[rank::2], folder / f"rows-{rank}.parquet")
    mesh = init_device_mesh("cpu", (2,))

    def split(net):
        for block in net.model.layers:
            split_block(block, layout_of_block(net, block), mesh)

    torch.manual_seed(0)
    monitored_rows(tiny.ids(4), folder / f"layers-{rank}.parquet", split)
    dist.destroy_process_group()


def on_a_second_device():
    """Only the end of a measured step may wait for the device, and no float64 may get there."""
    stand_in.has_float64 = False
    device = stand_in.install()
    stand_in.use_kernels(False)
    net, ids = tiny.model().to(device), tiny.ids().to(device)
    qat.prepare(net, "nvfp4-training")
    with qat.monitor(net, every=2) as log:
        for step in range(4):
            with on_device.waits(device) as in_passes:
                qat.lm_loss(net, ids).backward()
            with on_device.waits(device) as at_the_end:
                log.step()
            assert step == 0 or in_passes == [], in_passes  # The first step fills caches.
            assert bool(at_the_end) == (step % 2 == 0)
    assert log.to_pandas().snr_db.between(14, 24).all() and len(log.table) == 2 * 14 * 6


def train_in_each_mode(settings, modes):
    for mode in modes:
        qat.train(**settings | {"parallel": mode, "output": f"{settings['output']}-{mode}"})
    dist.destroy_process_group()
