"""Splits, decoding and the overall score."""

import pickle
from functools import partial

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold, cross_val_predict

from tests.reconstruction import reference
from tests.reconstruction.reference import make_noisy_map, make_noisy_ring, to_device, to_floats, wrap_angles
from torch_corrmetrics import UndefinedMetricWarning, functional as F

SPLITS = {
    "default": ({}, list(KFold(5).split(range(200)))),
    "uneven folds": ({"split": "blocked_folds", "train_fraction": 0.86}, list(KFold(7).split(range(200)))),
    "two folds": ({"train_fraction": 0.1}, list(KFold(2).split(range(200)))),
    "random": ({"split": "random"}, [reference.make_random_split(200)]),
    "seeded": (
        {"split": "random", "train_fraction": 0.555, "random_state": 7},
        [reference.make_random_split(200, 0.555, 7)],
    ),
    "block": ({"split": "block"}, [(np.arange(160), np.arange(160, 200))]),
}
every_split = pytest.mark.parametrize(("options", "folds"), SPLITS.values(), ids=SPLITS)
HELD_OUT_FUNCTIONS = [F.embedding_quality, F.decoding_accuracy, F.manifold_reconstruction_score]


def pool_test_rows(compute_values, folds):
    """`compute_values(train)` returns a value for every row."""
    return np.concatenate([compute_values(train)[test] for train, test in folds])


def summarize_errors(compute_errors, folds):
    train_error = np.mean([compute_errors(train)[train].mean() for train, _ in folds])
    test_error = pool_test_rows(compute_errors, folds).mean()
    return {"train_error": train_error, "test_error": test_error, "generalization_gap": test_error - train_error}


@every_split
def test_circular_embedding_quality(options, folds, device):
    points, target = make_noisy_ring()

    def compute_errors(train):
        angles = reference.compute_angles(points, reference.fit_circle_center(points[train]))
        residuals = wrap_angles(target - angles - 1)
        return np.abs(wrap_angles(residuals - np.median(residuals[train])))

    actual = F.embedding_quality(*to_device(device, points, target), center="fit", **options)
    assert to_floats(actual) == pytest.approx(summarize_errors(compute_errors, folds), abs=1e-10)


@every_split
def test_spatial_embedding_quality(options, folds, device):
    embedding, target = make_noisy_map(width=3)

    def compute_errors(train):
        aligned = reference.fit_procrustes(target[train], embedding[train])(embedding)
        return np.linalg.norm(np.subtract(*reference.pad_to_common_width(aligned, target)), axis=1)

    actual = F.embedding_quality(*to_device(device, embedding, target), manifold="spatial", **options)
    assert to_floats(actual) == pytest.approx(summarize_errors(compute_errors, folds))


@every_split
def test_circular_decoding_accuracy(options, folds, device):
    points, target = make_noisy_ring()

    def compute_errors(train):
        cos, sin = reference.fit_linear_decoder(points[train], reference.make_ring(target[train]))(points).T
        return np.abs(wrap_angles(np.arctan2(sin, cos) - target))

    test_errors = pool_test_rows(compute_errors, folds)
    test_target = pool_test_rows(lambda train: target, folds)
    deviations = wrap_angles(test_target - np.angle(np.exp(1j * test_target).sum()))
    expected = summarize_errors(compute_errors, folds)
    expected["test_r2"] = 1 - (test_errors**2).sum() / (deviations**2).sum()
    expected["test_median_error"] = np.median(test_errors)
    assert to_floats(F.decoding_accuracy(*to_device(device, points, target), **options)) == pytest.approx(expected)


@every_split
def test_spatial_decoding_accuracy(options, folds, device):
    features, target = make_noisy_map(width=20)

    def predict_positions(train):
        return reference.fit_linear_decoder(features[train], target[train])(features)

    def compute_errors(train):
        return np.linalg.norm(predict_positions(train) - target, axis=1)

    expected = summarize_errors(compute_errors, folds)
    expected["test_r2"] = r2_score(
        pool_test_rows(lambda train: target, folds), pool_test_rows(predict_positions, folds)
    )
    expected["test_median_error"] = np.median(pool_test_rows(compute_errors, folds))
    actual = F.decoding_accuracy(*to_device(device, features, target), manifold="spatial", **options)
    assert to_floats(actual) == pytest.approx(expected)


def test_there_are_at_most_as_many_folds_as_rows():
    features, target = make_noisy_map(9, width=1)
    predictions = cross_val_predict(LinearRegression(), features, target, cv=9)
    actual = F.decoding_accuracy(features, target, manifold="spatial", train_fraction=0.999, key="test_error")
    assert actual.item() == pytest.approx(np.linalg.norm(predictions - target, axis=1).mean())


@pytest.mark.parametrize(("decoder", "expected_error"), [("linear", 0.2505389), ("knn", 0.2285370)])
def test_default_split_on_head_direction(decoder, expected_error, data_dir, device):
    with np.load(data_dir / "head_direction.npz") as recording:
        inputs = to_device(device, recording["rates"], recording["angle"])
    actual = F.decoding_accuracy(*inputs, decoder=decoder, key="test_error")
    assert actual.item() == pytest.approx(expected_error, abs=1e-6)


def test_default_split_does_not_leak_adjacent_time_steps():
    unrelated_features, position = np.split(np.random.default_rng(0).normal(size=(2000, 12)).cumsum(0), [10], axis=1)
    score = partial(F.decoding_accuracy, unrelated_features, position, manifold="spatial", decoder="knn", key="test_r2")
    assert score() < 0.5 < 0.95 < score(split="random")


@pytest.mark.parametrize("function", HELD_OUT_FUNCTIONS)
@pytest.mark.parametrize(
    ("target", "manifold"),
    [
        (np.linspace(0, 2 * np.pi, 200, dtype=np.float32), "circular"),
        (np.linspace(3, -3, 200), "circular"),
        (np.repeat(np.arange(8.0) * np.pi / 4 + 2, 25), "circular"),
        (np.column_stack([make_noisy_ring()[1], -np.arange(200) // 3]), "spatial"),
    ],
    ids=["one turn", "decreasing", "sorted classes", "one sorted axis"],
)
def test_sorted_rows_need_an_explicit_split(function, target, manifold):
    embedding = reference.make_ring(target) if manifold == "circular" else 2.0 * target
    with pytest.warns(UndefinedMetricWarning, match="monotone.*split="):
        scores = to_floats(function(embedding, target, manifold=manifold))
    split_independent_keys = {"reconstruction_error", "correlation", "rotation_offset", "is_reflected"}
    assert {key for key, value in scores.items() if np.isnan(value)} == scores.keys() - split_independent_keys
    for split in ("random", "blocked_folds"):
        assert function(embedding, target, manifold=manifold, split=split)["generalization_gap"].abs() < 1e-5


def test_several_turns_are_not_sorted():
    target = np.linspace(0, 40, 200)
    assert F.decoding_accuracy(reference.make_ring(target), target, unit="radians")["test_error"] < 1e-9


FEATURES = {
    "plain": lambda x: x[:, :5],
    "constant columns": lambda x: np.column_stack([x[:, :5], 0 * x[:, 0], 0 * x[:, 0] + 0.1]),
    "only constant columns": lambda x: 0 * x[:, :3] + 0.1,
    "dependent": lambda x: np.column_stack([x[:, :5], 1000 * x[:, 0], x[:, 1] - x[:, 2]]),
    "ill-conditioned": lambda x: x[:, :1] + 1e-6 * x[:, :6],
    "mixed units": lambda x: x[:, :5] * [1e-9, 1e-3, 1, 1e3, 1e9],
    "as many as rows": lambda x: x[:, :40],
    "more than rows": lambda x: x,
    "more than rows, one constant": lambda x: x * (np.arange(100) > 0),
    "more than rows, low rank": lambda x: np.tile(x[:, :10], 8),
}


@pytest.mark.parametrize("kind", FEATURES)
def test_the_decoder_has_the_least_norm(kind, device):
    features, target = make_noisy_map(40, 100)
    features = FEATURES[kind](features)
    # Unseen rows leave the span of the seen ones, where only the least norm decides.
    unseen = features + np.random.default_rng(1).normal(0, 0.1, features.shape) * (
        features.std(0) + (kind in ("constant columns", "dependent"))
    )
    decoder = F.fit_decoder(*to_device(device, features, target), "spatial")
    for rows in (features, unseen):
        assert decoder(*to_device(device, rows)).cpu().numpy() == pytest.approx(
            reference.fit_linear_decoder(features, target)(rows), rel=1e-6
        )


@pytest.mark.parametrize("width", [5, 100])
def test_decoding_far_from_the_origin(width, device):
    features, target = make_noisy_map(40, width)
    features[1] = features[0]
    near, far = (
        F.decoding_accuracy(*to_device(device, features + factor, target), manifold="spatial") for factor in (0, 1e6)
    )
    assert to_floats(far) == pytest.approx(to_floats(near), abs=1e-6)


def test_a_decoder_can_be_pickled(device):
    _, angles = make_noisy_ring()
    points = reference.make_ring(angles + 1, 3, (5, 5))
    decoder = pickle.loads(pickle.dumps(F.fit_decoder(*to_device(device, points, angles), "circular")))
    assert decoder(points).numpy() == pytest.approx(wrap_angles(angles))
    assert decoder([[np.nan, 1]]).isnan().all()
    with pytest.raises(ValueError, match=r"\[n, 2\].*\[4, 3\]"):
        decoder(np.ones((4, 3)))
    assert F.fit_decoder(points, angles[:, None], "spatial")(points).shape == (200, 1)


@pytest.mark.parametrize("manifold", ["circular", "spatial"])
def test_overall_score(manifold, device):
    embedding, target = make_noisy_ring() if manifold == "circular" else make_noisy_map()
    unit = np.pi if manifold == "circular" else np.sqrt(target.var(0).sum())
    inputs = to_device(device, embedding, target)
    fit = to_floats(F.reconstruction_error(*inputs, manifold=manifold))
    decoding = to_floats(F.decoding_accuracy(*inputs, manifold=manifold, split="random", random_state=3))
    parts = [1 - fit["error"] / unit, fit["correlation"], 1 - decoding["test_error"] / unit]
    assert to_floats(
        F.manifold_reconstruction_score(*inputs, manifold=manifold, split="random", random_state=3)
    ) == pytest.approx(
        {
            "reconstruction_error": fit["error"],
            **{key: fit[key] for key in ("correlation", "rotation_offset", "is_reflected")},
            "decoding_train_error": decoding["train_error"],
            "decoding_test_error": decoding["test_error"],
            "generalization_gap": decoding["generalization_gap"],
            "overall_reconstruction_score": np.dot([0.4, 0.3, 0.3], parts),
        }
    )


def test_the_overall_score_stops_at_zero():
    _, target = make_noisy_map()
    fixed = {"allow_rotation": False, "allow_reflection": False, "allow_scaling": False}
    scores = to_floats(F.manifold_reconstruction_score(-target, target, manifold="spatial", **fixed))
    assert (scores["correlation"], scores["overall_reconstruction_score"]) == pytest.approx((-1, 0.3))
