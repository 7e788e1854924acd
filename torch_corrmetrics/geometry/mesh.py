"""A shape's arrays on the host, with every result that has been computed from them."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, override

import numpy as np
import torch

from torch_corrmetrics._engine import memory
from torch_corrmetrics._engine.paths import Graph
from torch_corrmetrics._memoize import Memoized
from torch_corrmetrics.geometry import laplacians
from torch_corrmetrics.geometry.cache import BoundedCache, count_bytes
from torch_corrmetrics.geometry.connectivity import build_cloud_edges, weld_vertices
from torch_corrmetrics.geometry.euclidean_diameter import compute_euclidean_diameter

MESH_CACHE: BoundedCache["Mesh"] = BoundedCache(capacity=512 * memory.MIB)
OBJECT_OVERHEAD_BYTES = 2**14  # for the Python objects of a mesh of any size


class _counted_property[T](cached_property[T]):
    """A cached property whose value counts toward its mesh's size in the cache."""

    def __get__(self, mesh: Any, owner: type | None = None) -> Any:
        value = super().__get__(mesh, owner)  # the stored value shadows this descriptor from now on
        if mesh is not None:
            MESH_CACHE.add_size(mesh, count_bytes(value))
        return value


class Mesh(Memoized):
    """A mesh, a graph or a point cloud. Meshes with equal arrays compare equal.

    Attributes:
        vertices: `[n, 3]` float64.
        faces: `[m, 3]` int64, or None.
        given_edges: `[e, 2]` int64, for a shape that has edges but no faces; else None.
        token: identifies this mesh in the cache of rows, which must not keep it alive.
        diameters: the geodesic diameters, by the class of the `Surface`.
    """

    def __init__(self, vertices: np.ndarray, faces: np.ndarray | None, given_edges: np.ndarray | None = None) -> None:
        self.vertices = vertices
        self.faces = faces
        self.given_edges = given_edges
        self.vertex_count = len(vertices)
        self.token = object()
        self.diameters: dict[type, float] = {}
        self._counted_keys: set[Hashable] = set()
        # A checksum is enough, because a match is then compared in full.
        self._hash = hash((int(vertices.view(np.uint64).sum()), vertices[:8].tobytes()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and all(map(_are_equal, self.arrays, other.arrays))

    def __reduce__(self) -> tuple[Any, ...]:
        return shared_mesh, self.arrays

    @override
    def get_or_compute[T](self, build: Callable[..., T], *options: Any) -> T:
        """A new result also counts toward this mesh's size in the cache."""
        result = super().get_or_compute(build, *options)
        if (build, *options) not in self._counted_keys:
            self._counted_keys.add((build, *options))
            MESH_CACHE.add_size(self, count_bytes(result))
        return result

    @property
    def arrays(self) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
        """The arguments of the constructor."""
        return self.vertices, self.faces, self.given_edges

    @_counted_property
    def unwelded_graph(self) -> Graph:
        """The graph of the faces' edges, of the given edges, or of a cloud's neighbours."""
        if self.faces is not None:
            return self._build_graph(self.faces.ravel(), self.faces[:, [1, 2, 0]].ravel())
        if self.given_edges is not None:
            return self._build_graph(self.given_edges[:, 0], self.given_edges[:, 1])
        return self._build_graph(*build_cloud_edges(self.vertices))

    @_counted_property
    def welded(self) -> np.ndarray | None:
        """Each vertex's representative, if equal vertices are in different components; else None."""
        if self.faces is None and self.given_edges is None:  # a cloud's graph is connected
            return None
        component = self.unwelded_graph.component
        used_indices = np.flatnonzero(np.diff(self.unwelded_graph.start))
        if (component[used_indices] == component[used_indices[:1]]).all():
            return None
        representatives = weld_vertices(self.vertices, used_indices, component)
        return None if (representatives == np.arange(self.vertex_count)).all() else representatives

    @property
    def graph(self) -> Graph:
        """The graph for geodesics."""
        return self.unwelded_graph if self.welded is None else self.get_or_compute(Mesh._build_welded_graph)

    @_counted_property
    def edges(self) -> np.ndarray:
        """`[e, 2]`: each edge once, with the lower vertex first."""
        tails = self.unwelded_graph.tail
        heads = self.unwelded_graph.neighbor
        return np.stack([tails[tails < heads], heads[tails < heads]], axis=1)

    @_counted_property
    def stray_vertices(self) -> np.ndarray | None:
        """`[n]`: a mask of the vertices that are in no face or given edge. None if there are none, as in a cloud."""
        cells = self.given_edges if self.faces is None else self.faces
        if cells is None:
            return None
        is_stray = np.ones(self.vertex_count, bool)
        is_stray[cells] = False
        return is_stray if is_stray.any() else None

    @_counted_property
    def vertex_areas(self) -> np.ndarray:
        """`[n]`: each vertex's area."""
        if self.faces is None:
            return self.get_or_compute(Mesh.compute_laplacian, "robust")[1]
        return laplacians.compute_vertex_areas(self.vertices, self.faces)

    @_counted_property
    def area(self) -> float:
        """The surface area."""
        return self.vertex_areas.sum()

    @_counted_property
    def euclidean_diameter(self) -> float:
        """The largest straight-line distance between two vertices."""
        return compute_euclidean_diameter(self.vertices)

    def compute_laplacian(self, kind: str, keep: np.ndarray | None = None) -> laplacians.StiffnessAndMass:
        """Return the Laplacian of the faces whose vertices are all in the mask `keep`; of a cloud, of those points."""
        keep = np.ones(self.vertex_count, bool) if keep is None else keep
        if self.faces is None:
            return laplacians.compute_cloud_laplacian(self.vertices, np.flatnonzero(keep))
        faces = self.faces[keep[self.faces].all(axis=1)]
        if kind == "cotan":  # a sum over faces, which welding does not change
            return laplacians.compute_cotan_laplacian(self.vertices, faces)
        return laplacians.compute_robust_laplacian(self.vertices, faces, self.welded)

    def compute_straight_distances(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the Euclidean distances between pairs of vertices."""
        x, y, z = np.square(self.vertices.take(sources, axis=0) - self.vertices.take(targets, axis=0)).T
        return np.sqrt(x + y + z)

    def _build_welded_graph(self) -> Graph:
        """A duplicate keeps its index, and an edge of length 0 connects it to its representative."""
        assert self.welded is not None
        tails, heads = self.welded[self.edges.T]
        all_vertices = np.arange(self.vertex_count)
        return self._build_graph(np.concatenate([tails, self.welded]), np.concatenate([heads, all_vertices]))

    def _build_graph(self, tails: np.ndarray, heads: np.ndarray) -> Graph:
        lengths = torch.from_numpy(self.compute_straight_distances(tails, heads))
        return Graph.from_edges(
            self.vertex_count, torch.from_numpy(tails), torch.from_numpy(heads), lengths, self.vertices
        )


# Stored pickles of `Shape` name this function, so its name and module must not change.
def shared_mesh(vertices: np.ndarray, faces: np.ndarray | None, given_edges: np.ndarray | None = None) -> Mesh:
    """Return the cached mesh with these arrays, or a new one that holds a copy of them."""
    mesh = MESH_CACHE.get(Mesh(vertices, faces, given_edges))
    if mesh is None:
        mesh = Mesh(vertices.copy(), *(None if cells is None else cells.copy() for cells in (faces, given_edges)))
        MESH_CACHE.put(mesh, mesh, OBJECT_OVERHEAD_BYTES + count_bytes(mesh.arrays))
    return mesh


def _are_equal(left: np.ndarray | None, right: np.ndarray | None) -> bool:
    return left is right if left is None or right is None else np.array_equal(left, right)
