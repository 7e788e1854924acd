"""Centred float64 points, and the limits of rounding on them."""

import math

import torch
from torch import Tensor

from torch_corrmetrics._engine.memory import check_fits
from torch_corrmetrics._engine.sorting import sort_rows
from torch_corrmetrics._engine.space import compute_max_abs, floor_to_power_of_two

type FitRows = slice | Tensor | None  # the rows that a fit may use; None selects all

CONSTANT_EMBEDDING = "the embedding is constant"
CONSTANT_TARGET = "the target is constant"
FLOAT64_NOISE = 2**-48  # the relative error of a few float64 operations
MAX_ROUNDING_ERROR = 1e-2  # a larger relative thickness, or spread in radians, is never attributed to rounding
# Between these magnitudes, cubes and products of squares neither underflow nor overflow.
MIN_SAFE_MAGNITUDE = 1e-50
MAX_SAFE_MAGNITUDE = 1e50
MIN_VECTORIZED_WIDTH = 16  # shorter rows do not fill a SIMD register


class CenteredPoints:
    """Points minus the mean of the fitted rows, stored with one row per axis.

    Args:
        points: `[n, d]`.
        rows: the fitted rows.
        may_overwrite: whether `points` may be modified, which saves a copy.

    Attributes:
        axes: `[d, n]`, all the points.
        fitted: `[d, m]`, the fitted points.
        mean: `[d, 1]`.
        offset_norm: the norm that centring removed from the fitted points. Their rounding error is relative to it.
    """

    def __init__(self, points: Tensor, rows: FitRows = None, may_overwrite: bool = False) -> None:
        rows = slice(None) if rows is None else rows
        self.axes = transpose_to_float64(points, may_overwrite)
        self.mean = self.axes[:, rows].mean(1, keepdim=True)
        self.axes.sub_(self.mean)
        self.fitted = self.axes[:, rows]
        self.offset_norm = math.hypot(*self.mean[:, 0].tolist()) * math.sqrt(self.fitted.shape[1])

    def compute_norm(self) -> float:
        """Return the Frobenius norm of the fitted points, or 0 if they are constant up to rounding."""
        norm = torch.linalg.vector_norm(self.fitted).item()
        return norm if norm > FLOAT64_NOISE * self.offset_norm else 0.0

    def compute_axis_norms(self, squared_norms: Tensor | None = None) -> Tensor:
        """Return that norm for each axis, from `squared_norms` if the caller has computed them."""
        if squared_norms is None:
            squared_norms = self.fitted.square().sum(1)
        norms = squared_norms.sqrt()
        is_unsafe = (norms <= MIN_SAFE_MAGNITUDE) | (norms >= MAX_SAFE_MAGNITUDE)
        if is_unsafe.any():
            scales = self.fitted[is_unsafe].abs().amax(1, keepdim=True).clamp_min_(2.0**-1022)
            norms[is_unsafe] = torch.linalg.vector_norm(self.fitted[is_unsafe] / scales, dim=1) * scales[:, 0]
        noise = self.mean[:, 0].abs() * (FLOAT64_NOISE * math.sqrt(self.fitted.shape[1]))
        return norms * (norms > noise)


def get_epsilon(dtype: torch.dtype) -> float:
    """Return an input's relative rounding error. Half precision counts as float32, or real signal would be ignored."""
    return 2**-23 if dtype.is_floating_point and dtype != torch.float64 else 2**-52


def compute_finite_max_abs(values: Tensor) -> float:
    """Return the largest magnitude among the finite values."""
    max_abs = compute_max_abs(values)
    return max_abs if math.isfinite(max_abs) else values.nan_to_num(0, 0, 0).abs().max().item()


def is_safe_magnitude(value: float) -> bool:
    """Return whether powers of `value` up to the fourth stay far from underflow and overflow."""
    return MIN_SAFE_MAGNITUDE < value < MAX_SAFE_MAGNITUDE


def rescale_to_safe_range(points: Tensor) -> tuple[Tensor, float]:
    """Return `points / unit` and `unit`: a power of two that makes their magnitude safe, usually 1."""
    if points.dtype != torch.float64:  # narrower dtypes cannot leave the safe range
        return points, 1.0
    max_abs = compute_finite_max_abs(points)
    if max_abs == 0 or is_safe_magnitude(max_abs):
        return points, 1.0
    unit = floor_to_power_of_two(max_abs)
    return points / unit, unit


def compute_quantile(values: Tensor, fraction: float) -> Tensor:
    """Return a linearly interpolated quantile along the last axis, which keeps size 1."""
    position = fraction * (values.shape[-1] - 1)
    sorted_values = sort_rows(values.contiguous())
    lower = sorted_values[..., math.floor(position), None]
    upper = sorted_values[..., math.ceil(position), None]
    return torch.lerp(lower, upper, position % 1)


def compute_median(values: Tensor) -> Tensor:
    """Return the median along the last axis, which keeps size 1. Unlike torch's, it averages two middle values."""
    return compute_quantile(values, 0.5)


def transpose_to_float64(points: Tensor, may_overwrite: bool = False) -> Tensor:
    """Return a float64 copy of `[n, d]` as `[d, n]`. Short rows are transposed in memory too, for vectorisation."""
    row_count, width = points.shape
    check_fits(8 * row_count * width, points.device, "A float64 copy of the input")
    if may_overwrite and width >= MIN_VECTORIZED_WIDTH:
        return points.double().T
    strides = (1, row_count) if width < MIN_VECTORIZED_WIDTH else (width, 1)
    copy = torch.empty_strided(points.shape, strides, dtype=torch.float64, device=points.device)
    return copy.copy_(points).T
