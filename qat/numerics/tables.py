"""The table of numerics: its columns, its Parquet file, and its figures as layers against steps."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from qat.utils.files import PathLike, check_version
from qat.utils.staging import staged

FORMAT, VERSION = "qat-numerics", 1
RUN_FILE = "numerics.parquet"
"""The table's name in a run's folder."""

FORWARD = ("weight", "input")
GRADIENTS = ("dx_grad", "dw_grad")
OPERANDS = ("weight", "input", "dx_grad", "dx_weight", "dw_grad", "dw_input")
STATISTICS = (
    "snr_db",
    "underflow",
    "clipped",
    "bias",
    "mean_error",
    "largest",
    "flips",
    "flips_back",
)

SCHEMA = pa.schema(
    [
        ("step", pa.int64()),
        ("layer", pa.string()),
        ("operand", pa.string()),
        ("format", pa.string()),
        ("reused", pa.bool_()),
        *[(name, pa.float64()) for name in STATISTICS],
        ("count", pa.int64()),
        ("code_levels", pa.list_(pa.float32())),
        ("code_counts", pa.list_(pa.int64())),
        ("scale_exponents", pa.list_(pa.int16())),
        ("scale_counts", pa.list_(pa.int64())),
    ],
    metadata={"qat": json.dumps({"format": FORMAT, "version": VERSION})},
)
"""There is a row for each step, layer and operand. docs/numerics.md defines the columns."""


def write_table(path: PathLike, table: pa.Table) -> None:
    """Write the table as Parquet, whole or not at all."""
    with staged(path) as draft:
        pq.write_table(table, draft)


def read_table(path: PathLike) -> pa.Table:
    """Read what `write_table` wrote."""
    if not Path(path).is_file():
        raise ValueError(f"{path}: no such file")
    try:
        with pq.ParquetFile(path) as file:
            header = json.loads((file.schema_arrow.metadata or {}).get(b"qat", b"{}"))
            check_version(header, FORMAT, VERSION, path)
            return file.read().cast(SCHEMA)
    except (pa.ArrowException, OSError):
        raise ValueError(f"{path} is damaged, or is not a {FORMAT} file") from None


def tracker_figures(table: pa.Table) -> dict[str, float]:
    """Return one step's statistics under names for a tracker. Reused operands add nothing."""
    figures = {}
    for row in table.select(["layer", "operand", "reused", *STATISTICS]).to_pylist():
        for name in STATISTICS:
            if row[name] is not None and not row["reused"]:
                figures[f"numerics/{row['operand']}/{name}/{row['layer']}"] = row[name]
    return figures


class Grids:
    """Lays out a table's columns with a row for each layer and a column for each step.

    Attributes:
        layers: The layers' names, in the model's order.
        steps: The measured steps, ascending.
        formats: The descriptors to which `format_indices` points.
    """

    def __init__(self, table: pa.Table) -> None:
        self._table = table
        self.layers, self._rows = _encoded(table["layer"])
        self.formats, self._format_indices = _encoded(table["format"])
        self._operands, self._operand_indices = _encoded(table["operand"])
        self.steps, self._columns = np.unique(table["step"].to_numpy(), return_inverse=True)

    def of(self, operand: str, column: str) -> np.ndarray:
        """Return a column of numbers or flags for one operand. A missing cell is NaN."""
        return self._laid_out(operand, self._table[column].to_numpy())

    def format_indices(self, operand: str) -> np.ndarray:
        """Return each cell's index in `formats`. A missing cell is NaN."""
        return self._laid_out(operand, self._format_indices)

    def _laid_out(self, operand: str, values: np.ndarray) -> np.ndarray:
        grid = np.full((len(self.layers), len(self.steps)), np.nan)
        if operand in self._operands:
            chosen = self._operand_indices == self._operands.index(operand)
            grid[self._rows[chosen], self._columns[chosen]] = values[chosen]
        return grid


def _encoded(column: pa.ChunkedArray) -> tuple[list[str], np.ndarray]:
    """Return a column's different texts in the order of first use, and each row's index there."""
    encoded = column.combine_chunks().dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
