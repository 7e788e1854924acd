"""A top-k buffer in registers, for the kernels that run one warp per query."""

import triton
import triton.language as tl

NO_INDEX = tl.constexpr(2**31 - 1)
BUFFER_SIZES = (32, 256, 1024)  # each size is compiled separately


def get_buffer_size(k: int) -> int:
    """Return the smallest size of a top-k buffer that holds `k` neighbors."""
    return next(size for size in BUFFER_SIZES if size >= k)


@triton.jit
def precedes(distance: tl.tensor, index: tl.tensor, other_distance: tl.tensor, other_index: tl.tensor) -> tl.tensor:
    """The order of neighbors: by distance, then by index."""
    return (distance < other_distance) | ((distance == other_distance) & (index < other_index))


@triton.jit
def create_buffer(k: int, BUFFER_SIZE: tl.constexpr) -> tl.tuple:
    """Return an empty top-k buffer: its distances and indices, and the distance and index of its farthest entry."""
    positions = tl.arange(0, BUFFER_SIZE)
    distances = tl.where(positions < k, float("inf"), -1.0).to(tl.float64)  # −1 is never the farthest
    indices = -positions + NO_INDEX
    farthest_distance, farthest_index = _find_farthest(distances, indices)
    return distances, indices, farthest_distance, farthest_index


@triton.jit
def can_enter(buffer: tl.tuple, distance: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Return whether a candidate precedes the farthest entry of `buffer`."""
    _, _, farthest_distance, farthest_index = buffer
    return precedes(distance, index, farthest_distance, farthest_index)


@triton.jit
def push_candidates(buffer: tl.tuple, new_distances: tl.tensor, new_indices: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Insert the candidates in `mask`, nearest first, while they precede the farthest entry. Return the buffer."""
    distances, indices, farthest_distance, farthest_index = buffer
    remaining = tl.where(mask, new_distances, float("inf"))
    distance, index = _find_nearest(remaining, new_indices)
    while (distance < float("inf")) & precedes(distance, index, farthest_distance, farthest_index):
        distances = tl.where(indices == farthest_index, distance, distances)
        indices = tl.where(indices == farthest_index, index, indices)
        farthest_distance, farthest_index = _find_farthest(distances, indices)
        remaining = tl.where(new_indices == index, float("inf"), remaining)
        distance, index = _find_nearest(remaining, new_indices)
    return distances, indices, farthest_distance, farthest_index


@triton.jit
def store_neighbors(neighbors_ptr: tl.tensor, buffer: tl.tuple, k: int) -> None:
    """Store the indices of `buffer`, nearest first."""
    distances, indices, _, _ = buffer
    positions = tl.full(indices.shape, -1, tl.int32)
    for step in range(k):
        is_farthest = indices == _find_farthest(distances, indices)[1]
        positions = tl.where(is_farthest, k - 1 - step, positions)
        distances = tl.where(is_farthest, -1.0, distances)
    tl.store(neighbors_ptr + positions, indices, positions >= 0)


@triton.jit
def _find_nearest(distances: tl.tensor, indices: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    distance = tl.min(distances)
    return distance, tl.min(tl.where(distances == distance, indices, NO_INDEX))


@triton.jit
def _find_farthest(distances: tl.tensor, indices: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    distance = tl.max(distances)
    return distance, tl.max(tl.where(distances == distance, indices, -1))
