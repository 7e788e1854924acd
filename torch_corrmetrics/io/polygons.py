"""Triangulation of polygon meshes."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

RELATIVE_AREA_TOLERANCE = 1e-12


class PolygonMesh(NamedTuple):
    """A mesh as a file stores it."""

    vertices: np.ndarray  # [n, 3]
    face_sizes: np.ndarray  # [m], the corner count of each face
    corners: np.ndarray  # the concatenated vertex indices of all faces


def triangulate(mesh: PolygonMesh) -> np.ndarray:
    """Return `[t, 3]` triangles: a fan from each face's first corner, or ear clipping where the fan would fold over."""
    vertices, face_sizes, corners = mesh
    if (face_sizes == 3).all():
        return corners.reshape(-1, 3)
    triangle_counts = face_sizes - 2
    corner_offsets = face_sizes.cumsum() - face_sizes
    triangle_offsets = triangle_counts.cumsum() - triangle_counts
    face_indices = np.repeat(np.arange(len(face_sizes)), triangle_counts)  # of each triangle
    first_corners = corner_offsets[face_indices]
    second_corners = first_corners + np.arange(len(face_indices)) - triangle_offsets[face_indices] + 1
    triangles = corners[np.stack([first_corners, second_corners, second_corners + 1], axis=1)]

    a, b, c = vertices[triangles.T]
    triangle_normals = np.cross(b - a, c - a)
    face_normals = np.add.reduceat(triangle_normals, triangle_offsets)
    is_flipped = np.einsum("tx,tx->t", triangle_normals, face_normals[face_indices]) <= 0
    for face_index in np.unique(face_indices[is_flipped & (face_sizes[face_indices] > 3)]):
        face = corners[corner_offsets[face_index] :][: face_sizes[face_index]]
        local_triangles = _EarClipper(vertices[face], face_normals[face_index]).clip_all()
        triangles[triangle_offsets[face_index] :][: triangle_counts[face_index]] = face[local_triangles]
    return triangles


class _EarClipper:
    """Ear clipping of one polygon, projected along the axis nearest to its normal.

    2-D points are complex numbers, and the remaining corners form a doubly linked list. The polygon may touch itself,
    as one with a bridge to a hole does.
    """

    def __init__(self, points: np.ndarray, normal: np.ndarray) -> None:
        axis = np.abs(normal).argmax()
        corner_count = len(points)
        # The sign makes the polygon counter-clockwise.
        projected = points[:, (axis + 1) % 3] + 1j * np.sign(normal[axis]) * points[:, (axis + 2) % 3]
        self.points = projected.tolist()
        # The distinct positions, sorted by x, and the number of remaining corners at each.
        self.positions, position_indices, self.corner_counts = np.unique(
            projected, return_inverse=True, return_counts=True
        )
        self.position_indices = position_indices.tolist()
        self.y_order = np.argsort(self.positions.imag)
        self.sorted_x = self.positions.real.copy()
        self.sorted_y = self.positions.imag[self.y_order]
        self.previous = {corner: (corner - 1) % corner_count for corner in range(corner_count)}
        self.next = {corner: (corner + 1) % corner_count for corner in range(corner_count)}

    def clip_all(self) -> list[tuple[int, int, int]]:
        """Return the triangles. A clip affects only its two neighbours, so each corner is tested O(1) times."""
        triangles: list[tuple[int, int, int]] = []
        queue: deque[int] = deque()
        is_self_intersecting = False
        count_before_pass = 0
        while len(self.next) > 2:
            if not queue:
                remaining_corners = list(self.next)
                is_self_intersecting = len(remaining_corners) == count_before_pass  # the last pass found no ear
                count_before_pass = len(remaining_corners)
                queue = deque(remaining_corners[1::2] + remaining_corners[::2])
            tip = queue.popleft()
            if tip not in self.next or not (is_self_intersecting or self._is_ear(tip)):
                continue
            previous_corner = self.previous.pop(tip)
            next_corner = self.next.pop(tip)
            self.next[previous_corner] = next_corner
            self.previous[next_corner] = previous_corner
            self.corner_counts[self.position_indices[tip]] -= 1
            triangles.append((previous_corner, tip, next_corner))
            for corner in (previous_corner, next_corner):
                if self._is_spike(corner):  # clip it first, because its edges would pass the ear test of a neighbour
                    queue.appendleft(corner)
                else:
                    queue.append(corner)
        return triangles

    def _get_triangle(self, tip: int) -> tuple[complex, complex, complex]:
        return self.points[self.previous[tip]], self.points[tip], self.points[self.next[tip]]

    def _is_spike(self, tip: int) -> bool:
        """Whether an edge at `tip` has length 0, or the boundary reverses its direction there."""
        a, b, c = self._get_triangle(tip)
        is_collinear = abs(_compute_orientation(a, b, c)) <= _compute_tolerance(a, b, c)
        return is_collinear and ((b - a).conjugate() * (c - b)).real <= 0

    def _is_ear(self, tip: int) -> bool:
        """Whether `tip` is convex, and its triangle contains no other remaining corner."""
        a, b, c = self._get_triangle(tip)
        tolerance = _compute_tolerance(a, b, c)
        if _compute_orientation(a, b, c) <= tolerance:
            return self._is_spike(tip)
        # Test only the positions within the triangle's x range or y range, whichever has fewer.
        x_range = _find_range(self.sorted_x, a.real, b.real, c.real)
        y_range = _find_range(self.sorted_y, a.imag, b.imag, c.imag)
        candidates = x_range if x_range.stop - x_range.start < y_range.stop - y_range.start else self.y_order[y_range]
        points = self.positions[candidates][self.corner_counts[candidates] > 0]
        orientations = [_compute_orientation(start, end, points) for start, end in ((a, b), (b, c), (c, a))]
        interior_points = points[np.minimum.reduce(orientations) >= -tolerance]
        return bool(((interior_points == a) | (interior_points == b) | (interior_points == c)).all())


def _compute_orientation(a: complex, b: complex, c: Any) -> Any:
    """Return twice the signed area of the triangle: positive if `c` is to the left of the line from `a` to `b`."""
    return (b.real - a.real) * (c.imag - a.imag) - (b.imag - a.imag) * (c.real - a.real)


def _compute_tolerance(a: complex, b: complex, c: complex) -> float:
    """Return the orientation below which the three points count as collinear."""
    return RELATIVE_AREA_TOLERANCE * (abs(b - a) + abs(c - b)) ** 2


def _find_range(sorted_values: np.ndarray, *bounds: float) -> slice:
    return slice(sorted_values.searchsorted(min(bounds)), sorted_values.searchsorted(max(bounds), "right"))
