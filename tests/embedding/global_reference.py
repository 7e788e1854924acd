"""Reference implementations of the global measures, with all pairs in memory."""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra
from scipy.spatial.distance import pdist, squareform
from scipy.stats import pearsonr, spearmanr


def compute_distances(x, metric="euclidean"):
    x = x.double().cpu().numpy()
    return pdist(x.reshape(len(x), -1), "cityblock" if metric == "manhattan" else metric)


def compute_stress(d, delta, normalized=True, optimal_scale=False):
    factor = (d * delta).sum() / (delta * delta).sum() if optimal_scale else 1
    return ((d - factor * delta) ** 2).sum() / ((d * d).sum() if normalized else 1)


def compute_correlation(d, delta, method="spearman"):
    is_connected = np.isfinite(d)
    return (spearmanr if method == "spearman" else pearsonr)(d[is_connected], delta[is_connected])[0]


def compute_geodesics(x, k, metric="euclidean", nearest=None):
    """The `[n, n]` shortest paths. A tie goes to the lower index, unless `nearest` gives the neighbours."""
    n = len(x)
    matrix = squareform(compute_distances(x, metric))
    sort_keys = (
        squareform(compute_distances(x, "sqeuclidean")) if metric == "euclidean" else matrix
    )  # a root can round to a tie
    first_nearest = (sort_keys - np.eye(n)).argsort(1, kind="stable")[:, 1 : k + 1]
    nearest = first_nearest if nearest is None else nearest
    np.testing.assert_allclose(
        *(np.take_along_axis(sort_keys, indices, 1) for indices in (nearest, first_nearest)), 1e-14
    )
    edge_lengths = np.take_along_axis(matrix, nearest, 1)
    graph = csr_array((edge_lengths.ravel(), nearest.ravel(), np.arange(n + 1) * k), shape=(n, n))  # keeps lengths of 0
    return dijkstra(graph, directed=False)


def get_upper_triangle(matrix):
    return matrix[np.triu_indices(len(matrix), 1)]
