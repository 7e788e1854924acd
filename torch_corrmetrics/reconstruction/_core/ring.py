"""Choosing the centre of a ring-shaped embedding."""

import math
from contextlib import suppress

import torch
from torch import Tensor

from torch_corrmetrics._metric.results import UndefinedScoreError
from torch_corrmetrics.reconstruction._core.circle import ANGLE_TOLERANCE, CircularFit
from torch_corrmetrics.reconstruction._core.options import AlignmentOptions, Center
from torch_corrmetrics.reconstruction._core.points import (
    CONSTANT_EMBEDDING,
    FLOAT64_NOISE,
    MAX_ROUNDING_ERROR,
    CenteredPoints,
    FitRows,
    compute_median,
    compute_quantile,
    get_epsilon,
    rescale_to_safe_range,
    transpose_to_float64,
)

# An outlier is further from the coordinate-wise median than this factor times this quantile of that distance.
OUTLIER_FACTOR = 10
OUTLIER_QUANTILE = 0.95


def center_ring(points: Tensor, center: Center, rows: FitRows = None) -> Tensor:
    """Return `[n, 2]` points as `[2, n]` coordinates, possibly scaled, about the centre of the fitted rows.

    Under `"auto"`, the centre is the candidate whose radii have the smallest median absolute deviation.
    """
    candidates = _get_candidates(points, center, rows)
    if len(candidates) == 1:
        return candidates[0]
    radii = torch.stack([torch.hypot(x, y) for x, y in candidates])
    if rows is not None:
        radii = radii[:, rows]
    deviations = compute_median(radii.sub_(compute_median(radii)).abs_())
    return candidates[int(deviations.argmin())]


def align_ring(
    points: Tensor, target: Tensor, alignment: AlignmentOptions, rows: FitRows = None
) -> tuple[Tensor, CircularFit]:
    """Return the coordinates about the candidate centre that aligns best with the `[n]` target, and that alignment."""
    candidates = _get_candidates(points, alignment.center, rows)
    fits = [CircularFit(torch.atan2(y, x), target, alignment, rows) for x, y in candidates]
    max_error = min(fit.fitted_error for fit in fits) + ANGLE_TOLERANCE
    best_index = next(index for index, fit in enumerate(fits) if fit.fitted_error <= max_error)
    return candidates[best_index], fits[best_index]


def _get_candidates(points: Tensor, center: Center, rows: FitRows) -> list[Tensor]:
    """Return the coordinates about each candidate centre. Ties go to the earlier one."""
    points = rescale_to_safe_range(points)[0]
    inlier_candidates = []
    if center == "auto" and (inliers := _find_inliers(points, rows)) is not None:
        with suppress(UndefinedScoreError):
            inlier_candidates = _subtract_centers(points, center, inliers)
    try:
        return _subtract_centers(points, center, rows) + inlier_candidates
    except UndefinedScoreError:
        if not inlier_candidates:
            raise
        return inlier_candidates  # an extreme outlier makes all the rows look collinear


def _find_inliers(points: Tensor, rows: FitRows) -> Tensor | None:
    """Return the indices of the fitted rows that are not outliers, or None if there is no outlier."""
    rows = slice(None) if rows is None else rows
    axes = transpose_to_float64(points[rows])
    distances = torch.hypot(*axes.sub_(compute_median(axes)))
    is_inlier = distances <= OUTLIER_FACTOR * compute_quantile(distances, OUTLIER_QUANTILE)
    if is_inlier.all():
        return None
    return torch.arange(len(points), device=points.device)[rows][is_inlier]


def _subtract_centers(points: Tensor, center: Center, rows: FitRows) -> list[Tensor]:
    """Return the coordinates about the fitted circle's centre, about the centroid, or under `"auto"` both."""
    centered = CenteredPoints(points, rows)
    if center == "mean":
        if centered.compute_norm() == 0:
            raise UndefinedScoreError(CONSTANT_EMBEDDING)
        return [centered.axes]
    # Collinear points raise under "auto" too: about their centroid, two distinct points would look like a perfect ring.
    about_circle = centered.axes - _fit_circle_center(centered, points.dtype)
    return [about_circle] if center == "fit" else [about_circle, centered.axes]


def _fit_circle_center(centered: CenteredPoints, dtype: torch.dtype) -> Tensor:
    """Return the `[2, 1]` centre c, relative to the centroid, that solves `2·c·p + b = |p|²` by least squares."""
    # About the centroid b drops out, which leaves two normal equations.
    points = centered.fitted
    moments = points @ torch.cat((points, points * points)).T
    spread = moments.diagonal().sum().item()
    if math.sqrt(spread) <= FLOAT64_NOISE * centered.offset_norm:
        raise UndefinedScoreError(CONSTANT_EMBEDDING)
    (xx, xy, xxx, xyy), (_, yy, yxx, yyy) = (moments / spread).tolist()
    determinant = xx * yy - xy * xy  # for nearly collinear points, (thickness / length)²
    rounding_error = get_epsilon(dtype) * math.hypot(1, centered.offset_norm / math.sqrt(spread))
    if determinant <= FLOAT64_NOISE + min(rounding_error, MAX_ROUNDING_ERROR) ** 2:
        raise UndefinedScoreError("the embedding's points are collinear, so no circle fits them")
    x_moment = (xxx + xyy) / 2
    y_moment = (yxx + yyy) / 2
    center_x = (yy * x_moment - xy * y_moment) / determinant
    center_y = (xx * y_moment - xy * x_moment) / determinant
    return points.new_tensor([[center_x], [center_y]])
