"""Distances and steps on the circle, and the angles of a ring-shaped embedding."""

import math

import torch
from torch import Tensor

from torch_corrmetrics._engine.memory import check_fits
from torch_corrmetrics._metric.inputs import Array, check_choice
from torch_corrmetrics._metric.results import UndefinedScoreError, warn_undefined
from torch_corrmetrics._metric.torch_modes import disable_torch_modes
from torch_corrmetrics.reconstruction._core.circle import compute_arc_lengths, wrap_angles_
from torch_corrmetrics.reconstruction._core.inputs import (
    InputFormat,
    as_angles,
    as_ring,
    check_radian_range,
    check_unit,
    convert_inputs,
    convert_to_radians,
    move_result,
)
from torch_corrmetrics.reconstruction._core.options import Center, NanPolicy, Unit
from torch_corrmetrics.reconstruction._core.points import compute_finite_max_abs
from torch_corrmetrics.reconstruction._core.ring import center_ring


def _validate_angles(name: str, angles: Tensor, unit: Unit | None) -> Tensor:
    """Return the angles as float64 radians, or raise if their unit is unclear."""
    check_unit("unit", unit)
    if unit is None:
        check_radian_range(name, angles, "unit", compute_finite_max_abs(angles))
    return convert_to_radians(angles, unit).double()


@disable_torch_modes
def circular_distance(a: Array | float, b: Array | float, *, unit: Unit | None = None) -> Tensor:
    """The distance along the circle between angles.

    Args:
        a: angles of any shape.
        b: angles that broadcast with `a`.
        unit: `"radians"` or `"degrees"`. If it is not stated, a value beyond ±4π is an error.

    Returns:
        Radians in [0, π], in the broadcast shape. NaN stays NaN.

    Example:
        >>> circular_distance([0.1, 3.0], 6.2)
        tensor([0.1832, 3.0832], dtype=torch.float64)
    """
    (left, right), device = convert_inputs(a=a, b=b)
    left = _validate_angles("a", left, unit)
    right = _validate_angles("b", right, unit)
    try:
        left, right = torch.broadcast_tensors(left, right)
    except RuntimeError:
        shapes = f"{list(left.shape)} and {list(right.shape)}"
        raise ValueError(f"`a` and `b` must broadcast, but have the shapes {shapes}.") from None
    check_fits(24 * left.numel(), left.device, f"Broadcasting `a` and `b` to {list(left.shape)}")
    return move_result(compute_arc_lengths(left, right), device)


@disable_torch_modes
def circular_diff(angles: Array, *, unit: Unit | None = None) -> Tensor:
    """The signed steps between consecutive angles.

    Args:
        angles: `[n]`.
        unit: `"radians"` or `"degrees"`. If it is not stated, a value beyond ±4π is an error.

    Returns:
        `[n − 1]` radians in [−π, π]. A step to or from NaN is NaN.

    Example:
        >>> circular_diff([6.2, 0.1, 0.0])
        tensor([ 0.1832, -0.1000], dtype=torch.float64)
    """
    (series,), device = convert_inputs(angles=angles)
    series = _validate_angles("angles", as_angles("angles", series)[:, 0], unit)
    return move_result(wrap_angles_(series.diff()).clamp_(-math.pi, math.pi), device)


@disable_torch_modes
def embedding_angles(
    embedding: Array, center: Center = "auto", *, nan_policy: NanPolicy = "raise", embedding_unit: Unit | None = None
) -> Tensor:
    """The angle `atan2(y, x)` of each point about the ring's centre.

    Args:
        embedding: `[n, 2]`. An `[n]` or `[n, 1]` embedding is taken as angles already.
        center: `"fit"`, the least-squares circle's; `"mean"`, the centroid; or `"auto"`, whichever gives radii with the
            smallest median absolute deviation, each also fitted without outliers. Only `"mean"` accepts a line.
        nan_policy: with `"omit"`, a row that holds NaN takes no part in the centre, and its angle is NaN.
        embedding_unit: of an embedding of angles, as `unit` is for `circular_distance`.

    Returns:
        `[n]` radians.

    Example:
        >>> embedding_angles([[6.0, 5.0], [5.6, 5.8], [5.0, 6.0]]).round(decimals=4).abs()
        tensor([0.0000, 0.9273, 1.5708], dtype=torch.float64)
    """
    check_choice("center", center, Center)
    (points,), device = convert_inputs(embedding=embedding)
    input_format = InputFormat("circular", nan_policy, embedding_unit=embedding_unit)
    (points,), rows = input_format.prepare_inputs(embedding=as_ring(points))
    if points.shape[1] == 1:
        return move_result(points[:, 0].to(torch.float64, copy=True), device)
    try:
        x, y = center_ring(points, center, rows)
    except UndefinedScoreError as error:
        return move_result(warn_undefined(str(error), points.device).repeat(len(points)), device)
    return move_result(torch.atan2(y, x), device)
