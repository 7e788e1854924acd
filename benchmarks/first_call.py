"""The first call of a new process, with an empty kernel cache unless a case says otherwise.

Each side's imports and inputs are set up before the clock starts. Whatever the call itself imports is timed.
"""

import json
import os
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from benchmarks.common import FLOAT32_TOLERANCE, run_python
from benchmarks.data import Sampler, find_data_directory
from benchmarks.harness import Case
from benchmarks.timing import SelfTimed

TIMING_SCRIPT = """
{setup}
import json, time
start_time = time.perf_counter()
value = float({expression})
print(json.dumps([value, time.perf_counter() - start_time]))
"""
SAMPLES = """
import numpy as np
from benchmarks.data import make_curved_manifold
x_high, x_low = (points.numpy() for points in make_curved_manifold({row_count}, 50, seed={seed}))
labels = np.arange({row_count}) % 10
"""
FAUST_PAIR = """
import numpy as np
from benchmarks.meshes import build_edge_matrix
from torch_corrmetrics import Shape
directory = {directory!r}
shape = Shape.load(directory + "/080.off")
corr_a, corr_b = (np.loadtxt(f"{{directory}}/{{name}}.vts", int) for name in ("080", "091"))
p2p21 = np.load(directory + "/maps.npz")["091_to_080"].astype(int)
"""
IMPORT_OURS = "from torch_corrmetrics import functional as F"
# For each metric: our expression, the peer's name, its import and its expression, and the targets.
METRICS = {
    "T": (
        "F.trustworthiness(x_high, x_low)",
        "scikit-learn",
        "from sklearn.manifold import trustworthiness",
        "trustworthiness(x_high, x_low, n_neighbors=10)",
        {"min_ratio": 2, "aim": "8×"},
    ),
    "stress": (
        "F.stress(x_high, x_low)",
        "SciPy's pdist",
        "from scipy.spatial.distance import pdist",
        "np.square((distances := pdist(x_high)) - pdist(x_low)).sum() / (distances @ distances)",
        {"min_ratio": 1, "aim": "3×"},
    ),
    "silhouette": (
        "F.silhouette(x_high, labels)",
        "scikit-learn",
        "from sklearn.metrics import silhouette_score",
        "silhouette_score(x_high, labels)",
        {"min_ratio": 1, "aim": "3×"},
    ),
}


def generate_targets(device: torch.device) -> Iterator[Case]:
    if device.type != "cpu":
        return
    for row_count in (2500, 14_000):
        yield from generate_metric_cases(row_count, seed=0)
    if directory := find_data_directory():
        setup = FAUST_PAIR.format(directory=str(directory / "faust"))
        our_expression = "F.geodesic_error(p2p21, shape_a=shape, corr_a=corr_a, corr_b=corr_b)"
        matrix = "dijkstra(build_edge_matrix(shape.vertices.double().numpy(), shape.faces.numpy()))"
        peer_expression = f"(matrix := {matrix})[corr_a, p2p21[corr_b]].mean() / matrix.max()"
        ours = partial(time_first_call, setup + IMPORT_OURS, our_expression)
        peer = partial(time_first_call, setup + "from scipy.sparse.csgraph import dijkstra", peer_expression)
        yield Case("geodesic error of one good FAUST map", ours, peer, "SciPy all-pairs", min_ratio=1, aim="3×")

    setup = SAMPLES.format(row_count=2500, seed=0) + IMPORT_OURS
    ours = partial(time_first_call, setup, "F.evaluate_embedding(x_high, x_low, backend='cpu')['continuity']")
    yield Case("compiling the kernels of T&C", ours, max_seconds=21, aim="10.5 s")  # release 0.2.0 takes 21 s on AVX2
    ours = partial(time_first_call, "import torchmetrics", "len(__import__('torch_corrmetrics').functional.__all__)")
    yield Case("import, beyond torchmetrics", ours, max_seconds=0.2)


def generate_sweep(device: torch.device, sampler: Sampler) -> Iterator[Case]:
    if device.type != "cpu":
        return
    yield from generate_metric_cases(sampler.draw_size(6000), sampler.draw_seed())
    yield make_metric_case("T", sampler.draw_size(1000), sampler.draw_seed(), is_cache_empty=True)
    yield make_metric_case("T", sampler.draw_size(9000), sampler.draw_seed(), is_cache_empty=False)


def generate_metric_cases(row_count: int, seed: int) -> Iterator[Case]:
    for metric, (*_, targets) in METRICS.items():
        yield make_metric_case(metric, row_count, seed, is_cache_empty=True, **targets)


def make_metric_case(metric: str, row_count: int, seed: int, is_cache_empty: bool, **targets: Any) -> Case:
    our_expression, peer_name, peer_import, peer_expression, _ = METRICS[metric]
    setup = SAMPLES.format(row_count=row_count, seed=seed)
    ours = partial(time_first_call, setup + IMPORT_OURS, our_expression, is_cache_empty)
    peer = partial(time_first_call, setup + peer_import, peer_expression)
    name = f"{metric}, {row_count:,}×50, {'empty' if is_cache_empty else 'filled'} cache"
    return Case(name, ours, peer, peer_name, FLOAT32_TOLERANCE, **targets)


def time_first_call(setup: str, expression: str, is_cache_empty: bool = True) -> SelfTimed:
    """Evaluate `expression` in a new process, after `setup`."""
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory} if is_cache_empty else None
        output = run_python("-c", TIMING_SCRIPT.format(setup=setup, expression=expression), environment=environment)
    return SelfTimed(*json.loads(output))
