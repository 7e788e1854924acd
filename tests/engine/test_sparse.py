"""Sparse rows have the distances, neighbors, ranks and hashes of their dense copies."""

from itertools import pairwise

import numpy as np
import pytest
import scipy.sparse
import torch
from scipy.spatial.distance import cdist

from torch_corrmetrics._engine import dispatch
from torch_corrmetrics._engine.all_pairs import compute_distance_matrix
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.fallback import KernelMismatchError
from torch_corrmetrics._engine.hashing import hash_rows, hash_rows_uniquely, sample_row_indices
from torch_corrmetrics._engine.neighbors import search_neighbors
from torch_corrmetrics._engine.space import METRICS, Space
from torch_corrmetrics._engine.sparse import cpu, csr, scipy_backend
from torch_corrmetrics._engine.sparse.space import SparseSpace
from torch_corrmetrics._metric.inputs import as_tensor

ROW_COUNT = 90
WIDTH = 70


@pytest.fixture(params=["cpu", "torch", "baseline"])
def context(request, monkeypatch):
    """The baseline is what `"auto"` runs without a compiler: `scipy_backend` on a CPU."""
    monkeypatch.setattr(cpu, "_MAX_INDEX_ROW_COUNT", 32)
    monkeypatch.setattr(scipy_backend, "_TASK_ENTRY_COUNT", 2**16)
    monkeypatch.setattr(scipy_backend, "_MIN_TASK_PAIR_COUNT", 1)
    monkeypatch.setattr(dispatch, "select_backends", lambda *_: [])
    return ExecutionContext("auto" if request.param == "baseline" else request.param)


def create_rows(kind):
    rng = np.random.default_rng(0)
    is_entry = rng.random((ROW_COUNT, WIDTH)) < (0.03 if kind in ("boolean", "tenths") else 0.2)
    values = {
        "normal": rng.normal(size=is_entry.shape),
        "counts": rng.poisson(2, is_entry.shape).astype(np.int32),
        "boolean": np.ones(is_entry.shape, bool),
        "tenths": rng.integers(1, 4, is_entry.shape) / 10,
        "float32": rng.random(is_entry.shape, np.float32),
        "huge": rng.normal(size=is_entry.shape) * 1e200,
        "offset": rng.normal(size=is_entry.shape),
    }[kind]
    rows = values * is_entry
    if kind == "offset":  # approximate distances cancel
        rows[:, 3] = 1e7 + rng.normal(size=ROW_COUNT)
    rows[[5, 6]] = 0
    rows[7] = values[7]  # a full row
    rows[40] = rows[20]
    return rows


def convert_to_csr(rows):
    return as_tensor("x", scipy.sparse.csr_array(rows))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", ["normal", "counts", "boolean", "tenths", "float32", "huge", "offset"])
def test_sparse_equals_dense(kind, metric, context, device):
    rows = create_rows(kind)
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(ROW_COUNT, generator=generator).to(device)
    indices = torch.arange(ROW_COUNT, device=device)
    sparse = SparseSpace(convert_to_csr(rows).to(device), metric, context, order)
    dense = Space(torch.from_numpy(rows).to(device)[order], metric)

    actual = compute_distance_matrix(sparse, context)
    expected = compute_distance_matrix(dense, ExecutionContext("torch"))
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-14 * (metric == "correlation"))
    assert torch.equal(actual, actual.T)
    if metric != "correlation":
        assert torch.equal(
            *(
                space.convert_to_distances_(space.compute_exact_distances(indices[:, None], indices))
                for space in (sparse, dense)
            )
        )
    elif kind == "offset":  # all correlations are within 1e-14 of 1, so only rounding errors order them
        return

    sort_keys = dense.compute_sort_keys(indices[:, None], indices).fill_diagonal_(torch.inf)
    expected_order = sort_keys.argsort(dim=1, stable=True)
    for k in (4, 60):
        positions = torch.randint(ROW_COUNT - 1, (ROW_COUNT, k), generator=generator).to(device)
        targets = expected_order.gather(1, positions)
        neighbors, ranks = search_neighbors(sparse, slice(0, ROW_COUNT), k, targets, context)
        assert torch.equal(neighbors, expected_order[:, :k])
        assert torch.equal(ranks, positions + 1)


@pytest.mark.parametrize("metric", ["cosine", "correlation"])
def test_zero_rows_are_equal_and_orthogonal_to_the_others(metric):
    rows = create_rows("normal")
    rows[8] = 3.7
    rows[9] = 1e9 + rows[7]
    zero_rows = [5, 6, 8] if metric == "correlation" else [5, 6]
    expected = np.nan_to_num(cdist(rows, rows, metric))
    expected[zero_rows] = 1
    expected[:, zero_rows] = 1
    expected[np.ix_(zero_rows, zero_rows)] = 0
    context = ExecutionContext()
    for space in (SparseSpace(convert_to_csr(rows), metric, context), Space(torch.from_numpy(rows), metric)):
        np.testing.assert_allclose(compute_distance_matrix(space, context), expected, rtol=0, atol=1e-7)


def test_matrix_without_entries_has_zero_distances(context):
    space = SparseSpace(convert_to_csr(np.zeros((4, 9))), "euclidean", context)
    assert space.is_constant
    assert not compute_distance_matrix(space, context).any()


def test_every_layout_gives_the_same_rows():
    rows = torch.from_numpy(create_rows("normal"))
    matrix = scipy.sparse.csr_array(rows.numpy())
    reversed_entries = np.concatenate([np.arange(start, stop)[::-1] for start, stop in pairwise(matrix.indptr)])
    unsorted_parts = (matrix.data[reversed_entries], matrix.indices[reversed_entries], matrix.indptr)
    unsorted = scipy.sparse.csr_array(unsorted_parts, matrix.shape)
    duplicated_parts = (np.repeat(matrix.data / 2, 2), np.repeat(matrix.indices, 2), 2 * matrix.indptr)
    duplicated = scipy.sparse.csr_array(duplicated_parts)
    unsorted_tensor = csr.from_parts(*map(torch.from_numpy, reversed(unsorted_parts)), WIDTH)
    for value in (matrix.tocsc(), matrix.tolil(), unsorted, duplicated, unsorted_tensor, rows.to_sparse(), rows):
        actual = csr.from_tensor(as_tensor("x", value))
        assert torch.equal(actual.col_indices(), torch.from_numpy(matrix.indices))
        assert torch.equal(csr.get_dense_rows(actual, slice(None)), rows)
        assert torch.equal(hash_rows(actual), hash_rows(rows))
    assert not unsorted.has_sorted_indices  # the caller's matrix is not modified


def test_memory_does_not_grow_with_the_width(context):
    offsets = torch.tensor([0, 2, 3, 4])
    points = csr.from_parts(offsets, torch.tensor([7, 2**40, 7, 5]), torch.tensor([3.0, 4, 3, 1]), 2**41)
    actual = SparseSpace(points, "euclidean", context).compute_reduced_distance_rows(torch.arange(3))
    assert actual.tolist() == [[0, 16, 26], [16, 0, 10], [26, 10, 0]]
    assert len(hash_rows(points).unique()) == 3


def test_hashes_equal_those_of_the_releases(device):
    """Hashes select subsets and break ties, so a change would change scores."""
    rows = (torch.arange(24.0, device=device).view(3, 8) % 5 - 1) / 4
    for points in (rows, csr.from_tensor(rows)):
        assert hash_rows(points, rows[:, 0]).tolist() == [
            -4879694634897603742,
            4442830394484803091,
            2651604804888479735,
        ]
        assert hash_rows_uniquely(points).tolist() == [2459973446402547380, -8138527722744426707, 981338603647743323]
    assert sample_row_indices(1000, 4, 7, device).tolist() == [638, 856, 12, 121]


@pytest.mark.parametrize("function_name", ["compute_exact_distances", "compute_approximate_distances"])
def test_verification_accepts_a_correct_kernel_and_rejects_a_wrong_one(function_name, monkeypatch):
    monkeypatch.setattr(dispatch, "_needs_verification", lambda variant: True)
    context = ExecutionContext("cpu")
    space = SparseSpace(convert_to_csr(create_rows("normal")), "euclidean", context)
    rows = torch.arange(ROW_COUNT)
    space.search(rows, 3, (rows[:, None] + 1) % ROW_COUNT)

    def compute_distances():
        return space.compute_exact_distances(rows[:1], rows), space.compute_approximate_rows(rows)

    compute_distances()
    function = getattr(cpu, function_name)
    monkeypatch.setattr(cpu, function_name, lambda *arguments: function(*arguments) + 1e-9)
    with pytest.raises(KernelMismatchError):
        compute_distances()
