"""Ranking each query's targets by counting the references that precede them, from tiles of approximate distances.

Each target has a lower and an upper bound: its exact distance, minus and plus the error. A reference below the lower
bound precedes the target, and one above the upper bound does not. One in between forms an *ambiguous pair*, which is
recorded, and decided later by its exact distance.

The targets are the lanes of a SIMD vector. If there are more, they are sorted and split into *bands* of one vector.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._engine.cpu_tiles import TileBounds
from torch_corrmetrics._engine.neighbors.cpu.exact_distances import compute_exact_distances
from torch_corrmetrics._engine.neighbors.cpu.heap import precedes
from torch_corrmetrics._engine.neighbors.error_bounds import ErrorBound
from torch_corrmetrics._engine.runtime import simd
from torch_corrmetrics._engine.runtime.numba_runtime import kernel, subroutine
from torch_corrmetrics._engine.space import Space


class RankCounts(NamedTuple):
    """The counts so far. Each array has one row per query, and each matrix one column per distinct target."""

    is_exact: bool  # whether the tiles hold exact distances, so that both bounds equal the target's distance
    targets: np.ndarray
    target_distances: np.ndarray  # exact
    target_counts: np.ndarray
    lower_bounds: np.ndarray  # these three are padded to whole vectors; the bounds with −inf
    upper_bounds: np.ndarray
    closer_counts: np.ndarray  # integers as wide as the bounds
    max_upper_bounds: np.ndarray


class AmbiguousPairs(NamedTuple):
    """The pairs that need an exact distance."""

    entries: np.ndarray  # int32 [capacity, 3]: the query's row, the reference, and the target's column
    size: np.ndarray  # [1]


def create_counts(
    targets: Tensor,
    target_distances: Tensor,
    distance_scale: float,
    dtype: type[np.floating],
    error_bound: ErrorBound | None,
) -> tuple[RankCounts, np.ndarray]:
    """Return zero counts for tiles of `dtype`, and the column of the counts that belongs to each target.

    The tiles will hold approximations of the exact distances times `distance_scale`.
    """
    query_count, target_count = targets.shape
    itemsize = np.dtype(dtype).itemsize
    lane_count = simd.LANES * 4 // itemsize
    indices = targets.numpy()
    distances = target_distances.numpy()
    target_counts = np.full(query_count, target_count)
    columns = np.broadcast_to(np.arange(target_count), targets.shape)
    if target_count > lane_count:
        sorted_arrays = (np.zeros_like(indices), np.zeros_like(distances), np.empty_like(indices))
        _sort_distinct_targets(indices, distances, distances.argsort(axis=1), *sorted_arrays, target_counts)
        indices, distances, columns = sorted_arrays

    scaled_distances = distances * distance_scale
    errors = 0.0 if error_bound is None else error_bound.compute_error(torch.from_numpy(scaled_distances)).numpy()
    padded_shape = (query_count, -(-target_count // lane_count) * lane_count)
    lower_bounds = np.full(padded_shape, -np.inf, dtype)
    upper_bounds = np.full(padded_shape, -np.inf, dtype)
    is_used = np.arange(target_count) < target_counts[:, None]
    np.subtract(scaled_distances, errors, out=lower_bounds[:, :target_count], where=is_used)
    np.add(scaled_distances, errors, out=upper_bounds[:, :target_count], where=is_used)
    counts = RankCounts(
        is_exact=error_bound is None,
        targets=indices,
        target_distances=distances,
        target_counts=target_counts,
        lower_bounds=lower_bounds,
        upper_bounds=upper_bounds,
        closer_counts=np.zeros(padded_shape, f"i{itemsize}"),
        max_upper_bounds=upper_bounds.max(1, initial=0),
    )
    return counts, columns


def get_ranks(counts: RankCounts, columns: np.ndarray) -> Tensor:
    """Return the rank of each target, once all tiles are counted. `columns` is from `create_counts`."""
    return torch.from_numpy(np.take_along_axis(counts.closer_counts, columns, axis=1).astype(np.int64) + 1)


@kernel
def _sort_distinct_targets(
    targets: np.ndarray,
    distances: np.ndarray,
    order: np.ndarray,
    sorted_targets: np.ndarray,
    sorted_distances: np.ndarray,
    columns: np.ndarray,
    target_counts: np.ndarray,
) -> None:
    """Copy each row's targets in `order`, dropping adjacent repeats, and write the new column of each."""
    for row in range(len(targets)):
        column = -1
        for position in order[row]:
            if column < 0 or targets[row, position] != sorted_targets[row, column]:
                column += 1
                sorted_targets[row, column] = targets[row, position]
                sorted_distances[row, column] = distances[row, position]
            columns[row, position] = column
        target_counts[row] = column + 1


@subroutine
def count_closer_references(
    counts: RankCounts,
    ambiguous_pairs: AmbiguousPairs,
    recheck_budgets: np.ndarray,
    tile: np.ndarray,
    bounds: TileBounds,
    near_distances: np.ndarray,
    lane_values: np.ndarray,
) -> None:
    """Add the columns of `tile` to the counts, and record the ambiguous ones.

    `near_distances` and `lane_values` are scratch: two rows a vector longer than the tile's, and one vector of counts.
    """
    row_start, row_stop, column_start, column_stop = bounds
    is_exact, targets, _, target_counts, lower_bounds, upper_bounds, closer_counts, max_upper_bounds = counts
    lane_count = simd.get_lane_count(tile)
    padding = simd.splat(tile.dtype.type(np.inf))
    for row in range(row_start, row_stop):
        if simd.load_scalar(recheck_budgets, row) < 0:
            continue
        # Most references are further than every target. Keep only the others.
        row_offset = (row - row_start) * tile.shape[1] - column_start
        max_upper_bound = simd.splat(simd.load_scalar(max_upper_bounds, row))
        near_count = 0
        for column in range(column_start, column_stop, lane_count):
            values = simd.load(tile, row_offset + column)
            near_count = simd.compress_store(near_distances, near_count, values, values <= max_upper_bound)

        band = (simd.load_scalar(target_counts, row) - 1) // lane_count
        while near_count and band >= 0:  # from the furthest band to the nearest
            band_offset = row * lower_bounds.shape[1] + band * lane_count
            start = 0
            stop = near_count
            below_band_count = 0
            if band:
                # Copy the distances within this band to the second row, and keep those that nearer bands need.
                band_minimum = simd.splat(simd.load_scalar(lower_bounds, band_offset))
                nearer_band_maximum = simd.splat(simd.load_scalar(upper_bounds, band_offset - 1))
                simd.store(near_distances, near_count, padding)
                start = near_distances.shape[1]
                stop = start
                kept_count = 0
                for offset in range(0, near_count, lane_count):
                    values = simd.load(near_distances, offset)
                    below_band_count += simd.count_bits(values < band_minimum)
                    is_in_band = (band_minimum <= values) & (values < padding)
                    stop = simd.compress_store(near_distances, stop, values, is_in_band)
                    kept_count = simd.compress_store(near_distances, kept_count, values, values <= nearer_band_maximum)
                near_count = kept_count

            band_lower_bounds = simd.load(lower_bounds, band_offset)
            band_upper_bounds = simd.load(upper_bounds, band_offset)
            certain_counts = simd.splat(closer_counts.dtype.type(below_band_count))
            possible_counts = certain_counts
            for offset in range(start, stop):
                distance = simd.splat(simd.load_scalar(near_distances, offset))
                certain_counts = simd.increment_lanes(distance < band_lower_bounds, certain_counts)
                possible_counts = simd.increment_lanes(distance <= band_upper_bounds, possible_counts)
            simd.store(closer_counts, band_offset, simd.load(closer_counts, band_offset) + certain_counts)

            mask = certain_counts < possible_counts
            simd.store(lane_values, 0, possible_counts - certain_counts)
            while mask:
                lane = simd.find_first_bit(mask)
                mask &= mask - 1
                target_column = band * lane_count + lane
                target = targets[row, target_column]
                is_target_in_tile = column_start <= target < column_stop
                if is_exact and not is_target_in_tile:  # ties, whose indices are all on one side of the target's
                    closer_counts[row, target_column] += lane_values[lane] * (target >= column_stop)
                elif lane_values[lane] > is_target_in_tile:  # the target itself is always between its bounds
                    _record_ambiguous_pairs(counts, ambiguous_pairs, recheck_budgets, tile, bounds, row, target_column)
            band -= 1


@subroutine
def _record_ambiguous_pairs(
    counts: RankCounts,
    ambiguous_pairs: AmbiguousPairs,
    recheck_budgets: np.ndarray,
    tile: np.ndarray,
    bounds: TileBounds,
    row: int,
    target_column: int,
) -> None:
    """Record the columns of `tile` between one target's bounds. Each costs one unit of the query's budget."""
    entries, size = ambiguous_pairs
    target = counts.targets[row, target_column]
    lower_bound = simd.splat(counts.lower_bounds[row, target_column])
    upper_bound = simd.splat(counts.upper_bounds[row, target_column])
    row_offset = (row - bounds.row_start) * tile.shape[1] - bounds.column_start
    for first_column in range(bounds.column_start, bounds.column_stop, simd.get_lane_count(tile)):
        values = simd.load(tile, row_offset + first_column)
        mask = (lower_bound <= values) & (values <= upper_bound)
        while mask:
            reference = first_column + simd.find_first_bit(mask)
            mask &= mask - 1
            if counts.is_exact:  # a tie, which the indices decide
                counts.closer_counts[row, target_column] += reference < target
            elif size[0] == len(entries):
                recheck_budgets[row] = -1
            elif reference != target:
                entries[size[0], 0] = row
                entries[size[0], 1] = reference
                entries[size[0], 2] = target_column
                size[0] += 1
                recheck_budgets[row] -= 1


def recheck_exactly(
    counts: RankCounts, ambiguous_pairs: AmbiguousPairs, recheck_budgets: np.ndarray, space: Space, queries: np.ndarray
) -> None:
    """Count the ambiguous pairs by their exact distances, for the queries that are within their budget."""
    entries = ambiguous_pairs.entries[: ambiguous_pairs.size[0]]
    entries = entries.compress(recheck_budgets.take(entries[:, 0]) >= 0, axis=0)
    if len(entries):
        distances = compute_exact_distances(space, queries.take(entries[:, 0]), entries[:, 1].astype(np.int64))
        _count_exact_pairs(entries, distances, counts.targets, counts.target_distances, counts.closer_counts)


@kernel
def _count_exact_pairs(
    entries: np.ndarray,
    distances: np.ndarray,
    targets: np.ndarray,
    target_distances: np.ndarray,
    closer_counts: np.ndarray,
) -> None:
    for pair in range(len(entries)):
        row = entries[pair, 0]
        reference = entries[pair, 1]
        column = entries[pair, 2]
        is_closer = precedes(distances[pair], reference, target_distances[row, column], targets[row, column])
        closer_counts[row, column] += is_closer
