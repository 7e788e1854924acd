"""The similarity of two representations of the same samples, up to rotation and scale."""

import math
from typing import Unpack

from torch import Tensor

from torch_corrmetrics._engine.all_pairs import compute_correlation
from torch_corrmetrics._engine.sparse import csr
from torch_corrmetrics._metric.functional import compute_stateless
from torch_corrmetrics._metric.inputs import Array, check_choice
from torch_corrmetrics._metric.results import UndefinedScoreError
from torch_corrmetrics.embedding._core.base import EmbeddingMetric
from torch_corrmetrics.embedding._core.grams import Coordinates
from torch_corrmetrics.embedding._core.hsic import MAX_FEATURE_COUNT, DistanceGram, GramSource, compute_hsic
from torch_corrmetrics.embedding._core.options import EmbeddingClassOptions, EmbeddingOptions
from torch_corrmetrics.embedding._core.samples import Samples


class CKA(EmbeddingMetric):
    """Linear centred kernel alignment: 1 if two representations differ only by a rotation, a shift and a scale.

    `HSIC(K, L) / √(HSIC(K, K)·HSIC(L, L))` for the Gram matrices K and L of the two inputs, and symmetric in them.
    With the biased HSIC and centred inputs, that is `‖XᵀY‖² / (‖XᵀX‖·‖YᵀY‖)`. See Kornblith et al. (2019),
    "Similarity of neural network representations revisited".

    Under `"cosine"` and `"correlation"` the rows are first scaled to unit length, as for those distances. A precomputed
    matrix is taken to hold Euclidean distances. `"manhattan"` has no Gram matrix, and is an error.

    Args:
        debiased: use the unbiased HSIC, which needs 4 samples. Unrelated inputs then score near 0, and may fall below
            it. With `False`, their score grows with d/n: independent noise of shape 1,000×768 scores 0.43.
        kwargs: the options of `EmbeddingMetric`.

    Example:
        >>> CKA(debiased=False)([[0, 0], [1, 0], [0, 1], [1, 1]], [0, 1, 0, 1])
        tensor(0.7071, dtype=torch.float64)
    """

    higher_is_better = True
    plot_upper_bound = 1.0

    def __init__(self, debiased: bool = True, **kwargs: Unpack[EmbeddingClassOptions]) -> None:
        super().__init__(**kwargs)
        check_choice("debiased", debiased, (True, False))
        self.debiased = debiased

    def _check_distances(self, metric: str, metric_low: str) -> None:
        if "manhattan" in (metric, metric_low):
            raise ValueError(
                "CKA does not support `metric` or `metric_low` = 'manhattan'. "
                "Use 'euclidean', 'cosine' or 'correlation'."
            )

    def score(self, samples: Samples) -> float:
        samples.require(4 if self.debiased else 3, "the debiased CKA" if self.debiased else "CKA")
        high = _create_gram_source(samples, "x_high", samples.settings.metric)
        low = _create_gram_source(samples, "x_low", samples.settings.metric_low)
        values, diagonals, rounding_errors = (
            tensor.tolist() for tensor in compute_hsic(high, low, self.debiased, samples.context)
        )
        if not math.isfinite(sum(diagonals)):  # possible only with validate_args=False
            raise UndefinedScoreError("`x_high` or `x_low` holds NaN or inf")
        for i, name in enumerate(("x_high", "x_low")):
            if diagonals[i] == 0:
                raise UndefinedScoreError(f"`{name}` is constant, so its Gram matrix is 0")
            if values[i][i] <= rounding_errors[i]:
                raise UndefinedScoreError(
                    f"the unbiased HSIC of `{name}` with itself is 0 within rounding, as when all its rows but one are "
                    "equal, or all are equally far apart"
                )
        return compute_correlation(values[0][1], values[0][0], values[1][1])


def cka(
    x_high: Array,
    x_low: Array,
    debiased: bool = True,
    *,
    index: Array | None = None,
    **options: Unpack[EmbeddingOptions],
) -> Tensor:
    """How alike are two representations, up to a rotation and a scale? `CKA` has the formula.

    Args:
        x_high: `[n, ...]`, one representation. It may be sparse.
        x_low: `[n, ...]`, the other, of any width.
        debiased: use the unbiased HSIC.
        index: `[n]`, the samples' ids.
        options: those of `EmbeddingMetric`.

    Returns:
        A number up to 1.
    """
    return compute_stateless(CKA, {"debiased": debiased, **options}, x_high=x_high, x_low=x_low, index=index)


def _create_gram_source(samples: Samples, name: str, metric: str) -> GramSource:
    points = samples._get_column(name)
    if csr.is_csr(points) and points.shape[1] <= min(samples.n, MAX_FEATURE_COUNT):
        return Coordinates(points, normalization=None if metric == "euclidean" else metric)
    if not csr.is_csr(points) and metric == "euclidean":
        return Coordinates(points)
    space = samples._create_unordered_space(name)
    return Coordinates(space.points) if space.has_coordinates else DistanceGram(space)
