"""The engine does not depend on behavior that other libraries do not guarantee."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.spatial.distance
import torch
from scipy.stats import spearmanr

from tests.engine.spaces import compute_expected_distances, generate_points, sort_neighbors
from torch_corrmetrics import functional as F
from torch_corrmetrics._engine.all_pairs import torch_backend
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.neighbors import approximate_distances, numpy_backend, search_neighbors
from torch_corrmetrics._engine.runtime import keops_runtime
from torch_corrmetrics._engine.space import Space


def compute_terms(left_points, right_points, metric, dtype):
    differences = np.abs(np.asarray(left_points)[:, None] - np.asarray(right_points)).astype(dtype)
    return np.moveaxis(differences * differences if metric == "sqeuclidean" else differences, 2, 0)


def compute_fused_cdist(left_points, right_points, metric):
    """Add each square without first rounding it to float64, as SciPy does on Linux aarch64."""
    total = 0.0
    for term in compute_terms(left_points, right_points, metric, np.longdouble):
        total = (total + term).astype(np.float64)
    return total


def compute_reversed_cdist(left_points, right_points, metric):
    return sum(compute_terms(left_points, right_points, metric, np.float64)[::-1])


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("width", [2, 3, 20, 300])
@pytest.mark.parametrize("cdist", [compute_fused_cdist, compute_reversed_cdist])
def test_distances_are_exact_for_any_summation_in_scipy(cdist, width, metric, monkeypatch):
    monkeypatch.setattr(scipy.spatial.distance, "cdist", cdist)
    x = generate_points("decimal ties", 40, width)
    actual = torch_backend.compute_reduced_distance_matrix(Space(x, metric), ExecutionContext())
    np.testing.assert_array_equal(actual, compute_expected_distances(x, metric))


@pytest.mark.parametrize("n", [100, 500])
def test_spearman_preserves_ties_if_scipy_fuses(n, monkeypatch):
    monkeypatch.setattr(scipy.spatial.distance, "cdist", compute_fused_cdist)
    x = generate_points("decimal ties", n, 6)
    distances = [np.sqrt(compute_expected_distances(points))[np.triu_indices(n, 1)] for points in (x, x[:, :3])]
    actual = F.shepard_correlation(x, x[:, :3], backend="torch")
    assert float(actual) == pytest.approx(spearmanr(*distances).statistic, abs=1e-9)


@pytest.mark.parametrize("precision", ["medium", "highest"])
def test_search_is_exact_at_any_float32_matmul_precision(precision):
    x = generate_points("plain", 800, 50)
    queries = torch.arange(800)
    expected, _ = sort_neighbors(compute_expected_distances(x))
    torch.set_float32_matmul_precision(precision)
    try:
        actual, _ = numpy_backend.search_neighbors(Space(x), queries, 10, queries.new_empty(800, 0), ExecutionContext())
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(actual, expected[:, :10])


def test_float32_is_not_used_if_products_are_rounded_to_bfloat16():
    space = Space(generate_points("plain", 10, 5))
    assert approximate_distances.supports_float32(space)
    with torch.autocast("cpu", torch.bfloat16):  # unlike the precision setting, this applies on every CPU
        assert not approximate_distances.supports_float32(space)


def test_keops_synchronizes_the_current_stream_and_launches_on_the_input_device(monkeypatch):
    events = []

    @contextmanager
    def enter_device(device):
        events.append(f"enter {device}")
        yield
        events.append("leave")

    def launch_kernel(operand, backend, device_id):
        events.append(f"launch on {device_id}")

    operand = SimpleNamespace(contiguous=lambda: events.append("copy"))
    stream = SimpleNamespace(synchronize=lambda: events.append("wait"))
    monkeypatch.setitem(sys.modules, "pykeops.torch", SimpleNamespace(Genred=lambda *_, **__: launch_kernel))
    monkeypatch.setattr(torch, "zeros", lambda *_, **__: operand)
    monkeypatch.setattr(torch.cuda, "device", enter_device)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    keops_runtime.compile_reduction.__wrapped__("x", ("x = Vi(1)",), torch.device("cuda", 1))(operand)
    assert events == ["copy", "enter cuda:1", "wait", "launch on 1", "leave"] * 2  # the first compiles


@pytest.mark.cuda
def test_keops_on_a_busy_stream_of_the_last_gpu():
    pytest.importorskip("pykeops")
    x = generate_points("plain", 3000, 50)
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    stream = torch.cuda.Stream(device)
    space = Space(x.to(device))
    initial_device = torch.cuda.current_device()
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**9)
        actual = search_neighbors(space, slice(0, 3000), 5, None, ExecutionContext("keops"))[0].cpu()
    search_neighbors(space, slice(0, 10), 5, None, ExecutionContext("keops"))
    assert torch.cuda.current_device() == initial_device
    assert torch.equal(actual, sort_neighbors(compute_expected_distances(x))[0][:, :5])
