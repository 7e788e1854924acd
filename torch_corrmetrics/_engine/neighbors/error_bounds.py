"""Bounds on the difference between an approximate reduced distance and the exact one."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from torch_corrmetrics._engine.space import Space


class ErrorBound(NamedTuple):
    """The error of a row's approximate distance d is at most `constant + root·√d + relative·d`.

    `constant` and `root` are `[rows, 1]` float64.
    """

    constant: Tensor
    root: Tensor
    relative: float

    def compute_error(self, distances: Tensor) -> Tensor:
        """Evaluate the bound at `[rows, c]` exact distances.

        If an approximate distance differs from one of `distances` by more than this, their order is certain.
        """
        return torch.addcmul(self.constant, self.root, distances.sqrt()).add_(distances, alpha=self.relative)

    def add_relative_error(self, relative_error: float) -> Self:
        """Return the bound with an additional relative error."""
        return self._replace(relative=self.relative + relative_error)

    def select_rows(self, rows: Tensor | slice) -> Self:
        """Return the bound for a subset of the rows."""
        return self._replace(constant=self.constant[rows], root=self.root[rows])


def get_noise_error(space: Space) -> float:
    """Return the relative error of not rounding off a distance's `noise_bits`. The float32 bounds include it."""
    return 2.0 ** (space.noise_bits - 52)


def bound_product_error(norms: Tensor, relative_error: float, absolute_error: float = 0.0) -> ErrorBound:
    """Bound distances computed as |a|² + |b|² − 2a·b, to within `relative_error·(|a|² + |b|²) + absolute_error`.

    `norms` holds |a|. The bound uses |b| ≤ |a| + √d, so an outlier does not loosen it for the other rows.
    """
    norms = norms[:, None]
    constant = 2 * relative_error * norms.square() + absolute_error
    return ErrorBound(constant, 2 * relative_error * norms, relative_error)


def bound_float64_difference_error(space: Space) -> ErrorBound:
    """Bound distances summed from coordinate differences in float64, in any order, fused or not."""
    zeros = torch.zeros(len(space.points), 1, dtype=torch.float64, device=space.device)
    return ErrorBound(zeros + 1e-300, zeros, 2**-52 * (space.width + 6) + get_noise_error(space))


def bound_float32_difference_error(space: Space, scale: float, addition_count: int) -> ErrorBound:
    """Bound distances summed from float32 coordinates times `scale`, with at most `addition_count` additions a term."""
    # Converting float64 points to float32 displaces them.
    displacements = torch.zeros(len(space.points), 1, dtype=torch.float64, device=space.device)
    if space.points.dtype != torch.float32:
        for rows in space.get_row_blocks():
            displacements[rows] = 1.01 * 2**-23 * space.center_rows(rows, scale).norm(space.power, dim=1, keepdim=True)
    constant = displacements**space.power + 1e-30
    return ErrorBound(constant, 2 * displacements * (space.power - 1), 2**-24 * (addition_count + 12))


def bound_quantization_error(displacements: Tensor, norms: Tensor, relative_displacement: float) -> ErrorBound:
    """Bound squared distances between displaced points: a by `displacements`, and b by `relative_displacement·|b|`.

    A distance changes by at most the displacements of its two ends, and |b| ≤ |a| + √d, where `norms` holds |a|.
    """
    total_displacements = (displacements + relative_displacement * norms)[:, None]
    root = 2 * (1 + relative_displacement) * total_displacements
    return ErrorBound(total_displacements.square(), root, relative_displacement * (2 + relative_displacement))
