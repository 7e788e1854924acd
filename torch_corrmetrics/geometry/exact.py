"""Exact geodesics: the shortest paths across the faces, also on a non-manifold mesh."""

from typing import override

import numpy as np
from torch import Tensor

from torch_corrmetrics._engine import paths
from torch_corrmetrics.geometry.cleaning import (
    compute_length_unit,
    find_collapsed_faces,
    merge_coincident_vertices,
    remove_duplicate_faces,
)
from torch_corrmetrics.geometry.connectivity import label_components
from torch_corrmetrics.geometry.mesh import Mesh
from torch_corrmetrics.geometry.surface import FaceSurface, has_few_targets, to_numpy

MIN_SADDLE_ANGLE = 2 * np.pi + 1e-9  # the sum of the angles around a saddle vertex
MAX_SLIVER_ANGLE = 1e-4
# The corners at the two ends of the side opposite each corner.
TAIL_CORNERS = [1, 0, 0]
HEAD_CORNERS = [2, 2, 1]
MAX_TARGET_FRACTION = 1 / 16  # a source with more of the vertices as targets gets its whole row at once


class ExactSurface(FaceSurface):
    """Searches each pair on its own, until a source's searches have cost as much as its whole row."""

    @override
    def _compute_pairs(self, sources: Tensor, targets: Tensor) -> Tensor:
        if has_few_targets(to_numpy(sources), to_numpy(targets)):
            return super()._compute_pairs(targets, sources)
        return super()._compute_pairs(sources, targets)

    @override
    def _solve_pairs(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        representatives = self.mesh.get_or_compute(merge_coincident_vertices)
        sources = representatives[sources]
        targets = representatives[targets]
        component = self.mesh.graph.component
        distances = np.select([sources == targets, component[sources] != component[targets]], [0.0, np.inf], np.nan)
        pairs = np.flatnonzero(np.isnan(distances))
        target_counts = np.bincount(sources[pairs])[sources[pairs]]
        pairs = pairs[target_counts <= max(MAX_TARGET_FRACTION * self.mesh.vertex_count, 4)]
        pairs = pairs[np.argsort(sources[pairs], kind="stable")]
        tables = self.mesh.get_or_compute(_build_tables)
        distances[pairs] = paths.compute_exact_pairs(tables, sources[pairs], targets[pairs], self.context)
        return distances * self.mesh.get_or_compute(compute_length_unit)

    @override
    def _solve_rows(self, sources: np.ndarray) -> np.ndarray:
        representatives = self.mesh.get_or_compute(merge_coincident_vertices)
        rows = paths.compute_exact_rows(self.mesh.get_or_compute(_build_tables), representatives[sources], self.context)
        return rows.take(representatives, axis=1) * self.mesh.get_or_compute(compute_length_unit)

    @override
    def _compute_diameter(self) -> float:
        def create_row_function(vertices: np.ndarray) -> paths.DistanceRowsFunction:
            def compute_rows(sources: np.ndarray) -> np.ndarray:
                # A solved row spans all components, so only one block of them is in memory at a time.
                blocks = self._iterate_row_blocks(len(sources))
                return np.concatenate([self._solve_rows(vertices[sources[block]])[:, vertices] for block in blocks])

            return compute_rows

        return paths.compute_diameter(self.mesh.graph, create_row_function)


def _build_tables(mesh: Mesh) -> paths.TriangleTables:
    vertex_count = mesh.vertex_count
    points = mesh.vertices / mesh.get_or_compute(compute_length_unit)  # keeps fourth powers of lengths in range
    faces = np.sort(remove_duplicate_faces(mesh.get_or_compute(merge_coincident_vertices)[mesh.faces]), axis=1)
    corner_vertices = faces.ravel()
    corners = np.arange(faces.size).reshape(-1, 3)
    tail_corners = corners[:, TAIL_CORNERS].ravel()
    head_corners = corners[:, HEAD_CORNERS].ravel()
    # A face that repeats a vertex is only an edge, which no path crosses. Its sides get unique negative keys.
    edge_keys = corner_vertices[tail_corners] * vertex_count + corner_vertices[head_corners]
    edge_keys = np.where(find_collapsed_faces(faces).repeat(3), ~corners.ravel(), edge_keys)
    side_edges, next_sides = _link_equal_keys(edge_keys)

    # Paths turn at saddles, at boundaries, at non-manifold edges and vertices, and at slivers, where rounding decides
    # on which side of the vertex a path passes.
    angles = _compute_corner_angles(points, faces).ravel()
    is_turning_vertex = np.bincount(corner_vertices, angles, vertex_count) > MIN_SADDLE_ANGLE
    is_turning_vertex[faces[np.flatnonzero(angles < MAX_SLIVER_ANGLE) // 3]] = True
    is_irregular_side = np.bincount(side_edges)[side_edges] != 2
    is_turning_vertex[corner_vertices[tail_corners[is_irregular_side]]] = True
    is_turning_vertex[corner_vertices[head_corners[is_irregular_side]]] = True
    end_corners = np.stack([tail_corners, head_corners])
    corner_fans = label_components(faces.size, end_corners.ravel(), end_corners[:, next_sides].ravel())
    fan_vertices = np.empty(corner_fans.max() + 1, np.int64)
    fan_vertices[corner_fans] = corner_vertices
    is_turning_vertex |= np.bincount(fan_vertices, minlength=vertex_count) > 1

    return paths.TriangleTables(
        points=points,
        corner_vertices=corner_vertices,
        next_sides=next_sides,
        side_edges=side_edges,
        corner_offsets=np.concatenate([[0], np.bincount(corner_vertices, minlength=vertex_count).cumsum()]),
        vertex_corners=np.argsort(corner_vertices),
        is_turning_vertex=is_turning_vertex,
    )


def _link_equal_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return for each item the index of its distinct key, and the next item with that key, cyclically."""
    order = np.argsort(keys)
    is_first = np.concatenate([[True], np.diff(keys[order]) != 0])
    sorted_successors = np.roll(order, -1)
    sorted_successors[np.roll(is_first, -1)] = order[is_first]
    key_indices = np.empty_like(order)
    key_indices[order] = is_first.cumsum() - 1
    successors = np.empty_like(order)
    successors[order] = sorted_successors
    return key_indices, successors


def _compute_corner_angles(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Return the `[m, 3]` angles at the corners."""
    corners = vertices[faces]
    outgoing = np.roll(corners, -1, axis=1) - corners
    dot_products = -np.einsum("fcx,fcx->fc", outgoing, np.roll(outgoing, 1, axis=1))
    double_areas = np.linalg.norm(np.cross(outgoing[:, 0], outgoing[:, 1]), axis=1, keepdims=True)
    return np.arctan2(double_areas, dot_products)
