"""The exact reduced distances of selected pairs, bit for bit as `Space` defines them."""

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.cpu_tiles import transpose_tile
from torch_corrmetrics._engine.runtime import simd
from torch_corrmetrics._engine.runtime.numba_runtime import inlined, kernel
from torch_corrmetrics._engine.space import Space

FLOAT64_LANES = simd.LANES // 2
CHUNK_WIDTH = 64  # coordinates per pass
_MIN_WIDTH_TO_SORT_PAIRS = 512  # from this width, loading a point takes longer than sorting the pairs by reference
_COORDINATES_PER_TASK = 2**22


def compute_pair_distances(space: Space, queries: Tensor, references: Tensor, context: ExecutionContext) -> Tensor:
    """See `torch_corrmetrics._engine.neighbors.compute_pair_distances`."""
    if space.device.type != "cpu":
        cpu_space = space.get_or_compute(Space.copy_to_cpu)
        return compute_pair_distances(cpu_space, queries.cpu(), references.cpu(), context).to(space.device)
    query_indices = queries.numpy()
    reference_indices = references.numpy()
    query_count, reference_count = references.shape
    distances = np.empty(references.shape)
    if not distances.size:
        return torch.from_numpy(distances)

    def compute_block(block: slice) -> None:
        pair_queries = query_indices[block].repeat(reference_count)
        block_distances = compute_exact_distances(space, pair_queries, reference_indices[block].ravel())
        distances[block] = block_distances.reshape(-1, reference_count)

    def compute_sorted_block(block: slice) -> None:
        """Load each reference once for all its pairs in the block, and compute each distinct pair once."""
        rows = row_order[block]
        pair_codes = reference_indices[rows] * len(rows) + np.arange(len(rows))[:, None]
        unique_codes, positions = np.unique(pair_codes, return_inverse=True)
        pair_references, pair_rows = np.divmod(unique_codes, len(rows))
        unique_distances = compute_exact_distances(space, query_indices[rows][pair_rows], pair_references)
        distances[rows] = unique_distances[positions].reshape(len(rows), reference_count)

    block_size = _COORDINATES_PER_TASK // (reference_count * (space.width + 32))
    if space.width < _MIN_WIDTH_TO_SORT_PAIRS or reference_count == 1:
        context.run_parallel(compute_block, slice(0, query_count), block_size, "distances")
    else:
        row_order = reference_indices.min(1).argsort()  # queries that share one reference tend to share many
        context.run_parallel(compute_sorted_block, slice(0, query_count), max(block_size, 32), "distances")
    return torch.from_numpy(distances)


def compute_exact_distances(space: Space, queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return the distances of the pairs `(queries[i], references[i])`, both contiguous int64. It uses one thread."""
    distances = np.empty(len(queries) + FLOAT64_LANES)  # the last vector may extend past the last pair
    differences = np.zeros((FLOAT64_LANES, CHUNK_WIDTH))
    transposed = np.zeros((CHUNK_WIDTH, FLOAT64_LANES))
    is_squared = space.power == 2
    rounding_step = 1 << space.noise_bits
    points = space.points.numpy()
    _write_distances(points, queries, references, is_squared, rounding_step, differences, transposed, distances)
    return distances[: len(queries)]


@inlined
def round_noise_bits(bits: int, rounding_step: int) -> int:
    """Round the bits of a distance to a multiple of `rounding_step`, which is `1 << space.noise_bits`."""
    return (bits + rounding_step // 2) & -rounding_step


@inlined
def round_distance(distance: float, rounding_step: int) -> float:
    """Apply `round_noise_bits` to a distance."""
    return np.int64(round_noise_bits(np.float64(distance).view(np.int64), rounding_step)).view(np.float64)


@kernel
def _write_distances(
    points: np.ndarray,
    queries: np.ndarray,
    references: np.ndarray,
    is_squared: bool,
    rounding_step: int,
    differences: np.ndarray,
    transposed: np.ndarray,
    distances: np.ndarray,
) -> None:
    """Each sum must run from left to right, so the differences are transposed, and each lane sums one pair."""
    pair_count = len(queries)
    width = points.shape[1]
    vectorized_width = width - width % FLOAT64_LANES
    for batch_start in range(0, pair_count, FLOAT64_LANES):
        batch_size = min(FLOAT64_LANES, pair_count - batch_start)
        sums = simd.splat(0.0)
        for chunk_start in range(0, vectorized_width, CHUNK_WIDTH):
            chunk_width = min(CHUNK_WIDTH, vectorized_width - chunk_start)
            for lane in range(batch_size):
                pair = batch_start + lane
                query_offset = queries[pair] * width + chunk_start
                reference_offset = references[pair] * width + chunk_start
                next_query_offset = query_offset + CHUNK_WIDTH
                next_reference_offset = reference_offset + CHUNK_WIDTH
                if chunk_start + CHUNK_WIDTH >= vectorized_width:
                    next_pair = min(pair + FLOAT64_LANES, pair_count - 1)
                    next_query_offset = queries[next_pair] * width
                    next_reference_offset = references[next_pair] * width
                for axis in range(0, chunk_width, FLOAT64_LANES):
                    simd.prefetch(points, next_query_offset + axis)
                    simd.prefetch(points, next_reference_offset + axis)
                    query_values = simd.load_float64(points, query_offset + axis)
                    reference_values = simd.load_float64(points, reference_offset + axis)
                    simd.store(differences, lane * CHUNK_WIDTH + axis, query_values - reference_values)
            transpose_tile(differences, batch_size, chunk_width, transposed)
            for axis in range(chunk_width):
                sums = simd.add_term(sums, simd.load(transposed, axis * FLOAT64_LANES), is_squared, False)
        simd.store(distances, batch_start, sums)

        for pair in range(batch_start, batch_start + batch_size):
            distance = distances[pair]
            for axis in range(vectorized_width, width):
                query_value = np.float64(simd.load_scalar(points, queries[pair] * width + axis))
                difference = query_value - simd.load_scalar(points, references[pair] * width + axis)
                distance += difference * difference if is_squared else abs(difference)
            distances[pair] = round_distance(distance, rounding_step)
