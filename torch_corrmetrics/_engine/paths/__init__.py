"""Shortest paths in an undirected graph, and across the faces of a mesh.

Every backend adds a path's edge lengths in float64, starting at the source, and keeps the smallest sum. Rounding is
monotone, so all of them return the same bits as Dijkstra's algorithm, and no tie or threshold depends on the backend.
"""

from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._engine import memory
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.dispatch import KernelEstimate, check_close, dispatch
from torch_corrmetrics._engine.paths import scipy_backend
from torch_corrmetrics._engine.paths.clusters import bound_pair_distances
from torch_corrmetrics._engine.paths.diameter import MAX_DENSE_NODE_COUNT, DistanceRowsFunction, compute_diameter
from torch_corrmetrics._engine.paths.exact import TriangleTables, compute_exact_pairs, compute_exact_rows
from torch_corrmetrics._engine.paths.graph import SPARSE_SOURCE_FRACTION, Graph

__all__ = [
    "MAX_DENSE_NODE_COUNT",
    "SPARSE_SOURCE_FRACTION",
    "DistanceRowsFunction",
    "Graph",
    "TriangleTables",
    "bound_pair_distances",
    "compute_diameter",
    "compute_exact_pairs",
    "compute_exact_rows",
    "compute_shortest_paths",
    "search_pairs",
]


def compute_shortest_paths(graph: Graph, sources: Tensor, context: ExecutionContext) -> Tensor:
    """Return `[len(sources), n]` float64 distances on the device of the int64 `sources`; inf between components."""
    source_count = len(sources)
    memory.check_fits(8 * source_count * graph.n, sources.device, f"{source_count:,} × {graph.n:,} shortest paths")
    if source_count == 0:
        return sources.new_empty(0, graph.n, dtype=torch.float64)

    def verify_result(module: ModuleType, rows: Tensor) -> None:
        sample = [0, source_count - 1]
        check_close(rows[sample], scipy_backend.compute_shortest_paths(graph, sources[sample], context))

    # The times are proportional to the number of nodes and edges that are visited, over all sources.
    visit_count = source_count * (graph.n + len(graph.neighbor) / 8)
    scipy_seconds = 1e-4 + 8e-8 * visit_count
    gpu_torch_seconds = 0.1 + 1e-9 * visit_count
    cpu_seconds = 2e-5 + 4e-8 * visit_count / min(source_count, 10)  # close sources share a pass
    use_torch = sources.is_cuda and gpu_torch_seconds < scipy_seconds
    return dispatch(
        __name__,
        lambda module: module.compute_shortest_paths(graph, sources, context),
        backend=context.backend,
        device=sources.device,
        estimates=[
            KernelEstimate("cpu", cpu_seconds, compile_seconds=3, variant="rows"),
            KernelEstimate("triton", 4e-3 + 3e-10 * visit_count, compile_seconds=2, variant="rows"),
        ],
        baseline_seconds=gpu_torch_seconds if use_torch else scipy_seconds,
        baseline_module="torch_backend" if use_torch else "scipy_backend",
        verify_result=verify_result,
    )


def search_pairs(graph: Graph, sources: np.ndarray, targets: np.ndarray, context: ExecutionContext) -> np.ndarray:
    """Return the distance of each pair that is cheap to search on its own, and NaN where a whole row is cheaper.

    A good map's errors are short, so each takes a few visits. The search runs on the host, and needs `graph.points`.
    """
    if context.backend in ("torch", "triton"):  # these compute whole rows only
        return np.where(sources == targets, 0.0, np.nan)

    def verify_result(module: ModuleType, distances: np.ndarray) -> None:
        sample = np.flatnonzero(~np.isnan(distances))[-4:]
        rows = scipy_backend.compute_shortest_paths(graph, torch.from_numpy(sources[sample]), context)
        check_close(torch.from_numpy(distances[sample]), rows[np.arange(len(sample)), targets[sample]])

    pair_count = np.count_nonzero(sources != targets)
    return dispatch(
        __name__,
        lambda module: module.search_pairs(graph, sources, targets, context),
        backend=context.backend,
        device=torch.device("cpu"),
        estimates=[KernelEstimate("cpu", 5e-5 + 2e-6 * pair_count, compile_seconds=3, variant="pairs")],
        baseline_seconds=2e-4 + pair_count * (3e-5 + 4e-9 * graph.n),  # SciPy fills a whole row for each pair
        baseline_module="scipy_backend",
        verify_result=verify_result,
    )
