"""Running the kernel for exact geodesics, `window_propagation`, in parallel and interruptibly.

There is no other backend, so the kernel is compiled on first use.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from torch_corrmetrics._engine.context import ExecutionContext

NO_TARGET = -1
UNLIMITED_STEPS = 2**62
PAIRS_PER_BLOCK = 128


class TriangleTables(NamedTuple):
    """A triangle mesh as int64 tables. Face f has the corners 3f to 3f + 2, and side s is opposite corner s.

    Attributes:
        points: `[n, 3]` coordinates.
        corner_vertices: the vertex at each corner, in ascending order within a face.
        next_sides: for each side, the next one on the same edge, cyclically. A boundary side is its own successor.
        side_edges: for each side, the index of its edge.
        corner_offsets: `[n + 1]`, where each vertex's corners start in `vertex_corners`.
        vertex_corners: the corners, sorted by vertex.
        is_turning_vertex: whether a shortest path can change direction at each vertex.
    """

    points: np.ndarray
    corner_vertices: np.ndarray
    next_sides: np.ndarray
    side_edges: np.ndarray
    corner_offsets: np.ndarray
    vertex_corners: np.ndarray
    is_turning_vertex: np.ndarray


def compute_exact_pairs(
    tables: TriangleTables, sources: np.ndarray, targets: np.ndarray, context: ExecutionContext
) -> np.ndarray:
    """Return the distances of pairs that are sorted by source. A source gets NaN once it has cost as much as a row."""
    steps_per_row = int(len(tables.points) ** 1.5) + 1000  # within a factor of three, on most meshes
    return _propagate_in_parallel(tables, sources, targets, steps_per_row, None, context)


def compute_exact_rows(tables: TriangleTables, sources: np.ndarray, context: ExecutionContext) -> np.ndarray:
    """Return the `[len(sources), n]` distances from each source."""
    rows = np.empty((len(sources), len(tables.points)))
    _propagate_in_parallel(tables, sources, np.full(len(sources), NO_TARGET), UNLIMITED_STEPS, rows, context)
    return rows


def _propagate_in_parallel(
    tables: TriangleTables,
    sources: np.ndarray,
    targets: np.ndarray,
    max_steps: int,
    rows: np.ndarray | None,
    context: ExecutionContext,
) -> np.ndarray:
    """Return each pair's distance. If `rows` is given, it receives each source's distances to all vertices."""
    from torch_corrmetrics._engine.paths.window_propagation import search_exact_pairs

    distances = np.empty(len(sources))
    is_cancelled = np.zeros(1, np.uint8)

    def process_block(block: slice) -> None:
        row = np.empty(len(tables.points)) if rows is None or block.start == block.stop else rows[block.start]
        distances[block] = search_exact_pairs(tables, sources[block], targets[block], max_steps, row, is_cancelled)

    if len(sources) == 0:
        return distances
    process_block(slice(0, 0))  # compiles in this thread, where Ctrl-C can interrupt the compiler
    # One row can take minutes, and Python handles signals only in the main thread, between kernel calls. So this
    # thread only waits, and on an exception it sets a flag that the kernel polls.
    with ThreadPoolExecutor(max_workers=1) as executor:
        block_size = PAIRS_PER_BLOCK if rows is None else 1
        try:
            executor.submit(
                context.run_parallel, process_block, slice(0, len(sources)), block_size, "geodesics"
            ).result()
        finally:
            is_cancelled[0] = 1
    return distances
