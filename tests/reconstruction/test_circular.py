import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

from tests.reconstruction import reference
from tests.reconstruction.reference import TAU, make_noisy_ring, make_ring, seeds, to_device, to_floats, wrap_angles
from torch_corrmetrics import functional as F

PI = np.pi


def test_distance_and_steps(device):
    a, b = np.random.default_rng(0).uniform(-50, 50, (2, 40))
    distance = F.circular_distance(*to_device(device, a[:, None], b), unit="radians")
    assert distance.device == device
    assert distance.cpu().numpy() == pytest.approx(np.abs(wrap_angles(a[:, None] - b)), abs=1e-12)
    assert F.circular_diff(*to_device(device, a), unit="radians").cpu().numpy() == pytest.approx(
        wrap_angles(np.diff(a)), abs=1e-12
    )


def test_distance_and_steps_at_the_edges():
    assert F.circular_distance(0.1, TAU - 0.1).item() == pytest.approx(0.2)
    assert F.circular_distance(np.arange(-99, 101, 2) * PI, 0, unit="radians").max().item() == PI
    assert F.circular_distance(np.uint8([1]), np.uint8([3])).item() == 2
    assert F.circular_diff([[1.0], [2.0], [np.nan]]).tolist() == pytest.approx([1, np.nan], nan_ok=True)
    assert F.circular_diff([1.0]).shape == (0,)
    with pytest.raises(ValueError, match=r"broadcast.*\[2\] and \[3\]"):
        F.circular_distance([1, 2], [1, 2, 3])
    with pytest.raises(ValueError, match=r"`angles`.*\[3, 2\]"):
        F.circular_diff(np.zeros((3, 2)))


def test_embedding_angles(device):
    points, angles = make_noisy_ring()
    for center, center_point in (("fit", reference.fit_circle_center(points)), ("mean", points.mean(0))):
        actual = F.embedding_angles(*to_device(device, points + 1e6), center).cpu().numpy()
        assert actual == pytest.approx(reference.compute_angles(points, center_point), abs=1e-8)
    (given_angles,) = to_device(device, angles)
    assert torch.equal(F.embedding_angles(given_angles[:, None]), given_angles)
    F.embedding_angles(given_angles).zero_()
    assert given_angles.any()


@given(seeds, st.floats(0, TAU), st.booleans(), st.floats(-3, 3), st.floats(0.05, TAU))
def test_a_perfect_ring_scores_perfectly(seed, offset, reflected, log_radius, arc):
    rng = np.random.default_rng(seed)
    target = arc * rng.random(60) ** 3  # visited unevenly, and perhaps only in part
    radius = 10**log_radius
    points = make_ring((-1 if reflected else 1) * (target - offset), radius, rng.normal(0, 100 * radius, 2))
    scores = to_floats(F.alignment_metrics(points, target))
    assert abs(wrap_angles(scores["rotation_offset"] - offset)) < 1e-7
    assert 0 <= scores.pop("rotation_offset") < TAU
    perfect = dict.fromkeys(("correlation", "scale_factor", "velocity_correlation", "variance_ratio"), 1)
    assert scores == pytest.approx({"error": 0, "is_reflected": float(reflected), **perfect}, abs=1e-7)
    assert F.embedding_quality(points, target, key="test_error").item() == pytest.approx(0, abs=1e-7)
    assert F.manifold_reconstruction_score(points, target)["overall_reconstruction_score"].item() == pytest.approx(1)


@given(seeds, st.integers(1, 80), st.sampled_from([0.01, 1, 100]), st.sampled_from([0, 2, 8, 9]), st.booleans())
def test_no_offset_beats_the_one_returned(seed, n, noise, grid, allow_reflection):
    rng = np.random.default_rng(seed)
    angles = rng.uniform(-3, 3, n)
    target = wrap_angles(rng.choice([-1, 1]) * angles + rng.uniform(0, TAU) + rng.normal(0, noise, n))
    if grid:  # binned angles: many ties, and antipodes that coincide
        angles, target = (np.round(array * grid / TAU) * TAU / grid for array in (angles, target))
    offset, error, is_reflected = map(float, F.circular_alignment(target, angles, allow_reflection=allow_reflection))
    signs = (1, -1) if allow_reflection else (1,)
    assert error == pytest.approx(reference.compute_min_circular_error(target, angles, signs), abs=1e-11)
    assert error == pytest.approx(
        np.abs(wrap_angles(target - (1 - 2 * is_reflected) * angles - offset)).mean(), abs=1e-12
    )


@pytest.mark.parametrize(
    ("residuals", "offset"),
    [
        ([1, 2], 1.5),
        ([-0.2, 0.6], 0.2),
        ([-0.6, 0.2], TAU - 0.2),
        ([-0.5, 0.5], 0),
        ([3, 3.4], 3.2),
        ([0, 1, 2, 2.5], 1.5),
        ([0.5, 1, 1 + PI, 2], 1.25),  # a point and its antipode cancel, so the interval goes on past them
        ([1, 1 + TAU / 3, 1 + 2 * TAU / 3], 1),
        ([0, TAU / 3, 2 * TAU / 3], 0),
        ([1, 1 + PI], 0),
        (0.3 + np.arange(1000) * TAU / 1000, 0),
        ([-1e-17], 0),
    ],
    ids=lambda value: str(np.round(value, 2))[:24],
)
def test_ties(residuals, offset, device):
    actual = F.circular_alignment(*to_device(device, np.float64(residuals), np.zeros(len(residuals))))
    assert (actual.offset.item(), actual.is_reflected.item()) == pytest.approx((offset, 0), abs=1e-12)


@pytest.mark.parametrize("bins", [4, 9, 12])
def test_ties_among_binned_angles(bins, device):
    """In whole quarter bins every cost is an exact integer, and every kink and midpoint is a step."""
    rng = np.random.default_rng(bins)
    steps = 4 * bins
    for n in rng.integers(1, 9, 100):
        target, angles = 4 * rng.integers(-bins, 2 * bins, (2, n))
        step_differences = (np.stack([target - angles, target + angles])[..., None] - np.arange(steps)) % steps
        costs = np.minimum(step_differences, steps - step_differences).sum(1)
        reflected = int(costs.min(1).argmin())
        optimal = np.tile(costs[reflected] == costs.min(), 2)
        starts = [step for step in range(steps) if optimal[step] and not optimal[step - 1]]
        offset = min(((start + (optimal[start:].argmin() - 1) / 2) % steps for start in starts), default=0)
        actual = F.circular_alignment(*to_device(device, target * TAU / steps, angles * TAU / steps))
        assert (actual.offset.item(), actual.is_reflected.item()) == pytest.approx((offset * TAU / steps, reflected))


def test_the_midpoint_is_exact_among_many_samples(device):
    residuals = np.random.default_rng(0).uniform(1, 3, 200_000)
    actual = F.circular_alignment(*to_device(device, residuals, np.zeros_like(residuals)))
    assert actual.offset.item() == pytest.approx(np.median(residuals), abs=1e-9)


def test_restricted_alignments(device):
    target = np.linspace(0, 3, 20)
    inputs = to_device(device, target, 0.25 - target)
    assert list(map(float, F.circular_alignment(*inputs))) == pytest.approx([0.25, 0, 1])
    assert list(map(float, F.circular_alignment(*inputs, allow_rotation=False))) == pytest.approx([0, 0.25, 1])
    fixed = F.reconstruction_error(*inputs[::-1], allow_rotation=False, allow_reflection=False)
    assert fixed["error"].item() == pytest.approx(np.abs(wrap_angles(2 * target - 0.25)).mean())


@pytest.mark.parametrize("sign", [1, -1])
def test_alignment_metrics_by_definition(sign, device):
    points, target = make_noisy_ring()
    points[:, 1] *= sign
    scores = to_floats(F.alignment_metrics(*to_device(device, points, target), center="fit"))
    angles = reference.compute_angles(points, reference.fit_circle_center(points))
    aligned = sign * angles + scores["rotation_offset"]
    variances = [1 - abs(np.exp(1j * array).mean()) for array in (aligned, target)]
    assert scores == pytest.approx(
        {
            "error": reference.compute_min_circular_error(target, angles),
            "correlation": reference.compute_circular_correlation(aligned, target),
            "rotation_offset": 1 + np.median(wrap_angles(target - sign * angles - 1)),
            "is_reflected": float(sign < 0),
            "scale_factor": 1,
            "velocity_correlation": np.corrcoef(wrap_angles(np.diff(aligned)), wrap_angles(np.diff(target)))[0, 1],
            "variance_ratio": variances[0] / variances[1],
        },
        abs=1e-10,
    )


@pytest.mark.parametrize("spread", [2, 1e-5])
def test_circular_correlation(spread, device):
    target, noise = spread * np.random.default_rng(0).uniform(-1, 1, (2, 100))
    angles = 2 - target + 0.3 * noise
    inputs = to_device(device, angles, target)
    same, mirrored = (reference.compute_circular_correlation(sign * angles, target) for sign in (1, -1))
    assert F.circular_correlation(*inputs).item() == pytest.approx(same, abs=1e-9)
    assert F.circular_correlation(*inputs, allow_reflection=True).item() == pytest.approx(max(same, mirrored), abs=1e-9)
