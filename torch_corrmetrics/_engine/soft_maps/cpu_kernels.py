"""The numba kernels of the soft-map sums. Their arrays are contiguous, in float32 or float64."""

import math
from typing import Any

import numpy as np

from torch_corrmetrics._engine.cpu_tiles import ROW_GROUP_SIZE, allocate_tile, transpose_tile
from torch_corrmetrics._engine.fallback import UncheckedIndexError
from torch_corrmetrics._engine.runtime import simd
from torch_corrmetrics._engine.runtime.numba_runtime import inlined, kernel, subroutine

# A panel holds `PANEL_WIDTH` vertices of A. `CHUNK_DEPTH` of its coordinates fit in the L1 cache.
PANEL_WIDTH = simd.LANES
CHUNK_DEPTH = 256
ROW_PADDING = 16  # keeps the rows of a tile from mapping to the same cache sets
CHUNK_STRIDE = CHUNK_DEPTH + ROW_PADDING

EXP_COEFFICIENTS = tuple(1 / math.factorial(degree) / 128**degree for degree in range(8, -1, -1))  # of exp(x / 128)
MAX_LOGIT = 20.0  # larger logits are shifted by their row's maximum
MIN_LOGIT = -60.0  # smaller ones give the weight 0
INDEX_MESSAGE = (
    "`corr_a` or `corr_b` contains an out-of-range vertex index. Set `validate_args=True` to report its position."
)


@inlined
def _compute_exp(logits: Any) -> Any:
    """Return the exponential of a vector as the 128th power of a Taylor series: within 1e-10 up to ±`MAX_LOGIT`."""
    power = simd.splat(EXP_COEFFICIENTS[0])
    for coefficient in EXP_COEFFICIENTS[1:]:
        power = simd.multiply_add(power, logits, simd.splat(coefficient))
    for _ in range(7):
        power = power * power
    return simd.mask_lanes(~(logits < simd.splat(MIN_LOGIT)), power)


@kernel
def write_sums(
    sums: np.ndarray,
    output_start: int,
    entries: np.ndarray,
    entry_rows: np.ndarray,
    row_factors: np.ndarray,
    column_factors: np.ndarray,
    max_logit: float,
    distances: np.ndarray,
    distance_rows: np.ndarray,
) -> None:
    """Write one column of `sums` for each of `entry_rows`, from `output_start` on. `distance_rows` is indexed alike.

    If the factors are empty, the entries are the weights. Otherwise an entry times its two factors is a logit, whose
    magnitude is at most `max_logit`.
    """
    lane_count = simd.get_lane_count(sums)
    n_a = distances.shape[1]
    are_logits = len(row_factors) > 0
    zeros = simd.splat(0.0)
    for position, entry_row in enumerate(entry_rows):
        output = output_start + position
        distance_row = distance_rows[output]
        if not (0 <= entry_row < len(entries) and 0 <= distance_row < len(distances)):
            raise UncheckedIndexError(INDEX_MESSAGE)
        row_factor = row_factors[position] if are_logits else 0.0
        shift = 0.0
        if max_logit > MAX_LOGIT:
            shift = -np.inf
            for column in range(n_a):
                shift = max(shift, entries[entry_row, column] * column_factors[column] * row_factor)

        weighted_sum = weight_sum = infinite_sum = zeros
        for column_start in range(0, n_a if n_a >= lane_count else 0, lane_count):
            column = min(column_start, n_a - lane_count)  # the last vector overlaps the previous one
            weights = simd.load_float64(entries, entry_row * entries.shape[1] + column)
            if are_logits:
                logits = weights * simd.load(column_factors, column) * simd.splat(row_factor)
                weights = _compute_exp(logits - simd.splat(shift))
            else:
                weights = max(zeros, weights)  # in this order, NaN propagates
            if column < column_start:
                weights = simd.mask_lanes(-1 << (column_start - column), weights)
            row_distances = simd.load_float64(distances, distance_row * n_a + column)
            is_infinite = simd.splat(np.inf) <= row_distances
            weighted_sum = weighted_sum + weights * simd.mask_lanes(~is_infinite, row_distances)
            weight_sum = weight_sum + weights
            infinite_sum = infinite_sum + simd.mask_lanes(is_infinite, weights)
        sums[0, output] = simd.reduce_sum(weighted_sum)
        sums[1, output] = simd.reduce_sum(weight_sum)
        sums[2, output] = simd.reduce_sum(infinite_sum)

        for column in range(n_a if n_a < lane_count else 0):  # a row that is shorter than a vector
            weight = np.float64(entries[entry_row, column])
            if are_logits:
                weight = np.exp(weight * column_factors[column] * row_factor - shift)
            elif weight < 0:
                weight = np.float64(0)
            sums[1, output] += weight
            if distances[distance_row, column] == np.inf:
                sums[2, output] += weight
            else:
                sums[0, output] += weight * distances[distance_row, column]


@kernel
def pack_features(
    feat_a: np.ndarray, feat_b: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, bool]:
    """Prepare two `[pairs or 1, n, c]` stacks for `write_softmax_sums`.

    Returns:
        A's features as `[pair, panel, coordinate, PANEL_WIDTH]`, their inverse norms, `feat_b`, its inverse norms, and
        whether float32 can square every norm.
    """
    pair_count, n_a, width = feat_a.shape
    panel_count = -(-n_a // PANEL_WIDTH)
    padded_width = -(-width // PANEL_WIDTH) * PANEL_WIDTH
    storage = allocate_tile(pair_count * panel_count * padded_width, np.intp(PANEL_WIDTH), feat_a)
    panels = storage.reshape(pair_count, panel_count, padded_width, PANEL_WIDTH)
    panel_rows = allocate_tile(np.intp(PANEL_WIDTH), padded_width, feat_a)
    for pair in range(pair_count):
        for panel in range(panel_count):
            for lane in range(PANEL_WIDTH):
                features = feat_a[pair, min(panel * PANEL_WIDTH + lane, n_a - 1)]
                for axis in range(width):
                    panel_rows[lane, axis] = features[axis]
            transpose_tile(panel_rows, PANEL_WIDTH, width, panels[pair, panel])
    inverse_norms_a, is_a_in_range = _compute_inverse_norms(feat_a)
    inverse_norms_b, is_b_in_range = _compute_inverse_norms(feat_b)
    return panels, inverse_norms_a, feat_b, inverse_norms_b, is_a_in_range and is_b_in_range


@kernel
def _compute_inverse_norms(features: np.ndarray) -> tuple[np.ndarray, bool]:
    pair_count, row_count, width = features.shape
    inverse_norms = np.empty((pair_count, row_count))
    lane_count = simd.get_lane_count(inverse_norms)
    is_in_range = True
    for pair in range(pair_count):
        for row in range(row_count):
            squares = simd.splat(0.0)
            for axis in range(0, width - lane_count + 1, lane_count):
                values = simd.load_float64(features, (pair * row_count + row) * width + axis)
                squares = simd.multiply_add(values, values, squares)
            squared_norm = simd.reduce_sum(squares)
            for axis in range(width - width % lane_count, width):
                squared_norm += np.float64(features[pair, row, axis]) ** 2
            inverse_norms[pair, row] = 1 / np.sqrt(squared_norm)
            is_in_range &= 1e-24 < squared_norm < 1e24
    return inverse_norms, is_in_range


@kernel
def write_softmax_sums(
    sums: np.ndarray,
    output_start: int,
    rows_b: np.ndarray,
    panels_a: np.ndarray,
    inverse_norms_a: np.ndarray,
    feat_b: np.ndarray,
    inverse_norms_b: np.ndarray,
    tau: float,
    distances: np.ndarray,
    distance_rows: np.ndarray,
    dtype_example: np.ndarray,
) -> None:
    """Write the sums for `rows_b` of one pair, as `write_sums` does. The products have the dtype of `dtype_example`."""
    row_count = len(rows_b)
    padded_row_count = -(-row_count // ROW_GROUP_SIZE) * ROW_GROUP_SIZE
    width = feat_b.shape[1]
    row_factors = np.empty(row_count)
    for position, row in enumerate(rows_b):
        if not 0 <= row < len(feat_b):
            raise UncheckedIndexError(INDEX_MESSAGE)
        row_factors[position] = inverse_norms_b[row] / tau
    products = allocate_tile(padded_row_count, len(panels_a) * PANEL_WIDTH + ROW_PADDING, dtype_example)
    chunk = allocate_tile(padded_row_count, np.intp(CHUNK_STRIDE), dtype_example)
    for axis_start in range(0, width, CHUNK_DEPTH):
        depth = min(CHUNK_DEPTH, width - axis_start)
        for position in range(padded_row_count):
            features = feat_b[rows_b[min(position, row_count - 1)], axis_start:]
            for axis in range(depth):
                chunk[position, axis] = features[axis]
        _accumulate_products(products, chunk, panels_a, len(inverse_norms_a), axis_start, depth)
    product_rows = np.arange(row_count)
    write_sums(
        sums, output_start, products, product_rows, row_factors, inverse_norms_a, 1 / tau, distances, distance_rows
    )


@subroutine
def _accumulate_products(
    products: np.ndarray, chunk: np.ndarray, panels_a: np.ndarray, n_a: int, axis_start: int, depth: int
) -> None:
    """Add the terms of `depth` coordinates from `axis_start` on to `products`. `chunk` holds those of B's rows."""
    stride = products.shape[1]
    for column in range(0, n_a, simd.get_lane_count(products)):
        panel_offset = (column // PANEL_WIDTH * panels_a.shape[1] + axis_start) * PANEL_WIDTH + column % PANEL_WIDTH
        for row_start in range(0, len(chunk), ROW_GROUP_SIZE):
            totals = simd.repeat_vector(simd.splat(products.dtype.type(0)))
            for axis in range(depth):
                columns = simd.load_as(products, panels_a, panel_offset + axis * PANEL_WIDTH)
                totals = simd.add_products(totals, columns, chunk, row_start * CHUNK_STRIDE + axis, CHUNK_STRIDE)
            for row in range(ROW_GROUP_SIZE):
                offset = (row_start + row) * stride + column
                total = totals[row] + simd.load(products, offset) if axis_start else totals[row]
                simd.store(products, offset, total)
