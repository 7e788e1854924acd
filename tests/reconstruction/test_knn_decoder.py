import numpy as np
import pytest
from sklearn.metrics import r2_score
from sklearn.neighbors import KNeighborsRegressor, NearestNeighbors

import torch_corrmetrics as tcm
from tests.reconstruction import reference
from tests.reconstruction.reference import make_noisy_map, make_noisy_ring, to_device, to_floats, wrap_angles
from torch_corrmetrics import functional as F


def decode_with_sklearn(features, target, train, test, k=10, metric="euclidean"):
    """One-dimensional targets are angles."""
    outputs = reference.make_ring(target) if target.ndim == 1 else target
    others = NearestNeighbors(n_neighbors=k, metric=metric).fit(features[train]).kneighbors(return_distance=False)
    decoded = np.empty_like(outputs)
    decoded[train] = outputs[train][others].mean(1)
    decoded[test] = KNeighborsRegressor(k, metric=metric).fit(features[train], outputs[train]).predict(features[test])
    if target.ndim == 1:
        errors = np.abs(wrap_angles(reference.compute_angles(decoded, (0, 0)) - target))
        spread = wrap_angles(target[test] - np.angle(np.exp(1j * target[test]).sum()))
        r2 = 1 - (errors[test] ** 2).sum() / (spread**2).sum()
    else:
        errors = np.linalg.norm(decoded - target, axis=1)
        r2 = r2_score(target[test], decoded[test])
    return {
        "train_error": errors[train].mean(),
        "test_error": errors[test].mean(),
        "generalization_gap": errors[test].mean() - errors[train].mean(),
        "test_r2": r2,
        "test_median_error": np.median(errors[test]),
    }


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
@pytest.mark.parametrize("k", [1, 7])
def test_against_scikit_learn(k, metric, device):
    options = {"decoder": "knn", "k": k, "metric": metric}
    actual = F.decoding_accuracy(*to_device(device, *make_noisy_ring()), split="random", **options)
    assert to_floats(actual) == pytest.approx(
        decode_with_sklearn(*make_noisy_ring(), *reference.make_random_split(200), k, metric)
    )
    inputs = make_noisy_map(width=20)
    actual = F.decoding_accuracy(*to_device(device, *inputs), manifold="spatial", split="block", **options)
    assert to_floats(actual) == pytest.approx(
        decode_with_sklearn(*inputs, np.arange(160), np.arange(160, 200), k, metric)
    )


@pytest.mark.parametrize(("name", "manifold"), [("angle", "circular"), ("position", "spatial")])
def test_head_direction(name, manifold, data_dir, device):
    with np.load(data_dir / "head_direction.npz") as recording:
        # Of rows that are identical, scikit-learn selects different ones.
        rows = np.sort(np.unique(recording["rates"], axis=0, return_index=True)[1])
        rates = np.float64(recording["rates"][rows])
        target = np.float64(recording[name][rows])
    actual = F.decoding_accuracy(*to_device(device, rates, target), manifold=manifold, decoder="knn", split="random")
    assert to_floats(actual) == pytest.approx(
        decode_with_sklearn(rates, target, *reference.make_random_split(len(rows))), rel=1e-4
    )


@pytest.mark.filterwarnings("ignore:.*constant on the test rows")
def test_ties_do_not_follow_time():
    """Constant features must score at chance, even if the test rows are like the first or the last train rows."""
    target = np.r_[np.zeros(50), np.ones(700), np.zeros(250)]
    scores = F.decoding_accuracy(
        np.zeros((1000, 3)), target, manifold="spatial", decoder="knn", k=40, split="block", key="test_error"
    )
    assert scores.item() == pytest.approx(700 / 800, abs=0.15)


@pytest.mark.parametrize("n_values", [1, 3, 400])
def test_a_collapsed_layer_scores_as_with_slight_noise(n_values, device):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(n_values, 4))[rng.integers(n_values, size=4000)]
    target = features[:, 0] + rng.normal(size=4000)
    noisy = features + rng.normal(0, 1e-6, features.shape)
    for k in (1, 8):
        options = {"manifold": "spatial", "decoder": "knn", "k": k, "train_fraction": 0.5}
        actual, expected = (
            F.decoding_accuracy(*to_device(device, array, target), **options) for array in (features, noisy)
        )
        for key in ("train_error", "test_error"):
            assert actual[key].item() == pytest.approx(expected[key].item(), rel=0.06)


def test_too_few_train_rows():
    with pytest.warns(UserWarning, match="k=10 needs at least 11 train rows, but there are 10"):
        assert tcm.DecodingAccuracy(decoder="knn")(*make_noisy_ring(13))["test_median_error"].isnan()
    with pytest.raises(ValueError, match="k=10 needs"):
        F.decoding_accuracy(*make_noisy_ring(13), decoder="knn")


@pytest.mark.parametrize("option", [{"decoder": "svm"}, {"k": 0}, {"metric": "precomputed"}])
def test_bad_options(option):
    with pytest.raises(ValueError, match=f"`{next(iter(option))}`"):
        tcm.DecodingAccuracy(**option)
