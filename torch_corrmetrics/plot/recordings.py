"""Plots of a variable that is decoded from an embedding, against its true values."""

import math
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._metric.base import GatheredState
from torch_corrmetrics._metric.functional import compute_stateless
from torch_corrmetrics._metric.inputs import Array
from torch_corrmetrics._metric.plotting import Picture, apply_style, as_numpy, get_or_create_axes
from torch_corrmetrics._metric.row_names import check_same_order
from torch_corrmetrics.plot.style import compute_marker_size
from torch_corrmetrics.reconstruction._core.base import AligningMetric
from torch_corrmetrics.reconstruction._core.circle import CircularFit
from torch_corrmetrics.reconstruction._core.options import Alignment, NanPolicy, Unit
from torch_corrmetrics.reconstruction._core.recording import Recording
from torch_corrmetrics.reconstruction.spatial import procrustes

ANGLE_TICKS = np.arange(5) * math.pi / 2
ANGLE_TICK_LABELS = ("0", "π/2", "π", "3π/2", "2π")
MAX_MARKER_COUNT = 100_000  # more markers take longer to draw, and look the same


class _AlignedAngles(AligningMetric):
    """Returns the `[2, n]` true and aligned angles, with the same validation and alignment as the scores."""

    def score(self, recording: Recording) -> Tensor:
        fit = recording.align(**self.alignment)
        assert isinstance(fit, CircularFit)
        return torch.stack((fit.target, fit.aligned)) % math.tau

    def _make_undefined_result(self, nan: Tensor, rows: GatheredState) -> Tensor:
        return nan.expand(2, 0)


def decoded_angle(
    embedding: Array,
    target: Array,
    *,
    nan_policy: NanPolicy = "raise",
    unit: Unit | None = None,
    embedding_unit: Unit | None = None,
    ax: Any = None,
    **alignment: Unpack[Alignment],
) -> Picture:
    """Draw the embedding's angle, aligned as in `ReconstructionError`, against the true angle, in radians.

    Args:
        embedding: `[n, 2]` points on a ring, or `[n]` angles, such as the output of `fit_decoder`.
        target: `[n]` angles.
        nan_policy: `"omit"` drops the rows that hold NaN.
        unit: of the target, `"radians"` or `"degrees"`. If it is not stated, a value beyond ±4π is an error.
        embedding_unit: the same, for an embedding of angles.
        ax: the axes to draw on.
        alignment: `center`, `allow_rotation` and `allow_reflection`. If the last two are `False`, the angles are
            not aligned.
    """
    options = {"nan_policy": nan_policy, "unit": unit, "embedding_unit": embedding_unit, **alignment}
    angles = compute_stateless(_AlignedAngles, options, embedding=embedding, target=target).cpu().numpy()
    ax = get_or_create_axes(ax)
    if angles.size:
        _draw_markers(ax, *angles)
    ax.set_xticks(ANGLE_TICKS, ANGLE_TICK_LABELS)
    ax.set_yticks(ANGLE_TICKS, ANGLE_TICK_LABELS)
    _draw_diagonal(ax)
    limits = (0, math.tau)
    return apply_style(ax, aspect="equal", xlabel="true angle", ylabel="decoded angle", xlim=limits, ylim=limits)


def decoded_position(
    embedding: Array,
    target: Array,
    *,
    allow_rotation: bool = True,
    allow_reflection: bool = True,
    allow_scaling: bool = True,
    nan_policy: NanPolicy = "raise",
    ax: Any = None,
) -> Picture:
    """Draw each axis of the embedding, aligned by `procrustes`, against the same axis of the true position.

    Args:
        embedding: `[n]` or `[n, e]`.
        target: `[n]` or `[n, d]`.
        allow_rotation: as for `procrustes`.
        allow_reflection: as for `procrustes`.
        allow_scaling: as for `procrustes`.
        nan_policy: `"omit"` drops the rows that hold NaN.
        ax: the axes to draw on.
    """
    check_same_order({"embedding": embedding, "target": target})
    points = as_numpy("embedding", embedding)
    positions = as_numpy("target", target)
    fit = procrustes(positions, points, allow_rotation, allow_reflection, allow_scaling, nan_policy=nan_policy)
    positions = positions.reshape(len(positions), -1)
    aligned_positions = fit.aligned.numpy().reshape(len(positions), -1)
    axis_count = positions.shape[1]

    ax = get_or_create_axes(ax)
    for axis in range(axis_count):
        markers = _draw_markers(ax, positions[:, axis], aligned_positions[:, axis])
        if axis_count > 1:  # an opaque legend handle, since the markers are small and translucent
            ax.plot([], [], "o", color=markers.get_facecolor()[0, :3], label=f"axis {axis + 1}")
    ax.update_datalim([(limit, limit) for limit in (np.nanmin(positions), np.nanmax(positions))])
    _draw_diagonal(ax)
    return apply_style(ax, aspect="equal", xlabel="true position", ylabel="decoded position")


def _draw_markers(ax: Any, x: np.ndarray, y: np.ndarray) -> Any:
    if len(x) > MAX_MARKER_COUNT:
        subset = np.random.default_rng(0).choice(len(x), MAX_MARKER_COUNT, replace=False)
        x = x[subset]
        y = y[subset]
    return ax.scatter(x, y, compute_marker_size(len(x)), alpha=0.4, linewidths=0, rasterized=True)


def _draw_diagonal(ax: Any) -> None:
    ax.autoscale_view()
    left, _ = ax.get_xlim()  # the anchor of the line extends the data limits, so it must lie within them
    ax.axline((left, left), slope=1, color="0.2", linewidth=1, linestyle="--")
