"""Exact distances of individual pairs on a GPU, bit for bit as `Space` defines them."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_corrmetrics._engine.space import Space
from torch_corrmetrics._engine.triton_tiles import compute_term

WARP_SIZE = tl.constexpr(32)


def compute_pair_distances(space: Space, queries: Tensor, references: Tensor) -> Tensor:
    """Return the `[m, k]` float64 distances from `[m]` queries to their `[m, k]` references."""
    distances = torch.empty(references.shape, dtype=torch.float64, device=space.device)
    if distances.numel():
        _write_pair_distances[(triton.cdiv(distances.numel(), WARP_SIZE.value),)](
            queries_ptr=queries,
            references_ptr=references.contiguous(),
            distances_ptr=distances,
            pairs_per_query=references.shape[1],
            pair_count=distances.numel(),
            **get_launch_arguments(space),
        )
    return distances


def get_launch_arguments(space: Space) -> dict[str, Any]:
    """Return the launch arguments of a one-warp kernel that calls `compute_exact_distances`."""
    return {
        "points_ptr": space.points,
        "width": space.width,
        "IS_SQUARED": space.power == 2,
        "NOISE_BITS": space.noise_bits,
        "enable_fp_fusion": False,
        "num_warps": 1,
    }


@triton.jit(do_not_specialize=["pairs_per_query", "pair_count"])
def _write_pair_distances(
    points_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    references_ptr: tl.tensor,
    distances_ptr: tl.tensor,
    pairs_per_query: int,
    pair_count: int,
    width: int,
    IS_SQUARED: tl.constexpr,
    NOISE_BITS: tl.constexpr,
) -> None:
    pairs = tl.program_id(0).to(tl.int64) * WARP_SIZE + tl.arange(0, WARP_SIZE)
    is_pair = pairs < pair_count
    rows = tl.load(queries_ptr + pairs // pairs_per_query, is_pair, 0)
    columns = tl.load(references_ptr + pairs, is_pair, 0)
    distances = compute_exact_distances(points_ptr, rows, columns, is_pair, width, IS_SQUARED, NOISE_BITS)
    tl.store(distances_ptr + pairs, distances, is_pair)


@triton.jit
def compute_exact_distances(
    points_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    width: int,
    IS_SQUARED: tl.constexpr,
    NOISE_BITS: tl.constexpr,
) -> tl.tensor:
    """Return the distances as `Space` defines them, or inf outside `mask`. Launch with `enable_fp_fusion=False`."""
    row_ptr = points_ptr + rows.to(tl.int64).broadcast_to(columns.shape) * width
    column_ptr = points_ptr + columns.to(tl.int64) * width
    total = tl.zeros(columns.shape, tl.float64)
    # Each lane reads another row, so it loads four coordinates at once. They are still added from left to right.
    for start in tl.range(0, width, 4, loop_unroll_factor=4):
        axes = start + tl.arange(0, 4)[None, :]
        is_loaded = mask[:, None] & (axes < width)
        differences = tl.load(column_ptr[:, None] + axes, is_loaded, 0).to(tl.float64)
        differences -= tl.load(row_ptr[:, None] + axes, is_loaded, 0).to(tl.float64)
        even_terms, odd_terms = tl.split(tl.reshape(compute_term(differences, IS_SQUARED), (columns.shape[0], 2, 2)))
        term_0, term_2 = tl.split(even_terms)
        term_1, term_3 = tl.split(odd_terms)
        total = total + term_0 + term_1 + term_2 + term_3
    return tl.where(mask, round_distances(total, NOISE_BITS), float("inf"))


@triton.jit
def round_distances(distances: tl.tensor, NOISE_BITS: tl.constexpr) -> tl.tensor:
    """Round off the last `NOISE_BITS` bits of float64 distances, as `Space` does before it ranks them."""
    if NOISE_BITS > 0 and distances.dtype == tl.float64:
        bits = distances.to(tl.int64, bitcast=True) + (1 << (NOISE_BITS - 1))
        distances = (bits >> NOISE_BITS << NOISE_BITS).to(tl.float64, bitcast=True)
    return distances
