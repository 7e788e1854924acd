"""Narrow to wide data on the CPU, beside blocked NumPy and faiss. T is trustworthiness at k = 10, and C continuity."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks import blocked
from benchmarks.common import FLOAT32_TOLERANCE
from benchmarks.data import Sampler, find_data_directory, make_curved_manifold
from benchmarks.harness import Case
from torch_corrmetrics import functional as F

NUMPY = "blocked NumPy"
FAISS = "faiss, flat index"


def generate_targets(device: torch.device) -> Iterator[Case]:
    if device.type != "cpu":
        return
    yield make_trustworthiness_case("20k×50", *make_curved_manifold(20_000, 50), min_ratio=3.5, aim="6×")
    yield make_trustworthiness_case("10k×1,024", *make_curved_manifold(10_000, 1024), min_ratio=2.9, aim="4×")
    targets = {"min_ratio": 1.5, "aim": "3×"}
    for width in (256, 768, 3072):
        label = f"10k×{width:,}"
        x_high, x_low = make_curved_manifold(10_000, width)
        feat_a, feat_b = make_curved_manifold(20_000, width)[0].chunk(2)
        yield make_trustworthiness_case(label, x_high, x_low, min_ratio=1.7, aim="3×")
        yield make_continuity_case(label, x_high, x_low, **targets)
        yield from generate_neighbor_cases(label, x_high, **targets)
        yield from generate_map_cases(f"10k among {label}", feat_a, feat_b, **targets)
        yield from generate_stress_cases(label, x_high, x_low, **targets)


def generate_sweep(device: torch.device, sampler: Sampler) -> Iterator[Case]:
    if device.type != "cpu":
        return
    for description, x_high, x_low in generate_inputs(sampler):
        label = f"{len(x_high):,}×{x_high.shape[1]:,}, {description}"
        yield make_trustworthiness_case(label, x_high, x_low)
        yield make_continuity_case(label, x_high, x_low)
        yield from generate_neighbor_cases(label, x_high)
        yield from generate_map_cases(f"halves of {label}", x_high[::2].contiguous(), x_high[1::2].contiguous())
        yield from generate_stress_cases(label, x_high, x_low)


def generate_inputs(sampler: Sampler) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield described inputs. Noise is the hardest for approximate distances, since all its distances are similar."""
    generator = torch.Generator().manual_seed(sampler.draw_seed())
    row_count = sampler.draw_size(6000)
    width = sampler.draw_size(384)
    x_high, x_low = make_curved_manifold(row_count, width, seed=sampler.draw_seed())
    yield "random embedding", x_high, x_low.flip(0)
    yield "noise", torch.randn(row_count, sampler.draw_size(1024), generator=generator), x_low
    yield "heavy tails", x_high * torch.randn(width, generator=generator).mul(2).exp(), x_low
    yield "narrow", *make_curved_manifold(sampler.draw_size(12_000), sampler.draw_size(20), seed=sampler.draw_seed())
    if directory := find_data_directory():
        mnist = np.load(directory / "mnist.npz")
        yield "MNIST", torch.from_numpy(mnist["x_high"]).float(), torch.from_numpy(mnist["x_low"])


def make_trustworthiness_case(label: str, x_high: Tensor, x_low: Tensor, **targets: Any) -> Case:
    peer = partial(blocked.compute_trustworthiness, x_high.numpy(), x_low.numpy())
    return Case(f"T, {label}", partial(F.trustworthiness, x_high, x_low), peer, NUMPY, FLOAT32_TOLERANCE, **targets)


def make_continuity_case(label: str, x_high: Tensor, x_low: Tensor, **targets: Any) -> Case:
    peer = partial(blocked.compute_trustworthiness, x_low.numpy(), x_high.numpy())
    return Case(f"C, {label}", partial(F.continuity, x_high, x_low), peer, NUMPY, FLOAT32_TOLERANCE, **targets)


def generate_neighbor_cases(label: str, points: Tensor, **targets: Any) -> Iterator[Case]:
    def find_neighbors() -> Tensor:
        return F.nearest_neighbors(points, 10).indices

    peers = {
        NUMPY: partial(blocked.find_neighbors, points.numpy()),
        FAISS: partial(blocked.search_with_faiss, points.numpy(), points.numpy(), 11),
    }
    for name, peer in peers.items():
        yield Case(f"nearest_neighbors, {label}", find_neighbors, peer, name, None, note=check_recall, **targets)


def generate_map_cases(label: str, feat_a: Tensor, feat_b: Tensor, **targets: Any) -> Iterator[Case]:
    ours = partial(F.nearest_map, feat_a, feat_b)
    peers = {
        NUMPY: partial(blocked.compute_nearest_map, feat_a.numpy(), feat_b.numpy()),
        FAISS: partial(blocked.search_with_faiss, feat_a.numpy(), feat_b.numpy(), 1),
    }
    for name, peer in peers.items():
        yield Case(f"nearest_map, {label}", ours, peer, name, None, note=check_recall, **targets)


def generate_stress_cases(label: str, x_high: Tensor, x_low: Tensor, **targets: Any) -> Iterator[Case]:
    name = f"stress, {label}"
    ours = partial(F.stress, x_high, x_low)
    peer = partial(blocked.compute_stress, x_high.numpy(), x_low.numpy())
    yield Case(name, ours, partial(peer, upper_triangle=False), NUMPY, FLOAT32_TOLERANCE, **targets)
    yield Case(
        name, ours, partial(peer, upper_triangle=True), f"{NUMPY}, each pair once", FLOAT32_TOLERANCE, min_ratio=1
    )


def check_recall(ours: Tensor, peer_neighbors: np.ndarray) -> str:
    """Compare neighbours as sets, since float32 swaps a few near ties. A larger difference stops the run."""
    is_match = ours.numpy().reshape(len(ours), -1, 1) == peer_neighbors.reshape(len(ours), 1, -1)
    recall = is_match.any(2).mean()
    assert recall > 0.99, recall
    return f"its recall: {recall:.5f}"
