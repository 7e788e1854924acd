"""Sparse data stay sparse from `update` to the score, which is that of their dense copy."""

import copy
import io
import pickle

import numpy as np
import pytest
import scipy.sparse
import torch
from torch.utils.data import DistributedSampler

import torch_corrmetrics as tcm
from tests.common.helpers import assert_same
from tests.common.ranks import run_ranks
from torch_corrmetrics import functional as F
from torch_corrmetrics._engine.space import METRICS
from torch_corrmetrics._engine.sparse import space
from torch_corrmetrics.embedding._core.names import get_metric_classes

N = 151
RNG = np.random.default_rng(0)
COUNTS = RNG.poisson(0.08, (N, 200)).astype(np.float32) * (np.arange(N) % 50 > 0)[:, None]  # with zero rows
DATA = {"counts": COUNTS, "logs": np.log1p(COUNTS * RNG.uniform(1, 2, (N, 1)))}
LOW = COUNTS @ RNG.normal(size=(200, 2))
LABELS = RNG.integers(0, 3, N)
SPARSE = scipy.sparse.csr_matrix(COUNTS)
# LinearConsistency is undefined for data this wide, and has a sparse test of its own.
METRIC_NAMES = [
    name
    for name, metric_class in get_metric_classes().items()
    if "x_high" in metric_class.required_inputs and name != "linear_consistency"
] + ["neighborhood_hit"]


@pytest.fixture(autouse=True)
def keep_small_inputs_sparse(monkeypatch):
    monkeypatch.setattr(space, "MAX_DENSE_VALUE_COUNT", 0)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", DATA)
def test_every_metric_gives_the_value_of_the_dense_copy(kind, metric, device):
    dense = torch.from_numpy(DATA[kind]).to(device)
    names = {name: name for name in METRIC_NAMES if (name, metric) != ("cka", "manhattan")}  # CKA has no Manhattan form
    for options in ({}, {"n_queries": 40, "max_samples": 120, "index": np.arange(N)}):
        actual, expected = (
            F.evaluate_embedding(x, LOW, names, labels=LABELS, metric=metric, **options)
            for x in (dense.to_sparse(), dense)
        )
        assert_same(actual, expected)
    assert_same(*(F.nearest_neighbors(x, 5, metric=metric) for x in (dense.to_sparse(), dense)))
    assert_same(*(F.distance_matrix(x, metric) for x in (dense.to_sparse(), dense)))


def test_the_state_stays_sparse_through_batches_copies_and_checkpoints():
    metric = tcm.Trustworthiness()
    loaded = tcm.Trustworthiness()
    file = io.BytesIO()
    metric.persistent(True)
    metric.update(SPARSE[:50].tocoo(), LOW[:50])
    metric.update(SPARSE[50:90].astype(np.int64), LOW[50:90])
    torch.save(metric.state_dict(), file)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for restored in (copy.deepcopy(metric), pickle.loads(pickle.dumps(metric)), loaded, metric):
        assert {part.layout for part in restored.metric_state["x_high"]} == {torch.sparse_csr}
        restored.update(COUNTS[90:], LOW[90:])  # dense rows may join them
        assert_same(restored.compute(), F.trustworthiness(COUNTS, LOW))


def test_state_is_a_copy_and_nan_raises():
    matrix = SPARSE.copy()
    metric = tcm.Continuity()
    metric.update(matrix, LOW)
    matrix.data[matrix.indptr[7]] = np.nan
    with pytest.raises(ValueError, match="`x_high` must be finite, but holds NaN or inf in row 7"):
        metric.update(matrix, LOW)
    assert_same(metric.compute(), F.continuity(COUNTS, LOW))


def test_sparse_dask_array():
    chunked = pytest.importorskip("dask.array").from_array(SPARSE, chunks=(40, -1), asarray=False)
    assert_same(F.trustworthiness(chunked, LOW), F.trustworthiness(COUNTS, LOW))


def test_a_matrix_of_zeros_is_constant():
    with pytest.warns(tcm.UndefinedMetricWarning, match="`x_high` is constant"):
        assert F.trustworthiness(scipy.sparse.csr_array((N, 200)), LOW, metric="cosine").isnan()


def test_a_matrix_whose_dense_copy_would_not_fit():
    """Each row shares a column with the rows before and after it, and the embedding lays them along a line."""
    n = 20_000
    chain = scipy.sparse.diags_array([1.0, 1.0], offsets=[0, 1], shape=(n, 2**22), format="csr")
    assert F.knn_preservation(chain, np.arange(n), k=2, n_queries=50) == 1


def score_shard(rank, world_size):
    space.MAX_DENSE_VALUE_COUNT = 0
    shard = list(DistributedSampler(range(N), world_size, rank))
    evaluator = tcm.EmbeddingEvaluator(METRIC_NAMES)
    evaluator.update(SPARSE[shard] if rank else COUNTS[shard], LOW[shard], labels=LABELS[shard])
    return evaluator.compute()


def test_padded_ranks_of_which_one_is_sparse():
    single_process = tcm.EmbeddingEvaluator(METRIC_NAMES)
    arrival = [i for rank in range(2) for i in DistributedSampler(range(N), 2, rank)][:N]
    single_process.update(COUNTS[arrival], LOW[arrival], labels=LABELS[arrival])
    for scores in run_ranks(score_shard, 2):
        assert_same(scores, single_process.compute())


def test_unsorted_rows_stay_on_their_device_under_a_default_device(device):
    unsorted = SPARSE[:, ::-1]
    assert not unsorted.has_sorted_indices
    parts = (torch.tensor(part, device=device) for part in (unsorted.indptr, unsorted.indices, unsorted.data))
    x = torch.sparse_csr_tensor(*parts, unsorted.shape, check_invariants=False)
    with torch.device(device):
        assert_same(F.trustworthiness(x, LOW, index=range(N)), F.trustworthiness(COUNTS, LOW, index=range(N)))
