"""Every backend returns the neighbors and ranks of a float64 sort."""

import signal
import sys
import time
from fractions import Fraction
from unittest import mock

import numba
import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

from tests.engine.spaces import POINT_KINDS, compute_expected_distances, generate_points, sort_neighbors
from tests.processes import run_python
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.cpu_tiles import TileBounds
from torch_corrmetrics._engine.neighbors import (
    approximate_distances,
    compute_all_ranks,
    compute_pair_distances,
    estimates,
    numpy_backend,
    search_neighbors,
    torch_backend,
)
from torch_corrmetrics._engine.neighbors.cpu import int16_distances, tile_scan
from torch_corrmetrics._engine.space import Space

CPU_BACKENDS = ("torch", "numpy", "cpu")


@pytest.fixture(params=[*CPU_BACKENDS, "keops", "triton"])
def backend(request, device):
    if request.param == "numpy" and device.type != "cpu":
        pytest.skip("the NumPy backend takes CPU tensors only")
    if request.param == "keops":
        pytest.importorskip("pykeops")
    if request.param == "triton":
        pytest.importorskip("triton")
        if device.type == "cpu" and torch.cuda.is_available():
            pytest.skip("Triton compiles for the GPU in this process")
    return request.param


@pytest.fixture(params=["narrow", "wide"])
def width(request, backend, device):
    """Return a width for the tree, or one for the scan. The time of Triton's interpreter grows with the width."""
    if request.param == "narrow":
        return 2
    return 17 if backend == "triton" and device.type == "cpu" else 50


@pytest.fixture(autouse=True, scope="module")
def split_small_searches():
    """Make small inputs use several tasks and blocks, and the symmetric scan."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tile_scan, "_MIN_TASK_COST", 0)
        patch.setattr(numpy_backend, "_MIN_FLOAT32_COORDINATES", 2**20)
        patch.setattr(numpy_backend, "_CANDIDATES_PER_BATCH", 2**14)
        yield


def get_test_size(backend, device):
    """Return the number of points, and the rows to check. Triton's interpreter is slow."""
    if device.type == "cuda":
        return 6001, slice(1000, 1300)
    return (150, slice(70, 76)) if backend == "triton" else (1301, slice(1000, 1100))


def search_with(backend, space, rows, k, targets=None):
    if backend != "numpy":
        return search_neighbors(space, rows, k, targets, ExecutionContext(backend))
    # No option selects this backend, and whether "auto" does depends on the kernel cache.
    queries = torch.arange(len(space.points))[rows].contiguous()
    targets = queries.new_empty(len(queries), 0) if targets is None else targets
    return numpy_backend.search_neighbors(space, queries, k, targets, ExecutionContext())


def assert_equals_sort(x, rows, k, target_count, backend, metric="euclidean"):
    order, expected_ranks = sort_neighbors(compute_expected_distances(x, metric, rows), rows)
    generator = torch.Generator().manual_seed(0)
    # Cubing makes some targets near and others distant.
    positions = (torch.rand(len(order), target_count, generator=generator) ** 3 * order.shape[1]).long()
    targets = order.gather(1, positions)
    neighbors, ranks = search_with(backend, Space(x, metric), rows, k, targets.to(x.device))
    assert neighbors.device == ranks.device == x.device
    assert torch.equal(neighbors.cpu(), order[:, :k])
    assert torch.equal(ranks.cpu(), expected_ranks.gather(1, targets))


@pytest.mark.parametrize("kind", POINT_KINDS)
def test_equals_a_float64_sort(kind, width, backend, device):
    n, rows = get_test_size(backend, device)
    assert_equals_sort(generate_points(kind, n, width).to(device), rows, 10, 10, backend)


@pytest.mark.parametrize("kind", ["plain", "ties", "decimal ties", "tight clusters"])
def test_manhattan(kind, width, backend, device):
    n, rows = get_test_size(backend, device)
    assert_equals_sort(generate_points(kind, n, width).to(device), rows, 10, 10, backend, "manhattan")


@pytest.mark.parametrize(("k", "target_count"), [(1, 0), (0, 1), (40, 40), (148, 20)])
def test_any_k(k, target_count, width, backend, device):
    n, rows = get_test_size(backend, device)
    assert_equals_sort(generate_points("some duplicates", n, width).to(device), rows, k, target_count, backend)


@pytest.mark.parametrize("width", [1, 3, 4, 5, 300])
@pytest.mark.parametrize("kind", ["plain", "decimal ties"])
def test_any_width(kind, width, backend, device):
    if backend == "keops" and width != 300:
        pytest.skip("each width takes seconds to compile, and only wide rows use different code")
    n, rows = get_test_size(backend, device)
    assert_equals_sort(generate_points(kind, n, width).to(device), rows, 5, 5, backend)


def test_fewer_points_than_a_tile(width, backend, device):
    assert_equals_sort(generate_points("plain", 5, width).to(device), slice(0, 5), 4, 3, backend)


@pytest.mark.parametrize("kind", ["plain", "ties"])
def test_queries_that_are_not_references(kind, width, backend, device):
    n, _ = get_test_size(backend, device)
    x = generate_points(kind, n, width)
    rows = slice(n - 7, n)
    order = torch.from_numpy(compute_expected_distances(x, rows=rows)[:, : n - 7].argsort(axis=1, kind="stable"))
    space = Space(x.to(device), reference_count=n - 7)
    neighbors, ranks = search_with(backend, space, rows, 3, order[:, [0, 40]].to(device))
    assert neighbors.tolist() == order[:, :3].tolist()
    assert ranks.tolist() == [[1, 41]] * 7


def test_repeated_queries_in_any_order(width, backend, device):
    n, _ = get_test_size(backend, device)
    x = generate_points("some duplicates", n, width)
    rows = torch.tensor([n - 1, 3, 77, 3, 40])
    order, expected_ranks = sort_neighbors(compute_expected_distances(x, rows=rows), rows)
    targets = order[:, [0, 9, 100]]
    neighbors, ranks = search_with(backend, Space(x.to(device)), rows.to(device), 5, targets.to(device))
    assert torch.equal(neighbors.cpu(), order[:, :5])
    assert torch.equal(ranks.cpu(), expected_ranks.gather(1, targets))


def test_cosine_preserves_exact_ties(width, backend, device):
    """Most pairs of these sparse counts are orthogonal. Python's fractions order them without rounding."""
    n, rows = get_test_size(backend, device)
    n = max(n, 400)
    rows = slice(rows.start, rows.start + 4)
    generator = torch.Generator().manual_seed(0)
    x = torch.zeros(n, width, dtype=torch.int64)
    x.scatter_(1, torch.randint(width, (n, 2), generator=generator), torch.randint(1, 6, (n, 2), generator=generator))
    squared_norms = x.square().sum(1).tolist()
    orders = []
    for query, products in enumerate((x[rows] @ x.T).tolist(), rows.start):
        sort_keys = [(-Fraction(products[j] ** 2, squared_norms[j]), j) for j in range(n) if j != query]
        orders.append([j for _, j in sorted(sort_keys)])
    order = torch.tensor(orders)
    positions = torch.tensor([3, 20, n // 4, n // 2, n - 2])
    neighbors, ranks = search_with(backend, Space(x.to(device), "cosine"), rows, 10, order[:, positions].to(device))
    assert neighbors.tolist() == order[:, :10].tolist()
    assert ranks.tolist() == [(positions + 1).tolist()] * 4


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@given(st.sampled_from(POINT_KINDS), st.integers(3, 300), st.integers(1, 12), st.integers(0, 2**16), st.data())
def test_random_shapes(backend, kind, n, width, seed, data):
    k = data.draw(st.integers(1, n - 1))
    target_count = data.draw(st.just(0) | st.integers(0, n - 1))
    assert_equals_sort(generate_points(kind, n, width, seed), slice(0, n), k, target_count, backend)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize(("metric", "width"), [("euclidean", 3), ("manhattan", 2), ("euclidean", 9)])
@pytest.mark.parametrize("kind", POINT_KINDS)
def test_neighbors_without_targets(kind, metric, width, backend):
    assert_equals_sort(generate_points(kind, 400, width), slice(0, 400), 4, 0, backend, metric)


@pytest.mark.parametrize("backend", ["torch", "auto"])
@pytest.mark.parametrize("kind", ["plain", "decimal ties", "duplicates", "tiny"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_precomputed_distances(dtype, kind, backend, device):
    distances = torch.from_numpy(compute_expected_distances(generate_points(kind, 300, 5))).to(dtype)
    order, expected_ranks = sort_neighbors(distances.numpy())
    targets = order[:, [0, 7, 150, 298]]
    space = Space(distances.to(device), "precomputed")
    neighbors, ranks = search_with(backend, space, slice(0, 300), 5, targets.to(device))
    assert torch.equal(neighbors.cpu(), order[:, :5])
    assert torch.equal(ranks.cpu(), expected_ranks.gather(1, targets))


@pytest.mark.parametrize("factor", [2.0**-600, 2.0**600])
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_squares_beyond_the_range_of_float64(backend, factor):
    x = generate_points("plain", 60, 7).double()
    expected, _ = sort_neighbors(compute_expected_distances(x))
    actual, _ = search_with(backend, Space(x * factor), slice(0, 60), 5)
    assert torch.equal(actual, expected[:, :5])


@pytest.mark.parametrize("backend", ["torch", "cpu"])
@pytest.mark.parametrize("width", [300, 515])
def test_distances_are_summed_from_left_to_right(width, backend, device):
    x = generate_points("decimal ties", 40, width)
    indices = torch.arange(40, device=device)
    actual = compute_pair_distances(Space(x.to(device)), indices, indices.repeat(40, 1), ExecutionContext(backend))
    assert torch.equal(actual.cpu(), torch.from_numpy(compute_expected_distances(x)))


def test_distance_of_a_single_pair(device):
    x = generate_points("decimal ties", 2, 300)
    indices = torch.arange(2, device=device)
    actual = compute_pair_distances(Space(x.to(device)), indices[:1], indices[None, 1:], ExecutionContext("torch"))
    assert actual.item() == compute_expected_distances(x)[0, 1]


@pytest.mark.parametrize("backend", ["torch", "cpu"])
@pytest.mark.parametrize("kind", POINT_KINDS)
@pytest.mark.parametrize(("metric", "width"), [("euclidean", 2), ("euclidean", 140), ("manhattan", 9)])
def test_all_ranks_with_ties_that_start_anywhere(kind, metric, width, backend, device):
    n = 333
    x = generate_points(kind, n, width)
    random = np.random.default_rng(0)
    rows = random.permutation(n)[:101]
    tie_starts = random.choice([0, 1, 100, n - 1], size=len(rows))
    columns = random.permutation(n)
    distances = compute_expected_distances(x, metric, rows)
    distances[np.arange(len(rows)), rows] = -1
    expected = np.empty(distances.shape, int)
    expected[:, columns] = np.lexsort(((np.arange(n) - tie_starts[:, None]) % n, distances)).argsort(1)
    arguments = [torch.from_numpy(values).to(device) for values in (rows, tie_starts, columns)]
    actual = compute_all_ranks(Space(x.to(device), metric), *arguments, ExecutionContext(backend))
    np.testing.assert_array_equal(actual.cpu(), expected)


def test_extremes_of_many_rows():
    x = generate_points("plain", 5001, 3)
    x[-1, 0] = 9
    x[70, 1] = -9
    space = Space(x)
    assert space.column_minima.tolist() == x.amin(0).tolist()
    assert space.column_maxima.tolist() == x.amax(0).tolist()


# The NumPy backend


@pytest.mark.parametrize("kind", ["plain", "offset", "outlier", "tight clusters", "some duplicates"])
@pytest.mark.parametrize(("width", "target_count"), [(2, 0), (2, 10), (50, 10)])
def test_numpy_backend_does_not_sort_rows_without_many_ties(kind, width, target_count, monkeypatch):
    monkeypatch.delattr(torch_backend, "search_neighbors")
    rows = slice(0, 200)  # from the outlier itself, all distances nearly tie
    assert_equals_sort(generate_points(kind, 1301, width), rows, 10, target_count, "numpy")


def test_numpy_backend_in_many_blocks(monkeypatch):
    monkeypatch.setattr(numpy_backend, "_PAIRS_PER_BLOCK", 2**14)
    assert_equals_sort(generate_points("some duplicates", 700, 300), slice(0, 700), 10, 10, "numpy")


def test_many_duplicates_are_estimated_as_a_brute_force_search():
    x = generate_points("plain", 20_000, 2)
    plain_seconds, _ = estimates.estimate_search(Space(x), len(x), 10, 0)
    duplicate_seconds, _ = estimates.estimate_search(Space(x[torch.arange(len(x)) % 20]), len(x), 10, 0)
    assert duplicate_seconds > 3 * plain_seconds


def test_numpy_backend_allocates_no_distance_matrix(monkeypatch):
    monkeypatch.setattr(numpy_backend, "_CANDIDATES_PER_BATCH", 2**30)
    n = 4000
    x = generate_points("plain", n, 8)
    original = approximate_distances.compute_float32_rows
    # The memory of a search is a fixed multiple of its largest block of distances.
    with mock.patch.object(approximate_distances, "compute_float32_rows", wraps=original) as compute_rows:
        neighbors, _ = search_with("numpy", Space(x), slice(0, n), 1)
    assert max(len(call.args[1]) for call in compute_rows.call_args_list) < n / 4
    expected, _ = sort_neighbors(compute_expected_distances(x, rows=slice(n - 9, n)), slice(n - 9, n))
    assert torch.equal(neighbors[-9:], expected[:, :1])


# The numba backend


@pytest.mark.parametrize("target_count", [90, 600])
@pytest.mark.parametrize("kind", POINT_KINDS)
def test_many_targets_on_the_cpu(kind, target_count):
    assert_equals_sort(generate_points(kind, 4500, 10), slice(1000, 1040), 3, target_count, "cpu")


def test_wide_rows_on_the_cpu():
    assert_equals_sort(generate_points("some duplicates", 300, 520), slice(0, 300), 3, 40, "cpu")


def test_all_rows_out_of_order_on_the_cpu():
    assert_equals_sort(generate_points("plain", 300, 9), torch.arange(300).roll(7), 3, 2, "cpu")


@pytest.mark.parametrize(
    ("metric", "k", "target_count"), [("euclidean", 10, 10), ("euclidean", 70, 20), ("manhattan", 1, 2)]
)
@pytest.mark.parametrize("kind", POINT_KINDS)
def test_symmetric_scan_on_the_cpu(kind, metric, k, target_count):
    assert_equals_sort(generate_points(kind, 601, 11), slice(0, 601), k, target_count, "cpu", metric)


def test_distant_targets_skip_int16():
    space = Space(generate_points("plain", 4000, 64))
    if not int16_distances.supports_space(space):
        pytest.skip("this CPU has no int16 products")
    queries = torch.arange(4000)
    near_targets, _ = search_with("cpu", space, queries, 10)
    distant_targets = (queries[:, None] + torch.arange(1, 41)) % 4000
    assert tile_scan.select_precisions(space, queries, near_targets)[0] == "int16"
    assert tile_scan.select_precisions(space, queries, distant_targets)[0] == "float32"


@numba.njit
def fill_square_tile(tile, points):
    int16_distances.fill_int16_tile(tile, points, points, TileBounds(0, len(tile), 0, len(tile)))


@pytest.mark.parametrize("width", [9, 129, 1000])
@pytest.mark.parametrize("kind", [*POINT_KINDS, "signs", "spikes", "heavy tails"])
def test_int16_distances_are_within_their_error_bound(kind, width):
    x = generate_points(kind, 64, width)
    space = Space(x)
    points, quantization_error = int16_distances.quantize_points(space, torch.arange(64))
    actual = torch.empty(64, 64)
    fill_square_tile(actual.numpy(), points)
    expected = torch.from_numpy(compute_expected_distances(x)) * space.scale**2
    error_bound = int16_distances.bound_distance_error(quantization_error, quantization_error, width)
    max_errors = 0 if int16_distances.is_quantization_exact(space) else error_bound.compute_error(expected)
    assert ((actual - expected).abs() <= max_errors).all()
    assert kind != "plain" or (max_errors / expected).median() < 1e-3


def test_kernels_without_avx(monkeypatch):
    """These are the code paths of CPUs that are not x86."""
    monkeypatch.setenv("NUMBA_ENABLE_AVX", "0")
    script = """
import torch
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.neighbors import search_neighbors
from torch_corrmetrics._engine.runtime import simd
from torch_corrmetrics._engine.space import Space
space = Space(torch.randn(700, 20, generator=torch.Generator().manual_seed(0)))
targets = (torch.arange(700)[:, None] + torch.arange(1, 21)) % 700
actual, expected = (search_neighbors(space, slice(0, 700), 5, targets, ExecutionContext(b)) for b in ("cpu", "torch"))
print(simd.HAS_AVX2, *map(torch.equal, actual, expected))
"""
    assert run_python("-c", script) == "False True True\n"


class JobTimeoutError(Exception):
    pass


@pytest.mark.skipif(sys.platform == "win32", reason="needs `signal.setitimer`")
@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("width", [4, 30])
def test_a_signal_handler_stops_the_search(width, backend):
    def raise_timeout(signal_number, frame):
        raise JobTimeoutError

    n = 300_000  # the whole search would take at least 10 s of CPU time
    x = generate_points("plain", n, width)
    targets = (torch.arange(n)[:, None] + torch.arange(1, 4)) % n
    search_with(backend, Space(x[:3000]), slice(0, 3000), 1, targets[:3000] % 3000)  # compiles the kernels
    previous_handler = signal.signal(signal.SIGVTALRM, raise_timeout)
    start_time = time.process_time()
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.3)
    try:
        with pytest.raises(JobTimeoutError):
            search_with(backend, Space(x), slice(0, n), 1, targets)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous_handler)
    assert time.process_time() - start_time < 0.3 + torch.get_num_threads()


# Triton and KeOps


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_gpu_queries_that_overflow_use_the_next_stage(backend, device):
    assert_equals_sort(generate_points("tight clusters", 900, 20).to(device), slice(3, 6), 2, 2, backend)


def test_keops_loads_and_compiles_without_output():
    pytest.importorskip("pykeops")
    script = (
        "from torch_corrmetrics.functional import nearest_neighbors\n"
        "print(nearest_neighbors([[0, 0], [1, 0], [3, 1]], 1, backend='keops').indices.tolist())"
    )
    assert run_python("-c", script) == "[[1], [0], [1]]\n"
