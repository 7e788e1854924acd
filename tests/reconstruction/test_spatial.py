import itertools
import warnings

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy.stats import ortho_group

from tests.reconstruction import reference
from tests.reconstruction.reference import make_noisy_map, pad_to_common_width, seeds, to_device, to_floats
from torch_corrmetrics import functional as F

ALIGNMENTS = [
    dict(zip(("allow_rotation", "allow_reflection", "allow_scaling"), values, strict=True))
    for values in itertools.product((True, False), repeat=3)
]


@pytest.mark.parametrize("widths", [(1, 1), (2, 2), (3, 3), (1, 2), (2, 1), (2, 4), (5, 2)], ids=str)
def test_procrustes_by_definition(widths, device):
    for alignment, seed in itertools.product(ALIGNMENTS, range(3)):
        embedding, target = make_noisy_map(40, *widths, seed)
        inputs = to_device(device, embedding, target)
        (x, y) = pad_to_common_width(embedding, target)
        expected = reference.fit_procrustes(target, embedding, **alignment)(embedding)
        fit = F.procrustes(*inputs[::-1], **alignment)
        aligned, disparity, rotation, scale, is_reflected = (part.cpu().numpy()[()] for part in fit)
        assert aligned == pytest.approx(scale * (x - x.mean(0)) @ rotation + y.mean(0))
        assert aligned[:, : widths[1]] == pytest.approx(expected[:, : widths[1]])
        assert rotation @ rotation.T == pytest.approx(np.eye(max(widths)), abs=1e-12)
        assert np.linalg.det(rotation) == pytest.approx(1 - 2 * is_reflected)
        assert not is_reflected or (alignment["allow_reflection"] and widths[0] == widths[1])
        assert alignment["allow_rotation"] or np.abs(rotation) == pytest.approx(np.eye(max(widths)))
        assert disparity == pytest.approx(np.linalg.norm(expected - y))
        assert F.procrustes_disparity(*inputs, **alignment).item() == pytest.approx(disparity)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore" if scale == 0 else "error")
            scores = to_floats(F.reconstruction_error(*inputs, manifold="spatial", **alignment))
        centred = [(array - array.mean(0)).ravel() for array in (expected, y)]
        assert scores == pytest.approx(
            {
                "error": np.linalg.norm(expected - y, axis=1).mean(),
                "correlation": np.corrcoef(centred)[0, 1] if scale else np.nan,
                "rotation_offset": 0,
                "is_reflected": is_reflected,
                "scale_factor": scale,
            },
            nan_ok=True,
        )


@given(seeds, st.integers(2, 4), st.integers(0, 20), st.floats(-4, 4))
def test_a_perfect_map_scores_perfectly(seed, width, extra, log_scale):
    rng = np.random.default_rng(seed)
    target = rng.exponential(1, (50, width)) ** 2 + rng.normal(0, 1e3, width)
    rotation = ortho_group.rvs(width + extra, random_state=rng)
    scale = 10**log_scale
    embedding = (target @ rotation[:width] + rng.normal(0, 1e3, width + extra)) / scale
    scores = to_floats(F.alignment_metrics(embedding, target, manifold="spatial"))
    assert scores.pop("scale_factor") == pytest.approx(scale)
    is_reflected = float(not extra and np.linalg.det(rotation) < 0)
    assert scores == pytest.approx(
        {"error": 0, "correlation": 1, "rotation_offset": 0, "is_reflected": is_reflected}, abs=1e-9
    )
    assert F.embedding_quality(embedding, target, manifold="spatial")["test_error"].item() == pytest.approx(0, abs=1e-9)
    overall = F.manifold_reconstruction_score(embedding, target, manifold="spatial")["overall_reconstruction_score"]
    assert overall.item() == pytest.approx(1)


@given(seeds, st.booleans())
def test_no_rotation_beats_the_one_returned(seed, allow_reflection):
    embedding, target = make_noisy_map(20, seed=seed)
    x, y = ((array - array.mean(0)) @ [1, 1j] for array in (embedding, target))
    rotations = np.exp(1j * np.linspace(0, 2 * np.pi, 5000))[:, None]
    best = min(np.linalg.norm(rotations * array - y, axis=1).min() for array in (x, x.conj())[: 1 + allow_reflection])
    actual = F.procrustes(target, embedding, allow_reflection=allow_reflection, allow_scaling=False).disparity.item()
    assert best - 1e-3 < actual <= best + 1e-10


@given(seeds, st.floats(-6, 6), st.floats(-6, 6))
def test_the_overall_score_has_no_unit(seed, log_target_unit, log_embedding_unit):
    embedding, target = make_noisy_map(60, 3, seed=seed)
    options = {"manifold": "spatial", "key": "overall_reconstruction_score"}
    rescaled = F.manifold_reconstruction_score(
        embedding * 10**log_embedding_unit, target * 10**log_target_unit, **options
    )
    assert rescaled.item() == pytest.approx(
        F.manifold_reconstruction_score(embedding, target, **options).item(), abs=1e-10
    )


@pytest.mark.parametrize("offset", [0, 1e6])
def test_a_tie_takes_the_proper_rotation(offset, device):
    for seed in range(8):
        embedding, target = make_noisy_map(30, 1, seed=seed)
        assert not F.procrustes(*to_device(device, target, embedding * [0.3, -0.7] + offset)).is_reflected
    flat = np.column_stack([-target[:, 0], np.full(30, offset + 0.1)])
    assert F.procrustes(*to_device(device, target, flat), allow_rotation=False).rotation.tolist() == [[-1, 0], [0, -1]]


def test_far_from_the_origin(device):
    embedding, target = make_noisy_map()
    near, far = (
        F.reconstruction_error(*to_device(device, embedding + factor, target + factor), manifold="spatial")
        for factor in (0, 1e6)
    )
    assert to_floats(far) == pytest.approx(to_floats(near), rel=1e-8)


def test_a_track_keeps_its_shape():
    track = np.array([0.0, 1, 5])
    assert F.procrustes(track, 2 - track).aligned.tolist() == pytest.approx(track.tolist())
    assert F.procrustes(track[:, None], 2 - track).aligned.shape == (3, 1)
