"""`Shape`: a mesh or point cloud as users pass it to the metrics."""

import copy
import os
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data._utils.collate import default_collate_fn_map

from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._memoize import Memoized
from torch_corrmetrics._metric.inputs import Array, as_indices, as_tensor, check_choice, check_finite, get_work_device
from torch_corrmetrics.geometry.exact import ExactSurface
from torch_corrmetrics.geometry.heat import HeatSurface
from torch_corrmetrics.geometry.laplacians import StiffnessAndMass
from torch_corrmetrics.geometry.mesh import Mesh, shared_mesh
from torch_corrmetrics.geometry.objects import MeshParts, is_mesh_object, split_meshes
from torch_corrmetrics.geometry.surface import EdgeSurface, Surface
from torch_corrmetrics.io.mesh_files import read_mesh

type Geodesics = Literal["dijkstra", "heat", "exact"]
type Laplacian = Literal["cotan", "robust"]

SURFACES: dict[str, Callable[..., Surface]] = {"dijkstra": EdgeSurface, "heat": HeatSurface, "exact": ExactSurface}
GEODESICS = tuple(SURFACES)


class Shape(Memoized):
    """A triangle mesh or a point cloud, whose derived quantities are computed on demand and cached.

    Shapes with equal vertices and faces share their results, through a cache of bounded size. A shape can be pickled,
    and `default_collate` makes a list of shapes. Lengths and areas are float64 tensors on the shape's device.

    Args:
        vertices: `[n, 3]` coordinates, or `[n, 2]` in the plane. They are copied. Or, with no `faces`, a whole shape
            in any form that the metrics take: `(vertices, faces)`, or a mesh object such as trimesh's or PyG's.
        faces: `[m, 3]` 0-based vertex indices; rows of −1 are padding. None makes a point cloud, whose geodesics run
            over its undirected 10-nearest-neighbour graph, made connected.
        geodesics: `"dijkstra"` goes along the edges, `"exact"` across the faces, and `"heat"` is potpourri3d's
            approximation of that. The last two need faces.
        laplacian: `"cotan"`, or `"robust"` from `robust_laplacian`. A shape with no faces always uses `"robust"`.

    Raises:
        ValueError: for a coordinate that is not finite, an index out of range, or cells that are not triangles.

    Example:
        >>> square = Shape([[0, 0, 0], [3, 0, 0], [3, 4, 0], [0, 4, 0]], [[0, 1, 2], [0, 2, 3]])
        >>> square.distance([0, 1], [2, 3])
        tensor([5., 7.], dtype=torch.float64)
        >>> square.area.item(), square.diameter.item()
        (12.0, 7.0)
    """

    def __init__(
        self,
        vertices: Array | Any,
        faces: Array | None = None,
        geodesics: Geodesics = "dijkstra",
        laplacian: Laplacian = "cotan",
    ) -> None:
        check_choice("geodesics", geodesics, Geodesics)
        check_choice("laplacian", laplacian, Laplacian)
        self.geodesics: Geodesics = geodesics
        self.laplacian: Laplacian = laplacian
        parts = _extract_parts(vertices) if faces is None else MeshParts(as_tensor("vertices", vertices), faces)
        points = parts.vertices
        self._device = points.device
        self._dtype = points.dtype if points.is_floating_point() else torch.float64
        self._width = points.shape[-1] if points.ndim else 0
        self._mesh = shared_mesh(
            _validate_vertices(points), _validate_faces(parts.faces, points), _validate_edges(parts.edge_index, points)
        )

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], geodesics: Geodesics = "dijkstra", laplacian: Laplacian = "cotan"
    ) -> "Shape":
        """Read a mesh file, keeping its vertex order and count. Polygons are triangulated.

        Args:
            path: an OFF, OBJ, PLY or MATLAB file. One with no faces is a point cloud. `FILE.mat:NAME` picks a struct.
            geodesics: as for `Shape`.
            laplacian: as for `Shape`.

        Returns:
            A shape on the CPU, with float64 vertices.

        Raises:
            ValueError: if the file is truncated or malformed. The message names the file and the cause.
        """
        return cls(*read_mesh(path), geodesics=geodesics, laplacian=laplacian)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Shape":
        """Return this shape on `device`. It shares the cached results."""
        device = torch.empty(0, device=device).device
        if device == self._device:
            return self
        moved = copy.copy(self)
        moved._device = device
        return moved

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the memoized tensors, which belong to one device."""
        return {
            name: getattr(self, name) for name in ("geodesics", "laplacian", "_device", "_dtype", "_width", "_mesh")
        }

    def __repr__(self) -> str:
        faces = "no" if self._mesh.faces is None else len(self._mesh.faces)
        return f"Shape({self.n_vertices} vertices, {faces} faces, geodesics={self.geodesics!r}, device='{self.device}')"

    @property
    def device(self) -> torch.device:
        """The device of the shape's tensors."""
        return self._device

    @property
    def n_vertices(self) -> int:
        """How many vertices the shape has, whether or not a face uses them."""
        return self._mesh.vertex_count

    @property
    def vertices(self) -> Tensor:
        """The coordinates, in the floating dtype they were given in."""
        dtype = torch.float32 if self.device.type == "mps" and self._dtype == torch.float64 else self._dtype
        return self.get_or_compute(Shape._copy_to_tensor, "vertices", dtype)

    @property
    def faces(self) -> Tensor | None:
        """`[m, 3]` int64, or None for a point cloud."""
        return None if self._mesh.faces is None else self.get_or_compute(Shape._copy_to_tensor, "faces", torch.int64)

    @property
    def edges(self) -> Tensor:
        """`[e, 2]` int64: each edge of the faces, or of a cloud's neighbour graph, once."""
        return self.get_or_compute(Shape._copy_to_tensor, "edges", torch.int64)

    @property
    def stray_vertices(self) -> Tensor | None:
        """`[n]` booleans: the vertices that no face or edge touches. None if there are none, as in a point cloud."""
        if self._mesh.stray_vertices is None:
            return None
        return self.get_or_compute(Shape._copy_to_tensor, "stray_vertices", torch.bool)

    @property
    def welded(self) -> Tensor | None:
        """`[n]` int64: for each vertex, the first that equals it, if such duplicates join components; else None."""
        return None if self._mesh.welded is None else self.get_or_compute(Shape._copy_to_tensor, "welded", torch.int64)

    @property
    def vertex_areas(self) -> Tensor:
        """`[n]`: a third of each incident face. A point cloud's come from `robust_laplacian`."""
        return self.get_or_compute(Shape._copy_to_tensor, "vertex_areas")

    @property
    def area(self) -> Tensor:
        """The surface area."""
        return self.get_or_compute(Shape._copy_to_tensor, "area")

    @property
    def diameter(self) -> Tensor:
        """The largest finite geodesic distance."""
        return self.surface().diameter

    @property
    def euclidean_diameter(self) -> Tensor:
        """The largest straight-line distance between two vertices."""
        return self.get_or_compute(Shape._copy_to_tensor, "euclidean_diameter")

    def distance(self, i: Array | int, j: Array | int) -> Tensor:
        """Geodesic distances between vertices, by the shape's method.

        Args:
            i: vertex indices of any shape. `"heat"`, which is not symmetric, solves from these.
            j: vertex indices that broadcast with `i`.

        Returns:
            Float64 distances of the broadcast shape; inf between components.

        Raises:
            ValueError: if an index is out of range, or if the heat method fails on this mesh.
        """
        sources = as_indices("i", i).to(get_work_device(self.device))
        targets = as_indices("j", j).to(get_work_device(self.device))
        _check_range("i", sources.cpu().numpy(), self.n_vertices)
        _check_range("j", targets.cpu().numpy(), self.n_vertices)
        try:
            sources, targets = torch.broadcast_tensors(sources, targets)
        except RuntimeError:
            shapes = f"{list(sources.shape)} and {list(targets.shape)}"
            raise ValueError(f"`i` and `j` must broadcast, but have the shapes {shapes}.") from None
        return self.surface().distance(sources.flatten(), targets.flatten()).view(sources.shape)

    def distance_matrix(self) -> Tensor:
        """All geodesic distances. No metric needs this.

        Returns:
            `[n, n]` float64, with a row for each source.

        Raises:
            MemoryError: at once, if its 8n² bytes are not free.
        """
        return self.surface().rows(torch.arange(self.n_vertices, device=get_work_device(self.device)))

    def surface(self, method: Geodesics | None = None, context: ExecutionContext | None = None) -> Surface:
        """Return the geodesics by `method`, by default the shape's own, for indices that are already validated."""
        method = method or self.geodesics
        if method != "dijkstra" and self._mesh.faces is None:
            raise ValueError(
                f"geodesics={method!r} needs faces, but the shape is a point cloud or a graph. Use 'dijkstra'."
            )
        return SURFACES[method](self._mesh, get_work_device(self.device), context or ExecutionContext())

    def stiffness_and_mass(self, keep: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The Laplacian, of the shape's kind.

        Args:
            keep: `[n]` booleans. If given, only the faces whose vertices are all kept count (of a cloud, those points).

        Returns:
            The sparse, positive semi-definite `[n, n]` stiffness matrix, and the `[n]` lumped mass.
        """
        kind = "robust" if self._mesh.faces is None else self.laplacian
        if keep is None or bool(keep.all()):
            return self.get_or_compute(Shape._compute_full_laplacian, kind)
        return _convert_laplacian(self._mesh.compute_laplacian(kind, keep.cpu().numpy()), get_work_device(self.device))

    def _compute_full_laplacian(self, kind: str) -> tuple[Tensor, Tensor]:
        return _convert_laplacian(self._mesh.get_or_compute(Mesh.compute_laplacian, kind), get_work_device(self.device))

    def _copy_to_tensor(self, name: str, dtype: torch.dtype = torch.float64) -> Tensor:
        """Return a copy of the mesh's attribute `name`, so that modifying it cannot affect other shapes."""
        value = self._mesh.vertices[:, : self._width] if name == "vertices" else getattr(self._mesh, name)
        device = get_work_device(self.device) if dtype == torch.float64 else self.device
        with torch.inference_mode(False):  # a shape first used in validation may be used in training later
            return torch.from_numpy(np.array(value)).to(device, dtype)


default_collate_fn_map[Shape] = lambda shapes, collate_fn_map=None: list(shapes)


def as_shape(name: str, value: Any, device: torch.device) -> Shape:
    """Convert the argument `name`: a `Shape`, vertices, `(vertices, faces)`, or a mesh object that holds one mesh."""
    if isinstance(value, Shape):
        return value.to(device)
    try:
        return Shape(value).to(device)
    except (TypeError, ValueError) as error:
        raise type(error)(f"`{name}` is not a valid shape: {error}") from None


def _extract_parts(value: Any) -> MeshParts:
    if isinstance(value, MeshParts):
        return value
    if isinstance(value, Shape):
        edges = value._mesh.given_edges
        return MeshParts(value.vertices, value._mesh.faces, None if edges is None else edges.T)
    if is_mesh_object(value):
        if len(meshes := split_meshes(value)) != 1:
            raise ValueError(f"A shape is one mesh, but this {type(value).__name__} is a batch of {len(meshes)}.")
        return meshes[0]
    if isinstance(value, list | tuple) and len(value) == 2 and as_tensor("vertices", value[0]).ndim >= 2:
        return MeshParts(as_tensor("vertices", value[0]), value[1])
    return MeshParts(as_tensor("vertices", value))


def _convert_laplacian(laplacian: StiffnessAndMass, device: torch.device) -> tuple[Tensor, Tensor]:
    matrix, mass = laplacian
    stiffness = as_tensor("stiffness", matrix).to_sparse_coo().coalesce()
    return stiffness.to(device), torch.from_numpy(mass.copy()).to(device)


def _validate_vertices(points: Tensor) -> np.ndarray:
    if points.ndim != 2 or points.shape[1] not in (2, 3) or not len(points):
        raise ValueError(f"`vertices` must have the shape [n, 3] or [n, 2] with n ≥ 1, but have {list(points.shape)}.")
    points = points.cpu().double()
    check_finite("vertices", points)
    return np.ascontiguousarray(points.numpy() if points.shape[1] == 3 else np.pad(points.numpy(), ((0, 0), (0, 1))))


def _validate_faces(faces: Array | None, points: Tensor) -> np.ndarray | None:
    if faces is None:
        return None
    corners = as_indices("faces", faces).cpu().numpy()
    if corners.size and (corners.ndim != 2 or corners.shape[1] != 3):
        raise ValueError(
            f"`faces` must be triangles, of the shape [m, 3], but have {list(corners.shape)}. "
            "`Shape.load` triangulates the polygons of a file."
        )
    if corners.size and corners.min() < 0:
        corners = corners[(corners != -1).any(axis=1)]
    _check_range("faces", corners, len(points))
    return corners if corners.size else None


def _validate_edges(edge_index: Array | None, points: Tensor) -> np.ndarray | None:
    if edge_index is None:
        return None
    edges = as_indices("edge_index", edge_index).cpu().numpy()
    if edges.ndim != 2 or len(edges) != 2:
        raise ValueError(f"`edge_index` must have the shape [2, e], but has {list(edges.shape)}.")
    _check_range("edge_index", edges, len(points))
    return edges.T


def _check_range(name: str, indices: np.ndarray, vertex_count: int) -> None:
    if indices.size == 0:
        return
    min_index = indices.min()
    max_index = indices.max()
    if min_index < 0 or max_index >= vertex_count:
        hint = " They look 1-based: subtract 1." if min_index >= 1 and max_index == vertex_count else ""
        invalid_index = min_index if min_index < 0 else max_index
        raise ValueError(
            f"`{name}` must hold vertex indices from 0 to {vertex_count - 1}, but found {invalid_index}.{hint}"
        )
