"""What stays on a device, and the forms in which weights rest and are saved."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import qat
import tiny
from qat.pipeline import checkpoints
from qat.pipeline.checkpoints import PROGRESS, Progress
from qat.pipeline.layout import Layout
from qat.pipeline.managed import Streamed, placement_for_reading
from qat.pipeline.packing import packed_copy
from qat.pipeline.uploads import Uploads
from qat.runs import finishing
from qat.utils.checksums import is_damaged
from tiny import same

CPU = torch.device("cpu")


@pytest.fixture
def sent(monkeypatch):
    """Have every tensor be uploaded, as a clone, and list those that are."""
    tensors = []

    def send(self, tensor):
        tensors.append(tensor)
        return tensor.clone()

    monkeypatch.setattr(Uploads, "_must_send", lambda *_: True)
    monkeypatch.setattr(Uploads, "_send", send)
    return tensors


def test_a_model_that_is_held_takes_the_room_of_other_uploads(sent):
    uploads = Uploads(CPU, budget=1200)
    others = [torch.zeros(100) for _ in range(3)]
    held = [torch.ones(100) for _ in range(2)]
    for tensor in others:
        uploads.get(tensor)
    with uploads.holding(held):
        assert uploads.nbytes == 400
        for tensor in [*held, *held, others[0]]:
            uploads.get(tensor)
    assert len(sent) == 5 and uploads.nbytes == 1200


def test_the_upload_of_a_snapshot_goes_when_a_stage_replaces_that_weight(sent):
    placement = Streamed(CPU, Layout(2**30, False, 2**20, 0, 2**20, 0))
    layer = nn.Linear(8, 8, bias=False)
    snapshot = layer.weight.data
    with torch.no_grad(), placement.loaded(layer, writable=True):
        assert placement._uploads.nbytes == snapshot.nbytes
        layer.weight += 1
        placement.commit(layer)
    assert placement._uploads.nbytes == 0


def test_a_packed_model_is_not_unpacked_whole_where_only_its_codes_fit():
    net = tiny.model(num_hidden_layers=16, vocab_size=32)
    qat.prepare(net, qat.LayerSpec("int4g32"))
    fp32_bytes = sum(parameter.nbytes for parameter in net.parameters())
    packed = packed_copy(net, placement_for_reading(CPU))
    tight = placement_for_reading(CPU, fp32_bytes)
    assert tight.holds(packed) and not tight.upcasts_whole(packed)
    assert placement_for_reading(CPU, 2 * fp32_bytes).upcasts_whole(packed)


def test_a_kill_before_the_new_checksum_leaves_the_progress_readable(tmp_path, monkeypatch):
    Progress().write(tmp_path)
    monkeypatch.setattr(checkpoints, "seal", lambda _: None)
    Progress(current="rounded").write(tmp_path)
    assert not is_damaged(tmp_path / PROGRESS)


class Odd(nn.Module):
    """It has a slash in a name, and computes something from a weight as that is loaded."""

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleDict({"a/b": nn.Linear(32, 4), "pruned": nn.Linear(32, 4)})
        self.register_load_state_dict_post_hook(Odd.measure)

    def measure(self, keys):
        self.total = self.heads["a/b"].weight.sum().item()


def test_a_model_of_any_kind_is_loaded_bit_for_bit(tmp_path):
    net = Odd().bfloat16().float()
    qat.prepare(net, qat.LayerSpec("int4g32"))
    pruned = net.heads["pruned"]
    pruned.weight.data = torch.randint(-7, 8, (4, 32)).float()
    pruned.weight.data[:, 0] = 7
    pruned.weight.data = pruned.rounded().clone()
    pruned.weight.data[0, 1] = -0.0
    qat.save(net, tmp_path)
    target = Odd()
    target.heads["a/b"].weight.requires_grad_(False)
    loaded = qat.load(tmp_path, target)
    for name, parameter in loaded.named_parameters():
        same(parameter.view(torch.int32), net.get_parameter(name).view(torch.int32))
        assert parameter.requires_grad == (name != "heads.a/b.weight")
    assert loaded.total == net.heads["a/b"].weight.sum().item()


def test_a_run_saves_rotated_weights_as_values_and_only_once(run_settings, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("qat.pipeline.stage.Stage.can_be_undone", False)
    given = run_settings | {"stages": "reshape"}
    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(finishing, "_measurements", interrupt)
        qat.train(**given)
    forms = json.loads(Path(given["output"], "model/qat.json").read_text())["forms"]
    kinds = {edit["kind"] for form in forms.values() for edit in form["edits"]}
    assert "multiply_columns" in kinds and not kinds & {"rotate_rows", "rotate_columns"}

    monkeypatch.setattr(finishing, "save", interrupt)
    assert qat.train(**given, resume=True)["stages"]["reshape"]["kept"]
