"""Every metric against its definition, in every form that a batch can take."""

import numpy as np
import pytest
import torch

from tests.common.helpers import map_tensors
from tests.correspondence import reference
from tests.correspondence.generated import collate_lists, collate_padded, collate_stacks, make_random_pair
from torch_corrmetrics import functional
from torch_corrmetrics.correspondence._core.batch import Batch

DISTANCE_METRICS = [
    ("geodesic_error", {}),
    ("geodesic_error", {"normalize": "sqrt_area"}),
    ("euclidean_error", {}),
    ("partial_geodesic_error", {}),
    ("bijectivity_error", {}),
    ("soft_geodesic_error", {}),
    ("soft_geodesic_error", {"tau": 0.07, "normalize": None}),
    ("pck", {"threshold": 0.4}),
    ("pck", {"threshold": 2.0, "distance": "euclidean", "normalize": None}),
    ("pck", {"threshold": 0.4, "masked": False}),
    ("pck_curve", {"t_max": 0.7, "n_steps": 9}),
    ("pck_auc", {"t_max": 0.7, "normalize": "sqrt_area"}),
    ("overlap_pck_auc", {"t_max": 0.7, "n_steps": 5, "threshold": 0.4}),
    ("edge_distortion", {}),
    ("geodesic_error", {"symmetry": "point", "normalize": "given"}),
    ("partial_geodesic_error", {"symmetry": "pair"}),
    ("euclidean_error", {"squared": True, "symmetry": "pair"}),
    ("pck_auc", {"t_max": 0.7, "symmetry": "pair", "normalize": "given", "relative": False}),
    ("overlap_pck_auc", {"t_max": 0.7, "symmetry": "point"}),
]
OTHER_METRICS = [
    *(("overlap_iou", {"side": side, "threshold": 0.4}) for side in ("a", "b", "both")),
    ("overlap_iou", {"side": "b", "threshold": 0}),
    ("coverage", {}),
    ("coverage_count", {}),
    ("dirichlet_energy", {}),
    ("dirichlet_energy", {"invariant": False}),
    ("dirichlet_energy", {"normalize": "area"}),
    ("conformal_distortion", {"key": "median"}),
    ("conformal_distortion", {"key": "collapsed_fraction"}),
    ("conformal_distortion_curve", {"t_max": 3, "n_steps": 7}),
    *(("functional_map_residuals", {"key": key}) for key in ("orthogonality", "bijectivity", "commutativity")),
]
CALLS = [(name, options | {"missing": item}) for name, options in DISTANCE_METRICS for item in ("penalize", "ignore")]
each_metric = pytest.mark.parametrize(("name", "options"), CALLS + OTHER_METRICS, ids=str)


def iterate_batches(has_missing):
    """Each form of batch, with the single pairs that it stands for."""
    equal_size_pairs = [
        make_random_pair(seed, has_missing=has_missing, is_disconnected=has_missing) for seed in range(3)
    ]
    mixed_size_pairs = [
        make_random_pair(seed, (5 - seed, 4), (4, 3 + seed), has_missing, is_disconnected=has_missing and seed == 1)
        for seed in range(3)
    ]
    yield equal_size_pairs[:1], equal_size_pairs[0]
    yield equal_size_pairs, collate_stacks(equal_size_pairs)
    yield mixed_size_pairs, collate_lists(mixed_size_pairs)
    yield mixed_size_pairs, collate_padded(mixed_size_pairs)
    # One shape A, ground truth or prediction for all.
    for names in (
        ("shape_a", "dist_a", "mask_a", "feat_a", "evals_a"),
        ("corr_a", "corr_b", "shape_b", "mask_b", "p2p12", "fmap21"),
        ("shape_a", "shape_b", "dist_a", "corr_a", "corr_b", "mask_a", "mask_b", "scale_a"),
    ):
        shared = {name: equal_size_pairs[0][name] for name in names}
        yield [pair | shared for pair in equal_size_pairs], collate_stacks(equal_size_pairs) | shared


def compute_score(name, options, inputs, **overrides):
    omitted_names = ["soft_perm_ba"] * ("tau" in options)
    omitted_names += ["mask_a"] * (name not in ("partial_geodesic_error", "pck", "pck_curve", "pck_auc", "overlap_iou"))
    result = getattr(functional, name)(
        **{k: v for k, v in inputs.items() if k not in omitted_names}, **options, **overrides
    )
    return (result[1] if name.endswith("_curve") else result).cpu().numpy()


@each_metric
@pytest.mark.parametrize("has_missing", [False, True], ids=["whole", "gaps"])
def test_definition(name, options, has_missing, device):
    for pairs, batch in iterate_batches(has_missing):
        batch = map_tensors(lambda tensor: tensor.to(device), batch)
        totals, counts = zip(
            *(getattr(reference, name)(reference.convert_to_numpy(item), **options) for item in pairs), strict=True
        )
        values = np.array([total / count for total, count in zip(totals, counts, strict=True)])
        np.testing.assert_allclose(compute_score(name, options, batch), values.mean(0), rtol=1e-10)
        for overrides in ({"validate_args": False}, {"dist_a": None}):
            inputs = {key: value for key, value in batch.items() if key not in overrides}
            np.testing.assert_allclose(
                compute_score(name, options, inputs, average="none", **overrides), values, rtol=1e-10
            )
        if "missing" in options:
            pooled = np.sum(totals, axis=0) / sum(counts)
            np.testing.assert_allclose(compute_score(name, options, batch, average="point"), pooled, rtol=1e-10)


@each_metric
def test_the_path_without_synchronization(name, options, monkeypatch):
    """A GPU runs this path under `validate_args=False`."""
    expected = [compute_score(name, options, batch, average="none") for _, batch in iterate_batches(has_missing=True)]
    monkeypatch.setattr(Batch, "may_synchronize", property(lambda self: False, lambda self, value: None), raising=False)
    for (_, batch), values in zip(iterate_batches(has_missing=True), expected, strict=True):
        np.testing.assert_allclose(
            compute_score(name, options, batch, average="none", validate_args=False), values, rtol=1e-10
        )


@pytest.mark.parametrize(("name", "options"), DISTANCE_METRICS, ids=str)
def test_missing_as_an_error(name, options):
    complete_pair = make_random_pair(0, has_missing=False)
    assert np.array_equal(
        compute_score(name, options, complete_pair, missing="error"), compute_score(name, options, complete_pair)
    )
    with pytest.raises(ValueError, match=r"`missing` is 'error'.*another component"):
        compute_score(name, options, make_random_pair(0, is_disconnected=True), missing="error")


@pytest.mark.parametrize(("name", "options"), DISTANCE_METRICS + OTHER_METRICS, ids=str)
def test_large_coordinate_offset(name, options):
    pair = make_random_pair(1)
    for side in ("shape_a", "shape_b"):
        pair[side] = pair[side][0] + 1e6, pair[side][1]
    total, count = getattr(reference, name)(reference.convert_to_numpy(pair), **options)
    np.testing.assert_allclose(compute_score(name, options, pair), total / count, rtol=1e-7)


@pytest.mark.parametrize("missing", ["penalize", "ignore"])
def test_without_mask_b_the_true_overlap_is_where_the_truth_is(missing):
    options = {"t_max": 0.7, "missing": missing}
    for pairs, batch in iterate_batches(has_missing=True):
        unmasked = [
            {name: x for name, x in reference.convert_to_numpy(item).items() if name != "mask_b"} for item in pairs
        ]
        expected = [np.divide(*reference.overlap_pck_auc(item, **options)) for item in unmasked]
        np.testing.assert_allclose(
            compute_score("overlap_pck_auc", options, batch | {"mask_b": None}, average="none"), expected
        )


def test_large_pairs_and_invalid_entries_in_a_later_block():
    pairs = [make_random_pair(seed, (27, 27), (12, 12), has_missing=bool(seed)) for seed in range(2)]
    for name, options in (("coverage", {}), ("pck_auc", {"t_max": 0.7}), ("overlap_pck_auc", {"t_max": 0.7})):
        unmasked = [{key: x for key, x in pair.items() if key != "mask_b"} for pair in pairs]
        expected = [
            np.divide(*getattr(reference, name)(reference.convert_to_numpy(pair), **options)) for pair in unmasked
        ]
        np.testing.assert_allclose(
            compute_score(name, options, collate_stacks(unmasked), average="none"), expected, rtol=1e-10
        )
        np.testing.assert_allclose(compute_score(name, options, unmasked[0]), expected[0], rtol=1e-10)
    for invalid_value in (-1, np.nan, -np.nan):
        pairs[1]["dist_a"][700, 3] = invalid_value
        with pytest.raises(ValueError, match=r"`dist_a` .* at \[700, 3\]"):
            compute_score("geodesic_error", {}, collate_stacks(pairs))


def test_point_errors_by_form_of_batch():
    pairs = [make_random_pair(seed, is_disconnected=True) for seed in range(2)]
    for pair in pairs:
        del pair["mask_a"]
    single = functional.point_errors(**pairs[1])
    assert (single.sum().item(), len(single)) == pytest.approx(
        reference.geodesic_error(reference.convert_to_numpy(pairs[1]))
    )
    assert torch.equal(functional.point_errors(**collate_lists(pairs))[1], single)
    row = functional.point_errors(**collate_stacks(pairs))[1]
    assert torch.equal(row.isnan(), (pairs[1]["corr_a"] < 0) | (pairs[1]["corr_b"] < 0))
    assert torch.equal(row[~row.isnan()], single)
    assert len(functional.point_errors(**pairs[1], missing="ignore")) < len(single)


def test_an_error_on_a_threshold_is_a_hit(device):
    thresholds = np.linspace(0, 0.2, 100)
    dist_a = torch.from_numpy(np.tile(thresholds, (100, 1))).to(device)
    curve = functional.pck_curve(np.arange(100), corr_a=np.arange(100), dist_a=dist_a, normalize=None)
    assert curve.thresholds.tolist() == thresholds.tolist()
    assert curve.pck.tolist() == pytest.approx(np.arange(1, 101) / 100)


def test_overlap_scores_are_compared_as_given():
    assert functional.overlap_iou(torch.tensor([0.7, 0.8]), mask_a=[1, 1], threshold=0.7) == 0.5  # float32's is lower
    assert functional.overlap_iou([0.1, 0.2], mask_a=[0, 0]) == 1
    assert functional.overlap_iou([0.5, 0.2], mask_b=[1, 0], side="b") == 1


def test_a_vertex_predicted_outside_the_overlap_may_be_unmatched():
    inputs = {"corr_a": [0, 1], "overlap_ba": [1, 0], "dist_a": [[0, 1], [1, 0]]}
    for missing in ("penalize", "ignore", "error"):
        assert functional.overlap_pck_auc([0, -1], missing=missing, **inputs) == 0.5
        assert functional.overlap_pck_auc([[0, -1], [1, 1]], missing=missing, **inputs) == 0.25


@pytest.mark.parametrize("invariant", [True, False])
def test_a_map_to_one_point_has_no_energy(invariant):
    pair = make_random_pair(0)
    for vertices in (pair["shape_a"][0] * 0, pair["shape_a"][0] + 0.1):
        assert (
            functional.dirichlet_energy([-1] + [3] * 15, shape_a=vertices, shape_b=pair["shape_b"], invariant=invariant)
            == 0
        )


def test_a_pair_without_a_matched_face_is_left_out():
    pair = make_random_pair(0, has_missing=False)
    shapes = {name: pair[name] for name in ("shape_a", "shape_b")}
    maps = [pair["p2p21"], torch.full((16,), -1)]
    for function in (functional.dirichlet_energy, functional.edge_distortion):
        assert function(maps, average="none", **shapes).isnan().tolist() == [False, True]
        assert function(maps, **shapes).item() == pytest.approx(function(maps[0], **shapes).item())


def test_edges_without_length_are_left_out():
    shape = [[0, 0, 0], [4, 0, 0], [4, 3, 0], [4, 3, 0]], [[0, 1, 2], [1, 2, 3]]
    assert functional.edge_distortion([0, 1, 2, 3], shape_a=shape, shape_b=shape) == 1
