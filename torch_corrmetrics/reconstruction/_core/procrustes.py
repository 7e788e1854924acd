"""The least-squares shift, rotation and scale that map one set of points onto another."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_corrmetrics._engine.memory import check_fits
from torch_corrmetrics._metric.results import UndefinedScoreError
from torch_corrmetrics.reconstruction._core.options import AlignmentOptions
from torch_corrmetrics.reconstruction._core.points import (
    CONSTANT_EMBEDDING,
    CONSTANT_TARGET,
    FLOAT64_NOISE,
    CenteredPoints,
    FitRows,
    is_safe_magnitude,
    rescale_to_safe_range,
)


class Orientation(NamedTuple):
    """The orthonormal matrix that maximises `trace(matrixᵀ·covariance)`, that trace, and whether it is a reflection."""

    matrix: Tensor
    trace: float
    is_reflected: bool


class SpatialFit:
    """The shift, rotation and scale that best align an embedding with the target on the fitted rows.

    The narrower side is padded with zeros, so only an `[embedding width, target width]` block of the rotation matters.
    Only that block is computed. Each side is divided by its own unit, so coordinates of any magnitude can be squared.

    Attributes:
        target_norm: the norm of the centred target, in its unit; 0 if it is constant.
        is_reflected: whether the rotation is a reflection.
    """

    offset = 0.0

    def __init__(self, embedding: Tensor, target: Tensor, alignment: AlignmentOptions, rows: FitRows = None) -> None:
        self._embedding, self._embedding_norm, self._embedding_unit = _center_and_rescale(embedding, rows)
        self._target, self.target_norm, self._target_unit = _center_and_rescale(target, rows)
        self._allow_scaling = alignment.allow_scaling
        description = f"Aligning {embedding.shape[1]:,} axes with {target.shape[1]:,}"
        check_fits(48 * embedding.shape[1] * target.shape[1], target.device, description)

        covariance = self._embedding.fitted @ self._target.fitted.T
        if self._embedding_norm == 0 or self.target_norm == 0:  # it holds only rounding errors
            covariance.zero_()
        noise = FLOAT64_NOISE * (
            self._embedding_norm * self.target_norm
            + self._embedding.offset_norm * self.target_norm
            + self._embedding_norm * self._target.offset_norm
        )
        fit_orientation = _fit_rotation if alignment.allow_rotation else _fit_axis_flips
        self._block, self._trace, self.is_reflected = fit_orientation(covariance, alignment.allow_reflection, noise)

        # The aligned embedding is `_gain · embedding · _block`, in `_residual_unit`.
        if alignment.allow_scaling and self._embedding_norm > 0:
            self._residual_unit = self._target_unit
            # A negative scale would be a reflection or a half turn, which the block contains if they are allowed.
            self._gain = max(self._trace, 0) / self._embedding_norm**2
        else:
            self._residual_unit = max(self._embedding_unit, self._target_unit)
            self._gain = self._embedding_unit / self._residual_unit

    def check_varies(self) -> None:
        """Raise `UndefinedScoreError` if the embedding or the target is constant."""
        if self.target_norm == 0:
            raise UndefinedScoreError(CONSTANT_TARGET)
        if self._embedding_norm == 0:
            raise UndefinedScoreError(CONSTANT_EMBEDDING)

    def errors(self) -> Tensor:
        """Return the `[n]` distances between the aligned embedding and the target."""
        return self._compute_residuals().square_().sum(0).sqrt_().mul_(self._residual_unit)

    def correlation(self) -> float:
        """Return Pearson's correlation of the aligned embedding with the target, over all coordinates."""
        self.check_varies()
        if self._allow_scaling and self._gain == 0:
            raise UndefinedScoreError("the best scale is 0, so the aligned embedding is constant")
        return max(-1.0, min(self._trace / (self._embedding_norm * self.target_norm), 1.0))

    def scale_factor(self) -> float:
        """Return the factor by which the embedding is scaled."""
        if not self._allow_scaling:
            return 1.0
        if self._embedding_norm == 0:
            raise UndefinedScoreError(CONSTANT_EMBEDDING)
        return self._gain * self._residual_unit / self._embedding_unit

    def compute_disparity(self, rows: FitRows = None) -> float:
        """Return the root of the summed squared errors of the rows."""
        residuals = self._compute_residuals()
        if rows is not None:
            residuals = residuals[:, rows]
        return torch.linalg.vector_norm(residuals).item() * self._residual_unit

    def compute_target_radius(self) -> float:
        """Return the target's root-mean-square distance from its mean."""
        return self.target_norm / math.sqrt(self._target.fitted.shape[1]) * self._target_unit

    def compute_rotation(self) -> Tensor:
        """Complete the block to a square matrix. If the widths differ, that is a proper rotation."""
        embedding_width, target_width = self._block.shape
        if embedding_width == target_width:
            return self._block
        tall = self._block if embedding_width > target_width else self._block.T
        check_fits(24 * len(tall) ** 2, tall.device, f"A rotation of {len(tall):,} axes", "Use `procrustes_disparity`.")
        square = torch.linalg.qr(tall, mode="complete").Q
        square[:, : tall.shape[1]] = tall
        square[:, -1] *= torch.linalg.slogdet(square).sign
        return square if embedding_width > target_width else square.T

    def transform_embedding(self, rotation: Tensor) -> Tensor:
        """Return the `[n, width]` aligned embedding, given the result of `compute_rotation`."""
        embedding_width, target_width = self._block.shape
        target_mean = torch.nn.functional.pad(self._target.mean, (0, 0, 0, len(rotation) - target_width))
        scale = self._gain * self._residual_unit
        aligned = torch.addmm(
            target_mean, rotation[:embedding_width].T, self._embedding.axes, beta=self._target_unit, alpha=scale
        )
        return aligned.T.contiguous()

    def _compute_residuals(self) -> Tensor:
        """Return the `[width, n]` aligned embedding minus the target, in the axes of the wider side."""
        target_gain = self._target_unit / self._residual_unit
        embedding_width, target_width = self._block.shape
        if embedding_width <= target_width:
            return torch.addmm(
                self._target.axes, self._block.T, self._embedding.axes, beta=-target_gain, alpha=self._gain
            )
        return torch.addmm(self._embedding.axes, self._block, self._target.axes, beta=self._gain, alpha=-target_gain)


def _center_and_rescale(points: Tensor, rows: FitRows) -> tuple[CenteredPoints, float, float]:
    """Return the centred points, their norm, and the unit of both."""
    centered = CenteredPoints(points, rows)
    norm = centered.compute_norm()
    if is_safe_magnitude(norm):
        return centered, norm, 1.0
    points, unit = rescale_to_safe_range(points)
    centered = CenteredPoints(points, rows)
    return centered, centered.compute_norm(), unit


def _fit_rotation(covariance: Tensor, allow_reflection: bool, noise: float) -> Orientation:
    """Solve the orthogonal Procrustes problem. A reflection must gain more than `noise`."""
    u, singular_values, vh = torch.linalg.svd(covariance, full_matrices=False)
    matrix = u @ vh
    gains = singular_values.tolist()
    is_reflected = covariance.shape[0] == covariance.shape[1] and torch.linalg.det(matrix).item() < 0
    if is_reflected and not (allow_reflection and gains[-1] > noise):
        return Orientation(torch.addr(matrix, u[:, -1], vh[-1], alpha=-2), sum(gains) - 2 * gains[-1], False)
    return Orientation(matrix, sum(gains), is_reflected)


def _fit_axis_flips(covariance: Tensor, allow_reflection: bool, noise: float) -> Orientation:
    """Solve the same problem among the matrices that only negate axes."""
    gains = covariance.diagonal().tolist()
    signs = [-1 if allow_reflection and gain < -noise else 1 for gain in gains]
    is_reflected = covariance.shape[0] == covariance.shape[1] and math.prod(signs) < 0
    neutral_axes = [axis for axis, gain in enumerate(gains) if abs(gain) <= noise]
    if is_reflected and neutral_axes:  # negating one more axis gives a proper rotation at no cost
        signs[neutral_axes[-1]] = -1
        is_reflected = False
    matrix = torch.zeros_like(covariance).diagonal_scatter(covariance.new_tensor(signs))
    return Orientation(matrix, sum(sign * gain for sign, gain in zip(signs, gains, strict=True)), is_reflected)
