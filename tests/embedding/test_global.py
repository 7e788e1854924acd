"""Stress, the distance correlations, the preservation score and `distance_matrix`, as users call them."""

import math

import numpy as np
import pytest
import torch
from scipy.sparse import csr_matrix
from scipy.spatial.distance import pdist, squareform
from sklearn.manifold import Isomap

import torch_corrmetrics as tcm
from benchmarks.data import make_curved_manifold
from tests.embedding import global_reference as reference
from tests.embedding.helpers import record_calls
from tests.engine.spaces import POINT_KINDS, generate_points
from torch_corrmetrics import functional as F
from torch_corrmetrics._engine import all_pairs, fallback
from torch_corrmetrics._engine.sparse import space as sparse_space
from torch_corrmetrics._metric.results import UndefinedMetricWarning

METHODS = ("spearman", "pearson")
FUNCTIONS = (F.stress, F.shepard_correlation, F.geodesic_distance_correlation)


def approx(value):
    return pytest.approx(value, rel=1e-6, abs=1e-6)


class Nearest(tcm.EmbeddingMetric):
    def __init__(self, k, **options):
        super().__init__(**options)
        self.k = k

    def score(self, samples):
        return samples.neighbors_high(self.k)


def assert_matches_reference(x, z, device, metric="euclidean", metric_low="euclidean", k=5):
    d = reference.compute_distances(x, metric)
    delta = reference.compute_distances(z, metric_low)
    options = {"metric": metric, "metric_low": metric_low}
    nearest = Nearest(k, **options)(x, z, index=range(len(x))).long().numpy()
    paths = reference.get_upper_triangle(reference.compute_geodesics(x, k, metric, nearest))
    expected = {}
    metrics = {}
    for kind in ((True, False), (False, False), (True, True), (False, True)):
        metrics[str(kind)] = tcm.Stress(*kind)
        expected[str(kind)] = reference.compute_stress(d, delta, *kind)
    for method in METHODS:
        metrics[method] = tcm.ShepardCorrelation(method)
        expected[method] = reference.compute_correlation(d, delta, method)
        name = f"geodesic {method}"
        metrics[name] = tcm.GeodesicDistanceCorrelation(k, method, disconnected="ignore")
        expected[name] = reference.compute_correlation(paths, delta, method)
    actual = F.evaluate_embedding(x.to(device), z.to(device), metrics, index=range(len(x)), **options)
    assert {name: value.item() for name, value in actual.items()} == approx(expected)


@pytest.mark.parametrize("n", [40, 400])
@pytest.mark.parametrize("kind", POINT_KINDS)
def test_equals_scipy(kind, n, device):
    x = generate_points(kind, n, 20)
    assert_matches_reference(x, x[:, :2], device, k=25)


@pytest.mark.parametrize("width", [1, 2000])
def test_any_width(width, device):
    x = generate_points("plain", 150, width)
    assert_matches_reference(x, x.sum(1) + generate_points("plain", 150, 1, seed=1)[:, 0], device)


@pytest.mark.parametrize(("metric", "metric_low"), [("cosine", "manhattan"), ("manhattan", "cosine")])
def test_other_metrics(metric, metric_low, device):
    assert_matches_reference(*make_curved_manifold(400, 20), device, metric, metric_low)


def test_large_graph_with_small_components(device):
    assert_matches_reference(*make_curved_manifold(1100, 9), device, k=1)


def test_three_samples(device):
    assert_matches_reference(torch.tensor([0, 1, 3]), torch.tensor([0, 5, 6]), device, k=1)


@pytest.mark.parametrize("factor", [2.0**-500, 2.0**500])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_squares_beyond_the_range_of_float64(function, factor, device):
    x, z = (points.double() for points in make_curved_manifold(60, 9, device))
    assert function(x * factor, z * factor).item() == approx(function(x, z).item())


@pytest.mark.parametrize("index", [None, torch.arange(90).flip(0)])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_precomputed_equals_points(function, index, device):
    x, z = make_curved_manifold(90, 9, device)
    expected = approx(function(x, z, index=index).item())
    assert function(F.distance_matrix(x), z, metric="precomputed", index=index).item() == expected
    assert function(x, F.distance_matrix(z).float(), metric_low="precomputed", index=index).item() == expected


@pytest.mark.parametrize("n", [100, 1100])
def test_shuffling_changes_no_score(n, device):
    x = generate_points("decimal ties", n, 6).to(device)
    metrics = {
        "stress": tcm.Stress(),
        "shepard": tcm.ShepardCorrelation(),
        "some": tcm.GeodesicDistanceCorrelation(n_sources=9),
        "all": tcm.ManifoldPreservationScore(),
    }
    shuffled = x[torch.randperm(n, generator=torch.Generator().manual_seed(0))]
    assert F.evaluate_embedding(x, x[:, :2], metrics) == F.evaluate_embedding(shuffled, shuffled[:, :2], metrics)


def test_a_perfect_embedding(device):
    x = generate_points("plain", 400, 20).to(device)
    assert F.stress(x, x, normalized=False).item() == 0
    assert F.stress(1e6 * x.double(), x, normalized=False, optimal_scale=True).item() == approx(0)
    assert [F.shepard_correlation(x, 2 * x, method).item() for method in METHODS] == approx([1, 1])


def test_raw_stress_counts_each_pair_once():
    assert F.stress([0, 1], [0, 3], normalized=False).item() == approx(4)


def test_disconnected_ignore_counts_each_connected_pair_once():
    x = [0, 1, 3, 100, 104, 112]
    z = [0, 2, 3, 7, 8, 13]
    expected = np.corrcoef([1, 3, 2, 4, 12, 8], [2, 3, 1, 1, 6, 5])[0, 1]
    assert F.geodesic_distance_correlation(x, z, 1, "pearson", disconnected="ignore").item() == approx(expected)


@pytest.mark.filterwarnings("ignore:The number of connected", "ignore:Changing the sparsity")
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan", "precomputed", "sparse"])
def test_components_are_joined_as_by_isomap(metric, device, monkeypatch):
    monkeypatch.setattr(sparse_space, "MAX_DENSE_VALUE_COUNT", 0)
    rng = np.random.default_rng(1)
    sizes = [60, 6, 9, 6, 25, 7, 6]
    x = np.repeat(rng.normal(size=(7, 4)), sizes, 0) + 0.02 * rng.normal(size=(sum(sizes), 4))
    z = x[:, :2] + np.repeat(3 * rng.normal(size=(7, 2)), sizes, 0)  # moves each component as a whole
    x_high = {"precomputed": squareform(pdist(x)), "sparse": csr_matrix(np.pad(x, [(0, 0), (0, 50)]))}.get(metric, x)
    paths = Isomap(n_neighbors=4, metric=metric if x_high is x else "euclidean").fit(x).dist_matrix_
    options = {"metric": "euclidean" if metric == "sparse" else metric}
    for method in METHODS:
        actual = F.geodesic_distance_correlation(x_high, torch.tensor(z, device=device), 4, method, **options)
        assert actual.item() == approx(
            reference.compute_correlation(reference.get_upper_triangle(paths), pdist(z), method)
        )


def test_duplicates_are_joined_at_length_0():
    x = [0, 0, 5, 5, 5, 6]
    z = [0, 4, 7, 8, 10, 20]
    expected = np.corrcoef([0, 0, 0, 0, 1, 1, 1], [4, 1, 3, 2, 13, 12, 10])[0, 1]
    assert F.geodesic_distance_correlation(x, z, 1, "pearson", disconnected="ignore").item() == approx(expected)


@pytest.mark.parametrize("method", METHODS)
def test_n_sources_estimates_the_score(method, device):
    x, z = make_curved_manifold(500, 9, device)
    exact = F.geodesic_distance_correlation(x, z, method=method).item()
    estimates = [F.geodesic_distance_correlation(x, z, 10, method, 100, seed).item() for seed in (0, 0, 1)]
    assert exact != estimates[0] == estimates[1] != estimates[2]
    assert estimates == pytest.approx([exact] * 3, abs=0.05)
    for n_sources in (499, 500, 501):  # n − 1 sources cover every pair
        assert F.geodesic_distance_correlation(x, z, 10, method, n_sources).item() == approx(exact)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("function", FUNCTIONS[1:])
@pytest.mark.parametrize("side", [0, 1])
def test_a_constant_input_has_no_correlation(function, method, side):
    inputs = list(make_curved_manifold(30, 9))
    inputs[side] = torch.full_like(inputs[side], 0.1)
    with pytest.warns(UndefinedMetricWarning, match="constant") as caught:
        assert function(*inputs, method=method).isnan()
    assert len(caught) == 1


def test_stress_of_constant_inputs():
    x = [0, 1, 3]
    constant = [2, 2, 2]
    with pytest.warns(UndefinedMetricWarning, match="`x_high` is constant"):
        assert F.stress(constant, x).isnan()
    assert F.stress(constant, x, normalized=False).item() == 14
    assert F.stress(x, constant).item() == F.stress(x, constant, optimal_scale=True).item() == 1


@pytest.mark.parametrize(
    ("metric", "function", "n"),
    [
        (tcm.Stress, F.stress, 1),
        (tcm.ShepardCorrelation, F.shepard_correlation, 1),
        (tcm.GeodesicDistanceCorrelation, F.geodesic_distance_correlation, 11),
    ],
)
def test_too_few_samples(metric, function, n):
    x, z = make_curved_manifold(n, 9)
    with pytest.warns(UndefinedMetricWarning, match="too few"):
        assert metric()(x, z).isnan()
    with pytest.raises(ValueError, match="too few"):
        function(x, z)


@pytest.mark.parametrize(
    ("metric", "options"),
    [
        (tcm.Stress, {"normalized": "yes"}),
        (tcm.ShepardCorrelation, {"method": "kendall"}),
        (tcm.GeodesicDistanceCorrelation, {"n_sources": 0}),
        (tcm.GeodesicDistanceCorrelation, {"seed": -1}),
        (tcm.GeodesicDistanceCorrelation, {"disconnected": "drop"}),
        (tcm.ManifoldPreservationScore, {"weights": {"stress": 1}}),
        (tcm.ManifoldPreservationScore, {"weights": {"continuity": -1}}),
    ],
)
def test_invalid_option_is_named_in_the_error(metric, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        metric(**options)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_unavailable_backend_raises(function, monkeypatch):
    monkeypatch.setattr(fallback, "get_unavailable_reason", lambda backend, device: "no compiler")
    with pytest.raises(fallback.BackendUnavailableError, match="no compiler"):
        function(*make_curved_manifold(30, 9), backend="cpu")


def test_preservation_score_is_the_weighted_mean_of_its_components(device):
    x, z = make_curved_manifold(80, 9, device)
    functions = (F.knn_preservation, F.trustworthiness, F.continuity, F.geodesic_distance_correlation)
    components = [function(x, z, 7, metric="cosine").item() for function in functions]
    actual = F.manifold_preservation_score(x, z, 7, metric="cosine")
    assert [value.item() for value in actual.values()] == approx([*components, sum(components) / 4])
    weighted = F.manifold_preservation_score(x, z, 7, {"continuity": 6, "geodesic_correlation": 2}, metric="cosine")
    assert weighted["overall_score"].item() == approx(0.75 * components[2] + 0.25 * components[3])


def test_undefined_correlation_counts_as_zero():
    x = [0, 1, 10, 11, 20, 21]  # three components, each with one path of length 1
    with pytest.warns(UndefinedMetricWarning, match="constant"):
        actual = F.manifold_preservation_score(x, x, k=1, disconnected="ignore")
    assert math.isnan(actual["geodesic_correlation"])
    assert actual["overall_score"].item() == 0.75


def test_the_preservation_score_shares_a_key_only_with_the_same_quantity():
    actual = tcm.EmbeddingEvaluator([tcm.ManifoldPreservationScore(5), tcm.Trustworthiness(5)])(
        *make_curved_manifold(30, 9)
    )
    assert tuple(actual) == tcm.ManifoldPreservationScore.result_keys
    for other in (tcm.Trustworthiness(6), tcm.Trustworthiness(5, metric="cosine"), tcm.KNNPreservation(5, 2.0)):
        with pytest.raises(ValueError, match="different scores"):
            tcm.EmbeddingEvaluator([tcm.ManifoldPreservationScore(5), other])


def test_an_evaluator_shares_its_passes(monkeypatch):
    passes = record_calls(monkeypatch, all_pairs.PairStatistics, "_run_pass", lambda self, _: type(self.pairs))
    metrics = [tcm.Stress(), tcm.Stress(optimal_scale=True), tcm.ManifoldPreservationScore()]
    metrics += [tcm.ShepardCorrelation(method) for method in METHODS]
    metrics += [tcm.GeodesicDistanceCorrelation(method=method) for method in METHODS]
    F.evaluate_embedding(*make_curved_manifold(1100, 9), {str(i): metric for i, metric in enumerate(metrics)})
    assert passes.count(all_pairs.AllPairs) == passes.count(all_pairs.ConnectedPairs) == 2


@pytest.mark.parametrize(
    "metric", ["euclidean", "cosine", "manhattan", "cityblock", "chebyshev", "correlation", np.dot]
)
def test_distance_matrix_equals_scipy(metric, device):
    x = generate_points("some duplicates", 70, 12)
    matrix = F.distance_matrix(x.view(70, 3, 4).to(device), metric)
    assert (matrix.dtype, matrix.device) == (torch.float64, device)
    assert torch.equal(matrix, matrix.T)
    np.testing.assert_allclose(matrix.cpu(), squareform(reference.compute_distances(x, metric)), rtol=1e-12, atol=1e-15)


def test_distance_matrix_edge_cases():
    bits = generate_points("plain", 9, 20).numpy() > 0
    np.testing.assert_array_equal(F.distance_matrix(bits, "jaccard"), squareform(pdist(bits, "jaccard")))
    for metric in ("euclidean", "chebyshev"):
        assert F.distance_matrix([[1, 2]], metric).tolist() == [[0]]
        assert F.distance_matrix(torch.empty(0, 2), metric).shape == (0, 0)
        with pytest.raises(MemoryError, match="GiB"):
            F.distance_matrix(torch.zeros(3_000_000), metric)
    for metric in ("nonsense", "precomputed", None):
        with pytest.raises(ValueError, match="`metric`"):
            F.distance_matrix([[1, 2], [3, 4]], metric)


@pytest.mark.parametrize(
    ("case", "call", "function", "options"),
    [
        ("pbmc", "stress()", F.stress, {}),
        ("pbmc", "stress(optimal_scale=True)", F.stress, {"optimal_scale": True}),
        ("pbmc", "shepard_correlation()", F.shepard_correlation, {}),
        ("pbmc", 'shepard_correlation(method="pearson")', F.shepard_correlation, {"method": "pearson"}),
        ("pbmc", "geodesic_distance_correlation(k=15)", F.geodesic_distance_correlation, {"k": 15}),
        (
            "pbmc",
            'geodesic_distance_correlation(k=15, method="pearson")',
            F.geodesic_distance_correlation,
            {"k": 15, "method": "pearson"},
        ),
        ("mammoth", "geodesic_distance_correlation(k=10)", F.geodesic_distance_correlation, {"k": 10}),
    ],
)
def test_real_data(case, call, function, options, data_dir, expected, device):
    with np.load(data_dir / f"{case}.npz") as arrays:
        x, z = (torch.from_numpy(arrays[name]).to(device) for name in ("x_high", "x_low"))
    assert function(x, z, **options).item() == expected[case][call]
