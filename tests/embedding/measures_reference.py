"""Reference implementations of the measures, from full float64 distance matrices."""

from fractions import Fraction

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.metrics import silhouette_samples


def compute_distances(x, metric="euclidean"):
    x = np.asarray(x, dtype=float)
    matrix = cdist(x, x, "cityblock" if metric == "manhattan" else metric).clip(0)
    np.fill_diagonal(matrix, 0)
    return matrix


def compute_ranks(d):
    """Each sample has rank 0 in its own row."""
    return (d - np.eye(len(d))).argsort(1, kind="stable").argsort(1)


def compute_silhouettes(d, labels):
    return silhouette_samples(d, labels, metric="precomputed")


def compute_vote_hits(neighbors, labels):
    predictions = [max(votes, key=votes.count) for votes in labels[neighbors].tolist()]  # max keeps the first of equals
    return (np.array(predictions) == labels).astype(float)


def compute_centroid_hits(x, labels, metric="euclidean"):
    x = np.asarray(x, dtype=float)
    if metric == "correlation":
        x = x - x.mean(1, keepdims=True)
    x = x / np.linalg.norm(x, axis=1, keepdims=True) if metric in ("cosine", "correlation") else x - x[0]
    names = np.unique(labels)
    centroids = [x[labels == name].mean(0) for name in names]
    return (names[cdist(x, centroids, "cityblock" if metric == "manhattan" else metric).argmin(1)] == labels) * 1.0


def compute_rank_scores(ranks, other_ranks, is_penalized, k):
    """For each sample, 1 minus the excess `ranks` of the penalized ones among its k nearest by `other_ranks`."""
    excess = ((ranks - k).clip(0) * (other_ranks <= k) * is_penalized).sum(1)
    return 1 - excess * 2 / (k * (2 * len(excess) - 3 * k - 1))


def compute_density_divergence(d, delta, sigma=0.1):
    p, q = (np.exp(-((matrix / matrix.max()) ** 2) / sigma).sum(1) for matrix in (d, delta))
    p = p / p.sum()
    q = q / q.sum()
    return {"kl_divergence": p @ np.log(p / q), "distance_to_measure": np.abs(p - q).sum()}


def compute_local_global_quality(d, delta):
    n = len(d)
    preserved_counts = np.bincount(np.maximum(compute_ranks(d), compute_ranks(delta)).ravel())[1:-1].cumsum().tolist()
    above_chance = [Fraction(count, n * k) - Fraction(k, n - 1) for k, count in enumerate(preserved_counts, 1)]
    k_max = above_chance.index(max(above_chance)) + 1
    q_nx = preserved_counts / (n * np.arange(1, n - 1))
    q_global = q_nx[k_max:].mean() if k_max < n - 2 else np.nan
    return {"k_max": k_max, "q_local": q_nx[:k_max].mean(), "q_global": q_global}


def compute_gram(x, metric="euclidean"):
    x = np.asarray(x, dtype=float)
    if metric == "correlation":
        x = x - x.mean(1, keepdims=True)
    x = x - x[0] if metric == "euclidean" else x / np.linalg.norm(x, axis=1, keepdims=True)
    x = x - x.mean(0)
    return x @ x.T


def compute_cka(first, second, debiased=False):
    """Takes two centred Gram matrices."""
    n = len(first)

    def compute_hsic(a, b):
        if not debiased:
            return np.vdot(a, b)
        a, b = (matrix - np.diag(np.diag(matrix)) for matrix in (a, b))
        return np.vdot(a, b) + a.sum() * b.sum() / ((n - 1) * (n - 2)) - 2 / (n - 2) * a.sum(0) @ b.sum(0)

    return compute_hsic(first, second) / np.sqrt(compute_hsic(first, first) * compute_hsic(second, second))
