"""Ties are broken as slight noise would break them, and subsets are uniform."""

import numpy as np
import pytest
import torch
from scipy.sparse import csr_matrix

import torch_corrmetrics as tcm
from benchmarks.data import make_curved_manifold
from tests.common.helpers import assert_same
from torch_corrmetrics import functional as F
from torch_corrmetrics._engine.hashing import hash_rows_uniquely
from torch_corrmetrics._engine.sparse import csr, space as sparse_space

N = 2000
RANK_SCORES = ["trustworthiness", "continuity", "knn_preservation", "mean_relative_rank_error", "rnx_auc"]


def make_tied_inputs(seed, n=N):
    rng = np.random.default_rng(seed)
    return {
        "outliers": rng.normal(size=(n, 3)) * np.exp(rng.normal(size=(n, 1))),
        "mostly zero": np.maximum(rng.normal(size=(n, 2)) - 2.7, 0),
        "one bit": np.sort(rng.integers(2, size=n)) if seed else rng.integers(2, size=n),
        "20 codes": rng.integers(20, size=n),
        "one-hot": np.eye(30)[rng.integers(30, size=n)],
    }


@pytest.mark.parametrize("index", [None, range(N)], ids=["no index", "index"])
@pytest.mark.parametrize("kind", make_tied_inputs(0, 1))
def test_an_unrelated_embedding_scores_chance(kind, index):
    table = F.compare_embeddings(make_tied_inputs(1)[kind], make_tied_inputs(0), k=5, index=index, backend="cpu")
    for scores in table.values():
        assert scores == pytest.approx({"knn_preservation": 0, "trustworthiness": 0.5, "continuity": 0.5}, abs=0.07)
        assert scores["knn_preservation"] < 0.01


@pytest.mark.parametrize("index", [None, range(300)], ids=["no index", "index"])
@pytest.mark.parametrize("kind", ["mostly zero", "20 codes", "one-hot"])
def test_data_against_a_multiple_of_themselves(kind, index, device):
    x = torch.tensor(make_tied_inputs(0, 300)[kind], device=device).float()
    table = F.compare_embeddings(x, {factor: factor * x for factor in (1, -4, 2.0**-9, 0.3)}, index=index)
    assert table.pop(0.3)["trustworthiness"] > 0.99
    assert {score for scores in table.values() for score in scores.values()} == {1}
    assert F.knn_preservation(F.distance_matrix(x), x, metric="precomputed", index=index) == 1


@pytest.mark.parametrize(("width", "rate"), [(8, 0.5), (13, 0.2), (300, 0.005)])
def test_hashes_are_equal_for_equal_rows_only(width, rate):
    x = torch.tensor(np.random.default_rng(0).poisson(rate, (3000, width)))
    hashes = hash_rows_uniquely(x)
    assert len(hashes.unique()) == len(x.unique(dim=0)) == len(torch.cat([x, hashes[:, None]], 1).unique(dim=0))
    assert torch.equal(hash_rows_uniquely(csr.from_tensor(x.float())), hashes)
    assert F.knn_preservation(x[:1000], 2 * x[:1000]) == 1


def test_unrelated_one_hot_spaces_are_not_multiples():
    first, second = (np.eye(400)[np.random.default_rng(seed).integers(400, size=400)] for seed in (0, 1))
    assert F.knn_preservation(first, second) < 0.05


@pytest.mark.parametrize("options", [{}, {"max_samples": 90}, {"n_queries": 50}])
def test_rank_scores_ignore_the_scale_of_the_embedding(options):
    rng = np.random.default_rng(0)
    x = rng.poisson(0.5, (200, 4))
    z = rng.poisson(2, (200, 2))
    labels = rng.integers(3, size=200)
    names = [*RANK_SCORES, "neighborhood_hit"]
    first, *others = (F.evaluate_embedding(x, z * factor, names, labels=labels, **options) for factor in (1, 8, 0.25))
    assert others == [first, first]


def test_scores_of_repeated_rows_ignore_shuffling(device):
    rng = np.random.default_rng(0)
    x = rng.poisson(0.3, (200, 3))
    z = rng.poisson(0.6, (200, 2))
    labels = rng.integers(3, size=200)
    names = [*RANK_SCORES, "neighborhood_hit", "geodesic_distance_correlation", "stress"]
    evaluator = tcm.EmbeddingEvaluator(names).to(device)
    for rows in np.array_split(rng.permutation(200), 3):
        evaluator.update(x[rows].astype("f4"), z[rows].astype("f8"), labels=labels[rows])
    assert_same(evaluator.compute(), F.evaluate_embedding(x, z, names, labels=labels), 1e-14)


@pytest.mark.parametrize("options", [{}, {"max_samples": 90}, {"n_queries": 50}])
def test_sparse_ties_and_subsets_match_the_dense_copy(options, monkeypatch):
    monkeypatch.setattr(sparse_space, "MAX_DENSE_VALUE_COUNT", 0)
    rng = np.random.default_rng(0)
    x = rng.poisson(0.01, (200, 300))
    z = rng.poisson(2, (200, 2))
    evaluator = tcm.EmbeddingEvaluator(**options)
    for rows in (slice(70), slice(70, None)):
        evaluator.update(csr_matrix(x[rows]), z[rows])
    assert evaluator.compute() == F.evaluate_embedding(x, z, **options)


class FirstCoordinates(tcm.EmbeddingMetric):
    def score(self, samples):
        return samples.x_low[:, 0]


class FirstCoordinatesWithoutData(FirstCoordinates):
    required_inputs = ("x_low",)


def select_subset(x_high, x_low, size, batch_size):
    metric = (FirstCoordinatesWithoutData if x_high is None else FirstCoordinates)(max_samples=size)
    for rows in torch.arange(len(x_low)).split(batch_size):
        metric.update(None if x_high is None else x_high[rows], x_low[rows])
    return metric.compute()


DISTINCT = make_curved_manifold(6000, 3)[0]


@pytest.mark.parametrize(
    "x_high",
    [
        DISTINCT,
        DISTINCT.sign(),
        DISTINCT * (torch.arange(6000) < 3000)[:, None],
        DISTINCT[torch.arange(6000) // 2],
        None,
    ],
    ids=["distinct", "8 rows", "half are zero", "pairs", "no data"],
)
def test_subset_is_uniform_and_ignores_embedding_and_batching(x_high):
    numbers = torch.arange(6000.0)
    rows = select_subset(x_high, numbers, 600, 6000)
    assert torch.equal(select_subset(x_high, numbers + 0.5, 600, 250), rows + 0.5)
    assert len(rows) == 600
    assert ((rows // 1000).long().bincount() - 100).abs().max() < 35  # 4 standard deviations
    assert len((rows // 2).unique()) > 540  # 570 by chance, and 300 if pairs were drawn together
    if x_high is not None:
        assert x_high[rows.long()].mean(0).tolist() == pytest.approx(x_high.mean(0).tolist(), abs=0.15)


def test_the_subset_of_distinct_rows_ignores_their_order():
    order = torch.randperm(6000, generator=torch.Generator().manual_seed(0))
    numbers = torch.arange(6000.0)
    assert torch.equal(
        select_subset(DISTINCT[order], numbers[order], 50, 700).sort().values, select_subset(DISTINCT, numbers, 50, 700)
    )


def test_subset_by_arrival_resumes_after_a_checkpoint():
    x = DISTINCT.sign()
    numbers = torch.arange(6000.0)
    first = FirstCoordinates(max_samples=50)
    resumed = FirstCoordinates(max_samples=50)
    first.persistent(True)
    first.update(x[:2500], numbers[:2500])
    resumed.load_state_dict(first.state_dict())
    resumed.update(x[2500:], numbers[2500:])
    assert torch.equal(resumed.compute(), select_subset(x, numbers, 50, 6000))


def test_merged_subsets_are_weighted_by_row_count():
    x = DISTINCT.sign()
    numbers = torch.arange(6000.0)
    large = FirstCoordinates(max_samples=300)
    small = FirstCoordinates(max_samples=300)
    large.update(x[:5400], numbers[:5400])
    small.update(x[5400:], numbers[5400:])
    small.merge_state(large)
    assert (small.compute() >= 5400).sum().item() == pytest.approx(30, abs=20)


def test_a_perfect_score_is_exactly_1_for_any_count(device):
    x = torch.tensor(make_tied_inputs(0, 98)["outliers"], device=device)
    assert 49 * (1 / 49) < 1  # which is how a GPU would divide
    assert set(F.compare_embeddings(x, {"same": x}, k=49)["same"].values()) == {1}
    assert F.neighborhood_hit(x, torch.zeros(98), k=49) == 1
    assert F.local_global_quality(x[:52], x[:52])["q_global"] == 1
