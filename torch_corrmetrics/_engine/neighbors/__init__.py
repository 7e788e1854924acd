"""Exact nearest neighbors and neighbor ranks, without an n × n matrix.

Terms used in this package:

- A *reference* is a point that can be a neighbor. A *query* is a point whose neighbors are requested.
- A *target* is a reference whose *rank* is requested: 1 plus the number of references that are closer to the query.
- Distances are *reduced* distances, which sort like the true ones and are cheaper: squared, for the Euclidean metric.
  The *exact* distance is the float64 value that `Space` defines. Equal distances are ordered by reference index.

Every backend returns what sorting the exact distances would. To be faster, it computes approximate distances with a
known error bound (`error_bounds`), and recomputes only the pairs whose order the bound leaves ambiguous. A query with
too many such pairs is searched again at a higher precision (`cascade`).

The backends are `cpu` (numba), `triton` and `keops`, and two that need no compiler: `numpy_backend` on a CPU, and
`torch_backend`, which sorts whole rows on any device.
"""

from types import ModuleType

import torch
from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.dispatch import check_close, dispatch
from torch_corrmetrics._engine.fallback import check_backend_available
from torch_corrmetrics._engine.neighbors import estimates, numpy_backend, torch_backend
from torch_corrmetrics._engine.space import Space
from torch_corrmetrics._engine.sparse.space import SparseSpace

# Sorting whole rows is faster than a search once this fraction of each row is requested.
SORT_FRACTION = 1 / 16
_VERIFIED_QUERY_COUNT = 8


def search_neighbors(
    space: Space, rows: slice | Tensor, k: int, targets: Tensor | None, context: ExecutionContext
) -> tuple[Tensor, Tensor]:
    """Find the `k` nearest references of each query, and the ranks of its `targets`.

    A query is never its own neighbor, and its nearest neighbor has rank 1.

    Args:
        space: the points.
        rows: the queries, as a slice or as int64 row indices in any order.
        k: the number of neighbors; may be 0.
        targets: `[len(rows), t]` indices of references other than the query itself, or None.
        context: the backend. The communicator is not used: each process passes its own shard of the queries.

    Returns:
        The neighbors, `[len(rows), k]` and nearest first, and the ranks, `[len(rows), t]`; both int64.
    """
    queries = torch.arange(rows.start, rows.stop, device=space.device) if isinstance(rows, slice) else rows.contiguous()
    targets = queries.new_empty(len(queries), 0) if targets is None else targets.contiguous()
    target_count = targets.shape[1]
    requested_count = max(k, target_count)
    check_backend_available(context.backend, space.device)
    if not len(queries) or not requested_count:
        return queries.new_empty(len(queries), k), torch.empty_like(targets)

    should_sort_rows = requested_count > max(SORT_FRACTION * space.n, 32)
    if isinstance(space, SparseSpace) and not should_sort_rows:
        return space.search(queries, k, targets)
    has_numpy_baseline = space.device.type == "cpu" and not should_sort_rows and context.backend != "torch"
    if not space.has_coordinates:  # there is no kernel for precomputed distances
        baseline = numpy_backend if has_numpy_baseline else torch_backend
        return baseline.search_neighbors(space, queries, k, targets, context)

    def verify_result(module: ModuleType, result: tuple[Tensor, Tensor]) -> None:
        sample = _get_verified_rows(len(queries))
        expected = torch_backend.search_neighbors(space, queries[sample], k, targets[sample], context)
        for actual_values, expected_values in zip(result, expected, strict=True):
            check_close(actual_values[sample], expected_values)

    baseline_seconds, kernel_estimates = estimates.estimate_search(space, len(queries), k, target_count)
    # `module` is one of the five backends, each of which has its own `search_neighbors`.
    return dispatch(
        __name__,
        lambda module: module.search_neighbors(space, queries, k, targets, context),
        backend=context.backend,
        device=space.device,
        estimates=kernel_estimates,
        baseline_seconds=0.0 if should_sort_rows else baseline_seconds,  # no kernel is faster than that sort
        baseline_module="numpy_backend" if has_numpy_baseline else "torch_backend",
        verify_result=verify_result,
    )


def compute_all_ranks(
    space: Space, rows: Tensor, tie_starts: Tensor, columns: Tensor, context: ExecutionContext
) -> Tensor:
    """Return the rank of every reference for each query, as `[len(rows), n]` int32. A query itself has rank 0.

    Args:
        space: the points, all of which are references.
        rows: the row indices of the queries.
        tie_starts: for each query, the reference that wins its ties. Higher indices follow, then the lower ones.
        columns: for each reference, the column of the result that holds its ranks.
        context: the backend. The communicator is not used.
    """
    check_backend_available(context.backend, space.device)
    if not space.has_coordinates or context.backend in ("triton", "keops"):  # there is no kernel for these
        return torch_backend.compute_all_ranks(space, rows, tie_starts, columns, context)

    def verify_result(module: ModuleType, ranks: Tensor) -> None:
        sample = _get_verified_rows(len(rows))
        expected = torch_backend.compute_all_ranks(space, rows[sample], tie_starts[sample], columns, context)
        check_close(ranks[sample], expected)

    baseline_seconds, kernel_estimates = estimates.estimate_all_ranks(space, len(rows))
    return dispatch(
        __name__,
        lambda module: module.compute_all_ranks(space, rows, tie_starts, columns, context),
        backend=context.backend,
        device=space.device,
        estimates=kernel_estimates,
        baseline_seconds=baseline_seconds,
        verify_result=verify_result,
    )


def compute_pair_distances(space: Space, queries: Tensor, references: Tensor, context: ExecutionContext) -> Tensor:
    """Return the exact reduced distances from `[m]` queries to their `[m, k]` references, as `[m, k]` float64."""
    if not space.has_coordinates or context.backend == "keops":  # there is no kernel for these
        return torch_backend.compute_pair_distances(space, queries, references, context)

    def verify_result(module: ModuleType, distances: Tensor) -> None:
        sample = _get_verified_rows(len(queries))
        expected = torch_backend.compute_pair_distances(space, queries[sample], references[sample], context)
        check_close(distances[sample], expected)

    baseline_seconds, kernel_estimates = estimates.estimate_pair_distances(space, references.numel())
    return dispatch(
        __name__,
        lambda module: module.compute_pair_distances(space, queries.contiguous(), references.contiguous(), context),
        backend=context.backend,
        device=space.device,
        estimates=kernel_estimates,
        baseline_seconds=baseline_seconds,
        verify_result=verify_result,
    )


def _get_verified_rows(query_count: int) -> slice:
    """Return the evenly spaced queries on which a kernel is compared with the torch backend."""
    return slice(0, query_count, query_count // _VERIFIED_QUERY_COUNT + 1)
