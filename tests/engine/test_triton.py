"""The Triton kernels against float64 references: on a GPU if there is one, else in Triton's interpreter."""

import math
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("triton")

from tests.engine.spaces import compute_expected_distances, generate_points, sort_neighbors
from torch_corrmetrics._engine import dispatch, fallback, soft_maps, triton_tiles
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.neighbors import search_neighbors, triton as triton_search
from torch_corrmetrics._engine.neighbors.triton import box_search, precisions, tile_search
from torch_corrmetrics._engine.row_sums import (
    Gaussian,
    compute_max_distance,
    compute_row_sums,
    triton as triton_row_sums,
)
from torch_corrmetrics._engine.runtime import triton_runtime
from torch_corrmetrics._engine.soft_maps import triton as triton_soft_maps
from torch_corrmetrics._engine.space import Space

TRITON = ExecutionContext("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy reports inf − inf


@pytest.fixture
def device(device):
    if device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton compiles for the GPU in this process")
    return device


@pytest.fixture
def is_gpu(device):
    """The interpreter is slow, so it gets small inputs."""
    return device.type == "cuda"


def create_generator():
    return torch.Generator().manual_seed(0)


# Search


def check_search(points, queries, k, target_ranks, device, context=TRITON, metric="euclidean"):
    order, _ = sort_neighbors(compute_expected_distances(points, metric, queries), queries)
    targets = order[:, [rank - 1 for rank in target_ranks]]
    space = Space(points.to(device), metric)
    neighbors, ranks = search_neighbors(space, queries.to(device), k, targets.to(device), context)
    assert neighbors.tolist() == order[:, :k].tolist()
    assert ranks.tolist() == [target_ranks] * len(queries)


@pytest.mark.parametrize("kind", ["tight clusters", "large integers"])
@pytest.mark.parametrize("precision", [precisions.use_float64_products, precisions.use_float64_differences])
def test_later_precisions_alone(precision, kind, device, is_gpu, monkeypatch):
    monkeypatch.setattr(triton_search, "select_precisions", lambda space: [precision])
    n, query_count = (6001, 300) if is_gpu else (70, 2)
    check_search(generate_points(kind, n, 20), torch.arange(query_count), 4, [1, 7, n // 3], device)


# Row sums


def compute_expected_sums(distances, queries, groups, term):
    terms = distances.clone() if term is None else torch.exp(-((distances / term.width) ** 2))
    return terms.fill_diagonal_(0)[queries] @ torch.nn.functional.one_hot(groups).double()


def check_row_sums(points, groups, device, metric="euclidean", query_count=None):
    """Every single sum is within 1e-6, and the largest distance is exact."""
    space = Space(points.to(device), metric)
    reduced_distances = torch.from_numpy(compute_expected_distances(space.points, metric))
    distances = reduced_distances.sqrt() if metric == "euclidean" else reduced_distances * space.unit
    assert compute_max_distance(space, TRITON) == pytest.approx(float(distances.max()), rel=1e-14, abs=0)
    queries = torch.randperm(len(points), generator=create_generator())[:query_count]
    for term in (None, Gaussian(float(distances.max()) / 2), Gaussian(float(distances.max()) / 10)):
        actual = compute_row_sums(space, queries.to(device), term, groups.to(device), TRITON).cpu()
        torch.testing.assert_close(actual, compute_expected_sums(distances, queries, groups, term), rtol=1e-6, atol=0)


@pytest.mark.parametrize("kind", ["plain", "offset", "decimal ties", "duplicates", "tight clusters", "outlier", "tiny"])
def test_row_sums_of_generate_points(kind, device, is_gpu):
    n = 1501 if is_gpu else 50
    check_row_sums(generate_points(kind, n, 20), torch.arange(n) % 3, device)


@pytest.mark.parametrize(("metric", "width"), [("euclidean", 2), ("euclidean", 200), ("cosine", 20), ("manhattan", 9)])
def test_row_sums_of_some_queries_and_unequal_groups(metric, width, device, is_gpu):
    n = 1501 if is_gpu else 90
    groups = torch.zeros(n, dtype=torch.int64)
    groups[[7, 11, 60]] = torch.tensor([3, 3, 1])  # group 2 is empty
    points = generate_points("plain", n, width)
    points[11] = points[7]
    if metric == "euclidean" and width > 2 and not is_gpu:
        groups.clamp_(max=1)
    check_row_sums(points, groups, device, metric, query_count=n // 2)


def record_exact_row_counts(monkeypatch):
    """Return a list that collects the number of rows of each float64 launch."""
    row_counts = []
    launch_reduction = triton_row_sums._launch_reduction

    def launch_and_record(operands, reduction, rows, *arguments):
        if operands.high.dtype == torch.float64:
            row_counts.append(len(rows))
        return launch_reduction(operands, reduction, rows, *arguments)

    monkeypatch.setattr(triton_row_sums, "_launch_reduction", launch_and_record)
    return row_counts


def test_only_inaccurate_row_sums_are_recomputed(device, monkeypatch):
    monkeypatch.setattr(triton_row_sums, "PROBED_ROW_COUNT", 4)
    points = generate_points("plain", 100, 20)
    points[:10] = points[0] + 1e-4 * points[:10]
    groups = (torch.arange(100) < 10).long()
    exact_row_counts = record_exact_row_counts(monkeypatch)
    actual = compute_row_sums(
        Space(points.to(device)), torch.arange(100, device=device), None, groups.to(device), TRITON
    )
    expected = compute_expected_sums(
        torch.from_numpy(compute_expected_distances(points)).sqrt(), torch.arange(100), groups, None
    )
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-6, atol=0)
    assert exact_row_counts == [4, 10]


def test_biased_row_sums_are_recomputed(device, monkeypatch):
    prepare_products = triton_tiles.prepare_products

    def prepare_with_bias(space, method, dtype, scale, order=None):
        return prepare_products(space, method, dtype, scale * (1 + 3e-6), order)

    monkeypatch.setattr(triton_tiles, "prepare_products", prepare_with_bias)
    points = generate_points("plain", 50, 20)
    rows = torch.arange(50)
    actual = compute_row_sums(Space(points.to(device)), rows.to(device), None, (rows % 2).to(device), TRITON)
    expected = compute_expected_sums(torch.from_numpy(compute_expected_distances(points)).sqrt(), rows, rows % 2, None)
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-12, atol=0)


def test_row_sums_in_blocks(device, monkeypatch):
    monkeypatch.setattr(triton_row_sums, "_get_block_size", lambda space: 30)
    check_row_sums(generate_points("plain", 50, 10), torch.arange(50) % 2, device)


# Soft maps


def create_soft_map_inputs(n_a, n_b, row_count, pair_count=2):
    """Return the rows of B, distances up to 1 of which some are inf, and the rows of those."""
    generator = create_generator()
    distances = torch.rand(pair_count, n_a, n_a, generator=generator)
    distances[:, :, 5] = math.inf
    rows_a = torch.randint(n_a, (pair_count, row_count), generator=generator)
    rows_b = torch.randint(n_b, (1, row_count), generator=generator).expand(pair_count, -1)
    return rows_b, distances, rows_a


def compute_expected_soft_sums(weights, rows_b, distances, rows_a):
    weights = weights.expand(len(rows_b), -1, -1).take_along_dim(rows_b[..., None], 1).double().clamp(min=0)
    distances = distances.expand(len(rows_a), -1, -1).take_along_dim(rows_a[..., None], 1).double()
    terms = [weights * distances.nan_to_num(posinf=0), weights, weights * distances.isinf()]
    return torch.stack(terms).sum(3)


def sum_feature_rows(feat_a, feat_b, inputs, tau, device, context=TRITON):
    tensors = [tensor.to(device) for tensor in (feat_a, feat_b, *inputs)]
    scale = torch.ones(1, 1, dtype=torch.float64, device=device)
    return soft_maps.sum_feature_rows(*tensors, context, tau=tau, scale=scale, averaged_row_count=5000).cpu()


def compute_softmax(feat_a, feat_b, tau):
    unit_a, unit_b = (features.double() / features.double().norm(dim=2, keepdim=True) for features in (feat_a, feat_b))
    return (unit_b @ unit_a.mT / tau).softmax(2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bool])
def test_soft_matrix_sums(dtype, device, is_gpu):
    n_a, row_count = (1100, 300) if is_gpu else (40, 4)
    inputs = create_soft_map_inputs(n_a, 30, row_count)
    matrices = (torch.rand(1, n_a, 30, generator=create_generator()) - 0.1).clamp(max=0.5).to(dtype).mT
    actual = soft_maps.sum_matrix_rows(matrices.to(device), *(tensor.to(device) for tensor in inputs), TRITON)
    torch.testing.assert_close(actual.cpu(), compute_expected_soft_sums(matrices, *inputs), rtol=1e-12, atol=0)


@pytest.mark.parametrize("tau", [1.0, 0.05, 0.01, 1e-5])
@pytest.mark.parametrize("kind", ["plain", "offset", "duplicates", "heavy tails"])
def test_soft_feature_sums(kind, tau, device, is_gpu):
    n_a, row_count, width = (1100, 300, 200) if is_gpu else (70, 9, 20)
    inputs = create_soft_map_inputs(n_a, 30, row_count)
    features = generate_points(kind, 2 * n_a + 30, width).float()
    feat_a = features[30:].view(2, n_a, width)
    feat_b = features[None, :30]
    expected = compute_expected_soft_sums(compute_softmax(feat_a, feat_b, tau), *inputs)
    actual = sum_feature_rows(feat_a, feat_b, inputs, tau, device)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)  # even for each single row


@pytest.mark.parametrize("tau", [0.07, 0.01])
def test_feature_without_direction_gives_nan(tau, device):
    inputs = create_soft_map_inputs(20, 30, 9)
    feat_a = generate_points("plain", 40, 200).view(2, 20, 200)
    feat_a[1, 3] = 0
    sums = sum_feature_rows(feat_a, generate_points("plain", 30, 200)[None], inputs, tau, device)
    assert sums[:, 0].isfinite().all()
    assert sums[0, 1].isnan().all()


class OperationCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **(kwargs or {}))


def test_soft_sums_take_as_many_operations_for_any_batch_size(device):
    operation_counts = []
    for pair_count in (2, 2, 5):  # the first call also checks the kernel
        inputs = create_soft_map_inputs(20, 20, 9, pair_count)
        features = generate_points("plain", 20 * pair_count, 20).view(pair_count, 20, 20)
        with OperationCounter() as counter:
            sum_feature_rows(features, features, inputs, 0.07, device)
        operation_counts.append(counter.count)
    assert operation_counts[1] == operation_counts[2] > 0


# The first-use check


@pytest.fixture
def fallback_warnings(device, monkeypatch):
    """Make `"auto"` choose Triton for every job on `device`, forget earlier checks, and collect the warnings."""
    select_backends = dispatch.select_backends

    def select_triton(operation, device, estimates, baseline_seconds):
        variants = [estimate.variant for estimate in estimates if estimate.backend == "triton"] or [None]
        return select_backends(operation, device, [dispatch.KernelEstimate("triton", 0, 0, variants[0])], math.inf)

    monkeypatch.setitem(dispatch.DEVICE_TYPES, "triton", device.type)
    monkeypatch.setattr(dispatch, "select_backends", select_triton)
    monkeypatch.setattr(dispatch, "_verified_variants", set())
    monkeypatch.setattr(fallback, "failed_variants", set())
    monkeypatch.setattr(triton_runtime, "verified_variants", set())
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "Using a slower way")
        yield records


def corrupt_kernel(monkeypatch, module, kernel_name, output_name, corrupt_output, should_corrupt=lambda _: True):
    """Apply `corrupt_output` to one argument of a kernel after each launch."""
    kernel = getattr(module, kernel_name)

    class CorruptKernel:
        def __getitem__(self, grid):
            def launch(**arguments):
                kernel[grid](**arguments)
                if should_corrupt(arguments):
                    corrupt_output(arguments[output_name])

            return launch

    monkeypatch.setattr(module, kernel_name, CorruptKernel())


def check_one_mismatch(fallback_warnings):
    assert len(fallback_warnings) == 1
    assert "KernelMismatchError" in str(fallback_warnings[0].message)


@pytest.mark.parametrize("width", [2, 20])
def test_wrong_ranks_fall_back(width, device, fallback_warnings, monkeypatch):
    corrupt_kernel(monkeypatch, box_search, "_count_preceding", "counts_ptr", lambda counts: counts.add_(1))
    corrupt_kernel(monkeypatch, tile_search.rank_counts, "count_and_list", "counts_ptr", lambda counts: counts.add_(1))
    check_search(generate_points("plain", 64, width), torch.arange(2), 2, [5], device, ExecutionContext())
    check_one_mismatch(fallback_warnings)


def test_wrong_stage_that_first_runs_in_a_later_job_falls_back(device, fallback_warnings, monkeypatch):
    """Integers take another kernel than floats of the same width and dtype."""

    def is_integer_kernel(arguments):
        return arguments["IS_EXACT"] and arguments["operands"].high.dtype == torch.float16

    kernels = tile_search.rank_counts
    corrupt_kernel(
        monkeypatch, kernels, "count_and_list", "counts_ptr", lambda counts: counts.add_(1), is_integer_kernel
    )
    check_search(generate_points("plain", 64, 20), torch.arange(2), 2, [5], device, ExecutionContext())
    assert not fallback_warnings
    check_search(generate_points("ties", 64, 20).float(), torch.arange(2), 2, [5], device, ExecutionContext())
    check_one_mismatch(fallback_warnings)


@pytest.mark.parametrize(("failing_count", "expected_call_count"), [(1, 2), (4, 4)])
def test_failing_stage_falls_back_to_the_next(
    failing_count, expected_call_count, device, fallback_warnings, monkeypatch
):
    """After the last stage comes the next backend."""
    search_tiles = tile_search.search_tiles
    calls = []

    def search_or_fail(*arguments):
        calls.append(arguments)
        if len(calls) <= failing_count:
            raise RuntimeError("out of shared memory")
        return search_tiles(*arguments)

    monkeypatch.setattr(tile_search, "search_tiles", search_or_fail)
    check_search(generate_points("plain", 64, 20), torch.arange(2), 2, [5], device, ExecutionContext())
    assert len(calls) == expected_call_count
    assert len(fallback_warnings) == 1


@pytest.mark.parametrize("corrupt_dtype", [torch.float16, torch.float64])
def test_wrong_row_sums_fall_back(corrupt_dtype, device, fallback_warnings, monkeypatch):
    def has_dtype(arguments):
        return arguments["operands"].high.dtype == corrupt_dtype

    corrupt_kernel(monkeypatch, triton_row_sums, "_reduce_rows", "results_ptr", lambda sums: sums.mul_(1.01), has_dtype)
    points = generate_points("plain", 50, 20)
    rows = torch.arange(50)
    space = Space(points.to(device))
    actual = compute_row_sums(space, rows.to(device), None, (rows % 2).to(device), ExecutionContext())
    expected = compute_expected_sums(torch.from_numpy(compute_expected_distances(points)).sqrt(), rows, rows % 2, None)
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-9, atol=0)
    check_one_mismatch(fallback_warnings)


def test_wrong_max_distance_falls_back(device, fallback_warnings, monkeypatch):
    corrupt_kernel(monkeypatch, triton_row_sums, "_reduce_rows", "results_ptr", lambda maxima: maxima.mul_(1.01))
    points = generate_points("plain", 50, 20)
    actual = compute_max_distance(Space(points.to(device)), ExecutionContext())
    assert actual == pytest.approx(math.sqrt(compute_expected_distances(points).max()), rel=1e-10)
    check_one_mismatch(fallback_warnings)


def test_wrong_soft_sums_fall_back(device, fallback_warnings, monkeypatch):
    corrupt_kernel(monkeypatch, triton_soft_maps, "_sum_feature_rows", "sums_ptr", lambda sums: sums[0].mul_(1.01))
    inputs = create_soft_map_inputs(20, 30, 9)
    features = generate_points("plain", 50, 20)[None]
    expected = compute_expected_soft_sums(compute_softmax(features[:, :20], features[:, 20:], 0.07), *inputs)
    actual = sum_feature_rows(features[:, :20], features[:, 20:], inputs, 0.07, device, ExecutionContext())
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9)
    check_one_mismatch(fallback_warnings)
