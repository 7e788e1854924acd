"""The values that other implementations give on real shapes."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler

from tests.common.ranks import run_ranks
from torch_corrmetrics import (
    ConformalDistortion,
    CorrespondenceEvaluator,
    DirichletEnergy,
    EuclideanError,
    GeodesicError,
    Shape,
    functional,
)
from torch_corrmetrics.correspondence._core.inputs import INPUTS

TRUTH = ("p2p21", "shape_a", "corr_a", "corr_b")
# Each call as the expected values name it: the function, its inputs and options, and its power of A's size.
FAUST_CALLS = {
    "geodesic_error()": ("geodesic_error", TRUTH, {}, 0),
    'geodesic_error(normalize="sqrt_area")': ("geodesic_error", TRUTH, {"normalize": "sqrt_area"}, 0),
    "geodesic_error(normalize=None)": ("geodesic_error", TRUTH, {"normalize": None}, 1),
    "pck_auc()": ("pck_auc", TRUTH, {}, 0),
    "pck(threshold=0.02)": ("pck", TRUTH, {"threshold": 0.02}, 0),
    "euclidean_error()": ("euclidean_error", TRUTH, {}, 0),
    'pck(threshold=0.01, distance="euclidean")': ("pck", TRUTH, {"threshold": 0.01, "distance": "euclidean"}, 0),
    "coverage()": ("coverage", ("p2p21", "shape_a"), {}, 0),
    "coverage_count()": ("coverage_count", ("p2p21", "shape_a"), {}, 0),
    "dirichlet_energy()": ("dirichlet_energy", ("p2p21", "shape_a", "shape_b"), {}, 0),
    "dirichlet_energy(invariant=False)": ("dirichlet_energy", ("p2p21", "shape_a", "shape_b"), {"invariant": False}, 0),
    "edge_distortion()": ("edge_distortion", ("p2p21", "shape_a", "shape_b"), {}, 1),
    "bijectivity_error()": ("bijectivity_error", ("p2p21", "p2p12", "shape_a"), {}, 0),
    "soft_geodesic_error(feat_a, feat_b)": ("soft_geodesic_error", ("feat_a", "feat_b", *TRUTH[1:]), {}, 0),
    "partial_geodesic_error(mask_a=upper)": ("partial_geodesic_error", (*TRUTH, "mask_a"), {}, 1),
    "pck_auc(mask_a=upper)": ("pck_auc", (*TRUTH, "mask_a"), {}, 0),
}
OTHER_GEODESICS = {
    f'geodesic_error(normalize="sqrt_area"), geodesics="{method}"': method for method in ("heat", "exact")
}


@pytest.fixture(scope="module")
def faust(data_dir):
    return load_faust_pair(data_dir)


def load_faust_pair(data_dir):
    directory = data_dir / "faust"
    maps = np.load(directory / "maps.npz")
    features = np.load(directory / "features.npz")
    shape_a = Shape.load(directory / "080.off")
    heights = shape_a.vertices[:, 1].numpy()
    return {
        "p2p21": maps["091_to_080"],
        "p2p12": maps["080_to_091"],
        "shape_a": shape_a,
        "shape_b": Shape.load(directory / "091.off"),
        "corr_a": np.loadtxt(directory / "080.vts"),
        "corr_b": np.loadtxt(directory / "091.vts"),
        "feat_a": features["080"],
        "feat_b": features["091"],
        "mask_a": heights > np.median(heights),
    }


def load_expected_values(path):
    cases = json.loads(path.read_text())
    return {
        case: {row["call"]: pytest.approx(row["value"], abs=row["tolerance"], rel=0) for row in rows}
        for case, rows in cases.items()
    }


def test_every_expected_value_is_tested(expected):
    assert expected["faust_091_to_080"].keys() == FAUST_CALLS.keys() | OTHER_GEODESICS.keys()


@pytest.mark.parametrize("call", FAUST_CALLS)
def test_a_faust_pair_at_another_scale(call, faust, expected, device):
    name, inputs, options, power = FAUST_CALLS[call]
    scaled = faust | {"shape_a": Shape(faust["shape_a"].vertices * 3, faust["shape_a"].faces).to(device)}
    score = getattr(functional, name)(**{key: scaled[key] for key in inputs}, **options)
    assert score.item() / 3**power == expected["faust_091_to_080"][call]


def test_a_faust_pair_from_its_matrix(faust, expected, device):
    dist_a = faust["shape_a"].to(device).distance_matrix()
    for call, (name, inputs, options, _) in FAUST_CALLS.items():
        score = getattr(functional, name)(**{key: faust[key] for key in inputs}, dist_a=dist_a, **options)
        assert score.item() == expected["faust_091_to_080"][call], call


@pytest.mark.parametrize("call", OTHER_GEODESICS)
def test_other_geodesics(call, faust, expected):
    inputs = {key: faust[key] for key in TRUTH}
    score = functional.geodesic_error(**inputs, normalize="sqrt_area", geodesics=OTHER_GEODESICS[call])
    assert score.item() == expected["faust_091_to_080"][call]


def test_nearest_map_of_learned_features(faust, device):
    feat_a = torch.from_numpy(faust["feat_a"])
    feat_b = torch.from_numpy(faust["feat_b"][:500])
    expected = torch.cdist(feat_b.double(), feat_a.double(), compute_mode="donot_use_mm_for_euclid_dist").argmin(1)
    assert torch.equal(functional.nearest_map(feat_a.to(device), feat_b.to(device)).cpu(), expected)


def test_ulrssm_on_all_faust_pairs(data_dir, expected, device):
    directory = data_dir / "faust"
    names = [f"{number:03}" for number in range(80, 100)]
    shapes = {name: Shape.load(directory / f"{name}.off") for name in names}
    truth = {name: np.loadtxt(directory / f"{name}.vts") for name in names}
    maps = np.load(directory / "maps.npz")
    evaluator = CorrespondenceEvaluator.from_protocol("ulrssm").to(device)
    for a in names:
        p2p21 = [maps[f"{b}_to_{a}"] for b in names]
        evaluator.update(p2p21=p2p21, shape_a=shapes[a], corr_a=truth[a], corr_b=list(truth.values()))
    scores = evaluator.compute()
    calls = {
        f'CorrespondenceEvaluator.from_protocol("ulrssm").compute()["{key}"]': scores[key].item() for key in scores
    }
    assert calls == expected["faust_all_400_pairs"]


def test_lion_to_cat(data_dir, expected):
    directory = data_dir / "cat_lion"
    cat = Shape.load(directory / "cat-00.off")
    lion = Shape.load(directory / "lion-00.off")
    inputs = {"p2p21": np.loadtxt(directory / "lion2cat"), "shape_a": cat}
    robust = Shape(lion.vertices, lion.faces, laplacian="robust")
    scores = {
        "dirichlet_energy(invariant=False)": functional.dirichlet_energy(**inputs, shape_b=lion, invariant=False),
        'dirichlet_energy(invariant=False), laplacian="robust"': functional.dirichlet_energy(
            **inputs, shape_b=robust, invariant=False
        ),
        "dirichlet_energy()": functional.dirichlet_energy(**inputs, shape_b=lion),
        "coverage()": functional.coverage(**inputs),
    }
    assert {call: score.item() for call, score in scores.items()} == expected["lion_to_cat"]
    with pytest.warns(UserWarning, match="ground truth"):
        energy = CorrespondenceEvaluator.from_protocol("geomfum")(**inputs, shape_b=lion)["dirichlet_energy"]
    assert energy.item() == expected["lion_to_cat"]['dirichlet_energy(invariant=False), laplacian="robust"']


def test_partial_cat(data_dir, expected):
    directory = data_dir / "partial_cat"
    corr_a = np.loadtxt(directory / "cuts-cat1_cuts-cat.map")
    scores = functional.evaluate_correspondence(
        p2p21=np.roll(corr_a, 1), corr_a=corr_a, shape_a=Shape.load(directory / "cuts-cat.off")
    )
    assert {f"{key}()": scores[key].item() for key in ("geodesic_error", "pck_auc")} == expected["partial_cat"]


def compute_protocol_scores(data_dir, device, rank=0, world_size=1):
    """The partial pairs and the partly mirrored map, distributed by a sampler that pads, and with no `index`."""

    def compute_score(metric, pairs):
        for pair_index in DistributedSampler(pairs, world_size, rank, shuffle=False):
            inputs = dict(pairs[pair_index])
            shape_a = Shape(inputs.pop("vertices_a"), inputs.pop("faces_a")).to(device)
            metric.to(device).update(**{key: inputs[key] for key in inputs.keys() & INPUTS}, shape_a=shape_a)
        return metric.compute()

    smal, tosca = (np.load(data_dir / f"{name}.npz") for name in ("partial_smal", "tosca_symmetric"))
    pairs = [{key[2:]: smal[key] for key in smal if key.startswith(f"{pair}_")} for pair in range(4)]
    echomatch = compute_score(CorrespondenceEvaluator.from_protocol("echomatch"), pairs)
    return {
        "partial_smal": {f'from_protocol("echomatch")["{key}"]': score.item() for key, score in echomatch.items()},
        "tosca_symmetric": {
            f'geodesic_error(normalize="sqrt_area", symmetry={text})': compute_score(
                GeodesicError("sqrt_area", symmetry=symmetry), [tosca]
            ).item()
            for symmetry, text in ((None, "None"), ("point", '"point"'), ("pair", '"pair"'))
        },
    }


def compute_prediction_scores(data_dir, device, rank=0, world_size=1):
    """Score each form of prediction. Every rank holds the one pair, as a sampler pads it, with no `index`."""

    def compute_score(metric, **inputs):
        metric.to(device).update(**inputs)
        return metric.compute()

    faust = load_faust_pair(data_dir)
    predictions = np.load(data_dir / "faust" / "predictions_091_to_080.npz")
    truth = {name: faust[name] for name in ("shape_a", "corr_a", "corr_b")}
    shapes = {name: faust[name] for name in ("shape_a", "shape_b")}
    spectral = {name: predictions[name] for name in ("fmap12", "evecs_a", "evecs_b")}
    barycentric = {"barycentric_ba": predictions["barycentric_ba"]}
    snapped_map = functional.snap_to_vertices(predictions["barycentric_ba"], faust["shape_a"].faces)
    create_ulrssm = partial(CorrespondenceEvaluator.from_protocol, "ulrssm")
    faust_scores = [  # in the order of the expected values
        compute_score(create_ulrssm(), feat_a=faust["feat_a"], feat_b=faust["feat_b"], **truth)["geodesic_error"],
        compute_score(create_ulrssm(), **spectral, **truth)["geodesic_error"],
        compute_score(create_ulrssm(map_from="fmap_adjoint"), **spectral, **truth)["geodesic_error"],
        compute_score(GeodesicError("sqrt_area"), **barycentric, **truth),
        compute_score(GeodesicError("sqrt_area"), p2p21=snapped_map, **truth),
        compute_score(EuclideanError(None), points_ba=predictions["points_ba"], **truth),
        compute_score(DirichletEnergy(normalize="area"), p2p21=faust["p2p21"], **shapes),
        compute_score(DirichletEnergy(normalize="area"), **barycentric, **shapes),
        *compute_score(ConformalDistortion(), p2p21=faust["p2p21"], **shapes).values(),
        compute_score(ConformalDistortion(), **barycentric, **shapes)["median"],
    ]

    dt4d = np.load(data_dir / "dt4d.npz")  # all but the faces are 1-based
    dt4d_scores = compute_score(
        create_ulrssm(),
        p2p21=dt4d["p2p"] - 1,
        shape_a=(dt4d["crypto/Punching015/vertices"], dt4d["crypto/Punching015/faces"]),
        corr_a=dt4d["crypto/Punching015/vts"] - 1,
        corr_b=dt4d["mannequin/Running000/vts"][dt4d["crypto_mannequin"] - 1] - 1,
    )
    return {
        "faust_091_to_080": [score.item() for score in faust_scores],
        "dt4d": [dt4d_scores["geodesic_error"].item()],
    }


def compute_all_scores(*arguments):
    return compute_protocol_scores(*arguments) | compute_prediction_scores(*arguments)


@pytest.fixture(scope="module")
def expected_scores(data_dir):
    predictions = load_expected_values(data_dir / "expected_predictions.json")
    prediction_values = {case: list(values.values()) for case, values in predictions.items()}
    return load_expected_values(data_dir / "expected_protocols.json") | prediction_values


def test_protocols_and_predictions(data_dir, expected_scores, device):
    assert compute_all_scores(data_dir, device) == expected_scores


def test_protocols_and_predictions_on_three_ranks(data_dir, expected_scores):
    assert run_ranks(partial(compute_all_scores, data_dir, "cpu"), 3) == [expected_scores] * 3
