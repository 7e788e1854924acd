"""`corrmetrics reconstruction`."""

import re

import numpy as np
import pytest
from matplotlib.image import imread

import torch_corrmetrics as tcm
from tests.cli.helpers import convert_to_floats
from torch_corrmetrics import _exports, functional

RING = "reconstruction ring.npy angle.npy"


@pytest.mark.parametrize("manifold", ["circular", "spatial"])
def test_reconstruction_equals_the_functions(cli, ring, manifold, device):
    options = {"manifold": manifold}
    center = "mean" if manifold == "circular" else "auto"
    expected = functional.alignment_metrics(*ring, center=center, **options)
    decoding = functional.decoding_accuracy(*ring, split="block", **options)
    expected |= {f"decoding_{key}": value for key, value in decoding.items()}
    scores = cli.get_scores(
        f"{RING} --manifold {manifold} --center {center} --split block --device {device} --plot a.png"
    )
    assert scores == pytest.approx(convert_to_floats(expected))
    assert imread("a.png").std() > 0.05


def test_wide_embedding_is_decoded_and_angles_are_aligned(cli, ring):
    points, angle = ring
    np.save("wide.npy", np.hstack([points, points**2]))
    np.save("reflected.npy", 0.5 - angle)
    assert all(key.startswith("decoding_") for key in cli.get_scores("reconstruction wide.npy angle.npy --plot a.svg"))
    scores = cli.get_scores("reconstruction reflected.npy angle.npy --plot a.pdf")
    assert (scores["error"], scores["rotation_offset"], scores["is_reflected"]) == pytest.approx((0, 0.5, 1), abs=1e-9)
    assert "decoding_test_error" not in scores


def test_degrees(cli, ring):
    np.savetxt("degrees.txt", np.degrees(ring[1]))
    assert cli.get_scores("reconstruction ring.npy degrees.txt --degrees") == pytest.approx(cli.get_scores(RING))
    assert "--unit degrees" in cli.run("reconstruction ring.npy degrees.txt").stderr


def test_unit_errors_name_the_flags(cli, ring):
    np.savetxt("degrees.txt", np.degrees(ring[1]))
    np.savetxt("turns.txt", ring[1] + 10 * np.pi)
    assert "--embedding-unit degrees" in cli.get_error("reconstruction degrees.txt degrees.txt --degrees")
    assert "--unit degrees or --unit radians" in cli.get_error("reconstruction angle.npy turns.txt")
    command_line = "reconstruction degrees.txt turns.txt --embedding-unit degrees --unit radians --plot a.png"
    assert cli.get_scores(command_line)["error"] == pytest.approx(0, abs=1e-9)


def test_reconstruction_metrics_by_name(cli, ring):
    scores = cli.get_scores(f"{RING} --metrics decoding_accuracy circular_structure --decoder knn --k 4")
    decoding = functional.decoding_accuracy(*ring, decoder="knn", k=4)
    structure = functional.circular_structure(*ring, k=4)
    expected = {f"decoding_{key}": value for key, value in decoding.items()}
    assert scores == pytest.approx(
        convert_to_floats(expected | {f"circular_structure_{key}": value for key, value in structure.items()})
    )
    table = cli.run("reconstruction ring.npy ring.npy --manifold spatial --metrics all").stdout
    assert re.search(r"(?m)^procrustes_disparity ", table)
    assert re.search(r"left out +circular_correlation, circular_structure;", table)


@pytest.mark.parametrize("width", [2, 3])
def test_missing_values(cli, ring, width):
    points = np.hstack([ring[0], ring[0] ** 2])[:, :width]
    angle = ring[1].copy()
    points[9] = np.nan
    angle[5] = np.nan
    np.save("ring.npy", points)
    np.save("angle.npy", angle)
    assert "--nan-policy omit" in cli.get_error(RING)
    expected = functional.decoding_accuracy(points, angle, nan_policy="omit", key="test_error")
    assert cli.get_scores(f"{RING} --nan-policy omit --plot a.png")["decoding_test_error"] == pytest.approx(
        float(expected)
    )
    assert "78, without the 2 rows" in cli.run(f"{RING} --nan-policy omit").stdout


def test_new_export_is_available_in_its_command(cli, ring, monkeypatch):
    class WorstError(tcm.ReconstructionMetric):
        higher_is_better = False

        def score(self, recording):
            return recording.align().errors().max()

    monkeypatch.setitem(_exports.MODULES, "WorstError", "reconstruction.worst")
    monkeypatch.setattr(tcm, "WorstError", WorstError, raising=False)
    assert re.match(
        rf"worst_error +{WorstError()(*ring):.6g} +lower is better", cli.run(f"{RING} --metrics worst_error").stdout
    )


def test_default_split_is_blocked_folds_and_detects_sorted_rows(cli, ring):
    expected = functional.decoding_accuracy(*ring, split="blocked_folds", key="test_error").item()
    assert cli.get_scores(RING)["decoding_test_error"] == pytest.approx(expected)
    order = ring[1].argsort()
    np.save("ring.npy", ring[0][order])
    np.save("angle.npy", ring[1][order])
    assert "--split random" in cli.run(RING).stderr
    assert cli.get_scores(RING)["decoding_test_error"] is None
    assert cli.get_scores(f"{RING} --split blocked_folds")["decoding_test_error"] > 0


def test_metric_options(cli, ring):
    keys = [f"decoding_accuracy:decoder=knn:k={k}:key=test_error" for k in (3, 7)]
    scores = cli.get_scores(f"{RING} --metrics", *keys, "decoding_accuracy:split=block")
    for key, k in zip(keys, (3, 7), strict=True):
        assert scores[key] == pytest.approx(
            functional.decoding_accuracy(*ring, decoder="knn", k=k)["test_error"].item()
        )
    expected = functional.decoding_accuracy(*ring, split="block")["test_r2"].item()
    assert scores["decoding_accuracy:split=block_test_r2"] == pytest.approx(expected)


def test_k_goes_only_to_the_metrics_that_use_it(cli, ring):
    command_line = f"{RING} --metrics decoding_accuracy circular_structure"
    assert (
        cli.get_scores(f"{command_line} --k 5")["decoding_test_error"]
        == cli.get_scores(command_line)["decoding_test_error"]
    )
    assert cli.get_scores(f"{RING} --k 10 --center auto") == cli.get_scores(RING)


@pytest.mark.parametrize(
    ("command_line", "cause"),
    [
        (f"{RING} extra", "extra argument"),
        (f"{RING} --metrics procrustes_disparity", "spatial"),
        (f"{RING} --degrees --unit radians", "contradicts"),
        ("reconstruction ring.npy ring.npy", "--manifold spatial"),
        (f"{RING} --manifold spatial --degrees", "--degrees is for angles"),
        (f"{RING} --manifold round", "circular"),
        (f"{RING} --k 5", "--k 5 has no effect: it needs --decoder knn"),
        (f"{RING} --metrics decoding_accuracy:metric=cosine", "knn"),
        (f"{RING} --metrics decoding_accuracy:random_state=1", "--split random"),
        (f"{RING} --metrics alignment_metrics --split block", "--split block has no effect"),
        (f"{RING} --metrics alignment_metrics --decoder knn", "--decoder knn has no effect"),
        (f"{RING} --manifold spatial --center fit", "--center fit has no effect"),
    ],
)
def test_invalid_arguments(cli, ring, command_line, cause):
    assert cause in cli.get_error(command_line)


def test_real_data(cli, data_dir, expected):
    file = data_dir / "head_direction.npz"
    scores = cli.get_scores("reconstruction", f"{file}:embedding", f"{file}:angle")
    assert scores["error"] == expected["head_direction"]['reconstruction_error(embedding, angle)["error"]']
