"""Small shape pairs with every input of the family."""

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import dijkstra


def make_bumpy_grid(rows, columns, generator):
    x, y = np.divmod(np.arange(rows * columns), columns)
    vertices = np.stack([x, y, 0 * x], axis=1) + generator.uniform(-0.3, 0.3, (rows * columns, 3))
    corner = np.flatnonzero((x < rows - 1) & (y < columns - 1))[:, None]
    return vertices, np.concatenate([corner + np.array(face) for face in ([0, columns, 1], [1, columns, columns + 1])])


def get_edges(faces):
    return np.unique(np.sort(faces[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2)), axis=0)


def compute_edge_distances(vertices, faces):
    i, j = get_edges(faces).T
    lengths = np.linalg.norm(vertices[i] - vertices[j], axis=1)
    return dijkstra(coo_array((lengths, (i, j)), shape=(len(vertices),) * 2), directed=False)


def make_random_pair(seed, grid_a=(4, 5), grid_b=(4, 4), has_missing=True, is_disconnected=False):
    """With `has_missing`, the maps and the ground truth hold −1. With `is_disconnected`, A has two components."""
    generator = np.random.default_rng(seed)
    shape_a = make_bumpy_grid(*grid_a, generator)
    shape_b = make_bumpy_grid(*grid_b, generator)
    if is_disconnected:
        vertices, faces = make_bumpy_grid(2, 2, generator)
        shape_a = np.concatenate([shape_a[0], vertices + 9]), np.concatenate([shape_a[1], faces + len(shape_a[0])])
    n_a = len(shape_a[0])
    n_b = len(shape_b[0])
    k_a, k_b = grid_a

    def draw_indices(n, size):
        values = generator.integers(n, size=size)
        values[generator.integers(size, size=2 * has_missing)] = -1
        return values

    arrays = {
        "p2p21": draw_indices(n_a, n_b),
        "p2p12": draw_indices(n_b, n_a),
        "corr_a": draw_indices(n_a, n_b + 3),
        "corr_b": draw_indices(n_b, n_b + 3),
        "dist_a": compute_edge_distances(*shape_a),
        "mask_a": generator.uniform(0.2, 1, n_a),
        "mask_b": generator.random(n_b) < 0.6,
        "overlap_ab": generator.random(n_a),
        "overlap_ba": generator.uniform(0.2, 1, n_b),
        "soft_perm_ba": generator.dirichlet(np.full(n_a, 0.3), n_b),
        "feat_a": generator.normal(size=(n_a, 5)),
        "feat_b": generator.normal(size=(n_b, 5)),
        "fmap12": generator.normal(size=(k_b, k_a)),
        "fmap21": generator.normal(size=(k_a, k_b)),
        "evals_a": generator.random(k_a),
        "evals_b": generator.random(k_b),
    }
    arrays |= {"corr_a_sym": draw_indices(n_a, n_b + 3), "scale_a": np.array(generator.uniform(2, 5))}
    shapes = {"shape_a": tuple(map(torch.from_numpy, shape_a)), "shape_b": tuple(map(torch.from_numpy, shape_b))}
    return {name: torch.from_numpy(values) for name, values in arrays.items()} | shapes


def add_predictions(pair, seed):
    """Add the other forms of a map, which are unrelated to `p2p21`, and a category."""
    generator = np.random.default_rng(seed)
    vertices_a, faces_a = pair["shape_a"]
    n_b = len(pair["p2p21"])
    face_indices = generator.integers(len(faces_a), size=n_b)
    face_indices[pair["p2p21"].numpy() < 0] = -1
    arrays = {
        "barycentric_ba": np.column_stack([face_indices, generator.dirichlet(np.ones(3), n_b)]),
        "points_ba": generator.uniform(0, 3, (n_b, 3)),
        "evecs_a": generator.normal(size=(len(vertices_a), 6)),
        "evecs_b": generator.normal(size=(n_b, 6)),
    }
    category = "odd" if seed % 2 else "even"
    return pair | {name: torch.from_numpy(values) for name, values in arrays.items()} | {"category": category}


def collate_lists(pairs):
    return {name: [pair[name] for pair in pairs] for name in pairs[0]}


def collate_padded(pairs):
    """Return stacks whose padding would change any score that read it."""

    def pad_and_stack(tensors, fill):
        size = np.max([tensor.shape for tensor in tensors], axis=0) + 1
        padded = torch.full((len(tensors), *size), fill).to(tensors[0].dtype)
        for target, tensor in zip(padded, tensors, strict=True):
            target[tuple(map(slice, tensor.shape))] = tensor
        return padded

    batch = collate_lists(pairs)
    for name, values in batch.items():
        if name.startswith("shape"):
            vertices, faces = zip(*values, strict=True)
            batch[name] = pad_and_stack(vertices, torch.nan)[..., :3], pad_and_stack(faces, -1)[..., :3]
        elif not name.startswith(("fmap", "evals", "scale", "category")):
            fill = -1 if name.startswith("corr") else torch.nan if values[0].is_floating_point() else 999
            has_fixed_width = name.startswith(("feat", "barycentric", "points", "evecs"))
            batch[name] = pad_and_stack(values, fill)[..., : values[0].shape[1] if has_fixed_width else None]
    return batch | {f"n_{side}": torch.tensor([len(pair[f"mask_{side}"]) for pair in pairs]) for side in "ab"}


def collate_stacks(pairs):
    return {
        name: tuple(map(torch.stack, zip(*values, strict=True))) if name.startswith("shape") else torch.stack(values)
        for name, values in collate_lists(pairs).items()
    }
