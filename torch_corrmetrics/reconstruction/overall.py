"""One score for a reconstruction."""

import math
from collections.abc import Mapping
from typing import Any, Unpack

from torch_corrmetrics._metric.functional import compute_stateless
from torch_corrmetrics._metric.inputs import Array, validate_weights
from torch_corrmetrics._metric.results import call_or_nan, warn_undefined
from torch_corrmetrics.reconstruction._core.base import AligningMetric
from torch_corrmetrics.reconstruction._core.cross_validation import cross_validate_decoder
from torch_corrmetrics.reconstruction._core.options import AligningClassOptions, AligningOptions, Manifold, SplitKind
from torch_corrmetrics.reconstruction._core.procrustes import SpatialFit
from torch_corrmetrics.reconstruction._core.recording import Recording, Scores
from torch_corrmetrics.reconstruction._core.split import SPLIT_KEYS, SortedTargetError, Split

DEFAULT_WEIGHTS = {"reconstruction_error": 0.4, "correlation": 0.3, "decoding_accuracy": 0.3}
OVERALL_KEYS = {
    "reconstruction_error": False,
    "correlation": True,
    "rotation_offset": None,
    "is_reflected": None,
    "decoding_train_error": False,
    "decoding_test_error": False,
    "generalization_gap": False,
    "overall_reconstruction_score": True,
}


class ManifoldReconstructionScore(AligningMetric):
    """Alignment and linear decoding in one score between 0 and 1, which does not depend on the target's units.

    `overall_reconstruction_score` is the weighted mean of `1 − min(error/s, 1)`, `max(correlation, 0)` and
    `1 − min(test_error/s, 1)`, where `s` is π, or a spatial target's root-mean-square distance from its mean.
    An undefined correlation counts as 0. The other keys are those of `ReconstructionError` and `DecodingAccuracy`:
    `reconstruction_error`, `correlation`, `rotation_offset`, `is_reflected`, `decoding_train_error`,
    `decoding_test_error` and `generalization_gap`. On several ranks `update` needs `index`.

    Args:
        weights: for `"reconstruction_error"`, `"correlation"` and `"decoding_accuracy"`; 0.4, 0.3 and 0.3 by default.
            They are scaled to sum to 1, and a missing key weighs 0.
        random_state: the seed of `split="random"`.
        train_fraction: the share of the rows that the decoder is fitted on.
        split: `"blocked_folds"` (the default), `"block"` or `"random"`. `DecodingAccuracy` describes them.
        manifold: `"circular"` or `"spatial"`.
        kwargs: the options of `ReconstructionError`.

    Example:
        >>> import torch
        >>> position = torch.cartesian_prod(torch.tensor([2, 0, 4, 1, 3]), torch.arange(4))
        >>> metric = ManifoldReconstructionScore(manifold="spatial", key="overall_reconstruction_score")
        >>> round(metric(3 * position.flip(1) + 7, position).item(), 6)
        1.0
    """

    higher_is_better = True
    result_keys = OVERALL_KEYS
    depends_on_order = True

    def __init__(
        self,
        weights: Mapping[str, float] | None = None,
        random_state: int = 42,
        *,
        train_fraction: float = 0.8,
        split: SplitKind | None = None,
        manifold: Manifold = "circular",
        **kwargs: Unpack[AligningClassOptions],
    ) -> None:
        super().__init__(manifold, **kwargs)
        self.weights = validate_weights(weights, DEFAULT_WEIGHTS)
        self.split = Split(train_fraction, random_state, split)

    def score(self, recording: Recording) -> Scores:
        fit = recording.align(**self.alignment)
        try:
            decoding = cross_validate_decoder(recording, self.split).errors
        except SortedTargetError as cause:  # the alignment does not depend on the split
            decoding = dict.fromkeys(SPLIT_KEYS, float(warn_undefined(str(cause))))
        error = fit.errors().mean().item()
        correlation = float(call_or_nan(fit.correlation))
        error_scale = fit.compute_target_radius() if isinstance(fit, SpatialFit) else math.pi
        parts = {
            "reconstruction_error": 1 - min(error / error_scale, 1),
            "correlation": correlation if correlation > 0 else 0,  # NaN counts as 0 too
            "decoding_accuracy": 1 - min(decoding["test_error"] / error_scale, 1),  # NaN stays NaN
        }
        overall_score = sum(weight * parts[name] for name, weight in self.weights.items() if weight)
        return {
            "reconstruction_error": error,
            "correlation": correlation,
            "rotation_offset": fit.offset,
            "is_reflected": fit.is_reflected,
            "decoding_train_error": decoding["train_error"],
            "decoding_test_error": decoding["test_error"],
            "generalization_gap": decoding["generalization_gap"],
            "overall_reconstruction_score": overall_score,
        }


def manifold_reconstruction_score(
    embedding: Array,
    target: Array,
    index: Array | None = None,
    *,
    manifold: Manifold = "circular",
    weights: Mapping[str, float] | None = None,
    random_state: int = 42,
    train_fraction: float = 0.8,
    split: SplitKind | None = None,
    **options: Unpack[AligningOptions],
) -> Any:
    """Alignment and linear decoding in one score between 0 and 1. See `ManifoldReconstructionScore`.

    Args:
        embedding: `[n, 2]` points on a ring or `[n]` angles; for positions, `[n]` or `[n, e]`.
        target: `[n]` angles, or `[n]` or `[n, d]` positions.
        index: `[n]`, each row's time step.
        manifold: `"circular"` or `"spatial"`.
        weights: for `"reconstruction_error"`, `"correlation"` and `"decoding_accuracy"`.
        train_fraction: the share of the rows that is fitted on.
        random_state: the seed of `split="random"`.
        split: `"blocked_folds"` (the default), `"block"` or `"random"`. `DecodingAccuracy` describes them.
        options: those of the class.

    Returns:
        A dict of `overall_reconstruction_score` and its parts.
    """
    class_options = {
        "manifold": manifold,
        "weights": weights,
        "random_state": random_state,
        "train_fraction": train_fraction,
        "split": split,
        **options,
    }
    return compute_stateless(
        ManifoldReconstructionScore, class_options, embedding=embedding, target=target, index=index
    )
