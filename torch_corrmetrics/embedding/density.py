"""Comparing the density around each sample in the data and in the embedding."""

import math
from typing import Unpack

import torch
from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.row_sums import Gaussian, compute_max_distance, compute_row_sums
from torch_corrmetrics._engine.space import Space
from torch_corrmetrics._metric.functional import compute_stateless
from torch_corrmetrics._metric.inputs import Array, validate_number
from torch_corrmetrics._metric.results import UndefinedScoreError
from torch_corrmetrics.embedding._core.base import EmbeddingMetric
from torch_corrmetrics.embedding._core.options import EmbeddingClassOptions, EmbeddingOptions
from torch_corrmetrics.embedding._core.samples import Samples

_MAX_KERNEL_VALUE = 0.9  # above this mean, the kernel is too wide to resolve differences of density


class DensityDivergence(EmbeddingMetric):
    """How far the density around each sample differs between the data and the embedding, as a dict. Lower is better.

    With `p_i ∝ Σ_j exp(−(d_ij / max d)² / sigma)` in the data, j = i included, and q likewise in the embedding:
    `kl_divergence = Σ p·ln(p/q)` and `distance_to_measure = Σ |p − q|`. They equal zadu's `kl_div` and `dtm`.

    Both are NaN if, in either space, the median sample's mean kernel value exceeds 0.9. That happens when one far
    sample sets `max d`, and all densities would then look equal.

    Args:
        sigma: the kernel's squared width, as a share of the squared largest distance.
        kwargs: the options of `EmbeddingMetric`.

    Example:
        >>> DensityDivergence(key="distance_to_measure")([0, 1, 3, 7], [0, 5, 6, 20])
        tensor(0.1338, dtype=torch.float64)
    """

    higher_is_better = False
    plot_lower_bound = 0.0
    result_keys = ("kl_divergence", "distance_to_measure")

    def __init__(self, sigma: float = 0.1, **kwargs: Unpack[EmbeddingClassOptions]) -> None:
        super().__init__(**kwargs)
        self.sigma = validate_number("sigma", sigma, low=0, open=True)

    def score(self, samples: Samples) -> dict[str, Tensor]:
        samples.require(3, "a comparison of densities")
        p = self._compute_distribution("x_high", samples._high_space, samples)
        q = self._compute_distribution("x_low", samples._low_space, samples)
        return {"kl_divergence": (p * (p / q).log()).sum().clamp(min=0), "distance_to_measure": (p - q).abs().sum()}

    def _compute_distribution(self, name: str, space: Space, samples: Samples) -> Tensor:
        if space.is_constant:
            raise UndefinedScoreError(f"`{name}` is constant, so there is no distance to scale the kernel by")
        # Cached in the space, so that all embeddings of one dataset share the densities of `x_high`.
        densities = space.get_or_compute(_compute_densities, self.sigma, samples.context)
        median_kernel_value = float(densities.quantile(0.5)) / samples.n
        if median_kernel_value > _MAX_KERNEL_VALUE:
            raise UndefinedScoreError(
                f"the kernel covers nearly all of `{name}` (the median sample's mean kernel value is "
                f"{median_kernel_value:.3f}), because its width follows the largest distance. The furthest sample is "
                f"{_describe_row(int(densities.argmin()), samples)}: drop it, or pass a smaller `sigma`"
            )
        return densities / densities.sum()


def density_divergence(
    x_high: Array, x_low: Array, sigma: float = 0.1, *, index: Array | None = None, **options: Unpack[EmbeddingOptions]
) -> dict[str, Tensor]:
    """Is the embedding crowded where the data are? `DensityDivergence` has the formula.

    Args:
        x_high: `[n, ...]`, the data, dense or sparse.
        x_low: `[n, d]`, the embedding.
        sigma: the kernel's squared width, as a share of the squared largest distance.
        index: `[n]`, the samples' ids.
        options: those of `EmbeddingMetric`.

    Returns:
        `kl_divergence` and `distance_to_measure`.
    """
    return compute_stateless(DensityDivergence, {"sigma": sigma, **options}, x_high=x_high, x_low=x_low, index=index)


def _compute_densities(space: Space, sigma: float, context: ExecutionContext) -> Tensor:
    """Return each row's sum of kernel values, including the 1 for the row itself."""
    kernel = Gaussian(space.get_or_compute(compute_max_distance, context) * math.sqrt(sigma))
    rows = torch.arange(space.n, device=space.device)
    return compute_row_sums(space, rows, kernel, torch.zeros_like(rows), context)[:, 0] + 1


def _describe_row(space_row: int, samples: Samples) -> str:
    row = space_row if samples._space_order is None else int(samples._space_order[space_row])
    if samples.index is not None:
        return f"the one with `index` {int(samples.index[row])}"
    return f"row {row} of the `max_samples` subset" if samples.n == samples.settings.max_samples else f"row {row}"
