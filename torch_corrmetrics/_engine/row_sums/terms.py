"""The functions of a distance that `compute_row_sums` sums."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

type Term = Callable[[Tensor], Tensor]  # from float64 distances, which it may overwrite, to one value per distance


@dataclass(frozen=True)
class Gaussian:
    """The term `exp(−(d / width)²)`, which the kernels implement."""

    width: float

    def __call__(self, distances: Tensor) -> Tensor:
        return distances.div_(self.width).square_().neg_().exp_()
