"""The expected error of a map that sends each vertex of B to a distribution over A."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Unpack

import torch
from torch import Tensor

from torch_corrmetrics._engine import soft_maps
from torch_corrmetrics._engine.memory import get_scratch_bytes
from torch_corrmetrics._metric.inputs import Array, check_finite, validate_number
from torch_corrmetrics.correspondence._core.base import Sums, score_pairs
from torch_corrmetrics.correspondence._core.batch import Batch
from torch_corrmetrics.correspondence._core.batch_errors import MISSING_MATCH_MESSAGE, apply_scale
from torch_corrmetrics.correspondence._core.batch_ops import (
    get_pair,
    select_pairs,
)
from torch_corrmetrics.correspondence._core.distance_metric import DistanceMetric
from torch_corrmetrics.correspondence._core.distances import MatrixDistances, SurfaceDistances
from torch_corrmetrics.correspondence._core.inputs import Shapes, Truth
from torch_corrmetrics.correspondence._core.names import Normalize
from torch_corrmetrics.correspondence._core.options import (
    BatchInputs,
    DistanceClassOptions,
    DistanceOptions,
)
from torch_corrmetrics.correspondence._core.validated_inputs import PROBABILITY_TOLERANCE

type GeodesicDistances = MatrixDistances | SurfaceDistances

ROW_SUM_TOLERANCE = 0.02


class SoftGeodesicError(DistanceMetric):
    """The expected geodesic error of a soft map P: `mean_i Σ_j P[corr_b[i], j] · d_A(corr_a[i], j)`.

    `update` takes `soft_perm_ba` (dense or sparse, with rows that sum to 1 within 2%) or else `feat_a` and `feat_b`,
    then `dist_a` or `shape_a`, and the ground truth. From features, `P = softmax(cosine / tau)` along A, computed one
    block of rows at a time. The score is within 1e-6 of its value in float64. Weights from −1e-6 to 0 count as 0.

    Args:
        normalize: as for `GeodesicError`.
        tau: the temperature, for features.
        kwargs: as for `GeodesicError`, except `symmetry`. `missing` applies to each unit of mass on another component.

    Example:
        >>> SoftGeodesicError()([[0.5, 0.5], [0, 1]], corr_a=[0, 1], dist_a=[[0, 2], [2, 0]])
        tensor(0.2500, dtype=torch.float64)
    """

    required_inputs = ("soft_perm_ba | feat_a + feat_b", "corr_a")

    def __init__(
        self, normalize: Normalize = "diameter", tau: float = 0.07, **kwargs: Unpack[DistanceClassOptions]
    ) -> None:
        super().__init__(normalize, **kwargs)
        self.tau = validate_number("tau", tau, low=0, open=True)

    def update(
        self,
        soft_perm_ba: Any = None,
        *,
        feat_a: Array | None = None,
        feat_b: Array | None = None,
        shape_a: Shapes = None,
        dist_a: Array | None = None,
        corr_a: Truth | None = None,
        corr_b: Array | None = None,
        scale_a: Array | float | None = None,
        **inputs: Unpack[BatchInputs],
    ) -> None:
        """Add a pair or a batch of pairs. The metric's function describes the inputs."""
        self._store_batch(
            soft_perm_ba=soft_perm_ba,
            feat_a=feat_a,
            feat_b=feat_b,
            shape_a=shape_a,
            dist_a=dist_a,
            corr_a=corr_a,
            corr_b=corr_b,
            scale_a=scale_a,
            **inputs,
        )

    def score_batch(self, batch: Batch) -> Sums:
        scale = self._get_scale(batch)
        distances = batch._get_geodesics(self._distance_method)
        names = ["soft_perm_ba"] if "soft_perm_ba" in batch else ["feat_a", "feat_b"]
        groups = batch.split_pairs([*names, "dist_a"], batch.size)
        group_sums = [self._sum_rows(batch, distances, scale, pairs) for pairs in groups]
        total, row_count, disconnected_mass = torch.cat(group_sums, 1).unbind()
        if distances.is_finite or (batch.may_synchronize and not disconnected_mass.any()):
            return apply_scale(total, scale), row_count  # without computing the diameter
        if self.missing == "ignore":
            return apply_scale(total, scale), row_count - disconnected_mass
        if self.missing == "error" and disconnected_mass.any():
            cause = f"a mass of {disconnected_mass.sum():.3g} lies on another component of A"
            raise ValueError(MISSING_MATCH_MESSAGE.format(cause))
        return apply_scale(total + disconnected_mass * distances.diameter, scale), row_count

    def _sum_rows(self, batch: Batch, distances: GeodesicDistances, scale: Tensor | None, pairs: slice) -> Tensor:
        """Return `[3, pairs, 1]`: the sum of finite expected errors, the row count, and the mass at infinity."""
        corr_a, corr_b, is_counted = _select_truth(batch, distances, pairs)
        if "soft_perm_ba" in batch:
            row_sums = _sum_matrix_rows(batch, distances, pairs, corr_a, corr_b)
            masses = row_sums[1]
            if batch.validate:
                _check_row_sums(masses if is_counted is None else masses.where(is_counted, 1), corr_b)
            if self.missing == "ignore":  # as a fraction of its row, since it is subtracted from the row count
                row_sums[2] /= masses
            masses.fill_(1)
        else:
            feat_a = batch.get_stack("feat_a", pairs)
            feat_b = batch.get_stack("feat_b", pairs)
            if batch.validate:
                _check_norms("feat_a", feat_a)
                _check_norms("feat_b", feat_b)
            sum_block = partial(
                soft_maps.sum_feature_rows,
                feat_a,
                feat_b,
                tau=self.tau,
                scale=None if scale is None else select_pairs(scale, pairs),
                averaged_row_count=corr_a.shape[1],
            )
            row_sums = _sum_in_blocks(sum_block, batch, distances, pairs, corr_a, corr_b)
        return (row_sums if is_counted is None else row_sums.where(is_counted, 0)).sum(2, keepdim=True)


def soft_geodesic_error(
    soft_perm_ba: Any = None,
    *,
    feat_a: Array | None = None,
    feat_b: Array | None = None,
    shape_a: Shapes = None,
    dist_a: Array | None = None,
    corr_a: Truth | None = None,
    corr_b: Array | None = None,
    scale_a: Array | float | None = None,
    normalize: Normalize = "diameter",
    tau: float = 0.07,
    **options: Unpack[DistanceOptions],
) -> Tensor:
    """The expected geodesic error of a soft map: `SoftGeodesicError` of one pair or batch.

    Args:
        soft_perm_ba: `[n_b, n_a]`, dense or sparse, with rows that sum to 1 within 2%. Any input may be a batch.
        feat_a: `[n_a, c]` features of A, in place of `soft_perm_ba`.
        feat_b: `[n_b, c]` features of B.
        shape_a: a `Shape`, `(vertices, faces)`, `[n_a, 3]` vertices or a mesh object.
        dist_a: `[n_a, n_a]` distances, in place of the shape's geodesics.
        corr_a: `[m]`, the true vertices of A; or `"identity"`.
        corr_b: `[m]`, the vertices of B that they belong to; by default all.
        scale_a: one number, for `normalize="given"`.
        normalize: as for `SoftGeodesicError`.
        tau: as for `SoftGeodesicError`.
        options: the other options of `SoftGeodesicError`, and a padded batch's `n_a` and `n_b`.

    Returns:
        A float64 scalar; `[batch]` under `average="none"`.
    """
    return score_pairs(
        SoftGeodesicError,
        soft_perm_ba=soft_perm_ba,
        feat_a=feat_a,
        feat_b=feat_b,
        shape_a=shape_a,
        dist_a=dist_a,
        corr_a=corr_a,
        corr_b=corr_b,
        scale_a=scale_a,
        normalize=normalize,
        tau=tau,
        **options,
    )


def _select_truth(batch: Batch, distances: GeodesicDistances, pairs: slice) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the ground truth as `Batch._get_truth` does, but with valid indices in the rows that do not count."""
    corr_a, corr_b, is_counted = batch._get_truth(pairs)
    if is_counted is not None:
        if not batch.may_synchronize or len(corr_a) > 1:
            return corr_a.clamp(min=0), corr_b.clamp(0, batch.get_length("n_b", pairs.start) - 1), is_counted
        corr_a = corr_a[is_counted].unsqueeze(0)
        corr_b = corr_b[is_counted].unsqueeze(0)
    if corr_a.is_cpu and isinstance(distances, SurfaceDistances):
        graph = get_pair(distances.surfaces, pairs.start).mesh.graph
        order = graph.locality_rank[corr_a[0]].argsort()  # shortest paths from nearby sources are faster together
        return corr_a[:, order], corr_b[:, order], None
    return corr_a, corr_b, None


def _sum_matrix_rows(
    batch: Batch, distances: GeodesicDistances, pairs: slice, corr_a: Tensor, corr_b: Tensor
) -> Tensor:
    """Return the `[3, pairs, m]` sums of `soft_maps` for `soft_perm_ba`."""
    matrices = batch.get_stack("soft_perm_ba", pairs)
    if not matrices.is_sparse:
        if batch.validate:
            _check_weights(matrices)
        return _sum_in_blocks(partial(soft_maps.sum_matrix_rows, matrices), batch, distances, pairs, corr_a, corr_b)

    matrix = matrices[0].double().coalesce()
    if batch.validate:
        _check_weights(matrix.values())
    selected_rows = matrix.index_select(0, corr_b[0]).coalesce()
    rows, columns = selected_rows.indices()
    weights = selected_rows.values().clamp(min=0)
    entry_distances = distances.measure_pair(pairs.start, corr_a[0, rows], columns)
    is_infinite = entry_distances == math.inf
    terms = torch.stack([weights * entry_distances.masked_fill(is_infinite, 0), weights, weights * is_infinite])
    return terms.new_zeros(3, corr_a.shape[1]).index_add_(1, rows, terms).unsqueeze(1)


def _sum_in_blocks(
    sum_block: Callable[..., Tensor],
    batch: Batch,
    distances: GeodesicDistances,
    pairs: slice,
    corr_a: Tensor,
    corr_b: Tensor,
) -> Tensor:
    """Call `sum_block(rows_b, distances, rows_a, context)` on `dist_a`, or on blocks of one pair's geodesics."""
    if isinstance(distances, MatrixDistances):
        return sum_block(corr_b, batch.get_stack("dist_a", pairs), corr_a, batch.context)
    surface = get_pair(distances.surfaces, pairs.start)
    block_row_count = get_scratch_bytes(batch.device) // (16 * batch.get_length("n_a", pairs.start))
    row_sums = corr_a.new_empty(3, *corr_a.shape, dtype=torch.float64)
    for rows in batch.context.iterate_blocks(slice(0, corr_a.shape[1]), block_row_count, "soft error"):
        geodesics = surface.rows(corr_a[0, rows]).unsqueeze(0)
        geodesic_rows = torch.arange(rows.stop - rows.start, device=batch.device).unsqueeze(0)
        row_sums[:, :, rows] = sum_block(corr_b[:, rows], geodesics, geodesic_rows, batch.context)
    return row_sums


def _check_norms(name: str, features: Tensor) -> None:
    for dtype in (torch.float32, torch.float64):  # float32 is faster, but its squares may overflow or underflow
        norms = torch.linalg.vector_norm(features if features.dtype == torch.float64 else features.to(dtype), dim=2)
        if math.isfinite(norms.log().sum()):
            return
    pair_index, row = (~norms.log().isfinite()).nonzero()[0].tolist()
    check_finite(name, features[pair_index])
    raise ValueError(
        f"Cosine similarity requires a nonzero, finite norm, but row {row} of `{name}` has norm "
        f"{norms[pair_index, row].item():g}."
    )


def _check_weights(weights: Tensor) -> None:
    minimum = weights.amin().item() if weights.numel() else 0
    if not minimum >= -PROBABILITY_TOLERANCE:
        raise ValueError(f"`soft_perm_ba` must hold probabilities, but holds {minimum}. Apply a softmax along A first.")


def _check_row_sums(masses: Tensor, corr_b: Tensor) -> None:
    is_valid = (masses - 1).abs() <= ROW_SUM_TOLERANCE + 1e-7
    if not is_valid.all():
        pair_index, position = (~is_valid).nonzero()[0].tolist()
        raise ValueError(
            f"Each used row of `soft_perm_ba` must sum to 1 within {ROW_SUM_TOLERANCE:.0%}, but row "
            f"{int(corr_b[pair_index, position])} sums to {masses[pair_index, position].item():.6g}. It has a row for "
            "each vertex of B, normalised along A."
        )
