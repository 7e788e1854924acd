"""Labels of any hashable type, label metrics without `x_high`, and `average="macro"`."""

import datetime
import enum
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from torchmetrics import MetricCollection

import torch_corrmetrics as tcm
from benchmarks.data import make_curved_manifold
from tests.embedding.helpers import approx, assert_undefined
from torch_corrmetrics import functional as F

X, Z = make_curved_manifold(90, 6)
CLASSES = np.digitize(X[:, 0], np.quantile(X[:, 0], [0.1, 0.4]))  # of 9, 27 and 54 samples
Color = enum.Enum("Color", ["RED", "GREEN", "BLUE"])


class Subject:
    """Compares by value, but prints its address."""

    def __init__(self, name):
        self.name = name

    def __eq__(self, other):
        return self.name == other.name

    def __hash__(self):
        return hash(self.name)


# Each pair of functions returns equal labels, for the first and for the second batch.
LABEL_FACTORIES = {
    "interval": (lambda i: pd.Interval(i, i + 1), lambda i: pd.Interval(i + 0.0, i + 1.0)),
    "date": (lambda i: datetime.date(2020, 1, 1 + i), lambda i: np.datetime64(f"2020-01-0{1 + i}", "ns")),
    "nanoseconds": (lambda i: pd.Timestamp(i), lambda i: np.datetime64(i, "ns")),
    "time zone": (
        lambda i: pd.Timestamp(2020, 1, 1, i, tz="UTC"),
        lambda i: pd.Timestamp(f"2020-01-01 0{i + 2}:00+02"),
    ),
    "duration": (lambda i: datetime.timedelta(hours=i), lambda i: np.timedelta64(60 * i, "m")),
    "period": (lambda i: pd.Period(f"2020Q{i + 1}"),) * 2,
    "tuple": (lambda i: ("a", i), lambda i: ("a", np.int32(i))),
    "ragged tuple": (lambda i: (0,) * i,) * 2,
    "frozenset": (lambda i: frozenset([i, 8 + i]), lambda i: frozenset([8 + i, i])),
    "decimal": (lambda i: Decimal(i) / 2, lambda i: i / 2),
    "enum": (lambda i: Color(i + 1),) * 2,
    "uuid": (lambda i: uuid.UUID(int=i),) * 2,
    "object": (Subject,) * 2,
}


@pytest.mark.parametrize("container", [list, pd.Series])
@pytest.mark.parametrize("label_type", LABEL_FACTORIES)
def test_hashable_labels_agree_across_batches(label_type, container):
    metric = tcm.Silhouette()
    for make_label, rows in zip(LABEL_FACTORIES[label_type], (slice(40), slice(40, None)), strict=True):
        metric.update(Z[rows], container([make_label(i) for i in CLASSES[rows].tolist()]))
    assert metric.compute().item() == approx(F.silhouette(Z, CLASSES).item())


class Unnamed:
    def __repr__(self):
        return "unnamed"


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (pd.Series([[i] for i in CLASSES]), "one hashable value per sample"),
        (pd.Series([*pd.date_range("2020", periods=89), pd.NaT]), "missing values"),
        ([Unnamed(), Unnamed()] * 45, "differ but have the same text"),
    ],
)
def test_invalid_labels_raise(labels, message):
    with pytest.raises((TypeError, ValueError), match=message):
        F.silhouette(Z, labels)


@pytest.mark.parametrize("options", [{}, {"max_samples": 50}, {"n_queries": 30}])
@pytest.mark.parametrize("index", [None, range(90)])
def test_label_metrics_need_no_x_high(options, index):
    names = ["knn_accuracy", "silhouette", "neighborhood_hit", "distance_consistency"]
    expected = {name: getattr(F, name)(Z, CLASSES, index=index, **options) for name in names}
    evaluator = tcm.EmbeddingEvaluator(names, **options)
    assert evaluator(x_low=Z, labels=CLASSES, index=index) == expected
    assert evaluator.compute() == expected
    assert F.evaluate_embedding(None, Z, names, labels=CLASSES, index=index, **options) == expected
    assert F.compare_embeddings(None, {"z": Z}, names, labels=CLASSES, index=index, **options) == {"z": expected}
    for name, member in evaluator.metrics.items():
        assert type(member)(**options)(Z, CLASSES, index=index) == expected[name]


def test_collection_gives_is_reference_only_to_the_metrics_that_take_it():
    is_reference = np.arange(90) % 3 > 0
    collection = MetricCollection([tcm.KNNAccuracy(), tcm.EmbeddingEvaluator(["silhouette"])])
    assert collection(x_low=Z, labels=CLASSES, is_reference=is_reference) == {
        "KNNAccuracy": F.knn_accuracy(Z, CLASSES, is_reference=is_reference),
        "silhouette": F.silhouette(Z, CLASSES),
    }


def test_missing_x_high_names_the_metrics_that_need_it():
    with pytest.raises(TypeError, match=r"\['stress'\] need `x_high`"):
        tcm.EmbeddingEvaluator(["silhouette", "stress"]).update(x_low=Z, labels=CLASSES)


@pytest.mark.parametrize("name", ["knn_accuracy", "silhouette", "neighborhood_hit", "class_aware_continuity"])
@pytest.mark.parametrize("n_queries", [None, 60])
def test_macro_average_is_the_mean_of_the_class_means(name, n_queries, device):
    def compute_score(average):
        names = [name, "trustworthiness"]
        return F.evaluate_embedding(X.to(device), Z, names, labels=CLASSES, average=average, n_queries=n_queries)[name]

    class_means = pd.Series(compute_score("none").cpu()).groupby(CLASSES).mean()
    assert compute_score("macro").item() == approx(class_means.mean())


def test_standard_error_of_a_macro_average_is_stratified():
    values = pd.Series(F.silhouette(Z, CLASSES, average="none", n_queries=60)).groupby(CLASSES)
    variances = values.var() / values.count() * (1 - values.count() / values.size())
    metric = tcm.Silhouette(average="macro", n_queries=60)
    metric.update(Z, CLASSES)
    assert metric.standard_error().item() == approx(np.sqrt(variances.sum()) / 3)


def test_macro_average_needs_labels_and_a_query_in_each_class():
    assert_undefined("a query in each class", F.silhouette, Z, CLASSES, average="macro", n_queries=2)
    with pytest.raises(ValueError, match="`average` must be one of 'mean', 'none', but"):
        tcm.Trustworthiness(average="macro")
