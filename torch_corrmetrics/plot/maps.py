"""Plots of maps from shape B to shape A."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from torch_corrmetrics._extras import import_optional
from torch_corrmetrics._metric.inputs import CPU, Array, check_choice, validate_number
from torch_corrmetrics._metric.plotting import Picture, add_colorbar
from torch_corrmetrics._metric.torch_modes import disable_torch_modes
from torch_corrmetrics.correspondence._core.inputs import Truth
from torch_corrmetrics.correspondence._core.names import Distance, Normalize
from torch_corrmetrics.geometry import Shape, as_shape
from torch_corrmetrics.plot.colorings import DEFAULT_SQUARE_COUNT, Checkerboard, compute_position_colors
from torch_corrmetrics.plot.map_inputs import Map, ValidatedMap, prefix_errors, validate_maps
from torch_corrmetrics.plot.render import Panel, View, create_camera, draw_panels, get_vertices
from torch_corrmetrics.plot.style import MISSING_COLOR
from torch_corrmetrics.plot.vertex_errors import compute_vertex_errors

type Kind = Literal["texture", "color", "error"]

DISTANCE_LABELS = {"geodesic": "geodesic error", "euclidean": "Euclidean error"}
DIVISOR_LABELS = {"diameter": " / diameter", "sqrt_area": " / √area", "given": " / scale", None: ""}


def color_transfer(
    p2p21: Array | None = None,
    shape_a: Any = None,
    shape_b: Any = None,
    *,
    barycentric_ba: Array | None = None,
    points_ba: Array | None = None,
    view: View | None = None,
    up: str = "y",
    ax: Any = None,
) -> Picture:
    """Colour A by position, and give each vertex of B the colour of its match. Unmatched vertices are grey.

    Args:
        p2p21: `[n_b]`, the map of one pair.
        shape_a: a `Shape`, or any other form of a shape that the metrics take.
        shape_b: the same for B.
        barycentric_ba: in place of `p2p21`, `[n_b, 4]` rows of a face of A and three weights; or sparse `[n_b, n_a]`.
        points_ba: in place of `p2p21`, `[n_b, 3]` positions.
        view: the azimuth and elevation in degrees. By default, the side with the largest projected area.
        up: the axis that points upwards: `"x"`, `"y"` or `"z"`.
        ax: the axes to draw on.
    """
    prediction = {"p2p21": p2p21, "barycentric_ba": barycentric_ba, "points_ba": points_ba}
    return compare_maps({"": prediction}, shape_a, shape_b, kind="color", view=view, up=up, ax=ax)


def texture_transfer(
    p2p21: Array | None = None,
    shape_a: Any = None,
    shape_b: Any = None,
    *,
    barycentric_ba: Array | None = None,
    points_ba: Array | None = None,
    n_squares: int = DEFAULT_SQUARE_COUNT,
    view: View | None = None,
    up: str = "y",
    ax: Any = None,
) -> Picture:
    """Project a checkerboard on the two widest axes of A, and pull it back to B by the map.

    A face of B that has an unmatched vertex is grey.

    Args:
        p2p21: `[n_b]`, the map of one pair.
        shape_a: a `Shape`, or any other form of a shape that the metrics take.
        shape_b: the same for B.
        barycentric_ba: as for `color_transfer`.
        points_ba: as for `color_transfer`.
        n_squares: the number of squares along the widest axis of A, at most 128.
        view: as for `color_transfer`.
        up: as for `color_transfer`.
        ax: the axes to draw on.
    """
    prediction = {"p2p21": p2p21, "barycentric_ba": barycentric_ba, "points_ba": points_ba}
    return compare_maps({"": prediction}, shape_a, shape_b, n_squares=n_squares, view=view, up=up, ax=ax)


def mesh_error(
    p2p21: Array | None = None,
    shape_a: Any = None,
    shape_b: Any = None,
    *,
    barycentric_ba: Array | None = None,
    points_ba: Array | None = None,
    corr_a: Truth,
    corr_b: Array | None = None,
    normalize: Normalize = "diameter",
    distance: Distance = "geodesic",
    vmax: float | None = None,
    view: View | None = None,
    up: str = "y",
    ax: Any = None,
    **options: Any,
) -> Picture:
    """Colour each vertex of B by the error of its match.

    A matched vertex without ground truth takes the mean of its neighbours that have one. Any other vertex without an
    error is grey.

    Args:
        p2p21: `[n_b]`, the map of one pair.
        shape_a: a `Shape`, or any other form of a shape that the metrics take.
        shape_b: the same for B.
        barycentric_ba: as for `color_transfer`.
        points_ba: as for `color_transfer`; it needs `distance="euclidean"`.
        corr_a: the ground truth, as for `GeodesicError`; or `"identity"`.
        corr_b: as for `GeodesicError`.
        normalize: as for `GeodesicError`.
        distance: `"geodesic"` or `"euclidean"`.
        vmax: the error at the top of the colour scale; by default the 99th percentile.
        view: as for `color_transfer`.
        up: as for `color_transfer`.
        ax: the axes to draw on.
        options: the other inputs and options of `point_errors`, such as `dist_a`, `mask_a` or `geodesics`.
    """
    prediction = {"p2p21": p2p21, "barycentric_ba": barycentric_ba, "points_ba": points_ba}
    options |= {"corr_a": corr_a, "corr_b": corr_b, "normalize": normalize, "distance": distance}
    return compare_maps({"": prediction}, shape_a, shape_b, kind="error", vmax=vmax, view=view, up=up, ax=ax, **options)


@disable_torch_modes
def compare_maps(
    maps: Mapping[str, Map],
    shape_a: Any,
    shape_b: Any,
    *,
    kind: Kind = "texture",
    n_squares: int = DEFAULT_SQUARE_COUNT,
    vmax: float | None = None,
    view: View | None = None,
    up: str = "y",
    ax: Any = None,
    **options: Any,
) -> Picture:
    """Draw B once for each method, side by side, with the same view and the same colour scale.

    Args:
        maps: each method's map, by name: `p2p21`, or `{"barycentric_ba": ...}` or `{"points_ba": ...}`.
        shape_a: a `Shape`, or any other form of a shape that the metrics take.
        shape_b: the same for B.
        kind: `"texture"` draws what `texture_transfer` does, `"color"` what `color_transfer` does, and `"error"` what
            `mesh_error` does. The first two also draw A.
        n_squares: for `"texture"`, the number of squares along the widest axis of A.
        vmax: for `"error"`, the top of the colour scale; by default the 99th percentile of all methods' errors.
        view: as for `color_transfer`.
        up: as for `color_transfer`.
        ax: the axes to draw on. By default, a new figure whose width grows with the number of methods.
        options: for `"error"`, the ground truth `corr_a` and `corr_b`, and the other options of `mesh_error`.
    """
    _check_options(kind, n_squares, vmax, options)
    host_shape_a = as_shape("shape_a", shape_a, CPU)
    host_shape_b = as_shape("shape_b", shape_b, CPU)
    camera = create_camera([host_shape_a, host_shape_b], view, up)
    predictions = validate_maps(maps, host_shape_a, host_shape_b)
    if kind == "error":
        ax = _draw_errors(predictions, shape_a, host_shape_b, vmax, options, camera, ax)  # on the device of `shape_a`
    else:
        texture = Checkerboard(get_vertices(host_shape_a), n_squares) if kind == "texture" else None
        ax = _draw_transfers(predictions, host_shape_a, host_shape_b, texture, camera, ax)
    return ax.figure, ax


def _check_options(kind: Kind, n_squares: int, vmax: float | None, options: Mapping[str, Any]) -> None:
    """Raise for an option that `kind` does not use, or that it requires and that is absent."""
    check_choice("kind", kind, Kind)
    if kind != "texture" and n_squares != DEFAULT_SQUARE_COUNT:
        raise ValueError(f"`n_squares` is {n_squares!r}, but is unused with kind={kind!r}. It needs kind='texture'.")
    if kind != "error":
        for name, value in {"vmax": vmax, **options}.items():
            if value is not None:
                raise ValueError(f"`{name}` is unused with kind={kind!r}. The options of errors need kind='error'.")
        return
    if options.get("corr_a") is None:
        raise TypeError("A plot of errors needs the ground truth `corr_a`.")
    if options.get("average", "pair") != "pair":
        raise ValueError(f"`average` is {options['average']!r}, but is unused, since the plot shows every error.")
    if vmax is not None:
        validate_number("vmax", vmax, low=0, open=True)


def _draw_transfers(
    predictions: Mapping[str, ValidatedMap],
    shape_a: Shape,
    shape_b: Shape,
    texture: Checkerboard | None,
    camera: np.ndarray,
    ax: Any,
) -> Any:
    vertices_a = get_vertices(shape_a)

    def create_panel(shape: Shape, points_on_a: np.ndarray, caption: str) -> Panel:
        if texture is None:
            return Panel(shape, compute_position_colors(points_on_a, vertices_a), caption)
        return Panel(shape, texture.project_points(points_on_a), caption, texture)

    panels = [create_panel(shape_a, vertices_a, "A")]
    for name, prediction in predictions.items():
        panels.append(create_panel(shape_b, prediction.points, str(name) or "B"))
    return draw_panels(panels, camera, ax)


def _draw_errors(
    predictions: Mapping[str, ValidatedMap],
    shape_a: Any,
    shape_b: Shape,
    vmax: float | None,
    options: Mapping[str, Any],
    camera: np.ndarray,
    ax: Any,
) -> Any:
    errors_by_method = {}
    for name, prediction in predictions.items():
        with prefix_errors(name):
            errors_by_method[name] = compute_vertex_errors(prediction, shape_a, shape_b, options)
    if vmax is None:
        vmax = _compute_default_vmax(np.concatenate(list(errors_by_method.values())))
    colormap = import_optional("matplotlib", "plot").colormaps["YlOrRd"].with_extremes(bad=MISSING_COLOR)
    color_scale = import_optional("matplotlib.cm", "plot").ScalarMappable(cmap=colormap)
    color_scale.set_clim(0, float(vmax))

    panels = []
    for name, errors in errors_by_method.items():
        colors = color_scale.to_rgba(np.ma.masked_invalid(errors))[:, :3]
        panels.append(Panel(shape_b, colors, str(name)))
    ax = draw_panels(panels, camera, ax)
    label = DISTANCE_LABELS[options.get("distance", "geodesic")] + DIVISOR_LABELS[options.get("normalize", "diameter")]
    add_colorbar(color_scale, ax, label, extend="max")
    return ax


def _compute_default_vmax(errors: np.ndarray) -> float:
    """Return the 99th percentile; the maximum if that is 0; and 1 if no error is positive."""
    finite_errors = errors[np.isfinite(errors)]
    if not finite_errors.any():
        return 1.0
    return float(np.percentile(finite_errors, 99) or finite_errors.max())
