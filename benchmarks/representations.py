"""The metrics of a learned representation, beside scib-metrics, pytorch-metric-learning, scikit-dimension and NumPy."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.stats import entropy
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors
from torch import Tensor

from benchmarks.data import Sampler
from benchmarks.harness import Case
from torch_corrmetrics import functional as F

FLOAT32_TOLERANCE = 1e-4  # for the peers that compute in float32
INTEGRATION_METRICS = ["ilisi", "clisi", "kbet"]
RETRIEVAL_METRICS = ("precision_at_1", "r_precision", "mean_average_precision_at_r")
BATCH_COUNT = 4


def generate_targets(device: torch.device) -> Iterator[Case]:
    yield make_integration_case(*make_clusters(100_000, 50, 20, device), min_ratio=3, aim="10×")
    x, labels, _ = make_clusters(20_000, 128, 200, device)
    yield make_retrieval_case(x, labels, min_ratio=2, aim="5×")
    yield make_dimension_case(x, min_ratio=2, aim="5×")
    yield from generate_other_cases(*make_clusters(20_000, 128, 20, device), aim="3×")


def generate_sweep(device: torch.device, sampler: Sampler) -> Iterator[Case]:
    for row_count in map(sampler.draw_size, (500, 2500)):
        x, labels, batch_labels = make_clusters(row_count, 64, 7, device, sampler.draw_seed())
        yield make_integration_case(x, labels, batch_labels)
        yield make_retrieval_case(x, labels)
        yield make_dimension_case(x)
        yield from generate_other_cases(x, labels, batch_labels)
    x, labels, _ = make_clusters(sampler.draw_size(8000), 32, 3, device, sampler.draw_seed())
    yield make_retrieval_case(x, labels, max_mib=500)


def make_clusters(
    row_count: int, width: int, class_count: int, device: torch.device, seed: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """Return float32 points in overlapping classes with a small batch effect, their labels and their batch labels."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(row_count) % class_count
    batch_labels = rng.integers(BATCH_COUNT, size=row_count)
    points = rng.normal(size=(row_count, width))
    points += 0.6 * rng.normal(size=(class_count, width))[labels]
    points += 0.1 * rng.normal(size=(BATCH_COUNT, width))[batch_labels]
    points *= np.geomspace(1, 0.2, width)
    return tuple(torch.from_numpy(array).to(device) for array in (points.astype(np.float32), labels, batch_labels))


def to_numpy(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.cpu().numpy() for tensor in tensors]


def format_shape(x: Tensor) -> str:
    return f"{len(x):,}×{x.shape[1]}"


def make_integration_case(x: Tensor, labels: Tensor, batch_labels: Tensor, **targets: Any) -> Case:
    arrays = to_numpy(x, labels, batch_labels)
    return Case(
        f"iLISI, cLISI and kBET, {format_shape(x)}",
        partial(F.evaluate_embedding, None, x, INTEGRATION_METRICS, labels=labels, batch_labels=batch_labels),
        partial(compute_integration_with_scib, *arrays),
        "scib-metrics, exact search",
        FLOAT32_TOLERANCE,
        warm_up_peer=partial(warm_up_scib, *arrays[1:]),
        **targets,
    )


def make_retrieval_case(x: Tensor, labels: Tensor, **targets: Any) -> Case:
    from pytorch_metric_learning.evaluation.accuracy_calculator import AccuracyCalculator

    calculator = AccuracyCalculator(include=RETRIEVAL_METRICS, k="max_bin_count", device=x.device)

    def compute_with_peer() -> list[float]:
        scores = calculator.get_accuracy(x, labels)
        return [scores[name] for name in RETRIEVAL_METRICS]

    name = f"retrieval accuracy, {format_shape(x)}, {int(labels.max()) + 1} classes"
    ours = partial(F.retrieval_accuracy, x, labels)
    return Case(name, ours, compute_with_peer, "pytorch-metric-learning", FLOAT32_TOLERANCE, **targets)


def make_dimension_case(x: Tensor, **targets: Any) -> Case:
    from skdim.id import TwoNN

    (points,) = to_numpy(x)
    ours = partial(F.intrinsic_dimension, x)
    peer = partial(TwoNN().fit_transform, points)
    return Case(f"TwoNN, {format_shape(x)}", ours, peer, "scikit-dimension", FLOAT32_TOLERANCE, **targets)


def generate_other_cases(x: Tensor, labels: Tensor, batch_labels: Tensor, **targets: Any) -> Iterator[Case]:
    import scib_metrics

    points, classes, batches = to_numpy(x, labels, batch_labels)
    is_reference = np.arange(len(x)) % 5 > 0
    other_run = x[:, :16].tanh()
    for name, ours, peer, peer_name in (
        ("effective rank", partial(F.effective_rank, x), partial(compute_rankme, x), "torch.linalg.svdvals"),
        ("participation ratio", partial(F.participation_ratio, x), partial(compute_participation, points), "NumPy"),
        ("uniformity", partial(F.uniformity, x), partial(compute_uniformity_in_blocks, points), "blocked NumPy"),
        (
            "kNN probe",
            partial(F.knn_accuracy, x, labels, k=1, is_reference=is_reference),
            partial(compute_probe_accuracy, points, classes, is_reference),
            "scikit-learn",
        ),
        (
            "BRAS",
            partial(F.bras, x, labels, batch_labels),
            partial(scib_metrics.bras, points, classes, batches),
            "scib-metrics",
        ),
        (
            "graph connectivity",
            partial(F.graph_connectivity, x, labels),
            lambda: scib_metrics.graph_connectivity(search_for_scib(points, 15), classes),
            "scib-metrics, exact search",
        ),
        (
            "linear consistency",
            partial(F.linear_consistency, x[:, :32], other_run),
            partial(compute_r_squared, *to_numpy(x[:, :32], other_run)),
            "scikit-learn",
        ),
    ):
        warm_up_peer = peer if name == "BRAS" else None  # JAX compiles for each shape
        yield Case(
            f"{name}, {format_shape(x)}", ours, peer, peer_name, FLOAT32_TOLERANCE, warm_up_peer=warm_up_peer, **targets
        )


def search_for_scib(points: np.ndarray, neighbor_count: int) -> Any:
    """Return the exact neighbours as scib-metrics takes them, with each sample as its own first."""
    from scib_metrics.nearest_neighbors import NeighborsResults

    distances, indices = NearestNeighbors(n_neighbors=neighbor_count, algorithm="brute").fit(points).kneighbors(points)
    return NeighborsResults(indices=indices, distances=distances)


def compute_integration_with_scib(points: np.ndarray, labels: np.ndarray, batch_labels: np.ndarray) -> list[float]:
    return score_neighbors_with_scib(search_for_scib(points, 90), labels, batch_labels)


def warm_up_scib(labels: np.ndarray, batch_labels: np.ndarray) -> None:
    """JAX compiles for each shape, so score arbitrary neighbours of the right shape."""
    from scib_metrics.nearest_neighbors import NeighborsResults

    indices = (np.arange(len(labels))[:, None] + np.arange(90)) % len(labels)
    distances = np.tile(np.arange(90.0), (len(labels), 1))
    score_neighbors_with_scib(NeighborsResults(indices=indices, distances=distances), labels, batch_labels)


def score_neighbors_with_scib(neighbors: Any, labels: np.ndarray, batch_labels: np.ndarray) -> list[float]:
    import scib_metrics

    return [
        scib_metrics.ilisi_knn(neighbors, batch_labels),
        scib_metrics.clisi_knn(neighbors, labels),
        scib_metrics.kbet(neighbors.subset_neighbors(50), batch_labels)[0],
    ]


def compute_rankme(x: Tensor) -> float:
    return np.exp(entropy(torch.linalg.svdvals(x).cpu().numpy()))


def compute_participation(points: np.ndarray) -> float:
    covariance = np.cov(points, rowvar=False)
    return np.trace(covariance) ** 2 / np.vdot(covariance, covariance)


def compute_uniformity_in_blocks(points: np.ndarray, t: float = 2, block_size: int = 256) -> float:
    """Sum over the upper triangle in float32, with `‖u − v‖² = 2 − 2·u·v`."""
    unit_rows = points / np.linalg.norm(points, axis=1, keepdims=True)
    total = 0.0
    for start in range(0, len(points), block_size):
        terms = (2 * t * unit_rows[start : start + block_size]) @ unit_rows[start:].T
        np.exp(terms, out=terms)
        total += float(terms[:, block_size:].sum()) + float(np.triu(terms[:, :block_size], 1).sum())
    return np.log(2 * total / (len(points) * (len(points) - 1))) - 2 * t


def compute_probe_accuracy(points: np.ndarray, labels: np.ndarray, is_reference: np.ndarray) -> float:
    classifier = KNeighborsClassifier(1).fit(points[is_reference], labels[is_reference])
    return classifier.score(points[~is_reference], labels[~is_reference])


def compute_r_squared(predictors: np.ndarray, targets: np.ndarray) -> float:
    return LinearRegression().fit(predictors, targets).score(predictors, targets)
