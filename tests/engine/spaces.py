"""Inputs on which approximate searches fail, and the float64 sort that defines the correct result."""

import numpy as np
import torch

POINT_KINDS = (
    "plain",
    "offset",
    "float32 offset",
    "ties",
    "decimal ties",
    "large integers",
    "duplicates",
    "some duplicates",
    "tight clusters",
    "outlier",
    "half",
    "tiny",
)


def generate_points(kind, n, width, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(n, width, generator=generator)
    if kind == "outlier":
        x[n // 2] = 1e9
    transforms = {
        "plain": lambda: x,
        "offset": lambda: x.double() + 1e6,
        "float32 offset": lambda: x + 1e6,
        "ties": lambda: (x * 0.8).round().long() + 3,
        "decimal ties": lambda: (x.double() * 0.8).round() / 10 + 0.7,
        "large integers": lambda: (x * 0.8).round().long() * 3001 + 7,
        "duplicates": lambda: x[torch.randint(max(n // 20, 2), (n,), generator=generator)],
        "some duplicates": lambda: x[torch.randint(n, (n,), generator=generator)],
        "tight clusters": lambda: x.double() + 1e4 * torch.randn(3, width, generator=generator)[torch.arange(n) % 3],
        "outlier": lambda: x,
        "half": lambda: x.bfloat16(),
        "tiny": lambda: x * 1e-30,
        "signs": lambda: x[:, :1].sign() * torch.ones(width) * (0.3 + x[:, 1:2].abs()),  # every product is maximal
        "spikes": lambda: x * (x > 2.5),
        "heavy tails": lambda: x * (3 * x[0]).exp() * (3 * x[:, :1]).exp(),
    }
    return transforms[kind]()


def compute_expected_distances(x, metric="euclidean", rows=slice(None)):
    """Return the reduced distances from `rows` to all points, summed from left to right in float64."""
    x = x.double().cpu().numpy()
    distances = np.zeros((len(x[rows]), len(x)))
    for column in x.T:
        differences = column[rows, None] - column
        distances += np.abs(differences) if metric == "manhattan" else differences * differences
    return distances


def sort_neighbors(distances, rows=slice(None)):
    """Return each row's other points from nearest to furthest, and the rank of every point."""
    distances = distances.copy()
    distances[np.arange(len(distances)), np.arange(distances.shape[1])[rows]] = -1
    order = distances.argsort(axis=1, kind="stable")
    return torch.from_numpy(order[:, 1:]), torch.from_numpy(order.argsort(axis=1))
