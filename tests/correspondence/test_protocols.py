"""The protocols, their overrides, and the states that they saved before they had curves."""

import pytest
import torch

import torch_corrmetrics as cm
from tests.common.helpers import assert_same
from tests.correspondence.generated import collate_lists, make_random_pair
from torch_corrmetrics import functional
from torch_corrmetrics.correspondence.protocols import PROTOCOLS

from_protocol = cm.CorrespondenceEvaluator.from_protocol
BATCH = collate_lists([make_random_pair(seed, (3 + seed, 4), (4, 5 - seed)) for seed in range(3)]) | {"dist_a": None}
UNMASKED = BATCH | {"mask_a": None}


def test_diffusionnet_and_dpc():
    exact = functional.geodesic_error(**UNMASKED, normalize="sqrt_area", geodesics="exact")
    assert_same(from_protocol("diffusionnet")(BATCH), {"geodesic_error": exact})
    expected = {
        "pck": functional.pck(**UNMASKED, threshold=0.01, distance="euclidean"),
        "squared_error": functional.euclidean_error(**UNMASKED, normalize=None, squared=True),
    }
    assert_same(from_protocol("dpc")(BATCH), expected)
    with pytest.raises(ValueError, match=r"'ulrssm'.*'faust'"):
        from_protocol("faust")


def test_a_protocol_overrides_the_geodesics_of_the_shapes():
    heat_shapes = [cm.Shape(*mesh, geodesics="heat") for mesh in BATCH["shape_a"]]
    assert_same(from_protocol("ulrssm")(BATCH, shape_a=heat_shapes), from_protocol("ulrssm")(BATCH))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("default", {}),
        ("geomfum", {}),
        ("ulrssm", {"normalize": "sqrt_area", "average": "point", "t_max": 0.1, "n_steps": 40, "masked": False}),
        ("diffusionnet", {"normalize": "sqrt_area", "geodesics": "exact", "masked": False}),
        ("dpc", {"distance": "euclidean", "masked": False}),
        ("echomatch", {"normalize": None, "average": "point", "t_max": 0.25, "n_steps": 40, "masked": False}),
    ],
)
def test_every_protocol_has_its_curve(name, settings):
    for overrides in ({}, {"t_max": 1.5, "symmetry": "point"}):
        evaluator = from_protocol(name, **overrides)
        evaluator.update(BATCH)
        assert_same(evaluator.curves(), {"pck_curve": functional.pck_curve(**BATCH, **settings | overrides)})


def test_an_override_reaches_the_metrics_that_have_it():
    original = from_protocol("echomatch")(BATCH)
    changed = from_protocol("echomatch", t_max=2, prefix="val/")(BATCH)
    assert [key for key in original if original[key] != changed[f"val/{key}"]] == ["pck_auc"]
    pooled = from_protocol("default", average="point", normalize="given")(BATCH)
    assert_same(pooled["geodesic_error"], functional.geodesic_error(**UNMASKED, average="point", normalize="given"))
    assert_same(pooled["coverage"], functional.coverage(**BATCH))
    assert_same(
        from_protocol("dpc", normalize="given")(BATCH)["squared_error"], from_protocol("dpc")(BATCH)["squared_error"]
    )
    for option in ("tau", "t_mx"):
        with pytest.raises(ValueError, match=option):
            from_protocol("ulrssm", **{option: 1})


def test_a_symmetry_without_its_truth_is_reported():
    with pytest.warns(UserWarning, match="lacks `corr_a_sym`, so these are skipped: geodesic_error, euclid"):
        assert "geodesic_error" not in from_protocol("default", symmetry="pair")(BATCH | {"corr_a_sym": None})


@pytest.mark.parametrize("name", [name for name in PROTOCOLS if name not in ("echomatch", "geomfum")])
def test_a_state_of_format_1_loads_and_resumes(name):
    saved = from_protocol(name)
    loaded = from_protocol(name)
    saved.persistent(True)
    saved.update(BATCH)
    newer_keys = ("sums_pck_curve", "sums_squared_error", "fingerprint", "state_origins")
    state = {key: value for key, value in saved.state_dict().items() if key not in newer_keys}
    loaded.load_state_dict(state | {"state_format": torch.tensor(1)})
    for _ in range(2):
        assert_same(loaded.compute(), {key: x for key, x in saved.compute().items() if key != "squared_error"})
        assert loaded.curves() == {}
        for evaluator in (saved, loaded):
            evaluator.update({key: values and values[:1] for key, values in BATCH.items()})
    loaded.reset()
    loaded.update(BATCH)
    assert list(loaded.curves()) == ["pck_curve"]


def test_geomfum_differs_from_the_default_only_in_its_dirichlet_energy():
    robust_shapes = [cm.Shape(*mesh, laplacian="robust") for mesh in BATCH["shape_b"]]
    energy = functional.dirichlet_energy(**BATCH | {"shape_b": robust_shapes}, invariant=False)
    default_scores = from_protocol("default")(BATCH)
    assert_same(default_scores, cm.CorrespondenceEvaluator()(BATCH))
    assert_same(from_protocol("geomfum")(BATCH), default_scores | {"dirichlet_energy": energy})


def test_geodesics_go_only_to_the_metrics_on_geodesic_distances():
    members = from_protocol("default", geodesics="exact").metrics
    assert (members["geodesic_error"].geodesics, members["euclidean_error"].geodesics) == ("exact", None)
    members = from_protocol("ulrssm", distance="euclidean").metrics
    assert (members["geodesic_error"].geodesics, members["pck_auc"].geodesics) == ("dijkstra", None)
    with pytest.raises(ValueError, match="'dpc' uses the option `geodesics`"):
        from_protocol("dpc", geodesics="exact")


def test_an_unused_override_is_accepted_at_its_default():
    assert_same(from_protocol("dpc", geodesics=None, tau=0.07)(BATCH), from_protocol("dpc")(BATCH))
