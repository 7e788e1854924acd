"""The evaluator, and metrics that users write."""

from types import SimpleNamespace

import pytest
import torch
from torchmetrics import MetricCollection

import torch_corrmetrics as cm
from tests.common.helpers import assert_same, record_warnings
from tests.correspondence.generated import collate_lists, collate_padded, make_random_pair
from torch_corrmetrics import functional
from torch_corrmetrics.correspondence._core.distances import SurfaceDistances
from torch_corrmetrics.correspondence._core.inputs import INPUTS
from torch_corrmetrics.correspondence._core.options import Inputs

PAIRS = [make_random_pair(seed, (3 + seed, 4), (4, 5 - seed)) for seed in range(3)]
PAIR = PAIRS[0]
POINTS = {name: PAIR[name] for name in ("p2p21", "dist_a", "corr_a", "corr_b")}


class WorstError(cm.CorrespondenceMetric):
    required_inputs = ("p2p21", "corr_a", "dist_a | shape_a")

    def score_pair(self, pair):
        errors = pair.point_errors(missing="ignore")
        return errors.max() if len(errors) else None


class CallbackMetric(cm.CorrespondenceMetric):
    required_inputs = ("p2p21",)

    def __init__(self, callback, **kwargs):
        super().__init__(**kwargs)
        self.callback = callback

    def score_pair(self, pair):
        return self.callback(pair)


def test_the_default_equals_its_members():
    batch = collate_lists(PAIRS)
    scores = functional.evaluate_correspondence(batch)
    assert list(scores) == [
        *("geodesic_error", "euclidean_error", "partial_geodesic_error", "soft_geodesic_error", "pck_auc"),
        *("overlap_iou", "coverage", "coverage_count", "dirichlet_energy"),
    ]
    for key, metric in cm.CorrespondenceEvaluator().metrics.items():
        assert_same(scores[key], metric(**metric._filter_kwargs(**batch)))


def test_common_work_is_done_once(monkeypatch):
    calls = []
    measure = SurfaceDistances.measure
    monkeypatch.setattr(SurfaceDistances, "measure", lambda *args: calls.append(1) or measure(*args))
    members = [cm.GeodesicError(geodesics="dijkstra"), cm.PartialGeodesicError(), cm.PCKAUC(), WorstError()]
    assert len(functional.evaluate_correspondence(PAIR | {"dist_a": None}, metrics=members)) == 4
    assert len(calls) == 1


def test_results_and_keywords():
    expected = functional.evaluate_correspondence(**POINTS)
    assert list(expected) == ["geodesic_error", "pck_auc", "coverage_count"]
    fields = POINTS | {"p2p21": PAIR["p2p21"] * 0, "descriptors": object(), "mask_a": None, "fmap12": "unused"}
    for result in (fields, SimpleNamespace(to_dict=lambda: fields)):
        assert_same(cm.CorrespondenceEvaluator()(result, p2p21=PAIR["p2p21"], dist_a=None), expected)
    with pytest.raises(TypeError, match="`descriptors`"):
        cm.CorrespondenceEvaluator().update(POINTS, descriptors=1)
    with pytest.raises(TypeError, match="`result` must be a dict"):
        cm.CorrespondenceEvaluator().update(PAIR["p2p21"])
    with pytest.raises(ValueError, match=r"geodesic_error lacks `dist_a` or `shape_a`;.*`feat_a` with `feat_b`"):
        cm.CorrespondenceEvaluator().update(p2p21=PAIR["p2p21"], corr_a="identity")


def test_a_list_of_results_is_a_batch():
    results = [pair | {"index": 2 - position, "name": "unknown"} for position, pair in enumerate(PAIRS)]
    evaluator = cm.CorrespondenceEvaluator()
    assert_same(evaluator(results), functional.evaluate_correspondence(collate_lists(PAIRS)))
    assert_same(evaluator.per_pair()["coverage"], functional.coverage(**collate_lists(PAIRS[::-1]), average="none"))
    with pytest.raises(ValueError, match="0 and 1 differ in `mask_a`"):
        cm.CorrespondenceEvaluator().update([PAIR, PAIR | {"mask_a": None}])


def test_a_required_input_that_does_not_exist_is_named():
    class UnknownInputMetric(CallbackMetric):
        required_inputs = ("p2p21", "confidence")

    with pytest.raises(ValueError, match="`required_inputs` names 'confidence'"):
        UnknownInputMetric(len).update([0], confidence=[1])
    with pytest.raises(ValueError, match="`required_inputs` names 'confidence'"):
        cm.CorrespondenceEvaluator([UnknownInputMetric(len)])


def test_without_a_ground_truth_the_rest_is_scored():
    inputs = {name: PAIR[name] for name in ("p2p21", "shape_a", "shape_b")}
    with pytest.warns(UserWarning, match="corr_a='identity'"):
        assert list(functional.evaluate_correspondence(inputs)) == ["coverage", "coverage_count", "dirichlet_energy"]
    with pytest.raises(ValueError, match="corr_a='identity'"):
        cm.CorrespondenceEvaluator.from_protocol("ulrssm").update(inputs)


def test_the_first_update_fixes_the_metrics():
    evaluator = cm.CorrespondenceEvaluator()
    for first, later in ((POINTS, PAIR), (PAIR, POINTS)):
        evaluator.reset()
        expected = evaluator(first)
        with pytest.raises(ValueError, match=r"`shape_a`, which coverage needs, is present in.*reset\(\)"):
            evaluator.update(later)
        assert_same(evaluator.compute(), expected)


@pytest.mark.parametrize(
    ("metric", "name", "message"),
    [
        (cm.CorrespondenceEvaluator, "shape_b", "`shape_b`, which dirichlet_energy needs,"),
        (cm.FunctionalMapResiduals, "fmap21", "`fmap21`, which bijectivity needs,"),
    ],
)
def test_an_input_that_only_some_updates_have_is_named(metric, name, message):
    complete_metric = metric()
    complete_metric.update(**PAIR)
    with pytest.raises(ValueError, match=message):
        complete_metric.update(**PAIR | {name: None})
    incomplete_metric = metric()
    incomplete_metric.update(**PAIR | {name: None})
    with pytest.raises(ValueError, match=message):
        incomplete_metric.merge_state(complete_metric)


def test_any_string_is_a_valid_key():
    keys = ["index", "update", "device", "training", "pck@0.05", "pair"]
    evaluator, loaded = (cm.CorrespondenceEvaluator(dict.fromkeys(keys, cm.GeodesicError())) for _ in range(2))
    evaluator.persistent(True)
    evaluator.update(POINTS, index=3)
    torch.nn.ModuleList([loaded]).load_state_dict(torch.nn.ModuleList([evaluator]).state_dict())
    assert loaded.compute() == dict.fromkeys(keys, functional.geodesic_error(**POINTS))


def test_members_that_return_dicts():
    def keys(metrics):
        return list(functional.evaluate_correspondence(fmap12=PAIR["fmap12"], fmap21=PAIR["fmap21"], metrics=metrics))

    assert keys([cm.FunctionalMapResiduals()]) == ["orthogonality", "bijectivity"]
    assert keys({"c": cm.FunctionalMapResiduals()}) == ["c_orthogonality", "c_bijectivity"]
    assert keys({"c": cm.FunctionalMapResiduals(key="bijectivity")}) == ["c"]
    with pytest.raises(ValueError, match="different scores under the key 'c_bijectivity'"):
        keys({"c": cm.FunctionalMapResiduals(), "c_bijectivity": cm.BijectivityError()})
    with pytest.raises(ValueError, match="two of PCK"):
        keys([cm.PCK(0.1), cm.PCK(0.2)])


def test_curves_and_per_pair_scores_are_separate():
    evaluator = cm.CorrespondenceEvaluator([cm.PCKCurve(t_max=1), cm.PCK(0.5, average="point")])
    with pytest.warns(UserWarning, match="no data"):
        assert evaluator.curves()["pck_curve"].pck.isnan().all()
    evaluator.update(collate_lists(PAIRS), index=[2, 0, 1])
    assert list(evaluator.compute()) == list(evaluator.per_pair()) == ["pck"]
    assert_same(evaluator.curves(), {"pck_curve": functional.pck_curve(**collate_lists(PAIRS), t_max=1)})
    assert_same(
        evaluator.per_pair()["pck"], functional.pck(**collate_lists(PAIRS), threshold=0.5, average="none")[[1, 2, 0]]
    )


@pytest.mark.parametrize("collate", [collate_lists, collate_padded])
def test_a_custom_metric_supports_batches_and_the_evaluator(collate, device):
    expected = torch.stack(
        [functional.point_errors(**pair | {"mask_a": None}, missing="ignore").max() for pair in PAIRS]
    )
    assert_same(WorstError(average="none").to(device)(**collate(PAIRS), index=[2, 1, 0]), expected.flip(0))
    assert_same(cm.CorrespondenceEvaluator([WorstError()]).to(device)(collate(PAIRS)), {"worst_error": expected.mean()})


@pytest.mark.parametrize("absent_name", ["dist_a", "shape_a"])
def test_pair_attributes(absent_name):
    received_pairs = []
    CallbackMetric(received_pairs.append).update(**collate_padded(PAIRS) | {absent_name: None})
    for pair, inputs in zip(received_pairs, PAIRS, strict=True):
        assert getattr(pair, absent_name) is None
        for name in inputs.keys() - {absent_name, "shape_a", "shape_b", "corr_a", "corr_b", "corr_a_sym"}:
            assert torch.equal(getattr(pair, name), inputs[name])
        assert torch.equal(pair.shape_b.vertices, inputs["shape_b"][0])
        assert (pair.n_a, pair.n_b) == inputs["soft_perm_ba"].T.shape
        is_counted = (inputs["corr_a"] >= 0) & (inputs["corr_b"] >= 0)
        assert_same(pair.truth, (inputs["corr_a"][is_counted], inputs["corr_b"][is_counted]))
        assert_same((pair.corr_a, pair.corr_b), pair.truth)
        assert_same(pair.corr_a_sym, inputs["corr_a_sym"][is_counted])
        assert_same(pair.diameter, inputs["dist_a"].max())
        assert pair.distance(2, [5, -1]).tolist() == pytest.approx([inputs["dist_a"][2, 5].item(), torch.inf])
        with pytest.raises(ValueError, match="hold 99"):
            pair.distance(99, 0)


def test_score_pair_return_types():
    class TwoKeyMetric(CallbackMetric):
        result_keys = ("first", "last")

    maps = [[1, 2], [-1, 0], [3, 8]]
    assert CallbackMetric(lambda pair: None if pair.p2p21[0] < 0 else int(pair.p2p21[0]))(maps) == 2
    assert TwoKeyMetric(lambda pair: {"first": pair.p2p21[0], "last": 0.1})(maps) == {
        "first": 1,
        "last": pytest.approx(0.1),
    }
    with record_warnings() as caught:
        assert CallbackMetric(lambda pair: pair.p2p21[0].log())(maps).isnan()
    assert ["returned NaN" in str(warning.message) for warning in caught] == [True]
    for callback, message in (
        (lambda pair: pair.p2p21, "one number"),
        (lambda pair: {"a": 1}, "`result_keys`"),
        (lambda pair: pair.diameter, "`dist_a` or `shape_a`"),
    ):
        with pytest.raises(ValueError, match=message):
            CallbackMetric(callback).update(maps)


class WeightedError(cm.CorrespondenceMetric):
    required_inputs = ("p2p21", "corr_a", "confidence", "dist_a")
    own_inputs = {"confidence": ("n_b",)}  # noqa: RUF012

    def score_pair(self, pair):
        weights = pair.confidence[pair.truth[1]]
        return pair.point_errors() @ weights / weights.sum()


class BatchedWeightedError(WeightedError):
    pools_points = True

    def score_batch(self, batch):
        errors = batch.errors()
        weights = batch.at_truth(batch.vectors["confidence"])
        return errors.total(errors.charged * weights) / batch.scale("diameter"), errors.total(weights)


@pytest.mark.parametrize("collate", [collate_lists, collate_padded])
@pytest.mark.parametrize("metric", [WeightedError, BatchedWeightedError])
def test_own_inputs(metric, collate, device):
    pairs = [pair | {"confidence": pair["overlap_ba"]} for pair in PAIRS]
    expected = []
    for pair in pairs:
        weights = pair["confidence"][pair["corr_b"][(pair["corr_a"] >= 0) & (pair["corr_b"] >= 0)]]
        expected.append(functional.point_errors(**{name: pair[name] for name in POINTS}) @ weights / weights.sum())
    expected = torch.stack(expected)
    batch = collate(pairs)
    assert_same(metric(average="none").to(device)(**batch), expected)
    assert_same(MetricCollection({"w": metric(), "c": cm.Coverage()}).to(device)(**batch)["w"], expected.mean())
    members = {"w": metric(), "c": cm.Coverage()}
    assert_same(cm.CorrespondenceEvaluator(members).to(device)(batch)["w"], expected.mean())
    assert_same(functional.evaluate_correspondence(**batch, metrics=members)["w"], expected.mean())
    assert list(functional.evaluate_correspondence(**batch | {"confidence": None}, metrics=members)) == ["c"]
    with pytest.warns(UserWarning, match="these are skipped: w"):
        functional.evaluate_correspondence(**batch | {"corr_a": None, "corr_b": None}, metrics=members)
    with pytest.raises(ValueError, match="`confidence` has n_b = 2"):
        metric().update(**POINTS, confidence=[1, 1])


def test_a_custom_metric_reports_why_it_is_undefined():
    def callback(pair):
        if pair.p2p21[0]:
            raise cm.UndefinedScoreError("the first vertex is not 0")
        return {"first": 1, "last": 2}

    class TwoKeyMetric(CallbackMetric):
        result_keys = ("first", "last")

    class UndefinedBatchMetric(CallbackMetric):
        def score_batch(self, batch):
            raise cm.UndefinedScoreError("the first vertex is not 0")

    with record_warnings() as caught:
        assert TwoKeyMetric(callback, average="none")([[0], [1]])["last"].tolist() == pytest.approx(
            [2, torch.nan], nan_ok=True
        )
        assert UndefinedBatchMetric(None)([[0], [1]]).isnan()
    assert sum("the first vertex is not 0" in str(warning.message) for warning in caught) == 2


def test_the_types_list_every_input():
    assert Inputs.__annotations__.keys() == {*INPUTS, "index"}
