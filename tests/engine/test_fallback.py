"""A kernel that fails at import, compile or launch falls back, with one warning and the same score."""

import importlib
import sys
import warnings
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import torch_corrmetrics as tcm
from benchmarks.data import make_curved_manifold
from tests.common.ranks import run_ranks
from torch_corrmetrics import functional as F
from torch_corrmetrics._engine import dispatch, fallback, paths
from torch_corrmetrics._engine.context import ExecutionContext

X_HIGH, X_LOW = make_curved_manifold(1100, 12)  # enough rows for Spearman's correlation to use its kernels
# For each metric, the backend module that it uses and a function in it.
KERNELS = {
    tcm.Trustworthiness: ("torch_corrmetrics._engine.neighbors.cpu", "search_neighbors"),
    tcm.ShepardCorrelation: ("torch_corrmetrics._engine.all_pairs.cpu", "reduce_pairs"),
    tcm.GeodesicDistanceCorrelation: ("torch_corrmetrics._engine.paths.cpu", "compute_shortest_paths"),
    tcm.DensityDivergence: ("torch_corrmetrics._engine.row_sums.cpu", "compute_sums"),
}
FAILURE_MESSAGES = {"import": "cannot run here: NameError", "compile": "nopython", "launch": "launch failed"}


@contextmanager
def record_fallback_warnings():
    """Make "auto" use every kernel, and yield the list that receives the messages on exit."""
    messages = []
    with warnings.catch_warnings(record=True) as caught, dispatch.ignore_startup_time():
        warnings.simplefilter("always")
        yield messages
    messages += [str(warning.message) for warning in caught if "Using a slower way" in str(warning.message)]


@pytest.fixture(autouse=True)
def _reset_failures(monkeypatch):
    monkeypatch.setattr(fallback, "failed_variants", set())


def break_kernel(patch, module_name, function_name, stage):
    """Return a list that grows by one with each failure after the import."""
    from torch_corrmetrics._engine.runtime.numba_runtime import kernel

    module = importlib.import_module(module_name)
    loader_class = type(module.__loader__)
    run_kernel = getattr(module, function_name)
    get_code = loader_class.get_code
    failures = []

    def fail(*arguments):
        failures.append(stage)
        if stage == "compile":
            kernel(lambda: object())()
        run_kernel(*arguments)  # its side effects must not reach the next backend
        raise RuntimeError("launch failed")

    def get_broken_code(loader, name):
        return compile("undefined_name", name, "exec") if name == module_name else get_code(loader, name)

    if stage == "import":
        patch.delitem(sys.modules, module_name)
        patch.setattr(loader_class, "get_code", get_broken_code)
    else:
        patch.setattr(module, function_name, fail)
    return failures


def compute_score(metric_class, rows=slice(None), **options):
    metric = metric_class(**options)
    metric.update(X_HIGH[rows], X_LOW[rows])
    result = metric.compute()
    return float(next(iter(result.values())) if isinstance(result, dict) else result)


@pytest.mark.parametrize("stage", FAILURE_MESSAGES)
@pytest.mark.parametrize("metric_class", KERNELS)
def test_auto_falls_back_and_a_named_backend_raises(metric_class, stage, monkeypatch):
    expected = compute_score(metric_class, backend="cpu")
    failures = break_kernel(monkeypatch, *KERNELS[metric_class], stage)
    with record_fallback_warnings() as messages:
        assert compute_score(metric_class) == pytest.approx(expected, abs=1e-6)
        failure_count = len(failures)
        assert compute_score(metric_class) == pytest.approx(expected, abs=1e-6)
    assert len(failures) == failure_count
    assert len(messages) == 1
    assert FAILURE_MESSAGES[stage] in messages[0]
    with pytest.raises(Exception, match=FAILURE_MESSAGES[stage]):
        compute_score(metric_class, backend="cpu")


def test_a_failure_in_the_second_pass_leaves_no_partial_state(monkeypatch):
    from torch_corrmetrics._engine.all_pairs import cpu

    reduce_pairs = cpu.reduce_pairs

    def compute_with_failure(is_failure_late):
        def fail_when_ranking(blocks, task, *arguments):
            result = reduce_pairs(blocks, task, *arguments) if is_failure_late or not task.is_ranking else None
            assert not task.is_ranking
            return result

        monkeypatch.setattr(cpu, "reduce_pairs", fail_when_ranking)
        fallback.failed_variants.clear()
        with record_fallback_warnings() as messages:
            score = compute_score(tcm.ShepardCorrelation)
        assert len(messages) == 1
        return score

    assert compute_with_failure(is_failure_late=True) == compute_with_failure(is_failure_late=False)


def test_a_failed_pair_search_falls_back_to_scipy(monkeypatch):
    points = np.outer(np.arange(200.0), [1, 0, 0])
    chain = paths.Graph.from_edges(200, torch.arange(199), torch.arange(1, 200), torch.ones(199), points)
    break_kernel(monkeypatch, "torch_corrmetrics._engine.paths.cpu", "search_pairs", "launch")
    with record_fallback_warnings() as messages:
        actual = paths.search_pairs(chain, np.array([0, 1, 2]), np.array([0, 3, 190]), ExecutionContext())
    np.testing.assert_array_equal(actual, [0, 2, np.nan])
    assert len(messages) == 1


def _compute_with_one_broken_rank(rank, world_size):
    outcomes = []
    for metric_class, kernel_name in KERNELS.items():
        with pytest.MonkeyPatch.context() as patch, record_fallback_warnings() as messages:
            patch.setattr(fallback, "failed_variants", set())
            if rank == 1:
                break_kernel(patch, *kernel_name, "launch")
            score = compute_score(metric_class, slice(rank, None, world_size))
        outcomes.append((score, len(messages)))
    return outcomes


def test_one_rank_of_two_falls_back_alone():
    expected_scores = [compute_score(metric_class, backend="cpu") for metric_class in KERNELS]
    healthy, broken = run_ranks(_compute_with_one_broken_rank, 2)
    assert healthy == [(pytest.approx(score, abs=1e-6), 0) for score in expected_scores]
    assert broken == [(score, 1) for score, _ in healthy]


@pytest.mark.parametrize("inputs", [{"soft_perm_ba": torch.eye(1100)}, {"feat_a": X_HIGH, "feat_b": X_HIGH}])
def test_an_unchecked_index_does_not_disable_a_kernel(inputs):
    truth = {"dist_a": torch.cdist(X_HIGH, X_HIGH), "corr_a": [0, 1], "corr_b": [0, 1100]}
    with pytest.raises(IndexError, match="out-of-range"):
        F.soft_geodesic_error(**inputs, **truth, validate_args=False, backend="cpu")
    assert not fallback.failed_variants
