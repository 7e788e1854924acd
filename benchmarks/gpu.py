"""The GPU targets, beside what a competent user of torch would write. On a CPU this area has no cases."""

import importlib.util
from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

import torch_corrmetrics as tcm
from benchmarks.data import find_data_directory
from benchmarks.geodesics import FAUST_NAMES, call_uncached, load_faust
from benchmarks.harness import Case
from torch_corrmetrics import functional as F

K = 10
TAU = 0.07
PAIRS_PER_BLOCK = 2**28
FLOAT32_TOLERANCE = 1e-4  # the peers compute in float32
BLOCKED_TORCH = "blocked torch, T alone"
BLOCKED_CDIST = "blocked float32 cdist"


def generate_targets(device: torch.device) -> Iterator[Case]:
    if device.type != "cuda":
        return
    yield from generate_rank_cases(device)
    yield from generate_neighbor_cases(device)
    yield from generate_pair_sum_cases(device)
    yield from generate_map_cases(device)
    yield from generate_batch_cases(device)
    if find_data_directory():
        yield from generate_faust_cases(device)


def generate_rank_cases(device: torch.device) -> Iterator[Case]:
    for name, row_count, width, targets in (
        ("T&C, 5k×128", 5000, 128, {"aim": "2×"}),
        ("T&C, 100k×128", 100_000, 128, {"max_seconds": 0.056, "aim": "25 ms"}),
        ("T&C, 100k×768", 100_000, 768, {"min_ratio": 5, "aim": "15×"}),
    ):
        x_high, x_low, _ = create_manifold(row_count, width, device)
        peer = partial(compute_blocked_trustworthiness, x_high, x_low)
        yield Case(name, partial(compute_rank_scores, x_high, x_low), peer, BLOCKED_TORCH, FLOAT32_TOLERANCE, **targets)
    x_high, x_low, _ = create_manifold(1_000_000, 128, device)
    yield Case("T&C, 1M×128", partial(compute_rank_scores, x_high, x_low), max_seconds=5.1, aim="2.5 s")
    x_high, x_low, _ = create_manifold(10_000_000, 128, device)
    ours = partial(compute_rank_scores, x_high, x_low, n_queries=10_000)
    yield Case("T&C, 10M×128 by 10,000 queries", ours, max_seconds=3, aim="1 s")


def generate_neighbor_cases(device: torch.device) -> Iterator[Case]:
    for width in (128, 768):
        points, _, _ = create_manifold(100_000, width, device)
        name = f"nearest_neighbors, 100k×{width}"
        ours = partial(find_neighbors, points)
        if importlib.util.find_spec("flashlib") is None:
            yield Case(name, ours)
        else:
            peer = partial(find_neighbors_with_flashlib, points)
            yield Case(name, ours, peer, "FlashLib, float32", tolerance=None, aim="2×", note=describe_recall)


def generate_pair_sum_cases(device: torch.device) -> Iterator[Case]:
    x_high, x_low, labels = create_manifold(100_000, 128, device)
    for name, ours, peer, inputs in (
        ("silhouette", F.silhouette, compute_blocked_silhouette, (x_high, labels)),
        ("density", partial(F.density_divergence, key="kl_divergence"), compute_blocked_density, (x_high, x_low)),
        ("uniformity", F.uniformity, compute_blocked_uniformity, (x_high,)),
        ("stress", F.stress, compute_blocked_stress, (x_high, x_low)),
    ):
        calls = (partial(ours, *inputs), partial(peer, *inputs))
        yield Case(f"{name}, 100k×128", *calls, BLOCKED_CDIST, FLOAT32_TOLERANCE, min_ratio=2, aim="8×")


def generate_map_cases(device: torch.device) -> Iterator[Case]:
    for vertex_count in (5000, 20_000):
        inputs = create_shape_pair(vertex_count, device)
        name = f"soft error from features, {vertex_count // 1000}k×256"
        calls = (partial(F.soft_geodesic_error, **inputs), partial(compute_softmax_error, **inputs))
        yield Case(name, *calls, "float32 softmax", FLOAT32_TOLERANCE, min_ratio=1.5, aim="4×")
    inputs = create_shape_pair(5000, device)
    p2p21 = F.nearest_map(inputs.pop("feat_a"), inputs.pop("feat_b"))
    update = partial(tcm.GeodesicError().to(device).update, p2p21, **inputs)
    yield Case("update, 5k pair with dist_a", update, max_seconds=0.35e-3, aim="0.15 ms")


def generate_batch_cases(device: torch.device) -> Iterator[Case]:
    generator = torch.Generator(device).manual_seed(0)
    feat_a = torch.randn(32, 1024, 512, generator=generator, device=device)
    feat_b = feat_a.flip(1) + torch.randn(feat_a.shape, generator=generator, device=device)
    ours = partial(F.nearest_map, feat_a, feat_b)
    peer = partial(find_nearest_by_cdist, feat_a, feat_b)
    yield Case("nearest_map, 32×1,024×512", ours, peer, "batched cdist", aim="2×")

    clouds = torch.randn(32, 1024, 3, generator=generator, device=device)
    p2p21 = torch.randint(1024, (32, 1024), generator=generator, device=device)
    evaluator = tcm.CorrespondenceEvaluator.from_protocol("dpc").to(device)
    ours = partial(evaluate_new_clouds, evaluator, clouds, p2p21)
    peer = partial(compute_cloud_accuracy, clouds, p2p21)
    yield Case('"dpc" protocol, 32 new clouds', ours, peer, "batched cdist", tolerance=None, aim="2×", call_count=2)


def generate_faust_cases(device: torch.device) -> Iterator[Case]:
    meshes, _, good_maps = load_faust()
    rng = np.random.default_rng(0)
    random_maps = {key: rng.integers(len(meshes[key[-3:]][0]), size=len(p2p21)) for key, p2p21 in good_maps.items()}
    for name, maps, targets in (
        ("400 FAUST pairs, good maps", good_maps, {"min_ratio": 1, "aim": "3×"}),
        ("400 FAUST pairs, random maps", random_maps, {"min_ratio": 3, "aim": "10×"}),
    ):
        yield Case(name, bind_faust(maps, device), bind_faust(maps, torch.device("cpu")), "our CPU backend", **targets)


def create_manifold(row_count: int, width: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return a curved 8-dimensional manifold, a lossy 2-D embedding, and the labels of 12 contiguous classes."""
    draw = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
    latent = draw(row_count, 8) * torch.tensor([3, 2, 1, 1, 0.7, 0.7, 0.5, 0.5], device=device)
    x_high = (latent @ draw(8, width)).div_(4).tanh_().add_(draw(row_count, width), alpha=0.02)
    x_low = latent[:, :2] + 0.1 * draw(row_count, 2)
    return x_high, x_low, torch.cdist(latent, latent[:12]).argmin(1)


def create_shape_pair(vertex_count: int, device: torch.device) -> dict[str, Tensor]:
    """Return noisy features that vary smoothly over a point cloud, its distances, and the ground truth."""
    generator = torch.Generator(device).manual_seed(0)
    draw = partial(torch.randn, generator=generator, device=device)
    vertices = normalize(draw(vertex_count, 3))
    feat_a = (vertices @ draw(3, 256)).mul_(2).sin_()
    corr = torch.randperm(vertex_count, generator=generator, device=device)
    feat_b = feat_a + 0.3 * draw(vertex_count, 256)
    dist_a = torch.cdist(vertices, vertices).fill_diagonal_(0)
    return {"feat_a": feat_a, "feat_b": feat_b, "dist_a": dist_a, "corr_a": corr, "corr_b": corr}


def compute_rank_scores(x_high: Tensor, x_low: Tensor, **options: int) -> Tensor:
    """Compute trustworthiness and continuity, and return the first."""
    scores = F.evaluate_embedding(x_high, x_low, metrics=["trustworthiness", "continuity"], **options)
    return scores["trustworthiness"]


def find_neighbors(points: Tensor) -> Tensor:
    return F.nearest_neighbors(points, K).indices


def evaluate_new_clouds(evaluator: tcm.CorrespondenceEvaluator, clouds: Tensor, p2p21: Tensor) -> dict[str, Tensor]:
    evaluator.reset()
    evaluator.update(p2p21=p2p21, shape_a=clouds.mul_(1.0001), corr_a="identity")  # new values, so no cache applies
    return evaluator.compute()


def bind_faust(maps: dict[str, np.ndarray], device: torch.device) -> partial[Tensor]:
    """Return a call that scores all pairs from the meshes, with the maps and the ground truth on `device`."""
    meshes, truth, _ = load_faust()
    device_maps = {key: torch.as_tensor(p2p21, dtype=torch.int64, device=device) for key, p2p21 in maps.items()}
    device_truth = {name: torch.as_tensor(corr, device=device) for name, corr in truth.items()}

    def score_pairs() -> Tensor:
        evaluator = tcm.CorrespondenceEvaluator.from_protocol("ulrssm").to(device)
        for name_a, name_b in product(FAUST_NAMES, repeat=2):
            corr = {"corr_a": device_truth[name_a], "corr_b": device_truth[name_b]}
            evaluator.update(p2p21=device_maps[f"{name_b}_to_{name_a}"], shape_a=meshes[name_a], **corr)
        return evaluator.compute()["geodesic_error"]

    return partial(call_uncached, score_pairs)


# The peers


def split_rows(points: Tensor) -> tuple[Tensor, ...]:
    return torch.arange(len(points), device=points.device).split(max(PAIRS_PER_BLOCK // len(points), 1))


def compute_blocked_trustworthiness(x_high: Tensor, x_low: Tensor) -> Tensor:
    n = len(x_high)
    squared_norms = x_high.square().sum(1)
    penalty = x_high.new_zeros((), dtype=torch.int64)
    for rows in split_rows(x_high):
        neighbors = torch.cdist(x_low[rows], x_low).scatter_(1, rows[:, None], torch.inf).topk(K, largest=False).indices
        distances = torch.addmm(squared_norms, x_high[rows], x_high.T, alpha=-2).scatter_(1, rows[:, None], -torch.inf)
        for thresholds in distances.gather(1, neighbors).split(1, dim=1):
            penalty += ((distances < thresholds).sum(1) - K).clamp_(min=0).sum()
    return 1 - 2 * penalty.double() / (n * K * (2 * n - 3 * K - 1))


def find_neighbors_with_flashlib(points: Tensor) -> Tensor:
    from flashlib import flash_knn

    return flash_knn(points, points, K + 1, return_distances=False)  # each row is among its own neighbors


def describe_recall(exact_neighbors: Tensor, peer_neighbors: Tensor) -> str:
    is_found = (exact_neighbors[:, :, None] == peer_neighbors[:, None, :]).any(2)
    return f"the peer's recall is {is_found.double().mean():.4%}"


def compute_blocked_silhouette(points: Tensor, labels: Tensor) -> Tensor:
    memberships = one_hot(labels).float()
    class_sizes = memberships.sum(0)
    sums = torch.cat([torch.cdist(points[rows], points) @ memberships for rows in split_rows(points)])
    within = sums.gather(1, labels[:, None])[:, 0] / (class_sizes[labels] - 1)
    between = sums.div_(class_sizes).scatter_(1, labels[:, None], torch.inf).amin(1)
    return ((between - within) / torch.maximum(within, between)).mean()


def sum_gaussians(points: Tensor, factor: Tensor | float) -> Tensor:
    """Return each row's sum of `exp(factor · d²)`, the row itself included."""
    blocks = split_rows(points)
    return torch.cat([torch.cdist(points[rows], points).square_().mul_(factor).exp_().sum(1) for rows in blocks])


def compute_blocked_density(x_high: Tensor, x_low: Tensor) -> Tensor:
    densities = []
    for points in (x_high, x_low):
        diameter = torch.stack([torch.cdist(points[rows], points).max() for rows in split_rows(points)]).max()
        sums = sum_gaussians(points, -1 / (0.1 * diameter**2))
        densities.append(sums / sums.sum())
    return (densities[0] * (densities[0] / densities[1]).log()).sum()


def compute_blocked_uniformity(points: Tensor) -> Tensor:
    n = len(points)
    return ((sum_gaussians(normalize(points), -2.0).double().sum() - n) / (n * (n - 1))).log()


def compute_blocked_stress(x_high: Tensor, x_low: Tensor) -> Tensor:
    squares = x_high.new_zeros((), dtype=torch.float64)
    residuals = torch.zeros_like(squares)
    for rows in split_rows(x_high):
        distances = torch.cdist(x_high[rows], x_high)
        squares += distances.square().sum()
        residuals += distances.sub_(torch.cdist(x_low[rows], x_low)).square_().sum()
    return residuals / squares


def compute_softmax_error(feat_a: Tensor, feat_b: Tensor, dist_a: Tensor, corr_a: Tensor, corr_b: Tensor) -> Tensor:
    weights = (normalize(feat_b[corr_b]).div_(TAU) @ normalize(feat_a).T).softmax(1)
    return weights.mul_(dist_a[corr_a]).sum(1).mean() / dist_a.max()


def find_nearest_by_cdist(feat_a: Tensor, feat_b: Tensor) -> Tensor:
    return torch.cdist(feat_b, feat_a).argmin(2)


def compute_cloud_accuracy(clouds: Tensor, p2p21: Tensor) -> Tensor:
    """Return the fraction of points within 1% of the diameter. The protocol also computes other thresholds."""
    distances = torch.cdist(clouds, clouds)
    errors = distances.gather(2, p2p21[:, :, None])[:, :, 0]
    return (errors <= 0.01 * distances.amax((1, 2))[:, None]).float().mean()
