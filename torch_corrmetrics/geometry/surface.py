"""Geodesic distances on one shape: what every method shares, and shortest paths along the edges."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import override

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._engine import memory, paths
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._metric.inputs import CPU
from torch_corrmetrics.geometry.cache import ROW_CACHE, RowStore
from torch_corrmetrics.geometry.mesh import Mesh

MIN_SOURCES_PER_TARGET = 4  # above this ratio of distinct vertices, it pays to solve from the targets


class Surface(ABC):
    """Float64 distances on `device`, inf between components. Indices are flat int64 tensors, and are not validated."""

    def __init__(self, mesh: Mesh, device: torch.device, context: ExecutionContext) -> None:
        self.mesh = mesh
        self.device = device
        self.context = context
        self._cache_key = (mesh.token, type(self), device, context.backend)

    def distance(self, sources: Tensor, targets: Tensor) -> Tensor:
        """Return the distance of each pair."""
        return self._compute_pairs(sources, targets) if len(sources) else self._to_tensor(np.empty(0))

    def rows(self, sources: Tensor) -> Tensor:
        """Return the `[len(sources), n]` distances from each source to all vertices."""
        vertex_count = self.mesh.vertex_count
        description = f"{len(sources):,} × {vertex_count:,} geodesic distances"
        advice = "Metrics need no matrix: pass them the shape itself."
        memory.check_fits(8 * len(sources) * vertex_count, self.device, description, advice)
        return self._compute_rows(sources)

    @property
    def diameter(self) -> Tensor:
        """The largest finite distance."""
        diameters = self.mesh.diameters
        if type(self) not in diameters:
            diameters[type(self)] = self._compute_diameter()
        return torch.full((), diameters[type(self)], dtype=torch.float64, device=self.device)

    @abstractmethod
    def _compute_pairs(self, sources: Tensor, targets: Tensor) -> Tensor: ...

    @abstractmethod
    def _compute_rows(self, sources: Tensor) -> Tensor: ...

    @abstractmethod
    def _compute_diameter(self) -> float: ...

    def _fill_from_rows(self, distances: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> Tensor:
        """Return `distances` with each NaN replaced by the pair's entry in a whole row. Each row is computed once."""
        result = self._to_tensor(distances)
        pairs = np.flatnonzero(np.isnan(distances))
        if len(pairs) == 0:
            return result
        graph = self.mesh.graph
        locality_ranks = graph.locality_rank[sources[pairs]]
        pairs = pairs[np.argsort(locality_ranks)]
        distinct_ranks, pair_counts = np.unique(locality_ranks, return_counts=True)
        distinct_sources = self._to_tensor(graph.locality_order[distinct_ranks])
        pair_offsets = np.concatenate([[0], pair_counts.cumsum()])
        for block in self._iterate_row_blocks(len(distinct_sources)):
            block_pairs = pairs[pair_offsets[block.start] : pair_offsets[block.stop]]
            row_indices = self._to_tensor(np.repeat(np.arange(block.stop - block.start), pair_counts[block]))
            rows = self._compute_rows(distinct_sources[block])
            result[self._to_tensor(block_pairs)] = rows[row_indices, self._to_tensor(targets[block_pairs])]
            del rows  # before the next block is allocated
        return result

    def _iterate_row_blocks(self, row_count: int) -> Iterator[slice]:
        block_size = max(memory.get_scratch_bytes(self.device) // (16 * self.mesh.vertex_count), 32)
        return self.context.iterate_blocks(slice(0, row_count), block_size, "geodesics")

    def _create_store(self) -> RowStore:
        store = RowStore(self.mesh.vertex_count, self.device)
        ROW_CACHE.put(self._cache_key, store, 8 * store.vertex_count * store.capacity)
        return store

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)


class EdgeSurface(Surface):
    """Shortest paths along the edges: a search for each close pair, and whole rows for the distant ones."""

    @override
    def rows(self, sources: Tensor) -> Tensor:
        matrix = self._get_matrix(requested_row_count=len(sources))
        return super().rows(sources) if matrix is None else matrix.index_select(0, sources)

    @override
    def _compute_pairs(self, sources: Tensor, targets: Tensor) -> Tensor:
        if (matrix := self._get_matrix(requested_row_count=0)) is not None:
            return matrix[sources, targets]
        host_sources = to_numpy(sources)
        host_targets = to_numpy(targets)
        distances = paths.search_pairs(self.mesh.graph, host_sources, host_targets, self.context)
        is_pending = np.isnan(distances)
        if (matrix := self._get_matrix(requested_row_count=int(is_pending.sum()))) is not None:
            return matrix[sources, targets]
        if not self._does_matrix_fit() and has_few_targets(host_sources[is_pending], host_targets[is_pending]):
            # This adds the same lengths in reverse order, so the last bits may differ.
            return self._fill_from_rows(distances, host_targets, host_sources)
        return self._fill_from_rows(distances, host_sources, host_targets)

    @override
    def _compute_rows(self, sources: Tensor) -> Tensor:
        return paths.compute_shortest_paths(self.mesh.graph, sources, self.context)

    @override
    def _compute_diameter(self) -> float:
        is_small = self.mesh.vertex_count <= paths.MAX_DENSE_NODE_COUNT
        if is_small and (matrix := self._get_matrix(requested_row_count=0)) is not None:
            return matrix.nan_to_num(posinf=0).max().item()
        # A CPU is faster on a few rows at a time, so the device is used only by a backend that the user named.
        device = self.device if self.context.backend in ("torch", "triton") else CPU

        def create_row_function(vertices: np.ndarray) -> paths.DistanceRowsFunction:
            subgraph = self.mesh.graph.extract_subgraph(vertices)

            def compute_rows(sources: np.ndarray) -> np.ndarray:
                return to_numpy(
                    paths.compute_shortest_paths(subgraph, torch.from_numpy(sources).to(device), self.context)
                )

            return compute_rows

        return paths.compute_diameter(self.mesh.graph, create_row_function)

    def _does_matrix_fit(self) -> bool:
        return 8 * self.mesh.vertex_count**2 <= ROW_CACHE.capacity

    def _get_matrix(self, requested_row_count: int) -> Tensor | None:
        """Return the cached matrix of all distances, or None.

        The matrix of a large mesh is computed only on the second request for many rows, to avoid cache thrashing when
        meshes alternate.
        """
        vertex_count = self.mesh.vertex_count
        store = ROW_CACHE.get(self._cache_key)
        if store is not None and store.row_count:
            return store.table
        if vertex_count > paths.MAX_DENSE_NODE_COUNT:
            if requested_row_count <= paths.SPARSE_SOURCE_FRACTION * vertex_count or not self._does_matrix_fit():
                return None
            if store is None:
                self._create_store()  # an empty store records the first request
                return None
        store = store or self._create_store()
        if store.capacity < vertex_count:
            return None
        store.set_matrix(self._compute_rows(torch.arange(vertex_count, device=self.device)))
        return store.table


class FaceSurface(Surface):
    """Distances across the faces, solved on the host. A row is expensive, so each is cached while there is capacity."""

    @override
    def _compute_pairs(self, sources: Tensor, targets: Tensor) -> Tensor:
        host_sources = to_numpy(sources)
        host_targets = to_numpy(targets)
        distances = np.empty(len(sources))
        is_cached = np.zeros(len(sources), bool)
        store = ROW_CACHE.get(self._cache_key)
        if store is not None and store.row_count:
            row_indices = store.row_indices[host_sources]
            is_cached = row_indices >= 0
            cached_rows = self._to_tensor(row_indices[is_cached])
            distances[is_cached] = to_numpy(store.table[cached_rows, self._to_tensor(host_targets[is_cached])])
        distances[~is_cached] = self._solve_pairs(host_sources[~is_cached], host_targets[~is_cached])
        return self._fill_from_rows(distances, host_sources, host_targets)

    @override
    def _compute_rows(self, sources: Tensor) -> Tensor:
        store = ROW_CACHE.get(self._cache_key) or self._create_store()
        host_sources = to_numpy(sources)
        rows = torch.empty(len(sources), self.mesh.vertex_count, dtype=torch.float64, device=self.device)
        for block in self.context.iterate_blocks(slice(0, len(sources)), 4 * torch.get_num_threads(), "geodesics"):
            block_sources = host_sources[block]
            new_sources = np.unique(block_sources[store.row_indices[block_sources] < 0])
            new_rows = dict(zip(new_sources.tolist(), self._to_tensor(self._solve_rows(new_sources)), strict=True))
            for source, row in new_rows.items():
                store.add_row(source, row)
            for row, source in zip(rows[block], block_sources.tolist(), strict=True):
                row.copy_(new_rows[source] if source in new_rows else store.table[store.row_indices[source]])
        return rows

    @abstractmethod
    def _solve_pairs(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the distances that are cheaper without whole rows, and NaN for the others."""

    @abstractmethod
    def _solve_rows(self, sources: np.ndarray) -> np.ndarray:
        """Return the `[len(sources), n]` distances from each source."""


def has_few_targets(sources: np.ndarray, targets: np.ndarray) -> bool:
    """Return whether solving from the targets needs far fewer rows, as for an untrained map."""
    return len(np.unique(sources)) > MIN_SOURCES_PER_TARGET * len(np.unique(targets))


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Return the tensor as a contiguous array on the host."""
    return tensor.cpu().contiguous().numpy()
