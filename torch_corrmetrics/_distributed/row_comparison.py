"""Compares rows of the gathered state, with a tolerance for the rounding of a network.

Row indices are int64 tensors on the CPU, and so are all results.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_corrmetrics._engine.hashing import hash_rows
from torch_corrmetrics._engine.sparse import csr

# A network's output for one sample varies with the rest of its batch. Two rows match if their difference is at most
# this fraction of the typical difference between rows.
TOLERANCE = 0.02
_REFERENCE_ROW_COUNT = 32
_SAMPLED_FEATURE_COUNT = 8
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_BLOCK_VALUES = 2**22


@dataclass(frozen=True)
class Shard:
    """One rank's rows in the gathered state.

    Attributes:
        rank: the rank that stored them.
        rows: their range.
        update_sizes: the row count of each update. A metric with a row limit reports only its first and last update.
        seen_count: the number of rows passed to `update`, which exceeds `len(rows)` under a row limit.
    """

    rank: int
    rows: range
    update_sizes: list[int]
    seen_count: int

    def get_update_rows(self) -> Tensor:
        """Return the row indices of the updates in `update_sizes`, in order."""
        rows = torch.arange(self.rows.start, self.rows.stop)
        if sum(self.update_sizes) == len(rows):
            return rows
        first_size, last_size = self.update_sizes
        return torch.cat([rows[:first_size], rows[-last_size:]])


def flatten_columns(columns: Iterable[Tensor]) -> list[Tensor]:
    """Return the columns as dense `[n, width]` tensors. A sparse row is replaced by its hash, so it matches exactly."""
    dense_columns = (hash_rows(column) if csr.is_csr(column) else column for column in columns)
    return [column.reshape(len(column), -1) for column in dense_columns if column.numel()]


def sample_positions(length: int, max_count: int) -> Tensor:
    """Return at most `max_count` well-spread positions below `length`, in descending order from the last."""
    if length <= max_count:
        return torch.arange(length - 1, -1, -1)
    # A constant step would select equal rows if the data are periodic.
    offsets = sorted({int(number * _GOLDEN_RATIO % 1 * length) for number in range(max_count)})
    return length - 1 - torch.tensor(offsets)


def compute_differences(column: Tensor, rows: Tensor, other_rows: Tensor) -> Tensor:
    """Return the largest absolute difference of each pair of rows, as float64. The two index tensors broadcast.

    NaN equals NaN, and differs from any number by inf. Unequal integer rows differ by 1.
    """
    rows, other_rows = torch.broadcast_tensors(rows, other_rows)
    index_pairs = torch.stack([rows.flatten(), other_rows.flatten()]).to(column.device)
    differences = []
    for block, other_block in index_pairs.split(max(_BLOCK_VALUES // column.shape[1], 1), dim=1):
        values = column.index_select(0, block)
        other_values = column.index_select(0, other_block)
        is_different = (values != other_values) & ~(values.isnan() & other_values.isnan())
        if column.is_floating_point():
            absolute_differences = (values.double() - other_values).abs_().nan_to_num_(torch.inf, torch.inf)
            differences.append(absolute_differences.where(is_different, 0).amax(1))
        else:
            differences.append(is_different.any(1).double())
    return torch.cat(differences).cpu().view(rows.shape)


def find_close_rows(column: Tensor, row: Tensor, other_rows: Tensor, max_difference: float) -> Tensor:
    """Return the positions in `other_rows` of the rows that differ from `row` by at most `max_difference`."""
    width = column.shape[1]
    positions = torch.arange(len(other_rows))
    # One feature rejects most rows, and a few more reject nearly all.
    for features in (column[:, width // 2, None], column[:, :: max(width // _SAMPLED_FEATURE_COUNT, 1)], column):
        if len(positions):
            positions = positions[compute_differences(features, row, other_rows[positions]) <= max_difference]
    return positions


def estimate_scale(column: Tensor, row: Tensor) -> float:
    """Return the typical difference between `row` and the other rows of `column`."""
    differences = compute_differences(column, row, sample_positions(len(column), _REFERENCE_ROW_COUNT))
    differences = differences[(differences > 0) & differences.isfinite()]
    # The upper quartile, since some of the reference rows may be rounded copies of `row`, and a few may be outliers.
    return differences.quantile(0.75, interpolation="nearest").item() if len(differences) else 0.0


def match_rows(column: Tensor, rows: Tensor, other_rows: Tensor) -> Tensor:
    """Return whether each of the `[m]` `rows` matches the corresponding entry of the `[..., m]` `other_rows`."""
    differences = compute_differences(column, rows, other_rows)
    if not column.is_floating_point() or not differences.any():
        return differences == 0
    # The rounding error of an outlier grows with its distance from the other rows.
    scales = compute_differences(column, rows, rows[0]).nan_to_num(posinf=0)
    return differences <= TOLERANCE * scales.clamp(min=estimate_scale(column, rows[0]))
