"""The batches on which the training loop measures its held-out loss."""

from collections.abc import Iterator
from typing import cast

from qat.pipeline.batching import grouped, joined, padding_share, rows_are_independent
from qat.training.objective import Objective
from qat.training.teacher import CACHED
from qat.training.terms import Term
from qat.training.world import World
from qat.utils.batches import Inputs


def held_out_batches(
    held_out: Term, objective: Objective, tokens: int, world: World
) -> Iterator[Inputs]:
    """Yield all of a term's rows, joined up to `tokens` tokens where that changes no row's loss."""
    can_join = all(rows_are_independent(objective.task, model) for model in objective.models)
    # The stages of a pipeline hold different layers, and so might not agree on the batches.
    if world.mode == "shard" or not can_join:
        tokens = 0
    padding = min(padding_share(model, world.device) for model in objective.models)
    batches = [held_out.examples.batch([row]) for row in range(len(held_out.examples))]
    first = 0
    for group in grouped(batches, tokens, padding):
        inputs = cast(Inputs, joined(group))
        rows = range(first, first + len(group))
        first = rows.stop
        if held_out.cache is not None:
            inputs = inputs | {CACHED: held_out.cache.hidden(rows, inputs["labels"].shape[1])}
        yield inputs
