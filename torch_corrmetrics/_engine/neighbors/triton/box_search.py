"""The exact GPU search in up to four dimensions. One warp per query scans the bounding boxes and opens few of them."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.neighbors import boxes, cascade
from torch_corrmetrics._engine.neighbors.cascade import StageResult
from torch_corrmetrics._engine.neighbors.triton import top_k
from torch_corrmetrics._engine.neighbors.triton.exact_distances import compute_pair_distances
from torch_corrmetrics._engine.neighbors.triton.top_k import precedes
from torch_corrmetrics._engine.space import Space
from torch_corrmetrics._engine.triton_tiles import compute_term

BOX_SIZE = tl.constexpr(64)
BOXES_PER_STEP = tl.constexpr(32)
TARGETS_PER_PROGRAM = tl.constexpr(16)
_QUERIES_PER_LAUNCH = 2**20


def search_boxes(space: Space, k: int, context: ExecutionContext, queries: Tensor, targets: Tensor) -> StageResult:
    """Return the neighbors and target ranks of all queries."""
    return cascade.run_in_blocks(partial(_search_block, space, k), _QUERIES_PER_LAUNCH, context, queries, targets)


def _pack_boxes(space: Space) -> tuple[Tensor, Tensor]:
    """Return the points of the boxes, and their bounds as `[coordinate, low or high, box]`."""
    packed = boxes.pack_boxes(space, BOX_SIZE.value)
    return packed.points, torch.stack([packed.low.T, packed.high.T], 1).contiguous()


def _search_block(space: Space, k: int, queries: Tensor, targets: Tensor) -> StageResult:
    box_points, bounds = space.get_or_compute(_pack_boxes)
    shared_arguments = {
        "points_ptr": space.points,
        "box_points_ptr": box_points,
        "bounds_ptr": bounds,
        "queries_ptr": queries,
        "WIDTH": space.width,
        "IS_SQUARED": space.power == 2,
        "enable_fp_fusion": False,
        "num_warps": 1,
    }
    neighbors = queries.new_empty(len(queries), k)
    if k:
        _find_neighbors[(len(queries),)](
            neighbors_ptr=neighbors,
            box_count=len(box_points),
            k=k,
            BUFFER_SIZE=top_k.get_buffer_size(k),
            **shared_arguments,
        )
    target_count = targets.shape[1]
    if not target_count:
        return cascade.mark_all_resolved(neighbors, targets)
    target_distances = compute_pair_distances(space, queries, targets)
    counts = torch.empty_like(targets)
    _count_preceding[(len(queries), triton.cdiv(target_count, TARGETS_PER_PROGRAM.value))](
        targets_ptr=targets,
        target_distances_ptr=target_distances,
        counts_ptr=counts,
        reference_count=space.n,
        target_count=target_count,
        **shared_arguments,
    )
    ranks = cascade.convert_counts_to_ranks(counts, queries, targets, target_distances, space.n)
    return cascade.mark_all_resolved(neighbors, ranks)


@triton.jit(do_not_specialize=["box_count", "k"])
def _find_neighbors(
    points_ptr: tl.tensor,
    box_points_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    neighbors_ptr: tl.tensor,
    box_count: int,
    k: int,
    WIDTH: tl.constexpr,
    IS_SQUARED: tl.constexpr,
    BUFFER_SIZE: tl.constexpr,
) -> None:
    """Write each query's neighbors. The scan starts at the nearest box, so that most later boxes are pruned."""
    row = tl.program_id(0).to(tl.int64)
    query = tl.load(queries_ptr + row)
    query_ptr = points_ptr + query * WIDTH
    step_count = tl.cdiv(box_count, BOXES_PER_STEP)

    nearest_distances = tl.full((BOXES_PER_STEP,), float("inf"), tl.float64)
    nearest_steps = tl.zeros((BOXES_PER_STEP,), tl.int32)
    for step in range(step_count):
        box_indices = step * BOXES_PER_STEP + tl.arange(0, BOXES_PER_STEP)
        lower_bounds = _bound_distances(query_ptr, bounds_ptr, box_indices, box_count, WIDTH, IS_SQUARED)[0]
        nearest_steps = tl.where(lower_bounds < nearest_distances, step, nearest_steps)
        nearest_distances = tl.minimum(nearest_distances, lower_bounds)
    first_step = tl.min(tl.where(nearest_distances == tl.min(nearest_distances), nearest_steps, step_count))

    buffer = top_k.create_buffer(k, BUFFER_SIZE)
    for step in range(step_count):
        box_indices = (first_step + step) % step_count * BOXES_PER_STEP + tl.arange(0, BOXES_PER_STEP)
        lower_bounds = _bound_distances(query_ptr, bounds_ptr, box_indices, box_count, WIDTH, IS_SQUARED)[0]
        min_indices = tl.load(bounds_ptr + 2 * WIDTH * box_count + box_indices, box_indices < box_count, float("inf"))
        is_pending = top_k.can_enter(buffer, lower_bounds, min_indices)
        while tl.max(is_pending.to(tl.int32)) > 0:
            is_nearest = is_pending & (lower_bounds == tl.min(tl.where(is_pending, lower_bounds, float("inf"))))
            box = tl.min(tl.where(is_nearest, box_indices, box_count))
            distances, indices = _open_box(query_ptr, box_points_ptr, box, WIDTH, IS_SQUARED)
            buffer = top_k.push_candidates(buffer, distances, indices, indices != query)
            is_pending = is_pending & (box_indices != box) & top_k.can_enter(buffer, lower_bounds, min_indices)
    top_k.store_neighbors(neighbors_ptr + row * k, buffer, k)


@triton.jit(do_not_specialize=["reference_count", "target_count"])
def _count_preceding(
    points_ptr: tl.tensor,
    box_points_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    target_distances_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    reference_count: int,
    target_count: int,
    WIDTH: tl.constexpr,
    IS_SQUARED: tl.constexpr,
) -> None:
    """Count the references that precede each target, the query included.

    A box is opened only if a target's distance is between its bounds. Any other box is counted whole, or skipped.
    """
    row = tl.program_id(0).to(tl.int64)
    query_ptr = points_ptr + tl.load(queries_ptr + row) * WIDTH
    box_count = tl.cdiv(reference_count, BOX_SIZE)
    positions = tl.program_id(1) * TARGETS_PER_PROGRAM + tl.arange(0, TARGETS_PER_PROGRAM)
    is_target = positions < target_count
    offsets = row * target_count + positions
    target_distances = tl.load(target_distances_ptr + offsets, is_target, -1.0)
    max_target_distance = tl.max(target_distances)
    target_distances = target_distances[:, None]
    targets = tl.load(targets_ptr + offsets, is_target, 0).to(tl.int32)[:, None]

    whole_counts = tl.zeros((TARGETS_PER_PROGRAM, BOXES_PER_STEP), tl.int32)
    opened_counts = tl.zeros((TARGETS_PER_PROGRAM, BOX_SIZE), tl.int32)
    for start in range(0, box_count, BOXES_PER_STEP):
        box_indices = start + tl.arange(0, BOXES_PER_STEP)
        lower_bounds, upper_bounds = _bound_distances(query_ptr, bounds_ptr, box_indices, box_count, WIDTH, IS_SQUARED)
        if tl.min(lower_bounds) <= max_target_distance:
            is_box = box_indices < box_count
            min_indices = tl.load(bounds_ptr + 2 * WIDTH * box_count + box_indices, is_box, 0).to(tl.int32)
            max_indices = tl.load(bounds_ptr + (2 * WIDTH + 1) * box_count + box_indices, is_box, 0).to(tl.int32)
            all_precede = precedes(upper_bounds[None, :], max_indices[None, :], target_distances, targets)
            some_may_precede = precedes(lower_bounds[None, :], min_indices[None, :], target_distances, targets)
            should_open = tl.max((some_may_precede & ~all_precede).to(tl.int32), 0) > 0
            box_sizes = tl.minimum(reference_count - box_indices * BOX_SIZE, BOX_SIZE)
            whole_counts += tl.where(all_precede & ~should_open[None, :], box_sizes[None, :], 0)
            pending_boxes = tl.where(should_open, box_indices, -1)
            box = tl.max(pending_boxes)
            while box >= 0:
                distances, indices = _open_box(query_ptr, box_points_ptr, box, WIDTH, IS_SQUARED)
                opened_counts += precedes(distances[None, :], indices[None, :], target_distances, targets).to(tl.int32)
                pending_boxes = tl.where(pending_boxes == box, -1, pending_boxes)
                box = tl.max(pending_boxes)
    tl.store(counts_ptr + offsets, tl.sum(whole_counts, 1) + tl.sum(opened_counts, 1), is_target)


@triton.jit
def _bound_distances(
    query_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    box_indices: tl.tensor,
    box_count: int,
    WIDTH: tl.constexpr,
    IS_SQUARED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return a lower and an upper bound on the distances from the query to the points of each box."""
    lower_bounds = tl.zeros(box_indices.shape, tl.float64)
    upper_bounds = tl.zeros(box_indices.shape, tl.float64)
    is_box = box_indices < box_count
    for axis in tl.static_range(WIDTH):
        coordinate = tl.load(query_ptr + axis).to(tl.float64)
        gap_below = tl.load(bounds_ptr + 2 * axis * box_count + box_indices, is_box, float("inf")) - coordinate
        gap_above = coordinate - tl.load(bounds_ptr + (2 * axis + 1) * box_count + box_indices, is_box, float("inf"))
        lower_bounds += compute_term(tl.maximum(tl.maximum(gap_below, gap_above), 0.0), IS_SQUARED)
        upper_bounds += compute_term(tl.minimum(gap_below, gap_above), IS_SQUARED)
    return lower_bounds, upper_bounds


@triton.jit
def _open_box(
    query_ptr: tl.tensor, box_points_ptr: tl.tensor, box: tl.tensor, WIDTH: tl.constexpr, IS_SQUARED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the distances and indices of a box's points: inf and −1 for padding."""
    box_ptr = box_points_ptr + box.to(tl.int64) * ((WIDTH + 1) * BOX_SIZE) + tl.arange(0, BOX_SIZE)
    distances = tl.zeros((BOX_SIZE,), tl.float64)
    for axis in tl.static_range(WIDTH):
        differences = tl.load(box_ptr + axis * BOX_SIZE) - tl.load(query_ptr + axis).to(tl.float64)
        distances += compute_term(differences, IS_SQUARED)
    return distances, tl.where(distances < float("inf"), tl.load(box_ptr + WIDTH * BOX_SIZE), -1.0).to(tl.int32)
