"""The forms that inputs take, bad inputs, and scores that are undefined."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate
from torchmetrics import MetricCollection

import torch_corrmetrics as cm
from tests.common.helpers import record_warnings
from tests.correspondence.generated import make_random_pair
from torch_corrmetrics import Shape, functional

DIST = np.array([[0.0, 1, 4], [1, 0, 3], [4, 3, 0]])
VALID_INPUTS = {"p2p21": [0, 2, 2], "corr_a": [0, 1, 2], "dist_a": DIST}  # its error is 1/4
TRIANGLE = [[0.0, 0, 0], [4, 0, 0], [4, 3, 0]], [[0, 1, 2]]


def make_invalid_matrix(value):
    dist = DIST.copy()
    dist[2, 0] = value  # an entry that no error reads
    return dist


@pytest.mark.parametrize(
    "change",
    [
        *({"p2p21": np.array([0, 2, 2], dtype)} for dtype in ("u1", "i2", "u8", "f4", "f8")),
        *({"dist_a": DIST.astype(dtype)} for dtype in ("u1", "i8", "f2", "f4")),
        {"dist_a": torch.tensor(DIST, dtype=torch.bfloat16)},
        {"dist_a": np.asfortranarray(DIST)},
        {"dist_a": np.where(DIST == 0, -0.0, DIST)},
        {"dist_a": DIST[None], "corr_a": [[0, 1, 2]]},
        {"p2p21": [[0, 2, 2]] * 2, "dist_a": torch.tensor(DIST).expand(2, 3, 3)},
        {"p2p21": [torch.tensor([[0, 2, 2]]), np.array([0.0, 2, 2])], "dist_a": [DIST, DIST.astype("f4")]},
        {"p2p21": [[0, 2, 2, 9]], "corr_a": [[0, 1, 2, -1]], "n_b": [3]},
        {"corr_a": [2, -1, 1, 0, 0], "corr_b": [2, 0, 1, -1, 0]},
        {"corr_b": None, "shape_a": None, "index": 7},
    ],
    ids=lambda change: "-".join(change),
)
def test_equivalent_inputs(change):
    assert functional.geodesic_error(**VALID_INPUTS | change) == 0.25


def test_every_form_of_shape():
    pair = make_random_pair(0)
    vertices, faces = pair["shape_a"]
    inputs = {"corr_a": pair["corr_a"], "corr_b": pair["corr_b"]}
    expected = functional.geodesic_error(pair["p2p21"], dist_a=pair["dist_a"], **inputs)
    graph = SimpleNamespace(pos=vertices, face=faces.T)
    forms = [
        Shape(vertices, faces),
        (vertices, faces),
        (vertices, faces.double().numpy()),
        [vertices.tolist(), faces.tolist()],
        SimpleNamespace(vertices=vertices.numpy(), faces=faces.int().numpy()),
        SimpleNamespace(vertices=vertices.numpy(), triangles=faces.numpy()),
        SimpleNamespace(pos=vertices, face=None, edge_index=Shape(vertices, faces).edges.T),
        graph,
    ]
    for shape_a in [*forms, *([form] for form in forms), (vertices[None], faces[None])]:
        torch.testing.assert_close(functional.geodesic_error(pair["p2p21"], shape_a=shape_a, **inputs), expected)
    batches = [
        *([form, form] for form in forms),
        default_collate([(vertices, faces)] * 2),
        ([vertices] * 2, [faces] * 2),
        ([vertices] * 2, [faces.float()] * 2),
        (vertices, faces.double()),
        (vertices.expand(2, -1, -1), faces),
        SimpleNamespace(to_data_list=lambda: [graph, graph]),
    ]
    for shape_a in batches:
        scores = functional.geodesic_error([pair["p2p21"]] * 2, shape_a=shape_a, average="none", **inputs)
        torch.testing.assert_close(scores, expected.expand(2))


def test_two_clouds_are_no_mesh():
    clouds = [torch.tensor(TRIANGLE[0]), 2 * torch.tensor(TRIANGLE[0])]
    scores = functional.euclidean_error(
        [[0, 2, 2]] * 2, corr_a=[0, 1, 2], shape_a=clouds, normalize=None, average="none"
    )
    assert scores.tolist() == [1, 2]


def test_two_clouds_of_whole_numbers_are_no_mesh():
    cloud = np.random.default_rng(0).integers(20, size=(100, 3)).astype(float)
    inputs = {"p2p21": np.arange(100)[::-1], "corr_a": np.arange(100)}
    scores = functional.euclidean_error(**inputs | {"p2p21": [inputs["p2p21"]] * 2}, shape_a=(cloud, cloud))
    assert scores == functional.euclidean_error(**inputs, shape_a=cloud)


def test_two_meshes_with_integer_coordinates_are_two_meshes():
    triangle = np.array(TRIANGLE[0], int)
    faces = TRIANGLE[1]
    meshes = [(triangle, faces), ((2 * triangle).tolist(), faces)]
    for shape_a in (meshes, tuple(zip(*meshes, strict=True))):
        scores = functional.geodesic_error(
            [[0, 2, 2]] * 2, corr_a=[0, 1, 2], shape_a=shape_a, normalize=None, average=None
        )
        assert scores.tolist() == [1, 2]


def test_a_column_is_not_scored_as_shapes_of_one_vertex():
    column = np.ones((500, 1), int)
    with pytest.raises(ValueError, match=r"`overlap_ab` has the shape \[500, 1\].*Flatten"):
        functional.overlap_iou(column, mask_a=column)
    with pytest.raises(ValueError, match=r"`p2p21` has the shape \[3, 1\]"):
        functional.coverage_count(column[:3], dist_a=DIST)
    assert functional.geodesic_error(np.full((500, 2), 2), corr_a=column, corr_b=column, dist_a=DIST) == 0.75


def test_a_soft_map_whose_rows_alone_are_sparse():
    soft = torch.eye(3)[VALID_INPUTS["p2p21"]].to_sparse(1)
    assert functional.soft_geodesic_error(soft, corr_a=VALID_INPUTS["corr_a"], dist_a=DIST) == 0.25


def test_points_on_a_line_have_errors_but_no_area():
    pytest.importorskip("robust_laplacian")
    with pytest.warns(UserWarning, match="no area"):
        scores = functional.evaluate_correspondence(VALID_INPUTS, shape_a=[[0, 0, 0], [1, 1, 0], [4, 4, 0]])
    assert scores["euclidean_error"] == pytest.approx(0.25)
    assert scores["coverage"].isnan()


def test_dist_a_overrides_the_shape_and_is_indexed_by_true_vertex():
    asymmetric = [[0, 1, 1], [1, 0, 6], [1, 3, 0]]
    assert functional.geodesic_error(**VALID_INPUTS | {"dist_a": asymmetric}, shape_a=TRIANGLE, normalize=None) == 2


def test_a_matrix_that_changes_in_place_is_read_anew():
    metric = cm.GeodesicError(average="none")
    dist_a = DIST.copy()
    metric.update(**VALID_INPUTS | {"dist_a": dist_a})
    dist_a[0, 2] = 8
    metric.update(**VALID_INPUTS | {"dist_a": dist_a})
    assert metric.compute().tolist() == [0.25, 0.125]


def test_the_identity_must_be_stated():
    assert functional.geodesic_error([[0, 2, 2], [1, 1]], corr_a="identity", dist_a=[DIST, DIST[:2, :2]]) == 0.375
    assert functional.geodesic_error([0, 2, 2], corr_a="identity", corr_b=[1, -1], dist_a=DIST) == 0.75
    assert functional.soft_geodesic_error(np.eye(3)[[0, 2, 2]], corr_a="identity", dist_a=DIST) == 0.25
    assert functional.evaluate_correspondence([VALID_INPUTS | {"corr_a": "identity"}] * 2)["geodesic_error"] == 0.25
    for function in (functional.geodesic_error, functional.pck, functional.point_errors):
        with pytest.raises(ValueError, match="corr_a='identity'"):
            function([0, 2, 2], dist_a=DIST)


def test_without_a_truth_the_evaluator_warns_once():
    metric = cm.CorrespondenceEvaluator()
    with record_warnings() as caught:
        for _ in range(2):
            metric.update(p2p21=[0, 2, 2], dist_a=DIST)
    (message,) = (str(warning.message) for warning in caught)
    assert "geodesic_error, pck_auc" in message
    assert "corr_a='identity'" in message
    assert list(metric.compute()) == ["coverage_count"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"p2p21": [1, 3, 3]}, r"`p2p21`.*0 to 2.*holds 3 at \[1\].*1-based"),
        ({"p2p21": [0, 1, -2]}, r"`p2p21`.*holds -2 at \[2\]\.$"),
        ({"corr_a": [1, 2, 3]}, r"`corr_a`.*1-based"),
        ({"corr_b": [0, 1, 7]}, r"`corr_b`.*vertices of B.*holds 7"),
        ({"p2p21": [[0, 1, 2], [0, 2, 1]], "dist_a": [DIST, DIST[:2, :2]]}, r"`p2p21`.*0 to 1.*holds 2.*pair 1"),
        ({"p2p21": [0, 1.5, 2]}, r"`p2p21`.*whole numbers.*1\.5"),
        ({"p2p21": torch.zeros(3).half()}, r"`p2p21`.*float16"),
        ({"p2p21": np.zeros((1, 1, 3), int)}, r"`p2p21`.*\[1, 1, 3\]"),
        ({"p2p21": np.zeros(0, int)}, r"`p2p21` is empty"),
        ({"p2p21": "map.txt"}, r"`p2p21`.*map\.txt"),
        ({"p2p21": None}, r"needs `p2p21`"),
        ({"dist_a": None, "shape_a": SimpleNamespace(vertices=DIST, polygons=[[0, 1, 2]])}, r"`shape_a`.*polygons"),
        ({"corr_a": [0, 1]}, r"`corr_a` has n_b = 2.*one entry for each vertex of B"),
        ({"corr_a": np.zeros((3, 1), int)}, r"`corr_a` has a batch of 3.*\[3, 1\]"),
        ({"corr_b": [0, 1]}, r"`corr_b` has m = 2, but `corr_a` has m = 3"),
        ({"corr_a": None, "corr_b": [0, 1, 2]}, r"needs `corr_a`"),
        ({"corr_a": "identity", "p2p21": [0, 1, 2, 2]}, r"identity, but A has 3 vertices and B has 4"),
        ({"dist_a": make_invalid_matrix(np.nan)}, r"`dist_a`.*nan at \[2, 0\]"),
        ({"dist_a": make_invalid_matrix(-np.nan), "normalize": None}, r"`dist_a`.*nan"),
        ({"dist_a": make_invalid_matrix(-1)}, r"`dist_a`.*-1\.0 at \[2, 0\]"),
        ({"dist_a": make_invalid_matrix(-np.inf)}, r"`dist_a`.*-inf"),
        ({"dist_a": DIST[:2]}, r"`dist_a` must be square.*\[2, 3\]"),
        ({"dist_a": torch.tensor(DIST).to_sparse()}, r"`dist_a` must be dense"),
        ({"dist_a": None}, r"needs `dist_a` or `shape_a`"),
        ({"shape_a": np.zeros((4, 3))}, r"`dist_a` has n_a = 3, but `shape_a` has n_a = 4"),
        ({"dist_a": None, "shape_a": (np.full((3, 3), np.nan), TRIANGLE[1])}, r"`shape_a`.*finite"),
        ({"n_a": [4]}, r"`dist_a` has n_a = 3, but `n_a` has n_a = 4"),
        ({"n_b": [0]}, r"`n_b`.*positive.*\[0\]"),
        ({"index": [1, 2]}, r"`index`.*1 rows"),
        ({"mask_a": [1, 1, 0]}, r"no `mask_a`.*PartialGeodesicError"),
        ({"normalize": "sqrt_area"}, r"needs `shape_a`"),
        ({"normalize": "given"}, r"needs `scale_a`"),
        ({"normalize": "given", "scale_a": 0}, r"`scale_a` must be positive"),
        ({"normalize": "given", "scale_a": [1, 2]}, r"`scale_a` has a batch of 2"),
        ({"symmetry": "point"}, r"needs `corr_a_sym`"),
        ({"symmetry": "map"}, r"`symmetry`.*'map'"),
        ({"symmetry": "pair", "corr_a_sym": [0, 1]}, r"`corr_a_sym` has n_b = 2"),
        ({"symmetry": "pair", "corr_a_sym": [1, 2, 3]}, r"`corr_a_sym`.*1-based"),
        ({"normalize": "area"}, r"`normalize`.*'area'"),
        ({"missing": "skip"}, r"`missing`.*'skip'"),
        ({"average": "macro"}, r"`average`.*'macro'"),
        ({"geodesics": "fast"}, r"`geodesics`.*'fast'"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        functional.geodesic_error(**VALID_INPUTS | change)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cm.GeodesicError().update(**VALID_INPUTS, cor_b=[0]), "Did you mean `corr_b`"),
        (lambda: cm.OverlapIoU().update([1], overlap_ab=[1], mask_a=[1]), "both by position and by keyword"),
        (lambda: functional.evaluate_correspondence(p2p21=[0], corr_b=[0], dist_a=DIST), "`corr_b` needs `corr_a`"),
        (lambda: cm.Coverage(average="point"), "`average`.*'point'"),
        (lambda: cm.PCK(threshold=-1), "`threshold`.*-1"),
        (lambda: cm.PCKAUC(t_max=0), "`t_max`"),
        (lambda: cm.PCKCurve(n_steps=1), "`n_steps`"),
        (lambda: cm.SoftGeodesicError(tau=0), "`tau`"),
        (lambda: cm.OverlapIoU(side="c"), "`side`"),
        (lambda: cm.EuclideanError(geodesics="exact"), "`geodesics` is 'exact', but is unused"),
        (lambda: cm.PCK(distance="euclidean", geodesics="heat"), "`geodesics` is 'heat', but is unused"),
        (lambda: cm.DirichletEnergy(invariant=False, normalize="area"), "`invariant` is False, but is unused"),
        (lambda: cm.DirichletEnergy(normalize="sqrt_area"), "`normalize`.*'sqrt_area'"),
        (lambda: functional.point_errors(**VALID_INPUTS, average="point"), "`average` is 'point', but is unused"),
        (lambda: functional.euclidean_error(**VALID_INPUTS, shape_a=np.ones((3, 4))), r"`shape_a`.*\[3, 4\]"),
        (
            lambda: functional.euclidean_error(**VALID_INPUTS, shape_a=np.full((3, 3), np.inf)),
            "`shape_a` must be finite",
        ),
        (lambda: functional.overlap_iou([0.2, np.nan], mask_a=[1, 0]), "`overlap_ab`.*NaN.*vertex 1"),
        (lambda: functional.pck(**VALID_INPUTS, mask_a=[1, np.nan, 0]), "`mask_a`.*NaN"),
        (lambda: functional.functional_map_residuals(np.eye(2), evals_a=[0, 1]), "`evals_a` and `evals_b`"),
        (lambda: functional.functional_map_residuals(np.ones((2, 3)), fmap21=np.ones((2, 3))), "`fmap21` has k_a = 2"),
        (lambda: functional.functional_map_residuals([[np.inf]]), "`fmap12` must be finite"),
    ],
)
def test_other_invalid_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_a_shape_of_one_vertex(device):
    dist_a = torch.zeros(1, 1, device=device)
    assert functional.pck([0, -1, -1], corr_a=[0, 0, -1], dist_a=dist_a, normalize=None) == 0.5


def test_an_empty_batch_adds_nothing():
    metric = cm.GeodesicError()
    metric.update([], corr_a=[], dist_a=[], index=[])
    metric.update(np.zeros((0, 3), int), corr_a=[0, 1, 2], dist_a=DIST)
    metric.update(**VALID_INPUTS, index=[0])
    assert metric.compute() == 0.25


@pytest.mark.parametrize("empty_truth", [{"corr_a": [-1, -1, -1]}, {"corr_a": [], "corr_b": []}])
@pytest.mark.parametrize("name", ["geodesic_error", "pck", "pck_auc", "overlap_pck_auc", "soft_geodesic_error"])
def test_no_ground_truth(name, empty_truth):
    with record_warnings() as caught:
        assert getattr(functional, name)(
            **VALID_INPUTS | empty_truth, overlap_ba=[1, 1, 1], soft_perm_ba=np.eye(3)
        ).isnan()
    assert ["left out" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize("normalize", ["diameter", "sqrt_area"])
@pytest.mark.parametrize("name", ["geodesic_error", "pck", "pck_auc"])
def test_a_shape_without_extent(name, normalize):
    point = np.zeros((3, 3)), TRIANGLE[1]
    with pytest.warns(UserWarning, match="diameter or area"):
        assert getattr(functional, name)([0, 1, 1], corr_a=[0, 1, 2], shape_a=point, normalize=normalize).isnan()


def test_a_collection_gives_the_mask_to_those_that_take_it():
    collection = MetricCollection([cm.GeodesicError(), cm.PartialGeodesicError(), cm.CoverageCount()])
    scores = collection(VALID_INPUTS["p2p21"], corr_a=VALID_INPUTS["corr_a"], dist_a=DIST, mask_a=[0, 1, 1])
    assert scores == {"GeodesicError": 0.25, "PartialGeodesicError": 1.5, "CoverageCount": 2 / 3}


def test_the_identity_accepts_a_smaller_b():
    assert functional.geodesic_error([0, 2], corr_a="identity", dist_a=DIST, normalize=None) == 1.5
