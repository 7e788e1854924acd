"""The command from start to exit, beside the script that its user would otherwise run on the same files."""

import io
import json
import statistics
import tempfile
import timeit
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse
import torch

from benchmarks.common import run_python
from benchmarks.data import Sampler, find_data_directory, make_curved_manifold
from benchmarks.harness import Case
from benchmarks.meshes import make_torus
from benchmarks.reconstruction import make_recording
from benchmarks.timing import MIB
from torch_corrmetrics.cli import main
from torch_corrmetrics.io.arrays import read_rows

METHOD_COUNT = 7
SCIKIT_LEARN_SCRIPT = """
import sys
import numpy as np
from sklearn.manifold import trustworthiness
high, low = (np.load(name) if name.endswith("npy") else np.loadtxt(name, delimiter=",") for name in sys.argv[1:])
print(trustworthiness(high, low, n_neighbors=10))
"""
# ULRSSM's protocol, with a distance matrix per shape A. It takes a directory, and optionally the key of one map.
SCIPY_SCRIPT = """
import sys
import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra
directory = sys.argv[1]
maps = np.load(f"{directory}/maps.npz")
pairs = [key.split("_to_") for key in sys.argv[2:] or maps]
truth = {name: np.loadtxt(f"{directory}/{name}.vts", int) for name in {name for pair in pairs for name in pair}}
errors = []
for name_a in {name_a for _, name_a in pairs}:
    lines = open(f"{directory}/{name_a}.off").read().splitlines()
    count = int(lines[1].split()[0])
    vertices = np.loadtxt(lines[2 : count + 2])
    faces = np.loadtxt(lines[count + 2 :], int)[:, 1:]
    starts, ends = np.unique(np.sort(faces[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2)), axis=0).T
    lengths = np.linalg.norm(vertices[starts] - vertices[ends], axis=1)
    distances = dijkstra(csr_array((lengths, (starts, ends)), shape=(count, count)), directed=False)
    sides = vertices[faces[:, 1:]] - vertices[faces[:, :1]]
    area = np.linalg.norm(np.cross(sides[:, 0], sides[:, 1]), axis=1).sum() / 2
    for name_b in (name_b for name_b, target in pairs if target == name_a):
        errors.append(distances[truth[name_a], maps[f"{name_b}_to_{name_a}"][truth[name_b]]] / area**0.5)
print(np.concatenate(errors).mean())
"""


def generate_targets(device: torch.device) -> Iterator[Case]:
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        if device.type == "cpu":
            yield Case("corrmetrics --help", partial(run_python, "-m", "torch_corrmetrics", "--help"), max_seconds=0.5)
            yield make_csv_case(directory)
            yield make_anndata_case(directory)
        yield make_methods_case(directory, device)
    if data_directory := find_data_directory():
        faust = data_directory / "faust"
        arguments = [*get_dataset_arguments(faust), "--maps", faust / "maps.npz"]
        yield make_command_case("400 FAUST pairs", arguments, device, SCIPY_SCRIPT, [faust])


def generate_sweep(device: torch.device, sampler: Sampler) -> Iterator[Case]:
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        yield from generate_sample_cases(directory, device, sampler)
        yield from generate_map_cases(directory, device, sampler)


def generate_sample_cases(directory: Path, device: torch.device, sampler: Sampler) -> Iterator[Case]:
    for typical_size, suffix, script in (
        (1000, "csv", SCIKIT_LEARN_SCRIPT),
        (9000, "npy", SCIKIT_LEARN_SCRIPT),
        (40_000, "csv", None),
    ):
        row_count = sampler.draw_size(typical_size)
        paths = (directory / f"high.{suffix}", directory / f"low.{suffix}")
        for path, values in zip(paths, make_curved_manifold(row_count, 50, seed=sampler.draw_seed()), strict=True):
            if suffix == "npy":
                np.save(path, values.double())
            else:
                np.savetxt(path, values, "%.9g", ",")
        arguments = ["embedding", *paths, "--metrics=trustworthiness"]
        yield make_command_case(f"{row_count}×50, .{suffix}", arguments, device, script, paths)
    yield make_command_case(f"--plot, {row_count}×50", ["embedding", *paths, "--plot", directory / "plot.png"], device)

    for row_count in map(sampler.draw_size, (1000, 500_000)):
        recording = make_recording(row_count, width=2, seed=sampler.draw_seed())
        paths = (directory / "ring.csv", directory / "angle.csv")
        for path in paths:
            np.savetxt(path, recording[path.stem], "%.9g", ",")
        yield make_command_case(f"{row_count} rows, .csv", ["reconstruction", *paths], device)


def generate_map_cases(directory: Path, device: torch.device, sampler: Sampler) -> Iterator[Case]:
    for typical_rows, columns, script in ((100, 50, SCIPY_SCRIPT), (400, 400, None)):
        rows = sampler.draw_size(typical_rows)
        pair = write_dataset(directory / f"pair{rows}", 2, rows, columns, sampler.draw_seed())
        files = [pair / "0.off", pair / "1.off", f"{pair}/maps.npz:1_to_0", "--corr-a", pair / "0.vts"]
        arguments = ["map", *files, "--protocol=ulrssm", "--base=0"]
        yield make_command_case(f"{rows * columns} vertices", arguments, device, script, [pair, "1_to_0"])
    for shape_count in (3, sampler.draw_size(50)):
        dataset = write_dataset(directory / f"dataset{shape_count}", shape_count, 40, 25, sampler.draw_seed())
        arguments = [*get_dataset_arguments(dataset), "--maps", dataset / "maps.npz"]
        yield make_command_case(f"{shape_count**2} pairs of 1000 vertices", arguments, device, SCIPY_SCRIPT, [dataset])


def make_command_case(
    label: str,
    arguments: Sequence[object],
    device: torch.device,
    script: str | None = None,
    script_arguments: Sequence[object] = (),
) -> Case:
    """Compare the command's first score with what `script` prints."""

    def get_first_score() -> float:
        return next(iter(run_command(arguments, device).values()))

    def run_script() -> float:
        return float(run_python("-c", script, *script_arguments))

    name = f"corrmetrics {arguments[0]}, {label}"
    if script is None:
        return Case(name, get_first_score)
    peer_name = "a SciPy script" if script == SCIPY_SCRIPT else "a scikit-learn script"
    return Case(name, get_first_score, run_script, peer_name, startup_seconds=measure_import_seconds())


def make_csv_case(directory: Path) -> Case:
    path = directory / "table.csv"
    frame = pd.DataFrame(make_curved_manifold(1000, 50)[0].double().numpy()).add_prefix("x")
    header, _, rows = frame.to_csv(index=False).partition("\n")
    path.write_text(f"{header}\n{rows * (10**8 // len(rows))}")
    return Case(
        "reading a 100 MB CSV",
        lambda: read_rows(path).values[-1],
        lambda: pd.read_csv(path).to_numpy()[-1],
        "pandas alone",
        min_ratio=0.8,  # pandas also parses for us
    )


def make_anndata_case(directory: Path) -> Case:
    path = directory / "cells.h5ad"
    size_mib = write_cells(path, cell_count=200_000)
    arguments = ["embedding", f"{path}:X", f"{path}:obsm/X_umap", f"{path}:obsm/X_pca"]
    arguments += ["--labels", f"{path}:obs/cell_type", "--n-queries=2000", "--device=cpu"]

    def run_in_process() -> None:
        """The harness cannot see the memory of another process."""
        with redirect_stdout(io.StringIO()):
            if exit_code := main(arguments):
                raise RuntimeError(f"corrmetrics {' '.join(arguments)} exited with {exit_code}.")

    name = f"corrmetrics embedding, 2 candidates, 2,000 queries of 200,000 sparse cells ({size_mib:.0f} MiB)"
    return Case(name, run_in_process, max_mib=2 * size_mib)


def make_methods_case(directory: Path, device: torch.device) -> Case:
    """Compare several methods in one run with a run for each. Up to a third of a method's matches are random."""
    vertex_count = 5000
    dataset = write_dataset(directory / "tori", shape_count=6, rows=50, columns=100)
    rng = np.random.default_rng(0)
    paths = [dataset / f"method{index}.npz" for index in range(METHOD_COUNT)]
    with np.load(dataset / "maps.npz") as maps:
        for index, path in enumerate(paths):
            is_random = rng.random(vertex_count) < index / 18
            noisy_maps = {key: np.where(is_random, rng.permutation(vertex_count), p2p21) for key, p2p21 in maps.items()}
            np.savez(path, **noisy_maps)

    def score_methods(method_paths: Sequence[Path]) -> list[float]:
        arguments = [*get_dataset_arguments(dataset), *(f"--maps={path.stem}={path}" for path in method_paths)]
        return [scores["geodesic_error"] for scores in run_command(arguments, device).values()]

    return Case(
        f"corrmetrics dataset, {METHOD_COUNT} methods on 36 pairs of 5,000 vertices",
        partial(score_methods, paths),
        lambda: [score_methods([path]) for path in paths],
        "a run for each",
        tolerance=1e-12,
        min_ratio=2,
        aim="4×",
    )


def run_command(arguments: Sequence[object], device: torch.device) -> dict[str, object]:
    return json.loads(run_python("-m", "torch_corrmetrics", *arguments, "--json", "--device", device))


def get_dataset_arguments(directory: Path) -> list[object]:
    return ["dataset", "--shapes", directory, "--corr", directory, "--protocol=ulrssm", "--base=0"]


@cache
def measure_import_seconds() -> float:
    """Return the time of a process that only imports torchmetrics, which every command must do."""
    return statistics.median(timeit.repeat(partial(run_python, "-c", "import torchmetrics"), number=1, repeat=3))


def write_dataset(directory: Path, shape_count: int, rows: int, columns: int, seed: int = 0) -> Path:
    """Write stretched tori, and for each ordered pair a map that is wrong by a few vertices."""
    rng = np.random.default_rng(seed)
    vertices, faces = make_torus(rows, columns)
    identity = np.arange(len(vertices))
    directory.mkdir()
    for name in range(shape_count):
        with open(directory / f"{name}.off", "w") as file:
            file.write(f"OFF\n{len(vertices)} {len(faces)} 0\n")
            np.savetxt(file, vertices * rng.uniform(0.8, 1.2, 3), fmt="%.7f")
            np.savetxt(file, np.column_stack([np.full(len(faces), 3), faces]), fmt="%d")
        np.savetxt(directory / f"{name}.vts", identity, fmt="%d")
    maps = {}
    for name_a, name_b in product(range(shape_count), repeat=2):
        offsets = rng.integers(-2, 3, (len(vertices), 2)) @ [columns, 1]
        maps[f"{name_b}_to_{name_a}"] = (identity + offsets) % len(vertices)
    np.savez(directory / "maps.npz", **maps)
    return directory


def write_cells(path: Path, cell_count: int, gene_count: int = 20_000, genes_per_cell: int = 500) -> float:
    """Write an AnnData file of sparse counts in 20 cell types, with two embeddings. Return the MiB of its arrays."""
    import anndata

    rng = np.random.default_rng(0)
    cell_types = rng.integers(20, size=cell_count)
    # A cell has one gene in each run of `stride` genes, usually the one that its type prefers.
    stride = gene_count // genes_per_cell
    preferred_offsets = rng.integers(stride, size=(20, genes_per_cell), dtype=np.int32)[cell_types]
    random_offsets = rng.integers(stride, size=(cell_count, genes_per_cell), dtype=np.int32)
    genes = np.where(random_offsets < stride // 3, random_offsets, preferred_offsets)
    genes += np.arange(0, gene_count, stride, dtype=np.int32)
    values = np.log1p(rng.integers(1, 20, genes.size, dtype=np.uint8), dtype=np.float32)
    row_offsets = np.arange(0, genes.size + 1, genes_per_cell, dtype=np.int32)
    counts = scipy.sparse.csr_array((values, genes.ravel(), row_offsets), (cell_count, gene_count))
    pca = counts @ rng.normal(size=(gene_count, 50)).astype(np.float32)
    umap = pca[:, :2].copy()
    labels = pd.Categorical([f"type {cell_type}" for cell_type in cell_types])
    observations = pd.DataFrame({"cell_type": labels}, index=[f"cell{index}" for index in range(cell_count)])
    anndata.AnnData(counts, observations, obsm={"X_pca": pca, "X_umap": umap}).write_h5ad(path)
    return (counts.data.nbytes + counts.indices.nbytes + pca.nbytes + umap.nbytes) / MIB
