"""For each row, sums over its distances to all other rows, in O(n) memory. Silhouettes and densities use them."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from torch_corrmetrics._engine.all_pairs import get_pair_shard
from torch_corrmetrics._engine.all_pairs.estimates import get_parallelism
from torch_corrmetrics._engine.all_pairs.tiles import estimate_tile_seconds
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.dispatch import KernelEstimate, check_close, dispatch
from torch_corrmetrics._engine.fallback import check_backend_available
from torch_corrmetrics._engine.memory import get_scratch_bytes
from torch_corrmetrics._engine.row_sums import torch_backend
from torch_corrmetrics._engine.row_sums.centroids import CosineSums, compute_centroids, compute_squared_deviations
from torch_corrmetrics._engine.row_sums.terms import Gaussian, Term
from torch_corrmetrics._engine.row_sums.torch_backend import compute_reduced_distance_rows
from torch_corrmetrics._engine.space import Space

__all__ = [
    "Gaussian",
    "Term",
    "compute_centroids",
    "compute_max_distance",
    "compute_reduced_distance_rows",
    "compute_row_sums",
    "compute_squared_deviations",
]

_COPY_COUNT = 4  # of a block's sums, here and in `reduce`
_VERIFIED_ROW_COUNT = 8
_VERIFICATION_TOLERANCE = 1e-7
_GPU_SUM_TOLERANCE = 1e-6  # the Triton kernel sums distances from fixed-point products

# Per pair, besides its coordinates. CPU times are per thread, fitted on an AMD EPYC with AVX2. The GPU time of the
# torch backend is not measured: it follows from its memory traffic.
_TORCH_PAIR_SECONDS = {"sums": {"cpu": 7e-9, "cuda": 4e-11}, "maximum": {"cpu": 2e-9, "cuda": 1e-11}}
_CPU_KERNEL_PAIR_SECONDS = {"sums": 1.6e-9, "maximum": 5e-10}
_CPU_KERNEL_COORDINATE_SECONDS = 6.5e-11
_CPU_COMPILE_SECONDS = {"sums": 2.5, "maximum": 2.0}
_TRITON_PAIR_SECONDS = {"sums": 2e-12, "maximum": 5e-13}
_TRITON_COORDINATE_SECONDS = {"products": 2e-14, "differences": 2e-13}
_TRITON_COMPILE_SECONDS = 3.0


def compute_row_sums(
    space: Space,
    queries: Tensor,
    term: Term | None,
    groups: Tensor,
    context: ExecutionContext,
    reduce: Callable[[Tensor, slice], Tensor] | None = None,
) -> Tensor:
    """Return `[len(queries), group_count]` float64: for query i, the sum of `term(d_ij)` over a group's rows j ≠ i.

    Args:
        space: the points.
        queries: at least one row index, without duplicates.
        term: the function of the distances to sum. None sums the distances.
        groups: `[n]` int64, the group of each row, numbered from 0.
        context: the backend, and the processes that share the queries. Every process must call this.
        reduce: takes the sums of a slice of the queries, and that slice. Its result for each query is returned instead
            of the sums, which for many groups would be as large as a distance matrix.
    """
    check_backend_available(context.backend, space.device)
    group_sizes = groups.bincount()
    compute_sums: Callable[[Tensor], Tensor]
    if term is None and space.metric == "cosine" and space.has_coordinates:
        compute_sums = CosineSums(space, groups, group_sizes).compute_sums
    else:
        compute_sums = partial(
            _dispatch_sums, space, term=term, groups=groups, group_sizes=group_sizes, context=context
        )

    def compute_block(part: slice) -> Tensor:
        sums = compute_sums(queries[part])
        result = sums if reduce is None else reduce(sums, part)
        if result.shape[:1] != sums.shape[:1]:
            raise ValueError(
                f"`reduce` must return a value for each of {len(sums)} rows, but returned shape {list(result.shape)}."
            )
        return result

    def compute_shard(shard: slice) -> list[Tensor]:
        if shard.start == shard.stop:  # only a call of `reduce` gives the shape and dtype of its result
            return [compute_block(slice(0, 1))[:0]]
        block_size = get_scratch_bytes(space.device) // (_COPY_COUNT * 8 * len(group_sizes))
        # One output tensor: small allocations between the blocks would fragment the heap.
        for part in context.iterate_blocks(shard, block_size, "row sums"):
            result = compute_block(part)
            if part.start == shard.start:
                output = result.new_empty(shard.stop - shard.start, *result.shape[1:])
            output[part.start - shard.start : part.stop - shard.start] = result
        return [output]

    return context.communicator.map_rows(len(queries), compute_shard)[0]


def compute_max_distance(space: Space, context: ExecutionContext) -> float:
    """Return the largest distance between two rows. Every process must call this."""
    check_backend_available(context.backend, space.device)
    rows = get_pair_shard(space.n, context.communicator)

    def verify_result(module: ModuleType, _: Tensor) -> None:
        # A kernel may include more pairs than it must, so both backends get all rows of a small space.
        points = space.points[: 8 * _VERIFIED_ROW_COUNT]
        arguments = (space.replace_points(points, len(points)), slice(0, len(points)), context)
        expected = torch_backend.compute_max_reduced_distance(*arguments)
        check_close(module.compute_max_reduced_distance(*arguments), expected, _VERIFICATION_TOLERANCE)

    if space.has_coordinates:
        pair_count = space.n**2 / 2 / context.communicator.world_size
        local_maximum = dispatch(
            __name__,
            lambda module: module.compute_max_reduced_distance(space, rows, context),
            backend=context.backend,
            device=space.device,
            estimates=_estimate_kernels(space, "maximum", None, pair_count),
            baseline_seconds=_estimate_baseline(space, "maximum", pair_count),
            verify_result=verify_result,
        )
    else:
        local_maximum = torch_backend.compute_max_reduced_distance(space, rows, context)
    maxima = torch.cat(context.communicator.gather(local_maximum.reshape(1)))
    return float(space.convert_to_distances_(maxima).max())


def _dispatch_sums(
    space: Space, queries: Tensor, term: Term | None, groups: Tensor, group_sizes: Tensor, context: ExecutionContext
) -> Tensor:
    if not space.has_coordinates or not (term is None or isinstance(term, Gaussian)):  # no kernel supports these
        return torch_backend.compute_sums(space, queries, term, groups, group_sizes, context)

    def verify_result(_: ModuleType, sums: Tensor) -> None:
        part = slice(None, None, max(len(queries) // _VERIFIED_ROW_COUNT, 1))
        expected = torch_backend.compute_sums(space, queries[part], term, groups, group_sizes, context)
        # The kernels' Gaussian has an absolute error, which matters only if every term is tiny.
        offset = 0 if term is None else 1
        tolerance = _GPU_SUM_TOLERANCE if sums.is_cuda else _VERIFICATION_TOLERANCE
        check_close(sums[part] + offset, expected + offset, tolerance)

    pair_count: float = len(queries) * space.n
    if torch_backend.can_use_symmetry(space, queries, group_sizes):
        pair_count /= 2
    return dispatch(
        __name__,
        lambda module: module.compute_sums(space, queries, term, groups, group_sizes, context),
        backend=context.backend,
        device=space.device,
        estimates=_estimate_kernels(space, "sums", term, pair_count),
        baseline_seconds=_estimate_baseline(space, "sums", pair_count),
        verify_result=verify_result,
    )


def _estimate_baseline(space: Space, reduction: str, pair_count: float) -> float:
    """Return the time of the torch backend for the reduction `"sums"` or `"maximum"`."""
    pair_seconds = _TORCH_PAIR_SECONDS[reduction]["cuda" if space.device.type == "cuda" else "cpu"]
    pair_seconds += estimate_tile_seconds(space, is_exact=False)
    return pair_seconds * pair_count / get_parallelism(space.device)


def _estimate_kernels(space: Space, reduction: str, term: Gaussian | None, pair_count: float) -> list[KernelEstimate]:
    """Return the estimates of the kernels. One CPU kernel serves every `term`."""
    if space.device.type == "cuda":
        coordinate_seconds = _TRITON_COORDINATE_SECONDS["products" if space.power == 2 else "differences"]
        seconds = 1e-3 + (_TRITON_PAIR_SECONDS[reduction] + coordinate_seconds * space.width) * pair_count
        variant = (reduction, term is None, space.metric, space.width, space.points.dtype)
        return [KernelEstimate("triton", seconds, _TRITON_COMPILE_SECONDS, variant)]
    pair_seconds = _CPU_KERNEL_PAIR_SECONDS[reduction] + _CPU_KERNEL_COORDINATE_SECONDS * space.width
    cpu_seconds = pair_seconds * pair_count / torch.get_num_threads()
    return [KernelEstimate("cpu", cpu_seconds, _CPU_COMPILE_SECONDS[reduction], reduction)]
