"""Compile every Triton kernel for each card, without a device: `python -m tests.engine.compile_kernels`.

Each case calls a backend with CPU tensors, but a launch only compiles its kernel and checks that it fits the card. The
case then runs with another n and k, which must compile nothing. To check another version of Triton, run
`pip install --no-deps --target DIRECTORY triton==X` and put that directory on PYTHONPATH.
"""

import argparse
import multiprocessing
import re
import sys
import types
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.engine.spaces import generate_points
from torch_corrmetrics._engine.all_pairs import triton as triton_pairs
from torch_corrmetrics._engine.all_pairs.bins import Bins
from torch_corrmetrics._engine.all_pairs.task import Block, DistanceTask, PairTask
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.neighbors.triton import box_search, precisions, tile_search
from torch_corrmetrics._engine.paths import Graph, triton as triton_paths
from torch_corrmetrics._engine.row_sums import Gaussian, triton as triton_row_sums
from torch_corrmetrics._engine.runtime import triton_runtime
from torch_corrmetrics._engine.soft_maps import triton as triton_soft_maps
from torch_corrmetrics._engine.space import Space

# The shared memory that one block may use, by compute capability, as CUTLASS lists it.
SHARED_MEMORY_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
TENSOR_MEMORY_COLUMNS = 512  # on the cards that have tensor memory
ROW_COUNTS = (1280, 1297)  # Triton specializes a kernel on integer arguments that are multiples of 16
CONTEXT = ExecutionContext("triton")


def launch_search(n, *, width, stage, kind="plain", metric="euclidean", k=16):
    k -= n % 2
    space = Space(generate_points(kind, n, width), metric)
    queries = torch.arange(8)
    targets = torch.arange(8, 8 + min(k, 16)).repeat(8, 1)
    if stage == "boxes":
        box_search.search_boxes(space, k, CONTEXT, queries, targets)
    else:
        tile_search.search_tiles(space, getattr(precisions, f"use_{stage}")(space), k, CONTEXT, queries, targets)


def launch_pair_pass(n, *, width, task):
    low = Space(generate_points("plain", n, 2))
    high = torch.ones(8, n, dtype=torch.float64) if width is None else Space(generate_points("plain", n, width))
    bins = Bins(torch.linspace(1, 20, 64, dtype=torch.float64), low)
    sides = {
        "moments": DistanceTask(is_exact=False),
        "counts": DistanceTask.for_counts(bins),
        "ranks": DistanceTask.for_ranks(bins, torch.ones(len(bins))),
    }
    block = Block(torch.arange(8), 0, n, (high, low))
    triton_pairs.reduce_pairs([block], PairTask((sides[task], sides[task])), low.device, CONTEXT)


def launch_distance_matrix(n):
    triton_pairs.compute_reduced_distance_matrix(Space(generate_points("plain", n, 20)), CONTEXT)


def launch_row_sums(n, *, width, term):
    groups = torch.arange(n) % (2 + n % 2)
    space = Space(generate_points("plain", n, width))
    triton_row_sums.compute_sums(space, torch.arange(n), term, groups, groups.bincount(), CONTEXT)


def launch_max_distance(n, *, width):
    triton_row_sums.compute_max_reduced_distance(Space(generate_points("plain", n, width)), slice(0, n), CONTEXT)


def launch_soft_map(n, *, width, tau=0.07, dtype=torch.float32):
    rows = torch.arange(n)[None]
    distances = torch.ones(1, n, n, dtype=dtype)
    if width is None:
        triton_soft_maps.sum_matrix_rows(distances, rows, distances, rows, CONTEXT)
        return
    features = generate_points("plain", n, width)[None]
    options = {"tau": tau, "scale": torch.ones(1, 1), "averaged_row_count": n}
    triton_soft_maps.sum_feature_rows(features, features, rows, distances, rows, CONTEXT, **options)


def launch_shortest_paths(n):
    chain = Graph.from_edges(n, torch.arange(n - 1), torch.arange(1, n), torch.ones(n - 1))
    triton_paths.compute_shortest_paths(chain, torch.arange(1 if n % 2 else 64), CONTEXT)


CASES = {
    "search: boxes, width 2": partial(launch_search, width=2, stage="boxes"),
    "search: boxes, manhattan, k=1000": partial(launch_search, width=4, stage="boxes", metric="manhattan", k=1000),
    "search: float16, width 16, k=200": partial(launch_search, width=16, stage="float16_products", k=200),
    "search: float16, width 128": partial(launch_search, width=128, stage="float16_products"),
    "search: float16, width 192": partial(launch_search, width=192, stage="float16_products"),
    "search: integers, width 768": partial(launch_search, width=768, stage="float16_products", kind="ties"),
    "search: float64 products": partial(launch_search, width=128, stage="float64_products"),
    "search: float64 differences": partial(launch_search, width=128, stage="float64_differences", metric="cosine"),
    "search: float32 differences": partial(launch_search, width=20, stage="float32_differences", metric="manhattan"),
    "pairs: moments": partial(launch_pair_pass, width=128, task="moments"),
    "pairs: counts": partial(launch_pair_pass, width=None, task="counts"),
    "pairs: ranks": partial(launch_pair_pass, width=3, task="ranks"),
    "pairs: matrix": launch_distance_matrix,
    "row sums: distances, width 128": partial(launch_row_sums, width=128, term=None),
    "row sums: Gaussian, width 768": partial(launch_row_sums, width=768, term=Gaussian(1.0)),
    "row sums: maximum": partial(launch_max_distance, width=128),
    "soft maps: matrix": partial(launch_soft_map, width=None),
    "soft maps: fixed point, width 128": partial(launch_soft_map, width=128, dtype=torch.float64),
    "soft maps: fixed point, width 256": partial(launch_soft_map, width=256),
    "soft maps: float64": partial(launch_soft_map, width=256, tau=0.01),
    "paths": launch_shortest_paths,
}


def replace_launches_by_compilation(card):
    """Make every launch only compile its kernel for `card`. Return the set that collects the kernels' hashes."""
    driver = types.SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", card, 32),
    )
    triton.runtime.driver.set_active(driver)
    triton_runtime.get_capability = lambda device: divmod(card, 10)
    # No kernel writes its outputs. This fills them with NaN, so that the calling code takes the same path every time.
    torch.use_deterministic_algorithms(True)
    original_run = triton.JITFunction.run
    kernel_hashes = set()

    def compile_kernel(self, *args, warmup, **kwargs):
        assert "enable_fp_fusion" in kwargs, "the default of `enable_fp_fusion` depends on the version of Triton"
        kernel = original_run(self, *args, warmup=True, **kwargs)
        kernel_hashes.add(kernel.hash)
        if kernel.metadata.shared > SHARED_MEMORY_KIB[card] * 1024:
            raise triton.OutOfResources(kernel.metadata.shared, SHARED_MEMORY_KIB[card] * 1024, "shared memory")
        if (getattr(kernel.metadata, "tmem_size", None) or 0) > TENSOR_MEMORY_COLUMNS:
            raise triton.OutOfResources(kernel.metadata.tmem_size, TENSOR_MEMORY_COLUMNS, "tensor memory")
        if kernel.name == "_convert_rows":  # finite norms make the caller choose its fastest kernel
            kwargs["operands"].row_norms.fill_(1)

    triton.JITFunction.run = compile_kernel
    return kernel_hashes


def check_card(card, pattern):
    kernel_hashes = replace_launches_by_compilation(card)
    for name, launch_case in CASES.items():
        if not re.search(pattern, name):
            continue
        launch_case(ROW_COUNTS[0])
        kernel_count = len(kernel_hashes)
        launch_case(ROW_COUNTS[1])
        assert len(kernel_hashes) == kernel_count > 0, f"{name}: another n or k compiled another kernel"
        print(f"Triton {triton.__version__}, sm_{card}, {name}: compiles", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", type=int, nargs="+", choices=SHARED_MEMORY_KIB, default=list(SHARED_MEMORY_KIB))
    parser.add_argument("--cases", default="", help="only those whose names match this regular expression")
    arguments = parser.parse_args()
    has_failed = False
    for card in arguments.cards:
        # One process per card, because a failing compiler may abort its process.
        process = multiprocessing.get_context("fork").Process(target=check_card, args=(card, arguments.cases))
        process.start()
        process.join()
        if process.exitcode:
            print(f"Triton {triton.__version__}, sm_{card}: FAILED with exit code {process.exitcode}", flush=True)
            has_failed = True
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
