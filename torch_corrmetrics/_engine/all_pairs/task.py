"""The arguments of a backend's `reduce_pairs(blocks, task, device, context)`.

It returns `SUM_COUNT` float64 sums, and a list with the int64 bin counts of each distance if the task counts. If the
task multiplies ranks, the first sum is that of their products. Otherwise the sums are the last fields of `Moments`.
"""

from typing import NamedTuple, Self

from torch import Tensor

from torch_corrmetrics._engine.all_pairs.bins import Bins
from torch_corrmetrics._engine.all_pairs.moments import Pivot
from torch_corrmetrics._engine.space import Space

SUM_COUNT = 8
MAX_NARROW_WIDTH = 8  # up to this width, coordinate differences are about as fast as a matrix product
# |a|² + |b|² − 2a·b has about 32 correct bits above this fraction of |a|² + |b|². Lower values are recomputed.
CANCELLATION_LIMIT = 2.0**-20


class Block(NamedTuple):
    """Some rows, each paired with the columns from `start` to `n`. A pair is excluded if its first distance is inf."""

    rows: Tensor  # int64, ascending, at least `start`
    start: int
    n: int
    distances: tuple[Space | Tensor, Space | Tensor]  # coordinates, or a contiguous float64 [len(rows), n − start]
    is_triangular: bool = True  # whether a pair is excluded unless its column is greater than its row

    def get_first_column(self, part: slice) -> int:
        """Return a lower bound on the columns that are paired with `rows[part]`."""
        return self.start + part.start if self.is_triangular else self.start


class DistanceTask(NamedTuple):
    """What a pass does with one of the two distances."""

    is_exact: bool  # whether the last bits matter, as they do for ties
    bins: Bins | None = None
    ranks: Tensor | None = None  # float32, the mean rank of each bin

    @classmethod
    def for_moments(cls, sample: Tensor) -> Self:
        """Only sum the distances. Their last bits matter if the `sample` of them is almost constant."""
        return cls(bool(sample.min() >= sample.max() * (1 - 2**-20)))

    @classmethod
    def for_counts(cls, bins: Bins) -> Self:
        """Sum the distances, and count them in each bin."""
        return cls(bins.needs_exact_distances, bins)

    @classmethod
    def for_ranks(cls, bins: Bins, ranks: Tensor) -> Self:
        """Replace each distance by the rank of its bin."""
        return cls(bins.needs_exact_distances, bins, ranks)


class PairTask(NamedTuple):
    """One pass over the pairs."""

    sides: tuple[DistanceTask, DistanceTask]
    pivot: Pivot = Pivot(0.0, 0.0, 0.0)
    allows_float32: bool = False  # the result of `moments.tolerates_float32`

    @property
    def is_ranking(self) -> bool:
        """Whether the pass sums the products of ranks."""
        return self.sides[0].ranks is not None

    @property
    def is_counting(self) -> bool:
        """Whether the pass counts the distances in each bin."""
        return self.sides[0].bins is not None and not self.is_ranking


def get_cancellation_limit(space: Space, is_exact: bool) -> float | None:
    """Return the fraction of |a|² + |b|² down to which a matrix product is accurate enough. None means: use none."""
    if space.power != 2 or space.width <= MAX_NARROW_WIDTH:
        return None
    if not is_exact:
        return CANCELLATION_LIMIT
    has_exact_products = space.grid is not None and space.grid.span < 2**50
    return 0.0 if has_exact_products else None
