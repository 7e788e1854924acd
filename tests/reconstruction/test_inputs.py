"""Gaps in the tracking, degenerate recordings and bad input."""

import numpy as np
import pandas as pd
import pytest
import torch

import torch_corrmetrics as tcm
from tests.reconstruction import reference
from tests.reconstruction.reference import make_noisy_map, make_noisy_ring, make_ring, to_device, to_floats, wrap_angles
from torch_corrmetrics import functional as F
from torch_corrmetrics._exports import to_snake_case

RING, ANGLES = make_noisy_ring()
MAP, POSITION = make_noisy_map()
GAPS = [0, 7, 8, 9, 50, 199]
COMPLETE_ROWS = np.delete(np.arange(200), GAPS)
INPUTS = {
    tcm.ReconstructionError: (RING, ANGLES),
    tcm.AlignmentMetrics: (RING, ANGLES),
    tcm.CircularCorrelation: (RING[:, 0], ANGLES),
    tcm.CircularStructure: (RING, ANGLES),
    tcm.ProcrustesDisparity: (MAP, POSITION),
    tcm.EmbeddingQuality: (RING, ANGLES),
    tcm.DecodingAccuracy: (RING, ANGLES),
    tcm.ManifoldReconstructionScore: (RING, ANGLES),
}
every_metric = pytest.mark.parametrize("metric", INPUTS)


def get_function(metric):
    return getattr(F, to_snake_case(metric.__name__))


def insert_gaps(embedding, target):
    embedding = embedding.copy()
    target = target.copy()
    embedding.reshape(200, -1)[GAPS[:2], 0] = target[GAPS[2:]] = np.nan
    return embedding, target


def get_nan_keys(call, cause):
    """The entries that are NaN, given that the call warns exactly once, of `cause`."""
    with pytest.warns(UserWarning, match=cause) as caught:
        result = call()
    assert len(caught) == 1
    entries = result if isinstance(result, dict) else {"value": result}
    undefined = {key for key, value in entries.items() if value.isnan().all()}
    return "all" if undefined == set(entries) else undefined


@every_metric
def test_gaps(metric, device):
    embedding, target = INPUTS[metric]
    expected = get_function(metric)(*to_device(device, embedding[COMPLETE_ROWS], target[COMPLETE_ROWS], COMPLETE_ROWS))
    inputs_with_gaps = to_device(device, *insert_gaps(embedding, target))
    torch.testing.assert_close(get_function(metric)(*inputs_with_gaps, nan_policy="omit"), expected)
    streamed = metric(nan_policy="omit").to(device)
    for batch in zip(*(array.split([7, 3, 190]) for array in inputs_with_gaps), strict=True):
        streamed.update(*batch)
    torch.testing.assert_close(streamed.compute(), expected)
    masked = np.ma.array(target.copy())
    masked[GAPS] = np.ma.masked
    torch.testing.assert_close(get_function(metric)(embedding, masked, nan_policy="omit"), expected, check_device=False)
    with pytest.raises(ValueError, match=r'`target` must be finite, but holds nan in row 0.*nan_policy="omit"'):
        get_function(metric)(embedding, masked)
    assert get_nan_keys(lambda: get_function(metric)(*inputs_with_gaps, validate_args=False), "hold NaN") == "all"
    assert get_nan_keys(lambda: get_function(metric)(embedding, target * np.nan, nan_policy="omit"), "no data") == "all"


def test_no_velocity_spans_a_gap():
    angles = reference.compute_angles(RING, (3, -1))
    inputs_with_gaps = insert_gaps(angles, ANGLES)
    steps = wrap_angles(np.diff(inputs_with_gaps))
    expected = np.corrcoef(steps[:, ~np.isnan(steps).any(0)])[0, 1]
    assert F.alignment_metrics(*inputs_with_gaps, nan_policy="omit")["velocity_correlation"].item() == pytest.approx(
        expected
    )
    every_other = 2 * np.arange(200)
    assert get_nan_keys(lambda: F.alignment_metrics(RING, ANGLES, every_other), "differ by 1") == {
        "velocity_correlation"
    }


def test_helpers_skip_gaps(device):
    assert_close = torch.testing.assert_close
    omit = {"nan_policy": "omit"}
    (points, angles) = to_device(device, *insert_gaps(RING, ANGLES))
    complete_inputs = to_device(device, RING[COMPLETE_ROWS], ANGLES[COMPLETE_ROWS])
    assert_close(
        F.circular_alignment(angles, points[:, 0], **omit),
        F.circular_alignment(complete_inputs[1], complete_inputs[0][:, 0]),
    )
    assert_close(
        F.fit_decoder(points, angles, **omit)(complete_inputs[0]), F.fit_decoder(*complete_inputs)(complete_inputs[0])
    )
    actual = F.embedding_angles(points, **omit)
    is_complete = ~points.isnan().any(1)
    assert_close(actual[is_complete], F.embedding_angles(points[is_complete]))
    assert actual[~is_complete].isnan().all()
    fit = F.procrustes(angles, points, **omit)
    assert_close(fit._replace(aligned=fit.aligned[COMPLETE_ROWS]), F.procrustes(*complete_inputs[::-1]))
    for helper in (F.procrustes, F.circular_alignment, F.fit_decoder):
        with pytest.raises(ValueError, match="nan_policy"):
            helper(angles, angles)
        with pytest.raises(ValueError, match="no data"):
            helper(angles * np.nan, angles, **omit)


@every_metric
def test_fewer_than_three_samples(metric):
    embedding, target = (array[:2] for array in INPUTS[metric])
    assert get_nan_keys(lambda: metric()(embedding, target), "3 samples") == "all"
    assert get_nan_keys(lambda: metric()([], []), "no data") == "all"
    with pytest.raises(ValueError, match=r"3 samples.*there are 2"):
        get_function(metric)(embedding, target)


def test_a_split_with_an_empty_side():
    assert (
        get_nan_keys(lambda: tcm.DecodingAccuracy(0.1, split="block")(RING[:9], ANGLES[:9]), "0 to train on") == "all"
    )
    with pytest.raises(ValueError, match="0 to test on"):
        F.embedding_quality(RING, ANGLES, train_fraction=1 - 1e-13, split="random")


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("line", [ANGLES[:, None] * [0.3, 0.7] + 1e3, RING * [1, 0]], ids=["slanted", "dead neuron"])
def test_collinear_points(line, dtype, device):
    points, target = to_device(device, line.astype(dtype), ANGLES)
    for function in (F.alignment_metrics, F.circular_structure, F.embedding_quality, F.manifold_reconstruction_score):
        assert get_nan_keys(lambda function=function: function(points, target), "collinear") == "all"
    assert get_nan_keys(lambda: F.embedding_angles(points), "collinear") == "all"


def test_a_constant_embedding(device):
    points, angles, position = to_device(device, np.full((200, 2), 0.1), ANGLES, POSITION)
    for call, undefined in [
        (lambda: F.reconstruction_error(points, angles), "all"),
        (lambda: F.circular_structure(points, center="mean"), "all"),
        (lambda: F.circular_correlation(points[:, 0], angles, allow_reflection=True), "all"),
        (lambda: F.alignment_metrics(points[:, 0], angles), {"correlation", "velocity_correlation"}),
        (lambda: F.embedding_quality(points[:, 0], angles), "all"),
        (lambda: F.reconstruction_error(points, position, manifold="spatial"), {"correlation", "scale_factor"}),
        (lambda: F.procrustes_disparity(points, position), "all"),
        (lambda: F.manifold_reconstruction_score(points, position, manifold="spatial"), {"correlation"}),
    ]:
        assert get_nan_keys(call, "embedding is constant") == undefined


def test_a_constant_target(device):
    points, angles, position = to_device(device, RING, np.full(200, 0.1), np.full((200, 2), 1e6 + 0.1))
    for function in (F.embedding_quality, F.decoding_accuracy, F.manifold_reconstruction_score):
        assert get_nan_keys(lambda f=function: f(points, angles), "target is constant") == "all"
        assert get_nan_keys(lambda f=function: f(points, position, manifold="spatial"), "target is constant") == "all"
    assert (
        get_nan_keys(lambda: F.reconstruction_error(points, position, manifold="spatial"), "target is constant")
        == "all"
    )
    undefined = {"correlation", "velocity_correlation", "variance_ratio"}
    assert get_nan_keys(lambda: F.alignment_metrics(points, angles), "target is constant") == undefined
    position[:, 0] = points[:, 0]
    assert get_nan_keys(lambda: F.decoding_accuracy(points, position, manifold="spatial"), "an axis") == {"test_r2"}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_constant_speed(dtype, device):
    steady = torch.linspace(0, 6, 200, dtype=dtype, device=device)
    points, target = to_device(device, RING, ANGLES)
    steady_ring = torch.stack([steady.cos(), steady.sin()], dim=1) + 5
    for inputs in ((points, steady), (steady, target), (steady_ring, target), (steady_ring, steady)):
        assert get_nan_keys(lambda x=inputs: F.alignment_metrics(*x), "constant speed") == {"velocity_correlation"}
    nearly_steady = steady + 1e-4 * target.sin().to(dtype)
    assert F.alignment_metrics(nearly_steady, nearly_steady)["velocity_correlation"].item() == pytest.approx(1)


@pytest.mark.parametrize("scale", [1e-300, 1e-200, 1e-120, 1e120, 1e200, 1e300])
def test_coordinates_of_any_magnitude(scale, device):
    assert_close = torch.testing.assert_close
    points, angles, embedding, position = to_device(device, RING, ANGLES, MAP, POSITION)
    for metric in INPUTS.keys() - {tcm.CircularCorrelation, tcm.ProcrustesDisparity}:
        assert_close(get_function(metric)(points * scale, angles), get_function(metric)(points, angles))
    assert_close(F.embedding_angles(points * scale), F.embedding_angles(points))
    for metric in (tcm.AlignmentMetrics, tcm.EmbeddingQuality, tcm.DecodingAccuracy, tcm.ManifoldReconstructionScore):
        for x_scale, y_scale in ((scale, 1), (1, scale), (scale, scale)):
            actual = to_floats(get_function(metric)(embedding * x_scale, position * y_scale, manifold="spatial"))
            for key, expected in to_floats(get_function(metric)(embedding, position, manifold="spatial")).items():
                unit = y_scale if key.endswith(("error", "gap")) else y_scale / x_scale if key == "scale_factor" else 1
                assert actual[key] / unit == pytest.approx(expected), key
    for allow_scaling in (True, False):
        fit, plain = (
            F.procrustes(position * factor, embedding * factor, allow_scaling=allow_scaling) for factor in (scale, 1)
        )
        assert_close(fit._replace(aligned=fit.aligned / scale, disparity=fit.disparity / scale), plain)
    mixed = embedding * embedding.new_tensor([scale, 1])
    assert_close(
        F.fit_decoder(mixed, position, "spatial")(mixed), F.fit_decoder(embedding, position, "spatial")(embedding)
    )


def test_an_unused_option_is_accepted_at_its_default():
    defaults = {"k": 10, "metric": "euclidean", "random_state": 42}
    assert F.decoding_accuracy(RING, ANGLES, **defaults) == F.decoding_accuracy(RING, ANGLES)


@pytest.mark.parametrize("helper", [F.procrustes, F.circular_alignment, F.fit_decoder, F.circular_distance])
def test_helpers_refuse_rows_in_different_orders(helper):
    series = pd.Series(ANGLES, index=[f"frame{row}" for row in range(200)])
    with pytest.raises(ValueError, match="different orders"):
        helper(series, series[::-1])


def test_options_from_numpy():
    actual = F.embedding_quality(RING, -ANGLES, allow_reflection=np.False_, train_fraction=np.float64(0.5))
    assert actual == F.embedding_quality(RING, -ANGLES, allow_reflection=False, train_fraction=0.5)


@every_metric
@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float16, bool])
def test_any_dtype(metric, dtype, device):
    embedding, target = (np.abs(array).round().astype(dtype) for array in INPUTS[metric])
    if dtype is bool:
        embedding, target = (array > np.median(array, axis=0) for array in INPUTS[metric])
    expected = get_function(metric)(*to_device(device, np.float64(embedding), np.float64(target)))
    torch.testing.assert_close(get_function(metric)(*to_device(device, embedding, target)), expected)


@every_metric
def test_inputs_are_not_modified(metric):
    inputs = [array.copy() for array in INPUTS[metric]]
    get_function(metric)(*inputs)
    assert all(np.array_equal(after, before) for after, before in zip(inputs, INPUTS[metric], strict=True))


@pytest.mark.parametrize("split", ["blocked_folds", "random", "block"])
def test_wide_features_are_not_modified(split):
    features = np.tile(RING, 10)
    F.decoding_accuracy(features, ANGLES, split=split)
    assert np.array_equal(features, np.tile(RING, 10))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.reconstruction_error(RING, ANGLES[1:]), "`embedding` has 200 and `target` has 199"),
        (lambda: F.reconstruction_error(RING, POSITION), r'`target`.*manifold="spatial".*\[200, 2\]'),
        (lambda: F.reconstruction_error(np.ones((200, 3)), ANGLES), r"`embedding` must be \[n, 2\].*\[200, 3\]"),
        (lambda: F.circular_structure(ANGLES), r"`embedding` must be \[n, 2\].*\[200\]"),
        (lambda: F.circular_correlation(RING, ANGLES), r"`angles`.*\[200, 2\]"),
        (lambda: F.decoding_accuracy(np.ones((200, 2, 2)), ANGLES), r"`embedding`.*\[200, 2, 2\]"),
        (lambda: F.decoding_accuracy(np.ones((200, 0)), ANGLES), r"`embedding`.*\[200, 0\]"),
        (lambda: F.decoding_accuracy(RING * np.inf, ANGLES, nan_policy="omit"), "`embedding`.*inf in row 0"),
        (lambda: tcm.ReconstructionError("ring"), "`manifold`.*'ring'"),
        (lambda: tcm.ProcrustesDisparity("circular"), "`manifold`.*'circular'"),
        (lambda: tcm.ReconstructionError(center="median"), "`center`.*'median'"),
        (lambda: tcm.ReconstructionError(nan_policy="drop"), "`nan_policy`.*'drop'"),
        (lambda: tcm.ReconstructionError(allow_scaling="no"), "`allow_scaling`.*'no'"),
        (lambda: tcm.AlignmentMetrics("spatial", key="variance_ratio"), "`key`.*'variance_ratio'"),
        (lambda: tcm.EmbeddingQuality(80), "`train_fraction`.*80"),
        (lambda: tcm.EmbeddingQuality(random_state=None), "`random_state`.*None"),
        (lambda: tcm.EmbeddingQuality(random_state=2**32), "`random_state`.*4294967296"),
        (lambda: F.reconstruction_error(np.ones((200, 3)), ANGLES), "PCA.*decoding_accuracy"),
        (lambda: F.circular_structure(np.ones((200, 5))), "PCA.*decoding_accuracy"),
        (lambda: tcm.DecodingAccuracy(k=3), '`k` is 3.*decoder="knn"'),
        (lambda: tcm.DecodingAccuracy(metric="cosine"), '`metric`.*decoder="knn"'),
        (lambda: tcm.DecodingAccuracy(decoder="knn", random_state=1), '`random_state`.*split="random"'),
        (lambda: tcm.EmbeddingQuality(split="block", random_state=1), '`random_state`.*split="random"'),
        (lambda: tcm.ManifoldReconstructionScore(random_state=1), '`random_state`.*split="random"'),
        (lambda: tcm.ProcrustesDisparity(center="fit"), '`center`.*manifold="circular"'),
        (lambda: tcm.AlignmentMetrics(allow_scaling=False), '`allow_scaling`.*manifold="spatial"'),
        (lambda: tcm.DecodingAccuracy(split="last"), "`split`.*'last'"),
        (lambda: tcm.ManifoldReconstructionScore({"error": 1}), "`weights`.*'error'"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_key_sets_higher_is_better():
    keys = ("error", "correlation", "rotation_offset")
    assert [tcm.ReconstructionError(key=key).higher_is_better for key in keys] == [False, True, None]
    assert tcm.ReconstructionError(key="error")(make_ring(ANGLES), ANGLES).item() == pytest.approx(0, abs=1e-12)


def test_a_small_float32_ring_far_from_the_origin_is_not_collinear():
    points = np.float32(0.3 * RING + 1e6)
    assert to_floats(F.reconstruction_error(points, ANGLES)) == to_floats(
        F.reconstruction_error(np.float64(points), ANGLES)
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda wide: F.procrustes(wide[:, :1], wide),
        lambda wide: F.procrustes_disparity(wide, wide),
        lambda wide: F.circular_structure(wide[:2].T, k=900_000),
        lambda wide: F.circular_distance(wide[0], wide[0, :, None]),
    ],
)
def test_jobs_that_exceed_memory_are_refused(call):
    with pytest.raises(MemoryError, match="would need"):
        call(np.random.default_rng(0).random((3, 10**6)))
