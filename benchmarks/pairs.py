"""The measures over all pairs, beside driada's and SciPy's."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.spatial.distance import pdist, squareform
from scipy.stats import spearmanr
from torch import Tensor
from torchmetrics import Metric

import torch_corrmetrics as tcm
from benchmarks.common import get_function, load_driada, make_epoch
from benchmarks.data import Sampler, make_curved_manifold
from benchmarks.harness import Case
from benchmarks.timing import measure_peak_mib
from torch_corrmetrics import functional as F

MEASURES = {
    "stress": (tcm.Stress, {}),
    "Pearson": (tcm.ShepardCorrelation, {"method": "pearson"}),
    "Spearman": (tcm.ShepardCorrelation, {}),
    "geodesic correlation": (tcm.GeodesicDistanceCorrelation, {}),
    "preservation score": (tcm.ManifoldPreservationScore, {"key": "geodesic_correlation"}),
}
DISTANCE_MEASURES = ("stress", "Pearson", "Spearman")  # the others build a neighbour graph
SCIPY_METRICS = {"manhattan": "cityblock"}
BATCH_SIZE = 256


def generate_targets(device: torch.device) -> Iterator[Case]:
    is_cuda = device.type == "cuda"
    x_high, x_low = make_curved_manifold(100_000, 128, device) if is_cuda else make_curved_manifold(10_000, 50)
    row_count, width = x_high.shape
    for measure in DISTANCE_MEASURES:
        name = f"{measure}, {row_count:,}×{width}"
        ours = partial(compute_measure, measure, x_high, x_low)
        if is_cuda:
            yield Case(name, ours, max_seconds=1, max_mib=2048, aim="0.2 s")
        elif measure == "stress":
            peer = partial(load_driada().stress, to_numpy(x_high), to_numpy(x_low))
            yield Case(name, ours, peer, "driada", min_ratio=10, aim="30×")
        else:
            yield Case(name, ours, **make_peer(measure, x_high, x_low), min_ratio=10, aim="30×")

    measure = "geodesic correlation"
    rows = slice(20_000 if is_cuda else 5000)
    name = f"{measure}, {rows.stop:,}×{width}"
    ours = partial(compute_measure, measure, x_high[rows], x_low[rows])
    if is_cuda:
        yield Case(name, ours, max_seconds=2, aim="0.5 s")
    else:
        yield Case(name, ours, **make_peer(measure, x_high[rows], x_low[rows]), min_ratio=3, aim="6×")

    row_count *= 3
    small_epoch = make_evaluator_epoch(*make_curved_manifold(row_count // 10, width, device))
    # Small allocations reuse memory that the process already holds, and so do not show.
    small_mib = max(measure_peak_mib(small_epoch["ours"], device), 8)
    large_epoch = make_evaluator_epoch(*make_curved_manifold(row_count, width, device))
    yield Case(f"all three, {row_count:,}×{width}, memory against a tenth", **large_epoch, max_mib=10 * small_mib)


def generate_sweep(device: torch.device, sampler: Sampler) -> Iterator[Case]:
    # The peers store all pairs, and take too long on the large size.
    peer_sizes = (sampler.draw_size(700), sampler.draw_size(1700))
    large_size = sampler.draw_size(100_000 if device.type == "cuda" else 12_000)
    for row_count in (*peer_sizes, large_size):
        x_high, x_low = make_curved_manifold(row_count, 64, device, sampler.draw_seed())
        has_peer = row_count in peer_sizes
        for measure in MEASURES:
            rows = slice(row_count if has_peer or measure in DISTANCE_MEASURES else row_count // 4)
            inputs = {"x_high": x_high[rows], "x_low": x_low[rows]}
            peer = make_peer(measure, **inputs) if has_peer else {}
            epoch = make_epoch(create_metric(measure).to(device), inputs, BATCH_SIZE)
            yield Case(f"{measure}, function, {rows.stop:,}×64", partial(compute_measure, measure, **inputs), **peer)
            yield Case(f"{measure}, class, {rows.stop:,}×64", **epoch, **peer)
        scipy_peer = partial(compute_with_scipy, DISTANCE_MEASURES, to_numpy(x_high), to_numpy(x_low))
        peer = {"peer": scipy_peer, "peer_name": "SciPy", "tolerance": 1e-5} if has_peer else {}
        yield Case(f"all three, evaluator, {row_count:,}×64", **make_evaluator_epoch(x_high, x_low), **peer)
    for row_count in peer_sizes:
        for description, x_high, x_low, options in generate_inputs(row_count, device, sampler):
            for measure in ("stress", "Spearman"):
                ours = partial(compute_measure, measure, x_high, x_low, **options)
                peer = make_peer(measure, x_high, x_low, **options)
                yield Case(f"{measure}, {row_count:,}, {description}", ours, **peer)
        yield from generate_driada_cases(*make_curved_manifold(row_count, 64, device, sampler.draw_seed()))


def generate_driada_cases(x_high: Tensor, x_low: Tensor) -> Iterator[Case]:
    driada = load_driada()
    for k in (1, 200):
        ours = partial(F.geodesic_distance_correlation, x_high, x_low, k, disconnected="ignore")  # as driada does
        peer = partial(driada.geodesic_distance_correlation, to_numpy(x_high), to_numpy(x_low), k)
        tolerance = 1e-5 if k > 1 else None  # in a disconnected graph, driada also counts the diagonal
        yield Case(f"geodesic correlation, {len(x_high):,}, {k=}", ours, peer, "driada", tolerance)
    for metric in ("euclidean", "cosine", "manhattan"):
        peer = partial(driada.compute_distance_matrix, to_numpy(x_high), SCIPY_METRICS.get(metric, metric))
        name = f"distance_matrix, {metric}, {len(x_high):,}×64"
        yield Case(name, partial(F.distance_matrix, x_high, metric), peer, "driada")


def generate_inputs(
    row_count: int, device: torch.device, sampler: Sampler
) -> Iterator[tuple[str, Tensor, Tensor, dict[str, str]]]:
    """Yield described inputs, with the options that they need."""
    x_high, x_low = make_curved_manifold(row_count, sampler.draw_size(50), device, sampler.draw_seed())
    clusters = x_high.double() + 1e4 * x_high[torch.arange(row_count) % 7]
    yield "width 3,072", *make_curved_manifold(row_count, 3072, device, sampler.draw_seed()), {}
    yield "width 3", x_high[:, :3], x_low, {}
    yield "float64, embedding of width 32", x_high.double(), x_high[:, :32].double(), {}
    yield "float16", x_high.half(), x_low.half(), {}
    yield "ties", (2 * x_high).round(), x_low.round(), {}
    yield "tight clusters", clusters, clusters[:, :2], {}
    yield "random embedding", x_high, x_low.flip(0), {}
    yield "cosine", x_high, x_low, {"metric": "cosine"}
    yield "Manhattan", x_high, x_low, {"metric": "manhattan"}
    yield "precomputed", F.distance_matrix(x_high), x_low, {"metric": "precomputed"}


def compute_measure(measure: str, x_high: Tensor, x_low: Tensor, **options: Any) -> Tensor:
    metric_class, measure_options = MEASURES[measure]
    return get_function(metric_class)(x_high, x_low, **measure_options, **options)


def create_metric(measure: str) -> Metric:
    metric_class, options = MEASURES[measure]
    return metric_class(**options)


def make_evaluator_epoch(x_high: Tensor, x_low: Tensor) -> dict[str, Any]:
    evaluator = tcm.EmbeddingEvaluator({measure: create_metric(measure) for measure in DISTANCE_MEASURES})
    return make_epoch(evaluator.to(x_high.device), {"x_high": x_high, "x_low": x_low}, BATCH_SIZE)


def make_peer(measure: str, x_high: Tensor, x_low: Tensor, **options: Any) -> dict[str, Any]:
    """Return the fastest peer, its name and the tolerance, as `Case` takes them."""
    arrays = (to_numpy(x_high), to_numpy(x_low))
    if measure in DISTANCE_MEASURES:
        peer = partial(compute_with_scipy, [measure], *arrays, **options)
        return {"peer": peer, "peer_name": "SciPy", "tolerance": 1e-5 if measure == "Spearman" else 1e-6}

    def compute_with_driada() -> float:
        if measure == "geodesic correlation":
            return load_driada().geodesic_distance_correlation(*arrays)
        return load_driada().manifold_preservation_score(*arrays)["geodesic_correlation"]

    return {"peer": compute_with_driada, "peer_name": "driada", "tolerance": 1e-5}


def compute_with_scipy(
    measures: Sequence[str], x_high: np.ndarray, x_low: np.ndarray, metric: str = "euclidean"
) -> list[float]:
    """Compute the distances once for all the measures."""
    if metric == "precomputed":
        high_distances = squareform(x_high, checks=False)
    else:
        high_distances = pdist(x_high, SCIPY_METRICS.get(metric, metric))
    low_distances = pdist(x_low)
    formulas = {
        "stress": lambda: np.sum((high_distances - low_distances) ** 2) / (high_distances @ high_distances),
        "Pearson": lambda: np.corrcoef(high_distances, low_distances)[0, 1],
        "Spearman": lambda: spearmanr(high_distances, low_distances)[0],
    }
    return [formulas[measure]() for measure in measures]


def to_numpy(values: Tensor) -> np.ndarray:
    return values.double().cpu().numpy()
