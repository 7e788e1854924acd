"""The co-ranking curve as two numbers: one for small neighbourhoods and one for large ones."""

import math
from typing import Unpack

from torch import Tensor

from torch_corrmetrics._engine.space import divide_exactly
from torch_corrmetrics._metric.functional import compute_stateless
from torch_corrmetrics._metric.inputs import Array
from torch_corrmetrics._metric.results import UndefinedScoreError, warn_undefined
from torch_corrmetrics.embedding._core.options import QueryOptions
from torch_corrmetrics.embedding.co_ranking import CoRanking, CoRankingMetric

# The peak must exceed 0.5/√n: that of a scrambled embedding of 200 samples is below 0.35/√n, and lower for more
# samples. The threshold is capped at its value for 100 samples, so that small examples have a score.
_NOISE_LEVEL = 0.5
_MIN_NOISE_SAMPLE_COUNT = 100
_TIE_TOLERANCE = 2.0**-50  # the rounding error between two equal values of `q_nx − k/(n − 1)`


class LocalGlobalQuality(CoRankingMetric):
    """Lee and Verleysen's split of `CoRankingCurve`'s `q_nx` into a local and a global part, as a dict. 1 is best.

    `k_max` is the least k at which `q_nx − k/(n − 1)` peaks. `q_local` is the mean of `q_nx` up to it, and `q_global`
    the mean above it, to n − 2. Both rise with `k_max`, so report all three.

    All are NaN if the peak is within noise of chance: no higher than `0.5/√n`, nor than 0.05.

    Example:
        >>> LocalGlobalQuality(key="q_local")([0, 1, 3, 7], [0, 5, 6, 20])
        tensor(0.7500, dtype=torch.float64)
    """

    result_keys = {"k_max": None, "q_local": True, "q_global": True}  # noqa: RUF012

    def score_curve(self, curve: CoRanking) -> dict[str, Tensor | int]:
        k, q_nx, _ = curve
        n = len(k) + 2
        above_chance = q_nx - k.double() / (n - 1)
        peak = above_chance.max()
        # A scrambled embedding peaks at a random k, and at a large k both means would exceed a good embedding's.
        if peak <= _NOISE_LEVEL / math.sqrt(max(n, _MIN_NOISE_SAMPLE_COUNT)):
            raise UndefinedScoreError("`x_low` preserves no more neighbours than chance, so the curve has no peak")
        k_max = int((above_chance >= peak - _TIE_TOLERANCE).int().argmax()) + 1
        q_local = divide_exactly(q_nx[:k_max].sum(), k_max)
        if k_max == n - 2:
            q_global = warn_undefined("the curve peaks at its last k, so `q_global` has no values", k.device)
        else:
            q_global = divide_exactly(q_nx[k_max:].sum(), n - 2 - k_max)
        return {"k_max": k_max, "q_local": q_local, "q_global": q_global}


def local_global_quality(
    x_high: Array, x_low: Array, *, index: Array | None = None, **options: Unpack[QueryOptions]
) -> dict[str, Tensor]:
    """How well are small and large neighbourhoods kept? `LocalGlobalQuality` has the formula.

    Args:
        x_high: `[n, ...]`, the data, dense or sparse.
        x_low: `[n, d]`, the embedding.
        index: `[n]`, the samples' ids.
        options: `n_queries` and `seed`, and those of `EmbeddingMetric`.

    Returns:
        `k_max`, `q_local` and `q_global`.
    """
    return compute_stateless(LocalGlobalQuality, options, x_high=x_high, x_low=x_low, index=index)
