"""Degrees, unwrapped radians, and positions that are passed for angles."""

import pickle

import numpy as np
import pytest
import torch

import torch_corrmetrics as tcm
from tests.reconstruction.reference import TAU, make_noisy_ring, to_device, to_floats, wrap_angles
from torch_corrmetrics import functional as F, plot
from torch_corrmetrics._exports import get_metric_class_names, to_snake_case

RING, ANGLES = make_noisy_ring()
ESTIMATE = np.arctan2(RING[:, 1] + 1, RING[:, 0] - 3)
UNWRAPPED = ANGLES + TAU * np.arange(200)
assert_close = torch.testing.assert_close


def get_plotted_points(embedding, target, **options):
    from matplotlib.figure import Figure

    _, ax = plot.decoded_angle(embedding, target, ax=Figure().add_subplot(), **options)
    return torch.tensor(ax.collections[0].get_offsets().data)


FUNCTIONS_WITH_TARGET = {
    **{
        name: getattr(F, to_snake_case(name))
        for name in get_metric_class_names("reconstruction")
        if name != "ProcrustesDisparity"
    },
    "circular_alignment": lambda embedding, target, **options: F.circular_alignment(target, embedding, **options),
    "fit_decoder": lambda embedding, target, **options: F.fit_decoder(embedding, target, **options)(embedding),
    "decoded_angle": get_plotted_points,
}


@pytest.mark.parametrize("name", FUNCTIONS_WITH_TARGET)
def test_the_unit_of_the_target(name, device):
    embedding, radians, degrees, unwrapped = to_device(
        device, RING if name == "CircularStructure" else ESTIMATE, ANGLES, np.degrees(ANGLES), UNWRAPPED
    )
    function = FUNCTIONS_WITH_TARGET[name]
    assert_close(function(embedding, degrees, unit="degrees"), function(embedding, radians))
    assert_close(function(embedding, unwrapped, unit="radians"), function(embedding, radians))
    for target in (degrees, unwrapped, 500 + 20 * radians):
        with pytest.raises(ValueError, match=r'`target`.*±4π.*Pass unit="degrees" or unit="radians".*"spatial"'):
            function(embedding, target)


@pytest.mark.parametrize("name", sorted(FUNCTIONS_WITH_TARGET.keys() - {"CircularStructure"}))
def test_the_unit_of_the_embedding(name, device):
    radians, degrees, target = to_device(device, ESTIMATE, np.degrees(ESTIMATE), ANGLES)
    function = FUNCTIONS_WITH_TARGET[name]
    assert_close(
        function(degrees, target, embedding_unit="degrees"), function(radians, target, embedding_unit="radians")
    )
    if "decod" in name.lower() and name != "decoded_angle":  # a lone column is a neuron, which fires at any rate
        assert_close(function(degrees, target), function(radians, target))
    else:
        with pytest.raises(ValueError, match='Pass embedding_unit="degrees"'):
            function(degrees, np.degrees(ANGLES), unit="degrees")


def test_the_units_of_the_helpers():
    degrees = np.degrees(ANGLES)
    assert_close(F.circular_distance(degrees, 350, unit="degrees"), F.circular_distance(ANGLES, np.radians(350)))
    assert_close(F.circular_diff(degrees, unit="degrees"), F.circular_diff(ANGLES))
    assert_close(F.embedding_angles(degrees, embedding_unit="degrees"), F.embedding_angles(ANGLES))
    degrees[0] = np.nan
    for call in (
        lambda: F.circular_distance(0, degrees),
        lambda: F.circular_distance(-degrees, 0),
        lambda: F.circular_diff(degrees),
        lambda: F.embedding_angles(degrees, nan_policy="omit"),
    ):
        with pytest.raises(ValueError, match="±4π"):
            call()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_two_turns_pass_however_they_round(dtype):
    two_turns = torch.linspace(-2 * TAU, 2 * TAU, 50, dtype=torch.float64).to(dtype)
    assert F.reconstruction_error(two_turns, two_turns, key="error").item() == pytest.approx(0, abs=1e-12)


def test_unchecked_degrees_are_caught_at_the_end():
    metric = tcm.ReconstructionError(validate_args=False)
    metric.update(RING, np.degrees(ANGLES))
    for call in (metric.compute, lambda: F.reconstruction_error(RING, np.degrees(ANGLES), validate_args=False)):
        with pytest.raises(ValueError, match="±4π"):
            call()


def test_a_loaded_state_is_read_in_the_unit_of_the_metric():
    saved, stated, unstated = (tcm.ReconstructionError(unit=unit) for unit in ("degrees", "degrees", None))
    saved.persistent(True)
    saved.update(RING, np.degrees(ANGLES))
    for metric in (stated, unstated):
        metric.load_state_dict(saved.state_dict())
    assert_close(stated.compute(), F.reconstruction_error(RING, ANGLES))
    with pytest.raises(ValueError, match="±4π"):
        unstated.compute()


def test_a_constant_speed_in_degrees():
    with pytest.warns(UserWarning, match="constant speed"):
        scores = F.alignment_metrics(RING, torch.linspace(0, 3000, 200), unit="degrees")
    assert scores["velocity_correlation"].isnan()


def test_an_embedding_of_angles_is_decoded_across_its_wrap():
    rotated = (2 - ANGLES) % TAU
    assert to_floats(F.manifold_reconstruction_score(rotated, ANGLES))["overall_reconstruction_score"] == pytest.approx(
        1
    )
    assert F.decoding_accuracy(rotated, ANGLES, embedding_unit="radians")["test_error"] < 1e-9
    decoder = pickle.loads(pickle.dumps(F.fit_decoder(np.degrees(rotated), ANGLES, embedding_unit="degrees")))
    assert decoder(np.degrees(rotated)).numpy() == pytest.approx(wrap_angles(ANGLES))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tcm.ReconstructionError(unit="deg"), "`unit`.*'deg'"),
        (lambda: F.circular_diff(ANGLES, unit="turns"), "`unit`.*'turns'"),
        (lambda: tcm.DecodingAccuracy(manifold="spatial", unit="degrees"), "`unit` is for angles"),
        (lambda: tcm.ProcrustesDisparity(embedding_unit="degrees"), "`embedding_unit` is for angles"),
        (lambda: F.reconstruction_error(RING, ANGLES, embedding_unit="degrees"), r"holds \[200, 2\] points"),
    ],
)
def test_a_unit_that_does_not_apply(call, message):
    with pytest.raises(ValueError, match=message):
        call()
