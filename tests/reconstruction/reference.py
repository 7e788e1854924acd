"""The definitions, by brute force in NumPy float64, and inputs for the tests."""

import itertools

import numpy as np
import torch
from hypothesis import strategies as st

TAU = 2 * np.pi
seeds = st.integers(0, 2**32 - 1)


def to_device(device, *arrays):
    return [torch.as_tensor(np.ascontiguousarray(array), device=device) for array in arrays]


def to_floats(result):
    return {key: value.item() for key, value in result.items()}


def make_ring(angles, radius=1.0, center=(0.0, 0.0)):
    return radius * np.column_stack([np.cos(angles), np.sin(angles)]) + center


def make_noisy_ring(n=200, seed=0):
    """Return a rotated, noisy, off-centre ring, and the random walk of angles that it encodes."""
    rng = np.random.default_rng(seed)
    angles = np.cumsum(rng.normal(0, 0.5, n)) % TAU
    return make_ring(angles - 1, 2, (3, -1)) + rng.normal(0, 0.2, (n, 2)), angles


def make_noisy_map(n=200, width=2, target_width=2, seed=0):
    rng = np.random.default_rng(seed)
    position = rng.normal(0, 30, (n, target_width)) + 100 * np.arange(target_width)
    return position @ rng.normal(size=(target_width, width)) / 30 + rng.normal(0, 0.3, (n, width)), position


def wrap_angles(angles):
    return np.angle(np.exp(1j * angles))


def fit_circle_center(points):
    design = np.column_stack([2 * points, np.ones(len(points))])
    return np.linalg.lstsq(design, (points**2).sum(1), rcond=None)[0][:2]


def compute_angles(points, center):
    return np.arctan2(points[:, 1] - center[1], points[:, 0] - center[0])


def compute_min_circular_error(target, angles, signs=(1, -1)):
    """The optimum lies at a residual, so try them all."""
    residuals = [target - sign * angles for sign in signs]
    return min(np.abs(wrap_angles(array[:, None] - array)).mean(0).min() for array in residuals)


def compute_circular_correlation(a, b):
    u, v = (z - z.mean() for z in (np.exp(1j * a), np.exp(1j * b)))
    return abs(np.vdot(v, u)) / (np.linalg.norm(u) * np.linalg.norm(v))


def pad_to_common_width(*arrays):
    width = max(array.shape[1] for array in arrays)
    return [np.pad(array, ((0, 0), (0, width - array.shape[1]))) for array in arrays]


def fit_procrustes(target, embedding, allow_rotation=True, allow_reflection=True, allow_scaling=True):
    """The best map of (padded) embeddings onto the target."""
    y, x = pad_to_common_width(target, embedding)
    x_mean = x.mean(0)
    y_mean = y.mean(0)
    x = x - x_mean
    y = y - y_mean
    flips = [np.diag(signs) for signs in itertools.product((1.0, -1.0), repeat=x.shape[1])]
    if allow_rotation:
        u, _, vh = np.linalg.svd(x.T @ y)
        candidates = [u @ flip @ vh for flip in flips if allow_reflection or np.linalg.det(u @ flip @ vh) > 0]
    else:
        candidates = flips if allow_reflection else flips[:1]
    rotation = max(candidates, key=lambda array: (x @ array * y).sum())
    scale = max((x @ rotation * y).sum(), 0) / (x**2).sum() if allow_scaling else 1
    return lambda points: scale * (pad_to_common_width(points, y)[0] - x_mean) @ rotation + y_mean


def make_random_split(n, train_fraction=0.8, random_state=42):
    order = np.random.RandomState(random_state).permutation(n)
    n_test = n - int(np.floor(n * train_fraction + 1e-9))
    return order[n_test:], order[:n_test]


def fit_linear_decoder(features, outputs):
    mean = features.mean(0)
    std = np.where(np.ptp(features, axis=0) > 0, features.std(0), np.inf)
    weights = np.linalg.lstsq((features - mean) / std, outputs - outputs.mean(0), rcond=1e-11)[0]
    return lambda rows: (rows - mean) / std @ weights + outputs.mean(0)
