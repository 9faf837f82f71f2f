"""`run_stages` with stages of a test's own."""

import pytest
import torch

import qat
import tiny
from qat.methods.observers import Rounding
from qat.pipeline.blockwise import BlockwiseStage, StageOptions
from qat.pipeline.placement import InPlace
from qat.pipeline.running import run_stages
from qat.pipeline.stage import Calibration, NotApplicable, Scores, Stage, StageLog
from qat.structure.stacks import NotAStack
from tiny import same


class Shift(Stage):
    """Adds to the last norm. The validation figure is that norm's distance from 0."""

    def __init__(self, name, amount, validated_with_next=False):
        self.name, self.amount, self.validated_with_next = name, amount, validated_with_next

    def run(self, model, data, placement, checkpoints=None):
        if self.amount is None:
            raise NotApplicable("not here")
        model.model.norm.weight.data += self.amount
        return StageLog()


def distance(name, model):
    return Scores(abs(model.model.norm.weight[0].item()), {})


@pytest.mark.parametrize(
    "amounts, kept, end",
    [
        ([(-0.5, False), (-0.25, False)], [True, True], 0.25),
        ([(1, False), (-0.25, False)], [False, True], 0.75),
        ([(1, True), (-1.5, False)], [True, True], 0.5),
        ([(1, True), (-0.5, False)], [False, False], 1),
        ([(-0.5, True), (0.25, False)], [True, False], 0.5),
        ([(1, True), (None, False)], [False, False], 1),
        ([(torch.nan, False), (-0.5, False)], [False, True], 0.5),
    ],
)
def test_the_model_ends_as_the_best_stage_left_it(amounts, kept, end):
    model = tiny.model()
    qat.prepare(model, qat.LayerSpec("int8"))
    model.model.norm.weight.data.fill_(1)
    stages = [
        Rounding(StageOptions()),
        *(Shift(str(n), *amount) for n, amount in enumerate(amounts)),
    ]
    data = Calibration(tiny.batches(1), tiny.batches(1))
    results = run_stages(model, stages, data, InPlace(), validate=distance)
    assert [result.kept for result in results[1:]] == kept
    assert model.model.norm.weight[0].item() == end


def test_undoing_brings_back_formats_scales_and_history():
    class Spoil(BlockwiseStage):
        name = "spoil"

        def apply(self, step):
            step.run_float()
            qat.assign_qparams(step.block, "int3g32")
            step.block.mlp.up_proj.weight.zero_()

    model = tiny.model()
    qat.prepare(model, "w4a4")
    qat.initialise(model, tiny.batches(1))
    logits = tiny.logits(model)
    figures = iter((1, 2))
    data = Calibration(tiny.batches(1), tiny.batches(1))
    stages = [Rounding(StageOptions()), Spoil(StageOptions())]
    run_stages(model, stages, data, InPlace(), validate=lambda *_: Scores(next(figures), {}))
    same(tiny.logits(model), logits)
    assert model.model.layers[0].mlp.up_proj.quantizer.history == ("initialise",)


def test_training_that_cannot_split_a_model_is_an_error_and_not_skipped():
    class Unsplittable(Stage):
        name = "train"

        def run(self, *_):
            raise NotAStack("this model keeps no list of blocks")

    model = tiny.model()
    qat.prepare(model, qat.LayerSpec("int8"))
    stages = [Rounding(StageOptions()), Unsplittable()]
    with pytest.raises(ValueError, match="no list of blocks"):
        run_stages(model, stages, Calibration((), ()), InPlace(), validate=distance)
