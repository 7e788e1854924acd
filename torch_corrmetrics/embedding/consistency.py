"""How well one embedding predicts another linearly."""

from typing import Unpack

import torch
from torch import Tensor

from torch_corrmetrics._metric.functional import compute_stateless
from torch_corrmetrics._metric.inputs import Array
from torch_corrmetrics._metric.results import UndefinedScoreError
from torch_corrmetrics.embedding._core.base import EmbeddingMetric
from torch_corrmetrics.embedding._core.grams import Coordinates, compute_scatter_matrix, fill_lower_triangle
from torch_corrmetrics.embedding._core.options import (
    EmbeddingOptions,
)
from torch_corrmetrics.embedding._core.samples import Samples

_MIN_SAMPLES_PER_FEATURE = 10  # independent noise scores d/(n − 1), which this keeps at 0.1 or below


class LinearConsistency(EmbeddingMetric):
    """CEBRA's consistency between two runs: how well an affine map of `x_high` predicts `x_low`. 1 is best.

    The R² of the least-squares fit, averaged over the columns of `x_low` that are not constant. It is not symmetric. It
    reads the coordinates, so `metric` and `metric_low` have no effect. See Schneider et al. (2023).

    Independent noise scores d/(n − 1), for the d columns of `x_high`. So the score is NaN if d exceeds (n − 1)/10; use
    `CKA` for wide representations.

    Example:
        >>> LinearConsistency()(torch.arange(11), torch.arange(11) ** 2)
        tensor(0.9276, dtype=torch.float64)
    """

    higher_is_better = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    _needs_coordinates = True

    def score(self, samples: Samples) -> Tensor:
        samples.require(2, "a linear fit")
        high = Coordinates(samples._get_column("x_high"))
        low = Coordinates(samples._get_column("x_low"))
        min_sample_count = _MIN_SAMPLES_PER_FEATURE * high.width + 1
        if samples.n < min_sample_count:
            raise UndefinedScoreError(
                f"a fit from the {high.width:,} columns of `x_high` needs {min_sample_count:,} "
                f"samples or it fits noise, but there are {samples.n:,}; use `CKA` for wide representations"
            )
        scatter = fill_lower_triangle(compute_scatter_matrix([high, low], samples.context))
        norms = scatter.diagonal().clamp(min=0).sqrt()
        if not norms.isfinite().all():  # possible only with validate_args=False
            raise UndefinedScoreError("`x_high` or `x_low` holds NaN or inf")
        predictors = norms[: high.width].nonzero()[:, 0]
        targets = norms[high.width :].nonzero()[:, 0] + high.width
        for name, columns in (("x_high", predictors), ("x_low", targets)):
            if not len(columns):
                raise UndefinedScoreError(f"`{name}` is constant, so there is no variance to fit")
        correlations = scatter[predictors] / norms[predictors, None] / norms
        eigenvalues, eigenvectors = torch.linalg.eigh(correlations[:, predictors])
        # Collinear columns leave eigenvalues that are only rounding error.
        is_resolved = eigenvalues > 16 * len(predictors) * torch.finfo(torch.float64).eps * eigenvalues[-1]
        projections = eigenvectors[:, is_resolved].T @ correlations[:, targets]
        r_squared = (projections.square() / eigenvalues[is_resolved, None]).sum(0)
        return r_squared.clamp(max=1).mean()


def linear_consistency(
    x_high: Array, x_low: Array, *, index: Array | None = None, **options: Unpack[EmbeddingOptions]
) -> Tensor:
    """How well does an affine map of one embedding predict another? `LinearConsistency` has the formula.

    Args:
        x_high: `[n, ...]`, the embedding that predicts, with at most (n − 1)/10 columns.
        x_low: `[n, d]`, the embedding that is predicted.
        index: `[n]`, the samples' ids.
        options: those of `EmbeddingMetric`.

    Returns:
        An R² from 0 to 1, which is best.
    """
    return compute_stateless(LinearConsistency, options, x_high=x_high, x_low=x_low, index=index)
