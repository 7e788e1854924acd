"""The forms of a map other than vertex indices, and the conformal distortion, beside unchecked NumPy code."""

from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array

import torch_corrmetrics as tcm
from benchmarks.correspondence import TOLERANCE, Inputs, make_inputs, select_inputs
from benchmarks.data import Sampler
from benchmarks.harness import Case
from torch_corrmetrics import functional as F

BLOCK_ROWS = 256
CATEGORIES = ["a", "b", "c", "d"]
BATCH_SIZE = 32
TRUTH = ("corr_a", "corr_b")
SHAPES = ("shape_a", "shape_b")
SPECTRA = ("fmap12", "evecs_a", "evecs_b")


def generate_sweep(device: torch.device, sampler: Sampler) -> Iterator[Case]:
    if device.type != "cpu":
        return
    for rows, columns in ((10, 20), (50, 100)):
        inputs = make_predictions(sampler.draw_size(rows), columns, sampler.draw_seed())
        arrays = convert_to_numpy(inputs)
        for name, ours, peer in list_cases(inputs):
            yield Case(f"{name}, {len(arrays.p2p21):,} vertices", ours, partial(peer, arrays), "NumPy", TOLERANCE)


def list_cases(inputs: Inputs) -> list[tuple[str, Callable[[], Any], Callable[[Any], Any]]]:
    def bind(function: Callable[..., Any], *names: str, **options: Any) -> Callable[[], Any]:
        return partial(function, **select_inputs(inputs, names), **options)

    def bind_evaluator(*names: str, **options: Any) -> Callable[[], Any]:
        keywords = select_inputs(inputs, [*names, "dist_a", *TRUTH])
        evaluator = tcm.CorrespondenceEvaluator([tcm.GeodesicError()], **options)

        def run_epoch() -> Any:
            evaluator.reset()
            evaluator.update(keywords, p2p21=keywords.get("maps"))
            return evaluator.compute()

        return run_epoch

    return [
        ("evaluator from features", bind_evaluator("feat_a", "feat_b"), compute_error_from_features),
        ("evaluator from an fmap", bind_evaluator(*SPECTRA), compute_error_from_fmap),
        ("evaluator from its adjoint", bind_evaluator(*SPECTRA, map_from="fmap_adjoint"), compute_error_from_adjoint),
        (
            f"evaluator by category, {BATCH_SIZE} pairs",
            bind_evaluator("maps", "category", categories=CATEGORIES),
            compute_errors_by_category,
        ),
        (
            "barycentric geodesic_error",
            bind(F.geodesic_error, "barycentric_ba", "shape_a", "dist_a", *TRUTH),
            compute_barycentric_error,
        ),
        (
            "sparse barycentric geodesic_error",
            bind(F.geodesic_error, "dist_a", *TRUTH, barycentric_ba=inputs["weight_matrix"]),
            compute_sparse_barycentric_error,
        ),
        (
            "snap_to_vertices",
            partial(F.snap_to_vertices, inputs["barycentric_ba"], inputs["shape_a"].faces),
            snap_to_vertices,
        ),
        ("euclidean_error of points", bind(F.euclidean_error, "points_ba", "shape_a", *TRUTH), compute_point_error),
        ("dirichlet_energy by area", bind(F.dirichlet_energy, "p2p21", *SHAPES, normalize="area"), compute_energy),
        ("conformal_distortion", bind(F.conformal_distortion, "p2p21", *SHAPES), compute_conformal_scores),
        ("conformal_distortion_curve", bind(F.conformal_distortion_curve, "p2p21", *SHAPES), compute_conformal_curve),
    ]


def make_predictions(rows: int, columns: int, seed: int) -> Inputs:
    inputs = make_inputs(rows, columns, torch.device("cpu"), seed)
    generator = torch.Generator().manual_seed(seed)
    vertex_count = rows * columns
    faces = inputs["shape_a"].faces
    face_indices = torch.randint(len(faces), (vertex_count,), generator=generator)
    weights = torch.randn(vertex_count, 3, generator=generator, dtype=torch.float64).softmax(1)
    row_offsets = np.arange(0, 3 * vertex_count + 1, 3)
    weight_matrix = csr_array((weights.flatten().numpy(), faces[face_indices].flatten().numpy(), row_offsets))
    weight_matrix.resize(vertex_count, vertex_count)
    basis_size = len(inputs["fmap12"])
    widths = {"feat_a": 128, "feat_b": 128, "evecs_a": basis_size, "evecs_b": basis_size, "points_ba": 3}
    inputs |= {name: torch.randn(vertex_count, width, generator=generator) for name, width in widths.items()}
    return inputs | {
        "fmap12": torch.linalg.qr(inputs["fmap12"]).Q,
        "barycentric_ba": torch.column_stack([face_indices, weights]),
        "weight_matrix": weight_matrix.sorted_indices(),
        "maps": torch.randint(vertex_count, (BATCH_SIZE, vertex_count), generator=generator),
        "category": CATEGORIES * (BATCH_SIZE // len(CATEGORIES)),
    }


def convert_to_numpy(inputs: Inputs) -> SimpleNamespace:
    """Return the peers' inputs. They include what a `Shape` caches after its first use."""
    shape = inputs["shape_a"]
    stiffness, _ = shape.stiffness_and_mass()
    arrays = {name: value.numpy() if isinstance(value, torch.Tensor) else value for name, value in inputs.items()}
    vertices = shape.vertices.double().numpy()
    faces = shape.faces.numpy()
    edges = vertices[faces[:, 1:]] - vertices[faces[:, :1]]
    return SimpleNamespace(
        **arrays,
        vertices=vertices,
        faces=faces,
        area=shape.area.item(),
        euclidean_diameter=shape.euclidean_diameter.item(),
        stiffness=csr_array((stiffness.values().numpy(), stiffness.indices().numpy()), shape=stiffness.shape),
        inverse_frames=np.linalg.inv(np.linalg.cholesky(edges @ edges.mT)),
    )


def find_nearest(references: np.ndarray, queries: np.ndarray) -> np.ndarray:
    half_squares = np.einsum("ij,ij->i", references, references) / 2
    blocks = np.split(queries, range(BLOCK_ROWS, len(queries), BLOCK_ROWS))
    return np.concatenate([(half_squares - block @ references.T).argmin(1) for block in blocks])


def compute_geodesic_error(arrays: Any, p2p21: np.ndarray) -> Any:
    return arrays.dist_a[arrays.corr_a, p2p21[..., arrays.corr_b]].mean(-1) / arrays.dist_a.max()


def compute_error_from_features(arrays: Any) -> float:
    unit_a = arrays.feat_a / np.linalg.norm(arrays.feat_a, axis=1, keepdims=True)
    return compute_geodesic_error(arrays, find_nearest(unit_a, arrays.feat_b))


def compute_error_from_fmap(arrays: Any) -> float:
    return compute_geodesic_error(arrays, find_nearest(arrays.evecs_a @ arrays.fmap12.T, arrays.evecs_b))


def compute_error_from_adjoint(arrays: Any) -> float:
    return compute_geodesic_error(arrays, find_nearest(arrays.evecs_a, arrays.evecs_b @ arrays.fmap12))


def compute_errors_by_category(arrays: Any) -> list[float]:
    errors = compute_geodesic_error(arrays, arrays.maps)
    categories = np.array(arrays.category)
    return [errors.mean(), *(errors[categories == category].mean() for category in CATEGORIES)]


def compute_barycentric_error(arrays: Any) -> float:
    rows = arrays.barycentric_ba[arrays.corr_b]
    distances = arrays.dist_a[arrays.corr_a[:, None], arrays.faces[rows[:, 0].astype(int)]]
    return np.einsum("ij,ij->i", distances, rows[:, 1:]).mean() / arrays.dist_a.max()


def compute_sparse_barycentric_error(arrays: Any) -> float:
    entries = arrays.weight_matrix[arrays.corr_b].tocoo()
    total = arrays.dist_a[arrays.corr_a[entries.row], entries.col] @ entries.data
    return total / len(arrays.corr_b) / arrays.dist_a.max()


def snap_to_vertices(arrays: Any) -> np.ndarray:
    return arrays.faces[arrays.barycentric_ba[:, 0].astype(int), arrays.barycentric_ba[:, 1:].argmax(1)]


def compute_point_error(arrays: Any) -> float:
    offsets = arrays.points_ba[arrays.corr_b] - arrays.vertices[arrays.corr_a]
    return np.linalg.norm(offsets, axis=1).mean() / arrays.euclidean_diameter


def compute_energy(arrays: Any) -> float:
    points = arrays.vertices[arrays.p2p21]
    return (points * (arrays.stiffness @ points)).sum() / arrays.area


def compute_distortions(arrays: Any) -> np.ndarray:
    corners = arrays.vertices[arrays.p2p21][arrays.faces]
    jacobians = arrays.inverse_frames @ (corners[:, 1:] - corners[:, :1])
    squared_norms = np.einsum("ijk,ijk->i", jacobians, jacobians)
    determinants = np.linalg.norm(np.cross(jacobians[:, 0], jacobians[:, 1]), axis=1)
    with np.errstate(all="ignore"):
        return np.where(determinants > 1e-9 * squared_norms, squared_norms / determinants - 2, np.inf)


def compute_conformal_scores(arrays: Any) -> list[float]:
    distortions = compute_distortions(arrays)
    return [np.median(distortions), np.isinf(distortions).mean()]


def compute_conformal_curve(arrays: Any) -> list[np.ndarray]:
    thresholds = np.linspace(0, 5, 100)
    distortions = np.sort(compute_distortions(arrays))
    return [thresholds, distortions.searchsorted(thresholds, side="right") / len(distortions)]
