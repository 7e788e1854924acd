"""The neighbourhood metrics against their definitions, scikit-learn and the real data."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.manifold import trustworthiness as sklearn_trustworthiness

import torch_corrmetrics as tcm
from benchmarks.data import make_curved_manifold
from tests.common.helpers import allow_low_precision_matmul, assert_same
from tests.engine.spaces import compute_expected_distances, generate_points
from torch_corrmetrics import functional as F
from torch_corrmetrics.embedding._core import subsets

X, Z = make_curved_manifold(150, 12)


class AllNeighbors(tcm.EmbeddingMetric):
    def score(self, samples):
        return torch.stack([samples.neighbors_high(samples.n - 2), samples.neighbors_low(samples.n - 2)])


def compute_rank_matrix(points, neighbors):
    """The n×n ranks that these neighbours imply. They determine the tie order, but must sort the true distances."""
    n = len(points)
    ranks = torch.full((n, n), n - 1).fill_diagonal_(0).scatter_(1, neighbors, torch.arange(1, n - 1).expand(n, -1))
    assert torch.equal(ranks.sort().values, torch.arange(n).expand(n, -1))
    assert (torch.tensor(compute_expected_distances(points)).gather(1, ranks.argsort(1)[:, 1:]).diff() >= 0).all()
    return ranks.numpy().astype(float)


def compute_by_definition(x_high, x_low, k, labels):
    n = len(x_high)
    r, rho = map(compute_rank_matrix, (x_high, x_low), AllNeighbors()(x_high, x_low, index=range(n)).long())
    near_high = (r >= 1) & (r <= k)
    near_low = (rho >= 1) & (rho <= k)
    z = n * k * (2 * n - 3 * k - 1) / 2 if k < n / 2 else n * (n - k) * (n - k - 1) / 2
    h = n * sum(abs(n - 2 * j + 1) / j for j in range(1, k + 1))
    sizes = np.arange(1, n - 1)
    q_nx = np.array([((r >= 1) & (r <= size) & (rho <= size)).sum() / (n * size) for size in sizes])
    return {
        "trustworthiness": 1 - (r - k).clip(0)[near_low].sum() / z,
        "continuity": 1 - (rho - k).clip(0)[near_high].sum() / z,
        "knn_preservation": (near_high & (rho <= int(1.5 * k))).sum() / (n * k),
        "lcmc": q_nx[k - 1] - k / (n - 1),
        "mrre_false": (abs(r - rho)[near_low] / rho[near_low]).sum() / h,
        "mrre_missing": (abs(r - rho)[near_high] / r[near_high]).sum() / h,
        "neighborhood_hit": (labels[:, None] == labels)[near_low].mean(),
        "rnx_auc": (((n - 1) * q_nx - sizes) / (n - 1 - sizes) / sizes).sum() / (1 / sizes).sum(),
    }


def create_rank_metrics(k):
    metric_classes = (tcm.Trustworthiness, tcm.Continuity, tcm.LCMC, tcm.MeanRelativeRankError, tcm.NeighborhoodHit)
    return [
        *(metric_class(k) for metric_class in metric_classes),
        tcm.KNNPreservation(k, flexibility=1.5),
        tcm.RNXAUC(),
    ]


@pytest.mark.parametrize(
    ("kind", "width", "n", "k"),
    [
        *((kind, 9, 90, 7) for kind in ("plain", "offset", "ties", "duplicates", "outlier", "tight clusters", "half")),
        ("plain", 1, 90, 7),
        ("plain", 2000, 40, 5),
        ("plain", 9, 90, 45),
        ("ties", 9, 90, 88),
        ("some duplicates", 9, 400, 10),  # a curve that is counted in blocks
    ],
)
def test_definitions(kind, width, n, k, device):
    x_high = generate_points(kind, n, width)
    x_low = generate_points(kind, n, 2, seed=1)
    labels = np.arange(n) % 4
    scores = F.evaluate_embedding(
        x_high.to(device), x_low.to(device), create_rank_metrics(k), index=range(n), labels=labels
    )
    assert {key: value.item() for key, value in scores.items()} == pytest.approx(
        compute_by_definition(x_high, x_low, k, labels)
    )


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_equals_scikit_learn(metric, backend, device):
    expected = sklearn_trustworthiness(X.double(), Z.double(), n_neighbors=12, metric=metric)
    x = X.to(device)
    z = Z.to(device)
    assert F.trustworthiness(x, z, 12, metric=metric, backend=backend).item() == pytest.approx(expected, abs=1e-12)
    assert F.continuity(z, x, 12, metric_low=metric, backend=backend).item() == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("options", [{}, {"max_samples": 60}])
def test_precomputed_distances(options, device):
    x = (2 * X).round()
    z = Z.round()
    index = torch.randperm(150, generator=torch.Generator().manual_seed(0))
    high, low = (torch.tensor(cdist(points, points), device=device) for points in (x, z))
    for ids, argument in ((index, index), (range(150), None)):
        expected = F.evaluate_embedding(x, z, index=ids, **options)
        both = F.evaluate_embedding(
            high, low, index=argument, metric="precomputed", metric_low="precomputed", **options
        )
        assert_same(both, expected)
        assert_same(F.continuity(high, z, index=argument, metric="precomputed", **options), expected["continuity"])


@pytest.mark.parametrize("max_samples", [None, 70])
def test_ties_and_subsets_ignore_order_dtype_device_and_other_members(max_samples, device):
    x = (2 * X).round()
    z = Z.round()
    labels = torch.arange(150) % 3
    order = torch.randperm(150, generator=torch.Generator().manual_seed(0))
    evaluator = tcm.EmbeddingEvaluator(create_rank_metrics(5), max_samples=max_samples).to(device)
    for rows in order.split(7):
        evaluator.update(x[rows].to(torch.int8), z[rows].half(), labels=labels[rows])
    arrival = order if max_samples else slice(None)  # without `x_high`, the order of arrival selects the subset
    expected = {
        "trustworthiness": F.trustworthiness(x, z, 5, max_samples=max_samples),
        "rnx_auc": F.rnx_auc(x, z, max_samples=max_samples),
        "neighborhood_hit": F.neighborhood_hit(z[arrival], labels[arrival], 5, max_samples=max_samples),
    }
    assert_same({key: evaluator.compute()[key] for key in expected}, expected)


def test_ties_do_not_favour_rows_that_are_sorted_by_label():
    labels = torch.arange(600) // 300
    assert F.neighborhood_hit(generate_points("ties", 600, 6), labels).item() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(("index", "bound"), [(range(150), 30), (None, 2 * 30 + 2)])
def test_max_samples_bounds_the_state(index, bound):
    metric = tcm.Trustworthiness(max_samples=30)
    for row in range(150):
        metric.update(X[row : row + 1], Z[row : row + 1], index=index and [row])
        assert min(row + 1, 30) <= sum(map(len, metric.metric_state["x_high"])) <= bound
    assert metric.compute() == F.trustworthiness(X, Z, max_samples=30, index=index) != F.trustworthiness(X[:30], Z[:30])


@pytest.mark.parametrize("batch_size", [1, 7, 100])
def test_eviction_copies_only_the_changed_chunks(batch_size, device, monkeypatch):
    monkeypatch.setitem(subsets._MIN_CHUNK_BYTES, torch.device(device).type, 0)
    monkeypatch.setattr(subsets, "_CHUNK_COUNT", 20)
    metric = tcm.Trustworthiness(max_samples=70, average="none").to(device)
    x = X.clone()
    for rows in torch.arange(150).split(batch_size):
        before = metric.x_high
        metric.update(x[rows[0] : rows[-1] + 1], Z[rows], index=rows)
        x[rows] = 0
        if batch_size == 1 and rows[0] > 70:
            assert sum(all(chunk is not old for old in before) for chunk in metric.x_high) <= 2
    assert sum(chunk.untyped_storage().nbytes() for chunk in metric.x_high) == X[:70].nbytes
    assert 10 < len(metric.x_high) < 40
    assert_same(metric.compute(), F.trustworthiness(X, Z, max_samples=70, average="none", index=range(150)))


@pytest.mark.parametrize(("saved", "resumed"), [(None, 70), (90, 70), (90, None)])
def test_state_loads_under_another_max_samples(saved, resumed):
    first, loaded, merged = (tcm.Trustworthiness(max_samples=size) for size in (saved, resumed, resumed))
    first.persistent(True)
    first.update(X[:80], Z[:80])
    loaded.load_state_dict(first.state_dict())
    merged.merge_state(first)
    for metric in (loaded, merged):
        metric.update(X[80:], Z[80:])
        assert metric.compute() == F.trustworthiness(X, Z, max_samples=resumed)


def test_per_sample_values_follow_the_index_or_else_arrival():
    order = torch.randperm(150, generator=torch.Generator().manual_seed(0))
    values = F.trustworthiness(X, Z, average="none")
    assert values.mean().item() == pytest.approx(F.trustworthiness(X, Z).item())
    assert torch.equal(F.trustworthiness(X[order], Z[order], average="none"), values[order])
    assert torch.equal(F.trustworthiness(X[order], Z[order], average="none", index=7 * order - 50), values)


def test_a_duplicate_is_never_its_own_neighbour():
    x = [0, 0, 5, 5, 11, 11]
    assert F.knn_preservation(x, x, k=1) == 1
    assert F.nearest_neighbors(x, 1).indices.flatten().tolist() == [1, 0, 3, 2, 5, 4]


@pytest.mark.parametrize(("metric", "name"), [("euclidean",) * 2, ("cosine",) * 2, ("manhattan", "cityblock")])
@pytest.mark.parametrize("backend", ["auto", "cpu"])
def test_nearest_neighbors(metric, name, backend, device):
    expected = cdist(X.double(), X.double(), name)
    distances, indices = F.nearest_neighbors(X.view(150, 3, 4).to(device), 6, metric=metric, backend=backend)
    assert indices.tolist() == expected.argsort(1)[:, 1:7].tolist()
    np.testing.assert_allclose(distances.cpu(), np.sort(expected)[:, 1:7], atol=1e-12)


@pytest.mark.cuda
@allow_low_precision_matmul()
def test_tf32_changes_nothing():
    x, z = make_curved_manifold(6000, 64, "cuda")
    for backend in ("torch", "triton"):
        assert F.continuity(x, z, backend=backend).item() == pytest.approx(
            F.continuity(x.cpu(), z.cpu()).item(), abs=1e-14
        )


@pytest.mark.parametrize("case", ["pbmc", "mnist", "mammoth"])
def test_real_data(case, data_dir, expected, device):
    data = {name: torch.tensor(values, device=device) for name, values in np.load(data_dir / f"{case}.npz").items()}
    inputs = {name: data[name] for name in ("x_high", "x_low")}
    names = {"arange": torch.arange, "n": len(data["x_low"])}
    for name in F.__all__:
        argument = {"x_low": data["x_low"], "labels": data.get("labels")} if name == "neighborhood_hit" else inputs
        names[name] = lambda name=name, argument=argument, **options: getattr(F, name)(**argument, **options)
    for call, value in expected[case].items():
        assert eval(call, names).item() == value, call
