"""The ways to train in less memory give what the plain way gives."""

import pytest
import torch

import qat
import tiny
from qat.training.objective import Objective
from qat.training.optimizers import AdamW8bit
from tiny import close, same


def weights(folder):
    return dict(qat.load(folder).state_dict())


@pytest.mark.parametrize(
    "kind, extra",
    [("llama", {}), ("llama", {"train_embeddings": True}), ("gemma2", {"policies": False})],
)
def test_the_cached_teacher_is_the_live_one(kind, extra, run_settings, tmp_path, monkeypatch):
    tiny.model(kind).save_pretrained(tmp_path / kind)
    given = run_settings | {
        "model": str(tmp_path / kind),
        "tokenizer": run_settings["model"],
        "stages": "train",
    }
    given, teachers, build = given | extra | {"weights": "int3g32"}, [], Objective.__init__

    def noting(self, *args):
        build(self, *args)
        teachers.append(self.teacher)

    monkeypatch.setattr(Objective, "__init__", noting)
    cached = qat.train(**given)["losses"]
    live = qat.train(**given | {"output": str(tmp_path / "live")}, cache_teacher=False)["losses"]
    assert teachers[0] is None and teachers[1] is not None
    assert cached[0] == pytest.approx(live[0], rel=1e-5) and cached == pytest.approx(live, rel=1e-2)


@pytest.mark.parametrize(
    "extra", [{"optimizer": "adamw-8bit"}, {"trainable": "scales"}, {"trainable": "lora"}], ids=str
)
def test_lean_training_learns_and_resumes_exactly(extra, run_settings, tmp_path):
    tiny.model().bfloat16().save_pretrained(tmp_path / "bf16")
    given = run_settings | {"model": str(tmp_path / "bf16"), "tokenizer": run_settings["model"]}
    given |= extra | {"weights": "int3g32", "stages": "train", "steps": 16}
    metrics = qat.train(**given)
    assert metrics["trained"]["kl"] < metrics["rounded"]["kl"]
    with pytest.raises(qat.Stopped) as stopped:
        qat.train(**given | {"output": str(tmp_path / "b")}, stop_after=5)
    assert stopped.value.status == 0
    assert qat.train(output=str(tmp_path / "b"), resume=True)["losses"] == metrics["losses"]
    same(weights(tmp_path / "b"), weights(given["output"]))


def test_8_bit_state_is_small_and_loses_no_small_update():
    weight = torch.nn.Parameter(torch.ones(64, 256))
    optimizer = AdamW8bit([{"params": [weight], "lr": 1e-5, "weight_decay": 0.0}])
    assert sum(t.nbytes for t in optimizer.state_of(weight).values()) < 2.1 * weight.numel()
    optimizer.set_updates(0)
    optimizer.set_rates(1.0)
    for _ in range(10):
        weight.grad = torch.ones_like(weight)
        optimizer.step(torch.amp.GradScaler("cpu", enabled=False))
    close(1 - weight.detach(), torch.full_like(weight, 1e-4), 1e-2)
