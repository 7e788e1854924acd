"""Arithmetic on the circle, and the exact alignment of two series of angles."""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from torch_corrmetrics._engine.sorting import sort_rows
from torch_corrmetrics._metric.results import UndefinedScoreError
from torch_corrmetrics.reconstruction._core.options import AlignmentOptions
from torch_corrmetrics.reconstruction._core.points import CONSTANT_EMBEDDING, CONSTANT_TARGET, FitRows

ANGLE_TOLERANCE = 1e-13  # radians; a smaller mean error or spread is rounding


class CircularFit:
    """The sign and offset that best align angles with the target on the fitted rows.

    Attributes:
        target: `[n]`, the target's angles.
        is_reflected: whether the sign is negative.
        fitted_error: the mean error on the fitted rows.
    """

    def __init__(self, angles: Tensor, target: Tensor, alignment: AlignmentOptions, rows: FitRows = None) -> None:
        rows = slice(None) if rows is None else rows
        self._angles = angles
        self.target = target
        self._fitted_angles = angles[rows]
        self._fitted_target = target[rows]
        self.fitted_error, self._find_offset = self._fit_offset(1, alignment.allow_rotation)
        self.is_reflected = False
        if alignment.allow_reflection:
            error, find_offset = self._fit_offset(-1, alignment.allow_rotation)
            if error < self.fitted_error - ANGLE_TOLERANCE:
                self.fitted_error = error
                self._find_offset = find_offset
                self.is_reflected = True

    @cached_property
    def offset(self) -> float:
        """The best offset. It is lazy, because most fits are discarded after a comparison of their errors."""
        return self._find_offset()

    @cached_property
    def aligned(self) -> Tensor:
        """`[n]`, the angles with the best sign and offset."""
        return self.offset - self._angles if self.is_reflected else self.offset + self._angles

    @cached_property
    def moments(self) -> "CircularMoments":
        """The moments of the fitted rows."""
        return CircularMoments(self._fitted_angles, self._fitted_target)

    def check_varies(self) -> None:
        """Raise `UndefinedScoreError` if the angles or the target are constant."""
        self.moments.check_varies()

    def errors(self) -> Tensor:
        """Return the `[n]` distances between the aligned angles and the target."""
        return compute_arc_lengths(self.target, self.aligned)

    def correlation(self) -> float:
        """Return the circular correlation of the aligned angles with the target."""
        return self.moments.compute_correlation(-1 if self.is_reflected else 1)

    def scale_factor(self) -> float:
        """Return 1, since angles have no scale."""
        return 1.0

    def _fit_offset(self, sign: int, allow_rotation: bool) -> tuple[float, Callable[[], float]]:
        if allow_rotation:
            return _fit_circular_median(torch.sub(self._fitted_target, self._fitted_angles, alpha=sign))
        return compute_arc_lengths(self._fitted_target, sign * self._fitted_angles).mean().item(), lambda: 0.0


class CircularMoments:
    """The first and second moments of `e^{iθ}`, for an embedding's float64 angles and the target's."""

    def __init__(self, angles: Tensor, target: Tensor) -> None:
        series = torch.stack((angles, target)).view(2, -1)
        # The rows are the embedding's cosine, the target's cosine, the embedding's sine and the target's sine.
        components = torch.cat((series.cos(), series.sin_()))
        self._row_count = len(angles)
        self._sums = components.sum(1, keepdim=True)
        components.sub_(self._sums, alpha=1 / self._row_count)
        self._gram = (components @ components.T).tolist()
        self._embedding_spread = self._gram[0][0] + self._gram[2][2]
        self._target_spread = self._gram[1][1] + self._gram[3][3]

    def check_varies(self) -> None:
        """Raise `UndefinedScoreError` if either series is constant."""
        self._check_target_varies()
        if self._embedding_spread <= ANGLE_TOLERANCE**2 * self._row_count:
            raise UndefinedScoreError(CONSTANT_EMBEDDING)

    def compute_correlation(self, sign: int) -> float:
        """Return the circular correlation, with the embedding's angles multiplied by `sign`."""
        self.check_varies()
        real_part = self._gram[0][1] + sign * self._gram[2][3]
        imaginary_part = sign * self._gram[1][2] - self._gram[0][3]
        covariance = math.hypot(real_part, imaginary_part)
        return min(covariance / math.sqrt(self._embedding_spread * self._target_spread), 1.0)

    def compute_variance_ratio(self) -> float:
        """Return the embedding's circular variance divided by the target's."""
        self._check_target_varies()
        # 1 − R = (1 − R²) / (1 + R). The numerator is the spread, which has no cancellation error.
        embedding_resultant, target_resultant = (torch.hypot(*self._sums.view(2, 2)) / self._row_count).tolist()
        return (self._embedding_spread / (1 + embedding_resultant)) / (self._target_spread / (1 + target_resultant))

    def _check_target_varies(self) -> None:
        if self._target_spread <= ANGLE_TOLERANCE**2 * self._row_count:
            raise UndefinedScoreError(CONSTANT_TARGET)


def wrap_angles_(angles: Tensor) -> Tensor:
    """Wrap float64 angles to [−π, π], up to rounding, in place."""
    return angles.sub_((angles / math.tau).round_(), alpha=math.tau)


def compute_arc_lengths(left: Tensor, right: Tensor) -> Tensor:
    """Return the distances along the circle between float64 angles."""
    return wrap_angles_(left - right).abs_().clamp_max_(math.pi)


def _fit_circular_median(angles: Tensor) -> tuple[float, Callable[[], float]]:
    """Return the minimum mean distance from an angle to `angles`, and a function that finds that angle in [0, 2π).

    The summed distance f is piecewise linear, with a breakpoint at each angle and at its antipode, and
    f(θ + π) = nπ − f(θ). One sort of the angles modulo π therefore gives its slope, and its value, at every breakpoint.
    """
    count = len(angles)
    half_turns = (angles / math.pi).floor_()
    breakpoints = torch.sub(angles, half_turns, alpha=math.pi).clamp_(0, math.pi)
    # Non-negative floats sort as their bit patterns do. The lowest bit carries "is an antipode" through the sort.
    is_antipode = half_turns.long().bitwise_and_(1)
    sorted_bits = sort_rows(breakpoints.view(torch.int64).bitwise_and_(-2).bitwise_or_(is_antipode))
    sign_sums = (sorted_bits & 1).mul_(-2).add_(1).cumsum_(0)
    slopes = 2 * sign_sums - sign_sums[-1]  # to the right of each breakpoint
    breakpoints = sorted_bits.bitwise_and_(-2).view(torch.float64)
    increases = breakpoints.diff(append=breakpoints[:1] + math.pi).mul_(slopes).cumsum_(0)
    # f − nπ/2 at the breakpoints 1 … n, of which the last is the antipode of breakpoint 0.
    deviations = increases - increases[-1] / 2
    max_deviation = deviations.abs().max().item()

    def find_median() -> float:
        threshold = max_deviation - ANGLE_TOLERANCE * count
        is_optimal = torch.cat((deviations <= -threshold, deviations >= threshold)).roll(1)  # from breakpoint 0
        return _find_first_midpoint(breakpoints, is_optimal)

    return math.pi / 2 - max_deviation / count, find_median


def _find_first_midpoint(breakpoints: Tensor, is_optimal: Tensor) -> float:
    """Return the smallest midpoint of an arc of optimal breakpoints, or 0 if the whole circle is optimal."""
    starts = (is_optimal & ~is_optimal.roll(1)).nonzero()[:, 0]
    ends = (is_optimal & ~is_optimal.roll(-1)).nonzero()[:, 0]
    if len(starts) == 0:
        return 0.0
    if ends[0] < starts[0]:  # an arc passes through 0
        ends = ends.roll(-1)
        ends[-1] += len(is_optimal)
    bounds = torch.stack((starts, ends))
    count = len(breakpoints)
    midpoints = (breakpoints[bounds % count] + (bounds // count).double() * math.pi).mean(0) % math.tau
    return midpoints.where(midpoints < math.tau - 10 * ANGLE_TOLERANCE, 0).min().item()
