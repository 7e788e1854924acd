"""How evenly an embedding covers the unit sphere."""

import math
from typing import Unpack

import torch
from torch import Tensor

from torch_corrmetrics._engine.row_sums import Gaussian, compute_row_sums
from torch_corrmetrics._engine.space import Space
from torch_corrmetrics._metric.functional import compute_stateless
from torch_corrmetrics._metric.inputs import Array, validate_number
from torch_corrmetrics.embedding._core.base import EmbeddingMetric
from torch_corrmetrics.embedding._core.options import (
    EmbeddingClassOptions,
    EmbeddingOptions,
)
from torch_corrmetrics.embedding._core.samples import Samples

_MAX_T = 100.0  # exp(−4·t), the smallest term, stays far above the range limit of float64


class Uniformity(EmbeddingMetric):
    """Wang and Isola's uniformity loss: 0 for a collapsed embedding, and lower the more evenly it covers the sphere.

    `ln mean_{i<j} exp(−t·‖uᵢ − uⱼ‖²)`, where u are the rows of `x_low` at unit length, whatever `metric_low` is. A zero
    row is orthogonal to all other rows.

    Args:
        t: the scale of the kernel, above 0 and at most 100.
        kwargs: the options of `EmbeddingMetric`.

    Example:
        >>> Uniformity(t=1)([[3, 0, 0], [0, 1, 0], [0, 0, 2]]).round(decimals=4)
        tensor(-2., dtype=torch.float64)
    """

    higher_is_better = False
    plot_upper_bound = 0.0
    required_inputs = ("x_low",)
    _needs_coordinates = True

    def __init__(self, t: float = 2, **kwargs: Unpack[EmbeddingClassOptions]) -> None:
        super().__init__(**kwargs)
        self.t = validate_number("t", t, low=math.ulp(0), high=_MAX_T)

    def update(self, x_low: Array, *, index: Array | None = None) -> None:  # type: ignore[override]
        """Add samples: their `[n, d]` embedding, and optionally their ids."""
        self._store_batch(x_low=x_low, index=index)

    def score(self, samples: Samples) -> Tensor:
        samples.require(2, "uniformity")
        space = Space(samples._create_unordered_space("x_low", "cosine").points)
        rows = torch.arange(samples.n, device=samples.device)
        sums = compute_row_sums(space, rows, Gaussian(self.t**-0.5), torch.zeros_like(rows), samples.context)
        return (sums.sum() / (samples.n * (samples.n - 1))).log()


def uniformity(
    x_low: Array, t: float = 2, *, index: Array | None = None, **options: Unpack[EmbeddingOptions]
) -> Tensor:
    """How evenly do the embedding's directions cover the sphere? `Uniformity` has the formula.

    Args:
        x_low: `[n, d]`, the embedding.
        t: the scale of the kernel.
        index: `[n]`, the samples' ids.
        options: those of `EmbeddingMetric`.

    Returns:
        A number from −4·t to 0. Lower is more uniform.
    """
    return compute_stateless(Uniformity, {"t": t, **options}, x_low=x_low, index=index)
