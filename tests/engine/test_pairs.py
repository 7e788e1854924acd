"""Every backend gives the stress and the correlations of SciPy's float64 distances."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from scipy.spatial.distance import pdist
from scipy.stats import rankdata

from tests.embedding import global_reference as reference
from tests.engine.spaces import POINT_KINDS, compute_expected_distances, generate_points
from torch_corrmetrics._engine import all_pairs, memory
from torch_corrmetrics._engine.all_pairs import (
    AllPairs,
    ConnectedPairs,
    PairStatistics,
    build_neighbor_graph,
    sources,
    tiles,
    torch_backend,
    verification,
)
from torch_corrmetrics._engine.all_pairs.bins import Bins
from torch_corrmetrics._engine.all_pairs.moments import Pivot
from torch_corrmetrics._engine.all_pairs.task import DistanceTask, PairTask
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.fallback import KernelMismatchError
from torch_corrmetrics._engine.neighbors import compute_pair_distances, search_neighbors
from torch_corrmetrics._engine.space import Space

TORCH_CONTEXT = ExecutionContext("torch")


@pytest.fixture
def always_use_bins(monkeypatch):
    monkeypatch.setattr(all_pairs, "MAX_PAIRS_TO_SORT", {})


@pytest.fixture(params=["torch", "cpu", "triton"])
def backend(request, device, always_use_bins, monkeypatch):
    if request.param == "triton":
        pytest.importorskip("triton")
        if device.type == "cpu" and torch.cuda.is_available():
            pytest.skip("Triton compiles for the GPU in this process")
        if device.type == "cpu":  # the interpreter would take a minute for the sample, whose kernel has its own tests
            monkeypatch.setattr(sources, "compute_pair_distances", compute_pair_distances_in_torch)
    monkeypatch.setattr(tiles, "_MAX_CPU_TILE_SIZE", 128)  # so that `n` rows take several tiles
    return request.param


@pytest.fixture
def n(backend, device):
    """The row count, which is small for Triton's slow interpreter."""
    if device.type == "cuda":
        return 701
    return 21 if backend == "triton" else 301


def compute_pair_distances_in_torch(space, rows, columns, context):
    return compute_pair_distances(space, rows, columns, TORCH_CONTEXT)


def get_kernel_backend(device):
    return "cpu" if device.type == "cpu" else "triton"


def create_connected_pairs(first, second, k, source_rows=None):
    neighbors, _ = search_neighbors(first, slice(0, first.n), k, None, TORCH_CONTEXT)
    return ConnectedPairs(first, second, build_neighbor_graph(first, neighbors, False, TORCH_CONTEXT), source_rows)


def compute_spearman(pairs, backend):
    return PairStatistics(pairs, ExecutionContext(backend), needs_ranks=True).spearman


def compute_moments(pairs, backend):
    return PairStatistics(pairs, ExecutionContext(backend), needs_ranks=False).moments


def assert_moments_match(moments, first, second, stress_tolerance=1e-7):
    assert moments.pair_count == len(first)
    assert moments.pearson == pytest.approx(reference.compute_correlation(first, second, "pearson"), abs=1e-8)
    for options in ((False, False), (True, True)):
        expected = reference.compute_stress(first, second, *options)
        assert moments.compute_stress(*options) == pytest.approx(expected, rel=stress_tolerance, abs=0)


def assert_statistics_match(pairs, first, second, backend):
    statistics = PairStatistics(pairs, ExecutionContext(backend), needs_ranks=True)
    assert statistics.spearman == pytest.approx(reference.compute_correlation(first, second), abs=2e-6)
    is_connected = np.isfinite(first)
    for moments in (statistics.moments, compute_moments(pairs, backend)):
        assert_moments_match(moments, first[is_connected], second[is_connected])


def assert_points_match(x_high, x_low, backend, device, metric="euclidean"):
    pairs = AllPairs(Space(x_high.to(device), metric), Space(x_low.to(device), metric))
    assert_statistics_match(
        pairs, reference.compute_distances(x_high, metric), reference.compute_distances(x_low, metric), backend
    )


@pytest.mark.parametrize("kind", POINT_KINDS)
def test_euclidean_statistics_equal_scipy(kind, n, backend, device):
    points = generate_points(kind, n, 12)
    assert_points_match(points, points[:, :2], backend, device)


@pytest.mark.parametrize(
    ("kind", "metric"), [("plain", "manhattan"), ("decimal ties", "manhattan"), ("half", "cosine")]
)
def test_other_metrics_equal_scipy(kind, metric, n, backend, device):
    points = generate_points(kind, n, 12)
    assert_points_match(points, points[:, :9], backend, device, metric)


@pytest.mark.parametrize(("kind", "factor"), [("plain", 1), ("plain", 3), ("tight clusters", 1), ("outlier", 3)])
def test_almost_perfect_embedding_has_no_cancellation(kind, factor, n, backend, device):
    points = generate_points(kind, n, 12).double()
    points[points == 1e9] = 1e3  # for a larger outlier, the rounding of its distances would exceed the noise
    assert_points_match(points, factor * points + 1e-4 * generate_points("plain", n, 12, seed=1), backend, device)


@pytest.mark.parametrize(
    ("kind", "expects_float32"),
    [
        ("plain", True),
        ("offset", True),
        ("tiny", True),
        ("two values", False),
        ("outlier", False),
        ("almost perfect", False),
    ],
)
def test_wide_rows_use_float32_only_if_no_score_changes(kind, expects_float32, monkeypatch):
    from torch_corrmetrics._engine.all_pairs import cpu_kernels

    x_high = generate_points(kind if kind in POINT_KINDS else "plain", 1700, 130)
    if kind == "two values":
        x_high = 0.7 * x_high.sign()
    x_low = 1.001 * x_high if kind == "almost perfect" else x_high[:, :6]
    float32_flags = set()
    reduce_rows = cpu_kernels.reduce_rows

    def record_precision(rows, start, stop, distance_sources, *arguments):
        float32_flags.add(len(distance_sources[0].float32_panels) > 0)
        reduce_rows(rows, start, stop, distance_sources, *arguments)

    monkeypatch.setattr(cpu_kernels, "reduce_rows", record_precision)
    moments = compute_moments(AllPairs(Space(x_high), Space(x_low)), "cpu")
    assert float32_flags == {expects_float32}
    assert_moments_match(moments, pdist(x_high.double()), pdist(x_low.double()), stress_tolerance=2e-8)


def test_almost_constant_distances_have_no_cancellation(backend, device):
    points = torch.eye(20).double() + 1e-7 * generate_points("plain", 20, 20)
    assert_points_match(points, points + 1e-7 * generate_points("plain", 20, 20, seed=1), backend, device)


def test_constant_distances_have_no_correlation(backend, device):
    pairs = AllPairs(Space(torch.eye(20).double().to(device) / 10), Space(generate_points("plain", 20, 2).to(device)))
    assert math.isnan(compute_spearman(pairs, backend))
    assert math.isnan(compute_moments(pairs, backend).pearson)


def test_orthogonal_rows_tie_under_cosine(n, backend, device):
    columns = torch.randint(30, (n, 3), generator=torch.Generator().manual_seed(0))
    x_high = torch.zeros(n, 30).scatter_(1, columns, generate_points("plain", n, 3))
    x_low = x_high.abs() @ generate_points("plain", 30, 2)
    actual = compute_spearman(AllPairs(Space(x_high.to(device), "cosine"), Space(x_low.to(device))), backend)
    expected = reference.compute_correlation(
        reference.compute_distances(x_high, "cosine"), reference.compute_distances(x_low)
    )
    assert actual == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize("precomputed_sides", [(0,), (1,), (0, 1)])
def test_precomputed_distances_in_several_blocks(precomputed_sides, n, backend, device, monkeypatch):
    monkeypatch.setitem(memory.SCRATCH_BYTES, device.type, 32 * n * (n // 3))
    x_high = generate_points("some duplicates", n, 5)
    inputs = [x_high, x_high[:, :2]]
    spaces = [Space(points.to(device)) for points in inputs]
    for side in precomputed_sides:
        matrix = torch.from_numpy(np.sqrt(compute_expected_distances(inputs[side])))
        spaces[side] = Space(torch.where(matrix > 0, matrix, -0.0).to(device), "precomputed")
    assert_statistics_match(AllPairs(*spaces), *map(reference.compute_distances, inputs), backend)


@pytest.mark.parametrize("has_source_subset", [False, True])
@pytest.mark.parametrize(("kind", "k"), [("plain", 1), ("tight clusters", 3), ("some duplicates", 4)])
def test_connected_pairs_equal_scipy(kind, k, has_source_subset, n, backend, device, monkeypatch):
    compute_shortest_paths = sources.compute_shortest_paths  # their backends have their own tests
    monkeypatch.setattr(
        sources, "compute_shortest_paths", lambda graph, rows, _: compute_shortest_paths(graph, rows, TORCH_CONTEXT)
    )
    points = generate_points(kind, n, 3)
    paths = reference.compute_geodesics(points, k)
    source_rows = None
    if has_source_subset:
        source_rows = torch.arange(0, n, 3, device=device)
        is_other = np.arange(n) % 3 > 0
        paths[is_other] = np.where(is_other, np.inf, paths.T[is_other])
    pairs = create_connected_pairs(Space(points.to(device)), Space(points[:, :2].to(device)), k, source_rows)
    assert_statistics_match(
        pairs, reference.get_upper_triangle(paths), reference.compute_distances(points[:, :2]), backend
    )


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize(("kind", "width"), [("decimal ties", 3), ("decimal ties", 12), ("ties", 12)])
def test_distance_matrix_equals_the_definition(kind, width, metric, n, backend, device):
    points = generate_points(kind, n, width)
    reduced_distances = compute_expected_distances(points, metric)
    actual = all_pairs.compute_distance_matrix(Space(points.to(device), metric), ExecutionContext(backend))
    expected = np.sqrt(reduced_distances) if metric == "euclidean" else reduced_distances
    np.testing.assert_array_equal(actual.cpu().numpy(), expected)


def test_bins_are_refined_if_the_sample_is_unrepresentative(n, backend, device, monkeypatch):
    monkeypatch.setattr(AllPairs, "sample_distances", lambda *_: [torch.linspace(100, 200, 999).double()] * 2)
    points = generate_points("decimal ties", n, 12)
    actual = compute_spearman(AllPairs(Space(points.to(device)), Space(points[:, :2].to(device))), backend)
    expected = reference.compute_correlation(
        reference.compute_distances(points), reference.compute_distances(points[:, :2])
    )
    assert actual == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize("kind", ["plain", "ties", "tight clusters", "outlier", "many clusters", "almost constant"])
def test_many_more_pairs_than_bins(kind, device, always_use_bins):
    n = 1500
    x_high = generate_points({"many clusters": "tight clusters", "almost constant": "plain"}.get(kind, kind), n, 12)
    x_low = x_high[:, :2].clone()
    if kind == "many clusters":  # thousands of narrow peaks, in an independent order in each space
        clusters = torch.arange(n) % 90
        noise = x_high % 1
        x_high, x_low = (1e4 * generate_points("plain", 90, 12, seed)[clusters].double() + noise for seed in (1, 2))
    if kind == "almost constant":
        x_high[3:] = 0
        x_low[4:] = 0
    first = reference.compute_distances(x_high)
    second = reference.compute_distances(x_low)
    expected = reference.compute_correlation(first, second)
    pairs = AllPairs(Space(x_high.to(device)), Space(x_low.to(device)))
    for backend in ("torch", get_kernel_backend(device)):
        assert compute_spearman(pairs, backend) == pytest.approx(expected, abs=2e-6)
        assert_moments_match(compute_moments(pairs, backend), first, second)


def test_near_duplicates_that_the_embedding_separates(device, always_use_bins):
    """Each of 14,000 narrow peaks has the same internal order, so the errors of their bins do not cancel."""
    points = generate_points("plain", 170, 9).double().repeat(8, 1)
    is_copy = torch.arange(1360)[:, None] >= 680
    x_high = torch.cat([points, 1e-4 * is_copy], 1)
    x_low = torch.cat([points[:, :2], 9 * is_copy], 1)
    assert_points_match(x_high, x_low, "auto", device)
    pairs = create_connected_pairs(Space(x_high.to(device)), Space(x_low.to(device)), 40)
    assert_statistics_match(
        pairs,
        reference.get_upper_triangle(reference.compute_geodesics(x_high, 40)),
        reference.compute_distances(x_low),
        "auto",
    )


@given(
    st.lists(st.tuples(st.floats(0, 1e300), st.integers(1, 50), st.integers(0, 3)), min_size=1, max_size=20), st.data()
)
def test_bins_rank_any_values(runs, data):
    bits = np.concatenate(
        [np.float64(abs(value)).view(np.int64) + step * np.arange(count) for value, count, step in runs]
    )
    values = torch.from_numpy(bits.view(np.float64))
    bins = Bins(values[: data.draw(st.integers(1, len(values)))], Space(values[:, None]))
    while True:
        leaves = bins.find_leaves(values)
        counts = leaves.bincount(minlength=len(bins))
        if not bins.refine(counts):
            break
    np.testing.assert_allclose(bins.compute_ranks(counts)[leaves], (rankdata(bits) - 0.5) / len(bits) - 0.5, atol=1e-7)


@pytest.mark.parametrize("world_size", [2, 3, 8])
def test_ranks_get_equal_pair_counts(world_size):
    n = 1000
    communicators = [SimpleNamespace(rank=rank, world_size=world_size) for rank in range(world_size)]
    shards = [torch.arange(n)[all_pairs.get_pair_shard(n, communicator)] for communicator in communicators]
    assert torch.equal(torch.cat(shards), torch.arange(n))
    assert max((n - 1 - rows).sum() for rows in shards) <= 1.02 / world_size * n * (n - 1) / 2


def test_samples_do_not_depend_on_free_memory(monkeypatch):
    """Otherwise ranks would fit different bins, and sum incompatible counts."""
    space = Space(generate_points("plain", 200, 3))
    pairs = create_connected_pairs(space, space, 5)
    context = ExecutionContext()

    def draw_samples():
        second_sample = torch.cat([pairs.sample_block(block, 999, context) for block in pairs.iterate_blocks(context)])
        return pairs.sample_distances(999, context)[0].tolist(), sorted(second_sample.tolist())

    expected = draw_samples()
    monkeypatch.setitem(memory.SCRATCH_BYTES, "cpu", 50_000)
    assert draw_samples() == expected


@pytest.mark.parametrize("output", ["moments", "counts", "ranks"])
@pytest.mark.parametrize("kind", ["plain", "decimal ties", "outlier", "tiny"])
def test_verification_accepts_a_correct_kernel_and_rejects_a_wrong_one(kind, output):
    from torch_corrmetrics._engine.all_pairs import cpu

    points = generate_points(kind, 200, 12)
    pairs = AllPairs(Space(points), Space(points[:, :9]))
    samples = pairs.sample_distances(999, TORCH_CONTEXT)
    sides = []
    for sample, space in zip(samples, pairs.spaces, strict=True):
        bins = Bins(sample, space)
        ranks = bins.compute_ranks(bins.find_leaves(sample).bincount(minlength=len(bins)))
        sides.append(DistanceTask.for_ranks(bins, ranks) if output == "ranks" else DistanceTask.for_counts(bins))
    task = PairTask(tuple(sides), Pivot.from_sample(*samples))
    block = next(pairs.iterate_blocks(TORCH_CONTEXT))
    verification.verify_reduction(cpu, block, task, TORCH_CONTEXT)

    def reduce_pairs_wrongly(*arguments):
        sums, counts = torch_backend.reduce_pairs(*arguments)
        if output == "counts":
            return sums, [counts[0], counts[1].flip(0)]
        sums[0 if output == "ranks" else 3] *= 1.1
        return sums, counts

    with pytest.raises(KernelMismatchError):
        verification.verify_reduction(SimpleNamespace(reduce_pairs=reduce_pairs_wrongly), block, task, TORCH_CONTEXT)


def test_verification_rejects_a_matrix_with_a_wrong_last_bit():
    points = generate_points("plain", 50, 12)
    matrix = torch.from_numpy(compute_expected_distances(points))
    verification.verify_matrix(Space(points), matrix)
    with pytest.raises(KernelMismatchError):
        verification.verify_matrix(Space(points), matrix.nextafter(2 * matrix))
