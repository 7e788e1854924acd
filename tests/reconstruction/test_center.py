"""Which centre `center="auto"` takes."""

from functools import partial

import numpy as np
import pytest
import torch
from scipy.stats import median_abs_deviation

from tests.reconstruction import reference
from tests.reconstruction.reference import make_noisy_ring, make_ring, to_device
from torch_corrmetrics import functional as F


def make_recording(better):
    """An outlier biases the fitted circle, and non-uniform angles bias the centroid."""
    rng = np.random.default_rng(0)
    target = rng.uniform(0, 2 * np.pi, 400) if better == "mean" else rng.vonmises(1, 2, 400)
    points = make_ring(2 - target, 3, (5, -8)) + rng.normal(0, 0.1, (400, 2))
    if better == "mean":
        points[100] = (-20, 12)
    return points, target


@pytest.mark.parametrize("better", ["fit", "mean"])
@pytest.mark.parametrize(
    "function",
    [
        F.alignment_metrics,
        F.circular_structure,
        partial(F.embedding_quality, split="block"),  # keeps the outlier in the train rows
        F.manifold_reconstruction_score,
    ],
)
def test_auto_takes_the_center_that_aligns_best(function, better, device):
    inputs = to_device(device, *make_recording(better))
    torch.testing.assert_close(function(*inputs), function(*inputs, center=better))
    errors = {center: F.reconstruction_error(*inputs, center=center)["error"] for center in ("fit", "mean")}
    assert errors[better] < 0.1 < 0.3 < max(errors.values())


def test_test_rows_do_not_affect_the_center():
    points, target = make_recording("fit")
    about_mean = reference.compute_angles(points, points[:100].mean(0))
    target[100:] = F.circular_alignment(target[:100], about_mean[:100]).offset.item() - about_mean[100:]
    options = {"split": "block", "train_fraction": 0.25}
    assert F.embedding_quality(points, target, center="mean", **options)["test_error"] < 1e-9
    assert F.embedding_quality(points, target, **options) == F.embedding_quality(
        points, target, center="fit", **options
    )


def test_auto_without_a_target_minimizes_the_radius_deviation(device):
    chosen = set()
    for points, _ in [
        make_recording("fit"),
        make_recording("mean"),
        *(make_noisy_ring(20 + seed, seed) for seed in range(30)),
    ]:
        centers = {"fit": reference.fit_circle_center(points), "mean": points.mean(0)}
        deviations = {
            name: median_abs_deviation(np.hypot(*(points - center_point).T)) for name, center_point in centers.items()
        }
        chosen.add(center := min(deviations, key=deviations.get))
        inputs_with_gaps = to_device(device, np.r_[points, [[np.nan, 1e3]]])
        actual = F.embedding_angles(*inputs_with_gaps, nan_policy="omit")[:-1].cpu().numpy()
        assert actual == pytest.approx(reference.compute_angles(points, centers[center]))
        assert F.circular_structure(points) == F.circular_structure(points, center=center)
    assert chosen == {"fit", "mean"}


@pytest.mark.parametrize("magnitude", [1e2, 1e5, 1e14])
@pytest.mark.parametrize("outlier_count", [1, 10])
def test_auto_ignores_far_rows(magnitude, outlier_count, device):
    points, target = make_recording("fit")
    clean_angles = reference.compute_angles(points[outlier_count:], reference.fit_circle_center(points[outlier_count:]))
    points[:outlier_count] = magnitude * np.random.default_rng(1).uniform(1, 2, (outlier_count, 2))
    inputs = to_device(device, points, target)
    assert F.embedding_angles(inputs[0])[outlier_count:].cpu().numpy() == pytest.approx(clean_angles)
    max_error = 0.04 + np.pi * outlier_count / len(points)  # the far rows are scored too
    assert 0.02 < F.reconstruction_error(*inputs)["error"] < max_error
    assert F.embedding_quality(*inputs)["test_error"] < max_error


def test_a_far_test_row_does_not_affect_the_fit():
    points, target = make_recording("fit")
    expected = F.embedding_quality(points, target, split="block", key="train_error")
    points[-1] = 1e6
    assert F.embedding_quality(points, target, split="block", key="train_error") == expected
