"""Extracting the arrays from other libraries' mesh objects. None of those libraries is imported."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from torch_corrmetrics._metric.inputs import as_tensor

VERTEX_NAMES = ("vertices", "pos", "points")
BATCH_METHODS = ("verts_list", "points_list")  # PyTorch3D's
# An object that has one of these, and no supported connectivity, is refused rather than taken for a point cloud.
UNSUPPORTED_CONNECTIVITY = (
    *("cells", "polygons", "polys", "quads", "strips", "simplices", "elements", "tetra", "tetras", "tetrahedra"),
    *("tri", "tris", "triv", "TRIV", "f", "indices", "dimensions", "edges", "lines", "entities", "adj", "adj_t"),
)


@dataclass(frozen=True, eq=False)
class MeshParts:
    """One mesh's arrays, on their original device. Their values are not validated yet.

    Attributes:
        vertices: `[n, 3]` or `[n, 2]`.
        faces: `[m, 3]`, or None.
        edge_index: `[2, e]`, for a shape that has edges but no faces; else None.
    """

    vertices: Tensor
    faces: Any = None
    edge_index: Any = None

    @property
    def n_vertices(self) -> int:
        return len(self.vertices)


def is_mesh_object(value: Any) -> bool:
    """Return whether this is some library's mesh or point cloud, or a batch of them, rather than arrays."""
    if isinstance(value, Tensor | np.ndarray) or type(value) in (list, tuple):
        return False
    return any(hasattr(value, name) for name in VERTEX_NAMES + BATCH_METHODS)


def split_meshes(value: Any) -> list[MeshParts]:
    """Return the meshes in a mesh object or batch. This does not wait for the device, except for a PyG batch."""
    if hasattr(value, "to_data_list"):  # PyG joins the meshes of a batch into one
        return [parts for item in value.to_data_list() for parts in split_meshes(item)]
    if hasattr(value, "verts_list"):
        return list(map(MeshParts, value.verts_list(), value.faces_list()))
    if hasattr(value, "points_list"):
        return list(map(MeshParts, value.points_list()))
    if (name := _find_attribute(value, VERTEX_NAMES)) is None:
        raise ValueError(f"This {type(value).__name__} has no vertices.")
    vertex_arrays = _split_arrays("vertices", getattr(value, name))
    faces = _get_faces(value)
    if faces is None:
        edge_index = _get_edge_index(value)
        return [MeshParts(vertices, None, edge_index) for vertices in vertex_arrays]
    face_arrays = _split_arrays("faces", faces)
    if len(vertex_arrays) == 1:
        vertex_arrays *= len(face_arrays)
    if len(face_arrays) == 1:
        face_arrays *= len(vertex_arrays)
    if len(vertex_arrays) != len(face_arrays):
        raise ValueError(
            f"Batch size mismatch in the mesh object: {len(vertex_arrays)} vertex arrays and {len(face_arrays)} face "
            "arrays."
        )
    return list(map(MeshParts, vertex_arrays, face_arrays))


def _get_faces(value: Any) -> Any:
    if hasattr(value, "regular_faces"):  # PyVista, whose `faces` is a flat list with a count before each
        if _has_attribute(value, "strips") or (_has_attribute(value, "faces") and not value.is_all_triangles):
            raise ValueError("The mesh's cells are not all triangles: call `.triangulate()`, and remove any lines.")
        return value.regular_faces if _has_attribute(value, "faces") else None
    if name := _find_attribute(value, ("faces", "triangles")):
        return getattr(value, name)
    if _has_attribute(value, "face"):  # PyG has a column for each face
        return as_tensor("face", value.face).transpose(0, -1)
    if _has_attribute(value, "cells_dict") and set(value.cells_dict) - {"vertex", "line"} == {"triangle"}:  # meshio
        return value.cells_dict["triangle"]
    return None


def _get_edge_index(value: Any) -> Any:
    if _has_attribute(value, "edge_index"):
        return value.edge_index
    # The `.edges` of a `PointCloud`, such as geomfum's, come from a neighbour search and describe no surface.
    if any(base.__name__ == "PointCloud" for base in type(value).__mro__):
        return None
    if name := _find_attribute(value, UNSUPPORTED_CONNECTIVITY):
        raise ValueError(
            f"This {type(value).__name__} has `.{name}`, which cannot be read as triangles. "
            "Pass `(vertices, faces)` with `[m, 3]` faces, or the vertices alone if it is a point cloud."
        )
    return None


def _split_arrays(name: str, arrays: Any) -> list[Tensor]:
    """Convert one 2-D array, or a stack or list of them, to a list."""
    if isinstance(arrays, list | tuple) and as_tensor(name, arrays[0]).ndim == 2:
        return [as_tensor(name, array) for array in arrays]
    tensor = as_tensor(name, arrays)
    return list(tensor) if tensor.ndim == 3 else [tensor]


def _find_attribute(value: Any, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if _has_attribute(value, name)), None)


def _has_attribute(value: Any, name: str) -> bool:
    """Return whether the attribute exists and is neither None nor empty."""
    attribute = getattr(value, name, None)
    shape = getattr(attribute, "shape", None)
    if shape is not None:
        return 0 not in shape
    return attribute is not None and (not hasattr(attribute, "__len__") or len(attribute) > 0)
