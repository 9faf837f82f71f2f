"""One option for each group at the least total cost, under budgets: a multiple-choice knapsack."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

_SECONDS = 60


def choose(costs: ArrayLike, limits: Sequence[tuple[ArrayLike, float]]) -> list[int]:
    """`costs` is [groups, options]. Each limit is such a table of usage, and the most allowed."""
    from scipy.optimize import Bounds, LinearConstraint, milp
    from scipy.sparse import eye, kron

    table = np.asarray(costs, dtype=np.float64)
    groups, options = table.shape
    constraints = [LinearConstraint(kron(eye(groups), np.ones((1, options))), 1, 1)]
    for usage, most in limits:
        # In large units, so that the solver's tolerance cannot overstep the budget.
        constraints.append(LinearConstraint(1e6 * np.ravel(usage), ub=1e6 * most + 1e-6))
    result = milp(
        table.ravel() / max(np.median(table), table.max() * 1e-6, 1e-300),
        constraints=constraints,
        integrality=np.ones(table.size),
        bounds=Bounds(0, 1),
        options={"time_limit": _SECONDS, "mip_rel_gap": 1e-3},
    )
    if result.x is None:
        raise ValueError(f"no choice meets the budget: {result.message}")
    return [int(index) for index in result.x.reshape(table.shape).argmax(1)]
