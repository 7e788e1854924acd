"""The forms of a map other than vertex indices, and scores by category."""

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist
from torch.utils.data import default_collate

import torch_corrmetrics as cm
from tests.common.helpers import assert_same, map_tensors
from tests.correspondence import reference
from tests.correspondence.generated import add_predictions, collate_lists, collate_padded, make_random_pair
from torch_corrmetrics import functional

PAIRS = [
    add_predictions(make_random_pair(seed, (3 + seed, 4), (4, 5 - seed), is_disconnected=seed == 1), seed)
    for seed in range(3)
]
PAIR = PAIRS[0]
CONTEXT_NAMES = ("shape_a", "shape_b", "corr_a", "corr_b", "p2p12", "overlap_ba", "n_a", "n_b")
FEATURE_NAMES = ("feat_a", "feat_b")
SPECTRAL_NAMES = ("fmap12", "evecs_a", "evecs_b")
TRIANGLE = [[0.0, 0, 0], [4, 0, 0], [4, 3, 0]], [[0, 1, 2]]


def select_inputs(inputs, *names):
    return {name: inputs[name] for name in (*names, *CONTEXT_NAMES) if name in inputs}


def get_weight_matrix(pair):
    """Return `barycentric_ba` as dense `[n_b, n_a]` weights."""
    vertices, faces = pair["shape_a"]
    weights = np.zeros((len(pair["barycentric_ba"]), len(vertices)))
    for row, (face, *face_weights) in zip(weights, pair["barycentric_ba"].tolist(), strict=True):
        if face >= 0:
            row[faces[int(face)].numpy()] = face_weights
    return weights


def snap_weights(weights):
    return np.where(weights.any(1), weights.argmax(1), -1)


def compute_expected_errors(pair, name):
    """Return the error at each counted row of the ground truth, with inf for a missing match."""
    weights = get_weight_matrix(pair)
    vertices = pair["shape_a"][0].numpy()
    errors = []
    for vertex_a, vertex_b in reference.select_truth(
        reference.convert_to_numpy(select_inputs(pair, "corr_a_sym", "dist_a", "scale_a", "p2p21"))
    ):
        row = weights[vertex_b]
        if not row.any():
            errors.append(np.inf)
        elif name == "geodesic_error":
            errors.append(pair["dist_a"].numpy()[vertex_a, row > 0] @ row[row > 0])
        else:
            errors.append(np.linalg.norm(row @ vertices - vertices[vertex_a]))
    return np.array(errors)


def iterate_barycentric_batches(device):
    sparse_matrices = [csr_array(get_weight_matrix(pair)) for pair in PAIRS]
    for batch in (collate_lists(PAIRS), collate_padded(PAIRS)):
        inputs = map_tensors(lambda tensor: tensor.to(device), select_inputs(batch, "barycentric_ba"))
        yield inputs
        yield inputs | {"barycentric_ba": sparse_matrices}


@pytest.mark.parametrize("validate_args", [True, False])
@pytest.mark.parametrize("name", ["geodesic_error", "euclidean_error"])
def test_barycentric_errors(name, validate_args, device):
    function = getattr(functional, name)
    errors = [compute_expected_errors(pair, name) for pair in PAIRS]
    vertex_sets = [pair["shape_a"][0] for pair in PAIRS]
    matrices = (
        [pair["dist_a"].numpy() for pair in PAIRS] if name == "geodesic_error" else map(cdist, vertex_sets, vertex_sets)
    )
    diameters = [matrix[np.isfinite(matrix)].max() for matrix in matrices]
    penalized = [np.minimum(values / diameter, 1).mean() for values, diameter in zip(errors, diameters, strict=True)]
    ignored = [values[np.isfinite(values)].mean() for values in errors]
    for inputs in iterate_barycentric_batches(device):
        options = {"average": "none", "validate_args": validate_args}
        np.testing.assert_allclose(function(**inputs, **options).cpu(), penalized, rtol=1e-12)
        np.testing.assert_allclose(function(**inputs, **options, missing="ignore", normalize=None).cpu(), ignored)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dirichlet_energy", {}),
        ("dirichlet_energy", {"normalize": "area"}),
        ("conformal_distortion", {"key": "median"}),
    ],
)
def test_smoothness_uses_the_barycentric_points(name, options, device):
    expected = []
    for pair in PAIRS:
        weights = get_weight_matrix(pair)
        arrays = reference.convert_to_numpy(select_inputs(pair))
        arrays |= {"points": weights @ arrays["shape_a"][0], "p2p21": snap_weights(weights)}
        expected.append(getattr(reference, name)(arrays, **options)[0])
    for inputs in iterate_barycentric_batches(device):
        np.testing.assert_allclose(getattr(functional, name)(**inputs, **options, average="none").cpu(), expected)


def test_other_metrics_use_the_vertex_of_largest_weight(device):
    members = [cm.PCKAUC(1), cm.PCK(0.4, "euclidean"), cm.OverlapPCKAUC(1), cm.Coverage(), cm.CoverageCount()]
    members += [cm.EdgeDistortion(), cm.BijectivityError()]
    maps = [snap_weights(get_weight_matrix(pair)) for pair in PAIRS]
    expected = functional.evaluate_correspondence(select_inputs(collate_lists(PAIRS)), p2p21=maps, metrics=members)
    assert len(expected) == len(members)
    for inputs in iterate_barycentric_batches(device):
        assert_same(functional.evaluate_correspondence(inputs, metrics=members), expected)


def test_a_shared_barycentric_map_and_a_sparse_one_without_faces():
    inputs = select_inputs(PAIR, "barycentric_ba")
    expected = functional.geodesic_error(**inputs)
    assert_same(functional.point_errors(**inputs).mean(), expected)
    sparse_inputs = inputs | {"barycentric_ba": csr_array(get_weight_matrix(PAIR)), "shape_a": None}
    assert_same(functional.geodesic_error(**sparse_inputs, dist_a=PAIR["dist_a"]), expected)
    assert_same(
        functional.geodesic_error(**inputs | {"barycentric_ba": PAIR["barycentric_ba"].expand(3, -1, -1)}), expected
    )
    assert_same(functional.partial_geodesic_error(**inputs, mask_a=[1] * 12, normalize="diameter"), expected)


def test_snap_to_vertices(device):
    expected = [snap_weights(get_weight_matrix(pair)).tolist() for pair in PAIRS]
    rows = [pair["barycentric_ba"].to(device) for pair in PAIRS]
    faces = [pair["shape_a"][1] for pair in PAIRS]
    assert [p2p21.tolist() for p2p21 in functional.snap_to_vertices(rows, faces)] == expected
    assert functional.snap_to_vertices(rows[0], faces[0].numpy()).tolist() == expected[0]
    assert functional.snap_to_vertices(rows[0].expand(2, -1, -1), faces[0]).tolist() == [expected[0]] * 2
    assert functional.snap_to_vertices(csr_array(get_weight_matrix(PAIR))).tolist() == expected[0]
    assert functional.snap_to_vertices([[0, 0.5, 0.5, 0], [-1, np.nan, 0, 0]], [[7, 3, 1]]).tolist() == [7, -1]
    with pytest.raises(ValueError, match="`faces` is None"):
        functional.snap_to_vertices(rows[0])
    with pytest.raises(ValueError, match="`faces` has a batch of 2"):
        functional.snap_to_vertices(rows, faces[:2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"barycentric_ba": [[1, 1, 0, 0]]}, r"`barycentric_ba`.*from 0 to 0.*face 1 in row 0.*1-based"),
        ({"barycentric_ba": [[-2, 1, 0, 0]]}, r"`barycentric_ba`.*face -2"),
        ({"barycentric_ba": [[0.5, 1, 0, 0]]}, r"`barycentric_ba.*whole numbers"),
        ({"barycentric_ba": [[0, 0.5, 0.4, 0]]}, r"`barycentric_ba`.*sum to 1.*row 0 has \[0.5, 0.4, 0.0\]"),
        ({"barycentric_ba": [[0, 1.5, -0.5, 0]]}, r"`barycentric_ba` must be non-negative"),
        ({"barycentric_ba": [[0, np.nan, 0, 0]]}, r"`barycentric_ba`.*nan"),
        ({"barycentric_ba": [[1.0, 0, 0]]}, r"`barycentric_ba` must have 4 columns.*has 3"),
        ({"barycentric_ba": torch.tensor([[0, 1, 0, 0]]).half()}, r"`barycentric_ba.*float16"),
        ({"barycentric_ba": csr_array([[0.5, 0.4, 0]])}, r"`barycentric_ba`.*sum to 1"),
        ({"barycentric_ba": csr_array([[0.5, 0.5]])}, r"`barycentric_ba` has n_a = 2"),
        ({"barycentric_ba": csr_array([[0.25] * 4]), "shape_a": np.eye(4, 3)}, r"row 0 has 4.*`soft_perm_ba`"),
        ({"barycentric_ba": [[0, 1, 0, 0]], "shape_a": TRIANGLE[0]}, r"`shape_a` that has faces"),
        ({"points_ba": [[0, 0]]}, r"`points_ba` must have 3 columns.*has 2"),
        ({"points_ba": [[0, np.nan, 0]]}, r"`points_ba` must be finite"),
    ],
)
def test_invalid_predictions(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        functional.euclidean_error(**{"shape_a": TRIANGLE, "corr_a": [0]} | change)


@pytest.mark.parametrize("collate", [collate_lists, collate_padded])
def test_points_have_a_euclidean_error_and_pck(collate, device):
    errors = []
    for pair in PAIRS:
        is_counted = (pair["corr_a"] >= 0) & (pair["corr_b"] >= 0)
        offsets = pair["points_ba"][pair["corr_b"]] - pair["shape_a"][0][pair["corr_a"]]
        errors.append(offsets[is_counted].norm(dim=1))
    inputs = map_tensors(lambda tensor: tensor.to(device), select_inputs(collate(PAIRS), "points_ba"))
    options = {"normalize": None, "average": "point"}
    assert_same(functional.euclidean_error(**inputs, **options), torch.cat(errors).mean())
    pck = functional.pck(**inputs, **options, threshold=2, distance="euclidean")
    assert_same(pck, (torch.cat(errors) <= 2).double().mean())
    assert list(functional.evaluate_correspondence(inputs)) == ["euclidean_error"]
    with pytest.raises(ValueError, match="needs `p2p21` or `barycentric_ba`"):
        functional.pck(**inputs)


def test_a_point_beyond_the_diameter_keeps_its_error():
    assert functional.euclidean_error(points_ba=[[0, 0, 50]], shape_a=TRIANGLE, corr_a=[0]) == 10


def test_only_the_first_form_of_a_map_is_read():
    for names in (("p2p21", "barycentric_ba", "points_ba"), ("barycentric_ba", "points_ba")):
        expected = functional.evaluate_correspondence(select_inputs(PAIR, names[0]))
        assert_same(functional.evaluate_correspondence(select_inputs(PAIR, *names, *SPECTRAL_NAMES)), expected)


@pytest.mark.parametrize("collate", [collate_lists, collate_padded])
@pytest.mark.parametrize("source", ["features", "fmap", "fmap_adjoint"])
def test_the_evaluator_derives_the_map(source, collate, device):
    maps = []
    for pair in PAIRS:
        fmap12 = pair["fmap12"]
        evecs_a = pair["evecs_a"][:, : fmap12.shape[1]]
        evecs_b = pair["evecs_b"][:, : fmap12.shape[0]]
        arguments = {
            "features": (pair["feat_b"], pair["feat_a"], "cosine"),
            "fmap": (evecs_b, evecs_a @ fmap12.T),
            "fmap_adjoint": (evecs_b @ fmap12, evecs_a),
        }
        maps.append(cdist(*arguments[source]).argmin(1))
    names = FEATURE_NAMES if source == "features" else SPECTRAL_NAMES
    expected = functional.evaluate_correspondence(select_inputs(collate_lists(PAIRS), *FEATURE_NAMES), p2p21=maps)
    batch = collate(PAIRS)
    everything = select_inputs(batch, "p2p21", *FEATURE_NAMES, *SPECTRAL_NAMES)
    assert_same(cm.CorrespondenceEvaluator(map_from=source).to(device)(everything), expected)
    if source != "fmap_adjoint":
        actual = cm.CorrespondenceEvaluator().to(device)(select_inputs(batch, *names))
        assert_same(actual, {key: expected[key] for key in actual})
        assert expected.keys() - actual.keys() <= {"soft_geodesic_error"}


def test_an_ambiguous_or_absent_map_source():
    inputs = select_inputs(PAIR, *FEATURE_NAMES, *SPECTRAL_NAMES)
    with pytest.warns(UserWarning, match=r"skipped: geodesic_error, .*`map_from`"):
        assert list(functional.evaluate_correspondence(inputs)) == ["soft_geodesic_error"]
    with pytest.raises(ValueError, match=r"No metric can run.*Set `map_from`"):
        cm.CorrespondenceEvaluator.from_protocol("ulrssm").update(inputs)
    with pytest.raises(ValueError, match="map_from='fmap' needs `evecs_b`"):
        functional.evaluate_correspondence(inputs | {"evecs_b": None}, map_from="fmap")
    with pytest.raises(ValueError, match="`map_from` must be one of"):
        cm.CorrespondenceEvaluator(map_from="cosine")
    with pytest.raises(ValueError, match="`map_from` is 'fmap', but is unused"):
        cm.CorrespondenceEvaluator([cm.SoftGeodesicError()], map_from="fmap")


def test_conformal_distortion_of_degenerate_faces():
    vertices, faces = PAIR["shape_b"]
    degenerate_faces = torch.cat([faces, torch.tensor([[0, 0, 1], [2, 2, 2]])])
    identity = torch.arange(len(vertices))
    scores = functional.conformal_distortion(identity, shape_a=7 * vertices + 1, shape_b=(vertices, degenerate_faces))
    assert_same(scores, {"median": torch.tensor(0.0).double(), "collapsed_fraction": torch.tensor(0.0).double()})
    maps = [identity * 0, identity * 0 - 1]
    scores = functional.conformal_distortion(maps, shape_a=vertices[:, :2], shape_b=(vertices, faces))
    assert scores == {"median": np.inf, "collapsed_fraction": 1}
    curve = functional.conformal_distortion_curve(maps, shape_a=vertices, shape_b=(vertices, faces))
    assert curve.thresholds.tolist() == np.linspace(0, 5, 100).tolist()
    assert curve.fraction.tolist() == [0] * 100
    with pytest.raises(ValueError, match="`shape_b` with faces"):
        functional.conformal_distortion(identity, shape_a=vertices, shape_b=vertices)


def test_scores_by_category(device):
    pairs = [select_inputs(pair, "p2p21", "category") for pair in PAIRS]
    evaluator = cm.CorrespondenceEvaluator.from_protocol("ulrssm", categories=["odd", "even"], t_max=2).to(device)
    evaluator.update(pairs[:2])
    evaluator.update(**pairs[2])
    expected = {}
    members = evaluator.metrics
    for prefix, subset in (("", pairs), ("odd/", pairs[1:2]), ("even/", pairs[::2])):
        scores = functional.evaluate_correspondence(subset, metrics=members)
        expected |= {prefix + key: score for key, score in scores.items()}
    assert_same(evaluator.curves(), {key: score for key, score in expected.items() if "curve" in key})
    assert_same(evaluator.compute(), {key: score for key, score in expected.items() if "curve" not in key})
    assert [key for key, _ in evaluator.items()] == list(evaluator.compute())
    assert list(evaluator.per_pair()) == ["geodesic_error", "pck_auc"]
    assert_same(functional.evaluate_correspondence(pairs, metrics=members, categories=["odd", "even"]), expected)
    one_score = cm.CorrespondenceEvaluator(members, categories=["odd", "even"], key="odd/pck_auc")
    assert one_score.higher_is_better
    assert_same(one_score(pairs), expected["odd/pck_auc"])


def test_integer_categories_and_one_without_pairs():
    batch = default_collate([{"p2p21": torch.tensor([index]), "category": index} for index in (1, 2)])
    evaluator = cm.CorrespondenceEvaluator([cm.GeodesicError(None)], categories=range(3))
    evaluator.update(batch, p2p21=list(batch["p2p21"]), shape_a=TRIANGLE, corr_a=[0])
    with pytest.warns(cm.UndefinedMetricWarning, match="a category has no pairs"):
        scores = [score.item() for score in evaluator.compute().values()]
    assert scores == pytest.approx([4.5, np.nan, 4, 5], nan_ok=True)


@pytest.mark.parametrize(
    ("categories", "category", "message"),
    [
        (None, "a", "`category` needs the option `categories`"),
        (["a"], None, "needs a `category`"),
        (["a"], "b", r"one of the `categories` \['a'\], but got 'b'"),
        (["a"], ["a", "a"], "one for each of 1 pairs, but has 2"),
        ("ab", "a", "`categories` must be a non-empty list"),
        ([1, "1"], 1, "`categories` must not repeat"),
    ],
)
def test_invalid_categories(categories, category, message):
    with pytest.raises(ValueError, match=message):
        cm.CorrespondenceEvaluator(categories=categories).update(select_inputs(PAIR, "p2p21"), category=category)
