"""SIMD vectors for numba kernels, for loops that numba does not vectorize by itself.

A vector is two CPU registers wide: `LANES` 32-bit values, or half as many 64-bit ones. LLVM lowers each operation to
the instructions that the CPU has. Vectors support `+`, `-`, `*`, `min`, `max`, `<` and `<=`. A comparison returns a
*mask*: an int64 with one bit per lane. An *offset* is a flat index into a C-contiguous array, and is not checked.

Each function is a numba intrinsic. It is called with the types of its arguments, and returns its signature and a
function that emits LLVM code. Kernels call it without the first parameter.
"""

import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, registry
from numba.extending import models, overload, register_model

intrinsic: Any = extending.intrinsic  # its annotation requires the typing context, which kernels do not pass

# The features that numba compiles for, which settings such as `NUMBA_ENABLE_AVX` make fewer than the host's.
_CPU_FEATURES = registry.cpu_target.target_context.codegen().magic_tuple()[2].split(",")
HAS_AVX512 = "+avx512f" in _CPU_FEATURES
HAS_AVX2 = "+avx2" in _CPU_FEATURES
LANES = 32 if HAS_AVX512 else 16
# This many rows are compared with a vector of columns at once. Their accumulators fill half the registers.
ROW_GROUP_SIZE = 8 if HAS_AVX512 else 4

_BOOL = ir.IntType(1)
_INT32 = ir.IntType(32)


class Vector(types.Type):
    """The numba type of a vector."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.lane_count = LANES * 32 // dtype.bitwidth
        super().__init__(f"Vector({dtype}x{self.lane_count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element_type = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element_type, vector.lane_count))


def _get_pointer(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, lane_count: int = 0) -> Any:
    """Return a pointer to `lane_count` values of the array; by default, to a whole vector."""
    element = builder.gep(context.make_array(array_type)(context, builder, array).data, [offset])
    element_type = context.get_value_type(array_type.dtype)
    vector_type = ir.VectorType(element_type, lane_count or Vector(array_type.dtype).lane_count)
    return builder.bitcast(element, vector_type.as_pointer())


def _shuffle_lanes(builder: Any, left: Any, right: Any, lane_indices: Iterable[int]) -> Any:
    """Return the lanes at `lane_indices` of the concatenation of two vectors."""
    lane_indices = list(lane_indices)
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(_INT32, len(lane_indices)), lane_indices))


def _unpack_mask(builder: Any, mask: Any, lane_count: int) -> Any:
    """Return the lowest bits of a mask as a vector of booleans."""
    return builder.bitcast(builder.trunc(mask, ir.IntType(lane_count)), ir.VectorType(_BOOL, lane_count))


def _call_llvm(builder: Any, name: str, *operands: Any) -> Any:
    """Call an LLVM intrinsic whose result has the type of its first operand."""
    function_type = ir.FunctionType(operands[0].type, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}"), operands)


def _call_float_intrinsic(builder: Any, name: str, vector: Vector, *operands: Any) -> Any:
    return _call_llvm(builder, f"{name}.v{vector.lane_count}f{vector.dtype.bitwidth}", *operands)


# Loads and stores


@intrinsic
def get_lane_count(typing_context: Any, array: Any) -> Any:
    """Return how many values of the array's dtype a vector holds."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.get_constant(types.intp, Vector(array.dtype).lane_count)

    return types.intp(array), generate


@intrinsic
def load(typing_context: Any, array: Any, offset: Any) -> Any:
    """Return the vector that starts at `offset`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_get_pointer(context, builder, array, *args), align=1)

    return Vector(array.dtype)(array, types.intp), generate


@intrinsic
def load_scalar(typing_context: Any, array: Any, offset: Any) -> Any:
    """Return the value at `offset`. Unlike indexing, this has no branch for negative indices."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]]))

    return array.dtype(array, types.intp), generate


@intrinsic
def store_scalar(typing_context: Any, array: Any, offset: Any, value: Any) -> Any:
    """Write a value at `offset`, converted to the array's dtype."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]]))

    return types.void(array, types.intp, array.dtype), generate


def _load_extended(context: Any, builder: Any, vector: Vector, array_type: Any, array: Any, offset: Any) -> Any:
    values = builder.load(_get_pointer(context, builder, array_type, array, offset, vector.lane_count), align=1)
    return values if array_type.dtype == vector.dtype else builder.fpext(values, context.get_value_type(vector))


@intrinsic
def load_float64(typing_context: Any, array: Any, offset: Any) -> Any:
    """Return the float64 vector that starts at `offset` of a float32 or float64 array."""
    vector = Vector(types.float64)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _load_extended(context, builder, vector, array, *args)

    return vector(array, types.intp), generate


@intrinsic
def load_as(typing_context: Any, prototype: Any, array: Any, offset: Any) -> Any:
    """Return the vector that starts at `offset`, in the dtype of the array `prototype`, which is at least as wide."""
    vector = Vector(prototype.dtype)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _load_extended(context, builder, vector, array, *args[1:])

    return vector(prototype, array, types.intp), generate


@intrinsic
def load_group(typing_context: Any, array: Any, offset: Any, stride: Any) -> Any:
    """Return a tuple of the `ROW_GROUP_SIZE` vectors that start at `offset`, `offset + stride`, and so on."""
    group = types.UniTuple(Vector(array.dtype), ROW_GROUP_SIZE)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array_value, first_offset, row_stride = args
        vectors = []
        for row in range(ROW_GROUP_SIZE):
            row_offset = builder.add(first_offset, builder.mul(row_stride, row_stride.type(row)))
            vectors.append(builder.load(_get_pointer(context, builder, array, array_value, row_offset), align=1))
        return context.make_tuple(builder, group, vectors)

    return group(array, types.intp, types.intp), generate


@intrinsic
def prefetch(typing_context: Any, array: Any, offset: Any) -> Any:
    """Request the cache line at `offset`, which may be out of bounds."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(_get_pointer(context, builder, array, *args), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], function_type)
        builder.call(function, [address, _INT32(0), _INT32(3), _INT32(1)])  # for reading, into all levels, as data

    return types.void(array, types.intp), generate


@intrinsic
def store(typing_context: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write a vector at `offset`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _get_pointer(context, builder, array, *args[:2]), align=1)

    return types.void(array, types.intp, vector), generate


@intrinsic
def compress_store(typing_context: Any, array: Any, offset: Any, vector: Any, mask: Any) -> Any:
    """Write the lanes that are set in `mask` consecutively from `offset`, and return the offset after them.

    This may overwrite a whole vector's worth of values.
    """
    # x86 compresses a register at a time. Other CPUs store every lane, and advance only past the selected ones.
    part_size = vector.lane_count // 2 if HAS_AVX2 else 1

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array_value, next_offset, values, bits = args
        for first_lane in range(0, vector.lane_count, part_size):
            part = _shuffle_lanes(builder, values, values, range(first_lane, first_lane + part_size))
            part_bits = builder.and_(builder.lshr(bits, bits.type(first_lane)), bits.type(2**part_size - 1))
            if HAS_AVX512:
                name = f"x86.avx512.mask.compress.v{part_size}f{vector.dtype.bitwidth}"
                part = _call_llvm(builder, name, part, part, _unpack_mask(builder, part_bits, part_size))
            elif HAS_AVX2:
                part = _compress_with_table(context, builder, part, part_bits)
            builder.store(part, _get_pointer(context, builder, array, array_value, next_offset, part_size), align=1)
            next_offset = builder.add(next_offset, builder.ctpop(part_bits))
        return next_offset

    return types.intp(array, types.intp, vector, types.int64), generate


def _compress_with_table(context: Any, builder: Any, register: Any, bits: Any) -> Any:
    """AVX2 has no compress instruction. Look up the permutation of the register's eight 32-bit words instead."""
    lane_count = register.type.count
    words_per_lane = 8 // lane_count
    table = bytearray()
    for mask in range(2**lane_count):
        table += bytes(word for word in range(8) if mask >> (word // words_per_lane) & 1).ljust(8, b"\0")
    table_pointer = context.insert_const_bytes(builder.module, bytes(table), f".compress_table_{lane_count}")
    entries = builder.bitcast(table_pointer, ir.VectorType(ir.IntType(8), 8).as_pointer())
    permutation = builder.zext(builder.load(builder.gep(entries, [bits]), align=1), ir.VectorType(_INT32, 8))
    words = builder.bitcast(register, ir.VectorType(ir.FloatType(), 8))
    return builder.bitcast(_call_llvm(builder, "x86.avx2.permps", words, permutation), register.type)


@intrinsic
def transpose(typing_context: Any, source: Any, source_offset: Any, destination: Any, destination_offset: Any) -> Any:
    """Copy a square block between two matrices, transposed. Its side is half the lanes of a vector."""
    side = Vector(source.dtype).lane_count // 2
    interleaved_lanes = [index for lane in range(side) for index in (lane, side + lane)]
    halves = (interleaved_lanes[:side], interleaved_lanes[side:])

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def get_row_pointers(matrix_type: Any, matrix: Any, offset: Any) -> list[Any]:
            stride = builder.extract_value(context.make_array(matrix_type)(context, builder, matrix).shape, 1)
            offsets = [builder.add(offset, builder.mul(stride, offset.type(row))) for row in range(side)]
            return [_get_pointer(context, builder, matrix_type, matrix, row_offset, side) for row_offset in offsets]

        rows = [builder.load(pointer, align=1) for pointer in get_row_pointers(source, *args[:2])]
        for _ in range(side.bit_length() - 1):  # each round moves one bit of the row index into the column index
            row_pairs = zip(rows[: side // 2], rows[side // 2 :], strict=True)
            rows = [_shuffle_lanes(builder, *pair, half) for pair in row_pairs for half in halves]
        for row, pointer in zip(rows, get_row_pointers(destination, *args[2:]), strict=True):
            builder.store(row, pointer, align=1)

    return types.void(source, types.intp, destination, types.intp), generate


# Building and rearranging vectors


@intrinsic
def splat(typing_context: Any, value: Any) -> Any:
    """Return a vector with `value` in every lane."""
    vector = Vector(value)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        undefined = ir.Constant(context.get_value_type(vector), ir.Undefined)
        with_first_lane = builder.insert_element(undefined, args[0], _INT32(0))
        return _shuffle_lanes(builder, with_first_lane, undefined, [0] * vector.lane_count)

    return vector(value), generate


@intrinsic
def get_zeros(typing_context: Any, array: Any) -> Any:
    """Return a vector of zeros of the array's dtype."""
    vector = Vector(array.dtype)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.get_value_type(vector)(None)

    return vector(array), generate


@intrinsic
def repeat_vector(typing_context: Any, vector: Any) -> Any:
    """Return a tuple of `ROW_GROUP_SIZE` copies of `vector`."""
    group = types.UniTuple(vector, ROW_GROUP_SIZE)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_tuple(builder, group, [args[0]] * ROW_GROUP_SIZE)

    return group(vector), generate


@intrinsic
def shift_lanes(typing_context: Any, previous: Any, vector: Any) -> Any:
    """Move each value of `vector` up one lane. The first lane receives the last value of `previous`."""
    lane_indices = range(vector.lane_count - 1, 2 * vector.lane_count - 1)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _shuffle_lanes(builder, args[0], args[1], lane_indices)

    return vector(previous, vector), generate


# Masks


@intrinsic
def count_bits(typing_context: Any, mask: Any) -> Any:
    """Return the number of lanes that are set in `mask`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.int64), generate


@intrinsic
def find_first_bit(typing_context: Any, mask: Any) -> Any:
    """Return the first lane that is set in a nonzero `mask`. `mask &= mask - 1` then clears it."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], _BOOL(1))

    return types.int64(types.int64), generate


@intrinsic
def where(typing_context: Any, mask: Any, if_set: Any, if_clear: Any) -> Any:
    """Return the lanes of `if_set` that are set in `mask`, and the others from `if_clear`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(_unpack_mask(builder, args[0], if_set.lane_count), args[1], args[2])

    return if_set(types.int64, if_set, if_clear), generate


@intrinsic
def mask_lanes(typing_context: Any, mask: Any, vector: Any) -> Any:
    """Return the lanes of `vector` that are set in `mask`, and 0 in the others."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(_unpack_mask(builder, args[0], vector.lane_count), args[1], args[1].type(None))

    return vector(types.int64, vector), generate


@intrinsic
def increment_lanes(typing_context: Any, mask: Any, counts: Any) -> Any:
    """Return the integer vector `counts`, plus 1 in the lanes that are set in `mask`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sub(args[1], builder.sext(_unpack_mask(builder, args[0], counts.lane_count), args[1].type))

    return counts(types.int64, counts), generate


# Arithmetic


@intrinsic
def sqrt(typing_context: Any, vector: Any) -> Any:
    """Return the correctly rounded square root of each lane."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call_float_intrinsic(builder, "sqrt", vector, args[0])

    return vector(vector), generate


@intrinsic
def multiply_add(typing_context: Any, left: Any, right: Any, addend: Any) -> Any:
    """Return `left * right + addend`, fused if that is faster."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call_float_intrinsic(builder, "fmuladd", left, *args)

    return left(left, right, addend), generate


@intrinsic
def reduce_sum(typing_context: Any, vector: Any) -> Any:
    """Return the sum of the lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = (builder.extract_element(args[0], _INT32(lane)) for lane in range(vector.lane_count))
        return reduce(builder.fadd, lanes)

    return vector.dtype(vector), generate


def _emit_term(builder: Any, vector: Vector, total: Any, difference: Any, is_squared: Any, is_fused: Any) -> Any:
    fused_sum = _call_float_intrinsic(builder, "fmuladd", vector, difference, difference, total)
    unfused_sum = builder.fadd(total, builder.fmul(difference, difference))
    absolute_sum = builder.fadd(total, _call_float_intrinsic(builder, "fabs", vector, difference))
    return builder.select(is_squared, builder.select(is_fused, fused_sum, unfused_sum), absolute_sum)


@intrinsic
def add_term(typing_context: Any, total: Any, difference: Any, is_squared: Any, is_fused: Any) -> Any:
    """Return `total + difference²`, or `total + |difference|`. Fusing is faster, but exact distances are unfused."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_term(builder, total, *args)

    return total(total, difference, types.boolean, types.boolean), generate


@intrinsic
def add_terms(
    typing_context: Any, totals: Any, columns: Any, rows: Any, offset: Any, is_squared: Any, is_fused: Any
) -> Any:
    """Apply `add_term` to a tuple of totals. The difference for total i is `columns − rows.flat[offset + i]`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        old_totals, column_values, row_array, first_offset, *options = args
        new_totals = []
        for row, total in enumerate(cgutils.unpack_tuple(builder, old_totals)):
            row_offset = builder.add(first_offset, first_offset.type(row))
            value = builder.load(_get_pointer(context, builder, rows, row_array, row_offset, 1), align=4)
            difference = builder.fsub(column_values, _shuffle_lanes(builder, value, value, [0] * columns.lane_count))
            new_totals.append(_emit_term(builder, columns, total, difference, *options))
        return context.make_tuple(builder, totals, new_totals)

    return totals(totals, columns, rows, types.intp, types.boolean, types.boolean), generate


@intrinsic
def add_products(typing_context: Any, totals: Any, columns: Any, rows: Any, offset: Any, stride: Any) -> Any:
    """Add `columns * rows.flat[offset + i * stride]` to total i of a tuple."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        old_totals, column_values, row_array, first_offset, row_stride = args
        new_totals = []
        for row, total in enumerate(cgutils.unpack_tuple(builder, old_totals)):
            row_offset = builder.add(first_offset, builder.mul(row_stride, row_stride.type(row)))
            value = builder.load(_get_pointer(context, builder, rows, row_array, row_offset, 1), align=4)
            row_values = _shuffle_lanes(builder, value, value, [0] * columns.lane_count)
            new_totals.append(_call_float_intrinsic(builder, "fmuladd", columns, column_values, row_values, total))
        return context.make_tuple(builder, totals, new_totals)

    return totals(totals, columns, rows, types.intp, types.intp), generate


@intrinsic
def compute_int16_products(
    typing_context: Any, rows: Any, row_offset: Any, columns: Any, column_offset: Any, pair_count: Any
) -> Any:
    """Return the dot products of `ROW_GROUP_SIZE` rows with `LANES` columns, summed in int32, as float32 vectors.

    Both arrays are `[..., pair, LANES]` int32, and each value holds a pair of int16 coordinates.
    """
    result_type = types.UniTuple(Vector(types.float32), ROW_GROUP_SIZE)
    register_size = LANES // 2

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zeros = ir.VectorType(_INT32, register_size)(None)
        accumulators = [[cgutils.alloca_once_value(builder, zeros) for _ in range(2)] for _ in range(ROW_GROUP_SIZE)]

        def unpack_pairs(pairs: Any) -> Any:
            coordinates = builder.bitcast(pairs, ir.VectorType(ir.IntType(16), LANES))
            return builder.sext(coordinates, ir.VectorType(_INT32, LANES))

        with cgutils.for_range(builder, args[4]) as loop:

            def load_pairs(array_type: Any, array: Any, offset: Any, first_lane: int, lane_count: int) -> Any:
                offset = builder.add(offset, builder.mul(loop.index, offset.type(LANES)))
                offset = builder.add(offset, offset.type(first_lane))
                return builder.load(_get_pointer(context, builder, array_type, array, offset, lane_count), align=4)

            column_registers = [
                unpack_pairs(load_pairs(columns, args[2], args[3], first_lane, register_size))
                for first_lane in (0, register_size)
            ]
            for row in range(ROW_GROUP_SIZE):
                pair = load_pairs(rows, args[0], args[1], row, 1)
                row_register = unpack_pairs(_shuffle_lanes(builder, pair, pair, [0] * register_size))
                for accumulator, column_register in zip(accumulators[row], column_registers, strict=True):
                    # LLVM turns the product and the sum of adjacent lanes into one `vpmaddwd`.
                    products = builder.mul(row_register, column_register)
                    even_products = _shuffle_lanes(builder, products, products, range(0, LANES, 2))
                    odd_products = _shuffle_lanes(builder, products, products, range(1, LANES, 2))
                    pair_sums = builder.add(even_products, odd_products)
                    builder.store(builder.add(builder.load(accumulator), pair_sums), accumulator)

        results = []
        for low_half, high_half in accumulators:
            sums = _shuffle_lanes(builder, builder.load(low_half), builder.load(high_half), range(LANES))
            results.append(builder.sitofp(sums, context.get_value_type(result_type.dtype)))
        return context.make_tuple(builder, result_type, results)

    return result_type(rows, types.intp, columns, types.intp, types.intp), generate


# Operators


def _define_operator(function: Callable[..., Any], emit: Callable[..., Any], result_type: Any = None) -> None:
    """Overload a binary `function` for two vectors of one type. `emit` takes the builder and the two values."""

    @intrinsic
    def apply_operator(typing_context: Any, left: Any, right: Any) -> Any:
        return (result_type or left)(left, right), lambda context, builder, signature, args: emit(builder, *args)

    @overload(function)
    def select_implementation(left, right):  # type: ignore[no-untyped-def]  # numba needs the lambda's signature
        if isinstance(left, Vector) and left == right:
            return lambda left, right: apply_operator(left, right)


def _is_integer(vector: Any) -> bool:
    return isinstance(vector.type.element, ir.IntType)


def _emit_arithmetic(name: str) -> Callable[..., Any]:
    def emit(builder: Any, left: Any, right: Any) -> Any:
        return getattr(builder, name if _is_integer(left) else f"f{name}")(left, right)

    return emit


def _compare_lanes(builder: Any, relation: str, left: Any, right: Any) -> Any:
    compare = builder.icmp_signed if _is_integer(left) else builder.fcmp_ordered
    return compare(relation, left, right)


def _emit_selection(relation: str) -> Callable[..., Any]:
    def emit(builder: Any, left: Any, right: Any) -> Any:
        return builder.select(_compare_lanes(builder, relation, left, right), left, right)

    return emit


def _emit_comparison(relation: str) -> Callable[..., Any]:
    def emit(builder: Any, left: Any, right: Any) -> Any:
        bits = builder.bitcast(_compare_lanes(builder, relation, left, right), ir.IntType(left.type.count))
        return builder.zext(bits, ir.IntType(64))

    return emit


_define_operator(operator.add, _emit_arithmetic("add"))
_define_operator(operator.sub, _emit_arithmetic("sub"))
_define_operator(operator.mul, _emit_arithmetic("mul"))
_define_operator(min, _emit_selection("<"))
_define_operator(max, _emit_selection(">"))
_define_operator(operator.lt, _emit_comparison("<"), types.int64)
_define_operator(operator.le, _emit_comparison("<="), types.int64)
