"""Embedding measures on inputs with many ties, where two algorithms or a reference must agree exactly."""

from itertools import permutations

import numpy as np
import pytest
import torch

import torch_corrmetrics as tcm
from tests.embedding import measures_reference as reference
from tests.engine.spaces import generate_points
from torch_corrmetrics import functional as F
from torch_corrmetrics._engine import memory

SAMPLE_COUNT = 333
SEARCHED_K = 20  # a curve of up to SAMPLE_COUNT / 16 neighbors is computed by a search, and a longer one by sorting


@pytest.mark.parametrize("kind", ["plain", "ties", "decimal ties", "duplicates"])
@pytest.mark.parametrize("options", [{}, {"metric": "cosine"}, {"n_queries": 100}])
def test_curve_from_sorted_rows_equals_curve_from_search(kind, options, monkeypatch):
    monkeypatch.setitem(memory.SCRATCH_BYTES, "cpu", 2**21)
    x = generate_points(kind, SAMPLE_COUNT, 3)
    for z in (x, x[:, :2], x[:, 0] > x[:, 1]):
        sorted_curve = tcm.CoRankingCurve(backend="cpu", **options)
        searched_curve = tcm.CoRankingCurve(k_max=SEARCHED_K, backend="cpu", **options)
        sorted_curve.update(x, z)
        searched_curve.update(x, z)
        assert torch.equal(sorted_curve.compute().q_nx[:SEARCHED_K], searched_curve.compute().q_nx)
        expected_errors = searched_curve.standard_error().q_nx
        torch.testing.assert_close(sorted_curve.standard_error().q_nx[:SEARCHED_K], expected_errors, rtol=1e-12, atol=0)


def test_compared_embeddings_with_different_queries_get_their_own_ranks():
    x = generate_points("duplicates", SAMPLE_COUNT, 3)
    embeddings = {seed: x[:, :2] + generate_points("plain", SAMPLE_COUNT, 2, seed) for seed in range(3)}
    actual = F.compare_embeddings(x, embeddings, ["rnx_auc"], n_queries=50, backend="cpu")
    for seed, z in embeddings.items():
        assert actual[seed]["rnx_auc"] == F.rnx_auc(x, z, n_queries=50, backend="torch")


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("kind", ["plain", "offset", "tight clusters", "outlier", "half", "tiny"])
def test_nearest_centroids_equal_the_reference(kind, metric):
    z = generate_points(kind, SAMPLE_COUNT, 3)
    labels = np.arange(SAMPLE_COUNT) % 37
    actual = F.distance_consistency(z, labels, metric_low=metric, average="none")
    np.testing.assert_array_equal(actual, reference.compute_centroid_hits(z.double().numpy(), labels, metric))


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_sample_on_two_centroids_ties_in_any_order(metric):
    z = np.array([0.5, 0.3, 0.3, 0.1])
    labels = np.array([1, 0, 0, 1])
    for order in map(list, permutations(range(4))):
        assert F.distance_consistency(z[order], labels[order], metric_low=metric) == 0.5


def test_multiples_of_a_tenth_tie_like_integers():
    random = np.random.default_rng(0)
    for _ in range(300):
        z = np.append([0, 5], random.integers(6, size=6))
        labels = random.permutation(8) % 3
        # Six times a centroid is an integer, because each class size divides 6.
        scaled_centroids = 6 * np.bincount(labels, z).astype(int) // np.bincount(labels)
        distances = abs(6 * z[:, None] - scaled_centroids)
        is_nearest = distances == distances.min(1, keepdims=True)
        expected = is_nearest[np.arange(8), labels] / is_nearest.sum(1)
        np.testing.assert_array_equal(F.distance_consistency(z / 10, labels, average="none"), expected)
