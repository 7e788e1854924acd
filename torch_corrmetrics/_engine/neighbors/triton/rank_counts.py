"""The kernels of `tile_search`.

A query's *list* has one entry for each tile with a pair to recheck: three int32, which are the tile's first column and
a 64-bit mask of its columns.
"""

import triton
import triton.language as tl

from torch_corrmetrics._engine.neighbors.triton import top_k
from torch_corrmetrics._engine.neighbors.triton.exact_distances import (
    WARP_SIZE,
    compute_exact_distances,
    round_distances,
)
from torch_corrmetrics._engine.triton_tiles import Operands, compute_distance_tile, load_rows

MAX_TARGET_COUNT = tl.constexpr(32)  # per scan
RESIDENT_THRESHOLD_COUNT = tl.constexpr(16)  # float32 thresholds per query that are kept in registers
TILES_PER_BUDGET_CHECK = tl.constexpr(64)  # a program stops once all of its queries have exceeded their budget


@triton.jit(do_not_specialize=["query_count", "sample_count", "stride"])
def find_group_minima(
    operands: Operands,
    queries_ptr: tl.tensor,
    minima_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    query_count: int,
    sample_count: int,
    stride: int,
    ROW_COUNT: tl.constexpr,
    COLUMN_COUNT: tl.constexpr,
    NOISE_BITS: tl.constexpr,
) -> None:
    """Assign every `stride`-th reference to a group, round-robin, and find each query's nearest in each group."""
    rows = tl.program_id(0) * ROW_COUNT + tl.arange(0, ROW_COUNT)
    row_data = load_rows(operands, tl.load(queries_ptr + rows, rows < query_count, 0).to(tl.int32))
    groups = tl.program_id(1) * COLUMN_COUNT + tl.arange(0, COLUMN_COUNT)
    group_count = tl.num_programs(1) * COLUMN_COUNT
    minima = tl.full((ROW_COUNT, COLUMN_COUNT), float("inf"), minima_ptr.dtype.element_ty)
    minimum_starts = tl.zeros((ROW_COUNT, COLUMN_COUNT), tl.int32)
    for start in range(0, sample_count // group_count * group_count, group_count):
        distances = round_distances(compute_distance_tile(operands, row_data, (start + groups) * stride), NOISE_BITS)
        minimum_starts = tl.where(distances < minima, start, minimum_starts)
        minima = tl.minimum(minima, distances)
    offsets = rows[:, None].to(tl.int64) * group_count + groups[None, :]
    tl.store(minima_ptr + offsets, minima, rows[:, None] < query_count)
    tl.store(indices_ptr + offsets, (minimum_starts + groups[None, :]) * stride, rows[:, None] < query_count)


@triton.jit(do_not_specialize=["query_count", "reference_count", "target_count", "capacity", "recheck_budget"])
def count_and_list(
    operands: Operands,
    queries_ptr: tl.tensor,
    thresholds_ptr: tl.tensor,
    tie_indices_ptr: tl.tensor,
    margins_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    list_sizes_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    query_count: int,
    reference_count: int,
    target_count: int,
    capacity: int,
    recheck_budget: int,
    ROW_COUNT: tl.constexpr,
    COLUMN_COUNT: tl.constexpr,
    NOISE_BITS: tl.constexpr,
    IS_EXACT: tl.constexpr,
) -> None:
    """Count the references below each target's threshold, and list those below the radius.

    `thresholds_ptr` and `tie_indices_ptr` are `[query, MAX_TARGET_COUNT + 1]`, with the radius last. If `IS_EXACT`, a
    distance equal to a threshold is below it if its reference's index is below the tie index. Otherwise a distance
    that exceeds any threshold by at most the query's margin is listed too, and listed distances are not counted.
    A query that lists more than `recheck_budget` references gets a list size of −1.
    """
    rows = tl.minimum(tl.program_id(0) * ROW_COUNT + tl.arange(0, ROW_COUNT), query_count - 1)  # the last repeats
    row_data = load_rows(operands, tl.load(queries_ptr + rows).to(tl.int32))
    thresholds_ptr += rows * (MAX_TARGET_COUNT + 1)
    tie_indices_ptr += rows * (MAX_TARGET_COUNT + 1)
    radius = tl.load(thresholds_ptr + MAX_TARGET_COUNT)
    margins = _get_leading_bits(tl.load(margins_ptr + rows))[:, None]
    resident_thresholds = ()
    for target in tl.static_range(RESIDENT_THRESHOLD_COUNT):
        resident_thresholds += (tl.load(thresholds_ptr + target),)  # type: ignore[assignment]
    positions = tl.arange(0, COLUMN_COUNT)[None, :]
    low_bits = tl.where(positions < 32, 1 << positions % 32, 0)
    high_bits = tl.where(positions < 32, 0, 1 << positions % 32)

    counts = tl.zeros((ROW_COUNT, MAX_TARGET_COUNT), tl.int32)
    list_sizes = tl.zeros((ROW_COUNT,), tl.int32)
    listed_counts = tl.zeros((ROW_COUNT,), tl.int32)
    tile_count = tl.cdiv(reference_count, COLUMN_COUNT)
    first_tile = 0
    while (first_tile < tile_count) & (tl.min(listed_counts) <= recheck_budget):
        for tile in range(first_tile, tl.minimum(first_tile + TILES_PER_BUDGET_CHECK, tile_count)):
            columns = tile * COLUMN_COUNT + tl.arange(0, COLUMN_COUNT)
            distances = round_distances(compute_distance_tile(operands, row_data, columns), NOISE_BITS)

            excess = _compute_excess(distances, columns, radius, tie_indices_ptr + MAX_TARGET_COUNT, IS_EXACT)
            if IS_EXACT:
                is_listed = excess < 0
            else:
                # The unsigned minimum is the smallest non-negative excess over any threshold.
                min_excess = tl.maximum(excess, 0).to(tl.uint32)
                # With branches, a new `target_count` does not recompile. A loop would prevent pipelining the loads.
                for first_target in tl.static_range(0, MAX_TARGET_COUNT, 2):
                    if first_target < target_count:
                        for target in tl.static_range(first_target, first_target + 2):
                            threshold = _get_threshold(resident_thresholds, thresholds_ptr, target)
                            excess = _compute_excess(distances, columns, threshold, tie_indices_ptr, IS_EXACT)
                            min_excess = tl.minimum(min_excess, excess.to(tl.uint32))
                is_listed = min_excess.to(tl.int32) <= margins
                distances = tl.where(is_listed, float("inf"), distances)

            low_mask = tl.xor_sum(tl.where(is_listed, low_bits, 0), 1)
            high_mask = tl.xor_sum(tl.where(is_listed, high_bits, 0), 1)
            has_entry = (low_mask | high_mask) != 0
            entry_ptr = lists_ptr + (rows * capacity + list_sizes) * 3
            is_stored = has_entry & (list_sizes < capacity)
            tl.store(entry_ptr, tile * COLUMN_COUNT, is_stored)
            tl.store(entry_ptr + 1, low_mask, is_stored)
            tl.store(entry_ptr + 2, high_mask, is_stored)
            list_sizes += has_entry.to(tl.int32)
            listed_counts += _count_bits(low_mask) + _count_bits(high_mask)

            for first_target in tl.static_range(0, MAX_TARGET_COUNT, 2):
                if first_target < target_count:
                    for target in tl.static_range(first_target, first_target + 2):
                        threshold = _get_threshold(resident_thresholds, thresholds_ptr, target)
                        excess = _compute_excess(distances, columns, threshold, tie_indices_ptr + target, IS_EXACT)
                        count = tl.sum((excess.to(tl.uint32) >> 31).to(tl.int32), 1)
                        counts += tl.where(tl.arange(0, MAX_TARGET_COUNT)[None, :] == target, count[:, None], 0)
        first_tile += TILES_PER_BUDGET_CHECK
    tl.store(counts_ptr + rows[:, None] * MAX_TARGET_COUNT + tl.arange(0, MAX_TARGET_COUNT)[None, :], counts)
    tl.store(list_sizes_ptr + rows, tl.where(listed_counts <= recheck_budget, list_sizes, -1))


@triton.jit(do_not_specialize=["k", "target_count", "capacity"])
def recheck_listed(
    points_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    exact_thresholds_ptr: tl.tensor,
    tie_indices_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    list_sizes_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    neighbors_ptr: tl.tensor,
    k: int,
    target_count: int,
    capacity: int,
    width: int,
    IS_SQUARED: tl.constexpr,
    NOISE_BITS: tl.constexpr,
    BUFFER_SIZE: tl.constexpr,
) -> None:
    """Compute the exact distances of one query's listed references, add them to its counts, and write its neighbors."""
    row = tl.program_id(0).to(tl.int64)
    query = tl.load(queries_ptr + row)
    exact_thresholds_ptr += row * (MAX_TARGET_COUNT + 1)
    tie_indices_ptr += row * (MAX_TARGET_COUNT + 1)
    positions = tl.arange(0, MAX_TARGET_COUNT)
    counts_ptr += row * MAX_TARGET_COUNT + positions
    counts = tl.load(counts_ptr)
    buffer = top_k.create_buffer(k, BUFFER_SIZE)
    list_size = tl.load(list_sizes_ptr + row)
    for start in range(0, list_size, WARP_SIZE):
        entries = start + tl.arange(0, WARP_SIZE)
        entry_ptr = lists_ptr + (row * capacity + entries) * 3
        first_columns = tl.load(entry_ptr, entries < list_size, 0)
        masks = tl.load(entry_ptr + 1, entries < list_size, 0).to(tl.uint32, bitcast=True).to(tl.uint64)
        masks |= tl.load(entry_ptr + 2, entries < list_size, 0).to(tl.uint32, bitcast=True).to(tl.uint64) << 32
        while tl.max((masks != 0).to(tl.int32)) > 0:
            # Each lane takes the lowest bit of its mask. The exponent of that bit as a float is its position.
            is_active = masks != 0
            remaining_masks = masks & (masks - 1)
            lowest_bits = ((masks ^ remaining_masks).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
            columns = tl.where(is_active, first_columns + lowest_bits, -1)
            distances = compute_exact_distances(points_ptr, query, columns, is_active, width, IS_SQUARED, NOISE_BITS)
            for target in range(target_count):
                threshold = tl.load(exact_thresholds_ptr + target)
                is_preceding = top_k.precedes(distances, columns, threshold, tl.load(tie_indices_ptr + target))
                counts += tl.where(positions == target, tl.sum(is_preceding.to(tl.int32)), 0)
            buffer = top_k.push_candidates(buffer, distances, columns, columns != query)
            masks = remaining_masks
    tl.store(counts_ptr, counts)
    top_k.store_neighbors(neighbors_ptr + row * k, buffer, k)


@triton.jit
def _get_threshold(resident_thresholds: tl.tuple, thresholds_ptr: tl.tensor, target: tl.constexpr) -> tl.tensor:
    if target < RESIDENT_THRESHOLD_COUNT and thresholds_ptr.dtype.element_ty == tl.float32:
        return resident_thresholds[target]
    else:
        return tl.load(thresholds_ptr + target)


@triton.jit
def _compute_excess(
    distances: tl.tensor, columns: tl.tensor, threshold: tl.tensor, tie_index_ptr: tl.tensor, IS_EXACT: tl.constexpr
) -> tl.tensor:
    """Return the leading bits of `distances − threshold`. If `IS_EXACT`, a tie that the column wins is negative."""
    excess = _get_leading_bits(distances - threshold[:, None])
    if IS_EXACT:
        excess += (columns[None, :] - tl.load(tie_index_ptr)[:, None]) >> 31
    return excess


@triton.jit
def _get_leading_bits(values: tl.tensor) -> tl.tensor:
    """Return an int32 that has the sign of each float and grows with its magnitude."""
    if values.dtype == tl.float64:
        return (values.to(tl.int64, bitcast=True) >> 32).to(tl.int32)
    else:
        return values.to(tl.int32, bitcast=True)


@triton.jit
def _count_bits(words: tl.tensor) -> tl.tensor:
    """The population count. The interpreter lacks the intrinsic."""
    bits = words.to(tl.uint32)
    bits -= (bits >> 1) & 0x55555555
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    return ((((bits + (bits >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)
