"""How well a decoder reads the target from features of any width."""

from dataclasses import dataclass
from typing import Any, Unpack

import torch
from torch import Tensor

from torch_corrmetrics._engine.space import Distance
from torch_corrmetrics._metric.functional import compute_stateless
from torch_corrmetrics._metric.inputs import Array, check_choice, check_option_unset, validate_integer
from torch_corrmetrics._metric.results import call_or_nan
from torch_corrmetrics._metric.torch_modes import disable_torch_modes
from torch_corrmetrics.reconstruction._core.base import ReconstructionMetric
from torch_corrmetrics.reconstruction._core.cross_validation import (
    compute_r_squared,
    cross_validate_decoder,
    encode_angles,
    encode_target,
)
from torch_corrmetrics.reconstruction._core.inputs import (
    InputFormat,
    as_rows,
    as_target,
    convert_inputs,
    convert_to_radians,
    move_result,
)
from torch_corrmetrics.reconstruction._core.least_squares import solve_least_squares
from torch_corrmetrics.reconstruction._core.neighbor_decoder import NeighborDecoder
from torch_corrmetrics.reconstruction._core.options import (
    Decoder,
    Manifold,
    NanPolicy,
    RecordingClassOptions,
    RecordingOptions,
    SplitKind,
    Unit,
)
from torch_corrmetrics.reconstruction._core.points import CenteredPoints, compute_median, transpose_to_float64
from torch_corrmetrics.reconstruction._core.recording import Recording, Scores
from torch_corrmetrics.reconstruction._core.split import SPLIT_KEYS, Split


@dataclass(frozen=True, eq=False)
class LinearDecoder:
    """Maps an embedding to `[n]` angles in [−π, π], or to positions shaped like the target. NaN rows give NaN.

    Attributes:
        mean: `[d, 1]`, the features' mean.
        weights: `[t, d]`, for the centred features. For angles the outputs are the sine and the cosine.
        intercept: `[t, 1]`.
        manifold: `"circular"` or `"spatial"`.
        flat: whether positions are returned as `[n]`.
        embedding_unit: if the embedding holds angles, their unit. The features are then their sines and cosines.
    """

    mean: Tensor
    weights: Tensor
    intercept: Tensor
    manifold: str
    flat: bool
    embedding_unit: Unit | None = None

    @disable_torch_modes
    def __call__(self, embedding: Array) -> Tensor:
        (features,), device = convert_inputs(embedding=embedding)
        width = len(self.mean) // 2 if self.embedding_unit else len(self.mean)
        features = as_rows("embedding", features, (width,), f"[n, {width}], as in the fit")
        if self.embedding_unit:
            features = encode_angles(convert_to_radians(features, self.embedding_unit))
        centered = transpose_to_float64(features).sub_(self.mean.to(features.device))
        outputs = torch.addmm(self.intercept.to(features.device), self.weights.to(features.device), centered)
        if self.manifold == "circular":
            return move_result(torch.atan2(outputs[0], outputs[1]), device)
        return move_result(outputs[0] if self.flat else outputs.T.contiguous(), device)


@disable_torch_modes
def fit_decoder(
    embedding: Array,
    target: Array,
    manifold: Manifold = "circular",
    *,
    nan_policy: NanPolicy = "raise",
    unit: Unit | None = None,
    embedding_unit: Unit | None = None,
) -> LinearDecoder:
    """Fit the decoder of `DecodingAccuracy` on all the rows.

    Args:
        embedding: `[n]` or `[n, e]` features.
        target: `[n]` angles, or `[n]` or `[n, d]` positions.
        manifold: `"circular"` or `"spatial"`.
        nan_policy: `"omit"` drops the rows that hold NaN.
        unit: the target's, `"radians"` or `"degrees"`. If it is not stated, a value beyond ±4π is an error.
        embedding_unit: state it if the embedding holds angles.

    Returns:
        A callable from such features to radians or positions, which can be pickled.

    Example:
        >>> decoder = fit_decoder([[0, 1], [1, 1], [2, 1]], [10, 12, 14], "spatial")
        >>> decoder([[5, 1]]).round(decimals=6)
        tensor([20.], dtype=torch.float64)
    """
    input_format = InputFormat(manifold, nan_policy, unit, embedding_unit, takes_features=True)
    (features, true_values), _ = convert_inputs(embedding=embedding, target=target)
    is_flat = true_values.ndim == 1
    (features, true_values), rows = input_format.prepare_inputs(
        embedding=as_rows("embedding", features), target=as_target(true_values, manifold)
    )
    centered = CenteredPoints(encode_angles(features) if embedding_unit else features, rows)
    outputs = encode_target(true_values, manifold, rows)
    weights = solve_least_squares(centered, outputs.fitted)
    return LinearDecoder(centered.mean, weights, outputs.mean, manifold, is_flat, embedding_unit)


class DecodingAccuracy(ReconstructionMetric):
    """How well a decoder, fitted on the train rows, reads the target from features of any width.

    The result is a dict of the mean distances `train_error` and `test_error`, their difference `generalization_gap`,
    `test_median_error`, and `test_r2`: the mean of R² over the axes, or for angles
    `1 − Σ error² / Σ (distance to the mean direction)²`. Angles are decoded through their sine and cosine.
    Test scores pool the predictions of all folds, and `train_error` is the mean over the folds.
    The split depends on the order of the rows, so on several ranks `update` needs `index`.

    Args:
        train_fraction: the share of the rows in each train set.
        random_state: the seed of `split="random"`.
        split: `"blocked_folds"` holds out each of several contiguous folds in turn, `"block"` the last rows, and
            `"random"` a random subset, which suits independent samples only. If it is not set, it is
            `"blocked_folds"`, and the scores are undefined for rows that are sorted by the target.
        decoder: `"linear"` is least squares with an intercept on standardised features. Among equal fits it takes
            the one of least norm, so constant and duplicated features are safe. `"knn"` predicts the mean target of the
            `k` nearest train rows, the circular mean for angles. A train row is not its own neighbour.
        k: for `"knn"`, the number of neighbours.
        metric: for `"knn"`, the distance between features, which are not standardised:
            `"euclidean"`, `"cosine"`, `"correlation"` or `"manhattan"`.
        manifold: `"circular"` or `"spatial"`.
        kwargs: the options of `ReconstructionMetric`. State `embedding_unit` if the features are angles.

    Example:
        >>> angle = torch.linspace(0, 12, 200)
        >>> rates = 1 + (angle[:, None] - torch.arange(5)).cos()
        >>> round(DecodingAccuracy(split="block", key="test_r2")(rates, angle).item(), 4)
        1.0
    """

    higher_is_better = None
    result_keys = SPLIT_KEYS | {"test_r2": True, "test_median_error": False}
    depends_on_order = True
    takes_features = True

    def __init__(
        self,
        train_fraction: float = 0.8,
        random_state: int = 42,
        *,
        split: SplitKind | None = None,
        decoder: Decoder = "linear",
        k: int = 10,
        metric: Distance = "euclidean",
        manifold: Manifold = "circular",
        **kwargs: Unpack[RecordingClassOptions],
    ) -> None:
        super().__init__(manifold, **kwargs)
        self.split = Split(train_fraction, random_state, split)
        check_choice("decoder", decoder, Decoder)
        check_choice("metric", metric, Distance)
        k = validate_integer("k", k)
        if decoder != "knn":
            check_option_unset("k", k, 10, 'decoder="knn"')
            check_option_unset("metric", metric, "euclidean", 'decoder="knn"')
        self.decoder = decoder
        self._neighbor_decoder = NeighborDecoder(k, metric) if decoder == "knn" else None

    def score(self, recording: Recording) -> Scores:
        result = cross_validate_decoder(recording, self.split, self._neighbor_decoder)
        return {
            **result.errors,
            "test_r2": call_or_nan(compute_r_squared, result.test_residuals, result.test_target, self.manifold),
            "test_median_error": compute_median(result.test_distances)[0],
        }


def decoding_accuracy(
    embedding: Array,
    target: Array,
    index: Array | None = None,
    *,
    manifold: Manifold = "circular",
    train_fraction: float = 0.8,
    random_state: int = 42,
    split: SplitKind | None = None,
    decoder: Decoder = "linear",
    k: int = 10,
    metric: Distance = "euclidean",
    **options: Unpack[RecordingOptions],
) -> Any:
    """How well a decoder reads the target from held-out rows. See `DecodingAccuracy`.

    Args:
        embedding: `[n]` or `[n, e]` features.
        target: `[n]` angles, or `[n]` or `[n, d]` positions.
        index: `[n]`, each row's time step.
        manifold: `"circular"` or `"spatial"`.
        train_fraction: the share of the rows that is fitted on.
        random_state: the seed of `split="random"`.
        split: `"blocked_folds"` (the default), `"block"` or `"random"`. `DecodingAccuracy` describes them.
        decoder: `"linear"` or `"knn"`.
        k: for `"knn"`, the number of neighbours.
        metric: for `"knn"`, the distance between features.
        options: those of the class.

    Returns:
        A dict of `train_error`, `test_error`, `generalization_gap`, `test_r2` and `test_median_error`.
    """
    class_options = {
        "manifold": manifold,
        "train_fraction": train_fraction,
        "random_state": random_state,
        "split": split,
        "decoder": decoder,
        "k": k,
        "metric": metric,
        **options,
    }
    return compute_stateless(DecodingAccuracy, class_options, embedding=embedding, target=target, index=index)
