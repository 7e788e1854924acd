"""The neighbourhood metrics, beside scikit-learn and zadu. T&C is trustworthiness plus continuity."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.manifold import trustworthiness as sklearn_trustworthiness
from sklearn.neighbors import NearestNeighbors
from torch import Tensor

import torch_corrmetrics as tcm
from benchmarks.common import FLOAT32_TOLERANCE, compute_t_and_c, make_epoch, run_zadu
from benchmarks.data import Sampler, make_curved_manifold
from benchmarks.harness import Case
from torch_corrmetrics import functional as F

TIE_TOLERANCE = 2e-2  # peers order equal distances differently, and compare them in float32
MAX_ZADU_ROWS = 20_000  # it would take minutes on more
PEER_NAMES = {"cpu": "scikit-learn", "cuda": "blocked torch"}


def generate_targets(device: torch.device) -> Iterator[Case]:
    """The main GPU targets are in the area `gpu`."""
    label = "100k×128" if device.type == "cuda" else "20k×50"
    x_high, x_low = (
        make_curved_manifold(100_000, 128, device) if device.type == "cuda" else make_curved_manifold(20_000, 50)
    )
    t_and_c = partial(compute_t_and_c, x_high, x_low)
    if device.type == "cpu":
        peer = partial(compute_peer_trustworthiness, x_high, x_low)
        targets = {"min_ratio": 20, "max_mib": 500, "aim": "40×"}
        yield Case(f"T&C, {label}", lambda: t_and_c()["trustworthiness"], peer, "scikit-learn, T alone", **targets)
    else:
        peer = partial(run_zadu_measure, "tnc", x_high, x_low)
        yield Case(f"T&C, {label}, beside zadu", t_and_c, peer, "zadu", max_mib=1024)
        update = partial(tcm.Trustworthiness().to(device).update, x_high[:1], x_low[:1])
        yield Case("Trustworthiness.update, one row", update, max_seconds=0.08e-3, aim="0.03 ms")
    for description, *inputs in generate_tied_inputs(x_high, x_low):
        ours = partial(compute_t_and_c, *inputs)
        yield Case(f"T&C, {label}, {description}", ours, t_and_c, "ours, no ties", None, min_ratio=1 / 5, aim="0.5×")
    ours = partial(compute_fifteen_metrics, x_high, x_low)
    name = f"5 metrics at k = 5, 10 and 20, {label}"
    yield Case(name, ours, partial(t_and_c, k=20), "ours, T&C at k=20", None, min_ratio=1 / 1.3)


def generate_sweep(device: torch.device, sampler: Sampler) -> Iterator[Case]:
    for typical_size in (500, 5000, 50_000) if device.type == "cuda" else (300, 1500, 3500):
        row_count = sampler.draw_size(typical_size)
        for width in (3, sampler.draw_size(784), sampler.draw_size(3072)):
            yield make_trustworthiness_case("", *make_curved_manifold(row_count, width, device, sampler.draw_seed()))
        x_high, x_low = make_curved_manifold(row_count, sampler.draw_size(37), device, sampler.draw_seed())
        for k in (1, sampler.draw_size(50), min(200, row_count // 3)):
            yield make_trustworthiness_case(f", k={k}", x_high, x_low, k=k)
        for metric in ("cosine", "manhattan"):
            yield make_trustworthiness_case(f", {metric}", x_high, x_low, metric=metric)
        for dtype in (torch.float64, torch.float16):
            yield make_trustworthiness_case(f", {dtype}", x_high.to(dtype), x_low)
        yield make_trustworthiness_case(", random embedding", x_high, x_low.flip(0))
        yield make_trustworthiness_case(" to 16-D", x_high, x_high[:, :16].contiguous())
        yield make_trustworthiness_case(", integer ties", (2 * x_high).round(), x_low, TIE_TOLERANCE)
        yield make_trustworthiness_case(", decimal ties", (2 * x_high).round() / 10, x_low, TIE_TOLERANCE)
        yield from generate_metric_cases(x_high, x_low)
    x_high, x_low = make_curved_manifold(sampler.draw_size(8000), 37, device, sampler.draw_seed())
    yield Case(
        f"Trustworthiness, {len(x_high):,} updates of one row",
        make_epoch(tcm.Trustworthiness().to(device), {"x_high": x_high, "x_low": x_low}, batch_size=1)["ours"],
        partial(compute_peer_trustworthiness, x_high, x_low),
        PEER_NAMES[device.type],
    )


def make_trustworthiness_case(
    description: str, x_high: Tensor, x_low: Tensor, tolerance: float = FLOAT32_TOLERANCE, **options: Any
) -> Case:
    name = f"trustworthiness, {len(x_high)}×{x_high.shape[1]}{description}"
    ours = partial(F.trustworthiness, x_high, x_low, **options)
    peer = partial(compute_peer_trustworthiness, x_high, x_low, **options)
    return Case(name, ours, peer, PEER_NAMES[x_high.device.type], tolerance)


def generate_metric_cases(x_high: Tensor, x_low: Tensor) -> Iterator[Case]:
    """Yield every neighbourhood metric as a function and as a class."""
    row_count, width = x_high.shape
    labels = (x_low[:, 0] > 0).long()
    zadu = partial(run_zadu_measure, x_high=x_high[:MAX_ZADU_ROWS], x_low=x_low[:MAX_ZADU_ROWS])
    zadu_name = "zadu" if row_count <= MAX_ZADU_ROWS else f"zadu, on {MAX_ZADU_ROWS:,} of the rows"
    zadu_tolerance = FLOAT32_TOLERANCE if row_count <= MAX_ZADU_ROWS else None

    def compute_zadu_preservation() -> float:
        return zadu("lcmc")["lcmc"] + 10 / (row_count - 1)

    trustworthiness = partial(compute_peer_trustworthiness, x_high, x_low)
    continuity = partial(compute_peer_trustworthiness, x_low, x_high)
    neighborhood_hit = partial(zadu, "nh", labels=labels[:MAX_ZADU_ROWS])
    entries = [
        (tcm.Trustworthiness, F.trustworthiness, trustworthiness, "T", FLOAT32_TOLERANCE),
        (tcm.Continuity, F.continuity, continuity, "T, swapped", FLOAT32_TOLERANCE),
        (tcm.KNNPreservation, F.knn_preservation, compute_zadu_preservation, zadu_name, zadu_tolerance),
        (tcm.LCMC, F.lcmc, partial(zadu, "lcmc"), zadu_name, zadu_tolerance),
        (tcm.MeanRelativeRankError, F.mean_relative_rank_error, partial(zadu, "mrre"), zadu_name, None),
        (tcm.EmbeddingEvaluator, F.evaluate_embedding, partial(zadu, "tnc"), f"{zadu_name}, T&C", None),
        (tcm.NeighborhoodHit, F.neighborhood_hit, neighborhood_hit, zadu_name, zadu_tolerance),
    ]
    if row_count <= (10_000 if x_high.is_cuda else 2000):
        rnx_auc = partial(compute_rnx_auc_by_sorting, x_high, x_low)
        entries.append((tcm.RNXAUC, F.rnx_auc, rnx_auc, "n×n sorts", 1e-6))
        entries.append((tcm.CoRankingCurve, F.co_ranking_curve, rnx_auc, "n×n sorts", None))
    for metric_class, function, peer, peer_name, tolerance in entries:
        inputs = {"x_high": x_high, "x_low": x_low}
        if metric_class is tcm.NeighborhoodHit:
            inputs = {"x_low": x_low, "labels": labels}
        comparison = {"peer": peer, "peer_name": peer_name, "tolerance": tolerance}
        epoch = make_epoch(metric_class().to(x_low.device), inputs, batch_size=max(row_count // 10, 256))
        yield Case(f"{function.__name__}, {row_count}×{width}", partial(function, **inputs), **comparison)
        yield Case(f"{metric_class.__name__}, {row_count}×{width}", **epoch, **comparison)
    for points in (x_high, x_low):
        ours = partial(compute_neighbor_distances, points)
        peer = partial(compute_sklearn_neighbor_distances, np.asarray(points.cpu(), float))
        yield Case(f"nearest_neighbors, {row_count}×{points.shape[1]}", ours, peer, "scikit-learn")


def generate_tied_inputs(x_high: Tensor, x_low: Tensor) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield described inputs with many pairs that approximate distances cannot order."""
    row_count = len(x_high)
    generator = torch.Generator().manual_seed(1)
    cluster_offsets = 1e4 * (torch.arange(row_count, device=x_high.device)[:, None] % 3)
    find_repeated_rows = torch.randint(row_count // 20, (row_count,), generator=generator).to(x_high.device)
    yield "integer ties", (2 * x_high).round(), x_low.round()
    yield "decimal ties", (2 * x_high.double()).round() / 10, x_low
    yield "each row 20 times", x_high[find_repeated_rows], x_low[find_repeated_rows]
    yield "tight clusters", x_high + cluster_offsets, x_low + cluster_offsets
    yield "tight clusters, merged in the embedding", x_high + cluster_offsets, x_low


def compute_fifteen_metrics(x_high: Tensor, x_low: Tensor) -> dict[str, Tensor]:
    classes = (tcm.Trustworthiness, tcm.Continuity, tcm.KNNPreservation, tcm.LCMC, tcm.MeanRelativeRankError)
    metrics = {f"{metric_class.__name__}{k}": metric_class(k) for metric_class in classes for k in (5, 10, 20)}
    return F.evaluate_embedding(x_high, x_low, metrics)


def compute_neighbor_distances(points: Any, **options: Any) -> Tensor:
    return F.nearest_neighbors(points, 10, **options).distances


def compute_sklearn_neighbor_distances(points: Any, metric: str = "euclidean") -> np.ndarray:
    return NearestNeighbors(n_neighbors=10, metric=metric).fit(points).kneighbors()[0]


def run_zadu_measure(measure: str, x_high: Tensor, x_low: Tensor, labels: Tensor | None = None) -> dict[str, float]:
    return run_zadu([{"id": measure, "params": {"k": 10}}], x_high, x_low, labels)[0]


def compute_peer_trustworthiness(x_high: Tensor, x_low: Tensor, k: int = 10, metric: str = "euclidean") -> float:
    """Return scikit-learn's trustworthiness on a CPU, and that of blocked torch on a GPU."""
    x_high = x_high.float() if x_high.itemsize < 4 else x_high
    if x_high.is_cpu:
        return sklearn_trustworthiness(x_high.numpy(), x_low.numpy(), n_neighbors=k, metric=metric)
    if metric == "cosine":
        x_high = torch.nn.functional.normalize(x_high)
    row_count = len(x_high)
    penalty = 0
    for rows in torch.arange(row_count, device=x_high.device).split(2**27 // row_count):
        high_distances = torch.cdist(x_high[rows], x_high, p=1 if metric == "manhattan" else 2)
        low_distances = torch.cdist(x_low[rows].double(), x_low.double())
        neighbors = low_distances.scatter_(1, rows[:, None], torch.inf).topk(k, largest=False).indices
        thresholds = high_distances.scatter_(1, rows[:, None], -1).gather(1, neighbors)
        if k > 16:
            ranks = torch.searchsorted(high_distances.sort(1).values, thresholds)
        else:
            ranks = torch.stack([(high_distances < threshold[:, None]).sum(1) for threshold in thresholds.T], 1)
        penalty += (ranks - k).clamp(min=0).sum()
    return 1 - 2 * float(penalty) / (row_count * k * (2 * row_count - 3 * k - 1))


def compute_rnx_auc_by_sorting(x_high: Tensor, x_low: Tensor) -> Tensor:
    """Return the area under the co-ranking curve, from two n×n rank matrices."""
    row_count = len(x_high)
    positions = torch.arange(row_count, device=x_high.device)
    ranks = []
    for points in (x_high.double(), x_low.double()):
        distances = torch.cdist(points, points).fill_diagonal_(-1)
        order = torch.from_numpy(distances.numpy().argsort(1)) if distances.is_cpu else distances.argsort(1)
        ranks.append(torch.empty_like(order).scatter_(1, order, positions.expand_as(order)))
    shared_counts = torch.maximum(*ranks).flatten().bincount()[1:-1].cumsum(0)
    k = positions[1:-1].double()
    r_nx = ((row_count - 1) * shared_counts / (row_count * k) - k) / (row_count - 1 - k)
    return (r_nx / k).sum() / (1 / k).sum()
