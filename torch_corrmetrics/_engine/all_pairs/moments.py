"""Sums of two distances d and δ, shifted so that stress and correlation can be derived without cancellation."""

import math
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor


class Pivot(NamedTuple):
    """The shifts to subtract before summing: a typical d, a typical δ, and the least-squares slope of d on δ."""

    first: float
    second: float
    slope: float

    @classmethod
    def from_sample(cls, first_sample: Tensor, second_sample: Tensor) -> Self:
        """Estimate them from a sample of the pairs. The median, unlike the mean, of a constant distance is exact."""
        first = first_sample.numpy()
        second = second_sample.numpy()
        second_squares = (second * second).sum()
        slope = (first * second).sum() / second_squares if second_squares else 0.0
        middle = len(first) // 2
        return cls(
            float(np.partition(first, middle)[middle]), float(np.partition(second, middle)[middle]), float(slope)
        )


class Moments(NamedTuple):
    """Sums over the pairs of `x = d − pivot.first`, `y = δ − pivot.second`, `r = d − pivot.slope·δ` and their products.

    d is a multiple of `first_unit`, and δ of `second_unit`, which keeps their squares in the float64 range.
    """

    pivot: Pivot
    first_unit: float
    second_unit: float
    pair_count: float
    x: float
    y: float
    xx: float
    yy: float
    xy: float
    rr: float
    r_delta: float

    def compute_stress(self, normalized: bool, optimal_scale: bool) -> float:
        """Return `Σ(d − δ)²`, with the options of `Stress`. NaN if it is normalized and `Σd²` is 0."""
        first, second, slope = self.pivot
        first_squares = self.xx + first * (2 * self.x + self.pair_count * first)
        second_squares = self.yy + second * (2 * self.y + self.pair_count * second)
        # The error of a pair is `r + slope_difference·δ`.
        if optimal_scale:
            slope_difference = -self.r_delta / second_squares if second_squares else 0.0
        else:
            slope_difference = slope - self.second_unit / self.first_unit
        squared_error = max(self.rr + slope_difference * (2 * self.r_delta + slope_difference * second_squares), 0.0)
        if normalized:
            return squared_error / first_squares if first_squares else math.nan
        return squared_error * self.first_unit * self.first_unit

    @property
    def pearson(self) -> float:
        """The correlation of d and δ. NaN if either is constant."""
        centered_xx = self.xx - self.x / self.pair_count * self.x
        centered_yy = self.yy - self.y / self.pair_count * self.y
        centered_xy = self.xy - self.x / self.pair_count * self.y
        return compute_correlation(centered_xy, centered_xx, centered_yy)


def compute_correlation(xy: float, xx: float, yy: float) -> float:
    """Return a correlation from centered sums of products. NaN if either variable is constant."""
    if not (xx > 0 and yy > 0):
        return math.nan
    return max(min(xy / math.sqrt(xx) / math.sqrt(yy), 1.0), -1.0)


def tolerates_float32(first_sample: Tensor, second_sample: Tensor, pivot: Pivot) -> bool:
    """Return whether unbiased float32 rounding errors average out in the scores. The sample must include every row.

    They do unless a few pairs dominate the sums, or a score is a small difference of large sums. That happens for
    almost constant distances, and for an almost perfect embedding.
    """
    first = first_sample.numpy()
    second = second_sample.numpy()
    for distances in (first, second):
        squares = distances * distances
        has_dominant_pair = squares.max() >= 2**-7 * squares.sum()
        is_almost_constant = distances.std() <= 2**-7 * distances.mean()
        if has_dominant_pair or is_almost_constant:
            return False
    return bool(np.square(first - pivot.slope * second).sum() >= 2**-10 * np.square(first).sum())
