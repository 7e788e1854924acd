"""Inputs that would give a plausible but wrong score without validation."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import torch_corrmetrics as cm
from tests.common.helpers import assert_same
from tests.correspondence.generated import collate_lists, collate_padded, make_random_pair
from torch_corrmetrics import functional

PAIR = make_random_pair(0, (6, 7), (6, 6), has_missing=False)
TRUTH = {name: PAIR[name] for name in ("corr_a", "corr_b")}
MESH = TRUTH | {name: PAIR[name] for name in ("p2p21", "shape_a", "shape_b")}


def truncate_faces(mesh):
    return mesh[0], mesh[1][:15]


def test_half_a_matrix_is_refused_in_any_pair_and_whatever_the_padding():
    pairs = [make_random_pair(0), make_random_pair(1, (3, 4))]
    for collate in (collate_lists, collate_padded):
        with pytest.raises(ValueError, match=r"`dist_a` .* half a matrix"):
            functional.evaluate_correspondence(collate([pairs[0], pairs[1] | {"dist_a": pairs[1]["dist_a"].tril()}]))
    with pytest.raises(ValueError, match=r"`dist_a` .* neighbour graph"):
        functional.pck(PAIR["p2p21"], dist_a=PAIR["dist_a"] * (PAIR["dist_a"] < 2), **TRUTH)


@pytest.mark.parametrize(
    ("name", "side", "options"),
    [
        ("geodesic_error", "shape_a", {}),
        ("pck", "shape_a", {"dist_a": PAIR["dist_a"], "normalize": "sqrt_area"}),
        ("soft_geodesic_error", "shape_a", {"soft_perm_ba": [PAIR["soft_perm_ba"]] * 2}),
        ("bijectivity_error", "shape_a", {"p2p12": PAIR["p2p12"]}),
        ("evaluate_correspondence", "shape_a", {"dist_a": PAIR["dist_a"]}),
        ("evaluate_correspondence", "shape_b", {}),
    ],
)
def test_a_mesh_that_lost_its_faces_is_refused(name, side, options):
    with pytest.raises(ValueError, match=f"of pair 1 lies on vertices that are in no face of `{side}`"):
        getattr(functional, name)(
            **collate_lists([MESH] * 2) | options | {side: [MESH[side], truncate_faces(MESH[side])]}
        )


def test_vertices_of_no_face_matter_only_under_the_truth():
    vertices, faces = PAIR["shape_a"]
    with_stray_vertices = MESH | {"shape_a": (torch.cat([vertices, vertices + 0.1]), faces)}
    assert_same(functional.geodesic_error(**with_stray_vertices), functional.geodesic_error(**MESH))
    assert functional.geodesic_error(
        [0] * 10, corr_a=[0] * 9 + [50], shape_a=with_stray_vertices["shape_a"]
    ) == pytest.approx(0.1)
    truncated = MESH | {"shape_a": truncate_faces(PAIR["shape_a"])}
    assert functional.euclidean_error(**truncated) == functional.euclidean_error(**MESH)


def test_an_unwelded_mesh_has_the_coverage_of_the_welded_one():
    vertices, faces = PAIR["shape_a"]
    unwelded = vertices[faces.flatten()], torch.arange(faces.numel()).view(-1, 3)
    copies = torch.tensor([0, 7, 8, 50, 90])
    p2p21 = faces.flatten()[copies]
    expected = functional.coverage(p2p21, shape_a=(vertices, faces))
    assert_same(functional.coverage(copies, shape_a=unwelded), expected)
    assert_same(functional.coverage([p2p21, copies], shape_a=[(vertices, faces), unwelded]), expected)


@pytest.mark.parametrize("key", ["corr_B", "corrb", "Mask_A", "Index", "_n_a"])
def test_a_misspelled_key_is_refused(key):
    result = {"p2p21": [0, 1], "corr_a": [0, 1], "dist_a": [[0, 1], [1, 0]], key: [1, 0], 3: "no name"}
    for argument in (result, [result]):
        with pytest.raises(ValueError, match=f"the key '{key}' but no"):
            functional.evaluate_correspondence(argument)
    assert functional.evaluate_correspondence(result | {key: None})["geodesic_error"] == 0


def test_a_key_that_resembles_a_present_input_is_ignored():
    result = {"P2P21": "logits", "corr_a": [0, 1], "corr_A": "raw", "dist_a": [[0, 1], [1, 0]]}
    assert functional.evaluate_correspondence(result, p2p21=[0, 1])["geodesic_error"] == 0


@pytest.mark.parametrize("name", ["ulrssm", "dpc"])
def test_a_mask_does_not_affect_an_unmasked_protocol(name):
    evaluator = cm.CorrespondenceEvaluator.from_protocol(name)
    inputs = MESH | {"corr_a": "identity", "corr_b": None}
    inputs["p2p21"] = torch.arange(36).where(torch.arange(36) < 18, 0)
    assert_same(evaluator(inputs, mask_a=torch.arange(42) < 18), evaluator(inputs))


def test_logits_are_no_overlap_scores():
    for logits in ([0.4, -1.5], [0.4, 3.0]):
        with pytest.raises(ValueError, match=r"`overlap_ab` must lie between 0 and 1.*sigmoid"):
            functional.overlap_iou(logits, mask_a=[1, 0])
        with pytest.raises(ValueError, match="`overlap_ba` must lie between 0 and 1"):
            functional.overlap_pck_auc([0, 1], overlap_ba=logits, corr_a=[0, 1], dist_a=1 - np.eye(2))
    assert functional.overlap_iou([[0.4, -1.5], [7.0]], mask_a=[[1, 0], [1]], threshold=0) == 1


def test_a_function_drops_no_curve():
    scores = functional.evaluate_correspondence(MESH, metrics=[cm.PCKCurve(), cm.PCK()])
    assert_same(scores, {"pck_curve": functional.pck_curve(**MESH), "pck": functional.pck(**MESH)})


@pytest.mark.parametrize("is_stacked", [True, False])
def test_a_ground_truth_padded_with_zeros_is_refused(is_stacked, device):
    def score_padded(padding_row_count, padding_value):
        rows = [torch.arange(1, 30), torch.arange(1, 30 - padding_row_count)]
        truth = pad_sequence(rows, batch_first=True, padding_value=padding_value).to(device)
        truth = truth if is_stacked else [truth[0, :2], truth[1]]
        return functional.geodesic_error([PAIR["p2p21"]] * 2, dist_a=PAIR["dist_a"], corr_a=truth, corr_b=truth)

    with pytest.raises(ValueError, match=r"`corr_b` of pair 1 are all \(0, 0\).*pad with −1"):
        score_padded(4, 0)
    assert score_padded(4, -1) > 0
    assert score_padded(3, 0) != score_padded(3, -1)


def test_a_ground_truth_may_end_in_zeros_on_one_side():
    inputs = {"p2p21": [0] * 6, "dist_a": PAIR["dist_a"]}
    assert functional.geodesic_error(**inputs, corr_a=[0] * 6) == 0
    assert functional.geodesic_error(**inputs, corr_a=[0] * 4, corr_b=[0, 0, 1, 0]) == 0
    assert (
        functional.geodesic_error(**inputs | {"p2p21": [[0] * 6] * 2}, corr_a=[[0], [0] * 4], corr_b=[[0], [1] * 4])
        == 0
    )
