"""Writes a texture transfer as files that mesh viewers and renderers open."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from torch_corrmetrics._extras import import_optional
from torch_corrmetrics._metric.inputs import CPU
from torch_corrmetrics._metric.torch_modes import disable_torch_modes
from torch_corrmetrics.geometry import Shape, as_shape
from torch_corrmetrics.io.paths import PathLike
from torch_corrmetrics.io.writing import replace_atomically
from torch_corrmetrics.plot.colorings import DEFAULT_SQUARE_COUNT, Checkerboard
from torch_corrmetrics.plot.map_inputs import Map, validate_maps
from torch_corrmetrics.plot.render import get_vertices
from torch_corrmetrics.plot.style import MISSING_COLOR

FILE_COMMENT = "torch-corrmetrics texture transfer"  # identifies the files that a later export may replace
TEXTURE_FILE_NAME = "checkerboard.png"
MATERIALS = f"""\
# {FILE_COMMENT}
newmtl checkerboard
Kd 1 1 1
Ks 0 0 0
map_Kd {TEXTURE_FILE_NAME}

newmtl unmatched
Kd {" ".join(map(str, MISSING_COLOR))}
Ks 0 0 0
"""
PLY_HEADER = f"""\
ply
format ascii 1.0
comment {FILE_COMMENT}
element vertex {{vertex_count}}
property double x
property double y
property double z
property uchar red
property uchar green
property uchar blue
end_header
"""


@disable_torch_modes
def export_texture_transfer(
    maps: Mapping[str, Map],
    shape_a: Any,
    shape_b: Any,
    output_directory: PathLike,
    *,
    n_squares: int = DEFAULT_SQUARE_COUNT,
) -> list[Path]:
    """Write A, and B once for each method, with the checkerboard of `texture_transfer`.

    Meshes become `A.obj` and `B_<name>.obj`, each with an MTL file that refers to `checkerboard.png`. A point cloud
    becomes a PLY file with vertex colours. The vertices keep their coordinates and order.

    Args:
        maps: each method's map, by name, as for `compare_maps`. In a file name, every character other than letters,
            digits and `.+-` becomes `_`.
        shape_a: a `Shape`, or any other form of a shape that the metrics take.
        shape_b: the same for B.
        output_directory: the directory to write to. It is created if necessary.
        n_squares: the number of squares along the widest axis of A, at most 128.

    Returns:
        The paths that were written: A, each B, the MTL files, and the texture if either shape is a mesh.

    Raises:
        FileExistsError: if an OBJ, MTL or PLY file exists and is not from an earlier export. Nothing is written.
    """
    image_module = import_optional("matplotlib.image", "plot")
    shape_a = as_shape("shape_a", shape_a, CPU)
    shape_b = as_shape("shape_b", shape_b, CPU)
    predictions = validate_maps(maps, shape_a, shape_b)
    texture = Checkerboard(get_vertices(shape_a), n_squares)
    paths = get_export_paths(predictions, shape_a, shape_b, output_directory)
    path_a, *paths_b = paths[: 1 + len(predictions)]
    texture_path = Path(output_directory, TEXTURE_FILE_NAME)
    for path in paths:
        if path != texture_path:
            _check_replaceable(path)

    Path(output_directory).mkdir(parents=True, exist_ok=True)
    _write_shape(path_a, shape_a, get_vertices(shape_a), texture)
    for path, prediction in zip(paths_b, predictions.values(), strict=True):
        _write_shape(path, shape_b, prediction.points, texture)
    if texture_path in paths:
        with replace_atomically(texture_path) as temporary_path:
            image_module.imsave(temporary_path, texture.create_image(), origin="upper")
    return paths


def get_export_paths(
    method_names: Iterable[str], shape_a: Shape, shape_b: Shape, output_directory: PathLike
) -> list[Path]:
    """Return the paths that `export_texture_transfer` writes. Raise if two methods would share a file."""
    file_names = [f"A{_get_suffix(shape_a)}"]
    methods_by_file_name: dict[str, str] = {}
    for name in method_names:
        stem = "B" if name == "" else "B_" + re.sub(r"[^\w.+-]", "_", str(name))
        file_name = stem + _get_suffix(shape_b)
        other_name = methods_by_file_name.setdefault(file_name.casefold(), name)  # a file system may ignore case
        if other_name != name:
            raise ValueError(f"The methods {other_name!r} and {name!r} would both be written to {file_name}.")
        file_names.append(file_name)
    shape_paths = [Path(output_directory, file_name) for file_name in file_names]
    material_paths = [_get_material_path(path) for path in shape_paths if path.suffix == ".obj"]
    if not material_paths:
        return shape_paths
    return [*shape_paths, *material_paths, Path(output_directory, TEXTURE_FILE_NAME)]


def _get_material_path(obj_path: Path) -> Path:
    """Each OBJ file has its own MTL file, since F3D 1.3 ignores `mtllib` and looks for the same stem."""
    return obj_path.with_suffix(".mtl")


def _get_suffix(shape: Shape) -> str:
    return ".ply" if shape.faces is None else ".obj"


def _check_replaceable(path: Path) -> None:
    """Protect a user's own mesh that happens to be named like an output, such as `A.obj`."""
    if not path.exists():
        return
    with path.open("rb") as file:
        header = file.read(len(PLY_HEADER))
    if FILE_COMMENT.encode() not in header:
        raise FileExistsError(f"{path} exists, and is not an exported texture transfer. Use another output directory.")


def _write_shape(path: Path, shape: Shape, points_on_a: np.ndarray, texture: Checkerboard) -> None:
    uv = texture.project_points(points_on_a)
    with replace_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="\n") as file:
        if shape.faces is None:
            _write_ply(file, get_vertices(shape), texture.sample_colors(uv))
        else:
            _write_obj(file, get_vertices(shape), shape.faces.numpy(), uv, _get_material_path(path).name)
    if shape.faces is not None:
        with replace_atomically(_get_material_path(path)) as temporary_path:
            temporary_path.write_text(MATERIALS, encoding="utf-8")


def _write_ply(file: TextIO, vertices: np.ndarray, colors: np.ndarray) -> None:
    file.write(PLY_HEADER.format(vertex_count=len(vertices)))
    np.savetxt(file, np.column_stack([vertices, (255 * colors).round()]), fmt="%.17g %.17g %.17g %d %d %d")


def _write_obj(file: TextIO, vertices: np.ndarray, faces: np.ndarray, uv: np.ndarray, material_file_name: str) -> None:
    """Write a textured mesh. The faces with NaN among their texture coordinates come last, in a plain material."""
    file.write(f"# {FILE_COMMENT}\nmtllib {material_file_name}\n")
    np.savetxt(file, vertices, fmt="v %.17g %.17g %.17g")
    np.savetxt(file, np.nan_to_num(uv), fmt="vt %.7f %.7f")
    is_unmatched = np.isnan(uv[faces, 0]).any(axis=1)
    for material, material_faces in {"checkerboard": faces[~is_unmatched], "unmatched": faces[is_unmatched]}.items():
        if len(material_faces):
            file.write(f"usemtl {material}\n")
            np.savetxt(file, material_faces.repeat(2, axis=1) + 1, fmt="f %d/%d %d/%d %d/%d")
