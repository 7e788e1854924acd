"""Draws shaded meshes and point clouds on 2-D axes, in orthographic projection."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torch_corrmetrics._extras import import_optional
from torch_corrmetrics._metric.inputs import check_choice
from torch_corrmetrics._metric.plotting import as_numpy, escape_mathtext, get_or_create_axes
from torch_corrmetrics.geometry import Shape
from torch_corrmetrics.plot.colorings import Checkerboard
from torch_corrmetrics.plot.raster import rasterize
from torch_corrmetrics.plot.style import compute_marker_size

type View = tuple[float, float]  # azimuth and elevation, in degrees

LIGHT_DIRECTION = np.array([-0.35, 0.45, 0.82])  # towards a light at the viewer's upper left
AXIS_ORDERS = {"x": [2, 0, 1], "y": [0, 1, 2], "z": [1, 2, 0]}  # for each `up`: the axes to the right, up and forward
CAPTION_LINE_LENGTH = 16  # characters
# Lengths are in units of the largest extent of a shape.
MIN_PANEL_WIDTH = 0.4
PANEL_GAP = 0.08
PIXELS_PER_UNIT = 1000  # the resolution of a textured mesh
INCHES_PER_UNIT = 3.5  # the scale in a new figure


class Panel(NamedTuple):
    """One shape of a figure.

    Attributes:
        shape: a mesh or point cloud on the CPU.
        values: `[n, 3]` RGB colors of its vertices; or, with a `texture`, their `[n, 2]` texture coordinates.
        caption: the text under it.
        texture: the texture to sample.
    """

    shape: Shape
    values: np.ndarray
    caption: str = ""
    texture: Checkerboard | None = None


def get_vertices(shape: Shape) -> np.ndarray:
    """Return the vertices as float64 `[n, 3]`. A planar shape has z = 0."""
    return pad_to_3d(as_numpy("vertices", shape.vertices))


def pad_to_3d(points: np.ndarray) -> np.ndarray:
    """Return `[n, 2]` or `[n, 3]` points as `[n, 3]`."""
    return np.pad(points, ((0, 0), (0, 3 - points.shape[1])))


def create_camera(shapes: Sequence[Shape], view: View | None, up: str) -> np.ndarray:
    """Return the `[3, 3]` rotation whose rows point to the right, up and towards the viewer.

    The default view is from the front, the side or above, whichever shows the largest area of `shapes`. It is slightly
    oblique, which shows depth.
    """
    check_choice("up", up, AXIS_ORDERS)
    permutation = np.eye(3)[AXIS_ORDERS[up]]
    if view is None:
        width, height, depth = permutation @ sum(_normalize_vertices(shape).std(axis=0) for shape in shapes)
        areas = {(-20.0, 10.0): 2 * width * height, (-70.0, 10.0): 1.5 * depth * height, (-20.0, 60.0): width * depth}
        view = max(areas, key=areas.__getitem__)
    angles = np.radians(as_numpy("view", view))
    if angles.shape != (2,) or not np.isfinite(angles).all():
        raise ValueError(f"`view` must be a finite azimuth and elevation in degrees, but got {view!r}.")
    cos_azimuth, cos_elevation = np.cos(angles)
    sin_azimuth, sin_elevation = np.sin(angles)
    yaw = np.array([[cos_azimuth, 0, -sin_azimuth], [0, 1, 0], [sin_azimuth, 0, cos_azimuth]])
    pitch = np.array([[1, 0, 0], [0, cos_elevation, -sin_elevation], [0, sin_elevation, cos_elevation]])
    return pitch @ yaw @ permutation


def draw_panels(panels: Sequence[Panel], camera: np.ndarray, ax: Any) -> Any:
    """Draw the panels from left to right on `ax`, or on a new figure that is wide enough. Return the axes."""
    projections = [_normalize_vertices(panel.shape) @ camera.T for panel in panels]
    widths = np.array([max(np.ptp(points[:, 0]), MIN_PANEL_WIDTH) for points in projections])
    centers = (widths + PANEL_GAP).cumsum() - PANEL_GAP - widths / 2
    default_width, default_height = import_optional("matplotlib", "plot").rcParams["figure.figsize"]
    ax = get_or_create_axes(
        ax, figsize=(max(default_width, INCHES_PER_UNIT * (widths + PANEL_GAP).sum()), default_height)
    )

    for panel, points, center, width in zip(panels, projections, centers, widths, strict=True):
        points[:, 0] += center - (points[:, 0].min() + points[:, 0].max()) / 2
        if panel.shape.faces is None:
            _draw_cloud(ax, points, panel)
        elif panel.texture is None:
            _draw_colored_mesh(ax, points, panel.shape.faces.numpy(), panel.values)
        else:
            _draw_textured_mesh(ax, points, panel.shape.faces.numpy(), panel.values, panel.texture)
        ax.update_datalim([(center - width / 2, points[:, 1].min()), (center + width / 2, points[:, 1].max())])
    ax.use_sticky_edges = False  # an image would remove the margins
    ax.margins(0.02)
    ax.autoscale()
    ax.set_aspect("equal")
    ax.set_axis_off()
    _draw_captions(ax, [panel.caption for panel in panels], centers, widths)
    return ax


def _normalize_vertices(shape: Shape) -> np.ndarray:
    """Return the vertices, centered and scaled to fit the cube ±0.5."""
    vertices = get_vertices(shape)
    center = (vertices.min(axis=0) + vertices.max(axis=0)) / 2
    return (vertices - center) / (np.ptp(vertices, axis=0).max() or 1)


def _draw_cloud(ax: Any, points: np.ndarray, panel: Panel) -> None:
    colors = panel.values if panel.texture is None else panel.texture.sample_colors(panel.values)
    back_to_front = points[:, 2].argsort()
    x, y, _ = points[back_to_front].T
    ax.scatter(x, y, c=colors[back_to_front], s=compute_marker_size(len(points)), linewidths=0, rasterized=True)


def _draw_colored_mesh(ax: Any, points: np.ndarray, faces: np.ndarray, colors: np.ndarray) -> None:
    back_to_front = points[faces, 2].sum(axis=1).argsort()
    triangulation = import_optional("matplotlib.tri", "plot").Triangulation(*points[:, :2].T, faces[back_to_front])
    shaded_colors = colors * _compute_brightness(points, faces)[:, None]
    collections = import_optional("matplotlib.collections", "plot")
    ax.add_collection(collections.TriMesh(triangulation, facecolors=shaded_colors, rasterized=True), autolim=False)


def _draw_textured_mesh(ax: Any, points: np.ndarray, faces: np.ndarray, uv: np.ndarray, texture: Checkerboard) -> None:
    """Draw the mesh as an image. A face with NaN among its texture coordinates has the color of unmatched vertices."""
    origin = points.min(axis=0)
    pixel_points = (points - origin) * PIXELS_PER_UNIT
    width = math.floor(pixel_points[:, 0].max()) + 1
    height = math.floor(pixel_points[:, 1].max()) + 1
    attributes = rasterize(
        pixel_points, faces, np.column_stack([uv, _compute_brightness(points, faces)]), height, width
    )
    is_covered = np.isfinite(attributes[..., 2])
    fragments = attributes[is_covered]
    image = np.zeros((height, width, 4), np.uint8)
    image[is_covered, :3] = (255 * texture.sample_colors(fragments[:, :2]) * fragments[:, 2:]).round()
    image[is_covered, 3] = 255
    left, bottom, _ = origin
    extent = (left, left + width / PIXELS_PER_UNIT, bottom, bottom + height / PIXELS_PER_UNIT)
    ax.imshow(image, origin="lower", extent=extent)


def _compute_brightness(points: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Return the ambient plus diffuse lighting of each vertex, from 0.5 to 1."""
    corners = points[faces]
    face_normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    face_normals[face_normals[:, 2] < 0] *= -1  # towards the viewer, since files use either winding order
    normals = np.zeros_like(points)
    np.add.at(normals, faces, face_normals[:, None])
    norms = np.linalg.norm(normals, axis=1)
    diffuse = normals @ LIGHT_DIRECTION / np.where(norms > 0, norms, 1)
    return 0.5 + 0.5 * diffuse.clip(0, 1)


def _wrap_caption(caption: str) -> str:
    """Break lines after a separator where possible. Unlike `textwrap`, this also breaks at `_` and `/`."""
    length = CAPTION_LINE_LENGTH
    lines = re.findall(rf".{{1,{length}}}$|.{{1,{length}}}(?<=[ _/-])|.{{1,{length}}}", caption, re.MULTILINE)
    return "\n".join(line.strip() for line in lines)


def _draw_captions(ax: Any, captions: Sequence[str], centers: np.ndarray, widths: np.ndarray) -> None:
    """Write each caption under its panel. All are wrapped, and share the largest font size at which they fit."""
    ax.apply_aspect()
    pixels_per_unit = ax.bbox.width / np.ptp(ax.get_xlim())
    font_scale = 1.0
    texts = []
    for caption, center, width in zip(captions, centers, widths, strict=True):
        if not caption.strip():
            continue
        lines = escape_mathtext(_wrap_caption(caption))
        text = ax.text(center, -0.01, lines, transform=ax.get_xaxis_transform(), ha="center", va="top")
        max_text_width = 0.9 * width * pixels_per_unit  # the figure's layout may still shrink the axes
        font_scale = min(font_scale, max_text_width / text.get_window_extent().width)
        texts.append(text)
    for text in texts:
        text.set_fontsize(font_scale * text.get_fontsize())
