"""Generate the manual's images: `python examples/pictures.py docs/images`.

The shapes and the recording are synthetic. The digits are the dataset that scikit-learn includes.
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib import pyplot
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

from torch_corrmetrics import Shape, functional, plot

SECTION_COUNT = 360  # cross-sections along a tube
SECTION_SIZE = 36  # vertices per cross-section
VIEW = (-12, 14)


def create_tube(centers, radius):
    """Return a closed tube around a curve of `SECTION_COUNT` points."""
    tangents = np.roll(centers, -1, axis=0) - np.roll(centers, 1, axis=0)
    normals = normalize_rows(np.cross(tangents, [0, 0, 1]))
    binormals = normalize_rows(np.cross(tangents, normals))
    angles = np.linspace(0, 2 * np.pi, SECTION_SIZE, endpoint=False)[:, None]
    vertices = centers[:, None] + radius * (np.cos(angles) * normals[:, None] + np.sin(angles) * binormals[:, None])
    indices = np.arange(SECTION_COUNT * SECTION_SIZE).reshape(SECTION_COUNT, SECTION_SIZE)
    indices = np.pad(indices, ((0, 1), (0, 1)), "wrap")
    quads = np.stack([indices[:-1, :-1], indices[1:, :-1], indices[1:, 1:], indices[:-1, 1:]], axis=2)
    return Shape(vertices.reshape(-1, 3), quads[..., [0, 1, 2, 0, 2, 3]].reshape(-1, 3))


def normalize_rows(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def create_ring_and_knot():
    """Return two tubes whose vertices correspond by index."""
    t = np.linspace(0, 2 * np.pi, SECTION_COUNT, endpoint=False)
    ring = np.column_stack([3 * np.sin(t), 3 * np.cos(t), 0.6 * np.sin(3 * t)])
    knot = np.column_stack([np.sin(t) + 2 * np.sin(2 * t), np.cos(t) - 2 * np.cos(2 * t), -np.sin(3 * t)])
    return create_tube(ring, 0.5), create_tube(knot, 0.55)


def create_shifted_map(amplitude, rng):
    """Return a map between two tubes that is shifted along them, by about `amplitude` sections at its worst."""
    sections, offsets = np.divmod(np.arange(SECTION_COUNT * SECTION_SIZE), SECTION_SIZE)
    peaks = np.exp(-(((sections - 55) / 28) ** 2)) - 0.7 * np.exp(-(((sections - 190) / 28) ** 2))
    drift = 0.25 * np.sin(6 * np.pi * sections / SECTION_COUNT + 2 * np.pi * offsets / SECTION_SIZE)
    noise = 0.015 * rng.normal(size=len(sections))
    shifted_sections = (sections + amplitude * (peaks + drift + noise)).round().astype(int) % SECTION_COUNT
    return shifted_sections * SECTION_SIZE + offsets


def create_recording(rng):
    """Return noisy 2-D activity on a distorted ring, and the angles that it encodes."""
    angles = rng.uniform(0, 2 * np.pi, 3000)
    phases = 1 - angles + 0.2 * np.sin(2 * angles)
    return np.column_stack([np.cos(phases), np.sin(phases)]) + rng.normal(0, 0.13, (len(angles), 2)), angles


def save_figure(figure, axes, titles, path):
    for ax, title in zip(axes, titles, strict=True):
        ax.set_title(title, y=1.02)
        ax.set_anchor("N")
    figure.get_layout_engine().set(wspace=0.05, w_pad=0.08, h_pad=0.08)
    figure.savefig(path, dpi=110, pil_kwargs={"optimize": True})
    pyplot.close(figure)


def main(output_directory, n_digits=None):
    rng = np.random.default_rng(0)
    ring, knot = create_ring_and_knot()
    amplitudes = {"refined": 12, "learned": 28, "initial": 60}
    maps = {name: create_shifted_map(amplitude, rng) for name, amplitude in amplitudes.items()}
    pck_curves = {name: functional.pck_curve(p2p21, shape_a=ring, corr_a="identity") for name, p2p21 in maps.items()}
    digits = load_digits().data[:n_digits]
    embeddings = {"t-SNE": TSNE(random_state=0).fit_transform(digits), "PCA": PCA(2).fit_transform(digits)}
    rnx_curves = {name: functional.co_ranking_curve(digits, embedding) for name, embedding in embeddings.items()}
    activity, angles = create_recording(rng)

    figure, axes = pyplot.subplots(1, 4, figsize=(15, 3.7), layout="constrained", width_ratios=[1.15, 1, 1.15, 0.9])
    plot.mesh_error(maps["learned"], ring, knot, corr_a="identity", view=VIEW, ax=axes[0])
    plot.pck_curves(pck_curves, axes[1])
    plot.point_trustworthiness(digits, embeddings["t-SNE"], k=30, ax=axes[2])
    plot.decoded_angle(activity, angles, ax=axes[3])
    axes[3].set_aspect("auto")
    titles = ("Error of a map", "PCK of three maps", "False neighbours in t-SNE", "A decoded angle")
    save_figure(figure, axes, titles, Path(output_directory, "overview.png"))

    figure, axes = pyplot.subplots(1, 3, figsize=(13, 3.4), layout="constrained", width_ratios=[1.6, 1, 1.1])
    plot.color_transfer(maps["refined"], ring, knot, view=VIEW, ax=axes[0])
    plot.rnx_curves(rnx_curves, axes[1])
    plot.shepard_diagram(digits, embeddings["PCA"], ax=axes[2])
    titles = ("color_transfer", "rnx_curves", "shepard_diagram")
    save_figure(figure, axes, titles, Path(output_directory, "gallery.png"))

    figure, axes = pyplot.subplots(1, 2, figsize=(13, 3.3), layout="constrained", width_ratios=[3, 2])
    methods = {name: maps[name] for name in ("refined", "initial")}
    plot.compare_maps(methods, ring, knot, view=VIEW, ax=axes[0])
    plot.compare_maps(methods, ring, knot, kind="error", corr_a="identity", view=VIEW, ax=axes[1])
    save_figure(figure, axes, ('kind="texture"', 'kind="error"'), Path(output_directory, "compare_maps.png"))


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else ".")
