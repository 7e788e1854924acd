"""The measures of classes, densities and scales, and CKA, beside scikit-learn, zadu and NumPy."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
import torch
from scipy.spatial import cKDTree
from sklearn.metrics import silhouette_score
from torch import Tensor
from torchmetrics import Metric

import torch_corrmetrics as tcm
from benchmarks.common import get_function, make_epoch, run_zadu
from benchmarks.data import Sampler, make_curved_manifold
from benchmarks.harness import Case
from torch_corrmetrics import functional as F

type Inputs = dict[str, Tensor]

BATCH_SIZE = 1024
CLASS_AWARE = [{"id": "ca_tnc", "params": {"k": 10}}]
METRICS = (
    tcm.Silhouette,
    tcm.KNNAccuracy,
    tcm.DistanceConsistency,
    tcm.ClassAwareTrustworthiness,
    tcm.ClassAwareContinuity,
    tcm.DensityDivergence,
    tcm.LocalGlobalQuality,
    tcm.CKA,
)


def generate_targets(device: torch.device) -> Iterator[Case]:
    inputs = make_labelled_inputs(20_000, 50, device)
    inputs["x_low"] = inputs["x_high"]
    ours = partial(compute_metric, tcm.Silhouette, inputs)
    yield Case("Silhouette, 20,000×50", ours, **make_peer(tcm.Silhouette, inputs), min_ratio=5, aim="12×")

    inputs = make_labelled_inputs(10_000, 50, device)
    evaluator = tcm.EmbeddingEvaluator([tcm.ClassAwareTrustworthiness(), tcm.ClassAwareContinuity()]).to(device)
    targets = {"min_ratio": 10, "aim": "30×"}
    epoch = make_epoch(evaluator, inputs, BATCH_SIZE)
    peer = partial(run_zadu, CLASS_AWARE, **inputs)
    yield Case("class-aware T&C, 10,000×50", **epoch, peer=peer, peer_name="zadu", **targets)
    for metric_class, metric_targets in (
        (tcm.DensityDivergence, targets),
        (tcm.LocalGlobalQuality, targets),
        (tcm.KNNAccuracy, {}),
        (tcm.DistanceConsistency, {}),
        (tcm.CKA, {}),
    ):
        ours = partial(compute_metric, metric_class, inputs)
        yield Case(f"{metric_class.__name__}, 10,000×50", ours, **make_peer(metric_class, inputs), **metric_targets)


def generate_sweep(device: torch.device, sampler: Sampler) -> Iterator[Case]:
    for row_count in map(sampler.draw_size, (500, 2500)):
        inputs = make_labelled_inputs(row_count, 64, device, sampler.draw_seed(), class_count=7)
        for metric_class in METRICS:
            peer = make_peer(metric_class, inputs)
            metric_inputs = {name: inputs[name] for name in metric_class.required_inputs}
            epoch = make_epoch(metric_class().to(device), metric_inputs, BATCH_SIZE)
            ours = partial(compute_metric, metric_class, inputs)
            yield Case(f"{metric_class.__name__}, function, {row_count:,}×64", ours, **peer)
            yield Case(f"{metric_class.__name__}, class, {row_count:,}×64", **epoch, **peer)
        evaluator = tcm.EmbeddingEvaluator([metric_class() for metric_class in METRICS]).to(device)
        yield Case(f"all eight, evaluator, {row_count:,}×64", **make_epoch(evaluator, inputs, BATCH_SIZE))

    for typical_size, width, class_count, metric in (
        (5000, 768, 10, "euclidean"),
        (5000, 128, 10, "cosine"),
        (5000, 50, 10, "manhattan"),
        (10_000, 16, 2500, "euclidean"),
        (3000, 16, 10, "precomputed"),
    ):
        row_count = sampler.draw_size(typical_size)
        inputs = make_labelled_inputs(row_count, width, device, sampler.draw_seed(), class_count)
        points = F.distance_matrix(inputs["x_high"]) if metric == "precomputed" else inputs["x_high"]
        ours = partial(F.silhouette, points, inputs["labels"], metric_low=metric)
        peer = partial(silhouette_score, points.cpu().numpy(), inputs["labels"].cpu().numpy(), metric=metric)
        yield Case(f"Silhouette, {row_count:,}×{width}, {class_count:,} classes, {metric}", ours, peer, "scikit-learn")

    for typical_size, high_width, low_width in ((200_000, 50, 2), (10_000, 768, 768), (1000, 20_000, 512)):
        row_count = sampler.draw_size(typical_size)
        seed = sampler.draw_seed()
        x_high = make_curved_manifold(row_count, high_width, device, seed)[0]
        x_low = make_curved_manifold(row_count, low_width, device, seed)[0]
        peer = partial(compute_cka_with_numpy, x_high.cpu().numpy(), x_low.cpu().numpy())
        yield Case(f"CKA, {row_count:,}×{high_width:,} and {low_width}", partial(F.cka, x_high, x_low), peer, "NumPy")

    rng = np.random.default_rng(sampler.draw_seed())
    counts = scipy.sparse.random_array((4000, 30_000), density=0.005, format="csr", dtype=np.float32, rng=rng)
    x_low = torch.from_numpy(counts @ rng.normal(size=(30_000, 2))).to(device)
    for function in (F.cka, F.density_divergence):
        yield Case(f"{function.__name__}, sparse 4,000×30,000", partial(function, counts, x_low), max_mib=300)


def make_labelled_inputs(
    row_count: int, width: int, device: torch.device, seed: int = 0, class_count: int = 10
) -> Inputs:
    """Return data, an embedding, and classes of equal size that overlap in both."""
    x_high, x_low = make_curved_manifold(row_count, width, device, seed)
    labels = (x_high[:, 0] + x_high[:, 1]).argsort().argsort() * class_count // row_count
    return {"x_high": x_high, "x_low": x_low, "labels": labels}


def compute_metric(metric_class: type[Metric], inputs: Inputs) -> Any:
    return get_function(metric_class)(**{name: inputs[name] for name in metric_class.required_inputs})


def make_peer(metric_class: type[Metric], inputs: Inputs) -> dict[str, Any]:
    """Return the fastest peer and its name, as `Case` takes them."""
    from zadu.measures import distance_consistency

    x_high, x_low, labels = (values.cpu().numpy() for values in inputs.values())
    peer, peer_name = {
        tcm.Silhouette: (partial(silhouette_score, x_low, labels), "scikit-learn"),
        tcm.KNNAccuracy: (partial(compute_knn_accuracy_with_tree, x_low, labels), "SciPy's k-d tree"),
        tcm.DistanceConsistency: (partial(distance_consistency.measure, x_low, labels), "zadu"),
        tcm.ClassAwareTrustworthiness: (lambda: run_zadu(CLASS_AWARE, **inputs)[0]["ca_trustworthiness"], "zadu"),
        tcm.ClassAwareContinuity: (lambda: run_zadu(CLASS_AWARE, **inputs)[0]["ca_continuity"], "zadu"),
        tcm.DensityDivergence: (partial(run_zadu, [{"id": "kl_div"}, {"id": "dtm"}], **inputs), "zadu"),
        tcm.LocalGlobalQuality: (partial(compute_quality_by_sorting, x_high, x_low), "NumPy"),
        tcm.CKA: (partial(compute_cka_with_numpy, x_high, x_low), "NumPy"),
    }[metric_class]
    return {"peer": peer, "peer_name": peer_name}


def compute_knn_accuracy_with_tree(x_low: np.ndarray, labels: np.ndarray, k: int = 10) -> float:
    votes = labels[cKDTree(x_low).query(x_low, k + 1, workers=-1)[1][:, 1:]]
    vote_counts = (votes[:, :, None] == votes[:, None]).sum(2)
    return np.mean(votes[np.arange(len(x_low)), vote_counts.argmax(1)] == labels)


def compute_quality_by_sorting(x_high: np.ndarray, x_low: np.ndarray) -> tuple[int, float, float]:
    """Return `k_max` and the local and global quality, from two n×n rank matrices."""
    row_count = len(x_high)
    max_ranks = np.zeros((row_count, row_count), np.int32)
    for points in (x_high.astype(float), x_low.astype(float)):
        distances = (points**2).sum(1) - 2 * points @ points.T
        np.fill_diagonal(distances, -np.inf)
        ranks = np.empty_like(max_ranks)
        np.put_along_axis(ranks, distances.argsort(1), np.arange(row_count, dtype=np.int32), 1)
        np.maximum(max_ranks, ranks, out=max_ranks)
    k = np.arange(1, row_count - 1)
    q_nx = np.bincount(max_ranks.ravel())[1:-1].cumsum() / (row_count * k)
    k_max = np.argmax(q_nx - k / (row_count - 1)) + 1
    return k_max, q_nx[:k_max].mean(), q_nx[k_max:].mean()


def compute_cka_with_numpy(x_high: np.ndarray, x_low: np.ndarray) -> float:
    """Return the debiased linear CKA in float64, from the Gram matrices of the columns or rows, whichever are fewer."""
    row_count = len(x_high)
    high = x_high - x_high.mean(0, dtype=float)
    low = x_low - x_low.mean(0, dtype=float)
    if high.shape[1] <= row_count:
        grams = (high.T @ low, high.T @ high, low.T @ low)
        cross_trace, high_trace, low_trace = (np.vdot(gram, gram) for gram in grams)
    else:
        high_gram = high @ high.T
        low_gram = low @ low.T
        cross_trace = np.vdot(high_gram, low_gram)
        high_trace = np.vdot(high_gram, high_gram)
        low_trace = np.vdot(low_gram, low_gram)

    def debias(trace: float, left_norms: np.ndarray, right_norms: np.ndarray) -> float:
        diagonal_term = row_count / (row_count - 2) * (left_norms @ right_norms)
        return trace - diagonal_term + left_norms.sum() * right_norms.sum() / ((row_count - 1) * (row_count - 2))

    high_norms = np.einsum("ij,ij->i", high, high)
    low_norms = np.einsum("ij,ij->i", low, low)
    scale = np.sqrt(debias(high_trace, high_norms, high_norms) * debias(low_trace, low_norms, low_norms))
    return debias(cross_trace, high_norms, low_norms) / scale
