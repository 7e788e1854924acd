"""Reading mesh files. Vertices are never merged, split or reordered, because maps refer to them by index."""

from pathlib import Path

import numpy as np

from torch_corrmetrics.io.errors import translate_read_errors
from torch_corrmetrics.io.mat_meshes import read_mat_mesh
from torch_corrmetrics.io.paths import PathLike, split_file_key
from torch_corrmetrics.io.ply import parse_ply
from torch_corrmetrics.io.polygons import PolygonMesh, triangulate
from torch_corrmetrics.io.text import read_bytes
from torch_corrmetrics.io.text_meshes import parse_obj, parse_off

MESH_PARSERS = {".off": parse_off, ".obj": parse_obj, ".ply": parse_ply}
MESH_SUFFIXES = (*MESH_PARSERS, ".mat")


def read_mesh(path: PathLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the vertices `[n, 3]` and the triangles `[m, 3]`. A point cloud has no triangles."""
    file, key = split_file_key(path)
    with translate_read_errors(file):
        mesh = _read_polygon_mesh(file, key)
        _check_mesh(mesh)
        return mesh.vertices, triangulate(mesh)


def _read_polygon_mesh(file: Path, key: str | None) -> PolygonMesh:
    suffix = file.suffix.lower()
    if suffix not in MESH_SUFFIXES:
        raise ValueError(
            f"the format {suffix or 'of a file with no extension'} is not supported for meshes. "
            f"Save it as one of {', '.join(MESH_SUFFIXES)}, keeping the vertex order"
        )
    if suffix == ".mat":
        return read_mat_mesh(file, key)
    if key is not None:
        raise ValueError(f"it contains one unnamed mesh, so it has no {key!r}")
    return MESH_PARSERS[suffix](read_bytes(file))


def _check_mesh(mesh: PolygonMesh) -> None:
    vertices, face_sizes, corners = mesh
    if not len(vertices):
        raise ValueError("it contains no vertices")
    is_finite = np.isfinite(vertices).all(axis=1)
    if not is_finite.all():
        vertex_index = is_finite.argmin()
        raise ValueError(f"vertex {vertex_index} is {vertices[vertex_index].tolist()}, but must be finite")
    if (face_sizes < 3).any():
        face_index = (face_sizes < 3).argmax()
        raise ValueError(f"face {face_index} has {face_sizes[face_index]} corners, but needs at least 3")
    is_out_of_range = (corners < 0) | (corners >= len(vertices))
    if is_out_of_range.any():
        corner_index = is_out_of_range.argmax()
        face_index = np.searchsorted(face_sizes.cumsum(), corner_index, side="right")
        hint = " The faces look 1-based" if corners.min() == 1 and corners.max() == len(vertices) else ""
        raise ValueError(
            f"face {face_index} has the vertex index {corners[corner_index]} (0-based), "
            f"which is out of range for {len(vertices)} vertices.{hint}"
        )
