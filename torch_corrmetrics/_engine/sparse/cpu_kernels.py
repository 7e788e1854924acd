"""CPU kernels for sparse rows. The references are indexed by column, so a query visits only the columns it shares."""

from typing import NamedTuple

import numpy as np

from torch_corrmetrics._engine.neighbors.cpu.exact_distances import round_noise_bits
from torch_corrmetrics._engine.neighbors.cpu.heap import precedes, replace_worst, sort_heap
from torch_corrmetrics._engine.runtime.numba_runtime import inlined, kernel, subroutine


class SparseRows(NamedTuple):
    """The arrays of a `SparseSpace`."""

    starts: np.ndarray
    stops: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    shifts: np.ndarray
    reduced_norms: np.ndarray
    is_squared: bool  # whether differences are squared
    rounding_multiple: int  # the bits of a distance are rounded to a multiple of this before it is ranked


class ColumnIndex(NamedTuple):
    """The rows from `start` to `stop` in CSC form: column c has the entries from `offsets[c]` to `offsets[c + 1]`."""

    start: int
    stop: int
    offsets: np.ndarray
    rows: np.ndarray  # relative to `start`
    values: np.ndarray


class MergeState(NamedTuple):
    """The remaining entries of two rows, and the sum of the terms of their earlier entries."""

    first: np.uintp
    first_stop: np.uintp
    second: np.uintp
    second_stop: np.uintp
    total: float


class SparseSearchState(NamedTuple):
    """A search in progress. Each array has one row per query."""

    queries: np.ndarray
    targets: np.ndarray
    target_distances: np.ndarray
    ranks: np.ndarray
    distances: np.ndarray  # a max-heap of the k smallest distances, which is sorted after the last index
    neighbors: np.ndarray  # their rows
    upper_bounds: np.ndarray  # a max-heap of the k smallest upper bounds; a row beyond them needs no merge
    upper_bound_rows: np.ndarray


@kernel
def fill_exact_distances(rows: SparseRows, first: np.ndarray, second: np.ndarray, distances: np.ndarray) -> None:
    """Write the reduced distances of pairs of rows, equal to the definition in every bit."""
    # Each step of a merge depends on the previous one, so two interleaved merges take little longer than one.
    for pair in range(0, len(first), 2):
        next_pair = min(pair + 1, len(first) - 1)
        merge = _start_merge(rows, first[pair], second[pair])
        next_merge = _start_merge(rows, first[next_pair], second[next_pair])
        while _can_advance(merge) and _can_advance(next_merge):
            merge = _advance_merge(rows.columns, rows.values, rows.is_squared, merge)
            next_merge = _advance_merge(rows.columns, rows.values, rows.is_squared, next_merge)
        distances[pair] = _finish_merge(rows, first[pair], second[pair], merge)
        distances[next_pair] = _finish_merge(rows, first[next_pair], second[next_pair], next_merge)


@kernel
def build_column_index(rows: SparseRows, start: int, stop: int, width: int) -> ColumnIndex:
    """Sort the entries of the rows from `start` to `stop` by column, with a counting sort."""
    offsets = np.zeros(width + 2, np.uint32)
    for row in range(start, stop):
        for column in rows.columns[rows.starts[row] : rows.stops[row]]:
            offsets[np.uintp(column + 2)] += 1
    for column in range(width):
        offsets[column + 2] += offsets[column + 1]
    entry_rows = np.empty(offsets[-1], np.uint16)
    values = np.empty(offsets[-1], rows.values.dtype)
    for row in range(start, stop):
        for entry in range(np.uintp(rows.starts[row]), np.uintp(rows.stops[row])):
            # This offset is the column's write position, and ends as the start of the next column.
            cursor = np.uintp(rows.columns[entry] + 1)
            entry_rows[offsets[cursor]] = row - start
            values[offsets[cursor]] = rows.values[entry]
            offsets[cursor] += 1
    return ColumnIndex(start, stop, offsets, entry_rows, values)


@kernel
def fill_approximate_rows(
    rows: SparseRows, index: ColumnIndex, queries: np.ndarray, start: int, distances: np.ndarray
) -> None:
    """Write the approximate distances of `queries` to the rows of `index`. Column 0 of `distances` is row `start`."""
    buffer = np.empty(index.stop - index.start)
    first_row = max(index.start, start)
    for position, query in enumerate(queries):
        _fill_approximate_distances(rows, index, query, buffer)
        distances[position, first_row - start : index.stop - start] = buffer[first_row - index.start :]


@kernel
def scan_index(rows: SparseRows, index: ColumnIndex, error_bound: float, state: SparseSearchState) -> None:
    """Update `state` with the rows of `index`. A pair is merged only if its bounds leave its order ambiguous."""
    lower = np.empty(index.stop - index.start)
    upper = np.empty(index.stop - index.start)
    lower_bits = lower.view(np.int64)
    upper_bits = upper.view(np.int64)
    norms = rows.reduced_norms[index.start : index.stop]
    k = state.neighbors.shape[1]
    for position, query in enumerate(state.queries):
        _fill_approximate_distances(rows, index, query, upper)
        query_norm = rows.reduced_norms[query]
        for row in range(len(upper)):
            error = error_bound * (query_norm + norms[row])
            lower[row] = max(upper[row] - error, 0.0)
            upper[row] += error
        if rows.rounding_multiple > 1:  # rounding is monotonic, and makes most lower and upper bounds equal
            for row in range(len(upper)):
                lower_bits[row] = round_noise_bits(lower_bits[row], rows.rounding_multiple)
                upper_bits[row] = round_noise_bits(upper_bits[row], rows.rounding_multiple)
        if index.start <= query < index.stop:
            lower[query - index.start] = np.inf
            upper[query - index.start] = np.inf
        if k:
            _update_neighbors(rows, index.start, lower, upper, state, position)
        for column in range(state.targets.shape[1]):
            target = state.targets[position, column]
            target_distance = state.target_distances[position, column]
            state.ranks[position, column] += _count_closer(
                rows, index.start, lower, upper, query, target, target_distance
            )
        if index.stop == len(rows.starts):
            sort_heap(state.distances, state.neighbors, position, k)


@inlined
def _compute_term(difference: float, is_squared: bool) -> float:
    return difference * difference if is_squared else abs(difference)


@inlined
def _start_merge(rows: SparseRows, first_row: int, second_row: int) -> MergeState:
    return MergeState(
        np.uintp(rows.starts[first_row]),
        np.uintp(rows.stops[first_row]),
        np.uintp(rows.starts[second_row]),
        np.uintp(rows.stops[second_row]),
        0.0,
    )


@inlined
def _can_advance(merge: MergeState) -> np.bool_:
    return merge.first < merge.first_stop and merge.second < merge.second_stop


@subroutine
def _advance_merge(columns: np.ndarray, values: np.ndarray, is_squared: bool, merge: MergeState) -> MergeState:
    """Add the term of the next column. It has no branch, which would be mispredicted half the time."""
    first, first_stop, second, second_stop, total = merge
    first_step = np.uintp(columns[first] <= columns[second])
    second_step = np.uintp(columns[second] <= columns[first])
    total += _compute_term(
        np.float64(values[first]) * first_step - np.float64(values[second]) * second_step, is_squared
    )
    return MergeState(first + first_step, first_stop, second + second_step, second_stop, total)


@subroutine
def _finish_merge(rows: SparseRows, first_row: int, second_row: int, merge: MergeState) -> float:
    """Return the reduced distance. A column that is absent from both rows adds 0, so this rounds like the dense sum."""
    while _can_advance(merge):
        merge = _advance_merge(rows.columns, rows.values, rows.is_squared, merge)
    first, first_stop, second, second_stop, total = merge
    for entry in range(first, first_stop) if first < first_stop else range(second, second_stop):
        total += _compute_term(np.float64(rows.values[entry]), rows.is_squared)
    return max(total - (rows.shifts[first_row] - rows.shifts[second_row]) ** 2, 0.0)


@inlined
def _compute_rounded_distance(rows: SparseRows, first_row: int, second_row: int) -> float:
    distance = _finish_merge(rows, first_row, second_row, _start_merge(rows, first_row, second_row))
    return np.int64(round_noise_bits(np.float64(distance).view(np.int64), rows.rounding_multiple)).view(np.float64)


@kernel
def _fill_approximate_distances(rows: SparseRows, index: ColumnIndex, query: int, distances: np.ndarray) -> None:
    _, _, offsets, entry_rows, values = index
    distances[:] = 0  # until the last loop, this holds the sums of the shared terms
    for query_entry in range(np.uintp(rows.starts[query]), np.uintp(rows.stops[query])):
        column = np.uintp(rows.columns[query_entry])
        query_value = np.float64(rows.values[query_entry])
        start = np.uintp(offsets[column])
        stop = np.uintp(offsets[column + np.uintp(1)])
        if rows.is_squared:
            for entry in range(start, stop):
                distances[entry_rows[entry]] += 2 * query_value * values[entry]
        else:
            for entry in range(start, stop):
                distances[entry_rows[entry]] += abs(query_value) + abs(values[entry]) - abs(query_value - values[entry])
    norms = rows.reduced_norms[index.start : index.stop]
    shifts = rows.shifts[index.start : index.stop]
    query_norm = rows.reduced_norms[query]
    query_shift = rows.shifts[query]
    for row in range(len(distances)):
        distances[row] = max(query_norm + norms[row] - distances[row] - (query_shift - shifts[row]) ** 2, 0.0)


@kernel
def _update_neighbors(
    rows: SparseRows, start: int, lower: np.ndarray, upper: np.ndarray, state: SparseSearchState, position: int
) -> None:
    """Update the heaps of the query at `position`, given bounds on its distances to the rows from `start` on."""
    distances = state.distances
    upper_bounds = state.upper_bounds
    k = distances.shape[1]
    threshold = upper_bounds[position, 0]
    for row in range(len(upper)):
        if upper[row] < threshold:
            replace_worst(upper_bounds, state.upper_bound_rows, position, k, upper[row], start + row)
            threshold = upper_bounds[position, 0]
    # No caller receives the distances. So if no other index follows, disjoint bounds can replace them.
    is_only_index = len(lower) == len(rows.starts)
    are_bounds_enough = is_only_index and _are_bounds_disjoint(lower, upper_bounds, state.upper_bound_rows, position)
    for row in range(len(lower)):
        if lower[row] <= threshold and lower[row] < distances[position, 0]:  # rows ascend, so a later tie loses
            is_known = are_bounds_enough or lower[row] == upper[row]
            distance = lower[row] if is_known else _compute_rounded_distance(rows, state.queries[position], start + row)
            if distance < distances[position, 0]:
                replace_worst(distances, state.neighbors, position, k, distance, start + row)


@kernel
def _are_bounds_disjoint(lower: np.ndarray, upper_bounds: np.ndarray, bound_rows: np.ndarray, position: int) -> bool:
    """Return whether the bounds determine the k nearest rows and their order. This sorts the heap of upper bounds."""
    k = upper_bounds.shape[1]
    sort_heap(upper_bounds, bound_rows, position, k)
    candidate_count = 0
    for row in range(len(lower)):
        candidate_count += lower[row] <= upper_bounds[position, k - 1]
    are_disjoint = candidate_count == k
    for rank in range(1, k):
        are_disjoint &= upper_bounds[position, rank - 1] < lower[bound_rows[position, rank]]
    return are_disjoint


@kernel
def _count_closer(
    rows: SparseRows, start: int, lower: np.ndarray, upper: np.ndarray, query: int, target: int, target_distance: float
) -> int:
    """Return how many of the rows from `start` on rank before `target`."""
    certain_count = 0
    possible_count = 0
    for row in range(len(lower)):
        certain_count += precedes(upper[row], start + row, target_distance, target)
        possible_count += precedes(lower[row], start + row, target_distance, target)
    target_row = target - start
    is_target_ambiguous = 0 <= target_row < len(lower) and lower[target_row] < target_distance
    if possible_count - certain_count > is_target_ambiguous:
        for row in range(len(lower)):
            is_possible = precedes(lower[row], start + row, target_distance, target)
            if is_possible and not precedes(upper[row], start + row, target_distance, target):
                distance = _compute_rounded_distance(rows, query, start + row)
                certain_count += precedes(distance, start + row, target_distance, target)
    return certain_count
