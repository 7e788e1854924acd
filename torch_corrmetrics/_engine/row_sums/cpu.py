"""Row sums with compiled kernels, in threads on the CPU.

The queries are split into chunks, and a kernel runs over all rows for each chunk. If the groups are large, a chunk
holds queries of one group. Its distances to a later query are then added to that query's sum too, which halves the
work.
"""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._engine import cpu_tiles
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.memory import empty, get_scratch_bytes
from torch_corrmetrics._engine.row_sums import cpu_kernels, torch_backend
from torch_corrmetrics._engine.row_sums.cpu_kernels import CHUNK_SIZE, TILE_HEIGHT, Operands, TermParameters
from torch_corrmetrics._engine.row_sums.terms import Gaussian
from torch_corrmetrics._engine.runtime import simd
from torch_corrmetrics._engine.space import Space

_MIN_MEAN_GROUP_SIZE = 64  # in queries; chunks of a smaller group would leave many SIMD lanes empty
_MIN_TASK_COST = 2**25  # coordinate differences; a smaller task does not pay for starting a thread
_MAX_TASK_COST = 2**32  # about 0.2 s, so that Ctrl-C is handled promptly
_MIN_GAUSSIAN_SUM = 1e-9  # if all sums are smaller, the error of the kernel's `exp` is not negligible beside them
_PAIR_COST = 32  # the fixed cost of a pair, in coordinate differences


def compute_sums(
    space: Space, queries: Tensor, term: Gaussian | None, groups: Tensor, group_sizes: Tensor, context: ExecutionContext
) -> Tensor:
    """Return the `[len(queries), len(group_sizes)]` sums that `compute_row_sums` describes."""
    query_count = len(queries)
    query_rows = queries.cpu().numpy()
    row_groups = groups.cpu().numpy()
    # The kernels number the queries first, sorted by group, and then the other rows.
    query_order = np.argsort(row_groups[query_rows], kind="stable")
    order = np.concatenate([query_rows[query_order], np.delete(np.arange(space.n), query_rows)])
    row_groups = row_groups[order]
    query_operands = _build_operands(space, order, slice(0, query_count))

    uses_symmetry = query_count >= _MIN_MEAN_GROUP_SIZE * len(group_sizes)
    chunk_starts = np.arange(0, query_count, CHUNK_SIZE)
    if uses_symmetry:
        chunk_starts = np.union1d(chunk_starts, np.flatnonzero(np.diff(row_groups[:query_count])) + 1)
    all_chunks = slice(0, len(chunk_starts))
    chunk_offsets = np.append(chunk_starts, query_count)
    parameters = TermParameters(
        is_euclidean=space.metric == "euclidean",
        is_gaussian=term is not None,
        inverse_width=0.0 if term is None else space.unit / term.width,
    )
    sums = np.zeros((len(group_sizes), query_count))
    scratch_bytes = get_scratch_bytes(torch.device("cpu"))

    def add_chunks(operands: Operands, chunks: slice, transposed_count: int) -> np.ndarray:
        """Return each chunk's own sums for later queries, so that the threads do not affect the order of additions."""
        transposed_sums = np.zeros((chunks.stop - chunks.start, transposed_count))

        def process_chunks(part: Operands, task: slice) -> None:
            for chunk in range(task.start, task.stop):
                start, stop = chunk_offsets[chunk : chunk + 2]
                chunk_sums = transposed_sums[chunk - chunks.start]
                cpu_kernels.add_chunk(part, row_groups, start, stop, parameters, sums, chunk_sums)

        for part in _split_operands(operands, context):
            context.run_parallel(partial(process_chunks, part), chunks, _get_chunks_per_task(part), "row sums")
        return transposed_sums

    if uses_symmetry:
        batch_size = max(scratch_bytes // (32 * query_count), 4 * torch.get_num_threads())
        for chunks in context.iterate_blocks(all_chunks, batch_size, "row sums"):
            transposed_sums = add_chunks(query_operands, chunks, query_count)
            for group, chunk_sums in zip(row_groups[chunk_offsets[chunks]], transposed_sums, strict=True):
                sums[group] += chunk_sums
    else:
        add_chunks(query_operands, all_chunks, 0)
    for rows in context.iterate_blocks(slice(query_count, space.n), scratch_bytes // (64 * space.width), "row sums"):
        operands = _build_operands(space, order, rows)._replace(query_panels=query_operands.query_panels)
        add_chunks(operands, all_chunks, 0)
    if term is None:
        sums *= space.unit
    elif sums.max() < _MIN_GAUSSIAN_SUM:
        return torch_backend.compute_sums(space, queries, term, groups, group_sizes, context)
    return torch.from_numpy(sums.T[np.argsort(query_order)]).to(space.device)


def compute_max_reduced_distance(space: Space, rows: slice, context: ExecutionContext) -> Tensor:
    """Return the largest reduced distance of `rows` to a later row, or 0. It may include earlier rows too."""
    operands = _build_operands(space, np.arange(space.n), slice(0, space.n))
    maxima = [0.0]

    def process_queries(part: Operands, queries: slice) -> None:
        maxima.append(cpu_kernels.find_maximum(part, queries.start, queries.stop))

    for part in _split_operands(operands, context):
        task_size = _get_chunks_per_task(part) * CHUNK_SIZE
        context.run_parallel(partial(process_queries, part), rows, task_size, "largest distance")
    return torch.tensor(max(maxima), dtype=torch.float64, device=space.device)


def _split_operands(operands: Operands, context: ExecutionContext) -> Iterator[Operands]:
    """Yield ranges of the rows that are short enough for one call of a kernel."""
    tile_cost = TILE_HEIGHT * CHUNK_SIZE * (operands.rows.shape[1] + _PAIR_COST)
    row_count = max(_MAX_TASK_COST // tile_cost, 1) * TILE_HEIGHT
    for rows in context.iterate_blocks(slice(operands.start, operands.stop), row_count, "row sums"):
        offset = (rows.start - operands.start) // cpu_tiles.ROW_GROUP_SIZE
        part = operands.rows[offset : offset + row_count // cpu_tiles.ROW_GROUP_SIZE]
        yield operands._replace(rows=part, start=rows.start, stop=rows.stop)


def _get_chunks_per_task(operands: Operands) -> int:
    pair_cost = operands.rows.shape[1] + _PAIR_COST
    return max(_MIN_TASK_COST // (CHUNK_SIZE * (operands.stop - operands.start) * pair_cost), 1)


def _copy_points_to_host(space: Space) -> np.ndarray:
    return space.points.cpu().numpy()


def _build_operands(space: Space, order: np.ndarray, part: slice) -> Operands:
    """Return the rows `order[part]` in both layouts."""
    indices = order[part]
    lanes = simd.LANES // 2
    panels = empty((math.ceil(len(indices) / lanes), space.width, lanes), torch.float64).numpy()  # cache-line aligned
    panels[-1] = 0
    points = space.get_or_compute(_copy_points_to_host)
    for lane in range(lanes):
        lane_indices = indices[lane::lanes]
        panels[: len(lane_indices), :, lane] = points[lane_indices]
    rows = cpu_tiles.pack_row_groups(panels, np.arange(len(indices)))
    return Operands(panels, rows, part.start, part.stop, space.power == 2)
