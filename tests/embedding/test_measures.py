"""The measures of classes, densities and scales, against their definitions and their peers."""

import math
from functools import partial

import numpy as np
import pytest
import scipy.sparse
import torch
from sklearn.metrics import silhouette_score

import torch_corrmetrics as tcm
from benchmarks.data import make_curved_manifold
from tests.embedding import measures_reference as reference
from tests.embedding.helpers import approx, assert_undefined, to_numpy
from tests.engine.spaces import POINT_KINDS, generate_points
from torch_corrmetrics import functional as F
from torch_corrmetrics._engine import memory
from torch_corrmetrics._engine.sparse import space as sparse_space

X, Z = (points.double().numpy() for points in make_curved_manifold(200, 12))
LABELS = np.digitize(X[:, 0] + 0.3 * X[:, 1], [-0.6, 0, 0.5])
LABELS[7] = 9  # a class of one
DISTANCES = ["euclidean", "cosine", "correlation", "manhattan", "precomputed"]
LABEL_FUNCTIONS = [F.silhouette, F.knn_accuracy, F.distance_consistency]


def make_input(x, metric):
    """Return the argument for `x` under this distance, and its distance matrix."""
    matrix = reference.compute_distances(x, "chebyshev" if metric == "precomputed" else metric)
    return matrix if metric == "precomputed" else x, matrix


@pytest.mark.parametrize("metric", DISTANCES)
def test_measures_of_labels(metric):
    x, d = make_input(X, metric)
    options = {"metric_low": metric, "average": "none"}
    assert to_numpy(F.silhouette(x, LABELS, **options)) == approx(reference.compute_silhouettes(d, LABELS))
    for k in (1, 4, 30):
        expected = reference.compute_vote_hits(reference.compute_ranks(d).argsort(1)[:, 1 : k + 1], LABELS)
        assert to_numpy(F.knn_accuracy(x, LABELS, k, **options)) == approx(expected)
    if metric == "precomputed":
        with pytest.raises(ValueError, match="needs coordinates"):
            F.distance_consistency(x, LABELS, **options)
    else:
        assert to_numpy(F.distance_consistency(x, LABELS, **options)) == approx(
            reference.compute_centroid_hits(x, LABELS, metric)
        )


@pytest.mark.parametrize("metric", DISTANCES)
@pytest.mark.parametrize("is_sparse", [False, True])
def test_measures_of_two_spaces(metric, is_sparse, monkeypatch):
    points = X
    if is_sparse:
        if metric == "precomputed":
            return
        monkeypatch.setattr(sparse_space, "MAX_DENSE_VALUE_COUNT", 0)
        points = np.hstack([X, np.zeros((len(X), 60))])
    x, d = make_input(points, metric)
    x = scipy.sparse.csr_array(x) if is_sparse else x
    delta = reference.compute_distances(Z)
    high = reference.compute_ranks(d)
    low = reference.compute_ranks(delta)
    is_same_class = LABELS[:, None] == LABELS
    options = {"k": 6, "metric": metric, "average": "none"}
    assert to_numpy(F.class_aware_trustworthiness(x, Z, LABELS, **options)) == approx(
        reference.compute_rank_scores(high, low, ~is_same_class, 6)
    )
    assert to_numpy(F.class_aware_continuity(x, Z, LABELS, **options)) == approx(
        reference.compute_rank_scores(low, high, is_same_class, 6)
    )
    assert to_numpy(F.density_divergence(x, Z, 0.03, metric=metric)) == approx(
        reference.compute_density_divergence(d, delta, 0.03)
    )
    assert to_numpy(F.local_global_quality(x, Z, metric=metric)) == approx(
        reference.compute_local_global_quality(d, delta)
    )


@pytest.mark.parametrize("backend", ["torch", "cpu"])
@pytest.mark.parametrize("kind", POINT_KINDS)
def test_matches_reference_on_ill_conditioned_points(kind, backend, device):
    x = generate_points(kind, len(Z), 12)
    d = reference.compute_distances(x.double())
    x_on_device = x.to(device)
    options = {"backend": backend, "average": "none"}
    assert to_numpy(F.silhouette(x_on_device, LABELS, **options)) == approx(reference.compute_silhouettes(d, LABELS))
    hits = reference.compute_centroid_hits(x.double(), LABELS)
    assert to_numpy(F.distance_consistency(x_on_device, LABELS, **options)) == approx(hits)
    if kind == "outlier":
        assert_undefined("furthest sample", F.density_divergence, x_on_device, Z, backend=backend)
        return
    expected = reference.compute_density_divergence(d, reference.compute_distances(Z))
    assert to_numpy(F.density_divergence(x_on_device, Z, backend=backend)) == approx(expected)


@pytest.mark.parametrize(("name", "step", "offset"), [("pbmc", 1, 0), ("pbmc", 1, 1e6), ("mnist", 7, 0)])
def test_peers_on_real_data(name, step, offset, data_dir):
    pytest.importorskip("zadu")
    from zadu.measures import (
        class_aware_trustworthiness_continuity,
        distance_consistency,
        distance_to_measure,
        kl_divergence,
    )

    data = np.load(data_dir / f"{name}.npz")
    x = data["x_high"][::step].astype(float)
    z = data["x_low"][::step].astype(float)
    labels = data["labels"][::step]
    expected = {
        "silhouette": silhouette_score(z, labels),
        **distance_consistency.measure(z, labels),
        **kl_divergence.measure(x, z),
        **distance_to_measure.measure(x, z),
        **reference.compute_local_global_quality(reference.compute_distances(x), reference.compute_distances(z)),
        "cka": reference.compute_cka(reference.compute_gram(x), reference.compute_gram(z), debiased=True),
        "knn_accuracy": reference.compute_vote_hits(reference.compute_distances(z).argsort(1)[:, 1:11], labels).mean(),
    }
    expected["class_aware_trustworthiness"], expected["class_aware_continuity"] = (
        class_aware_trustworthiness_continuity.measure(x, z, labels, k=10).values()
    )
    metrics = [
        tcm.Silhouette(),
        tcm.DistanceConsistency(),
        tcm.DensityDivergence(),
        tcm.LocalGlobalQuality(),
        tcm.CKA(),
    ]
    metrics += [tcm.KNNAccuracy(), tcm.ClassAwareTrustworthiness(), tcm.ClassAwareContinuity()]
    scores = to_numpy(F.evaluate_embedding(x + offset, z + offset, metrics, labels=labels))
    assert scores == pytest.approx(expected, abs=1e-6 if name == "mnist" else 1e-9)  # the digits have tied distances
    assert F.silhouette(x + offset, labels).item() == approx(silhouette_score(x, labels), abs=1e-9)


@pytest.mark.parametrize("function", [*LABEL_FUNCTIONS, F.class_aware_trustworthiness, F.class_aware_continuity])
def test_queries_get_the_values_of_the_whole_set(function):
    inputs = (Z, LABELS) if function in LABEL_FUNCTIONS else (X, Z, LABELS)
    exact = function(*inputs, average="none")
    sampled = function(*inputs, average="none", n_queries=40)
    is_query = ~sampled.isnan()
    assert is_query.sum() == 40
    assert to_numpy(sampled[is_query]) == approx(to_numpy(exact[is_query]))


@pytest.mark.parametrize("function", LABEL_FUNCTIONS)
def test_invariant_to_label_names_and_row_order(function):
    z = np.round(Z / 2)
    order = np.random.default_rng(0).permutation(len(Z))
    score = function(z, LABELS)
    assert function(z[order], LABELS[order]) == score
    index = np.arange(len(z))
    renamed = [f"class {-label}" for label in LABELS]
    assert function(z, renamed, index=index).item() == approx(function(z, LABELS, index=index).item())


@pytest.mark.parametrize("function", LABEL_FUNCTIONS)
def test_degenerate_labels_or_embedding_are_undefined(function):
    assert_undefined("all `labels` are equal", function, Z, np.full(len(Z), 3))
    assert_undefined("no two `labels`", function, Z, np.arange(len(Z)))
    assert_undefined("`x_low` is constant", function, np.full_like(Z, 0.1), LABELS)
    with pytest.raises(ValueError, match="too few samples"):
        function(Z[:2], [0, 1])
    with pytest.raises(ValueError, match="metric_low"):
        function(Z, LABELS, metric="cosine")


def test_class_aware_scores_of_one_class_and_of_no_shared_class():
    equal = np.zeros(len(X), int)
    distinct = np.arange(len(X))
    assert F.class_aware_trustworthiness(X, Z, distinct).item() == approx(F.trustworthiness(X, Z).item())
    assert F.class_aware_continuity(X, Z, equal).item() == approx(F.continuity(X, Z).item())
    assert_undefined("all `labels` are equal", F.class_aware_trustworthiness, X, Z, equal)
    assert_undefined("no two `labels`", F.class_aware_continuity, X, Z, distinct)


def test_silhouette_of_classes_that_coincide():
    scores = F.silhouette([0, 0, 0, 0, 5, 5], list("aabbcc"), average="none")
    assert scores.tolist() == [0, 0, 0, 0, 1, 1]


def test_a_tied_vote_goes_to_the_nearest():
    z = [0, 1, -2, -3, 4, 50]
    assert F.knn_accuracy(z, [1, 1, 0, 0, 1, 0], k=4, average="none")[0] == 1
    assert F.knn_accuracy(z, [0, 1, 0, 0, 1, 0], k=4, average="none")[0] == 0


def test_centroids_that_tie_share_the_sample():
    z = [-1, 1, 1, 1, 1, 3]
    labels = [0, 0, 0, 1, 1, 1]
    assert F.distance_consistency(z, labels, average="none").tolist() == [1, 0.5, 0.5, 0.5, 0.5, 1]
    angles = np.linspace(0, 2 * math.pi, 90, endpoint=False)
    ring = np.arange(90) % 3
    rings = (1 + ring[:, None]) * np.c_[np.cos(angles), np.sin(angles)]  # all about the same centre
    for metric in ("euclidean", "cosine"):
        assert to_numpy(F.distance_consistency(rings, ring, metric_low=metric, average="none")) == approx([1 / 3] * 90)


def test_cosine_centroids_ignore_row_norms():
    norms = np.exp(4 * Z[:, :1])
    score = partial(F.distance_consistency, labels=LABELS, metric_low="cosine")
    assert score(X * norms) == score(X)


def test_many_classes_in_small_blocks(monkeypatch):
    monkeypatch.setitem(memory.SCRATCH_BYTES, "cpu", 2**16)
    pairs = np.argsort(Z[:, 0]).argsort() // 2
    expected = reference.compute_silhouettes(reference.compute_distances(Z), pairs)
    assert to_numpy(F.silhouette(Z, pairs, average="none")) == approx(expected)
    assert to_numpy(F.distance_consistency(Z, pairs, average="none")) == approx(
        reference.compute_centroid_hits(Z, pairs)
    )


def test_density_of_a_scaled_copy_and_of_a_point():
    assert to_numpy(F.density_divergence(X, -3 * X + 5)) == approx({"kl_divergence": 0, "distance_to_measure": 0})
    assert_undefined("`x_low` is constant", F.density_divergence, X, np.full_like(Z, 0.1))
    assert_undefined("`x_high` is constant", F.density_divergence, np.full_like(X, 0.1), Z)
    with pytest.raises(ValueError, match="sigma"):
        tcm.DensityDivergence(sigma=0)


@pytest.mark.parametrize("names", [["x_high"], ["x_low"], ["x_high", "x_low"]])
@pytest.mark.parametrize(("index", "description"), [(None, "row 31"), (range(400, 200, -1), "`index` 369")])
def test_density_with_a_far_sample_is_undefined(names, index, description):
    inputs = {"x_high": X.copy(), "x_low": Z.copy()}
    for name in names:
        inputs[name][31] = 300
    assert_undefined(f"`{names[0]}`.*{description}: .*smaller `sigma`", F.density_divergence, **inputs, index=index)


def test_density_with_a_far_sample_and_a_small_sigma():
    x = X.copy()
    x[31] = 300
    expected = reference.compute_density_divergence(
        reference.compute_distances(x), reference.compute_distances(Z), 1e-6
    )
    assert to_numpy(F.density_divergence(x, Z, sigma=1e-6)) == approx(expected)


@pytest.mark.filterwarnings("ignore::torch_corrmetrics.UndefinedMetricWarning")
def test_tied_peak_takes_the_smallest_k():
    rng = np.random.default_rng(0)
    for _ in range(150):  # among so few samples, the peak is often tied
        x = rng.normal(size=(rng.integers(5, 9), 2))
        z = x + 0.1 * rng.normal(size=x.shape)
        expected = reference.compute_local_global_quality(
            reference.compute_distances(x), reference.compute_distances(z)
        )
        assert to_numpy(F.local_global_quality(x, z)) == approx(expected, nan_ok=True)
    assert to_numpy(F.local_global_quality(X, X)) == {"k_max": 1, "q_local": 1, "q_global": 1}


def test_scrambled_embedding_has_no_peak():
    """By the formula alone, many of these would have a `q_global` above that of the embedding itself."""
    for seed in range(10):
        scrambled = np.random.default_rng(seed).permutation(Z)
        assert_undefined("no peak", F.local_global_quality, X, scrambled)
        assert_undefined("no peak", F.local_global_quality, X, scrambled, n_queries=100)


def test_standard_error_of_a_sampled_peak_is_calibrated():
    scores = []
    errors = []
    for seed in range(30):
        metric = tcm.LocalGlobalQuality(n_queries=25, seed=seed)
        scores.append(list(metric(X, Z).values()))
        errors.append(list(metric.standard_error().values()))
    ratios = np.sqrt(np.square(errors).mean(0)) / np.std(scores, axis=0)
    assert ((ratios > 0.6) & (ratios < 1.7)).all()


def test_no_global_quality_beyond_the_last_k():
    assert_undefined("peaks at its last k", F.local_global_quality, X[:3], X[:3], key="q_global")


class Crowding(tcm.PerSampleMetric):
    """A user's metric: each sample's number of others within a distance of 2, minus those of its own class."""

    required_inputs = ("x_high", "x_low", "labels")

    def score_queries(self, samples):
        by_class = samples.row_sums("x_high", lambda d: d < 2, groups=samples.classes)
        own_class_counts = by_class.gather(1, samples.classes[samples.queries, None])[:, 0]
        return samples.row_sums("x_high", lambda d: d < 2) - own_class_counts


def test_row_sums_in_a_user_metric():
    expected = ((reference.compute_distances(X) < 2) & (LABELS[:, None] != LABELS)).sum(1)
    assert Crowding(average="none")(X, Z, labels=LABELS).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "low"}, "x_low"),
        ({"name": "x_low", "reduce": lambda sums, rows: sums.max()}, "a value for each"),
        ({"name": "x_low", "term": lambda d: d[:, 1:]}, "a value for each"),
        ({"name": "x_low", "groups": torch.zeros(3, dtype=torch.int64)}, "groups"),
        ({"name": "x_low", "groups": torch.full((200,), -1)}, "groups"),
        ({"name": "x_low", "groups": torch.full((200,), 0.5)}, "groups"),
    ],
)
def test_row_sums_validates_its_arguments(arguments, message):
    class InvalidRowSums(tcm.EmbeddingMetric):
        def score(self, samples):
            return samples.row_sums(**arguments).sum()

    with pytest.raises(ValueError, match=message):
        InvalidRowSums()(X, Z)
