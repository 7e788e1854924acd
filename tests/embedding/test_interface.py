"""Bad input, undefined scores, the evaluator, and user-defined metrics."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.sparse import csr_matrix
from sklearn.neighbors import kneighbors_graph
from torchmetrics import MetricCollection

import torch_corrmetrics as tcm
from benchmarks.data import make_curved_manifold
from tests.common.helpers import record_warnings
from tests.embedding.helpers import record_calls
from torch_corrmetrics import functional as F
from torch_corrmetrics.embedding._core import ties

X, Z = make_curved_manifold(60, 6)
LABELS = torch.arange(60) % 3


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x_low": Z[:59]}, "60 in `x_high` and 59 in `x_low`"),
        (
            {"x_high": X.index_fill(0, torch.tensor(4), torch.inf)},
            r"`x_high` must be finite, but holds inf at \[4, 0\]",
        ),
        ({"x_high": np.ma.masked_greater(X.numpy(), 0)}, "`x_high` must be finite"),
        ({"x_high": X[:, :0]}, "at least one feature"),
        ({"x_high": np.full((60, 2), None)}, "dtype object"),
        ({"x_high": [[1, 2], [3]]}, "rectangular"),
        ({"x_high": None}, "`x_high` must be a tensor"),
        ({"x_low": Z.cfloat()}, "real numbers"),
        ({"x_high": torch.cdist(X, X).triu(), "metric": "precomputed"}, "half a matrix"),
        ({"x_high": kneighbors_graph(X, 12, mode="distance"), "metric": "precomputed"}, "neighbour graph"),
        ({"x_low": kneighbors_graph(X, 12, mode="distance").toarray(), "metric_low": "precomputed"}, "neighbour graph"),
        ({"n_queries": 0}, "`n_queries` must be at least 1"),
        ({"metric": "precomputed"}, r"shape \[n, n\]"),
        ({"x_high": (X @ X.T).abs(), "metric": "precomputed"}, "diagonal"),
        ({"x_high": -torch.cdist(X, X), "metric": "precomputed"}, "negative"),
        ({"metric": "l2"}, "`metric` must be one of"),
        ({"k": 0}, "`k` must be at least 1"),
        ({"k": 2.5}, "`k` must be an integer"),
        ({"k": 59}, "at least 61, but there are 60"),
        ({"index": torch.arange(59)}, "one id for each of 60 rows"),
        ({"index": torch.arange(60) / 2}, "whole numbers"),
        ({"index": torch.arange(60).half()}, "float16"),
        ({"key": "error"}, "is not a dict"),
    ],
)
def test_invalid_input_raises(inputs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        F.trustworthiness(**{"x_high": X, "x_low": Z, **inputs})


@pytest.mark.parametrize(
    "convert",
    [torch.Tensor.to_sparse, csr_matrix, lambda x: x.numpy().astype(object), lambda x: x.to(torch.float8_e4m3fn)],
)
def test_unusual_arrays(convert):
    counts = (3 * X).round().clamp(0, 9)
    assert F.trustworthiness(convert(counts), Z) == F.trustworthiness(counts, Z)


def test_a_list_of_masked_rows_keeps_its_masks():
    with pytest.raises(ValueError, match="`x_high` must be finite"):
        F.trustworthiness(list(np.ma.masked_greater(X.numpy(), 0)), Z)


def test_options_from_numpy_and_torch():
    options = {"k": torch.tensor(5), "flexibility": np.array(2.0), "progress": np.False_, "average": None}
    assert torch.equal(F.knn_preservation(X, Z, **options), F.knn_preservation(X, Z, 5, 2.0, average="none"))


def test_precomputed_distances_may_round_to_below_zero():
    units = X.double() / X.double().norm(dim=1, keepdim=True)
    distances = 1 - units @ units.T
    assert distances.min() < 0
    for function in (F.trustworthiness, F.shepard_correlation, F.geodesic_distance_correlation):
        expected = function(X, Z, metric="cosine").item()
        assert function(distances, Z, metric="precomputed").item() == pytest.approx(expected, abs=1e-5)


def test_changed_width_raises():
    metric = tcm.Continuity()
    metric.update(X, Z)
    with pytest.raises(ValueError, match=r"`x_high` has rows of shape \[5\] in this one, but \[6\]"):
        metric.update(X[:, :5], Z)


def test_an_empty_batch_changes_nothing():
    metric = tcm.Continuity()
    for rows in (slice(0), slice(None), slice(0)):
        metric.update(X[rows], Z[rows])
    assert metric.compute() == F.continuity(X, Z)


@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_unvalidated_nan_is_undefined(backend):
    x = X.index_fill(0, torch.tensor(4), torch.nan)
    with pytest.warns(tcm.UndefinedMetricWarning, match="`x_high` holds NaN or inf"):
        assert F.continuity(x, Z, validate_args=False, backend=backend).isnan()


@pytest.mark.parametrize(
    ("x_high", "x_low", "cause"),
    [(X[:11], Z[:11], "too few samples"), (X * 0, Z, "`x_high` is constant"), (X, Z * 0 + 1, "`x_low` is constant")],
)
def test_undefined_is_nan_with_one_warning(x_high, x_low, cause):
    with record_warnings() as caught:
        scores = tcm.EmbeddingEvaluator()(x_high, x_low)
    assert [score.isnan() for score in scores.values()] == [True] * 3
    assert [cause in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize("label_type", [str, bytes])
def test_text_labels_agree_across_batches(label_type):
    metric = tcm.NeighborhoodHit()
    names = np.array(["T cell", "B", "monocyte"], dtype=label_type)[LABELS]
    for rows in (slice(1), slice(1, 30), slice(30, 60)):
        metric.update(x_low=Z[rows], labels=names[rows].tolist())
    assert metric.compute().item() == pytest.approx(F.neighborhood_hit(Z, LABELS).item())


@pytest.mark.parametrize("number", [1, 0.5, np.int32(7)])
def test_numbers_among_text_labels_agree_with_a_batch_of_numbers_alone(number):
    metric = tcm.NeighborhoodHit()
    names = np.array([0, number, "noise"], dtype=object)[LABELS]
    for rows in (slice(2), slice(2, 60)):
        metric.update(x_low=Z[rows], labels=names[rows].tolist())
    assert metric.compute().item() == pytest.approx(F.neighborhood_hit(Z, LABELS).item())
    with pytest.raises(ValueError, match="both as a number and as text"):
        F.neighborhood_hit(Z, [*names[1:], str(number)])


NAMES = ["B", "T", "NK"] * 19 + ["B", "T"]


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA])
@pytest.mark.parametrize(
    "container",
    [list, tuple, partial(np.array, dtype=object), pd.Series, pd.Categorical, partial(pd.Series, dtype="string")],
)
def test_missing_text_label_raises(container, missing):
    assert F.neighborhood_hit(Z, container([*NAMES, "NK"])) == F.neighborhood_hit(Z, LABELS)
    with pytest.raises(ValueError, match="`labels` has missing values"):
        F.neighborhood_hit(Z, container([*NAMES, missing]))


@pytest.mark.parametrize("container", [list, pd.Categorical, partial(pd.Series, dtype="Int64")])
def test_missing_numeric_label_raises(container):
    with pytest.raises(ValueError, match=r"`labels` (has missing values|must be finite)"):
        F.neighborhood_hit(Z, container([*LABELS[1:].tolist(), None]))


def test_text_that_spells_a_missing_value_is_a_class():
    names = np.array(["NA", "None", "nan"])[LABELS]
    assert F.neighborhood_hit(Z, names) == F.neighborhood_hit(Z, LABELS / 4) == F.neighborhood_hit(Z, LABELS)


def test_regression_target_as_labels_raises():
    with pytest.raises(ValueError, match="60 different fractions"):
        F.neighborhood_hit(Z, X[:, 0])


@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_the_evaluator_searches_the_data_once(backend, monkeypatch):
    widths = record_calls(monkeypatch, ties, "search_neighbors", lambda space, *_: space.width)
    metric_classes = (
        tcm.Trustworthiness,
        tcm.Continuity,
        tcm.LCMC,
        tcm.MeanRelativeRankError,
        tcm.NeighborhoodHit,
        tcm.RNXAUC,
    )
    metrics = {f"{cls.__name__}{k}": cls(k) for cls in metric_classes for k in (5, 20, 10)}
    scores = F.evaluate_embedding(X, Z, metrics, labels=LABELS, index=range(60), backend=backend)
    assert widths == [2, 6, 2]
    assert scores["Continuity5"] == F.continuity(X, Z, 5)
    assert scores["MeanRelativeRankError20_mrre_false"] == F.mean_relative_rank_error(X, Z, 20)["mrre_false"]


def test_members_keep_their_options_unless_overridden():
    members = {"a": tcm.Continuity(metric="cosine"), "b": tcm.Continuity(max_samples=30), "c": tcm.Continuity(k=70)}
    with pytest.warns(tcm.UndefinedMetricWarning):
        scores = tcm.EmbeddingEvaluator(members)(X, Z)
    assert (scores["a"], scores["b"]) == (F.continuity(X, Z, metric="cosine"), F.continuity(X, Z, max_samples=30))
    assert scores["c"].isnan()
    assert F.evaluate_embedding(X, Z, metric="manhattan")["continuity"] == F.continuity(X, Z, metric="manhattan")


def test_curves_and_skipped_members():
    evaluator = tcm.EmbeddingEvaluator([tcm.CoRankingCurve(20), tcm.LCMC(), tcm.NeighborhoodHit()])
    evaluator.update(X, Z)
    assert list(evaluator.compute()) == ["lcmc"]
    assert evaluator.curves()["co_ranking_curve"].q_nx[9].item() == pytest.approx(F.knn_preservation(X, Z).item())
    with pytest.raises(ValueError, match="`labels` is present in this one"):
        evaluator.update(X, Z, labels=LABELS)
    with pytest.raises(ValueError, match="lacks `labels`"):
        F.evaluate_embedding(X, Z, [tcm.NeighborhoodHit()])


def test_duplicate_result_keys():
    with pytest.raises(ValueError, match="two of Continuity"):
        tcm.EmbeddingEvaluator([tcm.Continuity(5), tcm.Continuity(6)])
    with pytest.raises(ValueError, match="different scores under the key 'continuity'"):
        tcm.EmbeddingEvaluator([tcm.Continuity(5), tcm.ManifoldPreservationScore(6)])
    scores = F.evaluate_embedding(X, Z, [tcm.Continuity(6), tcm.ManifoldPreservationScore(6)])
    assert scores["continuity"] == F.continuity(X, Z, 6)


class NeighborSpread(tcm.EmbeddingMetric):
    def score(self, samples):
        return (samples.x_high[samples.neighbors_low(3)] - samples.x_high[:, None]).norm(dim=2).mean()


def test_user_metric():
    nearest = torch.cdist(Z.double(), Z.double()).argsort(1)[:, 1:4]
    expected = pytest.approx(torch.cdist(X.double(), X.double()).gather(1, nearest).mean().item())
    assert NeighborSpread()(X, Z).item() == expected
    assert F.evaluate_embedding(X, Z, [tcm.Continuity(2), NeighborSpread()])["neighbor_spread"].item() == expected
    with pytest.warns(tcm.UndefinedMetricWarning, match="too few"):
        assert NeighborSpread()(X[:4], Z[:4]).isnan()


class ClassGap(tcm.EmbeddingMetric):
    required_inputs = ("labels", "x_low")

    def score(self, samples):
        return (samples.x_low[samples.labels == 0].mean(0) - samples.x_low[samples.labels == 1].mean(0)).norm()


def test_user_metric_with_labels():
    expected = (Z[0::3].double().mean(0) - Z[1::3].double().mean(0)).norm()
    torch.testing.assert_close(ClassGap()(x_low=Z, labels=LABELS), expected)
    torch.testing.assert_close(F.evaluate_embedding(X, Z, [ClassGap()], labels=LABELS)["class_gap"], expected)
    scores = MetricCollection([ClassGap(), tcm.LCMC()])(X, Z, labels=LABELS)
    torch.testing.assert_close(scores, {"ClassGap": expected, "LCMC": F.lcmc(X, Z)})
    with pytest.raises(TypeError, match="`labels` must be a tensor"):
        ClassGap().update(X, Z)
    with pytest.raises(TypeError, match="unknown keyword `labels`"):
        tcm.LCMC().update(X, Z, labels=LABELS)


def test_user_metric_gets_the_ids_of_the_subset():
    class Ids(tcm.EmbeddingMetric):
        def score(self, samples):
            return samples.index

    ids = Ids(max_samples=20)(X, Z, index=range(60)).long()
    assert F.stress(X[ids], Z[ids], index=ids) == F.stress(X, Z, index=range(60), max_samples=20)
