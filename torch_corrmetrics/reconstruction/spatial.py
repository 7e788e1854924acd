"""Aligning an embedding with positions: the Procrustes problem."""

from typing import Literal, NamedTuple, Unpack

from torch import Tensor

from torch_corrmetrics._metric.functional import compute_stateless
from torch_corrmetrics._metric.inputs import Array, check_choice
from torch_corrmetrics._metric.results import call_or_nan, convert_result
from torch_corrmetrics._metric.torch_modes import disable_torch_modes
from torch_corrmetrics.reconstruction._core.base import AligningMetric
from torch_corrmetrics.reconstruction._core.inputs import InputFormat, as_rows, convert_inputs, move_result
from torch_corrmetrics.reconstruction._core.options import (
    AligningClassOptions,
    AligningOptions,
    AlignmentOptions,
    NanPolicy,
)
from torch_corrmetrics.reconstruction._core.procrustes import SpatialFit
from torch_corrmetrics.reconstruction._core.recording import Recording


class Procrustes(NamedTuple):
    """`aligned = scale_factor·(embedding − its mean)·rotation + the target's mean`, both sides padded with zeros."""

    aligned: Tensor
    disparity: Tensor
    rotation: Tensor
    scale_factor: Tensor
    is_reflected: Tensor


@disable_torch_modes
def procrustes(
    target: Array,
    embedding: Array,
    allow_rotation: bool = True,
    allow_reflection: bool = True,
    allow_scaling: bool = True,
    *,
    nan_policy: NanPolicy = "raise",
) -> Procrustes:
    """Shift, rotate and scale `embedding` onto `target`, by least squares.

    The narrower side is padded with zeros. If a reflection is no better than a proper rotation, the rotation is taken.

    Args:
        target: `[n]` or `[n, d]`.
        embedding: `[n]` or `[n, e]`.
        allow_rotation: if `False`, single axes may still flip where `allow_reflection` permits.
        allow_reflection: if `False`, the best proper rotation is taken.
        allow_scaling: if `False`, the scale is 1.
        nan_policy: with `"omit"`, a row that holds NaN takes no part in the fit or the disparity. It keeps its index
            in `aligned`, which therefore fills the gaps of the target.

    Returns:
        The named tuple `(aligned, disparity, rotation, scale_factor, is_reflected)`. `aligned` has a row per point,
        and `disparity` is the value of `ProcrustesDisparity`.

    Example:
        >>> fit = procrustes([[0, 0], [2, 0], [0, 4]], [[0, 0], [0, 1], [-2, 0]])
        >>> round(fit.disparity.item(), 6), round(fit.scale_factor.item(), 6), bool(fit.is_reflected)
        (0.0, 2.0, False)
    """
    alignment = AlignmentOptions(allow_rotation, allow_reflection, allow_scaling)
    (positions, points), device = convert_inputs(target=target, embedding=embedding)
    is_flat = positions.ndim == 1
    (positions, points), rows = InputFormat("spatial", nan_policy).prepare_inputs(
        target=as_rows("target", positions), embedding=as_rows("embedding", points)
    )
    fit = SpatialFit(points, positions, alignment, rows)
    rotation = fit.compute_rotation()
    aligned = fit.transform_embedding(rotation)
    return Procrustes(
        aligned=move_result(aligned[:, 0] if is_flat and len(rotation) == 1 else aligned, device),
        disparity=convert_result(fit.compute_disparity(rows), device),
        rotation=move_result(rotation, device),
        scale_factor=convert_result(call_or_nan(fit.scale_factor), device),
        is_reflected=convert_result(fit.is_reflected, device),
    )


class ProcrustesDisparity(AligningMetric):
    """The residual after the embedding is shifted, rotated and scaled onto a spatial target, in the target's units.

    The value is `sqrt(Σ |aligned − target|²)`. It is a sum, so it grows with the number of samples.

    Args:
        manifold: always `"spatial"`.
        kwargs: the options of `ReconstructionError`.

    Example:
        >>> import torch
        >>> cross = torch.tensor([[1, 0], [-1, 0], [0, 3], [0, -3]])
        >>> mirrored = cross * torch.tensor([1, -1])
        >>> round(ProcrustesDisparity(allow_reflection=False, allow_scaling=False)(mirrored, cross).item(), 4)
        2.8284
    """

    higher_is_better = False

    def __init__(self, manifold: Literal["spatial"] = "spatial", **kwargs: Unpack[AligningClassOptions]) -> None:
        check_choice("manifold", manifold, ("spatial",))
        super().__init__(manifold, **kwargs)

    def score(self, recording: Recording) -> float:
        fit = SpatialFit(recording.embedding, recording.target, AlignmentOptions(**self.alignment))
        fit.check_varies()
        return fit.compute_disparity()


def procrustes_disparity(
    embedding: Array, target: Array, index: Array | None = None, **options: Unpack[AligningOptions]
) -> Tensor:
    """The residual after the best shift, rotation and scale. See `ProcrustesDisparity`.

    Args:
        embedding: `[n]` or `[n, e]`.
        target: `[n]` or `[n, d]` positions.
        index: `[n]`, each row's time step.
        options: those of the class.

    Returns:
        The root of the summed squared distances, in the target's units.
    """
    return compute_stateless(ProcrustesDisparity, options, embedding=embedding, target=target, index=index)
