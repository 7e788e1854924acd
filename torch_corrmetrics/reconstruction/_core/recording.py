"""The argument of a reconstruction metric's `score`."""

from dataclasses import dataclass
from typing import Unpack

import torch
from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._metric.results import UndefinedScoreError
from torch_corrmetrics.reconstruction._core.circle import CircularFit
from torch_corrmetrics.reconstruction._core.inputs import as_ring
from torch_corrmetrics.reconstruction._core.options import Alignment, AlignmentOptions, Manifold
from torch_corrmetrics.reconstruction._core.points import CONSTANT_TARGET, FitRows
from torch_corrmetrics.reconstruction._core.procrustes import SpatialFit
from torch_corrmetrics.reconstruction._core.ring import align_ring

type Scores = dict[str, float | Tensor]


@dataclass
class Recording:
    """All the rows that a `ReconstructionMetric` has seen: at least 3, in order, and without NaN. Do not modify them.

    Attributes:
        embedding: `[n, e]`, in the dtype that it was given in, unless it was in degrees. Angles are in radians.
        target: `[n, d]` in float64; `[n, 1]` radians for angles. `[n, 0]` if the metric needs none and got none.
        manifold: `"circular"` or `"spatial"`.
        embedding_is_angles: whether the embedding holds angles, rather than points or features.
        index: `[n]`, each row's time step; None if the rows are consecutive and none was given.
    """

    embedding: Tensor
    target: Tensor
    manifold: Manifold
    embedding_is_angles: bool
    index: Tensor | None
    context: ExecutionContext
    dtypes: dict[str, torch.dtype]  # the original dtypes of the inputs, which bound their rounding error

    def align(self, rows: FitRows = None, **options: Unpack[Alignment]) -> CircularFit | SpatialFit:
        """Align the embedding with the target, as `ReconstructionError` does.

        Args:
            rows: a slice or tensor of the rows that the fit may use. Default: all.
            options: `center`, `allow_rotation`, `allow_reflection` and `allow_scaling`.

        Returns:
            The fit. Its `errors()` are the `[n]` distances that remain, of all the rows. It also has `correlation()`,
            `scale_factor()`, `offset`, `is_reflected`, and `check_varies()`, which raises if either side is constant.
        """
        alignment = AlignmentOptions(**options)
        if self.manifold == "spatial":
            fit = SpatialFit(self.embedding, self.target, alignment, rows)
            if fit.target_norm == 0:  # any embedding, scaled to a point, would have an error of 0
                raise UndefinedScoreError(CONSTANT_TARGET)
            return fit
        if as_ring(self.embedding).shape[1] == 2:
            return align_ring(self.embedding, self.target[:, 0], alignment, rows)[1]
        return CircularFit(self.embedding[:, 0].double(), self.target[:, 0], alignment, rows)
