"""An adapter starts from the same values on every device."""

import torch

from qat.layers.adapter import Adapter
from tiny import same


def test_the_start_is_what_the_cpu_draws(device):
    torch.manual_seed(0)
    expected = torch.randn(4, 32) * 4**-0.5
    weight = torch.zeros(8, 32, device=device)
    torch.manual_seed(0)
    adapter = Adapter(weight, None, rank=4)
    assert adapter.down.device == weight.device
    same(adapter.down.cpu(), expected)


def test_the_start_is_drawn_on_the_cpu_whatever_the_default_device():
    weight = torch.zeros(8, 32)
    torch.manual_seed(0)
    expected = Adapter(weight, None, rank=4).down
    torch.manual_seed(0)
    with torch.device("meta"):
        same(Adapter(weight, None, rank=4).down, expected)


def test_a_meta_model_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    assert Adapter(torch.empty(8, 32, device="meta"), None, rank=4).down.is_meta
    same(torch.get_rng_state(), before)
