"""Solves the multiple-choice knapsack problem behind the searches for formats and sparsity."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

_TIME_LIMIT_SECONDS = 60
# Budgets are given to the solver in large units, so that its tolerance cannot overstep them.
_BUDGET_UNITS = 1e6

Limit = tuple[ArrayLike, float]
"""A table [groups, options] of what each option uses, and the most that all may use together."""


def at_least(amounts: np.ndarray, total: float) -> Limit:
    """Return the limit under which the `amounts` of the chosen options reach `total`."""
    return -amounts, -total


def choose(costs: ArrayLike, limits: Sequence[Limit]) -> list[int]:
    """Return the index of one option for each group, with the least total cost within `limits`.

    Args:
        costs: A table of [groups, options].
        limits: The budgets.

    Raises:
        ValueError: No choice is within the limits.
    """
    from scipy.optimize import Bounds, LinearConstraint, milp
    from scipy.sparse import eye, kron

    table = np.asarray(costs, dtype=np.float64)
    groups, options = table.shape
    one_for_each_group = LinearConstraint(kron(eye(groups), np.ones((1, options))), 1, 1)
    constraints = [one_for_each_group]
    for usage, budget in limits:
        upper_bound = _BUDGET_UNITS * budget + 1e-6
        constraints.append(LinearConstraint(_BUDGET_UNITS * np.ravel(usage), ub=upper_bound))
    typical_cost = max(np.median(table), table.max() * 1e-6, 1e-300)
    result = milp(
        table.ravel() / typical_cost,
        constraints=constraints,
        integrality=np.ones(table.size),
        bounds=Bounds(0, 1),
        options={"time_limit": _TIME_LIMIT_SECONDS, "mip_rel_gap": 1e-3},
    )
    if result.x is None:
        raise ValueError(f"no choice meets the budget: {result.message}")
    return [int(index) for index in result.x.reshape(table.shape).argmax(1)]
