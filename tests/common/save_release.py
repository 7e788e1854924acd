"""Save the fixtures of `test_stored_data.py` with one release of the package.

Run it as a script, with that release's checkout as the working directory and on `PYTHONPATH`:
`python <this file> <output directory>/pickles_<version>.pkl.xz`. No fixture is ever rewritten.
"""

import contextlib
import io
import lzma
import pickle
import sys
import warnings

import torch
from torchmetrics import MetricCollection
from torchmetrics.wrappers import Running

import torch_corrmetrics as tcm

GENERATOR = torch.Generator().manual_seed(0)
X_HIGH = torch.randn(40, 3, generator=GENERATOR)
X_LOW = X_HIGH[:, :2] + 0.3 * torch.randn(40, 2, generator=GENERATOR)
SAMPLES = {"x_high": X_HIGH, "x_low": X_LOW}
INDEXED_SAMPLES = SAMPLES | {"index": torch.arange(40)}
CLUSTERS = {"x_high": X_HIGH + 50 * (torch.arange(40) % 2)[:, None], "x_low": X_LOW}
RING = {"embedding": X_LOW + 2, "target": torch.atan2(X_HIGH[:, 1], X_HIGH[:, 0])}
UNWRAPPED_RING = RING | {"target": RING["target"] + 8 * torch.pi}
POSITIONS = {"embedding": X_LOW, "target": X_HIGH[:, :2]}


class WeightedRank(tcm.EmbeddingMetric):
    """A user's subclass, whose constructor differs from its base's."""

    def __init__(self, k, weight):
        self.result_keys = ("rank",)
        super().__init__(metric="manhattan")
        self.k = k
        self._weight = weight
        self.register_buffer("offset", torch.tensor(0.25))

    def score(self, samples):
        return {"rank": self._weight * samples.ranks_in_high(self.k).double().mean() + self.offset}


def create_extra_cases(pairs):
    """Return `(metric class or factory, options, inputs)` for options that the registry leaves at their defaults."""
    from_protocol = tcm.CorrespondenceEvaluator.from_protocol
    rank_error = tcm.MeanRelativeRankError
    return [
        (WeightedRank, {"k": 2, "weight": 3.0}, SAMPLES),
        (tcm.Trustworthiness, {"k": 2, "metric_low": "cosine", "max_samples": 20}, INDEXED_SAMPLES),
        (tcm.Trustworthiness, {"k": 2, "max_samples": 20}, SAMPLES),
        (tcm.Trustworthiness, {"k": 2, "n_queries": 9, "seed": 4}, SAMPLES),
        (tcm.Continuity, {"k": 2}, {"x_high": X_HIGH.to_sparse_csr(), "x_low": X_LOW}),
        (rank_error, {"k": 2, "prefix": "val/", "postfix": "@2"}, SAMPLES),
        (tcm.GeodesicDistanceCorrelation, {"k": 4, "method": "pearson"}, CLUSTERS),
        (tcm.ManifoldPreservationScore, {"k": 4, "weights": {"continuity": 1, "geodesic_correlation": 3}}, CLUSTERS),
        (tcm.EmbeddingEvaluator, {"metrics": {"a": rank_error(2), "b": tcm.Stress()}, "metric": "cosine"}, SAMPLES),
        (tcm.EmbeddingEvaluator, {"metrics": [tcm.Continuity(2, metric="manhattan"), rank_error(3)]}, SAMPLES),
        (tcm.EmbeddingEvaluator, {"metrics": ["lcmc", "continuity"], "k": 3, "n_queries": 9, "seed": 1}, SAMPLES),
        (tcm.ReconstructionError, {"center": "mean", "allow_reflection": False, "allow_scaling": False}, RING),
        (tcm.ReconstructionError, {"allow_rotation": False}, UNWRAPPED_RING),
        (tcm.ReconstructionError, {"unit": "degrees"}, RING | {"target": RING["target"].rad2deg()}),
        (tcm.ReconstructionError, {"manifold": "spatial", "center": "mean", "allow_scaling": False}, POSITIONS),
        (tcm.EmbeddingQuality, {"train_fraction": 0.6, "random_state": 3, "split": "block"}, RING),
        (tcm.DecodingAccuracy, {"train_fraction": 0.7, "random_state": 5}, RING),
        (tcm.DecodingAccuracy, {"k": 3, "metric": "cosine"}, RING),
        (tcm.DecodingAccuracy, {"decoder": "knn", "k": 3, "metric": "cosine"}, RING),
        (tcm.EuclideanError, {"geodesics": "dijkstra", "normalize": None}, pairs),
        (tcm.PCK, {"threshold": 0.3, "distance": "euclidean", "geodesics": "dijkstra"}, pairs),
        (tcm.DirichletEnergy, {"invariant": False}, pairs),
        (tcm.CorrespondenceEvaluator, {"metrics": {"a": tcm.PCK(0.2), "b": tcm.PCK(0.4)}, "key": "b"}, pairs),
        *((from_protocol, {"name": name}, pairs) for name in ("geomfum", "ulrssm", "dpc")),
    ]


def create_model():
    """Return a model with weights, a collection, and a composition that shares a metric with that collection."""
    model = torch.nn.Module()
    model.layer = torch.nn.Linear(3, 2)
    torch.nn.init.constant_(model.layer.weight, 0.5)
    inner = MetricCollection([tcm.MeanRelativeRankError(2)], prefix="inner/")
    model.scores = MetricCollection({"t": tcm.Trustworthiness(2), "nested": inner})
    model.composed = 1 - model.scores["t"]
    model.scores.update(**SAMPLES)
    return model


def describe(metric, inputs):
    """Return a metric that holds `inputs` in both pickle formats, with its state, its score and those inputs."""
    metric.persistent(True)
    metric.update(**inputs)
    score = metric.compute()
    saved = io.BytesIO()
    torch.save(metric, saved)
    return {
        "pickle": pickle.dumps(metric),
        "torch.save": saved.getvalue(),
        "state_dict": dict(metric.state_dict()),
        "score": tuple(score) if isinstance(score, tuple) else score,
        "inputs": inputs,
    }


def main(output_path):
    from tests.registry import all_cases

    warnings.simplefilter("ignore")
    cases = {str(case): case for case in all_cases()}
    fixtures = {name: describe(case.build(), case.batch()) for name, case in cases.items()}
    mesh_inputs = cases["CorrespondenceEvaluator"].batch(range(3))
    pairs = {name: mesh_inputs[name] for name in ("p2p21", "shape_a", "shape_b", "corr_a", "corr_b")}
    for create_metric, options, inputs in create_extra_cases(pairs):
        name = f"{create_metric.__name__}({options})".replace("\n", "")
        with contextlib.suppress(ValueError, TypeError, RuntimeError):  # an option that this release lacks
            fixtures[name] = describe(create_metric(**options), inputs)
        print("saved  " if name in fixtures else "skipped", name[:110])
    model = create_model()
    saved_model = {"pickle": pickle.dumps(model), "score": model.scores.compute()}
    running = Running(tcm.Trustworthiness(2), window=2)
    running.update(X_HIGH[:20], X_LOW[:20])
    with lzma.open(output_path, "xb") as file:
        pickle.dump({"metrics": fixtures, "model": saved_model, "running": pickle.dumps(running)}, file)


if __name__ == "__main__":
    main(sys.argv[1])
