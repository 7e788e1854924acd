"""Geodesics by potpourri3d's heat method.

The library crashes or returns wrong values on a degenerate mesh. It therefore gets one cleaned component at a time, and
its results are rejected where they are too short.
"""

from collections.abc import Callable
from typing import NamedTuple, override

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._extras import import_optional
from torch_corrmetrics.geometry.cleaning import CleanMesh
from torch_corrmetrics.geometry.laplacians import compute_face_areas
from torch_corrmetrics.geometry.mesh import Mesh
from torch_corrmetrics.geometry.surface import FaceSurface, to_numpy

MAX_DIAMETER_VERTEX_COUNT = 50_000
SOLVER_BYTES_PER_FACE = 2300  # measured: 1,400 to 2,100 on meshes of up to 160,000 faces
MIN_CHECKED_FACE_COUNT = 16  # with fewer faces, the discretisation error alone fails the checks
# On real meshes the heat method gives about 0.95 for these two.
MIN_MEAN_SLOPE = 0.8
MIN_FARTHEST_RATIO = 0.9
MIN_LENGTH_RATIO = 0.7  # to the straight lines; over single edges, real meshes give about 0.9
SAMPLE_SIZE = 32


class HeatSurface(FaceSurface):
    """The heat method, at potpourri3d's defaults."""

    @override
    def distance(self, sources: Tensor, targets: Tensor) -> Tensor:
        distances = super().distance(sources, targets)
        self._check_distances(to_numpy(sources), to_numpy(targets), to_numpy(distances))
        return distances

    @override
    def rows(self, sources: Tensor) -> Tensor:
        rows = super().rows(sources)
        if len(sources) == 0:
            return rows
        # The method fails over short distances, which the sum of a whole row would hide.
        row_indices = np.arange(len(sources))[:: len(sources) // SAMPLE_SIZE + 1]
        sample = to_numpy(sources)[row_indices]
        nearest = np.stack([np.argsort(self._compute_straight_row(source))[:SAMPLE_SIZE] for source in sample])
        distances = rows[self._to_tensor(row_indices[:, None]), self._to_tensor(nearest)]
        self._check_distances(sample.repeat(nearest.shape[1]), nearest.ravel(), to_numpy(distances).ravel())
        return rows

    @override
    def _solve_rows(self, sources: np.ndarray) -> np.ndarray:
        clean_mesh = self.mesh.get_or_compute(CleanMesh)
        rows = np.full((len(sources), self.mesh.vertex_count), np.inf)
        for row, source in zip(rows, clean_mesh.representatives[sources], strict=True):
            component = int(clean_mesh.component[source])
            vertex_indices = clean_mesh.component_vertices[component]
            row[source] = 0
            if len(vertex_indices) > 1:
                solver = self.mesh.get_or_compute(_create_solver, component)
                row[vertex_indices] = np.maximum(solver.solve(int(np.searchsorted(vertex_indices, source))), 0)
            row[:] = row[clean_mesh.representatives]
        return rows

    @override
    def _solve_pairs(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.where(sources == targets, 0.0, np.nan)

    @override
    def _compute_diameter(self) -> float:
        # Heat distances violate the triangle inequality, so no bound can skip a row.
        if self.mesh.vertex_count > MAX_DIAMETER_VERTEX_COUNT:
            raise ValueError(
                f"The diameter under geodesics='heat' takes a solve from every vertex, so it is limited to "
                f"{MAX_DIAMETER_VERTEX_COUNT:,} vertices; this shape has {self.mesh.vertex_count:,}. "
                "Use normalize='sqrt_area', or geodesics='dijkstra'."
            )
        sources = torch.arange(self.mesh.vertex_count, device=self.device)
        blocks = self._iterate_row_blocks(len(sources))
        return max(self._compute_rows(sources[block]).nan_to_num_(posinf=0).max().item() for block in blocks)

    def _check_distances(self, sources: np.ndarray, targets: np.ndarray, distances: np.ndarray) -> None:
        """Raise if the distances are far below the straight-line distances, as they are across stretched faces."""
        straight_distances = np.where(distances < np.inf, self.mesh.compute_straight_distances(sources, targets), 0)
        if not _are_too_short(distances, straight_distances):
            return
        is_nonzero = straight_distances > 0
        # On a good mesh too, one close pair in twenty is too short. So a few sources are not enough evidence.
        has_few_sources = len(np.unique(sources[is_nonzero])) < SAMPLE_SIZE
        if has_few_sources and not self._is_length_underestimated(straight_distances[is_nonzero].mean()):
            return
        raise ValueError(
            f"geodesics='heat' fails on this mesh: its distances add up to under {MIN_LENGTH_RATIO} of the straight "
            "lines, as happens on stretched faces. Use geodesics='dijkstra' or 'exact'."
        )

    def _is_length_underestimated(self, length: float) -> bool:
        """Return whether pairs at about this straight-line distance are too short all over the mesh."""
        sources = np.arange(self.mesh.vertex_count)[:: self.mesh.vertex_count // SAMPLE_SIZE + 1]
        straight_rows = map(self._compute_straight_row, sources)
        targets = np.array([np.where(row > 0, abs(row - length), np.inf).argmin() for row in straight_rows])
        distances = to_numpy(self._compute_pairs(self._to_tensor(sources), self._to_tensor(targets)))
        return _are_too_short(distances, self.mesh.compute_straight_distances(sources, targets))

    def _compute_straight_row(self, source: int) -> np.ndarray:
        return np.linalg.norm(self.mesh.vertices - self.mesh.vertices[source], axis=1)


class _HeatSolver(NamedTuple):
    solve: Callable[[int], np.ndarray]
    nbytes: int


def _create_solver(mesh: Mesh, component: int) -> _HeatSolver:
    vertices, faces = mesh.get_or_compute(CleanMesh).extract_component(component)
    library_solver = import_optional("potpourri3d", "mesh").MeshHeatMethodDistanceSolver(vertices, faces)
    solver = _HeatSolver(library_solver.compute_distance, 2**16 + SOLVER_BYTES_PER_FACE * len(faces))
    if len(faces) >= MIN_CHECKED_FACE_COUNT:
        _check_solver(solver, vertices, faces)
    return solver


def _check_solver(solver: _HeatSolver, vertices: np.ndarray, faces: np.ndarray) -> None:
    """Raise if the distances stop growing. The heat underflows after about 400 edges, and sooner on a thin strip."""
    opposite_sides = vertices[faces[:, [2, 0, 1]]] - vertices[faces[:, [1, 2, 0]]]
    areas = compute_face_areas(vertices, faces)
    distances = np.linalg.norm(vertices - vertices[0], axis=1)
    for _ in range(2):  # from two vertices that are far apart
        source = int(distances.argmax())
        distances = solver.solve(source)
        area_weighted_slopes = np.linalg.norm(np.einsum("fc,fcx->fx", distances[faces], opposite_sides), axis=1) / 2
        straight_distances = np.linalg.norm(vertices - vertices[source], axis=1)
        has_slope = np.minimum(area_weighted_slopes, areas).sum() >= MIN_MEAN_SLOPE * areas.sum()
        reaches_farthest = distances[straight_distances.argmax()] >= MIN_FARTHEST_RATIO * straight_distances.max()
        if not (has_slope and reaches_farthest):
            raise ValueError(
                "geodesics='heat' fails on this mesh: its distances are far below the true ones. The heat method fails "
                "on thin strips, and on meshes that are over about 400 edges across. "
                "Use geodesics='dijkstra' or 'exact'."
            )


def _are_too_short(distances: np.ndarray, straight_distances: np.ndarray) -> bool:
    is_finite = distances < np.inf
    return distances[is_finite].sum() < MIN_LENGTH_RATIO * straight_distances[is_finite].sum()
