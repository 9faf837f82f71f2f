"""Measures what rounding does to the operands and the gradients of a model that trains.

`monitoring.py` hooks each `Quantizer`. `operands.py` says how a call's operands are rounded,
`sampling.py` takes some of their blocks, `statistics.py` rounds those with the reference quantizer,
and `measurement.py` sums the results of one step into rows of the table that `tables.py` defines.
"""
