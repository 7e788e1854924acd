"""`n_queries` and its standard error, metrics by name, and several embeddings at once."""

import numpy as np
import pytest
import torch

import torch_corrmetrics as tcm
from benchmarks.data import make_curved_manifold
from tests.common.helpers import assert_same
from tests.embedding.helpers import record_calls
from torch_corrmetrics import functional as F
from torch_corrmetrics.embedding._core import co_ranking_counts, names, ties
from torch_corrmetrics.embedding._core.options import EvaluatorOptions

X, Z = make_curved_manifold(200, 6)
LABELS = (Z[:, 0] + X[:, 0] > 0).long()
SAMPLED = ["trustworthiness", "knn_preservation", "mean_relative_rank_error", "neighborhood_hit"]


def update_metric(metric, x=X, z=Z, **inputs):
    metric.update(x, z, **inputs)
    return metric


@pytest.mark.parametrize("has_ties", [False, True])
def test_sampled_queries_have_their_exact_values(has_ties, device):
    x, z = (points.sign().to(device) if has_ties else points.to(device) for points in (X, Z))
    exact, sampled = (
        F.evaluate_embedding(x, z, SAMPLED, labels=LABELS, average="none", n_queries=count) for count in (None, 30)
    )
    for key, values in sampled.items():
        is_query = ~values.isnan()
        assert is_query.sum() == 30
        assert torch.equal(values[is_query], exact[key][is_query])
    other = F.trustworthiness(x, x[:, 3:].round(), average="none", n_queries=30)
    assert torch.equal(other.isnan(), sampled["trustworthiness"].isnan())


def test_the_error_is_that_of_a_mean_without_replacement():
    values = F.continuity(X, Z, average="none", n_queries=50, seed=3).numpy()
    metric = update_metric(tcm.Continuity(n_queries=50, seed=3))
    assert metric.compute().item() == pytest.approx(np.nanmean(values))
    assert metric.standard_error().item() == pytest.approx(np.nanstd(values, ddof=1) * np.sqrt((1 - 50 / 200) / 50))


@pytest.mark.parametrize("k_max", [20, None], ids=["one block", "blocks"])
def test_curve_and_its_error_match_knn_preservation(k_max, monkeypatch):
    monkeypatch.setattr(co_ranking_counts, "_MAX_UNBLOCKED_LENGTH", 50)
    monkeypatch.setattr(co_ranking_counts, "get_scratch_bytes", lambda device: 2**16)
    curve = update_metric(tcm.CoRankingCurve(k_max, n_queries=40))
    preservation = update_metric(tcm.KNNPreservation(7, n_queries=40))
    assert curve.compute().q_nx[6].item() == pytest.approx(preservation.compute().item())
    assert curve.standard_error().q_nx[6].item() == pytest.approx(preservation.standard_error().item())
    assert torch.equal(curve.standard_error().k, curve.compute().k)


def test_estimates_are_unbiased_and_errors_calibrated(monkeypatch):
    monkeypatch.setattr(co_ranking_counts, "_MAX_HISTOGRAM_CELLS", 0)  # 32 folds, of 2 or 3 queries
    metrics = [*SAMPLED, tcm.RNXAUC(30)]
    n_seeds = 100
    exact = F.evaluate_embedding(X, Z, metrics, labels=LABELS)
    runs = [
        update_metric(tcm.EmbeddingEvaluator(metrics, n_queries=80, seed=seed), labels=LABELS)
        for seed in range(n_seeds)
    ]
    scores = [run.compute() for run in runs]
    errors = [run.standard_error() for run in runs[:20]]
    for key, value in exact.items():
        estimates = torch.stack([result[key] for result in scores])
        error = torch.stack([result[key] for result in errors]).square().mean().sqrt()
        assert abs(estimates.mean() - value) < 3.5 * error / n_seeds**0.5
        assert 0.8 < estimates.std() / error < 1.2


def test_queries_beside_a_metric_that_gives_the_same_score_without_them():
    evaluator = update_metric(
        tcm.EmbeddingEvaluator(["continuity", "manifold_preservation_score"], n_queries=50, seed=3)
    )
    separate = update_metric(tcm.Continuity(n_queries=50, seed=3))
    assert evaluator.compute() == F.manifold_preservation_score(X, Z) | {"continuity": separate.compute()}
    assert evaluator.standard_error()["continuity"] == separate.standard_error() > 0


def test_exact_scores_have_zero_error():
    members = ["stress", "rnx_auc", "manifold_preservation_score", "mean_relative_rank_error"]
    for options in ({}, {"n_queries": 200}, {"n_queries": 10**6}):
        evaluator = update_metric(tcm.EmbeddingEvaluator(members, prefix="val/", **options))
        assert evaluator.standard_error() == dict.fromkeys(evaluator.compute(), 0)
        assert evaluator.compute()["val/rnx_auc"] == F.rnx_auc(X, Z)
    assert update_metric(tcm.MeanRelativeRankError(key="mrre_false")).standard_error() == 0
    errors = update_metric(tcm.Continuity(average="none", n_queries=9)).standard_error()
    assert errors[~errors.isnan()].tolist() == [0] * 9


@pytest.mark.parametrize(
    ("metric", "cause"),
    [(tcm.LCMC(n_queries=1), "at least 2"), (tcm.GeodesicDistanceCorrelation(n_sources=5), "not estimated")],
)
def test_an_unknown_error_is_not_reported_as_0(metric, cause):
    with pytest.warns(tcm.UndefinedMetricWarning, match=cause):
        assert update_metric(metric).standard_error().isnan()


class NearestGap(tcm.PerSampleMetric):
    def score_queries(self, samples):
        return (samples.x_high[samples.neighbors_low(1)[:, 0]] - samples.x_high[samples.queries]).norm(dim=1)


class AllRanks(tcm.EmbeddingMetric):
    def score(self, samples):
        return len(samples.ranks_in_high(3))


def test_n_queries_applies_only_to_per_sample_user_metrics():
    nearest = torch.cdist(Z.double(), Z.double()).argsort(1)[:, 1]
    scores = F.evaluate_embedding(X, Z, [NearestGap(average="none"), AllRanks()], n_queries=20)
    is_query = ~scores["nearest_gap"].isnan()
    torch.testing.assert_close(scores["nearest_gap"][is_query], (X.double()[nearest] - X).norm(dim=1)[is_query])
    assert (is_query.sum(), scores["all_ranks"]) == (20, 200)


def test_score_queries_with_the_wrong_length_raises():
    class Norms(tcm.PerSampleMetric):
        def score_queries(self, samples):
            return samples.x_low.norm(dim=1)

    with pytest.raises(ValueError, match="each of the 20 `samples\\.queries`"):
        Norms(n_queries=20)(X, Z)


def test_options_go_to_the_named_metrics_that_take_them():
    options = {"metric": "cosine", "k": 4, "n_queries": 50, "seed": 2}
    scores = F.evaluate_embedding(X, Z, ["lcmc", "stress", tcm.Continuity(7)], optimal_scale=True, **options)
    assert scores == {
        "lcmc": F.lcmc(X, Z, **options),
        "stress": F.stress(X, Z, optimal_scale=True, metric="cosine"),
        "continuity": F.continuity(X, Z, **options | {"k": 7}),
    }
    assert F.evaluate_embedding(X, Z, k=4)["continuity"] == F.continuity(X, Z, 4)
    assert list(F.evaluate_embedding(X, Z, {"t": "trustworthiness"})) == ["t"]
    assert names.get_member_option_defaults().keys() <= EvaluatorOptions.__optional_keys__


@pytest.mark.parametrize(
    ("metrics", "options", "message"),
    [
        (["trustworthyness"], {}, "one of .*'trustworthiness'"),
        ("stress", {}, "list or dict"),
        (["stress"], {"kk": 3}, "kk"),
        ([tcm.LCMC()], {"k": 3}, "`k` goes only to metrics that are given by name"),
        ([tcm.LCMC(3)], {"k": 10}, "`k` goes only to metrics that are given by name"),
        (["stress"], {"k": 3}, "`k=3` has no effect.*Stress"),
        (["stress", tcm.CKA()], {"n_queries": 50}, "`n_queries=50` has no effect"),
        (["stress"], {"average": "none"}, "`average='none'` has no effect"),
        (["lcmc"], {"average": "macro"}, "`average='macro'` has no effect"),
        (None, {"sigma": 0.5}, "`sigma=0.5` has no effect"),
        (["local_global_quality"], {"k_max": 5}, "`k_max=5` has no effect"),
        (["silhouette"], {"metric": "cosine", "labels": LABELS}, "pass `metric_low='cosine'`"),
        (["silhouette"], {"labels": LABELS, "is_reference": LABELS}, "`is_reference` has no effect"),
        (["stress", "neighborhood_hit"], {}, "lacks `labels`"),
    ],
)
def test_unused_option_or_metric_raises(metrics, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        F.evaluate_embedding(X, Z, metrics, **options)
    with pytest.raises((ValueError, TypeError), match=message):
        F.compare_embeddings(X, {"z": Z}, metrics, **options)


def test_an_unused_option_is_accepted_at_its_default():
    defaults = {"k": 10, "n_queries": None, "average": "mean", "debiased": True, "sigma": 0.1}
    assert F.evaluate_embedding(X, Z, ["stress"], seed=5, **defaults) == {"stress": F.stress(X, Z)}


def test_comparison_returns_standard_errors():
    table = F.compare_embeddings(X, {"z": Z}, ["continuity", "stress"], n_queries=30, standard_errors=True)
    metric = update_metric(tcm.Continuity(n_queries=30))
    assert table["z"] == {
        "continuity": metric.compute().item(),
        "stress": F.stress(X, Z).item(),
        "continuity_standard_error": metric.standard_error().item(),
        "stress_standard_error": 0,
    }


def test_a_function_returns_its_curves():
    scores = F.evaluate_embedding(X, Z, ["lcmc", "co_ranking_curve"], k_max=9)
    assert_same(scores, {"lcmc": F.lcmc(X, Z), "co_ranking_curve": F.co_ranking_curve(X, Z, 9)})


@pytest.mark.parametrize(
    "options", [{}, {"n_queries": 40}, {"max_samples": 90}, {"index": range(200, 0, -1), "metric": "manhattan"}]
)
@pytest.mark.parametrize("x", [X, X.sign()], ids=["plain", "repeats"])
def test_each_candidate_scores_as_it_does_alone(x, options, device, monkeypatch):
    monkeypatch.setattr(co_ranking_counts, "_MAX_UNBLOCKED_LENGTH", 50 if options else 256)
    candidates = {"plain": Z, 1: Z[:, 0].round(), "wide": torch.cat([X, Z], 1).sign(), "same": 2 * x}
    x = x.to(device)
    metrics = [*SAMPLED, "rnx_auc", "stress"]
    table = F.compare_embeddings(x, candidates, metrics, labels=LABELS, k=6, **options)
    for name, z in candidates.items():
        separate = F.evaluate_embedding(x, z, metrics, labels=LABELS, k=6, **options)
        assert table[name] == {key: value.item() for key, value in separate.items()}
        assert {type(value) for value in table[name].values()} == {float}


@pytest.mark.parametrize("n_queries", [None, 40])
def test_all_candidates_share_one_search_of_the_data(n_queries, monkeypatch):
    widths = record_calls(monkeypatch, ties, "search_neighbors", lambda space, *_: space.width)
    F.compare_embeddings(X[torch.arange(200) // 2], {width: X[:, :width] for width in (1, 2, 3)}, n_queries=n_queries)
    assert widths == [1, 2, 3, 6, 1, 2, 3]


def test_collapsed_candidate_does_not_affect_the_others():
    with pytest.warns(tcm.UndefinedMetricWarning, match="`x_low` is constant"):
        table = F.compare_embeddings(X, {"collapsed": 0 * Z, "valid": Z})
    assert np.isnan(list(table["collapsed"].values())).all()
    assert table["valid"]["continuity"] == F.continuity(X, Z)


@pytest.mark.parametrize(
    ("embeddings", "message"),
    [
        ({"a": Z, "b": Z[1:]}, r"199 in `embeddings\['b'\]`"),
        ({"a": Z, "b": Z / 0}, r"`embeddings\['b'\]` must be finite"),
        ([Z], "must be a dict"),
        ({}, "one or more"),
    ],
)
def test_invalid_candidate_is_named_in_the_error(embeddings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        F.compare_embeddings(X, embeddings)
