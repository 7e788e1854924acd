"""Reference implementations of the representation metrics, from full float64 distance matrices."""

import numpy as np
from scipy.optimize import brentq
from scipy.sparse.csgraph import connected_components
from scipy.special import softmax
from scipy.stats import chisquare, entropy

from tests.embedding.measures_reference import compute_distances


def sort_neighbors(distances):
    return (distances - np.eye(len(distances))).argsort(1, kind="stable")[:, 1:]


def compute_two_nn(distances):
    nearest = np.sort(distances)[:, 1:3]
    log_ratios = np.sort(np.log(nearest[:, 1] / nearest[:, 0]))[: int(0.9 * len(nearest))]
    quantiles = -np.log(1 - np.arange(1, len(log_ratios) + 1) / len(nearest))
    return np.linalg.lstsq(log_ratios[:, None], quantiles)[0].item()


def compute_retrieval(distances, labels, is_reference=None):
    """Return `[3, n]` scores, which are NaN for references and for queries without a relevant sample."""
    scores = np.full((3, len(labels)), np.nan)
    for query, neighbors in enumerate(sort_neighbors(distances)):
        if is_reference is not None:
            neighbors = neighbors[is_reference[neighbors] & ~is_reference[query]]
        is_hit = labels[neighbors] == labels[query]
        is_hit = is_hit[: is_hit.sum()]
        if len(is_hit):
            precisions = [is_hit[: i + 1].mean() for i in np.flatnonzero(is_hit)]
            scores[:, query] = is_hit[0], is_hit.mean(), sum(precisions) / len(is_hit)
    return scores


def compute_lisi(distances, groups, perplexity):
    def compute_error(log_beta, offsets):
        return entropy(softmax(-np.exp(log_beta) * offsets)) - np.log(perplexity)

    values = []
    for row, neighbors in zip(distances, sort_neighbors(distances)[:, : int(3 * perplexity) - 1], strict=True):
        offsets = row[neighbors] - row[neighbors[0]]
        weights = softmax(-np.exp(brentq(compute_error, -60, 60, (offsets,))) * offsets)
        values.append(1 / (np.bincount(groups[neighbors], weights) ** 2).sum())
    return np.array(values)


def compute_kbet(distances, batches, k):
    neighborhoods = np.c_[np.arange(len(batches)), sort_neighbors(distances)[:, :k]]
    observed = (batches[neighborhoods][..., None] == np.unique(batches)).sum(1)
    return chisquare(observed, np.bincount(batches) * (k + 1) / len(batches), axis=1).pvalue >= 0.05


def compute_bras(x, labels, batches):
    class_scores = []
    for label in np.unique(labels):
        class_batches = batches[labels == label]
        if len(set(class_batches)) in (1, len(class_batches)):
            continue
        scores = []
        for row, batch in zip(compute_distances(x[labels == label], "cosine"), class_batches, strict=True):
            is_same = class_batches == batch
            between = row[~is_same].mean()
            within = row[is_same].sum() / (is_same.sum() - 1) if is_same.sum() > 1 else between
            scores.append(1 - abs(between - within) / max(between, within))
        class_scores.append(np.mean(scores))
    return np.mean(class_scores)


def compute_connectivity(distances, labels, k):
    graph = np.zeros(distances.shape)
    np.put_along_axis(graph, sort_neighbors(distances)[:, :k], 1, axis=1)
    shares = []
    for label in np.unique(labels):
        _, components = connected_components(graph[np.ix_(labels == label, labels == label)], connection="strong")
        shares.append(np.bincount(components).max() / len(components))
    return np.mean(shares)
