"""A tile of reduced distances on a GPU: the code that the search, the row sums and the soft maps share.

A reduced distance is the squared Euclidean distance, or the Manhattan distance. A `prepare_*` function converts the
points to `Operands`. A kernel then calls `load_rows` once, and `compute_distance_tile` for each tile of columns.

The product methods compute |a|² + |b|² − 2a·b on tensor cores:

- `PRODUCTS` takes one product of float16 or float64 coordinates.
- `SPLIT_PRODUCTS` splits each coordinate into a high and a low float16 part, and takes three products.
  `neighbors/tensor_cores.py` bounds the error of these two methods.
- `FIXED_POINT_PRODUCTS` scales the rows to a norm of at most `FIXED_POINT_NORM`, and splits each coordinate into an
  integer and a float16 remainder. The integers' product is exact in float32, and three more products add a small
  correction. Tensor cores truncate, so the other methods are biased; this one is not, and is suitable for sums.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_corrmetrics._engine.runtime import triton_runtime
from torch_corrmetrics._engine.space import Space

PRODUCTS = tl.constexpr(0)
SPLIT_PRODUCTS = tl.constexpr(1)
FIXED_POINT_PRODUCTS = tl.constexpr(2)
SQUARED_DIFFERENCES = tl.constexpr(3)
ABSOLUTE_DIFFERENCES = tl.constexpr(4)

FIXED_POINT_NORM = 2040.0  # float16 holds the integers up to 2048
MAX_FIXED_POINT_WIDTH = 8192  # rounding adds up to √width / 2 to a norm
ROW_PADDING = 256  # a tile of up to this many columns may start at any row, so loads need no mask
MAX_RESIDENT_WIDTH = 128  # rows up to this width are loaded once per program
# Programs that share their rows and divide the columns. Concurrent programs' rows then fit in the L2 cache.
MIN_COLUMN_SPLIT_COUNT = 8
# Per program. The time of the interpreter depends on the number of programs, not on their size.
_PREPARED_ROWS = tl.constexpr(ROW_PADDING if triton.knobs.runtime.interpret else 16)
_PREPARED_AXES = tl.constexpr(128)

type TensorOrPointer = Any  # a `torch.Tensor` on the host, which a kernel receives as a pointer


class Operands(NamedTuple):
    """The points in the form that `compute_distance_tile` reads. It is passed to kernels as one argument.

    Attributes:
        high: `[padded_row_count, WIDTH]` coordinates or their high parts. The difference methods store the transpose.
        low: the low parts, if the method has them.
        row_norms: the term that each row adds to its distances: its squared norm, or 0 for the difference methods.
        column_norms: the same for each column, but inf for padding and for rows that are not references.
        norm_corrections: for `FIXED_POINT_PRODUCTS`, the squared norm minus that of the integer parts.
        padded_row_count: the length of the norms.
        METHOD: one of the constants above.
        WIDTH: the number of coordinates, padded to a multiple of `CHUNK_WIDTH`.
        CHUNK_WIDTH: the number of coordinates in one `tl.dot`.
    """

    high: TensorOrPointer
    low: TensorOrPointer
    row_norms: TensorOrPointer
    column_norms: TensorOrPointer
    norm_corrections: TensorOrPointer
    padded_row_count: int
    METHOD: tl.constexpr
    WIDTH: tl.constexpr
    CHUNK_WIDTH: tl.constexpr

    @property
    def variant(self) -> tuple[Any, ...]:
        """The properties that select a kernel's compiled code."""
        return self.METHOD.value, self.WIDTH.value, self.high.dtype

    @property
    def is_chunked(self) -> bool:
        """Whether a kernel loads the rows again for each tile."""
        return self.WIDTH.value > self.CHUNK_WIDTH.value


class LaunchShape(NamedTuple):
    """The size of a kernel's tile, and Triton's `num_warps` and `num_stages`."""

    row_count: int
    column_count: int
    warp_count: int
    stage_count: int

    def get_arguments(self, enable_fp_fusion: bool = True) -> dict[str, int]:
        """Return the keyword arguments of a launch. Triton 3.9 warns about a launch without `enable_fp_fusion`."""
        return {
            "ROW_COUNT": self.row_count,
            "COLUMN_COUNT": self.column_count,
            "num_warps": self.warp_count,
            "num_stages": self.stage_count,
            "enable_fp_fusion": enable_fp_fusion,
        }


def prepare_products(
    space: Space, method: tl.constexpr, dtype: torch.dtype, scale: float, order: Tensor | None = None
) -> Operands:
    """Center the points and multiply them by `scale`. `order` selects and permutes the rows; default: all."""
    row_count = len(space.points if order is None else order)
    operands = _allocate_operands(row_count, space.width, method, dtype, space.device)
    _convert_rows[(operands.padded_row_count // _PREPARED_ROWS.value,)](
        operands=operands,
        points_ptr=space.points,
        order_ptr=order,
        center_ptr=space.center,
        scale=scale,
        row_count=row_count,
        reference_count=min(space.n, row_count),
        width=space.width,
        enable_fp_fusion=True,
    )
    return operands


def round_to_float16(space: Space, order: Tensor | None = None) -> Operands:
    """Return the operands of one float16 product per pair."""
    return prepare_products(space, PRODUCTS, torch.float16, get_float16_scale(space), order)


def get_float16_scale(space: Space) -> float:
    """Return a power of two that brings the centered coordinates close to the upper end of float16's range."""
    return space.scale * 2**14


def prepare_directions(points: Tensor, method: tl.constexpr, norm: float) -> Operands:
    """Scale each row of the contiguous `points` to `norm`. `PRODUCTS` use float64. A zero row gets NaN distances."""
    dtype = torch.float64 if method == PRODUCTS else torch.float16
    row_count, width = points.shape
    operands = _allocate_operands(row_count, width, method, dtype, points.device)
    _convert_rows[(operands.padded_row_count // _PREPARED_ROWS.value,)](
        operands=operands,
        points_ptr=points,
        order_ptr=None,
        center_ptr=None,
        scale=norm,
        row_count=row_count,
        reference_count=row_count,
        width=width,
        enable_fp_fusion=True,
    )
    return operands


def prepare_differences(space: Space, dtype: torch.dtype, scale: float = 1.0, order: Tensor | None = None) -> Operands:
    """Transpose the points. In float64 and with `enable_fp_fusion=False`, the distances are exactly the `Space`'s."""
    points = space.convert_points(dtype, scale, 1)
    if order is not None:
        points = points[order]
    padded_row_count = _pad_row_count(len(points))
    transposed = torch.nn.functional.pad(points.T, (0, padded_row_count - len(points))).contiguous()
    zeros = points.new_zeros(padded_row_count)
    column_norms = torch.nn.functional.pad(zeros[: space.n], (0, padded_row_count - space.n), value=torch.inf)
    return Operands(
        high=transposed,
        low=transposed,
        row_norms=zeros,
        column_norms=column_norms,
        norm_corrections=zeros,
        padded_row_count=padded_row_count,
        METHOD=SQUARED_DIFFERENCES if space.power == 2 else ABSOLUTE_DIFFERENCES,
        WIDTH=tl.constexpr(space.width),
        CHUNK_WIDTH=tl.constexpr(1),
    )


def get_block_size(row_count: int, max_block_size: int, shape: LaunchShape) -> int:
    """Return a multiple of the tile's rows that divides `row_count` into equal blocks of about the maximum size."""
    block_count = triton.cdiv(row_count, max(max_block_size, shape.row_count))
    return triton.cdiv(row_count, block_count * shape.row_count) * shape.row_count


def get_float64_row_count(device: torch.device) -> int:
    """Return the rows of a tile of float64 products. For 64 on a B200, Triton selects instructions without float64."""
    return 32 if triton_runtime.get_capability(device)[0] in (10, 11) else 64


def _pad_row_count(row_count: int) -> int:
    return (triton.cdiv(row_count, ROW_PADDING) + 1) * ROW_PADDING


def _allocate_operands(
    row_count: int, width: int, method: tl.constexpr, dtype: torch.dtype, device: torch.device
) -> Operands:
    if dtype == torch.float64:
        chunk_width = 16
    elif width <= MAX_RESIDENT_WIDTH:
        chunk_width = max(triton.next_power_of_2(width), 16)
    else:
        chunk_width = 64
    padded_row_count = _pad_row_count(row_count)
    padded_width = triton.cdiv(width, chunk_width) * chunk_width
    high = torch.empty(padded_row_count, padded_width, dtype=dtype, device=device)
    norms = torch.empty(3, padded_row_count, dtype=torch.promote_types(dtype, torch.float32), device=device)
    row_norms, column_norms, norm_corrections = norms.unbind()
    return Operands(
        high=high,
        low=high if method == PRODUCTS else torch.empty_like(high),
        row_norms=row_norms,
        column_norms=column_norms,
        norm_corrections=norm_corrections,
        padded_row_count=padded_row_count,
        METHOD=method,
        WIDTH=tl.constexpr(padded_width),
        CHUNK_WIDTH=tl.constexpr(chunk_width),
    )


@triton.jit(do_not_specialize=["row_count", "reference_count"])
def _convert_rows(
    operands: Operands,
    points_ptr: tl.tensor,
    order_ptr: tl.tensor,
    center_ptr: tl.tensor,
    scale: tl.float64,
    row_count: int,
    reference_count: int,
    width: int,
) -> None:
    """Fill `operands`, padding included. Without `center_ptr`, each row is normalized instead of centered."""
    rows = tl.program_id(0).to(tl.int64) * _PREPARED_ROWS + tl.arange(0, _PREPARED_ROWS)
    is_row = rows < row_count
    source_rows = rows if order_ptr is None else tl.load(order_ptr + rows, is_row, 0)
    source_ptr = points_ptr + source_rows[:, None] * width
    factors = tl.full((_PREPARED_ROWS,), scale, tl.float64)
    if center_ptr is None:
        squares = tl.zeros((_PREPARED_ROWS,), tl.float64)
        for start in range(0, width, _PREPARED_AXES):
            axes = start + tl.arange(0, _PREPARED_AXES)[None, :]
            values = tl.load(source_ptr + axes, is_row[:, None] & (axes < width), 0.0).to(tl.float64)
            squares += tl.sum(values * values, 1)
        has_direction = (squares > 0) & (squares < float("inf"))
        factors /= tl.sqrt(tl.where(has_direction, squares, float("nan")))

    norms = tl.zeros((_PREPARED_ROWS,), tl.float64)
    corrections = tl.zeros((_PREPARED_ROWS,), tl.float64)
    for start in range(0, operands.WIDTH, _PREPARED_AXES):
        axes = start + tl.arange(0, _PREPARED_AXES)[None, :]
        is_value = is_row[:, None] & (axes < width)
        values = tl.load(source_ptr + axes, is_value, 0.0).to(tl.float64)
        if center_ptr is not None:
            values -= tl.load(center_ptr + axes, axes < width, 0.0)
        values = tl.where(is_value, values * factors[:, None], 0.0)
        high = tl.floor(values + 0.5) if operands.METHOD == FIXED_POINT_PRODUCTS else values
        if operands.high.dtype.element_ty == tl.float16:
            high = high.to(tl.float32).to(tl.float16)
        offsets = rows[:, None] * operands.WIDTH + axes
        tl.store(operands.high + offsets, high, axes < operands.WIDTH)
        rounded = high.to(tl.float64)
        if operands.METHOD != PRODUCTS:
            low = (values - rounded).to(tl.float32).to(tl.float16)
            tl.store(operands.low + offsets, low, axes < operands.WIDTH)
            corrections += tl.sum(low.to(tl.float64) * (2 * rounded + low.to(tl.float64)), 1)
        norms += tl.sum(values * values if operands.METHOD == SPLIT_PRODUCTS else rounded * rounded, 1)
    tl.store(operands.row_norms + rows, norms)
    tl.store(operands.column_norms + rows, tl.where(rows < reference_count, norms, float("inf")))
    tl.store(operands.norm_corrections + rows, corrections)


@triton.jit
def load_rows(operands: Operands, rows: tl.tensor) -> tl.tuple:
    """Load the data of `rows` that all tiles share. The compiler removes the loads that a method does not use."""
    norms = tl.load(operands.row_norms + rows)
    corrections = tl.load(operands.norm_corrections + rows)
    if operands.METHOD >= SQUARED_DIFFERENCES:
        return operands.high + rows, rows, rows, rows, norms, corrections
    else:
        offsets = rows[:, None].to(tl.int64) * operands.WIDTH + tl.arange(0, operands.CHUNK_WIDTH)[None, :]
        high_ptr = operands.high + offsets
        low_ptr = operands.low + offsets
        return high_ptr, low_ptr, tl.load(high_ptr), tl.load(low_ptr), norms, corrections


@triton.jit
def compute_distance_tile(operands: Operands, row_data: tl.tuple, columns: tl.tensor) -> tl.tensor:
    """Return the `[rows, columns]` reduced distances between the scaled points.

    `row_data` is the result of `load_rows`. For the product methods, it may come from other operands of this variant.
    """
    row_high_ptr, row_low_ptr, row_high, row_low, row_norms, row_corrections = row_data
    if operands.METHOD >= SQUARED_DIFFERENCES:
        distances = _sum_differences(operands, row_high_ptr, columns)
        return distances + tl.load(operands.column_norms + columns)[None, :]
    else:
        offsets = columns[None, :].to(tl.int64) * operands.WIDTH + tl.arange(0, operands.CHUNK_WIDTH)[:, None]
        products = tl.zeros((row_norms.shape[0], columns.shape[0]), row_norms.dtype)
        corrections = products
        if operands.WIDTH == operands.CHUNK_WIDTH:
            products, corrections = _add_products(operands, row_high, row_low, offsets, products, corrections)
        else:
            for start in range(0, operands.WIDTH, operands.CHUNK_WIDTH):
                high = tl.load(row_high_ptr + start)
                low = tl.load(row_low_ptr + start)
                products, corrections = _add_products(operands, high, low, offsets + start, products, corrections)
        distances = row_norms[:, None] + tl.fma(products, -2.0, tl.load(operands.column_norms + columns)[None, :])
        if operands.METHOD == FIXED_POINT_PRODUCTS:
            column_corrections = tl.load(operands.norm_corrections + columns)
            distances += row_corrections[:, None] + tl.fma(corrections, -2.0, column_corrections[None, :])
        return distances


@triton.jit
def _add_products(
    operands: Operands,
    row_high: tl.tensor,
    row_low: tl.tensor,
    column_offsets: tl.tensor,
    products: tl.tensor,
    corrections: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Add the products of one chunk of coordinates to the two accumulators."""
    column_high = tl.load(operands.high + column_offsets)
    if operands.METHOD == SPLIT_PRODUCTS:
        # Each chunk starts from 0, so that the truncation error does not grow with the width.
        chunk = tl.dot(row_low, column_high)
        chunk = tl.dot(row_high, tl.load(operands.low + column_offsets), chunk)
        chunk = tl.dot(row_high, column_high, chunk)
        # The compiler would merge a plain addition into the accumulator of `tl.dot`.
        products = chunk if operands.WIDTH == operands.CHUNK_WIDTH else tl.fma(chunk, 1.0, products)
    else:
        products = tl.dot(row_high, column_high, products, out_dtype=products.dtype)
    if operands.METHOD == FIXED_POINT_PRODUCTS:
        column_low = tl.load(operands.low + column_offsets)
        corrections = tl.dot(row_low, column_low, corrections)
        corrections = tl.dot(row_low, column_high, corrections)
        corrections = tl.dot(row_high, column_low, corrections)
    return products, corrections


@triton.jit
def _sum_differences(operands: Operands, row_ptr: tl.tensor, columns: tl.tensor) -> tl.tensor:
    # The zeros get the layout of a product, in which a thread owns a 2-D part of the tile and so needs few loads.
    total = tl.dot(tl.zeros((row_ptr.shape[0], 16), tl.float16), tl.zeros((16, columns.shape[0]), tl.float16))
    total = total.to(operands.high.dtype.element_ty)
    column_ptr = operands.high + columns
    for _axis in tl.range(operands.WIDTH, loop_unroll_factor=4):  # unrolled to overlap the loads
        differences = tl.load(row_ptr)[:, None] - tl.load(column_ptr)[None, :]
        total += compute_term(differences, operands.METHOD == SQUARED_DIFFERENCES)
        row_ptr += operands.padded_row_count
        column_ptr += operands.padded_row_count
    return total


@triton.jit
def compute_term(differences: tl.tensor, IS_SQUARED: tl.constexpr) -> tl.tensor:
    """Return the contribution of coordinate differences to the reduced distances."""
    return differences * differences if IS_SQUARED else tl.abs(differences)
