"""Points with a metric, and the definition of their distances that every backend must reproduce."""

import math
from functools import cached_property
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._engine.context import split_range
from torch_corrmetrics._engine.memory import copy_to_float64, get_scratch_bytes
from torch_corrmetrics._engine.sorting import sort_rows
from torch_corrmetrics._memoize import Memoized

Distance = Literal["euclidean", "cosine", "correlation", "manhattan"]
METRICS: tuple[str, ...] = get_args(Distance)
_MAX_GRID_BITS = 20  # the widest coordinate range spans at most 2²⁰ steps of a grid
_CPU_BLOCK_SIZE = 2**18  # values that stay in a CPU's cache from one operation to the next


class Grid(NamedTuple):
    """All coordinates are multiples of `step`, a power of two. In steps, no reduced distance exceeds `span`."""

    step: float
    span: float


class Space(Memoized):
    """Rows and their metric. Pairs are ordered by their reduced distance, and ties by row index.

    The reduced distance of a pair is the sum of its squared coordinate differences (absolute ones for Manhattan), added
    from left to right in float64 without fused multiply-adds. Cosine is Euclidean on rows of unit norm, and correlation
    is cosine on centered rows. For `"precomputed"`, the reduced distance is the matrix entry.

    Args:
        points: `[n, d]`, finite, n ≥ 1.
        metric: one of `METRICS`, or `"precomputed"`.
        reference_count: only this many leading rows can be neighbors; the other rows are only queries. Default: all.
        columns: for `"precomputed"`, the matrix column of each row.
        rows: for `"precomputed"`, the matrix row of each row, so that reordering copies nothing.

    Attributes:
        metric: the argument, except that `"correlation"` becomes `"cosine"`.
        n: the number of references.
        power: the exponent of the coordinate differences, 2 or 1.
        noise_bits: the number of low bits of a reduced distance that are rounded off before it is ranked.
        unit: the factor from a result of `convert_to_unscaled_` to a distance.
        column_minima, column_maxima: the float64 minimum and maximum of each coordinate, as NumPy arrays.
    """

    def __init__(
        self,
        points: Tensor,
        metric: str = "euclidean",
        reference_count: int | None = None,
        columns: Tensor | None = None,
        rows: Tensor | None = None,
    ) -> None:
        if metric in ("cosine", "correlation"):
            points = _compute_unit_rows(points, should_center=metric == "correlation")
            metric = "cosine"
        self._set_metric(metric, points.device, len(points) if reference_count is None else reference_count)
        if metric == "precomputed":
            self.points = points
            identity = torch.arange(self.n, device=self.device)
            self.rows = identity if rows is None else rows
            self.columns = identity if columns is None else columns
            return
        self.points = convert_to_float(points).contiguous()
        extremes = _compute_column_extremes(self.points).numpy(force=True).astype(np.float64)
        self.column_minima, self.column_maxima = extremes
        self._is_finite = bool(np.isfinite(extremes).all())
        if self._is_finite and self.points.dtype == torch.float64:
            self._rescale_to_safe_range()

    @property
    def width(self) -> int:
        """The number of coordinates."""
        return self.points.shape[1]

    @property
    def has_coordinates(self) -> bool:
        """Whether `points` are dense coordinates, as the kernels require, and not sparse rows or a distance matrix."""
        return self.metric != "precomputed"

    @property
    def is_finite(self) -> bool:
        """Whether the input contains neither NaN nor inf."""
        if self.metric == "precomputed":
            return math.isfinite(compute_max_abs(self.points))
        return self._is_finite

    @cached_property
    def is_constant(self) -> bool:
        """Whether all distances are 0."""
        if self.metric == "precomputed":
            return not any(self.get_matrix_rows(rows).any() for rows in (slice(0, 1), *self.get_row_blocks()))
        return bool((self.column_minima == self.column_maxima).all())

    @cached_property
    def center(self) -> Tensor:
        """The float64 median of a sample of the rows. It is robust to outliers, and lies on `grid` if the rows do."""
        sample_size = min(max(len(self.points) // 32, 7), 64)
        sample = self.points[:: math.ceil(len(self.points) / sample_size)]
        return sort_rows(sample.T)[:, len(sample) // 2].double().contiguous()

    @cached_property
    def scale(self) -> float:
        """A power of two that scales the widest coordinate range to between 1/2 and 1."""
        _, exponent = math.frexp(float(np.max(self.column_maxima - self.column_minima)))
        return 2.0**-exponent

    @cached_property
    def grid(self) -> Grid | None:
        """The coarse grid on which the points lie, if any. Sums on a grid are exact in any order."""
        if self.metric == "precomputed":
            return None
        step = 1 / self.scale
        min_step = 2.0**-_MAX_GRID_BITS / self.scale
        if not _are_multiples(
            np.concatenate([self.column_minima, self.column_maxima]), min_step
        ):  # this decides for most data
            return None
        for rows in self.get_row_blocks():
            while not _are_multiples(self.points[rows], step):
                if step == min_step:
                    return None
                step /= 2
        return Grid(step, float(np.sum(((self.column_maxima - self.column_minima) / step) ** self.power)))

    @cached_property
    def float64_points(self) -> Tensor:
        """`points` in float64."""
        return self.points.double()

    @cached_property
    def centered_with_norms(self) -> tuple[Tensor, Tensor]:
        """The centered points in float64, and their squared norms."""
        points = self.center_rows(slice(None), 1.0)
        return points, torch.einsum("ij,ij->i", points, points)

    def get_row_blocks(self) -> list[slice]:
        """Return slices of the rows that are small enough to convert to float64."""
        value_count = get_scratch_bytes(self.device) // 32
        if self.device.type == "cpu":
            value_count = min(value_count, _CPU_BLOCK_SIZE)
        return list(split_range(slice(0, len(self.points)), value_count // self.width))

    def center_rows(self, rows: slice | Tensor, scale: float) -> Tensor:
        """Return `(points[rows] − center) * scale` in float64. `scale` is a power of two."""
        points = copy_to_float64(self.points[rows]).sub_(self.center)
        return points if scale == 1 else points.mul_(scale)

    def convert_points(self, dtype: torch.dtype, scale: float, multiple: int) -> Tensor:
        """Return the points times `scale` in `dtype`, with zero rows up to a `multiple` of rows.

        `scale` is a power of two. The points are centered only if `dtype` rounds them.
        """
        points = self.points.new_zeros(math.ceil(len(self.points) / multiple) * multiple, self.width, dtype=dtype)
        is_rounded = self.points.itemsize > dtype.itemsize
        is_varying = torch.from_numpy(self.column_minima != self.column_maxima).to(
            self.device
        )  # a constant column could overflow
        for rows in self.get_row_blocks():
            if is_rounded:
                points[rows] = self.center_rows(rows, scale)
            else:
                points[rows] = (self.points[rows].double() * is_varying).mul_(scale)
        return points

    def copy_to_cpu(self) -> "Space":
        """Return a space on the CPU with the same reduced distances."""
        return self.replace_points(self.points.cpu(), self.n)

    def replace_points(self, points: Tensor, reference_count: int) -> "Space":
        """Return a space of some rows of `self.points`, with the same reduced distances and noise bits."""
        space = Space(points, "euclidean" if self.metric == "cosine" else self.metric, reference_count)
        space.noise_bits = self.noise_bits
        return space

    def get_matrix_rows(self, rows: slice | Tensor, start: int = 0) -> Tensor:
        """For `"precomputed"`, return the float64 distances of `rows` to the rows from `start` on."""
        full_rows = self.points.index_select(0, self.rows[rows])
        if self._has_identity_columns:
            return full_rows[:, start:].double().contiguous()
        return full_rows.gather(1, self.columns[start:].expand(len(full_rows), -1)).double()

    def compute_exact_distances(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the reduced distances of pairs of rows, by the definition. The two index tensors broadcast."""
        first, second = torch.broadcast_tensors(first, second)
        if self.metric == "precomputed":
            return self.points[self.rows[first], self.columns[second]].double()
        distances = torch.empty(first.shape, dtype=torch.float64, device=self.device)
        first = first.flatten()
        second = second.flatten()
        block_bytes = get_scratch_bytes(self.device) if self.device.type == "cuda" else 16 * _CPU_BLOCK_SIZE
        for pairs in split_range(slice(0, len(first)), block_bytes // (32 * self.width)):
            first_points = self.points.index_select(0, first[pairs]).double()
            differences = first_points.sub_(self.points.index_select(0, second[pairs]))
            distances.view(-1)[pairs] = sum_in_order_(differences.square_() if self.power == 2 else differences.abs_())
        return distances

    def compute_sort_keys(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the reduced distances with their `noise_bits` rounded off. These define the order of the pairs."""
        distances = self.compute_exact_distances(first, second)
        if self.noise_bits:
            multiple = 1 << self.noise_bits
            distances.view(torch.int64).add_(multiple // 2).bitwise_and_(-multiple)
        return distances

    def convert_to_unscaled_(self, reduced_distances: Tensor) -> Tensor:
        """Convert reduced distances to distances in place, up to the factor `unit`."""
        if self.metric == "precomputed":
            return reduced_distances.abs_()  # the bits of −0 would not sort first
        return _compute_exact_sqrt_(reduced_distances) if self.metric == "euclidean" else reduced_distances

    def convert_to_distances_(self, reduced_distances: Tensor) -> Tensor:
        """Convert reduced distances to distances in place."""
        distances = self.convert_to_unscaled_(reduced_distances)
        return distances if self.unit == 1 else distances.mul_(self.unit)

    def _set_metric(self, metric: str, device: torch.device, n: int) -> None:
        self.metric = metric
        self.device = device
        self.n = n
        self.power = 2 if metric in ("euclidean", "cosine") else 1
        # Normalizing rounds the rows, which would break true ties, such as that of all orthogonal pairs.
        self.noise_bits = 16 if metric == "cosine" else 0
        self.unit = 0.5 if metric == "cosine" else 1.0

    def _rescale_to_safe_range(self) -> None:
        """Divide the float64 points by a power of two if their squared differences could overflow or underflow."""
        half_range = float((self.column_maxima / 2 - self.column_minima / 2).max())
        if 0 < half_range < 1e-100 or half_range > 1e100:
            divisor = floor_to_power_of_two(half_range)
            self.points = self.points / divisor
            self.column_minima = self.column_minima / divisor
            self.column_maxima = self.column_maxima / divisor
            self.unit *= divisor**2 if self.metric == "cosine" else divisor

    @cached_property
    def _has_identity_columns(self) -> bool:
        return torch.equal(self.columns, torch.arange(self.points.shape[1], device=self.device))


def convert_to_float(values: Tensor) -> Tensor:
    """Return the values in float32 if that represents every value of their dtype, else in float64."""
    return values.float() if values.itemsize <= 2 or values.dtype == torch.float32 else values.double()


def compute_max_abs(values: Tensor) -> float:
    """Return the largest absolute value: NaN if any value is NaN, and 0 if there is none. This synchronizes a GPU."""
    if not values.numel():
        return 0.0
    minimum, maximum = values.aminmax()
    return max(abs(minimum.item()), abs(maximum.item()))


def floor_to_power_of_two(value: float) -> float:
    """Return the largest power of two up to `value`, but no subnormal number. Dividing by it is exact."""
    _, exponent = math.frexp(value)
    return 2.0 ** max(exponent - 1, -1022)


def sum_in_order_(terms: Tensor) -> Tensor:
    """Return the sum of each row, added from left to right, which `sum` does not guarantee. May overwrite `terms`."""
    if terms.device.type == "cpu":
        return terms.cumsum_(1)[:, -1]
    # CUDA scans sequentially along any axis but the last, if there is more than one column.
    return torch.nn.functional.pad(terms.T, (0, 1)).contiguous().cumsum(0)[-1, :-1]


def divide_exactly(values: Tensor, count: int) -> Tensor:
    """Return `values / count` in float64. For a Python scalar, a GPU multiplies by the reciprocal, so 49 / 49 < 1."""
    return values.double() / values.new_full((), count, dtype=torch.float64)


def normalize_rows_(rows: Tensor) -> Tensor:
    """Scale float64 rows to unit norm in place. Return the `[n, 1]` mask of the zero rows, which are unchanged."""
    norms = _compute_exact_sqrt_(sum_in_order_(_divide_by_max_abs_(rows).square()))[:, None]
    is_zero = norms == 0
    rows /= norms.masked_fill(is_zero, 1)
    return is_zero


def _compute_unit_rows(points: Tensor, should_center: bool) -> Tensor:
    """Return the rows at unit norm. Zero rows get a new axis, so they are equal, and orthogonal to the other rows."""
    unit_rows = copy_to_float64(points)
    row_count, width = unit_rows.shape
    is_zero = torch.empty(row_count, 1, dtype=torch.bool, device=points.device)
    for rows in split_range(slice(0, row_count), get_scratch_bytes(points.device) // (32 * width)):
        block = unit_rows[rows]
        if should_center:
            # Subtracting the minimum first avoids cancellation for a large offset, and makes a constant row exactly 0.
            _divide_by_max_abs_(block.sub_(block.amin(1, keepdim=True)))
            block -= divide_exactly(sum_in_order_(block.clone())[:, None], width)
        is_zero[rows] = normalize_rows_(block)
    return torch.cat([unit_rows, is_zero.double()], 1) if is_zero.any() else unit_rows


def _divide_by_max_abs_(rows: Tensor) -> Tensor:
    """Divide each row by its largest absolute value, so that proportional rows become equal in every bit."""
    max_abs_values = rows.abs().amax(1, keepdim=True)
    return rows.div_(max_abs_values.masked_fill_(max_abs_values == 0, 1))


def _compute_column_extremes(points: Tensor) -> Tensor:
    """Return `[2, d]`: the minimum and the maximum of each column."""
    row_count, width = points.shape
    is_large_on_cpu = points.is_cpu and row_count > 1024
    if is_large_on_cpu and 256 <= width <= 2**14:
        blocks = points.split(_CPU_BLOCK_SIZE // width)  # the second reduction reads each block from the cache
        points = torch.stack([extreme for block in blocks for extreme in (block.amin(0), block.amax(0))])
    elif is_large_on_cpu:  # torch reduces a few long rows faster than many short ones
        folded_count = row_count - row_count % 64
        folded = points[:folded_count].view(folded_count // 64, 64, -1)
        points = torch.cat([folded.amin(0), folded.amax(0), points[folded_count:]])
    return torch.stack([points.amin(0), points.amax(0)])


def _compute_exact_sqrt_(values: Tensor) -> Tensor:
    """Take correctly rounded square roots in place, which torch does not guarantee on a CPU."""
    if values.device.type != "cpu":
        return values.sqrt_()
    np.sqrt(values.numpy(), out=values.numpy())
    return values


def _are_multiples(values: Tensor | np.ndarray, step: float) -> bool:
    return not ((values / step).round() * step - values).any()
