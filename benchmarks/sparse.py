"""Sparse data, beside scikit-learn on the same sparse matrix."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from scipy.sparse import csr_array
from sklearn.manifold import trustworthiness as sklearn_trustworthiness
from torch import Tensor

import torch_corrmetrics as tcm
from benchmarks.common import make_epoch
from benchmarks.data import Sampler
from benchmarks.harness import Case
from benchmarks.neighbors import compute_neighbor_distances, compute_sklearn_neighbor_distances
from torch_corrmetrics import functional as F


def generate_targets(device: torch.device) -> Iterator[Case]:
    counts, x_low = make_counts(4000, 30_000, entries_per_row=600)
    ours = partial(F.trustworthiness, counts, x_low.to(device))  # a function moves the sparse matrix to that device
    peer = partial(sklearn_trustworthiness, counts, x_low.numpy(), n_neighbors=10)
    yield Case("T, sparse 4k×30,000", ours, peer, "scikit-learn", 1e-5, min_ratio=2, max_mib=300, aim="5×")
    counts, x_low = make_counts(200_000, 300_000, entries_per_row=50)
    for option in ("n_queries", "max_samples"):
        ours = partial(F.evaluate_embedding, counts, x_low.to(device), **{option: 2000})
        yield Case(f"T&C, sparse 200k×300k, {option}=2000", ours, max_mib=1024)


def generate_sweep(device: torch.device, sampler: Sampler) -> Iterator[Case]:
    for typical_sizes in ((700, 5000, 80), (3000, 2000, 150), (4000, 100_000, 300)):
        row_count, width, entries_per_row = map(sampler.draw_size, typical_sizes)
        counts, x_low = make_counts(row_count, width, entries_per_row, sampler.draw_seed())
        inputs = {"x_high": counts, "x_low": x_low.to(device)}
        for metric in ("euclidean", "cosine"):
            label = f"sparse {row_count:,}×{width:,}, {entries_per_row} per row, {metric}"
            comparison = {
                "peer": partial(sklearn_trustworthiness, counts, x_low.numpy(), n_neighbors=10, metric=metric),
                "peer_name": "scikit-learn",
                # Under cosine many pairs share no column and tie, and scikit-learn orders ties differently.
                "tolerance": 1e-5 if metric == "euclidean" else None,
            }
            epoch = make_epoch(tcm.Trustworthiness(metric=metric).to(device), inputs, batch_size=256)
            yield Case(f"T, {label}", partial(F.trustworthiness, **inputs, metric=metric), **comparison)
            yield Case(f"T in batches, {label}", **epoch, **comparison)
            if device.type == "cpu":
                ours = partial(compute_neighbor_distances, counts, metric=metric)
                peer = partial(compute_sklearn_neighbor_distances, counts, metric)
                yield Case(f"nearest_neighbors, {label}", ours, peer, "scikit-learn", 1e-5)


def make_counts(row_count: int, width: int, entries_per_row: int, seed: int = 0) -> tuple[csr_array, Tensor]:
    """Return sparse log counts, in which some columns are far more common than others, and a 2-D embedding of them."""
    rng = np.random.default_rng(seed)
    entry_count = row_count * entries_per_row
    columns = (width * rng.random(entry_count) ** 1.5).astype(np.int32)
    values = np.log1p(rng.gamma(1, 2, entry_count)).astype(np.float32)
    offsets = np.arange(row_count + 1, dtype=np.int32) * entries_per_row
    counts = csr_array((values, columns, offsets), (row_count, width))
    counts.sum_duplicates()
    return counts, torch.from_numpy(counts @ rng.normal(size=(width, 2)).astype(np.float32))
