"""Areas and Laplacians of meshes and point clouds."""

from typing import TYPE_CHECKING, Any

import numpy as np

from torch_corrmetrics._extras import import_optional
from torch_corrmetrics.geometry.connectivity import find_first_duplicates

if TYPE_CHECKING:
    from scipy.sparse import csr_array
    from scipy.spatial import KDTree

type StiffnessAndMass = tuple[csr_array, np.ndarray]  # the mass is lumped

MIN_FACE_ASPECT = 1e-12  # a face whose height is below this fraction of its longest side has area 0 up to rounding
SAMPLE_SIZE = 512
NEIGHBOR_COUNTS = (30, 60, 120, 240)  # robust_laplacian's default, and the counts that may reach the next scan line
JITTER = 0.01  # of a neighbourhood's radius; it leaves the area of a lattice within 5%
MIN_NEIGHBORHOOD_ASPECT = 0.2  # a neighbourhood with a smaller width per length is a line
COLLINEAR_CLOUD = (
    "The point cloud has no area or Laplacian: the neighbours of its points lie on a line. Subsample it evenly."
)


def compute_face_areas(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Return the area of each face."""
    a, b, c = (vertices.take(corner, axis=0) for corner in faces.T)
    return np.linalg.norm(np.cross(b - a, c - a), axis=1) / 2


def compute_vertex_areas(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Return for each vertex a third of the area of each incident face."""
    corner_areas = np.repeat(compute_face_areas(vertices, faces) / 3, 3)
    return np.bincount(faces.ravel(), corner_areas, len(vertices)).astype(np.float64)


def compute_cotan_laplacian(vertices: np.ndarray, faces: np.ndarray) -> StiffnessAndMass:
    """Return the cotangent Laplacian of the faces that have an area."""
    from scipy.sparse import coo_array

    faces = faces[_has_area(vertices, faces)]
    tails = faces[:, [1, 2, 0]]  # the ends of the side opposite each corner
    heads = faces[:, [2, 0, 1]]
    corners = vertices[faces]
    dot_products = np.einsum("fcx,fcx->fc", corners[:, [1, 2, 0]] - corners, corners[:, [2, 0, 1]] - corners)
    half_cotans = (dot_products / (4 * compute_face_areas(vertices, faces)[:, None])).ravel()
    rows = np.concatenate([tails, heads, tails, heads]).ravel()
    columns = np.concatenate([heads, tails, tails, heads]).ravel()
    values = np.concatenate([-half_cotans, -half_cotans, half_cotans, half_cotans])
    stiffness = coo_array((values, (rows, columns)), shape=(len(vertices), len(vertices))).tocsr()
    return stiffness, compute_vertex_areas(vertices, faces)


def compute_robust_laplacian(
    vertices: np.ndarray, faces: np.ndarray, representatives: np.ndarray | None
) -> StiffnessAndMass:
    """Return `robust_laplacian`'s mesh Laplacian, after welding each vertex to its representative, if given."""
    if not _has_area(vertices, faces).any():
        return compute_cotan_laplacian(vertices, faces)  # zero
    representatives = np.arange(len(vertices)) if representatives is None else representatives
    used_indices = np.unique(faces)
    solved_indices, solved_faces = np.unique(representatives[faces], return_inverse=True)
    library = import_optional("robust_laplacian", "mesh")
    stiffness, mass = library.mesh_laplacian(vertices[solved_indices], solved_faces.reshape(-1, 3))
    solved_rows = np.searchsorted(solved_indices, representatives[used_indices])
    return _expand_laplacian(stiffness, mass, solved_rows, used_indices, len(vertices))


def compute_cloud_laplacian(vertices: np.ndarray, kept_indices: np.ndarray) -> StiffnessAndMass:
    """Return `robust_laplacian`'s Laplacian of some points. It gets no duplicates, whose area it would count twice."""
    kept_points = vertices[kept_indices]
    distinct_indices, solved_rows = np.unique(find_first_duplicates(kept_points), return_inverse=True)
    if len(distinct_indices) < 3 or np.linalg.matrix_rank(kept_points - kept_points[0]) < 2:  # collinear
        return compute_cotan_laplacian(vertices, np.empty((0, 3), np.int64))  # zero
    library = import_optional("robust_laplacian", "mesh")
    points, neighbor_count = _prepare_triangulation(kept_points[distinct_indices])
    try:  # centred, because the library's result changes by a few percent with the origin
        stiffness, mass = library.point_cloud_laplacian(points - points.mean(axis=0), n_neighbors=neighbor_count)
    except RuntimeError as error:
        raise ValueError(COLLINEAR_CLOUD) from error
    return _expand_laplacian(stiffness, mass, solved_rows, kept_indices, len(vertices))


def _has_area(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    sides = vertices[faces] - vertices[faces[:, [1, 2, 0]]]
    max_squared_lengths = np.square(sides).sum(axis=2).max(axis=1, initial=np.finfo(float).tiny)
    return 2 * compute_face_areas(vertices, faces) / max_squared_lengths > MIN_FACE_ASPECT


def _prepare_triangulation(points: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the points and the neighbour count with which `robust_laplacian` triangulates each neighbourhood well.

    On a lattice, where four points share a circle, it overestimates the area by a third unless the points are jittered.
    """
    from scipy.spatial import KDTree

    tree = KDTree(points)
    sample = points[:: len(points) // SAMPLE_SIZE + 1]
    neighbor_count = _select_neighbor_count(tree, sample)
    distances = tree.query(sample, min(5, len(points)))[0]
    has_tied_neighbors = np.isclose(distances[:, 1:-1], distances[:, 2:], rtol=1e-4, atol=0).any(axis=1)
    if has_tied_neighbors.mean() > 0.5:
        radii = tree.query(points, [neighbor_count + 1])[0]
        points = points + JITTER * radii * np.random.default_rng(0).normal(size=points.shape)
    return points, neighbor_count


def _select_neighbor_count(tree: "KDTree", sample: np.ndarray) -> int:
    """Return a count that spans more than one scan line. Otherwise `robust_laplacian` finds a tenth of the area."""

    def compute_collinear_fraction(neighbor_count: int) -> float:
        neighborhoods = tree.data[tree.query(sample, neighbor_count + 1)[1]]
        extents = np.linalg.svd(neighborhoods - neighborhoods.mean(axis=1, keepdims=True), compute_uv=False)
        return float((extents[:, 1] < MIN_NEIGHBORHOOD_ASPECT * extents[:, 0]).mean())

    default_count = min(NEIGHBOR_COUNTS[0], tree.n - 1)
    larger_counts = [count for count in NEIGHBOR_COUNTS[1:] if 4 * count <= tree.n]
    for count in (default_count, *larger_counts):
        if compute_collinear_fraction(count) <= 0.1:
            return count
    if compute_collinear_fraction(default_count) > 0.5:
        raise ValueError(COLLINEAR_CLOUD)
    return default_count


def _expand_laplacian(
    stiffness: Any, mass: Any, solved_rows: np.ndarray, vertex_indices: np.ndarray, vertex_count: int
) -> StiffnessAndMass:
    """Expand a Laplacian to all vertices. Each listed vertex takes its solved row, which duplicates share equally."""
    from scipy.sparse import csr_array

    weights = 1 / np.bincount(solved_rows)[solved_rows]
    expansion = csr_array((weights, (solved_rows, vertex_indices)), shape=(stiffness.shape[0], vertex_count))
    return csr_array(expansion.T @ stiffness @ expansion), expansion.T @ mass.diagonal()
