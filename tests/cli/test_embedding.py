"""`corrmetrics embedding`."""

import inspect
import re
from pathlib import Path

import anndata
import numpy as np
import pytest
from matplotlib.image import imread
from sklearn.manifold import trustworthiness

import torch_corrmetrics as tcm
from tests.cli.helpers import convert_to_floats
from torch_corrmetrics import _exports, functional
from torch_corrmetrics.cli.metric_specs import get_class_names

EMBEDDING = "embedding high.npy low.npy"
LABEL_METRICS = {
    "class_aware_continuity",
    "class_aware_trustworthiness",
    "distance_consistency",
    "knn_accuracy",
    "neighborhood_hit",
    "silhouette",
}


def test_embedding_equals_scikit_learn(cli, samples, device):
    high, low = samples
    scores = cli.get_scores(f"{EMBEDDING} --k 7 --device {device}")
    assert list(scores) == ["knn_preservation", "trustworthiness", "continuity"]
    assert scores["trustworthiness"] == pytest.approx(trustworthiness(high, low, n_neighbors=7))
    assert scores["continuity"] == pytest.approx(trustworthiness(low, high, n_neighbors=7))


def test_every_metric_equals_its_function(cli):
    high = np.random.default_rng(0).normal(size=(100, 5))
    np.save("high.npy", high)
    np.save("low.npy", high[:, :2])
    inputs = {"x_high": high, "x_low": high[:, :2], "labels": np.arange(100) % 3, "batch_labels": np.arange(100) % 2}
    np.savez("labels.npz", classes=inputs["labels"], batches=inputs["batch_labels"])
    expected = {}
    for name in get_class_names("embedding"):
        function = getattr(functional, name)
        parameters = inspect.signature(function).parameters
        result = function(**{key: value for key, value in inputs.items() if key in parameters})
        expected |= result if isinstance(result, dict) else {name: result}
    command_line = f"{EMBEDDING} --metrics all --labels labels.npz:classes --batch-labels labels.npz:batches"
    assert cli.get_scores(command_line) == pytest.approx(convert_to_floats(expected))
    assert "cka" not in cli.get_scores(f"{command_line} --distance manhattan")
    command_line = f"{EMBEDDING} --metrics stress --batch-labels labels.npz:batches"
    assert list(cli.get_scores(command_line)) == ["stress", "ilisi", "kbet"]
    assert set(cli.get_scores(f"{command_line} --labels labels.npz:classes")) == {
        "stress",
        "ilisi",
        "kbet",
        "bras",
        *LABEL_METRICS,
    }


@pytest.mark.parametrize("family", ["embedding", "reconstruction"])
def test_help_lists_every_scalar_metric(cli, family):
    scalar_metrics = {name for name in _exports.get_metric_class_names(family) if not getattr(tcm, name).is_curve}
    assert set(get_class_names(family).values()) == scalar_metrics
    assert set(get_class_names(family)) <= set(re.findall(r"\w+", cli.run(f"{family} --help").stdout))


def test_labels_add_six_metrics(cli, samples):
    np.savetxt("labels.txt", np.arange(60) % 3, fmt="%d")
    assert set(cli.get_scores(f"{EMBEDDING} --metrics stress --labels labels.txt")) == {"stress", *LABEL_METRICS}
    assert list(cli.get_scores(f"{EMBEDDING} --metrics neighborhood_hit --labels labels.txt")) == ["neighborhood_hit"]


def test_all_lists_the_metrics_that_it_leaves_out(cli, samples):
    np.save("high.npy", samples[0][:9])
    np.save("low.npy", samples[1][:9])
    exit_status, stdout, stderr = cli.run(f"{EMBEDDING} --metrics all")
    assert exit_status == 0, stderr
    assert re.search(r"(?m)^stress +0", stdout)
    assert re.search(r"silhouette[^;]* \(without --labels\)", stdout)
    for name in ("trustworthiness", "linear_consistency"):
        assert re.search(rf"\b{name}[^;]* \(too few samples\)", stdout)


def test_metric_options(cli, samples):
    expected_by_key = {
        "stress": functional.stress(*samples),
        "Stress:optimal-scale=True": functional.stress(*samples, optimal_scale=True),
        "trustworthiness:k=3": functional.trustworthiness(*samples, k=3),
        "trustworthiness:metric=cosine": functional.trustworthiness(*samples, k=6, metric="cosine"),
        "knn_preservation:flexibility=15e-1": functional.knn_preservation(*samples, k=6, flexibility=1.5),
    }
    scores = cli.get_scores(f"{EMBEDDING} --k 6 --metrics", *expected_by_key)
    assert scores == pytest.approx(convert_to_floats(expected_by_key))


def test_wildcard_selects_every_candidate(cli, samples):
    high, low = samples
    anndata.AnnData(obs={"x": np.zeros(60)}, obsm={"X_pca": high, "X_umap": low, "other": high[:, 3:]}).write_h5ad(
        "a.h5ad"
    )
    scores = cli.get_scores("embedding a.h5ad:obsm/X_pca a.h5ad:obsm/*")
    assert scores == cli.get_scores("embedding a.h5ad:obsm/X_pca a.h5ad:obsm/X_umap a.h5ad:obsm/other")
    assert list(cli.get_scores("embedding a.h5ad:obsm/X_pca a.h5ad:obsm/X_*")) == ["a.h5ad:obsm/X_umap"]
    assert "no element that matches" in cli.get_error("embedding high.npy a.h5ad:layers/*")


def test_candidates_are_compared_with_their_standard_errors(cli, samples):
    high, low = samples
    np.save("other.npy", high[:, 2:])
    command_line = "embedding high.npy low.npy other.npy --metrics trustworthiness lcmc --distance correlation"
    command_line += " --n-queries 20 --seed 3"
    scores = cli.get_scores(f"{command_line} --plot a.png")
    table = cli.run(command_line).stdout
    for name, x_low in {"low.npy": low, "other.npy": high[:, 2:]}.items():
        metric = tcm.Trustworthiness(metric="correlation", n_queries=20, seed=3)
        metric.update(high, x_low)
        value = float(metric.compute())
        error = float(metric.standard_error())
        assert (scores[name]["trustworthiness"], scores[name]["trustworthiness_standard_error"]) == pytest.approx(
            (value, error)
        )
        assert f"{value:.6g} ± {error:.2g}" in table
    assert table.split()[:3] == ["low.npy", "other.npy", "trustworthiness"]
    assert imread("a.png").std() > 0.05
    transposed_table = cli.run("embedding high.npy low.npy other.npy --metrics stress").stdout
    assert [row.split()[0] for row in transposed_table.splitlines()[:3]] == ["stress", "low.npy", "other.npy"]


@pytest.mark.parametrize("names", ["stress lcmc", "stress,lcmc", "Stress --metrics LCMC", "stress lcmc stress"])
def test_ways_to_list_metrics(cli, samples, names):
    assert list(cli.get_scores(f"{EMBEDDING} --metrics {names}")) == ["stress", "lcmc"]


def test_table_states_the_conventions(cli, samples):
    exit_status, stdout, stderr = cli.run(f"{EMBEDDING} --k 5 --distance manhattan --max-samples 40 --plot figure.png")
    value = functional.trustworthiness(*samples, k=5, metric="manhattan", max_samples=40)
    assert (exit_status, stderr) == (0, "")
    assert re.search(rf"trustworthiness +{value:.6g} +higher is better", stdout)
    assert all(text in stdout for text in ("k = 5", "5 columns, manhattan", "40 of 60"))
    assert imread("figure.png").std() > 0.05


def test_undefined_score_is_null_with_one_warning(cli, samples):
    np.save("low.npy", np.ones((60, 2)))
    exit_status, stdout, stderr = cli.run(f"{EMBEDDING} --json --metrics trustworthiness")
    assert (exit_status, stdout) == (0, '{"trustworthiness": null}\n')
    assert re.fullmatch(r"corrmetrics: warning: .*LOW is constant.*\n", stderr)
    assert cli.run(f"{EMBEDDING} --plot figure.png").exit_status == 0


@pytest.mark.parametrize(
    ("command_line", "cause"),
    [
        ("embedding high.npy nothing.npy", "nothing.npy: No such file"),
        ("embedding high.npy .", "directory"),
        ("embedding high.npy", "Missing argument"),
        ("embedding high.npy ring.npy", "high.npy has 60 rows and ring.npy has 80"),
        ("embedding high.npy transposed.npy", "transpose"),
        ("embedding high.npy nan.npy", "nan.npy has a missing value or NaN in row 4, column 2"),
        ("embedding high.npy empty.npy", "shape [0, 2]"),
        ("embed high.npy low.npy", "No such command"),
        (f"{EMBEDDING} extra", "extra: No such file"),
        ("embedding high.npy --metrics stress lcmc", "Missing argument"),
        (f"{EMBEDDING} --metrics lcmc stres", "Did you mean stress?"),
        (f"{EMBEDDING} --metrics bras", "bras needs --labels and --batch-labels"),
        (f"{EMBEDDING} -k 3 --k 4", "--k takes one value"),
        (f"{EMBEDDING} --metrics stress --k 5", "--k 5 has no effect"),
        (f"{EMBEDDING} --metrics lcmc:k=4 --k 5", "--k 5 has no effect"),
        (f"{EMBEDDING} --metrics stress --n-queries 5", "--n-queries has no effect"),
        (f"{EMBEDDING} --metrics stress:metric=cosine --distance manhattan", "conflicts with --distance"),
        (f"{EMBEDDING} --metrics lcmc:k", "NAME:a=1:b=2"),
        (f"{EMBEDDING} --metrics lcmc:k=2:k=3", "sets `k` twice"),
        (f"{EMBEDDING} --metrics lcmc:k=transposed_table", "--metrics lcmc:k=transposed_table: `k`"),
        (f"{EMBEDDING} --metrics lcmc:sigma=1", "sigma"),
        (f"{EMBEDDING} --metrics lcmc:average=none", "scalar scores"),
        (f"{EMBEDDING} --metrics all:k=3", "all takes no options"),
        (f"{EMBEDDING} --kk 3", "No such option"),
        (f"{EMBEDDING} --k 0", "--k"),
        (f"{EMBEDDING} --k 59", "--k 59 needs at least 61 samples, but there are 60"),
        (f"{EMBEDDING} --metrics stres", "Did you mean stress?"),
        (f"{EMBEDDING} --metrics neighborhood_hit", "needs --labels"),
        (f"{EMBEDDING} --device gpu", "--device gpu cannot be used"),
        (f"{EMBEDDING} --device cuda:99", "--device cuda:99 cannot be used"),
        (f"{EMBEDDING} --plot figure", "must end in one of .png"),
        (f"{EMBEDDING} --plot nowhere/figure.png", "no directory nowhere"),
    ],
)
def test_invalid_arguments(cli, samples, ring, command_line, cause):
    low = samples[1].copy()
    np.save("transposed.npy", low.T)
    np.save("empty.npy", low[:0])
    low[3, 1] = np.nan
    np.save("nan.npy", low)
    assert cause in cli.get_error(command_line)


def test_figure_never_replaces_an_input(cli, samples):
    np.savez("both.npz", high=samples[0], low=samples[1])
    Path("figure.png").hardlink_to("both.npz")
    assert "overwrite the input both.npz" in cli.get_error("embedding both.npz:high both.npz:low --plot figure.png")
    assert np.array_equal(np.load("both.npz")["low"], samples[1])


def test_real_data(cli, data_dir, expected):
    file = data_dir / "pbmc.npz"
    scores = cli.get_scores("embedding --k 15", f"{file}:x_high", f"{file}:x_low")
    assert scores["trustworthiness"] == expected["pbmc"]["trustworthiness(k=15)"]
