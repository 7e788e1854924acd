"""Fitting a decoder on each fold's train rows, and scoring it on the test rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_corrmetrics._metric.results import UndefinedScoreError
from torch_corrmetrics.reconstruction._core.circle import ANGLE_TOLERANCE, compute_arc_lengths
from torch_corrmetrics.reconstruction._core.least_squares import solve_least_squares
from torch_corrmetrics.reconstruction._core.neighbor_decoder import NeighborDecoder
from torch_corrmetrics.reconstruction._core.points import (
    CONSTANT_TARGET,
    CenteredPoints,
    FitRows,
    rescale_to_safe_range,
)
from torch_corrmetrics.reconstruction._core.recording import Recording
from torch_corrmetrics.reconstruction._core.split import Fold, Split, summarize_errors


class DecodingResult(NamedTuple):
    """A decoder's errors. The tensors pool the m test rows of all folds."""

    errors: dict[str, float]  # the train and test errors, and their gap
    test_distances: Tensor  # `[m]`
    test_residuals: Tensor  # `[t, m]`, in the unit of `test_target`
    test_target: Tensor  # `[m, t]`, possibly scaled


def cross_validate_decoder(
    recording: Recording, split: Split, neighbor_decoder: NeighborDecoder | None = None
) -> DecodingResult:
    """Score `neighbor_decoder`, or by default the linear decoder, on every fold."""
    train_means = []
    test_distances = []
    test_residuals = []
    test_targets = []
    # The search breaks ties by row index. Without a shuffle, tied neighbours would all be early in the recording.
    for fold in split.iterate_folds(recording, shuffle_train=neighbor_decoder is not None):
        target = fold.recording.target
        unit = 1.0
        if recording.manifold == "spatial":
            target, unit = rescale_to_safe_range(target)
        residuals = _compute_residuals(fold, target, neighbor_decoder)
        distances = residuals.square().sum(0).sqrt_().mul_(unit)
        train_means.append(distances[fold.train].mean().item())
        # Views would keep every fold's full tensors alive.
        test_distances.append(distances[fold.test].clone())
        test_residuals.append(residuals[:, fold.test].clone())
        test_targets.append(target[fold.test].clone())
    pooled_distances = torch.cat(test_distances)
    errors = summarize_errors(train_means, pooled_distances)
    return DecodingResult(errors, pooled_distances, torch.cat(test_residuals, dim=1), torch.cat(test_targets))


def compute_r_squared(residuals: Tensor, target: Tensor, manifold: str) -> Tensor:
    """Return the share of the target's variance that the decoder explains, averaged over the axes."""
    if manifold == "circular":
        angles = target.T
        mean_direction = torch.atan2(angles.sin().sum(), angles.cos().sum())
        total_squares = compute_arc_lengths(angles, mean_direction).square_().sum(1)
        total_squares *= total_squares > ANGLE_TOLERANCE**2 * len(target)
    else:
        total_squares = CenteredPoints(target).compute_axis_norms().square_()
    if not total_squares.all():
        raise UndefinedScoreError("the target, or an axis of it, is constant on the test rows")
    return 1 - (residuals.square().sum(1) / total_squares).mean()


def encode_angles(angles: Tensor) -> Tensor:
    """Return the `[n, 2d]` sines and cosines of `[n, d]` radians, which are continuous where the angles wrap."""
    axes = angles.double().T
    return torch.cat((axes.sin(), axes.cos())).T


def encode_target(target: Tensor, manifold: str, rows: FitRows) -> CenteredPoints:
    """Return the outputs that a decoder is fitted to."""
    return CenteredPoints(encode_angles(target) if manifold == "circular" else target, rows)


def _compute_residuals(fold: Fold, target: Tensor, neighbor_decoder: NeighborDecoder | None) -> Tensor:
    """Fit on the fold's train rows, and return the `[t, n]` residuals of all its rows."""
    recording = fold.recording
    embedding = encode_angles(recording.embedding) if recording.embedding_is_angles else recording.embedding
    outputs = encode_target(target, recording.manifold, fold.train)
    if outputs.compute_norm() == 0:  # any features would have an error of 0
        raise UndefinedScoreError(CONSTANT_TARGET)
    if neighbor_decoder is None:
        features = CenteredPoints(embedding, fold.train, may_overwrite=True)  # the fold owns its copy
        predictions = torch.addmm(outputs.mean, solve_least_squares(features, outputs.fitted), features.axes)
    else:
        train_outputs = outputs.fitted.T.contiguous()
        predictions = neighbor_decoder.predict_outputs(embedding, train_outputs, recording.context) + outputs.mean
    if recording.manifold == "circular":
        return compute_arc_lengths(torch.atan2(predictions[:1], predictions[1:]), target.T)
    return predictions.sub_(target.T)
