"""Meshes of any size, as `(vertices, faces)`, for the benchmarks and the tests."""

import numpy as np
from scipy.sparse import csr_array
from scipy.spatial import ConvexHull

type Mesh = tuple[np.ndarray, np.ndarray]


def make_grid_faces(rows: int, columns: int, wrap_rows: bool = False, wrap_columns: bool = False) -> np.ndarray:
    """Return two triangles for each cell of a grid of vertices."""
    indices = np.arange(rows * columns).reshape(rows, columns)
    indices = np.pad(indices, ((0, int(wrap_rows)), (0, int(wrap_columns))), "wrap")
    top_left = indices[:-1, :-1].ravel()
    bottom_left = indices[1:, :-1].ravel()
    bottom_right = indices[1:, 1:].ravel()
    top_right = indices[:-1, 1:].ravel()
    lower_faces = np.stack([top_left, bottom_left, bottom_right], axis=1)
    upper_faces = np.stack([top_left, bottom_right, top_right], axis=1)
    return np.concatenate([lower_faces, upper_faces])


def make_sheet(rows: int, columns: int, width: float = 1.0, bumps: float = 0.0) -> Mesh:
    """Return a grid with cells of 1 by `width`. Without bumps it is flat, so its exact geodesics are straight lines."""
    x, y = np.divmod(np.arange(rows * columns, dtype=float), columns)
    z = bumps * rows * np.sin(9 * x / rows) * np.cos(7 * y / columns)
    return np.stack([x, width * y, z], axis=1), make_grid_faces(rows, columns)


def make_torus(rows: int, columns: int) -> Mesh:
    """Return a torus with the radii 2 and 1."""
    u, v = 2 * np.pi * np.array(np.divmod(np.arange(rows * columns), columns)) / [[rows], [columns]]
    vertices = np.stack([(2 + np.cos(v)) * np.cos(u), (2 + np.cos(v)) * np.sin(u), np.sin(v)], axis=1)
    return vertices, make_grid_faces(rows, columns, wrap_rows=True, wrap_columns=True)


def make_globe(rows: int, columns: int) -> Mesh:
    """Return a sphere of parallels and meridians, where every vertex is an end of a longest path."""
    grid_size = rows * columns
    row, column = np.divmod(np.arange(grid_size), columns)
    polar = np.pi * (row + 1) / (rows + 1)
    azimuth = 2 * np.pi * column / columns
    vertices = np.stack([np.sin(polar) * np.cos(azimuth), np.sin(polar) * np.sin(azimuth), np.cos(polar)], axis=1)
    ring = np.arange(columns)
    caps = [
        np.stack([np.full(columns, pole), offset + ring, offset + np.roll(ring, 1)], axis=1)
        for pole, offset in ((grid_size, 0), (grid_size + 1, grid_size - columns))
    ]
    faces = np.vstack([make_grid_faces(rows, columns, wrap_columns=True), *caps])
    return np.vstack([vertices, [0, 0, 1], [0, 0, -1]]), faces


def make_sphere(vertex_count: int, seed: int = 0) -> Mesh:
    """Return a unit sphere of random points, in random order."""
    points = np.random.default_rng(seed).normal(size=(vertex_count, 3))
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    return points, ConvexHull(points).simplices.astype(np.int64)


def join_meshes(*meshes: Mesh) -> Mesh:
    """Return one mesh whose components are the given meshes, side by side."""
    offsets = np.cumsum([0] + [len(vertices) for vertices, _ in meshes[:-1]])
    vertices = np.vstack([vertices + 10 * index for index, (vertices, _) in enumerate(meshes)])
    faces = np.vstack([faces + offset for (_, faces), offset in zip(meshes, offsets, strict=True)])
    return vertices, faces


def build_edge_matrix(vertices: np.ndarray, faces: np.ndarray) -> csr_array:
    """Return the edge lengths, for `scipy.sparse.csgraph`."""
    vertex_count = len(vertices)
    edges = faces[:, [0, 1, 1, 2, 2, 0, 1, 0, 2, 1, 0, 2]].reshape(-1, 2)
    sources, targets = np.divmod(np.unique(edges[:, 0] * vertex_count + edges[:, 1]), vertex_count)
    lengths = np.linalg.norm(vertices[sources] - vertices[targets], axis=1)
    return csr_array((lengths, (sources, targets)), shape=(vertex_count, vertex_count))
