"""CKA against full Gram matrices, computed from the features and from the rows."""

import numpy as np
import pytest
import scipy.sparse
import torch

import torch_corrmetrics as tcm
from benchmarks.data import make_curved_manifold
from tests.embedding import measures_reference as reference
from tests.embedding.helpers import approx, assert_undefined
from tests.engine.spaces import POINT_KINDS, generate_points
from torch_corrmetrics import functional as F
from torch_corrmetrics._engine import memory
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.sparse import space as sparse_space
from torch_corrmetrics.embedding._core import grams, hsic

N = 90
both_estimators = pytest.mark.parametrize("debiased", [False, True])
tall_and_wide = pytest.mark.parametrize("width", [40, 200])


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setitem(memory.SCRATCH_BYTES, "cpu", 2**15)
    monkeypatch.setattr(grams, "_MIN_BLOCK_ROWS", 32)
    monkeypatch.setattr(sparse_space, "MAX_DENSE_VALUE_COUNT", 0)


def make_inputs(width):
    return [points.double().numpy() for points in make_curved_manifold(N, width)]


@both_estimators
@tall_and_wide
@pytest.mark.parametrize("kind", [kind for kind in POINT_KINDS if kind != "outlier"])
def test_matches_reference_on_ill_conditioned_points(kind, width, debiased, device):
    x = generate_points(kind, N, width)
    z = make_inputs(2)[1]
    expected = reference.compute_cka(reference.compute_gram(x.double()), reference.compute_gram(z), debiased)
    assert F.cka(x.to(device), z, debiased).item() == approx(expected)
    assert F.cka(z, x.to(device), debiased).item() == approx(expected)


@tall_and_wide
def test_sums_ignore_the_default_device(width, device):
    x, z = make_inputs(width)
    sources = [grams.Coordinates(torch.from_numpy(points).to(device)) for points in (x, z)]
    with torch.device("meta"):  # as the CPU is the default while a GPU's inputs are scored
        result = hsic.compute_hsic(*sources, is_debiased=True, context=ExecutionContext())
    assert {tensor.device for tensor in result} == {device}
    (xx, xz), (_, zz) = result.values.tolist()
    assert xz / (xx * zz) ** 0.5 == approx(F.cka(x, z).item())


@both_estimators
@tall_and_wide
def test_an_outlier_in_the_first_row(width, debiased):
    x, z = make_inputs(width)
    x[0] *= 1e3
    expected = reference.compute_cka(reference.compute_gram(x[::-1]), reference.compute_gram(z[::-1]), debiased)
    assert F.cka(x, z, debiased).item() == approx(expected, abs=1e-9)


def compute_exact_debiased_cka(x, z):
    """The definition, in exact integer arithmetic. `x` and `z` hold whole numbers."""
    first, second = (points.astype(np.int64).astype(object) for points in (x, z))
    n = len(x)
    gram_x, gram_z = (points @ points.T * (1 - np.eye(n, dtype=int)) for points in (first, second))

    def compute_hsic(a, b):
        return (n - 1) * (n - 2) * (a * b).sum() + a.sum() * b.sum() - 2 * (n - 1) * a.sum(0) @ b.sum(0)

    return compute_hsic(gram_x, gram_z) / (compute_hsic(gram_x, gram_x) * compute_hsic(gram_z, gram_z)) ** 0.5


@pytest.mark.parametrize("width", [5, 200])
@pytest.mark.parametrize("form", ["dense", "sparse", "precomputed"])
@pytest.mark.parametrize(("rows_x", "rows_z"), [([0], []), ([], [44]), ([7], [7]), ([3, 50, 88], [3, 9])])
def test_debiased_cka_with_huge_rows(rows_x, rows_z, form, width):
    x, z = (np.round(100 * points) for points in make_inputs(width))
    x[rows_x] *= 1e6
    z[rows_z] *= 1e6
    x_high = {"dense": x, "sparse": scipy.sparse.csr_array(x), "precomputed": reference.compute_distances(x)}[form]
    actual = F.cka(x_high, z, metric="precomputed" if form == "precomputed" else "euclidean")
    assert actual.item() == pytest.approx(compute_exact_debiased_cka(x, z), abs=1e-8)


@both_estimators
@tall_and_wide
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "correlation"])
def test_sparse_and_dense_under_each_distance(metric, width, debiased):
    x, z = make_inputs(width)
    x[np.random.default_rng(0).random(x.shape) > 0.15] = 0
    x[:, 0] = z[:, 0] + (1e6 if metric == "euclidean" else 1)
    expected = reference.compute_cka(reference.compute_gram(x, metric), reference.compute_gram(z), debiased)
    for form in (np.asarray, scipy.sparse.csr_array):
        assert F.cka(form(x), z, debiased, metric=metric).item() == approx(expected)


@both_estimators
def test_precomputed_distances(debiased):
    x, z = make_inputs(10)
    d = reference.compute_distances(x)
    delta = reference.compute_distances(z)
    assert F.cka(d, z, debiased, metric="precomputed").item() == approx(F.cka(x, z, debiased).item())
    options = {"metric": "precomputed", "metric_low": "precomputed", "max_samples": 50, "index": np.arange(N)[::-1]}
    expected = F.cka(x, z, debiased, max_samples=50, index=options["index"])
    assert F.cka(d * 1e120, delta * 1e-120, debiased, **options).item() == approx(expected.item())


@tall_and_wide
@pytest.mark.parametrize("scale", [1e-200, 1e-60, 3, 1e60, 1e200])
def test_invariant_to_rotation_and_scale(scale, width):
    x, z = make_inputs(width)
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(width, width)))[0]
    assert F.cka(x @ rotation * scale, x).item() == approx(1)
    assert F.cka(x * scale, z * scale).item() == approx(F.cka(x, z).item())


def test_default_score_of_independent_noise_is_zero():
    x, z = np.random.default_rng(0).normal(size=(2, N, 2000))
    assert F.cka(x, z, debiased=False) > 0.9
    assert F.cka(x, z).abs() < 0.05


@tall_and_wide
def test_degenerate_input_is_undefined(width):
    x, z = make_inputs(width)
    constant = np.tile(x[0], (N, 1))
    for debiased in (False, True):
        assert_undefined("`x_high` is constant", F.cka, constant, z, debiased)
        assert_undefined("`x_low` is constant", F.cka, z, constant, debiased)
    constant[5] = x[1]
    assert_undefined("unbiased HSIC of `x_high`", F.cka, constant, z, debiased=True)
    assert_undefined("unbiased HSIC of `x_low`", F.cka, z, 0.3 * np.eye(N, max(width, N)), debiased=True)
    x[3, 1] = np.inf
    assert_undefined("NaN or inf", F.cka, x, z, validate_args=False)


def test_invalid_input_raises():
    x, z = make_inputs(5)
    with pytest.raises(ValueError, match="at least 3"):  # any two samples align
        F.cka(x[:2], z[:2], debiased=False)
    with pytest.raises(ValueError, match="at least 4"):
        F.cka(x[:3], z[:3], debiased=True)
    with pytest.raises(ValueError, match="manhattan"):
        tcm.CKA(metric="manhattan")
    with pytest.raises(ValueError, match="manhattan"):  # at once, and not at the end of an epoch
        tcm.EmbeddingEvaluator([tcm.CKA()], metric_low="manhattan")


@both_estimators
@tall_and_wide
@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_booleans_against_a_view_in_half_precision(backend, width, debiased):
    points, _ = make_curved_manifold(N, width)
    x = points > 0
    z = points.bfloat16()[:, ::2]
    expected = reference.compute_cka(reference.compute_gram(x.double()), reference.compute_gram(z.double()), debiased)
    assert F.cka(x, z, debiased, backend=backend).item() == approx(expected)
