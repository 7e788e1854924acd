"""Each score of one pair, computed from its definition, as `(total, count)`."""

import numpy as np
from scipy.integrate import trapezoid
from scipy.spatial.distance import cdist
from scipy.special import softmax

from tests.correspondence.generated import get_edges


def convert_to_numpy(pair):
    return {name: tuple(map(np.asarray, x)) if isinstance(x, tuple) else np.asarray(x) for name, x in pair.items()}


def compute_face_areas(vertices, faces):
    a, b, c = vertices[faces.T]
    return np.linalg.norm(np.cross(b - a, c - a), axis=1) / 2


def compute_vertex_areas(vertices, faces):
    return np.bincount(faces.ravel(), np.repeat(compute_face_areas(vertices, faces) / 3, 3), len(vertices))


def get_distances(pair, normalize, distance="geodesic"):
    """Return the distances, the diameter, and the divisor of the errors."""
    distance_matrix = pair["dist_a"] if distance == "geodesic" else cdist(pair["shape_a"][0], pair["shape_a"][0])
    diameter = distance_matrix[np.isfinite(distance_matrix)].max()
    scales = {
        "diameter": diameter,
        "sqrt_area": compute_face_areas(*pair["shape_a"]).sum() ** 0.5,
        "given": pair["scale_a"],
    }
    return distance_matrix, diameter, scales.get(normalize, 1)


def select_truth(pair, masked=False, symmetry=None, distance="geodesic"):
    """Return the rows that count, as vertices of A and B. With a symmetry, the vertex of A is the selected one."""
    direct_rows = []
    mirrored_rows = []
    for vertex_a, mirrored_vertex, vertex_b in zip(pair["corr_a"], pair["corr_a_sym"], pair["corr_b"], strict=True):
        if vertex_a != -1 and vertex_b != -1 and (not masked or pair["mask_a"][vertex_a] > 0.5):
            direct_rows.append((vertex_a, vertex_b))
            mirrored_rows.append((vertex_a if mirrored_vertex == -1 else mirrored_vertex, vertex_b))
    distance_matrix, diameter, _ = get_distances(pair, None, distance)

    def get_error(row):
        vertex_a, vertex_b = row
        match = pair["p2p21"][vertex_b]
        return np.inf if match == -1 else distance_matrix[vertex_a, match]

    def sum_penalized_errors(rows):
        return sum(min(get_error(row), diameter) for row in rows)

    if symmetry == "point":
        return [min(candidates, key=get_error) for candidates in zip(direct_rows, mirrored_rows, strict=True)]
    return min(direct_rows, mirrored_rows, key=sum_penalized_errors) if symmetry else direct_rows


def measure_pairs(distance_matrix, vertex_pairs, missing):
    distances = np.array([np.inf if j == -1 else distance_matrix[i, j] for i, j in vertex_pairs])
    return distances[np.isfinite(distances)] if missing == "ignore" else distances


def sum_errors(
    pair,
    normalize="diameter",
    missing="penalize",
    distance="geodesic",
    vertex_pairs=None,
    squared=False,
    **truth_options,
):
    distance_matrix, diameter, scale = get_distances(pair, normalize, distance)
    errors = measure_pairs(
        distance_matrix,
        vertex_pairs or [(a, pair["p2p21"][b]) for a, b in select_truth(pair, distance=distance, **truth_options)],
        missing,
    )
    return ((np.where(np.isinf(errors), diameter, errors) / scale) ** (1 + squared)).sum(), len(errors)


def count_hits(
    pair, thresholds, normalize="diameter", missing="penalize", distance="geodesic", rows=None, **truth_options
):
    distance_matrix, _, scale = get_distances(pair, normalize, distance)
    rows = select_truth(pair, distance=distance, **{"masked": True} | truth_options) if rows is None else rows
    errors = measure_pairs(distance_matrix, [(a, pair["p2p21"][b]) for a, b in rows], missing)
    return np.array([(errors / scale <= t).sum() for t in thresholds]), len(errors)


def geodesic_error(pair, **options):
    return sum_errors(pair, **options)


def euclidean_error(pair, **options):
    return sum_errors(pair, distance="euclidean", **options)


def partial_geodesic_error(pair, normalize=None, **options):
    return sum_errors(pair, normalize, masked=True, **options)


def bijectivity_error(pair, **options):
    vertex_pairs = [(i, -1 if j == -1 else pair["p2p21"][j]) for i, j in enumerate(pair["p2p12"])]
    return sum_errors(pair, vertex_pairs=vertex_pairs, **options)


def soft_geodesic_error(pair, normalize="diameter", missing="penalize", tau=None):
    distance_matrix, diameter, scale = get_distances(pair, normalize)
    soft = softmax((1 - cdist(pair["feat_b"], pair["feat_a"], "cosine")) / tau, axis=1) if tau else pair["soft_perm_ba"]
    total = count = 0
    for a, b in select_truth(pair):
        for mass, distance in zip(soft[b], distance_matrix[a], strict=True):
            if distance < np.inf or missing == "penalize":
                total = total + mass * min(distance, diameter)
                count = count + mass
    return total / scale, count


def pck(pair, threshold, **options):
    totals, count = count_hits(pair, [threshold], **options)
    return totals[0], count


def pck_curve(pair, t_max, n_steps=100, **options):
    return count_hits(pair, np.linspace(0, t_max, n_steps), **options)


def pck_auc(pair, t_max, n_steps=100, relative=True, **options):
    totals, count = pck_curve(pair, t_max, n_steps, **options)
    return trapezoid(totals, np.linspace(0, t_max, n_steps)) / (t_max if relative else 1), count


def overlap_pck_auc(pair, threshold=0.5, symmetry=None, **options):
    rows = select_truth(pair, symmetry=symmetry)
    predicted = pair["overlap_ba"] >= threshold
    if "mask_b" in pair:
        total, count = pck_auc(pair, rows=[(a, b) for a, b in rows if predicted[b] and pair["mask_b"][b]], **options)
        return total, count + (predicted != pair["mask_b"]).sum()
    total, count = pck_auc(pair, rows=[(a, b) for a, b in rows if predicted[b]], **options)
    false_positives = set(np.flatnonzero(predicted)) - {b for _, b in rows}
    return total, count + sum(not predicted[b] for _, b in rows) + len(false_positives)


def overlap_iou(pair, threshold=0.5, side="a"):
    if side == "both":
        return sum(overlap_iou(pair, threshold, item)[0] for item in "ab"), 2
    predicted = pair["overlap_ab" if side == "a" else "overlap_ba"] >= threshold
    true = pair[f"mask_{side}"] > 0.5
    return (predicted & true).sum() / (predicted | true).sum(), 1


def coverage(pair):
    areas = compute_vertex_areas(*pair["shape_a"])
    return areas[list(set(pair["p2p21"]) - {-1})].sum() / areas.sum(), 1


def coverage_count(pair):
    return len(set(pair["p2p21"]) - {-1}) / len(pair["dist_a"]), 1


def get_mapped_points(pair):
    return pair["points"] if "points" in pair else pair["shape_a"][0][pair["p2p21"]]


def compute_face_distortions(pair):
    """Use the singular values of each face's Jacobian."""
    vertices, faces = pair["shape_b"]
    points = get_mapped_points(pair)
    distortions = []
    for face in faces[(pair["p2p21"][faces] != -1).all(axis=1) & (compute_face_areas(vertices, faces) > 0)]:
        jacobian = np.linalg.pinv(vertices[face[1:]] - vertices[face[0]]) @ (points[face[1:]] - points[face[0]])
        largest, second, *_ = np.linalg.svd(jacobian, compute_uv=False)
        distortions.append(np.inf if second <= 1e-9 * largest else largest / second + second / largest - 2)
    return np.array(distortions)


def conformal_distortion(pair, key):
    distortions = compute_face_distortions(pair)
    return np.median(distortions) if key == "median" else np.isinf(distortions).mean(), 1


def conformal_distortion_curve(pair, t_max, n_steps):
    distortions = compute_face_distortions(pair)
    return (distortions <= np.linspace(0, t_max, n_steps)[:, None]).sum(1), len(distortions)


def dirichlet_energy(pair, invariant=True, normalize=None):
    """From the gradient of the piecewise linear map on each face, without any Laplacian."""
    (vertices, faces) = pair["shape_b"]
    points = get_mapped_points(pair)
    faces = faces[(pair["p2p21"][faces] != -1).all(axis=1)]
    gradients = [np.linalg.pinv(vertices[f[1:]] - vertices[f[0]]) @ (points[f[1:]] - points[f[0]]) for f in faces]
    energy = compute_face_areas(vertices, faces) @ np.square(gradients).sum((1, 2))
    mass = compute_vertex_areas(vertices, faces)
    if normalize == "area":
        return energy / compute_face_areas(*pair["shape_a"]).sum(), 1
    if invariant:
        points = points - np.average(points, axis=0, weights=mass)
        energy = energy * mass.sum()
    return energy / (mass @ np.square(points).sum(1)), 1


def edge_distortion(pair, missing="penalize"):
    (distance_matrix, diameter, _) = get_distances(pair, None)
    (vertices, faces) = pair["shape_b"]
    p2p21 = pair["p2p21"]
    ratios = [
        min(distance_matrix[p2p21[i], p2p21[j]], diameter) / np.linalg.norm(vertices[i] - vertices[j])
        for i, j in get_edges(faces)
        if -1 not in (p2p21[i], p2p21[j]) and (missing == "penalize" or distance_matrix[p2p21[i], p2p21[j]] < np.inf)
    ]
    return sum(ratios), len(ratios)


def functional_map_residuals(pair, key):
    c = pair["fmap12"]
    identity = np.eye(len(pair["evals_a"]))
    residuals = {
        "orthogonality": c.T @ c - identity,
        "bijectivity": pair["fmap21"] @ c - identity,
        "commutativity": c @ np.diag(pair["evals_a"]) - np.diag(pair["evals_b"]) @ c,
    }
    return np.linalg.norm(residuals[key]) ** 2, 1
