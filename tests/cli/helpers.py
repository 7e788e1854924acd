"""A small dataset of shapes and maps on disk, and the scores that the Python interface gives for it."""

from itertools import product

import numpy as np
import pytest

from torch_corrmetrics import CorrespondenceEvaluator, Shape

SHAPES = "dataset --shapes shapes --corr corr"
DATASET = f"{SHAPES} --maps maps"
MAP = "map shapes/s_0.off shapes/s_1.off maps/s_1_to_s_0.txt"
TRUTH = "--corr-a corr/s_0.vts --corr-b corr/s_1.vts"


def make_grid_mesh(side, rng):
    """Return the vertices and faces of a unit square with `side`² vertices at random heights."""
    positions = np.array(list(product(np.linspace(0, 1, side), repeat=2)))
    corners = np.arange(side * side).reshape(side, side)[:-1, :-1].reshape(-1, 1)
    faces = np.concatenate([np.add(corners, face) for face in ([0, side, 1], [1, side, side + 1])])
    return np.column_stack([positions, 0.1 * rng.random(len(positions))]), faces


def write_off(path, vertices, faces):
    with open(path, "w") as file:
        file.write(f"OFF\n{len(vertices)} {len(faces)} 0\n")
        np.savetxt(file, vertices)
        np.savetxt(file, np.column_stack([np.full(len(faces), 3), faces]), fmt="%d")


def write_dataset(directory, names=("s_0", "s_1", "s_2")):
    """Write shapes, 0-based maps and 1-based ground truth. Returns each pair's inputs by the names of A and B."""
    rng = np.random.default_rng(0)
    for subdirectory in ("shapes", "corr", "maps"):
        (directory / subdirectory).mkdir(parents=True)
    shapes = {}
    truths = {}
    for side, name in enumerate(names, 4):
        vertices, faces = make_grid_mesh(side, rng)
        write_off(directory / "shapes" / f"{name}.off", vertices, faces)
        shapes[name] = Shape(vertices, faces)
        truths[name] = np.append(rng.integers(len(vertices), size=11), len(vertices) - 1)
        np.savetxt(directory / "corr" / f"{name}.vts", truths[name] + 1, fmt="%d")
    pairs = {}
    for a, b in product(sorted(names), repeat=2):
        p2p21 = np.append(0, rng.integers(1, shapes[a].n_vertices, size=shapes[b].n_vertices - 1))
        p2p21[truths[b][:6]] = truths[a][:6]
        np.savetxt(directory / "maps" / f"{b}_to_{a}.txt", p2p21, fmt="%d")
        pairs[a, b] = {
            "p2p21": p2p21,
            "shape_a": shapes[a],
            "shape_b": shapes[b],
            "corr_a": truths[a],
            "corr_b": truths[b],
        }
    np.savez(directory / "maps.npz", **{f"{b}_to_{a}": pair["p2p21"] for (a, b), pair in pairs.items()})
    return pairs


def convert_to_floats(result):
    return {key: float(value) for key, value in result.items()}


def compute_expected(pairs, protocol="default", **overrides):
    """Return the evaluator's scores for the pairs' inputs, as a `pytest.approx`."""
    evaluator = CorrespondenceEvaluator.from_protocol(protocol, **overrides)
    for pair in pairs:
        evaluator.update(pair)
    return pytest.approx(convert_to_floats(evaluator.compute()))
