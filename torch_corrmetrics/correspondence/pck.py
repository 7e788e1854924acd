"""The percentage of correct keypoints: the fraction of points whose error is within a threshold."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

from torch import Tensor

from torch_corrmetrics._metric.inputs import Array, check_choice, validate_integer, validate_number
from torch_corrmetrics.correspondence._core.base import Sums, score_pairs
from torch_corrmetrics.correspondence._core.batch import Batch
from torch_corrmetrics.correspondence._core.batch_errors import Errors, apply_scale
from torch_corrmetrics.correspondence._core.batch_ops import (
    gather_values,
)
from torch_corrmetrics.correspondence._core.distance_metric import PointMetric
from torch_corrmetrics.correspondence._core.inputs import Shapes, Truth
from torch_corrmetrics.correspondence._core.names import Distance, Normalize
from torch_corrmetrics.correspondence._core.options import (
    PCKClassOptions,
    PCKOptions,
)
from torch_corrmetrics.correspondence._core.thresholds import (
    count_within_thresholds,
    find_first_thresholds,
    get_point_areas,
    get_thresholds,
)


class PCKCurveResult(NamedTuple):
    """A PCK curve. With `average="none"`, `pck` has a row for each pair."""

    thresholds: Tensor
    pck: Tensor


class HitRateMetric(PointMetric):
    """The fraction of normalised errors that are within one or more thresholds. A missing match is within none."""

    higher_is_better = True
    plot_upper_bound = 1.0
    optional_inputs: Sequence[str] = ("mask_a",)
    _snaps_to_vertices = True

    def __init__(self, normalize: Normalize, distance: Distance, *, masked: bool = True, **kwargs: Any) -> None:
        super().__init__(normalize, distance, **kwargs)
        check_choice("masked", masked, (True, False))
        self.masked = masked

    def score_batch(self, batch: Batch) -> Sums:
        scale = self._get_scale(batch)
        errors = self._get_errors(batch)
        return self._compute_totals(errors, scale), errors.count

    @abstractmethod
    def _count_hits(self, errors: Errors, normalized_values: Tensor) -> Tensor:
        """Return each pair's totals."""

    def _compute_totals(self, errors: Errors, scale: Tensor | None) -> Tensor:
        hits = self._count_hits(errors, apply_scale(errors.values, scale))
        if scale is None or (self.normalize == "diameter" and errors.distances.has_positive_diameter):
            return hits
        return hits * (scale / scale)  # NaN where the scale is 0


class PCK(HitRateMetric):
    """The fraction of ground-truth rows whose normalised error is at most `threshold`: `mean_i [e_i ≤ threshold]`.

    `update` takes the inputs of `GeodesicError`, and optionally `mask_a` to score only the overlap.
    `barycentric_ba` is scored by its vertices of largest weight. `points_ba` needs `distance="euclidean"`.

    Args:
        threshold: in the units that `normalize` gives.
        distance: `"geodesic"` or `"euclidean"`.
        normalize: as for `GeodesicError`.
        kwargs: `masked=False` ignores `mask_a`. The rest are as for `GeodesicError`. Under `missing="penalize"` a
            missing match is a miss at every threshold.

    Example:
        >>> PCK(threshold=0.25)([1, 2, 2], corr_a=[0, 1, 2], dist_a=[[0, 1, 4], [1, 0, 3], [4, 3, 0]])
        tensor(0.6667, dtype=torch.float64)
    """

    def __init__(
        self,
        threshold: float = 0.05,
        distance: Distance = "geodesic",
        normalize: Normalize = "diameter",
        **kwargs: Unpack[PCKClassOptions],
    ) -> None:
        super().__init__(normalize, distance, **kwargs)
        self.threshold = validate_number("threshold", threshold, low=0)

    def _count_hits(self, errors: Errors, normalized_values: Tensor) -> Tensor:
        return errors.total(normalized_values <= self.threshold)


def pck(
    p2p21: Array | None = None,
    *,
    barycentric_ba: Array | None = None,
    points_ba: Array | None = None,
    shape_a: Shapes = None,
    dist_a: Array | None = None,
    corr_a: Truth | None = None,
    corr_b: Array | None = None,
    corr_a_sym: Array | None = None,
    scale_a: Array | float | None = None,
    mask_a: Array | None = None,
    threshold: float = 0.05,
    distance: Distance = "geodesic",
    normalize: Normalize = "diameter",
    **options: Unpack[PCKOptions],
) -> Tensor:
    """The fraction of errors within a threshold: `PCK` of one pair or batch.

    Args:
        p2p21: `[n_b]`, the predicted vertex of A for each vertex of B, or −1. Any input may be a batch.
        barycentric_ba: in place of `p2p21`, `[n_b, 4]` rows of a face of A and three weights; or sparse `[n_b, n_a]`.
        points_ba: in place of `p2p21`, `[n_b, 3]` positions, with `distance="euclidean"`.
        shape_a: a `Shape`, `(vertices, faces)`, `[n_a, 3]` vertices or a mesh object.
        dist_a: `[n_a, n_a]` distances, in place of the shape's geodesics.
        corr_a: `[m]`, the true vertices of A; or `"identity"`.
        corr_b: `[m]`, the vertices of B that they belong to; by default all.
        corr_a_sym: `[m]`, the mirror image of `corr_a`, for `symmetry`.
        scale_a: one number, for `normalize="given"`.
        mask_a: `[n_a]`, A's true overlap: inside where over 0.5.
        threshold: as for `PCK`.
        distance: as for `PCK`.
        normalize: as for `PCK`.
        options: the other options of `PCK`, and a padded batch's `n_a` and `n_b`.

    Returns:
        A float64 scalar; `[batch]` under `average="none"`.
    """
    return score_pairs(
        PCK,
        p2p21=p2p21,
        barycentric_ba=barycentric_ba,
        points_ba=points_ba,
        shape_a=shape_a,
        dist_a=dist_a,
        corr_a=corr_a,
        corr_b=corr_b,
        corr_a_sym=corr_a_sym,
        scale_a=scale_a,
        mask_a=mask_a,
        threshold=threshold,
        distance=distance,
        normalize=normalize,
        **options,
    )


class HitRateCurveMetric(HitRateMetric):
    """A `HitRateMetric` at the thresholds `linspace(0, t_max, n_steps)`."""

    def __init__(
        self,
        t_max: float = 0.2,
        n_steps: int = 100,
        distance: Distance = "geodesic",
        normalize: Normalize = "diameter",
        **kwargs: Unpack[PCKClassOptions],
    ) -> None:
        super().__init__(normalize, distance, **kwargs)
        self.t_max = validate_number("t_max", t_max, low=0, open=True)
        self.n_steps = validate_integer("n_steps", n_steps, minimum=2)


class PCKCurve(HitRateCurveMetric):
    """`PCK` at the thresholds `linspace(0, t_max, n_steps)`, as the named tuple `(thresholds, pck)`.

    Args:
        t_max: the last threshold.
        n_steps: the number of thresholds.
        distance: as for `PCK`.
        normalize: as for `PCK`.
        kwargs: as for `PCK`.

    Example:
        >>> curve = PCKCurve(t_max=1, n_steps=3)([1, 2, 2], corr_a=[0, 1, 2], dist_a=[[0, 1, 4], [1, 0, 3], [4, 3, 0]])
        >>> curve.pck
        tensor([0.3333, 0.6667, 1.0000], dtype=torch.float64)
    """

    is_curve = True

    def _count_hits(self, errors: Errors, normalized_values: Tensor) -> Tensor:
        return count_within_thresholds(normalized_values, errors.is_counted, self.t_max, self.n_steps)

    def _format_score(self, values: Tensor) -> PCKCurveResult:
        thresholds = get_thresholds(self.t_max, self.n_steps, values.device)
        return PCKCurveResult(thresholds, values.expand(*values.shape[:-1], self.n_steps))  # one NaN if undefined


def pck_curve(
    p2p21: Array | None = None,
    *,
    barycentric_ba: Array | None = None,
    points_ba: Array | None = None,
    shape_a: Shapes = None,
    dist_a: Array | None = None,
    corr_a: Truth | None = None,
    corr_b: Array | None = None,
    corr_a_sym: Array | None = None,
    scale_a: Array | float | None = None,
    mask_a: Array | None = None,
    t_max: float = 0.2,
    n_steps: int = 100,
    distance: Distance = "geodesic",
    normalize: Normalize = "diameter",
    **options: Unpack[PCKOptions],
) -> PCKCurveResult:
    """The fraction of errors within each of many thresholds: `PCKCurve` of one pair or batch.

    Args:
        p2p21: `[n_b]`, the predicted vertex of A for each vertex of B, or −1. Any input may be a batch.
        barycentric_ba: in place of `p2p21`, `[n_b, 4]` rows of a face of A and three weights; or sparse `[n_b, n_a]`.
        points_ba: in place of `p2p21`, `[n_b, 3]` positions, with `distance="euclidean"`.
        shape_a: a `Shape`, `(vertices, faces)`, `[n_a, 3]` vertices or a mesh object.
        dist_a: `[n_a, n_a]` distances, in place of the shape's geodesics.
        corr_a: `[m]`, the true vertices of A; or `"identity"`.
        corr_b: `[m]`, the vertices of B that they belong to; by default all.
        corr_a_sym: `[m]`, the mirror image of `corr_a`, for `symmetry`.
        scale_a: one number, for `normalize="given"`.
        mask_a: `[n_a]`, A's true overlap: inside where over 0.5.
        t_max: as for `PCKCurve`.
        n_steps: as for `PCKCurve`.
        distance: as for `PCKCurve`.
        normalize: as for `PCKCurve`.
        options: the other options of `PCKCurve`, and a padded batch's `n_a` and `n_b`.

    Returns:
        `thresholds` and `pck`, both `[n_steps]`; under `average="none"`, `pck` is `[batch, n_steps]`.
    """
    return score_pairs(
        PCKCurve,
        p2p21=p2p21,
        barycentric_ba=barycentric_ba,
        points_ba=points_ba,
        shape_a=shape_a,
        dist_a=dist_a,
        corr_a=corr_a,
        corr_b=corr_b,
        corr_a_sym=corr_a_sym,
        scale_a=scale_a,
        mask_a=mask_a,
        t_max=t_max,
        n_steps=n_steps,
        distance=distance,
        normalize=normalize,
        **options,
    )


class PCKAUC(HitRateCurveMetric):
    """The area under `PCKCurve` by the trapezoid rule, relative to its maximum: `∫ PCK(t) dt / t_max`.

    Args:
        t_max: the last threshold.
        n_steps: the number of thresholds.
        distance: as for `PCK`.
        normalize: as for `PCK`.
        relative: `False` gives the area itself, not divided by `t_max`.
        kwargs: as for `PCK`.

    Example:
        >>> PCKAUC(t_max=1, n_steps=3)([1, 2, 2], corr_a=[0, 1, 2], dist_a=[[0, 1, 4], [1, 0, 3], [4, 3, 0]])
        tensor(0.6667, dtype=torch.float64)
    """

    def __init__(
        self,
        t_max: float = 0.2,
        n_steps: int = 100,
        distance: Distance = "geodesic",
        normalize: Normalize = "diameter",
        relative: bool = True,
        **kwargs: Unpack[PCKClassOptions],
    ) -> None:
        super().__init__(t_max, n_steps, distance, normalize, **kwargs)
        check_choice("relative", relative, (True, False))
        self.relative = relative

    def _count_hits(self, errors: Errors, normalized_values: Tensor) -> Tensor:
        bins = find_first_thresholds(normalized_values, self.t_max, self.n_steps)
        return errors.total(gather_values(get_point_areas(self.n_steps, bins.device), bins, has_missing=False))

    def _format_score(self, values: Tensor) -> Tensor:
        return super()._format_score(values if self.relative else values * self.t_max)


def pck_auc(
    p2p21: Array | None = None,
    *,
    barycentric_ba: Array | None = None,
    points_ba: Array | None = None,
    shape_a: Shapes = None,
    dist_a: Array | None = None,
    corr_a: Truth | None = None,
    corr_b: Array | None = None,
    corr_a_sym: Array | None = None,
    scale_a: Array | float | None = None,
    mask_a: Array | None = None,
    t_max: float = 0.2,
    n_steps: int = 100,
    distance: Distance = "geodesic",
    normalize: Normalize = "diameter",
    relative: bool = True,
    **options: Unpack[PCKOptions],
) -> Tensor:
    """The area under the PCK curve: `PCKAUC` of one pair or batch.

    Args:
        p2p21: `[n_b]`, the predicted vertex of A for each vertex of B, or −1. Any input may be a batch.
        barycentric_ba: in place of `p2p21`, `[n_b, 4]` rows of a face of A and three weights; or sparse `[n_b, n_a]`.
        points_ba: in place of `p2p21`, `[n_b, 3]` positions, with `distance="euclidean"`.
        shape_a: a `Shape`, `(vertices, faces)`, `[n_a, 3]` vertices or a mesh object.
        dist_a: `[n_a, n_a]` distances, in place of the shape's geodesics.
        corr_a: `[m]`, the true vertices of A; or `"identity"`.
        corr_b: `[m]`, the vertices of B that they belong to; by default all.
        corr_a_sym: `[m]`, the mirror image of `corr_a`, for `symmetry`.
        scale_a: one number, for `normalize="given"`.
        mask_a: `[n_a]`, A's true overlap: inside where over 0.5.
        t_max: as for `PCKAUC`.
        n_steps: as for `PCKAUC`.
        distance: as for `PCKAUC`.
        normalize: as for `PCKAUC`.
        relative: as for `PCKAUC`.
        options: the other options of `PCKAUC`, and a padded batch's `n_a` and `n_b`.

    Returns:
        A float64 scalar; `[batch]` under `average="none"`.
    """
    return score_pairs(
        PCKAUC,
        p2p21=p2p21,
        barycentric_ba=barycentric_ba,
        points_ba=points_ba,
        shape_a=shape_a,
        dist_a=dist_a,
        corr_a=corr_a,
        corr_b=corr_b,
        corr_a_sym=corr_a_sym,
        scale_a=scale_a,
        mask_a=mask_a,
        t_max=t_max,
        n_steps=n_steps,
        distance=distance,
        normalize=normalize,
        relative=relative,
        **options,
    )
