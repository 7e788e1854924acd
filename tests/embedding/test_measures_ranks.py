"""Ranks, which are threads here, share the work of the measures and get the values of one process."""

import pytest
import torch

import torch_corrmetrics as tcm
from benchmarks.data import make_curved_manifold
from tests.embedding.helpers import record_calls, score_on_threads
from torch_corrmetrics._engine.row_sums import cpu
from torch_corrmetrics._engine.sparse import csr, space as sparse_space


def make_columns(n, width):
    x, z = make_curved_manifold(n, width)
    return {"x_high": x, "x_low": z, "labels": torch.arange(n) % 2}


@pytest.mark.parametrize("n", [4, 700])
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("width", [20, 800])
def test_five_ranks_equal_one(n, width, is_sparse, monkeypatch):
    columns = make_columns(n, width)
    if is_sparse:
        monkeypatch.setattr(sparse_space, "MAX_DENSE_VALUE_COUNT", 0)
        columns["x_high"] = csr.from_tensor(torch.nn.functional.pad(columns["x_high"][:, :4], (0, width - 4)))
    metrics = [tcm.CKA(), tcm.CKA(debiased=False), tcm.DensityDivergence(backend="cpu")]
    if width == 20 and not is_sparse:
        metrics += [tcm.Silhouette(backend="cpu"), tcm.Silhouette(n_queries=3, metric_low="cosine")]
        metrics += [tcm.DistanceConsistency()]
    for metric in metrics:
        (expected,) = score_on_threads(metric, columns, 1)
        torch.testing.assert_close(score_on_threads(metric, columns, 5), [expected] * 5, rtol=0, atol=1e-12)


def test_each_rank_sums_for_its_shard_of_the_queries(monkeypatch):
    query_counts = record_calls(monkeypatch, cpu, "compute_sums", lambda space, queries, *_: len(queries))
    score_on_threads(tcm.Silhouette(backend="cpu"), make_columns(600, 3), 3)
    assert query_counts == [200] * 3
