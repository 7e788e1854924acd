"""How far the aligned embedding lies from the target, on the fitted rows and on held-out ones."""

import math
from typing import Any, Unpack

import torch
from torch import Tensor

from torch_corrmetrics._metric.functional import compute_stateless
from torch_corrmetrics._metric.inputs import Array
from torch_corrmetrics._metric.results import UndefinedScoreError, call_or_nan
from torch_corrmetrics.reconstruction._core.base import AligningMetric
from torch_corrmetrics.reconstruction._core.circle import CircularFit, wrap_angles_
from torch_corrmetrics.reconstruction._core.options import AligningClassOptions, AligningOptions, Manifold, SplitKind
from torch_corrmetrics.reconstruction._core.points import (
    MAX_ROUNDING_ERROR,
    CenteredPoints,
    compute_finite_max_abs,
    get_epsilon,
    rescale_to_safe_range,
)
from torch_corrmetrics.reconstruction._core.procrustes import SpatialFit
from torch_corrmetrics.reconstruction._core.recording import Recording, Scores
from torch_corrmetrics.reconstruction._core.split import SPLIT_KEYS, Split, summarize_errors

ERROR_KEYS = {"error": False, "correlation": True, "rotation_offset": None, "is_reflected": None, "scale_factor": None}


def _summarize_fit(fit: CircularFit | SpatialFit) -> Scores:
    """Return the result of `ReconstructionError`."""
    return {
        "error": fit.errors().mean().item(),
        "correlation": call_or_nan(fit.correlation),
        "rotation_offset": fit.offset,
        "is_reflected": fit.is_reflected,
        "scale_factor": call_or_nan(fit.scale_factor),
    }


def _compute_velocity_correlation(fit: CircularFit, recording: Recording) -> Tensor:
    """Return Pearson's correlation of the wrapped steps between consecutive rows."""
    fit.check_varies()
    steps = wrap_angles_(torch.stack((fit.aligned, fit.target)).diff())
    if recording.index is not None:
        steps = steps[:, recording.index.diff() == 1]
    if steps.shape[1] < 2:
        raise UndefinedScoreError("velocities need at least 2 pairs of rows whose ids differ by 1")
    inputs = {"embedding": recording.embedding, "target": recording.target}
    step_ranges = (steps.amax(1) - steps.amin(1)).tolist()
    for (name, values), step_range in zip(inputs.items(), step_ranges, strict=True):
        if step_range <= MAX_ROUNDING_ERROR and step_range <= _bound_step_error(values, recording.dtypes[name]):
            raise UndefinedScoreError(f"the {name} turns at a constant speed, so velocities cannot be correlated")
    return torch.corrcoef(steps)[0, 1]


def _bound_step_error(values: Tensor, dtype: torch.dtype) -> float:
    """Return how much rounding to `dtype` can vary the steps of `[n, 1]` angles or of `[n, 2]` points."""
    if values.shape[1] == 1:
        magnitude = compute_finite_max_abs(values)
    else:
        points = rescale_to_safe_range(values)[0]
        radius = CenteredPoints(points).compute_norm() / math.sqrt(len(points))
        magnitude = math.pi + compute_finite_max_abs(points) / radius
    return 1e-10 + 4 * get_epsilon(dtype) * magnitude


class ReconstructionError(AligningMetric):
    """How far the embedding lies from the target, once it is aligned as well as it can be.

    The result is a dict:

    - `error`: the mean of `|wrap(target − aligned)|` in radians, or of `‖target − aligned‖` in the target's units.
    - `correlation`: the circular correlation, or Pearson's over all coordinates with each axis centred.
    - `rotation_offset` in [0, 2π) (0 if spatial), `is_reflected` (0 or 1), `scale_factor` (1 if circular).

    Args:
        manifold: `"circular"` for a target of angles, `"spatial"` for positions.
        kwargs: those below, and the options of `ReconstructionMetric`.

    Keyword Args:
        center (str): the point about which a ring's angles are taken: `"fit"`, the least-squares circle's; `"mean"`,
            the centroid; or `"auto"`, the default, for whichever aligns best, each also fitted without outliers.
        allow_rotation (bool): whether angles may be offset, and positions rotated.
        allow_reflection (bool): whether the embedding may be mirrored.
        allow_scaling (bool): whether positions may be scaled.

    Example:
        >>> angle = torch.linspace(0, 3, 50)
        >>> ring = torch.stack([(angle - 0.5).cos(), (angle - 0.5).sin()], dim=1)
        >>> result = ReconstructionError()(ring, angle)
        >>> round(result["error"].item(), 4), round(result["rotation_offset"].item(), 4)
        (0.0, 0.5)
    """

    higher_is_better = False
    result_keys = ERROR_KEYS

    def score(self, recording: Recording) -> Scores:
        return _summarize_fit(recording.align(**self.alignment))


def reconstruction_error(
    embedding: Array,
    target: Array,
    index: Array | None = None,
    *,
    manifold: Manifold = "circular",
    **options: Unpack[AligningOptions],
) -> Any:
    """How far the aligned embedding lies from the target. See `ReconstructionError`.

    Args:
        embedding: `[n, 2]` points on a ring or `[n]` angles; for positions, `[n]` or `[n, e]`.
        target: `[n]` angles, or `[n]` or `[n, d]` positions.
        index: `[n]`, each row's time step.
        manifold: `"circular"` or `"spatial"`.
        options: those of the class.

    Returns:
        A dict of `error`, `correlation`, `rotation_offset`, `is_reflected` and `scale_factor`.
    """
    return compute_stateless(
        ReconstructionError, {"manifold": manifold, **options}, embedding=embedding, target=target, index=index
    )


class AlignmentMetrics(AligningMetric):
    """The result of `ReconstructionError`, and for a circular manifold two more entries.

    - `velocity_correlation`: Pearson's correlation of the wrapped steps of the aligned embedding and of the target,
      between rows whose ids differ by 1. It is NaN if either speed is constant up to rounding.
    - `variance_ratio`: the embedding's circular variance `1 − |mean e^{iθ}|` over the target's.

    Velocities depend on the order of the rows, so on several ranks `update` needs `index`.

    Args:
        manifold: `"circular"` for a target of angles in radians, `"spatial"` for positions.
        kwargs: the other options of `ReconstructionError`.

    Example:
        >>> angle = torch.linspace(0, 2, 50) ** 2
        >>> round(AlignmentMetrics(key="velocity_correlation")(1 - angle, angle).item(), 4)
        1.0
    """

    higher_is_better = None
    result_keys = ERROR_KEYS | {"velocity_correlation": True, "variance_ratio": None}

    def __init__(self, manifold: Manifold = "circular", **kwargs: Unpack[AligningClassOptions]) -> None:
        self.depends_on_order = manifold == "circular"
        if manifold == "spatial":
            self.result_keys = ERROR_KEYS
        super().__init__(manifold, **kwargs)

    def score(self, recording: Recording) -> Scores:
        fit = recording.align(**self.alignment)
        scores = _summarize_fit(fit)
        if isinstance(fit, CircularFit):
            scores["velocity_correlation"] = call_or_nan(_compute_velocity_correlation, fit, recording)
            scores["variance_ratio"] = call_or_nan(fit.moments.compute_variance_ratio)
        return scores


def alignment_metrics(
    embedding: Array,
    target: Array,
    index: Array | None = None,
    *,
    manifold: Manifold = "circular",
    **options: Unpack[AligningOptions],
) -> Any:
    """The aligned embedding's error, and whether it moves as the target does. See `AlignmentMetrics`.

    Args:
        embedding: `[n, 2]` points on a ring or `[n]` angles; for positions, `[n]` or `[n, e]`.
        target: `[n]` angles, or `[n]` or `[n, d]` positions.
        index: `[n]`, each row's time step.
        manifold: `"circular"` or `"spatial"`.
        options: those of the class.

    Returns:
        The dict of `reconstruction_error`, and for angles `velocity_correlation` and `variance_ratio`.
    """
    return compute_stateless(
        AlignmentMetrics, {"manifold": manifold, **options}, embedding=embedding, target=target, index=index
    )


class EmbeddingQuality(AligningMetric):
    """The error on held-out rows, of a centre and an alignment fitted on the train rows alone.

    The result is a dict of `train_error`, `test_error` and `generalization_gap = test_error − train_error`.
    `test_error` pools the test rows of all folds, and `train_error` is the mean over the folds.
    The split depends on the order of the rows, so on several ranks `update` needs `index`.

    Args:
        train_fraction: the share of the rows in each train set.
        random_state: the seed of `split="random"`.
        split: `"blocked_folds"` holds out each of several contiguous folds in turn, `"block"` the last rows, and
            `"random"` a random subset, which suits independent samples only. If it is not set, it is
            `"blocked_folds"`, and the scores are undefined for rows that are sorted by the target.
        manifold: `"circular"` or `"spatial"`.
        kwargs: the options of `ReconstructionError`.

    Example:
        >>> angle = torch.linspace(0, 6, 100)
        >>> drifted = torch.cat([angle[:80], angle[80:] + 0.25])
        >>> round(EmbeddingQuality(split="block", key="generalization_gap")(drifted, angle).item(), 4)
        0.25
    """

    higher_is_better = False
    result_keys = SPLIT_KEYS
    depends_on_order = True

    def __init__(
        self,
        train_fraction: float = 0.8,
        random_state: int = 42,
        *,
        split: SplitKind | None = None,
        manifold: Manifold = "circular",
        **kwargs: Unpack[AligningClassOptions],
    ) -> None:
        super().__init__(manifold, **kwargs)
        self.split = Split(train_fraction, random_state, split)

    def score(self, recording: Recording) -> dict[str, float]:
        train_means = []
        test_errors = []
        for fold in self.split.iterate_folds(recording):
            fit = fold.recording.align(fold.train, **self.alignment)
            fit.check_varies()
            errors = fit.errors()
            train_means.append(errors[fold.train].mean().item())
            test_errors.append(errors[fold.test].clone())  # a view would keep all the fold's errors alive
        return summarize_errors(train_means, torch.cat(test_errors))


def embedding_quality(
    embedding: Array,
    target: Array,
    index: Array | None = None,
    *,
    manifold: Manifold = "circular",
    train_fraction: float = 0.8,
    random_state: int = 42,
    split: SplitKind | None = None,
    **options: Unpack[AligningOptions],
) -> Any:
    """The error of the alignment on held-out rows. See `EmbeddingQuality`.

    Args:
        embedding: `[n, 2]` points on a ring or `[n]` angles; for positions, `[n]` or `[n, e]`.
        target: `[n]` angles, or `[n]` or `[n, d]` positions.
        index: `[n]`, each row's time step.
        manifold: `"circular"` or `"spatial"`.
        train_fraction: the share of the rows that is fitted on.
        random_state: the seed of `split="random"`.
        split: `"blocked_folds"` (the default), `"block"` or `"random"`. `DecodingAccuracy` describes them.
        options: those of the class.

    Returns:
        A dict of `train_error`, `test_error` and `generalization_gap`.
    """
    class_options = {
        "manifold": manifold,
        "train_fraction": train_fraction,
        "random_state": random_state,
        "split": split,
        **options,
    }
    return compute_stateless(EmbeddingQuality, class_options, embedding=embedding, target=target, index=index)
