"""Plots of how well an embedding preserves the data."""

from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.sparse.space import create_space
from torch_corrmetrics._metric.inputs import Array, as_tensor, check_choice, get_work_device, validate_integer
from torch_corrmetrics._metric.plotting import (
    Picture,
    add_colorbar,
    apply_style,
    as_numpy,
    escape_mathtext,
    get_or_create_axes,
)
from torch_corrmetrics._metric.row_names import check_same_order
from torch_corrmetrics._metric.torch_modes import disable_torch_modes
from torch_corrmetrics.embedding._core.checks import validate_points
from torch_corrmetrics.embedding._core.options import DistanceOrMatrix, QueryOptions
from torch_corrmetrics.embedding.neighborhoods import trustworthiness
from torch_corrmetrics.plot.style import MISSING_COLOR, compute_marker_size


@disable_torch_modes
def shepard_diagram(
    x_high: Array,
    x_low: Array,
    *,
    metric: DistanceOrMatrix = "euclidean",
    metric_low: DistanceOrMatrix = "euclidean",
    max_pairs: int = 100_000,
    ax: Any = None,
) -> Picture:
    """Draw the density of the pairwise distances in the embedding against those in the data.

    Args:
        x_high: the data, `[n, …]`, dense or sparse.
        x_low: the embedding, `[n, d]`.
        metric: the distance in `x_high`: `"euclidean"`, `"cosine"`, `"correlation"` or `"manhattan"`; or
            `"precomputed"` for an `[n, n]` distance matrix.
        metric_low: the same for `x_low`.
        max_pairs: if there are more pairs, this many are sampled with a fixed seed.
        ax: the axes to draw on.
    """
    check_choice("metric", metric, DistanceOrMatrix)
    check_choice("metric_low", metric_low, DistanceOrMatrix)
    check_same_order({"x_high": x_high, "x_low": x_low})
    high_points = validate_points("x_high", as_tensor("x_high", x_high), metric, keep_sparse=True)
    low_points = validate_points("x_low", as_tensor("x_low", x_low), metric_low)
    if len(high_points) != len(low_points) or len(high_points) < 2:
        raise ValueError(
            "`x_high` and `x_low` must have the same number of rows, at least 2, but have "
            f"{len(high_points)} and {len(low_points)}."
        )
    pairs = _sample_pairs(len(high_points), validate_integer("max_pairs", max_pairs))
    high_distances = _compute_distances(high_points, metric, pairs)
    low_distances = _compute_distances(low_points, metric_low, pairs)

    ax = get_or_create_axes(ax)
    grid_size = int(np.clip(pairs.shape[1] ** 0.4, 15, 70))
    histogram = ax.hexbin(
        high_distances,
        low_distances,
        gridsize=grid_size,
        bins="log",
        mincnt=1,
        cmap="viridis",
        linewidths=0.2,
        rasterized=True,
    )
    add_colorbar(histogram, ax, "pairs")
    return apply_style(ax, xlabel="distance in the data", ylabel="distance in the embedding")


def point_trustworthiness(
    x_high: Array, x_low: Array, k: int = 10, *, ax: Any = None, **options: Unpack[QueryOptions]
) -> Picture:
    """Draw the embedding, coloured by each point's trustworthiness: dark points have false neighbours.

    Args:
        x_high: the data, `[n, …]`, dense or sparse.
        x_low: the embedding, whose first two axes are drawn.
        k: the number of neighbours.
        ax: the axes to draw on.
        options: those of `trustworthiness`, such as `metric`. With `n_queries`, the other points are grey.
    """
    for name in ("max_samples", "index"):
        if options.get(name) is not None:
            raise TypeError(f"point_trustworthiness takes no `{name}`, since it draws one score per row of `x_low`.")
    if options.get("metric_low") == "precomputed":
        raise ValueError("`metric_low` is 'precomputed', but point_trustworthiness needs coordinates in `x_low`.")
    scores = trustworthiness(x_high, x_low, k, average="none", **options)
    return point_scores(x_low, scores, label=f"trustworthiness (k = {k})", ax=ax)


def point_scores(x_low: Array, scores: Array, *, label: str = "score", ax: Any = None) -> Picture:
    """Draw an embedding, coloured by a score for each point. The lowest scores are drawn last, and NaN is grey.

    Args:
        x_low: `[n, d]`, whose first two axes are drawn. A single axis is drawn against the score.
        scores: `[n]`, such as a result with `average="none"`.
        label: the label of the colour bar.
        ax: the axes to draw on.
    """
    check_same_order({"x_low": x_low, "scores": scores})
    points = as_numpy("x_low", validate_points("x_low", as_tensor("x_low", x_low), "euclidean", validate=False)[:, :2])
    values = as_numpy("scores", scores)
    if values.shape != (len(points),):
        raise ValueError(f"`scores` must hold a value for each of {len(points)} rows, but has {list(values.shape)}.")
    drawing_order = values.argsort()[::-1]
    points = points[drawing_order]
    values = values[drawing_order]
    is_scored = np.isfinite(values)
    is_one_dimensional = points.shape[1] == 1

    ax = get_or_create_axes(ax)
    y = values if is_one_dimensional else points[:, 1]
    sizes: Any = compute_marker_size(len(points))
    if not is_scored.all():  # a few scored points must be visible among many others
        sizes = np.where(is_scored, compute_marker_size(is_scored.sum()), sizes)
    markers = ax.scatter(points[:, 0], y, sizes, values, linewidths=0, plotnonfinite=True, rasterized=True)
    markers.set_cmap(markers.cmap.with_extremes(bad=MISSING_COLOR))
    if is_scored.any():
        markers.set_clim(*_compute_color_limits(values[is_scored]))
    add_colorbar(markers, ax, escape_mathtext(label), extend="min")
    if is_one_dimensional:
        return apply_style(ax, xlabel="embedding", ylabel=escape_mathtext(label))
    ax.set_aspect("equal", adjustable="datalim")
    ax.set_axis_off()
    return ax.figure, ax


def _compute_color_limits(scores: np.ndarray) -> tuple[float, float]:
    """Start the color scale at the first percentile, so that a few outliers do not take up most of it."""
    first_percentile = np.percentile(scores, 1)
    lower_limit = first_percentile if first_percentile < scores.max() else scores.min()
    return lower_limit, scores.max()


def _sample_pairs(row_count: int, max_pairs: int) -> Tensor:
    """Return `[2, m]` indices of distinct rows: all pairs, or `max_pairs` sampled with replacement."""
    if row_count * (row_count - 1) // 2 <= max_pairs:
        return torch.triu_indices(row_count, row_count, 1)
    rng = np.random.default_rng(0)
    first_rows = rng.integers(row_count, size=max_pairs)
    second_rows = (first_rows + rng.integers(1, row_count, size=max_pairs)) % row_count
    return torch.from_numpy(np.stack([first_rows, second_rows]))


def _compute_distances(points: Tensor, metric: str, pairs: Tensor) -> np.ndarray:
    space = create_space(points.to(get_work_device(points.device)), metric, ExecutionContext())
    reduced_distances = space.compute_exact_distances(*pairs.to(space.device))
    return as_numpy("distances", space.convert_to_distances_(reduced_distances))
