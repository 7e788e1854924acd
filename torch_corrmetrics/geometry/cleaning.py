"""Removing degenerate edges and faces for the geodesic solvers, without renumbering the vertices."""

import numpy as np

from torch_corrmetrics.geometry.connectivity import find_first_with_label, label_components
from torch_corrmetrics.geometry.mesh import Mesh

ZERO_LENGTH_FRACTION = 1e-12  # an edge this short, relative to the typical edge, has length 0 up to rounding


class CleanMesh:
    """The same surface, with edges of length 0 collapsed, and without collapsed or repeated faces.

    Attributes:
        representatives: for each vertex, the one that replaces it in the faces.
        component: each vertex's component. A vertex that is in no face has its own.
        component_vertices: each component's vertices, in ascending order.
    """

    def __init__(self, mesh: Mesh) -> None:
        self.vertices = mesh.vertices
        self.representatives = mesh.get_or_compute(merge_coincident_vertices)
        faces = remove_duplicate_faces(self.representatives[mesh.faces])
        self.faces = faces[~find_collapsed_faces(faces)]
        self.component = label_components(mesh.vertex_count, self.faces[:, 0].repeat(2), self.faces[:, 1:].ravel())
        self.component_vertices = _IndicesByLabel(self.component)
        self._component_faces = _IndicesByLabel(self.component[self.faces[:, 0]])

    def extract_component(self, component: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a component's vertices and faces as a separate mesh."""
        vertex_indices = self.component_vertices[component]
        faces = self.faces[self._component_faces[component]]
        return self.vertices[vertex_indices], np.searchsorted(vertex_indices, faces)


class _IndicesByLabel:
    """Maps a label to the indices that have it, in ascending order."""

    def __init__(self, labels: np.ndarray) -> None:
        self.indices = np.argsort(labels, kind="stable")
        self.offsets = np.concatenate([[0], np.bincount(labels).cumsum()])

    def __getitem__(self, label: int) -> np.ndarray:
        return self.indices[self.offsets[label] : self.offsets[label + 1]]


def compute_length_unit(mesh: Mesh) -> float:
    """Return a power of 2 near the median edge length. Unlike the shape's extent, it is robust to outliers."""
    lengths = mesh.graph.length[mesh.graph.length > 0]
    return 2.0 ** np.ceil(np.log2(np.median(lengths))) if len(lengths) else 1.0


def merge_coincident_vertices(mesh: Mesh) -> np.ndarray:
    """Return each vertex's representative after collapsing the edges of length 0, which include welded copies."""
    graph = mesh.graph
    is_collapsed = graph.length <= ZERO_LENGTH_FRACTION * mesh.get_or_compute(compute_length_unit)
    if not is_collapsed.any():
        return np.arange(mesh.vertex_count)
    labels = label_components(mesh.vertex_count, graph.tail[is_collapsed], graph.neighbor[is_collapsed])
    return find_first_with_label(labels)


def remove_duplicate_faces(faces: np.ndarray) -> np.ndarray:
    """Remove each face that has the same vertices as an earlier one."""
    corners = np.sort(faces, axis=1)
    order = np.lexsort((corners[:, 2], corners[:, 0] * (corners.max() + 1) + corners[:, 1]))
    is_duplicate = ~np.diff(corners[order], axis=0).any(axis=1)
    return np.delete(faces, order[1:][is_duplicate], axis=0)


def find_collapsed_faces(faces: np.ndarray) -> np.ndarray:
    """Return a mask of the faces that repeat a vertex."""
    return (faces == faces[:, [1, 2, 0]]).any(axis=1)
