"""The errors at the points of a batch, and the effect of the options `missing` and `symmetry` on them."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torch_corrmetrics.correspondence._core.batch_ops import get_constant, get_pair
from torch_corrmetrics.correspondence._core.distances import Distances
from torch_corrmetrics.correspondence._core.names import Missing, Symmetry

MISSING_MATCH_MESSAGE = "`missing` is 'error', but {}. Use missing='penalize' or missing='ignore' to score such a map."


def apply_scale(values: Tensor, scale: Tensor | None) -> Tensor:
    """Divide by a result of `Batch.scale`."""
    return values if scale is None else values / scale


class Errors(NamedTuple):
    """The distances from true to predicted positions, before normalisation.

    Attributes:
        values: float64 `[batch or 1, m]`: inf for a missing match, and arbitrary at the points that do not count.
        is_counted: which points count; None if all do.
        may_have_missing: False if no counted value is inf.
        distances: the source of the values.
    """

    values: Tensor
    is_counted: Tensor | None
    may_have_missing: bool
    distances: Distances

    @property
    def charged(self) -> Tensor:
        """The values, with A's diameter for each missing match."""
        return torch.minimum(self.values, self.distances.diameter) if self.may_have_missing else self.values

    @property
    def count(self) -> Tensor | int:  # type: ignore[override]
        """The number of points that count, as `[batch or 1, 1]` or one integer."""
        if self.is_counted is None:
            return self.values.shape[1]
        return self.is_counted.sum(1, keepdim=True, dtype=torch.float64)

    def total(self, per_point: Tensor) -> Tensor:
        """Return the sum of `per_point` over the points that count, as `[batch or 1, 1]`."""
        if self.is_counted is not None:
            per_point = per_point.where(self.is_counted, get_constant(0, per_point.device))
        return per_point.sum(1, keepdim=True, dtype=torch.float64)

    def select_counted(self, per_point: Tensor, pair_index: int) -> Tensor:
        """Return one pair's entries of `per_point` at the points that count."""
        pair_values = get_pair(per_point, pair_index)
        return pair_values if self.is_counted is None else pair_values[get_pair(self.is_counted, pair_index)]

    def restrict_to(self, is_selected: Tensor) -> Self:
        """Count only the selected points."""
        return self._replace(is_counted=is_selected if self.is_counted is None else self.is_counted & is_selected)

    def apply_symmetry(self, mirrored: "Errors", symmetry: Symmetry) -> Self:
        """Take the smaller of these errors and those to the mirrored ground truth, per point or per pair."""
        if symmetry == "point":
            return self._replace(values=torch.minimum(self.values, mirrored.values))
        is_mirrored_smaller = self.total(mirrored.charged) < self.total(self.charged)
        return self._replace(
            values=mirrored.values.where(is_mirrored_smaller, self.values),
            may_have_missing=self.may_have_missing or mirrored.may_have_missing,
        )

    def apply_missing(self, missing: Missing) -> Self:
        """Drop the missing matches under `"ignore"`, and raise for any under `"error"`."""
        if missing == "penalize" or not self.may_have_missing:
            return self
        if missing == "ignore":
            return self.restrict_to(self.values != math.inf)._replace(may_have_missing=False)
        if missing_count := int(self.total(self.values == math.inf).sum()):
            cause = f"{missing_count} points are unmatched (−1) or are sent to another component of A"
            raise ValueError(MISSING_MATCH_MESSAGE.format(cause))
        return self._replace(may_have_missing=False)
