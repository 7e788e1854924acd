import numpy as np
import pytest
from scipy.spatial.distance import cdist

import torch_corrmetrics as tcm
from tests.reconstruction import reference
from tests.reconstruction.reference import make_noisy_ring, to_device, to_floats
from torch_corrmetrics import functional as F


def compute_preserved_share(points, angles, k):
    distances = cdist(points, points, "sqeuclidean")
    np.fill_diagonal(distances, np.inf)
    nearest = distances.argsort(kind="stable")[:, :k]
    order = angles.argsort(kind="stable")
    adjacent = zip(order, np.roll(order, 1), np.roll(order, -1), strict=True)
    return np.mean([before in nearest[row] or after in nearest[row] for row, before, after in adjacent])


@pytest.mark.parametrize("k", [1, 3, 20])
def test_by_definition(k, device):
    points, target = make_noisy_ring(201)
    center = reference.fit_circle_center(points)
    angles = reference.compute_angles(points, center)
    radii = np.linalg.norm(points - center, axis=1)
    assert to_floats(
        F.circular_structure(*to_device(device, points, target, np.arange(201)), k=k, center="fit")
    ) == pytest.approx(
        {
            "distance_cv": radii.std() / radii.mean(),
            "consecutive_preservation": compute_preserved_share(points, angles, k),
            "circular_correlation": 1 - reference.compute_min_circular_error(target, angles) / np.pi,
        }
    )


def test_ties_do_not_follow_the_order_of_arrival(device):
    points, target = make_noisy_ring()
    points = np.round(4 * points)
    expected = to_floats(F.circular_structure(points, center="fit"))
    assert list(expected) == ["distance_cv", "consecutive_preservation"]
    for seed in range(3):
        rows = np.random.default_rng(seed).permutation(200)
        actual = to_floats(
            F.circular_structure(*to_device(device, points[rows].astype(np.int16), target[rows]), center="fit")
        )
        assert {key: actual[key] for key in expected} == pytest.approx(expected)


def make_tied_points(kind):
    """Points in the order of their angles, which is the order that flatters most."""
    rng = np.random.default_rng(0)
    angles = np.sort(rng.uniform(-3, 3, 1500))
    return {
        "collapsed onto 5 points": reference.make_ring(np.round(angles / 1.5)),
        "in groups of about 4": reference.make_ring(np.round(angles * 60) / 60),
        "on a grid": np.round(reference.make_ring(angles, 12) + rng.normal(0, 3, (1500, 2))),
        "on 4 rays": np.repeat([[1, 0], [0, 1], [-1, 0], [0, -1]], 375, 0) * np.tile(np.arange(1, 376), 4)[:, None],
    }[kind]


@pytest.mark.parametrize("kind", ["collapsed onto 5 points", "in groups of about 4", "on a grid", "on 4 rays"])
def test_ties_score_like_slight_noise(kind, device):
    points = make_tied_points(kind)
    rng = np.random.default_rng(1)
    angles = reference.compute_angles(points, points.mean(0))
    n = len(points)
    expected = compute_preserved_share(points + rng.normal(0, 1e-7, (n, 2)), angles + rng.normal(0, 1e-10, n), 3)
    options = {"center": "mean", "key": "consecutive_preservation"}
    actual = F.circular_structure(*to_device(device, points), **options).item()
    assert actual == pytest.approx(expected, abs=0.03)
    assert F.circular_structure(points, index=np.arange(n), **options).item() == actual
    assert F.circular_structure(points[::-1] / 64, **options).item() == actual


def test_collinear_points_are_undefined():
    with pytest.warns(UserWarning, match="collinear"):  # about the centroid, the radius of two points is constant
        assert F.circular_structure(np.tile([[0, 1], [2, 5]], (50, 1)))["distance_cv"].isnan()


def test_too_few_samples_for_k():
    points, _ = make_noisy_ring(4)
    with pytest.warns(UserWarning, match="k=3 needs at least 5"):
        assert [value.isnan() for value in tcm.CircularStructure()(points).values()] == [True, True]
    with pytest.raises(ValueError, match="k=3 needs at least 5"):
        F.circular_structure(points)


def test_the_target_is_given_always_or_never():
    points, target = make_noisy_ring()
    metric = tcm.CircularStructure()
    metric.update(points)
    with pytest.raises(ValueError, match="`target` is present"):
        metric.update(points, target)
    with pytest.raises(ValueError, match="`target` must be given"):
        tcm.CircularStructure(key="circular_correlation").update(points)
