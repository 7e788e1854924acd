"""The sums over soft maps on each CPU backend, against a dense softmax in float64."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torch_corrmetrics._engine import soft_maps
from torch_corrmetrics._engine.context import ExecutionContext

each_backend = pytest.mark.parametrize("backend", ["torch", "cpu"])


def compute_expected_sums(weights, rows_b, distances, rows_a):
    pair_count = len(rows_b)
    pairs = torch.arange(pair_count).unsqueeze(1)
    weights = weights.double().expand(pair_count, -1, -1)[pairs, rows_b]
    distances = distances.double().expand(pair_count, -1, -1)[pairs, rows_a]
    terms = [weights * distances.nan_to_num(posinf=0), weights, weights * distances.isinf()]
    return torch.stack(terms).sum(3)


def compute_softmax(feat_a, feat_b, tau):
    unit_a, unit_b = (stack.double() / stack.double().norm(dim=2, keepdim=True) for stack in (feat_a, feat_b))
    return (unit_b @ unit_a.mT / tau).softmax(2)


def sum_feature_rows(feat_a, feat_b, rows_b, distances, rows_a, tau, backend):
    options = {"tau": tau, "scale": None, "averaged_row_count": rows_b.shape[1]}
    return soft_maps.sum_feature_rows(feat_a, feat_b, rows_b, distances, rows_a, ExecutionContext(backend), **options)


def make_rows_and_distances(n_a, n_b, generator):
    distances = torch.rand(3, n_a, n_a, generator=generator)
    distances[distances > 0.9] = torch.inf
    rows_b = torch.randint(n_b, (3, n_b + 1), generator=generator)
    return rows_b, distances, torch.randint(n_a, (3, n_b + 1), generator=generator)


@each_backend
@pytest.mark.parametrize(("n_a", "n_b"), [(3, 2), (16, 40), (700, 400)])
def test_matrix_sums_ignore_negative_weights(n_a, n_b, backend):
    generator = torch.Generator().manual_seed(0)
    matrices = torch.rand(3, n_b, n_a, generator=generator, dtype=torch.float64) - 0.1
    rows_b, distances, rows_a = make_rows_and_distances(n_a, n_b, generator)
    for weights, stack in ((matrices, distances), (matrices[:1], distances.mT), (matrices, distances[:1].half())):
        actual = soft_maps.sum_matrix_rows(weights, rows_b, stack, rows_a, ExecutionContext(backend))
        expected = compute_expected_sums(weights.clamp(min=0), rows_b, stack, rows_a)
        torch.testing.assert_close(actual, expected, rtol=1e-12, atol=0)


@each_backend
@pytest.mark.parametrize("tau", [1e-4, 0.01, 0.05])
@pytest.mark.parametrize(("n_a", "n_b", "width"), [(3, 2, 1), (16, 40, 16), (75, 300, 37), (200, 9, 300)])
def test_feature_sums_match_the_softmax(n_a, n_b, width, tau, backend):
    generator = torch.Generator().manual_seed(0)
    feat_a = torch.randn(3, n_a, width, generator=generator)
    feat_b = torch.randn(3, n_b, width, generator=generator)
    rows_b, distances, rows_a = make_rows_and_distances(n_a, n_b, generator)
    for stack_a, stack_b, stack in (
        (feat_a, feat_b, distances),
        (feat_a[:1].bfloat16(), feat_b.bfloat16(), distances),
        ((99 * feat_a).int() | 1, feat_b[:1].double(), distances[:1]),
        (1e-30 * feat_a, 1e30 * feat_b, distances),
    ):
        actual = sum_feature_rows(stack_a, stack_b, rows_b, stack, rows_a, tau, backend)
        expected = compute_expected_sums(compute_softmax(stack_a, stack_b, tau), rows_b, stack, rows_a)
        torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-20)


@each_backend
def test_a_feature_of_norm_zero_gives_nan(backend):
    feat_a = torch.ones(1, 40, 3).index_fill_(1, torch.tensor(7), 0)
    rows = torch.arange(5).unsqueeze(0)
    assert sum_feature_rows(feat_a, torch.ones(1, 5, 3), rows, torch.ones(1, 5, 40), rows, 0.01, backend).isnan().all()


def make_large_pair(kind):
    """Return two components of 1,050 points each and 2,050 ground-truth rows, which fill no whole tile."""
    generator = torch.Generator().manual_seed(0)
    points = torch.rand(2100, 2, generator=generator)
    components = torch.arange(2100) % 2
    distances = torch.cdist(points, points).where(components == components.unsqueeze(1), torch.inf)
    feat_a = (points @ torch.randn(2, 37, generator=generator) * 3).cos()
    feat_b = feat_a + 0.2 * torch.randn(2100, 37, generator=generator)
    if kind == "offset":
        feat_a = 1e4 * (feat_a + 3)
        feat_b = 1e-3 * (feat_b + 3)
    if kind == "collapsed":  # 8 distinct features, whose rounding errors would not average out
        feat_a, feat_b = (3 + torch.randn(8, 64, generator=generator)[torch.arange(2100) % 8] for _ in range(2))
    if kind == "signs":  # all rows tie between the same two vertices, and every sum adds equal terms
        feat_a = torch.randn(2100, 256, generator=generator).sign()
        feat_a[:2] = 1
        feat_b = torch.ones(2100, 256)
    if kind == "dominant":  # beside the first feature, float32 drops every product with one of the two best matches
        feat_a = torch.randn(2100, 256, generator=generator)
        feat_b = torch.full((2100, 256), 1.5e-4)
        feat_a[0] = 1.5e-4
        feat_a[2] = 0
        feat_a[0, 0] = feat_a[2, 0] = feat_b[:, 0] = 1
    rows_b = torch.randperm(2100, generator=generator)[None, :2050]
    return feat_a[None], feat_b[None], rows_b, distances[None], rows_b * 0 if kind == "dominant" else rows_b


@pytest.mark.parametrize("kind", ["plain", "offset", "collapsed", "signs", "dominant"])
def test_float32_products_are_kept_only_within_the_tolerance(kind, monkeypatch):
    from torch_corrmetrics._engine.soft_maps import cpu

    attempts = []
    try_float32_products = cpu._try_float32_products

    def record_attempt(*arguments):
        attempts.append(try_float32_products(*arguments))
        return attempts[-1]

    monkeypatch.setattr(cpu, "_try_float32_products", record_attempt)
    feat_a, feat_b, *rows_and_distances = make_large_pair(kind)
    actual = sum_feature_rows(feat_a, feat_b, *rows_and_distances, 0.05, "cpu")
    expected = compute_expected_sums(compute_softmax(feat_a, feat_b, 0.05), *rows_and_distances)
    torch.testing.assert_close(actual.mean(2), expected.mean(2), rtol=0, atol=3e-7)
    (float32_sums,) = attempts
    if kind != "signs":  # its sample is near the limit
        assert (float32_sums is None) == (kind == "dominant")


class LargestTensorRecorder(TorchDispatchMode):
    max_element_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.max_element_count = max(self.max_element_count, result.numel())
        return result


@pytest.mark.parametrize(("pair_count", "n_b"), [(1, 50_000), (500, 100)])
def test_features_never_become_a_whole_matrix(pair_count, n_b):
    n_a = 100
    features = torch.randn(1, n_a, 4), torch.randn(1, n_b, 4)
    rows_b = torch.arange(n_b).expand(pair_count, -1)
    with LargestTensorRecorder() as recorder:
        sums = sum_feature_rows(*features, rows_b, torch.ones(1, n_a, n_a), rows_b % n_a, 0.07, "torch")
    torch.testing.assert_close(sums[0], torch.ones_like(sums[0]))
    assert n_a * n_a <= recorder.max_element_count < pair_count * n_b * n_a / 4


def test_the_kernel_holds_one_block_of_products(monkeypatch):
    from torch_corrmetrics._engine.soft_maps import cpu_kernels

    block_row_counts = []
    write_softmax_sums = cpu_kernels.write_softmax_sums

    def record_block(sums, output_start, rows_b, *arguments):
        block_row_counts.append(len(rows_b))
        write_softmax_sums(sums, output_start, rows_b, *arguments)

    monkeypatch.setattr(cpu_kernels, "write_softmax_sums", record_block)
    rows = torch.arange(50_000).unsqueeze(0)
    sum_feature_rows(
        torch.randn(1, 100, 4), torch.randn(1, 50_000, 4), rows, torch.ones(1, 1, 100), rows * 0, 1.0, "cpu"
    )
    assert max(block_row_counts) < 50_000 / 4
