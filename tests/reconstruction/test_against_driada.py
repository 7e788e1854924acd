"""A real recording with the values that driada and SciPy give, and each point where we differ on purpose."""

from functools import partial

import numpy as np
import pytest

from tests.reconstruction import reference
from tests.reconstruction.reference import TAU, make_noisy_map, make_noisy_ring, make_ring, to_device, to_floats
from torch_corrmetrics import functional as F


def test_head_direction(data_dir, expected, device):
    with np.load(data_dir / "head_direction.npz") as recording:
        names = dict(zip(recording, to_device(device, *recording.values()), strict=True))
    expected_values = expected["head_direction"]
    assert len(expected_values) == 16
    names["decoding_accuracy"] = partial(F.decoding_accuracy, split="random")  # driada's only split
    assert {call: eval(call, {**vars(F), **names}).item() for call in expected_values} == expected_values


def test_the_procrustes_scale_is_least_squares():
    target = [[-1], [0], [1]]
    embedding = [[-1], [1], [0]]
    assert F.procrustes(target, embedding).scale_factor.item() == pytest.approx(0.5)


def test_without_reflection_the_rotation_is_the_best():
    cross = np.array([[1, 0], [-1, 0], [0, 3], [0, -3]])
    for mirror in ([1, -1], [-1, 1]):
        fit = F.procrustes(cross, cross * mirror, allow_scaling=False, allow_reflection=False)
        assert fit.disparity.item() == pytest.approx(8**0.5)


def test_the_offset_is_exact():
    angles = np.linspace(0, TAU, 100, endpoint=False)
    scores = to_floats(F.reconstruction_error(make_ring(angles - 0.123), angles))
    assert (scores["error"], scores["rotation_offset"]) == pytest.approx((0, 0.123), abs=1e-12)


def test_angles_are_taken_about_the_fitted_circle():
    angles = np.linspace(0, np.pi, 100)
    assert F.reconstruction_error(make_ring(angles), angles)["error"].item() == pytest.approx(0, abs=1e-12)
    assert F.reconstruction_error(make_ring(angles), angles, center="mean")["error"].item() > 0.3


def test_the_structure_correlation_is_aligned():
    _, angles = make_noisy_ring()
    assert F.circular_structure(make_ring(2 - angles), angles)["circular_correlation"].item() == pytest.approx(1)


def test_axis_offsets_do_not_inflate_the_correlation():
    embedding, target = np.random.default_rng(0).normal(size=(2, 1000, 2))
    assert F.reconstruction_error(embedding, target + np.array([0, 1000]), manifold="spatial")["correlation"] < 0.1


def test_metres_and_centimetres_score_alike():
    embedding, centimetres = make_noisy_map()
    options = {"manifold": "spatial", "key": "overall_reconstruction_score"}
    scores = [F.manifold_reconstruction_score(embedding, centimetres / factor, **options).item() for factor in (1, 100)]
    assert 0.3 < scores[0] == pytest.approx(scores[1])


def test_the_test_rows_are_not_aligned_on_themselves():
    _, angles = make_noisy_ring()
    drifted = angles.copy()
    drifted[reference.make_random_split(200)[1]] += 0.5
    expected = {"train_error": 0, "test_error": 0.5, "generalization_gap": 0.5}
    assert to_floats(F.embedding_quality(make_ring(drifted), angles, split="random")) == pytest.approx(expected)


@pytest.mark.parametrize("function", [F.reconstruction_error, F.embedding_quality, F.decoding_accuracy])
def test_a_flat_target_and_unequal_widths(function):
    track = np.random.default_rng(0).random(50)
    scores = function(track[:, None] * [1, -2, 3] + 5, track, manifold="spatial")
    assert next(iter(scores.values())).item() == pytest.approx(0, abs=1e-12)


def test_weights_are_scaled_to_sum_to_one():
    scores = to_floats(
        F.manifold_reconstruction_score(*make_noisy_ring(), weights={"correlation": 6, "reconstruction_error": 2})
    )
    expected = 0.75 * scores["correlation"] + 0.25 * (1 - scores["reconstruction_error"] / np.pi)
    assert scores["overall_reconstruction_score"] == pytest.approx(expected)


def test_seventy_percent_of_100_holds_out_30():
    angles = np.linspace(0, 6, 100)
    for split, held_out in (("block", np.arange(70, 100)), ("random", np.random.RandomState(42).permutation(100)[:30])):
        shifted = angles + np.isin(np.arange(100), held_out)
        scores = to_floats(F.embedding_quality(shifted, angles, train_fraction=0.7, split=split))
        assert (scores["train_error"], scores["test_error"]) == pytest.approx((0, 1))


def test_an_undefined_correlation_is_nan_and_counts_as_zero():
    _, angles = make_noisy_ring()
    weights = {"correlation": 1, "reconstruction_error": 1}
    with pytest.warns(UserWarning, match="constant"):
        scores = to_floats(F.manifold_reconstruction_score(np.ones(200), angles, weights=weights))
    assert np.isnan(scores["correlation"])
    assert scores["overall_reconstruction_score"] == pytest.approx((1 - scores["reconstruction_error"] / np.pi) / 2)
