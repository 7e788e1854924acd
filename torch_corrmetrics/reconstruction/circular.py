"""Aligning and correlating two series of angles."""

from typing import Any, NamedTuple, Unpack

from torch import Tensor

from torch_corrmetrics._metric.functional import compute_stateless
from torch_corrmetrics._metric.inputs import Array, check_choice
from torch_corrmetrics._metric.results import convert_result
from torch_corrmetrics._metric.torch_modes import disable_torch_modes
from torch_corrmetrics.reconstruction._core.base import ReconstructionMetric
from torch_corrmetrics.reconstruction._core.circle import CircularFit, CircularMoments
from torch_corrmetrics.reconstruction._core.inputs import InputFormat, as_angles, convert_inputs
from torch_corrmetrics.reconstruction._core.options import (
    AlignmentOptions,
    NanPolicy,
    RecordingClassOptions,
    RecordingOptions,
    Unit,
)
from torch_corrmetrics.reconstruction._core.recording import Recording


class CircularAlignment(NamedTuple):
    """`target ≈ ±angles + offset`, with the minus sign if `is_reflected` is 1, and the mean residual distance."""

    offset: Tensor
    error: Tensor
    is_reflected: Tensor


@disable_torch_modes
def circular_alignment(
    target: Array,
    angles: Array,
    allow_rotation: bool = True,
    allow_reflection: bool = True,
    allow_scaling: bool = True,
    *,
    nan_policy: NanPolicy = "raise",
    unit: Unit | None = None,
    embedding_unit: Unit | None = None,
) -> CircularAlignment:
    """The sign and offset that minimise the mean of `|wrap(target − (±angles + offset))|`, exactly, in O(n log n).

    Where a whole interval of offsets is optimal, its midpoint is taken. Other ties go to the positive sign, then to
    the smallest offset in [0, 2π).

    Args:
        target: `[n]` angles.
        angles: `[n]` angles.
        allow_rotation: if `False`, the offset is 0.
        allow_reflection: if `False`, the sign is +.
        allow_scaling: changes nothing, since angles have no scale.
        nan_policy: `"omit"` drops the rows that hold NaN.
        unit: the target's, `"radians"` or `"degrees"`. If it is not stated, a value beyond ±4π is an error.
        embedding_unit: the same, for `angles`.

    Returns:
        The named tuple `(offset, error, is_reflected)`, in radians.

    Example:
        >>> offset, error, is_reflected = circular_alignment([0.5, 1.5, 3.0], [0.0, -1.0, -2.5])
        >>> round(offset.item(), 6), round(error.item(), 6), bool(is_reflected)
        (0.5, 0.0, True)
    """
    alignment = AlignmentOptions(allow_rotation, allow_reflection, allow_scaling)
    (true_angles, estimates), device = convert_inputs(target=target, angles=angles)
    input_format = InputFormat("circular", nan_policy, unit, embedding_unit)
    (true_angles, estimates), rows = input_format.prepare_inputs(
        target=as_angles("target", true_angles), angles=as_angles("angles", estimates)
    )
    if rows is not None:
        true_angles = true_angles[rows]
        estimates = estimates[rows]
    fit = CircularFit(estimates[:, 0].double(), true_angles[:, 0].double(), alignment)
    return CircularAlignment(
        offset=convert_result(fit.offset, device),
        error=convert_result(fit.errors().mean(), device),
        is_reflected=convert_result(fit.is_reflected, device),
    )


class CircularCorrelation(ReconstructionMetric):
    """The correlation of two series of angles, in [0, 1], whatever the offset between them.

    The value is `|Σ u·conj(v)| / sqrt(Σ|u|² Σ|v|²)`, where `u` and `v` are the centred `e^{iθ}` of each series.

    Args:
        allow_reflection: take the better of the two directions of rotation.
        kwargs: the options of `ReconstructionMetric`. `embedding_unit` is that of `angles`.

    Example:
        >>> import torch
        >>> target = torch.arange(12) * torch.pi / 6
        >>> round(CircularCorrelation(allow_reflection=True)(1 - target, target).item(), 4)
        1.0
    """

    higher_is_better = True
    _embedding_name = "angles"

    def __init__(self, allow_reflection: bool = False, **kwargs: Unpack[RecordingClassOptions]) -> None:
        super().__init__("circular", **kwargs)
        check_choice("allow_reflection", allow_reflection, (True, False))
        self.allow_reflection = allow_reflection

    def update(self, angles: Array, target: Array, index: Array | None = None) -> None:
        """Add `[n]` estimated and true angles, and optionally each row's id."""
        self._store_batch(angles=angles, target=target, index=index)

    def _convert_embedding(self, embedding: Any) -> Tensor:
        return as_angles("angles", self._convert_tensor("angles", embedding))

    def score(self, recording: Recording) -> float:
        moments = CircularMoments(recording.embedding.double(), recording.target)
        signs = (1, -1) if self.allow_reflection else (1,)
        return max(moments.compute_correlation(sign) for sign in signs)


def circular_correlation(
    angles: Array,
    target: Array,
    index: Array | None = None,
    *,
    allow_reflection: bool = False,
    **options: Unpack[RecordingOptions],
) -> Tensor:
    """The correlation of two series of angles, whatever their offset. See `CircularCorrelation`.

    Args:
        angles: `[n]` estimated angles.
        target: `[n]` true angles.
        index: `[n]`, each row's time step.
        allow_reflection: take the better of the two directions of rotation.
        options: those of the class.

    Returns:
        A number in [0, 1].
    """
    return compute_stateless(
        CircularCorrelation,
        {"allow_reflection": allow_reflection, **options},
        angles=angles,
        target=target,
        index=index,
    )
