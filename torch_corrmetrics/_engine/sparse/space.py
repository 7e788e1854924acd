"""A `Space` of sparse rows."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from types import ModuleType
from typing import override

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.dispatch import check_close, dispatch
from torch_corrmetrics._engine.hashing import sample_integers
from torch_corrmetrics._engine.memory import get_scratch_bytes, select_rows
from torch_corrmetrics._engine.space import (
    Grid,
    Space,
    compute_max_abs,
    convert_to_float,
    divide_exactly,
    floor_to_power_of_two,
    normalize_rows_,
    sum_in_order_,
)
from torch_corrmetrics._engine.sparse import csr, estimates

# A dense copy is faster, and needs little memory, if it has at most this many values or at least this density.
MAX_DENSE_VALUE_COUNT = 2**21
MIN_DENSE_FRACTION = 1 / 4
TIE_SAMPLE_SIZE = 2**13  # pairs; enough to detect ties that are frequent enough to change a score by 1e-6
_CANCELLATION_LIMIT = 2.0**-20  # below this fraction of the two reduced norms, an approximate distance is recomputed
_VERIFIED_ROW_COUNT = 8


def create_space(
    points: Tensor, metric: str, context: ExecutionContext, order: Tensor | None = None, columns: Tensor | None = None
) -> Space:
    """Return the space of dense or CSR `points`, with the rows in `order`. `Space` describes the other arguments."""
    if metric == "precomputed":
        return Space(points, metric, columns=columns, rows=order)
    if not csr.is_csr(points):
        return Space(points if order is None else select_rows(points, order), metric)
    if points.numel() <= max(MAX_DENSE_VALUE_COUNT, len(points.values()) / MIN_DENSE_FRACTION):
        return Space(csr.get_dense_rows(points, slice(None) if order is None else order), metric)
    return SparseSpace(points, metric, context, order)


class SparseSpace(Space):
    """Sparse rows, with the same reduced distances as their dense copies. It has no `points`.

    A centered row is not sparse, but all its absent entries are equal. For `"correlation"`, the entries are therefore
    stored relative to the absent ones, and `(shifts[i] − shifts[j])²` is subtracted from their reduced distance.

    Attributes:
        starts, stops: `[n]`, the range of each row's entries. Reordering the rows therefore copies no entry.
        entry_columns, values: the entries. The values are float32 or float64.
        shifts: `[n]` float64.
        reduced_norms: `[n]` float64, the reduced norm of each row: the sum of `|value| ** power`.
    """

    has_coordinates = False

    def __init__(self, points: Tensor, metric: str, context: ExecutionContext, order: Tensor | None = None) -> None:
        self._set_metric("cosine" if metric == "correlation" else metric, points.device, len(points))
        self.context = context
        offsets = points.crow_indices().long()
        self.starts = offsets[:-1]
        self.stops = offsets[1:]
        self.values = convert_to_float(points.values())
        self.shifts = torch.zeros(self.n, dtype=torch.float64, device=self.device)
        self._max_abs_value = compute_max_abs(self.values)

        columns = points.col_indices()
        self._width = points.shape[1]
        if self._width > len(self.values):  # as for hashed features, most columns are empty
            used_columns, columns = columns.unique(return_inverse=True)
            self._width = max(len(used_columns), 1)
        self.entry_columns = columns.int() if self._width < 2**31 - 2 else columns.long()

        if self.metric == "cosine":
            self._normalize_rows(points.shape[1] if metric == "correlation" else None)
        elif 0 < self._max_abs_value < 1e-100 or 1e100 < self._max_abs_value < math.inf:
            self.unit = floor_to_power_of_two(self._max_abs_value)  # or the squares could overflow or underflow
            self.values = self.values / self.unit
        self.reduced_norms = _compute_reduced_norms(offsets, self.values, self.power)
        if self.metric == "cosine":
            self._add_axis_for_zero_rows()
        if order is not None:
            self.starts = self.starts[order]
            self.stops = self.stops[order]
            self.shifts = self.shifts[order]
            self.reduced_norms = self.reduced_norms[order]

    @property
    @override
    def width(self) -> int:
        """The number of columns in which entries may lie."""
        return self._width

    @property
    def mean_row_length(self) -> int:
        """The mean number of entries per row, rounded up to at least 1."""
        return len(self.values) // self.n + 1

    @cached_property
    def mean_shared_column_count(self) -> float:
        """The mean number of columns in which both rows of a pair have an entry."""
        return float(self.entry_columns.bincount().double().square().sum()) / self.n**2

    @property
    @override
    def is_finite(self) -> bool:
        return math.isfinite(self._max_abs_value)

    @cached_property
    @override
    def is_constant(self) -> bool:
        rows = torch.arange(self.n, device=self.device)
        return (
            not self.compute_exact_distances(rows[:1], rows[:8]).any()
            and not self.compute_exact_distances(rows[:1], rows).any()
        )

    @cached_property
    def relative_error_bound(self) -> float:
        """A bound on the error of an approximate distance, relative to the sum of its two reduced norms."""
        blocks = (self.values[:64], *self.values.split(csr.BLOCK_ENTRY_COUNT))  # the first one decides for most data
        has_integer_values = not any(block.frac().any() for block in blocks)
        if has_integer_values and self.reduced_norms.max() < 2**50 and not self.shifts.any():
            return 0.0
        # With m entries per row, the norms and the shared terms each have m roundings of at most 2⁻⁵³ of that sum. The
        # exact distance is at most twice that sum, and has 2m roundings.
        return 2.0**-53 * (8 * int((self.stops - self.starts).max()) + 32)

    @cached_property
    @override
    def grid(self) -> Grid | None:
        """The grid of integers, if the entries lie on it."""
        return None if self.relative_error_bound else Grid(1.0, 4 * self.reduced_norms.max().item())

    @override
    def compute_exact_distances(self, first: Tensor, second: Tensor) -> Tensor:
        first, second = torch.broadcast_tensors(first, second)
        first_rows = first.contiguous().flatten()
        second_rows = second.contiguous().flatten()
        distances = self._dispatch(
            lambda module, part: module.compute_exact_distances(self, first_rows[part], second_rows[part]),
            estimates.estimate_exact_distances(self, len(first_rows)),
        )
        return distances.view(first.shape)

    def compute_approximate_rows(self, rows: Tensor, start: int = 0) -> Tensor:
        """Return the approximate reduced distances of `rows` to the rows from `start` on."""
        return self._dispatch(
            lambda module, part: module.compute_approximate_distances(self, rows[part].contiguous(), start),
            estimates.estimate_approximate_distances(self, len(rows) * (self.n - start)),
            error_bound=4 * self.relative_error_bound * float(self.reduced_norms.max()),
        )

    def search(self, queries: Tensor, k: int, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the neighbors and ranks that `neighbors.search_neighbors` describes."""
        neighbors_and_ranks = self._dispatch(
            lambda module, part: torch.cat(module.search(self, queries[part], k, targets[part]), 1),
            estimates.estimate_search(self, len(queries), targets.shape[1]),
        )
        return neighbors_and_ranks[:, :k].contiguous(), neighbors_and_ranks[:, k:].contiguous()

    def compute_reduced_distance_rows(self, rows: Tensor, start: int = 0) -> Tensor:
        """Return the reduced distances of `rows` to the rows from `start` on, for sums and for rank correlations.

        At least 32 bits are correct, and all bits if rounding errors would break many ties.
        """
        if self.relative_error_bound and self._has_near_ties:
            return self.compute_exact_distances(rows[:, None], torch.arange(start, self.n, device=self.device))
        distances = self.compute_approximate_rows(rows, start)
        if self.relative_error_bound:
            limits = (self.reduced_norms[rows, None] + self.reduced_norms[start:]).mul_(
                max(_CANCELLATION_LIMIT, 2**30 * self.relative_error_bound)
            )
            positions, columns = (distances <= limits).nonzero().T
            distances[positions, columns] = self.compute_exact_distances(rows[positions], columns + start)
        return distances

    def compute_reduced_distance_matrix(self) -> Tensor:
        """Return the `[n, n]` reduced distances, which are exactly symmetric."""
        matrix = self.shifts.new_empty(self.n, self.n)
        block_size = get_scratch_bytes(self.device) // (32 * self.n)
        for rows in self.context.iterate_blocks(slice(0, self.n), block_size, "distances"):
            row_indices = torch.arange(rows.start, rows.stop, device=self.device)
            block = self.compute_reduced_distance_rows(row_indices, rows.start)
            diagonal_block = block[:, : len(block)].triu_()
            diagonal_block += diagonal_block.T.clone()
            matrix[rows, rows.start :] = block
            matrix[rows.start :, rows] = block.T
        return matrix

    def get_entry_indices(self, rows: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """Return the `[len(rows), length]` indices of the entries of `rows`, padded with 0, and their validity mask."""
        indices = self.starts[rows, None] + torch.arange(length, device=self.device)
        is_entry = indices < self.stops[rows, None]
        return indices.mul_(is_entry), is_entry

    def _dispatch(
        self, run_backend: Callable[[ModuleType, slice], Tensor], estimate: estimates.Estimate, error_bound: float = 0.0
    ) -> Tensor:
        """Return `run_backend(module, all rows)`. The results of two backends may differ by `error_bound`."""

        def verify_result(_: ModuleType, result: Tensor) -> None:
            from torch_corrmetrics._engine.sparse import torch_backend  # which imports this module

            part = slice(None, None, len(result) // _VERIFIED_ROW_COUNT + 1)
            expected = run_backend(torch_backend, part)
            check_close(result[part], expected.where((result[part] - expected).abs() > error_bound, result[part]))

        return dispatch(
            __package__,
            lambda module: run_backend(module, slice(None)),
            backend=self.context.backend,
            device=self.device,
            estimates=[estimate.kernel],
            baseline_seconds=estimate.baseline_seconds,
            baseline_module="scipy_backend" if self.device.type == "cpu" else "torch_backend",
            verify_result=verify_result,
        )

    @cached_property
    def _has_near_ties(self) -> bool:
        """Whether many distances differ only by rounding, as for multiples of 0.1. `noise_bits` covers cosine's."""
        if self.noise_bits or self.n < 2:
            return False
        draws = sample_integers(self.n, torch.arange(2 * TIE_SAMPLE_SIZE, device=self.device)).view(2, -1)
        first, second = draws[:, draws[0] < draws[1]].unique(dim=1)
        distances = self.compute_exact_distances(first, second).sort().values
        is_near_tie = (distances.diff() <= 2.0**-44 * distances[1:]) & (distances[:-1] > 0)
        return bool(is_near_tie.sum() > len(distances) / 64)

    def _normalize_rows(self, centered_width: int | None) -> None:
        """Scale the rows to unit norm. If `centered_width` is given, first subtract their mean over so many columns."""
        self.values = self.values.to(torch.float64, copy=True)
        for rows, length in group_by_length(self.stops - self.starts):
            indices, is_entry = self.get_entry_indices(rows, length)
            block = self.values.take(indices).mul_(is_entry)
            if centered_width is None:
                normalize_rows_(block)
            else:
                block, self.shifts[rows] = _center_and_normalize(block, is_entry, centered_width)
            positions = is_entry.flatten().nonzero()[:, 0]
            self.values.scatter_(0, indices.take(positions), block.take(positions))

    def _add_axis_for_zero_rows(self) -> None:
        """Give all zero rows one shared entry in a new column: they are equal, and orthogonal to the other rows."""
        is_zero = self.reduced_norms == 0
        if not is_zero.any():
            return
        self.starts = self.starts.masked_fill(is_zero, len(self.values))
        self.stops = self.stops.masked_fill(is_zero, len(self.values) + 1)
        self.reduced_norms.masked_fill_(is_zero, 1)
        self.values = pad(self.values, (0, 1), value=1)
        self.entry_columns = pad(self.entry_columns, (0, 1), value=self._width)
        self._width += 1


def group_by_length(lengths: Tensor) -> Iterator[tuple[Tensor, int]]:
    """Yield blocks of the nonempty rows, and their maximum length. Padding to it less than doubles a row."""
    exponents = torch.frexp(lengths.double()).exponent
    for exponent in exponents[lengths > 0].unique().tolist():
        rows = (exponents == exponent).nonzero()[:, 0]
        length = int(lengths[rows].max())
        for block in rows.split(max(csr.BLOCK_ENTRY_COUNT // 4 // length, 1)):
            yield block, length


def _compute_reduced_norms(offsets: Tensor, values: Tensor, power: int) -> Tensor:
    norms = values.new_empty(len(offsets) - 1, dtype=torch.float64)
    for rows in csr.split_rows(offsets, csr.BLOCK_ENTRY_COUNT // 4):
        block_offsets = offsets[rows.start : rows.stop + 1]
        terms = values[int(block_offsets[0]) : int(block_offsets[-1])].to(torch.float64, copy=True)
        terms = terms.square_() if power == 2 else terms.abs_()
        norms[rows] = torch.segment_reduce(terms, "sum", lengths=block_offsets.diff(), unsafe=True)
    return norms


def _center_and_normalize(block: Tensor, is_entry: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Return the entries and the shifts of padded rows, after subtracting their means and scaling to unit norm."""
    absent_counts = width - is_entry.sum(1, keepdim=True)
    has_absent = absent_counts > 0
    block = (block - block[:, :1] * ~has_absent).mul_(is_entry)  # a full row may have a large offset
    normalize_rows_(block)
    means = divide_exactly(sum_in_order_(block.clone())[:, None], width)
    centered = (block - means).mul_(is_entry)
    norms = (sum_in_order_(centered.square())[:, None] + absent_counts * means.square()).sqrt()
    norms.masked_fill_(norms == 0, 1)
    shifts = means * has_absent * math.sqrt(width) / norms
    return block.where(has_absent, centered) / norms, shifts[:, 0]
