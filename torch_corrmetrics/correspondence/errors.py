"""The distances from the predicted to the true positions of a map."""

from typing import Unpack

import torch
from torch import Tensor

from torch_corrmetrics._metric.functional import get_stateless_metric
from torch_corrmetrics._metric.inputs import Array, check_choice, find_device
from torch_corrmetrics._metric.results import convert_result
from torch_corrmetrics._metric.torch_modes import disable_torch_modes
from torch_corrmetrics.correspondence._core.base import Sums, score_pairs, split_keywords
from torch_corrmetrics.correspondence._core.batch import Batch
from torch_corrmetrics.correspondence._core.batch_errors import apply_scale
from torch_corrmetrics.correspondence._core.batch_ops import (
    gather_values,
)
from torch_corrmetrics.correspondence._core.distance_metric import DistanceMetric, PointMetric
from torch_corrmetrics.correspondence._core.inputs import MAP_INPUTS, Shapes, Truth
from torch_corrmetrics.correspondence._core.layout import count_axes
from torch_corrmetrics.correspondence._core.names import Distance, Normalize
from torch_corrmetrics.correspondence._core.options import (
    BatchInputs,
    DistanceClassOptions,
    DistanceOptions,
    EuclideanClassOptions,
    EuclideanOptions,
    PointClassOptions,
    PointOptions,
)


class GeodesicError(PointMetric):
    """The mean geodesic distance from the predicted to the true vertex: `mean_i d_A(corr_a[i], p2p21[corr_b[i]])`.

    `update` takes `p2p21`, `dist_a` or `shape_a`, and the ground truth `corr_a` and `corr_b`. The error of a
    point of `barycentric_ba` is the weighted mean of the distances to its three vertices.

    Args:
        normalize: divide by A's `"diameter"`, by the root of its area (`"sqrt_area"`, which needs `shape_a`), by the
            input `scale_a` (`"given"`), or not at all (None).
        kwargs: `missing` says what an unmatched point, or one sent to another component, costs: `"penalize"` charges
            A's diameter, `"ignore"` drops it and `"error"` raises. `geodesics` overrides the shape's method.
            `symmetry` also accepts the mirrored truth `corr_a_sym`: under `"point"` each point takes the smaller of
            its two errors, as in BCICP (Ren, Poulenard, Wonka and Ovsjanikov), and under `"pair"` each pair takes the
            truth with the smaller mean. The rest, such as `average`, are those of `CorrespondenceMetric`.

    Example:
        >>> dist_a = [[0, 1, 4], [1, 0, 3], [4, 3, 0]]
        >>> GeodesicError()([0, 2, 2], corr_a=[0, 1, 2], dist_a=dist_a)
        tensor(0.2500, dtype=torch.float64)
    """

    def __init__(self, normalize: Normalize = "diameter", **kwargs: Unpack[PointClassOptions]) -> None:
        super().__init__(normalize, **kwargs)


def geodesic_error(
    p2p21: Array | None = None,
    *,
    barycentric_ba: Array | None = None,
    shape_a: Shapes = None,
    dist_a: Array | None = None,
    corr_a: Truth | None = None,
    corr_b: Array | None = None,
    corr_a_sym: Array | None = None,
    scale_a: Array | float | None = None,
    normalize: Normalize = "diameter",
    **options: Unpack[PointOptions],
) -> Tensor:
    """The mean distance along A from the true to the predicted vertex: `GeodesicError` of one pair or batch.

    Args:
        p2p21: `[n_b]`, the predicted vertex of A for each vertex of B, or −1. Any input may be a batch.
        barycentric_ba: in place of `p2p21`, `[n_b, 4]` rows of a face of A and three weights; or sparse `[n_b, n_a]`.
        shape_a: a `Shape`, `(vertices, faces)`, `[n_a, 3]` vertices or a mesh object.
        dist_a: `[n_a, n_a]` distances, in place of the shape's geodesics.
        corr_a: `[m]`, the true vertices of A; or `"identity"`.
        corr_b: `[m]`, the vertices of B that they belong to; by default all.
        corr_a_sym: `[m]`, the mirror image of `corr_a`, for `symmetry`.
        scale_a: one number, for `normalize="given"`.
        normalize: as for `GeodesicError`.
        options: the other options of `GeodesicError`, and a padded batch's `n_a` and `n_b`.

    Returns:
        A float64 scalar; `[batch]` under `average="none"`.
    """
    return score_pairs(
        GeodesicError,
        p2p21=p2p21,
        barycentric_ba=barycentric_ba,
        shape_a=shape_a,
        dist_a=dist_a,
        corr_a=corr_a,
        corr_b=corr_b,
        corr_a_sym=corr_a_sym,
        scale_a=scale_a,
        normalize=normalize,
        **options,
    )


class EuclideanError(PointMetric):
    """The mean straight-line distance from the predicted to the true vertex.

    `mean_i |v_a[corr_a[i]] − v_a[p2p21[corr_b[i]]]|`. `update` takes `p2p21`, `shape_a` (its vertices are enough) and
    the ground truth. `barycentric_ba` and `points_ba` are scored at their positions.

    Args:
        normalize: as for `GeodesicError`; the diameter is the largest straight-line distance.
        squared: average the squares of the normalised errors.
        kwargs: as for `GeodesicError`, except `geodesics`.

    Example:
        >>> EuclideanError()([0, 2, 2], corr_a=[0, 1, 2], shape_a=[[0, 0, 0], [4, 0, 0], [4, 3, 0]])
        tensor(0.2000, dtype=torch.float64)
    """

    def __init__(
        self, normalize: Normalize = "diameter", squared: bool = False, **kwargs: Unpack[EuclideanClassOptions]
    ) -> None:
        super().__init__(normalize, "euclidean", **kwargs)
        check_choice("squared", squared, (True, False))
        self.squared = squared

    def score_batch(self, batch: Batch) -> Sums:
        if not self.squared:
            return super().score_batch(batch)
        scale = self._get_scale(batch)
        errors = self._get_errors(batch)
        return errors.total(apply_scale(errors.charged, scale).square()), errors.count


def euclidean_error(
    p2p21: Array | None = None,
    *,
    barycentric_ba: Array | None = None,
    points_ba: Array | None = None,
    shape_a: Shapes = None,
    corr_a: Truth | None = None,
    corr_b: Array | None = None,
    corr_a_sym: Array | None = None,
    scale_a: Array | float | None = None,
    normalize: Normalize = "diameter",
    squared: bool = False,
    **options: Unpack[EuclideanOptions],
) -> Tensor:
    """The mean straight-line error: `EuclideanError` of one pair or batch.

    Args:
        p2p21: `[n_b]`, the predicted vertex of A for each vertex of B, or −1. Any input may be a batch.
        barycentric_ba: in place of `p2p21`, `[n_b, 4]` rows of a face of A and three weights; or sparse `[n_b, n_a]`.
        points_ba: in place of `p2p21`, `[n_b, 3]` positions.
        shape_a: a `Shape`, `(vertices, faces)`, `[n_a, 3]` vertices or a mesh object.
        corr_a: `[m]`, the true vertices of A; or `"identity"`.
        corr_b: `[m]`, the vertices of B that they belong to; by default all.
        corr_a_sym: `[m]`, the mirror image of `corr_a`, for `symmetry`.
        scale_a: one number, for `normalize="given"`.
        normalize: as for `EuclideanError`.
        squared: as for `EuclideanError`.
        options: the other options of `EuclideanError`, and a padded batch's `n_a` and `n_b`.

    Returns:
        A float64 scalar; `[batch]` under `average="none"`.
    """
    return score_pairs(
        EuclideanError,
        p2p21=p2p21,
        barycentric_ba=barycentric_ba,
        points_ba=points_ba,
        shape_a=shape_a,
        corr_a=corr_a,
        corr_b=corr_b,
        corr_a_sym=corr_a_sym,
        scale_a=scale_a,
        normalize=normalize,
        squared=squared,
        **options,
    )


class PartialGeodesicError(PointMetric):
    """The mean geodesic error over the ground-truth rows inside the overlap: those with `mask_a[corr_a[i]] > 0.5`.

    `update` takes the inputs of `GeodesicError` and `mask_a`. A pair with no such row is left out.

    Args:
        normalize: as for `GeodesicError`, but None by default.
        kwargs: as for `GeodesicError`.

    Example:
        >>> dist_a = [[0, 1, 4], [1, 0, 3], [4, 3, 0]]
        >>> PartialGeodesicError()([0, 2, 2], corr_a=[0, 1, 2], dist_a=dist_a, mask_a=[0, 1, 1])
        tensor(1.5000, dtype=torch.float64)
    """

    required_inputs = ("mask_a",)
    masked = True

    def __init__(self, normalize: Normalize = None, **kwargs: Unpack[PointClassOptions]) -> None:
        super().__init__(normalize, **kwargs)


def partial_geodesic_error(
    p2p21: Array | None = None,
    *,
    barycentric_ba: Array | None = None,
    shape_a: Shapes = None,
    dist_a: Array | None = None,
    corr_a: Truth | None = None,
    corr_b: Array | None = None,
    corr_a_sym: Array | None = None,
    scale_a: Array | float | None = None,
    mask_a: Array | None = None,
    normalize: Normalize = None,
    **options: Unpack[PointOptions],
) -> Tensor:
    """The mean geodesic error inside the true overlap: `PartialGeodesicError` of one pair or batch.

    Args:
        p2p21: `[n_b]`, the predicted vertex of A for each vertex of B, or −1. Any input may be a batch.
        barycentric_ba: in place of `p2p21`, `[n_b, 4]` rows of a face of A and three weights; or sparse `[n_b, n_a]`.
        shape_a: a `Shape`, `(vertices, faces)`, `[n_a, 3]` vertices or a mesh object.
        dist_a: `[n_a, n_a]` distances, in place of the shape's geodesics.
        corr_a: `[m]`, the true vertices of A; or `"identity"`.
        corr_b: `[m]`, the vertices of B that they belong to; by default all.
        corr_a_sym: `[m]`, the mirror image of `corr_a`, for `symmetry`.
        scale_a: one number, for `normalize="given"`.
        mask_a: `[n_a]`, A's true overlap: inside where over 0.5.
        normalize: as for `PartialGeodesicError`.
        options: the other options of `PartialGeodesicError`, and a padded batch's `n_a` and `n_b`.

    Returns:
        A float64 scalar; `[batch]` under `average="none"`.
    """
    return score_pairs(
        PartialGeodesicError,
        p2p21=p2p21,
        barycentric_ba=barycentric_ba,
        shape_a=shape_a,
        dist_a=dist_a,
        corr_a=corr_a,
        corr_b=corr_b,
        corr_a_sym=corr_a_sym,
        scale_a=scale_a,
        mask_a=mask_a,
        normalize=normalize,
        **options,
    )


class BijectivityError(DistanceMetric):
    """The geodesic error of the round trip from A to B and back: `mean_i d_A(i, p2p21[p2p12[i]])`.

    `update` takes `p2p21`, `p2p12`, and `dist_a` or `shape_a`. It needs no ground truth. A vertex is missing if
    either map leaves it unmatched.

    Args:
        normalize: as for `GeodesicError`.
        kwargs: as for `GeodesicError`, except `symmetry`.

    Example:
        >>> BijectivityError()([0, 2], p2p12=[0, 1, 1], dist_a=[[0, 1, 4], [1, 0, 3], [4, 3, 0]])
        tensor(0.2500, dtype=torch.float64)
    """

    required_inputs = ("p2p21", "p2p12")

    def __init__(self, normalize: Normalize = "diameter", **kwargs: Unpack[DistanceClassOptions]) -> None:
        super().__init__(normalize, **kwargs)

    def update(
        self,
        p2p21: Array | None = None,
        *,
        barycentric_ba: Array | None = None,
        p2p12: Array | None = None,
        shape_a: Shapes = None,
        dist_a: Array | None = None,
        scale_a: Array | float | None = None,
        **inputs: Unpack[BatchInputs],
    ) -> None:
        """Add a pair or a batch of pairs. The metric's function describes the inputs."""
        self._store_batch(
            p2p21=p2p21,
            barycentric_ba=barycentric_ba,
            p2p12=p2p12,
            shape_a=shape_a,
            dist_a=dist_a,
            scale_a=scale_a,
            **inputs,
        )

    def score_batch(self, batch: Batch) -> Sums:
        scale = self._get_scale(batch)
        starts = batch.get_identity("n_a")
        p2p12 = batch.vectors["p2p12"]
        ends = gather_values(batch.vectors["p2p21"], p2p12, "p2p12" in batch.names_with_missing)
        if "p2p12" in batch.names_with_missing:
            ends = ends.where(p2p12 >= 0, -1)
        if batch.validate and "dist_a" not in batch:
            batch._check_stray_vertices("shape_a", starts.where(p2p12 >= 0, -1), "what `p2p12` matches")
        is_counted = starts >= 0 if len(batch.sizes["n_a"]) > 1 else None
        has_missing = not batch.names_with_missing.isdisjoint(("p2p12", "p2p21"))
        distances = batch._get_distances(self._distance_method)
        errors = batch._compare_vertices(distances, starts, ends, is_counted, has_missing).apply_missing(self.missing)
        return apply_scale(errors.total(errors.charged), scale), errors.count


def bijectivity_error(
    p2p21: Array | None = None,
    *,
    barycentric_ba: Array | None = None,
    p2p12: Array | None = None,
    shape_a: Shapes = None,
    dist_a: Array | None = None,
    scale_a: Array | float | None = None,
    normalize: Normalize = "diameter",
    **options: Unpack[DistanceOptions],
) -> Tensor:
    """The geodesic error of the round trip from A: `BijectivityError` of one pair or batch.

    Args:
        p2p21: `[n_b]`, the predicted vertex of A for each vertex of B, or −1. Any input may be a batch.
        barycentric_ba: in place of `p2p21`, `[n_b, 4]` rows of a face of A and three weights; or sparse `[n_b, n_a]`.
        p2p12: `[n_a]`, the map from A to B.
        shape_a: a `Shape`, `(vertices, faces)`, `[n_a, 3]` vertices or a mesh object.
        dist_a: `[n_a, n_a]` distances, in place of the shape's geodesics.
        scale_a: one number, for `normalize="given"`.
        normalize: as for `BijectivityError`.
        options: the other options of `BijectivityError`, and a padded batch's `n_a` and `n_b`.

    Returns:
        A float64 scalar; `[batch]` under `average="none"`.
    """
    return score_pairs(
        BijectivityError,
        p2p21=p2p21,
        barycentric_ba=barycentric_ba,
        p2p12=p2p12,
        shape_a=shape_a,
        dist_a=dist_a,
        scale_a=scale_a,
        normalize=normalize,
        **options,
    )


class PointErrors(PointMetric):
    """Validates the inputs and options of `point_errors`."""

    optional_inputs = ("mask_a",)
    masked = True


@disable_torch_modes
def point_errors(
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
    normalize: Normalize = "diameter",
    distance: Distance = "geodesic",
    **options: Unpack[PointOptions],
) -> Tensor | list[Tensor]:
    """The error at each row of the ground truth: the values whose mean is `geodesic_error`.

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
        mask_a: `[n_a]`; if given, only the rows whose true vertex is over 0.5 in it count.
        normalize: as for `GeodesicError`.
        distance: `"geodesic"` or `"euclidean"`.
        options: the other options of `GeodesicError` except `average`, and a padded batch's `n_a` and `n_b`.

    Returns:
        For one pair, a vector over the rows that count. For a list of maps, a list of such vectors. For a stack of
        maps, `[batch, m]` with NaN at the rows that do not count.

    Example:
        >>> point_errors([0, 2, -1], corr_a=[0, 1, 2], dist_a=[[0, 1, 4], [1, 0, 3], [4, 3, 0]])
        tensor([0.0000, 0.7500, 1.0000], dtype=torch.float64)
    """
    keywords = dict(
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
        normalize=normalize,
        distance=distance,
        **options,
    )
    metric_options, inputs = split_keywords(PointErrors, keywords)
    metric = get_stateless_metric(PointErrors, metric_options, find_device(*inputs.values()))
    if metric.average == "point":
        raise ValueError("`average` is 'point', but is unused, since `point_errors` returns every error.")
    inputs.pop("index", None)
    batch = metric._create_batch(inputs)
    if not batch.size:
        return []
    scale = metric._get_scale(batch)
    errors = metric._get_errors(batch)
    values = apply_scale(errors.charged, scale)
    map_name = next(name for name in MAP_INPUTS if name in batch.entries)
    if isinstance(batch.entries[map_name], list):
        return [convert_result(errors.select_counted(values, index), metric.device) for index in range(batch.size)]
    if count_axes(inputs[map_name]) == len(batch.axes[map_name]):
        return convert_result(errors.select_counted(values, 0), metric.device)
    if errors.is_counted is not None:
        values = values.where(errors.is_counted, torch.nan)
    return convert_result(values, metric.device)
