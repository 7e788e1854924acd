"""The metrics of collapse, retrieval, batch integration and consistency, against their definitions and their peers."""

import json
from functools import partial

import numpy as np
import pytest
import scipy.sparse
import torch
from scipy.spatial.distance import pdist
from scipy.stats import entropy
from sklearn.linear_model import LinearRegression

import torch_corrmetrics as tcm
from benchmarks.data import make_curved_manifold
from tests.common.ranks import run_ranks
from tests.embedding import representations_reference as reference
from tests.embedding.helpers import approx, assert_undefined, record_calls, score_on_threads, to_numpy
from tests.embedding.measures_reference import compute_distances, compute_vote_hits
from torch_corrmetrics import functional as F
from torch_corrmetrics._engine import memory
from torch_corrmetrics.embedding._core import ties
from torch_corrmetrics.embedding._core.names import get_metric_classes

N = 150
RNG = np.random.default_rng(0)
BATCHES = RNG.choice(3, N, p=[0.5, 0.3, 0.2])
X = make_curved_manifold(N, 8)[0].double().numpy() + 0.6 * np.eye(8)[BATCHES]
LABELS = np.digitize(X[:, 0] + 0.3 * X[:, 1], [-0.6, 0, 0.5])
LABELS[7] = 4  # a class of one, which is not among the references
IS_REFERENCE = (RNG.random(N) < 0.6) & (LABELS != 4)
INTEGRATION_METRICS = ["ilisi", "clisi", "kbet", "graph_connectivity", "knn_accuracy"]

every_distance = pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan", "precomputed"])


def make_input(metric, device="cpu"):
    """Return `X` as the argument for this distance, and its distance matrix."""
    distances = compute_distances(X, "minkowski" if metric == "precomputed" else metric)
    return torch.tensor(distances if metric == "precomputed" else X, device=device), distances


@pytest.mark.parametrize("shape", [(N, 8), (20, 60), (2, 1)])
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-4, 1), (1e-120, 0), (1e120, 0)])
def test_spectrum_metrics(shape, scale, offset, device):
    x = offset + scale * np.random.default_rng(1).normal(size=shape) * np.geomspace(1, 0.1, shape[1])
    singular_values = np.linalg.svd(x / scale, compute_uv=False)
    variances = np.linalg.svd((x - x.mean(0)) / scale, compute_uv=False) ** 2
    x = torch.tensor(x, device=device)
    assert F.effective_rank(x).item() == pytest.approx(np.exp(entropy(singular_values)), abs=1e-7)
    assert F.effective_rank(x, "covariance").item() == approx(np.exp(entropy(variances)))
    assert F.participation_ratio(x).item() == approx(variances.sum() ** 2 / (variances**2).sum())


@pytest.mark.parametrize("shape", [(600, 300), (300, 600)])
def test_effective_rank_of_an_exactly_low_rank_matrix(shape):
    assert F.effective_rank(np.full(shape, 0.3)).item() == approx(1)
    left, right = (np.linalg.qr(np.random.default_rng(0).normal(size=(size, 3)))[0] for size in shape)
    assert F.effective_rank(left @ right.T).item() == approx(3)


@every_distance
def test_neighbor_metrics(metric, device):
    x, distances = make_input(metric, device)
    chords = np.sqrt(distances) if metric == "cosine" else distances
    assert F.intrinsic_dimension(x, metric_low=metric).item() == approx(reference.compute_two_nn(chords))
    expected = reference.compute_connectivity(distances, LABELS, 4)
    assert F.graph_connectivity(x, LABELS, 4, metric_low=metric).item() == approx(expected)
    expected = reference.compute_kbet(distances, BATCHES, 20)
    assert 0.1 < expected.mean() < 0.99
    assert F.kbet(x, BATCHES, 20, metric_low=metric, average="none").tolist() == expected.tolist()


@pytest.mark.parametrize(("metric", "perplexity"), [("euclidean", 30), ("cosine", 4.5), ("precomputed", 1.2)])
def test_lisi(metric, perplexity, device):
    x, distances = make_input(metric, device)
    options = {"perplexity": perplexity, "metric_low": metric}
    expected = reference.compute_lisi(distances, BATCHES, perplexity)
    assert to_numpy(F.ilisi(x, BATCHES, average="none", **options)) == approx(expected)
    assert F.ilisi(x, BATCHES, **options).item() == approx((np.median(expected) - 1) / 2)
    assert to_numpy(F.clisi(x, BATCHES, average="none", **options)) == approx(expected)
    assert F.clisi(x, BATCHES, **options).item() == approx((3 - np.median(expected)) / 2)


@pytest.mark.parametrize(("scale", "perplexity"), [(1e-9, 4), (1e9, 8)])
def test_lisi_converges_on_tight_clusters_at_any_scale(scale, perplexity):
    x = scale * (X[np.arange(N) // 6] + 1e-6 * X)
    expected = reference.compute_lisi(compute_distances(x), BATCHES, perplexity)
    assert to_numpy(F.ilisi(x, BATCHES, perplexity, average="none")) == pytest.approx(expected, abs=1e-7)


def test_lisi_weighs_tied_nearest_neighbors_equally():
    x = np.repeat(X[:10], 5, axis=0)
    assert to_numpy(F.ilisi(x, np.arange(50) % 5, 3, average="none")) == approx([4] * 50)


def test_standard_error_of_a_median_lisi_is_calibrated():
    metrics = [tcm.ILISI(5, n_queries=50, seed=seed) for seed in range(40)]
    scores = torch.stack([metric(X, BATCHES) for metric in metrics])
    errors = torch.stack([metric.standard_error() for metric in metrics[:10]])
    assert 0.6 < scores.std() / errors.mean() < 1.5
    assert abs(scores.mean() - F.ilisi(X, BATCHES, 5)) < errors.mean()


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "precomputed"])
def test_intrinsic_dimension_counts_duplicates_once(metric, device):
    rows = np.random.default_rng(0).permutation(np.r_[np.arange(N), np.arange(0, N, 3), np.zeros(200, int)])
    x, _ = make_input(metric, device)
    repeated = x[rows][:, rows] if metric == "precomputed" else x[rows]
    expected = F.intrinsic_dimension(x, metric_low=metric).item()
    assert F.intrinsic_dimension(repeated, metric_low=metric).item() == approx(expected)


@pytest.mark.parametrize("t", [2, 10, 100])
@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_uniformity(t, backend, device):
    expected = np.log(np.exp(-2 * t * pdist(X, "cosine")).mean())
    assert F.uniformity(torch.tensor(X, device=device), t, backend=backend).item() == approx(expected)
    assert F.uniformity([[1, 0], [-1, 0]], t, backend=backend).item() == approx(-4 * t)
    assert F.uniformity(np.ones((5, 3)), t, backend=backend) == 0


@every_distance
@pytest.mark.parametrize("is_reference", [None, IS_REFERENCE], ids=["all", "references"])
def test_retrieval_accuracy(metric, is_reference, device):
    x, distances = make_input(metric, device)
    expected = reference.compute_retrieval(distances, LABELS, is_reference)
    compute_scores = partial(F.retrieval_accuracy, x, LABELS, is_reference=is_reference, metric_low=metric)
    actual = torch.stack(list(compute_scores(average="none").values()))
    np.testing.assert_allclose(actual.cpu(), expected, atol=1e-12)
    assert list(to_numpy(compute_scores()).values()) == approx(np.nanmean(expected, 1).tolist())


@pytest.mark.parametrize("is_reference", [None, IS_REFERENCE], ids=["all", "references"])
def test_retrieval_holds_a_bounded_number_of_neighbors(is_reference, monkeypatch):
    x = np.round(X)  # with several tie groups
    expected = F.retrieval_accuracy(x, LABELS, is_reference=is_reference)
    monkeypatch.setitem(memory.SCRATCH_BYTES, "cpu", 2**14)
    sizes = record_calls(monkeypatch, ties.ShuffledSpace, "search", lambda self, queries, k, *_: len(queries) * k)
    assert to_numpy(F.retrieval_accuracy(x, LABELS, is_reference=is_reference)) == approx(to_numpy(expected))
    assert max(sizes) <= 2**10 < sum(sizes)


@every_distance
@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_knn_probe(metric, backend):
    x, distances = make_input(metric)
    neighbors = np.flatnonzero(IS_REFERENCE)[distances[:, IS_REFERENCE].argsort(1)[:, :5]]
    expected = np.where(IS_REFERENCE, np.nan, compute_vote_hits(neighbors, LABELS))
    compute_score = partial(F.knn_accuracy, x, LABELS, 5, is_reference=IS_REFERENCE, metric_low=metric, backend=backend)
    np.testing.assert_array_equal(compute_score(average="none"), expected)
    assert compute_score().item() == approx(np.nanmean(expected))
    sampled = to_numpy(compute_score(average="none", n_queries=20))
    is_query = ~np.isnan(sampled)
    assert is_query.sum() == 20
    np.testing.assert_array_equal(sampled[is_query], expected[is_query])


@pytest.mark.parametrize("metric_class", [tcm.KNNAccuracy, partial(tcm.RetrievalAccuracy, key="map_at_r")])
def test_standard_error_with_references_counts_only_the_queries(metric_class):
    population_size = (~metric_class(average="none")(X, LABELS, is_reference=IS_REFERENCE).isnan()).sum()
    values = metric_class(average="none", n_queries=20)(X, LABELS, is_reference=IS_REFERENCE)
    values = values[~values.isnan()]
    expected = (values.var() / len(values) * (1 - len(values) / population_size.double())).sqrt()
    for n_queries, expected_error in ((20, expected.item()), (None, 0)):
        metric = metric_class(n_queries=n_queries)
        metric.update(X, LABELS, is_reference=IS_REFERENCE)
        assert metric.standard_error().item() == approx(expected_error)


def test_ties_among_references_score_chance():
    labels = np.arange(2000) // 1000
    x = np.random.default_rng(0).integers(2, size=2000)
    scores = F.retrieval_accuracy(x, labels, is_reference=np.arange(2000) % 2, n_queries=400)
    assert scores["precision_at_1"].item() == pytest.approx(0.5, abs=0.15)
    assert scores["r_precision"].item() == pytest.approx(0.5, abs=0.02)


def test_bras(device):
    labels = np.r_[LABELS[:-5], 5, 5, 6, 6, 0]
    batches = np.r_[BATCHES[:-5], 0, 0, 0, 1, 3]  # class 5 has one batch, and class 6 one sample per batch
    expected = reference.compute_bras(X, labels, batches)
    assert F.bras(torch.tensor(X, device=device), labels, batches).item() == approx(expected)


@pytest.mark.parametrize("form", ["plain", "sparse", "offset", "unequal scales", "collinear", "constant target"])
def test_linear_consistency(form, device):
    x = X[:, :3]
    z = np.tanh(X[:, 2:6])
    expected = LinearRegression().fit(x, z).score(x, z)
    x_high = {
        "sparse": scipy.sparse.csr_array(x),
        "offset": x + 1e6,
        "unequal scales": x * [1e-9, 1, 1e9],
        "collinear": np.c_[x, x @ [1, 2, 3], x[:, 0], np.full(N, 0.1)],
    }.get(form, x)
    x_low = np.c_[z, np.full(N, 0.1)] if form == "constant target" else z
    assert F.linear_consistency(x_high, torch.tensor(x_low, device=device)).item() == approx(expected)


ZEROS = np.zeros(N, int)
CONSTANT = np.full((N, 3), 0.1)
WITH_NAN = np.where(np.arange(N)[:, None] == 5, np.nan, X)


@pytest.mark.parametrize(
    ("cause", "function", "inputs"),
    [
        ("constant", F.effective_rank, [0 * X]),
        ("constant", F.effective_rank, [CONSTANT, "covariance"]),
        ("constant", F.participation_ratio, [CONSTANT]),
        ("constant", F.participation_ratio, [CONSTANT.T]),
        ("constant", F.intrinsic_dimension, [CONSTANT]),
        ("has 3", F.intrinsic_dimension, [X[np.arange(N) % 3]]),
        ("lattice", F.intrinsic_dimension, [np.linspace(0, 1, N)]),
        ("`labels` are equal, and the score needs at least 2", F.retrieval_accuracy, [X, ZEROS]),
        ("no two `labels`", F.retrieval_accuracy, [X, np.arange(N)]),
        ("constant", F.retrieval_accuracy, [CONSTANT, LABELS]),
        ("no query has a reference", partial(F.retrieval_accuracy, is_reference=LABELS < 2), [X, LABELS]),
        ("of the references are equal", partial(F.knn_accuracy, is_reference=LABELS == 2), [X, LABELS]),
        ("all `batch_labels` are equal", F.ilisi, [X, ZEROS]),
        ("all `labels` are equal", F.clisi, [X, ZEROS]),
        ("constant", F.ilisi, [CONSTANT, BATCHES]),
        ("all `batch_labels` are equal", F.kbet, [X, ZEROS]),
        ("no two `batch_labels`", F.kbet, [X, np.arange(N)]),
        ("all `batch_labels` are equal", F.bras, [X, LABELS, ZEROS]),
        ("no class of `labels` has", F.bras, [X, LABELS, LABELS]),
        ("same direction", F.bras, [CONSTANT, LABELS, BATCHES]),
        ("no two `labels`", F.graph_connectivity, [X, np.arange(N)]),
        ("`x_high` is constant", F.linear_consistency, [CONSTANT, X]),
        ("`x_low` is constant", F.linear_consistency, [X, CONSTANT]),
        ("needs 81 samples.*`CKA`", F.linear_consistency, [X[:80], X[:80]]),
        ("NaN or inf", partial(F.effective_rank, validate_args=False), [WITH_NAN]),
        ("NaN or inf", partial(F.uniformity, validate_args=False), [WITH_NAN]),
        ("NaN or inf", partial(F.linear_consistency, validate_args=False), [WITH_NAN, X]),
    ],
)
def test_degenerate_input_is_undefined(cause, function, inputs):
    assert_undefined(cause, function, *inputs)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("perplexity=30 needs at least 91", lambda: F.ilisi(X[:90], BATCHES[:90])),
        ("at least 11 references.*flags 10", lambda: F.knn_accuracy(X, LABELS, is_reference=np.arange(N) < 10)),
        ("flags 0", lambda: F.retrieval_accuracy(X, LABELS, is_reference=ZEROS)),
        ("there is no query", lambda: F.knn_accuracy(X, LABELS, is_reference=ZEROS + 1)),
        ("True or False.*holds 2", lambda: F.knn_accuracy(X, LABELS, is_reference=np.arange(N))),
        ("`batch_labels` has missing values", lambda: F.kbet(X, ["a"] * (N - 1) + [None])),
        ("lacks `batch_labels`", lambda: F.evaluate_embedding(None, X, ["kbet"])),
        ("needs coordinates", lambda: F.uniformity(compute_distances(X), metric_low="precomputed")),
        ("`t` must be", lambda: tcm.Uniformity(t=0)),
        ("`spectrum` must be", lambda: tcm.EffectiveRank("eigenvalues")),
        ("`average` must be one of 'median', 'none'", lambda: tcm.CLISI(average="macro")),
    ],
)
def test_invalid_input_raises(message, call):
    with pytest.raises(ValueError, match=message):
        call()


def compute_separately(x, names, **inputs):
    def select_inputs(metric_class):
        accepted = metric_class.required_inputs + metric_class.optional_inputs
        return {name: value for name, value in inputs.items() if name in accepted}

    return {name: getattr(F, name)(x, **select_inputs(get_metric_classes()[name])) for name in names}


def test_evaluator_searches_once(monkeypatch):
    names = [*INTEGRATION_METRICS, "intrinsic_dimension"]
    expected = compute_separately(X, names, labels=LABELS, batch_labels=BATCHES)
    searched_k = record_calls(monkeypatch, ties, "search_neighbors", lambda space, queries, k, *_: k)
    assert F.evaluate_embedding(None, X, names, labels=LABELS, batch_labels=BATCHES) == expected
    assert searched_k == [89]


def test_members_score_duplicate_rows_as_they_do_alone_in_any_order():
    x = X[np.arange(N) // 10]
    inputs = {"labels": LABELS, "batch_labels": BATCHES, "is_reference": IS_REFERENCE}
    order = np.random.default_rng(0).permutation(N)
    actual = F.evaluate_embedding(None, x[order], INTEGRATION_METRICS, **{key: inputs[key][order] for key in inputs})
    assert actual == compute_separately(x, INTEGRATION_METRICS, **inputs)


def test_evaluator_skips_the_metrics_that_lack_batch_labels():
    assert list(tcm.EmbeddingEvaluator(INTEGRATION_METRICS)(x_low=X, labels=LABELS)) == [
        "clisi",
        "graph_connectivity",
        "knn_accuracy",
    ]


class NeighborDistances(tcm.EmbeddingMetric):
    def score(self, samples):
        return torch.stack([samples.distances_high(3), samples.distances_low(3)])


class NoveltyScore(tcm.PerSampleMetric):
    required_inputs = ("x_low",)
    optional_inputs = ("is_reference",)

    def score_queries(self, samples):
        return samples.distances_low(1)[:, 0]


def test_user_metrics_get_distances_and_references():
    actual = NeighborDistances(metric="cosine")(scipy.sparse.csr_array(X), X[:, :2])
    expected = [np.sort(compute_distances(X, "cosine"))[:, 1:4], np.sort(compute_distances(X[:, :2]))[:, 1:4]]
    np.testing.assert_allclose(actual, expected, atol=1e-12)
    expected = compute_distances(X)[~IS_REFERENCE][:, IS_REFERENCE].min(1).mean()
    assert NoveltyScore()(x_low=X, is_reference=IS_REFERENCE).item() == approx(expected)


@pytest.mark.parametrize("metric", [tcm.RetrievalAccuracy(n_queries=2), tcm.IntrinsicDimension()], ids=str)
def test_ranks_with_an_empty_shard_equal_one_process(metric):
    columns = {"x_low": torch.tensor(X[np.r_[1, 1:N]]), "labels": torch.tensor(BATCHES)}
    (expected,) = score_on_threads(metric, columns, 1)
    assert score_on_threads(metric, columns, 3) == [expected] * 3


def evaluate_calls(data_dir, rank, world_size):
    """Evaluate each call of the expected values with a metric that gets this rank's shard of the rows."""

    def compute_on_shard(metric_class, *arrays, **options):
        inputs = dict(zip(metric_class.required_inputs, arrays, strict=True))
        inputs["index"] = np.arange(len(arrays[0]))
        if "is_reference" in options:
            inputs["is_reference"] = options.pop("is_reference")
        metric = metric_class(**options)
        metric.update(**{name: values[rank::world_size] for name, values in inputs.items()})
        return metric.compute()

    results = {}
    for dataset, rows in json.loads((data_dir / "expected_representations.json").read_text()).items():
        data = np.load(data_dir / f"{dataset}.npz")
        scope = {name: partial(compute_on_shard, cls) for name, cls in get_metric_classes().items()}
        scope |= {"x_high": data["x_high"].astype(float), "x_low": data["x_low"].astype(float)}
        if dataset == "pbmc":
            batch_labels = np.arange(700) % 3
            scope |= {"labels": data["labels"], "batch_labels": batch_labels, "even": np.arange(700) % 2 == 0}
            scope["shifted"] = scope["x_high"] + 2 * np.eye(50)[batch_labels]
        results |= {(dataset, row["call"]): (eval(row["call"], scope).item(), row) for row in rows}
    return results


@pytest.mark.parametrize("world_size", [1, 3])
def test_real_data(world_size, data_dir):
    evaluate = partial(evaluate_calls, data_dir)
    for results in run_ranks(evaluate, world_size) if world_size > 1 else [evaluate(0, 1)]:
        actual = {key: value for key, (value, _) in results.items()}
        assert actual == {key: pytest.approx(row["value"], abs=row["tolerance"]) for key, (_, row) in results.items()}
