"""Meshes in MATLAB files, in the layouts of TOSCA, SHREC and FMNet."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from torch_corrmetrics.io.archives import open_mat
from torch_corrmetrics.io.polygons import PolygonMesh


def read_mat_mesh(file: Path, struct_name: str | None) -> PolygonMesh:
    """Read `TRIV` with `VERT`, or with `X`, `Y` and `Z`.

    They are fields of `struct_name` if it is given; otherwise top-level variables, or fields of the only such struct.
    """
    names, load_variable = open_mat(file)
    if struct_name is None and "TRIV" not in names:
        mesh_names = [name for name in names if _load_field(load_variable, name, "TRIV") is not None]
        if len(mesh_names) > 1:
            raise ValueError(
                f"it contains {len(mesh_names)} meshes. Select one as {file.name}:NAME, among: {', '.join(mesh_names)}"
            )
        struct_name = mesh_names[0] if mesh_names else None
    if struct_name is not None and struct_name not in names:
        raise ValueError(f"it has no struct {struct_name!r}, only: {', '.join(names)}")

    def load_array(name: str) -> Any:
        if struct_name is not None:
            return _load_field(load_variable, struct_name, name)
        return load_variable(name) if name in names else None

    faces = load_array("TRIV")
    vertices = load_array("VERT")
    if vertices is None:
        coordinates = [load_array(axis) for axis in "XYZ"]
        if all(values is not None for values in coordinates):
            vertices = np.stack([np.ravel(values) for values in coordinates], axis=1)
    if faces is None or vertices is None:
        raise ValueError(
            f"expected TRIV with VERT or with X, Y and Z, as variables or in a struct, but got: {', '.join(names)}"
        )
    corners = _convert_to_three_columns("TRIV", faces).ravel()
    invalid_corners = corners[(corners < 1) | (corners != corners.round())]
    if len(invalid_corners):
        raise ValueError(f"TRIV contains {invalid_corners[0]:g}, but MATLAB indices are 1-based integers")
    face_sizes = np.full(len(corners) // 3, 3)
    return PolygonMesh(_convert_to_three_columns("VERT", vertices), face_sizes, corners.astype(np.int64) - 1)


def _load_field(load_variable: Callable[[str], Any], struct_name: str, field_name: str) -> Any:
    """Return the field, or None if the variable is not a struct with that field."""
    try:
        record = load_variable(struct_name)
    except ValueError:  # version 7.3 stores a struct as a group, whose fields are loaded separately
        try:
            return load_variable(f"{struct_name}/{field_name}")
        except KeyError:
            return None
    if field_name not in (record.dtype.names or ()):
        return None
    if record.size != 1:
        raise ValueError(f"{struct_name} is an array of {record.size} structs. Save each mesh separately")
    return record[field_name].item()


def _convert_to_three_columns(name: str, array: Any) -> np.ndarray:
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "iuf" or array.ndim != 2 or 3 not in array.shape:
        raise ValueError(f"{name} must be a numeric matrix with 3 columns, but has the shape {list(array.shape)}")
    return (array if array.shape[1] == 3 else array.T).astype(np.float64)
