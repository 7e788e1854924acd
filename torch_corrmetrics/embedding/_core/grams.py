"""Float64 Gram matrices of the inputs, computed in blocks and without a float64 copy of the coordinates."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from torch_corrmetrics._engine import products
from torch_corrmetrics._engine.context import ExecutionContext, split_range
from torch_corrmetrics._engine.memory import check_fits, get_scratch_bytes
from torch_corrmetrics._engine.space import Space, compute_max_abs
from torch_corrmetrics._engine.sparse import csr

_MIN_BLOCK_ROWS = 4096  # so that adding a block's Gram matrix to the total takes little of the time


def choose_unit(values: Tensor) -> float:
    """Return a divisor for `values` that keeps their fourth powers within the range of float64."""
    if values.dtype != torch.float64:
        return 1.0
    max_abs_value = compute_max_abs(values)
    return max_abs_value if 0 < max_abs_value < 1e-50 or max_abs_value > 1e50 else 1.0


class Coordinates:
    """Dense or sparse `[n, d]` points, read as dense blocks of rows and divided by `unit`.

    Args:
        points: a dense or CSR matrix.
        normalization: `"cosine"` or `"correlation"` scales each row to unit length, as that distance does.
    """

    def __init__(self, points: Tensor, normalization: str | None = None) -> None:
        self.points = points
        self.normalization = normalization
        self.device = points.device
        self.n = len(points)
        self.width = points.shape[1] + (normalization is not None)  # zero rows get an axis of their own
        self.unit = 1.0 if normalization else choose_unit(points.values() if csr.is_csr(points) else points)

    @property
    def is_read_in_place(self) -> bool:
        """Whether `get_rows` returns a view that the engine can multiply without a copy."""
        is_unchanged = self.unit == 1 and self.normalization is None and not csr.is_csr(self.points)
        return is_unchanged and self.points.dtype in (torch.float32, torch.float64) and self.points.is_contiguous()

    def get_rows(self, rows: slice | Tensor) -> Tensor:
        """Return the dense coordinates of some rows. Never modify them."""
        block = csr.get_dense_rows(self.points, rows) if csr.is_csr(self.points) else self.points[rows]
        if self.normalization is not None:
            unit_rows = Space(block, self.normalization).points
            return torch.nn.functional.pad(unit_rows, (0, self.width - unit_rows.shape[1]))
        return block if self.unit == 1 else block / self.unit

    @cached_property
    def origin(self) -> Tensor:
        """The float64 coordinate-wise median of three rows. Subtracting it avoids cancellation at a large offset."""
        indices = torch.arange(3, device=self.device) * ((self.n - 1) // 2)
        first, middle, last = self.get_rows(indices).double().unbind()
        return first.clamp(middle.minimum(last), middle.maximum(last))

    @cached_property
    def _dense_points(self) -> Tensor:
        if csr.is_csr(self.points):
            check_fits(16 * self.n * self.width, self.device, f"A dense copy of {self.n:,} sparse rows")
        return self.get_rows(slice(None))

    def compute_gram_rows(self, rows: slice, context: ExecutionContext) -> Tensor:
        """Return `G[rows, rows.start:]` of the Gram matrix G of the points minus `origin`."""
        points = self._dense_points[rows.start :]
        row_count = rows.stop - rows.start
        block_width = self.width if self.is_read_in_place else get_scratch_bytes(self.device) // (16 * len(points))
        total = None
        for columns in split_range(slice(0, self.width), block_width):
            gram = products.compute_row_gram(points[:, columns], row_count, self.origin[columns], context)
            total = gram if total is None else total.add_(gram)
        assert total is not None
        return total


def compute_feature_gram(
    inputs: Sequence[Coordinates], context: ExecutionContext, is_included: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the upper triangle of `MᵀM`, and the column sums of M.

    M holds one or two inputs side by side, each minus its `origin`. The entries below the diagonal are undefined. The
    ranks share the rows. `is_included` is an `[n]` mask of the rows to use; by default all.
    """
    width = sum(coordinates.width for coordinates in inputs)
    device = inputs[0].device
    check_fits(24 * width**2, device, f"The Gram matrix of {width:,} features")
    origin = torch.cat([coordinates.origin for coordinates in inputs])
    block_size = max(get_scratch_bytes(device) // (16 * width), _MIN_BLOCK_ROWS)
    if is_included is None and all(coordinates.is_read_in_place for coordinates in inputs):
        block_size = inputs[0].n
    total = None
    for rows in context.iterate_blocks(context.communicator.get_shard(inputs[0].n), block_size, "Gram matrix"):
        blocks = [coordinates.get_rows(rows) for coordinates in inputs]
        if is_included is not None:
            blocks = [block[is_included[rows]] for block in blocks]
        second_block = blocks[1] if len(blocks) == 2 else blocks[0][:, :0]
        if len(second_block):
            gram = products.compute_column_gram(blocks[0], second_block, origin, context)
            total = gram if total is None else total.add_(gram)
    total = context.communicator.sum(origin.new_zeros(width + 1, width + 1) if total is None else total)
    return total[:-1, :-1], total[:-1, -1]  # the engine appends a column of ones, which gives the sums


def fill_lower_triangle(matrix: Tensor) -> Tensor:
    """Return the symmetric matrix that has the upper triangle of `matrix`."""
    return matrix.triu().add_(matrix.triu(1).T)


def compute_scatter_matrix(inputs: Sequence[Coordinates], context: ExecutionContext) -> Tensor:
    """Return the upper triangle of the covariance matrix, times n, of one or two inputs side by side."""
    gram, sums = compute_feature_gram(inputs, context)
    return gram.addr_(sums, sums, alpha=-1 / inputs[0].n)


def iterate_row_blocks(coordinates: Coordinates, rows: slice) -> Iterator[tuple[slice, Tensor]]:
    """Yield slices of `rows`, each with a float64 copy of its coordinates minus `origin`."""
    value_count = 2**18 if coordinates.device.type == "cpu" else get_scratch_bytes(coordinates.device) // 16
    for block in split_range(rows, value_count // coordinates.width):  # on a CPU, a block stays in the cache
        yield block, coordinates.get_rows(block).to(torch.float64, copy=True).sub_(coordinates.origin)
