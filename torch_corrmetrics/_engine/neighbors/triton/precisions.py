"""The precisions at which `tile_search` computes distances, fastest first."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from torch_corrmetrics._engine import triton_tiles
from torch_corrmetrics._engine.neighbors import error_bounds, tensor_cores
from torch_corrmetrics._engine.neighbors.error_bounds import ErrorBound
from torch_corrmetrics._engine.runtime import triton_runtime
from torch_corrmetrics._engine.space import Space
from torch_corrmetrics._engine.triton_tiles import PRODUCTS, SPLIT_PRODUCTS, LaunchShape, Operands

COLUMN_COUNT = 64  # of a tile; `rank_counts` keeps one bit per column in two 32-bit words
# Rechecking this multiple of the usual number of pairs takes as long as a scan in float64.
_LARGE_RECHECK_FACTOR = 16


class Precision(NamedTuple):
    """One stage of the search.

    Attributes:
        operands: the points.
        distance_scale: the ratio of a tile's distances to those of the space.
        error_bound: the error of a tile's distances, or None if they are exact.
        shape: the tile size and launch options.
        recheck_budget_factor: multiplies the number of ambiguous pairs that a query may have.
    """

    operands: Operands
    distance_scale: float
    error_bound: ErrorBound | None
    shape: LaunchShape = LaunchShape(64, COLUMN_COUNT, warp_count=4, stage_count=1)
    recheck_budget_factor: int = 1

    @property
    def is_exact(self) -> bool:
        """Whether a tile's distances are exact."""
        return self.error_bound is None


type PrecisionFactory = Callable[[Space], Precision]


def select_precisions(space: Space) -> list[PrecisionFactory]:
    """Return the stages for `space`. The last is exact."""
    if space.power == 1:
        return [use_float32_differences, use_float64_differences]
    return [use_float16_products, use_float16_products_for_ties, use_float64_products, use_float64_differences]


def use_float16_products(space: Space) -> Precision:
    """One exact product for small integers, else three products of split coordinates."""
    if space.grid is not None:
        scale = 1 / space.grid.step
        operands = triton_tiles.prepare_products(space, PRODUCTS, torch.float16, scale)
        if operands.row_norms.max() < 2**21:  # every sum is then an integer that float32 represents
            return Precision(operands, scale**2, None, get_float16_shape(operands))
    scale = triton_tiles.get_float16_scale(space)
    operands = triton_tiles.prepare_products(space, SPLIT_PRODUCTS, torch.float16, scale)
    model = tensor_cores.get_model(triton_runtime.get_capability(space.device))
    errors = tensor_cores.bound_split_product_error(model, operands.WIDTH.value, operands.CHUNK_WIDTH.value)
    error_bound = error_bounds.bound_product_error(operands.row_norms.double().sqrt(), *errors)
    recheck_budget_factor = 2 if model == tensor_cores.AMPERE else 1  # twice the error, twice the ambiguous pairs
    return Precision(operands, scale**2, error_bound, get_float16_shape(operands), recheck_budget_factor)


def use_float16_products_for_ties(space: Space) -> Precision:
    """The same with a larger recheck budget. True ties are ambiguous at any precision, so float64 would not help."""
    return space.get_or_compute(use_float16_products)._replace(recheck_budget_factor=_LARGE_RECHECK_FACTOR)


def use_float64_products(space: Space) -> Precision:
    """For tight clusters, in which float16 products cancel."""
    operands = triton_tiles.prepare_products(space, PRODUCTS, torch.float64, space.scale)
    error_bound = None
    if space.grid is None or space.grid.span >= 2**50:
        error_bound = error_bounds.bound_product_error(operands.row_norms.sqrt(), 2**-52 * (space.width + 8), 1e-290)
        error_bound = error_bound.add_relative_error(error_bounds.get_noise_error(space))
    shape = LaunchShape(triton_tiles.get_float64_row_count(space.device), COLUMN_COUNT, warp_count=4, stage_count=3)
    return Precision(operands, space.scale**2, error_bound, shape, _LARGE_RECHECK_FACTOR)


def use_float32_differences(space: Space) -> Precision:
    """For the Manhattan distance, which is no product."""
    operands = triton_tiles.prepare_differences(space, torch.float32, space.scale)
    error_bound = None
    if space.grid is None or space.grid.span >= 2**24:
        error_bound = error_bounds.bound_float32_difference_error(space, space.scale, space.width)
    return Precision(operands, space.scale**space.power, error_bound, recheck_budget_factor=4)


def use_float64_differences(space: Space) -> Precision:
    """The definition of the distance."""
    operands = triton_tiles.prepare_differences(space, torch.float64)
    return Precision(operands, 1.0, None, recheck_budget_factor=_LARGE_RECHECK_FACTOR)


def get_float16_shape(operands: Operands) -> LaunchShape:
    """Return the launch shape of float16 products. Wide rows are bound by their loads, so they need large tiles."""
    if operands.is_chunked and triton_runtime.is_hopper(operands.high.device):
        return LaunchShape(128, COLUMN_COUNT, warp_count=8, stage_count=3)
    return LaunchShape(64, COLUMN_COUNT, warp_count=4, stage_count=2)
