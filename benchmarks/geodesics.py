"""Geodesics from the mesh alone, beside SciPy's all-pairs Dijkstra. Each of our calls starts with no cached mesh."""

import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.sparse.csgraph import dijkstra
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist
from torch import Tensor

from benchmarks.data import Sampler, find_data_directory
from benchmarks.harness import Case
from benchmarks.meshes import Mesh, build_edge_matrix, make_globe, make_sheet, make_sphere, make_torus
from torch_corrmetrics import CorrespondenceEvaluator, Shape, functional as F
from torch_corrmetrics.geometry.cache import ROW_CACHE
from torch_corrmetrics.geometry.mesh import MESH_CACHE

type Maps = dict[str, np.ndarray]

FAUST_NAMES = [f"{number:03}" for number in range(80, 100)]
SCIPY = "SciPy all-pairs"


def generate_targets(device: torch.device) -> Iterator[Case]:
    if find_data_directory():
        yield from generate_faust_cases(device)
    if device.type == "cuda":
        yield make_all_pairs_case(make_sphere(5000), device, max_seconds=0.025, aim="8 ms")
        return
    yield from generate_exact_cases(device)
    # Round shapes are the hard case for the diameter, since almost every vertex is an end of a longest path.
    for label, make_mesh in (
        ("sheet", partial(make_sheet, 450, 450, bumps=0.1)),
        ("torus", partial(make_torus, 640, 320)),
        ("globe", partial(make_globe, 320, 640)),
        ("random sphere", partial(make_sphere, 200_000)),
    ):
        mesh = make_mesh()
        ours = make_error_call(make_good_map(mesh[0]), mesh, device)
        yield Case(f"geodesic error, 200k-vertex {label}", ours, max_seconds=5, max_mib=1024, aim="1 s")


def generate_sweep(device: torch.device, sampler: Sampler) -> Iterator[Case]:
    rng = np.random.default_rng(sampler.draw_seed())
    for mesh in (
        make_sheet(sampler.draw_size(10), 10, bumps=0.1),
        make_sphere(sampler.draw_size(1000), sampler.draw_seed()),
        make_torus(sampler.draw_size(70), 45),
    ):
        vertex_count = len(mesh[0])
        yield make_all_pairs_case(mesh, device)
        maps = {"good": make_good_map(mesh[0]), "random": rng.integers(vertex_count, size=vertex_count)}
        for kind, p2p21 in maps.items():
            name = f"geodesic error, {kind} map, {vertex_count:,} vertices"
            yield Case(
                name, make_error_call(p2p21, mesh, device), partial(compute_error_with_scipy, p2p21, mesh), SCIPY
            )
    mesh = make_torus(sampler.draw_size(200), 100)
    vertex_count = len(mesh[0])
    maps = {
        "random map": rng.permutation(vertex_count),
        "map to 1% of them": rng.integers(vertex_count // 100, size=vertex_count) * 100,
    }
    for kind, p2p21 in maps.items():
        yield Case(f"geodesic error, {vertex_count:,} vertices, {kind}", make_error_call(p2p21, mesh, device))
    if device.type == "cpu":
        yield from generate_shape_cases(mesh)


def generate_faust_cases(device: torch.device) -> Iterator[Case]:
    meshes, truth, maps = load_faust()
    rng = np.random.default_rng(0)
    random_maps = {key: rng.integers(len(meshes[key[-3:]][0]), size=len(p2p21)) for key, p2p21 in maps.items()}
    for name, case_maps, targets in (
        ("400 FAUST pairs", maps, {"min_ratio": 25, "aim": "80×"}),
        ("400 FAUST pairs, random maps", random_maps, {"min_ratio": 2, "aim": "4×"}),
    ):
        ours = partial(call_uncached, score_faust, case_maps, device)
        yield Case(name, ours, partial(score_faust_with_scipy, case_maps), SCIPY, **targets)
    if device.type == "cpu":
        inputs = {"shape_a": meshes["080"], "corr_a": truth["080"], "corr_b": truth["091"]}
        ours = partial(call_uncached, F.geodesic_error, maps["091_to_080"], **inputs, geodesics="exact")
        yield Case("exact geodesics, one FAUST pair", ours, max_seconds=5)


def generate_exact_cases(device: torch.device) -> Iterator[Case]:
    """libigl covers the whole mesh for each source, so it gets two sources. Our time is then mostly set-up."""
    import igl

    mesh = make_sphere(50_000)
    p2p21 = make_good_map(mesh[0])
    landmarks = np.array([5, 1000])
    options = {"geodesics": "exact", "normalize": None}
    ours = partial(call_uncached, F.geodesic_error, p2p21, shape_a=mesh, corr_a=landmarks, corr_b=landmarks, **options)

    def compute_with_libigl() -> float:
        return np.mean([igl.exact_geodesic(*mesh, VS=source, VT=p2p21[source]) for source in landmarks[:, None]])

    name = "exact geodesic error of a good map, 50k vertices"
    yield Case(f"{name}, 2 landmarks", ours, compute_with_libigl, "libigl", tolerance=1e-9, min_ratio=10, aim="50×")
    yield Case(f"{name}, all of them", make_error_call(p2p21, mesh, device, **options), max_seconds=5, aim="1 s")

    if not find_data_directory():
        return
    vertices, faces = igl.upsample(*load_faust()[0]["080"])
    diameter = partial(call_uncached, lambda: Shape(vertices, faces, geodesics="exact").diameter)
    row = partial(call_uncached, lambda: Shape(vertices, faces, geodesics="exact").distance(0, range(len(vertices))))
    yield Case("exact diameter, 20k vertices", diameter, row, "one exact row", None, min_ratio=1 / 7, aim="0.33×")


def generate_shape_cases(mesh: Mesh) -> Iterator[Case]:
    import potpourri3d

    vertices, faces = mesh
    label = f"{len(vertices):,} vertices"
    ours = partial(call_uncached, lambda: Shape(vertices).euclidean_diameter)
    yield Case(f"Euclidean diameter, {label}", ours, lambda: pdist(vertices).max(), "SciPy's pdist")
    with tempfile.TemporaryDirectory() as directory:
        path = str(Path(directory, "mesh.obj"))
        potpourri3d.write_mesh(vertices, faces, path)
        ours = partial(call_uncached, lambda: Shape.load(path).vertices)
        yield Case(f"Shape.load, OBJ, {label}", ours, lambda: potpourri3d.read_mesh(path)[0], "potpourri3d")


def make_all_pairs_case(mesh: Mesh, device: torch.device, **targets: Any) -> Case:
    vertices, faces = (torch.as_tensor(array, device=device) for array in mesh)
    ours = partial(call_uncached, lambda: Shape(vertices, faces).distance_matrix()[::50])
    name = f"all-pairs geodesics, {len(vertices):,} vertices"
    return Case(name, ours, lambda: dijkstra(build_edge_matrix(*mesh))[::50], SCIPY, **targets)


def make_error_call(p2p21: np.ndarray, mesh: Mesh, device: torch.device, **options: Any) -> Callable[[], Tensor]:
    inputs = {
        "p2p21": torch.as_tensor(p2p21, device=device),
        "shape_a": tuple(torch.as_tensor(array, device=device) for array in mesh),
        "corr_a": torch.arange(len(p2p21), device=device),
    }
    return partial(call_uncached, F.geodesic_error, **inputs, **options)


def make_good_map(vertices: np.ndarray) -> np.ndarray:
    """Map each vertex to one of its 20 nearest, except for a few (one in 1,000, at most about 20) that are random."""
    rng = np.random.default_rng(0)
    vertex_count = len(vertices)
    neighbors = KDTree(vertices).query(vertices, 20, workers=-1)[1]
    nearby = neighbors[np.arange(vertex_count), rng.integers(20, size=vertex_count)]
    is_outlier = rng.random(vertex_count) < min(1e-3, 20 / vertex_count)
    return np.where(is_outlier, rng.integers(vertex_count, size=vertex_count), nearby)


def call_uncached(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    MESH_CACHE.clear()
    ROW_CACHE.clear()
    return function(*arguments, **options)


def compute_error_with_scipy(p2p21: np.ndarray, mesh: Mesh) -> float:
    matrix = dijkstra(build_edge_matrix(*mesh))
    return matrix[np.arange(len(p2p21)), p2p21].mean() / matrix.max()


@cache
def load_faust() -> tuple[dict[str, Mesh], dict[str, np.ndarray], Maps]:
    """Return the meshes, the ground truth and the predicted maps."""
    directory = find_data_directory() / "faust"
    shapes = {name: Shape.load(directory / f"{name}.off") for name in FAUST_NAMES}
    meshes = {name: (shape.vertices.numpy(), shape.faces.numpy()) for name, shape in shapes.items()}
    truth = {name: np.loadtxt(directory / f"{name}.vts").astype(np.int64) for name in FAUST_NAMES}
    return meshes, truth, dict(np.load(directory / "maps.npz"))


def score_faust(maps: Maps, device: torch.device) -> Tensor:
    meshes, truth, _ = load_faust()
    evaluator = CorrespondenceEvaluator.from_protocol("ulrssm").to(device)
    for name_a, name_b in product(FAUST_NAMES, repeat=2):
        p2p21 = maps[f"{name_b}_to_{name_a}"]
        evaluator.update(p2p21=p2p21, shape_a=meshes[name_a], corr_a=truth[name_a], corr_b=truth[name_b])
    return evaluator.compute()["geodesic_error"]


def score_faust_with_scipy(maps: Maps) -> float:
    meshes, truth, _ = load_faust()
    errors = []
    for name_a, (vertices, faces) in meshes.items():
        sides = vertices[faces[:, 1:]] - vertices[faces[:, :1]]
        area = np.linalg.norm(np.cross(sides[:, 0], sides[:, 1]), axis=1).sum() / 2
        matrix = dijkstra(build_edge_matrix(vertices, faces))
        for name_b in FAUST_NAMES:
            predicted = maps[f"{name_b}_to_{name_a}"][truth[name_b]]
            errors.append(matrix[truth[name_a], predicted] / np.sqrt(area))
    return np.mean(errors)
