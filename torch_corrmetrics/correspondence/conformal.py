"""The distortion of the angles of B's faces under a map. These metrics need no ground truth."""

import math
from collections.abc import Iterator
from typing import NamedTuple, Unpack

import torch
from torch import Tensor

from torch_corrmetrics._metric.inputs import Array, validate_integer, validate_number
from torch_corrmetrics.correspondence._core.base import CorrespondenceMetric, Sums, score_pairs
from torch_corrmetrics.correspondence._core.batch import Batch
from torch_corrmetrics.correspondence._core.batch_ops import get_pair
from torch_corrmetrics.correspondence._core.euclidean import convert_vertices
from torch_corrmetrics.correspondence._core.inputs import Shapes
from torch_corrmetrics.correspondence._core.options import BatchInputs, PairClassOptions, PairOptions
from torch_corrmetrics.correspondence._core.thresholds import count_within_thresholds, get_thresholds
from torch_corrmetrics.geometry import Shape

COLLAPSE_RATIO = 1e-9  # a face is collapsed if σ₂/σ₁ is at most this
MIN_RELATIVE_HEIGHT = 1e-12  # a face of B whose height, relative to its first edge, is at most this has no area


class ConformalDistortionCurveResult(NamedTuple):
    """A cumulative distribution of distortions. With `average="none"`, `fraction` has a row for each pair."""

    thresholds: Tensor
    fraction: Tensor


class FaceFrames(NamedTuple):
    """B's faces that have an area. In its plane, a face has the edges `(1, 0)` and `(shear, height)` up to scale."""

    corners: Tensor  # `[3, faces]`
    shears: Tensor
    heights: Tensor


class FaceMetric(CorrespondenceMetric):
    """The inputs that both conformal metrics share."""

    plot_lower_bound = 0.0
    required_inputs = ("p2p21", "shape_a", "shape_b")
    optional_inputs = ()

    def update(
        self,
        p2p21: Array | None = None,
        *,
        barycentric_ba: Array | None = None,
        shape_a: Shapes = None,
        shape_b: Shapes = None,
        **inputs: Unpack[BatchInputs],
    ) -> None:
        """Add a pair or a batch of pairs. The metric's function describes the inputs."""
        self._store_batch(p2p21=p2p21, barycentric_ba=barycentric_ba, shape_a=shape_a, shape_b=shape_b, **inputs)


class ConformalDistortion(FaceMetric):
    """A dict of the `median` over B's faces of `σ₁/σ₂ + σ₂/σ₁ − 2`, and of the `collapsed_fraction` of the faces.

    σ₁ ≥ σ₂ are the singular values of a face's affine map onto A, so a map that preserves angles gives 0. A face with
    `σ₂ ≤ 1e-9·σ₁`, or one that is mapped to a point, is collapsed and counts as inf. Faces of B with no area or with an
    unmatched vertex are left out. `update` takes `p2p21` or `barycentric_ba`, `shape_a` and `shape_b`; the options are
    those of `CorrespondenceMetric`.

    Example:
        >>> triangle = [[0, 0, 0], [1, 0, 0], [0, 1, 0]], [[0, 1, 2]]
        >>> ConformalDistortion()([0, 1, 2], shape_a=[[0, 0, 0], [2, 0, 0], [0, 1, 0]], shape_b=triangle)
        {'median': tensor(0.5000, dtype=torch.float64), 'collapsed_fraction': tensor(0., dtype=torch.float64)}
    """

    higher_is_better = False
    result_keys = ("median", "collapsed_fraction")

    def __init__(self, **kwargs: Unpack[PairClassOptions]) -> None:
        super().__init__(**kwargs)

    def score_batch(self, batch: Batch) -> dict[str, Sums]:
        medians = []
        collapsed_fractions = []
        has_faces = []
        for distortions in _iterate_distortions(batch):
            has_faces.append(len(distortions) > 0)
            median = distortions.median()  # the lower of two middle values, or NaN if there are none
            if len(distortions) % 2 == 0:
                is_above = distortions > median
                has_equal_successor = 2 * is_above.count_nonzero() < len(distortions)
                upper_median = distortions.where(is_above, math.inf).amin() if has_faces[-1] else median
                median = median.where(has_equal_successor, (median + upper_median) / 2)
            medians.append(median)
            collapsed_fractions.append(distortions.isinf().mean(dtype=torch.float64))
        counts = 1 if all(has_faces) else batch.move_to_device(torch.tensor(has_faces))
        return {
            "median": (torch.stack(medians), counts),
            "collapsed_fraction": (torch.stack(collapsed_fractions), counts),
        }


def conformal_distortion(
    p2p21: Array | None = None,
    *,
    barycentric_ba: Array | None = None,
    shape_a: Shapes = None,
    shape_b: Shapes = None,
    **options: Unpack[PairOptions],
) -> dict[str, Tensor]:
    """The distortion of the angles of B's faces: `ConformalDistortion` of one pair or batch.

    Args:
        p2p21: `[n_b]`, the predicted vertex of A for each vertex of B, or −1. Any input may be a batch.
        barycentric_ba: in place of `p2p21`, `[n_b, 4]` rows of a face of A and three weights; or sparse `[n_b, n_a]`.
        shape_a: a `Shape`, `(vertices, faces)`, `[n_a, 3]` vertices or a mesh object.
        shape_b: B, with faces.
        options: the other options of `ConformalDistortion`, and a padded batch's `n_a` and `n_b`.

    Returns:
        `median` and `collapsed_fraction`, each the mean of the pairs' values; `[batch]` under `average="none"`.
    """
    return score_pairs(
        ConformalDistortion, p2p21=p2p21, barycentric_ba=barycentric_ba, shape_a=shape_a, shape_b=shape_b, **options
    )


class ConformalDistortionCurve(FaceMetric):
    """The fraction of B's faces whose `ConformalDistortion` is at most each of `linspace(0, t_max, n_steps)`.

    The result is the named tuple `(thresholds, fraction)`. A collapsed face exceeds every threshold.

    Args:
        t_max: the last threshold.
        n_steps: the number of thresholds.
        kwargs: those of `CorrespondenceMetric`.

    Example:
        >>> triangle = [[0, 0, 0], [1, 0, 0], [0, 1, 0]], [[0, 1, 2]]
        >>> metric = ConformalDistortionCurve(t_max=2, n_steps=3)
        >>> metric([0, 1, 2], shape_a=[[0, 0, 0], [2, 0, 0], [0, 1, 0]], shape_b=triangle).fraction
        tensor([0., 1., 1.], dtype=torch.float64)
    """

    higher_is_better = True
    plot_upper_bound = 1.0
    is_curve = True

    def __init__(self, t_max: float = 5.0, n_steps: int = 100, **kwargs: Unpack[PairClassOptions]) -> None:
        super().__init__(**kwargs)
        self.t_max = validate_number("t_max", t_max, low=0, open=True)
        self.n_steps = validate_integer("n_steps", n_steps, minimum=2)

    def score_batch(self, batch: Batch) -> Sums:
        totals = []
        face_counts = []
        for distortions in _iterate_distortions(batch):
            totals.append(count_within_thresholds(distortions.unsqueeze(0), None, self.t_max, self.n_steps))
            face_counts.append(len(distortions))
        return torch.cat(totals), batch.move_to_device(torch.tensor(face_counts))

    def _format_score(self, values: Tensor) -> ConformalDistortionCurveResult:
        thresholds = get_thresholds(self.t_max, self.n_steps, values.device)
        fractions = values.expand(*values.shape[:-1], self.n_steps)  # one NaN if the score is undefined
        return ConformalDistortionCurveResult(thresholds, fractions)


def conformal_distortion_curve(
    p2p21: Array | None = None,
    *,
    barycentric_ba: Array | None = None,
    shape_a: Shapes = None,
    shape_b: Shapes = None,
    t_max: float = 5.0,
    n_steps: int = 100,
    **options: Unpack[PairOptions],
) -> ConformalDistortionCurveResult:
    """The fraction of B's faces within each of many distortions: `ConformalDistortionCurve` of one pair or batch.

    Args:
        p2p21: `[n_b]`, the predicted vertex of A for each vertex of B, or −1. Any input may be a batch.
        barycentric_ba: in place of `p2p21`, `[n_b, 4]` rows of a face of A and three weights; or sparse `[n_b, n_a]`.
        shape_a: a `Shape`, `(vertices, faces)`, `[n_a, 3]` vertices or a mesh object.
        shape_b: B, with faces.
        t_max: as for `ConformalDistortionCurve`.
        n_steps: as for `ConformalDistortionCurve`.
        options: the other options of `ConformalDistortionCurve`, and a padded batch's `n_a` and `n_b`.

    Returns:
        `thresholds` and `fraction`, both `[n_steps]`; under `average="none"`, `fraction` is `[batch, n_steps]`.
    """
    return score_pairs(
        ConformalDistortionCurve,
        p2p21=p2p21,
        barycentric_ba=barycentric_ba,
        shape_a=shape_a,
        shape_b=shape_b,
        t_max=t_max,
        n_steps=n_steps,
        **options,
    )


def _iterate_distortions(batch: Batch) -> Iterator[Tensor]:
    """Yield, for each pair, the distortion of each face that counts."""
    shapes_b = batch._get_meshes("shape_b")
    for pair_index in range(batch.size):
        frames = get_pair(shapes_b, pair_index).get_or_compute(_compute_face_frames)
        first_edges, second_edges = _gather_edges(get_pair(batch._mapped_points, pair_index), frames.corners)
        # Up to one factor, the Jacobian's columns are the images of the frame's two axes.
        second_axes = second_edges.addcmul_(first_edges, frames.shears, value=-1).div_(frames.heights)
        squared_norms = first_edges.square().addcmul_(second_axes, second_axes).sum(0)  # σ₁² + σ₂²
        determinants = _compute_parallelogram_areas(first_edges, second_axes)  # σ₁σ₂
        distortions = (squared_norms / determinants).sub_(2).clamp_(min=0)
        distortions.masked_fill_(determinants <= COLLAPSE_RATIO * squared_norms, math.inf)
        if "p2p21" in batch.names_with_missing:
            distortions = distortions[(get_pair(batch.vectors["p2p21"], pair_index) >= 0)[frames.corners].all(0)]
        yield distortions


def _compute_face_frames(shape: Shape) -> FaceFrames:
    if shape.faces is None:
        raise ValueError("The conformal distortion needs a `shape_b` with faces, but got a point cloud or a graph.")
    corners = shape.faces.T.contiguous()
    first_edges, second_edges = _gather_edges(shape.get_or_compute(convert_vertices), corners)
    squared_lengths = first_edges.square().sum(0)
    shears = (first_edges * second_edges).sum(0) / squared_lengths
    heights = _compute_parallelogram_areas(first_edges, second_edges) / squared_lengths
    has_area = heights > MIN_RELATIVE_HEIGHT * shears.abs().clamp(min=1)
    return FaceFrames(corners[:, has_area].contiguous(), shears[has_area], heights[has_area])


def _gather_edges(points: Tensor, corners: Tensor) -> tuple[Tensor, Tensor]:
    """Return the two edges from each face's first corner, as `[2 or 3, faces]` each."""
    width = points.shape[1]
    positions = points.T.gather(1, corners.view(1, -1).expand(width, -1)).view(width, *corners.shape)
    return positions[:, 1] - positions[:, 0], positions[:, 2] - positions[:, 0]


def _compute_parallelogram_areas(first: Tensor, second: Tensor) -> Tensor:
    if len(first) == 2:
        return (first[0] * second[1] - first[1] * second[0]).abs_()
    return torch.linalg.cross(first, second, dim=0).square_().sum(0).sqrt_()
