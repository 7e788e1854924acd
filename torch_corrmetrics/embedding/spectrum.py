"""Metrics of dimensional collapse, from the singular values of an embedding."""

import math
from typing import Unpack

import torch
from torch import Tensor

from torch_corrmetrics._engine.memory import check_fits
from torch_corrmetrics._metric.functional import compute_stateless
from torch_corrmetrics._metric.inputs import Array, check_choice
from torch_corrmetrics._metric.results import UndefinedScoreError
from torch_corrmetrics.embedding._core.base import EmbeddingMetric
from torch_corrmetrics.embedding._core.grams import Coordinates, compute_feature_gram, fill_lower_triangle
from torch_corrmetrics.embedding._core.options import (
    EmbeddingClassOptions,
    EmbeddingOptions,
    Spectrum,
)
from torch_corrmetrics.embedding._core.samples import Samples


class EffectiveRank(EmbeddingMetric):
    """RankMe: the number of dimensions that an embedding uses, from 1 to min(n, d). A low value indicates collapse.

    `exp(−Σ p·ln p)`, where p is the spectrum scaled to sum to 1. It reads the coordinates, so `metric_low` has no
    effect. See Garrido et al. (2023), "RankMe".

    Args:
        spectrum: the `"singular_values"` of the uncentred `x_low`, or the eigenvalues of its `"covariance"`.
        kwargs: the options of `EmbeddingMetric`.

    Example:
        >>> EffectiveRank()([[1, 0, 0], [0, 1, 0], [-1, 0, 0], [0, -1, 0]])
        tensor(2., dtype=torch.float64)
    """

    higher_is_better = True
    plot_lower_bound = 1.0
    required_inputs = ("x_low",)
    _needs_coordinates = True

    def __init__(self, spectrum: Spectrum = "singular_values", **kwargs: Unpack[EmbeddingClassOptions]) -> None:
        super().__init__(**kwargs)
        check_choice("spectrum", spectrum, Spectrum)
        self.spectrum = spectrum

    def update(self, x_low: Array, *, index: Array | None = None) -> None:  # type: ignore[override]
        """Add samples: their `[n, d]` embedding, and optionally their ids."""
        self._store_batch(x_low=x_low, index=index)

    def score(self, samples: Samples) -> Tensor:
        is_centred = self.spectrum == "covariance"
        eigenvalues = samples.get_or_compute(_compute_eigenvalues, is_centred)
        spectrum = eigenvalues if is_centred else eigenvalues.sqrt()
        return torch.special.entr(spectrum / spectrum.sum()).sum().exp()


def effective_rank(
    x_low: Array,
    spectrum: Spectrum = "singular_values",
    *,
    index: Array | None = None,
    **options: Unpack[EmbeddingOptions],
) -> Tensor:
    """How many dimensions does the embedding use? Also known as RankMe. `EffectiveRank` has the formula.

    Args:
        x_low: `[n, d]`, the embedding.
        spectrum: `"singular_values"` or `"covariance"`.
        index: `[n]`, the samples' ids.
        options: those of `EmbeddingMetric`.

    Returns:
        A number from 1 to min(n, d).
    """
    return compute_stateless(EffectiveRank, {"spectrum": spectrum, **options}, x_low=x_low, index=index)


class ParticipationRatio(EmbeddingMetric):
    """The number of dimensions that share the variance of an embedding, from 1 to min(n − 1, d).

    `(Σλ)² / Σλ²` over the eigenvalues λ of the covariance. It reads the coordinates, so `metric_low` has no effect.

    Example:
        >>> ParticipationRatio()([[1, 0, 5], [0, 1, 5], [-1, 0, 5], [0, -1, 5]])
        tensor(2., dtype=torch.float64)
    """

    higher_is_better = True
    plot_lower_bound = 1.0
    required_inputs = ("x_low",)
    _needs_coordinates = True

    def update(self, x_low: Array, *, index: Array | None = None) -> None:  # type: ignore[override]
        """Add samples: their `[n, d]` embedding, and optionally their ids."""
        self._store_batch(x_low=x_low, index=index)

    def score(self, samples: Samples) -> Tensor:
        gram = samples.get_or_compute(_compute_gram, True)
        return gram.trace().square() / gram.square().sum()  # these are Σλ and Σλ²


def participation_ratio(x_low: Array, *, index: Array | None = None, **options: Unpack[EmbeddingOptions]) -> Tensor:
    """How many dimensions share the embedding's variance? `ParticipationRatio` has the formula.

    Args:
        x_low: `[n, d]`, the embedding.
        index: `[n]`, the samples' ids.
        options: those of `EmbeddingMetric`.

    Returns:
        A number from 1 to min(n − 1, d).
    """
    return compute_stateless(ParticipationRatio, options, x_low=x_low, index=index)


def _compute_gram(samples: Samples, is_centred: bool) -> Tensor:
    """Return the smaller of `XᵀX` and `XXᵀ`, up to a factor. Both have the same nonzero eigenvalues."""
    samples.require(2, "a spectrum")
    coordinates = Coordinates(samples._get_column("x_low"))
    if coordinates.width <= samples.n:
        gram, sums = samples.get_or_compute(_compute_feature_gram)
        gram = fill_lower_triangle(gram).addr_(sums, sums, alpha=-1 / samples.n)
        if not is_centred:
            mean = coordinates.origin + sums / samples.n
            gram.addr_(mean, mean, alpha=samples.n)
    else:
        check_fits(
            16 * samples.n * coordinates.width, samples.device, "A float64 copy of `x_low`", "Set `max_samples`."
        )
        points = coordinates.get_rows(slice(None)).double()
        if is_centred:
            points = points - coordinates.origin  # exact for constant rows, unlike the mean
            points -= points.mean(0)
        gram = points @ points.T
    trace = float(gram.trace())
    if not math.isfinite(trace):  # possible only with validate_args=False
        raise UndefinedScoreError("`x_low` holds NaN or inf")
    if trace <= 0:
        raise UndefinedScoreError("`x_low` is constant, so its spectrum is 0")
    return gram


def _compute_feature_gram(samples: Samples) -> tuple[Tensor, Tensor]:
    return compute_feature_gram([Coordinates(samples._get_column("x_low"))], samples.context)


def _compute_eigenvalues(samples: Samples, is_centred: bool) -> Tensor:
    eigenvalues = torch.linalg.eigvalsh(samples.get_or_compute(_compute_gram, is_centred))
    # Rounding leaves zero eigenvalues at up to about √d·ε of the largest, and their square roots would add up.
    threshold = 4 * math.sqrt(len(eigenvalues)) * torch.finfo(torch.float64).eps * eigenvalues[-1]
    return eigenvalues.where(eigenvalues > threshold, 0)
