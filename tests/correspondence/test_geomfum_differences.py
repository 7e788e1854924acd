"""Where the scores differ from geomfum's on purpose."""

import numpy as np
import pytest
import torch

from tests.correspondence.generated import make_random_pair
from torch_corrmetrics import GeodesicError, functional

TRIANGLE = np.array([[0.0, 0, 0], [4, 0, 0], [4, 3, 0]])
DIST = np.array([[0.0, 4, 5], [4, 0, 3], [5, 3, 0]])
INFINITE_BLOCK = np.full((3, 3), np.inf)
DISJOINT = {
    "dist_a": np.block([[DIST, INFINITE_BLOCK], [INFINITE_BLOCK, DIST]]),
    "shape_a": (np.concatenate([TRIANGLE, TRIANGLE + 10]), [[0, 1, 2], [3, 4, 5]]),
}


@pytest.mark.parametrize("source", DISJOINT)
def test_another_component_is_no_perfect_score(source):
    inputs = {"p2p21": [0, 1, 1, 0, 1, 2], "corr_a": np.arange(6), source: DISJOINT[source]}
    assert functional.geodesic_error(**inputs).item() == pytest.approx((3 + 3 * 5) / 5 / 6)
    assert functional.geodesic_error(**inputs, missing="ignore").item() == pytest.approx(3 / 5 / 3)
    assert functional.pck_auc(**inputs).item() == pytest.approx(2 / 6)
    assert functional.pck(**inputs, threshold=100) == 0.5


def test_nan_in_the_matrix_is_an_error():
    with pytest.raises(ValueError, match="`dist_a`"):
        functional.pck_auc([0, 1, 2], corr_a=[0, 1, 2], dist_a=np.where(DIST == 5, np.nan, DIST))


def test_an_empty_overlap_is_left_out():
    inputs = {"p2p21": [[1, 1, 2]] * 2, "corr_a": [0, 1, 2], "dist_a": DIST, "mask_a": [[0, 0, 0], [1, 1, 0]]}
    assert functional.partial_geodesic_error(**inputs) == 2
    assert functional.partial_geodesic_error(**inputs, average="none").tolist() == pytest.approx(
        [np.nan, 2], nan_ok=True
    )


def test_minus_one_is_not_the_last_vertex():
    assert functional.geodesic_error([0, 1, -1], corr_a=[0, 1, 2], dist_a=DIST) == 1 / 3
    assert functional.geodesic_error([0, 1, 0], corr_a=[0, 1, -1], dist_a=DIST) == 0
    assert functional.coverage_count([0, 1, -1], dist_a=DIST) == 2 / 3


def test_corr_a_alone_is_the_dense_truth():
    assert functional.geodesic_error([2, 0, 1], corr_a=[2, 0, 1], dist_a=DIST) == 0


def test_pck_auc_needs_no_mask():
    assert functional.evaluate_correspondence(p2p21=[0, 1, 0], corr_a=[0, 1, 2], dist_a=DIST)["pck_auc"] == 2 / 3


def test_dirichlet_energy_ignores_position_and_size():
    pair = make_random_pair(0)
    (vertices_a, _) = pair["shape_a"]
    (vertices_b, faces) = pair["shape_b"]
    original = {"p2p21": pair["p2p21"], "shape_a": vertices_a, "shape_b": (vertices_b, faces)}
    for transformed in (
        original | {"shape_a": 3 * vertices_a + 50},
        original | {"shape_b": (vertices_b / 7 - 2, faces)},
    ):
        torch.testing.assert_close(functional.dirichlet_energy(**transformed), functional.dirichlet_energy(**original))
        energies = [functional.dirichlet_energy(**inputs, invariant=False).item() for inputs in (original, transformed)]
        assert max(energies) > 10 * min(energies)


def test_a_mask_of_one_half_is_outside():
    assert functional.overlap_iou([1, 1], mask_a=[1, 0.5]) == 0.5
    assert functional.partial_geodesic_error([1, 1, 2], corr_a=[0, 1, 2], dist_a=DIST, mask_a=[0.5, 1, 1]) == 0


def test_rows_of_dist_a_are_true_vertices():
    inputs = {"corr_a": [0], "dist_a": [[0, 1], [3, 0]], "normalize": None}
    assert functional.geodesic_error([1], **inputs) == 1
    assert functional.partial_geodesic_error([1], mask_a=[1, 1], **inputs) == 1
    assert functional.soft_geodesic_error([[0, 1]], **inputs) == 1
    assert functional.pck([1], threshold=2, **inputs) == 1


def test_keys_are_snake_case():
    scores = functional.evaluate_correspondence(p2p21=[0], corr_a=[0], dist_a=DIST, metrics=[GeodesicError()])
    assert list(scores) == ["geodesic_error"]
