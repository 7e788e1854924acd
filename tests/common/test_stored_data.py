"""The `state_dict`s, pickles and results of every release still load, and give the scores that they gave when saved.

A release adds its own fixtures with `save_release.py`. No fixture is ever rewritten.
"""

import copy
import io
import lzma
import pickle
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from torchmetrics import MetricCollection
from torchmetrics.wrappers import Running

import torch_corrmetrics as tcm
from tests.common.helpers import CASES, assert_same, every_case, get_leaves
from tests.common.save_release import SAMPLES, X_HIGH, X_LOW, WeightedRank
from torch_corrmetrics import functional as F

DIRECTORY = Path(__file__).parent / "states"
RELEASES = ["0.1.0", "0.2.0", "0.3.0"]

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


@cache
def load_fixtures(release):
    with lzma.open(DIRECTORY / f"pickles_{release}.pkl.xz") as file:
        return pickle.load(file)


def find_fixture(release, text):
    return next(fixture for name, fixture in load_fixtures(release)["metrics"].items() if text in name)


def assert_same_scores(actual, expected):
    """A dict may have gained keys, and a stored curve is a plain tuple."""
    if isinstance(expected, dict):
        actual = {key: actual[key] for key in expected}
    assert_same(get_leaves(actual), get_leaves(expected))


def get_package_globals(pickled):
    """Return the modules and names of this package that unpickling imports."""
    names = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            names.add((module, name))
            return super().find_class(module, name)

    RecordingUnpickler(io.BytesIO(pickled)).load()
    return {(module, name) for module, name in names if module.startswith("torch_corrmetrics")}


def assert_only_public_classes(pickled):
    for module, name in get_package_globals(pickled):
        assert "._" not in module
        assert name in tcm.__all__


@pytest.fixture(autouse=True)
def provide_users_class(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "WeightedRank", WeightedRank, raising=False)


@pytest.mark.parametrize("release", RELEASES)
def test_pickles_keep_their_options_and_scores(release, subtests):
    fixtures = load_fixtures(release)["metrics"]
    assert len(fixtures) > 55
    for name, fixture in fixtures.items():
        with subtests.test(name[:80]):
            metric = torch.load(io.BytesIO(fixture["torch.save"]), weights_only=False)
            assert_same_scores(metric.compute(), fixture["score"])
            assert metric.update_count == 1
            pickled_again = pickle.dumps(pickle.loads(fixture["pickle"]))
            assert_only_public_classes(pickled_again)

            metric = pickle.loads(pickled_again)
            metric.reset()
            metric.load_state_dict(fixture["state_dict"])
            assert_same_scores(metric.compute(), fixture["score"])
            if release == "0.1.0" and getattr(metric, "max_samples", None) and "index" not in fixture["inputs"]:
                continue  # 0.2.0 changed this subset
            metric.reset()
            metric.update(**fixture["inputs"])
            assert_same_scores(metric.compute(), fixture["score"])


@pytest.mark.parametrize("release", RELEASES)
def test_a_pickled_model_keeps_its_weights_and_metrics(release):
    fixture = load_fixtures(release)["model"]
    for model in (pickle.loads(fixture["pickle"]), copy.deepcopy(pickle.loads(fixture["pickle"]))):
        assert (model.layer.weight == 0.5).all()
        assert_same(model.scores.compute(), fixture["score"])
        assert model.composed.compute() == 1 - fixture["score"]["t"]
        model.scores.reset()
        model.composed.update(X_HIGH[:20], X_LOW[:20])
        assert model.scores["t"].compute() == F.trustworthiness(X_HIGH[:20], X_LOW[:20], k=2)


@pytest.mark.parametrize("release", RELEASES)
def test_a_pickled_wrapper_keeps_working(release):
    running = pickle.loads(load_fixtures(release)["running"])
    assert running.compute() == F.trustworthiness(X_HIGH[:20], X_LOW[:20], k=2)
    running.update(X_HIGH[20:], X_LOW[20:])
    assert running.compute() == F.trustworthiness(X_HIGH, X_LOW, k=2)


@pytest.mark.parametrize("version", [1, 2])
def test_state_dicts_load_into_metrics_with_the_old_defaults(version):
    cases = {str(case): case for case in CASES}
    stored = torch.load(DIRECTORY / f"format{version}.pt", weights_only=True)
    assert len(stored) > 30
    for name, (state, scores) in stored.items():
        case = cases[name]
        metric = case.build()
        old_defaults = {}
        if version == 1 and hasattr(metric, "alignment") and metric.manifold == "circular":
            old_defaults["center"] = "fit"
        if hasattr(metric, "split"):
            old_defaults["split"] = "random"
        if isinstance(metric, tcm.CKA):
            old_defaults["debiased"] = False
        metric = case.metric(**(old_defaults | case.options))
        metric.load_state_dict(state)
        assert_same(get_leaves(metric.compute())[: len(scores)], scores)  # a dict may have gained keys
        metric.update(**case.batch([0]), index=[len(case)])
        assert len(case) in torch.cat(metric.metric_state["index"])


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_geomfum_refuses_the_dirichlet_sums_of_an_earlier_release(release):
    fixture = find_fixture(release, "geomfum")
    with pytest.raises(ValueError, match='from_protocol\\("default"\\)'):
        tcm.CorrespondenceEvaluator.from_protocol("geomfum").load_state_dict(fixture["state_dict"])
    default = tcm.CorrespondenceEvaluator.from_protocol("default")
    default.load_state_dict(fixture["state_dict"])
    assert_same_scores(default.compute(), fixture["score"])
    geomfum = tcm.CorrespondenceEvaluator.from_protocol("geomfum")
    geomfum.load_state_dict(fixture["state_dict"] | {"sums_dirichlet_energy": []})
    assert_same(geomfum.compute()["geodesic_error"], fixture["score"]["geodesic_error"])


def test_a_format_1_subset_without_index_refuses_more_rows():
    fixture = find_fixture("0.1.0", "{'k': 2, 'max_samples': 20}")
    loaded = tcm.Trustworthiness(k=2, max_samples=20)
    loaded.load_state_dict(fixture["state_dict"])
    for metric in (loaded, loaded.clone(), pickle.loads(fixture["pickle"])):
        with pytest.raises(ValueError, match="would bias the subset"):
            metric.update(X_HIGH + 1, X_LOW)
        with pytest.raises(ValueError, match="would bias the subset"):
            tcm.Trustworthiness(k=2, max_samples=20).merge_state(metric)
        assert_same(metric.compute(), fixture["score"])
        metric.reset()
        metric.update(X_HIGH, X_LOW)


def test_a_format_2_subset_resumes():
    metric = pickle.loads(find_fixture("0.2.0", "{'k': 2, 'max_samples': 20}")["pickle"])
    metric.update(X_HIGH + 1, X_LOW)
    assert metric.compute() == F.trustworthiness(torch.cat([X_HIGH, X_HIGH + 1]), X_LOW.repeat(2, 1), 2, max_samples=20)


def test_a_state_of_a_later_format_is_refused():
    with pytest.raises(ValueError, match="Upgrade"):
        tcm.Trustworthiness().load_state_dict({"state_format": torch.tensor(99)})


def test_results_saved_by_the_first_release_open():
    saved = torch.load(DIRECTORY / "results_0.1.0.pt", weights_only=False)  # pickles, which name their modules
    assert saved["pck_curve"].pck.tolist() == [0.75, 1, 1]
    assert saved["co_ranking"].q_nx.tolist() == [0.75, 1]
    assert saved["neighbors"].distances.flatten().tolist() == [1, 1, 2, 4]
    assert saved["alignment"].offset == pytest.approx(0.5)
    assert saved["procrustes"].scale_factor == pytest.approx(2)
    assert saved["decoder"]([[5, 1]]).item() == pytest.approx(20)
    assert saved["shape"].area == 12
    assert saved["shape"].distance(1, 3) == 7


@every_case
def test_a_pickle_holds_only_the_class_its_options_and_its_state(case):
    metric = case.build()
    metric(**case.batch())
    assert_only_public_classes(pickle.dumps(metric))
    inherited = vars(torch.nn.Module()).keys() | vars(Running(tcm.Stress())).keys()
    assert metric.__getstate__()["attributes"].keys() <= inherited


def test_a_users_subclass_keeps_its_attributes_without_running_its_constructor(monkeypatch):
    metric = WeightedRank(k=2, weight=3.0)
    metric.update(**SAMPLES)
    metric._weight = 5.0
    metric.offset += 1
    metric.network = torch.nn.Linear(2, 2)
    monkeypatch.delattr(WeightedRank, "__init__")
    for restored in (pickle.loads(pickle.dumps(metric)), metric.clone()):
        assert_same(restored.compute(), metric.compute())
        assert_same(dict(restored.state_dict()), dict(metric.state_dict()))
        assert dict(restored.items())["rank"].compute() == metric.compute()["rank"]


def test_a_copy_keeps_changed_options_but_not_the_callers_containers():
    members = [tcm.Trustworthiness(2), tcm.Continuity(2)]
    evaluator = tcm.EmbeddingEvaluator(members).clone(prefix="val/").eval()
    members.clear()
    evaluator.sync_on_compute = False
    evaluator.metrics["continuity"].k = 3
    restored = pickle.loads(pickle.dumps(evaluator))
    assert not restored.sync_on_compute
    assert not restored.training
    assert restored(**SAMPLES)["val/continuity"] == F.continuity(**SAMPLES, k=3)


def test_compositions_views_and_collections_pickle_with_their_shared_metrics():
    evaluator = tcm.EmbeddingEvaluator(k=2)
    composed = torch.tensor(2.0) * evaluator["continuity"] / (1 + evaluator["continuity"])
    objects = (evaluator, composed, dict(evaluator.items()), MetricCollection([evaluator.as_collection()]))
    pickled = pickle.dumps(objects)
    assert_only_public_classes(pickled)
    continuity = F.continuity(**SAMPLES, k=2)
    for restored, composed, views, collection in (pickle.loads(pickled), copy.deepcopy(objects)):
        restored.update(**SAMPLES)
        assert composed.compute() == pytest.approx(2 * continuity / (1 + continuity))
        assert views["continuity"].compute() == collection.compute()["continuity"] == continuity
    assert not evaluator.update_count
