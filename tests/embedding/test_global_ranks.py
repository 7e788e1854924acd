"""Ranks share the pairs evenly, and agree with one process on binned distances, ties, queries and subsets."""

import pytest
import torch
from torch.utils.data import DistributedSampler

import torch_corrmetrics as tcm
from benchmarks.data import make_curved_manifold
from tests.common.ranks import run_ranks
from tests.engine.spaces import generate_points
from torch_corrmetrics._engine.all_pairs import cpu
from torch_corrmetrics.embedding.comparison import score_candidates

N = 1100


def compute_scores(rank, world_size, n=N):
    x = generate_points("decimal ties", n, 6)
    shard = torch.arange(n)[rank::world_size]
    metrics = {
        "stress": tcm.Stress(),
        "spearman": tcm.ShepardCorrelation(),
        "geodesic": tcm.GeodesicDistanceCorrelation(min(10, n - 2)),
        "disconnected": tcm.GeodesicDistanceCorrelation(1, disconnected="ignore"),
        "joined": tcm.GeodesicDistanceCorrelation(2, "pearson"),
        "sources disconnected": tcm.GeodesicDistanceCorrelation(2, n_sources=2, disconnected="ignore"),
        "two sources": tcm.GeodesicDistanceCorrelation(2, "pearson", n_sources=2),  # leaves a rank idle
    }
    evaluator = tcm.EmbeddingEvaluator(metrics, backend="cpu")
    evaluator.update(x[shard], x[shard, :2], index=shard)
    return {name: value.item() for name, value in evaluator.compute().items()}


def compute_estimates(rank, world_size):
    """Without `index`, from a sampler that pads."""
    x, z = make_curved_manifold(302, 6)
    shard = list(DistributedSampler(range(302), world_size, rank, shuffle=False))
    results = {}
    for name, x_low, options in [
        ("queries", z, {"n_queries": 40}),
        ("fewer queries than ranks", z.sign(), {"n_queries": 2}),
        ("subset", z, {"max_samples": 40}),
    ]:
        evaluator = tcm.EmbeddingEvaluator(["trustworthiness", "rnx_auc"], **options)
        for rows in (shard[:60], shard[60:]):
            evaluator.update(x[rows], x_low[rows])
        results[name] = evaluator.compute(), evaluator.standard_error()
    hit = tcm.NeighborhoodHit(max_samples=40)
    hit.update(x_low=z[shard], labels=x[shard, 0] > 0)
    results["subset by arrival"] = hit.compute()
    candidates = score_candidates(
        x, {"z": z, "x": x[:, :3]}, n_queries=40, communicator=hit._get_compute_communicator()
    )
    return results | candidates


def compute_on_replicated_data():
    metric = tcm.Trustworthiness(max_samples=40)
    metric.update(*make_curved_manifold(302, 6))
    return metric.compute()


def score_and_count(rank, world_size):
    pair_counts = []
    reduce_pairs = cpu.reduce_pairs

    def count_pairs(*args):
        sums, counts = reduce_pairs(*args)
        pair_counts.append(sums[0].item())
        return sums, counts

    cpu.reduce_pairs = count_pairs
    return (
        compute_scores(rank, world_size),
        pair_counts[0],
        compute_scores(rank, world_size, n=4),
        compute_estimates(rank, world_size),
        compute_on_replicated_data(),
    )


def test_three_ranks_equal_one():
    expected = compute_scores(0, 1)
    expected_tiny = compute_scores(0, 1, n=4)
    scores, counts, tiny_scores, estimates, replicated_scores = zip(*run_ranks(score_and_count, 3), strict=True)
    assert scores[0] == scores[1] == scores[2] == pytest.approx(expected, abs=1e-12)
    assert tiny_scores[0] == tiny_scores[1] == tiny_scores[2] == pytest.approx(expected_tiny, abs=1e-12)
    assert sum(counts) == N * (N - 1) / 2
    assert max(counts) <= 1.02 * sum(counts) / 3
    torch.testing.assert_close(estimates, (compute_estimates(0, 1),) * 3, rtol=0, atol=1e-14)
    torch.testing.assert_close(replicated_scores, (compute_on_replicated_data(),) * 3, rtol=0, atol=1e-14)
