"""Sums over each row's distances, on every backend, against the full float64 distance matrix."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from tests.engine.spaces import POINT_KINDS, generate_points
from torch_corrmetrics._engine import dispatch, memory
from torch_corrmetrics._engine.all_pairs import tiles
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.fallback import KernelMismatchError
from torch_corrmetrics._engine.row_sums import Gaussian, compute_max_distance, compute_row_sums, cpu
from torch_corrmetrics._engine.space import Space
from torch_corrmetrics._engine.sparse import csr
from torch_corrmetrics._engine.sparse.space import SparseSpace

for_each_backend = pytest.mark.parametrize("backend", ["torch", "cpu"])


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """Make a few hundred rows take several tiles, and several calls of a kernel."""
    monkeypatch.setattr(tiles, "_MAX_CPU_TILE_SIZE", 128)
    monkeypatch.setattr(cpu, "_MAX_TASK_COST", 2**21)


def compute_actual_sums(space, queries, term, groups, backend):
    context = ExecutionContext(backend)
    return compute_row_sums(space, queries.to(space.device), term, groups.to(space.device), context).cpu().numpy()


def compute_expected_sums(terms, queries, groups):
    terms = terms.copy()
    np.fill_diagonal(terms, 0)
    return terms[queries.numpy()] @ np.eye(int(groups.max()) + 1)[groups.numpy()]


def assert_sums_match(space, matrix, queries, groups, backend):
    max_distance = compute_max_distance(space, ExecutionContext(backend))
    assert max_distance == pytest.approx(matrix.max(), rel=1e-10, abs=0)
    actual = compute_actual_sums(space, queries, None, groups, backend)
    np.testing.assert_allclose(actual, compute_expected_sums(matrix, queries, groups), rtol=1e-10)
    for width in (max_distance, max_distance / 30):
        actual = compute_actual_sums(space, queries, Gaussian(width), groups, backend)
        expected = compute_expected_sums(np.exp(-((matrix / width) ** 2)), queries, groups)
        np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-13)


@for_each_backend
@pytest.mark.parametrize("width", [2, 20])
@pytest.mark.parametrize("kind", POINT_KINDS)
def test_ill_conditioned_points(kind, width, backend, device):
    points = generate_points(kind, 301, width)
    rows = torch.arange(301)
    assert_sums_match(Space(points.to(device)), cdist(points.double(), points.double()), rows, rows % 3, backend)


@for_each_backend
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan", "precomputed"])
@pytest.mark.parametrize(("query_count", "group_count"), [(603, 1), (603, 9), (603, 150), (410, 4), (7, 4)])
def test_metrics_queries_and_groups(metric, query_count, group_count, backend, device):
    generator = torch.Generator().manual_seed(0)
    points = generate_points("plain", 603, 130).double()
    queries = torch.randperm(603, generator=generator)[:query_count]
    groups = (torch.rand(603, generator=generator).square() * group_count).long()  # of unequal sizes
    groups[groups == 2] = 1  # an empty group
    matrix = cdist(points, points, {"manhattan": "cityblock", "precomputed": "chebyshev"}.get(metric, metric))
    if metric == "precomputed":
        matrix += 0.01 * np.tril(matrix)
        points = torch.from_numpy(matrix)
    assert_sums_match(Space(points.to(device), metric), matrix, queries, groups, backend)


def test_narrow_manhattan_distances(device):
    points = generate_points("offset", 60, 3)
    rows = torch.arange(60)
    assert_sums_match(
        Space(points.to(device), "manhattan"), cdist(points, points, "cityblock"), rows, rows % 3, "torch"
    )


@pytest.mark.parametrize("width", [3, 20])
@pytest.mark.parametrize("kind", ["offset", "tight clusters", "duplicates"])
def test_cosine_sums_from_centroids(kind, width, device):
    points = generate_points(kind, 60, width)
    rows = torch.arange(60)
    groups = points[:, 0].unique(return_inverse=True)[1] if kind == "duplicates" else rows % 3
    space = Space(points.to(device), "cosine")
    expected = compute_expected_sums(cdist(space.points.cpu(), space.points.cpu(), "sqeuclidean") / 2, rows, groups)
    np.testing.assert_allclose(compute_actual_sums(space, rows, None, groups, "auto"), expected, rtol=1e-9)


@pytest.mark.parametrize("metric", ["euclidean", "correlation", "manhattan"])
def test_sparse_rows(metric, device):
    points = (generate_points("plain", 90, 60).double() - 1).relu()
    space = SparseSpace(csr.from_tensor(points).to(device), metric, ExecutionContext())
    matrix = cdist(points, points, "cityblock" if metric == "manhattan" else metric)
    assert_sums_match(space, matrix, torch.arange(90), torch.arange(90) % 4, "auto")


@for_each_backend
@pytest.mark.parametrize("scale", [2.0**-600, 2.0**600])
def test_extreme_scales(scale, backend):
    points = generate_points("plain", 140, 3).double()
    rows = torch.arange(140)
    assert_sums_match(Space(points * scale), cdist(points, points) * scale, rows, rows % 2, backend)


@for_each_backend
@pytest.mark.parametrize("exponent", [10, 60, 600, 800])
def test_tiny_gaussian_sums_keep_their_relative_precision(exponent, backend):
    """Their logarithm is a score. All pairs have the squared distance 2."""
    rows = torch.arange(20)
    term = Gaussian((2 / exponent) ** 0.5)
    actual = compute_actual_sums(Space(torch.eye(20)), rows, term, torch.zeros_like(rows), backend)
    np.testing.assert_allclose(actual, 19 * np.exp(-exponent), rtol=1e-9)


@for_each_backend
def test_custom_term_excludes_the_row_itself(backend, device):
    points = generate_points("plain", 50, 3).double()
    rows = torch.arange(50)
    groups = rows % 2
    space = Space(points.to(device))
    matrix = cdist(points, points) + np.eye(50)
    reciprocal_sums = compute_actual_sums(space, rows, torch.reciprocal, groups, backend)
    np.testing.assert_allclose(reciprocal_sums, compute_expected_sums(1 / matrix, rows, groups))
    counts = compute_actual_sums(space, rows, lambda distances: distances < 1.5, groups, backend)
    np.testing.assert_array_equal(counts, compute_expected_sums(matrix < 1.5, rows, groups))


@for_each_backend
@pytest.mark.parametrize("group_count", [1, 500])
def test_blocks_of_sums_fit_in_scratch_memory(group_count, backend, monkeypatch):
    scratch_bytes = 2**16
    monkeypatch.setitem(memory.SCRATCH_BYTES, "cpu", scratch_bytes)
    points = generate_points("plain", 2100, 2).double()
    points[600:, 1] = 0.3  # constant within some blocks of rows
    rows = torch.arange(2100)
    queries = rows if group_count == 1 else rows[::100]
    groups = rows % group_count
    expected = compute_expected_sums(cdist(points, points), queries, groups)

    def reduce_to_maximum(sums, part):
        assert sums.nbytes <= scratch_bytes
        np.testing.assert_allclose(sums, expected[part], rtol=1e-12)
        return sums.amax(1)

    actual = compute_row_sums(Space(points), queries, None, groups, ExecutionContext(backend), reduce_to_maximum)
    np.testing.assert_allclose(actual, expected.max(1))


def test_kernel_result_does_not_depend_on_the_thread_count():
    space = Space(generate_points("plain", 3000, 12))
    rows = torch.arange(3000)
    original_thread_count = torch.get_num_threads()
    results = []
    try:
        for thread_count in (1, 3):
            torch.set_num_threads(thread_count)
            results.append(compute_actual_sums(space, rows, None, rows % 5, "cpu"))
    finally:
        torch.set_num_threads(original_thread_count)
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("function_name", ["compute_sums", "compute_max_reduced_distance"])
def test_verification_accepts_a_correct_kernel_and_rejects_a_wrong_one(function_name, monkeypatch):
    monkeypatch.setattr(dispatch, "_needs_verification", lambda variant: True)
    points = generate_points("plain", 150, 12).double()
    rows = torch.arange(150)
    arguments = (Space(points), cdist(points, points), rows, rows % 2, "cpu")
    assert_sums_match(*arguments)
    function = getattr(cpu, function_name)
    monkeypatch.setattr(cpu, function_name, lambda *inputs: function(*inputs) * (1 + 1e-6))
    with pytest.raises(KernelMismatchError):
        assert_sums_match(*arguments)
