"""The code that a user would write for each correspondence metric. It runs in NumPy or torch, for a pair or a batch.

A peer validates nothing and computes in its inputs' dtype. It receives the areas, edges, Laplacian and Euclidean
diameter precomputed, as a `Shape` has them after its first use.
"""

from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array

type Inputs = SimpleNamespace  # the arrays by name, and their library as `xp`

MAX_THRESHOLD = 0.2


def convert_inputs(inputs: dict[str, Any], xp: ModuleType) -> Inputs:
    """Return our inputs, and what the peers precompute, as arrays of the library `xp`."""
    shape = inputs["shape_a"]
    stiffness, mass = shape.stiffness_and_mass()
    edge_starts, edge_ends = shape.edges.T.contiguous()
    arrays = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}
    arrays |= {"vertices": shape.vertices, "areas": shape.vertex_areas, "mass": mass}
    arrays |= {"edge_starts": edge_starts, "edge_ends": edge_ends, "euclidean_diameter": shape.euclidean_diameter}
    arrays["thresholds"] = torch.linspace(0, MAX_THRESHOLD, 100, device=shape.device)
    if xp is np:
        arrays = {name: value.numpy() for name, value in arrays.items()}
        stiffness = csr_array((stiffness.values().numpy(), stiffness.indices().numpy()), shape=stiffness.shape)
    return SimpleNamespace(**arrays, stiffness=stiffness, xp=xp)


def compute_point_errors(inputs: Inputs) -> Any:
    return _look_up_distances(inputs) / inputs.dist_a.max()


def compute_geodesic_error(inputs: Inputs) -> Any:
    return _look_up_distances(inputs).mean() / inputs.dist_a.max()


def compute_symmetric_error(inputs: Inputs) -> Any:
    predicted = inputs.p2p21[..., inputs.corr_b]
    errors = inputs.xp.minimum(inputs.dist_a[inputs.corr_a, predicted], inputs.dist_a[inputs.corr_a_sym, predicted])
    return errors.mean() / inputs.dist_a.max()


def compute_euclidean_error(inputs: Inputs) -> Any:
    offsets = inputs.vertices[inputs.p2p21[..., inputs.corr_b]] - inputs.vertices[inputs.corr_a]
    return _compute_norms(inputs, offsets).mean() / inputs.euclidean_diameter


def compute_partial_error(inputs: Inputs) -> Any:
    return _look_up_distances(inputs)[..., inputs.mask_a[inputs.corr_a] > 0.5].mean()


def compute_pck(inputs: Inputs) -> Any:
    return (compute_point_errors(inputs) <= 0.05).mean(dtype=inputs.xp.float64)


def compute_pck_curve(inputs: Inputs) -> Any:
    return inputs.xp.stack([inputs.thresholds, _compute_hit_rates(inputs, compute_point_errors(inputs))])


def compute_pck_auc(inputs: Inputs) -> Any:
    return _integrate_curve(inputs, _compute_hit_rates(inputs, compute_point_errors(inputs)))


def compute_overlap_pck_auc(inputs: Inputs) -> Any:
    errors = compute_point_errors(inputs)
    has_no_truth = ~_mark_vertices(inputs, inputs.corr_b)
    overlaps = (inputs.overlap_ba >= 0.5).reshape(-1, len(has_no_truth))
    curves = []
    for pair_errors, is_predicted in zip(errors.reshape(-1, errors.shape[-1]), overlaps, strict=True):
        hit_counts = _count_hits(inputs, pair_errors[is_predicted[inputs.corr_b]])
        curves.append(hit_counts / (len(pair_errors) + (is_predicted & has_no_truth).sum()))
    return _integrate_curve(inputs, sum(curves) / len(curves))


def compute_overlap_iou(inputs: Inputs) -> Any:
    is_predicted = inputs.overlap_ab >= 0.5
    is_true = inputs.mask_a > 0.5
    return ((is_predicted & is_true).sum(-1) / (is_predicted | is_true).sum(-1)).mean()


def compute_coverage(inputs: Inputs) -> Any:
    return _average_maps(
        inputs, lambda p2p21: (inputs.areas * _mark_vertices(inputs, p2p21)).sum() / inputs.areas.sum()
    )


def compute_coverage_count(inputs: Inputs) -> Any:
    return _average_maps(inputs, lambda p2p21: _mark_vertices(inputs, p2p21).sum() / len(inputs.mass))


def compute_dirichlet_energy(inputs: Inputs) -> Any:
    def compute_energy(p2p21: Any) -> Any:
        area = inputs.mass.sum()
        points = inputs.vertices[p2p21]
        points = points - (inputs.mass[:, None] * points).sum(0) / area
        return area * (points * (inputs.stiffness @ points)).sum() / (inputs.mass @ (points * points)).sum()

    return _average_maps(inputs, compute_energy)


def compute_edge_distortion(inputs: Inputs) -> Any:
    mapped_lengths = inputs.dist_a[inputs.p2p21[..., inputs.edge_starts], inputs.p2p21[..., inputs.edge_ends]]
    lengths = _compute_norms(inputs, inputs.vertices[inputs.edge_starts] - inputs.vertices[inputs.edge_ends])
    return (mapped_lengths / lengths).mean()


def compute_bijectivity_error(inputs: Inputs) -> Any:
    take_along = np.take_along_axis if inputs.xp is np else torch.take_along_dim
    round_trip = take_along(inputs.p2p21, inputs.p2p12, -1)
    origins = inputs.xp.arange(len(inputs.mass), device=round_trip.device)
    return inputs.dist_a[origins, round_trip].mean() / inputs.dist_a.max()


def compute_residuals(inputs: Inputs) -> Any:
    fmap12 = inputs.fmap12
    identity = inputs.xp.eye(len(inputs.evals_a), device=fmap12.device)
    residuals = (
        fmap12.mT @ fmap12 - identity,
        inputs.fmap21 @ fmap12 - identity,
        fmap12 * (inputs.evals_a - inputs.evals_b[:, None]),
    )
    return inputs.xp.stack([(residual * residual).sum((-1, -2)).mean() for residual in residuals])


def compute_soft_error_from_matrix(inputs: Inputs) -> Any:
    errors = inputs.xp.einsum("ij,ij->i", inputs.soft_perm_ba[inputs.corr_b], inputs.dist_a[inputs.corr_a])
    return errors.mean() / inputs.dist_a.max()


def compute_soft_error_from_features(inputs: Inputs) -> Any:
    unit_a = inputs.feat_a / _compute_norms(inputs, inputs.feat_a)[:, None]
    unit_b = inputs.feat_b / _compute_norms(inputs, inputs.feat_b)[:, None]
    weights = inputs.xp.exp(unit_b[inputs.corr_b] @ unit_a.T / 0.07)
    errors = inputs.xp.einsum("ij,ij->i", weights, inputs.dist_a[inputs.corr_a]) / weights.sum(1)
    return errors.mean() / inputs.dist_a.max()


def compute_error_with_matrix_per_pair(inputs: Inputs) -> Any:
    pair_indices = inputs.xp.arange(len(inputs.dist_a), device=inputs.corr_a.device)[:, None]
    errors = inputs.dist_a[pair_indices, inputs.corr_a, inputs.p2p21[:, inputs.corr_b]]
    return (errors.mean(1) / inputs.xp.amax(inputs.dist_a, (1, 2))).mean()


def compute_soft_error_with_matrix_per_pair(inputs: Inputs) -> Any:
    errors = inputs.xp.einsum("bij,bij->bi", inputs.soft_perm_ba[:, inputs.corr_b], inputs.dist_a[:, inputs.corr_a])
    return (errors.mean(1) / inputs.xp.amax(inputs.dist_a, (1, 2))).mean()


def compute_nearest_map(inputs: Inputs) -> Any:
    return _find_nearest(inputs.feat_a, inputs.feat_b)


def compute_point_map(inputs: Inputs) -> Any:
    """The features stand in for the eigenvectors."""
    basis_size = len(inputs.fmap12)
    return _find_nearest(inputs.feat_a[:, :basis_size] @ inputs.fmap12.T, inputs.feat_b[:, :basis_size])


def compute_evaluator_scores(inputs: Inputs) -> list[Any]:
    """Return the eight scores of the default evaluator."""
    distances = _look_up_distances(inputs)
    masked_distances = distances[..., inputs.mask_a[inputs.corr_a] > 0.5]
    diameter = inputs.dist_a.max()
    return [
        distances.mean() / diameter,
        compute_euclidean_error(inputs),
        masked_distances.mean(),
        _integrate_curve(inputs, _compute_hit_rates(inputs, masked_distances / diameter)),
        compute_overlap_iou(inputs),
        compute_coverage(inputs),
        compute_coverage_count(inputs),
        compute_dirichlet_energy(inputs),
    ]


def _look_up_distances(inputs: Inputs) -> Any:
    return inputs.dist_a[inputs.corr_a, inputs.p2p21[..., inputs.corr_b]]


def _find_nearest(references: Any, queries: Any) -> Any:
    return ((references * references).sum(1) / 2 - queries @ references.T).argmin(1)


def _compute_norms(inputs: Inputs, vectors: Any) -> Any:
    return inputs.xp.sqrt(inputs.xp.einsum("...i,...i->...", vectors, vectors))


def _count_hits(inputs: Inputs, errors: Any) -> Any:
    sorted_errors = np.sort(errors, axis=None) if inputs.xp is np else errors.flatten().sort().values
    return inputs.xp.searchsorted(sorted_errors, inputs.thresholds, side="right")


def _compute_hit_rates(inputs: Inputs, errors: Any) -> Any:
    return _count_hits(inputs, errors) / len(errors.reshape(-1))


def _integrate_curve(inputs: Inputs, hit_rates: Any) -> Any:
    return inputs.xp.trapezoid(hit_rates, inputs.thresholds) / MAX_THRESHOLD


def _mark_vertices(inputs: Inputs, indices: Any) -> Any:
    is_marked = inputs.xp.zeros_like(inputs.mass, dtype=inputs.xp.bool)
    is_marked[indices] = True
    return is_marked


def _average_maps(inputs: Inputs, score_map: Callable[[Any], Any]) -> Any:
    if inputs.p2p21.ndim == 1:
        return score_map(inputs.p2p21)
    return sum(map(score_map, inputs.p2p21)) / len(inputs.p2p21)
